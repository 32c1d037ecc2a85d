//! Keeps the scheme server told of the disks, and of each new nvmed; and does what it asks.

use std::fs::File;
use std::io;

use serde_json::{Value, json};
use vblk_protocol::Order;
use vblk_schemes::{Listed, Owner, SchemeServer};
use vblk_supervisor_core::{NodeId, Request};

use super::handle::Handle;
use super::{Executor, threads};
use crate::control::Server;
use crate::run::Job;

/// In a drive's stack, the drive is the first node.
const DRIVE: NodeId = 0;

struct Services {
    handle: Handle,
    server: Server,
    owner: Owner,
}

impl vblk_schemes::Supervisor for Services {
    fn ask(&self, method: String, answer: Box<dyn FnOnce(Result<String, String>) + Send>) {
        let (handle, server) = (self.handle.clone(), self.server.clone());
        threads::run(move || {
            let name = server.config().nodes[DRIVE].name.clone();
            let result = match &*method {
                "status" => handle.query(|executor| Ok(json!(executor.status(false)))),
                _ => handle.request(Request::Command { name, method, params: Value::Null }),
            };
            answer(result.map(|it| format!("{it:#}\n")));
        });
    }

    fn serve_control(&self, (input, output): (File, File)) {
        let server = self.server.clone();
        threads::run(move || drop(server.serve_lines(input, output, None)));
    }

    fn backend_hangs(&self, generation: u64) {
        let (handle, owner) = (self.handle.clone(), self.owner);
        threads::run(move || {
            handle.call(move |executor| match owner {
                Owner::Drive => {
                    executor.process(DRIVE).into_iter().for_each(|it| it.kill_if_hung(generation))
                }
                Owner::Stack | Owner::Root => executor.router_hung(generation),
            })
        });
    }
}

/// Returns `None` if the job has no schemes.
pub fn start(job: &Job, handle: Handle, server: Server) -> io::Result<Option<SchemeServer>> {
    let owner = match job {
        Job::ServeDrive { .. } => Owner::Drive,
        Job::ServeRoot => Owner::Root,
        _ => Owner::Stack,
    };
    let names = Some(job.schemes()).filter(|names| !names.is_empty());
    let start =
        |names| SchemeServer::start(names, owner, Box::new(Services { handle, server, owner }));
    names.map(start).transpose()
}

impl Executor {
    /// Passes on what an order for the router means for the schemes.
    pub(super) fn tell_schemes(&mut self, order: &Order) -> Option<()> {
        let schemes = self.schemes.clone()?;
        let is_a_drives = matches!(self.job, Job::ServeDrive { .. });
        match order {
            Order::OpenDisk { node, disk, .. } => {
                let export = self.core.graph().spec(*node).on.first()?.export.try_into().ok()?;
                schemes.add_disk(*node, Listed { disk: disk.clone(), export });
            }
            Order::CloseDisk { node } => schemes.remove_disk(*node),
            Order::Serve { node: DRIVE, barred, .. } if is_a_drives => {
                let (generation, ring) = self.process(DRIVE)?.ring_for_schemes()?;
                schemes.new_driver(generation, ring, barred.clone());
            }
            Order::Fail { node: DRIVE } if is_a_drives => schemes.driver_failed(),
            _ => {}
        }
        Some(())
    }
}

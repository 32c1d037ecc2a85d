//! The router's process: starts it, carries its orders and notices, and finds out when it is over.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use vblk_keeper::Keeper;
use vblk_os::Link;
use vblk_protocol::{Boot, Notice, Order};
use vblk_schemes::SchemeServer;
use vblk_supervisor_core::{Death, Event, Generation, Program, RouterEvent};

use super::child::{self, Child, Outbox, Shared};
use super::handle::{Handle, obstacle};
use super::{programs, threads};

/// A router that has been killed runs no more code of its own. If it has not exited by this time, a
/// thread of its is stuck in the kernel, and only the files that it has I/O on wait for that.
const TO_EXIT: Duration = Duration::from_secs(1);

pub struct Router {
    pub generation: Generation,
    handle: Handle,
    /// Until it is killed.
    child: Option<Child>,
    /// One for each worker.
    outboxes: Vec<Outbox>,
    /// How many workers' links have yet to end.
    pub open_links: usize,
    pub death: Option<Death>,
    /// It was killed because it hung, or has stopped taking orders.
    pub has_hung: bool,
    /// It has had its time to exit.
    pub is_overdue: bool,
}

/// What keeps the clients while there is no router.
type ClientHolders = (Keeper, Option<SchemeServer>);

/// Starts a router on another thread. `memory` is that of the counters and of traces.
pub fn launch(
    handle: Handle,
    holders: ClientHolders,
    generation: Generation,
    program: Program,
    boot: Boot,
    memory: Vec<Shared>,
) {
    threads::run_as_parent(move || {
        let spawned = spawn(&holders, generation, &program, boot.workers, memory);
        let to_executor = handle.clone();
        to_executor.call(move |executor| {
            let started = spawned.and_then(|it| Router::start(handle, generation, it, boot));
            let event = match started.context("it cannot be started") {
                Ok((router, pid)) => {
                    executor.router = Some(router);
                    RouterEvent::Launched { pid }
                }
                Err(error) => RouterEvent::NotLaunched(obstacle(error)),
            };
            executor.events.push_back(Event::Router(generation, event));
        });
    });
}

/// The process, our end of each worker's link, and the handles that come with [`Boot`].
type Spawned = (Child, Vec<Arc<Link>>, Vec<Shared>);

fn spawn(
    (keeper, schemes): &ClientHolders,
    generation: Generation,
    program: &Program,
    workers: usize,
    mut handles: Vec<Shared>,
) -> anyhow::Result<Spawned> {
    let child = Child::spawn(programs::executable(program), "router", "router", "router".into())?;
    let mut links = vec![child.link.clone()];
    for _ in 1..workers {
        let (ours, theirs) = Link::pair()?;
        links.push(ours.into());
        handles.push(theirs.into());
    }
    handles.extend(keeper.new_router(generation, workers)?.into_iter().map(Arc::new));
    if let Some(schemes) = schemes {
        handles.extend(schemes.new_router(generation)?.into_iter().map(Arc::new));
    }
    Ok((child, links, handles))
}

impl Router {
    fn start(
        handle: Handle,
        generation: Generation,
        (child, links, handles): Spawned,
        boot: Boot,
    ) -> anyhow::Result<(Self, u32)> {
        let mut outboxes = Vec::new();
        for link in links {
            let (for_notices, for_failure) = (handle.clone(), handle.clone());
            child::listen(link.clone(), move |notice: Option<(Notice, Vec<OwnedFd>)>| {
                for_notices.call(move |executor| executor.hear_router(generation, notice))
            })?;
            // A link that is broken ends, which says the rest.
            outboxes.push(Outbox::new(link, move |error| {
                if matches!(
                    error.kind(),
                    std::io::ErrorKind::WouldBlock | std::io::ErrorKind::TimedOut
                ) {
                    for_failure.call(move |executor| executor.router_hung(generation));
                } else {
                    for_failure.call(move |executor| executor.with_router(generation, Self::kill));
                }
            }));
        }
        outboxes[0].send(boot, handles);
        let (pid, open_links) = (child.pid, outboxes.len());
        let child = Some(child);
        let router = Self {
            generation,
            handle,
            child,
            outboxes,
            open_links,
            death: None,
            has_hung: false,
            is_overdue: false,
        };
        Ok((router, pid))
    }

    pub fn tell(&self, worker: usize, order: Order, handles: Vec<Shared>) {
        self.outboxes[worker].send(order, handles);
    }

    pub fn kill(&mut self) {
        let Some(child) = self.child.take() else { return };
        let (generation, for_death, for_delay) =
            (self.generation, self.handle.clone(), self.handle.clone());
        let (exited, wait) = std::sync::mpsc::channel::<()>();
        child.end(move |death| {
            for_death
                .call(move |it| it.with_router(generation, |router| router.death = Some(death)));
            drop(exited);
        });
        threads::run(move || {
            if wait.recv_timeout(TO_EXIT) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                for_delay
                    .call(move |it| it.with_router(generation, |router| router.is_overdue = true));
            }
        });
    }

    /// Whether a successor may start: it has exited and all that it said has been read.
    pub fn is_over(&self) -> bool {
        self.is_overdue || (self.death.is_some() && self.open_links == 0)
    }

    /// Kills it, and keeps `done` until it has exited.
    pub fn close(self, done: impl Send + 'static) {
        self.child.into_iter().zip([done]).for_each(|(child, done)| child.end(|_| drop(done)));
    }
}

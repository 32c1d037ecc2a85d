//! Carries out the supervisor's orders. One that fails for a lack of handles or memory costs only
//! its own node a delay.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Context as _;
use vblk_front::News;
use vblk_os::{Slice, shm};
use vblk_protocol::{Notice, Order, Seat};
use vblk_router::{Attachment, Edge, POOL_BYTES};

use super::Worker;
use super::disks::Opening;

/// How long a reservation or an eviction lasts if the handle of the process that would end it was lost.
const WITHOUT_A_PROCESS: Duration = Duration::from_secs(120);

/// The handles that came with an order.
pub struct Handles(io::Result<std::vec::IntoIter<OwnedFd>>);

impl Handles {
    /// Fails if the order's handles were lost.
    pub fn optional(&mut self) -> io::Result<Option<OwnedFd>> {
        match &mut self.0 {
            Ok(handles) => Ok(handles.next()),
            Err(error) => Err(io::Error::other(error.to_string())),
        }
    }

    pub fn next(&mut self) -> io::Result<OwnedFd> {
        self.optional()?.ok_or_else(|| io::Error::other("a handle is missing"))
    }

    pub fn are_lost(&self) -> bool {
        self.0.is_err()
    }

    /// What ends a reservation or an eviction: a time, and the end of a process.
    fn expiry(mut self, within: Option<Duration>) -> (Option<Duration>, Option<OwnedFd>) {
        match self.optional() {
            Ok(process) => (within, process),
            Err(_) => (within.or(Some(WITHOUT_A_PROCESS)), None),
        }
    }
}

impl Worker {
    pub(super) fn take_order(&mut self) -> anyhow::Result<()> {
        let (order, handles) = self.link.receive_anyway().context("the supervisor is gone")?;
        let handles = Handles(handles.map(Vec::into_iter));
        let router = &mut self.core.router;
        match order {
            Order::AddFile { node, .. } if router.file_of(node).is_some() => {}
            Order::AddFile { node, slot, alignment } => {
                self.count_in_slot(node, slot);
                let result = self.add_file(node, alignment, handles);
                self.pause_on_failure(node, result);
            }
            Order::Grown { node, size } => {
                router.file_of(node).into_iter().for_each(|file| router.files.0.grown(file, size))
            }

            Order::Attach { node, slot, children, exports, has_sums } => {
                self.count_in_slot(node, slot);
                let result = self.attach_function(node, children, exports, has_sums, handles);
                self.pause_on_failure(node, result);
            }
            Order::AttachDriver { node, seat, echoes } => {
                self.count_in_slot(node, seat.ring);
                let result = self.attach_driver(node, seat, echoes, handles);
                self.pause_on_failure(node, result);
            }
            Order::Mapped { node, region, mapped } => router.lent(node, region, mapped),
            Order::Serve { node, boundary, barred } => {
                router.bar(node, barred);
                router.serve(node, boundary);
            }
            Order::Reshape { node, children, exports, withdrawn } => {
                router.reshape(node, children, exports, &withdrawn);
                self.core.notices.push(Notice::Reshaped { node });
            }
            Order::Detach { node, crashed } => self.detach_process(node, crashed),
            Order::Fail { node } => router.fail(node),
            Order::Tick { awaited } => {
                self.tick_is_coming = false;
                router.tick(&awaited, |node| self.bells.ring(node));
            }
            Order::Remove { node } => {
                self.close_fronts(node);
                self.core.writers.remove(&node);
                self.lacking.remove(&node);
                self.leaving.push(node);
            }

            Order::SetDisk { node, edge, nodes, share } => {
                self.lacking.remove(&node);
                router.meters.iter_mut().for_each(|meters| meters.counters.set_slot(node, 0));
                match (nodes.len() > 1).then(|| Slice::anonymous(POOL_BYTES)).transpose() {
                    Ok(copies) => router.set_disk(node, edge, nodes, share, copies),
                    Err(error) => self.put_off_disk(node, &error),
                }
            }
            Order::Classify { node, .. } | Order::OpenDisk { node, .. }
                if self.lacking.contains(&node) => {}
            Order::Classify { node, serial, program } => {
                if let Err(error) = self.classify(node, serial, program, handles) {
                    self.put_off_disk(node, &error);
                }
            }
            Order::OpenDisk { node, disk, endpoints, allow, shared } => {
                self.open_or_try(Opening { node, disk, endpoints, allow, shared });
            }
            Order::CloseDisk { node } => self.close_disk(node),

            Order::Reserve { node, writer, within } => {
                let (within, process) = handles.expiry(within);
                self.core.writers_of(node).reserve(writer, within, process);
            }
            Order::Evict { node, client, within, confirms } => {
                let (within, process) = handles.expiry(within);
                self.core.writers_of(node).evict(client, within, process);
                self.announce(Some(node), &News::Evicted);
                self.core.notices.extend(confirms.then_some(Notice::Evicted { node }));
            }
            Order::Identified { node, question, answer } => {
                self.announce(Some(node), &News::Identified(question, answer))
            }
            Order::Survey { question, seal } => self.seal(question, seal),
            Order::Unseal { question } => self.unseal(question),
        }
        Ok(())
    }

    fn count_in_slot(&mut self, node: usize, slot: usize) {
        self.core.router.meters.iter_mut().for_each(|meters| meters.counters.set_slot(node, slot));
    }

    /// Makes requests to a node wait until the supervisor has tried it again.
    fn pause_on_failure(&mut self, node: usize, result: io::Result<()>) {
        if let Err(error) = result {
            self.core.router.pause(node);
            self.core.notices.push(Notice::Lacks { node, reason: error.to_string() });
        }
    }

    /// A disk must not open without its limits or its classifier.
    fn put_off_disk(&mut self, node: usize, error: &io::Error) {
        self.lacking.insert(node);
        self.core.notices.push(Notice::Lacks { node, reason: error.to_string() });
    }

    fn add_file(
        &mut self,
        node: usize,
        alignment: Option<u32>,
        mut handles: Handles,
    ) -> io::Result<()> {
        let router = &mut self.core.router;
        let pool = Slice::anonymous(POOL_BYTES)?;
        let number = router.files.0.add(handles.next()?, handles.optional()?)?;
        if let Some(reason) = router.files.0.why_blocking(number) {
            self.core.notices.push(Notice::Blocking { node, reason });
        }
        router.add_file(node, number, alignment.unwrap_or(1) as usize, pool);
        Ok(())
    }

    fn attach_function(
        &mut self,
        node: usize,
        children: Vec<Option<Edge>>,
        exports: usize,
        has_sums: bool,
        mut handles: Handles,
    ) -> io::Result<()> {
        let bells = [handles.next()?, handles.next()?];
        let ring = shm::map(handles.next()?)?;
        let own = shm::map_lendable(handles.next()?)?;
        let lower = shm::map_lendable(handles.next()?)?;
        let sums = has_sums.then(|| shm::map(handles.next()?)).transpose()?;
        // The plaintext is never lent, nor does any request below refer to it.
        let upper = handles.optional()?.map(shm::map).transpose()?;
        let attachment = Attachment { ring, own, upper, lower, sums, children, exports };
        self.attach_process(node, bells, None, |router| router.attach(node, attachment))
    }

    fn attach_driver(
        &mut self,
        node: usize,
        seat: Seat,
        echoes: bool,
        mut handles: Handles,
    ) -> io::Result<()> {
        let bells = [handles.next()?, handles.next()?];
        let ring = shm::map(handles.next()?)?;
        let pool = shm::map(handles.next()?)?;
        self.attach_process(node, bells, Some(seat), |it| {
            it.attach_driver(node, ring, pool, echoes)
        })
    }
}

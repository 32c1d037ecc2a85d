//! One queue as the client has described it, and starting and stopping it.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};
use vblk_os::{Interest, Interrupt};

use super::error::QueueError;
use super::inflight::{Record, Region};
use super::queue::{Queue, Unanswered};
use super::ring::{Addresses, Ring};
use super::{Device, KICK};
use crate::Port;
use crate::guest_memory::Memory;
use crate::vmm::Held;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Settings {
    pub size: u32,
    pub base: u16,
    pub addresses: Option<Addresses>,
    pub enabled: bool,
    pub unanswered: Option<Unanswered>,
}

/// What the next router needs to go on with a queue that has started.
pub struct Started {
    /// Has its record. A later SET_INFLIGHT_FD does not concern it.
    pub region: Region,
    /// See [`Queue::skipped`].
    pub skipped: u16,
}

#[derive(Default)]
pub struct Slot {
    pub settings: Settings,
    /// In the poller for as long as it is here.
    pub kick: Option<Held<OwnedFd>>,
    pub call: Option<Held<Interrupt>>,
    pub error: Option<Held<Interrupt>>,
    /// A message is waiting for the queue to fall idle.
    pub stopping: bool,
    pub started: Option<Started>,
    /// A queue that the last router started has none until its rings are in the memory table.
    pub queue: Option<Box<Queue>>,
}

impl Slot {
    pub fn set_kick(&mut self, kick: Held<OwnedFd>, port: &dyn Port) -> std::io::Result<()> {
        port.poller().add(&kick.handle, port.key(KICK), Interest::Edge)?;
        self.drop_kick(port);
        self.kick = Some(kick);
        Ok(())
    }

    pub fn drop_kick(&mut self, port: &dyn Port) {
        if let Some(kick) = self.kick.take() {
            port.poller().remove(kick.handle);
        }
    }

    fn find(
        &self,
        index: usize,
        region: &Region,
        memory: &Memory,
        event_idx: bool,
    ) -> Result<(Ring, Record), QueueError> {
        let Settings { size, base, addresses, .. } = self.settings;
        let ring = Ring::new(memory, addresses.ok_or(QueueError::Rings)?, size, base, event_idx)?;
        let record = region.record(index, ring.size())?;
        Ok((ring, record))
    }

    pub fn start(
        &mut self,
        index: usize,
        region: Region,
        memory: &Memory,
        event_idx: bool,
    ) -> Result<(), QueueError> {
        let (ring, record) = self.find(index, &region, memory, event_idx)?;
        if region.source().is_none() {
            // Our own record may be of an earlier ring, and `unanswered` says all that still counts.
            record.retire();
        }
        let queue = Queue::new(index, ring, record, self.settings.unanswered.take());
        self.started = Some(Started { region, skipped: queue.skipped() });
        self.run(queue);
        Ok(())
    }

    /// Goes on with a queue that the last router started, if its rings are in `memory`. They are
    /// not if that router died while the VMM was reshaping the guest's regions.
    pub fn resume(&mut self, index: usize, memory: &Memory, event_idx: bool) {
        if let Some(started) = self.started.as_ref().filter(|_| self.queue.is_none())
            && let Ok((ring, record)) = self.find(index, &started.region, memory, event_idx)
        {
            self.run(Queue::resume(index, ring, record, started.skipped));
        }
    }

    fn run(&mut self, queue: Queue) {
        self.queue = Some(Box::new(queue));
        // The last router may have died between publishing and calling.
        self.ring_call();
    }

    /// The queue must be idle. It starts again with its next kick handle.
    pub fn stop(&mut self, port: &dyn Port) {
        if let Some(queue) = self.queue.take() {
            (self.settings.base, self.settings.unanswered) = queue.stop();
        }
        self.drop_kick(port);
        self.started = None;
        self.stopping = false;
    }

    #[inline]
    pub fn ring_call(&self) {
        if let Some(call) = &self.call {
            call.handle.ring();
        }
    }

    pub fn report(&self, index: usize, error: QueueError, device: &mut Device) {
        device.warnings.warn(format_args!("queue {index} is stopped until a reset: {error}"));
        if let Some(bell) = &self.error {
            bell.handle.ring();
        }
    }
}

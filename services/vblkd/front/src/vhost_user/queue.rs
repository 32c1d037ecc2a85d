//! A started queue: takes requests from its ring and puts their completions back.
//!
//! A request is marked in the inflight record before anything is done about it, and unmarked only
//! after the driver can see its completion. At most a ring's worth are ever taken and unpublished.
//!
//! A VMM that pauses its guest stops the queue, and waits for that. A request that is waiting for
//! space is then *taken back*: it gets no answer, stays marked, and is submitted again when the same
//! ring starts again. If the guest has reset the device by then, it is dropped.

use serde::{Deserialize, Serialize};
use vblk_os::Slice;

use super::Device;
use super::block::{self, Action, Code, Features};
use super::chain::Stop;
use super::error::QueueError;
use super::inflight::Record;
use super::ring::{Addresses, Ring};
use crate::guest_memory::Memory;
use crate::{Port, Request};

/// The most requests that one queue submits in a turn: half of a usual depth, so that the
/// client wakes and refills while the other half is served.
const BATCH: u16 = 16;
/// A batch also ends when its reads come to this many bytes, which take about as long to copy.
const BATCH_BYTES: u64 = 256 << 10;

/// What it takes to complete a request.
pub struct Pending {
    pub queue: usize,
    head: u16,
    used_len: u32,
    status: Slice,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Serving,
    /// The next request names memory that is being remapped.
    AwaitsMemory,
    Broken,
}

/// What a stopped queue has taken from its ring, and has not answered.
#[derive(Clone, Deserialize, Serialize)]
pub struct Unanswered {
    /// Emptied when the device is reset.
    pub heads: Vec<u16>,
    size: u16,
    next_available: u16,
    used_index: u16,
}

impl Unanswered {
    /// A VMM need not tell us of a reset. But a new ring has both indices at zero, and the old
    /// one's differ.
    fn belongs_to(&self, ring: &Ring) -> bool {
        (1..=ring.size().into()).contains(&self.heads.len())
            && self.heads.iter().all(|head| *head < ring.size())
            && (self.size, self.used_index) == (ring.size(), ring.used_index())
            && (self.used_index != 0 || self.next_available == ring.next_available)
    }
}

pub struct Queue {
    index: usize,
    ring: Ring,
    record: Record,
    state: State,
    /// The heads to submit again, from the last: those taken back, or left by an earlier router.
    replay: Vec<u16>,
    /// The heads that are in the used ring, but not published.
    finished: Vec<u16>,
    /// How many requests are with the router or in `finished`.
    taken: u16,
}

fn count(heads: &[u16]) -> u16 {
    heads.len().try_into().unwrap_or(0)
}

impl Queue {
    pub fn new(
        index: usize,
        mut ring: Ring,
        mut record: Record,
        mut unanswered: Option<Unanswered>,
    ) -> Self {
        if unanswered.take_if(|it| !it.belongs_to(&ring)).is_some() {
            record.retire();
        }
        // A router that died while it was marking the unanswered requests has left too few marks.
        let least = unanswered.as_ref().map_or(0, |it| it.heads.len());
        if let Some(heads) = record.recover(&ring).filter(|heads| heads.len() >= least) {
            // The VMM can only guess the base of a back end that died.
            ring.next_available = ring.used_index().wrapping_add(count(&heads));
            return Self::with_replay(index, ring, record, heads);
        }
        let Some(Unanswered { heads, next_available, .. }) = unanswered else {
            return Self::with_replay(index, ring, record, Vec::new());
        };
        ring.next_available = next_available;
        heads.iter().rev().for_each(|head| record.mark(*head));
        Self::with_replay(index, ring, record, heads)
    }

    /// Goes on with a queue that the last router started. Its record is blank only if that router
    /// had begun to stop it, with every request answered.
    pub fn resume(index: usize, mut ring: Ring, mut record: Record, skipped: u16) -> Self {
        let heads = record.recover(&ring).unwrap_or_default();
        ring.next_available = ring.used_index().wrapping_add(count(&heads)).wrapping_add(skipped);
        Self::with_replay(index, ring, record, heads)
    }

    fn with_replay(index: usize, ring: Ring, record: Record, replay: Vec<u16>) -> Self {
        ring.want_kicks(false);
        let finished = Vec::with_capacity(BATCH.into());
        Self { index, ring, record, state: State::Serving, replay, finished, taken: 0 }
    }

    /// How many requests of the ring before its base will never be answered. It is zero unless a
    /// VMM starts a queue past the used index. The queue must be idle.
    pub fn skipped(&self) -> u16 {
        let unanswered = self.ring.next_available.wrapping_sub(self.ring.used_index());
        unanswered.wrapping_sub(count(&self.replay))
    }

    pub fn is_idle(&self) -> bool {
        self.taken == 0
    }

    /// Leaves a request for the queue's next start. The queue must be stopping.
    pub fn take_back(&mut self, pending: &Pending) {
        self.taken -= 1;
        self.replay.insert(0, pending.head);
    }

    /// Ends an idle queue. Returns the base from which it would resume, and what it has left over.
    pub fn stop(self) -> (u16, Option<Unanswered>) {
        let Self { ring, record, replay: heads, .. } = self;
        ring.want_kicks(true);
        let next_available = ring.next_available;
        if heads.is_empty() {
            record.retire();
            return (next_available, None);
        }
        let (size, used_index) = (ring.size(), ring.used_index());
        (next_available, Some(Unanswered { heads, size, next_available, used_index }))
    }

    pub fn remap(&mut self, memory: &Memory, at: Addresses) {
        self.ring.remap(memory, at);
        if self.state == State::AwaitsMemory {
            self.state = State::Serving;
        }
    }

    pub fn want_kicks(&self, wanted: bool) {
        self.ring.want_kicks(wanted);
    }

    #[inline]
    pub fn has_requests(&self) -> bool {
        self.state == State::Serving
            && self.taken < self.ring.size()
            && (self.ring.waiting() != 0 || !self.replay.is_empty())
    }

    /// Whether it could submit a request again that was taken before.
    pub fn can_replay(&self) -> bool {
        self.has_requests() && !self.replay.is_empty()
    }

    /// Takes a batch of requests. After an error it takes none until the driver resets it.
    pub fn serve(
        &mut self,
        device: &mut Device,
        memory: &Memory,
        features: Features,
        port: &mut dyn Port,
    ) -> Result<(), QueueError> {
        let result = self.take_batch(device, memory, features, port);
        // Left-over slices would keep a client's memory mapped after it has gone.
        device.chain.data.clear();
        match result {
            Ok(()) => {}
            Err(Stop::Unmapped) => self.state = State::AwaitsMemory,
            Err(Stop::Broken(error)) => {
                self.state = State::Broken;
                return Err(error);
            }
        }
        Ok(())
    }

    fn take_batch(
        &mut self,
        device: &mut Device,
        memory: &Memory,
        features: Features,
        port: &mut dyn Port,
    ) -> Result<(), Stop> {
        let mut waiting = self.ring.waiting();
        if waiting > self.ring.size() {
            return Err(QueueError::Overrun.into());
        }
        let mut bytes = 0;
        for _ in 0..BATCH.min(self.ring.size() - self.taken) {
            let replayed = self.replay.last().copied();
            if !device.has_room() || bytes >= BATCH_BYTES || (replayed.is_none() && waiting == 0) {
                break;
            }
            let head = replayed.unwrap_or_else(|| self.ring.next_head());
            let status = device.chain.walk(&self.ring, memory, head)?;
            if self.replay.pop().is_none() {
                self.record.mark(head);
                self.ring.next_available = self.ring.next_available.wrapping_add(1);
                waiting -= 1;
            }
            self.taken += 1;
            bytes += device.chain.writable;
            let used_len = u32::try_from(device.chain.writable + 1).unwrap_or(u32::MAX);
            self.start(
                Pending { queue: self.index, head, used_len, status },
                device,
                features,
                port,
            );
        }
        Ok(())
    }

    #[inline]
    fn start(
        &mut self,
        pending: Pending,
        device: &mut Device,
        features: Features,
        port: &mut dyn Port,
    ) {
        match block::decode(&mut device.chain, &device.disk) {
            Action::Submit { op, offset, len } => {
                let token = device.pending.insert(pending) as u64;
                let write_through = features.write_through() && op.writes();
                let request = Request { token, op, offset, len, write_through, volatile: true };
                port.submit(request, &mut device.chain.data);
            }
            Action::Answer(code) => self.complete(&pending, code),
            Action::Refuse(code, why) => {
                device
                    .warnings
                    .warn(format_args!("queue {}: refused a request: {why}", self.index));
                self.complete(&pending, code);
            }
        }
    }

    #[inline]
    pub fn complete(&mut self, pending: &Pending, code: Code) {
        pending.status.store(0, &(code as u8));
        self.ring.push_used(pending.head, pending.used_len);
        self.finished.push(pending.head);
    }

    #[inline]
    pub fn has_unpublished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Returns whether the driver wants a call.
    pub fn publish(&mut self) -> bool {
        let before = self.ring.used_index();
        let wants_call = self.ring.publish();
        self.taken -= self.ring.used_index().wrapping_sub(before);
        self.record.settle(self.finished.iter().copied(), self.ring.used_index());
        self.finished.clear();
        wants_call
    }
}

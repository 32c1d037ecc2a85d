//! Clients' writes that wait for room: in a thin pool, on a host's file system or on a server.
//!
//! They wait here, at the top, and not where the room is lacking. So they hold no buffer, hold up
//! no revoke and no restart, and can be given up when their client leaves.
//!
//! A pool says when it has room again, but a file system does not. So a timer sends one waiting
//! request of each export ahead as a *probe*, and the others follow when a probe has succeeded.
//! The timer runs only while a request waits or a node is full.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::request::{Id, Parent, Requests};
use crate::{Client, Event, Room};

const BETWEEN_PROBES: Duration = Duration::from_millis(500);
/// A node counts as full for this long after it last refused a request. That is longer than the
/// time between probes, so it stays full for as long as a write waits for it.
const FULL_FOR: Duration = Duration::from_millis(1500);
/// A file system that has just refused a write often shows a few free blocks.
const LEAST_ROOM: u64 = 256 << 10;

/// A file or a driver that has refused a request for lack of space.
struct FullNode {
    until: Duration,
    /// The least [`Room::free`] that it has been seen with.
    least_free: u64,
}

impl FullNode {
    /// Whether it has room again. The success of a write proves nothing: an overwrite needs no
    /// space.
    fn has_recovered(&mut self, room: Option<Room>, now: Duration) -> bool {
        let has_room = room.is_none_or(|room| {
            self.least_free = self.least_free.min(room.free);
            room.available >= LEAST_ROOM || room.free - self.least_free >= LEAST_ROOM
        });
        has_room && now >= self.until
    }
}

#[derive(Default)]
pub(crate) struct Stalled {
    waiting: Vec<Id>,
    epoch: u64,
    /// By node.
    full: BTreeMap<usize, FullNode>,
    due: Option<Duration>,
}

impl Stalled {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Counts the times that there may have been new room.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// When the timer next fires.
    pub fn due(&self) -> Option<Duration> {
        self.due
    }

    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        self.due.is_some_and(|due| now >= due)
    }

    pub fn add(&mut self, id: Id, now: Duration) {
        self.waiting.push(id);
        self.due.get_or_insert(now + BETWEEN_PROBES);
    }

    /// Notes that there may be new room. Returns all the requests that waited.
    pub fn begin_epoch(&mut self) -> Vec<Id> {
        self.epoch += 1;
        std::mem::take(&mut self.waiting)
    }

    /// Takes the requests that their clients no longer wait for.
    pub fn take_abandoned(
        &mut self,
        requests: &Requests,
        mut is_abandoned: impl FnMut(Client) -> bool,
    ) -> impl Iterator<Item = Id> {
        self.waiting.extract_if(.., move |id| {
            matches!(requests[*id].parent, Parent::Client { client, .. } if is_abandoned(client))
        })
    }

    /// Notes that a node has refused a request for lack of space. Returns an event if that is news.
    #[cold]
    pub fn note_full(
        &mut self,
        node: usize,
        now: Duration,
        room: impl FnOnce() -> Option<Room>,
    ) -> Option<Event> {
        let until = now + FULL_FOR;
        if let Some(known) = self.full.get_mut(&node) {
            known.until = until;
            return None;
        }
        let least_free = room().map_or(0, |room| room.free);
        self.full.insert(node, FullNode { until, least_free });
        self.due.get_or_insert(now + BETWEEN_PROBES);
        Some(Event::Full { node, full: true })
    }

    pub fn forget(&mut self, node: usize) {
        self.full.remove(&node);
    }

    /// Fires the timer. Tells of each node that has room again, and returns the probes to start.
    #[cold]
    pub fn fire(
        &mut self,
        now: Duration,
        requests: &Requests,
        mut room_under: impl FnMut(usize) -> Option<Room>,
        events: &mut Vec<Event>,
    ) -> Vec<Id> {
        self.full.retain(|&node, full| {
            let has_recovered = full.has_recovered(room_under(node), now);
            events.extend(has_recovered.then_some(Event::Full { node, full: false }));
            !has_recovered
        });
        // The oldest of each export. One that is refused again goes to the back.
        let mut exports = BTreeSet::new();
        let is_first =
            |id: &mut Id| exports.insert((requests[*id].node, requests[*id].extent.export));
        let probes = self.waiting.extract_if(.., is_first).collect();
        let goes_on = !self.waiting.is_empty() || !self.full.is_empty();
        self.due = goes_on.then_some(now + BETWEEN_PROBES);
        probes
    }
}

//! Clients' writes that wait for room: in a thin pool, on a host's file system or on a server.
//!
//! They wait here, at the top, and not where the room is lacking. So they hold no buffer, hold up
//! no revoke and no restart, and can be given up when their client leaves.
//!
//! A pool says when it has room again, but a file system does not. So a timer sends one waiting
//! request of each export ahead as a *probe*, and the others follow when a probe has succeeded.
//! The timer runs only while a request waits or a node is full.

use std::collections::BTreeSet;
use std::time::Duration;

use vblk_ring::{Op, Status};

use crate::flow::Parent;
use crate::{Client, Event, Files, Id, Router};

const BETWEEN_PROBES: Duration = Duration::from_millis(500);
/// A node counts as full for this long after it last refused a request. That is longer than the
/// time between probes, so it stays full for as long as a write waits for it.
const FULL_FOR: Duration = Duration::from_millis(1500);
/// A file system that has just refused a write often shows a few free blocks.
const LEAST_ROOM: u64 = 256 << 10;

/// What a file system has left, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// For any user.
    pub available: u64,
    /// With what it keeps back, some of which root may use.
    pub free: u64,
}

/// A file or a driver that has refused a request for lack of space.
struct FullNode {
    node: usize,
    until: Duration,
    /// The least [`Room::free`] that it has been seen with.
    least_free: u64,
}

#[derive(Default)]
pub(crate) struct Stalled {
    requests: Vec<Id>,
    /// Counts the times that there may have been new room.
    pub epoch: u64,
    /// The probes that are in flight.
    probes: Vec<Id>,
    full: Vec<FullNode>,
    /// When the timer next fires.
    pub due: Option<Duration>,
}

impl Stalled {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn forget(&mut self, node: usize) {
        self.full.retain(|it| it.node != node);
    }
}

impl<F: Files> Router<F> {
    /// Looks at a client's request that has ended. Returns true if it is to wait for room instead.
    #[inline]
    pub(crate) fn waits_for_room(&mut self, id: Id, status: &mut Status) -> bool {
        if let Some(position) = self.stalled.probes.iter().position(|probe| *probe == id) {
            self.stalled.probes.swap_remove(position);
            if *status == Status::Ok {
                self.retry_stalled();
            }
        }
        if *status != Status::Full {
            return false;
        }
        // A discard may be ignored. One that waited would hold up the next, which may free space.
        if self.requests[id as usize].op == Op::Discard {
            *status = Status::Ok;
            return false;
        }
        self.stall(id);
        true
    }

    fn stall(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        // The news of room can overtake the request on its way up.
        if request.start_over(self.stalled.epoch) {
            self.arrive(id);
        } else {
            self.gates.release(id);
            self.stalled.requests.push(id);
            self.stalled.due.get_or_insert(self.now + BETWEEN_PROBES);
        }
    }

    pub(crate) fn retry_stalled(&mut self) {
        self.stalled.epoch += 1;
        for id in std::mem::take(&mut self.stalled.requests) {
            self.stall(id);
        }
    }

    /// Fails the waiting writes of clients that no longer wait for them.
    pub fn abandon_stalled(&mut self, mut is_abandoned: impl FnMut(Client) -> bool) {
        let requests = &self.requests;
        let abandoned = self.stalled.requests.extract_if(.., |id| {
            matches!(requests[*id as usize].parent, Parent::Client { client, .. } if is_abandoned(client))
        });
        self.ended.extend(abandoned.map(|id| (id, Status::NoSpace)));
        self.settle();
    }

    /// Notes that a file or a driver has refused a request for lack of space.
    #[cold]
    pub(crate) fn note_full(&mut self, node: usize) {
        let until = self.now + FULL_FOR;
        if let Some(known) = self.stalled.full.iter_mut().find(|it| it.node == node) {
            known.until = until;
            return;
        }
        let least_free = self.room_under(node).map_or(0, |room| room.free);
        self.stalled.full.push(FullNode { node, until, least_free });
        self.stalled.due.get_or_insert(self.now + BETWEEN_PROBES);
        self.events.push(Event::Full { node, full: true });
    }

    fn room_under(&mut self, node: usize) -> Option<Room> {
        self.file_of(node).and_then(|file| self.files.room(file))
    }

    /// Whether a full node has room again. The success of a write proves nothing: an overwrite
    /// needs no space.
    fn has_recovered(&mut self, full: &mut FullNode) -> bool {
        let has_room = self.room_under(full.node).is_none_or(|room| {
            full.least_free = full.least_free.min(room.free);
            room.available >= LEAST_ROOM || room.free - full.least_free >= LEAST_ROOM
        });
        has_room && self.now >= full.until
    }

    /// Fires the timer, if it is due.
    #[inline]
    pub(crate) fn look_for_room(&mut self) -> bool {
        let is_due = self.stalled.due.is_some_and(|due| self.now >= due);
        if is_due {
            self.probe();
        }
        is_due
    }

    #[cold]
    fn probe(&mut self) {
        for mut full in std::mem::take(&mut self.stalled.full) {
            match self.has_recovered(&mut full) {
                true => self.events.push(Event::Full { node: full.node, full: false }),
                false => self.stalled.full.push(full),
            }
        }
        // The oldest of each export. One that is refused again goes to the back.
        let mut exports = BTreeSet::new();
        let is_first = |id: &mut Id| {
            let request = &self.requests[*id as usize];
            exports.insert((request.node, request.extent.export))
        };
        for id in self.stalled.requests.extract_if(.., is_first).collect::<Vec<_>>() {
            self.stalled.probes.push(id);
            self.arrive(id);
        }
        let goes_on = !self.stalled.requests.is_empty() || !self.stalled.full.is_empty();
        self.stalled.due = goes_on.then_some(self.now + BETWEEN_PROBES);
    }
}

//! Which nodes have to be looked at, and when. A step visits only those, so its cost does not grow
//! with the nodes that it does not concern.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::graph::NodeId;

/// How many nodes may be starting at once.
const MAX_STARTS: usize = 16;
/// A start that takes longer is waiting for something, and makes way for another.
const SLOW_START: Duration = Duration::from_millis(500);

/// Sorts the nodes that clients are waiting for before the others.
type Rank = (bool, NodeId);

#[derive(Default)]
pub struct Agenda {
    due: BTreeSet<Rank>,
    timers: BTreeSet<(Duration, Rank)>,
    /// The nodes that are starting, each with when that counts as slow.
    starting: BTreeMap<NodeId, Duration>,
    waiting_to_start: BTreeSet<Rank>,
}

impl Agenda {
    pub fn wake(&mut self, node: NodeId, is_urgent: bool) {
        self.due.insert((!is_urgent, node));
    }

    pub fn wake_at(&mut self, node: NodeId, is_urgent: bool, time: Duration) {
        self.timers.insert((time, (!is_urgent, node)));
    }

    /// Returns whether a node may start now. If not, it is woken when it may.
    pub fn admit(&mut self, node: NodeId, is_urgent: bool, now: Duration) -> bool {
        let has_room = self.starting.len() < MAX_STARTS;
        match has_room {
            true => drop(self.starting.insert(node, now + SLOW_START)),
            false => drop(self.waiting_to_start.insert((!is_urgent, node))),
        }
        has_room
    }

    pub fn start_has_ended(&mut self, node: NodeId) {
        self.starting.remove(&node);
    }

    /// The next node to look at. It may have nothing to do, or be gone.
    pub fn next(&mut self, now: Duration) -> Option<NodeId> {
        while let Some(&(time, rank)) = self.timers.first()
            && time <= now
        {
            self.timers.pop_first();
            self.due.insert(rank);
        }
        self.starting.retain(|_, slow_at| now < *slow_at);
        if self.starting.len() < MAX_STARTS {
            self.due.extend(self.waiting_to_start.pop_first());
        }
        self.due.pop_first().map(|(_, node)| node)
    }

    pub fn deadline(&self) -> Option<Duration> {
        let room = self.starting.values().min().filter(|_| !self.waiting_to_start.is_empty());
        self.timers.first().map(|(time, _)| *time).into_iter().chain(room.copied()).min()
    }
}

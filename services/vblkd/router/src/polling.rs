//! The owner's calls in each turn that poll and publish the rings, and those around a sleep.
//!
//! They walk only the active rings (see `ring.rs`), so their cost does not grow with the number
//! of idle processes.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use crate::node::Node;
use crate::{Event, Files, Router};

/// A ring goes quiet after one or two of these periods without a message. Its process's next
/// message then costs a doorbell, which a busy worker notices within a millisecond.
const IDLE_PERIOD: Duration = Duration::from_millis(10);
/// How long a driver whose ring is quiet may keep memory that nothing uses any more.
const RECALL_PERIOD: Duration = Duration::from_millis(100);

/// What is kept about the rings that are not polled.
#[derive(Default)]
pub(crate) struct QuietRings {
    /// When the active rings are next checked for being idle.
    next_check: Duration,
    /// The drivers that had memory on loan when their rings went quiet.
    borrowers: BTreeSet<usize>,
    /// When those loans are next looked at. `None` after a look, until there is another turn.
    next_recall: Option<Duration>,
}

impl<F: Files> Router<F> {
    /// Acts on a batch of each process's messages. Returns whether there were any.
    pub fn poll(&mut self) -> bool {
        self.forget_the_drained();
        let mut worked = false;
        // Backwards, because a ring may leave the list here, and others may join at its end.
        for position in (0..self.active.len()).rev() {
            let node = self.active[position];
            match self.take_messages(node) {
                Ok(any) => worked |= any,
                Err(fault) => {
                    self.events.push(Event::Misbehaved { node, reason: fault.to_string() });
                    self.detach(node, true);
                }
            }
        }
        worked
    }

    /// Takes the result that [`Files::submit`] left for later.
    pub fn file_finished(&mut self, token: u32, result: io::Result<()>) {
        self.take_file_result(token, result);
        self.settle();
    }

    /// Ends a batch, and names each node whose doorbell must be rung.
    pub fn publish(&mut self, mut ring_doorbell: impl FnMut(usize)) {
        for &index in &self.active {
            let node = self.nodes.get_mut(index);
            if let Some(ring) = node.ring() {
                ring.set_core(self.core);
                if ring.publish() {
                    ring_doorbell(index);
                }
            }
            if let Node::Driver(driver) = node {
                driver.recall_loans(index, &mut self.loans);
            }
        }
    }

    /// Adds the calls that are new to the meters' counters. Returns whether there were any.
    pub fn count_calls(&mut self) -> bool {
        let mut any = false;
        for &index in &self.active {
            if let Some(process) = self.nodes.get_mut(index).process()
                && process.calls != process.counted_calls
            {
                if let Some(meters) = &self.meters {
                    meters.counters.add_calls(index, process.calls - process.counted_calls);
                }
                process.counted_calls = process.calls;
                any = true;
            }
        }
        any
    }

    /// Stops polling the rings that have been idle for a while. An owner that calls this, once a
    /// turn, must pass on every doorbell to [`Self::rung`], also while it is busy.
    #[inline]
    pub fn quiet_idle_rings(&mut self) {
        if self.now >= self.quiet.next_check {
            self.check_for_idle_rings();
        }
    }

    #[cold]
    fn check_for_idle_rings(&mut self) {
        self.quiet.next_check = self.now + IDLE_PERIOD;
        self.active.retain(|&index| {
            let node = self.nodes.get_mut(index);
            let is_quiet = node.ring().is_none_or(|ring| ring.quiet_if_idle());
            if is_quiet && matches!(node, Node::Driver(driver) if driver.has_loans()) {
                self.quiet.borrowers.insert(index);
            }
            !is_quiet
        });
        // The look that precedes a sleep comes first. This one is for a worker that never sleeps.
        self.recall_quiet_loans(RECALL_PERIOD);
    }

    /// Looks at the loans of the drivers whose rings are quiet, if that is overdue by `slack`.
    /// Any turn may let go of lent memory, so each is followed by a look before long.
    fn recall_quiet_loans(&mut self, slack: Duration) {
        let QuietRings { borrowers, next_recall, .. } = &mut self.quiet;
        if borrowers.is_empty()
            || self.now < *next_recall.get_or_insert(self.now + RECALL_PERIOD) + slack
        {
            return;
        }
        *next_recall = None;
        borrowers.retain(|&index| {
            let Node::Driver(driver) = self.nodes.get_mut(index) else { return false };
            driver.recall_loans(index, &mut self.loans);
            driver.has_loans()
        });
    }

    /// Notes that a node's process has rung its doorbell, so that its ring is polled again.
    pub fn rung(&mut self, index: usize) {
        if let Some(ring) = self.nodes.get_mut(index).ring() {
            ring.activate(&mut self.active);
        }
    }

    /// Asks every process for a doorbell. Returns false if there is work already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        for &index in &self.active {
            if let Node::Driver(driver) = self.nodes.get_mut(index) {
                driver.recall_loans(index, &mut self.loans);
            }
        }
        self.recall_quiet_loans(Duration::ZERO);
        self.forget_the_drained();
        let may_sleep = |index: &usize| {
            self.nodes.get_mut(*index).ring().is_none_or(|ring| ring.prepare_to_sleep())
        };
        self.loans.is_empty()
            && self.events.is_empty()
            && self.deferred.is_empty()
            && self.active.iter().all(may_sleep)
    }

    /// When a sleep must end: for a limit, to look for room again, or to take back lent memory.
    pub fn deadline(&self) -> Option<Duration> {
        let dues = [self.gates.deadline(self.now), self.stalled.due(), self.quiet.next_recall];
        dues.into_iter().flatten().min()
    }

    /// Follows [`Self::prepare_to_sleep`], whatever that has returned.
    pub fn awake(&mut self) {
        for &index in &self.active {
            if let Some(ring) = self.nodes.get_mut(index).ring() {
                ring.awake();
            }
        }
    }
}

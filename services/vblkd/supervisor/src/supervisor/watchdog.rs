//! The clock of the router's watchdog. It runs only while a worker asks for it, or while a
//! process owes us an answer.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Phase, Supervisor};
use vblk_protocol::Order;

const TICK: Duration = Duration::from_millis(500);
/// The longest that a process can hang before it is noticed.
pub const TO_NOTICE: Duration = TICK.saturating_mul(vblk_router::PATIENCE as u32 + 1);

#[derive(Default)]
pub struct Clock {
    pub due: Option<Instant>,
    /// The workers that want the next tick.
    pub asking: BTreeSet<usize>,
}

impl Supervisor {
    /// The first start of one of our own is not awaited: it may hash a passphrase for as long as
    /// that takes.
    fn is_awaited(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        let is_quick = node.exports.is_some() || self.users_exec(index).is_some();
        node.function.pid().is_some()
            && (node.phase == Phase::Stopping
                || (node.phase == Phase::Starting && is_quick)
                || self.commands.values().any(|(asked, _)| *asked == index))
    }

    pub(super) fn keep_time(&mut self, now: Instant) {
        let awaited: Vec<_> = (0..self.nodes.len()).filter(|node| self.is_awaited(*node)).collect();
        if self.clock.due.take_if(|due| now >= *due).is_some() {
            let mut workers = std::mem::take(&mut self.clock.asking);
            workers.extend(awaited.iter().flat_map(|node| &self.nodes[*node].workers));
            for worker in workers {
                self.tell_worker(worker, &Order::Tick { awaited: awaited.clone() }, &[]);
            }
        }
        if !self.clock.asking.is_empty() || !awaited.is_empty() {
            self.clock.due.get_or_insert(now + TICK);
        }
    }
}

//! The clock by which the router's workers notice a process that hangs. It runs only while a worker
//! asks for it, or while a process owes the supervisor an answer.

use std::collections::BTreeSet;
use std::time::Duration;

use vblk_protocol::Order;

use crate::effect::Effect;
use crate::graph::NodeId;
use crate::stack::Stack;

const TICK: Duration = Duration::from_millis(500);
/// The longest that a process can hang before it is noticed.
pub const TO_NOTICE: Duration = TICK.saturating_mul(vblk_router::PATIENCE as u32 + 1);

#[derive(Default)]
pub struct Watchdog {
    pub due: Option<Duration>,
    /// The workers that want the next tick.
    pub asking: BTreeSet<usize>,
    /// The nodes whose process owes an answer.
    pub awaited: BTreeSet<NodeId>,
}

impl Watchdog {
    pub fn keep_time(&mut self, stack: &mut Stack) {
        let now = stack.now.elapsed;
        if self.due.take_if(|due| now >= *due).is_some() {
            let mut workers = std::mem::take(&mut self.asking);
            workers.extend(self.awaited.iter().flat_map(|node| &stack.facts[*node].workers));
            for worker in workers.into_iter().filter(|_| stack.has_router) {
                let awaited = self.awaited.iter().copied().collect();
                stack.effects.push(Effect::TellWorker(worker, Order::Tick { awaited }));
            }
        }
        if !self.asking.is_empty() || !self.awaited.is_empty() {
            self.due.get_or_insert(now + TICK);
        }
    }
}

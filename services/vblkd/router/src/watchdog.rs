//! Notices a process that has work and ignores a ping.
//!
//! Time is counted in the owner's ticks, so a host that was suspended finds nothing overdue, and
//! nothing is done per request.

use crate::flow::Stage;
use crate::node::State;
use crate::{Event, Files, Router};

/// How many ticks a process has to answer a ping.
pub const PATIENCE: u8 = 8;

#[derive(Default)]
pub(crate) struct Watch {
    /// False for a driver that may rightly be silent.
    enabled: bool,
    /// How many ticks ago the unanswered ping was sent.
    waited: Option<u8>,
}

impl Watch {
    pub fn new(enabled: bool) -> Self {
        Self { enabled, waited: None }
    }
}

impl<F: Files> Router<F> {
    /// Whether there is a reason for another [`Self::tick`].
    pub fn needs_tick(&self) -> bool {
        let busy = self.requests.len() > self.stalled.len() + self.gates.waiting();
        let mut watches = self.attached.iter().map(|index| &self.nodes[*index].watch);
        watches.any(|watch| watch.enabled && (busy || watch.waited.is_some()))
    }

    /// Pings each process that has requests or is `awaited`, and names it for its doorbell.
    /// Detaches those that have not answered in time.
    pub fn tick(&mut self, awaited: &[usize], mut ring: impl FnMut(usize)) {
        let mut has_work: Vec<_> = self.nodes.iter().map(|node| !node.parked.is_empty()).collect();
        for (_, request) in &self.requests {
            if let Stage::Called { .. } = request.stage {
                has_work[request.node] = true;
            }
        }
        for index in self.attached.clone() {
            let node = &mut self.nodes[index];
            // A driver that is starting has a device to wait for.
            let listens = node.peer.is_some() || node.state == State::Serving;
            let has_work = listens && (has_work[index] || awaited.contains(&index));
            let waited = node.watch.waited.filter(|_| !node.channel().0.is_echoed());
            node.watch.waited = match waited {
                Some(waited) => Some(waited + 1),
                None if node.watch.enabled && has_work => {
                    node.channel().0.ping();
                    ring(index);
                    Some(0)
                }
                None => None,
            };
            if node.watch.waited == Some(PATIENCE) {
                self.events.push(Event::Hung { node: index });
                self.detach(index, true);
            }
        }
    }
}

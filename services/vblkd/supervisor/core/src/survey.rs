//! Asks the router's workers who is attached. Each question has a number of its own, so a late
//! answer is never taken for the answer to a newer one.

use std::collections::BTreeSet;
use std::time::Duration;

use vblk_protocol::{Clients, Order};

use crate::effect::Effect;
use crate::graph::NodeId;
use crate::stack::Stack;

/// How long the workers have to answer.
pub const TO_ANSWER: Duration = Duration::from_secs(5);

/// A whole disk, or one of its endpoints.
pub type Entrance = (NodeId, Option<u64>);

pub struct Survey {
    question: u64,
    workers: BTreeSet<usize>,
    unanswered: usize,
    pub clients: Clients,
}

impl Survey {
    /// Asks about these entrances, which let no new client in until [`Self::end`]. Without any, it
    /// asks every worker for the clients that would not outlive the router.
    pub fn ask(stack: &mut Stack, entrances: &[Entrance]) -> Self {
        let question = stack.unique();
        let worker_of = |entrance: &Entrance| stack.facts[entrance.0].workers[0];
        let workers: BTreeSet<_> = match entrances {
            [] => (0..stack.host.workers).collect(),
            _ => entrances.iter().map(worker_of).collect(),
        };
        for &worker in &workers {
            let seal = entrances.iter().copied().filter(|it| worker_of(it) == worker).collect();
            stack.effects.push(Effect::TellWorker(worker, Order::Survey { question, seal }));
        }
        Self { question, unanswered: workers.len(), workers, clients: Clients::default() }
    }

    pub fn hear(&mut self, question: u64, clients: &Clients) {
        if question == self.question {
            self.unanswered = self.unanswered.saturating_sub(1);
            self.clients.stranded.extend(clients.stranded.iter().cloned());
            self.clients.attached.extend(&clients.attached);
        }
    }

    pub fn is_answered(&self) -> bool {
        self.unanswered == 0
    }

    pub fn end(self, stack: &mut Stack) {
        for worker in self.workers.into_iter().filter(|_| stack.has_router) {
            stack
                .effects
                .push(Effect::TellWorker(worker, Order::Unseal { question: self.question }));
        }
    }
}

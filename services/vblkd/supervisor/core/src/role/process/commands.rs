//! The commands that a node's process owes an answer to, and those that wait for it to start.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde_json::Value;
use vblk_function::control::{DriverOrder, Order};

use crate::effect::Effect;
use crate::facts::Phase;
use crate::graph::NodeId;
use crate::stack::{Asker, Stack, printable};

/// How long a command waits for a process that is starting.
const PATIENCE: Duration = Duration::from_secs(10);

struct Waiting {
    asker: Asker,
    method: String,
    params: Value,
    deadline: Duration,
}

#[derive(Default)]
pub struct Commands {
    waiting: VecDeque<Waiting>,
    sent: BTreeMap<u64, Asker>,
}

impl Commands {
    pub fn any_is_sent(&self) -> bool {
        !self.sent.is_empty()
    }

    pub fn add(&mut self, stack: &Stack, asker: Asker, method: String, params: Value) {
        let deadline = stack.now.elapsed + PATIENCE;
        self.waiting.push_back(Waiting { asker, method, params, deadline });
    }

    /// Sends or refuses the commands that wait, as far as the node's phase decides that.
    pub fn pursue(&mut self, stack: &mut Stack, node: NodeId, phase: &Phase) {
        while let Some(first) = self.waiting.front()
            && (*phase != Phase::Starting || stack.has_come(node, first.deadline))
            && let Some(Waiting { asker, method, params, .. }) = self.waiting.pop_front()
        {
            let refusal = match phase {
                Phase::Up => {
                    let id = stack.unique();
                    self.sent.insert(id, asker);
                    let order = DriverOrder::Order(Order::Command { id, method, params });
                    stack.effects.push(Effect::TellProcess(node, order));
                    continue;
                }
                Phase::Failed(reason) => format!("has failed: {reason}"),
                Phase::Starting => "is starting; try again".into(),
                Phase::Stopping | Phase::Stopped => "is stopping".into(),
            };
            stack.answer(asker, Err(format!("{} {refusal}", stack.title(node))));
        }
    }

    pub fn reply(
        &mut self,
        stack: &mut Stack,
        node: NodeId,
        id: u64,
        result: Result<Value, String>,
    ) {
        if let Some(asker) = self.sent.remove(&id) {
            let title = stack.title(node);
            stack.answer(asker, result.map_err(|error| format!("{title}: {}", printable(&error))));
        }
    }

    pub fn process_has_ended(&mut self, stack: &mut Stack, node: NodeId) {
        for asker in std::mem::take(&mut self.sent).into_values() {
            let title = stack.title(node);
            let error =
                format!("{title} died before it answered; look whether the command took effect");
            stack.answer(asker, Err(error));
        }
    }
}

//! How long a change waits at each stage, and what it does when nothing has moved by then.

use std::time::Duration;

use super::rollout::Rollout;
use super::{Stage, Underway};
use crate::facts::Goal;
use crate::graph::NodeId;
use crate::nodes::Nodes;
use crate::shutdown::STOP_TIMEOUT;
use crate::survey::TO_ANSWER;

/// How long a change waits for its own nodes, or for another change, without any progress.
pub const PATIENCE: Duration = STOP_TIMEOUT;
/// The same for the host's checks and the record, and for nodes that it only refreshes or puts back.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);

impl Underway {
    /// The nodes that the present stage waits for.
    pub(super) fn awaited(&self, nodes: &Nodes) -> impl Iterator<Item = NodeId> {
        let retires = matches!(self.stage, Stage::Retiring | Stage::Applying);
        let going = self.rollout.iter().filter(move |_| retires).flat_map(|it| it.going(nodes));
        self.rollout.iter().flat_map(Rollout::working).chain(going)
    }

    pub(super) fn renew_deadline(&mut self, nodes: &Nodes) {
        let is_own = |node| {
            self.rollout
                .as_ref()
                .is_some_and(|it| it.vital.contains(&node) || it.leaving.contains_key(&node))
        };
        let patience = match self.stage {
            Stage::AwaitingRouter | Stage::Surveying => TO_ANSWER,
            Stage::Commanding => PATIENCE,
            Stage::OpeningStores | Stage::Retiring | Stage::Applying
                if self.errors.is_empty() && self.awaited(nodes).any(is_own) =>
            {
                PATIENCE
            }
            _ => SHORT_PATIENCE,
        };
        self.deadline = nodes.stack.now.elapsed + patience;
    }

    /// Nothing has moved until the deadline. The change goes on without the nodes that are not its
    /// own, gives up those that leave, and fails for any other.
    pub(super) fn lose_patience(&mut self, nodes: &mut Nodes) {
        let awaited = Vec::from_iter(self.awaited(nodes));
        let Some(rollout) = &mut self.rollout else { return };
        let is_typing = |node: &NodeId| nodes.process(*node).is_some_and(|it| it.awaits_a_person());
        let is_withdrawing = matches!(self.stage, Stage::Withdrawing);
        let (working, going): (Vec<_>, Vec<_>) =
            awaited.into_iter().partition(|it| !rollout.leaving.contains_key(it));
        let (vital, others): (Vec<_>, Vec<_>) =
            working.into_iter().partition(|it| rollout.vital.contains(it) && !is_withdrawing);
        let late =
            |nodes: &Nodes, node| format!("{} has not followed in time", nodes.stack.title(node));
        if vital.iter().any(is_typing) {
            // A person may take as long as they like.
        } else if let Some(&node) = vital.first().filter(|_| self.undo.is_some()) {
            self.errors.push(late(nodes, node));
        } else if !others.is_empty() || !vital.is_empty() {
            self.result.notes.extend(others.iter().map(|node| late(nodes, *node)));
            self.errors.extend(vital.iter().map(|node| late(nodes, *node)));
            others.into_iter().chain(vital).for_each(|node| rollout.skip(nodes, node));
        } else if self.change.command.is_none()
            && going.iter().any(|it| nodes.stack.facts[*it].goal != Goal::Abandon)
        {
            rollout.abandon(nodes);
        } else {
            // They go when they can. Until then nothing else may write where they did.
            for node in going {
                let line = format!("{} is still closing", nodes.stack.title(node));
                match self.change.command {
                    Some(_) => self.errors.push(line),
                    None => self.result.notes.push(line),
                }
                rollout.leaving.remove(&node);
            }
        }
        self.renew_deadline(nodes);
        if self.stage_is_abandoning(nodes) {
            self.deadline = nodes.stack.now.elapsed + TO_ANSWER;
        }
    }

    fn stage_is_abandoning(&self, nodes: &Nodes) -> bool {
        self.awaited(nodes).all(|node| nodes.stack.facts[node].goal == Goal::Abandon)
    }

    /// A command that took effect late would do so under clients.
    pub(super) fn cancel_command_if(&mut self, nodes: &mut Nodes, is_overdue: bool) {
        if is_overdue {
            let node = self.commanded.as_ref().and_then(|name| nodes.stack.graph.find(name));
            node.and_then(|node| nodes.with_process(node, |it, stack| it.cancel_commands(stack)));
            self.renew_deadline(nodes);
        }
    }
}

//! The end of a run: the nodes stop from the top down, the record is written, and the router lets
//! go of the files.

use std::time::Duration;

use vblk_config::Kind;

use crate::effect::Effect;
use crate::facts::Phase;
use crate::nodes::Nodes;

/// How long one node may take to stop before the stack is ended without it.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(60);
/// How long each of the steps after that may take.
const LAST_STEP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(PartialEq)]
enum Stage {
    /// This many nodes were active at the last look.
    Stopping {
        active: usize,
    },
    Recording,
    /// If the files went with the router, its io_uring would hold their locks until the kernel
    /// gets round to that.
    ClosingFiles,
    Done,
}

pub struct Shutdown {
    stage: Stage,
    pub deadline: Duration,
}

impl Shutdown {
    pub fn begin(nodes: &mut Nodes) -> Self {
        nodes.stack.is_stopping = true;
        nodes.wake_all();
        let stage = Stage::Stopping { active: nodes.active.len() };
        Self { stage, deadline: nodes.stack.now.elapsed + STOP_TIMEOUT }
    }

    /// Moves it on by one stage if it can. Returns whether it did.
    pub fn pursue(&mut self, nodes: &mut Nodes, has_lost_router: bool) -> bool {
        let now = nodes.stack.now.elapsed;
        let is_overdue = now >= self.deadline;
        self.stage = match self.stage {
            Stage::Stopping { .. } if nodes.active.is_empty() || has_lost_router || is_overdue => {
                let stack = &mut nodes.stack;
                let stuck = nodes.active.iter().rfind(|node| !stack.is_held(**node));
                if let Some(&stuck) = stuck.filter(|_| is_overdue) {
                    stack
                        .outcome
                        .errors
                        .push(format!("{} did not stop in time", stack.title(stuck)));
                }
                for &node in stack.graph.wanted() {
                    if stack.facts[node].phase == Phase::Stopped && stack.has_opened(node) {
                        stack.recorder.edit().end_adoption(&stack.graph.spec(node).name);
                    }
                }
                stack.recorder.retry();
                Stage::Recording
            }
            Stage::Stopping { active } if nodes.active.len() < active => {
                self.deadline = now + STOP_TIMEOUT;
                self.stage = Stage::Stopping { active: nodes.active.len() };
                return false;
            }
            Stage::Recording if !nodes.stack.recorder.is_behind() || is_overdue => {
                let graph = &nodes.stack.graph;
                let files =
                    graph.all().filter(|node| matches!(graph.spec(*node).kind, Kind::File(_)));
                let files: Vec<_> = files.filter(|_| nodes.active.is_empty()).collect();
                files.into_iter().for_each(|file| nodes.remove_from_router(file));
                Stage::ClosingFiles
            }
            Stage::ClosingFiles if !nodes.any_is_being_removed() || is_overdue => {
                self.exit(nodes);
                return false;
            }
            _ => return false,
        };
        self.deadline = now + LAST_STEP_TIMEOUT;
        true
    }

    pub fn exit(&mut self, nodes: &mut Nodes) {
        if std::mem::replace(&mut self.stage, Stage::Done) != Stage::Done {
            nodes.stack.effects.push(Effect::Exit(nodes.stack.outcome.clone()));
        }
    }
}

//! Which client may write to a disk. That is kept here, so that it outlives the router.

use serde_json::Value;

use super::{Answer, Supervisor};

#[derive(Default)]
pub struct State {}

impl Supervisor {
    /// The client that has the disk, as `status` shows it.
    pub(super) fn client_of(&self, node: usize) -> Option<String> {
        let State {} = self.nodes[node].claim;
        None
    }

    pub(super) fn disk_command(&mut self, _node: usize, method: &str, _: Value, answer: Answer) {
        let _ = answer.send(Err(format!("a disk has no command {method}")));
    }
}

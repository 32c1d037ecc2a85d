//! How the control layer changes the running graph, and asks about one node of it.

use std::sync::{Arc, MutexGuard};

use serde::Deserialize;
use vblk_config::Config;

use super::configs::Proposal;
use super::{Error, Server};
use crate::supervisor::{Ask, Changes, Interlude, NodeStatus, Request, Status};

/// The supervisor applies what differs between `before` and `after`, whole or not at all.
pub(crate) struct Change {
    pub before: Arc<Config>,
    pub after: Arc<Config>,
    /// Hang up on the clients of whatever leaves.
    pub force: bool,
    /// The legs whose mirror may destroy what they hold.
    pub overwrite: Vec<String>,
    /// Also try again what has failed, and follow what has grown.
    pub is_reload: bool,
    /// A command that runs while all that is on one export is stopped.
    pub command: Option<Interlude>,
}

impl Change {
    pub(super) fn between(before: &Arc<Config>, after: &Arc<Config>) -> Self {
        Self {
            before: before.clone(),
            after: after.clone(),
            force: false,
            overwrite: Vec::new(),
            is_reload: false,
            command: None,
        }
    }

    pub(super) fn of(proposal: &Proposal) -> Self {
        Self::between(&proposal.before, &proposal.after)
    }
}

impl Server {
    /// Returns when the change has been made, or has been refused or undone.
    pub(super) fn submit(&self, change: Change) -> Result<Changes, Error> {
        let Change { before, after, force, overwrite, is_reload, command } = change;
        let _turn = self.supervisors_turn();
        if is_reload || command.is_some() {
            self.check_key_files();
        }
        if let Some(command) = command {
            return self.ask(Ask::Interlude(command)).map(|_| Changes::default());
        }
        // This supervisor takes whole configs.
        let mut config = after.clone();
        if !Arc::ptr_eq(&before, &self.config()) {
            let mut files = self.config().sources().clone();
            for name in before.sources().differences(after.sources()) {
                files.set(&name, after.sources().get(&name).cloned());
            }
            config = files.link().map_err(Error::misuse)?.into();
        }
        let changes = self.ask(Ask::Reload(Request { config, force, overwrite }))?;
        Changes::deserialize(changes).map_err(Error::failed)
    }

    /// This supervisor makes one change at a time.
    pub(super) fn supervisors_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().expect("nobody panics with it")
    }

    pub(super) fn node_status(&self, name: &str) -> Result<NodeStatus, Error> {
        let status = Status::deserialize(self.ask(Ask::Status)?).map_err(Error::failed)?;
        let node = status.nodes.into_iter().find(|node| node.name == name);
        node.ok_or_else(|| Error::failed(format!("{name} has been removed")))
    }
}

//! How the control layer changes the running graph, and finds out how its nodes are.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use serde::Deserialize;
use vblk_config::Config;
use vblk_function::Health;
use vblk_supervisor_core::{Changes, Edits, ExclusiveCommand, NodeStatus, Request, Status};

use super::configs::Proposal;
use super::{Error, Server};
use crate::executor::{Executor, classifier_reader};

/// A file system that takes longer is not waited for, and its files count as they did before.
const PATIENCE_WITH_PATHS: Duration = Duration::from_secs(1);
/// How long a status waits for mirrors to read their headers. A later one shows what they found.
const PATIENCE_WITH_LEGS: Duration = Duration::from_millis(250);
const PATIENCE_WITH_STARTS: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(20);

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
    pub command: Option<ExclusiveCommand>,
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
        // These may close the last copy of a file or of a key that is no longer at its path.
        if is_reload || command.is_some() {
            self.look_at_paths();
        }
        let edits = Edits::between(Some(&before), &after, is_reload, classifier_reader());
        let overwrite = overwrite.into_iter().collect();
        let change = vblk_supervisor_core::Change { edits, force, overwrite, is_reload, command };
        let changes = self.request(Request::Change(change))?;
        Ok(Changes::deserialize(changes).unwrap_or_default())
    }

    pub(super) fn status(&self, with_traffic: bool) -> Result<Status, Error> {
        let (answer, answers) = mpsc::channel();
        self.executor.call(move |executor| executor.look_at_legs(&answer));
        let deadline = Instant::now() + PATIENCE_WITH_LEGS;
        self.look_at_paths();
        while answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok() {}
        self.executor
            .query(move |executor| Ok(executor.status(with_traffic)))
            .map_err(Error::failed)
    }

    /// Takes no new look at any path.
    pub(super) fn node_status(&self, name: &str) -> Result<NodeStatus, Error> {
        let name = name.to_owned();
        self.executor.query(move |executor| executor.node_status(&name)).map_err(Error::failed)
    }

    /// The status of a node, after a short wait for it to start if it is about to.
    pub(super) fn status_once_started(&self, name: &str) -> Result<NodeStatus, Error> {
        let deadline = Instant::now() + PATIENCE_WITH_STARTS;
        loop {
            let status = self.node_status(name)?;
            if status.state != Health::Restarting || Instant::now() >= deadline {
                return Ok(status);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    /// Fails if a command to this node might wait for a server.
    pub(super) fn check_no_server_is_away(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        let check = move |executor: &mut Executor| match executor.absent_server_below(&name) {
            Some(remote) => Err(format!("{name} cannot change while {remote} has no connection")),
            None => Ok(()),
        };
        self.executor.query(check).map_err(Error::failed)
    }

    pub(super) fn evict(&self, disk: String) -> Result<serde_json::Value, Error> {
        super::find(&self.config(), &disk, "disk")?;
        self.executor
            .ask(move |executor, answer| executor.evict(&disk, answer))
            .map_err(Error::failed)
    }

    fn look_at_paths(&self) {
        self.check_key_files();
        let (done, all_done) = mpsc::channel();
        self.executor.call(move |executor| executor.look_at_paths(&done));
        let _ = all_done.recv_timeout(PATIENCE_WITH_PATHS);
    }
}

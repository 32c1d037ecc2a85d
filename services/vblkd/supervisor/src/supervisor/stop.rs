//! Stops nodes from the top down: all of them, or those that a reload takes away.

use std::time::{Duration, Instant};

use vblk_config::Kind;

use super::{Phase, Supervisor};

/// How long one node may take to stop before the stack is ended without it.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(60);

impl Supervisor {
    pub(super) fn stop(&mut self) {
        self.stopping.get_or_insert(Instant::now() + STOP_TIMEOUT);
        self.settled = true;
    }

    pub(super) fn stop_nodes(&mut self) {
        if self.stop_unneeded(&(0..self.nodes.len()).collect::<Vec<_>>()) {
            self.stopping = Some(Instant::now() + STOP_TIMEOUT);
        }
    }

    /// Its children in the config, and those that it last opened with.
    pub(super) fn below(&self, node: usize) -> impl Iterator<Item = usize> {
        let opened_with = self.nodes[node].children.iter().map(|it| &it.1);
        self.config.nodes[node].on.iter().chain(opened_with).map(|edge| edge.node)
    }

    /// Returns whether any of these has come a step closer to stopping. A node keeps running, and
    /// is even restarted, until nothing above it can need it.
    pub(super) fn stop_unneeded(&mut self, which: &[usize]) -> bool {
        let (config, mut needed) = (self.config.clone(), vec![false; self.nodes.len()]);
        for node in (0..self.nodes.len()).filter(|node| self.nodes[*node].is_active()) {
            self.below(node).for_each(|child| needed[child] = true);
        }
        let mut moved = false;
        for &index in which.iter().filter(|index| !needed[**index]) {
            let next = match (&self.nodes[index].phase, &config.nodes[index].kind) {
                // It has had clients, so it must come back to be flushed.
                (Phase::Waiting, Kind::Disk(_)) if self.nodes[index].exports.is_some() => {
                    Phase::Waiting
                }
                (Phase::Starting | Phase::Up, Kind::Disk(disk)) => self.close_disk(index, disk),
                (Phase::Up, Kind::File(_)) | (Phase::Waiting | Phase::Starting, _) => {
                    Phase::Stopped
                }
                (Phase::Up, _) => self.stop_function(index),
                (phase, _) => phase.clone(),
            };
            moved |= std::mem::replace(&mut self.nodes[index].phase, next.clone()) != next;
        }
        if moved {
            self.stop_unneeded(which);
        }
        moved
    }

    /// A step of stopping has ended.
    pub(super) fn stopped(&mut self, node: usize, result: Result<(), String>) {
        self.nodes[node].phase = Phase::Stopped;
        let Err(error) = result.map_err(|error| format!("{}: {error}", self.title(node))) else {
            return;
        };
        match self.stopping {
            Some(_) => self.errors.push(error),
            None => self.say(error),
        }
    }
}

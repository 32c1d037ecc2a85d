//! What is known of a node that other nodes and changes go by. The rest is its role's own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use vblk_function::control::Server;
use vblk_function::{Geometry, Health};
use vblk_router::Share;

use crate::event::{Sight, Ticket};
use crate::graph::{Edge, Spec};

/// A role's state, as it looks from outside.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Phase {
    /// Requests to it wait.
    #[default]
    Starting,
    Up,
    Stopping,
    Stopped,
    /// Requests to it fail.
    Failed(String),
}

impl Phase {
    pub fn is_active(&self) -> bool {
        !matches!(self, Self::Stopped | Self::Failed(_))
    }

    pub fn failure(&self) -> Option<&String> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }
}

/// What a node is to do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Goal {
    /// Wait until the change that has added it says so.
    #[default]
    Wait,
    Run,
    /// Stop cleanly, once nothing above needs it.
    Stop,
    /// The same, without waiting for a last flush.
    Abandon,
}

/// What a node serves. It stays valid while the node starts again.
#[derive(Clone, Debug, Default)]
pub struct Served {
    /// By number: the name that was opened, and its shape or why that is not there.
    pub exports: Vec<Option<(String, Result<Geometry, String>)>>,
    pub size: u64,
    /// What it last opened on. A mirror needs a leg until it has opened without it.
    pub children: Vec<OpenedOn>,
}

#[derive(Clone, Debug)]
pub struct OpenedOn {
    pub name: String,
    pub edge: Edge,
    /// These two are the child's, which may be gone by now.
    pub birth: u64,
    pub spec: Arc<Spec>,
}

/// Counts the requests to bring a running node up to date, and those that it has dealt with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Refresh {
    pub asked: u64,
    pub done: u64,
    /// It is also to try again whatever it lacks, such as a leg or a volume.
    pub retries: bool,
}

impl Refresh {
    pub fn is_due(&self) -> bool {
        self.done < self.asked
    }
}

/// What the change that is working on a node means for it.
#[derive(Clone, Debug)]
pub struct Terms {
    pub change: Ticket,
    /// The node's failure to start undoes the change, and is not held against the node.
    pub is_on_trial: bool,
    pub can_undo: bool,
    pub is_undoing: bool,
    pub is_forced: bool,
    /// The legs whose mirror may destroy what they hold.
    pub overwrite: Arc<BTreeSet<String>>,
}

#[derive(Debug, Default)]
pub struct Facts {
    /// Tells the node from all others that have had its id.
    pub birth: u64,
    /// The change that added it has taken away a node of the same name.
    pub replaces_another: bool,
    pub phase: Phase,
    pub goal: Goal,
    /// Set from its first successful start on.
    pub served: Option<Served>,
    /// The spec that it goes on with until a change lets it have the one in the graph.
    pub pinned: Option<Arc<Spec>>,
    pub refresh: Refresh,
    /// One for each change that is working on it. Only one of those alters its spec.
    pub terms: Vec<Terms>,
    /// One, unless it is a drive, a pool or below a pool. A process's rings go by their position here.
    pub workers: Vec<usize>,
    /// The exports that must stay for its sake.
    pub holds: Vec<Edge>,
    /// Clients are waiting for it, so it starts before others.
    pub is_urgent: bool,

    pub health: (Health, String),
    pub health_log: LogLimit,
    pub sight: Sight,
    /// For a file or a driver: how many workers have found it out of space.
    pub lacks_space: usize,
    /// For a file: it is on storage that other hosts can reach.
    pub is_shared: bool,
    /// For a remote: how it stands with its server.
    pub server: Option<Server>,
    /// For a remote: requests fail when its server is away, and do not wait.
    pub gives_up: bool,
    /// For a mirror: the legs that are in sync.
    pub whole_children: Vec<String>,
    /// For a disk.
    pub share: Share,
    pub serial: String,
}

impl Facts {
    /// The terms that count.
    pub fn terms(&self) -> Option<&Terms> {
        self.terms.iter().max_by_key(|terms| terms.is_on_trial)
    }
}

/// Lets one source log twenty lines in ten seconds.
#[derive(Debug, Default)]
pub struct LogLimit {
    until: Duration,
    count: u32,
}

impl LogLimit {
    pub fn allows(&mut self, source: &str, now: Duration) -> bool {
        if now >= self.until {
            *self = Self { until: now + Duration::from_secs(10), count: 0 };
        }
        self.count = self.count.saturating_add(1);
        if self.count == 21 {
            log::warn!("{source}: further lines are left out for up to ten seconds");
        }
        self.count <= 20
    }
}

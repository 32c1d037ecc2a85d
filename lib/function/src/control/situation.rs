//! What the supervisor knows at a function's start that the node's own config does not say.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The circumstances of one start. Each function reads what concerns it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Situation {
    /// The start is part of a change of the config, so `volumes` counts although the node has
    /// been open before.
    pub is_reloaded: bool,
    /// That change is forced: even a child that another host may be using may be overwritten.
    pub is_forced: bool,
    /// The node has had a child that it no longer has.
    pub has_dropped_a_child: bool,
    /// One for each of the node's children.
    pub children: Vec<Standing>,
    pub force: Option<Force>,
    pub host: Host,
    /// The time, in seconds since 1970.
    pub now: u64,
    /// What messages call the node's secret, usually a file's path. None if it is typed.
    pub key_name: Option<String>,
    /// For a mirror: the size of its table of sums.
    pub sums_bytes: Option<usize>,
    /// For a pool: the volumes to make or grow, with their sizes.
    pub volumes: BTreeMap<String, u64>,
    /// How many rings it has besides the first. A user's function has none, and is not told so.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub more_rings: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Situation {
    pub fn standing(&self, child: u8) -> Standing {
        self.children.get(usize::from(child)).copied().unwrap_or_default()
    }
}

/// What has become of one child since the node last opened, and who else can get at it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Standing {
    /// The node has not had it before, and refuses to start if it cannot use it.
    pub is_new: bool,
    /// It may have lost what was not flushed.
    pub is_reopened: bool,
    /// It may be filled anew, whatever it holds, unless it is the node's already.
    pub may_overwrite: bool,
    /// A remote driver serves it, or some of it, over the network. So it can lose power while this
    /// machine does not.
    pub is_far: bool,
    /// It is far, and another function lies between it and that driver.
    pub is_layered: bool,
    /// Another host can reach it: it is far, or on storage that the kernel gets over a network.
    pub is_shared: bool,
    /// Its driver has found that another stack writes it.
    pub is_taken: bool,
    /// The longest `timeout` of the remotes that it is on.
    pub timeout: Option<Duration>,
}

/// The user has declared one leg of a mirror to be right.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Force {
    pub leg: String,
    /// Nothing is to change: the process only says what the force would cost, as a [`Preview`].
    pub is_preview: bool,
}

/// The stack that a node belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Host {
    /// Differs between any two machines, and between any two stacks on one.
    pub id: [u8; 16],
    /// For messages only.
    pub name: String,
    /// Where its config is. Only a supervisor reads this.
    pub place: String,
    /// None until the supervisor has looked, which the process asks for with a [`Question`].
    pub previous: Option<Whereabouts>,
}

/// What has become of the config of the stack that last owned a store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Whereabouts {
    /// It was on another machine, or there is no telling.
    #[default]
    Unknown,
    StillThere,
    /// It has left its path on this machine, or is this very config.
    Gone,
}

/// The error with which a function asks to be started again with [`Host::previous`]. It holds the
/// [`Host::place`] of the owner that its store names.
#[derive(Clone, Debug, thiserror::Error)]
#[error("what has become of {0}?")]
pub struct Question(pub String);

/// The error with which a mirror says what a [`Force`] would cost.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Preview(pub String);

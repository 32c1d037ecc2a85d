//! How a running function or driver is given new exports, settings and sizes.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Child, Geometry};

/// What is to change. It names nothing else, so its cost does not grow with the number of exports.
///
/// A process gets one at a time. The router has been told of new export numbers and of grown
/// children before. If the process dies meanwhile, its successor is started with all of the change.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Update {
    pub settings: Option<Value>,
    /// The same children in the same order, of which some have grown.
    pub children: Option<Vec<Child>>,
    /// The number and the name of each export that changes. An empty name withdraws one that
    /// nothing uses any more, and a known name that has failed is tried again.
    pub exports: Vec<(usize, String)>,
    /// For a pool: the volumes to make or grow, with their sizes.
    pub volumes: BTreeMap<String, u64>,
    /// Those volumes that must not be made, because they have had data.
    pub must_exist: Vec<String>,
    /// For a pool: whether its child is on the network now.
    pub is_far: Option<bool>,
    /// For a mirror: [`super::Standing::timeout`] of each child, if any has changed.
    pub timeouts: Option<Vec<Option<Duration>>>,
}

/// The answer to an [`Update`].
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Updated {
    Done {
        /// By number, the exports that are new or have changed, or why one is not there.
        exports: Vec<(usize, Result<Geometry, String>)>,
        /// The node's own size, for display.
        size: u64,
        /// What it has made, for display.
        made: Vec<String>,
    },
    /// It serves on as it was, for this reason.
    Refused(String),
    /// Only a new process can do this. Nothing has changed.
    NeedsRestart,
}

impl Update {
    /// The name and the geometry of a function's only child, if that may have grown.
    pub fn only_child(&self) -> anyhow::Result<Option<(&str, Geometry)>> {
        self.children.as_deref().map(super::only_child).transpose()
    }
}

impl Updated {
    /// The answer of a function that has one export. That has been served, so it is not fresh.
    pub fn of(geometry: Geometry) -> Self {
        let geometry = Geometry { fresh: false, ..geometry };
        Self::Done { exports: vec![(0, Ok(geometry))], size: geometry.size, made: Vec::new() }
    }
}

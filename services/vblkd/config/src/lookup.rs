//! Questions that a loaded config answers.

use std::path::PathBuf;

use crate::graph::{Config, Edge, Kind};
use crate::paths::CONTROL_SOCKET;

impl Config {
    /// The index in [`Config::nodes`] of the node with this name.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.name == name)
    }

    /// An edge as `on` spells it: `safe`, `pool/web` or `pool/web@monday`.
    pub fn edge_name(&self, edge: Edge) -> String {
        let node = &self.nodes[edge.node];
        match &*node.exports[edge.export] {
            "" => node.name.clone(),
            export => format!("{}/{export}", node.name),
        }
    }

    /// Whether `POOL/VOLUME` or `POOL/VOLUME@NAME` stands in an `on` or in `volumes`.
    pub fn names_volume(&self, full_name: &str) -> bool {
        let Some((pool, name)) = full_name.split_once('/') else { return false };
        self.find(pool).map(|pool| &self.nodes[pool]).is_some_and(|pool| {
            matches!(&pool.kind, Kind::Snap(snap) if snap.volumes.contains_key(name))
                || pool.exports.iter().any(|export| export == name)
        })
    }

    pub fn control_socket(&self) -> PathBuf {
        self.run_dir.join(CONTROL_SOCKET)
    }
}

impl Kind {
    /// The `KIND` of `[KIND.NAME]`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::File(_) => "file",
            Self::Nvme(_) => "nvme",
            Self::Remote(_) => "remote",
            Self::Mirror(_) => "mirror",
            Self::Snap(_) => "snap",
            Self::Crypt(_) => "crypt",
            Self::Slice(_) => "slice",
            Self::Stripe(_) => "stripe",
            Self::Cache(_) => "cache",
            Self::Function(_) => "function",
            Self::Disk(_) => "disk",
        }
    }
}

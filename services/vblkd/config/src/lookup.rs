//! Questions that a loaded config answers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::graph::{Edge, Kind};
use crate::layer::{Children, Key, Layer, Window};
use crate::paths::CONTROL_SOCKET;

impl Config {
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
            pool.kind.volumes().is_some_and(|volumes| volumes.contains_key(name))
                || pool.exports.binary_search_by(|export| export.as_str().cmp(name)).is_ok()
        })
    }

    /// Whether it names this volume, or one of its snapshots.
    pub fn uses_volume(&self, pool: &str, volume: &str) -> bool {
        let exports = self.find(pool).map_or(&[][..], |pool| &self.nodes[pool].exports);
        self.names_volume(&format!("{pool}/{volume}"))
            || exports.iter().any(|export| export.split('@').next() == Some(volume))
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
            Self::Layer(layer) => layer.kind,
            Self::Function(_) => "function",
            Self::Disk(_) => "disk",
        }
    }

    pub fn layer(&self) -> Option<&Layer> {
        match self {
            Self::Layer(layer) => Some(layer),
            _ => None,
        }
    }

    /// The volumes that a pool is to make or grow.
    pub fn volumes(&self) -> Option<&BTreeMap<String, u64>> {
        self.layer()?.volumes.as_ref()
    }

    /// Whether its exports are volumes and snapshots.
    pub fn is_pool(&self) -> bool {
        self.volumes().is_some()
    }

    /// Whether each of its children has all of its data, as a mirror's legs do.
    pub fn has_copies(&self) -> bool {
        self.layer().is_some_and(|layer| layer.children == Children::Copies)
    }

    /// Whether each of its children has a part of its data, as a stripe's members do.
    pub fn has_parts(&self) -> bool {
        self.layer().is_some_and(|layer| layer.children == Children::Parts)
    }

    /// The bytes of its child that it shows, if it uses no others, as a slice does.
    pub fn part(&self) -> Option<Window> {
        self.layer()?.part()
    }

    pub fn key(&self) -> Option<&Key> {
        self.layer()?.key.as_ref()
    }

    pub fn key_file(&self) -> Option<&Path> {
        self.key()?.file.as_deref()
    }
}

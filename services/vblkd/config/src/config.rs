//! A config that has passed every check.

use std::path::PathBuf;

use crate::graph::Node;
use crate::layer::LayerKind;
use crate::sources::Sources;

/// The graph that a config describes. All paths are absolute.
#[derive(Clone)]
pub struct Config {
    /// Its main file.
    pub path: PathBuf,
    pub run_dir: PathBuf,
    /// How many workers the router is to have, if not one for each core.
    pub workers: Option<usize>,
    /// Children come before their parents; otherwise in the order of the files.
    pub nodes: Vec<Node>,
    /// The kinds of layer that it was read with, for reading it again.
    pub kinds: &'static [LayerKind],
    /// The indices of `nodes`, in the order of their names.
    pub(crate) by_name: Vec<usize>,
    pub(crate) sources: Sources,
}

impl Config {
    /// A config that is in no file. Nothing is checked.
    pub fn of_nodes(nodes: Vec<Node>) -> Self {
        let mut by_name: Vec<_> = (0..nodes.len()).collect();
        by_name.sort_by_key(|&node| &nodes[node].name);
        let sources = Sources::default();
        Self {
            path: PathBuf::new(),
            run_dir: PathBuf::new(),
            workers: None,
            nodes,
            kinds: &[],
            by_name,
            sources,
        }
    }

    /// The index in [`Config::nodes`] of the node with this name.
    pub fn find(&self, name: &str) -> Option<usize> {
        let found = self.by_name.binary_search_by_key(&name, |&node| &self.nodes[node].name);
        found.ok().map(|position| self.by_name[position])
    }

    /// The files that it was made from, as they were then.
    pub fn sources(&self) -> &Sources {
        &self.sources
    }
}

/// Comments and spelling do not count.
impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        (&self.path, &self.run_dir, self.workers, &self.nodes)
            == (&other.path, &other.run_dir, other.workers, &other.nodes)
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config")
            .field("path", &self.path)
            .field("run_dir", &self.run_dir)
            .field("workers", &self.workers)
            .field("nodes", &self.nodes)
            .finish_non_exhaustive()
    }
}

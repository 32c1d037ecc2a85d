//! All maps as they were at one instant, for a walk that takes long while the pool goes on.
//!
//! Nodes that were dirty are copied. The others are never changed where they are, so it is enough
//! to keep their clusters from being used again. Guests come first: if the pool needs those
//! clusters, the view is closed.

use std::collections::{BTreeMap, BTreeSet};

use super::cache::Words;
use super::{Metadata, Tally, Tree};
use crate::format::{NODE_MAGIC, Pointer, Volume};

/// Bounds the memory that an open view takes.
const MAX_CHANGED_NODES: usize = 1 << 19;

pub struct View {
    pub volumes: Vec<Volume>,
    pub directory: Tree,
    pub unwritten: BTreeMap<Pointer, Box<Words>>,
    /// How many clusters were in use.
    pub used: u64,
}

/// What the pool does for the view that is open.
pub(super) struct Viewer {
    /// The clusters of nodes that the view will not read.
    newer: BTreeSet<u64>,
    /// Those of released nodes that it may.
    kept: Vec<u64>,
    pub tally: Option<Tally>,
}

impl Metadata {
    pub fn open_view(&mut self, tally: Option<Tally>) -> View {
        let copy = |node| Some((node, Box::new(*self.cache.get(node, NODE_MAGIC).ok()?)));
        let unwritten: BTreeMap<_, _> = self.cache.dirty().filter_map(copy).collect();
        let newer = unwritten.keys().map(|node| self.layout.cluster_at(*node)).collect();
        self.viewer = Some(Viewer { newer, kept: Vec::new(), tally });
        let used = self.used_clusters().min(self.layout.clusters);
        View { volumes: self.volumes.to_vec(), directory: self.directory, unwritten, used }
    }

    pub fn close_view(&mut self) {
        self.released_nodes.extend(self.viewer.take().into_iter().flat_map(|viewer| viewer.kept));
    }

    pub fn has_view(&self) -> bool {
        self.viewer.is_some()
    }

    pub fn tally(&mut self) -> Option<&mut Tally> {
        self.viewer.as_mut()?.tally.as_mut()
    }

    pub fn kept_for_view(&self) -> usize {
        self.viewer.as_ref().map_or(0, |viewer| viewer.kept.len())
    }

    /// The view that is open, unless it has come to take too much.
    fn viewer(&mut self) -> Option<&mut Viewer> {
        if self.viewer.as_ref().is_some_and(|it| it.newer.len() + it.kept.len() > MAX_CHANGED_NODES)
        {
            self.close_view();
        }
        self.viewer.as_mut()
    }

    pub(super) fn hide_from_view(&mut self, cluster: u64) {
        if let Some(viewer) = self.viewer() {
            viewer.newer.insert(cluster);
        }
    }

    /// Takes over a released node's cluster, if the view may need it.
    pub(super) fn keep_for_view(&mut self, cluster: u64) -> bool {
        let Some(viewer) = self.viewer() else { return false };
        let is_needed = !viewer.newer.remove(&cluster);
        viewer.kept.extend(is_needed.then_some(cluster));
        is_needed
    }
}

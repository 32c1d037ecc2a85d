//! The way of a cluster from its last reference to being free, and to being a hole below.
//!
//! It is held until the next checkpoint. From then on it is free, and waits to be punched unless
//! it is taken first. While it is being punched it is held again. A node's cluster is not
//! punched: it keeps its space below for a later node.

use std::ops::Range;

use super::{Metadata, Need, Purpose, Snag};
use crate::format::Pointer;

/// How many runs are punched at once, and how many clusters in all.
const RUNS: usize = 8;
const CLUSTERS: u64 = 2048;

impl Metadata {
    /// Drops a reference to a node.
    pub(super) fn release_node(&mut self, node: Pointer) -> Result<(), Snag> {
        let (cluster, before) = (self.layout.cluster_at(node), self.released.len());
        self.add(cluster, -1)?;
        if self.released.len() > before {
            self.released.truncate(before);
            if self.keep_for_view(cluster) {
                return Ok(());
            }
            self.released_nodes.push(cluster);
        }
        Ok(())
    }

    /// Whether a checkpoint would free any cluster, or let one be written in place.
    pub fn has_released(&self) -> bool {
        self.has_released_data() || !self.released_nodes.is_empty() || !self.left.is_empty()
    }

    /// Whether a checkpoint would give anything to punch.
    pub fn has_released_data(&self) -> bool {
        !self.released.is_empty()
    }

    /// Whether any cluster is being filled, prepared or punched.
    pub fn has_reserved(&self) -> bool {
        self.held.len() > self.released.len() + self.released_nodes.len() + self.kept_for_view()
    }

    /// All releases so far are durable.
    pub(super) fn settle_releases(&mut self) {
        self.left.clear();
        self.unpunched.extend(&self.released);
        for cluster in std::mem::take(&mut self.released) {
            self.let_go(cluster);
        }
        for cluster in std::mem::take(&mut self.released_nodes) {
            self.take_back(cluster, Some(Purpose::Node));
        }
    }

    /// How many clusters wait to be punched, if any can be held without the pool seeming full.
    pub fn punchable(&self) -> usize {
        if self.has_room(Need::Data, 1) { self.unpunched.len() } else { 0 }
    }

    /// Holds some runs of free clusters, to be punched and then given to [`Self::let_go`]. They
    /// are the highest, as the lowest are about to be used again.
    pub fn hold_to_punch(&mut self) -> Vec<Range<u64>> {
        let mut runs = Vec::<Range<u64>>::new();
        for _ in 0..CLUSTERS {
            let Some(&cluster) = self.unpunched.last().filter(|_| self.punchable() > 0) else {
                break;
            };
            let is_last = runs.len() == RUNS;
            match runs.last_mut() {
                Some(run) if run.start == cluster + 1 => run.start = cluster,
                _ if is_last => break,
                _ => runs.push(cluster..cluster + 1),
            }
            self.unpunched.remove(&cluster);
            self.hold(cluster);
        }
        runs
    }
}

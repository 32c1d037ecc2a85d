//! The free clusters that have been made ready for use. `prepare.rs` does the I/O for that.
//!
//! A *spare* is for a node. Its first block has been written, so what lies below the pool has
//! space for that block. A *blank* cluster is for data: it durably holds nobody's data.
//! Both kinds count as free, and either is used for the other purpose when nothing else is left.

use std::collections::BTreeSet;

use super::{Metadata, Need, Purpose, Snag};
use crate::format::{FANOUT, LISTED_SPARES};

/// Batches of blank clusters start this small, which keeps a process's first write quick, and double.
const FIRST_BATCH: u64 = 8;
const LARGEST_BATCH: u64 = 256;
const LARGEST_BATCH_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Stock {
    /// Those from a header are not believed until their counts have been looked at.
    pub spares: BTreeSet<u64>,
    pub blank: BTreeSet<u64>,
    /// The size of the last batch of blank clusters.
    batch: u64,
}

impl Metadata {
    pub fn spares(&self) -> usize {
        self.stock.spares.len()
    }

    /// Succeeds if there are spares for the nodes that an operation may make. The tiers are those
    /// of [`Need`], so a pool that gets no more space below can still give some back.
    pub(super) fn check_spares(&self, need: Need, more: u64) -> Result<(), Snag> {
        let wanted = match need {
            Need::Replay => 0,
            // One of the free clusters is for the data.
            Need::Data => Need::Data as usize - 1,
            _ => need as usize + usize::try_from(more).unwrap_or(0),
        };
        if self.spares() < wanted { Err(Snag::Unprepared(Purpose::Node, wanted)) } else { Ok(()) }
    }

    /// A free cluster, whose count is in the cache.
    pub(super) fn find_free(&mut self, purpose: Purpose) -> Result<u64, Snag> {
        loop {
            let spare = match purpose {
                Purpose::Node => self.stock.spares.first(),
                Purpose::Data => {
                    self.stock.spares.last().filter(|_| self.free_beside_spares() == 0)
                }
            };
            let Some(&spare) = spare else { return self.find_unprepared(purpose) };
            let is_free = match self.count(spare) {
                Err(Snag::Damaged) => false,
                count => count? == 0 && !self.held.contains(&spare),
            };
            self.stock.spares.remove(&spare);
            if is_free {
                return Ok(spare);
            }
        }
    }

    fn free_beside_spares(&self) -> u64 {
        self.free_clusters().saturating_sub(self.spares() as u64)
    }

    /// Holds at least one free cluster, to be prepared and then given to [`Self::take_back`].
    /// `wanted` is how many spares are needed in all.
    ///
    /// Only the first cluster's group can be one whose counts have never been written.
    pub fn hold_batch(&mut self, purpose: Purpose, wanted: usize) -> Result<Vec<u64>, Snag> {
        let count = match purpose {
            Purpose::Node => wanted.max(LISTED_SPARES).saturating_sub(self.spares()) as u64,
            Purpose::Data => {
                let largest = LARGEST_BATCH.min(LARGEST_BATCH_BYTES / self.layout.cluster_size);
                self.stock.batch = (2 * self.stock.batch).max(FIRST_BATCH).min(largest);
                self.stock.batch
            }
        };
        let count = count.min(self.free_beside_spares());
        let first = match purpose {
            Purpose::Node => self.find_unprepared(purpose)?,
            Purpose::Data => self.find_free(purpose)?,
        };
        self.hold(first);
        let mut batch = vec![first];
        while (batch.len() as u64) < count
            && let Ok(next) = self.find_unprepared(purpose)
            && (next / FANOUT == first / FANOUT || matches!(self.group(next), Ok(Some(_))))
        {
            self.hold(next);
            batch.push(next);
        }
        Ok(batch)
    }

    /// Makes a cluster of a batch free again. `ready_for` is what it has been prepared for.
    pub fn take_back(&mut self, cluster: u64, ready_for: Option<Purpose>) {
        self.let_go(cluster);
        match ready_for {
            Some(Purpose::Node) => self.stock.spares.insert(cluster),
            Some(Purpose::Data) => self.stock.blank.insert(cluster),
            None => false,
        };
    }

    /// Has the next batch start again from the lowest free cluster. When there is no space below,
    /// one that has been freed may still have its own, which one that was never used has not.
    pub fn forget_blank(&mut self) {
        self.stock.batch = 0;
        let blank = std::mem::take(&mut self.stock.blank);
        blank.into_iter().for_each(|cluster| self.let_go(cluster));
    }

    /// The spares that the next process should use first, once this checkpoint is durable.
    pub(super) fn spares_to_list(&self) -> impl Iterator<Item = u64> {
        let lowest = self.stock.spares.iter().take(LISTED_SPARES);
        let all: BTreeSet<_> = lowest.chain(&self.released_nodes).copied().collect();
        all.into_iter()
    }
}

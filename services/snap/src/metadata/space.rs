//! The space map: how many references each cluster has.
//!
//! It is a tree of fixed shape. Each block has two fixed homes and alternates between them, so
//! changing a count never needs an allocation, which would change a count. An entry above the
//! counts says which home its block is in, and how many clusters under it are in use; an entry
//! of zero stands for a block of zeros that was never written.

use vblk_function::store::BLOCK_BYTES;
use zerocopy::FromZeros;

use super::cache::Words;
use super::{Metadata, Need, Snag};
use crate::format::{FANOUT, Pointer, SPACE_LEVELS, SPACE_MAGIC};

/// An entry is laid out like a pointer, with this bit and the number in use as its address.
const SECOND_HOME: u64 = 1 << 39;

fn used(entry: u64) -> u64 {
    entry & (SECOND_HOME - 1)
}

/// Which word of the block at `level` leads to `index`.
pub(super) fn digit(index: u64, level: u32) -> usize {
    (index / FANOUT.pow(level) % FANOUT) as usize
}

fn by_group(clusters: &[u64]) -> impl Iterator<Item = &[u64]> {
    clusters.chunk_by(|one, next| one / FANOUT == next / FANOUT)
}

impl Metadata {
    /// The block at `level` that covers `cluster`, given its entry.
    fn space_block(&self, cluster: u64, level: u32, entry: u64) -> Pointer {
        let first = cluster - cluster % FANOUT.pow(level + 1);
        let home = u64::from(2 * level) + u64::from(entry & SECOND_HOME != 0);
        Pointer::new(Pointer(entry).stamp(), self.layout.offset(first) / BLOCK_BYTES + home)
    }

    /// The word at `level` on the way to a cluster: its count at level 0, else an entry.
    fn space_word(&self, cluster: u64, level: u32) -> Result<u64, Snag> {
        (level..SPACE_LEVELS).rev().try_fold(self.space, |entry, level| match entry {
            0 => Ok(0),
            _ => Ok(self.cache.get(self.space_block(cluster, level, entry), SPACE_MAGIC)?
                [digit(cluster, level)]
            .get()),
        })
    }

    /// The counts of a cluster's group, unless they are all zero.
    pub(super) fn group(&self, cluster: u64) -> Result<Option<&Words>, Snag> {
        match self.space_word(cluster, 1)? {
            0 => Ok(None),
            entry => self.cache.get(self.space_block(cluster, 0, entry), SPACE_MAGIC).map(Some),
        }
    }

    pub(super) fn count(&self, cluster: u64) -> Result<u64, Snag> {
        if self.layout.is_usable(cluster) {
            self.space_word(cluster, 0)
        } else {
            Err(Snag::Damaged)
        }
    }

    /// The count of a cluster that something refers to.
    pub(super) fn references(&self, cluster: u64) -> Result<u64, Snag> {
        Some(self.count(cluster)?).filter(|count| *count > 0).ok_or(Snag::Damaged)
    }

    /// Succeeds if something refers to each of these. [`Self::add_all`] then cannot miss.
    pub(super) fn check_references(&self, clusters: &[u64]) -> Result<(), Snag> {
        by_group(clusters).try_for_each(|clusters| {
            let counts = self.usable_group(clusters)?.ok_or(Snag::Damaged)?;
            let all = clusters.iter().all(|cluster| counts[digit(*cluster, 0)] != 0);
            all.then_some(()).ok_or(Snag::Damaged)
        })
    }

    fn usable_group(&self, clusters: &[u64]) -> Result<Option<&Words>, Snag> {
        match clusters.iter().all(|cluster| self.layout.is_usable(*cluster)) {
            true => self.group(clusters[0]),
            false => Err(Snag::Damaged),
        }
    }

    /// Adds to a count. It cannot fail once [`Self::count`] has succeeded for that cluster.
    pub(super) fn add(&mut self, cluster: u64, delta: i64) -> Result<(), Snag> {
        self.add_in_group(&[cluster], delta)
    }

    /// Far cheaper than one by one, as neighbours in a map mostly share a group.
    pub(super) fn add_all(&mut self, clusters: &[u64], delta: i64) -> Result<(), Snag> {
        by_group(clusters).try_for_each(|clusters| self.add_in_group(clusters, delta))
    }

    fn add_in_group(&mut self, clusters: &[u64], delta: i64) -> Result<(), Snag> {
        let mut counts = self.usable_group(clusters)?.copied().unwrap_or_else(Words::new_zeroed);
        let mut in_use = 0;
        for cluster in clusters {
            let count = &mut counts[digit(*cluster, 0)];
            let new = count.get().checked_add_signed(delta).ok_or(Snag::Damaged)?;
            in_use += i64::from(new > 0) - i64::from(*count > 0);
            count.set(new);
        }
        self.effort += 1 + in_use.unsigned_abs() / 4;
        let cluster = clusters[0];
        let (mut parent, mut entry) = (None, self.space);
        for level in (0..SPACE_LEVELS).rev() {
            let mut block = self.space_block(cluster, level, entry);
            let mut home = entry & SECOND_HOME;
            if !self.cache.is_dirty(block) {
                let words = if entry == 0 {
                    Words::new_zeroed()
                } else {
                    *self.cache.get(block, SPACE_MAGIC)?
                };
                self.cache.forget(block);
                home ^= SECOND_HOME;
                block = self.space_block(cluster, level, Pointer::new(self.stamp(), home).0);
                self.cache.create(block, SPACE_MAGIC, self.generation + 1, words);
            }
            entry =
                Pointer::new(self.stamp(), home | used(used(entry).saturating_add_signed(in_use)))
                    .0;
            match parent.replace(block) {
                Some(parent) => self.cache.edit(parent)[digit(cluster, level + 1)].set(entry),
                None => self.space = entry,
            }
            match level {
                0 => *self.cache.edit(block) = counts,
                _ => entry = self.cache.edit(block)[digit(cluster, level)].get(),
            }
        }
        for &cluster in clusters.iter().filter(|_| in_use != 0) {
            if counts[digit(cluster, 0)] != 0 {
                self.held.remove(&cluster);
            } else if self.held.insert(cluster) {
                self.released.push(cluster);
            }
        }
        Ok(())
    }

    pub fn used_clusters(&self) -> u64 {
        used(self.space)
    }

    /// How many clusters could ever hold data.
    pub fn capacity(&self) -> u64 {
        self.layout.usable_below(u64::MAX).saturating_sub(Need::Data as u64)
    }

    pub fn check_room(&self, need: Need) -> Result<(), Snag> {
        self.check_room_beside(need, 0)
    }

    pub(super) fn check_room_beside(&self, need: Need, more: u64) -> Result<(), Snag> {
        let taken = self.used_clusters() + self.held.len() as u64 + more;
        if taken + need as u64 <= self.layout.usable_below(u64::MAX) {
            Ok(())
        } else {
            Err(Snag::NoSpace)
        }
    }

    /// Whether any cluster is being filled.
    pub fn has_reserved(&self) -> bool {
        self.held.len() > self.released.len()
    }

    /// A free cluster, whose count is in the cache.
    pub(super) fn find_free(&mut self) -> Result<u64, Snag> {
        let mut laps = 0;
        'search: while laps < 2 {
            if self.cursor >= self.layout.clusters {
                (self.cursor, laps) = (0, laps + 1);
            }
            let first = |span| self.cursor - self.cursor % span;
            for level in (1..SPACE_LEVELS).rev() {
                let (start, end) =
                    (first(FANOUT.pow(level)), first(FANOUT.pow(level)) + FANOUT.pow(level));
                let usable = self.layout.usable_below(end) - self.layout.usable_below(start);
                let full = match self.space_word(self.cursor, level) {
                    Ok(entry) if used(entry) >= usable => Ok(true),
                    Ok(_) => self.space_word(self.cursor, level - 1).map(|_| false),
                    Err(snag) => Err(snag),
                };
                // What lies under a damaged block is taken to be in use.
                if full == Err(Snag::Damaged) || full? {
                    self.cursor = end;
                    continue 'search;
                }
            }
            let (counts, end) = (self.group(self.cursor)?, first(FANOUT) + FANOUT);
            let free = (self.cursor..end).find(|&cluster| {
                counts.is_none_or(|counts| counts[digit(cluster, 0)] == 0)
                    && self.layout.is_usable(cluster)
                    && !self.held.contains(&cluster)
            });
            self.cursor = free.unwrap_or(end);
            if let Some(cluster) = free {
                return Ok(cluster);
            }
        }
        // The totals promised one.
        Err(Snag::Damaged)
    }

    /// Sets a cluster aside for data. Nothing on disk says so until it is mapped.
    pub fn reserve(&mut self) -> Result<u64, Snag> {
        self.check_room(Need::Data)?;
        let cluster = self.find_free()?;
        self.hold(cluster);
        Ok(cluster)
    }

    pub fn hold(&mut self, cluster: u64) {
        self.held.insert(cluster);
    }

    /// Makes a held cluster free. Low clusters are used first, which keeps sparse files small.
    pub fn let_go(&mut self, cluster: u64) {
        self.held.remove(&cluster);
        self.cursor = self.cursor.min(cluster);
    }
}

//! The space map: how many references each cluster has.
//!
//! It is a tree of fixed shape. Each block has two fixed homes and alternates between them, so
//! changing a count never needs an allocation, which would change a count. An entry above the
//! counts says which home its block is in, and how many clusters under it are in use; an entry
//! of zero stands for a block of zeros that was never written.

use vblk_function::store::{BLOCK_BYTES, WORDS};
use zerocopy::FromZeros;

use super::cache::Words;
use super::{Metadata, Need, Snag};
use crate::format::{FANOUT, Pointer, SPACE_LEVELS, SPACE_MAGIC};

/// An entry is laid out like a pointer, with this bit and the number in use as its address.
const SECOND_HOME: u64 = 1 << 39;
const READ_AHEAD: usize = 32;

fn used(entry: u64) -> u64 {
    entry & (SECOND_HOME - 1)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Data,
    Node,
}

/// A block of the space map, as the entry above it describes it.
#[derive(Clone, Copy)]
pub struct Counts {
    pub pointer: Pointer,
    used: u64,
}

impl Counts {
    pub fn adds_up(&self, words: &Words, level: u32) -> bool {
        let in_use = |word: u64| if level == 0 { (word != 0).into() } else { used(word) };
        words.iter().map(|word| in_use(word.get())).sum::<u64>() == self.used
    }
}

/// Which word of the block at `level` leads to `index`.
pub(super) fn digit(index: u64, level: u32) -> usize {
    (index / FANOUT.pow(level) % FANOUT) as usize
}

fn missed<T>(result: Result<T, Snag>) -> Option<Pointer> {
    if let Err(Snag::Miss(pointer, _)) = result { Some(pointer) } else { None }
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

    /// The block at `level` that covers a cluster, unless it was never written.
    pub fn counts_at(&self, cluster: u64, level: u32) -> Result<Option<Counts>, Snag> {
        let entry = self.space_word(cluster, level + 1)?;
        let pointer = self.space_block(cluster, level, entry);
        Ok((entry != 0).then_some(Counts { pointer, used: used(entry) }))
    }

    /// The offsets of both homes of each block that a first count for `cluster` would make. The
    /// way to its count must be in the cache.
    pub fn new_homes(&self, cluster: u64) -> Vec<u64> {
        let new = (0..SPACE_LEVELS).filter(|level| self.space_word(cluster, level + 1) == Ok(0));
        let homes =
            new.flat_map(|level| [0, SECOND_HOME].map(|it| self.space_block(cluster, level, it)));
        homes.map(|home| home.address() * BLOCK_BYTES).collect()
    }

    /// The offsets of about `count` homes that the last checkpoint does not use, of the blocks that
    /// start at the cluster `from` or later. Also returns the cluster to go on from.
    pub fn unused_homes(&self, mut from: u64, count: usize) -> Result<(Vec<u64>, u64), Snag> {
        let mut homes = Vec::new();
        while from < self.layout.clusters && homes.len() < count {
            let mut step = FANOUT;
            for level in (0..SPACE_LEVELS).rev() {
                let (entry, span) = (self.space_word(from, level + 1)?, FANOUT.pow(level + 1));
                if entry == 0 {
                    step = span;
                    break;
                }
                // A block that has been changed has moved to that home already, but only in memory.
                let has_moved = self.cache.is_dirty(self.space_block(from, level, entry));
                let unused = if has_moved { entry } else { entry ^ SECOND_HOME };
                if from.is_multiple_of(span) {
                    homes.push(self.space_block(from, level, unused).address() * BLOCK_BYTES);
                }
            }
            from = (from + 1).next_multiple_of(step);
        }
        Ok((homes, from))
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
        let mut groups = by_group(clusters);
        let result = groups.try_for_each(|clusters| {
            let counts = self.usable_group(clusters)?.ok_or(Snag::Damaged)?;
            let all = clusters.iter().all(|cluster| counts[digit(*cluster, 0)] != 0);
            all.then_some(()).ok_or(Snag::Damaged)
        });
        if let Err(Snag::Miss(..)) = result {
            self.further_misses
                .set(groups.filter_map(|it| missed(self.usable_group(it))).collect());
        }
        result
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
        if let Some(tally) = self.tally() {
            clusters.iter().for_each(|cluster| tally.note_change(*cluster, delta));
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
        if self.has_room(need, more) { self.check_spares(need, more) } else { Err(Snag::NoSpace) }
    }

    /// Whether the pool itself has the clusters, whatever space there is below it.
    pub fn has_room(&self, need: Need, more: u64) -> bool {
        let taken = self.used_clusters() + self.held.len() as u64 + more;
        taken + need as u64 <= self.layout.usable_below(u64::MAX)
    }

    pub(super) fn free_clusters(&self) -> u64 {
        let taken = self.used_clusters() + self.held.len() as u64;
        self.layout.usable_below(u64::MAX).saturating_sub(taken)
    }

    /// A free cluster that is no spare, and whose count is in the cache.
    pub(super) fn find_unprepared(&mut self, purpose: Purpose) -> Result<u64, Snag> {
        let mut cursor = self.cursors[purpose as usize];
        let found = self.search(&mut cursor);
        self.cursors[purpose as usize] = cursor;
        found.inspect(|cluster| self.claim(*cluster))
    }

    /// Takes a free cluster off every list of those.
    fn claim(&mut self, cluster: u64) {
        self.unpunched.remove(&cluster);
        self.stock.blank.remove(&cluster);
        self.stock.spares.remove(&cluster);
    }

    fn is_set_aside(&self, cluster: u64) -> bool {
        self.held.contains(&cluster) || self.stock.spares.contains(&cluster)
    }

    /// Where the first part with a free cluster starts, from `from` on, under the block at `level`.
    fn first_free(&self, from: u64, level: u32) -> Result<Option<u64>, Snag> {
        let words = match self.counts_at(from, level)? {
            Some(counts) => Some(self.cache.get(counts.pointer, SPACE_MAGIC)?),
            None => None,
        };
        let (span, layout) = (FANOUT.pow(level), self.layout);
        let whole = span / FANOUT * (FANOUT - layout.head());
        let starts = (0..).map(|part| from - from % span + part * span);
        let mut parts = (digit(from, level)..WORDS).zip(starts);
        let found = parts.find(|&(at, start)| {
            let word = words.map_or(0, |words| words[at].get());
            match level {
                0 => word == 0 && layout.is_usable(start) && !self.is_set_aside(start),
                _ if start + span <= layout.clusters => used(word) < whole,
                _ => used(word) < layout.usable_below(u64::MAX) - layout.usable_below(start),
            }
        });
        Ok(found.map(|(_, start)| start.max(from)))
    }

    /// Where free clusters are scattered, every write would wait in turn for a group's counts.
    fn miss_groups_after(&self, cluster: u64) {
        let next = |from: &u64| self.first_free((from + 1).next_multiple_of(FANOUT), 1).ok()?;
        let groups = std::iter::successors(next(&cluster), next).take(READ_AHEAD);
        self.further_misses.set(groups.filter_map(|it| missed(self.group(it))).collect());
    }

    fn search(&self, cursor: &mut u64) -> Result<u64, Snag> {
        let mut laps = 0;
        'search: while laps < 2 {
            if *cursor >= self.layout.clusters {
                (*cursor, laps) = (0, laps + 1);
            }
            for level in (0..SPACE_LEVELS).rev() {
                match self.first_free(*cursor, level) {
                    Ok(Some(start)) => *cursor = start,
                    // What lies under a damaged block is taken to be in use.
                    Ok(None) | Err(Snag::Damaged) => {
                        *cursor = (*cursor + 1).next_multiple_of(FANOUT.pow(level + 1));
                        continue 'search;
                    }
                    Err(snag) => {
                        self.miss_groups_after(*cursor);
                        return Err(snag);
                    }
                }
            }
            return Ok(*cursor);
        }
        // The totals promised one.
        Err(Snag::Damaged)
    }

    /// Sets a blank cluster aside for data. Nothing on disk says so until it is mapped.
    pub fn reserve(&mut self) -> Result<u64, Snag> {
        self.check_room(Need::Data)?;
        let cluster = *self.stock.blank.first().ok_or(Snag::Unprepared(Purpose::Data, 1))?;
        self.hold(cluster);
        Ok(cluster)
    }

    pub fn hold(&mut self, cluster: u64) {
        self.claim(cluster);
        self.held.insert(cluster);
    }

    /// Makes a held cluster free. Low clusters are used first, which keeps sparse files small.
    pub fn let_go(&mut self, cluster: u64) {
        self.held.remove(&cluster);
        let [data, nodes] = &mut self.cursors;
        *data = cluster.min(*data);
        if cluster >= self.layout.first_for_nodes() {
            *nodes = cluster.min(*nodes);
        }
    }
}

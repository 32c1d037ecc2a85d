//! Each node's counts, in memory that the router writes and that outlives it.
//!
//! Even reading a page of that memory makes the system allocate it. So the few words that every
//! node needs lie apart from its histograms, and a histogram is touched only once it has a request.
//!
//! A node has a *slot* for each of its workers, so that no two write the same cache line, and a
//! reader adds those up. Most nodes have one worker, and touch only their first slot.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vblk_os::{Slice, Words};
use vblk_ring::{Op, Status};

use crate::Visit;
use crate::histogram::{BUCKETS, Histogram, bucket};

/// A node's words. What most requests touch shares a cache line.
const LEASE_HITS: usize = 0;
const LEASE_MISSES: usize = 1;
/// Three for each [`Class`], as in a [`Tally`].
const TALLIES: usize = 2;
const CALLS: usize = 14;
const ERRORS: usize = 15;
const WAITED: usize = 16;
/// In the first slot only: the last slot that is in use.
const LAST_SLOT: usize = 17;
const COUNT_WORDS: usize = 24;
const HISTOGRAM_WORDS: usize = Class::ALL.len() * BUCKETS;
/// The memory has a row of blocks for each slot. A block has the counts of this many nodes, and then
/// their histograms.
const BLOCK_NODES: usize = 64;
const BLOCK_WORDS: usize = BLOCK_NODES * (COUNT_WORDS + HISTOGRAM_WORDS);

/// The kinds of request that are counted apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    #[default]
    Read,
    Write,
    Flush,
    /// Discards and write-zeroes.
    Zero,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Read, Self::Write, Self::Flush, Self::Zero];

    #[inline]
    pub(crate) fn of(op: Op) -> Option<Self> {
        match op {
            Op::Read => Some(Self::Read),
            Op::Write => Some(Self::Write),
            Op::Flush => Some(Self::Flush),
            Op::Discard | Op::Zero | Op::Unmap => Some(Self::Zero),
            Op::Holes | Op::IsBlank | Op::IsZero => None,
        }
    }

    fn tally(self) -> usize {
        TALLIES + 3 * self as usize
    }
}

impl std::fmt::Display for Class {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What a disk's clients have had done since it was opened.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Usage {
    /// In seconds since 1970. The counts only grow for as long as this stays the same.
    pub since: u64,
    pub read: Tally,
    pub write: Tally,
    pub flush: Tally,
    pub zero: Tally,
    /// Requests that failed. They count nowhere else.
    pub errors: u64,
    /// The part of all the time that was spent waiting for a limit or a share.
    pub waited_nanoseconds: u64,
}

impl Usage {
    /// In the order of [`Class::ALL`].
    pub fn tallies(&self) -> [Tally; 4] {
        [self.read, self.write, self.flush, self.zero]
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Tally {
    pub requests: u64,
    pub bytes: u64,
    /// The sum of the requests' times.
    pub nanoseconds: u64,
}

/// What has reached any node.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Traffic {
    pub read: Flow,
    pub write: Flow,
    pub flush: Flow,
    pub zero: Flow,
    /// Reads and writes, or pieces of them, that a lease has routed, and that had none.
    pub lease_hits: u64,
    pub lease_misses: u64,
}

impl Traffic {
    /// In the order of [`Class::ALL`].
    pub fn flows(&self) -> [&Flow; 4] {
        [&self.read, &self.write, &self.flush, &self.zero]
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Flow {
    pub requests: u64,
    pub bytes: u64,
    /// Exact for a disk, and otherwise scaled up from a sample.
    pub latency: Histogram,
}

pub struct Counters {
    words: Words,
    /// How many words each slot has, for all nodes.
    slot_words: usize,
    /// By node: the slot that this worker counts in, if that is not the first.
    own_slots: Vec<u8>,
}

/// Only one worker writes each word, so there is no need to lock the bus.
#[inline]
fn add(word: &AtomicU64, n: u64) {
    word.store(word.load(Relaxed).wrapping_add(n), Relaxed);
}

#[inline]
pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Counters {
    /// The memory for one slot of each node.
    pub const fn bytes_for(nodes: usize) -> usize {
        nodes.div_ceil(BLOCK_NODES) * BLOCK_WORDS * size_of::<u64>()
    }

    /// For a router that has one worker.
    pub fn new(memory: Slice) -> Self {
        Self::for_workers(memory, 1)
    }

    /// `memory` has [`Self::bytes_for`] once for each worker.
    pub fn for_workers(memory: Slice, workers: usize) -> Self {
        let slot_words = memory.len() / size_of::<u64>() / workers;
        Self { words: memory.into_words(), slot_words, own_slots: Vec::new() }
    }

    /// Says where this worker stands among those of a node that it is about to serve.
    pub fn set_slot(&mut self, node: usize, slot: usize) {
        if slot > 0 {
            self.own_slots.resize(self.own_slots.len().max(node + 1), 0);
            self.counts(node, 0)[LAST_SLOT].fetch_max(slot as u64, Relaxed);
        }
        if let Some(own) = self.own_slots.get_mut(node) {
            *own = slot.try_into().expect("a router has few workers");
        }
    }

    #[inline]
    fn own_slot(&self, node: usize) -> usize {
        self.own_slots.get(node).map_or(0, |slot| usize::from(*slot))
    }

    fn slots(&self, node: usize) -> Range<usize> {
        let last = usize::try_from(self.counts(node, 0)[LAST_SLOT].load(Relaxed)).unwrap_or(0);
        0..last.saturating_add(1).min(self.words.as_ref().len() / self.slot_words)
    }

    #[inline]
    fn block(&self, node: usize, slot: usize) -> &[AtomicU64] {
        &self.words.as_ref()[slot * self.slot_words + node / BLOCK_NODES * BLOCK_WORDS..]
    }

    #[inline]
    fn counts(&self, node: usize, slot: usize) -> &[AtomicU64] {
        &self.block(node, slot)[node % BLOCK_NODES * COUNT_WORDS..][..COUNT_WORDS]
    }

    /// The counts that this worker writes.
    #[inline]
    fn of(&self, node: usize) -> &[AtomicU64] {
        self.counts(node, self.own_slot(node))
    }

    fn total(&self, node: usize, word: usize) -> u64 {
        let each = self.slots(node).map(|slot| self.counts(node, slot)[word].load(Relaxed));
        each.fold(0, u64::wrapping_add)
    }

    #[inline]
    fn histogram(&self, node: usize, slot: usize, class: Class) -> &[AtomicU64] {
        let start = node % BLOCK_NODES * HISTOGRAM_WORDS + class as usize * BUCKETS;
        &self.block(node, slot)[BLOCK_NODES * COUNT_WORDS + start..][..BUCKETS]
    }

    /// A node's histograms, but for those that cannot have counted anything.
    fn used_histograms(&self, node: usize, class: Class) -> impl Iterator<Item = &[AtomicU64]> {
        let is_used =
            move |slot: &usize| self.counts(node, *slot)[class.tally()].load(Relaxed) != 0;
        self.slots(node).filter(is_used).map(move |slot| self.histogram(node, slot, class))
    }

    pub fn clear(&self, node: usize) {
        for class in Class::ALL {
            self.used_histograms(node, class).flatten().for_each(|word| word.store(0, Relaxed));
        }
        let counts = self.slots(node).flat_map(|slot| self.counts(node, slot));
        counts.for_each(|word| word.store(0, Relaxed));
    }

    pub fn add_calls(&self, node: usize, calls: u64) {
        add(&self.of(node)[CALLS], calls);
    }

    pub fn calls(&self, node: usize) -> u64 {
        self.total(node, CALLS)
    }

    /// Counts a request to a disk, as it is answered.
    #[inline]
    pub fn count(&self, visit: &Visit, status: Status, now: Duration) {
        let Some(class) = Class::of(visit.op) else { return };
        let words = self.of(visit.disk);
        if status != Status::Ok {
            return add(&words[ERRORS], 1);
        }
        let time = nanoseconds(now.saturating_sub(visit.arrived));
        self.count_arrival(visit.disk, class, visit.len);
        add(&words[class.tally() + 2], time);
        self.count_sample(visit.disk, class, time, 1);
        add(&words[WAITED], nanoseconds(visit.waited));
    }

    #[inline]
    pub(crate) fn count_arrival(&self, node: usize, class: Class, len: u64) {
        let bytes = if class == Class::Flush { 0 } else { len };
        for (word, n) in self.of(node)[class.tally()..].iter().zip([1, bytes]) {
            add(word, n);
        }
    }

    #[inline]
    pub(crate) fn count_lookup(&self, node: usize, is_hit: bool) {
        add(&self.of(node)[if is_hit { LEASE_HITS } else { LEASE_MISSES }], 1);
    }

    /// Counts a time that stands for those of `weight` requests.
    #[inline]
    pub(crate) fn count_sample(&self, node: usize, class: Class, time: u64, weight: u32) {
        add(&self.histogram(node, self.own_slot(node), class)[bucket(time)], weight.into());
    }

    fn tally(&self, node: usize, class: Class) -> Tally {
        let word = |at: usize| self.total(node, class.tally() + at);
        Tally { requests: word(0), bytes: word(1), nanoseconds: word(2) }
    }

    pub fn usage(&self, disk: usize, since: u64) -> Usage {
        let [read, write, flush, zero] = Class::ALL.map(|class| self.tally(disk, class));
        let [errors, waited_nanoseconds] = [ERRORS, WAITED].map(|at| self.total(disk, at));
        Usage { since, read, write, flush, zero, errors, waited_nanoseconds }
    }

    pub fn traffic(&self, node: usize) -> Traffic {
        let [read, write, flush, zero] = Class::ALL.map(|class| {
            let Tally { requests, bytes, .. } = self.tally(node, class);
            let read = |words: &[AtomicU64]| {
                Histogram::of_buckets(words.iter().map(|it| it.load(Relaxed)))
            };
            let latency =
                self.used_histograms(node, class).map(read).reduce(|sum, it| sum.plus(&it));
            Flow { requests, bytes, latency: latency.unwrap_or_default() }
        });
        let [lease_hits, lease_misses] = [LEASE_HITS, LEASE_MISSES].map(|at| self.total(node, at));
        Traffic { read, write, flush, zero, lease_hits, lease_misses }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const NODES: usize = 3 * 16_384;

    #[test]
    fn idle_nodes_take_no_memory_for_their_histograms() {
        let memory = vblk_os::shm::create("counters", Counters::bytes_for(NODES)).unwrap();
        let counters = Counters::new(vblk_os::shm::map(&memory).unwrap());
        for node in 0..2048 {
            counters.clear(node);
            assert_eq!(counters.traffic(node).read.latency, Histogram::default());
        }
        let bytes = std::fs::File::from(memory).metadata().unwrap().blocks() * 512;
        assert!(bytes <= 2048 * 256, "{bytes}");
    }

    #[test]
    fn no_two_nodes_or_workers_share_a_cache_line() {
        const FEW: usize = 2 * BLOCK_NODES + 1;
        let counters =
            Counters::for_workers(Slice::anonymous(2 * Counters::bytes_for(FEW)).unwrap(), 2);
        let mut owners = std::collections::BTreeMap::new();
        for (node, slot) in (0..FEW).flat_map(|node| [(node, 0), (node, 1)]) {
            let histograms =
                Class::ALL.iter().flat_map(|class| counters.histogram(node, slot, *class));
            for word in counters.counts(node, slot).iter().chain(histograms) {
                assert_eq!(word.swap(1, Relaxed), 0, "node {node}");
                let owner = owners.entry(word.as_ptr().addr() / 64).or_insert((node, slot));
                assert_eq!(*owner, (node, slot));
            }
        }
    }

    #[test]
    fn a_reader_adds_up_and_clears_what_each_worker_has_counted() {
        let memory = Slice::anonymous(2 * Counters::bytes_for(8)).unwrap();
        let [reader, first, mut second] =
            [(); 3].map(|()| Counters::for_workers(memory.clone(), 2));
        second.set_slot(7, 1);
        for (worker, len) in [(&first, 512), (&second, 4096)] {
            worker.count_arrival(7, Class::Read, len);
            worker.count_sample(7, Class::Read, 1000, 1);
        }
        let Flow { requests, bytes, latency } = reader.traffic(7).read;
        assert_eq!((requests, bytes, latency.below(2000)), (2, 4608, 2));
        reader.clear(7);
        assert!(reader.words.as_ref().iter().all(|word| word.load(Relaxed) == 0));
    }
}

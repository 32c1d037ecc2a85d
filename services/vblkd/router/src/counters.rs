//! Each node's counts, in memory that the router writes and that outlives it.
//!
//! Even reading a page of that memory makes the system allocate it. So the few words that every
//! node needs lie apart from its histograms, and a histogram is touched only once it has a request.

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
const COUNT_WORDS: usize = 24;
const HISTOGRAM_WORDS: usize = Class::ALL.len() * BUCKETS;
/// The memory is a row of blocks. Each has the counts of this many nodes, and then their histograms.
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

pub struct Counters(Words);

/// For a word that only one worker writes, there is no need to lock the bus.
#[inline]
fn add(word: &AtomicU64, n: u64) {
    word.store(word.load(Relaxed).wrapping_add(n), Relaxed);
}

#[inline]
pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Counters {
    pub const fn bytes_for(nodes: usize) -> usize {
        nodes.div_ceil(BLOCK_NODES) * BLOCK_WORDS * size_of::<u64>()
    }

    pub fn new(memory: Slice) -> Self {
        Self(memory.into_words())
    }

    #[inline]
    fn of(&self, node: usize) -> &[AtomicU64] {
        let start = node / BLOCK_NODES * BLOCK_WORDS + node % BLOCK_NODES * COUNT_WORDS;
        &self.0.as_ref()[start..][..COUNT_WORDS]
    }

    #[inline]
    fn histogram(&self, node: usize, class: Class) -> &[AtomicU64] {
        let block = node / BLOCK_NODES * BLOCK_WORDS + BLOCK_NODES * COUNT_WORDS;
        let start = block + node % BLOCK_NODES * HISTOGRAM_WORDS + class as usize * BUCKETS;
        &self.0.as_ref()[start..][..BUCKETS]
    }

    /// A histogram's buckets, or none if it cannot have counted anything.
    fn used_histogram(&self, node: usize, class: Class) -> &[AtomicU64] {
        if self.tally(node, class).requests == 0 { &[] } else { self.histogram(node, class) }
    }

    pub fn clear(&self, node: usize) {
        for class in Class::ALL {
            self.used_histogram(node, class).iter().for_each(|word| word.store(0, Relaxed));
        }
        self.of(node).iter().for_each(|word| word.store(0, Relaxed));
    }

    pub fn add_calls(&self, node: usize, calls: u64) {
        self.of(node)[CALLS].fetch_add(calls, Relaxed);
    }

    pub fn calls(&self, node: usize) -> u64 {
        self.of(node)[CALLS].load(Relaxed)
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
        self.count_arrival(visit.disk, class, visit.len, false);
        add(&words[class.tally() + 2], time);
        add(&self.histogram(visit.disk, class)[bucket(time)], 1);
        add(&words[WAITED], nanoseconds(visit.waited));
    }

    /// `is_shared` says that other workers may count for this node too.
    #[inline]
    pub(crate) fn count_arrival(&self, node: usize, class: Class, len: u64, is_shared: bool) {
        let bytes = if class == Class::Flush { 0 } else { len };
        for (word, n) in self.of(node)[class.tally()..].iter().zip([1, bytes]) {
            if is_shared { _ = word.fetch_add(n, Relaxed) } else { add(word, n) }
        }
    }

    #[inline]
    pub(crate) fn count_lookup(&self, node: usize, is_hit: bool) {
        add(&self.of(node)[if is_hit { LEASE_HITS } else { LEASE_MISSES }], 1);
    }

    /// Counts a time that stands for those of `weight` requests.
    pub(crate) fn count_sample(&self, node: usize, class: Class, time: u64, weight: u32) {
        self.histogram(node, class)[bucket(time)].fetch_add(weight.into(), Relaxed);
    }

    fn tally(&self, node: usize, class: Class) -> Tally {
        let word = |at: usize| self.of(node)[class.tally() + at].load(Relaxed);
        Tally { requests: word(0), bytes: word(1), nanoseconds: word(2) }
    }

    pub fn usage(&self, disk: usize, since: u64) -> Usage {
        let [read, write, flush, zero] = Class::ALL.map(|class| self.tally(disk, class));
        let [errors, waited_nanoseconds] =
            [ERRORS, WAITED].map(|at| self.of(disk)[at].load(Relaxed));
        Usage { since, read, write, flush, zero, errors, waited_nanoseconds }
    }

    pub fn traffic(&self, node: usize) -> Traffic {
        let words = self.of(node);
        let [read, write, flush, zero] = Class::ALL.map(|class| {
            let Tally { requests, bytes, .. } = self.tally(node, class);
            let counts = self.used_histogram(node, class).iter().map(|it| it.load(Relaxed));
            Flow { requests, bytes, latency: Histogram::of_buckets(counts) }
        });
        let [lease_hits, lease_misses] =
            [LEASE_HITS, LEASE_MISSES].map(|at| words[at].load(Relaxed));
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
    fn no_two_nodes_share_a_word() {
        const FEW: usize = 2 * BLOCK_NODES + 1;
        let counters = Counters::new(Slice::anonymous(Counters::bytes_for(FEW)).unwrap());
        for node in 0..FEW {
            let histograms = Class::ALL.iter().flat_map(|class| counters.histogram(node, *class));
            for word in counters.of(node).iter().chain(histograms) {
                assert_eq!(word.swap(1, Relaxed), 0, "node {node}");
            }
        }
    }
}

//! Each node's counts, in memory that the router writes and that outlives it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vblk_os::{Words, shm};
use vblk_ring::{Op, Status};
use vblk_router::Visit;

/// A node's words. After these three come three for each of the kinds in [`Usage`].
const WORDS: usize = 16;
const CALLS: usize = 0;
const ERRORS: usize = 1;
const WAITED: usize = 2;

/// What a disk's clients have had done since it was opened.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Usage {
    /// In seconds since 1970. The counts only grow for as long as this stays the same.
    pub since: u64,
    pub read: Tally,
    pub write: Tally,
    pub flush: Tally,
    /// Discards and write-zeroes.
    pub zero: Tally,
    /// Requests that failed. They count nowhere else.
    pub errors: u64,
    /// The part of all the time that was spent waiting for a limit or a share.
    pub waited_nanoseconds: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Tally {
    pub requests: u64,
    pub bytes: u64,
    /// The sum of the requests' times.
    pub nanoseconds: u64,
}

pub(crate) struct Counters(Words);

impl Counters {
    pub fn create(nodes: usize) -> io::Result<(OwnedFd, Self)> {
        let memory = shm::create("vblk-counters", nodes * WORDS * size_of::<u64>())?;
        Self::map(&memory).map(|counters| (memory, counters))
    }

    pub fn map(memory: &OwnedFd) -> io::Result<Self> {
        Ok(Self(shm::map(memory)?.into_words()))
    }

    fn of(&self, node: usize) -> &[AtomicU64] {
        &self.0.as_ref()[node * WORDS..][..WORDS]
    }

    pub fn clear(&self, node: usize) {
        self.of(node).iter().for_each(|word| word.store(0, Relaxed));
    }

    pub fn add_calls(&self, node: usize, calls: u64) {
        self.of(node)[CALLS].fetch_add(calls, Relaxed);
    }

    pub fn calls(&self, node: usize) -> u64 {
        self.of(node)[CALLS].load(Relaxed)
    }

    #[inline]
    pub fn count(&self, visit: &Visit, status: Status, now: Duration) {
        let words = self.of(visit.disk);
        // A disk has one worker, so there is no need to lock the bus.
        let add =
            |at: usize, n: u64| words[at].store(words[at].load(Relaxed).wrapping_add(n), Relaxed);
        let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(0);
        let at = match visit.op {
            op if op.is_query() => return,
            _ if status != Status::Ok => return add(ERRORS, 1),
            Op::Read => 3,
            Op::Write => 6,
            Op::Flush => 9,
            _ => 12,
        };
        add(at, 1);
        add(at + 1, if visit.op == Op::Flush { 0 } else { visit.len });
        add(at + 2, nanoseconds(now.saturating_sub(visit.arrived)));
        add(WAITED, nanoseconds(visit.waited));
    }

    pub fn usage(&self, disk: usize, since: u64) -> Usage {
        let word = |at: usize| self.of(disk)[at].load(Relaxed);
        let [read, write, flush, zero] = [3, 6, 9, 12].map(|at| Tally {
            requests: word(at),
            bytes: word(at + 1),
            nanoseconds: word(at + 2),
        });
        Usage {
            since,
            read,
            write,
            flush,
            zero,
            errors: word(ERRORS),
            waited_nanoseconds: word(WAITED),
        }
    }
}

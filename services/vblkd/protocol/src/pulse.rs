//! The memory in which a router's workers show the keeper that they are alive.
//!
//! Each worker has one word, which it changes on every turn and which says whether it sleeps. The
//! keeper looks at it twice a second. Once a worker sleeps with nothing to wait for, the keeper
//! marks the word and stops looking, and the worker finds that mark when it wakes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use vblk_os::{SharedWords, shm};

/// Workers' words are this many apart, so that no two share a cache line or its neighbour.
const STRIDE: usize = 32;
/// One more than the number of the disk that is on trial, or zero.
const SUSPECT: usize = 0;

const ASLEEP: u32 = 1;
const EXPECTS_WORK: u32 = 2;
const UNWATCHED: u32 = 4;
const ONE_TURN: u32 = 8;

/// A worker's word at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Beat(u32);

impl Beat {
    pub fn is_asleep(self) -> bool {
        self.0 & ASLEEP != 0
    }

    /// Whether a sleeping worker has requests in flight, or a timer that is due soon.
    pub fn expects_work(self) -> bool {
        self.0 & EXPECTS_WORK != 0
    }

    fn next(self) -> Self {
        Self((self.0 & !(ONE_TURN - 1)).wrapping_add(ONE_TURN))
    }
}

pub struct Pulse(SharedWords);

impl Pulse {
    fn bytes(workers: usize) -> usize {
        (workers + 1) * STRIDE * size_of::<u32>()
    }

    pub fn create(workers: usize) -> io::Result<(Self, OwnedFd)> {
        let memory = shm::create("pulse", Self::bytes(workers))?;
        Ok((Self::map(&memory, workers)?, memory))
    }

    pub fn map(memory: impl AsFd, workers: usize) -> io::Result<Self> {
        SharedWords::map(memory, Self::bytes(workers)).map(Self)
    }

    #[inline]
    fn word(&self, worker: usize) -> &AtomicU32 {
        &self.0.words()[(worker + 1) * STRIDE]
    }

    #[inline]
    pub fn read(&self, worker: usize) -> Beat {
        Beat(self.word(worker).load(Relaxed))
    }

    /// For a worker that is awake, and so is the only one to write its word.
    #[inline]
    pub fn beat(&self, worker: usize) {
        self.word(worker).store(self.read(worker).next().0, Relaxed);
    }

    pub fn fall_asleep(&self, worker: usize, expects_work: bool) {
        let flags = ASLEEP | if expects_work { EXPECTS_WORK } else { 0 };
        self.word(worker).store(self.read(worker).next().0 | flags, Relaxed);
    }

    /// Returns whether the keeper has stopped looking, and must be told.
    pub fn wake(&self, worker: usize) -> bool {
        self.word(worker).swap(self.read(worker).next().0, Relaxed) & UNWATCHED != 0
    }

    /// For the keeper. Fails if the worker has woken since its word was `asleep`.
    pub fn stop_watching(&self, worker: usize, asleep: Beat) -> bool {
        self.word(worker).compare_exchange(asleep.0, asleep.0 | UNWATCHED, Relaxed, Relaxed).is_ok()
    }

    /// Makes a disk the one to blame for a crash. Fails while another disk is on trial.
    pub fn begin_trial(&self, disk: usize) -> bool {
        let suspect = u32::try_from(disk + 1).unwrap_or(u32::MAX);
        self.0.words()[SUSPECT].compare_exchange(0, suspect, Relaxed, Relaxed).is_ok()
    }

    pub fn end_trial(&self) {
        self.0.words()[SUSPECT].store(0, Relaxed);
    }

    /// The disk that is on trial.
    pub fn suspect(&self) -> Option<usize> {
        (self.0.words()[SUSPECT].load(Relaxed) as usize).checked_sub(1)
    }
}

//! A pair of single-producer, single-consumer rings between two processes.
//!
//! The peer may write anything to the shared words at any time. So each side keeps its own
//! indices in private memory, checks the peer's on every load, and copies an entry out before
//! anyone looks at it.

use core::fmt;
use core::sync::atomic::Ordering;

// From the root, so that `tests/loom.rs` can include this file with its own.
use crate::{AtomicU64, SLOTS, fence};

/// One cache line of a ring.
pub type Entry = [u64; LINE];

const LINE: usize = 8;
const HELLO: u64 = u64::from_le_bytes(*b"vblkrng\x01");

// Each side writes one half: three lines of header, then the entries that it produces.
const GREETING: usize = 0;
const PING: usize = 1;
const ECHO: usize = 2;
const PRODUCED: usize = LINE;
const CONSUMED: usize = LINE + 1;
const CORE: usize = LINE + 2;
const WAKE_ME: usize = 2 * LINE;
const ENTRIES: usize = 4 * LINE;
const HALF: usize = ENTRIES + SLOTS * LINE;

const ON_ENTRIES: u64 = 1;
const ON_SPACE: u64 = 2;

/// How much zeroed shared memory a channel needs.
pub const CHANNEL_BYTES: usize = 2 * HALF * size_of::<u64>();

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Router,
    Function,
}

/// The peer broke the protocol. The channel is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(pub &'static str);

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl core::error::Error for Fault {}

/// One side's view of both rings.
pub struct Channel<M> {
    memory: M,
    ours: usize,
    theirs: usize,
    produced: u64,
    consumed: u64,
    published: (u64, u64),
    peer_produced: u64,
    peer_consumed: u64,
    pings: u64,
    core: Option<usize>,
}

impl<M: AsRef<[AtomicU64]>> Channel<M> {
    /// Joins a channel in [`CHANNEL_BYTES`] of memory that started as zeros.
    pub fn new(memory: M, side: Side) -> Result<Self, Fault> {
        if memory.as_ref().len() < 2 * HALF {
            return Err(Fault("the ring's memory is too small"));
        }
        let (ours, theirs) = match side {
            Side::Router => (0, HALF),
            Side::Function => (HALF, 0),
        };
        memory.as_ref()[ours + GREETING].store(HELLO, Ordering::Release);
        Ok(Self {
            memory,
            ours,
            theirs,
            produced: 0,
            consumed: 0,
            published: (0, 0),
            peer_produced: 0,
            peer_consumed: 0,
            pings: 0,
            core: None,
        })
    }

    /// Takes the place of a side that has died. Its entries before `produced` are whole, and it
    /// has dealt with the peer's before `consumed`. Both are published, so ring the doorbell.
    pub fn resume(memory: M, side: Side, produced: u64, consumed: u64) -> Result<Self, Fault> {
        let mut channel = Self::new(memory, side)?;
        channel.produced = produced;
        channel.consumed = consumed;
        channel.published = (produced, consumed);
        // The ring looks empty one way and full the other, so the peer's indices are read afresh.
        channel.peer_produced = consumed;
        channel.peer_consumed = produced.wrapping_sub(SLOTS as u64);
        channel.word(channel.ours + PRODUCED).store(produced, Ordering::Release);
        channel.word(channel.ours + CONSUMED).store(consumed, Ordering::Release);
        Ok(channel)
    }

    /// How many entries this side has pushed, and how many it has popped.
    pub fn positions(&self) -> (u64, u64) {
        (self.produced, self.consumed)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.memory.as_ref()[index]
    }

    #[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
    fn slot(&self, half: usize, index: u64) -> &[AtomicU64] {
        let start = half + ENTRIES + index as usize % SLOTS * LINE;
        &self.memory.as_ref()[start..start + LINE]
    }

    fn is_full(&self, peer_consumed: u64) -> bool {
        self.produced.wrapping_sub(peer_consumed) >= SLOTS as u64
    }

    /// Queues an entry, unseen until [`Self::publish`]. Returns false if the ring is full; a
    /// peer with a wild index just has a full ring.
    #[must_use]
    pub fn push(&mut self, entry: &Entry) -> bool {
        if self.is_full(self.peer_consumed) {
            self.peer_consumed = self.word(self.theirs + CONSUMED).load(Ordering::Acquire);
            if self.is_full(self.peer_consumed) {
                return false;
            }
        }
        for (word, value) in self.slot(self.ours, self.produced).iter().zip(entry) {
            word.store(*value, Ordering::Relaxed);
        }
        self.produced = self.produced.wrapping_add(1);
        true
    }

    /// Whether the peer has published an entry that [`Self::pop`] has yet to take.
    pub fn has_entry(&self) -> bool {
        self.word(self.theirs + PRODUCED).load(Ordering::Relaxed) != self.consumed
    }

    /// Takes a private copy of the peer's next entry.
    pub fn pop(&mut self) -> Result<Option<Entry>, Fault> {
        if self.consumed == self.peer_produced {
            let produced = self.word(self.theirs + PRODUCED).load(Ordering::Acquire);
            if produced == self.consumed {
                return Ok(None);
            }
            if self.word(self.theirs + GREETING).load(Ordering::Relaxed) != HELLO {
                return Err(Fault("the peer speaks another version of the ring protocol"));
            }
            if produced.wrapping_sub(self.consumed) > SLOTS as u64 {
                return Err(Fault("the peer's ring index is out of range"));
            }
            self.peer_produced = produced;
        }
        let slot = self.slot(self.theirs, self.consumed);
        let entry = core::array::from_fn(|word| slot[word].load(Ordering::Relaxed));
        self.consumed = self.consumed.wrapping_add(1);
        Ok(Some(entry))
    }

    /// Ends a batch. Returns true if the peer sleeps and its doorbell must be rung.
    #[must_use]
    pub fn publish(&mut self) -> bool {
        let news = (u64::from(self.produced != self.published.0) * ON_ENTRIES)
            | (u64::from(self.consumed != self.published.1) * ON_SPACE);
        if news == 0 {
            return false;
        }
        self.published = (self.produced, self.consumed);
        self.word(self.ours + PRODUCED).store(self.produced, Ordering::Release);
        self.word(self.ours + CONSUMED).store(self.consumed, Ordering::Release);
        // Pairs with the fence in `prepare_to_sleep`: either the peer sees these indices, or
        // we see its flag.
        fence(Ordering::SeqCst);
        let flag = self.word(self.theirs + WAKE_ME);
        // Clearing the flag spares a doorbell per batch while the peer is on its way up.
        flag.load(Ordering::Relaxed) & news != 0 && flag.swap(0, Ordering::Relaxed) != 0
    }

    /// Asks to be woken for entries and, if `needs_space`, for room to push. Returns false if
    /// there is work already. Call [`Self::awake`] afterwards either way.
    #[must_use]
    pub fn prepare_to_sleep(&mut self, needs_space: bool) -> bool {
        self.prepare_to_wait(true, needs_space)
    }

    /// The same for a side that may have no use for entries now, and must not spin on them.
    #[must_use]
    pub fn prepare_to_wait(&mut self, takes_entries: bool, needs_space: bool) -> bool {
        let reasons = (u64::from(takes_entries) * ON_ENTRIES) | (u64::from(needs_space) * ON_SPACE);
        self.word(self.ours + WAKE_ME).store(reasons, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let produced = self.word(self.theirs + PRODUCED).load(Ordering::Relaxed);
        let consumed = self.word(self.theirs + CONSUMED).load(Ordering::Relaxed);
        (!takes_entries || produced == self.consumed) && (!needs_space || self.is_full(consumed))
    }

    /// Tells the peer which core this side runs on. Writes nothing if that is unchanged.
    pub fn set_core(&mut self, core: Option<usize>) {
        if core::mem::replace(&mut self.core, core) != core {
            let word = core.map_or(0, |core| core as u64 + 1);
            self.word(self.ours + CORE).store(word, Ordering::Relaxed);
        }
    }

    /// What the peer has last passed to [`Self::set_core`]. It may be any number.
    pub fn peers_core(&self) -> Option<usize> {
        self.word(self.theirs + CORE).load(Ordering::Relaxed).checked_sub(1)?.try_into().ok()
    }

    /// Asks the peer for a sign of life, however full the ring is. Its doorbell must be rung.
    pub fn ping(&mut self) {
        self.pings += 1;
        self.word(self.ours + PING).store(self.pings, Ordering::Relaxed);
    }

    /// Whether the peer has called [`Self::echo`] since the last ping.
    pub fn is_echoed(&self) -> bool {
        self.word(self.theirs + ECHO).load(Ordering::Relaxed) == self.pings
    }

    /// Answers the peer's last ping. Writes nothing if that has been done.
    pub fn echo(&self) {
        let ping = self.word(self.theirs + PING).load(Ordering::Relaxed);
        if self.word(self.ours + ECHO).load(Ordering::Relaxed) != ping {
            self.word(self.ours + ECHO).store(ping, Ordering::Relaxed);
        }
    }

    /// Tells the peer that no doorbell is needed.
    pub fn awake(&mut self) {
        self.word(self.ours + WAKE_ME).store(0, Ordering::Relaxed);
    }
}

//! Paces the main loop of a process that polls shared memory.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use vblk_ring::{Awaited, Spin};

use crate::follow::Follower;

/// How often a loop that never sleeps still asks its poller for control messages.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// How often it asks if a client's request may be waiting there. Asking takes under 1% of this.
const LOOK_FOR_CLIENTS_EVERY: Duration = Duration::from_micros(100);

/// How often a loop that waits only for clients offers its core. An offer takes a microsecond, in
/// which a request would go unseen.
const OFFER_EVERY: Duration = Duration::from_micros(20);

/// The time by a clock that all of this process's threads share.
#[inline]
pub fn now() -> Duration {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed()
}

/// What to do between two turns of the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Poll,
    /// Ask the poller, without waiting.
    Look,
    Sleep,
}

pub struct Pacer {
    spin: Spin,
    follower: Follower,
    /// How much slower than real hardware the CPU is. Sleeping costs as much more.
    slowness: u32,
    turn: Duration,
    looked: Duration,
    /// Zero after work, because whoever that has woken may be on this core.
    next_offer: Duration,
    /// Whether no other process of ours is expected to need the core.
    pub is_alone: bool,
    /// Whether some clients are not polled, so that only the poller tells of their requests.
    pub has_sleeping_clients: bool,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            spin: Spin::default(),
            follower: Follower::default(),
            slowness: crate::system::process::slowness(),
            turn: Duration::ZERO,
            looked: Duration::ZERO,
            next_offer: Duration::ZERO,
            is_alone: false,
            has_sleeping_clients: false,
        }
    }
}

impl Pacer {
    /// For a loop that mostly waits for one kind of thing.
    pub fn awaiting(awaited: Awaited) -> Self {
        let mut pacer = Self::default();
        pacer.awaits(awaited);
        pacer
    }

    /// Begins a turn, and returns the time.
    pub fn begin(&mut self) -> Duration {
        self.turn = now();
        self.turn
    }

    /// Says what the loop would wait for if it ran dry now.
    pub fn awaits(&mut self, awaited: Awaited) {
        self.spin.awaited = awaited;
    }

    /// Notes that this turn has done work for a worker that runs on `core`. While there is little
    /// such work, the thread moves to that core and does not poll.
    pub fn follow(&mut self, core: Option<usize>) {
        self.follower.worked(self.turn, now(), core);
    }

    /// Ends a turn. While it polls without work, it offers the core to any other process.
    pub fn end(&mut self, worked: bool) -> Pace {
        let now = if self.slowness == 1 { self.turn } else { self.turn / self.slowness };
        if worked {
            self.spin.busy(now);
            self.next_offer = Duration::ZERO;
        } else if !self.follower.is_following() && self.spin.idle(now) {
            if !self.is_alone || now >= self.next_offer {
                self.next_offer = now + OFFER_EVERY;
                std::thread::yield_now();
            }
        } else {
            self.looked = self.turn;
            return Pace::Sleep;
        }
        let interval = match self.has_sleeping_clients {
            true => LOOK_EVERY.min(LOOK_FOR_CLIENTS_EVERY * self.slowness),
            false => LOOK_EVERY,
        };
        if self.turn.saturating_sub(self.looked) < interval {
            return Pace::Poll;
        }
        self.looked = self.turn;
        Pace::Look
    }
}

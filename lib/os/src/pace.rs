//! Paces the main loop of a process that polls shared memory.

use std::time::{Duration, Instant};

use vblk_ring::Spin;

/// How often a loop that never sleeps still asks its poller for control messages.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// Reading the clock takes no longer on real hardware, even where that is a system call.
const CLOCK_READ: Duration = Duration::from_nanos(250);
const MAX_SLOWNESS: u32 = 32;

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
    /// How much slower than real hardware the CPU is. Sleeping costs as much more.
    slowness: u32,
    epoch: Instant,
    turn: Duration,
    looked: Duration,
}

fn slowness() -> u32 {
    let four_reads = |_| [(); 5].map(|()| Instant::now());
    let best =
        (0..8).map(four_reads).map(|[first, .., last]| last - first).min().unwrap_or_default();
    let times = best.as_nanos() / (4 * CLOCK_READ).as_nanos();
    times.try_into().unwrap_or(MAX_SLOWNESS).clamp(1, MAX_SLOWNESS)
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            spin: Spin::default(),
            slowness: slowness(),
            epoch: Instant::now(),
            turn: Duration::ZERO,
            looked: Duration::ZERO,
        }
    }
}

impl Pacer {
    /// Begins a turn, and returns the time.
    pub fn begin(&mut self) -> Duration {
        self.turn = self.epoch.elapsed();
        self.turn
    }

    /// Ends a turn. While it polls without work, it offers the core to any other process.
    pub fn end(&mut self, worked: bool) -> Pace {
        let now = self.turn / self.slowness;
        if worked {
            self.spin.busy(now);
        } else if self.spin.idle(now) {
            std::thread::yield_now();
        } else {
            self.looked = self.turn;
            return Pace::Sleep;
        }
        if self.turn.saturating_sub(self.looked) < LOOK_EVERY {
            return Pace::Poll;
        }
        self.looked = self.turn;
        Pace::Look
    }
}

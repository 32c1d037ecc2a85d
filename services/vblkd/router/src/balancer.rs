//! Chooses the leg of a mirror that a read goes to.
//!
//! Reads stay on the first leg for as long as that answers at once, as from a cache. When they
//! queue there, each address has its own leg, so that no data is cached twice and read-ahead still
//! works. A leg that is much slower than another gets only a read now and then, to measure it.

use std::time::Duration;

use vblk_ring::{Leg, Legs, MAX_LEGS};

/// A leg that answers sooner than this gains nothing from help.
const PROMPT: Duration = Duration::from_micros(50);
/// A leg is avoided if it takes this many times as long as the quickest.
const SLOWER: u32 = 4;
/// This many bytes in a row go to one leg.
const STRIDE: u64 = 4 << 20;
/// A leg that is avoided is tried again after this many times its latency, and a second at least.
const RETRY_AFTER: u32 = 200;

#[derive(Clone, Copy, Default)]
struct Load {
    in_flight: u32,
    /// A moving average. Zero until it has been read.
    latency: Duration,
    /// When it last answered or was tried.
    tried_at: Duration,
    /// It has left a request unanswered for a whole tick of the watchdog.
    is_stalled: bool,
}

#[derive(Default)]
pub(crate) struct Balancer([Load; MAX_LEGS]);

impl Balancer {
    #[inline]
    fn load(&mut self, child: u8) -> &mut Load {
        &mut self.0[usize::from(child) % MAX_LEGS]
    }

    /// Whether the leg has lately answered as soon as a cache does.
    #[inline]
    pub fn is_prompt(&self, child: u8) -> bool {
        let load = &self.0[usize::from(child) % MAX_LEGS];
        load.latency < PROMPT && !load.is_stalled
    }

    /// Returns one of `legs`, which must not be empty. [`Self::end`] follows the read.
    #[inline]
    pub fn choose(&mut self, legs: &Legs, offset: u64, now: Duration) -> Leg {
        let leg = self.best_of(legs, offset, now);
        self.load(leg.child).in_flight += 1;
        leg
    }

    #[inline]
    fn best_of(&mut self, legs: &Legs, offset: u64, now: Duration) -> Leg {
        let first = legs.iter().next().expect("a leg");
        if self.is_prompt(first.child) {
            return first;
        }
        let in_flight = self.load(first.child).in_flight;
        let turn = if in_flight == 0 { 0 } else { offset / STRIDE % legs.len() as u64 };
        let usual = legs.iter().zip(0..).find(|(_, it)| *it == turn).map_or(first, |(leg, _)| leg);
        let rank = |load: &Load| (load.is_stalled, load.latency);
        let best = legs.iter().min_by_key(|leg| rank(self.load(leg.child))).unwrap_or(first);
        let limit = self.load(best.child).latency.max(PROMPT) * SLOWER;
        let load = self.load(usual.child);
        if load.is_stalled {
            return best;
        }
        if load.latency > limit {
            if now < load.tried_at + (load.latency * RETRY_AFTER).max(Duration::from_secs(1)) {
                return best;
            }
            load.tried_at = now;
        }
        usual
    }

    #[inline]
    pub fn end(&mut self, child: u8, began: Duration, now: Duration) {
        let (load, took) = (self.load(child), now.saturating_sub(began));
        // A leg that has been avoided gets few reads, so good news of it must count at once.
        let is_news = load.latency.is_zero() || took * SLOWER < load.latency && load.in_flight == 1;
        load.latency = if is_news { took } else { (load.latency * 7 + took) / 8 };
        load.in_flight -= 1;
        load.tried_at = now;
    }

    pub fn set_stalled(&mut self, child: u8, is_stalled: bool) {
        self.load(child).is_stalled = is_stalled;
    }
}

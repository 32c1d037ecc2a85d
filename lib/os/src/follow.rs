//! Keeps a thread that does a little work for a router's worker on that worker's core.
//!
//! Waking an idle core costs several times as much as a switch on the same one, in latency and in
//! CPU time, but the scheduler always prefers the idle core. So a thread that is seldom busy
//! *follows* its caller, and sleeps between requests. One that is busy enough to be worth a core of
//! its own is left to the scheduler.

use std::time::Duration;

use crate::system::cores::Pin;

/// The share of time that is busy is taken over this long at least.
const PERIOD: Duration = Duration::from_millis(4);
/// In percent. They are apart, so that a steady load does not move the thread back and forth.
const LEAVES_ABOVE: u32 = 24;
const FOLLOWS_BELOW: u32 = 16;

#[derive(Default)]
pub struct Follower {
    pin: Pin,
    /// The core that it has last asked for, and whether it has got it.
    wanted: Option<usize>,
    is_following: bool,
    is_heavy: bool,
    period_began: Duration,
    busy: Duration,
}

impl Follower {
    /// Whether it shares its caller's core, so that polling would only hold the caller up.
    #[inline]
    pub fn is_following(&self) -> bool {
        self.is_following
    }

    /// Notes work that has lasted from `began` until `now`, for a caller on `core`.
    #[inline]
    pub fn worked(&mut self, began: Duration, now: Duration, core: Option<usize>) {
        self.busy += now.saturating_sub(began);
        let period = now.saturating_sub(self.period_began);
        if period >= PERIOD {
            let limit = if self.is_heavy { FOLLOWS_BELOW } else { LEAVES_ABOVE };
            self.is_heavy = self.busy * 100 > period * limit;
            self.period_began = now;
            self.busy = Duration::ZERO;
        }
        let wanted = core.filter(|_| !self.is_heavy);
        if wanted != self.wanted {
            self.wanted = wanted;
            self.is_following = self.pin.set(wanted);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    use super::*;

    /// Has the thread work for `percent` of each millisecond, and returns where it may then run.
    fn load(follower: &mut Follower, clock: &mut Duration, percent: u64, core: usize) -> CpuSet {
        for _ in 0..20 {
            follower.worked(*clock, *clock + Duration::from_micros(10 * percent), Some(core));
            *clock += Duration::from_millis(1);
        }
        sched_getaffinity(None).unwrap()
    }

    #[test]
    fn follows_under_a_light_load_and_keeps_to_the_cores_that_it_is_allowed() {
        let test = || {
            let all = sched_getaffinity(None).unwrap();
            let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| all.is_set(*core)).collect();
            let (first, last) = (cores[0], cores[cores.len() - 1]);
            let only = |core| {
                let mut set = CpuSet::new();
                set.set(core);
                set
            };
            let (follower, clock) = (&mut Follower::default(), &mut Duration::default());
            assert!(load(follower, clock, 5, first) == only(first));
            assert!(load(follower, clock, 5, last) == only(last));
            assert!(load(follower, clock, 60, last) == all);
            assert!(load(follower, clock, 5, usize::MAX) == all);

            sched_setaffinity(None, &only(first)).unwrap();
            assert!(load(follower, clock, 5, last) == only(first));
            assert!(load(follower, clock, 60, last) == only(first));
        };
        std::thread::spawn(test).join().unwrap();
    }
}

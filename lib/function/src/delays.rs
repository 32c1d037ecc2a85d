//! Makes one report of how late a mirror's legs are out of those of all workers.
//!
//! A worker reports at each tick of the watchdog at which it has a late request, and says nothing
//! once it has none. The mirror counts reports as ticks, so it must get one for each tick, however
//! many workers report.

use std::time::Duration;

use vblk_ring::{Delay, MAX_LEGS};

/// A worker that has been silent for this long, which is two ticks, has nothing late any more.
const OUTDATED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Report {
    delays: [Delay; MAX_LEGS],
    at: Duration,
    round: u64,
}

#[derive(Default)]
pub(crate) struct Delays {
    /// By ring.
    last: Vec<Option<Report>>,
    /// A round stands for a tick. The next begins when some worker reports for a second time.
    round: u64,
}

impl Delays {
    /// Takes one worker's report. If that is the first of a tick, returns the longest delays of all.
    pub fn merge(
        &mut self,
        ring: usize,
        delays: [Delay; MAX_LEGS],
        now: Duration,
    ) -> Option<[Delay; MAX_LEGS]> {
        self.last.resize(self.last.len().max(ring + 1), None);
        for report in &mut self.last {
            report.take_if(|it| now >= it.at + OUTDATED);
        }
        let is_in_round = |report: &Report| report.round == self.round;
        let begins_round = self.last[ring].as_ref().is_some_and(is_in_round)
            || !self.last.iter().flatten().any(is_in_round);
        self.round += u64::from(begins_round);
        self.last[ring] = Some(Report { delays, at: now, round: self.round });

        let mut longest = delays;
        for report in self.last.iter().flatten().filter(|it| it.round + 1 >= self.round) {
            for (longest, delay) in longest.iter_mut().zip(report.delays) {
                longest.of_flushes = longest.of_flushes.max(delay.of_flushes);
                longest.of_others = longest.of_others.max(delay.of_others);
            }
        }
        begins_round.then_some(longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tick_gives_one_report_with_what_any_worker_still_waits_for() {
        let mut all = Delays::default();
        // Each worker waits for the leg that has its own number.
        let mut report = |millis, ring: usize, ticks| {
            let mut delays = [Delay::default(); MAX_LEGS];
            delays[ring].of_others = ticks;
            let merged = all.merge(ring, delays, Duration::from_millis(millis))?;
            Some([merged[0].of_others, merged[1].of_others])
        };
        assert_eq!([report(0, 0, 2), report(0, 1, 2)], [Some([2, 0]), None]);
        assert_eq!([report(500, 1, 3), report(500, 0, 3)], [Some([2, 3]), None]);
        assert_eq!([report(1000, 0, 4), report(1499, 0, 5)], [Some([4, 3]), Some([5, 0])]);
        assert_eq!(report(9000, 1, 2), Some([0, 2]));
    }
}

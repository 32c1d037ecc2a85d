//! Decides how long a consumer that has run dry polls before it sleeps.
//!
//! Polling must pay for itself. The budget grows while sleeps turn out short, shrinks while
//! they turn out long, and is suspended when a busy process takes the core from under us:
//! the scheduler lets a sleeper back in sooner than a poller that has yielded.
//!
//! Waiting for an answer has a budget of its own. Under a light load, answers come soon and new
//! work does not, and one budget would poll in vain for both.

use core::time::Duration;

/// About two wake-ups of an idle core. Work that comes later is not worth waiting for.
const LONGEST: Duration = Duration::from_micros(100);
const SHORTEST: Duration = Duration::from_micros(10);
/// A turn of the polling loop that takes this long has lost the core for a time slice.
const PREEMPTED: Duration = Duration::from_millis(1);
const SUSPENSION: Duration = Duration::from_millis(10);

/// All times are readings of one monotonic clock. On a slow machine, pass it a slow one.
#[derive(Debug, Default)]
pub struct Spin {
    /// Set by the owner: something of its own is in flight.
    pub awaits_answer: bool,
    /// For new work, and for an answer.
    budgets: [Duration; 2],
    /// Which of them the present wait has.
    kind: usize,
    idle_since: Option<Duration>,
    last_turn: Duration,
    slept: bool,
    suspended_until: Duration,
}

impl Spin {
    /// Notes a turn without work. Returns true to yield and poll again, false to sleep.
    pub fn idle(&mut self, now: Duration) -> bool {
        self.note_turn(now);
        if self.idle_since.is_none() {
            self.kind = self.awaits_answer.into();
        }
        let idle = now.saturating_sub(*self.idle_since.get_or_insert(now));
        self.slept |= idle >= self.budgets[self.kind] || now < self.suspended_until;
        !self.slept
    }

    /// Notes a turn that began at `now` and found work.
    pub fn busy(&mut self, now: Duration) {
        self.note_turn(now);
        let Some(since) = self.idle_since.take() else {
            return;
        };
        if core::mem::take(&mut self.slept) {
            let budget = &mut self.budgets[self.kind];
            *budget = if now.saturating_sub(since) < LONGEST {
                (*budget * 2).clamp(SHORTEST, LONGEST)
            } else {
                *budget / 2
            };
        }
    }

    fn note_turn(&mut self, now: Duration) {
        let polling = self.idle_since.is_some() && !self.slept;
        if polling && now.saturating_sub(self.last_turn) > PREEMPTED {
            self.suspended_until = now + SUSPENSION;
        }
        self.last_turn = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Work arrives after each gap. Returns for how many microseconds the last gap was polled.
    fn polled(spin: &mut Spin, clock: &mut u64, gaps: &[u64]) -> usize {
        let mut turns = 0;
        for gap in gaps {
            turns = (*clock..*clock + gap)
                .take_while(|now| spin.idle(Duration::from_micros(*now)))
                .count();
            *clock += gap;
            spin.busy(Duration::from_micros(*clock));
        }
        turns
    }

    #[test]
    fn polls_through_short_gaps_and_gives_up_on_long_ones() {
        let (mut spin, mut clock) = (Spin::default(), 0);
        assert_eq!(polled(&mut spin, &mut clock, &[50; 6]), 50);
        assert_eq!(polled(&mut spin, &mut clock, &[900; 20]), 0);
    }

    #[test]
    fn under_a_light_load_it_polls_for_answers_only() {
        let (mut spin, mut clock) = (Spin::default(), 0);
        let mut request = || {
            [(true, 30), (false, 900)].map(|(awaits_answer, gap)| {
                spin.awaits_answer = awaits_answer;
                polled(&mut spin, &mut clock, &[gap])
            })
        };
        assert_eq!([(); 6].map(|()| request())[5], [30, 0]);
    }

    #[test]
    fn gives_way_to_a_busy_process() {
        let (mut spin, mut clock) = (Spin::default(), 0);
        polled(&mut spin, &mut clock, &[50; 6]);
        assert!(spin.idle(Duration::from_micros(clock)));
        clock += 3000;
        spin.busy(Duration::from_micros(clock));
        assert_eq!(polled(&mut spin, &mut clock, &[50]), 0);
    }
}

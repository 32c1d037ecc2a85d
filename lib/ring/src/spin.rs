//! Decides whether a consumer that has run dry polls before it sleeps.
//!
//! Polling must pay for itself. A wait is polled for about as long as a sleep would cost. Each one
//! that has been polled in vain doubles the number of waits that then sleep at once, and none is
//! polled after a long one. Polling is also suspended when a busy process takes the core from
//! under us: the scheduler lets a sleeper back in sooner than a poller that has yielded.
//!
//! Each kind of wait has a record of its own. Under a light load, answers come soon and new
//! work does not, and one record would poll in vain for both.

use core::time::Duration;

/// How long a client takes to wake and send its next request.
const FOR_WORK: Duration = Duration::from_micros(60);
/// About two wake-ups of an idle core.
const FOR_AN_ANSWER: Duration = Duration::from_micros(100);
/// What a sleep costs in CPU time.
const FOR_A_DEVICE: Duration = Duration::from_micros(20);
/// While clients send a request as soon as they have an answer, the device's latency is their rate.
const FOR_A_DEVICE_WITH_EAGER_CLIENTS: Duration = Duration::from_micros(200);
/// A wait that has taken this many times its limit shows that polling would not have paid, even
/// with the time of the wake-up taken off.
const HOPELESS: u32 = 3;
/// Clients count as eager while the backoff of waits for work is no higher than this.
const EAGER_BACKOFF: u8 = 1;
const MOST_SKIPPED: u8 = 127;
/// A turn of the polling loop that takes this long has lost the core for a time slice.
const PREEMPTED: Duration = Duration::from_millis(1);
const SUSPENSION: Duration = Duration::from_millis(10);

/// What a consumer waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Awaited {
    /// It has nothing in flight.
    #[default]
    Work,
    /// Another thread or process is working for it.
    Answer,
    Device,
}

/// How polling has gone for one kind of wait.
#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// How many waits were skipped after the last one that was polled in vain. A success halves it.
    backoff: u8,
    left_to_skip: u8,
}

#[derive(Clone, Copy, Debug)]
struct Wait {
    kind: Awaited,
    since: Duration,
    limit: Duration,
    is_polled: bool,
    has_slept: bool,
}

/// All times are readings of one monotonic clock. On a slow machine, pass it a slow one.
#[derive(Debug, Default)]
pub struct Spin {
    /// Set by the owner.
    pub awaited: Awaited,
    /// By [`Awaited`].
    records: [Record; 3],
    wait: Option<Wait>,
    last_turn: Duration,
    suspended_until: Duration,
}

impl Spin {
    /// Notes a turn without work. Returns true to yield and poll again, false to sleep.
    pub fn idle(&mut self, now: Duration) -> bool {
        self.note_turn(now);
        let mut wait = self.wait.unwrap_or_else(|| self.begin_wait(now));
        wait.has_slept |= !wait.is_polled
            || now.saturating_sub(wait.since) >= wait.limit
            || now < self.suspended_until;
        self.wait = Some(wait);
        !wait.has_slept
    }

    fn begin_wait(&self, now: Duration) -> Wait {
        let has_eager_clients = self.records[Awaited::Work as usize].backoff <= EAGER_BACKOFF;
        let limit = match self.awaited {
            Awaited::Work => FOR_WORK,
            Awaited::Answer => FOR_AN_ANSWER,
            Awaited::Device if has_eager_clients => FOR_A_DEVICE_WITH_EAGER_CLIENTS,
            Awaited::Device => FOR_A_DEVICE,
        };
        let is_polled = self.records[self.awaited as usize].left_to_skip == 0;
        Wait { kind: self.awaited, since: now, limit, is_polled, has_slept: false }
    }

    /// Notes a turn that began at `now` and found work.
    pub fn busy(&mut self, now: Duration) {
        self.note_turn(now);
        let Some(wait) = self.wait.take() else { return };
        let record = &mut self.records[wait.kind as usize];
        if !wait.has_slept {
            record.backoff /= 2;
        } else if wait.is_polled {
            record.backoff = (2 * record.backoff + 1).min(MOST_SKIPPED);
            record.left_to_skip = record.backoff;
        } else if now.saturating_sub(wait.since) < HOPELESS * wait.limit {
            record.left_to_skip -= 1;
        } else {
            record.backoff = record.backoff.max(EAGER_BACKOFF + 1);
        }
    }

    fn note_turn(&mut self, now: Duration) {
        let is_polling = self.wait.is_some_and(|wait| !wait.has_slept);
        if is_polling && now.saturating_sub(self.last_turn) > PREEMPTED {
            self.suspended_until = now + SUSPENSION;
        }
        self.last_turn = now;
    }
}

#[cfg(test)]
mod tests {
    use super::Awaited::{Answer, Device, Work};
    use super::*;

    #[derive(Default)]
    struct Consumer {
        spin: Spin,
        clock: u64,
    }

    impl Consumer {
        /// Work arrives after `gap` microseconds. Returns for how many of them it has polled.
        fn wait(&mut self, awaited: Awaited, gap: u64) -> usize {
            self.spin.awaited = awaited;
            let polled = (self.clock..self.clock + gap)
                .take_while(|now| self.spin.idle(Duration::from_micros(*now)))
                .count();
            self.clock += gap;
            self.spin.busy(Duration::from_micros(self.clock));
            polled
        }

        /// For each wait of a request, the microseconds polled on average once it has settled.
        fn load<const N: usize>(&mut self, waits: [(Awaited, u64); N]) -> [usize; N] {
            let mut polled = [0; N];
            for request in 0..2000 {
                for (sum, (awaited, gap)) in polled.iter_mut().zip(waits) {
                    *sum += self.wait(awaited, gap) * usize::from(request >= 1000);
                }
            }
            polled.map(|sum| sum / 1000)
        }
    }

    #[test]
    fn polls_through_short_gaps_and_gives_up_on_long_ones() {
        let mut consumer = Consumer::default();
        let polled = [50, 90, 50, 900, 50].map(|gap| consumer.load([(Work, gap)]));
        assert_eq!(polled, [[50], [0], [50], [0], [50]]);
    }

    #[test]
    fn under_a_light_load_it_polls_for_answers_only() {
        let polled = Consumer::default().load([(Device, 70), (Answer, 30), (Work, 900)]);
        assert_eq!(polled, [0, 30, 0]);
    }

    #[test]
    fn polls_for_a_device_while_its_clients_wait_for_nothing_else() {
        assert_eq!(Consumer::default().load([(Device, 70), (Work, 30)]), [70, 30]);
    }

    #[test]
    fn gives_way_to_a_busy_process() {
        let mut consumer = Consumer::default();
        consumer.load([(Work, 50)]);
        assert!(consumer.spin.idle(Duration::from_micros(consumer.clock)));
        consumer.clock += 3000;
        consumer.spin.busy(Duration::from_micros(consumer.clock));
        assert_eq!(consumer.wait(Work, 50), 0);
    }
}

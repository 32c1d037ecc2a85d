//! Divides a backend by weight, with start-time fair queueing: each disk has a clock that runs by
//! the cost of its requests over its weight, and the one whose clock is earliest goes next.
//!
//! That needs a queue to choose from, so while disks compete they have only [`DEPTH`] in flight.

use std::time::Duration;

use crate::gate::Gate;

/// A request costs this, and its bytes.
pub(crate) const A_REQUEST: u64 = 16 << 10;
const DEPTH: u64 = 32 * (A_REQUEST + 4096);
/// What is let go in one turn. Small, so that a client refills its queue while the rest is served.
const IN_A_TURN: u64 = DEPTH / 4;
/// A disk competes for so long after its last request.
const LINGER: Duration = Duration::from_millis(100);
/// For so long, room that a disk has used is kept for it while it is behind. Its client needs a
/// moment to replace what has ended.
const RECENT: Duration = Duration::from_millis(2);
/// How much of its share a disk can make up for after a gap, such as its client's being off the CPU.
const CREDIT: u64 = 16 * DEPTH;
/// Keeps the division by a weight precise.
const SCALE: u64 = 1 << 16;

/// How much a disk has had.
#[derive(Default)]
pub(crate) struct Standing {
    pub in_flight: u64,
    pub clock: u128,
    competes_until: Duration,
    /// The most that it has had in flight lately, and until when that counts.
    peak: (u64, Duration),
}

impl Standing {
    fn recent_peak(&self, now: Duration) -> u64 {
        if now < self.peak.1 { self.peak.0 } else { 0 }
    }

    pub fn charge(&mut self, now: Duration, cost: u64, weight: u64) {
        self.in_flight += cost;
        self.clock += u128::from(cost) * u128::from(SCALE) / u128::from(weight);
        if self.in_flight >= self.recent_peak(now) {
            self.peak = (self.in_flight, now + RECENT);
        }
    }
}

/// The disks that share a backend, or one that only has limits.
#[derive(Default)]
pub(crate) struct Group {
    pub disks: Vec<usize>,
    /// That of the last request to go.
    clock: u128,
}

impl Group {
    /// Calls `let_through` with each gate whose next request goes in this turn.
    pub fn choose(
        &mut self,
        gates: &mut [Option<Box<Gate>>],
        now: Duration,
        mut let_through: impl FnMut(&mut Gate),
    ) {
        let (mut competitors, mut weights, mut in_flight) = (0, 0, 0);
        for disk in &self.disks {
            let Some(gate) = &mut gates[*disk] else { continue };
            let (is_ready, weight, it) = (gate.is_ready(now), gate.weight(), &mut gate.standing);
            if it.in_flight > 0 || is_ready {
                it.competes_until = now + LINGER;
            }
            if it.competes_until > now {
                (competitors, weights, in_flight) =
                    (competitors + 1, weights + weight, in_flight + it.in_flight);
                it.clock =
                    it.clock.max(self.clock.saturating_sub((CREDIT * SCALE / weight).into()));
            }
        }
        let most = if competitors > 1 { in_flight + IN_A_TURN } else { u64::MAX };
        while in_flight < most {
            let all =
                || self.disks.iter().filter_map(|disk| Some((*disk, gates[*disk].as_deref()?)));
            let ready = || all().filter(|(_, it)| it.is_ready(now));
            let clock = |(_, it): &(usize, &Gate)| it.standing.clock;
            let quota = |it: &Gate| DEPTH * it.weight() / weights;
            let has_room = |first: &(usize, &Gate)| {
                let kept = |(_, it): (usize, &Gate)| {
                    it.standing
                        .recent_peak(now)
                        .min(quota(it))
                        .saturating_sub(it.standing.in_flight)
                };
                competitors == 1
                    || in_flight
                        + all().filter(|it| clock(it) < clock(first)).map(kept).sum::<u64>()
                        < DEPTH
            };
            // A disk gets half of its quota even if a neighbour's requests are stuck.
            let starved = || {
                ready().filter(|(_, it)| it.standing.in_flight * 2 <= quota(it)).min_by_key(clock)
            };
            let Some((disk, _)) = ready().min_by_key(clock).filter(has_room).or_else(starved)
            else {
                return;
            };
            let Some(gate) = &mut gates[disk] else { return };
            self.clock = gate.standing.clock.max(self.clock);
            in_flight -= gate.standing.in_flight;
            let_through(gate);
            in_flight += gate.standing.in_flight;
        }
    }
}

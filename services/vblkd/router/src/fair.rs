//! Divides a backend by weight, with start-time fair queueing: each disk has a clock that runs by
//! the cost of its requests over its weight, and the one whose clock is earliest goes next.
//!
//! That needs a queue to choose from, so while disks compete they have only [`DEPTH`] in flight.

use std::time::Duration;

/// A request costs this, and its bytes.
pub(crate) const REQUEST_COST: u64 = 16 << 10;
const DEPTH: u64 = 32 * (REQUEST_COST + 4096);
/// What is let go in one turn. Small, so that a client refills its queue while the rest is served.
const COST_PER_TURN: u64 = DEPTH / 4;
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
    clock: u128,
    /// It is among its group's contenders.
    is_enlisted: bool,
    competes_until: Duration,
    /// The most that it has had in flight lately, and until when that counts.
    peak: u64,
    peak_until: Duration,
}

impl Standing {
    fn recent_peak(&self, now: Duration) -> u64 {
        if now < self.peak_until { self.peak } else { 0 }
    }

    pub fn charge(&mut self, now: Duration, cost: u64, weight: u64) {
        self.in_flight += cost;
        self.clock += u128::from(cost) * u128::from(SCALE) / u128::from(weight);
        if self.in_flight >= self.recent_peak(now) {
            self.peak = self.in_flight;
            self.peak_until = now + RECENT;
        }
    }
}

/// A disk, as its group sees it.
pub(crate) trait Contender {
    fn has_waiting(&self) -> bool;
    /// Whether a request waits that no limit holds back.
    fn is_ready(&self, now: Duration) -> bool;
    fn weight(&self) -> u64;
    fn standing(&self) -> &Standing;
    fn standing_mut(&mut self) -> &mut Standing;
}

/// The sums over the disks that compete in a turn.
#[derive(Default)]
struct Competition {
    disks: usize,
    weights: u64,
    in_flight: u64,
}

/// The disks that share a backend, or one that only has limits.
#[derive(Default)]
pub(crate) struct Group {
    /// Those of its disks that have requests, or have had some lately.
    contenders: Vec<usize>,
    /// Something may wait in it, so its owner calls [`Self::choose`] in each turn.
    is_busy: bool,
    /// That of the last request to go.
    clock: u128,
}

impl Group {
    pub fn contenders(&self) -> &[usize] {
        &self.contenders
    }

    /// Has a disk that joins the group start level with it.
    pub fn welcome(&self, standing: &mut Standing) {
        standing.clock = self.clock;
    }

    /// Notes that a disk has a request. Returns true if that has made the group busy.
    #[inline]
    pub fn enlist(&mut self, disk: usize, standing: &mut Standing) -> bool {
        if !std::mem::replace(&mut standing.is_enlisted, true) {
            self.contenders.push(disk);
        }
        !std::mem::replace(&mut self.is_busy, true)
    }

    /// Forgets a disk that leaves the group.
    pub fn dismiss(&mut self, disk: usize, standing: &mut Standing) {
        if std::mem::take(&mut standing.is_enlisted) {
            self.contenders.retain(|contender| *contender != disk);
        }
    }

    /// Calls `let_through` with each disk whose next request goes in this turn. Returns whether
    /// the group is still busy. `disks` has all disks, by number.
    pub fn choose<C: Contender>(
        &mut self,
        disks: &mut [Option<Box<C>>],
        now: Duration,
        mut let_through: impl FnMut(&mut C),
    ) -> bool {
        let mut all = self.count_competitors(disks, now);
        let most = if all.disks > 1 { all.in_flight + COST_PER_TURN } else { u64::MAX };
        while all.in_flight < most
            && let Some(next) = self.next(disks, &all, now)
            && let Some(disk) = &mut disks[next]
        {
            self.clock = disk.standing().clock.max(self.clock);
            all.in_flight -= disk.standing().in_flight;
            let_through(disk);
            all.in_flight += disk.standing().in_flight;
        }
        let has_waiting = self.each(disks).any(|(_, disk)| disk.has_waiting());
        self.is_busy = has_waiting;
        has_waiting
    }

    fn each<'a, C>(&self, disks: &'a [Option<Box<C>>]) -> impl Iterator<Item = (usize, &'a C)> {
        self.contenders.iter().filter_map(|number| Some((*number, disks[*number].as_deref()?)))
    }

    /// Also drops the contenders that have been idle for long enough.
    fn count_competitors<C: Contender>(
        &mut self,
        disks: &mut [Option<Box<C>>],
        now: Duration,
    ) -> Competition {
        let mut all = Competition::default();
        self.contenders.retain(|number| {
            let Some(disk) = &mut disks[*number] else { return false };
            let weight = disk.weight();
            let has_waiting = disk.has_waiting();
            let is_ready = disk.is_ready(now);
            let standing = disk.standing_mut();
            if standing.in_flight > 0 || is_ready {
                standing.competes_until = now + LINGER;
            }
            let competes = standing.competes_until > now;
            if competes {
                all.disks += 1;
                all.weights += weight;
                all.in_flight += standing.in_flight;
                let earliest = self.clock.saturating_sub((CREDIT * SCALE / weight).into());
                standing.clock = standing.clock.max(earliest);
            }
            standing.is_enlisted = competes || has_waiting;
            standing.is_enlisted
        });
        all
    }

    /// The disk whose request goes next, if any may.
    fn next<C: Contender>(
        &self,
        disks: &[Option<Box<C>>],
        all: &Competition,
        now: Duration,
    ) -> Option<usize> {
        let ready = || self.each(disks).filter(|(_, disk)| disk.is_ready(now));
        let clock = |(_, disk): &(usize, &C)| disk.standing().clock;
        let quota = |disk: &C| DEPTH * disk.weight() / all.weights;
        let kept_for = |(_, disk): (usize, &C)| {
            let standing = disk.standing();
            standing.recent_peak(now).min(quota(disk)).saturating_sub(standing.in_flight)
        };
        let has_room = |first: &(usize, &C)| {
            let behind = self.each(disks).filter(|other| clock(other) < clock(first));
            all.disks == 1 || all.in_flight + behind.map(kept_for).sum::<u64>() < DEPTH
        };
        // A disk gets half of its quota even if a neighbour's requests are stuck.
        let is_starved = |(_, disk): &(usize, &C)| disk.standing().in_flight * 2 <= quota(disk);
        let starved = || ready().filter(is_starved).min_by_key(clock);
        ready().min_by_key(clock).filter(has_room).or_else(starved).map(|(number, _)| number)
    }
}

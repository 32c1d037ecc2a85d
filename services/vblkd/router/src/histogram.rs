//! Times in nanoseconds, counted in four buckets for each power of two.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The first bucket also takes what is below 256 ns, and the last what is above 69 s.
const FIRST_POWER: u32 = 8;
const POWERS: u32 = 28;
pub(crate) const BUCKETS: usize = 4 * POWERS as usize;

#[inline]
pub(crate) fn bucket(time: u64) -> usize {
    let time = time.clamp(1 << FIRST_POWER, (1 << (FIRST_POWER + POWERS)) - 1);
    let power = time.ilog2();
    4 * (power - FIRST_POWER) as usize + (time >> (power - 2) & 3) as usize
}

/// The first time that is past a bucket.
fn end_of(bucket: usize) -> u64 {
    (5 + bucket as u64 % 4) << (FIRST_POWER as usize + bucket / 4 - 2)
}

/// The end and the count of each bucket that is not empty, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Histogram(Vec<(u64, u64)>);

impl Histogram {
    pub(crate) fn of_buckets(counts: impl Iterator<Item = u64>) -> Self {
        Self((0..BUCKETS).map(end_of).zip(counts).filter(|(_, count)| *count > 0).collect())
    }

    /// How many times are known to be below `limit`.
    pub fn below(&self, limit: u64) -> u64 {
        self.0.iter().filter(|(end, _)| *end <= limit).map(|(_, count)| count).sum()
    }

    #[must_use]
    pub fn plus(&self, other: &Self) -> Self {
        self.merge(other, u64::saturating_add)
    }

    #[must_use]
    pub fn minus(&self, other: &Self) -> Self {
        self.merge(other, u64::saturating_sub)
    }

    fn merge(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        let mut all: BTreeMap<_, _> = self.0.iter().copied().collect();
        for (end, count) in &other.0 {
            let ours = all.entry(*end).or_default();
            *ours = combine(*ours, *count);
        }
        Self(all.into_iter().filter(|(_, count)| *count > 0).collect())
    }

    /// The time that this many in a thousand stay below, if they are spread evenly in a bucket.
    pub fn permille(&self, rank: u64) -> Option<u64> {
        let mut left = u128::from(self.below(u64::MAX)) * u128::from(rank);
        self.0.iter().find_map(|&(end, count)| {
            let count = u128::from(count) * 1000;
            let start = bucket(end.saturating_sub(1)).checked_sub(1).map_or(0, end_of);
            let part = (u128::from(end.saturating_sub(start)) * left).checked_div(count)?;
            let is_here = left <= count;
            left = left.saturating_sub(count);
            is_here.then(|| start + u64::try_from(part).unwrap_or(0))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(times: impl Iterator<Item = u64>) -> Histogram {
        let mut counts = [0; BUCKETS];
        times.for_each(|time| counts[bucket(time)] += 1);
        Histogram::of_buckets(counts.into_iter())
    }

    #[test]
    fn buckets_meet_end_to_end() {
        for index in 0..BUCKETS - 1 {
            assert_eq!([bucket(end_of(index) - 1), bucket(end_of(index))], [index, index + 1]);
        }
        assert_eq!([bucket(0), bucket(u64::MAX)], [0, BUCKETS - 1]);
    }

    #[test]
    fn percentiles_of_a_difference_are_those_of_the_new_times() {
        let old = of((0..5000).map(|_| 3_000_000));
        let new = old.plus(&of((0..1 << 14).map(|step| step << 6))).minus(&old);
        assert_eq!([500, 990].map(|rank| new.permille(rank)), [Some(1 << 19), Some(1_038_090)]);
        assert_eq!(old.minus(&old).permille(500), None);
    }
}

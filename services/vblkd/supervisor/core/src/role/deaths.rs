//! Judges a process by its deaths: how soon to start it again, and when to give up on it or on
//! one of its exports.

use std::collections::BTreeMap;
use std::time::Duration;

/// A process that served for this long starts with a clean record.
const GOOD_SERVICE: Duration = Duration::from_secs(1);
const MAX_QUICK_DEATHS: u32 = 10;
pub const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// An export is barred at this many poison requests, each within a minute of the one before.
const MAX_POISON: u32 = 3;
const POISON_FORGOTTEN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Deaths {
    pub total: u64,
    quick: u32,
    pub serving_since: Option<Duration>,
    pub last: Duration,
    /// By export: how many poison requests it has had, and when the last was.
    poison: BTreeMap<u16, (u32, Duration)>,
}

impl Deaths {
    /// Notes the death of a process that had been of no use for `unnoticed`. Returns when to
    /// start again, or `None` if it keeps dying.
    pub fn note(&mut self, now: Duration, unnoticed: Duration) -> Option<Duration> {
        let since = self.serving_since.take();
        let served = since.is_some_and(|since| now >= since + GOOD_SERVICE + unnoticed);
        self.quick = if served { 0 } else { self.quick.saturating_add(1) };
        self.total += 1;
        self.last = now;
        let pause = Duration::from_millis((1 << self.quick.min(MAX_QUICK_DEATHS)) - 1);
        (self.quick < MAX_QUICK_DEATHS).then(|| now + pause.min(LONGEST_PAUSE))
    }

    /// The last deaths were a request's doing, so they count against its export instead.
    pub fn note_poison(&mut self, export: u16, now: Duration) {
        self.quick = 0;
        let (count, last) = self.poison.entry(export).or_insert((0, now));
        let forgotten = *count < MAX_POISON && now > *last + POISON_FORGOTTEN;
        *count = if forgotten { 1 } else { *count + 1 };
        *last = now;
    }

    pub fn barred(&self) -> impl Iterator<Item = u16> {
        self.poison.iter().filter(|(_, (count, _))| *count >= MAX_POISON).map(|(export, _)| *export)
    }

    /// The export has been withdrawn, and its number may become another's.
    pub fn forget_export(&mut self, export: u16) {
        self.poison.remove(&export);
    }

    /// Forgets all but the total.
    pub fn reset(&mut self) {
        *self = Self { total: self.total, last: self.last, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause, in milliseconds, after a process that served for `millis`.
    fn die(deaths: &mut Deaths, millis: u64, unnoticed: Duration) -> Option<u128> {
        let now =
            *deaths.serving_since.insert(Duration::from_secs(100)) + Duration::from_millis(millis);
        deaths.note(now, unnoticed).map(|due| (due - now).as_millis())
    }

    #[test]
    fn back_off_grows_and_a_second_of_service_resets_it() {
        let mut deaths = Deaths::default();
        let mut after = |millis| die(&mut deaths, millis, Duration::ZERO);
        assert_eq!([999; 9].map(&mut after), [1, 3, 7, 15, 31, 63, 127, 250, 250].map(Some));
        assert_eq!(after(1000), Some(0));
        assert_eq!([0; 10].map(after)[8..], [Some(250), None]);
    }

    #[test]
    fn hanging_is_no_service() {
        assert_eq!(die(&mut Deaths::default(), 4500, Duration::from_secs(4)), Some(1));
    }

    #[test]
    fn only_poison_that_keeps_coming_bars_its_export() {
        let (mut deaths, start) = (Deaths::default(), Duration::from_secs(100));
        for (export, second) in [(0, 0), (1, 0), (0, 50), (1, 50), (1, 100), (0, 111), (1, 999)] {
            deaths.note_poison(export, start + Duration::from_secs(second));
        }
        assert_eq!(deaths.barred().collect::<Vec<_>>(), [1]);
    }
}

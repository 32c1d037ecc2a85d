//! When a writer has to read the disk's header again.
//!
//! A host that takes a disk over writes that header first, and waits a second. Most servers let
//! the old host's connection go on all the same, so no write is sent unless the header has just
//! been seen to be ours.

use std::time::Duration;

/// Writes are sent for this long after a look at the header. Halfway, the next look begins.
const VALID_FOR: Duration = Duration::from_millis(100);
/// An answer that took this long may have waited in a cut link, or for this process to be resumed.
const SLOW: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Watch {
    /// When the read in flight was sent.
    asked: Option<Duration>,
    confirmed: Option<Duration>,
    was_slow: bool,
    /// Our own writes of the header that are in flight. None is while it is read.
    pub header_writes: usize,
}

impl Watch {
    fn is_newer_than(&self, age: Duration, now: Duration) -> bool {
        self.confirmed.is_some_and(|confirmed| now < confirmed + age)
    }

    /// Whether to read the header now, as a write is next. It then counts as being read.
    pub fn begins_look(&mut self, now: Duration) -> bool {
        let is_due = self.asked.is_none()
            && self.header_writes == 0
            && !self.is_newer_than(VALID_FOR / 2, now);
        if is_due {
            self.asked = Some(now);
        }
        is_due
    }

    /// Follows a read that has found our own header. A slow one is repeated, but only once, or a
    /// slow server would never be written to.
    pub fn confirm(&mut self, now: Duration) {
        let is_slow = self.asked.take().is_none_or(|asked| now >= asked + SLOW);
        self.was_slow = is_slow && !self.was_slow;
        if !self.was_slow {
            self.confirmed = Some(now);
        }
    }

    pub fn allows_write(&self, is_header: bool, now: Duration) -> bool {
        self.is_newer_than(VALID_FOR, now) && !(is_header && self.asked.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    #[test]
    fn writes_go_only_just_after_a_look_and_the_next_look_overlaps_them() {
        let mut watch = Watch::default();
        assert!(!watch.allows_write(false, at(0)) && watch.begins_look(at(0)));
        watch.confirm(at(1));
        assert!(watch.allows_write(true, at(40)) && !watch.begins_look(at(40)));
        assert!(watch.begins_look(at(60)) && !watch.begins_look(at(61)));
        assert!(watch.allows_write(false, at(61)) && !watch.allows_write(true, at(61)));
        assert!(!watch.allows_write(false, at(101)));
    }

    #[test]
    fn a_late_answer_counts_only_if_the_next_is_late_too() {
        let mut watch = Watch::default();
        for (sent, is_believed) in [(0, false), (2000, true), (5000, false)] {
            assert!(watch.begins_look(at(sent)));
            watch.confirm(at(sent + 2000));
            assert_eq!(watch.allows_write(false, at(sent + 2000)), is_believed);
        }
    }
}

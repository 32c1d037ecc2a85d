//! Tells a leg that is merely behind from one that has gone another way.
//!
//! Generations cannot: a leg that is restored from a backup counts the same ones again. So each
//! process signs its headers with a random number, and a header lists those that led up to it.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const LENGTH: usize = 128;

/// A header, as written by one process. All zeros stand for none.
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Step {
    pub writer: U64,
    pub generation: U64,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct History {
    /// The last header that reached every leg in sync. Whatever goes on from one of them has it.
    settled: Step,
    /// The last header of each of the latest writers, newest first.
    steps: [Step; LENGTH],
}

impl Default for History {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl History {
    pub fn add(&mut self, step: Step) {
        self.extend(&[step]);
    }

    pub fn settle(&mut self, step: Step) {
        self.settled = step;
    }

    /// Takes in the past of a leg that is part of this mirror from now on.
    pub fn absorb(&mut self, other: &Self) {
        self.extend(&other.steps);
        if other.settled.generation > self.settled.generation {
            self.settled = other.settled;
        }
    }

    fn extend(&mut self, more: &[Step]) {
        let mut all = [&self.steps, more].concat();
        all.sort_by_key(|step| (step.writer, std::cmp::Reverse(step.generation)));
        all.dedup_by_key(|step| step.writer);
        all.sort_by_key(|step| std::cmp::Reverse(step.generation));
        all.resize(LENGTH, Step::default());
        self.steps.copy_from_slice(&all);
    }

    /// Whether all that `other` has settled led up to this, unless that is too long ago to tell.
    pub fn follows(&self, other: &Self) -> Option<bool> {
        self.includes(other.settled)
    }

    /// Whether the very last header of `other` is known not to have led up to this.
    pub fn lacks_the_end_of(&self, other: &Self) -> bool {
        self.includes(other.steps[0]) == Some(false)
    }

    fn includes(&self, Step { writer, generation }: Step) -> Option<bool> {
        match self.steps.iter().find(|step| step.writer == writer) {
            _ if generation == 0 => Some(true),
            Some(step) => Some(step.generation >= generation),
            None => (generation > self.steps[LENGTH - 1].generation).then_some(false),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(history: &History, writer: u64, generation: u64) -> History {
        let step = Step { writer: writer.into(), generation: generation.into() };
        let mut history = history.clone();
        history.add(step);
        history.settle(step);
        history
    }

    #[test]
    fn a_history_follows_its_own_past_and_no_other() {
        let backup = after(&History::default(), 1, 4);
        let restored = after(&backup, 2, 9);
        for original in [after(&backup, 1, 6), after(&backup, 3, 6), after(&backup, 3, 20)] {
            assert_eq!(original.follows(&backup), Some(true));
            assert_eq!(original.follows(&restored), Some(false));
            assert_eq!(restored.follows(&original), Some(false));
        }
        assert_eq!(restored.follows(&History::default()), Some(true));
        let old = (10..300).fold(restored, |history, number| after(&history, number, number));
        assert_eq!(old.follows(&backup), None);
    }
}

//! The rule that bounds the memory which hashing passphrases takes at once.

/// One hash at vblk's own cost, or several cheaper ones.
const LIMIT: u64 = 256 << 20;

#[derive(Debug, Default)]
pub struct Budget {
    used: u64,
}

impl Budget {
    /// Returns whether a hash of `bytes` may start. One that is over the limit runs alone.
    pub fn try_take(&mut self, bytes: u64) -> bool {
        let fits = self.used == 0 || self.used.saturating_add(bytes) <= LIMIT;
        if fits {
            self.used += bytes;
        }
        fits
    }

    pub fn give_back(&mut self, bytes: u64) {
        self.used -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_share_the_limit_and_a_larger_one_runs_alone() {
        let mut budget = Budget::default();
        assert_eq!([128 << 20; 3].map(|bytes| budget.try_take(bytes)), [true, true, false]);
        budget.give_back(128 << 20);
        assert!(!budget.try_take(1 << 30));
        budget.give_back(128 << 20);
        assert_eq!([1 << 30, 1].map(|bytes| budget.try_take(bytes)), [true, false]);
    }
}

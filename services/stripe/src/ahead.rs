//! Which chunks to lease on a miss.
//!
//! No two chunks merge into one lease. While the router's table has room for all of them, a
//! neighbour's lease is free and saves a call. Beyond that it evicts another, and pays only
//! in front of a sequential stream.

use std::ops::Range;

use crate::layout::LEASED_CHUNKS;

/// The request waits for this many leases to be taken, so they are few.
const RUN: u64 = 32;

pub struct Ahead {
    chunks: u64,
    last: Range<u64>,
}

impl Ahead {
    pub fn new(chunks: u64) -> Self {
        Self { chunks, last: 0..0 }
    }

    pub fn on_miss(&mut self, chunk: u64) -> Range<u64> {
        let (first, len) = match chunk {
            // It set out before those leases arrived, as a deep queue's requests all do.
            _ if self.last.contains(&chunk) => return chunk..chunk + 1,
            _ if self.chunks <= LEASED_CHUNKS => (chunk - chunk % RUN, RUN),
            _ if chunk == self.last.end => (chunk, RUN),
            _ => (chunk, 1),
        };
        self.last = first..self.chunks.min(first + len);
        self.last.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stripe_that_fits_the_table_is_leased_in_runs_each_once() {
        let mut ahead = Ahead::new(100);
        assert_eq!([40, 41, 99].map(|it| ahead.on_miss(it)), [32..64, 41..42, 96..100]);
    }

    #[test]
    fn a_larger_one_is_leased_ahead_only_of_a_stream() {
        let mut ahead = Ahead::new(LEASED_CHUNKS + 1);
        assert_eq!(
            [500, 40, 41, 42, 73, 7].map(|it| ahead.on_miss(it)),
            [500..501, 40..41, 41..73, 42..43, 73..105, 7..8]
        );
    }
}

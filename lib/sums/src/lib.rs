//! The checksum of a mirror's block, and the table in which the mirror and the router share them.
//!
//! The router computes the sums of what is written and verifies what is read. The mirror loads
//! and stores them, and decides what a mismatch means.

#![forbid(unsafe_code)]

mod table;

use twox_hash::XxHash3_64;

pub use table::{Flag, Slot, Table};

/// How many bytes one sum covers.
pub const BLOCK: usize = 4096;
/// The most sums that a page of the table holds.
pub const PAGE_SUMS: u32 = 1000;
/// Stands for the sum of a block that is being written, or that has none yet. No data has it.
pub const UNKNOWN: u32 = u32::MAX;
/// The sum of a block of zeros, so that a hole among the sums describes a hole in the data.
pub const ZEROS: u32 = 0;

/// The hash of a block of zeros.
const HASH_OF_ZEROS: u32 = 0x48c6_89ba;

/// The low half of XXH3.
///
/// A CRC would not do. File systems end their own blocks with a CRC, and all such blocks have the
/// same CRC of that kind, so it would not notice a lost write.
#[expect(clippy::cast_possible_truncation, reason = "half of the hash is wanted")]
pub fn hash(seed: u64, bytes: &[u8]) -> u32 {
    XxHash3_64::oneshot_with_seed(seed, bytes) as u32
}

/// The sum of one block.
#[expect(clippy::cast_possible_truncation, reason = "half of the hash is wanted")]
pub fn sum_of(block: &[u8]) -> u32 {
    (XxHash3_64::oneshot(block) as u32 ^ HASH_OF_ZEROS).min(UNKNOWN - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_those_of_the_released_format() {
        assert_eq!(hash(0, &[0; BLOCK]), HASH_OF_ZEROS);
        assert_eq!(sum_of(&[0; BLOCK]), ZEROS);
        // XXH3 of no bytes is 0x2d06800538d394c2.
        assert_eq!(sum_of(&[]), 0x38d3_94c2 ^ HASH_OF_ZEROS);
    }

    #[test]
    fn blocks_that_end_with_their_own_crc_have_different_sums() {
        let [one, other] = [1, 2].map(|byte| {
            let mut block = vec![byte; BLOCK - 4];
            block.extend(crc32c::crc32c(&block).to_le_bytes());
            block
        });
        assert_eq!(crc32c::crc32c(&one), crc32c::crc32c(&other));
        assert_ne!(sum_of(&one), sum_of(&other));
    }
}

//! What a program takes for a pointer: a region's number in the top 16 bits, plus an offset.
//!
//! Regions lie so far apart that a stray index stays nearest to the one it was meant for, which a
//! trap can then name. No address of the host is ever in a register.

use crate::MAX_MAPS;

const SHIFT: u32 = 48;

/// Region 0 is never valid, so neither is a null pointer.
pub(crate) const CONTEXT: usize = 1;
pub(crate) const STACK: usize = 2;
pub(crate) const FIRST_MAP: usize = 3;
pub(crate) const FIRST_CONSTANT: usize = FIRST_MAP + MAX_MAPS;
pub(crate) const REGIONS: usize = 1 << (64 - SHIFT);

pub(crate) const fn start(region: usize) -> u64 {
    (region as u64) << SHIFT
}

/// The region and an offset, which is small enough to add a size to.
#[inline(always)]
pub(crate) fn split(address: u64) -> Option<(usize, usize)> {
    let offset = isize::try_from(address % start(1)).ok()?;
    Some(((address >> SHIFT) as usize, offset.cast_unsigned()))
}

/// The region that a stray address was meant for, and the offset from its start.
pub(crate) fn nearest(address: u64) -> (usize, i64) {
    let region = (address.wrapping_add(1 << (SHIFT - 1)) >> SHIFT) as usize;
    (region, address.wrapping_sub(start(region)).cast_signed())
}

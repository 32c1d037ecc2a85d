//! The sums that are in memory. The supervisor holds that memory, so it outlives both processes.
//!
//! The sums of consecutive blocks form a *page*, and a *slot* holds one page. A page can be in any
//! of [`WAYS`] slots. Only the mirror puts a page into a slot or takes it out.
//!
//! The router trusts nothing in here: any content gives slots and positions that are in bounds.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use vblk_os::{Slice, Words};

use crate::{BLOCK, PAGE_SUMS};

const WAYS: usize = 4;
const PAGE_BYTES: usize = 4096;

/// The memory holds these words, then [`SLOT_WORDS`] for each slot, and at its end the pages.
const COVERED: usize = 0;
const SUMS_PER_PAGE: usize = 1;
const IN_SYNC: usize = 2;
const OWNER: usize = 3;
const IS_CURRENT: usize = 4;
const HEADER_WORDS: usize = 8;

/// A slot's first word is its page's number plus one, or zero. Its generation and its flags follow.
const SLOT_WORDS: usize = 4;
const GENERATION: usize = 1;
const FLAGS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(usize);

#[derive(Clone, Copy)]
pub enum Flag {
    /// The page has changed since the mirror last copied it for the legs.
    Unsaved,
    /// The page has been used since the mirror last looked for one to evict.
    Used,
    /// The mirror is evicting the page, so leases do not apply to it.
    Leaving,
}

pub struct Table {
    memory: Slice,
    words: Words,
    /// The number of slots, divided by [`WAYS`].
    sets: usize,
    pages_at: usize,
}

impl Table {
    /// Enough memory for one set of slots.
    pub const LEAST_BYTES: usize = (WAYS + 1) * PAGE_BYTES;

    /// Returns `None` if the memory is too small.
    pub fn new(memory: Slice) -> Option<Self> {
        let room = memory.len().checked_sub(HEADER_WORDS * 8)?;
        let sets = room / (WAYS * (PAGE_BYTES + SLOT_WORDS * 8));
        let pages_at = (memory.len() - sets * WAYS * PAGE_BYTES) / 8 * 8;
        (sets > 0).then(|| Self { words: memory.clone().into_words(), memory, sets, pages_at })
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.words.as_ref()[index]
    }

    #[inline]
    fn word_of(&self, slot: Slot, field: usize) -> &AtomicU64 {
        self.word(HEADER_WORDS + slot.0 * SLOT_WORDS + field)
    }

    /// How many bytes at the start of the mirror have sums. The rest is not checked.
    #[inline]
    pub fn covered(&self) -> u64 {
        self.word(COVERED).load(Acquire) / BLOCK as u64 * BLOCK as u64
    }

    pub fn set_covered(&self, bytes: u64) {
        self.word(COVERED).store(bytes, Release);
    }

    /// How many bytes of the mirror one page covers.
    #[inline]
    pub fn page_span(&self) -> u64 {
        self.word(SUMS_PER_PAGE).load(Relaxed).clamp(1, PAGE_SUMS.into()) * BLOCK as u64
    }

    /// Whether the mirror has said that this child has every acknowledged write.
    pub fn is_in_sync(&self, child: u8) -> bool {
        self.word(IN_SYNC).load(Acquire).unbounded_shr(child.into()) & 1 != 0
    }

    pub fn set_in_sync(&self, children: impl Iterator<Item = u8>) {
        self.word(IN_SYNC).store(children.map(|child| 1 << child).sum(), Release);
    }

    /// The number by which a mirror knows that these are its sums. Zero in new memory.
    pub fn owner(&self) -> u64 {
        self.word(OWNER).load(Relaxed)
    }

    /// Forgets every page.
    pub fn reset(&self, owner: u64, sums_per_page: u32) {
        self.set_current(false);
        self.set_covered(0);
        // New memory stays untouched, and so costs nothing.
        if self.owner() != 0 {
            self.slots().for_each(|slot| self.set_page(slot, None));
        }
        self.word(SUMS_PER_PAGE).store(sums_per_page.into(), Relaxed);
        self.word(OWNER).store(owner, Release);
    }

    /// Whether the sums here and on the legs account for every write. After a power cut they do not.
    pub fn is_current(&self) -> bool {
        self.word(IS_CURRENT).load(Relaxed) != 0
    }

    pub fn set_current(&self, is_current: bool) {
        self.word(IS_CURRENT).store(is_current.into(), Release);
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        (0..self.sets * WAYS).map(Slot)
    }

    /// Pages with the same number here compete for the same slots.
    #[inline]
    pub fn set_of(&self, page: u64) -> u64 {
        page % self.sets as u64
    }

    /// The slots that may hold this page.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "it is less than `sets`")]
    pub fn slots_for(&self, page: u64) -> [Slot; WAYS] {
        let set = self.set_of(page) as usize;
        std::array::from_fn(|way| Slot(way * self.sets + set))
    }

    #[inline]
    pub fn find(&self, page: u64) -> Option<Slot> {
        self.slots_for(page).into_iter().find(|slot| self.page_in(*slot) == Some(page))
    }

    #[inline]
    pub fn page_in(&self, slot: Slot) -> Option<u64> {
        self.word_of(slot, 0).load(Acquire).checked_sub(1)
    }

    pub fn set_page(&self, slot: Slot, page: Option<u64>) {
        self.word_of(slot, 0).swap(page.map_or(0, |page| page + 1), AcqRel);
    }

    /// The highest generation that any leg has, or may have, of the slot's page.
    pub fn generation(&self, slot: Slot) -> u64 {
        self.word_of(slot, GENERATION).load(Relaxed)
    }

    pub fn set_generation(&self, slot: Slot, generation: u64) {
        self.word_of(slot, GENERATION).store(generation, Relaxed);
    }

    #[inline]
    fn flag(&self, slot: Slot, flag: Flag) -> &AtomicU32 {
        let at = (HEADER_WORDS + slot.0 * SLOT_WORDS + FLAGS) * 8 + flag as usize * 4;
        self.memory.atomic_u32(at).expect("a slot of this table")
    }

    #[inline]
    pub fn has(&self, slot: Slot, flag: Flag) -> bool {
        self.flag(slot, flag).load(Acquire) != 0
    }

    /// [`Flag::Unsaved`] is set after the sums have changed, and taken before they are copied.
    ///
    /// A flag that is set already is only read, so that workers do not take its cache line from each other.
    #[inline]
    pub fn set(&self, slot: Slot, flag: Flag) {
        if let Flag::Unsaved = flag {
            // With the fence in `take`: either this finds the flag clear, or the copy has the new sums.
            fence(SeqCst);
        }
        let flag = self.flag(slot, flag);
        if flag.load(Relaxed) == 0 {
            flag.store(1, Release);
        }
    }

    /// Clears a flag, and returns whether it was set.
    pub fn take(&self, slot: Slot, flag: Flag) -> bool {
        let was_set = self.flag(slot, flag).swap(0, AcqRel) != 0;
        fence(SeqCst);
        was_set
    }

    /// Where in its page the sums of these bytes are. Bytes beyond that page are left out.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "at most PAGE_SUMS")]
    pub fn positions(&self, offset: u64, len: u64) -> Range<usize> {
        let span = self.page_span();
        let start = offset % span;
        let end = start.saturating_add(len).min(span);
        start as usize / BLOCK..(end as usize).div_ceil(BLOCK)
    }

    #[inline]
    fn entry(&self, slot: Slot, position: usize) -> &AtomicU32 {
        let at = self.pages_at + slot.0 * PAGE_BYTES + position * 4;
        self.memory.atomic_u32(at).expect("a position in a page")
    }

    #[inline]
    pub fn sum(&self, slot: Slot, position: usize) -> u32 {
        self.entry(slot, position).load(Acquire)
    }

    #[inline]
    pub fn set_sum(&self, slot: Slot, position: usize, sum: u32) {
        self.entry(slot, position).store(sum, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_never_overlap_and_garbage_leads_nowhere_out_of_bounds() {
        assert!(Table::new(Slice::anonymous(Table::LEAST_BYTES - PAGE_BYTES).unwrap()).is_none());
        for len in [Table::LEAST_BYTES, 1 << 20, (1 << 20) + 512] {
            let memory = Slice::anonymous(len).unwrap();
            let table = Table::new(memory.clone()).unwrap();
            table.reset(1, PAGE_SUMS);
            for (slot, number) in table.slots().zip(0..) {
                table.positions(0, u64::MAX).for_each(|at| table.set_sum(slot, at, number));
                table.set_page(slot, Some(number.into()));
                table.set(slot, Flag::Leaving);
            }
            for (slot, number) in table.slots().zip(0..) {
                assert!(table.positions(0, u64::MAX).all(|at| table.sum(slot, at) == number));
                assert_eq!((table.page_in(slot), table.generation(slot)), (Some(number.into()), 0));
            }
            memory.write(0, &vec![0xff; len]);
            assert_eq!(table.positions(4095, u64::MAX), 0..1000);
            assert!(table.find(7).is_none() && !table.is_in_sync(200));
        }
    }
}

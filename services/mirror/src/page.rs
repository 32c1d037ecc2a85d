//! A page of sums as a leg stores it.
//!
//! Each of its sectors can be checked alone. So a write that a power cut tears leaves every sum
//! old or new, and harms none of a region that was not being written.

use vblk_function::store::{BLOCK_BYTES, Uuid};
use vblk_sums::{BLOCK, PAGE_SUMS, UNKNOWN, ZEROS, hash};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SECTORS: usize = 8;
pub const SUMS_PER_SECTOR: u32 = PAGE_SUMS / 8;

/// A page of zeros is sound too: it has generation 0, and says that its blocks are zeros.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Sector {
    sums: [U32; SUMS_PER_SECTOR as usize],
    /// Counts the writes of the page, so that a lost one is noticed.
    generation: U64,
    /// Of all that precedes it. The seed ties it to its mirror and its place.
    check: U32,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct StoredPage([Sector; SECTORS]);

const _: () = assert!(size_of::<StoredPage>() == BLOCK);

#[derive(Clone, Debug, PartialEq)]
pub struct Page {
    pub sums: Vec<u32>,
    pub generation: u64,
}

/// How one mirror lays its sums out.
#[derive(Clone, Copy, Debug)]
pub struct Paging {
    /// [`SUMS_PER_SECTOR`], except in tests that need many pages.
    pub per_sector: u32,
}

/// The best of each sector that several legs have of a page.
pub struct Merged {
    pub page: Page,
    /// For each copy: whether it is damaged, or has other sums than `page`.
    pub is_wrong: Vec<bool>,
    /// Some copy differs from `page` in any way.
    pub differs: bool,
    /// Some sector is damaged in all copies. Its sums are unknown.
    pub has_gaps: bool,
}

/// A number that differs from one mirror to the next, and is not zero.
pub fn seed_of(mirror: Uuid) -> u64 {
    let [low, high]: [U64; 2] = zerocopy::transmute!(mirror);
    (low.get() ^ high.get()) | 1
}

impl Sector {
    fn check_for(&self, mirror: Uuid, page: u64, index: usize) -> u32 {
        let seed = seed_of(mirror).wrapping_add(page * SECTORS as u64 + index as u64);
        hash(seed, &self.as_bytes()[..size_of::<Self>() - size_of::<U32>()])
    }

    fn is_zeros(&self) -> bool {
        self.check == 0 && self.as_bytes() == Self::new_zeroed().as_bytes()
    }

    fn is_sound(&self, mirror: Uuid, page: u64, index: usize) -> bool {
        self.check == self.check_for(mirror, page, index) && self.generation < u64::MAX / 2
    }
}

impl Page {
    /// Precedes a write of the page. One that is blank stays a hole.
    pub fn advance(&mut self) {
        self.generation += u64::from(!self.is_blank());
    }

    /// Whether a hole on a leg says the same.
    pub fn is_blank(&self) -> bool {
        self.generation == 0 && self.sums.iter().all(|sum| *sum == ZEROS)
    }
}

impl Paging {
    pub fn per_page(self) -> u32 {
        self.per_sector * 8
    }

    /// How many bytes of data one page covers.
    pub fn span(self) -> u64 {
        u64::from(self.per_page()) * BLOCK_BYTES
    }

    /// The room that the sums of this much data take.
    pub fn bytes_for(self, size: u64) -> u64 {
        size.div_ceil(self.span()) * BLOCK_BYTES
    }

    /// The most data that fits into `room` together with its sums.
    pub fn size_within(self, room: u64) -> u64 {
        let blocks = room / BLOCK_BYTES;
        (blocks - blocks.div_ceil(u64::from(self.per_page()) + 1)) * BLOCK_BYTES
    }

    pub fn blank(self) -> Page {
        Page { sums: vec![ZEROS; self.per_page() as usize], generation: 0 }
    }

    pub fn encode(self, mirror: Uuid, number: u64, page: &Page) -> StoredPage {
        let mut stored = StoredPage::new_zeroed();
        let parts = page.sums.chunks(self.per_sector as usize);
        for (index, (sector, sums)) in stored.0.iter_mut().zip(parts).enumerate() {
            sector.sums.iter_mut().zip(sums).for_each(|(to, sum)| to.set(*sum));
            sector.generation = page.generation.into();
            sector.check = sector.check_for(mirror, number, index).into();
        }
        stored
    }

    /// `None` stands for a copy that cannot be read. Of sectors that are equally new, the first wins.
    ///
    /// Only a first write that was torn leaves sectors of zeros beside others. Unless the page
    /// `may_be_torn`, they are damage.
    pub fn merge<'a>(
        self,
        mirror: Uuid,
        number: u64,
        copies: &'a [Option<StoredPage>],
        may_be_torn: bool,
    ) -> Merged {
        let page = Page { sums: Vec::with_capacity(self.per_page() as usize), generation: 0 };
        let mut merged =
            Merged { page, is_wrong: vec![false; copies.len()], differs: false, has_gaps: false };
        let is_mixed =
            |copy: &StoredPage| copy.0.iter().any(|it| it.is_zeros() != copy.0[0].is_zeros());
        let copies: Vec<_> =
            copies.iter().map(|it| it.as_ref().map(|copy| (copy, is_mixed(copy)))).collect();
        // A first write has to be finished on every leg while it may still be torn.
        let sectors = || copies.iter().flatten().flat_map(|(copy, _)| &copy.0);
        merged.differs = sectors().any(Sector::is_zeros) && !sectors().all(Sector::is_zeros);
        for index in 0..SECTORS {
            let sound_in = |(copy, is_mixed): (&'a StoredPage, bool)| {
                let sector = &copy.0[index];
                let is_sound = match sector.is_zeros() {
                    true => may_be_torn || !is_mixed,
                    false => sector.is_sound(mirror, number, index),
                };
                is_sound.then_some(sector)
            };
            let sound: Vec<_> = copies.iter().map(|copy| copy.and_then(sound_in)).collect();
            let newest = sound.iter().flatten().rev().max_by_key(|it| it.generation.get());
            let sum_at = |at: usize| newest.map_or(UNKNOWN, |it| it.sums[at].get());
            merged.page.sums.extend((0..self.per_sector as usize).map(sum_at));
            let generation = newest.map_or(0, |it| it.generation.get());
            merged.page.generation = merged.page.generation.max(generation);
            merged.has_gaps |= newest.is_none();
            // A sum that has become known is not written at once, so it may have reached some legs only.
            let agree =
                |(one, other): (&U32, &U32)| one == other || *one == UNKNOWN || *other == UNKNOWN;
            for (is_wrong, sector) in merged.is_wrong.iter_mut().zip(&sound) {
                let pair = sector.zip(newest);
                if pair.is_none_or(|(it, newest)| it.sums.as_bytes() != newest.sums.as_bytes()) {
                    merged.differs = true;
                    *is_wrong |= pair
                        .is_none_or(|(it, newest)| !it.sums.iter().zip(&newest.sums).all(agree));
                }
            }
        }
        merged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGING: Paging = Paging { per_sector: SUMS_PER_SECTOR };
    const MIRROR: Uuid = [7; 16];

    fn page(generation: u32) -> Page {
        Page {
            sums: (0..PAGE_SUMS).map(|it| it * generation).collect(),
            generation: generation.into(),
        }
    }

    #[test]
    fn the_newest_sound_copy_of_each_sector_wins() {
        let [old, new] = [1, 2].map(|generation| PAGING.encode(MIRROR, 5, &page(generation)));
        let (mut one, mut other) = (new.clone(), new.clone());
        one.as_mut_bytes()[600] ^= 1;
        other.as_mut_bytes()[2048..].copy_from_slice(&old.as_bytes()[2048..]);
        let merged = PAGING.merge(MIRROR, 5, &[Some(one), None, Some(other)], false);
        assert_eq!((merged.page, merged.is_wrong), (page(2), vec![true; 3]));
        let merged = PAGING.merge(MIRROR, 5, &[Some(StoredPage::new_zeroed()), Some(new)], false);
        assert_eq!((merged.page, merged.is_wrong), (page(2), vec![true, false]));
    }

    #[test]
    fn a_page_of_another_place_or_mirror_is_not_believed() {
        for (mirror, number) in [(MIRROR, 6), ([8, 7, 7, 9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], 5)]
        {
            let merged =
                PAGING.merge(mirror, number, &[Some(PAGING.encode(MIRROR, 5, &page(1)))], false);
            assert!(merged.has_gaps && merged.page.sums.iter().all(|sum| *sum == UNKNOWN));
        }
    }

    #[test]
    fn a_sector_of_zeros_among_others_is_damage_unless_the_page_may_be_torn() {
        let mut stored = PAGING.encode(MIRROR, 5, &page(1));
        stored.as_mut_bytes()[..512].fill(0);
        for (may_be_torn, sum) in [(false, UNKNOWN), (true, ZEROS)] {
            let merged = PAGING.merge(MIRROR, 5, &[Some(stored.clone())], may_be_torn);
            assert!(merged.differs && merged.page.sums[124..126] == [sum, 125]);
        }
    }

    #[test]
    fn data_and_sums_fill_the_room() {
        for room in (1..5000).map(|blocks| blocks * BLOCK_BYTES) {
            let fits = |size| size + PAGING.bytes_for(size) <= room;
            let size = PAGING.size_within(room);
            assert!(fits(size) && !fits(size + BLOCK_BYTES), "{room}");
        }
    }
}

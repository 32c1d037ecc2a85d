//! The cached data: pages of 4 KiB in sets of eight, each page knowing which sectors it holds.
//!
//! All memory is reserved at the start and touched only when it is used. No step takes longer in
//! a larger cache, not even emptying it, so the watchdog has no cause at any size.

use std::io;
use std::ops::Range;

use vblk_os::Slice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SECTOR: usize = 512;
const PAGE: usize = 4096;
const WAYS: usize = 8;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Set {
    /// A set from another era is empty, as is one whose memory was never touched.
    era: u64,
    pages: [u64; WAYS],
    /// A bit for each sector that the way holds. With none, the way is free.
    sectors: [u8; WAYS],
    /// The ways, the most recently used first.
    order: [u8; WAYS],
}

impl Set {
    fn way_of(&self, page: u64) -> Option<usize> {
        (0..WAYS).find(|way| self.pages[*way] == page && self.sectors[*way] != 0)
    }

    fn touch(&mut self, way: usize) {
        let rank = self.order.iter().position(|it| usize::from(*it) == way);
        self.order[..=rank.expect("every way has a rank")].rotate_right(1);
    }

    /// Gives a page a free way, or else the one that has gone unused for longest.
    fn admit(&mut self, page: u64) -> usize {
        let free = self.sectors.iter().position(|sectors| *sectors == 0);
        let way = free.unwrap_or(self.order[WAYS - 1].into());
        (self.pages[way], self.sectors[way]) = (page, 0);
        way
    }
}

/// The part of a request that lies in one page.
struct Part {
    page: u64,
    /// Where it starts in the page.
    skip: usize,
    sectors: u8,
    /// Where it is in the request.
    bytes: Range<usize>,
}

/// `offset` and `len` are multiples of a sector.
fn parts(offset: u64, len: usize) -> impl Iterator<Item = Part> {
    let lead = usize::try_from(offset % PAGE as u64).expect("less than a page");
    (offset / PAGE as u64..).zip((0..lead + len).step_by(PAGE)).map(move |(page, at)| {
        let (start, end) = (at.max(lead), (at + PAGE).min(lead + len));
        let sectors = u8::MAX << ((start - at) / SECTOR) & u8::MAX >> ((at + PAGE - end) / SECTOR);
        Part { page, skip: start - at, sectors, bytes: start - lead..end - lead }
    })
}

pub struct Pages {
    sets: usize,
    index: Slice,
    data: Slice,
    era: u64,
}

impl Pages {
    /// Holds up to `size` bytes, rounded down to whole sets.
    pub fn new(size: u64) -> io::Result<Self> {
        let sets = usize::try_from(size).map_err(io::Error::other)? / (WAYS * PAGE);
        let (index, data) = (sets * size_of::<Set>(), sets * WAYS * PAGE);
        Ok(Self { sets, index: Slice::anonymous(index)?, data: Slice::anonymous(data)?, era: 1 })
    }

    /// Neighbouring pages go to neighbouring sets, so that a range fills them evenly. Each lap
    /// starts somewhere else, so that no stride keeps meeting the same one.
    fn set_of(&self, page: u64) -> usize {
        let sets = self.sets as u64;
        let start = (page / sets).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        usize::try_from((page + start) % sets).expect("one of the sets")
    }

    fn load(&self, number: usize) -> Set {
        let set: Set = self.index.load(number * size_of::<Set>());
        match set.era == self.era {
            true => set,
            false => {
                Set { era: self.era, sectors: [0; WAYS], order: [0, 1, 2, 3, 4, 5, 6, 7], ..set }
            }
        }
    }

    fn store(&mut self, number: usize, set: &Set) {
        self.index.store(number * size_of::<Set>(), set);
    }

    fn address(&self, number: usize, way: usize, part: &Part) -> usize {
        (way * self.sets + number) * PAGE + part.skip
    }

    /// Returns whether all of it was there. If not, `into` holds anything.
    pub fn read(&mut self, offset: u64, into: &mut [u8]) -> bool {
        parts(offset, into.len()).all(|part| {
            let number = self.set_of(part.page);
            let mut set = self.load(number);
            let is_whole = |way: &usize| part.sectors & !set.sectors[*way] == 0;
            let Some(way) = set.way_of(part.page).filter(is_whole) else { return false };
            self.data.read(self.address(number, way, &part), &mut into[part.bytes]);
            set.touch(way);
            self.store(number, &set);
            true
        })
    }

    pub fn fill(&mut self, offset: u64, from: &[u8]) {
        for part in parts(offset, from.len()) {
            let number = self.set_of(part.page);
            let mut set = self.load(number);
            let way = set.way_of(part.page).unwrap_or_else(|| set.admit(part.page));
            self.data.write(self.address(number, way, &part), &from[part.bytes]);
            set.sectors[way] |= part.sectors;
            set.touch(way);
            self.store(number, &set);
        }
    }

    pub fn forget(&mut self, offset: u64, len: usize) {
        for part in parts(offset, len) {
            let number = self.set_of(part.page);
            let mut set = self.load(number);
            if let Some(way) = set.way_of(part.page) {
                set.sectors[way] &= !part.sectors;
                self.store(number, &set);
            }
        }
    }

    pub fn forget_all(&mut self) {
        self.era += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(pages: &mut Pages, page: u64) -> bool {
        pages.read(page * PAGE as u64, &mut [0; PAGE])
    }

    #[test]
    fn a_hit_is_what_was_last_filled_and_not_forgotten_since() {
        let (mut rng, mut hits) = (fastrand::Rng::with_seed(1), 0);
        let (mut pages, mut model) = (Pages::new(96 << 10).unwrap(), [None; 400]);
        for _ in 0..50_000 {
            let first = rng.usize(..model.len());
            let sectors = first..model.len().min(first + rng.usize(1..20));
            let (offset, mut bytes) = ((first * SECTOR) as u64, vec![0; sectors.len() * SECTOR]);
            match rng.u16(..1000) {
                0 => {
                    pages.forget_all();
                    model.fill(None);
                }
                1..100 => {
                    pages.forget(offset, bytes.len());
                    model[sectors].fill(None);
                }
                100..500 => {
                    for (sector, bytes) in model[sectors].iter_mut().zip(bytes.chunks_mut(SECTOR)) {
                        bytes.fill(*sector.insert(rng.u8(..)));
                    }
                    pages.fill(offset, &bytes);
                }
                _ if pages.read(offset, &mut bytes) => {
                    hits += 1;
                    for (sector, bytes) in model[sectors].iter().zip(bytes.chunks(SECTOR)) {
                        assert_eq!(bytes, [sector.expect("it was forgotten"); SECTOR]);
                    }
                }
                _ => {}
            }
        }
        assert!(hits > 2000, "{hits}");
    }

    #[test]
    fn it_holds_its_size_and_drops_what_has_gone_unused_for_longest() {
        let mut pages = Pages::new(1 << 20).unwrap();
        pages.fill(0, &vec![1; 1 << 20]);
        assert!((0..256).rev().all(|page| holds(&mut pages, page)));
        pages.fill(1 << 20, &vec![2; 128 << 10]);
        let lost: Vec<_> = (0..288).filter(|page| !holds(&mut pages, *page)).collect();
        assert_eq!(lost, (224..256).collect::<Vec<_>>());
    }

    #[test]
    fn pages_a_power_of_two_apart_do_not_evict_each_other() {
        for stride in (0..30).map(|shift| 1 << shift) {
            let mut pages = Pages::new(4 << 20).unwrap();
            (0..256).for_each(|it| pages.fill(it * stride * PAGE as u64, &[1; PAGE]));
            let held = (0..256).filter(|it| holds(&mut pages, it * stride)).count();
            assert!(held >= 240, "{held} at a stride of {stride}");
        }
    }
}

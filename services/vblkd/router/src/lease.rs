//! A node's lease table: where reads and writes of an extent go without asking the function.

use std::cell::Cell;

use rangemap::RangeMap;
use vblk_ring::{Extent, Legs};

/// About 40 MiB when full. Neighbours that continue each other count as one.
pub(crate) const CAPACITY: usize = 1 << 19;

/// A search of a table misses the CPU's cache several times, and a [`Hint`] only once. These are
/// 2 MiB, which tell apart 2 GiB by the cluster.
const HINTS: usize = 1 << 15;
/// Fewer leases than this are mostly long. They get as many hints, 4 MiB apart, which stay cached.
const FEW: usize = 512;

/// The lease that was last found near an offset.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Hint {
    start: u64,
    end: u64,
    legs: Legs,
    /// The table in its low 17 bits, and above those the `epoch`.
    stamp: u64,
}

#[derive(Default)]
pub(crate) struct Leases {
    /// Reads, then writes, for each export. The legs are stored as if the extent began at 0,
    /// which is what lets neighbours merge and extents be cut.
    tables: Vec<RangeMap<u64, Legs>>,
    count: usize,
    capacity: usize,
    /// Where the next eviction looks.
    hand: u64,
    hints: Vec<Cell<Hint>>,
    /// Moves on whenever a lease ends or changes, which voids every hint.
    epoch: u64,
}

fn table(export: u16, writes: bool) -> usize {
    usize::from(export) * 2 + usize::from(writes)
}

impl Leases {
    pub fn new(exports: usize, capacity: usize) -> Self {
        Self { tables: vec![RangeMap::new(); exports * 2], capacity, ..Self::default() }
    }

    /// Makes sure that this many exports can hold leases.
    pub fn extend_to(&mut self, exports: usize) {
        self.tables.resize_with(self.tables.len().max(exports * 2), RangeMap::new);
    }

    /// The lease at the start of `extent`: how far it reaches, and the legs for that start.
    pub fn find(&self, writes: bool, extent: Extent) -> Option<(u64, Legs)> {
        let (number, offset) = (table(extent.export, writes), extent.offset);
        let (table, stamp) = (self.tables.get(number)?, self.epoch << 17 | number as u64);
        let place = (offset >> if table.len() < FEW { 22 } else { 16 }) + number as u64 * 0x4f1b;
        let place = usize::try_from(place).unwrap_or(0) & self.hints.len().wrapping_sub(1);
        let slot = self.hints.get(place);
        let Hint { end, legs, .. } = match slot.map(Cell::get) {
            Some(hint) if hint.stamp == stamp && (hint.start..hint.end).contains(&offset) => hint,
            _ => {
                let (range, legs) = table.get_key_value(&offset)?;
                let hint = Hint { start: range.start, end: range.end, legs: *legs, stamp };
                slot.inspect(|slot| slot.set(hint));
                hint
            }
        };
        Some((end - offset, legs.shifted(offset)))
    }

    /// Replaces what covered `extent` with `legs`, or with nothing.
    pub fn set(&mut self, writes: bool, extent: Extent, legs: Option<Legs>) {
        let range = extent.offset..extent.end();
        let table = self.tables.get_mut(table(extent.export, writes));
        let Some(table) = table.filter(|_| !range.is_empty()) else { return };
        self.count -= table.len();
        self.epoch += u64::from(table.overlaps(&range));
        match legs {
            Some(legs) => table.insert(range, legs.shifted(extent.offset.wrapping_neg())),
            // Far quicker than one by one, and a snapshot waits for it.
            None if range == (0..u64::MAX) => table.clear(),
            None => table.remove(range),
        }
        self.count += table.len();
        let hints = if self.count < FEW { FEW } else { HINTS };
        self.hints.resize_with(hints.max(self.hints.len()), Cell::default);
        while self.count > self.capacity {
            self.evict();
        }
    }

    pub fn clear(&mut self) {
        self.tables.iter_mut().for_each(RangeMap::clear);
        (self.count, self.epoch) = (0, self.epoch + 1);
    }

    fn evict(&mut self) {
        let Some(table) = self.tables.iter_mut().max_by_key(|table| table.len()) else { return };
        let next = table.overlapping(self.hand..u64::MAX).next().or(table.first_range_value());
        let Some(range) = next.map(|(range, _)| range.clone()) else { return };
        self.hand = range.end;
        table.remove(range);
        (self.count, self.epoch) = (self.count - 1, self.epoch + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extent(offset: u64, len: u64) -> Extent {
        Extent { export: 0, offset, len }
    }

    #[test]
    fn neighbours_merge_and_revokes_cut() {
        let mut leases = Leases::new(1, CAPACITY);
        leases.set(false, extent(100, 50), Some(Legs::one(0, 10)));
        leases.set(false, extent(150, 50), Some(Legs::one(0, 60)));
        assert_eq!(leases.find(false, extent(120, 1)), Some((80, Legs::one(0, 30))));
        assert_eq!(leases.find(true, extent(120, 1)), None);
        leases.set(false, extent(130, 10), None);
        assert_eq!(leases.find(false, extent(120, 1)), Some((10, Legs::one(0, 30))));
        assert_eq!(leases.find(false, extent(135, 1)), None);
        assert_eq!(leases.find(false, extent(140, 1)), Some((60, Legs::one(0, 50))));
    }

    #[test]
    fn hints_never_outlive_what_the_table_says() {
        let (mut leases, mut rng) = (Leases::new(2, 1500), fastrand::Rng::with_seed(1));
        for step in 0..200_000 {
            let (offset, writes) = (rng.u64(..4000) << 14, rng.bool());
            let at = Extent { export: rng.u16(..2), offset, len: rng.u64(1..4) << 14 };
            match rng.u8(..50) {
                _ if step % 70_000 == 0 => leases.clear(),
                0 => leases.set(writes, at, None),
                1..10 => leases.set(writes, at, Some(Legs::one(0, rng.u64(..1 << 40)))),
                _ => {}
            }
            let want = leases.tables[table(at.export, writes)].get_key_value(&offset);
            let want = want.map(|(range, legs)| (range.end - offset, legs.shifted(offset)));
            assert_eq!(leases.find(writes, at), want, "step {step}");
        }
        assert!(leases.hints.iter().any(|hint| hint.get().end > 0));
    }

    #[test]
    fn table_stays_bounded() {
        let mut leases = Leases::new(1, CAPACITY);
        for index in 0..CAPACITY as u64 + 100 {
            leases.set(false, extent(index * 2, 1), Some(Legs::one(0, 0)));
        }
        assert_eq!(leases.tables[0].len(), CAPACITY);
    }
}

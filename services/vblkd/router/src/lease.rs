//! A node's lease table: where reads and writes of an extent go without asking the function.

use rangemap::RangeMap;
use vblk_ring::{Extent, Legs};

/// About 40 MiB when full. Neighbours that continue each other count as one.
pub(crate) const CAPACITY: usize = 1 << 19;

#[derive(Default)]
pub(crate) struct Leases {
    /// Reads, then writes, for each export. The legs are stored as if the extent began at 0,
    /// which is what lets neighbours merge and extents be cut.
    tables: Vec<RangeMap<u64, Legs>>,
    count: usize,
    capacity: usize,
    /// Where the next eviction looks.
    hand: u64,
}

fn table(export: u16, writes: bool) -> usize {
    usize::from(export) * 2 + usize::from(writes)
}

impl Leases {
    pub fn new(exports: usize, capacity: usize) -> Self {
        Self { tables: vec![RangeMap::new(); exports * 2], capacity, ..Self::default() }
    }

    /// The lease at the start of `extent`: how far it reaches, and the legs for that start.
    pub fn find(&self, writes: bool, extent: Extent) -> Option<(u64, Legs)> {
        let table = self.tables.get(table(extent.export, writes))?;
        let (range, legs) = table.get_key_value(&extent.offset)?;
        Some((range.end - extent.offset, legs.shifted(extent.offset)))
    }

    /// Replaces what covered `extent` with `legs`, or with nothing.
    pub fn set(&mut self, writes: bool, extent: Extent, legs: Option<Legs>) {
        let range = extent.offset..extent.end();
        let table = self.tables.get_mut(table(extent.export, writes));
        let Some(table) = table.filter(|_| !range.is_empty()) else { return };
        self.count -= table.len();
        match legs {
            Some(legs) => table.insert(range, legs.shifted(extent.offset.wrapping_neg())),
            // Far quicker than one by one, and a snapshot waits for it.
            None if range == (0..u64::MAX) => table.clear(),
            None => table.remove(range),
        }
        self.count += table.len();
        while self.count > self.capacity {
            self.evict();
        }
    }

    pub fn clear(&mut self) {
        self.tables.iter_mut().for_each(RangeMap::clear);
        self.count = 0;
    }

    fn evict(&mut self) {
        let Some(table) = self.tables.iter_mut().max_by_key(|table| table.len()) else { return };
        let next = table.overlapping(self.hand..u64::MAX).next().or(table.first_range_value());
        let Some(range) = next.map(|(range, _)| range.clone()) else { return };
        self.hand = range.end;
        table.remove(range);
        self.count -= 1;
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
    fn table_stays_bounded() {
        let mut leases = Leases::new(1, CAPACITY);
        for index in 0..CAPACITY as u64 + 100 {
            leases.set(false, extent(index * 2, 1), Some(Legs::one(0, 0)));
        }
        assert_eq!(leases.tables[0].len(), CAPACITY);
    }
}

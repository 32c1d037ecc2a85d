//! A function's leases: where reads and writes of an extent go without asking the function.
//!
//! Each export has two tables, one for reads and one for writes. Nothing that happens to one
//! export walks the others' tables, so a pool with thousands of volumes is as quick as one with one.

use rangemap::RangeMap;
use vblk_ring::{Extent, Legs};

/// About 40 MiB when full. Neighbours that continue each other count as one.
pub(crate) const CAPACITY: usize = 1 << 19;

/// A search of a table misses the CPU's cache several times, and a [`Hint`] only once. These are
/// 2 MiB, which tell apart 2 GiB by the cluster.
const HINTS: usize = 1 << 15;
/// Fewer leases than this are mostly long. They get as many hints, 4 MiB apart, which stay cached.
const FEW: usize = 512;
/// A node gets its hints after this many searches, so that an idle one spends no memory on them.
const SEARCHES_WITHOUT_HINTS: u32 = 256;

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
    /// By export: the errors that the function has not dealt with. The export holds no lease
    /// meanwhile, so that no later request overtakes them.
    errors: Vec<u32>,
    count: usize,
    capacity: usize,
    /// The table that evictions take from: the largest that they have come across.
    victim: usize,
    /// The table that the next eviction compares with the victim. It goes round them all.
    rival: usize,
    /// The offset from which the next eviction looks for a lease.
    hand: u64,
    hints: Vec<Hint>,
    searches: u32,
    /// Moves on whenever a lease ends or changes, which voids every hint.
    epoch: u64,
}

fn table(export: u16, writes: bool) -> usize {
    usize::from(export) * 2 + usize::from(writes)
}

impl Leases {
    pub fn new(exports: usize, capacity: usize) -> Self {
        let mut leases = Self { capacity, ..Self::default() };
        leases.extend_to(exports);
        leases
    }

    /// Makes sure that this many exports can hold leases.
    pub fn extend_to(&mut self, exports: usize) {
        if self.errors.len() < exports {
            self.errors.resize(exports, 0);
            self.tables.resize_with(exports * 2, RangeMap::new);
        }
    }

    /// The lease at the start of `extent`: how far it reaches, and the legs for that start.
    pub fn find(&mut self, writes: bool, extent: Extent) -> Option<(u64, Legs)> {
        let offset = extent.offset;
        let number = table(extent.export, writes);
        let table = self.tables.get(number)?;
        let stamp = self.epoch << 17 | number as u64;
        let place = (offset >> if table.len() < FEW { 22 } else { 16 }) + number as u64 * 0x4f1b;
        let place = usize::try_from(place).unwrap_or(0) & self.hints.len().wrapping_sub(1);
        let Hint { end, legs, .. } = match self.hints.get_mut(place) {
            Some(hint) if hint.stamp == stamp && (hint.start..hint.end).contains(&offset) => *hint,
            slot => {
                let (range, legs) = table.get_key_value(&offset)?;
                let hint = Hint { start: range.start, end: range.end, legs: *legs, stamp };
                match slot {
                    Some(slot) => *slot = hint,
                    None => {
                        self.searches += 1;
                        self.fit_hints();
                    }
                }
                hint
            }
        };
        Some((end - offset, legs.shifted(offset)))
    }

    /// Makes as many hints as the leases call for, once the node has been in use.
    fn fit_hints(&mut self) {
        let wanted = if self.count < FEW { FEW } else { HINTS };
        if self.searches >= SEARCHES_WITHOUT_HINTS && self.hints.len() < wanted {
            self.hints.resize(wanted, Hint::default());
        }
    }

    /// Replaces what covered `extent` with `legs`, or with nothing if the export is suspended.
    pub fn set(&mut self, writes: bool, extent: Extent, legs: Option<Legs>) {
        let range = extent.offset..extent.end();
        let number = table(extent.export, writes);
        let Some(table) = self.tables.get_mut(number).filter(|_| !range.is_empty()) else { return };
        self.count -= table.len();
        self.epoch += u64::from(table.overlaps(&range));
        match legs.filter(|_| self.errors[usize::from(extent.export)] == 0) {
            Some(legs) => table.insert(range, legs.shifted(extent.offset.wrapping_neg())),
            // Far quicker than one by one, and a snapshot waits for it.
            None if range == (0..u64::MAX) => table.clear(),
            None => table.remove(range),
        }
        self.count += table.len();
        self.fit_hints();
        while self.count > self.capacity {
            self.evict(number);
        }
    }

    /// Drops an export's leases because of an error, and takes none for it until [`Self::resume`].
    pub fn suspend(&mut self, export: u16) {
        if let Some(errors) = self.errors.get_mut(usize::from(export)) {
            *errors += 1;
        }
        self.clear_export(export);
    }

    /// Notes that the function has dealt with one of the export's errors.
    pub fn resume(&mut self, export: u16) {
        if let Some(errors) = self.errors.get_mut(usize::from(export)) {
            *errors = errors.saturating_sub(1);
        }
    }

    pub fn clear_export(&mut self, export: u16) {
        let all = Extent { export, offset: 0, len: u64::MAX };
        self.set(false, all, None);
        self.set(true, all, None);
    }

    /// Drops every lease for good, because the process that granted them is dead.
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Drops a lease of a large table. `grown` is the table that has just gained one.
    fn evict(&mut self, grown: usize) {
        self.rival = (self.rival + 1) % self.tables.len();
        for candidate in [grown, self.rival] {
            if self.tables[candidate].len() > self.tables[self.victim].len() {
                self.victim = candidate;
            }
        }
        let table = &mut self.tables[self.victim];
        let next = table.overlapping(self.hand..u64::MAX).next().or(table.first_range_value());
        let Some(range) = next.map(|(range, _)| range.clone()) else { return };
        self.hand = range.end;
        table.remove(range);
        self.count -= 1;
        self.epoch += 1;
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
                _ if step % 70_000 == 0 => leases.clear_export(at.export),
                0 => leases.set(writes, at, None),
                1..10 => leases.set(writes, at, Some(Legs::one(0, rng.u64(..1 << 40)))),
                _ => {}
            }
            let want = leases.tables[table(at.export, writes)].get_key_value(&offset);
            let want = want.map(|(range, legs)| (range.end - offset, legs.shifted(offset)));
            assert_eq!(leases.find(writes, at), want, "step {step}");
        }
        assert!(leases.hints.iter().any(|hint| hint.end > 0));
    }

    #[test]
    fn an_error_suspends_only_its_own_export() {
        let mut leases = Leases::new(2, CAPACITY);
        let extents = [0, 1].map(|export| Extent { export, offset: 0, len: 512 });
        let grant = |leases: &mut Leases, writes| {
            extents.iter().for_each(|extent| leases.set(writes, *extent, Some(Legs::one(0, 0))));
        };
        let held =
            |leases: &mut Leases, writes| extents.map(|it| leases.find(writes, it).is_some());
        grant(&mut leases, false);
        leases.suspend(0);
        grant(&mut leases, true);
        assert_eq!(held(&mut leases, false), [false, true]);
        assert_eq!(held(&mut leases, true), [false, true]);
        leases.resume(0);
        grant(&mut leases, true);
        assert_eq!(held(&mut leases, true), [true, true]);
        assert!(leases.hints.is_empty(), "a node that is hardly used has hints");
    }

    #[test]
    fn an_idle_export_that_holds_the_most_leases_gives_way_to_a_busy_one() {
        let mut leases = Leases::new(100, 10_000);
        for (export, count) in [(70, 10_000), (3, 2000)] {
            for index in 0..count {
                let extent = Extent { export, offset: index * 2, len: 1 };
                leases.set(false, extent, Some(Legs::one(0, 0)));
            }
        }
        assert_eq!(leases.count, 10_000);
        assert!(leases.tables[table(3, false)].len() >= 1800);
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

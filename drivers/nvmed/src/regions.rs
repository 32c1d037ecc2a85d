//! The memory that is mapped for the device, by ring and region.
//!
//! The main thread maps, which can take seconds for a guest's RAM. Each worker has a copy of the
//! table, and takes the lock only when that is out of date.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use vblk_os::pci::DmaMap;
use vblk_ring::MAX_REGIONS;

type Table = Vec<Option<DmaMap>>;

fn position(ring: usize, region: u32) -> Option<usize> {
    usize::try_from(region).ok().filter(|it| *it < MAX_REGIONS).map(|it| ring * MAX_REGIONS + it)
}

pub struct Regions {
    version: AtomicU64,
    table: Mutex<Table>,
}

impl Regions {
    pub fn new(rings: usize) -> Self {
        Self { version: AtomicU64::new(1), table: Mutex::new(vec![None; rings * MAX_REGIONS]) }
    }

    /// Returns what is not in the table afterwards, and so has to be unmapped.
    pub fn replace(&self, ring: usize, region: u32, map: Option<DmaMap>) -> Option<DmaMap> {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(entry) = position(ring, region).and_then(|at| table.get_mut(at)) else {
            return map;
        };
        self.version.fetch_add(1, Ordering::Release);
        std::mem::replace(entry, map)
    }

    pub fn view(&self) -> View<'_> {
        View { regions: self, version: 0, table: Table::new() }
    }
}

pub struct View<'a> {
    regions: &'a Regions,
    version: u64,
    table: Table,
}

impl View<'_> {
    #[inline]
    pub fn get(&mut self, ring: usize, region: u32) -> Option<&DmaMap> {
        let version = self.regions.version.load(Ordering::Acquire);
        if std::mem::replace(&mut self.version, version) != version {
            self.table
                .clone_from(&self.regions.table.lock().unwrap_or_else(PoisonError::into_inner));
        }
        self.table.get(position(ring, region)?)?.as_ref()
    }
}

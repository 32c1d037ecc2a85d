//! The memory that is mapped for the device, by ring and region.
//!
//! The main thread maps, which can take seconds for a guest's RAM, so no worker waits for that.

use vblk_os::pci::DmaMap;
use vblk_ring::MAX_REGIONS;

use crate::table::{self, Table};

fn position(ring: usize, region: u32) -> Option<usize> {
    usize::try_from(region).ok().filter(|it| *it < MAX_REGIONS).map(|it| ring * MAX_REGIONS + it)
}

pub struct Regions {
    rings: usize,
    table: Table<DmaMap>,
}

impl Regions {
    pub fn new(rings: usize) -> Self {
        Self { rings, table: Table::new() }
    }

    /// Returns what is not in the table afterwards, and so has to be unmapped.
    pub fn replace(&self, ring: usize, region: u32, map: Option<DmaMap>) -> Option<DmaMap> {
        match (ring < self.rings).then(|| position(ring, region)).flatten() {
            Some(position) => self.table.replace(position, map),
            None => map,
        }
    }

    pub fn view(&self) -> View<'_> {
        View(self.table.view())
    }
}

pub struct View<'a>(table::View<'a, DmaMap>);

impl View<'_> {
    #[inline]
    pub fn get(&mut self, ring: usize, region: u32) -> Option<&DmaMap> {
        self.0.get(position(ring, region)?)
    }
}

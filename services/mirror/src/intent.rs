//! The write-intent bitmap: a set bit says that the legs may differ in that region.
//!
//! A bit is cleared only after a revoke and a flush of every leg, and never while a leg is out,
//! so the bitmap is also the list of what a returning leg has missed.

use std::collections::BTreeSet;
use std::ops::Range;

use fixedbitset::FixedBitSet;
use vblk_function::store::Block;
use vblk_function::{Extent, Status};
use zerocopy::{FromZeros, IntoBytes};

use crate::Mirror;
use crate::format::{BITMAP_MAGIC, Layout, REGIONS_PER_BLOCK, bitmap_offset};

/// The most that is marked ahead of a sequential writer.
const LOOK_AHEAD: u64 = 64 << 20;

pub struct Regions {
    /// What the bitmap should say.
    pub intent: FixedBitSet,
    /// The part of `intent` that every live leg has durably.
    durable: FixedBitSet,
    /// The blocks of the bitmap that some leg may not have as in `intent`.
    stale: BTreeSet<usize>,
    /// Written since the last revoke of all write leases.
    pub touched: FixedBitSet,
    /// To be copied from the source. A part of `intent`.
    pub unsynced: FixedBitSet,
    /// Counts additions to `unsynced`, so that a copy can tell that it was overtaken.
    pub spoiled: u64,
}

impl Regions {
    pub fn new(layout: &Layout) -> Self {
        let none = FixedBitSet::with_capacity(layout.regions());
        Self {
            intent: none.clone(),
            durable: none.clone(),
            stale: layout.bitmap_blocks().collect(),
            touched: none.clone(),
            unsynced: none,
            spoiled: 0,
        }
    }

    pub fn is_durable(&self, regions: &Range<usize>) -> bool {
        self.durable.contains_all_in_range(regions.clone())
    }

    fn want(&mut self, regions: Range<usize>) {
        for region in regions {
            if !self.intent.put(region) {
                self.stale.insert(region / REGIONS_PER_BLOCK);
            }
        }
    }
}

impl Mirror {
    /// Adds a leg's bitmap to ours. A block that is torn or unreadable counts as all set.
    pub(crate) async fn read_bitmap(&self, child: u8, stored: Layout) {
        let mut block = Block::new_zeroed();
        for index in stored.bitmap_blocks() {
            let read = self.cx.read(child, bitmap_offset(index), block.as_mut_bytes()).await;
            let sound = read.is_ok() && block.is(BITMAP_MAGIC, self.uuid, index as u64);
            let mut regions = self.regions.borrow_mut();
            for (bit, region) in stored.regions_in_block(index).enumerate() {
                if !sound || block.words[bit / 64].get() >> (bit % 64) & 1 != 0 {
                    regions.intent.insert(region);
                    regions.unsynced.insert(region);
                }
            }
        }
    }

    pub(crate) fn mark_unsynced(&self, extent: Extent) {
        let mut regions = self.regions.borrow_mut();
        regions.want(self.layout.regions_of(extent));
        regions.unsynced.insert_range(self.layout.regions_of(extent));
        regions.spoiled += 1;
        drop(regions);
        self.report();
    }

    /// What to set the bits of for this write. One that goes on from dirty regions into a clean one
    /// takes as many again ahead of it, or a sequential writer would wait for a flush in each.
    pub(crate) fn foreseen(&self, write: Extent) -> Extent {
        let (regions, range) = (self.regions.borrow(), self.layout.regions_of(write));
        let size = self.layout.region_size;
        let Some(last) = range.clone().next_back() else { return write };
        let enters = write.offset <= last as u64 * size && !regions.intent[last];
        // A returning leg is sent all that is marked.
        if !enters || !self.members.borrow().is_whole() {
            return write;
        }
        let behind = (0..range.start).rev().take_while(|region| regions.intent[*region]);
        let ahead = behind.zip(0..LOOK_AHEAD / size).count();
        self.layout.extent_of(range.start..range.end + ahead)
    }

    /// Makes the extent's bits durable.
    pub(crate) async fn set_intent(&self, extent: Extent) -> Result<(), Status> {
        self.announce_writes().await?;
        let range = self.layout.regions_of(extent);
        while !self.regions.borrow().is_durable(&range) {
            self.regions.borrow_mut().want(range.clone());
            self.changed.notify();
            self.write_bitmap().await?;
        }
        Ok(())
    }

    /// Brings every live leg's bitmap up to date. Callers that queue up share one flush.
    pub(crate) async fn write_bitmap(&self) -> Result<(), Status> {
        let _held = self.metadata.take().await;
        let stale = std::mem::take(&mut self.regions.borrow_mut().stale);
        if stale.is_empty() {
            return Ok(());
        }
        let mut written = self.regions.borrow().intent.clone();
        let encode = |&index: &usize| {
            let mut block = Block::new(BITMAP_MAGIC, self.uuid);
            block.address = (index as u64).into();
            for (bit, region) in self.layout.regions_in_block(index).enumerate() {
                block.words[bit / 64] |= u64::from(written[region]) << (bit % 64);
            }
            (bitmap_offset(index), block.sealed().to_vec())
        };
        let blocks: Vec<_> = stale.iter().map(encode).collect();
        let write = async |child| {
            for (offset, bytes) in &blocks {
                self.cx.write(child, *offset, bytes).await?;
            }
            self.cx.flush(child).await
        };
        let result = self.on_every_leg(write).await;
        let regions = &mut *self.regions.borrow_mut();
        if result.is_ok() {
            written.intersect_with(&regions.intent);
            regions.durable = written;
        } else {
            regions.stale.extend(stale);
        }
        result
    }

    /// Clears the bits of the regions that nobody has written since write leases were last
    /// revoked; that revoke must have finished. `quiet` says that no write can have followed it.
    pub(crate) async fn clear_idle_regions(&self, quiet: bool) -> Result<(), Status> {
        let keep_only_idle = |candidates: &mut FixedBitSet| {
            let (regions, members) = (self.regions.borrow(), self.members.borrow());
            candidates.difference_with(&regions.unsynced);
            if !quiet {
                candidates.difference_with(&regions.touched);
            }
            members.is_whole() && !candidates.is_clear()
        };
        let mut idle = self.regions.borrow().intent.clone();
        if !keep_only_idle(&mut idle) {
            return Ok(());
        }
        self.on_every_leg(async |child| self.cx.flush(child).await).await?;
        // The bitmap is about to forget what an older copy of a leg lacks.
        self.move_on().await?;
        if keep_only_idle(&mut idle) {
            {
                let regions = &mut *self.regions.borrow_mut();
                regions.intent.difference_with(&idle);
                regions.durable.difference_with(&idle);
                regions.stale.extend(idle.ones().map(|region| region / REGIONS_PER_BLOCK));
            }
            self.write_bitmap().await?;
        }
        self.record().await
    }
}

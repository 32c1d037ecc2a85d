//! Moves pages of sums between the legs and the table that the router uses.
//!
//! What must stay true:
//! - a page that is not in the table is on the legs, or its regions are `doubtful`;
//! - a region's sums are durable before the bitmap stops saying that it is being written;
//! - a page is read from every leg in sync, so one leg that has lost both a write and its sum
//!   cannot pass for right.

use std::ops::Range;

use fixedbitset::FixedBitSet;
use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Extent, Op, Status, join_all};
use vblk_sums::{Flag, Slot, UNKNOWN};
use zerocopy::{FromZeros, IntoBytes};

use crate::Mirror;
use crate::page::{Merged, Page, StoredPage, seed_of};
use crate::range_lock::Held;

/// How many pages are written side by side.
const SAVES_AT_ONCE: usize = 16;

impl Mirror {
    /// Takes over the table from a predecessor, or empties it. Follows the reading of the bitmaps.
    pub(crate) fn adopt_table(&self, may_inherit: bool) {
        if !may_inherit || self.table.owner() != seed_of(self.uuid) {
            self.table.reset(seed_of(self.uuid), self.paging.per_page());
        } else {
            // A process may have died between changing a page and saying so, or while saving it.
            for (_, slot) in self.resident_in(&self.regions.borrow().dirty()) {
                self.table.set(slot, Flag::Unsaved);
            }
            self.table.slots().for_each(|slot| _ = self.table.take(slot, Flag::Leaving));
        }
        self.table.set_covered(self.covered_in_headers.get());
        if !self.table.is_current() && self.sums_at.get().is_some() {
            let dirty = self.regions.borrow().dirty();
            self.regions.borrow_mut().doubtful = dirty;
        }
        self.note_if_current();
    }

    pub(crate) fn note_if_current(&self) {
        self.table.set_current(self.regions.borrow().doubtful.is_clear());
    }

    pub(crate) fn page_at(&self, offset: u64) -> u64 {
        offset / self.paging.span()
    }

    pub(crate) fn pages_of(&self, extent: Extent) -> Range<u64> {
        self.page_at(extent.offset)..extent.end().div_ceil(self.paging.span())
    }

    /// The data that a page covers.
    pub(crate) fn extent_of_page(&self, page: u64) -> Extent {
        let size = self.layout().size;
        let offset = size.min(page.saturating_mul(self.paging.span()));
        Extent { export: 0, offset, len: self.paging.span().min(size - offset) }
    }

    fn regions_of_page(&self, page: u64) -> Range<usize> {
        self.layout().regions_of(self.extent_of_page(page))
    }

    /// The regions that have gained sums since the headers last said how far those reach.
    pub(crate) fn newly_covered(&self) -> Range<usize> {
        let offset = self.covered_in_headers.get();
        match self.table.covered().saturating_sub(offset) {
            0 => 0..0,
            len => self.layout().regions_of(Extent { export: 0, offset, len }),
        }
    }

    fn resident_in(&self, regions: &FixedBitSet) -> Vec<(u64, Slot)> {
        let mut pages: Vec<_> = regions
            .ones()
            .flat_map(|region| self.pages_of(self.layout().extent_of(region..region + 1)))
            .filter_map(|page| Some((page, self.table.find(page)?)))
            .collect();
        pages.dedup();
        pages
    }

    /// Held while a page is loaded, stored or evicted. It covers all that compete for its slots.
    async fn lock_page(&self, page: u64) -> Held<'_> {
        let set = self.table.set_of(page);
        self.page_lock.take(set..set + 1).await
    }

    pub(crate) async fn lock_all_pages(&self) -> Held<'_> {
        self.page_lock.take(0..u64::MAX).await
    }

    fn place_of(&self, page: u64) -> Result<u64, Status> {
        Ok(self.sums_at.get().ok_or(Status::Invalid)? + page * BLOCK_BYTES)
    }

    fn copy_of(&self, slot: Slot) -> Page {
        let sums = self.table.positions(0, u64::MAX).map(|at| self.table.sum(slot, at));
        Page { sums: sums.collect(), generation: self.table.generation(slot) }
    }

    fn usable_slot(&self, page: u64) -> Option<Slot> {
        self.table.find(page).filter(|slot| !self.table.has(*slot, Flag::Leaving))
    }

    /// Whether the router can check a request that begins here, or need not.
    pub(crate) fn has_sums_for(&self, offset: u64) -> bool {
        offset >= self.table.covered() || self.usable_slot(self.page_at(offset)).is_some()
    }

    /// Brings a page into the table. It stays there until the caller's next `await` at least.
    pub(crate) async fn load(&self, page: u64) -> Result<Slot, Status> {
        if let Some(slot) = self.usable_slot(page) {
            return Ok(slot);
        }
        let _held = self.lock_page(page).await;
        if let Some(slot) = self.table.find(page) {
            return Ok(slot);
        }
        let slot = self.choose_slot(page);
        let evicted = self.table.page_in(slot).map(|old| {
            self.table.set(slot, Flag::Leaving);
            (old, self.cx.drain_writes(self.extent_of_page(old)))
        });
        let stored = self.read_page(page).await;
        if let Some((old, drained)) = evicted {
            drained.await?;
            if self.save(old, slot).await.is_err() {
                self.doubt(old);
            }
            self.table.set_page(slot, None);
        }
        self.table.take(slot, Flag::Leaving);
        self.table.take(slot, Flag::Unsaved);
        let (Page { sums, generation }, is_flawed) = stored?;
        sums.into_iter().enumerate().for_each(|(at, sum)| self.table.set_sum(slot, at, sum));
        self.table.set_generation(slot, generation);
        self.table.set(slot, Flag::Used);
        self.table.set_page(slot, Some(page));
        if is_flawed {
            self.table.set(slot, Flag::Unsaved);
            // The page serves from the table if this fails.
            let _ = self.save(page, slot).await;
        }
        Ok(slot)
    }

    /// An empty slot, or else one whose page has not been used lately.
    fn choose_slot(&self, page: u64) -> Slot {
        let mut slots = self.table.slots_for(page);
        if let Some(empty) = slots.into_iter().find(|slot| self.table.page_in(*slot).is_none()) {
            return empty;
        }
        let hand = self.evictions.replace(self.evictions.get().wrapping_add(1)) % slots.len();
        slots.rotate_left(hand);
        slots.into_iter().find(|slot| !self.table.take(*slot, Flag::Used)).unwrap_or(slots[0])
    }

    /// Gives up a page that cannot be stored, so that reads go on. What was written there is then
    /// as after a power cut.
    fn doubt(&self, page: u64) {
        let (newly_covered, mut regions) = (self.newly_covered(), self.regions.borrow_mut());
        for region in self.regions_of_page(page) {
            if regions.is_dirty(region) || newly_covered.contains(&region) {
                regions.make_dirty(region..region + 1);
                regions.doubtful.insert(region);
                regions.abandon_copy();
            }
        }
        drop(regions);
        self.note_if_current();
        self.changed.notify();
    }

    /// Returns the page as the legs in sync have it, and whether any of them needs it written.
    async fn read_page(&self, page: u64) -> Result<(Page, bool), Status> {
        let extent = self.extent_of_page(page);
        if extent.offset >= self.table.covered() {
            return Ok((self.paging.blank(), false));
        }
        let (legs, place) = (self.legs_in_sync(), self.place_of(page)?);
        // Where a write may have been cut short, copies differ through no fault of a leg.
        let was_being_written = extent.end() > self.covered_in_headers.get()
            || self.regions_of_page(page).any(|region| self.regions.borrow().is_dirty(region));
        let read = async |child: u8, offset| {
            let mut stored = StoredPage::new_zeroed();
            self.cx.read(child, offset, stored.as_mut_bytes()).await.ok().map(|()| stored)
        };
        let read_all = |offset| join_all(legs.iter().map(move |child| read(*child, offset)));
        let mut copies = read_all(place).await;
        if copies.iter().all(Option::is_none) {
            // The page counts as lost only if it stays unreadable on a leg that answers otherwise.
            read_all(0).await.into_iter().flatten().next().ok_or(Status::Io)?;
            copies = read_all(place).await;
        }
        let Merged { page: merged, is_wrong, differs, has_gaps } =
            self.paging.merge(self.uuid, page, &copies, was_being_written);
        if has_gaps {
            let (start, end) = (extent.offset, extent.end());
            log::error!(
                "no leg has all the checksums of bytes {start} to {end}; they are computed anew"
            );
        }
        for ((child, copy), is_wrong) in legs.iter().zip(&copies).zip(&is_wrong) {
            if *is_wrong && copy.is_some() && !was_being_written && !has_gaps {
                self.note_healed(
                    *child,
                    extent.offset,
                    BLOCK_BYTES,
                    "had wrong checksums for the data",
                );
            }
        }
        Ok((merged, differs))
    }

    /// A page's sums, without taking a slot for them.
    pub(crate) async fn peek_at_page(&self, page: u64) -> Result<Vec<u32>, Status> {
        match self.table.find(page) {
            Some(slot) => Ok(self.copy_of(slot).sums),
            None => self.check_page(page).await,
        }
    }

    /// The same, but it reads the legs' copies in any case, and mends those that are wrong.
    pub(crate) async fn check_page(&self, page: u64) -> Result<Vec<u32>, Status> {
        let _held = self.lock_page(page).await;
        let (mut stored, is_flawed) = self.read_page(page).await?;
        let Some(slot) = self.table.find(page) else {
            if is_flawed {
                stored.advance();
                let _ = self.write_page(page, &stored).await;
            }
            return Ok(stored.sums);
        };
        if is_flawed || stored.sums != self.copy_of(slot).sums {
            self.table.set(slot, Flag::Unsaved);
            let _ = self.save(page, slot).await;
        }
        Ok(self.copy_of(slot).sums)
    }

    /// Whether the sums of this extent have never said anything but zeros. False if in doubt.
    pub(crate) async fn has_blank_sums(&self, extent: Extent) -> bool {
        let pages = self.pages_of(extent);
        let mut resident = pages.clone().filter_map(|page| self.table.find(page));
        let Ok(place) = self.place_of(pages.start) else { return true };
        let len = (pages.end - pages.start) * BLOCK_BYTES;
        resident.all(|slot| self.copy_of(slot).is_blank())
            && self.is_hole_on(&self.legs_in_sync(), place, len).await
    }

    pub(crate) async fn is_hole_on(&self, legs: &[u8], offset: u64, len: u64) -> bool {
        let queries = legs.iter().map(|child| self.cx.request(Op::IsZero, *child, offset, len));
        join_all(queries).await.iter().all(Result::is_ok)
    }

    /// Writes the sums of these regions to the legs, if they have changed. It does not flush. Returns
    /// the regions whose sums have found no space.
    pub(crate) async fn save_sums_of(&self, regions: &FixedBitSet) -> Result<FixedBitSet, Status> {
        let mut unsaved = FixedBitSet::new();
        for pages in self.resident_in(regions).chunks(SAVES_AT_ONCE) {
            let results = join_all(pages.iter().map(|(page, _)| self.save_page(*page))).await;
            for ((page, _), result) in pages.iter().zip(results) {
                match result {
                    Err(status) if status.is_out_of_space() => {
                        unsaved.extend(self.regions_of_page(*page))
                    }
                    result => result?,
                }
            }
        }
        Ok(unsaved)
    }

    async fn save_page(&self, page: u64) -> Result<(), Status> {
        let _held = self.lock_page(page).await;
        let Some(slot) = self.table.find(page) else { return Ok(()) };
        self.save(page, slot).await
    }

    /// The caller has locked the page.
    async fn save(&self, page: u64, slot: Slot) -> Result<(), Status> {
        if !self.table.take(slot, Flag::Unsaved) {
            return Ok(());
        }
        let mut copy = self.copy_of(slot);
        copy.advance();
        self.table.set_generation(slot, copy.generation);
        self.write_page(page, &copy).await.inspect_err(|_| self.table.set(slot, Flag::Unsaved))
    }

    async fn write_page(&self, page: u64, content: &Page) -> Result<(), Status> {
        if self.geometry.read_only {
            return Err(Status::ReadOnly);
        }
        self.confirm_tenure_if_due().await?;
        self.record().await?;
        // A leg misses the page if it is away at either end of the write.
        self.note_page_missed(page);
        let result =
            self.on_every_leg(async |leg| self.write_page_to(leg, page, content).await).await;
        self.note_page_missed(page);
        result
    }

    fn note_page_missed(&self, page: u64) {
        let (members, mut regions) = (self.members.borrow(), self.regions.borrow_mut());
        for region in self.regions_of_page(page) {
            if regions.intent[region] {
                members.away().for_each(|child| regions.mark_missed(child, region..region + 1));
            }
        }
    }

    async fn write_page_to(&self, child: u8, page: u64, content: &Page) -> Result<(), Status> {
        let areas = [self.sums_at.get(), self.second_sums_at.get()];
        for place in areas.into_iter().flatten().map(|area| area + page * BLOCK_BYTES) {
            if content.is_blank() {
                self.cx.request(Op::Unmap, child, place, BLOCK_BYTES).await?;
            } else {
                let stored = self.paging.encode(self.uuid, page, content);
                self.cx.write(child, place, stored.as_bytes()).await?;
            }
        }
        Ok(())
    }

    /// Gives a page to a leg that is catching up, and writes to no other.
    pub(crate) async fn copy_page_to(&self, child: u8, page: u64) -> Result<Status, Status> {
        let _held = self.lock_page(page).await;
        let content = match self.table.find(page) {
            Some(slot) => self.copy_of(slot),
            None => self.read_page(page).await?.0,
        };
        Ok(self.write_page_to(child, page, &content).await.into())
    }

    /// Makes the sums of this extent, which are blank on the legs in sync, blank on another.
    pub(crate) async fn blank_sums_on(&self, child: u8, extent: Extent) -> Result<Status, Status> {
        let pages = self.pages_of(extent);
        let _held = self.lock_all_pages().await;
        let Ok(place) = self.place_of(pages.start) else { return Ok(Status::Ok) };
        // Its first and last page also cover data that may have been written meanwhile.
        if self.second_sums_at.get().is_some() || !self.has_blank_sums(extent).await {
            return Err(Status::HasData);
        }
        let len = (pages.end - pages.start) * BLOCK_BYTES;
        Ok(self.cx.request(Op::Unmap, child, place, len).await.into())
    }

    /// Follows a write that has failed, though some leg may have taken it. Its page is in the table.
    pub(crate) fn forget_sums(&self, extent: Extent) {
        let slot = self.table.find(self.page_at(extent.offset));
        if let Some(slot) = slot.filter(|_| extent.offset < self.table.covered()) {
            let positions = self.table.positions(extent.offset, extent.len);
            positions.for_each(|at| self.table.set_sum(slot, at, UNKNOWN));
            self.table.set(slot, Flag::Unsaved);
        }
    }
}

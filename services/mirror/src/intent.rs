//! The write-intent bitmap: a set bit says that the legs may differ in that region.
//!
//! A bit is cleared only after a revoke and a flush of every leg, and never while a leg is out,
//! so the bitmap is also the list of what a returning leg has missed. A second bitmap says which of
//! those regions are alike on the legs in sync, so that no start copies them between those.
//! A region with the first bit and not the second is *dirty*: it is being written, and after a power
//! cut its sums may be out of date.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use vblk_function::store::Block;
use vblk_function::{Extent, Status};
use zerocopy::{FromZeros, IntoBytes};

use crate::Mirror;
use crate::format::{ALIKE_MAGIC, BITMAP_MAGIC, DATA_OFFSET, HAS_ALIKE, bitmap_offset};
use crate::members::KEPT_ALIKE;

/// How long a region goes unwritten before its bit is cleared.
pub const QUIET: Duration = Duration::from_secs(5);
/// The most that is marked ahead of a sequential writer.
const LOOK_AHEAD: u64 = 64 << 20;

/// One block of the bitmap, ready to be written.
struct Encoded {
    index: usize,
    intent: Block,
    /// With its offset, if any of its bits is set.
    alike: Option<(u64, Block)>,
}

/// The regions whose bits can change for the better.
struct Idle {
    clean: FixedBitSet,
    alike: FixedBitSet,
}

impl Idle {
    fn is_empty(&self) -> bool {
        self.clean.is_clear() && self.alike.is_clear()
    }
}

fn has_bit(block: &Block, bit: usize) -> bool {
    block.words[bit / 64].get() >> (bit % 64) & 1 != 0
}

impl Mirror {
    async fn read_bits(&self, child: u8, magic: [u8; 8], index: usize, at: u64) -> Option<Block> {
        let mut block = Block::new_zeroed();
        self.cx.read(child, at, block.as_mut_bytes()).await.ok()?;
        block.is(magic, self.uuid, index as u64).then_some(block)
    }

    /// Takes the bitmaps of the legs in sync, and works out what each leg lacks. A block that is
    /// torn or unreadable says that the legs may differ everywhere in it.
    pub(crate) async fn read_bitmaps(&self) {
        let stored = self.layout();
        let mut intent = FixedBitSet::with_capacity(stored.regions());
        let mut dirty = intent.clone();
        let in_sync: Vec<_> = self.members.borrow().in_sync().collect();
        for &child in &in_sync {
            for index in stored.bitmap_blocks() {
                let bits = self.read_bits(child, BITMAP_MAGIC, index, bitmap_offset(index)).await;
                let has_alike = bits.as_ref().is_some_and(|it| it.generation == HAS_ALIKE);
                let alike = match stored.alike_offset(index).filter(|_| has_alike) {
                    Some(at) => self.read_bits(child, ALIKE_MAGIC, index, at).await,
                    None => None,
                };
                for (bit, region) in stored.regions_in_block(index).enumerate() {
                    if bits.as_ref().is_none_or(|bits| has_bit(bits, bit)) {
                        intent.insert(region);
                        if !alike.as_ref().is_some_and(|alike| has_bit(alike, bit)) {
                            dirty.insert(region);
                        }
                    }
                }
            }
        }
        let (members, mut regions) = (self.members.borrow(), self.regions.borrow_mut());
        for child in members.live().filter(|child| *child != members.source()) {
            let mut lacks = dirty.clone();
            if !in_sync.contains(&child) {
                let filled = members.list[usize::from(child)].filled;
                lacks.extend(intent.ones().filter(|region| *region >= filled));
                regions.claimed_filled = regions.claimed_filled.max(filled);
            }
            regions.set_lacks(child, lacks);
        }
        regions.alike.clone_from(&intent);
        regions.alike.difference_with(&dirty);
        regions.intent = intent;
    }

    /// Notes that any leg may differ from the source here.
    pub(crate) fn mark_unsynced(&self, extent: Extent) {
        self.cx.keep().store(KEPT_ALIKE, &0u8);
        {
            let (members, mut regions) = (self.members.borrow(), self.regions.borrow_mut());
            regions.make_dirty(self.layout().regions_of(extent));
            for child in members.live().chain(members.away()).filter(|it| *it != members.source()) {
                regions.mark_lacking(child, self.layout().regions_of(extent));
            }
        }
        self.report();
    }

    /// What to set the bits of for this write. One that goes on from dirty regions into a clean one
    /// takes as many again ahead of it, or a sequential writer would wait for a flush in each.
    pub(crate) fn foreseen(&self, write: Extent) -> Extent {
        let (regions, range) = (self.regions.borrow(), self.layout().regions_of(write));
        let size = self.layout().region_size;
        let Some(last) = range.clone().next_back() else { return write };
        let enters = write.offset <= last as u64 * size && !regions.is_dirty(last);
        // A returning leg is sent all that is marked.
        if !enters || !self.members.borrow().is_whole() {
            return write;
        }
        let behind = (0..range.start).rev().take_while(|region| regions.is_dirty(*region));
        let ahead = behind.zip(0..LOOK_AHEAD / size).count();
        self.layout().extent_of(range.start..range.end + ahead)
    }

    /// Makes the extent's bits durable.
    pub(crate) async fn set_intent(&self, extent: Extent) -> Result<(), Status> {
        self.announce_writes().await?;
        let range = self.layout().regions_of(extent);
        while !self.regions.borrow().is_durable(&range) {
            self.regions.borrow_mut().make_dirty(range.clone());
            self.changed.notify();
            self.write_bitmap().await?;
        }
        Ok(())
    }

    fn encode(&self, index: usize) -> Encoded {
        let regions = self.regions.borrow();
        let block_of = |magic, bits: &FixedBitSet| {
            let mut block = Block::new(magic, self.uuid);
            block.address = (index as u64).into();
            for (bit, region) in self.layout().regions_in_block(index).enumerate() {
                block.words[bit / 64] |= u64::from(bits[region]) << (bit % 64);
            }
            block
        };
        let has_alike = regions.alike.contains_any_in_range(self.layout().regions_in_block(index));
        let offset = self.layout().alike_offset(index).filter(|_| has_alike);
        let alike = offset.map(|offset| (offset, block_of(ALIKE_MAGIC, &regions.alike)));
        Encoded { index, intent: block_of(BITMAP_MAGIC, &regions.intent), alike }
    }

    /// A block of the bitmap points to its alike bits only once those are durable. Clients' data
    /// is not flushed: a write to a clean region would wait for all that the page cache holds.
    async fn write_blocks(&self, child: u8, blocks: &[Encoded]) -> Result<(), Status> {
        let mut alike = Ok(());
        for (offset, block) in blocks.iter().filter_map(|block| block.alike.as_ref()) {
            alike = alike.and(self.cx.write(child, *offset, block.clone().sealed()).await);
        }
        match alike {
            // The mirror can do without them, and must not need new space to go on.
            Err(status) if status.is_out_of_space() => {}
            Err(status) => return Err(status),
            Ok(()) if blocks.iter().all(|block| block.alike.is_none()) => {}
            Ok(()) => self.cx.flush_below(child, DATA_OFFSET).await?,
        }
        for block in blocks {
            let mut intent = block.intent.clone();
            if block.alike.is_some() && alike.is_ok() {
                intent.generation = HAS_ALIKE.into();
            }
            self.cx.write(child, bitmap_offset(block.index), intent.sealed()).await?;
        }
        self.cx.flush_below(child, DATA_OFFSET).await
    }

    /// Brings every live leg's bitmap up to date. Callers that queue up share one flush.
    pub(crate) async fn write_bitmap(&self) -> Result<(), Status> {
        let _held = self.metadata.take().await;
        let stale = std::mem::take(&mut self.regions.borrow_mut().stale);
        if stale.is_empty() {
            return Ok(());
        }
        let mut written = self.regions.borrow().dirty();
        let blocks: Vec<_> = stale.iter().map(|index| self.encode(*index)).collect();
        let result = self.on_every_leg(async |child| self.write_blocks(child, &blocks).await).await;
        let regions = &mut *self.regions.borrow_mut();
        if result.is_ok() {
            written.intersect_with(&regions.dirty());
            // The mirror may have grown meanwhile.
            written.grow(regions.intent.len());
            regions.durable = written;
        } else {
            regions.stale.extend(stale);
        }
        result
    }

    /// Clears the bits of regions that go quiet. Sleeps for good once there are none to clear.
    pub(crate) async fn sweep(&self) {
        loop {
            self.changed.until(|| !self.has_ended() && self.is_sweeping()).await;
            // Leased writes pass unseen, so take the leases away and see who comes back.
            self.regions.borrow_mut().touched.clear();
            let revoked = self.cx.revoke_writes(self.layout().all()).await;
            self.cx.sleep(QUIET).await;
            if let Err(status) = revoked.and(self.clear_idle_regions(false).await) {
                log::warn!("the bitmap could not be cleared: {status}");
            }
            // Where no region goes quiet, a copy of a leg would stay as good as the leg for ever.
            // This costs a flush, so it is done only for clients that flush anyway.
            if self.has_flushed.get()
                && !self.has_ended()
                && let Err(status) = self.move_on().await
            {
                log::warn!("the headers could not be written: {status}");
            }
        }
    }

    /// Whether it has been written lately, and so will write its headers again by itself.
    pub(crate) fn is_sweeping(&self) -> bool {
        !self.find_idle(true).is_empty()
    }

    /// `quiet` says to count the regions that have been written lately too.
    fn find_idle(&self, quiet: bool) -> Idle {
        let (regions, members) = (self.regions.borrow(), self.members.borrow());
        let mut alike = regions.intent.clone();
        alike.difference_with(&regions.lacked_by(members.in_sync()));
        alike.difference_with(&regions.doubtful);
        if !quiet {
            alike.difference_with(&regions.touched);
        }
        let mut clean = alike.clone();
        clean.difference_with(&regions.lacked_by(members.live()));
        if !members.is_whole() {
            clean.clear();
        }
        alike.difference_with(&regions.alike);
        let lacked = regions.lacked_by(members.live());
        lacked.ones().take_while(|it| *it < regions.claimed_filled).for_each(|it| alike.remove(it));
        Idle { clean, alike }
    }

    /// Clears the bits of the regions that nobody has written since write leases were last
    /// revoked; that revoke must have finished. `quiet` says that no write can have followed it.
    pub(crate) async fn clear_idle_regions(&self, quiet: bool) -> Result<(), Status> {
        let (mut idle, spoiled) = (self.find_idle(quiet), self.regions.borrow().spoiled);
        if idle.is_empty() || self.settling.get() > 0 {
            return Ok(());
        }
        let unsaved = self.save_sums_of(&(&idle.clean | &idle.alike)).await?;
        idle.clean.difference_with(&unsaved);
        idle.alike.difference_with(&unsaved);
        self.on_every_leg(async |child| self.cx.flush(child).await).await?;
        // The bitmap is about to forget what an older copy of a leg lacks.
        self.move_on().await?;
        let still = self.find_idle(quiet);
        idle.clean.intersect_with(&still.clean);
        idle.alike.intersect_with(&still.alike);
        // What has been spoiled and copied again since the flush is not durable yet.
        if self.regions.borrow().spoiled == spoiled && self.settling.get() == 0 {
            self.regions.borrow_mut().settle(&idle.clean, &idle.alike);
            self.write_bitmap().await?;
        }
        self.record().await?;
        if unsaved.is_clear() { Ok(()) } else { Err(Status::Full) }
    }
}

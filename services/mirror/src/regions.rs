//! What is known of each region: what the bitmap should say, and which legs lack it.

use std::collections::BTreeSet;
use std::ops::Range;

use fixedbitset::FixedBitSet;
use vblk_function::MAX_LEGS;

use crate::format::{Layout, REGIONS_PER_BLOCK};

pub struct Regions {
    /// Where some leg may differ from the source.
    pub intent: FixedBitSet,
    /// The part of `intent` in which the legs that are in sync are durably the same, so that only
    /// the others need it.
    pub alike: FixedBitSet,
    /// Where writes may go: every leg in sync durably has the intent bit, and not the alike bit.
    pub durable: FixedBitSet,
    /// The blocks of the bitmap that some leg may not have as they are here.
    pub stale: BTreeSet<usize>,
    /// Written since the last revoke of all write leases.
    pub touched: FixedBitSet,
    /// For each child, what has to be copied to it from the source. A part of `intent`.
    lacks: [FixedBitSet; MAX_LEGS],
    /// Where the sums may be older than the data, as after a power cut. Such a region is dirty.
    pub doubtful: FixedBitSet,
    /// A header may say that a leg has all regions below this, except the dirty ones.
    pub claimed_filled: usize,
    /// The region that the resync is copying, unless that copy has been overtaken.
    copy: Option<usize>,
    /// Counts the times that regions were found to differ.
    pub spoiled: u64,
}

impl Regions {
    pub fn new(layout: &Layout) -> Self {
        let none = FixedBitSet::with_capacity(layout.regions());
        Self {
            intent: none.clone(),
            alike: none.clone(),
            durable: none.clone(),
            stale: layout.bitmap_blocks().collect(),
            touched: none.clone(),
            lacks: std::array::from_fn(|_| none.clone()),
            doubtful: none.clone(),
            claimed_filled: 0,
            copy: None,
            spoiled: 0,
        }
    }

    /// Adds the regions that a larger layout has, as clean ones.
    pub fn grow(&mut self, layout: &Layout) {
        let sets = [&mut self.intent, &mut self.alike, &mut self.durable, &mut self.touched];
        let sets = sets.into_iter().chain([&mut self.doubtful]);
        sets.chain(&mut self.lacks).for_each(|set| set.grow(layout.regions()));
        self.mark_bitmap_stale(layout);
    }

    pub fn is_durable(&self, regions: &Range<usize>) -> bool {
        self.durable.contains_all_in_range(regions.clone())
    }

    /// Whether the bitmap should say that the legs in sync may differ here.
    pub fn is_dirty(&self, region: usize) -> bool {
        self.intent[region] && !self.alike[region]
    }

    pub fn dirty(&self) -> FixedBitSet {
        let mut dirty = self.intent.clone();
        dirty.difference_with(&self.alike);
        dirty
    }

    pub fn make_dirty(&mut self, regions: Range<usize>) {
        for region in regions {
            if !self.is_dirty(region) {
                self.intent.insert(region);
                self.alike.remove(region);
                self.stale.insert(region / REGIONS_PER_BLOCK);
            }
        }
    }

    /// Sets every intent bit, without casting doubt on the legs that are in sync.
    pub fn set_all_intent(&mut self, layout: &Layout) {
        self.set_intent_only(0..layout.regions());
        self.mark_bitmap_stale(layout);
    }

    /// The same for some regions.
    pub fn set_intent_only(&mut self, regions: Range<usize>) {
        for region in regions {
            if !self.intent.put(region) {
                self.alike.insert(region);
                self.stale.insert(region / REGIONS_PER_BLOCK);
            }
        }
    }

    /// Returns the first region that a leg lacks, which a header is about to name.
    pub fn claim_filled(&mut self, child: u8) -> usize {
        let first = self.lacks[usize::from(child)].minimum().unwrap_or(self.intent.len());
        self.claimed_filled = self.claimed_filled.max(first);
        first
    }

    pub fn lacks(&self, child: u8, region: usize) -> bool {
        self.lacks[usize::from(child)][region]
    }

    pub fn mark_bitmap_stale(&mut self, layout: &Layout) {
        self.stale.extend(layout.bitmap_blocks());
    }

    /// Takes regions that are `clean` on all legs, and those `alike` on the legs in sync.
    pub fn settle(&mut self, clean: &FixedBitSet, alike: &FixedBitSet) {
        self.alike.union_with(alike);
        self.alike.difference_with(clean);
        self.intent.difference_with(clean);
        for changed in [clean, alike] {
            self.durable.difference_with(changed);
            self.stale.extend(changed.ones().map(|region| region / REGIONS_PER_BLOCK));
        }
    }

    pub fn lacked_by(&self, children: impl Iterator<Item = u8>) -> FixedBitSet {
        let mut lacked = FixedBitSet::with_capacity(self.intent.len());
        children.for_each(|child| lacked.union_with(&self.lacks[usize::from(child)]));
        lacked
    }

    pub fn lack_any(&self, mut children: impl Iterator<Item = u8>) -> bool {
        children.any(|child| !self.lacks[usize::from(child)].is_clear())
    }

    pub fn set_lacks(&mut self, child: u8, regions: FixedBitSet) {
        self.lacks[usize::from(child)] = regions;
    }

    /// Notes that a leg that is out gets no write to these regions.
    pub fn mark_missed(&mut self, child: u8, regions: Range<usize>) {
        self.lacks[usize::from(child)].insert_range(regions);
    }

    /// Notes that a leg may differ from the source, whatever has just been copied to it.
    pub fn mark_lacking(&mut self, child: u8, regions: Range<usize>) {
        self.copy.take_if(|region| regions.contains(region));
        self.mark_missed(child, regions);
        self.spoiled += 1;
    }

    /// Follows a change of the source. Where the new one differed from the old, all others now do.
    pub fn change_source(&mut self, source: u8) {
        let differed = self.lacks[usize::from(source)].clone();
        self.lacks.iter_mut().for_each(|lacks| lacks.union_with(&differed));
        self.lacks[usize::from(source)].clear();
        self.abandon_copy();
        self.spoiled += 1;
    }

    /// Returns which of the `live` legs lack the region.
    pub fn begin_copy(&mut self, region: usize, live: impl Iterator<Item = u8>) -> Vec<u8> {
        self.copy = Some(region);
        live.filter(|child| self.lacks[usize::from(*child)][region]).collect()
    }

    pub fn is_copy_valid(&self, region: usize) -> bool {
        self.copy == Some(region)
    }

    pub fn abandon_copy(&mut self) {
        self.copy = None;
    }

    pub fn end_copy(&mut self, region: usize, targets: &[u8]) {
        if self.copy.take() == Some(region) {
            targets.iter().for_each(|child| self.lacks[usize::from(*child)].remove(region));
            self.doubtful.remove(region);
        }
    }
}

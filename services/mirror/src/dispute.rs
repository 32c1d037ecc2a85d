//! The blocks in which a scrub has found the legs to differ, and has left them so.
//!
//! Any leg may have the only sound copy of such a block. So until a scrub finds nothing or a leg is
//! forced, nothing is copied over it unless a sum decides, and its leg is not dropped. The legs' headers list them.

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use vblk_function::store::{BLOCK_BYTES, Uuid};
use vblk_function::{Extent, MAX_LEGS, Status};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Mirror;
use crate::notes::Notes;

const MAX_RANGES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Dispute {
    /// The start and the end of each run of blocks that no sum decides, in order. They may include
    /// sound blocks.
    ranges: Vec<(u64, u64)>,
    /// The legs that were compared. One that has been filled from them since knows no better.
    pub legs: Vec<Uuid>,
}

/// A [`Dispute`] as a header has it, filled up with zeros.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct StoredDispute {
    ranges: [[U64; 2]; MAX_RANGES],
    legs: [Uuid; MAX_LEGS],
}

impl StoredDispute {
    pub fn load(&self) -> Dispute {
        let ranges = self.ranges.iter().map(|[start, end]| (start.get(), end.get()));
        Dispute {
            ranges: ranges.filter(|(start, end)| start < end).collect(),
            legs: self.legs.into_iter().filter(|leg| *leg != Uuid::default()).collect(),
        }
    }
}

impl Dispute {
    pub fn store(&self) -> StoredDispute {
        let mut stored = StoredDispute::new_zeroed();
        for (to, &(start, end)) in stored.ranges.iter_mut().zip(&self.ranges) {
            *to = [start.into(), end.into()];
        }
        stored.legs.iter_mut().zip(&self.legs).for_each(|(to, leg)| *to = *leg);
        stored
    }

    pub fn stands(&self) -> bool {
        self.lists_blocks() || !self.legs.is_empty()
    }

    /// Whether there is damage that no sum decides.
    pub fn lists_blocks(&self) -> bool {
        !self.ranges.is_empty()
    }

    pub fn overlaps(&self, offset: u64, len: u64) -> bool {
        self.ranges.iter().any(|(start, end)| *start < offset + len && offset < *end)
    }

    pub fn involves(&self, leg: Uuid) -> bool {
        self.legs.contains(&leg)
    }

    /// With too many ranges, the closest two become one.
    pub fn add(&mut self, offset: u64) {
        let place = self.ranges.partition_point(|(start, _)| *start <= offset);
        match self.ranges[..place].last_mut() {
            Some((_, end)) if *end >= offset => *end = (*end).max(offset + BLOCK_BYTES),
            _ => self.ranges.insert(place, (offset, offset + BLOCK_BYTES)),
        }
        if self.ranges.len() > MAX_RANGES {
            let gap = |at: &usize| self.ranges[*at].0.saturating_sub(self.ranges[at - 1].1);
            let closest = (1..self.ranges.len()).min_by_key(gap).unwrap_or(1);
            self.ranges[closest - 1].1 = self.ranges.remove(closest).1;
        }
    }
}

impl Mirror {
    pub(crate) fn uuids_of_voters(&self) -> Vec<Uuid> {
        let members = self.members.borrow();
        self.voters().into_iter().map(|child| members.list[usize::from(child)].uuid).collect()
    }

    /// Notes a block that gets no sum, because the legs differ in it.
    pub(crate) fn add_to_dispute(&self, offset: u64) {
        if self.dispute.borrow().overlaps(offset, BLOCK_BYTES) {
            return;
        }
        log::warn!("its legs differ at byte {offset}, and no checksum says which is right");
        let legs = self.uuids_of_voters();
        let mut dispute = self.dispute.borrow_mut();
        dispute.add(offset);
        dispute.legs = legs;
        drop(dispute);
        self.members.borrow_mut().changes += 1;
        self.report();
    }

    pub(crate) fn is_disputed_by_absent_leg(&self) -> bool {
        let (members, dispute) = (self.members.borrow(), self.dispute.borrow());
        dispute.lists_blocks()
            && members.list.iter().any(|member| !member.in_sync && dispute.involves(member.uuid))
    }

    /// Goes on with a header's dispute, unless a reload would drop a leg of it unasked.
    pub(crate) fn resume_dispute(
        &self,
        mut dispute: Dispute,
        notes: Option<&Notes>,
        is_reload: bool,
    ) -> anyhow::Result<()> {
        let (members, changed) = (self.members.borrow(), &self.briefing.legs);
        for leg in std::mem::take(&mut dispute.legs) {
            let name = notes.and_then(|notes| notes.name_of(leg)).unwrap_or_default();
            let is_given_up = changed.overwrite.iter().any(|it| it == name);
            match members.list.iter().find(|member| member.uuid == leg) {
                Some(member) if member.in_sync || !is_given_up => dispute.legs.push(leg),
                _ => ensure!(
                    is_given_up || !is_reload || (!changed.dropped && changed.new.is_empty()),
                    "a scrub has found that its legs differ, and leg {name} may have the only sound \
                     copy; first run `vblk mirror scrub {0} --repair`, with `--trust LEG` if it asks for \
                     that, or `vblk mirror force {0} LEG`",
                    self.name
                ),
            }
        }
        self.dispute.replace(dispute);
        Ok(())
    }

    /// Puts out those of `targets` that could catch up with `region` only by losing their version of
    /// a disputed block: they may also have missed a write to it. Returns whether there were any.
    pub(crate) fn spare_disputed_legs(
        &self,
        region: Extent,
        targets: &[u8],
    ) -> Result<bool, Status> {
        let (dispute, source) = (self.dispute.borrow(), self.members.borrow().source());
        let is_at_risk = |child: &&u8| {
            let member = &self.members.borrow().list[usize::from(**child)];
            !member.in_sync
                && dispute.involves(member.uuid)
                && dispute.overlaps(region.offset, region.len)
        };
        let spared: Vec<_> = targets.iter().filter(is_at_risk).copied().collect();
        for &child in &spared {
            self.weigh([(source, Status::Ok), (child, Status::Io)].into_iter())?;
            self.members.borrow_mut().list[usize::from(child)].child =
                Err("catching up would overwrite what may be the only sound copy".into());
            self.report();
        }
        Ok(!spared.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_block_is_forgotten_however_many_there_are() {
        let blocks = || (0..1000).map(|number| number * number * BLOCK_BYTES);
        let mut dispute = Dispute::default();
        blocks().for_each(|offset| dispute.add(offset));
        assert_eq!(dispute.ranges.len(), MAX_RANGES);
        assert_eq!(dispute.store().load(), dispute);
        assert!(blocks().all(|offset| dispute.overlaps(offset, 1)));
        assert!(!dispute.overlaps((999 * 999 - 1) * BLOCK_BYTES, BLOCK_BYTES));
    }
}

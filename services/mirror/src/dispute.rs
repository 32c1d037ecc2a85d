//! The blocks in which a scrub has found the legs to differ, and has left them so.
//!
//! Any leg may have the only sound copy of such a block. So until a scrub finds nothing or a leg is
//! forced, nothing is copied over it, and its leg is not dropped.

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use vblk_function::store::{BLOCK_BYTES, Uuid};
use vblk_function::{Extent, Status};

use crate::Mirror;
use crate::notes::Notes;

/// So that the notes stay within what the record takes.
const MAX_RANGES: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Dispute {
    /// The start and the end of each, in order. They may include sound blocks.
    ranges: Vec<(u64, u64)>,
    /// The legs that were compared. One that has been filled from them since knows no better.
    pub legs: Vec<uuid::Uuid>,
}

impl Dispute {
    pub fn stands(&self) -> bool {
        !self.ranges.is_empty()
    }

    pub fn overlaps(&self, offset: u64, len: u64) -> bool {
        self.ranges.iter().any(|(start, end)| *start < offset + len && offset < *end)
    }

    pub fn involves(&self, leg: Uuid) -> bool {
        self.legs.contains(&uuid::Uuid::from_bytes(leg))
    }

    /// Takes a block that lies after all others. With too many ranges, the closest two become one.
    pub fn add(&mut self, offset: u64) {
        match self.ranges.last_mut() {
            Some((_, end)) if *end == offset => *end += BLOCK_BYTES,
            _ => self.ranges.push((offset, offset + BLOCK_BYTES)),
        }
        if self.ranges.len() > MAX_RANGES {
            let gap = |at: &usize| self.ranges[*at].0 - self.ranges[at - 1].1;
            let closest = (1..self.ranges.len()).min_by_key(gap).unwrap_or(1);
            self.ranges[closest - 1].1 = self.ranges.remove(closest).1;
        }
    }
}

impl Mirror {
    /// Goes on with the dispute in the notes, unless a reload would drop a leg of it unasked.
    pub(crate) fn resume_dispute(&self, notes: &Notes, is_reload: bool) -> anyhow::Result<()> {
        let (members, changed) = (self.members.borrow(), &self.settings.legs);
        let mut dispute = notes.dispute.clone();
        dispute.legs.clear();
        for leg in &notes.dispute.legs {
            let name = notes.name_of(leg.into_bytes()).unwrap_or_default();
            let is_given_up = changed.overwrite.iter().any(|it| it == name);
            match members.list.iter().find(|member| member.uuid == leg.into_bytes()) {
                Some(member) if member.in_sync || !is_given_up => dispute.legs.push(*leg),
                _ => ensure!(
                    is_given_up || !is_reload || (!changed.dropped && changed.new.is_empty()),
                    "a scrub has found that its legs differ, and leg {name} may have the only sound \
                     copy; first run `vblk mirror scrub {0} --repair --trust LEG`, or `vblk mirror \
                     force {0} LEG`",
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
        assert!(blocks().all(|offset| dispute.overlaps(offset, 1)));
        assert!(!dispute.overlaps((999 * 999 - 1) * BLOCK_BYTES, BLOCK_BYTES));
    }
}

//! Which version of a block is right.
//!
//! Reads that have failed, the resync and the scrub all decide here:
//! 1. a version that matches the block's sum is right;
//! 2. if none does, the block is lost, unless its region is `doubtful` and it was not lost before:
//!    then the sum is out of date;
//! 3. without a sum, the source is right where a write may have been cut short;
//! 4. anywhere else most of the legs must agree, or the user must name one.

use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Extent, Status};
use vblk_sums::{BLOCK, UNKNOWN, sum_of};

use crate::Mirror;

/// What a window is verified for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// A client's read has failed on this leg, or could not be verified there.
    Read(u8),
    /// A client is about to write a part of the block, which settles it in favour of the source.
    Write,
    /// These legs lack the window. `extends` says that it is to gain sums, if it is next for that.
    Resync { targets: &'a [u8], extends: bool },
    /// `trusted` is the leg that the user has declared right where nothing else decides.
    Scrub { repair: bool, trusted: Option<u8> },
}

/// One leg's bytes.
pub struct Version {
    pub child: u8,
    pub is_in_sync: bool,
    pub bytes: Vec<u8>,
    pub readable: Vec<bool>,
}

/// What has been found of one block. The numbers are positions in [`Verdict::versions`].
#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    /// This version matches the sum.
    Proven(usize),
    /// No sum speaks for any version, and this one is taken.
    Chosen(usize),
    /// Every version contradicts the sum, and the user has declared this one right.
    Trusted(usize),
    /// The legs differ, and nothing says which is right. Clients get this version.
    Undecided(usize),
    /// Every version contradicts the sum. This one is copied to new legs, so that all are alike.
    Lost(usize),
    Unreadable,
}

pub struct Verdict {
    pub window: Extent,
    /// The source's comes first.
    pub versions: Vec<Version>,
    pub findings: Vec<Finding>,
    /// A write may have been cut short here, so no leg is to blame for a difference.
    pub may_differ: bool,
    /// The legs that could not be given what they lacked.
    pub failed: Vec<(u8, Status)>,
    /// The legs that were wrong have been written to.
    pub is_repaired: bool,
    /// An error if a leg in `failed` is still in use.
    pub result: Result<(), Status>,
}

impl Version {
    pub fn block(&self, index: usize) -> Option<&[u8]> {
        self.readable[index].then(|| &self.bytes[index * BLOCK..][..BLOCK])
    }
}

impl Finding {
    pub fn right(self) -> Option<usize> {
        if let Self::Proven(it) | Self::Chosen(it) | Self::Trusted(it) = self {
            Some(it)
        } else {
            None
        }
    }

    /// Whether the block is to get a new sum.
    pub fn is_a_choice(self) -> bool {
        matches!(self, Self::Chosen(_) | Self::Trusted(_))
    }

    fn best(self) -> Option<usize> {
        if let Self::Undecided(it) | Self::Lost(it) = self { Some(it) } else { self.right() }
    }
}

impl Verdict {
    pub fn offset_of(&self, index: usize) -> u64 {
        self.window.offset + index as u64 * BLOCK_BYTES
    }

    pub fn best(&self, index: usize) -> Option<&[u8]> {
        self.versions[self.findings[index].best()?].block(index)
    }

    /// What a client is to read, unless some block is lost.
    pub fn bytes(&self) -> Option<Vec<u8>> {
        let is_lost = |index: &usize| matches!(self.findings[*index], Finding::Lost(_));
        let blocks = (0..self.findings.len()).map(|it| self.best(it).filter(|_| !is_lost(&it)));
        Some(blocks.collect::<Option<Vec<_>>>()?.concat())
    }

    pub fn has_data(&self) -> bool {
        (0..self.findings.len()).any(|index| self.best(index) != Some(&[0; BLOCK]))
    }

    /// Whether a right version of the block is known, and this is not it.
    pub fn is_wrong(&self, version: &Version, index: usize) -> bool {
        self.findings[index].right().is_some() && version.block(index) != self.best(index)
    }

    pub fn in_sync(&self) -> impl Iterator<Item = &Version> {
        self.versions.iter().filter(|version| version.is_in_sync)
    }
}

/// The version of a block that more than half of `voters` have.
fn majority(versions: &[Version], voters: &[usize], index: usize) -> Option<usize> {
    let agree =
        |one: usize, other: usize| versions[one].block(index) == versions[other].block(index);
    let votes = |one| voters.iter().filter(|other| agree(one, **other)).count();
    voters.iter().copied().find(|voter| 2 * votes(*voter) > voters.len())
}

impl Mirror {
    /// Returns the rule at the top of this file, which takes a block's number and its sum.
    pub(crate) fn judge<'a>(
        &'a self,
        window: Extent,
        versions: &'a [Version],
        purpose: Purpose<'a>,
    ) -> impl Fn(usize, u32) -> Finding + 'a {
        let region = self.layout().regions_of(window).start;
        let is_doubtful = self.regions.borrow().doubtful[region];
        let may_differ = self.may_differ(region);
        let voters = self.voters();
        move |index, sum| {
            let readable = || (0..versions.len()).filter(|it| versions[*it].readable[index]);
            let in_sync = || readable().filter(|it| versions[*it].is_in_sync);
            // A sum that is out of date may be that of what a stale leg has.
            let may_prove =
                |it: &usize| sum != UNKNOWN && (versions[*it].is_in_sync || !is_doubtful);
            let matches = |it: &usize| versions[*it].block(index).map(sum_of) == Some(sum);
            if let Some(proven) = readable().filter(may_prove).find(matches) {
                return Finding::Proven(proven);
            }
            let Some(first) = in_sync().next() else { return Finding::Unreadable };
            let (is_scrub, trusted) = match purpose {
                Purpose::Scrub { trusted, .. } => {
                    (true, in_sync().find(|it| Some(versions[*it].child) == trusted))
                }
                _ => (false, None),
            };
            let offset = window.offset + index as u64 * BLOCK_BYTES;
            if sum != UNKNOWN && (!is_doubtful || self.lost.borrow().has(offset)) {
                return trusted.map_or(Finding::Lost(first), Finding::Trusted);
            }
            let is_disputed = sum == UNKNOWN && self.dispute.borrow().overlaps(offset, BLOCK_BYTES);
            let agree =
                in_sync().all(|it| versions[it].block(index) == versions[first].block(index));
            if !is_disputed && (agree || may_differ) || is_scrub && agree {
                return Finding::Chosen(first);
            }
            let has_a_vote = |it: &usize| !is_disputed || voters.contains(&versions[*it].child);
            let votes: Vec<_> = in_sync().filter(has_a_vote).collect();
            // Where there have never been sums, one leg may have been filled with another's rot.
            let may_vote = is_scrub || offset < self.table.covered();
            let decided = majority(versions, &votes, index).filter(|_| may_vote).or(trusted);
            let settled = matches!(purpose, Purpose::Write).then_some(first);
            decided.or(settled).map_or(Finding::Undecided(first), Finding::Chosen)
        }
    }

    /// Whether the legs in sync may differ in this region through no fault of theirs.
    pub(crate) fn may_differ(&self, region: usize) -> bool {
        let regions = self.regions.borrow();
        regions.doubtful[region]
            || self.members.borrow().in_sync().any(|child| regions.lacks(child, region))
            || self.settling.get() > 0 && regions.is_dirty(region)
    }

    /// The legs that have a say on a disputed block.
    pub(crate) fn voters(&self) -> Vec<u8> {
        let (members, dispute) = (self.members.borrow(), self.dispute.borrow());
        let is_involved = |child: &u8| dispute.involves(members.list[usize::from(*child)].uuid);
        let involved: Vec<_> = members.in_sync().filter(is_involved).collect();
        if involved.len() > 1 { involved } else { members.in_sync().collect() }
    }
}

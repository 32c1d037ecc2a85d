//! Finds the right version of each block in a window, and gives it to the legs that lack it.
//!
//! Reads that have failed, the resync and the scrub all decide here:
//! 1. a version that matches the block's sum is right;
//! 2. if none does, the block is lost, unless its region is `doubtful` and it was not lost before:
//!    then the sum is out of date;
//! 3. without a sum, the source is right where a write may have been cut short;
//! 4. anywhere else most of the legs must agree, or the user must name one.

use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Extent, Op, Status, join_all};
use vblk_sums::{BLOCK, Flag, UNKNOWN, sum_of};

use crate::Mirror;
use crate::format::DATA_OFFSET;

/// The longest window. Writes wait for this much to be verified, at most.
pub const CHUNK: u64 = 256 << 10;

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
    is_in_sync: bool,
    bytes: Vec<u8>,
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
    is_repaired: bool,
    /// An error if one of those is still in use.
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
    fn is_a_choice(self) -> bool {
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

    fn best(&self, index: usize) -> Option<&[u8]> {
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
    /// The first window of an extent of whole blocks. It lies in one region, and has one page of sums.
    pub(crate) fn first_window(&self, offset: u64, end: u64) -> Extent {
        let next = |unit: u64| (offset + 1).next_multiple_of(unit);
        let end = end.min(next(self.layout().region_size)).min(next(self.paging.span()));
        Extent { export: 0, offset, len: CHUNK.min(end - offset) }
    }

    /// Does `work` while no write to the window is in flight.
    pub(crate) async fn without_writes<T>(
        &self,
        window: Extent,
        work: impl AsyncFnOnce() -> Result<T, Status>,
    ) -> Result<T, Status> {
        let _held = self.window_lock.take(window.offset..window.end()).await;
        self.cx.revoke_writes(window).await?;
        work().await
    }

    /// `window` is from [`Self::first_window`].
    pub(crate) async fn verify(
        &self,
        window: Extent,
        purpose: Purpose<'_>,
    ) -> Result<Verdict, Status> {
        self.without_writes(window, async || {
            let covered = self.table.covered();
            let extends = matches!(purpose, Purpose::Resync { extends: true, .. })
                && (window.offset..window.end()).contains(&covered);
            let end_of_sums = if extends { window.end() } else { covered.min(window.end()) };
            let mut sums = vec![UNKNOWN; blocks_in(window.len)];
            if window.offset < covered {
                let slot = self.load(self.page_at(window.offset)).await?;
                let positions = self.table.positions(window.offset, covered - window.offset);
                sums.iter_mut()
                    .zip(positions)
                    .for_each(|(sum, at)| *sum = self.table.sum(slot, at));
            }
            let summed = blocks_in(end_of_sums.saturating_sub(window.offset));
            let mut verdict = self.examine_window(window, &sums, summed, purpose).await;
            self.put_right(&mut verdict, purpose).await?;
            if verdict.result.is_ok() {
                self.enter_sums(&verdict, summed, extends).await?;
            }
            Ok(verdict)
        })
        .await
    }

    /// Reads no more legs than it takes. The first `summed` blocks have a place for their sums.
    async fn examine_window(
        &self,
        window: Extent,
        sums: &[u32],
        summed: usize,
        purpose: Purpose<'_>,
    ) -> Verdict {
        let in_sync = self.legs_in_sync();
        let is_wanted = |child: &u8| match purpose {
            _ if *child == in_sync[0] => true,
            Purpose::Read(failed) => *child == failed,
            Purpose::Write => false,
            Purpose::Resync { targets, .. } => targets.contains(child),
            Purpose::Scrub { .. } => true,
        };
        let (wanted, others) = in_sync.iter().copied().partition(is_wanted);
        let mut catching_up: Vec<_> = self.members.borrow().live().collect();
        catching_up.retain(|child| !in_sync.contains(child));
        let (mut versions, mut findings) = (Vec::new(), Vec::new());
        for legs in [wanted, others, catching_up] {
            let read = |child| self.read_version(child, in_sync.contains(&child), window);
            versions.extend(join_all(legs.into_iter().map(read)).await);
            let judge = self.judge(window, &versions, purpose);
            findings = sums.iter().enumerate().map(|(index, sum)| judge(index, *sum)).collect();
            let has_all_in_sync = versions.len() >= in_sync.len();
            let is_settled = |(index, finding): (usize, &Finding)| match finding {
                Finding::Proven(_) => true,
                Finding::Chosen(_) => has_all_in_sync || index >= summed,
                Finding::Undecided(_) => has_all_in_sync,
                Finding::Trusted(_) | Finding::Lost(_) | Finding::Unreadable => false,
            };
            if findings.iter().enumerate().all(is_settled) {
                break;
            }
        }
        Verdict {
            window,
            versions,
            findings,
            may_differ: self.may_differ(self.layout().regions_of(window).start),
            failed: Vec::new(),
            is_repaired: false,
            result: Ok(()),
        }
    }

    async fn read_version(&self, child: u8, is_in_sync: bool, window: Extent) -> Version {
        let mut bytes = vec![0; blocks_in(window.len) * BLOCK];
        let at = DATA_OFFSET + window.offset;
        let is_whole = self.cx.read(child, at, &mut bytes).await.is_ok();
        let mut readable = Vec::new();
        for (block, at) in bytes.chunks_mut(BLOCK).zip((at..).step_by(BLOCK)) {
            readable.push(is_whole || self.cx.read(child, at, block).await.is_ok());
        }
        Version { child, is_in_sync, bytes, readable }
    }

    /// Returns the rule at the top of this file, which takes a block's number and its sum.
    fn judge<'a>(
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

    /// Writes what is right to the legs that lack it, and puts out those that do not take it.
    async fn put_right(&self, verdict: &mut Verdict, purpose: Purpose<'_>) -> Result<(), Status> {
        let (window, blocks) = (verdict.window, 0..verdict.findings.len());
        for (index, finding) in verdict.findings.iter().enumerate() {
            let offset = verdict.offset_of(index);
            match finding {
                Finding::Lost(_) => self.note_lost(offset),
                Finding::Undecided(_) if matches!(purpose, Purpose::Read(_)) => {
                    self.add_to_dispute(offset)
                }
                Finding::Proven(_) => _ = self.forget_lost(offset..offset + BLOCK_BYTES),
                _ => {}
            }
        }
        let mut repairs: Vec<(u8, Vec<bool>)> = Vec::new();
        for version in verdict.in_sync() {
            let wrong: Vec<_> = blocks.clone().map(|it| verdict.is_wrong(version, it)).collect();
            repairs.extend(wrong.contains(&true).then_some((version.child, wrong)));
        }
        let regions = self.layout().regions_of(window);
        match purpose {
            Purpose::Scrub { repair: false, .. } => return Ok(()),
            _ if self.geometry.read_only => {
                for (child, _) in repairs.iter().filter(|_| !verdict.may_differ) {
                    let (name, at) = (self.members.borrow().name_of(*child), window.offset);
                    log::warn!(
                        "leg {name} is wrong at byte {at} or just after; being read-only, it stays so"
                    );
                }
                return Ok(());
            }
            Purpose::Resync { targets, .. } => {
                let is_filled = |child: &&u8| !verdict.in_sync().any(|it| it.child == **child);
                let all = || blocks.clone().map(|it| verdict.best(it).is_some()).collect();
                repairs.extend(targets.iter().filter(is_filled).map(|child| (*child, all())));
            }
            // Such a choice changes the data, as a write does.
            Purpose::Scrub { .. } | Purpose::Write
                if verdict.findings.iter().any(|it| it.is_a_choice()) =>
            {
                self.set_intent(window).await?;
                let (members, mut state) = (self.members.borrow(), self.regions.borrow_mut());
                state.touched.insert_range(regions.clone());
                let behind =
                    members.live().chain(members.away()).filter(|it| !members.is_in_sync(*it));
                behind.for_each(|child| state.mark_lacking(child, regions.clone()));
            }
            _ => {}
        }
        if repairs.is_empty() {
            return Ok(());
        }
        self.confirm_tenure_if_due().await?;
        self.check_not_taken()?;
        let repair = async |(child, wrong): &(u8, Vec<bool>)| {
            (*child, Status::from(self.repair_leg(verdict, *child, wrong).await))
        };
        let mut failed = join_all(repairs.iter().map(repair)).await;
        failed.retain(|(_, status)| *status != Status::Ok);
        verdict.result = self.put_out_for(&failed, window).await;
        verdict.failed = failed;
        verdict.is_repaired = true;
        Ok(())
    }

    /// Puts out the legs that have failed to take a window, and sees that they get it on return.
    /// Fails if that would leave no leg in sync.
    pub(crate) async fn put_out_for(
        &self,
        failed: &[(u8, Status)],
        window: Extent,
    ) -> Result<(), Status> {
        if failed.is_empty() {
            return Ok(());
        }
        let status_of =
            |child| failed.iter().find(|(it, _)| *it == child).map_or(Status::Ok, |it| it.1);
        let results: Vec<_> = self.members.borrow().live().map(|it| (it, status_of(it))).collect();
        let result = self.weigh(results.into_iter());
        for (child, _) in failed.iter().filter(|(it, _)| !self.members.borrow().is_in_sync(*it)) {
            let (range, mut regions) =
                (self.layout().regions_of(window), self.regions.borrow_mut());
            regions.set_intent_only(range.clone());
            regions.mark_lacking(*child, range);
        }
        // Without that bit, the leg's fault is only found once more.
        let _ = self.write_bitmap().await;
        result
    }

    async fn repair_leg(&self, verdict: &Verdict, child: u8, wrong: &[bool]) -> Result<(), Status> {
        let window = verdict.window;
        self.write_blocks_to(child, verdict, wrong).await?;
        let Some(version) = verdict.in_sync().find(|it| it.child == child) else { return Ok(()) };
        let indices = || (0..wrong.len()).filter(|index| wrong[*index]);
        let first = verdict.offset_of(indices().next().unwrap_or(0));
        let bytes = indices().count() as u64 * BLOCK_BYTES;
        if indices().any(|index| !version.readable[index]) {
            self.cx.flush(child).await?;
            let again = self.read_version(child, true, window).await;
            indices().all(|it| !verdict.is_wrong(&again, it)).then_some(()).ok_or(Status::Io)?;
            self.note_healed(child, first, bytes, "could not read the data");
        } else if !verdict.may_differ {
            if indices().any(|index| matches!(verdict.findings[index], Finding::Proven(_))) {
                self.note_healed(child, first, bytes, "had wrong data");
            } else {
                let name = self.members.borrow().name_of(child);
                log::warn!(
                    "leg {name} differed at byte {first}, where no checksum decides, and has been overwritten"
                );
            }
        } else if child == self.members.borrow().source() {
            // After another power cut the sum may decide nothing, and the source's version would return.
            self.cx.flush(child).await?;
        }
        Ok(())
    }

    /// Zeros become holes, so that a sparse leg stays sparse whatever it is filled from.
    async fn write_blocks_to(
        &self,
        child: u8,
        verdict: &Verdict,
        due: &[bool],
    ) -> Result<(), Status> {
        let block = |index: usize| verdict.best(index).filter(|_| due[index]);
        let is_zeros = |index| block(index).map(|bytes| bytes == [0; BLOCK]);
        let kinds: Vec<_> = (0..due.len()).map(|index| (index, is_zeros(index))).collect();
        let write = async |run: &[(usize, Option<bool>)]| {
            let (offset, len) = (DATA_OFFSET + verdict.offset_of(run[0].0), run.len() * BLOCK);
            match run[0].1 {
                None => Ok(()),
                Some(true) => self.cx.request(Op::Unmap, child, offset, len as u64).await,
                Some(false) => {
                    let blocks: Vec<_> =
                        run.iter().filter_map(|(index, _)| block(*index)).collect();
                    self.cx.write(child, offset, &blocks.concat()).await
                }
            }
        };
        for run in kinds.chunk_by(|one, next| one.1 == next.1) {
            write(run).await?;
        }
        Ok(())
    }

    /// Gives sums to those of the first `summed` blocks that have been chosen without one.
    async fn enter_sums(
        &self,
        verdict: &Verdict,
        summed: usize,
        extends: bool,
    ) -> Result<(), Status> {
        let (window, covered) = (verdict.window, self.table.covered());
        let is_doubtful = self.regions.borrow().doubtful[self.layout().regions_of(window).start];
        let is_alike = |index| verdict.in_sync().all(|it| !verdict.is_wrong(it, index));
        let new_sum = |index: usize| match verdict.findings[index] {
            choice if choice.is_a_choice() && (verdict.is_repaired || is_alike(index)) => {
                verdict.best(index).map(sum_of)
            }
            Finding::Unreadable if is_doubtful => Some(UNKNOWN),
            _ => (verdict.offset_of(index) >= covered).then_some(UNKNOWN),
        };
        let sums: Vec<_> = (0..summed).map(new_sum).collect();
        if sums.iter().all(Option::is_none) {
            return Ok(());
        }
        let slot = self.load(self.page_at(window.offset)).await?;
        for (sum, at) in sums.into_iter().zip(self.table.positions(window.offset, window.len)) {
            sum.inspect(|sum| self.table.set_sum(slot, at, *sum));
        }
        self.table.set(slot, Flag::Unsaved);
        for index in
            (0..summed).filter(|index| matches!(verdict.findings[*index], Finding::Trusted(_)))
        {
            self.forget_lost(verdict.offset_of(index)..verdict.offset_of(index + 1));
        }
        if extends {
            self.table.set_covered(window.end());
        }
        Ok(())
    }
}

pub fn blocks_in(len: u64) -> usize {
    (len / BLOCK_BYTES) as usize
}

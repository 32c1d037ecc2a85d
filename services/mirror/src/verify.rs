//! Reads a window from as many legs as it takes to find the right version of each block, while writes
//! to it wait. `verdict.rs` decides, and `heal.rs` writes to the legs.

use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Extent, Status, join_all};
use vblk_sums::{BLOCK, Flag, UNKNOWN, sum_of};

use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::verdict::{Finding, Purpose, Verdict, Version};

/// The longest window. Writes wait for this much to be verified, at most.
pub const CHUNK: u64 = 256 << 10;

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
        // A leg that is put out during the reads takes its excuse for a difference along.
        let region = self.layout().regions_of(window).start;
        let had_an_excuse = self.may_differ(region);
        let is_wanted = |child: &u8| match purpose {
            _ if *child == in_sync[0] => true,
            Purpose::Read(failed) => *child == failed,
            Purpose::Write => false,
            Purpose::Resync { targets, .. } => targets.contains(child),
            Purpose::Scrub { .. } => true,
        };
        let (wanted, others) = in_sync.iter().copied().partition(is_wanted);
        let catching_up: Vec<_> = self.members.borrow().catching_up().collect();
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
            may_differ: had_an_excuse || self.may_differ(region),
            failed: Vec::new(),
            is_repaired: false,
            result: Ok(()),
        }
    }

    pub(crate) async fn read_version(
        &self,
        child: u8,
        is_in_sync: bool,
        window: Extent,
    ) -> Version {
        let mut bytes = vec![0; blocks_in(window.len) * BLOCK];
        let at = DATA_OFFSET + window.offset;
        let is_whole = self.cx.read(child, at, &mut bytes).await.is_ok();
        let mut readable = Vec::new();
        for (block, at) in bytes.chunks_mut(BLOCK).zip((at..).step_by(BLOCK)) {
            readable.push(is_whole || self.cx.read(child, at, block).await.is_ok());
        }
        Version { child, is_in_sync, bytes, readable }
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

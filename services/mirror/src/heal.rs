//! Gives the right version of a window's blocks to the legs that lack it.

use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Extent, Op, Status, join_all};
use vblk_sums::BLOCK;

use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::verdict::{Finding, Purpose, Verdict};

impl Mirror {
    /// Writes what is right to the legs that lack it, and puts out those that do not take it.
    pub(crate) async fn put_right(
        &self,
        verdict: &mut Verdict,
        purpose: Purpose<'_>,
    ) -> Result<(), Status> {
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
                let behind = members.catching_up().chain(members.away());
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
        let is_doubtful = window.offset < self.table.covered()
            && self.regions.borrow().doubtful[self.layout().regions_of(window).start];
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
        } else if is_doubtful || child == self.members.borrow().source() {
            // After another power cut the sum may decide otherwise, and the loser would return.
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
}

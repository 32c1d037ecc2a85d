//! The reads and queries that the router cannot finish alone.

use std::ops::Range;

use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Call, Extent, Leg, Legs, Op, Outcome, Reply, Status};
use vblk_sums::{BLOCK, ZEROS};

use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::verdict::Purpose;

/// A leg that fails more reads than this in one process's life is dying, and is put out.
const MAX_FAILED_READS: u32 = 20;
/// How much is skipped in one step if it has never been written.
const BLANK_STEP: u64 = 256 << 20;

impl Mirror {
    /// The source, and then the legs that reads may be spread over.
    fn legs_to_read(&self) -> Legs {
        let members = self.members.borrow();
        let is_far = |child: u8| self.briefing.reach(child).is_far;
        let legs = members.in_sync().filter(|child| is_far(members.source()) || !is_far(*child));
        legs.map(|child| Leg { child, offset: DATA_OFFSET }).collect()
    }

    /// Routes a read or a query that has found no lease, or no sums in the table.
    pub(crate) async fn read(&self, call: &Call) -> Result<Reply, Status> {
        let Extent { offset, .. } = call.extent;
        let has_sums = offset < self.table.covered();
        if has_sums
            && matches!(call.op, Op::Holes | Op::IsZero)
            && !self.has_blank_sums(call.extent).await
        {
            return self.answer_from_sums(call).await;
        }
        self.record_source().await?;
        while call.op == Op::Read && !self.has_sums_for(offset) {
            self.load(self.page_at(offset)).await?;
            self.record_source().await?;
        }
        let legs = self.legs_to_read();
        self.cx.lease_reads(self.layout().all(), legs);
        Ok(Reply::Route(legs.shifted(offset)))
    }

    /// A read can go on where the headers lack space, if they name its source.
    async fn record_source(&self) -> Result<(), Status> {
        let result = self.record().await;
        let members = self.members.borrow();
        match result {
            Err(status)
                if status.is_out_of_space() && members.recorded_source == Some(members.source) =>
            {
                Ok(())
            }
            result => result,
        }
    }

    /// Serves a read that has failed or was not verified, and heals the legs that are at fault.
    pub(crate) async fn read_again(&self, call: &Call, outcome: Outcome) -> Result<Reply, Status> {
        let (leg, _) = outcome.iter().next().ok_or(Status::Io)?;
        let blocks = call.extent.rounded_to(BLOCK_BYTES);
        let mut offset = blocks.offset;
        while offset < blocks.end() {
            let window = self.first_window(offset, blocks.end());
            let bytes = self.verify(window, Purpose::Read(leg)).await?.bytes().ok_or(Status::Io)?;
            let (start, end) =
                (offset.max(call.extent.offset), window.end().min(call.extent.end()));
            let [from, to] = [start, end].map(|it| usize::try_from(it - offset).unwrap_or(0));
            call.supply(start - call.extent.offset, &bytes[from..to]).await?;
            offset = window.end();
        }
        if !outcome.is_unverified() {
            self.count_failed_read(leg, blocks).await;
        }
        self.record_source().await?;
        Ok(Reply::Done(Status::Ok))
    }

    /// Precedes another try of a write of a part of a block, whose rest the router could not verify.
    pub(crate) async fn mend_for_write(&self, extent: Extent) -> Result<(), Status> {
        let blocks = extent.rounded_to(BLOCK_BYTES);
        if blocks.len == BLOCK_BYTES && blocks != extent {
            let verdict = self.verify(blocks, Purpose::Write).await?;
            verdict.result?;
            verdict.findings[0].right().ok_or(Status::Io)?;
        }
        Ok(())
    }

    async fn count_failed_read(&self, leg: u8, extent: Extent) {
        let count = self.members.borrow_mut().count_failed_read(leg);
        let name = self.members.borrow().name_of(leg);
        log::warn!(
            "leg {name} failed a read at byte {}, which has been served all the same",
            extent.offset
        );
        if self.geometry.read_only {
            let others = self.legs_in_sync().into_iter().map(|it| (it, Status::Ok));
            let _ = self.weigh(others.filter(|(it, _)| *it != leg).chain([(leg, Status::Io)]));
        } else if count > MAX_FAILED_READS {
            // The last leg in sync stays.
            let _ = self.put_out_for(&[(leg, Status::Io)], extent).await;
        }
    }

    /// A range counts as zeros if its sums say so and the source has a hole there. A hole alone may
    /// be a write that the leg has lost.
    async fn answer_from_sums(&self, call: &Call) -> Result<Reply, Status> {
        let (start, end) = (call.extent.offset, call.extent.end());
        let source = [self.members.borrow().source()];
        let is_hole = async |range: &Range<u64>| {
            self.is_hole_on(&source, DATA_OFFSET + range.start, range.end - range.start).await
        };
        if call.op == Op::IsZero && !is_hole(&(start..end)).await {
            return Err(Status::HasData);
        }
        let (mut offset, mut holes) = (start, Vec::<Range<u64>>::new());
        while offset < end {
            let (zeros, next) = self.zeros_from(offset, end, &source).await?;
            for run in zeros {
                if is_hole(&run).await {
                    match holes.last_mut() {
                        Some(last) if last.end == run.start => last.end = run.end,
                        _ => holes.push(run),
                    }
                }
            }
            offset = next;
        }
        if call.op == Op::IsZero {
            return Ok(Reply::Done(if holes.first() == Some(&(start..end)) {
                Status::Ok
            } else {
                Status::HasData
            }));
        }
        holes
            .into_iter()
            .for_each(|hole| call.note_hole(hole.start - start, hole.end - hole.start));
        Ok(Reply::Done(Status::Ok))
    }

    /// The runs that the sums give as zeros, from `offset` up to the place that it also returns.
    async fn zeros_from(
        &self,
        offset: u64,
        end: u64,
        source: &[u8],
    ) -> Result<(Vec<Range<u64>>, u64), Status> {
        let step = Extent { export: 0, offset, len: BLANK_STEP.min(end - offset) };
        if self.has_blank_sums(step).await
            && self.is_hole_on(source, DATA_OFFSET + offset, step.len).await
        {
            return Ok((std::iter::once(offset..step.end()).collect(), step.end()));
        }
        let page = self.extent_of_page(self.page_at(offset));
        let end = end.min(page.end());
        let sums = self.peek_at_page(self.page_at(offset)).await?;
        let blocks: Vec<_> = (page.offset..).step_by(BLOCK).zip(sums).collect();
        let runs = blocks.chunk_by(|one, next| (one.1 == ZEROS) == (next.1 == ZEROS));
        let zeros = runs
            .filter(|run| run[0].1 == ZEROS)
            .map(|run| offset.max(run[0].0)..end.min(run[0].0 + run.len() as u64 * BLOCK_BYTES));
        Ok((zeros.filter(|run| !run.is_empty()).collect(), end))
    }
}

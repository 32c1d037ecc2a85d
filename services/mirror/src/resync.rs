//! Copies the regions that legs lack, from the source and to those legs only, and takes a leg that
//! has caught up back in.

use std::time::Duration;

use vblk_function::{Extent, Leg, Op, Status};

use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::intent::QUIET;
use crate::members::KEPT_ALIKE;
use crate::progress::Progress;

/// Writes wait for the copy of this much, at most.
pub const CHUNK: u64 = 256 << 10;
const BLOCK: u16 = 4096;
/// After this many blocks of one region, the source is more likely gone than scratched.
const MOST_UNREADABLE: u32 = 64;
/// The pause before regions that were spoiled during one pass are copied in the next.
const BETWEEN_PASSES: Duration = Duration::from_secs(1);
/// How often a wait for a very low rate looks whether that has been changed.
const RATE_LOOKED_AT: Duration = Duration::from_secs(1);

impl Mirror {
    pub(crate) fn can_copy(&self) -> bool {
        let members = self.members.borrow();
        members.is_catching_up() || self.regions.borrow().lack_any(members.live())
    }

    /// Sleeps for good once no leg lacks anything, or nothing can be done about it.
    pub(crate) async fn keep_legs_in_sync(&self) {
        loop {
            self.note_if_alike();
            self.read_from_nearby().await;
            self.changed.until(|| !self.has_ended() && self.can_copy()).await;
            match self.resync().await {
                Ok(()) if self.can_copy() => self.cx.sleep(BETWEEN_PASSES).await,
                // Writes that wait for room on the source can now go to another leg.
                Ok(()) if self.trouble.get().is_out_of_space() => self.cx.announce_room(),
                Ok(()) => {}
                Err(status) => {
                    log::warn!("the resync is held up: {status}");
                    self.cx.sleep(QUIET).await;
                }
            }
        }
    }

    /// Makes a local leg the source, once that cannot change what is read.
    async fn read_from_nearby(&self) {
        let is_near = |child: &u8| !self.briefing.reach(*child).is_far;
        let (source, near) = {
            let members = self.members.borrow();
            (members.source(), members.in_sync().find(is_near))
        };
        let Some(near) = near.filter(|near| *near != source && self.is_alike_now()) else {
            return;
        };
        {
            let mut members = self.members.borrow_mut();
            members.source = near.into();
            members.changes += 1;
        }
        self.regions.borrow_mut().change_source(near);
        drop(self.cx.revoke(self.layout().all()));
        if let Err(status) = self.record().await {
            log::warn!("the headers could not be written: {status}");
        }
    }

    fn is_alike_now(&self) -> bool {
        let differs = self.regions.borrow().lack_any(self.members.borrow().in_sync());
        !differs && self.settling.get() == 0
    }

    pub(crate) fn note_if_alike(&self) {
        if self.is_alike_now() {
            self.cx.keep().store(KEPT_ALIKE, &1u8);
        }
    }

    async fn resync(&self) -> Result<(), Status> {
        self.announce_writes().await?;
        let lacked = self.regions.borrow().lacked_by(self.members.borrow().live());
        self.resyncing.set(Some(Progress::new(self.cx.now(), lacked.count_ones(..) as u64)));
        let mut result = Ok(());
        for region in lacked.ones() {
            let targets =
                self.regions.borrow_mut().begin_copy(region, self.members.borrow().live());
            if targets.is_empty() {
                continue;
            }
            if self.spare_disputed_legs(self.layout().extent_of(region..region + 1), &targets)? {
                return self.record().await;
            }
            match self.copy_region(region, &targets).await {
                Ok(()) => {
                    self.regions.borrow_mut().end_copy(region, &targets);
                    self.note_if_alike();
                    self.report();
                }
                // One unreadable region need not keep the rest from having two copies.
                Err(Status::Io) if self.can_go_on() => result = Err(Status::Io),
                Err(status) => return Err(status),
            }
        }
        result?;
        self.unreadable.set(None);
        self.promote().await
    }

    fn can_go_on(&self) -> bool {
        self.can_copy() && self.taken.get().is_none()
    }

    async fn copy_region(&self, region: usize, targets: &[u8]) -> Result<(), Status> {
        let whole = self.layout().extent_of(region..region + 1);
        let (mut offset, mut unreadable) = (whole.offset, 0);
        while offset < whole.end() && self.regions.borrow().is_copy_valid(region) {
            // Thin legs stay thin, and a region that is one hole goes in one step.
            let source = self.members.borrow().source();
            let rest = whole.end() - offset;
            let hole =
                self.cx.request(Op::IsZero, source, DATA_OFFSET + offset, rest).await.is_ok();
            let window = Extent { offset, len: if hole { rest } else { rest.min(CHUNK) }, ..whole };
            let copied = match self.copy_alone(window, targets).await {
                Err(Status::Io) if self.can_go_on() => {
                    self.copy_by_blocks(window, targets, &mut unreadable).await
                }
                result => result,
            }?;
            self.keep_to_rate(copied).await;
            offset = window.end();
        }
        if unreadable == 0 { Ok(()) } else { Err(Status::Io) }
    }

    pub(crate) async fn copy_alone(&self, window: Extent, targets: &[u8]) -> Result<u64, Status> {
        self.without_writes(window, async || self.copy_window(window, targets).await).await
    }

    /// Saves what can be read of a window, and counts the blocks that cannot.
    async fn copy_by_blocks(
        &self,
        window: Extent,
        targets: &[u8],
        unreadable: &mut u32,
    ) -> Result<u64, Status> {
        for offset in (window.offset..window.end()).step_by(BLOCK.into()) {
            let len = (window.end() - offset).min(BLOCK.into());
            match self.copy_alone(Extent { offset, len, ..window }, targets).await {
                Err(Status::Io) if self.can_go_on() && *unreadable < MOST_UNREADABLE => {
                    *unreadable += 1;
                    self.unreadable.set(Some(offset));
                    self.report();
                }
                result => drop(result?),
            }
        }
        Ok(window.len)
    }

    /// Waits for as long as the rate allows for `moved` bytes. A new rate shortens the wait.
    pub(crate) async fn keep_to_rate(&self, moved: u64) {
        let began = self.cx.now();
        while let Some(rate) = self.resync_rate.get() {
            let allowed = Duration::from_nanos(moved.saturating_mul(1_000_000_000) / rate.max(1));
            let left = (began + allowed).saturating_sub(self.cx.now());
            self.cx.sleep(left.min(RATE_LOOKED_AT)).await;
            if left <= RATE_LOOKED_AT {
                return;
            }
        }
    }

    /// Does `work` while no write to the window is in flight.
    pub(crate) async fn without_writes<T>(
        &self,
        window: Extent,
        work: impl AsyncFnOnce() -> Result<T, Status>,
    ) -> Result<T, Status> {
        let _held = self.copier.take().await;
        self.copying.set(Some(window));
        let result = async {
            self.cx.revoke_writes(window).await?;
            work().await
        }
        .await;
        self.copying.set(None);
        self.changed.notify();
        result
    }

    /// Returns how many bytes it moved.
    async fn copy_window(&self, window: Extent, targets: &[u8]) -> Result<u64, Status> {
        loop {
            self.record().await?;
            let (source, offset) = (self.members.borrow().source(), DATA_OFFSET + window.offset);
            let hole = self.cx.request(Op::IsZero, source, offset, window.len).await.is_ok();
            let others: Vec<_> =
                self.members.borrow().live().filter(|child| *child != source).collect();
            let mut results = vec![(source, Status::Ok)];
            for child in others {
                let (from, to) = (Leg { child: source, offset }, Leg { child, offset });
                let is_in_sync = self.members.borrow().is_in_sync(child);
                let is_disputed = self.dispute.borrow().overlaps(window.offset, window.len);
                let copied = if !targets.contains(&child) {
                    Ok(())
                } else if is_in_sync && is_disputed {
                    self.copy_differences(from, to, window.len).await
                } else if hole {
                    let unmap = self.cx.request(Op::Unmap, child, offset, window.len);
                    unmap.await.map_err(|status| (child, status))
                } else if is_in_sync {
                    self.copy_differences(from, to, window.len).await
                } else {
                    self.cx.copy(from, to, window.len).await
                };
                match copied {
                    Err((culprit, _)) if culprit == source => {
                        // The others have not failed, so one that is in sync can take over.
                        results[0].1 = Status::Io;
                        results.push((child, Status::Ok));
                    }
                    Err((_, status)) => {
                        self.regions
                            .borrow_mut()
                            .mark_lacking(child, self.layout().regions_of(window));
                        results.push((child, status));
                    }
                    Ok(()) => results.push((child, Status::Ok)),
                }
            }
            self.weigh(results.into_iter())?;
            if self.members.borrow().source() == source {
                self.record().await?;
                return Ok(if hole { 0 } else { window.len });
            }
        }
    }

    /// Writes only the blocks that differ. A leg that is in sync has nearly all of them already,
    /// and may have no space for the holes among them. It keeps those that are disputed.
    async fn copy_differences(&self, from: Leg, to: Leg, len: u64) -> Result<(), (u8, Status)> {
        for at in (0..len).step_by(CHUNK.try_into().unwrap_or(usize::MAX)) {
            let mut wanted = vec![0; (len - at).min(CHUNK).try_into().unwrap_or(0)];
            let mut held = wanted.clone();
            let read = self.cx.read(from.child, from.offset + at, &mut wanted).await;
            read.map_err(|status| (from.child, status))?;
            let is_readable = self.cx.read(to.child, to.offset + at, &mut held).await.is_ok();
            let blocks = wanted.chunks(BLOCK.into()).zip(held.chunks(BLOCK.into()));
            let offsets = (to.offset + at - DATA_OFFSET..).step_by(BLOCK.into());
            let is_due = |((one, other), offset)| {
                (!is_readable || one != other)
                    && !self.dispute.borrow().overlaps(offset, BLOCK.into())
            };
            let differs: Vec<_> = blocks.zip(offsets).map(is_due).collect();
            let mut start = 0;
            for run in differs.chunk_by(|one, next| one == next) {
                let end = wanted.len().min(start + run.len() * usize::from(BLOCK));
                if run[0] {
                    let offset = to.offset + at + start as u64;
                    let written = self.cx.write(to.child, offset, &wanted[start..end]).await;
                    written.map_err(|status| (to.child, status))?;
                }
                start = end;
            }
        }
        Ok(())
    }

    /// Takes the legs that have caught up back in.
    async fn promote(&self) -> Result<(), Status> {
        // A leg that is put out or comes back meanwhile has not had the bitmap and the flush.
        let changes = self.members.borrow().changes;
        let caught_up = || {
            let members = self.members.borrow();
            members.is_catching_up()
                && members.changes == changes
                && self.settling.get() == 0
                && !self.regions.borrow().lack_any(members.live())
        };
        if caught_up() {
            self.write_bitmap().await?;
            self.on_every_leg(async |child| self.cx.flush(child).await).await?;
        }
        if caught_up() {
            let mut members = self.members.borrow_mut();
            members.list.iter_mut().for_each(|member| member.promoted = member.child.is_ok());
            members.changes += 1;
        }
        self.record().await?;
        for member in &mut self.members.borrow_mut().list {
            member.in_sync |= std::mem::take(&mut member.promoted);
            member.was_full &= !member.in_sync;
        }
        self.update_notes().await;
        self.report();
        Ok(())
    }
}

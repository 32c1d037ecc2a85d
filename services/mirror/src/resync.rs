//! The work that nobody asks for: copying regions in which the legs may differ, taking a leg
//! that has caught up back in, and clearing the bits of regions that have gone quiet.

use std::time::Duration;

use vblk_function::{Extent, Leg, Op, Status};

use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::members::KEPT_ALIKE;
use crate::progress::Progress;

/// How long a region goes unwritten before its bit is cleared, and the pause after an error.
const QUIET: Duration = Duration::from_secs(5);
/// Writes wait for the copy of this much, at most.
pub const CHUNK: u64 = 256 << 10;
const BLOCK: u16 = 4096;
/// After this many blocks of one region, the source is more likely gone than scratched.
const MOST_UNREADABLE: u32 = 64;

impl Mirror {
    pub(crate) fn can_copy(&self) -> bool {
        let members = self.members.borrow();
        members.is_catching_up()
            || (members.live().count() > 1 && !self.regions.borrow().unsynced.is_clear())
    }

    /// Sleeps for good once all is clean, or nothing can be done about it.
    pub(crate) async fn look_after(&self) {
        loop {
            if self.members.borrow().list.len() == 1 {
                self.regions.borrow_mut().unsynced.clear();
                self.report();
            }
            self.note_if_alike();
            self.read_from_nearby().await;
            let can_clear =
                || self.members.borrow().is_whole() && !self.regions.borrow().intent.is_clear();
            self.changed.until(|| !self.stopping.get() && (self.can_copy() || can_clear())).await;
            if self.can_copy()
                && let Err(status) = self.resync().await
            {
                log::warn!("the resync is held up: {status}");
            }
            self.read_from_nearby().await;
            // Leased writes pass unseen, so take the leases away and see who comes back.
            self.regions.borrow_mut().touched.clear();
            let revoked = self.cx.revoke_writes(self.layout.all()).await;
            self.cx.sleep(QUIET).await;
            if let Err(status) = revoked.and(self.clear_idle_regions(false).await) {
                log::warn!("the bitmap could not be cleared: {status}");
            }
        }
    }

    /// Makes a local leg the source, once that cannot change what is read.
    async fn read_from_nearby(&self) {
        let is_near = |child: &u8| self.far.get(usize::from(*child)) != Some(&true);
        let (source, near) = {
            let members = self.members.borrow();
            (members.source(), members.in_sync().find(is_near))
        };
        let Some(near) =
            near.filter(|near| *near != source && self.regions.borrow().unsynced.is_clear())
        else {
            return;
        };
        {
            let mut members = self.members.borrow_mut();
            members.source = near.into();
            members.changes += 1;
        }
        drop(self.cx.revoke(self.layout.all()));
        if let Err(status) = self.record().await {
            log::warn!("the headers could not be written: {status}");
        }
    }

    fn note_if_alike(&self) {
        if self.regions.borrow().unsynced.is_clear() {
            self.cx.keep().store(KEPT_ALIKE, &1u8);
        }
    }

    async fn resync(&self) -> Result<(), Status> {
        self.announce_writes().await?;
        let unsynced = self.regions.borrow().unsynced.clone();
        self.resyncing.set(Some(Progress::new(self.cx.now(), unsynced.count_ones(..) as u64)));
        let mut result = Ok(());
        for region in unsynced.ones() {
            let spoiled = self.regions.borrow().spoiled;
            match self.copy_region(region).await {
                Ok(()) if self.regions.borrow().spoiled == spoiled => {
                    self.regions.borrow_mut().unsynced.remove(region);
                    self.report();
                }
                Ok(()) => {}
                // One unreadable region need not keep the rest from having two copies.
                Err(Status::Io) if self.can_copy() => result = Err(Status::Io),
                Err(status) => return Err(status),
            }
        }
        result?;
        self.unreadable.set(None);
        self.note_if_alike();
        self.promote().await
    }

    async fn copy_region(&self, region: usize) -> Result<(), Status> {
        let whole = self.layout.extent_of(region..region + 1);
        let (mut offset, mut unreadable) = (whole.offset, 0);
        while offset < whole.end() {
            // Thin legs stay thin, and a region that is one hole goes in one step.
            let source = self.members.borrow().source();
            let rest = whole.end() - offset;
            let hole =
                self.cx.request(Op::IsZero, source, DATA_OFFSET + offset, rest).await.is_ok();
            let window = Extent { offset, len: if hole { rest } else { rest.min(CHUNK) }, ..whole };
            let copied = match self.copy_alone(window).await {
                Err(Status::Io) if self.can_copy() => {
                    self.copy_by_blocks(window, &mut unreadable).await
                }
                result => result,
            }?;
            self.keep_to_rate(copied).await;
            offset = window.end();
        }
        if unreadable == 0 { Ok(()) } else { Err(Status::Io) }
    }

    async fn copy_alone(&self, window: Extent) -> Result<u64, Status> {
        self.without_writes(window, async || self.copy_window(window).await).await
    }

    /// Saves what can be read of a window, and counts the blocks that cannot.
    async fn copy_by_blocks(&self, window: Extent, unreadable: &mut u32) -> Result<u64, Status> {
        for offset in (window.offset..window.end()).step_by(BLOCK.into()) {
            let len = (window.end() - offset).min(BLOCK.into());
            match self.copy_alone(Extent { offset, len, ..window }).await {
                Err(Status::Io) if self.can_copy() && *unreadable < MOST_UNREADABLE => {
                    *unreadable += 1;
                    self.unreadable.set(Some(offset));
                    self.report();
                }
                result => drop(result?),
            }
        }
        Ok(window.len)
    }

    pub(crate) async fn keep_to_rate(&self, moved: u64) {
        if let Some(rate) = self.resync_rate {
            self.cx
                .sleep(Duration::from_nanos(moved.saturating_mul(1_000_000_000) / rate.max(1)))
                .await;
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
    async fn copy_window(&self, window: Extent) -> Result<u64, Status> {
        loop {
            self.record().await?;
            let (source, offset) = (self.members.borrow().source(), DATA_OFFSET + window.offset);
            let hole = self.cx.request(Op::IsZero, source, offset, window.len).await.is_ok();
            let targets: Vec<_> =
                self.members.borrow().live().filter(|child| *child != source).collect();
            let mut results = vec![(source, Status::Ok)];
            for child in targets {
                let copied = match hole {
                    true => self
                        .cx
                        .request(Op::Unmap, child, offset, window.len)
                        .await
                        .map_err(|e| (child, e)),
                    false => {
                        self.cx
                            .copy(Leg { child: source, offset }, Leg { child, offset }, window.len)
                            .await
                    }
                };
                match copied {
                    Err((culprit, _)) if culprit == source => {
                        // The others have not failed, so one that is in sync can take over.
                        results[0].1 = Status::Io;
                        results.push((child, Status::Ok));
                    }
                    _ => results.push((child, copied.map_err(|(_, status)| status).into())),
                }
            }
            self.weigh(results.into_iter())?;
            if self.members.borrow().source() == source {
                self.record().await?;
                return Ok(if hole { 0 } else { window.len });
            }
        }
    }

    /// Takes the legs that have caught up back in.
    async fn promote(&self) -> Result<(), Status> {
        let caught_up =
            || self.members.borrow().is_catching_up() && self.regions.borrow().unsynced.is_clear();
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
        }
        self.report();
        Ok(())
    }
}

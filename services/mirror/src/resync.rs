//! The work in the background: copies the regions that legs lack, to those legs only, brings the sums
//! up to date after a power cut, computes those that are missing, and takes a leg that has caught up
//! back in.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use vblk_function::{Extent, Op, Status, join_all};

use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::intent::QUIET;
use crate::members::KEPT_ALIKE;
use crate::progress::Progress;
use crate::verdict::{Finding, Purpose, Verdict};

/// After this many blocks of one region, the source is more likely gone than scratched.
const MOST_UNREADABLE: usize = 64;
/// How many windows are copied side by side.
const WINDOWS_AT_ONCE: usize = 8;
/// The pause before regions that were spoiled during one pass are copied in the next.
const BETWEEN_PASSES: Duration = Duration::from_secs(1);
/// How often a wait for a very low rate looks whether that has been changed.
const RATE_LOOKED_AT: Duration = Duration::from_secs(1);

impl Mirror {
    /// The regions that the resync has yet to go over.
    pub(crate) fn due_regions(&self) -> FixedBitSet {
        let regions = self.regions.borrow();
        let mut due = regions.lacked_by(self.members.borrow().live());
        due.union_with(&regions.doubtful);
        if self.can_extend() {
            let (offset, size) = (self.table.covered(), self.size_in_headers.get());
            due.insert_range(self.layout().regions_of(Extent {
                export: 0,
                offset,
                len: size - offset,
            }));
        }
        due
    }

    /// Sums are computed only with every leg at hand, as any of them may have the sound copy.
    fn can_extend(&self) -> bool {
        self.sums_at.get().is_some()
            && self.table.covered() < self.size_in_headers.get()
            && self.members.borrow().is_whole()
    }

    pub(crate) fn can_copy(&self) -> bool {
        let (members, regions) = (self.members.borrow(), self.regions.borrow());
        members.is_catching_up()
            || regions.lack_any(members.live())
            || !regions.doubtful.is_clear()
            || self.can_extend()
            || self.table.covered() > self.covered_in_headers.get()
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
        self.cx.drop_leases(self.layout().all());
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
        let due = self.due_regions();
        self.resyncing.set(Some(Progress::new(self.cx.now(), due.count_ones(..) as u64)));
        let (mut result, mut saved_at) = (Ok(()), self.cx.now());
        for region in due.ones() {
            if self.has_ended() {
                return Ok(());
            }
            let targets =
                self.regions.borrow_mut().begin_copy(region, self.members.borrow().live());
            if self.spare_disputed_legs(self.layout().extent_of(region..region + 1), &targets)? {
                return self.record().await;
            }
            match self.copy_region(region, &targets).await {
                Ok(()) => {
                    self.regions.borrow_mut().end_copy(region, &targets);
                    self.note_if_alike();
                    self.note_if_current();
                    self.report();
                }
                // One unreadable region need not keep the rest from having two copies.
                Err(Status::Io) if self.can_go_on() => result = Err(Status::Io),
                Err(status) => return Err(status),
            }
            if self.cx.now() >= saved_at + QUIET {
                self.save_progress().await?;
                saved_at = self.cx.now();
            }
        }
        if result.is_err() || self.table.covered() > self.covered_in_headers.get() {
            self.save_progress().await?;
        }
        result?;
        self.unreadable.set(None);
        self.promote().await
    }

    fn can_go_on(&self) -> bool {
        self.can_copy() && self.taken.get().is_none()
    }

    /// Has the headers say how far the sums reach, and how far each leg has been filled.
    pub(crate) async fn save_progress(&self) -> Result<(), Status> {
        let (covered, lapses) = (self.table.covered(), self.members.borrow().lapses);
        let mut newly_covered = FixedBitSet::with_capacity(self.layout().regions());
        newly_covered.insert_range(self.newly_covered());
        let behind: Vec<_> = self.members.borrow().catching_up().collect();
        if behind.is_empty() && newly_covered.is_clear() {
            return Ok(());
        }
        let filled: Vec<_> =
            behind.iter().map(|it| self.regions.borrow_mut().claim_filled(*it)).collect();
        if !self.save_sums_of(&newly_covered).await?.is_clear() {
            return Err(Status::Full);
        }
        self.on_every_leg(async |child| self.cx.flush(child).await).await?;
        // It has what a leg that is out has missed of those sums.
        self.write_bitmap().await?;
        {
            let mut members = self.members.borrow_mut();
            if members.lapses == lapses {
                for (child, filled) in behind.into_iter().zip(filled) {
                    members.list[usize::from(child)].filled = filled;
                }
            }
            members.changes += 1;
        }
        self.covered_in_headers.update(|old| old.max(covered));
        self.record().await
    }

    async fn copy_region(&self, region: usize, targets: &[u8]) -> Result<(), Status> {
        let whole = self.layout().extent_of(region..region + 1);
        let is_due = !targets.is_empty() || self.regions.borrow().doubtful[region];
        let mut offset = if is_due { whole.offset } else { self.table.covered().max(whole.offset) };
        if (is_due || self.extends(whole, targets)) && self.skip_untouched(whole, targets).await? {
            return Ok(());
        }
        let mut unreadable = 0;
        while offset < whole.end() && self.regions.borrow().is_copy_valid(region) {
            let first = self.first_window(offset, whole.end());
            let extends = self.extends(first, targets);
            if !is_due && !extends {
                break;
            }
            self.record().await?;
            let windows = self.windows_from(first, whole.end());
            let purpose = Purpose::Resync { targets, extends };
            let mut moved = 0;
            for verdict in join_all(windows.map(|window| self.verify(window, purpose))).await {
                let verdict = verdict?;
                verdict.result?;
                unreadable += self.note_findings(&verdict, targets, extends);
                offset = verdict.window.end();
                moved += if verdict.has_data() { verdict.window.len } else { 0 };
            }
            if unreadable >= MOST_UNREADABLE {
                break;
            }
            if offset == whole.end() || offset.is_multiple_of(self.paging.span()) {
                self.copy_sums(Extent { len: offset - first.offset, ..first }, targets).await?;
            }
            self.record().await?;
            if moved > 0 {
                self.keep_to_rate(moved).await;
            }
        }
        if unreadable == 0 { Ok(()) } else { Err(Status::Io) }
    }

    /// The windows that are copied together with `first`. They have one page of sums. Sums grow in
    /// order, and a rate is kept to in small steps, so either takes one window at a time.
    fn windows_from(&self, first: Extent, end: u64) -> impl Iterator<Item = Extent> {
        let end = end.min((first.offset + 1).next_multiple_of(self.paging.span()));
        let is_serial = self.can_extend() || self.settings.get().resync_rate.is_some();
        let next = move |it: &Extent| (it.end() < end).then(|| self.first_window(it.end(), end));
        std::iter::successors(Some(first), next).take(if is_serial { 1 } else { WINDOWS_AT_ONCE })
    }

    /// Notes the blocks of a window that could not be copied or decided. Returns how many of them
    /// were unreadable.
    fn note_findings(&self, verdict: &Verdict, targets: &[u8], extends: bool) -> usize {
        let mut unreadable = 0;
        for (index, finding) in verdict.findings.iter().enumerate() {
            match finding {
                Finding::Unreadable if !targets.is_empty() => {
                    unreadable += 1;
                    self.unreadable.set(Some(verdict.offset_of(index)));
                    self.report();
                }
                Finding::Undecided(_) if extends => self.add_to_dispute(verdict.offset_of(index)),
                _ => {}
            }
        }
        unreadable
    }

    /// Whether the sums are to grow over this extent now. A leg that is catching up has no say on
    /// them, so it must be one that is overwritten anyway.
    fn extends(&self, extent: Extent, targets: &[u8]) -> bool {
        self.can_extend()
            && (extent.offset..extent.end()).contains(&self.table.covered())
            && extent.end() <= self.size_in_headers.get()
            && self.members.borrow().catching_up().all(|child| targets.contains(&child))
    }

    /// Gives the targets the page of sums that this window has.
    async fn copy_sums(&self, window: Extent, targets: &[u8]) -> Result<(), Status> {
        let page = self.page_at(window.offset);
        if self.extent_of_page(page).offset < self.table.covered() {
            for &child in targets {
                let status = self.copy_page_to(child, page).await?;
                self.put_out_if(child, status, window).await?;
            }
        }
        Ok(())
    }

    async fn put_out_if(&self, child: u8, status: Status, window: Extent) -> Result<(), Status> {
        match status {
            Status::Ok => Ok(()),
            _ => self.put_out_for(&[(child, status)], window).await,
        }
    }

    /// Does a region in one step if it has never been written. Returns whether that was so.
    async fn skip_untouched(&self, region: Extent, targets: &[u8]) -> Result<bool, Status> {
        let in_sync = self.legs_in_sync();
        if !self.is_untouched(region, &in_sync).await {
            return Ok(false);
        }
        self.without_writes(region, async || {
            self.record().await?;
            let extends = self.extends(region, targets);
            if in_sync != self.legs_in_sync() || !self.is_untouched(region, &in_sync).await {
                return Ok(false);
            }
            for &child in targets.iter().filter(|child| !in_sync.contains(child)) {
                let Ok(status) = self.blank_sums_on(child, region).await else { return Ok(false) };
                let unmap =
                    self.cx.request(Op::Unmap, child, DATA_OFFSET + region.offset, region.len);
                self.put_out_if(child, status.and(unmap.await.into()), region).await?;
            }
            if extends && self.extends(region, targets) {
                self.table.set_covered(region.end());
            }
            self.record().await.map(|()| true)
        })
        .await
    }

    /// Waits for as long as the rate allows for `moved` bytes. A new rate shortens the wait.
    pub(crate) async fn keep_to_rate(&self, moved: u64) {
        let began = self.cx.now();
        while let Some(rate) = self.settings.get().resync_rate {
            let allowed = Duration::from_nanos(moved.saturating_mul(1_000_000_000) / rate.max(1));
            let left = (began + allowed).saturating_sub(self.cx.now());
            self.cx.sleep(left.min(RATE_LOOKED_AT)).await;
            if left <= RATE_LOOKED_AT {
                return;
            }
        }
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
        let was_catching_up = caught_up();
        if was_catching_up {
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
            member.was_slow &= !member.in_sync;
        }
        if was_catching_up {
            // Reads may now spread over more legs.
            self.cx.drop_leases(self.layout().all());
        }
        self.update_notes().await;
        self.report();
        Ok(())
    }
}

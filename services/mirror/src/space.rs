//! Legs that run out of space.
//!
//! A full leg is put out if a leg that is in sync took the write, and is tried again by a timer
//! that runs only while something is full. If none took it, the status goes up and the write waits
//! above; the legs are first made alike again, as each may hold a different part of it.

use std::time::Duration;

use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Extent, Status};

use crate::Mirror;
use crate::members::KEPT_ALIKE;
use crate::verdict::{Finding, Purpose};

/// The pause before a full leg is tried again doubles from the first to the last.
const RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];
/// Writes that wait for space are sent again more often than this.
const STILL_WAITING: Duration = Duration::from_secs(5);
/// A longer write that has failed is left to the resync.
const MAX_SETTLED: u64 = 32 << 20;

impl Mirror {
    /// Follows a write that no leg in sync has taken. It marks the legs as different before its
    /// first `await`, and they stay marked unless it makes them alike.
    pub(crate) async fn settle_failed_write(&self, extent: Extent, status: Status) {
        self.cx.keep().store(KEPT_ALIKE, &0u8);
        self.forget_sums(extent);
        if !status.is_out_of_space() || extent.len > MAX_SETTLED {
            self.mark_unsynced(extent);
        } else {
            // Such a write comes again and again, so it must not cost a resync of its regions.
            self.settling.update(|count| count + 1);
            if self.copy_to_all(extent.rounded_to(BLOCK_BYTES)).await.is_err() {
                self.mark_unsynced(extent);
            }
            let (members, mut regions) = (self.members.borrow(), self.regions.borrow_mut());
            regions.touched.insert_range(self.layout().regions_of(extent));
            // One of these may have been put out on the way.
            for child in members.catching_up().chain(members.away()) {
                regions.mark_lacking(child, self.layout().regions_of(extent));
            }
            self.settling.update(|count| count - 1);
        }
        self.note_if_alike();
        self.report();
    }

    async fn copy_to_all(&self, extent: Extent) -> Result<(), Status> {
        let mut offset = extent.offset;
        while offset < extent.end() {
            let (window, targets) = (self.first_window(offset, extent.end()), &self.legs_in_sync());
            self.record().await?;
            let verdict = self.verify(window, Purpose::Resync { targets, extends: false }).await?;
            verdict.result?;
            (!verdict.findings.contains(&Finding::Unreadable)).then_some(()).ok_or(Status::Io)?;
            offset = window.end();
        }
        self.record().await
    }

    fn lacks_space(&self) -> bool {
        self.trouble.get().is_out_of_space()
            || self.record_is_stuck.get()
            || self.members.borrow().list.iter().any(|member| member.was_full)
    }

    pub(crate) async fn wait_for_space(&self) {
        loop {
            self.changed.until(|| self.lacks_space()).await;
            let mut pause = RETRY[0];
            while self.lacks_space() {
                self.cx.sleep(pause).await;
                pause = (2 * pause).min(RETRY[1]);
                if self.has_ended() {
                    return;
                }
                self.try_again().await;
            }
        }
    }

    async fn try_again(&self) {
        if self.trouble.get().is_out_of_space() {
            // The clients' writes get new room before a leg that is out does.
            if self.cx.now() < self.troubled_at.get() + STILL_WAITING {
                return;
            }
            self.trouble.set(Status::Ok);
        }
        let full: Vec<_> = self.members.borrow().full().collect();
        self.take_back(&full).await;
    }
}

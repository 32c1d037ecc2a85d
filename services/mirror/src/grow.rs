//! Grows a mirror whose legs have grown, at its start or while it runs, and gives sums to one that
//! has had no room for them.
//!
//! The sums follow the data, so they move first. Their new place never overlaps the old, and the
//! headers name it only when it is complete. The legs may differ in what they have gained. So the
//! bitmap says that before any header has the new size, and every header has the new size before it
//! is served.

use anyhow::{Context as _, ensure};
use vblk_function::control::Child;
use vblk_function::{Extent, Leg, Op, Status};

use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::verify::CHUNK;

/// How many bytes of data and sums a child could hold as a leg.
fn room_on(child: &Child) -> u64 {
    let writable = child.geometry.as_ref().ok().filter(|it| !it.read_only);
    writable.map_or(0, |it| it.size.saturating_sub(DATA_OFFSET))
}

impl Mirror {
    /// Takes on the room that all of `children` have, and returns whether that is more than it had.
    /// The caller records the headers before it serves the new size.
    pub(crate) async fn grow_on(&self, children: &[Child]) -> anyhow::Result<bool> {
        let old_size = self.size_in_headers.get();
        let room = children.iter().map(room_on).min().unwrap_or(0);
        let fits = self.paging.size_within(room).min(self.layout().largest_size());
        // A leg that is out has to fit when it returns.
        if fits < old_size || !self.members.borrow().is_whole() {
            return Ok(false);
        }
        let (had_sums, wanted) = (self.sums_at.get().is_some(), DATA_OFFSET + fits);
        match self.sums_at.get() {
            None => {
                self.sums_at.set(Some(wanted));
                self.members.borrow_mut().changes += 1;
            }
            Some(at) if wanted >= at + self.paging.bytes_for(at - DATA_OFFSET) => {
                self.move_sums(at, wanted).await.context("its checksums cannot be moved")?;
            }
            Some(_) => {}
        }
        let size = self.sums_at.get().map_or(0, |at| at - DATA_OFFSET);
        if size > old_size {
            self.leave_old_place().await.context("the headers cannot be written")?;
            self.extend_to(size, had_sums).await?;
        }
        Ok(size > old_size)
    }

    /// Pages are written to both places meanwhile, and until [`Self::leave_old_place`].
    async fn move_sums(&self, from: u64, to: u64) -> anyhow::Result<()> {
        self.leave_old_place().await?;
        let (lapses, legs) =
            (self.members.borrow().lapses, self.members.borrow().live().collect::<Vec<_>>());
        self.second_sums_at.set(Some(to));
        let copy = async {
            for &child in &legs {
                self.copy_sums_on(child, from, to).await?;
                self.cx.flush(child).await?;
            }
            let members = self.members.borrow();
            ensure!(members.lapses == lapses && members.is_whole(), "a leg has failed meanwhile");
            Ok(())
        };
        copy.await.inspect_err(|_| self.second_sums_at.set(None))?;
        self.sums_at.set(Some(to));
        self.second_sums_at.set(Some(from));
        self.members.borrow_mut().changes += 1;
        Ok(())
    }

    async fn copy_sums_on(&self, child: u8, from: u64, to: u64) -> Result<(), Status> {
        let (mut done, all) = (0, self.paging.bytes_for(from - DATA_OFFSET));
        while done < all {
            let _held = self.lock_all_pages().await;
            self.confirm_tenure_if_due().await?;
            let (rest, chunk) = (all - done, CHUNK.min(all - done));
            let len = if self.is_hole_on(&[child], from + done, rest).await { rest } else { chunk };
            if len > chunk || self.is_hole_on(&[child], from + done, len).await {
                self.cx.request(Op::Unmap, child, to + done, len).await?;
            } else {
                let [from, to] = [from, to].map(|area| Leg { child, offset: area + done });
                self.cx.copy(from, to, len).await.map_err(|(_, status)| status)?;
            }
            done += len;
        }
        Ok(())
    }

    /// Returns when the headers name the place of the sums, and nothing uses any other.
    async fn leave_old_place(&self) -> Result<(), Status> {
        self.record().await?;
        let _held = self.lock_all_pages().await;
        self.second_sums_at.set(None);
        Ok(())
    }

    async fn extend_to(&self, size: u64, had_sums: bool) -> anyhow::Result<()> {
        let old_size = self.size_in_headers.get();
        let tail = Extent { export: 0, offset: old_size, len: size - old_size };
        let legs: Vec<_> = self.members.borrow().live().collect();
        let (old_sums, new_sums) = (self.paging.bytes_for(old_size), self.paging.bytes_for(size));
        for child in legs.iter().filter(|_| had_sums) {
            // If the old sums stay, the tail is only not known to be zeros.
            let _ = self
                .cx
                .request(Op::Unmap, *child, DATA_OFFSET + old_size, old_sums.min(tail.len))
                .await;
        }
        let is_zeros = self.is_hole_on(&legs, DATA_OFFSET + old_size, tail.len).await;
        let added_at = DATA_OFFSET + size + old_sums;
        let has_sums = is_zeros && self.is_hole_on(&legs, added_at, new_sums - old_sums).await;
        let grown = self.layout().grown_to(size);
        self.layout.set(grown);
        self.regions.borrow_mut().grow(&grown);
        if !is_zeros {
            self.mark_unsynced(tail);
        }
        let lapses = self.members.borrow().lapses;
        // A tail that counts as zeros must not get the old sums back in a power cut.
        let flush = async |child| self.cx.flush(child).await;
        self.on_every_leg(flush).await.context("the legs cannot be flushed")?;
        self.write_bitmap().await.context("the bitmap cannot be written")?;
        let members = &mut *self.members.borrow_mut();
        ensure!(
            members.lapses == lapses && members.live().eq(legs) && members.is_whole(),
            "a leg has failed meanwhile"
        );
        self.size_in_headers.set(size);
        if has_sums && self.covered_in_headers.get() == old_size {
            self.covered_in_headers.set(size);
            self.table.set_covered(size);
        }
        members.changes += 1;
        Ok(())
    }
}

//! Grows a mirror whose legs have grown, at its start or while it runs.
//!
//! The legs may differ in what they have gained. So the bitmap says that before any header has the
//! new size, and every header has the new size before it is served.

use anyhow::Context as _;
use vblk_function::control::Child;
use vblk_function::{Extent, Op};

use crate::Mirror;
use crate::format::DATA_OFFSET;

/// How many bytes of data a child could hold as a leg.
fn room_on(child: &Child) -> u64 {
    let writable = child.geometry.as_ref().ok().filter(|it| !it.read_only);
    writable.map_or(0, |it| it.size.saturating_sub(DATA_OFFSET))
}

impl Mirror {
    /// Takes on the room that all of `children` have, and returns whether that is more than it had.
    /// The caller records the headers before it serves the new size.
    pub(crate) async fn grow_on(&self, children: &[Child]) -> anyhow::Result<bool> {
        let old_size = self.size_in_headers.get();
        let grown = self.layout().grown_to(children.iter().map(room_on).min().unwrap_or(0));
        // A leg that is out has to fit when it returns.
        if grown.size == old_size || !self.members.borrow().is_whole() {
            return Ok(false);
        }
        let tail = Extent { export: 0, offset: old_size, len: grown.size - old_size };
        let mut is_zeros = true;
        for (child, _) in (0..).zip(children) {
            let query = self.cx.request(Op::IsZero, child, DATA_OFFSET + tail.offset, tail.len);
            is_zeros &= query.await.is_ok();
        }
        self.layout.set(grown);
        self.regions.borrow_mut().grow(&grown);
        if !is_zeros {
            self.mark_unsynced(tail);
        }
        self.write_bitmap().await.context("the bitmap cannot be written")?;
        self.size_in_headers.set(grown.size);
        self.members.borrow_mut().changes += 1;
        Ok(true)
    }
}

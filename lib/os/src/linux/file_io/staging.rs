//! Writes to windows.
//!
//! A plain copy would be quicker, but a kill could stop it in the middle of a sector. The kernel's
//! never stops there. So the data is read from a file: its own, or one that gathers small writes.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use crate::{Slice, shm};

/// For a longer write, the second copy costs more than it saves.
pub(super) const LONGEST: u64 = 16 << 10;
/// Little enough to stay in the CPU's cache.
const BYTES: usize = 128 << 10;

/// Reads a byte in each 64 KiB: a fault on reading maps that much, and one on writing a page.
#[inline]
fn touch(target: &Slice) {
    for at in (0..target.len()).step_by(64 << 10).chain(target.len().checked_sub(1)) {
        std::hint::black_box(target.load::<u8>(at));
    }
}

/// Fills `target` from a file in which the data starts at a sector. Returns whether it has.
pub(super) fn write_from((file, offset): (BorrowedFd, u64), target: &Slice) -> bool {
    touch(target);
    let (file, start, len) = (file.as_raw_fd(), target.as_ptr().cast(), target.len());
    // SAFETY: `target` keeps its range mapped, and no reference to such memory exists.
    let moved = unsafe { libc::pread(file, start, len, offset.cast_signed()) };
    usize::try_from(moved) == Ok(len)
}

pub(super) struct Staging {
    file: OwnedFd,
    memory: Slice,
    used: usize,
    /// Keeps the memory behind `vectors` mapped.
    targets: Vec<Slice>,
    vectors: Vec<libc::iovec>,
}

impl Staging {
    pub fn new() -> io::Result<Self> {
        let file = shm::create("vblk-staging", BYTES)?;
        let memory = shm::map(&file)?;
        Ok(Self { file, memory, used: 0, targets: Vec::new(), vectors: Vec::new() })
    }

    pub fn is_full(&self) -> bool {
        self.used as u64 + LONGEST > BYTES as u64
    }

    /// `data` is as long as `target`.
    #[inline]
    pub fn add(&mut self, target: Slice, data: &[Slice]) {
        touch(&target);
        for slice in data {
            self.memory.copy_from(self.used, slice);
            self.used += slice.len();
        }
        self.vectors.push(libc::iovec { iov_base: target.as_ptr().cast(), iov_len: target.len() });
        self.targets.push(target);
    }

    /// Returns whether all that was added has been written.
    pub fn write(&mut self) -> bool {
        let (file, count) = (self.file.as_raw_fd(), self.vectors.len().try_into().unwrap_or(0));
        // SAFETY: every vector lies in a mapping that `targets` keeps alive, and no reference to
        // such memory exists for the kernel's writes to disturb.
        let moved = unsafe { libc::preadv(file, self.vectors.as_ptr(), count, 0) };
        self.vectors.clear();
        self.targets.clear();
        usize::try_from(moved) == Ok(std::mem::take(&mut self.used))
    }
}

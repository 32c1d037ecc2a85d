//! One request to a file, by plain reads and writes that are waited for. Any file takes these.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use vblk_ring::Op;

use crate::Slice;

const ZEROS_BYTES: usize = 128 << 10;

pub fn transfer(
    file: BorrowedFd,
    op: Op,
    range: Range<u64>,
    mut data: impl Iterator<Item = Slice>,
) -> io::Result<()> {
    match op {
        Op::Read | Op::Write => {
            data.try_fold(range.start, |offset, slice| move_all(file, op, offset, slice)).map(drop)
        }
        Op::Zero | Op::Unmap => {
            let zeros = Slice::anonymous(ZEROS_BYTES)?;
            range.clone().step_by(ZEROS_BYTES).try_for_each(|offset| {
                let len = usize::try_from(range.end - offset).unwrap_or(usize::MAX);
                move_all(file, Op::Write, offset, zeros.slice(0, len.min(ZEROS_BYTES))).map(drop)
            })
        }
        Op::Flush => Ok(rustix::fs::fsync(file)?),
        Op::Discard => Ok(()),
        Op::Holes | Op::IsBlank | Op::IsZero => Err(ErrorKind::InvalidInput.into()),
    }
}

/// Returns the offset that follows.
fn move_all(file: BorrowedFd, op: Op, mut offset: u64, mut slice: Slice) -> io::Result<u64> {
    while !slice.is_empty() {
        let (file, start, at) = (file.as_raw_fd(), slice.as_ptr().cast(), offset.cast_signed());
        // SAFETY: the slice is inside a live mapping, and there is no reference to its bytes.
        let moved = unsafe {
            match op {
                Op::Read => libc::pread(file, start, slice.len(), at),
                _ => libc::pwrite(file, start, slice.len(), at),
            }
        };
        match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(moved) => {
                let moved = moved.min(slice.len());
                (offset, slice) = (offset + moved as u64, slice.slice(moved, slice.len() - moved));
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(offset)
}

//! I/O on the files of one router worker. Redox has only calls that wait.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use slab::Slab;
use vblk_ring::{Awaited, Op};

use crate::{Slice, plain};

/// Each file, with the length that it is known to have had.
pub struct FileIo(Slab<(File, u64)>);

/// Reads up to the end of a file that was `size` long, and gives zeros for what its last block lacks.
fn read_last_block(
    mut file: &File,
    offset: u64,
    size: u64,
    data: impl Iterator<Item = Slice>,
) -> io::Result<()> {
    let end = file.seek(SeekFrom::End(0))?.max(size);
    let mut left = usize::try_from(end.saturating_sub(offset)).unwrap_or(usize::MAX);
    let stored = data.map(|slice| {
        let len = left.min(slice.len());
        left -= len;
        slice.slice(len, slice.len() - len).zero();
        slice.slice(0, len)
    });
    plain::transfer(file.as_fd(), Op::Read, offset..end, stored)
}

impl FileIo {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Slab::new()))
    }

    /// Nothing is ever left for [`Self::poll`].
    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Returns the file's number.
    pub fn add(&mut self, handle: OwnedFd, _fence: Option<OwnedFd>) -> io::Result<u32> {
        let mut file = File::from(handle);
        let size = file.seek(SeekFrom::End(0))?;
        self.0.insert((file, size)).try_into().map_err(io::Error::other)
    }

    pub fn close(&mut self, file: u32) {
        self.0.remove(file as usize);
    }

    /// From now on the file is whole only if it is this long.
    pub fn grown(&mut self, file: u32, size: u64) {
        self.0[file as usize].1 = size;
    }

    pub fn submit(
        &mut self,
        file: u32,
        _token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        let (handle, size) = &self.0[file as usize];
        // This would make a file that has been cut short look whole again.
        if op.writes() && range.end >= *size && !self.is_whole(file) {
            return Some(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        if op == Op::Read && range.end > *size {
            return Some(read_last_block(handle, range.start, *size, data));
        }
        Some(plain::transfer(handle.as_fd(), op, range, data))
    }

    /// Calls that wait are no fallback here, so there is nothing to report.
    pub fn why_blocking(&self, _file: u32) -> Option<String> {
        None
    }

    /// Not asked: a file counts as having room once it has stopped refusing writes.
    pub fn room(&self, _file: u32) -> Option<(u64, u64)> {
        None
    }

    pub fn read_at_once(
        &mut self,
        file: u32,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> bool {
        self.submit(file, 0, Op::Read, range, data).is_some_and(|result| result.is_ok())
    }

    pub fn awaited(&self) -> Option<Awaited> {
        None
    }

    pub fn has_unsent(&mut self) -> bool {
        false
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        true
    }

    pub fn poll(&mut self, _finished: impl FnMut(u32, io::Result<()>)) {}

    /// Whether the file is still as long as it was.
    pub fn is_whole(&self, file: u32) -> bool {
        let (file, size) = &self.0[file as usize];
        (&*file).seek(SeekFrom::End(0)).is_ok_and(|now| now >= *size)
    }

    /// RedoxFS does not say where its holes are.
    pub fn first_hole(&mut self, _file: u32, _range: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

//! I/O on the files of one router worker. Redox has only calls that wait.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use vblk_ring::Op;

use crate::{Slice, plain};

/// Each file, with the length that it had at first.
pub struct FileIo(Vec<(File, u64)>);

impl FileIo {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Vec::new()))
    }

    /// Nothing is ever left for [`Self::poll`].
    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Returns the file's number; they count up from 0.
    pub fn add(&mut self, handle: OwnedFd) -> io::Result<u32> {
        let (number, mut file) = (self.0.len().try_into(), File::from(handle));
        let size = file.seek(SeekFrom::End(0))?;
        self.0.push((file, size));
        number.map_err(io::Error::other)
    }

    pub fn submit(
        &mut self,
        file: u32,
        _token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        Some(plain::transfer(self.0[file as usize].0.as_fd(), op, range, data))
    }

    pub fn has_unsent(&mut self) -> bool {
        false
    }

    pub fn poll(&mut self, _finished: impl FnMut(u32, io::Result<()>)) {}

    /// Whether the file is still as long as when it was added.
    pub fn is_whole(&self, file: u32) -> bool {
        let (file, size) = &self.0[file as usize];
        (&*file).seek(SeekFrom::End(0)).is_ok_and(|now| now >= *size)
    }

    /// RedoxFS does not say where its holes are.
    pub fn first_hole(&mut self, _file: u32, _range: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

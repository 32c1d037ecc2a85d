//! Calls that take any range of bytes, and return when the server has answered.
//!
//! A block that a range covers only in part is read, changed and written back. That is safe
//! because the client is the disk's only writer, and has nothing else in flight.

use std::io::{self, ErrorKind};
use std::ops::Range;

use crate::{Client, Op, POOL_BYTES, Request, Status};

/// The blocking calls of [`Client`] use the pool from this offset on, and leave the rest alone.
pub const SCRATCH_OFFSET: usize = POOL_BYTES - SCRATCH_BYTES;
const SCRATCH_BYTES: usize = 1 << 20;

/// The result that a request's status stands for.
pub fn status_to_result(status: Status) -> io::Result<()> {
    match status {
        Status::Ok => Ok(()),
        Status::NoSpace | Status::Full => Err(ErrorKind::StorageFull.into()),
        Status::Invalid => Err(ErrorKind::InvalidInput.into()),
        Status::ReadOnly => Err(ErrorKind::ReadOnlyFilesystem.into()),
        Status::Io | Status::HasData => Err(io::Error::other("the disk reports an I/O error")),
    }
}

/// The blocks that one request transfers, and the part of them that the caller has asked for.
struct Window {
    /// Where the first block is on the disk.
    offset: u64,
    /// The length of the blocks.
    len: usize,
    /// In bytes from the start of the first block.
    wanted: Range<usize>,
}

/// These fail with `ResourceBusy` while a submitted request is in flight, and with `InvalidInput`,
/// before anything is changed, if the range is not within the disk. After any other failure a part
/// of the range may have been changed. No change is durable before [`Client::flush`].
impl Client {
    pub fn read_at(&mut self, mut into: &mut [u8], mut offset: u64) -> io::Result<()> {
        self.check(Op::Read, offset, into.len() as u64)?;
        while !into.is_empty() {
            let window = self.window(offset, into.len());
            self.call(Op::Read, window.offset, window.len as u64, 0)?;
            let (part, rest) = into.split_at_mut(window.wanted.len());
            self.pool.read(SCRATCH_OFFSET + window.wanted.start, part);
            offset += part.len() as u64;
            into = rest;
        }
        Ok(())
    }

    pub fn write_at(&mut self, mut from: &[u8], mut offset: u64) -> io::Result<()> {
        self.check(Op::Write, offset, from.len() as u64)?;
        while !from.is_empty() {
            let window = self.window(offset, from.len());
            self.read_partial_blocks(&window)?;
            let (part, rest) = from.split_at(window.wanted.len());
            self.pool.write(SCRATCH_OFFSET + window.wanted.start, part);
            self.call(Op::Write, window.offset, window.len as u64, 0)?;
            offset += part.len() as u64;
            from = rest;
        }
        Ok(())
    }

    /// Makes the range read as zeros. With `may_unmap` the disk may give its space back.
    pub fn zero(&mut self, offset: u64, len: u64, may_unmap: bool) -> io::Result<()> {
        let op = if may_unmap { Op::Unmap } else { Op::Zero };
        self.check(op, offset, len)?;
        let end = offset + len;
        let Some(blocks) = self.whole_blocks(offset, len) else {
            return self.write_zero_bytes(offset..end);
        };
        self.call(op, blocks.start, blocks.end - blocks.start, 0)?;
        self.write_zero_bytes(offset..blocks.start)?;
        self.write_zero_bytes(blocks.end..end)
    }

    /// Gives up the whole blocks in the range. What they read as afterwards is not defined.
    pub fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.check(Op::Discard, offset, len)?;
        match self.whole_blocks(offset, len) {
            Some(blocks) => self.call(Op::Discard, blocks.start, blocks.end - blocks.start, 0),
            None => Ok(()),
        }
    }

    /// Makes every change that has been answered durable.
    pub fn flush(&mut self) -> io::Result<()> {
        self.check(Op::Flush, 0, 0)?;
        self.call(Op::Flush, 0, 0, 0)
    }

    fn check(&self, op: Op, offset: u64, len: u64) -> io::Result<()> {
        if self.is_hung_up {
            Err(crate::hung_up())
        } else if self.in_flight > 0 {
            Err(io::Error::new(ErrorKind::ResourceBusy, "submitted requests are in flight"))
        } else if offset.checked_add(len).is_none_or(|end| end > self.geometry.size) {
            Err(io::Error::new(ErrorKind::InvalidInput, "the range is not within the disk"))
        } else if op.writes() && self.geometry.read_only {
            status_to_result(Status::ReadOnly)
        } else {
            Ok(())
        }
    }

    /// Carries out one request, whose data is `buffer` bytes into the scratch area.
    fn call(&mut self, op: Op, offset: u64, len: u64, buffer: usize) -> io::Result<()> {
        self.submit(Request { tag: 0, op, offset, len, buffer: SCRATCH_OFFSET + buffer })?;
        let mut answer = Status::Io;
        self.wait(|_, status| answer = status)?;
        status_to_result(answer)
    }

    /// Covers as much of the start of a range as fits the scratch area.
    fn window(&self, offset: u64, len: usize) -> Window {
        let block = self.geometry.block_size as usize;
        let start = usize::try_from(offset % block as u64).expect("less than a block");
        let end = start + len.min(SCRATCH_BYTES - start);
        Window {
            offset: offset - start as u64,
            len: end.next_multiple_of(block),
            wanted: start..end,
        }
    }

    /// Fetches the first and the last block of a window, unless they will be overwritten whole.
    fn read_partial_blocks(&mut self, window: &Window) -> io::Result<()> {
        let block = self.geometry.block_size as usize;
        let last = window.len - block;
        let needs_first = window.wanted.start > 0;
        if needs_first {
            self.call(Op::Read, window.offset, block as u64, 0)?;
        }
        if window.wanted.end < window.len && !(needs_first && last == 0) {
            self.call(Op::Read, window.offset + last as u64, block as u64, last)?;
        }
        Ok(())
    }

    /// The bytes of the blocks that lie wholly within a range, if there are any.
    fn whole_blocks(&self, offset: u64, len: u64) -> Option<Range<u64>> {
        let block = u64::from(self.geometry.block_size);
        let blocks = offset.next_multiple_of(block)..(offset + len) / block * block;
        (!blocks.is_empty()).then_some(blocks)
    }

    /// For a range that has no whole block, and so is short.
    fn write_zero_bytes(&mut self, range: Range<u64>) -> io::Result<()> {
        let len = usize::try_from(range.end - range.start).expect("less than two blocks");
        self.write_at(&vec![0; len], range.start)
    }
}

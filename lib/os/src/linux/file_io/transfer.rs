//! One request to a file, as the series of system calls that it takes: short transfers are
//! continued, and zeroing falls back from a hole to a zeroed range to plain writes.
//! A file need not end at the end of a block: what its last block lacks reads as zeros.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use io_uring::{opcode, squeue, types};
use vblk_ring::Op;

use crate::Slice;

const IOV_MAX: usize = 1024;
const PUNCH_HOLE: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
const ZERO_RANGE: i32 = libc::FALLOC_FL_ZERO_RANGE | libc::FALLOC_FL_KEEP_SIZE;
/// From `linux/fs.h`, and `BLOCK_URING_CMD_DISCARD` from `linux/blkdev.h`.
const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);
const RING_DISCARD: u32 = rustix::ioctl::opcode::none(0x12, 0);
/// A device refuses a discard of part of a sector. Its sectors are no larger than this.
const DISCARD_UNIT: u64 = 4096;
/// The most that a worker waits for a device to discard in one turn.
const DISCARD_AT_ONCE: u64 = 8 << 20;
/// The kernel caches a new write in pieces as large as the write, and on ext4 each later write takes
/// time in proportion to its piece: at 1 MiB, four times as long. So no buffered write is larger.
const LARGEST_BUFFERED: usize = 64 << 10;
/// How often a request is submitted again after `EAGAIN`, which a busy device or file system gives.
const MAX_REFUSALS: u32 = 1000;

/// What a transfer has to know of its file.
#[derive(Clone, Copy, Default)]
pub(super) struct Target {
    /// The least length that the file should have.
    pub size: u64,
    pub is_device: bool,
    pub is_direct: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Step {
    Read,
    Write,
    #[default]
    Sync,
    Discard,
    /// `fallocate` only ever zeroes a device. It discards by a command of io_uring's, from
    /// Linux 6.12 on, or else by an `ioctl`.
    DiscardByRing,
    DiscardByIoctl,
    PunchHole,
    ZeroRange,
    WriteZeros,
}

/// What decides who may make a system call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallKind {
    Read,
    Write,
    Sync,
    /// Zeroing or discarding, in a way that io_uring knows.
    Space,
    Ioctl,
}

impl Step {
    fn fallocate_mode(self) -> i32 {
        if self == Self::ZeroRange { ZERO_RANGE } else { PUNCH_HOLE }
    }
}

/// A transfer's next system call, for any thread to make.
pub(super) struct SystemCall {
    step: Step,
    offset: u64,
    left: u64,
    vectors: *const [libc::iovec],
    is_direct: bool,
}

// SAFETY: it only reads the vectors, and by the contract of `Transfer::next_call` nothing changes
// them meanwhile. What they point at is reached only by the kernel.
unsafe impl Send for SystemCall {}

impl SystemCall {
    /// Makes the call, and waits for it.
    pub fn make(self, file: BorrowedFd) -> io::Result<usize> {
        let file = file.as_raw_fd();
        let offset = self.offset.cast_signed();
        let count = i32::try_from(self.vectors.len()).unwrap_or_default();
        let discarded = [self.offset, self.left.min(DISCARD_AT_ONCE)];
        let mode = self.step.fallocate_mode();
        // SAFETY: the transfer keeps the vectors and their mappings alive, and no reference to
        // such memory exists for the kernel's writes to disturb. BLKDISCARD reads two words.
        let result = unsafe {
            match (self.step, &*self.vectors) {
                (Step::Read, [one]) => libc::pread(file, one.iov_base, one.iov_len, offset),
                (Step::Read, all) => libc::preadv(file, all.as_ptr(), count, offset),
                (Step::Write, all) if !self.is_direct => write_in_pieces(file, all, offset),
                (Step::Write | Step::WriteZeros, all) => {
                    libc::pwritev(file, all.as_ptr(), count, offset)
                }
                (Step::Sync, _) => libc::fdatasync(file) as isize,
                (Step::DiscardByRing, _) => {
                    return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
                }
                (Step::DiscardByIoctl, _) => libc::ioctl(file, BLKDISCARD, &discarded) as isize,
                _ => libc::fallocate(file, mode, offset, self.left.cast_signed()) as isize,
            }
        };
        result.try_into().map_err(|_| io::Error::last_os_error())
    }
}

/// Does what `pwritev` does, by calls of at most [`LARGEST_BUFFERED`] bytes.
///
/// # Safety
///
/// The vectors must point at mapped memory.
unsafe fn write_in_pieces(file: RawFd, mut vectors: &[libc::iovec], offset: i64) -> isize {
    // `skip` is how much of the first vector has been written.
    let (mut written, mut skip) = (0, 0);
    while let [first, rest @ ..] = vectors {
        let mut len = (first.iov_len - skip).min(LARGEST_BUFFERED);
        let mut count = 1;
        for next in rest.iter().take_while(|_| skip == 0) {
            if len + next.iov_len > LARGEST_BUFFERED {
                break;
            }
            len += next.iov_len;
            count += 1;
        }
        let at = offset + written as i64;
        // SAFETY: the range lies within the vectors, which the caller has vouched for.
        let moved = unsafe {
            match count {
                1 => libc::pwrite(file, first.iov_base.byte_add(skip), len, at),
                _ => libc::pwritev(file, vectors.as_ptr(), count.try_into().unwrap_or(0), at),
            }
        };
        if moved != len.cast_signed() {
            // An error after some progress comes again when the transfer goes on.
            return if written == 0 { moved } else { written + moved.max(0) };
        }
        written += moved;
        skip += len;
        if skip >= first.iov_len {
            vectors = &vectors[count..];
            skip = 0;
        }
    }
    written
}

/// Reused from request to request, so that its vectors are allocated once.
#[derive(Default)]
pub(super) struct Transfer {
    step: Step,
    offset: u64,
    left: u64,
    /// See [`Target::size`].
    size: u64,
    is_direct: bool,
    refusals: u32,
    /// Keeps the memory behind `vectors` mapped.
    slices: Vec<Slice>,
    vectors: Vec<libc::iovec>,
    /// How many of `vectors` are done.
    done: usize,
}

impl Transfer {
    pub fn start(
        &mut self,
        target: Target,
        op: Op,
        offset: u64,
        len: u64,
        data: impl Iterator<Item = Slice>,
    ) {
        self.step = match op {
            Op::Read => Step::Read,
            Op::Write => Step::Write,
            Op::Discard if target.is_device => Step::DiscardByRing,
            Op::Discard => Step::Discard,
            Op::Unmap => Step::PunchHole,
            Op::Zero => Step::ZeroRange,
            _ => Step::Sync,
        };
        self.offset = offset;
        self.left = len;
        if self.step == Step::DiscardByRing {
            let end = (offset + len) / DISCARD_UNIT * DISCARD_UNIT;
            self.offset = offset.next_multiple_of(DISCARD_UNIT).min(end);
            self.left = end - self.offset;
        }
        self.size = target.size;
        self.is_direct = target.is_direct;
        self.refusals = 0;
        self.use_buffers(data);
    }

    #[inline]
    pub fn next_kind(&self) -> CallKind {
        match self.step {
            Step::Read => CallKind::Read,
            Step::Write | Step::WriteZeros => CallKind::Write,
            Step::Sync => CallKind::Sync,
            Step::DiscardByIoctl => CallKind::Ioctl,
            _ => CallKind::Space,
        }
    }

    /// Lets go of the request's memory.
    fn clear(&mut self) {
        self.slices.clear();
        self.vectors.clear();
        self.done = 0;
    }

    fn use_buffers(&mut self, data: impl Iterator<Item = Slice>) {
        self.clear();
        for slice in data {
            self.vectors
                .push(libc::iovec { iov_base: slice.as_ptr().cast(), iov_len: slice.len() });
            self.slices.push(slice);
        }
    }

    fn batch(&self) -> &[libc::iovec] {
        let rest = &self.vectors[self.done..];
        &rest[..rest.len().min(IOV_MAX)]
    }

    /// # Safety
    ///
    /// The transfer must be neither changed nor dropped until the call has been made. It may move.
    #[inline]
    pub unsafe fn next_call(&self) -> SystemCall {
        let Self { step, offset, left, is_direct, .. } = *self;
        SystemCall { step, offset, left, vectors: self.batch(), is_direct }
    }

    /// Makes the next system call, and waits for it.
    #[inline]
    pub fn call(&self, file: BorrowedFd) -> io::Result<usize> {
        // SAFETY: `self` is borrowed until the call has returned.
        unsafe { self.next_call() }.make(file)
    }

    /// Makes a read in one call that does not wait, and lets go of its memory. Fails unless the page
    /// cache has all of it.
    #[inline]
    pub fn read_cached(&mut self, file: BorrowedFd) -> io::Result<()> {
        let (vectors, offset) = (self.batch(), self.offset.cast_signed());
        let count = i32::try_from(vectors.len()).unwrap_or_default();
        // SAFETY: `self` keeps the vectors and their mappings alive, and no reference to such memory
        // exists for the kernel's writes to disturb.
        let moved = unsafe {
            libc::preadv2(file.as_raw_fd(), vectors.as_ptr(), count, offset, libc::RWF_NOWAIT)
        };
        let moved = u64::try_from(moved).map_err(|_| io::Error::last_os_error());
        self.clear();
        if moved? == self.left { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }

    /// Makes all the system calls that are left.
    pub fn finish(&mut self, file: BorrowedFd, zeros: &Slice) -> io::Result<()> {
        loop {
            if let Some(result) = self.advance(self.call(file), zeros) {
                return result;
            }
        }
    }

    /// The next system call for io_uring. It points into `self`, which must be neither changed
    /// nor dropped until it completes. Unless it `may_wait`, a write that would wait is refused.
    pub fn entry(&self, file: types::Fixed, may_wait: bool) -> squeue::Entry {
        let vectors = self.batch().as_ptr();
        let count = self.batch().len().try_into().unwrap_or(0);
        match self.step {
            Step::Read => opcode::Readv::new(file, vectors, count).offset(self.offset).build(),
            Step::Write | Step::WriteZeros => {
                let flags = if may_wait { 0 } else { libc::RWF_NOWAIT };
                opcode::Writev::new(file, vectors, count)
                    .offset(self.offset)
                    .rw_flags(flags)
                    .build()
            }
            // A length of zero is the whole file.
            Step::Sync => opcode::Fsync::new(file)
                .len(self.left.try_into().unwrap_or(0))
                .flags(types::FsyncFlags::DATASYNC)
                .build(),
            Step::DiscardByRing => {
                // The length goes in `addr3`, which is where the command's own bytes start.
                let mut command = [0; 16];
                command[..8].copy_from_slice(&self.left.to_ne_bytes());
                opcode::UringCmd16::new(file, RING_DISCARD)
                    .addr(Some(self.offset))
                    .cmd(command)
                    .build()
            }
            _ => opcode::Fallocate::new(file, self.left)
                .offset(self.offset)
                .mode(self.step.fallocate_mode())
                .build(),
        }
    }

    /// Takes the result of a system call. Returns the request's, having let go of its memory,
    /// or `None` if it takes another call.
    pub fn advance(&mut self, result: io::Result<usize>, zeros: &Slice) -> Option<io::Result<()>> {
        self.step(result, zeros).inspect(|_| self.clear())
    }

    fn step(&mut self, result: io::Result<usize>, zeros: &Slice) -> Option<io::Result<()>> {
        let errno = result.as_ref().err().and_then(io::Error::raw_os_error);
        let unsupported = matches!(errno, Some(libc::EOPNOTSUPP | libc::EINVAL | libc::ENODEV));
        match (self.step, result) {
            // A failed flush is final, whatever the reason: the next one would succeed.
            (Step::Sync, result) => return Some(result.map(drop)),
            _ if errno == Some(libc::EINTR) => {}
            _ if errno == Some(libc::EAGAIN) && self.refusals < MAX_REFUSALS => self.refusals += 1,
            (Step::DiscardByRing, Err(_)) if self.left == 0 => return Some(Ok(())),
            (Step::DiscardByRing, Err(_)) => self.step = Step::DiscardByIoctl,
            (Step::Discard | Step::DiscardByIoctl, _) if unsupported => return Some(Ok(())),
            (Step::DiscardByIoctl, Ok(_)) if self.left > DISCARD_AT_ONCE => {
                self.offset += DISCARD_AT_ONCE;
                self.left -= DISCARD_AT_ONCE;
            }
            (Step::PunchHole, _) if unsupported => self.step = Step::ZeroRange,
            (Step::ZeroRange, _) if unsupported => self.step = Step::WriteZeros,
            (Step::Read, Ok(moved)) if self.ends_in_last_block(moved) => {
                self.pad(moved);
                return Some(Ok(()));
            }
            (Step::Read | Step::Write | Step::WriteZeros, Ok(0)) => {
                return Some(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            (Step::Read | Step::Write | Step::WriteZeros, Ok(moved)) => {
                self.offset += moved as u64;
                self.left -= moved as u64;
                if self.left == 0 {
                    return Some(Ok(()));
                }
                self.skip(moved);
            }
            (_, result) => return Some(result.map(drop)),
        }
        if self.step == Step::WriteZeros {
            let len = usize::try_from(self.left).unwrap_or(usize::MAX).min(zeros.len());
            self.use_buffers([zeros.slice(0, len)].into_iter());
        }
        None
    }

    /// Whether a read has stopped short because the file is not a whole number of blocks.
    fn ends_in_last_block(&self, moved: usize) -> bool {
        self.offset + moved as u64 >= self.size
            && moved < self.batch().iter().map(|vector| vector.iov_len).sum()
    }

    /// Zeroes all that is left to be read after `moved` more bytes.
    fn pad(&mut self, moved: usize) {
        self.skip(moved);
        for (slice, vector) in self.slices.iter().zip(&self.vectors).skip(self.done) {
            slice.slice(slice.len() - vector.iov_len, vector.iov_len).zero();
        }
    }

    fn skip(&mut self, mut bytes: usize) {
        while let Some(vector) = self.vectors.get_mut(self.done) {
            if bytes < vector.iov_len {
                vector.iov_base = vector.iov_base.wrapping_byte_add(bytes);
                vector.iov_len -= bytes;
                return;
            }
            bytes -= vector.iov_len;
            self.done += 1;
        }
    }
}

//! A worker's io_uring, which can do nothing but read, write, sync, zero and discard the files in
//! its table.
//!
//! Its queues lie in our own memory where the kernel allows that (`IORING_SETUP_NO_MMAP`), which
//! is why this is not the `io-uring` crate's ring. A mapping of the ring's handle would keep the
//! ring, and the fences in its table, for as long as any thread of a killed router is stuck.
//!
//! The numbers and layouts are those of `linux/io_uring.h`.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use io_uring::register::Restriction;
use io_uring::{opcode, squeue, types};
use rustix::process::{Resource, getrlimit};

use crate::Slice;

/// How many requests are handed over at once. More may be in flight.
const SUBMISSIONS: u32 = 256;
/// The kernel keeps the completions that do not fit, until [`Ring::submit`] asks for them.
const COMPLETIONS: u32 = 1024;
const SUBMISSION_BYTES: usize = 64;
const COMPLETION_BYTES: usize = 16;
/// The completions, and a page each for the queues' indices and the submissions' order.
const QUEUES_BYTES: usize = COMPLETIONS as usize * COMPLETION_BYTES + 2 * 4096;
const ENTRIES_BYTES: usize = SUBMISSIONS as usize * SUBMISSION_BYTES;
/// A file takes two slots in the table, one for itself and the next for its fence. So this is
/// enough for a stack of nothing but files.
const SLOTS: u64 = 2 * 16_384;

const SETUP_CQSIZE: u32 = 1 << 3;
const SETUP_R_DISABLED: u32 = 1 << 6;
const SETUP_NO_MMAP: u32 = 1 << 14;
const OFFSET_OF_ENTRIES: u64 = 0x1000_0000;
const ENTER_GETEVENTS: u32 = 1;
const SQ_CQ_OVERFLOW: u32 = 1 << 1;
const REGISTER_FILES: u8 = 2;
const REGISTER_FILES_UPDATE: u8 = 6;
const REGISTER_RESTRICTIONS: u8 = 11;
const REGISTER_ENABLE_RINGS: u8 = 12;
const REGISTER_IOWQ_MAX_WORKERS: u8 = 19;

/// `struct io_sqring_offsets`.
#[derive(Default)]
#[repr(C)]
struct SubmissionOffsets {
    head: u32,
    tail: u32,
    _sizes: [u32; 2],
    flags: u32,
    _dropped: u32,
    array: u32,
    _reserved: u32,
    user_addr: u64,
}

/// `struct io_cqring_offsets`.
#[derive(Default)]
#[repr(C)]
struct CompletionOffsets {
    head: u32,
    tail: u32,
    _sizes_and_overflow: [u32; 3],
    cqes: u32,
    _flags_and_reserved: [u32; 2],
    user_addr: u64,
}

/// `struct io_uring_params`.
#[derive(Default)]
#[repr(C)]
struct Parameters {
    _sq_entries: u32,
    cq_entries: u32,
    flags: u32,
    _unused: [u32; 7],
    submissions: SubmissionOffsets,
    completions: CompletionOffsets,
}

const _: () = assert!(size_of::<Parameters>() == 120);

/// `struct io_uring_files_update`.
#[repr(C)]
struct FilesUpdate {
    offset: u32,
    _reserved: u32,
    fds: u64,
}

/// Where a ring's queues lie.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Memory {
    Ours,
    Kernels,
}

pub(super) struct Ring {
    handle: OwnedFd,
    queues: Slice,
    entries: Slice,
    layout: Parameters,
    /// The end of the submissions, and how many of them the kernel has not taken.
    tail: u32,
    unsent: u32,
}

fn checked(result: libc::c_long) -> io::Result<u32> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        Self::in_memory(Memory::Ours).or_else(|_| Self::in_memory(Memory::Kernels))
    }

    pub fn in_memory(memory: Memory) -> io::Result<Self> {
        let mut layout = Parameters {
            cq_entries: COMPLETIONS,
            flags: SETUP_CQSIZE | SETUP_R_DISABLED,
            ..Parameters::default()
        };
        let mut queues = Slice::anonymous(QUEUES_BYTES)?;
        let mut entries = Slice::anonymous(ENTRIES_BYTES)?;
        if memory == Memory::Ours {
            layout.flags |= SETUP_NO_MMAP;
            layout.completions.user_addr = queues.as_ptr().expose_provenance() as u64;
            layout.submissions.user_addr = entries.as_ptr().expose_provenance() as u64;
        }
        // SAFETY: `layout` has the kernel's layout. The memory that it names is large enough for
        // these queues, is reached only as a `Slice`, and is pinned by the kernel while it is used.
        let handle =
            unsafe { libc::syscall(libc::SYS_io_uring_setup, SUBMISSIONS, &raw mut layout) };
        // SAFETY: the handle is new, and nothing else owns it.
        let handle = unsafe { OwnedFd::from_raw_fd(checked(handle)?.cast_signed()) };
        let order = layout.submissions.array as usize;
        if memory == Memory::Kernels {
            queues = Slice::map(&handle, 0, order + SUBMISSIONS as usize * size_of::<u32>())?;
            entries = Slice::map(&handle, OFFSET_OF_ENTRIES, ENTRIES_BYTES)?;
        }
        for index in 0..SUBMISSIONS {
            queues.store(order + index as usize * size_of::<u32>(), &index);
        }
        let ring = Self { handle, queues, entries, layout, tail: 0, unsent: 0 };
        ring.restrict()?;
        Ok(ring)
    }

    fn restrict(&self) -> io::Result<()> {
        // The table may be no larger than the limit on open files.
        let slots = getrlimit(Resource::Nofile).current.map_or(SLOTS, |limit| limit.min(SLOTS));
        let mut table: Vec<RawFd> = (0..slots).map(|_| -1).collect();
        let mut restrictions = [
            Restriction::sqe_op(opcode::Readv::CODE),
            Restriction::sqe_op(opcode::Writev::CODE),
            Restriction::sqe_op(opcode::Fsync::CODE),
            Restriction::sqe_op(opcode::Fallocate::CODE),
            Restriction::sqe_op(opcode::UringCmd16::CODE),
            Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
            Restriction::register_op(REGISTER_FILES_UPDATE),
            Restriction::register_op(REGISTER_IOWQ_MAX_WORKERS),
        ];
        // SAFETY: each operation gets an array of what it takes, and that array's length.
        unsafe {
            self.register(REGISTER_FILES, table.as_mut_ptr(), table.len())?;
            self.register(REGISTER_RESTRICTIONS, restrictions.as_mut_ptr(), restrictions.len())?;
            self.register(REGISTER_ENABLE_RINGS, std::ptr::null_mut::<()>(), 0).map(drop)
        }
    }

    /// # Safety
    ///
    /// `argument` and `count` must be what `operation` takes.
    unsafe fn register<T>(&self, operation: u8, argument: *mut T, count: usize) -> io::Result<u32> {
        let handle = self.handle.as_raw_fd();
        let operation = u32::from(operation);
        // SAFETY: the caller has promised that.
        checked(unsafe {
            libc::syscall(libc::SYS_io_uring_register, handle, operation, argument, count)
        })
    }

    /// Readable while there are completions.
    pub fn handle(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    /// How a request names the file with this number.
    pub fn slot_of(file: u32) -> types::Fixed {
        types::Fixed(2 * file)
    }

    /// Puts a file and its fence into the table, or takes them out.
    pub fn set_file(&self, file: u32, handles: [Option<BorrowedFd>; 2]) -> io::Result<()> {
        let handles = handles.map(|handle| handle.map_or(-1, |handle| handle.as_raw_fd()));
        let fds = handles.as_ptr().expose_provenance() as u64;
        let mut update = FilesUpdate { offset: Self::slot_of(file).0, _reserved: 0, fds };
        // SAFETY: `update` points at as many handles as the count says.
        match unsafe { self.register(REGISTER_FILES_UPDATE, &raw mut update, handles.len()) }? {
            2 => Ok(()),
            _ => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }

    /// Lets the kernel start this many threads for requests that have to wait, from Linux 5.15 on.
    pub fn allow_threads(&self, count: u32) {
        // The second limit is for sockets. Zero leaves it as it is.
        let mut limits = [count, 0];
        // SAFETY: the operation reads and writes two numbers.
        let _ = unsafe { self.register(REGISTER_IOWQ_MAX_WORKERS, limits.as_mut_ptr(), 2) };
    }

    #[inline]
    fn word(&self, offset: u32) -> &AtomicU32 {
        self.queues.atomic_u32(offset as usize).expect("the kernel's offsets lie in its queues")
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.unsent == SUBMISSIONS
    }

    /// Whether [`Self::submit`] has something to do.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.unsent > 0 || self.has_overflowed()
    }

    #[inline]
    fn has_overflowed(&self) -> bool {
        self.word(self.layout.submissions.flags).load(Relaxed) & SQ_CQ_OVERFLOW != 0
    }

    /// Queues a request for [`Self::submit`]. The ring must not be full.
    ///
    /// # Safety
    ///
    /// All that the entry points at must stay valid until its completion has been taken.
    #[inline]
    pub unsafe fn push(&mut self, entry: squeue::Entry) {
        assert!(!self.is_full());
        // SAFETY: an entry is `struct io_uring_sqe`, which has no padding and starts as zeros.
        let bytes: [u8; SUBMISSION_BYTES] = unsafe { std::mem::transmute(entry) };
        self.entries.write((self.tail % SUBMISSIONS) as usize * SUBMISSION_BYTES, &bytes);
        self.tail = self.tail.wrapping_add(1);
        self.unsent += 1;
    }

    /// Hands the kernel what is queued. What it cannot take now stays for the next call.
    #[inline]
    pub fn submit(&mut self) {
        if !self.has_unsent() {
            return;
        }
        self.word(self.layout.submissions.tail).store(self.tail, Release);
        let handle = self.handle.as_raw_fd();
        let flags = if self.has_overflowed() { ENTER_GETEVENTS } else { 0 };
        let no_signals = std::ptr::null::<libc::sigset_t>();
        // SAFETY: the callers of `push` have vouched for the entries.
        unsafe {
            libc::syscall(libc::SYS_io_uring_enter, handle, self.unsent, 0, flags, no_signals, 0)
        };
        self.unsent = self.tail.wrapping_sub(self.word(self.layout.submissions.head).load(Acquire));
    }

    /// Takes a completion: the `user_data` of its request, and the result.
    #[inline]
    pub fn pop(&mut self) -> Option<(u64, io::Result<usize>)> {
        let CompletionOffsets { head, tail, cqes, .. } = self.layout.completions;
        let index = self.word(head).load(Relaxed);
        if index == self.word(tail).load(Acquire) {
            return None;
        }
        let at = cqes as usize + (index % COMPLETIONS) as usize * COMPLETION_BYTES;
        let user_data = self.queues.load(at);
        let code: i32 = self.queues.load(at + size_of::<u64>());
        self.word(head).store(index.wrapping_add(1), Release);
        Some((user_data, code.try_into().map_err(|_| io::Error::from_raw_os_error(-code))))
    }
}

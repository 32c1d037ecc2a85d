//! I/O on the files of one router worker.
//!
//! A file in memory is served through [`Windows`] or by plain system calls, which there are twice
//! as fast as io_uring and never wait. Any other goes through an io_uring that can do nothing but read, write,
//! sync, zero and discard these files; where io_uring is forbidden, plain calls serve those too.

#![allow(unsafe_code)]

mod staging;
#[cfg(test)]
mod tests;
mod transfer;
mod turns;
mod windows;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};
use rustix::fs::{self, SeekFrom};
use rustix::io::Errno;
use slab::Slab;
use vblk_ring::Op;

use self::staging::Staging;
use self::transfer::{Target, Transfer};
use self::turns::{Access, Turns};
use self::windows::Windows;
use crate::Slice;

const DEPTH: u32 = 256;
/// A drive sees nothing of a batch until the kernel has prepared all of it. So direct requests go
/// this many to a turn, or a quarter of those in flight, and the drive works while we do.
const FIRST_BATCH: u32 = 4;
/// A file takes two slots in the ring's table: one for itself, and the next for its fence.
const SLOTS: usize = 2048;
const IORING_REGISTER_FILES_UPDATE: u8 = 6;
/// Plain calls for more than this are spread over turns, so that others get theirs.
const AT_ONCE: u64 = 1 << 20;
/// Finding the next hole can mean scanning the rest of the file, so small ranges go without.
const WORTH_A_SCAN: u64 = 1 << 20;
/// How long the length of a file is believed where asking for it takes a round trip.
const LENGTH_LASTS: Duration = Duration::from_secs(1);

struct Open {
    handle: OwnedFd,
    /// Closed with the file. The ring has it too, until the last of its requests has ended.
    _fence: Option<OwnedFd>,
    /// The least length that it should have.
    size: u64,
    is_device: bool,
    /// For a device.
    turns: Turns,
    /// It is on NFS and direct, so that every `lseek` goes to the server.
    is_remote: bool,
    /// For such a file: it counts as whole until this time, or until its next flush.
    whole_until: Duration,
    in_memory: bool,
    in_ring: bool,
    is_direct: bool,
    has_windows: bool,
    /// It has been written through a window, which leaves its time of change as it was.
    is_unstamped: bool,
    /// The last run of data that a scan found. If stale, a hole goes unreported, which is safe.
    data: Range<u64>,
}

impl Open {
    fn target(&self) -> Target {
        Target { size: self.size, is_device: self.is_device }
    }

    fn has_its_length(&self) -> bool {
        fs::seek(&self.handle, SeekFrom::End(0)).is_ok_and(|size| size >= self.size)
    }

    /// How a request holds the kernel's lock of a device, if it does.
    fn access(&self, op: Op) -> Option<Access> {
        match op {
            _ if !self.is_device || !self.in_ring => None,
            Op::Flush => None,
            Op::Read | Op::Write => (!self.is_direct).then_some(Access::Shared),
            _ => Some(Access::Exclusive),
        }
    }

    /// A device that has shrunk says that it is full, which must not be waited out.
    fn explain(&self, result: io::Result<()>) -> io::Result<()> {
        result.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull if self.is_device && !self.has_its_length() => cut_short(),
            _ => error,
        })
    }
}

fn cut_short() -> io::Error {
    io::ErrorKind::UnexpectedEof.into()
}

#[derive(Default)]
struct Job {
    file: u32,
    token: u32,
    range: Range<u64>,
    /// `None` until it is first used.
    op: Option<Op>,
    transfer: Transfer,
}

impl Job {
    /// Adds the jobs that waited for this one to `waiting`, and returns the result to report.
    fn end(
        &self,
        files: &mut Slab<Open>,
        waiting: &mut VecDeque<usize>,
        result: io::Result<()>,
    ) -> io::Result<()> {
        let open = &mut files[self.file as usize];
        let result = open.explain(result);
        if self.op.and_then(|op| open.access(op)).is_some() {
            open.turns.leave(|next| waiting.push_back(next));
        }
        result
    }
}

pub struct FileIo {
    /// Or why there is none.
    ring: io::Result<IoUring>,
    files: Slab<Open>,
    jobs: Vec<Job>,
    free: Vec<usize>,
    /// Jobs whose next call is not in the ring yet.
    waiting: VecDeque<usize>,
    /// Jobs for plain calls.
    slow: VecDeque<usize>,
    /// Small writes to files that have windows, and those of them that are in `staging`.
    small: VecDeque<usize>,
    staged: Vec<usize>,
    staging: Staging,
    windows: Windows,
    in_ring: u32,
    plain: Transfer,
    zeros: Slice,
}

fn restricted_ring() -> io::Result<IoUring> {
    let ring: IoUring = IoUring::builder().setup_r_disabled().build(DEPTH)?;
    let submitter = ring.submitter();
    // The table may be no larger than the limit on open files.
    submitter
        .register_files(&[-1; SLOTS])
        .or_else(|_| submitter.register_files(&[-1; SLOTS / 2]))?;
    submitter.register_restrictions(&mut [
        Restriction::sqe_op(opcode::Readv::CODE),
        Restriction::sqe_op(opcode::Writev::CODE),
        Restriction::sqe_op(opcode::Fsync::CODE),
        Restriction::sqe_op(opcode::Fallocate::CODE),
        Restriction::sqe_op(opcode::UringCmd16::CODE),
        Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
        Restriction::register_op(IORING_REGISTER_FILES_UPDATE),
    ])?;
    submitter.register_enable_rings()?;
    Ok(ring)
}

impl FileIo {
    /// Must be called before the sandbox's filter, which forbids making an io_uring.
    pub fn new() -> io::Result<Self> {
        Self::with_ring(restricted_ring())
    }

    fn with_ring(ring: io::Result<IoUring>) -> io::Result<Self> {
        Ok(Self {
            ring,
            files: Slab::new(),
            jobs: Vec::new(),
            free: Vec::new(),
            waiting: VecDeque::new(),
            slow: VecDeque::new(),
            small: VecDeque::new(),
            staged: Vec::new(),
            staging: Staging::new()?,
            windows: Windows::default(),
            in_ring: 0,
            plain: Transfer::default(),
            zeros: Slice::anonymous(1 << 20)?,
        })
    }

    /// Readable while there are completions for [`Self::poll`].
    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        let ring = self.ring.as_ref().ok()?;
        // SAFETY: the ring's descriptor is open for as long as `self` is borrowed.
        Some(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) })
    }

    /// Returns the file's number. `fence` stays open for as long as there can be I/O on the file,
    /// even if this process dies.
    pub fn add(&mut self, handle: OwnedFd, fence: Option<OwnedFd>) -> io::Result<u32> {
        let number: u32 = self.files.vacant_key().try_into().map_err(io::Error::other)?;
        let system = fs::fstatfs(&handle)?.f_type;
        let is_device = !fs::FileType::from_raw_mode(fs::fstat(&handle)?.st_mode).is_file();
        // A block device's node is on a tmpfs too.
        let in_memory = system == libc::TMPFS_MAGIC && !is_device;
        let slots = [handle.as_raw_fd(), fence.as_ref().map_or(-1, AsRawFd::as_raw_fd)];
        let in_ring = self.ring.as_ref().is_ok_and(|ring| {
            !in_memory
                && ring
                    .submitter()
                    .register_files_update(2 * number, &slots)
                    .is_ok_and(|it| it == 2)
        });
        let is_direct = fs::fcntl_getfl(&handle)?.contains(fs::OFlags::DIRECT);
        self.files.insert(Open {
            _fence: fence,
            size: fs::seek(&handle, SeekFrom::End(0))?,
            is_device,
            turns: Turns::default(),
            is_remote: is_direct && system == libc::NFS_SUPER_MAGIC,
            whole_until: Duration::ZERO,
            in_memory,
            in_ring,
            is_direct,
            has_windows: in_memory && Windows::suit(handle.as_fd()),
            is_unstamped: false,
            data: 0..0,
            handle,
        });
        Ok(number)
    }

    /// Why a file is served by system calls that wait for its device, if it is.
    pub fn why_blocking(&self, file: u32) -> Option<String> {
        let open = &self.files[file as usize];
        (!open.in_ring && !open.in_memory).then(|| match &self.ring {
            Ok(_) => "its table of files is full".into(),
            Err(error) => error.to_string(),
        })
    }

    /// How many bytes the file's file system has for any user, and how many with its reserve.
    pub fn room(&self, file: u32) -> Option<(u64, u64)> {
        let open = Some(&self.files[file as usize]).filter(|open| !open.is_device)?;
        let system = fs::fstatvfs(&open.handle).ok().filter(|system| system.f_blocks != 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(system.f_frsize);
        Some((bytes(system.f_bavail), bytes(system.f_bfree)))
    }

    /// The file must have no request in flight.
    pub fn close(&mut self, file: u32) {
        if let Ok(ring) = &self.ring {
            let _ = ring.submitter().register_files_update(2 * file, &[-1, -1]);
        }
        self.windows.close(file);
        self.files.remove(file as usize);
    }

    /// From now on the file is whole only if it is this long.
    pub fn grown(&mut self, file: u32, size: u64) {
        self.files[file as usize].size = size;
    }

    /// Whether [`Self::submit`] returns the result of a read of this length.
    #[inline]
    pub fn serves_at_once(&self, file: u32, len: u64) -> bool {
        !self.files[file as usize].in_ring && len <= AT_ONCE
    }

    /// Notes, for [`Self::prefetch`], that a request for this place is about to be served.
    #[inline]
    pub fn foresee(&mut self, file: u32, offset: u64) {
        self.windows.foresee(file, offset);
    }

    pub fn prefetch(&mut self) {
        self.windows.prefetch();
    }

    /// Returns the result if there is one at once. Otherwise [`Self::poll`] gives it later.
    pub fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice> + Clone,
    ) -> Option<io::Result<()>> {
        let len = range.end - range.start;
        let is_at_once = self.serves_at_once(file, len);
        let open = &mut self.files[file as usize];
        if !op.has_data() {
            open.data = 0..0;
        }
        if op == Op::Flush {
            open.whole_until = Duration::ZERO;
        }
        // This would make a file that has been cut short look whole again.
        if op.writes() && range.end >= open.size && !open.is_device && !open.has_its_length() {
            return Some(Err(cut_short()));
        }
        if op == Op::Flush && std::mem::take(&mut open.is_unstamped) {
            let now = fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
            let times = fs::Timestamps { last_access: now, last_modification: now };
            let _ = fs::futimens(&open.handle, &times);
        }
        if (op, open.has_windows, is_at_once) == (Op::Read, true, true)
            && let Some(bytes) = self.windows.find(file, open.handle.as_fd(), &range)
        {
            data.clone().fold(0, |at, slice| {
                slice.copy_from(0, &bytes.slice(at, slice.len()));
                at + slice.len()
            });
            if self.windows.have_held() {
                return Some(Ok(()));
            }
        }
        // What is written through a window past the end of the file is lost.
        let may_use_window = op == Op::Write && open.has_windows && range.end <= open.size;
        let is_small = may_use_window && len <= staging::LONGEST;
        if is_at_once && !is_small {
            self.plain.start(open.target(), op, range.start, len, data);
            if let (true, [only]) = (may_use_window, self.plain.data())
                && let Some(origin) = only.origin().filter(|(_, offset)| offset % 512 == 0)
                && let Some(target) = self.windows.find(file, open.handle.as_fd(), &range)
                && staging::write_from(origin, &target) & self.windows.have_held()
            {
                open.is_unstamped = true;
                self.plain.clear();
                return Some(Ok(()));
            }
            let result = self.plain.finish(open.handle.as_fd(), &self.zeros);
            if open.has_windows && op.writes() {
                self.windows.note(file, &range, op == Op::Write && result.is_ok());
            }
            return Some(open.explain(result));
        }
        let index = self.free.pop().unwrap_or_else(|| {
            self.jobs.push(Job::default());
            self.jobs.len() - 1
        });
        let job = &mut self.jobs[index];
        job.transfer.start(open.target(), op, range.start, len, data);
        (job.file, job.token, job.range, job.op) = (file, token, range, Some(op));
        if open.access(op).is_some_and(|access| !open.turns.enter(index, access)) {
            return None;
        }
        match (open.in_ring, is_small) {
            (true, _) => self.waiting.push_back(index),
            (_, true) => self.small.push_back(index),
            _ => self.slow.push_back(index),
        }
        None
    }

    /// Whether [`Self::poll`] has something to hand to the kernel.
    pub fn has_unsent(&mut self) -> bool {
        !self.slow.is_empty()
            || !self.small.is_empty()
            || (!self.waiting.is_empty() && self.in_ring < DEPTH)
            || self.ring.as_mut().is_ok_and(|ring| !ring.submission().is_empty())
    }

    /// Precedes a sleep, and returns how long that may be.
    pub fn rest(&mut self, now: Duration) -> Option<Duration> {
        self.windows.rest(now)
    }

    /// Makes as many of the small writes as fit into one system call.
    fn write_small(&mut self, finished: &mut impl FnMut(u32, io::Result<()>)) {
        let is_worth_it = self.small.len() > 1;
        for job in self.small.iter().take(32).map(|index| &self.jobs[*index]) {
            self.windows.foresee(job.file, job.range.start);
        }
        self.windows.prefetch();
        while !self.staging.is_full()
            && let Some(index) = self.small.pop_front()
        {
            let Job { file, range, transfer, .. } = &self.jobs[index];
            let open = &mut self.files[*file as usize];
            let find = || self.windows.find(*file, open.handle.as_fd(), range);
            if let Some(target) = is_worth_it.then(find).flatten() {
                self.staging.add(target, transfer.data());
                self.staged.push(index);
                open.is_unstamped = true;
            } else {
                self.write_plainly(index, finished);
            }
        }
        let is_done = !self.staged.is_empty() && self.staging.write() & self.windows.have_held();
        for position in 0..self.staged.len() {
            let index = self.staged[position];
            if is_done {
                self.jobs[index].transfer.clear();
                self.free.push(index);
                finished(self.jobs[index].token, Ok(()));
            } else {
                self.write_plainly(index, finished);
            }
        }
        self.staged.clear();
    }

    fn write_plainly(&mut self, index: usize, finished: &mut impl FnMut(u32, io::Result<()>)) {
        let job = &mut self.jobs[index];
        let result = job.transfer.finish(self.files[job.file as usize].handle.as_fd(), &self.zeros);
        self.windows.note(job.file, &job.range, result.is_ok());
        self.free.push(index);
        finished(job.token, result);
    }

    /// Hands the kernel a batch of what was submitted, in one call, and reports what has finished.
    pub fn poll(&mut self, mut finished: impl FnMut(u32, io::Result<()>)) {
        while !self.small.is_empty() {
            self.write_small(&mut finished);
        }
        if let Some(index) = self.slow.pop_front() {
            let job = &mut self.jobs[index];
            let result = job.transfer.call(self.files[job.file as usize].handle.as_fd());
            match job.transfer.advance(result, &self.zeros) {
                None => self.slow.push_back(index),
                Some(result) => {
                    if let Some(op) = job.op.filter(|op| op.writes()) {
                        self.windows.note(job.file, &job.range, op == Op::Write && result.is_ok());
                    }
                    self.free.push(index);
                    let result = job.end(&mut self.files, &mut self.waiting, result);
                    finished(job.token, result);
                }
            }
        }
        let Some(ring) = self.ring.as_mut().ok().filter(|_| self.free.len() < self.jobs.len())
        else {
            return;
        };
        let mut queue = ring.submission();
        let mut room = FIRST_BATCH.max(self.in_ring / 4);
        while self.in_ring < DEPTH
            && room > 0
            && let Some(index) = self.waiting.pop_front()
        {
            let job = &self.jobs[index];
            room -= u32::from(self.files[job.file as usize].is_direct);
            let entry = job.transfer.entry(types::Fixed(2 * job.file)).user_data(index as u64);
            // SAFETY: the entry points at the job's heap vectors and the mappings that it
            // holds. The job is left alone until its completion, and leaked if we go first.
            unsafe { queue.push(&entry) }.expect("the queue holds DEPTH entries");
            self.in_ring += 1;
        }
        let unsent = !queue.is_empty();
        drop(queue);
        if unsent {
            // What the kernel could not take stays queued for the next call.
            let _ = ring.submit();
        }
        for completion in ring.completion() {
            self.in_ring -= 1;
            let index = usize::try_from(completion.user_data()).expect("one of our indices");
            let job = &mut self.jobs[index];
            let code = completion.result();
            let result = code.try_into().map_err(|_| io::Error::from_raw_os_error(-code));
            match job.transfer.advance(result, &self.zeros) {
                None if job.transfer.suits_ring() => self.waiting.push_back(index),
                None => self.slow.push_back(index),
                Some(result) => {
                    self.free.push(index);
                    let result = job.end(&mut self.files, &mut self.waiting, result);
                    finished(job.token, result);
                }
            }
        }
    }

    /// Whether the file is still as long as it was.
    pub fn is_whole(&mut self, file: u32) -> bool {
        let open = &mut self.files[file as usize];
        // No write makes a device longer, so what it has lost cannot come to read as zeros. And
        // `lseek` would wait for as long as it is being zeroed.
        if open.is_device || (open.is_remote && crate::now() < open.whole_until) {
            return true;
        }
        let is_whole = open.has_its_length();
        if is_whole && open.is_remote {
            open.whole_until = crate::now() + LENGTH_LASTS;
        }
        is_whole
    }

    /// The first hole in `range`, if one can be found cheaply. A block device has none.
    pub fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        let open = Some(&mut self.files[file as usize]).filter(|open| !open.is_device)?;
        let mut start = if open.data.contains(&range.start) { open.data.end } else { range.start };
        while start < range.end {
            let data = match fs::seek(&open.handle, SeekFrom::Data(start)) {
                // Past the end of a file that has shrunk there are no zeros, only errors.
                Err(Errno::NXIO) => fs::seek(&open.handle, SeekFrom::End(0))
                    .map(|end| if end >= open.size { range.end } else { end }),
                other => other,
            };
            let data = data.ok().filter(|data| *data >= start)?;
            if data > start {
                return Some(start..data.min(range.end));
            }
            if range.end - start < WORTH_A_SCAN {
                break;
            }
            let hole =
                fs::seek(&open.handle, SeekFrom::Hole(start)).ok().filter(|at| *at > start)?;
            // The end of the file counts as a hole, and may lie inside a block.
            let hole = hole.next_multiple_of(4096);
            open.data = start..hole;
            start = hole;
        }
        None
    }
}

impl Drop for FileIo {
    fn drop(&mut self) {
        if self.in_ring > 0 {
            std::mem::forget(std::mem::take(&mut self.jobs));
        }
    }
}

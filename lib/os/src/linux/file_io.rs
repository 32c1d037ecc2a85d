//! I/O on the files of one router worker.
//!
//! A file in memory is served by plain system calls, which there are twice as fast as io_uring
//! and never wait. Any other goes through an io_uring that can do nothing but read, write,
//! sync and zero these files; where io_uring is forbidden, plain calls serve those too.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};
use rustix::fs::{self, SeekFrom};
use rustix::io::Errno;
use slab::Slab;
use vblk_ring::Op;

use super::transfer::Transfer;
use crate::Slice;

const DEPTH: u32 = 256;
const MAX_FILES: u32 = 1024;
const IORING_REGISTER_FILES_UPDATE: u8 = 6;
/// Plain calls for more than this are spread over turns, so that others get theirs.
const AT_ONCE: u64 = 1 << 20;
/// Finding the next hole can mean scanning the rest of the file, so small ranges go without.
const WORTH_A_SCAN: u64 = 1 << 20;

struct Open {
    handle: OwnedFd,
    size: u64,
    in_ring: bool,
    /// The last run of data that a scan found. If stale, a hole goes unreported, which is safe.
    data: Range<u64>,
}

#[derive(Default)]
struct Job {
    file: u32,
    token: u32,
    transfer: Transfer,
}

pub struct FileIo {
    ring: Option<IoUring>,
    files: Slab<Open>,
    jobs: Vec<Job>,
    free: Vec<usize>,
    /// Jobs whose next call is not in the ring yet.
    waiting: VecDeque<usize>,
    /// Jobs for plain calls.
    slow: VecDeque<usize>,
    in_ring: u32,
    plain: Transfer,
    zeros: Slice,
}

fn restricted_ring() -> io::Result<IoUring> {
    let ring: IoUring = IoUring::builder().setup_r_disabled().build(DEPTH)?;
    let submitter = ring.submitter();
    submitter.register_files(&[-1; MAX_FILES as usize])?;
    submitter.register_restrictions(&mut [
        Restriction::sqe_op(opcode::Readv::CODE),
        Restriction::sqe_op(opcode::Writev::CODE),
        Restriction::sqe_op(opcode::Fsync::CODE),
        Restriction::sqe_op(opcode::Fallocate::CODE),
        Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
        Restriction::register_op(IORING_REGISTER_FILES_UPDATE),
    ])?;
    submitter.register_enable_rings()?;
    Ok(ring)
}

impl FileIo {
    /// Must be called before the sandbox's filter, which forbids making an io_uring.
    pub fn new() -> io::Result<Self> {
        Self::with_ring(restricted_ring().ok())
    }

    fn with_ring(ring: Option<IoUring>) -> io::Result<Self> {
        Ok(Self {
            ring,
            files: Slab::new(),
            jobs: Vec::new(),
            free: Vec::new(),
            waiting: VecDeque::new(),
            slow: VecDeque::new(),
            in_ring: 0,
            plain: Transfer::default(),
            zeros: Slice::anonymous(1 << 20)?,
        })
    }

    /// Readable while there are completions for [`Self::poll`].
    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the ring's descriptor is open for as long as `self` is borrowed.
        self.ring.as_ref().map(|ring| unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) })
    }

    /// Returns the file's number.
    pub fn add(&mut self, handle: OwnedFd) -> io::Result<u32> {
        let number = self.files.vacant_key().try_into().map_err(io::Error::other)?;
        // A block device's node is on a tmpfs too.
        let in_memory = fs::fstatfs(&handle)?.f_type == libc::TMPFS_MAGIC
            && fs::FileType::from_raw_mode(fs::fstat(&handle)?.st_mode).is_file();
        let in_ring = self.ring.as_ref().is_some_and(|ring| {
            !in_memory
                && ring.submitter().register_files_update(number, &[handle.as_raw_fd()]).is_ok()
        });
        let size = fs::seek(&handle, SeekFrom::End(0))?;
        self.files.insert(Open { handle, size, in_ring, data: 0..0 });
        Ok(number)
    }

    /// The file must have no request in flight.
    pub fn close(&mut self, file: u32) {
        if let Some(ring) = self.ring.as_ref().filter(|_| self.files[file as usize].in_ring) {
            let _ = ring.submitter().register_files_update(file, &[-1]);
        }
        self.files.remove(file as usize);
    }

    /// From now on the file is whole only if it is this long.
    pub fn grown(&mut self, file: u32, size: u64) {
        self.files[file as usize].size = size;
    }

    /// Whether [`Self::submit`] returns the result of a request of this length.
    #[inline]
    pub fn serves_at_once(&self, file: u32, len: u64) -> bool {
        !self.files[file as usize].in_ring && len <= AT_ONCE
    }

    /// Returns the result if there is one at once. Otherwise [`Self::poll`] gives it later.
    pub fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        let is_at_once = self.serves_at_once(file, range.end - range.start);
        let open = &mut self.files[file as usize];
        if !op.has_data() {
            open.data = 0..0;
        }
        if is_at_once {
            self.plain.start(op, range.start, range.end - range.start, data);
            loop {
                let result = self.plain.call(open.handle.as_fd());
                if let Some(result) = self.plain.advance(result, &self.zeros) {
                    return Some(result);
                }
            }
        }
        let index = self.free.pop().unwrap_or_else(|| {
            self.jobs.push(Job::default());
            self.jobs.len() - 1
        });
        let job = &mut self.jobs[index];
        (job.file, job.token) = (file, token);
        job.transfer.start(op, range.start, range.end - range.start, data);
        if open.in_ring { &mut self.waiting } else { &mut self.slow }.push_back(index);
        None
    }

    /// Whether [`Self::poll`] has something to hand to the kernel.
    pub fn has_unsent(&mut self) -> bool {
        !self.slow.is_empty()
            || (!self.waiting.is_empty() && self.in_ring < DEPTH)
            || self.ring.as_mut().is_some_and(|ring| !ring.submission().is_empty())
    }

    /// Hands the kernel what was submitted, in one call, and reports what has finished.
    pub fn poll(&mut self, mut finished: impl FnMut(u32, io::Result<()>)) {
        if let Some(index) = self.slow.pop_front() {
            let job = &mut self.jobs[index];
            let result = job.transfer.call(self.files[job.file as usize].handle.as_fd());
            match job.transfer.advance(result, &self.zeros) {
                None => self.slow.push_back(index),
                Some(result) => {
                    self.free.push(index);
                    finished(job.token, result);
                }
            }
        }
        let Some(ring) = self.ring.as_mut().filter(|_| self.free.len() < self.jobs.len()) else {
            return;
        };
        let mut queue = ring.submission();
        while self.in_ring < DEPTH
            && let Some(index) = self.waiting.pop_front()
        {
            let job = &self.jobs[index];
            let entry = job.transfer.entry(types::Fixed(job.file)).user_data(index as u64);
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
                None => self.waiting.push_back(index),
                Some(result) => {
                    self.free.push(index);
                    finished(job.token, result);
                }
            }
        }
    }

    /// Whether the file is still as long as it was.
    pub fn is_whole(&self, file: u32) -> bool {
        let open = &self.files[file as usize];
        fs::seek(&open.handle, SeekFrom::End(0)).is_ok_and(|size| size >= open.size)
    }

    /// The first hole in `range`, if one can be found cheaply. A block device has none.
    pub fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        let open = &mut self.files[file as usize];
        let mut start = if open.data.contains(&range.start) { open.data.end } else { range.start };
        while start < range.end {
            let data = match fs::seek(&open.handle, SeekFrom::Data(start)) {
                // Past the end of a file that has shrunk there are no zeros, only errors.
                Err(Errno::NXIO) => fs::seek(&open.handle, SeekFrom::End(0)),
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn run(io: &mut FileIo, op: Op, range: Range<u64>, data: &[Slice]) -> io::Result<()> {
        let mut result = io.submit(0, 7, op, range, data.iter().cloned());
        while result.is_none() {
            io.poll(|token, outcome| result = Some(outcome).filter(|_| token == 7));
        }
        result.unwrap()
    }

    #[test]
    fn every_engine_scatters_zeroes_and_finds_holes() {
        const MIB: u64 = 1 << 20;
        let (disk, memory) = (std::env::temp_dir(), "/dev/shm".into());
        for (mut io, folder) in [
            (FileIo::new().unwrap(), &disk),
            (FileIo::with_ring(None).unwrap(), &disk),
            (FileIo::new().unwrap(), &memory),
        ] {
            let file = tempfile::tempfile_in(folder).unwrap();
            file.set_len(8 * MIB).unwrap();
            io.add(file.try_clone().unwrap().into()).unwrap();
            let mut expected: Vec<u8> =
                (0..3 << 20).map(|at| (at % 251 + 1u32).to_le_bytes()[0]).collect();
            let buffer = Slice::anonymous(expected.len()).unwrap();
            buffer.write(0, &expected);
            // More pieces than one system call takes.
            let pieces: Vec<_> = (0..3072).map(|piece| buffer.slice(piece * 1024, 1024)).collect();
            run(&mut io, Op::Write, MIB..4 * MIB, &pieces).unwrap();
            assert_eq!(io.first_hole(0, 0..8 * MIB), Some(0..MIB));
            assert_eq!(io.first_hole(0, MIB..8 * MIB), Some(4 * MIB..8 * MIB));

            run(&mut io, Op::Zero, MIB + 512..2 * MIB + 1024, &[]).unwrap();
            run(&mut io, Op::Unmap, 3 * MIB + 512..3 * MIB + 9216, &[]).unwrap();
            run(&mut io, Op::Flush, 0..0, &[]).unwrap();
            expected[512..(1 << 20) + 1024].fill(0);
            expected[(2 << 20) + 512..(2 << 20) + 9216].fill(0);
            let mut stored = vec![0; expected.len()];
            file.read_exact_at(&mut stored, MIB).unwrap();
            assert!(stored == expected);

            file.set_len(2 * MIB).unwrap();
            let short = run(&mut io, Op::Read, MIB..4 * MIB, &pieces).unwrap_err();
            assert_eq!(short.kind(), io::ErrorKind::UnexpectedEof);
            assert_eq!(io.first_hole(0, 3 * MIB..8 * MIB), None);
        }
    }

    #[test]
    fn ring_refuses_to_open_a_file() {
        // Without io_uring there is no ring to escape through.
        let Ok(mut ring) = restricted_ring() else {
            return assert!(FileIo::new().unwrap().handle().is_none());
        };
        let open = opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), c"/dev/null".as_ptr()).build();
        // SAFETY: the path is a static string.
        unsafe { ring.submission().push(&open) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!(ring.completion().next().unwrap().result(), -libc::EACCES);
    }
}

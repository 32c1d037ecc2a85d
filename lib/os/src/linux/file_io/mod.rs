//! I/O on the files of one router worker.
//!
//! A read that the page cache can answer is one system call, which never waits. Other requests go
//! through the worker's [`Ring`], but for the calls that would wait for a frozen file system: those
//! go to that file system's threads, in `crew.rs`. The worker makes the ring's calls itself where
//! io_uring is forbidden, and all calls for a file in memory, since those never wait.

mod crew;
mod jobs;
mod mailbox;
mod open;
mod private_table;
mod ring;
#[cfg(test)]
mod tests;
mod transfer;
mod turns;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use slab::Slab;
use vblk_ring::{Awaited, Op};

use self::jobs::{Job, Jobs};
use self::open::Open;
use self::ring::Ring;
use self::transfer::Transfer;
use crate::Slice;

/// Plain calls for more than this are spread over turns, so that others get theirs.
const AT_ONCE: u64 = 1 << 20;
/// The most results that one turn takes.
const RESULTS_PER_TURN: usize = 1024;

pub struct FileIo {
    files: Slab<Open>,
    jobs: Jobs,
    /// For a request that is served at once.
    plain: Transfer,
    zeros: Slice,
}

impl FileIo {
    /// Must be called before the sandbox's filter, which forbids making an io_uring.
    pub fn new() -> io::Result<Self> {
        Self::with_ring(Ring::new())
    }

    fn with_ring(ring: io::Result<Ring>) -> io::Result<Self> {
        Ok(Self {
            files: Slab::new(),
            jobs: Jobs::new(ring)?,
            plain: Transfer::default(),
            zeros: Slice::anonymous(1 << 20)?,
        })
    }

    /// After [`Self::prepare_to_sleep`], this is readable once there are results for [`Self::poll`].
    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        Some(self.jobs.handle())
    }

    /// Returns the file's number. `fence` stays open for as long as there can be I/O on the file,
    /// even if this process dies. A lack of handles, threads or memory is an error for this file.
    pub fn add(&mut self, handle: OwnedFd, fence: Option<OwnedFd>) -> io::Result<u32> {
        let number = self.files.vacant_key().try_into().map_err(io::Error::other)?;
        let mut open = Open::new(handle, fence)?;
        self.jobs.add_file(number, &mut open)?;
        self.files.insert(open);
        Ok(number)
    }

    /// Why a file is served by system calls that wait for its device, if it is.
    pub fn why_blocking(&self, file: u32) -> Option<String> {
        let error = self.jobs.ring.as_ref().err()?;
        (!self.files[file as usize].in_memory).then(|| error.to_string())
    }

    /// How many bytes the file's file system has for any user, and how many with its reserve.
    pub fn room(&self, file: u32) -> Option<(u64, u64)> {
        self.files[file as usize].room()
    }

    /// The file must have no request in flight. The supervisor must still have it open, because
    /// the last close of a file can wait for a frozen file system.
    pub fn close(&mut self, file: u32) {
        self.jobs.remove_file(file, &self.files[file as usize]);
        self.files.remove(file as usize);
    }

    /// Whether the file is still as long as it was.
    pub fn is_whole(&mut self, file: u32) -> bool {
        self.files[file as usize].is_whole()
    }

    /// The first hole in `range`, if one can be found cheaply.
    pub fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        self.files[file as usize].first_hole(range)
    }

    /// From now on the file is whole only if it is this long.
    pub fn grown(&mut self, file: u32, size: u64) {
        self.files[file as usize].size = size;
    }

    /// Reads if that takes no wait, and returns whether it has. If not, the buffers may hold anything.
    #[inline]
    pub fn read_at_once(
        &mut self,
        file: u32,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> bool {
        let (open, len) = (&mut self.files[file as usize], range.end - range.start);
        if len > AT_ONCE || (open.in_ring && !open.cache_tries.is_due()) {
            return false;
        }
        self.plain.start(open.target(), Op::Read, range.start, len, data);
        if !open.in_ring {
            return self.plain.finish(open.handle.as_fd(), &self.zeros).is_ok();
        }
        let result = self.plain.read_cached(open.handle.as_fd());
        open.cache_tries.note(&result);
        result.is_ok()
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
        let in_ring = self.files[file as usize].in_ring;
        if op == Op::Read && in_ring && self.read_at_once(file, range.clone(), data.clone()) {
            return Some(Ok(()));
        }
        let open = &mut self.files[file as usize];
        let is_at_once = !in_ring && len <= AT_ONCE && (op == Op::Read || open.lane.is_none());
        if let Err(error) = open.prepare(op, &range) {
            return Some(Err(error));
        }
        if is_at_once {
            self.plain.start(open.target(), op, range.start, len, data);
            return Some(open.explain(self.plain.finish(open.handle.as_fd(), &self.zeros)));
        }
        let index = self.jobs.begin(file, token, op);
        self.jobs.all[index].transfer.start(open.target(), op, range.start, len, data);
        if open.access(op).is_none_or(|access| open.turns.enter(index, access)) {
            self.jobs.dispatch(index, open);
        }
        None
    }

    /// Whether [`Self::poll`] has something to hand to the kernel.
    pub fn has_unsent(&mut self) -> bool {
        self.jobs.has_unsent()
    }

    /// What the requests in flight wait for, if there are any.
    #[inline]
    pub fn awaited(&self) -> Option<Awaited> {
        self.jobs.awaited()
    }

    /// Must precede a sleep. Returns false if there is a result already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.jobs.prepare_to_sleep()
    }

    /// Hands over a batch of what was submitted, and reports what has finished.
    pub fn poll(&mut self, mut finished: impl FnMut(u32, io::Result<()>)) {
        self.jobs.awake();
        if self.jobs.is_empty() {
            return;
        }
        if let Some(index) = self.jobs.for_worker.pop_front() {
            let job = &self.jobs.all[index];
            let result = job.transfer.call(self.files[job.file as usize].handle.as_fd());
            self.advance(index, result, &mut finished);
        }
        self.jobs.hand_over(&self.files);
        for _ in 0..RESULTS_PER_TURN {
            let Some((index, result)) = self.jobs.next_result(&mut self.files) else { break };
            self.advance(index, result, &mut finished);
        }
    }

    /// Takes the result of a job's system call, and queues its next one or ends it.
    #[inline]
    fn advance(
        &mut self,
        index: usize,
        result: io::Result<usize>,
        finished: &mut impl FnMut(u32, io::Result<()>),
    ) {
        let job = &mut self.jobs.all[index];
        let Job { file, token, op, .. } = *job;
        let open = &mut self.files[file as usize];
        let Some(result) = job.transfer.advance(result, &self.zeros) else {
            return self.jobs.dispatch(index, open);
        };
        self.jobs.end(index);
        if open.access(op).is_some() {
            open.turns.leave();
            while let Some(next) = open.turns.next_to_start() {
                self.jobs.dispatch(next, open);
            }
        }
        finished(token, open.explain(result));
    }
}

//! I/O on the files of one router worker.
//!
//! A file in memory is served through [`Windows`] or by plain system calls, which there are twice
//! as fast as io_uring and never wait. Any other goes through the worker's [`Ring`], but for the
//! calls that would wait for a frozen file system: those go to that file system's threads, in
//! `crew.rs`. Where io_uring is forbidden, the worker makes the ring's calls itself.

mod crew;
mod jobs;
mod mailbox;
mod open;
mod private_table;
mod ring;
mod staging;
#[cfg(test)]
mod tests;
mod transfer;
mod turns;
mod windows;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use slab::Slab;
use vblk_ring::Op;

use self::jobs::{Job, Jobs};
use self::open::Open;
use self::ring::Ring;
use self::staging::Staging;
use self::transfer::Transfer;
use self::windows::Windows;
use crate::Slice;

/// Plain calls for more than this are spread over turns, so that others get theirs.
const AT_ONCE: u64 = 1 << 20;
/// The most results that one turn takes.
const RESULTS_PER_TURN: usize = 1024;

pub struct FileIo {
    files: Slab<Open>,
    jobs: Jobs,
    /// Small writes to files that have windows, and those of them that are in `staging`.
    small: VecDeque<usize>,
    staged: Vec<usize>,
    staging: Staging,
    windows: Windows,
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
            small: VecDeque::new(),
            staged: Vec::new(),
            staging: Staging::new()?,
            windows: Windows::default(),
            plain: Transfer::default(),
            zeros: Slice::anonymous(1 << 20)?,
        })
    }

    /// After [`Self::rest`], this is readable once there are results for [`Self::poll`].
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
        self.windows.close(file);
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
        let is_at_once = is_at_once && (op == Op::Read || open.lane.is_none());
        if let Err(error) = open.prepare(op, &range) {
            return Some(Err(error));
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
        let index = self.jobs.begin(file, token, op, range.clone());
        self.jobs.all[index].transfer.start(open.target(), op, range.start, len, data);
        if is_small {
            self.small.push_back(index);
        } else if open.access(op).is_none_or(|access| open.turns.enter(index, access)) {
            self.jobs.dispatch(index, open);
        }
        None
    }

    /// Whether [`Self::poll`] has something to hand to the kernel.
    pub fn has_unsent(&mut self) -> bool {
        !self.small.is_empty() || self.jobs.has_unsent()
    }

    /// Must precede a sleep, and returns how long that may be.
    pub fn rest(&mut self, now: Duration) -> Option<Duration> {
        let longest = self.windows.rest(now);
        if self.jobs.prepare_to_sleep() { longest } else { Some(Duration::ZERO) }
    }

    /// Makes as many of the small writes as fit into one system call.
    fn write_small(&mut self, finished: &mut impl FnMut(u32, io::Result<()>)) {
        let is_worth_it = self.small.len() > 1;
        for job in self.small.iter().take(32).map(|index| &self.jobs.all[*index]) {
            self.windows.foresee(job.file, job.range.start);
        }
        self.windows.prefetch();
        while !self.staging.is_full()
            && let Some(index) = self.small.pop_front()
        {
            let Job { file, range, transfer, .. } = &self.jobs.all[index];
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
                self.jobs.all[index].transfer.clear();
                self.jobs.end(index);
                finished(self.jobs.all[index].token, Ok(()));
            } else {
                self.write_plainly(index, finished);
            }
        }
        self.staged.clear();
    }

    fn write_plainly(&mut self, index: usize, finished: &mut impl FnMut(u32, io::Result<()>)) {
        let job = &mut self.jobs.all[index];
        let result = job.transfer.finish(self.files[job.file as usize].handle.as_fd(), &self.zeros);
        self.windows.note(job.file, &job.range, result.is_ok());
        finished(job.token, result);
        self.jobs.end(index);
    }

    /// Hands over a batch of what was submitted, and reports what has finished.
    pub fn poll(&mut self, mut finished: impl FnMut(u32, io::Result<()>)) {
        self.jobs.awake();
        if self.jobs.is_empty() {
            return;
        }
        while !self.small.is_empty() {
            self.write_small(&mut finished);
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
        if open.has_windows && op.writes() {
            self.windows.note(file, &job.range, op == Op::Write && result.is_ok());
        }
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

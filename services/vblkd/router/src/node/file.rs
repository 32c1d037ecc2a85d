//! The node of a file or block device, which the router serves itself.
//!
//! A file that may have lost data, because a flush has failed or it has been cut short, fails
//! every request from then on.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use vblk_os::Slice;
use vblk_ring::{Extent, Op, Status};

use super::parts::Plan;
use crate::Event;
use crate::buffers::BufferPool;
use crate::data::{Data, Lists};
use crate::peers::Flag;
use crate::request::{Id, Request};

/// The least time between two reports of a file's errors.
const BETWEEN_FAULTS: Duration = Duration::from_secs(1);

/// What a file system has left, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// For any user.
    pub available: u64,
    /// With what it keeps back, some of which root may use.
    pub free: u64,
}

/// The system's side of file I/O.
pub trait Files {
    /// Returns the result, or `None` if `Router::file_finished` will be told it with `token`.
    /// A flush is for the whole file if its range is empty. Otherwise the range begins at zero.
    fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice> + Clone,
    ) -> Option<io::Result<()>>;

    /// Reads if that takes no wait, and returns whether it has. If not, the buffers may hold anything.
    fn read_at_once(
        &mut self,
        _file: u32,
        _range: Range<u64>,
        _data: impl Iterator<Item = Slice>,
    ) -> bool {
        false
    }

    /// Whether the file is still as long as it was.
    fn is_whole(&mut self, file: u32) -> bool;

    /// The first part of `range` that is known to be a hole.
    fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>>;

    /// What the file's file system has left, if that can be known.
    fn room(&mut self, _file: u32) -> Option<Room> {
        None
    }

    /// Lets go of a file that has no request in flight.
    fn close(&mut self, _file: u32) {}
}

/// What has become of a request that was given to a file.
pub(crate) enum Progress {
    /// A result comes later.
    Pending,
    /// A query has this answer.
    Answered(Status),
    /// The system has returned this, for [`File::judge`].
    Returned(io::Result<()>),
}

pub(crate) struct File {
    /// Among the [`Files`].
    pub number: u32,
    /// Shared by all workers that have the file, as only one of them may be told of a loss.
    pub failure: Arc<Flag>,
    /// For data that cannot be used in place.
    pub bounce: BufferPool,
    /// The low address bits that a buffer must not have.
    misaligned: usize,
    /// No error is reported before this time.
    quiet_until: Duration,
    /// One flush runs at a time, because the kernel tells only one of them of an error. These
    /// are the requests that it answers, and those that came too late for it.
    flushing: Vec<Id>,
    next_flush: Vec<Id>,
    /// The next flush must cover all below this offset, which is `u64::MAX` for the whole file.
    next_flush_end: u64,
}

/// Samples one word of each sector, and the last byte, since a file can be cut inside a sector.
fn has_zeros(slice: &Slice) -> bool {
    (0..slice.len()).step_by(512).any(|at| slice.len() - at < 8 || slice.load::<u64>(at) == 0)
        || slice.len().checked_sub(1).is_some_and(|last| slice.load::<u8>(last) == 0)
}

impl File {
    pub fn new(number: u32, alignment: usize, bounce: Slice, failure: Arc<Flag>) -> Self {
        Self {
            number,
            failure,
            bounce: BufferPool::new(bounce),
            misaligned: alignment - 1,
            quiet_until: Duration::ZERO,
            flushing: Vec::new(),
            next_flush: Vec::new(),
            next_flush_end: 0,
        }
    }

    #[inline]
    pub fn plan(&self, request: &Request, extent: Extent, lists: &Lists) -> Plan {
        let needs_buffer = !self.can_use_in_place(request, lists);
        Plan { needs_buffer, ..Plan::new(request.op, extent, needs_buffer) }
    }

    #[inline]
    fn can_use_in_place(&self, request: &Request, lists: &Lists) -> bool {
        let is_aligned = |it: Slice| (it.as_ptr().addr() | it.len()) & self.misaligned == 0;
        !request.data.has_gaps
            && (self.misaligned == 0
                || lists.slices(&request.data, request.extent.len).all(is_aligned))
    }

    /// Reads from `offset` into the buffers of a request that is at a node above, if the file
    /// answers at once. Returns false if it does not, or if anything is amiss.
    #[inline]
    pub fn read_at_once(
        &self,
        request: &Request,
        offset: u64,
        lists: &Lists,
        files: &mut impl Files,
    ) -> bool {
        let len = request.extent.len;
        let data = || lists.slices(&request.data, len);
        !self.failure.is_set()
            && self.can_use_in_place(request, lists)
            && files.read_at_once(self.number, offset..offset + len, data())
            && (!data().any(|it| has_zeros(&it)) || files.is_whole(self.number))
    }

    /// Starts any request but a flush.
    #[inline]
    pub fn start(
        &self,
        id: Id,
        request: &Request,
        lists: &mut Lists,
        files: &mut impl Files,
    ) -> Progress {
        let Request { op, extent, .. } = *request;
        if op.is_query() {
            return match files.is_whole(self.number) {
                true => Progress::Answered(self.answer_query(request, lists, files)),
                false => Progress::Returned(Err(ErrorKind::UnexpectedEof.into())),
            };
        }
        let bounce = self.bounce.bytes_of(request.buffer, extent.len);
        if let Some(bounce) = bounce.as_ref().filter(|_| op == Op::Write) {
            lists.gather(&request.data, bounce);
        }
        let bounce = bounce.map(Data::stable);
        let data = lists.slices(bounce.as_ref().unwrap_or(&request.data), extent.len);
        let result = files.submit(self.number, id, op, extent.offset..extent.end(), data);
        result.map_or(Progress::Pending, Progress::Returned)
    }

    fn answer_query(&self, request: &Request, lists: &mut Lists, files: &mut impl Files) -> Status {
        let start = request.extent.offset;
        let end = request.extent.end();
        if request.op != Op::Holes {
            let is_hole = files.first_hole(self.number, start..end) == Some(start..end);
            return if is_hole { Status::Ok } else { Status::HasData };
        }
        let mut at = start;
        while let Some(hole) = files.first_hole(self.number, at..end)
            && lists.note_hole(&request.data, hole.start - start..hole.end - start)
        {
            at = hole.end;
        }
        Status::Ok
    }

    /// Has a request wait for the next flush that starts. An `end` of zero is that of the file.
    pub fn queue_flush(&mut self, id: Id, end: u64) {
        self.next_flush.push(id);
        self.next_flush_end = self.next_flush_end.max(if end == 0 { u64::MAX } else { end });
    }

    /// Starts a flush, if one is wanted and none is running. If it ends at once, returns the
    /// request that stands for it, and its result.
    pub fn start_flush(&mut self, files: &mut impl Files) -> Option<(Id, io::Result<()>)> {
        if !self.flushing.is_empty() {
            return None;
        }
        std::mem::swap(&mut self.flushing, &mut self.next_flush);
        let first = *self.flushing.first()?;
        let end = std::mem::take(&mut self.next_flush_end);
        let range = 0..if end == u64::MAX { 0 } else { end };
        let result = match self.failure.is_set() {
            true => Err(ErrorKind::Other.into()),
            false => files.submit(self.number, first, Op::Flush, range, std::iter::empty())?,
        };
        Some((first, result))
    }

    /// Takes the requests that the flush which has just ended answers.
    pub fn take_flushed(&mut self) -> impl Iterator<Item = Id> {
        self.flushing.drain(..)
    }

    /// Turns what the system has returned into the request's status, and into what the supervisor
    /// must hear of. A read that was bounced gets its data.
    #[inline]
    pub fn judge(
        &mut self,
        request: &Request,
        mut result: io::Result<()>,
        now: Duration,
        lists: &Lists,
        files: &mut impl Files,
        events: &mut Vec<Event>,
    ) -> Status {
        let Request { op, extent, .. } = *request;
        if result.is_ok() {
            let bounce = self.bounce.bytes_of(request.buffer, extent.len);
            if let Some(bounce) = bounce.filter(|_| op == Op::Read) {
                lists.scatter(&request.data, &bounce);
            }
            // A write past the end of a file that was cut short leaves a hole where the data was.
            let may_be_hole =
                op == Op::Read && lists.slices(&request.data, extent.len).any(|it| has_zeros(&it));
            if (op == Op::Flush || may_be_hole) && !files.is_whole(self.number) {
                result = Err(ErrorKind::UnexpectedEof.into());
            }
        }
        match result {
            // Also what was in flight at the failure: it may have met the loss.
            _ if self.failure.is_set() => Status::Io,
            Ok(()) => Status::Ok,
            Err(error) => self.judge_error(request, &error, now, events),
        }
    }

    #[cold]
    fn judge_error(
        &mut self,
        request: &Request,
        error: &io::Error,
        now: Duration,
        events: &mut Vec<Event>,
    ) -> Status {
        let Request { op, extent, node, .. } = *request;
        if op == Op::Flush || error.kind() == ErrorKind::UnexpectedEof {
            // A later flush would succeed, and a later write would grow the file again; either
            // would hide that data is gone.
            let reason = match error.kind() {
                ErrorKind::UnexpectedEof => "the file has been cut short".into(),
                _ => format!("a flush failed, so writes may be lost: {error}"),
            };
            self.failure.set();
            events.push(Event::Failed { node, reason });
        } else if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            return Status::Full;
        } else if now >= self.quiet_until {
            self.quiet_until = now + BETWEEN_FAULTS;
            let what = format!("{op:?} at byte {} failed: {error}", extent.offset);
            events.push(Event::Faulted { node, what });
        }
        Status::Io
    }
}

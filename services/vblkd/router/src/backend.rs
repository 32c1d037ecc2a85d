//! The nodes that the router serves itself: files and block devices.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use vblk_os::Slice;
use vblk_ring::{Extent, Legs, Op, Status};

use crate::data::{Data, Lists};
use crate::flow::Request;
use crate::node::{Node, State};
use crate::pool::Pool;
use crate::{Class, Event, Id, Room, Router};

/// The system's side of file I/O.
pub trait Files {
    /// Returns the result, or `None` if [`Router::file_finished`] will be told it with `token`.
    fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice> + Clone,
    ) -> Option<io::Result<()>>;

    /// Whether [`Self::submit`] is sure to return the result of a read of this length.
    fn reads_at_once(&self, _file: u32, _len: u64) -> bool {
        false
    }

    /// A hint that a read from here is about to be submitted.
    fn foresee(&mut self, _file: u32, _offset: u64) {}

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

const BETWEEN_FAULTS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct File {
    number: u32,
    /// The low address bits that a buffer must not have.
    misaligned: usize,
    quiet_until: Duration,
    /// One flush runs at a time, because the kernel tells only one of them of an error. These
    /// are the requests that it answers, and those that came too late for it.
    flushing: Vec<Id>,
    next_flush: Vec<Id>,
}

impl File {
    /// Whether the request's buffers can go to the file as they are.
    pub fn suits(&self, lists: &Lists, request: &Request) -> bool {
        let is_aligned = |it: Slice| (it.as_ptr().addr() | it.len()) & self.misaligned == 0;
        !request.data.has_gaps
            && (self.misaligned == 0
                || lists.slices(&request.data, request.extent.len).all(is_aligned))
    }
}

/// Samples one word of each sector, and the last byte: a mapping pads a file's last page with zeros.
fn has_zeros(slice: &Slice) -> bool {
    (0..slice.len()).step_by(512).any(|at| slice.len() - at < 8 || slice.load::<u64>(at) == 0)
        || slice.len().checked_sub(1).is_some_and(|last| slice.load::<u8>(last) == 0)
}

impl<F: Files> Router<F> {
    /// Serves `node` from a file whose buffers must be multiples of `alignment`. `bounce` is
    /// [`crate::POOL_BYTES`] of memory for those that it cannot use.
    pub fn add_file(&mut self, node: usize, number: u32, alignment: usize, bounce: Slice) {
        let (misaligned, lower) = (alignment - 1, Some(bounce));
        let file = Some(File { number, misaligned, ..File::default() });
        *self.define(node) =
            Node { state: State::Serving, file, lower, pool: Pool::new(), ..Node::default() };
    }

    /// The number that a node's file has among the [`Files`].
    pub fn file_of(&self, node: usize) -> Option<u32> {
        Some(self.nodes.get(node)?.file.as_ref()?.number)
    }

    /// Takes the result that [`Files::submit`] left for later.
    pub fn file_finished(&mut self, token: u32, result: io::Result<()>) {
        self.take_result(token, result);
        self.settle();
    }

    /// Follows the leases that a read of a disk is about to take, to give its file a head start.
    #[inline]
    pub fn foresee(&mut self, disk: usize, mut offset: u64) -> Option<()> {
        let mut edge = self.nodes.get(disk)?.children.first()?.as_ref()?;
        loop {
            let node = self.nodes.get(edge.node).filter(|_| offset < edge.size)?;
            if let Some(file) = &node.file {
                self.files.foresee(file.number, offset);
                return Some(());
            }
            let (_, legs) =
                node.leases.find(false, Extent { export: edge.export, offset, len: 0 })?;
            let leg = legs.iter().next()?;
            (edge, offset) = (node.children.get(usize::from(leg.child))?.as_ref()?, leg.offset);
        }
    }

    /// Serves a leased read from a file that answers at once. No revoke can come in between, so it
    /// needs no leg. Returns false if anything is amiss, which a leg then finds out properly.
    #[inline]
    pub(crate) fn read_at_once(&mut self, id: Id, legs: &Legs) -> bool {
        let request = &self.requests[id as usize];
        let (node, len) = (&self.nodes[request.node], request.extent.len);
        if let (Op::Read, None, 1, Some(leg)) =
            (request.op, &node.upper, legs.len(), legs.iter().next())
            && !request.is_timed
            && let Ok(edge) = node.child(leg.child)
            && let Some(Node { state: State::Serving, file: Some(file), .. }) =
                self.nodes.get(edge.node)
            && self.files.reads_at_once(file.number, len)
            && edge.stops(Op::Read, leg.offset, len).is_none()
            && file.suits(&self.lists, request)
        {
            let data = || self.lists.slices(&request.data, len);
            let result =
                self.files.submit(file.number, id, Op::Read, leg.offset..leg.offset + len, data());
            let is_done = result.expect("it reads at once").is_ok()
                && (!data().any(|it| has_zeros(&it)) || self.files.is_whole(file.number));
            if let Some(meters) = self.meters.as_ref().filter(|_| is_done) {
                meters.counters.count_arrival(edge.node, Class::Read, len, false);
            }
            return is_done;
        }
        false
    }

    pub(crate) fn serve_from_file(&mut self, id: Id) {
        let request = &self.requests[id as usize];
        let node = &mut self.nodes[request.node];
        let Some(file) = &mut node.file else { return };
        let (op, range) = (request.op, request.extent.offset..request.extent.end());
        match op {
            Op::Flush => {
                file.next_flush.push(id);
                self.start_flush(request.node);
            }
            _ if op.is_query() && !self.files.is_whole(file.number) => {
                self.take_result(id, Err(ErrorKind::UnexpectedEof.into()));
            }
            Op::IsBlank | Op::IsZero => {
                let empty = self.files.first_hole(file.number, range.clone()) == Some(range);
                self.end(id, if empty { Status::Ok } else { Status::HasData });
            }
            Op::Holes => {
                let mut at = range.start;
                while let Some(hole) = self.files.first_hole(file.number, at..range.end)
                    && self
                        .lists
                        .note_hole(&request.data, hole.start - range.start..hole.end - range.start)
                {
                    at = hole.end;
                }
                self.end(id, Status::Ok);
            }
            _ => {
                let bounce = request.buffer_in(&node.lower);
                if let Some(bounce) = bounce.as_ref().filter(|_| op == Op::Write) {
                    self.lists.gather(&request.data, bounce);
                }
                let bounce = bounce.map(Data::stable);
                let data =
                    self.lists.slices(bounce.as_ref().unwrap_or(&request.data), request.extent.len);
                if let Some(result) = self.files.submit(file.number, id, op, range, data) {
                    self.take_result(id, result);
                }
            }
        }
    }

    fn start_flush(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some(file) = node.file.as_mut().filter(|file| file.flushing.is_empty()) else { return };
        std::mem::swap(&mut file.flushing, &mut file.next_flush);
        let Some(&first) = file.flushing.first() else { return };
        let result = match node.state {
            State::Failed => Some(Err(ErrorKind::Other.into())),
            _ => self.files.submit(file.number, first, Op::Flush, 0..0, std::iter::empty()),
        };
        if let Some(result) = result {
            self.take_result(first, result);
        }
    }

    fn take_result(&mut self, id: Id, mut result: io::Result<()>) {
        let request = &mut self.requests[id as usize];
        // A client's missing memory is no fault of the file's, or a mirror would put a leg out.
        if request.data.volatile
            && result.as_ref().is_err_and(vblk_os::is_bad_address)
            && !std::mem::replace(&mut request.data.has_gaps, true)
        {
            return self.arrive(id);
        }
        let (index, op) = (request.node, request.op);
        let node = &mut self.nodes[index];
        let Some(file) = &mut node.file else { return };
        let bounce = request.buffer_in(&node.lower).filter(|_| op == Op::Read && result.is_ok());
        if let Some(bounce) = bounce {
            self.lists.scatter(&request.data, &bounce);
        }
        // A write past the end of a file that was cut short leaves a hole where the data was.
        let may_be_hole = op == Op::Read
            && self.lists.slices(&request.data, request.extent.len).any(|it| has_zeros(&it));
        if result.is_ok() && (op == Op::Flush || may_be_hole) && !self.files.is_whole(file.number) {
            result = Err(ErrorKind::UnexpectedEof.into());
        }
        let status = match &result {
            // Also what was in flight at the failure: it may have met the loss.
            _ if node.state == State::Failed => Status::Io,
            Ok(()) => Status::Ok,
            Err(error) if op == Op::Flush || error.kind() == ErrorKind::UnexpectedEof => {
                // A later flush would succeed, and a later write would grow the file again;
                // either would hide that data is gone.
                let reason = match error.kind() {
                    ErrorKind::UnexpectedEof => "the file has been cut short".into(),
                    _ => format!("a flush failed, so writes may be lost: {error}"),
                };
                node.state = State::Failed;
                self.events.push(Event::Failed { node: index, reason });
                Status::Io
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                Status::Full
            }
            Err(error) => {
                if self.now >= file.quiet_until {
                    file.quiet_until = self.now + BETWEEN_FAULTS;
                    let what = format!("{op:?} at byte {} failed: {error}", request.extent.offset);
                    self.events.push(Event::Faulted { node: index, what });
                }
                Status::Io
            }
        };
        if op == Op::Flush {
            self.ended.extend(file.flushing.drain(..).map(|id| (id, status)));
            return self.start_flush(index);
        }
        if status == Status::Full {
            self.note_full(index);
        }
        self.end(id, status);
    }
}

//! The sending half of a stream: a ring of the ranges of kept memory that have still to go out.
//!
//! A reply is sent only once it has been committed here. The tally says how much of the ring has
//! gone, so a successor goes on from the very next byte. Headers are copied into a ring of bytes.
//! A read's data goes out from where it was read to.

use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::net::{Shutdown, shutdown};
use vblk_os::Slice;
use vblk_os::stream::Tally;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::journal::{Records, may_be_killed, narrow};
use super::{Damaged, MAX_POSITION};

/// The most ranges that a protocol may have queued: one for each push, and one more.
pub const MAX_SEGMENTS: usize = 1024;
/// Twice that, so that the ring cannot overflow whatever a predecessor has left in it.
const RING_LEN: usize = 2 * MAX_SEGMENTS;
pub const RING_BYTES: usize = RING_LEN * size_of::<Segment>();
const NO_REQUEST: u32 = u32::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Segment {
    offset: u32,
    len: u32,
    /// The request whose reply ends with it, or [`NO_REQUEST`].
    ends: u32,
}

impl Segment {
    fn request(self) -> Option<usize> {
        (self.ends != NO_REQUEST).then_some(self.ends as usize)
    }
}

/// Which parts of the two rings are in use.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Queued {
    /// How many bytes were sent before the first segment.
    position: u64,
    first: u16,
    count: u16,
    /// Where the next header goes in the ring of bytes.
    next_byte: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    Writable,
    Full,
    Ended,
}

pub struct Outbox {
    records: Records,
    tally: Tally,
    /// All of the stream's memory, in which segments are offsets.
    memory: Slice,
    ring: Slice,
    bytes: Slice,
    queued: Queued,
    output: Output,
}

impl Outbox {
    pub(super) fn open(
        records: Records,
        tally: Tally,
        memory: Slice,
        ring: Slice,
        bytes: Slice,
    ) -> Result<Self, Damaged> {
        let queued = records.load(0);
        let outbox = Self { records, tally, memory, ring, bytes, queued, output: Output::Writable };
        if outbox.is_sound() { Ok(outbox) } else { Err(Damaged("place in the output")) }
    }

    fn is_sound(&self) -> bool {
        let Queued { position, count, next_byte, .. } = self.queued;
        let is_inside =
            |it: Segment| self.memory.get(it.offset as usize, it.len as usize).is_some();
        let len: u64 = self.segments().map(|it| u64::from(it.len)).sum();
        usize::from(count) <= MAX_SEGMENTS
            && (next_byte as usize) < self.bytes.len()
            && self.segments().all(is_inside)
            && position < MAX_POSITION
            && (position..=position + len).contains(&self.sent())
    }

    /// Where the segment that is `index` places behind the first lies in the ring.
    #[inline]
    fn place(&self, index: u16) -> usize {
        usize::from(self.queued.first.wrapping_add(index)) % RING_LEN * size_of::<Segment>()
    }

    fn segments(&self) -> impl Iterator<Item = Segment> {
        (0..self.queued.count).map(|index| self.ring.load(self.place(index)))
    }

    /// The requests whose whole replies are queued.
    pub fn answered(&self) -> impl Iterator<Item = usize> {
        self.segments().filter_map(Segment::request)
    }

    pub(super) fn sent(&self) -> u64 {
        self.tally.count()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued.count == 0
    }

    /// Whether the socket takes no more for now.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.output == Output::Full
    }

    /// Whether nothing more can be sent. What is queued from then on is dropped.
    pub fn has_ended(&self) -> bool {
        self.output == Output::Ended
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.is_empty() && !self.is_full()
    }

    pub(super) fn event(&mut self) {
        if self.is_full() {
            self.output = Output::Writable;
        }
    }

    /// Queues a copy of `bytes`.
    #[inline]
    pub fn push_bytes(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let at = self.queued.next_byte as usize;
            let (here, rest) = bytes.split_at(bytes.len().min(self.bytes.len() - at));
            let copy = self.bytes.slice(at, here.len());
            copy.write(0, here);
            let end = at + here.len();
            self.queued.next_byte = if end == self.bytes.len() { 0 } else { narrow(end) };
            self.push_data(&copy);
            bytes = rest;
        }
    }

    /// Queues a part of the stream's buffers, which must stay as it is until its request has ended.
    #[inline]
    pub fn push_data(&mut self, data: &Slice) {
        let offset = narrow(data.as_ptr().addr() - self.memory.as_ptr().addr());
        let segment = Segment { offset, len: narrow(data.len()), ends: NO_REQUEST };
        // This place is not in use, so there is nothing to undo.
        self.ring.store(self.place(self.queued.count), &segment);
        self.queued.count += 1;
    }

    /// Ends the message that the last pushes have made, and adds it to the open transaction.
    /// `ends` is the request that is over once it has been sent.
    #[inline]
    pub fn finish_message(&mut self, ends: Option<usize>) {
        let at = self.place(self.queued.count - 1) + std::mem::offset_of!(Segment, ends);
        self.ring.store(at, &ends.map_or(NO_REQUEST, narrow));
        self.records.store(0, &self.queued);
    }

    /// Commits, and sends as much as one system call takes.
    pub(super) fn send(&mut self, socket: BorrowedFd) {
        self.records.commit();
        if self.output != Output::Writable {
            return;
        }
        let skip = usize::try_from(self.sent() - self.queued.position).unwrap_or(usize::MAX);
        let result = self.tally.send(socket, &self.memory, self.ranges(), skip);
        may_be_killed();
        match result.map_err(|error| error.kind()) {
            Ok(()) | Err(ErrorKind::Interrupted) => {}
            Err(ErrorKind::WouldBlock) => self.output = Output::Full,
            Err(_) => self.end(socket),
        }
    }

    /// The queued segments, with neighbours in memory joined: a run of headers is one range.
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let range = |it: Segment| it.offset as usize..(it.offset + it.len) as usize;
        let mut ranges = self.segments().map(range).peekable();
        std::iter::from_fn(move || {
            let mut range = ranges.next()?;
            while let Some(next) = ranges.next_if(|next| next.start == range.end) {
                range.end = next.end;
            }
            Some(range)
        })
    }

    /// Sends no more. The socket is shut so that no successor does either, after half a reply.
    pub(super) fn end(&mut self, socket: BorrowedFd) {
        let _ = shutdown(socket, Shutdown::Write);
        self.output = Output::Ended;
    }

    /// Forgets what has been sent or never will be, up to the next request that is over with that.
    /// The caller frees the request and calls again. When there is none, all of that is committed.
    #[inline]
    pub fn next_ended(&mut self) -> Option<usize> {
        let sent = self.sent();
        while !self.is_empty() {
            let segment: Segment = self.ring.load(self.place(0));
            let end = self.queued.position + u64::from(segment.len);
            if end > sent && !self.has_ended() {
                break;
            }
            self.queued.position = end;
            self.queued.first = self.queued.first.wrapping_add(1);
            self.queued.count -= 1;
            if let Some(request) = segment.request() {
                return Some(request);
            }
        }
        if self.is_empty() {
            // Both rings start over, so that a light load touches few pages.
            self.queued = Queued { position: sent, ..Queued::default() };
        }
        self.records.store(0, &self.queued);
        self.records.commit();
        None
    }
}

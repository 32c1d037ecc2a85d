//! The receiving half of a stream: reads many small requests at once, and large payloads in place.
//!
//! Before each read, the inbox commits where the bytes are to land. The tally then says how many
//! did, so a successor finds each of them without the read having returned.
//!
//! The socket is edge-triggered, so `readable` is cleared only when it is known to be empty.

use std::io::ErrorKind;
use std::os::fd::BorrowedFd;

use vblk_os::Slice;
use vblk_os::stream::Tally;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::journal::{Records, may_be_killed};
use super::{Damaged, MAX_POSITION};

pub const CAPACITY: usize = 128 << 10;
/// From this size on, a system call for each payload costs less than a copy.
const LARGE_PAYLOAD: usize = 32 << 10;

/// Positions in all that the client has ever sent.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Positions {
    /// Of the buffer's first byte. Bytes before it are received straight into a payload.
    origin: u64,
    /// Of the first byte that has not been dealt with.
    consumed: u64,
    /// Of the end of the latest payload.
    payload_end: u64,
}

pub struct Inbox {
    records: Records,
    tally: Tally,
    buffer: Slice,
    positions: Positions,
    /// The tally's count.
    received: u64,
    /// What a request has before its payload.
    header_len: usize,
    readable: bool,
    /// The end of the stream lies behind what is left to read, and no event will announce it.
    closing: bool,
    /// The last read failed.
    has_failed: bool,
    ended: bool,
}

/// How far `to` lies beyond `from`, if at all.
#[inline]
fn distance(from: u64, to: u64) -> usize {
    usize::try_from(to.saturating_sub(from)).unwrap_or(usize::MAX)
}

impl Inbox {
    pub(super) fn open(records: Records, tally: Tally, buffer: Slice) -> Result<Self, Damaged> {
        let mut inbox = Self {
            positions: records.load(0),
            records,
            tally,
            buffer,
            received: 0,
            header_len: 0,
            readable: false,
            closing: false,
            has_failed: false,
            ended: false,
        };
        inbox.count_received();
        let Positions { origin, consumed, .. } = inbox.positions;
        let is_sound = (consumed..MAX_POSITION).contains(&inbox.received)
            && distance(origin, inbox.received) <= CAPACITY;
        if is_sound { Ok(inbox) } else { Err(Damaged("place in the input")) }
    }

    /// Takes note of what the last read brought. What went into a payload has been dealt with.
    fn count_received(&mut self) {
        self.received = self.tally.count();
        let in_place = self.positions.origin.min(self.received);
        self.positions.consumed = self.positions.consumed.max(in_place);
    }

    pub(super) fn received(&self) -> u64 {
        self.received
    }

    pub fn set_header_len(&mut self, header_len: usize) {
        self.header_len = header_len;
    }

    pub(super) fn event(&mut self, closed: bool) {
        self.readable = !self.ended;
        self.closing |= closed;
    }

    pub fn is_readable(&self) -> bool {
        self.readable
    }

    pub fn is_closing(&self) -> bool {
        self.closing || self.ended
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// How many bytes wait to be consumed.
    #[inline]
    pub fn len(&self) -> usize {
        distance(self.positions.consumed, self.received)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where those bytes start in the buffer.
    #[inline]
    fn start(&self) -> usize {
        distance(self.positions.origin, self.positions.consumed)
    }

    /// Copies as many of the waiting bytes as fit `into`, and returns them.
    #[inline]
    pub fn peek<'a>(&self, into: &'a mut [u8]) -> &'a [u8] {
        let len = into.len().min(self.len());
        self.buffer.read(self.start(), &mut into[..len]);
        &into[..len]
    }

    /// Consumes a header of `len` bytes, which a payload of `payload_len` bytes follows.
    #[inline]
    pub fn consume(&mut self, len: usize, payload_len: u64) {
        self.positions.consumed += len as u64;
        self.positions.payload_end = self.positions.consumed.saturating_add(payload_len);
        self.records.store(0, &self.positions);
    }

    /// How much of the payload has yet to be consumed.
    #[inline]
    pub fn missing(&self) -> usize {
        distance(self.positions.consumed, self.positions.payload_end)
    }

    /// Moves what has come of the payload into `payload`, or drops it if that is empty. Returns
    /// whether the payload is whole.
    pub fn take_payload(&mut self, payload: &[Slice]) -> bool {
        let len = self.missing().min(self.len());
        if len > 0 {
            let mut skip = total_len(payload).saturating_sub(self.missing());
            let (mut from, end) = (self.start(), self.start() + len);
            for slice in payload {
                let at = skip.min(slice.len());
                let here = (slice.len() - at).min(end - from);
                slice.copy_from(at, &self.buffer.slice(from, here));
                skip -= at;
                from += here;
            }
            self.positions.consumed += len as u64;
            self.records.store(0, &self.positions);
        }
        self.missing() == 0
    }

    /// Commits, and reads once: the rest of the payload in place, unless `payload` is empty, and
    /// what follows it into the buffer.
    pub(super) fn read(&mut self, socket: BorrowedFd, payload: &[Slice]) {
        let payload_len = total_len(payload);
        let is_in_place = self.is_empty() && (1..=payload_len).contains(&self.missing());
        let (payload, skip) = if is_in_place {
            self.positions.origin = self.positions.payload_end;
            (payload, payload_len - self.missing())
        } else {
            self.compact();
            (&[][..], 0)
        };
        self.records.store(0, &self.positions);
        self.records.commit();

        // One large write is usually followed by another, whose payload should not land here.
        let is_large = is_in_place && payload_len >= LARGE_PAYLOAD;
        let limit = if is_large { self.header_len } else { CAPACITY };
        let end = distance(self.positions.origin, self.received);
        let room = self.buffer.slice(end, limit - end);
        let result = self.tally.receive(socket, payload.iter().chain([&room]), skip);
        may_be_killed();
        self.count_received();

        let had_failed = std::mem::take(&mut self.has_failed);
        match result.map_err(|error| error.kind()) {
            Ok(received) if received.len > 0 => self.readable = self.closing || !received.drained,
            Err(ErrorKind::Interrupted) => {}
            // So any report of a hang-up was a stale one.
            Err(ErrorKind::WouldBlock) => {
                self.readable = false;
                self.closing = false;
            }
            // A reset is reported once, and ahead of the bytes that came before it.
            Err(_) if !had_failed => {
                self.has_failed = true;
                self.closing = true;
            }
            _ => {
                self.readable = false;
                self.ended = true;
            }
        }
    }

    /// Moves the waiting bytes to the start of the buffer, unless that would overwrite some of
    /// them: a successor may need them where they are. They are less than a header, so in that
    /// case they end in the buffer's first half or so.
    fn compact(&mut self) {
        if self.len() <= self.start() {
            // The bytes that are overwritten must stay consumed.
            self.records.commit();
            self.buffer.copy_from(0, &self.buffer.slice(self.start(), self.len()));
            self.positions.origin = self.positions.consumed;
        }
    }
}

#[inline]
fn total_len(slices: &[Slice]) -> usize {
    slices.iter().map(Slice::len).sum()
}

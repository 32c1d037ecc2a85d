//! The receiving half of a socket: reads many small requests at once, and large payloads in place.
//!
//! The socket is edge-triggered, so `readable` is cleared only when it is known to be empty.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;

use vblk_os::{Slice, socket};

pub const CAPACITY: usize = 128 << 10;
/// From this size on, a system call for each payload costs less than a copy.
const LARGE_PAYLOAD: usize = 32 << 10;

pub struct Inbox {
    bytes: Box<[u8]>,
    /// What a request has before its payload.
    header_len: usize,
    start: usize,
    end: usize,
    readable: bool,
    /// The end of the stream lies behind what is left to read, and no event will announce it.
    closing: bool,
    ended: bool,
}

impl Inbox {
    pub fn new(header_len: usize) -> Self {
        let bytes = vec![0; CAPACITY].into();
        Self { bytes, header_len, start: 0, end: 0, readable: false, closing: false, ended: false }
    }

    pub fn set_header_len(&mut self, header_len: usize) {
        self.header_len = header_len;
    }

    pub fn event(&mut self, closed: bool) {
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

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
    }

    /// Reads once: into `payload` from `offset` on, and then into the inbox, which must be empty
    /// if there is a payload. Returns how many bytes the payload got.
    pub fn read(&mut self, socket: &OwnedFd, payload: &[Slice], offset: usize) -> usize {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let payload_len: usize = payload.iter().map(Slice::len).sum();
        // One large write is usually followed by another, whose payload should not land here.
        let limit = if payload_len >= LARGE_PAYLOAD { self.header_len } else { CAPACITY };
        match socket::receive(socket, payload, offset, &mut self.bytes[self.end..limit]) {
            Ok(received) if received.len > 0 => {
                self.readable = self.closing || !received.drained;
                let in_place = received.len.min(payload_len - offset);
                self.end += received.len - in_place;
                return in_place;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            // So any report of a hang-up was a stale one.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                (self.readable, self.closing) = (false, false);
            }
            _ => (self.readable, self.ended) = (false, true),
        }
        0
    }
}

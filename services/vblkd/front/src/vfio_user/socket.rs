//! Whole messages in, replies out, and never a wait.
//!
//! A doorbell is a message, so one read takes as many as there are, and none allocates. The kernel
//! ends a read with the first bytes that carry handles, so those belong to its last message.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use vblk_os::Interest;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Port, unix};

/// The most data in one access to a region.
pub const MAX_DATA: usize = 4096;
const MAX_MESSAGE: usize = 2 * MAX_DATA;

const TYPE: u32 = 0xf;
const REPLY: u32 = 1;
const NO_REPLY: u32 = 1 << 4;
const ERROR: u32 = 1 << 5;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    id: u16,
    pub command: u16,
    size: u32,
    flags: u32,
    error: u32,
}

pub struct Socket {
    handle: OwnedFd,
    /// Nothing has come back as "would block" since the last event.
    ready: bool,
    input: Box<[u8]>,
    unread: Range<usize>,
    handles: Vec<OwnedFd>,
    output: Vec<u8>,
}

impl Socket {
    pub fn new(handle: OwnedFd, port: &dyn Port) -> io::Result<Self> {
        port.poller().add(&handle, port.key(super::SOCKET), Interest::EdgeBothWays)?;
        let (input, handles, output) = (vec![0; MAX_MESSAGE].into(), Vec::new(), Vec::new());
        Ok(Self { handle, ready: true, input, unread: 0..0, handles, output })
    }

    pub fn event(&mut self) {
        self.ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.ready
    }

    /// Takes the next message, once it is whole and the last reply has been sent.
    pub fn receive(&mut self, body: &mut Vec<u8>) -> io::Result<Option<(Header, Vec<OwnedFd>)>> {
        self.flush()?;
        while self.ready {
            let unread = &self.input[self.unread.clone()];
            if let Ok((header, _)) = Header::read_from_prefix(unread) {
                let size = header.size as usize;
                if !(size_of::<Header>()..=MAX_MESSAGE).contains(&size) || header.flags & TYPE != 0
                {
                    return Err(io::Error::other(
                        "it sent what is no vfio-user command, or one over 8 KiB",
                    ));
                }
                if let Some(whole) = unread.get(size_of::<Header>()..size) {
                    body.clear();
                    body.extend_from_slice(whole);
                    self.unread.start += size;
                    let is_last = self.unread.is_empty();
                    return Ok(Some((
                        header,
                        if is_last { std::mem::take(&mut self.handles) } else { Vec::new() },
                    )));
                }
            }
            self.input.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            // With handles in hand, no further than the end of their message.
            let end = match Header::read_from_prefix(&self.input[self.unread.clone()]) {
                _ if self.handles.is_empty() => MAX_MESSAGE,
                Ok((header, _)) => header.size as usize,
                Err(_) => size_of::<Header>(),
            };
            let len = unix::receive(
                &self.handle,
                &mut self.input[self.unread.end..end],
                &mut self.handles,
            )?;
            self.unread.end += len.unwrap_or(0);
            self.ready = len.is_some();
        }
        Ok(None)
    }

    pub fn reply(&mut self, to: Header, result: Result<&[u8], Errno>) -> io::Result<()> {
        if to.flags & NO_REPLY != 0 {
            return Ok(());
        }
        let body = result.unwrap_or_default();
        let error = result.err().map_or(0, |errno| errno.raw_os_error().cast_unsigned());
        let size = (size_of::<Header>() + body.len()).try_into().expect("a short reply");
        let flags = REPLY | if result.is_ok() { 0 } else { ERROR };
        self.output.extend(Header { size, flags, error, ..to }.as_bytes().iter().chain(body));
        self.ready = true;
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.ready && !self.output.is_empty() {
            match send(&self.handle, &self.output, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => self.ready = false,
                sent => drop(self.output.drain(..sent?)),
            }
        }
        Ok(())
    }

    pub fn close(&self, port: &dyn Port) {
        port.poller().remove(&self.handle);
    }
}

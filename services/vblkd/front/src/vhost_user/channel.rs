//! The control socket: whole messages in, replies out, and never a wait.
//!
//! The `vhost` crate supplies the message types, but not the framing. Its handler waits for the
//! rest of a message and for room for the reply, and peeking first is no cure: a peek ends where
//! handles are attached, so it cannot tell that a message is whole.

use std::io::{self, IoSlice};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use vblk_os::Interest;
use vhost::vhost_user::message::{
    BackendReq, FrontendReq, MAX_MSG_SIZE, VhostUserHeaderFlag as Flag,
};
use vm_memory::ByteValued;
use zerocopy::native_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::SOCKET;
use super::error::Error;
use crate::Port;

const VERSION: u32 = 1;

/// "Message Specification": numbers are in the host's byte order.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    request: U32,
    flags: U32,
    size: U32,
}
const _: () = assert!(size_of::<Header>() == 12);

pub struct Message {
    pub request: FrontendReq,
    pub needs_ack: bool,
    pub body: Vec<u8>,
    pub handles: Vec<OwnedFd>,
}

impl Message {
    pub fn one_handle(&mut self) -> Result<OwnedFd, Error> {
        self.handles.pop().filter(|_| self.handles.is_empty()).ok_or(Error::Handles)
    }
}

/// Copies a value from the start of `bytes`, whatever their alignment.
pub fn parse<T: ByteValued + Default>(bytes: &[u8]) -> Result<T, Error> {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(bytes.get(..size_of::<T>()).ok_or(Error::Malformed)?);
    Ok(value)
}

/// Sends "config change" on a back channel. If there is no room, one of those is unread already.
pub fn announce_change(socket: &OwnedFd) {
    let request = u32::from(BackendReq::CONFIG_CHANGE_MSG).into();
    let header = Header { request, flags: VERSION.into(), size: 0.into() };
    let _ = rustix::net::send(socket, header.as_bytes(), SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

pub struct Channel {
    socket: OwnedFd,
    /// Nothing has come back as "would block" since the last event.
    ready: bool,
    input: Vec<u8>,
    input_handles: Vec<OwnedFd>,
    output: Vec<u8>,
    output_handle: Option<OwnedFd>,
}

impl Channel {
    pub fn new(socket: OwnedFd, port: &dyn Port) -> io::Result<Self> {
        port.poller().add(&socket, port.key(SOCKET), Interest::EdgeBothWays)?;
        let (input, input_handles, output) = Default::default();
        Ok(Self { socket, ready: true, input, input_handles, output, output_handle: None })
    }

    pub fn event(&mut self) {
        self.ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.ready
    }

    /// Returns the next message, once it is whole and the last reply has been sent.
    pub fn receive(&mut self) -> Result<Option<Message>, Error> {
        self.flush()?;
        while self.ready {
            let Ok((header, body)) = Header::read_from_prefix(&self.input) else {
                self.read(size_of::<Header>() - self.input.len())?;
                continue;
            };
            let (code, flags) = (header.request.get(), header.flags.get());
            let size = header.size.get() as usize;
            if flags & Flag::VERSION.bits() != VERSION || size > MAX_MSG_SIZE {
                return Err(Error::Header);
            }
            if body.len() < size {
                self.read(size - body.len())?;
                continue;
            }
            let message = Message {
                request: code.try_into().map_err(|_| Error::Unknown(code))?,
                needs_ack: flags & Flag::NEED_REPLY.bits() != 0,
                body: body.to_vec(),
                handles: mem::take(&mut self.input_handles),
            };
            self.input.clear();
            return Ok(Some(message));
        }
        Ok(None)
    }

    /// Reading no further than the message's end keeps the next one's handles apart.
    fn read(&mut self, len: usize) -> Result<(), Error> {
        let mut bytes = [0; MAX_MSG_SIZE];
        match crate::unix::receive(&self.socket, &mut bytes[..len], &mut self.input_handles)? {
            Some(len) => self.input.extend_from_slice(&bytes[..len]),
            None => self.ready = false,
        }
        Ok(())
    }

    pub fn reply(
        &mut self,
        request: FrontendReq,
        body: &[u8],
        handle: Option<OwnedFd>,
    ) -> Result<(), Error> {
        let header = Header {
            request: u32::from(request).into(),
            flags: (VERSION | Flag::REPLY.bits()).into(),
            size: u32::try_from(body.len()).map_err(|_| Error::Malformed)?.into(),
        };
        self.output = [header.as_bytes(), body].concat();
        self.output_handle = handle;
        self.ready = true;
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Error> {
        while self.ready && !self.output.is_empty() {
            let handle = self.output_handle.as_ref().map(AsFd::as_fd);
            let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if handle.is_some() {
                control.push(SendAncillaryMessage::ScmRights(handle.as_slice()));
            }
            let from = &[IoSlice::new(&self.output)];
            match sendmsg(&self.socket, from, &mut control, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => self.ready = false,
                sent => {
                    self.output.drain(..sent?);
                    self.output_handle = None;
                }
            }
        }
        Ok(())
    }

    pub fn close(&self, port: &dyn Port) {
        port.poller().remove(&self.socket);
    }
}

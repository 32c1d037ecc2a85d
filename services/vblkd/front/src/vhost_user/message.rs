//! The messages on the control socket and on the back channel.
//!
//! The `vhost` crate supplies the message types, but not the framing. Its handler waits for the
//! rest of a message and for room for the reply.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::SendFlags;
use vhost::vhost_user::message::{
    BackendReq, FrontendReq, MAX_MSG_SIZE, VhostUserHeaderFlag as Flag,
};
use vm_memory::ByteValued;
use zerocopy::native_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::Error;
use crate::Port;
use crate::vmm::{Channel, Held, MAX_MESSAGE};

const VERSION: u32 = 1;

/// "Message Specification": numbers are in the host's byte order.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    request: U32,
    flags: U32,
    size: U32,
}
const _: () = assert!(size_of::<Header>() == 12 && 12 + MAX_MSG_SIZE <= MAX_MESSAGE);

pub fn framing(start: &[u8]) -> io::Result<usize> {
    let Ok((header, _)) = Header::read_from_prefix(start) else { return Ok(size_of::<Header>()) };
    let size = header.size.get() as usize;
    if header.flags.get() & Flag::VERSION.bits() != VERSION || size > MAX_MSG_SIZE {
        return Err(io::Error::other("it does not speak version 1 of the protocol"));
    }
    Ok(size_of::<Header>() + size)
}

pub struct Message {
    pub request: FrontendReq,
    pub needs_ack: bool,
    pub body: Vec<u8>,
    pub handles: Vec<OwnedFd>,
}

impl Message {
    pub fn receive(channel: &mut Channel, port: &dyn Port) -> Result<Option<Self>, Error> {
        let mut bytes = Vec::new();
        let Some(handles) = channel.receive(&mut bytes, port)? else { return Ok(None) };
        let (header, body) = Header::read_from_prefix(&bytes).or(Err(Error::Malformed))?;
        let code = header.request.get();
        Ok(Some(Self {
            request: code.try_into().map_err(|_| Error::Unknown(code))?,
            needs_ack: header.flags.get() & Flag::NEED_REPLY.bits() != 0,
            body: body.to_vec(),
            handles,
        }))
    }

    pub fn one_handle(&mut self) -> Result<OwnedFd, Error> {
        self.handles.pop().filter(|_| self.handles.is_empty()).ok_or(Error::Handles)
    }

    /// The channel sends it with its next commit.
    pub fn reply(&self, channel: &mut Channel, body: &[u8], handle: Option<Held<OwnedFd>>) {
        let header = Header {
            request: u32::from(self.request).into(),
            flags: (VERSION | Flag::REPLY.bits()).into(),
            size: u32::try_from(body.len()).expect("a reply no longer than a message").into(),
        };
        channel.reply(header.as_bytes(), body, handle);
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

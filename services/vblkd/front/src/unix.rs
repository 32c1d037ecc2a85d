//! Receiving from a client's Unix socket, with the handles that come along.

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};

/// For one message.
pub const MAX_HANDLES: usize = 32;

/// Returns how many bytes came, or `None` if there are none yet. Their end is an error.
pub fn receive(
    socket: &OwnedFd,
    bytes: &mut [u8],
    handles: &mut Vec<OwnedFd>,
) -> io::Result<Option<usize>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_HANDLES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(bytes)];
    let received = match recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN) => return Ok(None),
        other => other?,
    };
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            handles.extend(more);
        }
    }
    if received.bytes == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    if received.flags.contains(ReturnFlags::CTRUNC) || handles.len() > MAX_HANDLES {
        return Err(io::Error::other("a message has too many handles, or we may open no more"));
    }
    Ok(Some(received.bytes))
}

/// Whether the client simply left.
pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}

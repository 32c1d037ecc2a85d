//! The control connection between the supervisor and a child: JSON messages, with handles.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
    recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::json::{self, MAX_MESSAGE};

const MAX_HANDLES: usize = 128;

/// How long a child that has stopped reading, with a full socket, can hold up the supervisor.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

/// Each message is its length, as four little-endian bytes that carry the handles, then JSON.
pub struct Link(UnixStream);

impl Link {
    /// The supervisor's end, and the child's.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(SEND_TIMEOUT))?;
        Ok((Self(ours), theirs.into()))
    }

    /// Takes the other end of a [`Self::pair`], or a connected Unix socket.
    pub fn adopt(handle: OwnedFd) -> io::Result<Self> {
        Ok(Self(handle.into()))
    }

    pub fn send(&self, message: &impl Serialize, handles: &[BorrowedFd]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let len = u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_HANDLES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !handles.is_empty() && !control.push(SendAncillaryMessage::ScmRights(handles)) {
            return Err(io::Error::other("too many handles for one message"));
        }
        let parts = [IoSlice::new(&len), IoSlice::new(&body)];
        let sent = rustix::io::retry_on_intr(|| {
            sendmsg(&self.0, &parts, &mut control, SendFlags::NOSIGNAL)
        })?;
        (&self.0).write_all(&len[sent.min(len.len())..])?;
        (&self.0).write_all(&body[sent.saturating_sub(len.len())..])
    }

    /// Waits for a message. The peer's death is the error `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (message, handles) = self.receive_anyway()?;
        Ok((message, handles?))
    }

    /// Waits for a message, and returns it even if this process had no room for its handles.
    pub fn receive_anyway<T: DeserializeOwned>(&self) -> io::Result<(T, io::Result<Vec<OwnedFd>>)> {
        let mut len = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_HANDLES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got = rustix::io::retry_on_intr(|| {
            let into = &mut [IoSliceMut::new(&mut len)];
            recvmsg(&self.0, into, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut handles = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                handles.extend(received);
            }
        }
        let handles = match got.flags.contains(ReturnFlags::CTRUNC) {
            true => Err(io::Error::other("handles were lost: is the open-file limit too low?")),
            false => Ok(handles),
        };
        (&self.0).read_exact(&mut len[got.bytes..])?;
        let len = u32::from_le_bytes(len);
        if len > MAX_MESSAGE {
            return Err(io::Error::other("a control message is too long"));
        }
        let mut body = vec![0; len as usize];
        (&self.0).read_exact(&mut body)?;
        Ok((json::parse(&body)?, handles))
    }

    /// Makes every further send fail, at both ends. What was sent before can still be received,
    /// and then the link ends, even if a dying peer has yet to close it.
    pub fn end(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

/// Shows that this process serves a socket. Here that takes nothing, because a socket stops
/// listening when its process ends.
pub struct ListenerLock;

impl ListenerLock {
    pub fn take(_socket: &Path) -> io::Result<Self> {
        Ok(Self)
    }
}

/// Whether a connection to this socket would wait for a process that has died. Linux refuses it.
pub fn is_abandoned(_socket: &Path) -> bool {
    false
}

/// Whether a program listens on this socket. Unlike a plain `connect`, it never waits.
pub fn is_listening(path: &Path) -> io::Result<bool> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let probe = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    match net::connect(probe, &SocketAddrUnix::new(path)?) {
        Err(Errno::CONNREFUSED) => Ok(false),
        Ok(()) | Err(Errno::AGAIN | Errno::PROTOTYPE) => Ok(true),
        Err(error) => Err(error.into()),
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

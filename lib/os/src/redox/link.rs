//! The control connection between two processes: JSON messages, with handles.
//!
//! It is a pipe each way. Pipes are the kernel's, so they work before there is a root file system,
//! carry handles, and end when the peer dies instead of hanging its caller.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use libredox::call;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::json::{self, MAX_MESSAGE};
use syscall::CallFlags;
use zerocopy::IntoBytes;

use super::{number, own};
use crate::socket::set_nonblocking;

const MAX_HANDLES: u32 = 128;

/// How long a peer that has stopped reading, with a full pipe, can hold up the end that made it.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

/// Each message is its length and its number of handles, as four bytes each, then JSON. The
/// handles go ahead of it, in the pipe's own queue for them.
pub struct Link {
    input: File,
    output: File,
}

fn send_handles(pipe: impl AsFd, handles: &[BorrowedFd]) -> io::Result<()> {
    let pipe = number(pipe);
    for handle in handles {
        call::call_wo(pipe, number(handle).as_bytes(), CallFlags::FD | CallFlags::FD_CLONE, &[])?;
    }
    Ok(())
}

fn receive_handle(pipe: impl AsFd) -> io::Result<OwnedFd> {
    // A pipe delivers only to the upper table, whose numbers do not fit a `RawFd`.
    let (mut upper, flags) =
        (usize::MAX, CallFlags::FD | CallFlags::FD_UPPER | CallFlags::FD_CLOEXEC);
    if call::call_ro(number(pipe), upper.as_mut_bytes(), flags, &[])? != 1 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let upper = libredox::Fd::new(upper);
    own(call::fcntl(upper.raw(), libc::F_DUPFD as usize, 0))
}

impl Link {
    /// Our end, and the peer's: the pipe that it reads, with the one that it writes inside.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let ((theirs, output), (input, their_output)) = (io::pipe()?, io::pipe()?);
        send_handles(&output, &[their_output.as_fd()])?;
        set_nonblocking(&output)?;
        let [input, output] = [OwnedFd::from(input), output.into()].map(File::from);
        Ok((Self { input, output }, theirs.into()))
    }

    /// Takes the other end of a [`Self::pair`].
    pub fn adopt(handle: OwnedFd) -> io::Result<Self> {
        Ok(Self { output: receive_handle(&handle)?.into(), input: handle.into() })
    }

    pub fn send(&self, message: &impl Serialize, handles: &[BorrowedFd]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let [len, count] =
            [body.len(), handles.len()].map(|it| u32::try_from(it).unwrap_or(u32::MAX));
        send_handles(&self.output, handles)?;
        let (whole, start) = ([[len, count].as_bytes(), &body].concat(), Instant::now());
        let mut rest = &whole[..];
        while !rest.is_empty() {
            match (&self.output).write(rest) {
                Ok(sent) => rest = &rest[sent..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && start.elapsed() < SEND_TIMEOUT =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Waits for a message. The peer's death is the error `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (message, handles) = self.receive_anyway()?;
        Ok((message, handles?))
    }

    /// Waits for a message, and returns it even if this process had no room for its handles.
    pub fn receive_anyway<T: DeserializeOwned>(&self) -> io::Result<(T, io::Result<Vec<OwnedFd>>)> {
        let mut head = [0u32; 2];
        (&self.input).read_exact(head.as_mut_bytes())?;
        let [len @ ..=MAX_MESSAGE, count @ ..=MAX_HANDLES] = head else {
            return Err(io::Error::other("a control message is too long"));
        };
        let mut body = vec![0; len as usize];
        (&self.input).read_exact(&mut body)?;
        let handles: Vec<_> = (0..count).map(|_| receive_handle(&self.input)).collect();
        Ok((json::parse(&body)?, handles.into_iter().collect()))
    }

    /// Makes sending wait for as long as the peer lives.
    pub fn never_time_out(&self) -> io::Result<()> {
        let flags = rustix::fs::fcntl_getfl(&self.output)?;
        Ok(rustix::fs::fcntl_setfl(&self.output, flags - rustix::fs::OFlags::NONBLOCK)?)
    }

    /// The pipe to read and the pipe to write, for a protocol of the caller's own. Both block.
    pub(super) fn into_pipes(self) -> io::Result<(File, File)> {
        self.never_time_out()?;
        Ok((self.input, self.output))
    }

    /// A pipe cannot be shut down, so here a link ends only when its peer has closed it.
    pub fn end(&self) {}
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.input.as_fd()
    }
}

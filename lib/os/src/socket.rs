//! Vectored I/O between a non-blocking socket and [`Slice`]s, with no copy and no allocation.
//!
//! Each call is one system call, and may move fewer bytes than it was offered. The module below
//! this one finds out who is at the other end.

#![allow(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "socket/linux.rs")]
#[cfg_attr(target_os = "redox", path = "socket/redox.rs")]
mod peer;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use crate::Slice;

pub use peer::{
    expire_when_silent, has_ended, has_hung_up, is_readable, is_reset, limit_retransmission,
    local_peer, peer_process, process_name, process_start, watch_process,
};

const MAX_VECTORS: usize = 256;

/// The other end of a TCP connection that stays on this machine.
#[derive(Clone, Debug)]
pub struct LocalPeer {
    /// Who made the socket. The kernel's own sockets are root's.
    pub user: u32,
    pub is_own_user: bool,
    /// The socket is known to have been made outside our control group.
    pub is_in_other_cgroup: bool,
    /// The processes that were seen to have a handle of it.
    pub holders: Vec<u32>,
    /// The process that stands for them, and for their program's other connections.
    pub program: Option<u32>,
}

pub fn set_nonblocking(handle: impl AsFd) -> io::Result<()> {
    let flags = rustix::fs::fcntl_getfl(&handle)? | rustix::fs::OFlags::NONBLOCK;
    Ok(rustix::fs::fcntl_setfl(handle, flags)?)
}

/// Something to send.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Bytes(&'a [u8]),
    Slice(&'a Slice),
}

/// The first [`MAX_VECTORS`] ranges that remain after a number of bytes.
struct Vectors {
    list: [MaybeUninit<libc::iovec>; MAX_VECTORS],
    count: u16,
    bytes: usize,
}

impl Vectors {
    fn new() -> Self {
        Self { list: [const { MaybeUninit::uninit() }; MAX_VECTORS], count: 0, bytes: 0 }
    }

    fn fill(&mut self, ranges: impl Iterator<Item = (*mut u8, usize)>, mut skip: usize) {
        for (start, len) in ranges {
            if skip >= len {
                skip -= len;
                continue;
            }
            let Some(vector) = self.list.get_mut(usize::from(self.count)) else { break };
            let (iov_base, iov_len) = (start.wrapping_add(skip).cast(), len - skip);
            vector.write(libc::iovec { iov_base, iov_len });
            self.count += 1;
            self.bytes += iov_len;
            skip = 0;
        }
    }
}

fn moved(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Sends `parts`, less their first `skip` bytes. The caller ignores `SIGPIPE`.
pub fn send<'a>(
    socket: impl AsFd,
    parts: impl Iterator<Item = Part<'a>>,
    skip: usize,
) -> io::Result<usize> {
    let ranges = parts.map(|part| match part {
        Part::Bytes(bytes) => (bytes.as_ptr().cast_mut(), bytes.len()),
        Part::Slice(slice) => (slice.as_ptr(), slice.len()),
    });
    let mut vectors = Vectors::new();
    vectors.fill(ranges, skip);
    let (socket, list) = (socket.as_fd().as_raw_fd(), vectors.list.as_ptr().cast());
    // SAFETY: `count` vectors are set, each inside a part that is borrowed for the whole call.
    moved(unsafe { libc::writev(socket, list, vectors.count.into()) })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// Zero at the end of the stream.
    pub len: usize,
    /// There was room for more, so the socket held no more.
    pub drained: bool,
}

/// Receives into `slices`, less their first `skip` bytes, and once they are full into `rest`.
pub fn receive(
    socket: impl AsFd,
    slices: &[Slice],
    skip: usize,
    rest: &mut [u8],
) -> io::Result<Received> {
    let ranges = slices.iter().map(|slice| (slice.as_ptr(), slice.len()));
    let mut vectors = Vectors::new();
    vectors.fill(ranges.chain([(rest.as_mut_ptr(), rest.len())]), skip);
    let (socket, list) = (socket.as_fd().as_raw_fd(), vectors.list.as_ptr().cast());
    // SAFETY: `count` vectors are set, each inside `rest`, which is ours alone, or inside a live
    // slice, to whose bytes there is no reference.
    let len = moved(unsafe { libc::readv(socket, list, vectors.count.into()) })?;
    Ok(Received { len, drained: len < vectors.bytes })
}

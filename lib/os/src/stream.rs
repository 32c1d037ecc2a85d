//! Vectored I/O between a non-blocking socket and shared memory, with a count of the bytes moved
//! that is right even if the process is killed in the middle of the call.
//!
//! The count that `readv` or `writev` returns is lost with the process, although the bytes have
//! left or entered the socket. `recvmmsg` and `sendmmsg` store theirs in the caller's memory, and
//! Linux acts on a fatal signal only after that. That store could fail only by having to wait for
//! its page, which is why the page is written just before each call.
//!
//! Each call is one system call, copies and allocates nothing, and may move fewer bytes than it
//! was offered.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use zerocopy::transmute;

use crate::{Slice, Words};

const MAX_VECTORS: usize = 256;

// A tally is nine words. The first seven are room for a `msghdr`.
/// Two halves, so that one store can add the first to the second: what the last call moved, which
/// is the `msg_len` of an `mmsghdr`, and the low 32 bits of the count before that call.
const RECENT: usize = 7;
/// The whole count at some earlier time, less than 4 GiB ago. It supplies the high bits.
const EARLIER: usize = 8;

#[derive(Clone, Copy)]
enum Direction<'a> {
    In,
    /// With a handle to pass along, perhaps.
    Out(Option<BorrowedFd<'a>>),
}

/// How many bytes have gone one way through a socket. Zeroed memory is a count of zero.
pub struct Tally(Words);

impl Tally {
    pub const BYTES: usize = (EARLIER + 1) * size_of::<u64>();

    /// Keeps the count in `memory`. Panics unless that is [`Self::BYTES`] long and aligned to 8.
    pub fn new(memory: Slice) -> Self {
        assert_eq!(memory.len(), Self::BYTES);
        Self(memory.into_words())
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.as_ref()[index]
    }

    #[inline]
    pub fn count(&self) -> u64 {
        let [last_call, before]: [u32; 2] = transmute!(self.word(RECENT).load(Acquire));
        let earlier = self.word(EARLIER).load(Acquire);
        let since = before.wrapping_sub(low_half(earlier));
        earlier.wrapping_add(since.into()).wrapping_add(last_call.into())
    }

    /// Sends these ranges of `memory`, less their first `skip` bytes. Panics if one lies outside
    /// it. The caller ignores `SIGPIPE`.
    pub fn send(
        &self,
        socket: BorrowedFd,
        memory: &Slice,
        ranges: impl Iterator<Item = Range<usize>>,
        skip: usize,
    ) -> io::Result<()> {
        let mut vectors = Vectors::new();
        let parts = ranges.map(|range| memory.slice(range.start, range.len()));
        vectors.fill(parts.map(|part| (part.as_ptr(), part.len())), skip);
        // SAFETY: each vector lies in `memory`, which is borrowed for the whole call.
        unsafe { self.transfer(Direction::Out(None), socket, &mut vectors) }.map(drop)
    }

    /// Sends `bytes` on a Unix socket, and with the first of them a copy of `handle`.
    #[cfg(target_os = "linux")]
    pub fn send_with_handle(
        &self,
        socket: BorrowedFd,
        bytes: &Slice,
        handle: BorrowedFd,
    ) -> io::Result<()> {
        let mut vectors = Vectors::new();
        vectors.fill(std::iter::once((bytes.as_ptr(), bytes.len())), 0);
        // SAFETY: the one vector is `bytes`, which is borrowed for the whole call.
        unsafe { self.transfer(Direction::Out(Some(handle)), socket, &mut vectors) }.map(drop)
    }

    /// Receives into `slices`, less their first `skip` bytes.
    pub fn receive<'a>(
        &self,
        socket: BorrowedFd,
        slices: impl Iterator<Item = &'a Slice>,
        skip: usize,
    ) -> io::Result<Received> {
        let mut vectors = Vectors::new();
        vectors.fill(slices.map(|slice| (slice.as_ptr(), slice.len())), skip);
        // SAFETY: each vector lies in a slice that is borrowed for the whole call.
        let len = unsafe { self.transfer(Direction::In, socket, &mut vectors) }?;
        Ok(Received { len, drained: len < vectors.bytes })
    }

    /// # Safety
    ///
    /// Each vector must lie in a live [`Slice`].
    unsafe fn transfer(
        &self,
        direction: Direction,
        socket: BorrowedFd,
        vectors: &mut Vectors,
    ) -> io::Result<usize> {
        let before = self.count();
        self.word(RECENT).store(transmute!([0, low_half(before)]), Release);
        self.word(EARLIER).store(before, Release);
        // SAFETY: the caller vouches for the vectors.
        unsafe { self.call(direction, socket, vectors) }?;
        usize::try_from(self.count().wrapping_sub(before)).map_err(io::Error::other)
    }

    /// Makes the system call, and leaves what it moved in the first half of [`RECENT`].
    ///
    /// # Safety
    ///
    /// Each vector must lie in a live [`Slice`].
    #[cfg(target_os = "linux")]
    unsafe fn call(
        &self,
        direction: Direction,
        socket: BorrowedFd,
        vectors: &mut Vectors,
    ) -> io::Result<()> {
        const MSG_LEN_AT: usize = std::mem::offset_of!(libc::mmsghdr, msg_len);
        const HEADER_AT: usize = RECENT * size_of::<u64>() - MSG_LEN_AT;
        // SAFETY: zeros are a valid `msghdr`.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = vectors.list.as_mut_ptr().cast();
        message.msg_iovlen = vectors.count.into();
        let mut rights;
        if let Direction::Out(Some(handle)) = direction {
            rights = Rights::of(handle);
            message.msg_control = (&raw mut rights).cast();
            message.msg_controllen = size_of::<Rights>() as _;
        }
        let words = self.0.as_ref().as_ptr().cast_mut();
        let header = words.wrapping_byte_add(HEADER_AT).cast::<libc::mmsghdr>();
        let socket = socket.as_raw_fd();
        // SAFETY: `header` is aligned and lies in the tally, whose words are atomics and so may be
        // written through a shared reference. Only one process at a time maps a tally, so the
        // kernel reads the message as it is written here. Its vectors lie in live slices, to whose
        // bytes there is no reference.
        let messages = unsafe {
            header.cast::<libc::msghdr>().write(message);
            match direction {
                Direction::In => libc::recvmmsg(socket, header, 1, 0, std::ptr::null_mut()),
                Direction::Out(_) => libc::sendmmsg(socket, header, 1, libc::MSG_NOSIGNAL as _),
            }
        };
        if messages < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// The same for a system whose calls only return their count. It is lost if the process is
    /// killed during the call.
    ///
    /// # Safety
    ///
    /// Each vector must lie in a live [`Slice`].
    #[cfg(not(target_os = "linux"))]
    unsafe fn call(
        &self,
        direction: Direction,
        socket: BorrowedFd,
        vectors: &mut Vectors,
    ) -> io::Result<()> {
        let (socket, list) = (socket.as_raw_fd(), vectors.list.as_ptr().cast());
        // SAFETY: `count` vectors are set, in live slices, to whose bytes there is no reference.
        let moved = unsafe {
            match direction {
                Direction::In => libc::readv(socket, list, vectors.count.into()),
                Direction::Out(None) => libc::writev(socket, list, vectors.count.into()),
                Direction::Out(Some(_)) => return Err(io::ErrorKind::Unsupported.into()),
            }
        };
        let moved = u32::try_from(moved).map_err(|_| io::Error::last_os_error())?;
        self.word(RECENT).store(transmute!([moved, low_half(self.count())]), Release);
        Ok(())
    }
}

/// A control message that passes one handle.
#[cfg(target_os = "linux")]
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    handle: libc::c_int,
}

#[cfg(target_os = "linux")]
impl Rights {
    fn of(handle: BorrowedFd) -> Self {
        // SAFETY: zeros are a valid `cmsghdr`.
        let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
        header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<libc::c_int>()) as _;
        header.cmsg_level = libc::SOL_SOCKET;
        header.cmsg_type = libc::SCM_RIGHTS;
        Self { header, handle: handle.as_raw_fd() }
    }
}

fn low_half(count: u64) -> u32 {
    (count & 0xffff_ffff) as u32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// Zero at the end of the stream.
    pub len: usize,
    /// There was room for more, so the socket held no more.
    pub drained: bool,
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

/// Gives the whole pages of shared memory in `memory` back to the system, where it can take them.
/// What they hold afterwards is unspecified.
pub fn discard_pages(memory: &Slice) {
    #[cfg(target_os = "linux")]
    {
        let page = rustix::param::page_size();
        let skip = memory.as_ptr().align_offset(page);
        let len = memory.len().saturating_sub(skip) / page * page;
        let start = memory.as_ptr().wrapping_add(skip).cast();
        // SAFETY: the pages lie in a live slice, whose bytes may change at any time.
        let _ = unsafe { rustix::mm::madvise(start, len, rustix::mm::Advice::LinuxRemove) };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = memory;
}

#[cfg(test)]
mod tests {
    use std::iter::once;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn counts_go_on_past_4_gib_and_failed_calls_add_nothing() {
        let (here, there) = UnixStream::pair().unwrap();
        there.set_nonblocking(true).unwrap();
        let [out, into] = [(); 2].map(|()| Tally::new(Slice::anonymous(Tally::BYTES).unwrap()));
        let start = (1 << 32) - 5;
        out.word(EARLIER).store(start, Release);
        out.word(RECENT).store(transmute!([0, low_half(start)]), Release);
        let [from, to] = [(); 2].map(|()| Slice::anonymous(16).unwrap());
        from.write(0, b"0123456789abcdef");
        for round in 1..=3 {
            out.send(here.as_fd(), &from, [0..3, 10..12].into_iter(), 1).unwrap();
            let received = into.receive(there.as_fd(), once(&to), 2).unwrap();
            assert_eq!(received, Received { len: 4, drained: true });
            assert_eq!(to.load::<[u8; 4]>(2), *b"12ab");
            assert!(into.receive(there.as_fd(), once(&to), 0).is_err());
            assert_eq!((out.count(), into.count()), (start + 4 * round, 4 * round));
        }
    }
}

//! Rings a doorbell whose other end is a client's, without ever waiting.
//!
//! The client shares the handle's flags, so it can make a `write` wait for as long as it likes.
//! The kernel's AIO adds to an eventfd when a request ends, and that never waits. So each ring is
//! a poll that ends at once.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{c_ulong, iocb};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

/// From `linux/aio_abi.h`.
const IOCB_CMD_POLL: u16 = 5;
const IOCB_FLAG_RESFD: u32 = 1;
const BATCH: usize = 64;

thread_local! {
    /// Zero if the kernel refuses one.
    static CONTEXT: c_ulong = {
        let mut context: c_ulong = 0;
        // SAFETY: the kernel writes one word.
        unsafe { libc::syscall(libc::SYS_io_setup, 2 * BATCH, &raw mut context) };
        context
    };
    static UNREAPED: Cell<usize> = const { Cell::new(0) };
}

pub fn ring(bell: BorrowedFd) {
    let (context, one) = (CONTEXT.with(|it| *it), 1u64.to_ne_bytes());
    if context != 0 && submit(context, bell) {
        return;
    }
    // It is a pipe or a socket, or there is no AIO.
    let written = pwritev2(bell, &[IoSlice::new(&one)], u64::MAX, ReadWriteFlags::NOWAIT);
    if written == Err(Errno::OPNOTSUPP) {
        let _ = rustix::io::write(bell, &one);
    }
}

fn submit(context: c_ulong, bell: BorrowedFd) -> bool {
    // SAFETY: all zeros is a valid `iocb`.
    let mut request: iocb = unsafe { std::mem::zeroed() };
    let handle = bell.as_raw_fd().cast_unsigned();
    (request.aio_lio_opcode, request.aio_fildes) = (IOCB_CMD_POLL, handle);
    request.aio_buf = (libc::POLLIN | libc::POLLOUT).cast_unsigned().into();
    (request.aio_flags, request.aio_resfd) = (IOCB_FLAG_RESFD, handle);
    // SAFETY: the kernel uses the list and its request only during the call, and a poll has no buffer.
    let submitted =
        unsafe { libc::syscall(libc::SYS_io_submit, context, 1usize, &[&raw mut request]) };
    let mut unreaped = UNREAPED.get() + usize::from(submitted == 1);
    if unreaped >= BATCH {
        let (mut events, no_limit) = ([[0u64; 4]; BATCH], std::ptr::null::<libc::timespec>());
        // SAFETY: there is room for that many `io_event`s. Asking for at least none never waits.
        let reaped = unsafe {
            libc::syscall(libc::SYS_io_getevents, context, 0usize, BATCH, &raw mut events, no_limit)
        };
        unreaped -= reaped.try_into().unwrap_or(0);
    }
    UNREAPED.set(unreaped);
    submitted == 1
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::event::{EventfdFlags, eventfd};
    use rustix::io::{read, write};

    #[test]
    fn every_ring_counts_and_a_jammed_bell_holds_up_nothing() {
        let (bell, mut count) = (eventfd(0, EventfdFlags::empty()).unwrap(), [0; 8]);
        (0..1000).for_each(|_| super::ring(bell.as_fd()));
        read(&bell, &mut count).unwrap();
        assert_eq!(u64::from_ne_bytes(count), 1000);
        write(&bell, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        (0..1000).for_each(|_| super::ring(bell.as_fd()));
    }
}

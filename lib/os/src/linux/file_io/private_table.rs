//! Gives a thread, and those that it starts, a table of handles apart from the process's.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use rustix::process::{self, PidfdFlags, PidfdGetfdFlags};

/// Stays with the thread that has entered it. A handle that is copied into it must be used and
/// closed only by that thread and its children, and they must use no other but the log.
pub(super) struct PrivateTable {
    /// The way to the process's table. `None` if the thread still shares that.
    process: Option<OwnedFd>,
    _is_not_send: PhantomData<*const ()>,
}

fn this_process() -> io::Result<OwnedFd> {
    Ok(process::pidfd_open(process::getpid(), PidfdFlags::empty())?)
}

fn copy_from(process: &OwnedFd, handle: RawFd) -> io::Result<OwnedFd> {
    Ok(process::pidfd_getfd(process, handle, PidfdGetfdFlags::empty())?)
}

impl PrivateTable {
    /// For a new thread that owns no handle. It goes on sharing the process's table where the
    /// system has no other way: before Linux 5.9, or in a container that forbids these calls.
    pub fn enter() -> io::Result<Self> {
        let can_copy = this_process().and_then(|it| copy_from(&it, libc::STDERR_FILENO)).is_ok();
        // SAFETY: the handles are closed only in the new table, in which nothing refers to them.
        let is_private = can_copy
            && unsafe {
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) == 0
            };
        if is_private {
            // The link to the supervisor, which must see it close when the router is killed.
            // SAFETY: as above.
            unsafe { libc::close(libc::STDIN_FILENO) };
        }
        let process = is_private.then(this_process).transpose()?;
        Ok(Self { process, _is_not_send: PhantomData })
    }

    /// Copies a handle that is kept open in the process's table during the call.
    pub fn copy(&self, handle: RawFd) -> io::Result<OwnedFd> {
        match &self.process {
            Some(process) => copy_from(process, handle),
            // SAFETY: the table is the process's, and its owner keeps the handle open.
            None => unsafe { BorrowedFd::borrow_raw(handle) }.try_clone_to_owned(),
        }
    }
}

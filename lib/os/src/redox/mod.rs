//! The Redox side.

pub mod cores;
pub mod file;
mod file_io;
mod link;
mod listener;
pub mod pci;
mod poll;
pub mod process;
pub mod sandbox;
pub mod scheme;
pub mod shm;
mod spawn;

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

pub use file_io::FileIo;
pub use link::Link;
pub use listener::{ListenerLock, is_abandoned, is_listening};
pub use poll::{Poller, doorbell, ring_for_client};

/// A handle as system calls take it.
fn number(handle: impl AsFd) -> usize {
    handle.as_fd().as_raw_fd().try_into().expect("a handle is not negative")
}

/// Takes a new handle from a system call, and keeps it from children.
#[allow(unsafe_code)]
fn own(number: libredox::error::Result<usize>) -> io::Result<OwnedFd> {
    let number = number?.try_into().map_err(io::Error::other)?;
    // SAFETY: every caller passes the result of the call that has just made it.
    let handle = unsafe { OwnedFd::from_raw_fd(number) };
    rustix::io::fcntl_setfd(&handle, rustix::io::FdFlags::CLOEXEC)?;
    Ok(handle)
}

/// The C library's handle to the calling thread.
#[allow(unsafe_code)]
fn this_thread() -> usize {
    unsafe extern "C" {
        safe fn redox_cur_thrfd_v0() -> usize;
    }
    redox_cur_thrfd_v0()
}

/// Opens what the scheme calls `name`, by way of another of its handles.
fn derive(handle: impl AsFd, name: &str) -> io::Result<OwnedFd> {
    own(libredox::call::dup(number(&handle), name))
}

/// The names in a folder, sorted. There are none if it cannot be read.
fn names(folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Opens a path without the flags and checks that the standard library adds.
fn open(path: &str, flags: i32) -> io::Result<OwnedFd> {
    own(libredox::call::open(path, flags | libredox::flag::O_CLOEXEC, 0))
}

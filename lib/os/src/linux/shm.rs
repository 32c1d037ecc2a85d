//! Memory that the supervisor makes, without mapping it, for its children to share.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::Slice;

/// Zeroed memory whose size is sealed, so that no holder can make another one fault.
pub fn create(name: &str, len: usize) -> io::Result<OwnedFd> {
    let memory = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&memory, len as u64)?;
    fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}

fn len(memory: impl AsFd) -> io::Result<usize> {
    fs::fstat(memory)?.st_size.try_into().map_err(io::Error::other)
}

/// Maps the whole of it.
pub fn map(memory: impl AsFd) -> io::Result<Slice> {
    Slice::map(&memory, 0, len(&memory)?)
}

/// The same, for memory that may be lent to a driver.
pub fn map_lendable(memory: OwnedFd) -> io::Result<Slice> {
    let len = len(&memory)?;
    Slice::map_lendable(memory, 0, len)
}

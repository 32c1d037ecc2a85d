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

/// Maps the whole of it.
pub fn map(memory: impl AsFd) -> io::Result<Slice> {
    let len = fs::fstat(&memory)?.st_size.try_into().map_err(io::Error::other)?;
    Slice::map(memory, 0, len)
}

//! Memory that the supervisor makes, without mapping it, for its children to share.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};

pub use crate::memory::{map_whole as map, map_whole_lendable as map_lendable};

/// Zeroed memory whose size is sealed, so that no holder can make another one fault.
pub fn create(name: &str, len: usize) -> io::Result<OwnedFd> {
    let memory = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&memory, len as u64)?;
    fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}

/// The same, for memory that has to be contiguous for a device. The IOMMU sees to that.
pub fn create_contiguous(name: &str, len: usize) -> io::Result<OwnedFd> {
    create(name, len)
}

/// A handle to the same memory, for a process that is not trusted. The seals make any handle safe.
pub fn for_untrusted(memory: BorrowedFd) -> io::Result<OwnedFd> {
    memory.try_clone_to_owned()
}

pub(crate) fn len_of(memory: BorrowedFd) -> io::Result<usize> {
    fs::fstat(memory)?.st_size.try_into().map_err(io::Error::other)
}

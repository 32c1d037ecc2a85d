//! Shared memory that no process has to keep.
//!
//! Each piece is an address space of its own, in which nothing runs. It has one mapping, at address
//! zero, which any holder of its handle can borrow. The kernel keeps the pages for as long as there
//! is a handle or a borrower. `/scheme/shm` will not do: a daemon maps all of it, it is not there
//! before the root file system, it is not contiguous for a device, and anyone can open it by name.
//!
//! Such a handle has no size, so its position holds the piece's length.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use libredox::call;
use rustix::fs::{SeekFrom, seek};
use syscall::{ADDRSPACE_OP_MMAP, MapFlags, PAGE_SIZE};
use zerocopy::IntoBytes;

use super::{derive, number, open, own, this_thread};
pub use crate::memory::{map_whole as map, map_whole_lendable as map_lendable};

/// In place of a handle, it asks for fresh pages.
const ANONYMOUS: usize = usize::MAX;

/// Makes an address space that maps the first `len` bytes of the handle `source`.
fn make(source: usize, len: usize, sharing: MapFlags) -> io::Result<OwnedFd> {
    let space = derive(own(call::dup(this_thread(), "addrspace"))?, "empty")?;
    let flags = MapFlags::PROT_READ | MapFlags::PROT_WRITE | MapFlags::MAP_FIXED | sharing;
    let (offset, address, pages) = (0, 0, len.next_multiple_of(PAGE_SIZE));
    let request = [ADDRSPACE_OP_MMAP, source, offset, address, pages, flags.bits()];
    // It returns the address of the mapping.
    if call::write(number(&space), request.as_bytes())? != address {
        return Err(io::Error::other("the kernel has put shared memory at another address"));
    }
    seek(&space, SeekFrom::Start(len as u64))?;
    Ok(space)
}

/// Zeroed memory. Its pages cost nothing until they are touched.
pub fn create(_name: &str, len: usize) -> io::Result<OwnedFd> {
    make(ANONYMOUS, len, MapFlags::MAP_SHARED)
}

/// The same, for up to 4 MiB that have to be contiguous for a device.
pub fn create_contiguous(_name: &str, len: usize) -> io::Result<OwnedFd> {
    let source = open("/scheme/memory/zeroed@wb?phys_contiguous", libredox::flag::O_RDWR)?;
    // The kernel gives out no other lengths.
    make(number(&source), len.next_power_of_two(), MapFlags::MAP_PRIVATE)
}

/// A handle to the same memory, for a process that is not trusted. Whoever has the first handle
/// can unmap the pages, and so free them under a device. With this one it harms only itself.
pub fn for_untrusted(memory: BorrowedFd) -> io::Result<OwnedFd> {
    make(number(memory), len_of(memory)?, MapFlags::MAP_SHARED)
}

pub(crate) fn len_of(memory: BorrowedFd) -> io::Result<usize> {
    seek(memory, SeekFrom::Current(0))?.try_into().map_err(io::Error::other)
}

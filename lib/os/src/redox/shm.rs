//! Memory that the supervisor has made, without mapping it, for its children to share.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use super::{derive, memory_server};
pub use crate::memory::{map_whole as map, map_whole_lendable as map_lendable};
use crate::process::{self, Spawned};

/// The memory server's handle from which pieces are made.
static SOURCE: OnceLock<OwnedFd> = OnceLock::new();

/// What a child needs for [`adopt_source`], if it is to make memory of its own.
pub fn source() -> io::Result<Option<BorrowedFd<'static>>> {
    if SOURCE.get().is_none() {
        // It is never waited for, as it outlives us for as long as anyone maps its memory.
        let Spawned { link, .. } = process::spawn(None, memory_server::ROLE, "")?;
        link.receive::<()>()?.1.into_iter().for_each(adopt_source);
    }
    Ok(SOURCE.get().map(AsFd::as_fd))
}

pub fn adopt_source(source: OwnedFd) {
    let _ = SOURCE.set(source);
}

fn make(name: &str) -> io::Result<OwnedFd> {
    derive(source()?.ok_or_else(|| io::Error::other("there is no shared memory"))?, name)
}

/// Zeroed memory whose size no holder can change.
pub fn create(_name: &str, len: usize) -> io::Result<OwnedFd> {
    make(&len.to_string())
}

/// The same, for up to 4 MiB that have to be contiguous for a device.
pub fn create_contiguous(_name: &str, len: usize) -> io::Result<OwnedFd> {
    // The kernel gives out nothing else.
    make(&format!("{} contiguous", len.next_power_of_two()))
}

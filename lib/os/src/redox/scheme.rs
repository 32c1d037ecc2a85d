//! Making our schemes, and reaching those that serve disks.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use libredox::flag::{O_ASYNC, O_DIRECTORY, O_RDONLY, O_RDWR};
use redox_scheme::Socket;

use super::{derive, open};
use crate::Link;

/// Whether disks appear as schemes.
pub const SUPPORTED: bool = true;

/// Whether a live process serves this name. A dead one's stays taken until it is unlinked.
pub fn is_served(name: &str) -> bool {
    open(&format!("/scheme/{name}"), O_RDONLY | O_DIRECTORY).is_ok()
}

/// Makes a non-blocking scheme, whose root is the handle `root`, in place of a dead one's.
/// Callers' buffers appear in the process that makes it, for as long as this thread lives.
pub fn create(name: &str, root: usize) -> io::Result<Socket> {
    let error = |error: syscall::Error| io::Error::from_raw_os_error(error.errno);
    if is_served(name) {
        return Err(io::Error::other(format!("another process serves /scheme/{name}")));
    }
    let socket = Socket::nonblock().map_err(error)?;
    let _ = syscall::unlinkat(libredox::call::getns()?, format!("/scheme/{name}"), 0);
    redox_scheme::scheme::register_scheme_inner(&socket, name, root).map_err(error)?;
    Ok(socket)
}

#[allow(unsafe_code)]
pub fn handle(socket: &Socket) -> BorrowedFd<'_> {
    let number = socket.inner().raw().try_into().expect("a handle of the lower table");
    // SAFETY: the socket keeps it open for as long as it is borrowed.
    unsafe { BorrowedFd::borrow_raw(number) }
}

/// What disks say to a second writer becomes `WouldBlock`.
fn locked(error: io::Error) -> io::Error {
    if error.raw_os_error() == Some(libc::ENOLCK) { ErrorKind::WouldBlock.into() } else { error }
}

fn text(path: &Path) -> io::Result<&str> {
    path.to_str().ok_or_else(|| ErrorKind::InvalidFilename.into())
}

/// Asks a disk for a ring, or a drive's scheme for one to these `exports`. The handle, if any,
/// must be kept for as long as the link.
pub fn connect(path: &Path, exports: Option<&str>) -> io::Result<(Link, Option<OwnedFd>)> {
    let path = text(path)?;
    let disk = match open(path, if exports.is_some() { O_RDONLY | O_DIRECTORY } else { O_RDWR }) {
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => open(path, O_RDONLY),
        other => other,
    };
    let disk = disk.map_err(locked)?;
    let request = exports.map_or("ring".into(), |exports| format!("ring {exports}"));
    Ok((Link::adopt(derive(&disk, &request).map_err(locked)?)?, Some(disk)))
}

/// Opens another driver's disk. Returns its size and block size too.
pub fn open_disk(path: &Path, writes: bool) -> io::Result<(File, u64, u32)> {
    // If it is one of ours it need not write through, since it will be flushed.
    let flags = if writes { O_RDWR | O_ASYNC } else { O_RDONLY };
    let mut disk = File::from(open(text(path)?, flags).map_err(locked)?);
    let block_size = disk.metadata()?.blksize().try_into().map_err(io::Error::other)?;
    let size = disk.seek(SeekFrom::End(0))?;
    Ok((disk, size, block_size))
}

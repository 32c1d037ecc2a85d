//! Making our schemes, and reaching those that serve disks.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use libredox::flag::{O_ASYNC, O_DIRECTORY, O_RDONLY, O_RDWR};
use redox_scheme::Socket;
use syscall::{CallFlags, StdFsCallKind, data::StdFsCallMeta};

use super::{derive, names, open};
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
    if names("/scheme").iter().any(|taken| taken == name) {
        remove(name)?;
    }
    redox_scheme::scheme::register_scheme_inner(&socket, name, root).map_err(error)?;
    Ok(socket)
}

/// Takes a name out of the namespace. Handles that are open stay as they are.
pub fn remove(name: &str) -> io::Result<()> {
    let (namespace, path) = (libredox::call::getns()?, format!("/scheme/{name}"));
    let unlink = StdFsCallMeta::new(StdFsCallKind::Unlinkat, 0, 0);
    match libredox::call::call_wo(namespace, path.as_bytes(), CallFlags::STD_FS, &unlink) {
        Err(error) if error.errno() == libc::EOPNOTSUPP => unlink_by_system_call(namespace, &path),
        other => other.map(drop).map_err(Into::into),
    }
}

/// For a system that does not yet take an unlink as a file system call. There libredox's `unlinkat`
/// does not link, and the C library's cannot reach the namespace.
#[allow(unsafe_code)]
fn unlink_by_system_call(folder: usize, path: &str) -> io::Result<()> {
    const UNLINKAT: usize = syscall::SYS_CLASS_PATH | 263;
    // SAFETY: the kernel only reads `path`, which outlives the call.
    let result =
        unsafe { syscall::syscall4(UNLINKAT, folder, path.as_ptr().addr(), path.len(), 0) };
    result.map(drop).map_err(|error| io::Error::from_raw_os_error(error.errno))
}

/// Makes a byte stream each way. Returns the pipe that we read and the pipe that we write, and
/// the handle to answer a client's [`open_stream`] with.
pub fn stream() -> io::Result<((File, File), OwnedFd)> {
    let (ours, theirs) = Link::pair()?;
    Ok((ours.into_pipes()?, theirs))
}

/// Opens a name that a scheme answers with a [`stream`]. Returns `None` if the path is not in one
/// of our schemes.
pub fn open_stream(path: &Path) -> Option<io::Result<(File, File)>> {
    let path = path.to_str().filter(|path| path.starts_with("/scheme/disk."))?;
    Some(match open(path, O_RDWR) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Err(ErrorKind::NotFound.into()),
        opened => opened.and_then(|handle| Link::adopt(handle)?.into_pipes()),
    })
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

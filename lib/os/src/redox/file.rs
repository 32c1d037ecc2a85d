//! Opening and locking the files that hold disks.

#![allow(unsafe_code)]

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// From relibc's `fcntl.h`.
const F_OFD_SETLK: i32 = 37;
const F_RDLCK: i16 = 0;
const F_WRLCK: i16 = 1;

/// `struct flock`.
#[repr(C)]
struct Range {
    kind: i16,
    whence: i16,
    start: i64,
    len: i64,
    pid: i32,
}

/// A regular file, for a router to use.
pub struct Locked {
    pub file: File,
    pub size: u64,
    /// Always `None`: no I/O outlives a router here.
    pub fence: Option<OwnedFd>,
}

/// One particular file. If its name comes to mean another, it cannot be opened any more.
/// From the first [`open`] on it holds the file's lock, so that does not lapse when a router dies.
pub struct Pinned {
    path: PathBuf,
    inode: u64,
    locked: Option<File>,
}

impl Pinned {
    /// Whether a dead router can still have I/O on the file.
    pub fn is_in_use(&self) -> bool {
        false
    }
}

pub fn pin(path: &Path) -> io::Result<Pinned> {
    if path.to_string_lossy().starts_with("/scheme/disk.") {
        return Err(io::Error::other(
            "it is a driver's disk: name it as the `url` of a [remote.NAME]",
        ));
    }
    Ok(Pinned { path: path.to_owned(), inode: path.metadata()?.ino(), locked: None })
}

/// Fails with `WouldBlock` if another program holds the file. `writes` must be the same at every
/// call.
pub fn open(pinned: &mut Pinned, writes: bool) -> io::Result<Locked> {
    let locked = match pinned.locked.take() {
        Some(locked) => locked,
        None => peek(pinned, writes).and_then(|file| lock(&file, writes).map(|()| file))?,
    };
    let mut file = pinned.locked.insert(locked).try_clone()?;
    let size = file.seek(SeekFrom::End(0))?;
    Ok(Locked { file, size, fence: None })
}

/// Opens a file that may be in use. It takes no lock.
pub fn peek(pinned: &Pinned, writes: bool) -> io::Result<File> {
    let file = File::options().read(true).write(writes).open(&pinned.path)?;
    let found = file.metadata()?;
    if !found.is_file() || found.ino() != pinned.inode {
        return Err(io::Error::other("it is not a regular file, or has been replaced"));
    }
    Ok(file)
}

/// When a file was made, since 1970. Redox has no field for that, but RedoxFS sets a file's
/// `ctime` only when it makes the file.
pub fn birth(file: &Metadata) -> Option<Duration> {
    Some(Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?))
}

/// `flock` does nothing on Redox.
pub(super) fn lock(file: &File, writes: bool) -> io::Result<()> {
    let kind = if writes { F_WRLCK } else { F_RDLCK };
    // RedoxFS 0.9 has one set of ranges for all its files, so each file gets a range of its own.
    // It leaves the last byte out when it compares them.
    let start = (file.metadata()?.ino() << 3 >> 1).cast_signed();
    let mut range = Range { kind, whence: 0, start, len: 2, pid: 0 };
    // SAFETY: the handle is open, and the call uses only the struct that it is given.
    match unsafe { libc::fcntl(file.as_raw_fd(), F_OFD_SETLK, &raw mut range) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Locks a folder for as long as the handle lasts. Returns `None` if another process has.
pub fn try_lock_folder(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().append(true).create(true).open(path.join("lock"))?;
    match lock(&file, true) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(|()| Some(file)),
    }
}

/// Whether the file makes zeros by giving space back. Here they are always written.
pub fn unmaps(_file: &File) -> bool {
    false
}

/// There is no page cache to bypass. Returns the alignment that I/O needs.
pub fn bypass_cache(_file: &File) -> io::Result<u32> {
    Ok(512)
}

/// Makes a file that only its owner can read, and makes it durable. It appears whole or not at
/// all, and never replaces another.
pub fn create(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let unfinished = path.with_added_extension(format!("{}.new", std::process::id()));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&unfinished)?;
    let filled = fill(&mut file).and_then(|()| file.sync_all());
    let made = filled.and_then(|()| fs::hard_link(&unfinished, path));
    fs::remove_file(unfinished).and(made)
}

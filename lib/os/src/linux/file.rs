//! Opening and locking the files and block devices that hold disks.

#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{self, AtFlags, FlockOperation, OFlags, StatxFlags};
use rustix::io::Errno;

/// A regular file or block device, locked for as long as any handle to it, or I/O on it, lasts.
pub struct Locked {
    pub file: File,
    pub size: u64,
}

/// One particular file, whatever becomes of its name. It holds no lock.
pub struct Pinned {
    path: OwnedFd,
    /// Open since before the first write, so it is told of every write-back that failed.
    witness: OnceCell<File>,
}

pub fn pin(path: &Path) -> io::Result<Pinned> {
    let path = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, fs::Mode::empty())?;
    Ok(Pinned { path, witness: OnceCell::new() })
}

/// Fails with `WouldBlock` if another program, or a dead router's I/O, still holds it. A reader
/// minds other readers only if it asks to be `alone`.
pub fn open(pinned: &Pinned, writes: bool, alone: bool) -> io::Result<Locked> {
    let path = format!("/proc/self/fd/{}", pinned.path.as_raw_fd());
    let kind = std::fs::metadata(&path)?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is neither a regular file nor a block device"));
    }
    // For a block device O_EXCL means "not mounted, and not claimed by anyone".
    let flags = if kind.is_block_device() && writes { libc::O_EXCL } else { 0 };
    let mut file = match OpenOptions::new().read(true).write(writes).custom_flags(flags).open(&path)
    {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Err(Errno::AGAIN.into()),
        other => other,
    }?;
    if alone {
        fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    }
    lock(&file, writes)?;
    match pinned.witness.get() {
        Some(witness) => check_write_back(witness)?,
        None if writes => drop(pinned.witness.set(File::open(path)?)),
        None => {}
    }
    let size = file.seek(SeekFrom::End(0))?;
    Ok(Locked { file, size })
}

/// Opens a file that is in use, to look at its length or to raise that. It takes no lock.
pub fn peek(pinned: &Pinned, writes: bool) -> io::Result<File> {
    File::options()
        .read(true)
        .write(writes)
        .open(format!("/proc/self/fd/{}", pinned.path.as_raw_fd()))
}

/// A router may die with the news of a failed flush, which a new handle is never told.
fn check_write_back(witness: &File) -> io::Result<()> {
    // Any range brings the whole file's errors, and this one has nothing to wait for.
    let (nowhere, flags) = (1 << 62, libc::SYNC_FILE_RANGE_WAIT_BEFORE);
    // SAFETY: the handle is open, and the other arguments are numbers.
    if unsafe { libc::sync_file_range(witness.as_raw_fd(), nowhere, 1, flags) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::ENOSYS | libc::EINVAL | libc::EPERM) => Ok(()),
        _ => Err(io::Error::other(format!("a write-back failed, so writes may be lost: {error}"))),
    }
}

/// Takes both kinds of lock that belong to an open file description: QEMU looks for one, and
/// udev, cryptsetup and flock(1) for the other.
fn lock(file: &File, writes: bool) -> io::Result<()> {
    let (whole, range) = match writes {
        true => (FlockOperation::NonBlockingLockExclusive, libc::F_WRLCK),
        false => (FlockOperation::NonBlockingLockShared, libc::F_RDLCK),
    };
    fs::flock(file, whole)?;
    let l_type = range.try_into().map_err(io::Error::other)?;
    let all = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the handle is open, and F_OFD_SETLK only reads the `flock` that it is given.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const all) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Locks a folder for as long as the handle lasts. Returns `None` if another process has.
pub fn try_lock_folder(path: &Path) -> io::Result<Option<File>> {
    let folder = File::open(path)?;
    match fs::flock(&folder, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Ok(None),
        other => Ok(other.map(|()| Some(folder))?),
    }
}

/// Makes I/O bypass the page cache. Returns the alignment that it then needs.
pub fn bypass_cache(file: &File) -> io::Result<u32> {
    fs::fcntl_setfl(file, fs::fcntl_getfl(file)? | OFlags::DIRECT)?;
    if file.metadata()?.file_type().is_block_device() {
        return Ok(fs::ioctl_blksszget(file)?);
    }
    Ok(match fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(stat) if stat.stx_dio_offset_align != 0 => {
            stat.stx_dio_offset_align.max(stat.stx_dio_mem_align).max(512)
        }
        _ => 4096,
    })
}

/// Makes a file that only its owner can read, and makes it and its name durable. It appears
/// whole or not at all, and never replaces another.
pub fn create(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    match options.clone().custom_flags(libc::O_TMPFILE).open(folder) {
        Ok(mut file) => {
            fill(&mut file)?;
            file.sync_all()?;
            let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
            fs::linkat(fs::CWD, unnamed, fs::CWD, path, AtFlags::SYMLINK_FOLLOW)?;
        }
        // Without unnamed files, only a crash in these few lines can leave half of one.
        Err(_) => {
            let mut file = options.create_new(true).open(path)?;
            fill(&mut file).and_then(|()| file.sync_all()).inspect_err(|_| {
                let _ = std::fs::remove_file(path);
            })?;
        }
    }
    File::open(folder)?.sync_all()
}

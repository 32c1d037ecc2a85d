//! Opening and locking the files and block devices that hold disks.

#![allow(unsafe_code)]

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, FallocateFlags, FlockOperation, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags};

/// The byte that QEMU locks while it may write an image: `RAW_LOCK_PERM_BASE` in its
/// `block/file-posix.c`, plus the bit number of `BLK_PERM_WRITE`.
const QEMU_WRITES: i64 = 101;
/// `STATX_DIO_READ_ALIGN`, from Linux 6.14 on.
const DIO_READ_ALIGN: StatxFlags = StatxFlags::from_bits_retain(0x2_0000);

/// A regular file or block device, for a router to use.
pub struct Locked {
    pub file: File,
    pub size: u64,
    /// The writing end of a pipe. The router keeps it open for as long as it can have I/O on the
    /// file, which with io_uring is longer than it lives.
    pub fence: Option<OwnedFd>,
}

/// One particular file, whatever becomes of its name. From the first [`open`] on it holds the
/// file's locks, so those do not lapse when a router dies.
pub struct Pinned {
    path: OwnedFd,
    /// The open file that has the locks. Every router gets a handle to this one.
    locked: Option<File>,
    /// The reading end of each [`Locked::fence`] that may still be open.
    fences: Vec<OwnedFd>,
    /// Open since before the first write, so it is told of every write-back that failed.
    witness: Option<File>,
}

impl Pinned {
    /// Whether a router that was given the file can still have I/O on it.
    pub fn is_in_use(&self) -> bool {
        self.fences.iter().any(is_open)
    }
}

fn is_open(fence: &OwnedFd) -> bool {
    rustix::io::read(fence, &mut [0]) != Ok(0)
}

pub fn pin(path: &Path) -> io::Result<Pinned> {
    let path = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, fs::Mode::empty())?;
    Ok(Pinned { path, locked: None, fences: Vec::new(), witness: None })
}

/// Fails with `WouldBlock` if another program, or a dead stack's I/O, holds the file, and with
/// `InvalidData` if it has lost writes since the last call. `writes` must be the same at every call.
pub fn open(pinned: &mut Pinned, writes: bool) -> io::Result<Locked> {
    let mut file = match &pinned.locked {
        Some(locked) => locked.try_clone()?,
        None => pinned.locked.insert(open_and_lock(&pinned.path, writes)?).try_clone()?,
    };
    match &pinned.witness {
        Some(witness) => check_write_back(witness)?,
        None if writes => pinned.witness = Some(peek(pinned, false)?),
        None => {}
    }
    let size = file.seek(SeekFrom::End(0))?;
    let (ours, fence) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    pinned.fences.retain(is_open);
    pinned.fences.push(ours);
    Ok(Locked { file, size, fence: Some(fence) })
}

fn open_and_lock(path: &OwnedFd, writes: bool) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", path.as_raw_fd());
    let kind = std::fs::metadata(&path)?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is neither a regular file nor a block device"));
    }
    // For a block device O_EXCL means "not mounted, and not claimed by anyone".
    let flags = if kind.is_block_device() && writes { libc::O_EXCL } else { 0 };
    let file = match OpenOptions::new().read(true).write(writes).custom_flags(flags).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Err(Errno::AGAIN.into()),
        other => other,
    }?;
    lock(&file, writes)?;
    if !writes && is_written_by_qemu(&file)? {
        return Err(Errno::AGAIN.into());
    }
    Ok(file)
}

/// Opens a file that is in use, to look at its length or to raise that. It takes no lock.
pub fn peek(pinned: &Pinned, writes: bool) -> io::Result<File> {
    File::options()
        .read(true)
        .write(writes)
        .open(format!("/proc/self/fd/{}", pinned.path.as_raw_fd()))
}

/// When a file was made, since 1970, if its file system knows.
pub fn birth(file: &Metadata) -> Option<Duration> {
    file.created().ok()?.duration_since(UNIX_EPOCH).ok()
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
        _ => {
            let text = format!("a write-back failed, so writes may be lost: {error}");
            Err(io::Error::new(io::ErrorKind::InvalidData, text))
        }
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

/// QEMU takes only shared locks, on single bytes, so a reader's lock does not collide with them.
fn is_written_by_qemu(file: &File) -> io::Result<bool> {
    let l_type = libc::F_WRLCK.try_into().map_err(io::Error::other)?;
    let mut found = libc::flock { l_type, l_whence: 0, l_start: QEMU_WRITES, l_len: 1, l_pid: 0 };
    // SAFETY: the handle is open, and F_OFD_GETLK uses only the `flock` that it is given.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut found) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // A lock from byte 0 on is that of another reader like us.
    Ok(i32::from(found.l_type) != libc::F_UNLCK && found.l_start > 0)
}

/// Whether the file, which is open for writing, makes zeros by giving space back.
pub fn unmaps(file: &File) -> bool {
    let Ok(metadata) = file.metadata() else { return false };
    if metadata.file_type().is_block_device() {
        let (major, minor) = (fs::major(metadata.rdev()), fs::minor(metadata.rdev()));
        let has = |limit: &str| {
            // A partition's limits are those of its disk.
            let read = |queue| {
                std::fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/{queue}/{limit}"))
            };
            read("queue").or_else(|_| read("../queue")).is_ok_and(|text| text.trim() != "0")
        };
        return has("write_zeroes_max_bytes") && has("discard_max_bytes");
    }
    // Trying it changes the file's time, so the usual file systems are spared that.
    let known =
        [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC, libc::TMPFS_MAGIC];
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fs::fstatfs(file).is_ok_and(|system| known.contains(&system.f_type))
        || fs::fallocate(file, punch, metadata.len().next_multiple_of(4096), 4096)
            != Err(Errno::OPNOTSUPP)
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
    let is_xfs = fs::fstatfs(file)?.f_type == libc::XFS_SUPER_MAGIC;
    Ok(match fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN | DIO_READ_ALIGN) {
        // For a file that has ever been reflinked, XFS reports the alignment at which writes are
        // fast. It still takes any that it takes for reads.
        Ok(stat) if is_xfs && stat.stx_dio_read_offset_align != 0 => {
            stat.stx_dio_read_offset_align.max(stat.stx_dio_mem_align).max(512)
        }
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

//! What a worker knows of one open file: who makes its system calls, its length and its holes.
//!
//! The calls that are made here (`fstat`, `fstatfs` and `lseek`) do not wait for a frozen file
//! system. On NFS they may ask the server, and then hold up the worker for as long as that is away.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{self, OFlags, SeekFrom};
use rustix::io::Errno;
use vblk_ring::Op;

use super::transfer::{CallKind, Target};
use super::turns::{Access, Turns};

/// Finding the next hole can mean scanning the rest of the file, so small ranges go without.
const WORTH_A_SCAN: u64 = 1 << 20;
/// How long the length of a file is believed where asking for it takes a round trip.
const LENGTH_LASTS: Duration = Duration::from_secs(1);

/// Who makes a system call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Engine {
    Ring,
    /// The ring, but only if the call need not wait. Otherwise the crew.
    RingAtOnce,
    /// The crew of the file's file system, in this lane.
    Crew(usize),
    /// The worker itself, which waits for it.
    Worker,
}

/// What a file's I/O goes to. A fault of one is likely to hold up all of its files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StoreId {
    FileSystem(u64),
    Device(u64),
}

/// How many reads go straight to the ring before the page cache is tried again. `None` if it never
/// is: the file is direct or a device, or its file system cannot promise not to wait.
pub(super) struct CacheTries(Option<u8>);

impl CacheTries {
    /// The ring answers from the cache too, so a cold file is spared most of the calls in vain.
    const SKIPPED_AFTER_A_MISS: u8 = 15;

    /// Counts a read, and returns whether it should try the cache.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.0 == Some(0);
        self.0 = self.0.map(|left| left.saturating_sub(1));
        is_due
    }

    #[inline]
    pub fn note(&mut self, result: &io::Result<()>) {
        if let Err(error) = result {
            let is_unknown = matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL));
            self.0 = (!is_unknown).then_some(Self::SKIPPED_AFTER_A_MISS);
        }
    }
}

pub(super) struct Open {
    pub handle: OwnedFd,
    /// Stays open for as long as any thread of the process can have I/O on the file.
    pub fence: Option<OwnedFd>,
    pub store_id: StoreId,
    /// The key of its store.
    pub store: usize,
    /// The least length that it should have.
    pub size: u64,
    pub is_device: bool,
    /// For a device.
    pub turns: Turns,
    /// It is on NFS and direct, so that every `lseek` goes to the server.
    pub is_remote: bool,
    /// For such a file: it counts as whole until this time, or until its next flush.
    pub whole_until: Duration,
    pub in_memory: bool,
    pub in_ring: bool,
    /// Its lane in its store's crew, if it [`Self::needs_crew`].
    pub lane: Option<usize>,
    is_writable: bool,
    pub is_direct: bool,
    /// Its file system can take a buffered write without waiting.
    pub writes_at_once: bool,
    pub cache_tries: CacheTries,
    /// The last run of data that a scan found. If stale, a hole goes unreported, which is safe.
    data: Range<u64>,
}

fn cut_short() -> io::Error {
    io::ErrorKind::UnexpectedEof.into()
}

impl Open {
    /// The caller gives it its store and its lane, and puts it into the ring.
    pub fn new(handle: OwnedFd, fence: Option<OwnedFd>) -> io::Result<Self> {
        let system = fs::fstatfs(&handle)?.f_type;
        let stat = fs::fstat(&handle)?;
        let flags = fs::fcntl_getfl(&handle)?;
        let is_device = !fs::FileType::from_raw_mode(stat.st_mode).is_file();
        // A block device's node is on a tmpfs too.
        let in_memory = system == libc::TMPFS_MAGIC && !is_device;
        let is_direct = flags.contains(OFlags::DIRECT);
        Ok(Self {
            store_id: match is_device {
                true => StoreId::Device(stat.st_rdev),
                false => StoreId::FileSystem(stat.st_dev),
            },
            store: 0,
            size: fs::seek(&handle, SeekFrom::End(0))?,
            is_device,
            turns: Turns::default(),
            is_remote: is_direct && system == libc::NFS_SUPER_MAGIC,
            whole_until: Duration::ZERO,
            in_memory,
            in_ring: false,
            lane: None,
            is_writable: flags.intersects(OFlags::RDWR | OFlags::WRONLY),
            is_direct,
            writes_at_once: [libc::XFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC].contains(&system),
            cache_tries: CacheTries((!is_direct && !is_device).then_some(0)),
            data: 0..0,
            handle,
            fence,
        })
    }

    /// Whether it is changed on a file system that can be frozen.
    pub fn needs_crew(&self) -> bool {
        self.is_writable && !self.is_device && !self.in_memory
    }

    /// Whether a request can be with the device when all of the process's threads have ended.
    pub fn io_outlives_threads(&self) -> bool {
        self.is_direct || self.is_device
    }

    #[inline]
    pub fn engine(&self, kind: CallKind) -> Engine {
        match (kind, self.lane, self.in_ring) {
            (CallKind::Ioctl, ..) | (CallKind::Read, _, false) | (_, None, false) => Engine::Worker,
            (CallKind::Read | CallKind::Sync, _, true) | (_, None, true) => Engine::Ring,
            // Only io_uring can have many direct writes to one file at the device.
            (CallKind::Write, _, true) if self.is_direct => Engine::Ring,
            (CallKind::Write, _, true) if self.writes_at_once => Engine::RingAtOnce,
            (_, Some(lane), _) => Engine::Crew(lane),
        }
    }

    pub fn target(&self) -> Target {
        Target { size: self.size, is_device: self.is_device, is_direct: self.is_direct }
    }

    fn has_its_length(&self) -> bool {
        fs::seek(&self.handle, SeekFrom::End(0)).is_ok_and(|size| size >= self.size)
    }

    /// Precedes every request, and refuses one that must not run.
    #[inline]
    pub fn prepare(&mut self, op: Op, range: &Range<u64>) -> io::Result<()> {
        if !op.has_data() {
            self.data = 0..0;
        }
        if op == Op::Flush {
            self.whole_until = Duration::ZERO;
        }
        // This would make a file that has been cut short look whole again.
        if op.writes() && range.end >= self.size && !self.is_device && !self.has_its_length() {
            return Err(cut_short());
        }
        Ok(())
    }

    /// How a request holds the kernel's lock of a device, if it does.
    pub fn access(&self, op: Op) -> Option<Access> {
        match op {
            _ if !self.is_device || !self.in_ring => None,
            Op::Flush => None,
            Op::Read | Op::Write => (!self.is_direct).then_some(Access::Shared),
            _ => Some(Access::Exclusive),
        }
    }

    /// A device that has shrunk says that it is full, which must not be waited out.
    pub fn explain(&self, result: io::Result<()>) -> io::Result<()> {
        result.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull if self.is_device && !self.has_its_length() => cut_short(),
            _ => error,
        })
    }

    /// How many bytes its file system has for any user, and how many with its reserve.
    pub fn room(&self) -> Option<(u64, u64)> {
        let handle = Some(&self.handle).filter(|_| !self.is_device)?;
        let system = fs::fstatvfs(handle).ok().filter(|system| system.f_blocks != 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(system.f_frsize);
        Some((bytes(system.f_bavail), bytes(system.f_bfree)))
    }

    /// Whether the file is still as long as it was.
    pub fn is_whole(&mut self) -> bool {
        // No write makes a device longer, so what it has lost cannot come to read as zeros. And
        // `lseek` would wait for as long as it is being zeroed.
        if self.is_device || (self.is_remote && crate::now() < self.whole_until) {
            return true;
        }
        let is_whole = self.has_its_length();
        if is_whole && self.is_remote {
            self.whole_until = crate::now() + LENGTH_LASTS;
        }
        is_whole
    }

    /// The first hole in `range`, if one can be found cheaply. A block device has none.
    pub fn first_hole(&mut self, range: Range<u64>) -> Option<Range<u64>> {
        if self.is_device {
            return None;
        }
        let mut start = if self.data.contains(&range.start) { self.data.end } else { range.start };
        while start < range.end {
            let data = match fs::seek(&self.handle, SeekFrom::Data(start)) {
                // Past the end of a file that has shrunk there are no zeros, only errors.
                Err(Errno::NXIO) => fs::seek(&self.handle, SeekFrom::End(0))
                    .map(|end| if end >= self.size { range.end } else { end }),
                other => other,
            };
            let data = data.ok().filter(|data| *data >= start)?;
            if data > start {
                return Some(start..data.min(range.end));
            }
            if range.end - start < WORTH_A_SCAN {
                break;
            }
            let hole =
                fs::seek(&self.handle, SeekFrom::Hole(start)).ok().filter(|at| *at > start)?;
            // The end of the file counts as a hole, and may lie inside a block.
            let hole = hole.next_multiple_of(4096);
            self.data = start..hole;
            start = hole;
        }
        None
    }
}

//! A VMM's memory, and the translation of its addresses.
//!
//! Regions are sorted by guest address and do not overlap. A removed region stays mapped until
//! the last request that uses it has finished.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};
use vblk_os::{Alarm, Slice};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::vmm::{Handles, Part, nonsense};

/// As many as KVM has long allowed a guest. Every client can have these.
pub const MAX_REGIONS: usize = 509;
/// Over vfio-user, QEMU maps each block of a virtio-mem device by itself. Those beyond
/// [`MAX_REGIONS`] come from a stock that all clients share, as Linux gives a process 65,530 mappings.
static SPARE_REGIONS: AtomicUsize = AtomicUsize::new(32_768);
/// Keeps one client from using up the address space that all disks share.
const MAX_BYTES: u64 = 8 << 40;
/// A multiple of every ordinary page size.
const MIN_ALIGNMENT: u64 = 64 << 10;

/// An address as descriptors give it.
#[derive(Clone, Copy)]
pub struct GuestAddress(pub u64);

/// An address in the client's own process, which is how it says where the rings are.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct UserAddress(pub u64);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a memory region cannot be mapped: {0}")]
    Io(#[from] io::Error),
    #[error("a memory region is empty, or wraps around")]
    Empty,
    #[error("a memory region reaches past the end of its file")]
    PastFile,
    #[error("a memory region overlaps another")]
    Overlaps,
    #[error("there are too many memory regions, or they are too large")]
    TooMuch,
}

/// Where the guest has it, how long it is, where the VMM has it, and where it is in its file.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Region {
    pub address: u64,
    pub len: u64,
    pub user: u64,
    pub offset: u64,
}

/// A region in a snapshot.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Saved {
    region: Region,
    /// The part that has its file, or zero for a range that has been removed.
    file: u64,
}

/// One of the [`SPARE_REGIONS`].
struct Spare;

impl Spare {
    fn take() -> Option<Self> {
        let less = |left: usize| left.checked_sub(1);
        SPARE_REGIONS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less).ok().map(|_| Self)
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        SPARE_REGIONS.fetch_add(1, Ordering::Relaxed);
    }
}

struct Mapped {
    guest: Range<u64>,
    user_start: u64,
    bytes: Slice,
    file: Part,
    offset_in_file: u64,
}

pub struct Memory {
    lendable: bool,
    takes_spares: bool,
    /// One for each region beyond [`MAX_REGIONS`].
    spares: Vec<Spare>,
    alarm: Alarm,
    regions: Vec<Mapped>,
    /// The sum of their lengths.
    bytes: u64,
    /// The guest ranges that were most recently removed.
    removed: VecDeque<Range<u64>>,
}

impl Memory {
    pub fn new(lendable: bool) -> Self {
        let (spares, alarm, regions, removed) = Default::default();
        Self { lendable, takes_spares: false, spares, alarm, regions, bytes: 0, removed }
    }

    /// One that can have more than [`MAX_REGIONS`].
    pub fn with_many_regions(lendable: bool) -> Self {
        Self { takes_spares: true, ..Self::new(lendable) }
    }

    /// One that is like this, without its regions.
    pub fn emptied(&self) -> Self {
        Self { alarm: self.alarm.clone(), ..Self::new(self.lendable) }
    }

    /// Whether we have touched memory of the client's that its file no longer has.
    #[inline]
    pub fn is_cut_short(&self) -> bool {
        self.alarm.is_raised()
    }

    /// Maps a range of one of the client's files.
    pub fn map(
        &self,
        file: &OwnedFd,
        offset: u64,
        len: u64,
        lendable: bool,
    ) -> Result<Slice, Error> {
        let stat = rustix::fs::fstat(file).map_err(io::Error::from)?;
        let file_len = u64::try_from(stat.st_size).unwrap_or(0);
        let end = offset.checked_add(len).filter(|&end| end <= file_len).ok_or(Error::PastFile)?;
        // Huge pages, whose size is the file's block size, are mapped and unmapped only whole.
        let block = u64::try_from(stat.st_blksize).ok().filter(|size| size.is_power_of_two());
        let alignment = block.unwrap_or(0).max(MIN_ALIGNMENT);
        let start = offset - offset % alignment;
        let size = |bytes: u64| usize::try_from(bytes).map_err(io::Error::other);
        let whole = size(end.next_multiple_of(alignment) - start)?;
        let mapping = match lendable {
            true => Slice::map_lendable(file.try_clone()?, start, whole),
            false => Slice::map(file, start, whole),
        }?;
        self.alarm.guard(&mapping, size(block.unwrap_or(MIN_ALIGNMENT))?);
        Ok(mapping.slice(size(offset - start)?, size(len)?))
    }

    /// `part` is where the keeper has `file`.
    pub fn add(&mut self, region: Region, file: &OwnedFd, part: Part) -> Result<(), Error> {
        let (start, len) = (region.address, region.len);
        let end = start.checked_add(len).filter(|_| len > 0).ok_or(Error::Empty)?;
        let needs_spare = self.regions.len() >= MAX_REGIONS;
        let spare = (needs_spare && self.takes_spares).then(Spare::take).flatten();
        if (needs_spare && spare.is_none()) || len > MAX_BYTES - self.bytes {
            return Err(Error::TooMuch);
        }
        let at = self.regions.partition_point(|other| other.guest.end <= start);
        if self.regions.get(at).is_some_and(|next| next.guest.start < end) {
            return Err(Error::Overlaps);
        }
        // A region that can be lent costs a handle too.
        let bytes = self.map(file, region.offset, len, self.lendable && !needs_spare)?;
        self.spares.extend(spare);
        self.bytes += len;
        let mapped = Mapped {
            guest: start..end,
            user_start: region.user,
            bytes,
            file: part,
            offset_in_file: region.offset,
        };
        self.regions.insert(at, mapped);
        Ok(())
    }

    /// Returns false if there is no such region.
    pub fn remove(&mut self, region: Region) -> bool {
        let (start, len) = (region.address, region.len);
        let guest = start..start.wrapping_add(len);
        let at = self.regions.iter().position(|other| other.guest == guest);
        let Some(at) = at else { return false };
        self.regions.remove(at);
        self.bytes -= len;
        self.removed.truncate(MAX_REGIONS - 1);
        self.removed.push_front(guest);
        true
    }

    /// Takes out the regions in a range. Returns `None`, and takes none, if it cuts through one.
    pub fn remove_within(&mut self, range: Range<u64>) -> Option<Vec<Slice>> {
        let meets = |it: &Mapped| it.guest.start < range.end && range.start < it.guest.end;
        let is_cut =
            |it: &Mapped| meets(it) && (it.guest.start < range.start || it.guest.end > range.end);
        if self.regions.iter().any(is_cut) {
            return None;
        }
        let removed: Vec<_> =
            self.regions.extract_if(.., |it| meets(it)).map(|it| it.bytes).collect();
        self.bytes -= removed.iter().map(|bytes| bytes.len() as u64).sum::<u64>();
        self.spares.truncate(self.regions.len().saturating_sub(MAX_REGIONS));
        Some(removed)
    }

    /// Appends all that [`Self::restore`] needs.
    pub fn save(&self, snapshot: &mut Vec<u8>) {
        let mut append = |guest: &Range<u64>, user, offset, file: u16| {
            let region =
                Region { address: guest.start, len: guest.end - guest.start, user, offset };
            snapshot.extend_from_slice(Saved { region, file: file.into() }.as_bytes());
        };
        for it in &self.regions {
            append(&it.guest, it.user_start, it.offset_in_file, it.file.number());
        }
        self.removed.iter().for_each(|guest| append(guest, 0, 0, 0));
    }

    /// Maps the regions that an earlier router has saved.
    pub fn restore(&mut self, saved: &[u8], handles: &mut Handles) -> io::Result<()> {
        for bytes in saved.chunks(size_of::<Saved>()) {
            let Saved { region, file } =
                Saved::read_from_bytes(bytes).map_err(|_| nonsense("its memory"))?;
            if file == 0 {
                self.removed.push_back(region.address..region.address.saturating_add(region.len));
                continue;
            }
            let (file, part) = handles.adopt_file(file.try_into().unwrap_or(0))?;
            self.add(region, file, part).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// QEMU reshapes a running guest's regions by removing them and then adding new ones, so an
    /// address that was removed may be about to come back.
    pub fn may_return(&self, address: GuestAddress) -> bool {
        self.removed.iter().any(|range| range.contains(&address.0))
    }

    /// The region that holds `address`, and the offset in it.
    #[inline]
    pub fn find(&self, address: GuestAddress) -> Option<(&Slice, usize)> {
        let at = self.regions.partition_point(|region| region.guest.end <= address.0);
        let region = self.regions.get(at)?;
        Some((&region.bytes, address.0.checked_sub(region.guest.start)?.try_into().ok()?))
    }

    /// Fills `into`, across regions if need be, or returns the first address that is not mapped.
    #[inline]
    pub fn read(&self, mut address: GuestAddress, mut into: &mut [u8]) -> Result<(), GuestAddress> {
        loop {
            let (region, offset) = self.find(address).ok_or(address)?;
            let available = region.len() - offset;
            if into.len() <= available {
                region.read(offset, into);
                return Ok(());
            }
            let (here, rest) = into.split_at_mut(available);
            region.read(offset, here);
            (address.0, into) = (address.0 + available as u64, rest);
        }
    }

    pub fn user_slice(&self, address: UserAddress, len: usize) -> Option<Slice> {
        self.regions.iter().find_map(|region| {
            region.bytes.get(address.0.checked_sub(region.user_start)?.try_into().ok()?, len)
        })
    }
}

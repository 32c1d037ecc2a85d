//! The client's memory, and the translation of its addresses.
//!
//! Regions are sorted by guest address and do not overlap. A removed region stays mapped until
//! the last request that uses it has finished.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use vblk_os::{Alarm, Slice};
use vhost::vhost_user::message::VhostUserMemoryRegion;

use super::error::Error;

/// As many as KVM has long allowed a guest.
pub const MAX_REGIONS: usize = 509;
/// Keeps one client from using up the address space that all disks share.
const MAX_BYTES: u64 = 8 << 40;
/// A multiple of every ordinary page size.
const MIN_ALIGNMENT: u64 = 64 << 10;

/// An address as descriptors give it.
#[derive(Clone, Copy)]
pub struct GuestAddress(pub u64);

/// An address in the client's own process, which is how it says where the rings are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UserAddress(pub u64);

struct Region {
    guest: Range<u64>,
    user_start: u64,
    bytes: Slice,
}

pub struct Memory {
    lendable: bool,
    alarm: Alarm,
    regions: Vec<Region>,
    /// The guest ranges that were most recently removed.
    removed: VecDeque<Range<u64>>,
}

impl Memory {
    pub fn new(lendable: bool) -> Self {
        Self { lendable, alarm: Alarm::default(), regions: Vec::new(), removed: VecDeque::new() }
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
        let stat = rustix::fs::fstat(file)?;
        let file_len = u64::try_from(stat.st_size).unwrap_or(0);
        let end =
            offset.checked_add(len).filter(|&end| end <= file_len).ok_or(Error::RegionPastFile)?;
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

    pub fn add(&mut self, region: &VhostUserMemoryRegion, file: &OwnedFd) -> Result<(), Error> {
        let (start, len) = (region.guest_phys_addr, region.memory_size);
        let end = start.checked_add(len).filter(|_| len > 0).ok_or(Error::Malformed)?;
        let mapped: u64 = self.regions.iter().map(|region| region.bytes.len() as u64).sum();
        if self.regions.len() == MAX_REGIONS || len > MAX_BYTES - mapped {
            return Err(Error::TooMuchMemory);
        }
        let at = self.regions.partition_point(|other| other.guest.end <= start);
        if self.regions.get(at).is_some_and(|next| next.guest.start < end) {
            return Err(Error::RegionOverlaps);
        }
        let bytes = self.map(file, region.mmap_offset, len, self.lendable)?;
        self.regions.insert(at, Region { guest: start..end, user_start: region.user_addr, bytes });
        Ok(())
    }

    pub fn remove(&mut self, region: &VhostUserMemoryRegion) -> Result<(), Error> {
        let (start, len) = (region.guest_phys_addr, region.memory_size);
        let guest = start..start.wrapping_add(len);
        let at = self.regions.iter().position(|other| other.guest == guest);
        self.regions.remove(at.ok_or(Error::NoSuchRegion)?);
        self.removed.truncate(MAX_REGIONS - 1);
        self.removed.push_front(guest);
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

//! Mapping a driver's memory for its device.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{self, Resource};

use super::vfio;
use crate::grant::PAGE;
use crate::memory::Mapping;

/// Above all that a platform reserves for interrupts and its own devices.
const FIRST_ADDRESS: u64 = 1 << 32;
pub(super) const ALL_ADDRESSES: u64 = 1 << 63;

/// Memory as the device sees it.
#[derive(Clone, Debug)]
pub struct DmaMap {
    address: u64,
    len: u64,
}

impl DmaMap {
    /// The addresses and lengths that make up a range, if it is inside.
    #[inline]
    pub fn runs(&self, offset: u64, len: u64) -> Option<impl Iterator<Item = (u64, u64)>> {
        (offset.checked_add(len)? <= self.len).then(|| [(self.address + offset, len)].into_iter())
    }
}

pub struct Iommu {
    container: OwnedFd,
    /// On locked memory.
    limit: Option<u64>,
    /// Lengths, by address.
    mapped: BTreeMap<u64, u64>,
}

impl Iommu {
    pub(crate) fn new(container: OwnedFd) -> Self {
        let limit = process::getrlimit(Resource::Memlock).current;
        Self { container, limit, mapped: BTreeMap::new() }
    }

    /// Takes away what earlier drivers mapped. The device must have been stopped.
    pub fn clear(&mut self) -> io::Result<()> {
        self.mapped.clear();
        vfio::unmap(&self.container, 0, ALL_ADDRESSES)
    }

    /// Lets the device read and write `len` bytes of shared memory, from the page-aligned
    /// `offset`. They do not stay in our own address space.
    pub fn map(&mut self, memory: impl AsFd, offset: u64, len: u64) -> io::Result<DmaMap> {
        let size = u64::try_from(rustix::fs::fstat(&memory)?.st_size).unwrap_or(0);
        let mapping = Mapping::shared(&memory, offset, len.try_into().map_err(io::Error::other)?)?;
        let len = len.min(size.saturating_sub(offset)).next_multiple_of(PAGE);
        // Aligned so that huge pages can be mapped as such, and never right after another.
        let after = |start: u64, len: u64| (start + len + PAGE).next_multiple_of(2 << 20);
        let mut address = FIRST_ADDRESS;
        for (start, taken) in &self.mapped {
            if after(address, len) > *start {
                address = after(*start, *taken);
            }
        }
        // SAFETY: the memory is shared with other processes, so nothing here has a reference to
        // it but as atomics. Once it is pinned, it does not matter that `mapping` goes.
        unsafe { vfio::map(&self.container, mapping.base.addr(), len, address) }
            .map_err(|error| self.explain(error, len))?;
        self.mapped.insert(address, len);
        Ok(DmaMap { address, len })
    }

    fn explain(&self, error: io::Error, len: u64) -> io::Error {
        let needed = self.mapped.values().sum::<u64>() + len;
        match self.limit.filter(|limit| *limit < needed && error.kind() == ErrorKind::OutOfMemory) {
            Some(limit) => io::Error::other(format!(
                "DMA needs at least {} KiB of locked memory, and the limit is {} KiB: raise it with \
                 `ulimit -l unlimited`, or LimitMEMLOCK=infinity in the systemd unit. \
                 A config with fewer `workers` needs less",
                needed >> 10,
                limit >> 10
            )),
            None => io::Error::other(format!("memory cannot be mapped for DMA: {error}")),
        }
    }

    pub fn unmap(&mut self, map: &DmaMap) -> io::Result<()> {
        self.mapped.remove(&map.address);
        vfio::unmap(&self.container, map.address, map.len)
    }
}

//! A driver's side of a device: registers, interrupts, and mapping memory for DMA.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{self, Resource};
use serde::{Deserialize, Serialize};

use super::vfio;
use crate::Mmio;
use crate::memory::Mapping;

const PAGE: u64 = 4096;
/// Above all that a platform reserves for interrupts and its own devices.
const FIRST_ADDRESS: u64 = 1 << 32;
pub(super) const ALL_ADDRESSES: u64 = 1 << 63;
const VECTOR_BYTES: usize = 16;
const VECTOR_CONTROL: usize = 12;

/// Offsets are into the device's file.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Layout {
    /// Offset and length.
    pub(super) registers: (u64, u64),
    pub(super) vector_table: Option<u64>,
    pub(super) vectors: usize,
}

pub struct Grant {
    pub registers: Mmio,
    pub vectors: Vectors,
    pub iommu: Iommu,
    /// Rung when the system wants the device back. It waits until the supervisor lets go.
    pub removal: OwnedFd,
}

impl Grant {
    /// Takes the handles of [`super::Device::grant`], and lets go of the device's own.
    pub fn new(layout: Layout, handles: &mut impl Iterator<Item = OwnedFd>) -> io::Result<Self> {
        let mut next = || handles.next().ok_or_else(|| io::Error::other("a handle is missing"));
        let (device, container, removal) = (next()?, next()?, next()?);
        let (offset, len) = layout.registers;
        let registers = Mmio::map(&device, offset, len.try_into().map_err(io::Error::other)?)
            .map_err(|error| {
                io::Error::other(format!("its registers cannot be mapped: {error}"))
            })?;
        // Without it interrupts cannot be masked, which costs time and no more.
        let table = layout.vector_table.and_then(|offset| {
            let start = usize::try_from(offset % PAGE).ok()?;
            let len = start + layout.vectors * VECTOR_BYTES;
            Some((Mmio::map(&device, offset - offset % PAGE, len).ok()?, start))
        });
        let bells = (0..layout.vectors).map(|_| next()).collect::<io::Result<_>>()?;
        let limit = process::getrlimit(Resource::Memlock).current;
        let iommu = Iommu { container, limit, mapped: BTreeMap::new() };
        Ok(Self { registers, vectors: Vectors { bells, table }, iommu, removal })
    }
}

pub struct Vectors {
    bells: Vec<OwnedFd>,
    table: Option<(Mmio, usize)>,
}

impl Vectors {
    pub fn count(&self) -> usize {
        self.bells.len()
    }

    /// To be waited for with [`crate::Interest::Edge`], by any number of pollers.
    pub fn handle(&self, vector: u16) -> BorrowedFd<'_> {
        self.bells[usize::from(vector)].as_fd()
    }

    /// To be called when the handle was ready. VFIO needs nothing.
    pub fn acknowledge(&self, _vector: u16) {}

    pub fn mask(&self, vector: u16, masked: bool) {
        if let Some((table, start)) = &self.table {
            let at = start + usize::from(vector) * VECTOR_BYTES + VECTOR_CONTROL;
            table.write(at, masked.into());
        }
    }
}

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
                 `ulimit -l unlimited`, or LimitMEMLOCK=infinity in the systemd unit",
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

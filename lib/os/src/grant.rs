//! A driver's side of a device: its registers, its interrupts, and mapping memory for DMA.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

use crate::Mmio;
use crate::pci::Iommu;

pub(crate) const PAGE: u64 = 4096;
pub(crate) const VECTOR_BYTES: usize = 16;
pub(crate) const VECTOR_CONTROL: usize = 12;

/// Offsets are into the device's file.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Layout {
    /// Offset and length.
    pub(crate) registers: (u64, u64),
    /// Where to map from, and how far into that the table starts.
    pub(crate) vector_table: Option<(u64, usize)>,
    pub(crate) vectors: usize,
}

pub struct Grant {
    pub registers: Mmio,
    pub vectors: Vectors,
    pub iommu: Iommu,
    /// A doorbell, rung when the system wants the device back. It waits until the supervisor lets go.
    pub removal: OwnedFd,
}

impl Grant {
    /// Takes the handles of [`crate::pci::Device::grant`], and lets go of the device's own.
    pub fn new(layout: Layout, handles: &mut impl Iterator<Item = OwnedFd>) -> io::Result<Self> {
        let mut next = || handles.next().ok_or_else(|| io::Error::other("a handle is missing"));
        let (device, memory, removal) = (next()?, next()?, next()?);
        let (offset, len) = layout.registers;
        let registers = Mmio::map(&device, offset, len.try_into().map_err(io::Error::other)?)
            .map_err(|error| {
                io::Error::other(format!("its registers cannot be mapped: {error}"))
            })?;
        // Without it interrupts cannot be masked, which costs time and no more.
        let table = layout.vector_table.and_then(|(offset, start)| {
            let len = start + layout.vectors * VECTOR_BYTES;
            Some((Mmio::map(&device, offset, len).ok()?, start))
        });
        let bells = (0..layout.vectors).map(|_| next()).collect::<io::Result<_>>()?;
        let iommu = Iommu::new(memory);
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

    pub fn mask(&self, vector: u16, masked: bool) {
        if let Some((table, start)) = &self.table {
            let at = start + usize::from(vector) * VECTOR_BYTES + VECTOR_CONTROL;
            table.write(at, masked.into());
        }
    }
}

/// One of the machine's NVMe drives.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Drive {
    pub pci: String,
    pub driver: Option<String>,
    pub iommu_group: Option<u32>,
    /// These three are known while the system has it as a disk.
    pub model: Option<String>,
    pub serial: Option<String>,
    pub devices: Vec<String>,
    /// Who is using it.
    pub in_use: Option<String>,
}

//! A drive, and the memory that it may be using. Both outlive the process that drives it.

use std::collections::BTreeMap;

use vblk_os::pci::Device;

use crate::executor::child::Shared;

#[derive(Default)]
pub struct DriveMemory {
    /// First, so that it is stopped before the memory that it may be using goes.
    pub device: Option<Device>,
    /// What the present process has been given for DMA: at its start, and by ring and region.
    pub own: Vec<Shared>,
    pub lent: BTreeMap<(usize, u32), Vec<Shared>>,
    /// What its predecessors had. Without an IOMMU, only this keeps those pages from others.
    pub retired: Vec<Shared>,
}

impl DriveMemory {
    pub fn retire(&mut self) {
        self.retired.append(&mut self.own);
        self.retired.extend(std::mem::take(&mut self.lent).into_values().flatten());
    }

    /// Returns when no device uses any memory that it was given.
    pub fn cut_off(&mut self) {
        if let Some(device) = self.device.take() {
            device.cut_off();
        }
        *self = Self::default();
    }
}

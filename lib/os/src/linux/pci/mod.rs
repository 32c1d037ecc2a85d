//! PCI devices for drivers in user space, through VFIO and an IOMMU.
//!
//! The supervisor holds a [`Device`] across its driver's restarts. The driver turns the device's
//! handles into a [`Grant`], and can then do nothing but use the registers and map its own memory
//! for DMA. [`host`] moves drives between the kernel and VFIO.

mod device;

mod holders;
pub mod host;
mod iommu;
pub(super) mod vfio;

pub use device::Device;
pub use iommu::{DmaMap, Iommu};

pub use crate::grant::{Drive, Grant, Layout, Vectors};

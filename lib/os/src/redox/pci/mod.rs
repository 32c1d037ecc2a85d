//! PCI devices, through pcid.
//!
//! The supervisor holds a [`Device`] across its driver's restarts, and the driver turns the
//! device's handles into a [`Grant`]. There is no IOMMU, so a driver and its device are trusted.

mod channel;
mod device;
pub mod host;
mod physical;

pub use device::Device;
pub use physical::{DmaMap, Iommu};

pub use crate::grant::{Drive, Grant, Layout, Vectors};

//! What vblk needs from an operating system: shared memory, wake-ups, processes, the sandbox,
//! files and PCI devices. Everything else in the workspace is written against these types.

mod device_memory;
mod memory;
pub use device_memory::{Mmio, SharedWords};
pub use memory::{Lendable, Slice, Words};
pub mod socket;

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub use linux::*;

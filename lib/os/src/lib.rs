//! What vblk needs from an operating system: shared memory, wake-ups, processes, the sandbox
//! and files. Everything else in the workspace is written against these types.

mod memory;
pub use memory::{Slice, Words};
pub mod socket;

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub use linux::*;

//! NVMe's registers, commands and data structures, for hosts and controllers alike.
//!
//! Section numbers are those of the NVM Express Base Specification 1.4. Nothing here is checked:
//! whoever reads one of these from a device or a guest must validate it.

#![no_std]
#![forbid(unsafe_code)]

pub mod command;
mod completion;
pub mod fabrics;
pub mod identify;
pub mod log;
pub mod register;
pub mod tcp;

pub use command::Command;
pub use completion::{Completion, Status};

/// The only memory page size that is used, and the size of the Identify structures.
pub const PAGE_BYTES: usize = 4096;
/// The namespace id that means all of them.
pub const ALL_NAMESPACES: u32 = u32::MAX;

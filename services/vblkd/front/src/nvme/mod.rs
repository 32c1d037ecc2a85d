//! The model of an NVMe 1.4 controller with one namespace, whatever carries its commands.
//!
//! A transport brings commands and their data, and keeps the queues. [`Controller`] has the
//! registers and the admin commands, and [`Namespace`] turns I/O commands into requests to the
//! router. No command is ever passed on as it is, so none but those can reach a drive.
//!
//! Section numbers are those of the NVM Express Base Specification 1.4.

#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "there is no PCI function"))]

mod admin;
mod controller;
mod events;
mod features;
mod identify;
mod namespace;

pub use admin::Answer;
pub use controller::{Change, Controller, Profile, Transport};
pub use events::Events;
pub use identify::{nqn, padded};
pub use namespace::{Namespace, Plan};

use vblk_nvme::{Command, Status};

/// vblk has no PCI vendor id of its own. This is the one that emulators use for want of one.
pub const VENDOR: u16 = 0x1234;

/// A command's result or its error.
pub type Outcome<T = u32> = Result<T, Status>;

/// Command dword `10 + index`.
#[inline]
pub fn dword(command: &Command, index: usize) -> u32 {
    command.dwords[index].get()
}

/// The low and the high half of that.
#[inline]
pub fn words(command: &Command, index: usize) -> [u16; 2] {
    let [a, b, c, d] = dword(command, index).to_le_bytes();
    [[a, b], [c, d]].map(u16::from_le_bytes)
}

/// Two dwords, from that one on.
#[inline]
pub fn qword(command: &Command, index: usize) -> u64 {
    u64::from(dword(command, index + 1)) << 32 | u64::from(dword(command, index))
}

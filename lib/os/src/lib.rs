//! What vblk needs from an operating system: shared memory, wake-ups, processes, the sandbox,
//! files and PCI devices. Everything else in the workspace is written against these types.
//!
//! `linux` and `redox` have the same public items, but for `Alarm`.
//! What they share is in the other modules.

mod device_memory;
mod events;
mod follow;
mod grant;
mod json;
mod memory;
mod pace;
pub mod plain;
pub mod process;
pub mod socket;
pub mod stream;
pub mod thread;

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "redox", path = "redox/mod.rs")]
mod system;

pub use device_memory::{Mmio, SharedWords};
pub use events::{Doorbell, Interest, Interrupt, Ready};
pub use memory::{Lendable, Slice, Words, is_bad_address, is_shortage};
pub use pace::{Pace, Pacer, now};
pub use system::cores::current as current_core;
#[cfg(target_os = "linux")]
pub use system::foreign::Alarm;
pub use system::{
    FileIo, Link, ListenerLock, Poller, file, is_abandoned, is_listening, pci, sandbox, scheme, shm,
};

//! The Linux side.

pub mod cores;
pub mod file;
mod file_io;
pub mod foreign;
mod interrupt;
mod link;

pub mod pci;
mod poll;
pub mod process;
pub mod sandbox;
pub mod scheme;
pub mod shm;

pub use file_io::FileIo;
pub use interrupt::ring as ring_for_client;
pub use link::{Link, ListenerLock, is_abandoned, is_listening};

pub use poll::{Poller, doorbell};

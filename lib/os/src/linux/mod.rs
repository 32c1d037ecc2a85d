//! The Linux side.

pub mod file;
mod file_io;
mod link;
mod pace;
pub mod pci;
mod poll;
pub mod process;
pub mod sandbox;
pub mod shm;
mod transfer;

pub use file_io::FileIo;
pub use link::{Link, is_listening};
pub use pace::{Pace, Pacer};
pub use poll::{Doorbell, Interest, Poller, Ready};

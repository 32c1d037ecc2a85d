//! Disks for programs on this machine, by a ring.
//!
//! `socket.rs` gives out rings on a Unix socket. `schemes.rs` serves the clients of Redox's schemes,
//! which the supervisor holds. A disk that is not shared has one writer at a time, and the next is
//! let in only when all requests of the last one have finished.

mod directory;
mod journal;
mod peer;
mod ring;
pub mod schemes;
mod socket;

pub use socket::VdiskSocket;

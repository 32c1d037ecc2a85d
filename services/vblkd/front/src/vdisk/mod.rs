//! Disks for programs on this machine: by plain reads and writes, or by a ring.
//!
//! All of the logic is portable. `scheme.rs` ties it to Redox's schemes, and `socket.rs` gives
//! out rings on a Unix socket. A disk that is not shared has one writer at a time, and the next is let in only when
//! all requests of the last one have finished.

#![cfg_attr(not(target_os = "redox"), allow(dead_code, reason = "much is only for the schemes"))]

mod directory;
#[cfg(target_os = "redox")]
mod handles;
mod journal;
mod peer;
mod plain;
mod ring;
#[cfg(target_os = "redox")]
mod scheme;
mod socket;

#[cfg(target_os = "redox")]
pub use scheme::Schemes;
pub use socket::VdiskSocket;

/// The front end for these schemes, on a system that has them.
#[cfg(not(target_os = "redox"))]
pub enum Schemes {}

#[cfg(not(target_os = "redox"))]
impl Schemes {
    pub fn open(
        _: &[String],
        _: bool,
        _: &dyn crate::Port,
    ) -> std::io::Result<Box<dyn crate::FrontEnd>> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

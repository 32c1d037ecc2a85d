//! What vhost-user and vfio-user share: a VMM's connection, in a form that outlives the router.
//!
//! A VMM sends few messages, and each may change what the device is. So after each one the front
//! end commits a *snapshot* of the whole device, in one step with the reply and with its place in
//! the stream. A message is either in the snapshot and answered once, or still in the socket for
//! the next router. What changes with each request is not in the snapshot: each front end records
//! that by itself, in a few stores.
//!
//! [`channel`] reads and writes the socket, [`journal`] has what is committed, and [`handles`] has
//! the keeper hold the handles that a snapshot names. [`seat`] says which VMM is served.

mod channel;
mod handles;
mod journal;
mod seat;

use std::io::{self, ErrorKind};

pub use channel::{Channel, MAX_HANDLES, MAX_MESSAGE};
pub use handles::{Handles, Held, Part};
pub use seat::{Connection, Seat};

/// The parts of a connection's key. The handles of a snapshot have those from `FIRST_HANDLE` on.
pub mod part {
    pub(super) const JOURNAL: u16 = 1;
    /// The handles of a message that has not come whole.
    pub(super) const EARLY_HANDLES: u16 = 2;
    /// The front end's record of the requests in flight.
    pub const REQUESTS: u16 = 3;
    pub(super) const FIRST_HANDLE: u16 = 4;
}

/// Whether the client simply left.
pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}

/// The error for kept state that no router of this release can have left.
pub fn nonsense(what: &str) -> io::Error {
    io::Error::other(format!("what the last router kept of {what} makes no sense"))
}

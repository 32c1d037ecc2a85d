//! What a [`crate::Poller`] waits for, and waking a process that does.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::system;

/// The end of a doorbell that is rung. The other end is waited for with [`Interest::Bell`].
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// The end to wait for, and the end to ring.
    pub fn pair() -> io::Result<(OwnedFd, Self)> {
        system::doorbell().map(|(heard, rung)| (heard, Self(rung)))
    }

    /// For each of two peers: the end that it waits for, and the end that wakes the other.
    pub fn between() -> io::Result<[[OwnedFd; 2]; 2]> {
        let (first, second) = (system::doorbell()?, system::doorbell()?);
        Ok([[first.0, second.1], [second.0, first.1]])
    }

    pub fn ring(&self) {
        // It fails only if the peer has gone or has jammed it, and that peer alone sleeps on.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// A doorbell that wakes a client. Unlike a sandboxed process, a client can tamper with it.
pub struct Interrupt(pub OwnedFd);

impl Interrupt {
    pub fn ring(&self) {
        system::ring_for_client(self.0.as_fd());
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(handle: OwnedFd) -> Self {
        Self(handle)
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Reported for as long as there is something to read.
    Level,
    /// Reported once each time that more can be read: listeners and interrupts.
    Edge,
    /// Reported once each time that more can be read or written: sockets.
    EdgeBothWays,
    /// Reported once each time that it is rung. Its owner never has to read it.
    Bell,
}

#[derive(Clone, Copy, Debug)]
pub struct Ready {
    pub key: u64,
    /// The peer has hung up, or the handle is in error. Redox never says so.
    pub closed: bool,
}

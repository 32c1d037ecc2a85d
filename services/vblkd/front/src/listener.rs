//! A listening socket, which is asked for a client only when one may be there.
//!
//! It is edge-triggered, so a client that has to wait does not keep the worker awake.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{SocketAddrAny, SocketFlags, acceptfrom_with};
use vblk_os::Interest;

use crate::Port;
use crate::warnings::Warnings;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Backlog {
    Empty,
    Unknown,
    /// A client is there, but we are out of handles or memory. Trying again at once would spin.
    Starved,
}

pub struct Listener {
    socket: OwnedFd,
    backlog: Backlog,
}

impl Listener {
    pub fn new(socket: OwnedFd, id: u32, port: &dyn Port) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        port.poller().add(&socket, port.key(id), Interest::Edge)?;
        Ok(Self { socket, backlog: Backlog::Empty })
    }

    pub fn event(&mut self) {
        self.backlog = Backlog::Unknown;
    }

    pub fn awake(&mut self) {
        if self.backlog == Backlog::Starved {
            self.backlog = Backlog::Unknown;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.backlog == Backlog::Unknown
    }

    /// Returns a non-blocking socket and its peer's address.
    pub fn accept(&mut self, warnings: &mut Warnings) -> Option<(OwnedFd, Option<SocketAddrAny>)> {
        match acceptfrom_with(&self.socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC) {
            Ok(client) => return Some(client),
            Err(Errno::AGAIN) => self.backlog = Backlog::Empty,
            Err(Errno::INTR | Errno::CONNABORTED) => {}
            Err(error) => {
                warnings.warn(format_args!("cannot accept a client: {error}"));
                self.backlog = Backlog::Starved;
            }
        }
        None
    }

    pub fn close(&self, port: &dyn Port) {
        port.poller().remove(&self.socket);
    }
}

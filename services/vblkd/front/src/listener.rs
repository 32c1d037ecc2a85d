//! Where a front end's new connections come from. The port is asked only when one may be there.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{SocketFlags, accept_with};
use vblk_os::Interest;

use crate::{Key, Port};

#[derive(Default)]
pub struct Listener {
    socket: Option<OwnedFd>,
    is_ready: bool,
}

impl Listener {
    pub fn new(socket: OwnedFd, id: u32, port: &dyn Port) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        port.poller().add(&socket, port.key(id), Interest::Edge)?;
        Ok(Self { socket: Some(socket), is_ready: false })
    }

    pub fn event(&mut self) {
        self.is_ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    pub fn accept(&mut self, port: &dyn Port) -> Option<(Key, OwnedFd)> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let own =
            || Some((Key::of_connection(1 << 40), accept_with(self.socket.as_ref()?, flags).ok()?));
        let connection = port.accept().or_else(own);
        self.is_ready = connection.is_some();
        connection
    }

    pub fn close(&self, port: &dyn Port) {
        self.socket.iter().for_each(|socket| port.poller().remove(socket));
    }
}

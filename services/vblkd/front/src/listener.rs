//! Where a front end's new connections come from. The port is asked only when one may be there.

use std::os::fd::OwnedFd;

use crate::{Key, Port};

#[derive(Default)]
pub struct Listener {
    is_ready: bool,
}

impl Listener {
    pub fn event(&mut self) {
        self.is_ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    pub fn accept(&mut self, port: &dyn Port) -> Option<(Key, OwnedFd)> {
        let connection = port.accept();
        self.is_ready = connection.is_some();
        connection
    }
}

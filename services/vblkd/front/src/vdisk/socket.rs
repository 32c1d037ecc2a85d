//! Gives out one disk's ring on a Unix socket.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use vblk_os::{Link, Ready};
use vblk_ring::Status;
use vblk_vdisk::Refusal;

use super::directory::Directory;
use super::ring::{self, Rings};
use crate::listener::Listener;
use crate::warnings::Warnings;
use crate::{Disk, FrontEnd, News, Port};

const LISTENER: u32 = 0;

pub struct VdiskSocket {
    listener: Listener,
    directory: Directory,
    disk: Disk,
    rings: Rings,
}

impl VdiskSocket {
    /// `number` is the disk's, for [`Port::submit_to`].
    pub fn new(listener: OwnedFd, number: usize, disk: Disk, port: &dyn Port) -> io::Result<Self> {
        let (mut directory, rings) =
            (Directory::default(), Rings::new(Warnings::new(&disk.name, "vdisk")));
        directory.add(number, disk.clone());
        Ok(Self { listener: Listener::new(listener, LISTENER, port)?, directory, disk, rings })
    }
}

impl FrontEnd for VdiskSocket {
    fn event(&mut self, id: u32, _: Ready, port: &mut dyn Port) {
        match id {
            LISTENER => self.listener.event(),
            _ => self.rings.event(id, port),
        }
    }

    fn hear(&mut self, news: News, _: &mut dyn Port) {
        if let News::Changed(number, disk, _) = news {
            self.directory.add(number, disk);
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        let knocked = self.listener.is_ready();
        if knocked
            && let Some((socket, _)) = self.listener.accept(&mut self.rings.warnings)
            && let Ok(link) = Link::adopt(socket)
        {
            match self.directory.claim(&self.disk.name, !self.disk.read_only) {
                Ok(claim) => self.rings.attach(link, vec![Ok(claim)], None, port),
                Err(_) => ring::refuse(&link, Refusal::InUse),
            }
        }
        self.rings.poll(port) || knocked
    }

    fn complete(&mut self, token: u64, status: Status, _: &[Range<u64>]) {
        self.rings.complete(token, status);
    }

    fn is_abandoned(&self, token: u64) -> bool {
        self.rings.is_abandoned(token)
    }

    fn publish(&mut self, _: &mut dyn Port) {
        self.rings.publish();
    }

    fn prepare_to_sleep(&mut self) -> bool {
        !self.listener.is_ready() && self.rings.prepare_to_sleep()
    }

    fn awake(&mut self) {
        self.listener.awake();
        self.rings.awake();
    }

    fn needs_events(&self) -> bool {
        false
    }

    fn has_clients(&self, _: usize) -> bool {
        self.rings.clients() > 0
    }

    fn stranded(&self) -> Option<String> {
        crate::counted(self.rings.clients(), "vdisk client")
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.listener.close(port);
        self.rings.close(None, port);
    }
}

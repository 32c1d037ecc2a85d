//! Gives out one disk's ring on a Unix socket.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use vblk_os::{Link, Ready};
use vblk_ring::Status;
use vblk_vdisk::Refusal;

use super::directory::{Denial, Directory};
use super::ring::{self, Rings};
use crate::claiming::{Arrival, ClaimingListener};
use crate::warnings::Warnings;
use crate::{Disk, FrontEnd, News, Port};

const LISTENER: u32 = 0;

pub struct VdiskSocket {
    listener: ClaimingListener,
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
        let listener = ClaimingListener::new(listener, LISTENER, "vdisk", port)?;
        Ok(Self { listener, directory, disk, rings })
    }

    fn accept(&mut self, port: &dyn Port) {
        let (socket, claim) = match self.listener.poll(None, &mut self.rings.warnings, port) {
            None => return,
            Some(Arrival::Refused(socket)) => (socket, Err(Denial::InUse)),
            Some(Arrival::Admitted(socket, _)) if self.disk.read_only => {
                (socket, self.directory.claim(&self.disk.name, false))
            }
            Some(Arrival::Admitted(socket, ticket)) => {
                (socket, self.directory.claim_among_writers(&self.disk.name, |_| Some(ticket)))
            }
        };
        match (Link::adopt(socket), claim) {
            (Ok(link), Ok(claim)) => self.rings.attach(link, vec![Ok(claim)], None, port),
            (Ok(link), Err(_)) => ring::refuse(&link, Refusal::InUse),
            (Err(_), _) => {}
        }
    }
}

impl FrontEnd for VdiskSocket {
    fn event(&mut self, id: u32, _: Ready, port: &mut dyn Port) {
        match id {
            LISTENER => self.listener.event(),
            _ => self.rings.event(id, port),
        }
    }

    fn hear(&mut self, news: News, port: &mut dyn Port) {
        match news {
            News::Changed(number, disk, _) => self.directory.add(number, disk),
            News::Evicted => self.rings.hang_up_on_the_evicted(port),
            _ => {}
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        let knocked = self.listener.has_work(true);
        if knocked {
            self.accept(port);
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
        !self.listener.has_work(true) && self.rings.prepare_to_sleep()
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

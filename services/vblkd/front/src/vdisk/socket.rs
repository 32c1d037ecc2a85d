//! Gives out one disk's ring on a Unix socket.

use std::ops::Range;

use vblk_os::{Link, Ready};
use vblk_ring::Status;
use vblk_vdisk::Refusal;

use super::directory::Directory;
use super::ring::{self, Rings};
use crate::claiming::{Admission, ClaimingListener};
use crate::warnings::Warnings;
use crate::{ARRIVAL, Accepted, Deposits, Disk, FrontEnd, News, Port, Survivor, Ticket};

const MAX_RINGS: usize = 64;
const PROTOCOL: &str = "vdisk";

pub struct VdiskSocket {
    listener: ClaimingListener,
    directory: Directory,
    number: usize,
    disk: Disk,
    rings: Rings,
}

impl VdiskSocket {
    /// `number` is the disk's, for [`Port::submit_to`].
    pub fn new(number: usize, disk: Disk, port: &dyn Port) -> Self {
        let mut directory = Directory::default();
        directory.add(number, disk.clone());
        let rings = Rings::new(MAX_RINGS, Warnings::new(&disk.name, PROTOCOL));
        let mut this =
            Self { listener: ClaimingListener::open(PROTOCOL), directory, number, disk, rings };
        for Survivor { accepted, ticket, deposits } in port.inherit().clients {
            this.serve(accepted, ticket, deposits, port);
        }
        this
    }

    fn accept(&mut self, port: &dyn Port) {
        let (accepted, ticket) = match self.listener.next(None, &mut self.rings.warnings, port) {
            None => return,
            Some(Admission::Admitted(accepted, ticket)) => (accepted, Some(ticket)),
            Some(Admission::Refused(accepted)) => (accepted, None),
        };
        self.serve(accepted, ticket, Deposits::new(), port);
    }

    /// A client that has no ticket is refused.
    fn serve(
        &mut self,
        accepted: Accepted,
        ticket: Option<Ticket>,
        deposits: Deposits,
        port: &dyn Port,
    ) {
        let Accepted { key, socket, .. } = accepted;
        let Ok(link) = Link::adopt(socket) else { return port.release(key) };
        let claim = ticket.and_then(|ticket| match self.disk.read_only {
            true => self.directory.claim(self.number, false).ok(),
            false => self.directory.claim_among_writers(self.number, || Some(ticket)).ok(),
        });
        match claim {
            Some(claim) => self.rings.attach_socket(link, key, deposits, claim, port),
            None => ring::refuse(link, key, Refusal::InUse, port),
        }
    }
}

impl FrontEnd for VdiskSocket {
    fn event(&mut self, id: u32, _: Ready, port: &mut dyn Port) {
        match id {
            ARRIVAL => self.listener.event(),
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
        self.rings.awake();
    }

    fn needs_events(&self) -> bool {
        false
    }

    fn has_clients(&self, _: usize) -> bool {
        self.rings.clients() > 0
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.listener.close(port);
        self.rings.close(None, port);
    }
}

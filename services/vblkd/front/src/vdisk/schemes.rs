//! The router's side of Redox's schemes.
//!
//! The schemes themselves belong to the *scheme server*, in the supervisor, so that their clients
//! outlive the router. Each client that uses a disk has a *seat* there. The server asks every new
//! router to let all seats join, and the router decides who may write. A seat's plain calls then
//! come as commands on the server's own ring, whose exports are the seats. A seat may also have a
//! ring of its own.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};
use vblk_os::{Interest, Link, Ready};
use vblk_ring::Status;

pub use super::directory::Denial;
use super::directory::{Claim, Directory};
pub use super::peer::RingHandles;
use super::ring::Rings;
pub use super::ring::geometry;
use crate::warnings::Warnings;
use crate::{Client, Disk, FrontEnd, News, Port};

/// Of all disks together.
const MAX_RINGS: usize = 1024;

/// The id of the link's events.
const LINK: u32 = 0;

/// Names a seat. Its number is used again, and its serial number never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct SeatId {
    pub number: u16,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Access {
    pub disk: usize,
    pub writes: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Join {
    pub seat: SeatId,
    pub process: u32,
    /// By the export of the seat's own ring. Plain calls go to the first.
    pub disks: Vec<Option<Access>>,
    /// An earlier router has let it in.
    pub is_again: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum ToRouter {
    /// Answered by [`ToServer::Joined`], once the disks are open.
    Join(Join),
    /// Comes with the [`RingHandles`] of a seat that has joined.
    Ring(SeatId),
    Leave(SeatId),
    /// The command with this tag on the server's ring would rather fail than wait for space.
    GiveUp(u32),
}

#[derive(Debug, Deserialize, Serialize)]
pub enum ToServer {
    Joined(SeatId, Result<Vec<Option<Disk>>, Denial>),
    /// The seat may only read from now on.
    Evicted(SeatId),
    /// The router no longer serves the seat's own ring.
    RingEnded(SeatId),
}

pub struct Schemes {
    link: Link,
    directory: Directory,
    /// In the order in which they came.
    waiting: VecDeque<Join>,
    seats: BTreeMap<u16, (SeatId, Vec<Option<Claim>>)>,
    rings: Rings,
}

impl Schemes {
    /// `handles` are the link to the scheme server, and the [`RingHandles`] of the server's ring.
    pub fn open(handles: Vec<OwnedFd>, of_a_drive: bool, port: &dyn Port) -> io::Result<Self> {
        let mut handles = handles.into_iter();
        let link = Link::adopt(handles.next().ok_or(io::ErrorKind::InvalidData)?)?;
        port.poller().add(&link, port.key(LINK), Interest::Level)?;
        let mut rings = Rings::new(MAX_RINGS, Warnings::new("the disks", "scheme"));
        rings.attach_server(RingHandles::received(handles.collect())?, port)?;
        let mut directory = Directory::default();
        directory.of_a_drive = of_a_drive;
        Ok(Self { link, directory, waiting: VecDeque::new(), seats: BTreeMap::new(), rings })
    }

    /// If the server has gone, so has the supervisor, and that ends this process.
    fn tell(&self, message: &ToServer) {
        let _ = self.link.send(message, &[]);
    }

    fn take_message(&mut self, port: &dyn Port) -> io::Result<()> {
        match self.link.receive_anyway()? {
            (ToRouter::Join(join), _) => {
                self.waiting.push_back(join);
                self.admit_the_waiting(port);
            }
            (ToRouter::Ring(seat), handles) => {
                let claims = self.seats.get(&seat.number).map(|(_, claims)| claims.clone());
                let attached = handles.and_then(RingHandles::received).and_then(|handles| {
                    self.rings.attach_seat(seat, handles, claims.unwrap_or_default(), port)
                });
                if let Err(error) = attached {
                    self.rings.warnings.warn(format_args!("a client gets no ring: {error}"));
                    self.tell(&ToServer::RingEnded(seat));
                }
            }
            (ToRouter::Leave(seat), _) => {
                self.waiting.retain(|join| join.seat != seat);
                self.seats.remove(&seat.number);
                self.rings.set_plain_claim(seat.number, None);
                self.rings.close_seat(seat, port);
                self.admit_the_waiting(port);
            }
            (ToRouter::GiveUp(tag), _) => self.rings.give_up(tag),
        }
        Ok(())
    }

    /// The seats of the last router come first in the queue, so no newcomer can take their disks.
    /// A drive's disks overlap, so there nobody overtakes a seat that still waits.
    fn admit_the_waiting(&mut self, port: &dyn Port) {
        let mut is_blocked = false;
        for join in std::mem::take(&mut self.waiting) {
            if is_blocked || join.disks.iter().flatten().any(|it| !self.directory.is_open(it.disk))
            {
                is_blocked = self.directory.of_a_drive;
                self.waiting.push_back(join);
            } else {
                self.admit(&join, port);
            }
        }
    }

    fn admit(&mut self, join: &Join, port: &dyn Port) {
        let mut claims = self.claim_all(join, true, port);
        if claims.is_err() && join.is_again {
            self.tell(&ToServer::Evicted(join.seat));
            claims = self.claim_all(join, false, port);
        }
        let disks = claims.map(|claims| {
            let disks =
                claims.iter().map(|it| it.as_ref().map(|it| Disk::clone(&it.disk))).collect();
            self.rings.set_plain_claim(join.seat.number, claims.first().cloned().flatten());
            self.seats.insert(join.seat.number, (join.seat, claims));
            disks
        });
        self.tell(&ToServer::Joined(join.seat, disks));
    }

    fn claim_all(
        &mut self,
        join: &Join,
        may_write: bool,
        port: &dyn Port,
    ) -> Result<Vec<Option<Claim>>, Denial> {
        let mut claim = |Access { disk, writes }| {
            // The supervisor is about to change or close it, believing that it has no client.
            if port.is_sealed(disk) && !join.is_again {
                return Err(Denial::Changing);
            } else if !(writes && may_write) || self.directory.of_a_drive {
                return self.directory.claim(disk, writes && may_write);
            }
            let client = Client::Process(join.process);
            let ticket = || port.writers(Some(disk)).join(client, "a scheme", None).ok();
            self.directory.claim_among_writers(disk, ticket)
        };
        join.disks.iter().map(|access| access.map(&mut claim).transpose()).collect()
    }

    fn demote_the_evicted(&mut self, port: &dyn Port) {
        let mut evicted = Vec::new();
        for (seat, claims) in self.seats.values_mut() {
            for claim in claims.iter_mut().flatten().filter(|claim| claim.is_evicted()) {
                claim.stop_writing();
                self.rings.set_plain_claim(seat.number, Some(claim.clone()));
                evicted.push(*seat);
            }
        }
        evicted.into_iter().for_each(|seat| self.tell(&ToServer::Evicted(seat)));
        self.rings.hang_up_on_the_evicted(port);
    }
}

impl FrontEnd for Schemes {
    fn event(&mut self, id: u32, _: Ready, port: &mut dyn Port) {
        if id == LINK && self.take_message(port).is_err() {
            // The stack is stopping, or else the server has logged why. Only a new router gets a link.
            std::process::exit(1);
        }
    }

    fn hear(&mut self, news: News, port: &mut dyn Port) {
        match news {
            News::Opened(number, disk) | News::Changed(number, disk, _) => {
                self.directory.add(number, disk);
                self.admit_the_waiting(port);
            }
            News::Closed(number) => {
                self.directory.remove(number);
                self.seats
                    .retain(|_, (_, claims)| claims.iter().flatten().all(|it| it.number != number));
                self.rings.close(Some(number), port);
            }
            News::Evicted => self.demote_the_evicted(port),
            News::Identified(..) => {}
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        self.rings.poll(port)
    }

    fn complete(&mut self, token: u64, status: Status, _: &[Range<u64>]) {
        self.rings.complete(token, status);
    }

    fn is_abandoned(&self, token: u64) -> bool {
        self.rings.is_abandoned(token)
    }

    fn publish(&mut self, _: &mut dyn Port) {
        self.rings.publish();
        while let Some(seat) = self.rings.ended_seats.pop() {
            self.tell(&ToServer::RingEnded(seat));
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.rings.ended_seats.is_empty() && self.rings.prepare_to_sleep()
    }

    fn awake(&mut self) {
        self.rings.awake();
    }

    fn needs_events(&self) -> bool {
        false
    }

    fn has_clients(&self, disk: usize) -> bool {
        let mut waiting = self.waiting.iter().flat_map(|join| join.disks.iter().flatten());
        self.directory.is_claimed(disk) || waiting.any(|access| access.disk == disk)
    }

    fn close(&mut self, port: &mut dyn Port) {
        port.poller().remove(&self.link);
        self.rings.close(None, port);
    }
}

//! The clients of the schemes. Each has a *seat*, which outlives every router.
//!
//! The router decides who may write, and forgets it when it dies. So each new router is asked to
//! let all seats join: first those that had joined before, and then those that were still waiting.
//! A seat leaves only when its last call has ended, which keeps the next writer out until then.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use slab::Slab;
use vblk_front::Disk;
use vblk_front::schemes::{self, Access, Denial, Join, RingHandles, SeatId, ToRouter, ToServer};
use vblk_os::Link;
use vblk_vdisk::{Greeting, VERSION};

use crate::plain::Target;

/// The ring of one client.
struct ClientRing {
    /// Its end tells the client that the ring has ended.
    _link: Link,
    handles: Arc<RingHandles>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It waits for its first router.
    New,
    Joined,
    /// It waits for the successor of the router that it had joined.
    Rejoining,
    /// A disk of its has been removed, or the router has refused it.
    Gone,
}

struct Seat {
    id: SeatId,
    process: u32,
    wanted: Vec<Option<Access>>,
    /// As they were when it first joined.
    disks: Vec<Option<Disk>>,
    standing: Standing,
    ring: Option<ClientRing>,
    /// Its handle, and each of its calls.
    users: usize,
}

type Message = (ToRouter, Option<Arc<RingHandles>>);

#[derive(Default)]
pub struct Seats {
    all: Slab<Seat>,
    last_serial: u64,
    /// What is on its way to the present router.
    outbox: Option<mpsc::Sender<Message>>,
    /// For the owner to drain: the new seats that have been let in or refused.
    pub decided: Vec<(usize, Result<(), Denial>)>,
}

/// Sends on a thread of its own, because the router may be slow to read.
fn start_outbox(link: Arc<Link>) -> io::Result<mpsc::Sender<Message>> {
    let (outbox, messages) = mpsc::channel::<Message>();
    std::thread::Builder::new().spawn(move || {
        for (message, ring) in messages {
            let handles = ring.iter().flat_map(|ring| ring.all()).map(AsFd::as_fd);
            if link.send(&message, &handles.collect::<Vec<_>>()).is_err() {
                return;
            }
        }
    })?;
    Ok(outbox)
}

impl Seats {
    fn send(&self, message: ToRouter, ring: Option<Arc<RingHandles>>) {
        // A router that has died needs no news, and its successor is told of every seat.
        if let Some(outbox) = &self.outbox {
            let _ = outbox.send((message, ring));
        }
    }

    fn ask_to_join(&self, seat: &Seat) {
        let (disks, is_again) = (seat.wanted.clone(), seat.standing == Standing::Rejoining);
        self.send(
            ToRouter::Join(Join { seat: seat.id, process: seat.process, disks, is_again }),
            None,
        );
    }

    fn pass_on_ring(&self, seat: &Seat) {
        if let (Some(ring), Standing::Joined) = (&seat.ring, seat.standing) {
            self.send(ToRouter::Ring(seat.id), Some(ring.handles.clone()));
        }
    }

    pub fn lose_router(&mut self) {
        self.outbox = None;
        for (_, seat) in self.all.iter_mut().filter(|(_, it)| it.standing == Standing::Joined) {
            seat.standing = Standing::Rejoining;
        }
    }

    pub fn meet_router(&mut self, link: Arc<Link>) -> io::Result<()> {
        self.outbox = Some(start_outbox(link)?);
        for standing in [Standing::Rejoining, Standing::New] {
            let seats = self.all.iter().filter(|(_, seat)| seat.standing == standing);
            seats.for_each(|(_, seat)| self.ask_to_join(seat));
        }
        Ok(())
    }

    /// Returns the new seat's number, which will be among [`Self::decided`]. It has one user.
    pub fn open(&mut self, process: u32, wanted: Vec<Option<Access>>) -> Option<usize> {
        self.last_serial += 1;
        let id =
            SeatId { number: self.all.vacant_key().try_into().ok()?, serial: self.last_serial };
        let seat = Seat {
            id,
            process,
            wanted,
            disks: Vec::new(),
            standing: Standing::New,
            ring: None,
            users: 1,
        };
        self.ask_to_join(&seat);
        Some(self.all.insert(seat))
    }

    pub fn give_up(&self, tag: u32) {
        self.send(ToRouter::GiveUp(tag), None);
    }

    pub fn add_user(&mut self, number: usize) {
        self.all[number].users += 1;
    }

    pub fn remove_user(&mut self, number: usize) {
        self.all[number].users -= 1;
        if self.all[number].users == 0 {
            let seat = self.all.remove(number);
            self.send(ToRouter::Leave(seat.id), None);
        }
    }

    pub fn standing(&self, number: usize) -> Standing {
        self.all[number].standing
    }

    /// The disk that a seat's plain calls go to.
    pub fn disk(&self, number: usize) -> Option<(&Disk, Target)> {
        let seat = &self.all[number];
        let (disk, access) = (seat.disks.first()?.as_ref()?, (*seat.wanted.first()?)?);
        let (size, block_size) = (disk.size, disk.block_size);
        Some((
            disk,
            Target { seat: number, disk: access.disk, size, block_size, writes: access.writes },
        ))
    }

    /// Makes a seat's own ring, and returns its client's end of the link that has the greeting.
    /// `missing` says why the export with this number has no disk.
    pub fn make_ring(
        &mut self,
        number: usize,
        missing: impl Fn(usize) -> String,
    ) -> io::Result<OwnedFd> {
        let seat = &mut self.all[number];
        if seat.standing == Standing::Gone || seat.ring.is_some() {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let disks =
            seat.disks.iter().zip(&seat.wanted).enumerate().map(|(export, (disk, access))| {
                let geometry =
                    disk.as_ref().zip(*access).map(|(disk, it)| schemes::geometry(disk, it.writes));
                geometry.ok_or_else(|| missing(export))
            });
        let greeting = Greeting { version: VERSION, refusal: None, disks: disks.collect() };
        let ((link, theirs), (handles, [heard, rung])) = (Link::pair()?, RingHandles::create()?);
        let [ring, pool] = handles.memory();
        link.send(&greeting, &[heard.as_fd(), rung.as_fd(), ring, pool])?;
        seat.ring = Some(ClientRing { _link: link, handles: handles.into() });
        self.pass_on_ring(&self.all[number]);
        Ok(theirs)
    }

    fn dismiss(&mut self, number: usize, why: Denial) {
        let seat = &mut self.all[number];
        seat.ring = None;
        let (id, standing) = (seat.id, std::mem::replace(&mut seat.standing, Standing::Gone));
        self.decided.extend((standing == Standing::New).then_some((number, Err(why))));
        self.send(ToRouter::Leave(id), None);
    }

    /// Dismisses the seats of one disk, or all.
    pub fn remove_disk(&mut self, disk: Option<usize>) {
        let is_on_it = |seat: &Seat| {
            disk.is_none_or(|disk| seat.wanted.iter().flatten().any(|it| it.disk == disk))
        };
        let numbers: Vec<_> =
            self.all.iter().filter(|(_, it)| is_on_it(it)).map(|it| it.0).collect();
        numbers.into_iter().for_each(|number| self.dismiss(number, Denial::NoSuchDisk));
    }

    pub fn hear(&mut self, message: ToServer) {
        let (ToServer::Joined(id, _) | ToServer::Evicted(id) | ToServer::RingEnded(id)) = message;
        let number = usize::from(id.number);
        let is_meant = |seat: &&mut Seat| seat.id == id && seat.standing != Standing::Gone;
        let Some(seat) = self.all.get_mut(number).filter(is_meant) else { return };
        match message {
            ToServer::Joined(_, Ok(disks)) => {
                if std::mem::replace(&mut seat.standing, Standing::Joined) == Standing::New {
                    seat.disks = disks;
                    self.decided.push((number, Ok(())));
                }
                self.pass_on_ring(&self.all[number]);
            }
            ToServer::Joined(_, Err(denial)) => self.dismiss(number, denial),
            ToServer::Evicted(_) => {
                seat.wanted.iter_mut().flatten().for_each(|access| access.writes = false);
                seat.ring = None;
            }
            ToServer::RingEnded(_) => seat.ring = None,
        }
    }
}

//! The server's side of clients' rings. A client may write anything to its ring at any time; one
//! that makes no sense is hung up on.

use std::io;
use std::os::fd::AsFd;

use slab::Slab;
use vblk_os::{Interest, Link, Slice};
use vblk_ring::{Fault, Status, ToDriver};
use vblk_vdisk::{Geometry, Greeting, Refusal, VERSION};

use super::directory::Claim;
use super::peer::{Lending, Peer, RingHandles};
use super::schemes::SeatId;
use crate::warnings::Warnings;
use crate::{Deposits, Disk, Key, Port, Request};

const BATCH: usize = 64;

/// The ids of poller events. Those below are the owner's.
const BELL: u32 = 15;
const FIRST_LINK: u32 = 16;

/// Whose a ring is.
enum Origin {
    /// A connection that the keeper holds under this key.
    Socket(Link, Key),
    /// A client of a scheme.
    Seat(SeatId),
    /// The scheme server, which passes on the plain calls of all seats. These are its commands in
    /// flight, by slot.
    Server(Vec<Option<PlainCommand>>),
}

/// The server's ring outlives its seats, so each command keeps its seat's claim.
struct PlainCommand {
    tag: u32,
    /// `None` once its disk has closed.
    claim: Option<Claim>,
    is_given_up: bool,
}

struct Ring {
    /// By export.
    claims: Vec<Option<Claim>>,
    /// `None` once the client has gone. The rest stays until its requests have finished.
    peer: Option<Peer>,
    in_flight: usize,
    origin: Origin,
}

impl Ring {
    /// Submits a batch of commands. `data` carries their buffers to the port.
    fn take(
        &mut self,
        index: usize,
        data: &mut Vec<Slice>,
        port: &mut dyn Port,
    ) -> Result<bool, Fault> {
        let Some(peer) = &mut self.peer else { return Ok(false) };
        for taken in 0..BATCH {
            let Some((message, slot)) = peer.take()? else { return Ok(taken > 0) };
            let ToDriver::Command { tag, op, extent, last } = message else { continue };
            let is_sound = peer.gather(slot, last, data).is_some() && !op.is_query();
            let claim = self.claims.get(usize::from(extent.export)).and_then(Option::as_ref);
            match claim.filter(|_| is_sound) {
                None => peer.answer(slot, Status::Invalid),
                Some(claim) if op.writes() && !claim.writes() => {
                    peer.answer(slot, Status::ReadOnly)
                }
                Some(claim) => {
                    let token = (index as u64) << 32 | u64::from(slot);
                    let (offset, len) = (extent.offset, extent.len);
                    let request =
                        Request { token, op, offset, len, write_through: false, volatile: true };
                    port.submit_to(claim.number, request, data);
                    self.in_flight += 1;
                    if let Origin::Server(commands) = &mut self.origin {
                        let command =
                            PlainCommand { tag, claim: Some(claim.clone()), is_given_up: false };
                        *grown(commands, slot) = Some(command);
                    }
                }
            }
            data.clear();
        }
        Ok(true)
    }

    /// Adds the ring's seat, if it has one, to `ended_seats`.
    fn hang_up(&mut self, ended_seats: &mut Vec<SeatId>, port: &dyn Port) {
        let Some(peer) = self.peer.take() else { return };
        port.poller().remove(&peer.heard);
        match &self.origin {
            Origin::Socket(link, key) => {
                port.hang_up(*key, link.as_fd());
                self.claims.iter().flatten().flat_map(|it| &it.ticket).for_each(|it| it.hang_up());
            }
            // A seat keeps its claim when its ring ends.
            Origin::Seat(seat) => ended_seats.push(*seat),
            Origin::Server(_) => {}
        }
    }

    fn is_a_clients(&self) -> bool {
        !matches!(self.origin, Origin::Server(_))
    }
}

fn grown<T>(list: &mut Vec<Option<T>>, index: u16) -> &mut Option<T> {
    let index = usize::from(index);
    list.resize_with(list.len().max(index + 1), || None);
    &mut list[index]
}

pub struct Rings {
    all: Slab<Ring>,
    most: usize,
    data: Vec<Slice>,
    pub warnings: Warnings,
    /// For the owner to drain: the seats whose rings have been hung up on.
    pub ended_seats: Vec<SeatId>,
}

/// What a ring's client is told of a disk.
pub fn geometry(disk: &Disk, writes: bool) -> Geometry {
    let Disk { size, block_size, granularity, unmaps, .. } = *disk;
    Geometry { size, block_size, granularity, read_only: !writes, unmaps }
}

/// Tells a client why it gets no ring, and hangs up.
pub fn refuse(link: Link, key: Key, refusal: Refusal, port: &dyn Port) {
    let _ =
        link.send(&Greeting { version: VERSION, refusal: Some(refusal), disks: Vec::new() }, &[]);
    port.hang_up(key, link.as_fd());
}

impl Rings {
    pub fn new(most: usize, warnings: Warnings) -> Self {
        Self { all: Slab::new(), most, data: Vec::new(), warnings, ended_seats: Vec::new() }
    }

    fn ensure_room(&self) -> io::Result<()> {
        (self.all.len() < self.most)
            .then_some(())
            .ok_or_else(|| io::Error::other("there are too many rings"))
    }

    fn insert(
        &mut self,
        peer: Peer,
        claims: Vec<Option<Claim>>,
        origin: Origin,
        port: &dyn Port,
    ) -> io::Result<()> {
        let mut watched = port.poller().add(&peer.heard, port.key(BELL), Interest::Bell);
        if let Origin::Socket(link, _) = &origin {
            let id = FIRST_LINK + u32::try_from(self.all.vacant_key()).unwrap_or_default();
            watched = watched.and_then(|()| port.poller().add(link, port.key(id), Interest::Level));
        }
        let index = self.all.insert(Ring { claims, peer: Some(peer), in_flight: 0, origin });
        watched.inspect_err(|_| self.hang_up(port, |other, _| other == index))
    }

    /// Makes a ring for a connection and greets its client, or carries on with the ring that it had.
    pub fn attach_socket(
        &mut self,
        link: Link,
        key: Key,
        deposits: Deposits,
        claim: Claim,
        port: &dyn Port,
    ) {
        let disks = vec![Ok(geometry(&claim.disk, claim.writes()))];
        let greeting = Greeting { version: VERSION, refusal: None, disks };
        let peer = self
            .ensure_room()
            .and_then(|()| Peer::of_a_socket(&link, key, deposits, &greeting, port));
        let attached = match peer {
            Ok(peer) => self.insert(peer, vec![Some(claim)], Origin::Socket(link, key), port),
            Err(error) => {
                refuse(link, key, Refusal::Other(error.to_string()), port);
                Err(error)
            }
        };
        if let Err(error) = attached {
            self.warnings.warn(format_args!("a client gets no ring: {error}"));
        }
    }

    pub fn attach_seat(
        &mut self,
        seat: SeatId,
        handles: RingHandles,
        claims: Vec<Option<Claim>>,
        port: &dyn Port,
    ) -> io::Result<()> {
        self.ensure_room()?;
        self.insert(Peer::of_a_scheme(handles, Lending::Allowed)?, claims, Origin::Seat(seat), port)
    }

    /// The server's ring must be the first.
    pub fn attach_server(&mut self, handles: RingHandles, port: &dyn Port) -> io::Result<()> {
        let peer = Peer::of_a_scheme(handles, Lending::Forbidden)?;
        self.insert(peer, Vec::new(), Origin::Server(Vec::new()), port)
    }

    /// The claims of the server's ring by seat, and its commands.
    fn server(
        &mut self,
    ) -> Option<(&mut Vec<Option<Claim>>, impl Iterator<Item = &mut PlainCommand>)> {
        let Ring { claims, origin: Origin::Server(commands), .. } = self.all.get_mut(0)? else {
            return None;
        };
        Some((claims, commands.iter_mut().flatten()))
    }

    /// Says where a seat's plain calls go from now on.
    pub fn set_plain_claim(&mut self, seat: u16, claim: Option<Claim>) {
        if let Some((claims, _)) = self.server() {
            *grown(claims, seat) = claim;
        }
    }

    pub fn give_up(&mut self, tag: u32) {
        let commands = self.server().into_iter().flat_map(|(_, commands)| commands);
        commands.for_each(|command| command.is_given_up |= command.tag == tag);
    }

    fn hang_up(&mut self, port: &dyn Port, picks: impl Fn(usize, &Ring) -> bool) {
        self.all.retain(|index, ring| {
            if picks(index, ring) {
                ring.hang_up(&mut self.ended_seats, port);
            }
            ring.peer.is_some() || ring.in_flight > 0
        });
    }

    /// A client sends nothing on its link, so that is ready only when the client has gone.
    pub fn event(&mut self, id: u32, port: &dyn Port) {
        if let Some(gone) = id.checked_sub(FIRST_LINK) {
            self.hang_up(port, |index, _| index == gone as usize);
        }
    }

    pub fn hang_up_on_the_evicted(&mut self, port: &dyn Port) {
        self.hang_up(port, |_, ring| {
            ring.is_a_clients() && ring.claims.iter().flatten().any(Claim::is_evicted)
        });
    }

    pub fn close_seat(&mut self, seat: SeatId, port: &dyn Port) {
        self.hang_up(port, |_, ring| matches!(ring.origin, Origin::Seat(it) if it == seat));
    }

    /// Hangs up on the clients of one disk, or of all. Nothing more is acknowledged to them.
    pub fn close(&mut self, disk: Option<usize>, port: &dyn Port) {
        let is_on = |claim: &Claim| disk.is_none_or(|number| number == claim.number);
        if let Some((claims, commands)) = self.server() {
            for claim in claims.iter_mut().chain(commands.map(|command| &mut command.claim)) {
                claim.take_if(|claim| is_on(claim));
            }
        }
        self.hang_up(port, |_, ring| ring.claims.iter().flatten().any(is_on));
    }

    pub fn poll(&mut self, port: &mut dyn Port) -> bool {
        let mut worked = false;
        self.all.retain(|index, ring| {
            worked |= ring.take(index, &mut self.data, port).unwrap_or_else(|fault| {
                self.warnings.warn(format_args!("hanging up on a client: {fault}"));
                ring.hang_up(&mut self.ended_seats, port);
                true
            });
            ring.peer.is_some() || ring.in_flight > 0
        });
        worked
    }

    fn index(token: u64) -> usize {
        (token >> 32).try_into().unwrap_or(usize::MAX)
    }

    pub fn complete(&mut self, token: u64, mut status: Status) {
        let Some(ring) = self.all.get_mut(Self::index(token)) else { return };
        let slot = (token & 0xffff) as u16;
        ring.in_flight -= 1;
        if let Origin::Server(commands) = &mut ring.origin
            && grown(commands, slot).take().is_none_or(|command| command.claim.is_none())
        {
            status = Status::Io;
        }
        match &mut ring.peer {
            Some(peer) => peer.answer(slot, status),
            None if ring.in_flight == 0 => drop(self.all.remove(Self::index(token))),
            None => {}
        }
    }

    pub fn clients(&self) -> usize {
        self.all.iter().filter(|(_, ring)| ring.peer.is_some()).count()
    }

    pub fn is_abandoned(&self, token: u64) -> bool {
        match self.all.get(Self::index(token)) {
            Some(Ring { origin: Origin::Server(commands), .. }) => {
                let command = commands.get((token & 0xffff) as usize).and_then(Option::as_ref);
                command.is_none_or(|it| {
                    it.is_given_up || it.claim.as_ref().is_none_or(Claim::is_evicted)
                })
            }
            ring => ring.is_none_or(|ring| ring.peer.is_none()),
        }
    }

    fn peers(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.all.iter_mut().filter_map(|(_, ring)| ring.peer.as_mut())
    }

    pub fn publish(&mut self) {
        self.peers().for_each(Peer::publish);
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        self.peers().all(Peer::prepare_to_sleep)
    }

    pub fn awake(&mut self) {
        self.peers().for_each(Peer::awake);
    }
}

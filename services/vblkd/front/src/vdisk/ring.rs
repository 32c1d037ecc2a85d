//! The server's side of clients' rings. A client may write anything to its ring at any time; one
//! that makes no sense is hung up on.

use std::io;
use std::os::fd::AsFd;

use slab::Slab;
use vblk_os::{Interest, Link, Slice};
use vblk_ring::{Fault, Status, ToDriver};
use vblk_vdisk::{Geometry, Greeting, Refusal, VERSION};

use super::directory::Claim;
use super::peer::{Parts, Peer};
use crate::warnings::Warnings;
use crate::{Deposits, Key, Port, Request};

const MAX_RINGS: usize = 64;
const BATCH: usize = 64;

/// The ids of poller events. Those below are the owner's.
const BELL: u32 = 15;
const FIRST_LINK: u32 = 16;

/// Where a client's link comes from.
pub enum Origin {
    /// A connection that the keeper holds, with what earlier routers deposited for it.
    Socket(Key, Deposits),
    /// The scheme handle with this number.
    Scheme(usize),
}

struct Ring {
    /// By export.
    claims: Vec<Option<Claim>>,
    /// `None` once the client has gone. The rest stays until its requests have finished.
    peer: Option<Peer>,
    in_flight: usize,
    /// The scheme handle that it was made from.
    handle: Option<usize>,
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
            let ToDriver::Command { op, extent, last, .. } = message else { continue };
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
                }
            }
            data.clear();
        }
        Ok(true)
    }

    fn hang_up(&mut self, port: &dyn Port) {
        if let Some(peer) = self.peer.take() {
            port.poller().remove(&peer.heard);
            match peer.key {
                Some(key) => port.hang_up(key, peer.link.as_fd()),
                None => port.poller().remove(&peer.link),
            }
        }
        // A scheme's handle keeps its claim when its ring ends.
        if self.handle.is_none() {
            self.claims.iter().flatten().flat_map(|it| &it.ticket).for_each(|it| it.hang_up());
        }
    }
}

pub struct Rings {
    all: Slab<Ring>,
    data: Vec<Slice>,
    pub warnings: Warnings,
}

fn greeting(refusal: Option<Refusal>, claims: &[Result<Claim, String>]) -> Greeting {
    let geometry = |claim: &Claim| {
        let crate::Disk { size, block_size, granularity, unmaps, .. } = *claim.disk;
        Geometry { size, block_size, granularity, read_only: !claim.writes(), unmaps }
    };
    let disks = claims.iter().map(|claim| claim.as_ref().map(geometry).map_err(String::clone));
    Greeting { version: VERSION, refusal, disks: disks.collect() }
}

/// Tells a client why it gets no ring, and hangs up.
pub fn refuse(link: Link, key: Option<Key>, refusal: Refusal, port: &dyn Port) {
    let _ = link.send(&greeting(Some(refusal), &[]), &[]);
    key.into_iter().for_each(|key| port.hang_up(key, link.as_fd()));
}

impl Rings {
    pub fn new(warnings: Warnings) -> Self {
        Self { all: Slab::new(), data: Vec::new(), warnings }
    }

    /// Makes a ring for a link and greets its client, or carries on with the ring that it had.
    pub fn attach(
        &mut self,
        link: Link,
        claims: Vec<Result<Claim, String>>,
        origin: Origin,
        port: &dyn Port,
    ) {
        let (key, handle) = match origin {
            Origin::Socket(key, _) => (Some(key), None),
            Origin::Scheme(handle) => (None, Some(handle)),
        };
        let parts = match origin {
            _ if self.all.len() == MAX_RINGS => Err(io::Error::other("there are too many rings")),
            Origin::Socket(key, deposits) => Parts::inherit(key, deposits, port),
            Origin::Scheme(_) => Parts::create(None, port),
        };
        let peer = match Peer::open(link, key, parts, &greeting(None, &claims), port) {
            Ok(peer) => peer,
            Err((link, error)) => {
                self.warnings.warn(format_args!("a client gets no ring: {error}"));
                return refuse(link, key, Refusal::Other(error.to_string()), port);
            }
        };
        let id = FIRST_LINK + u32::try_from(self.all.vacant_key()).unwrap_or_default();
        let watched = (port.poller().add(&peer.heard, port.key(BELL), Interest::Bell))
            .and_then(|()| port.poller().add(&peer.link, port.key(id), Interest::Level));
        let claims = claims.into_iter().map(Result::ok).collect();
        let index = self.all.insert(Ring { claims, peer: Some(peer), in_flight: 0, handle });
        if watched.is_err() {
            self.hang_up(port, |other, _| other == index);
        }
    }

    fn hang_up(&mut self, port: &dyn Port, picks: impl Fn(usize, &Ring) -> bool) {
        self.all.retain(|index, ring| {
            if picks(index, ring) {
                ring.hang_up(port);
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
        self.hang_up(port, |_, ring| ring.claims.iter().flatten().any(Claim::is_evicted));
    }

    pub fn close_handle(&mut self, handle: usize, port: &dyn Port) {
        self.hang_up(port, |_, ring| ring.handle == Some(handle));
    }

    /// Hangs up on the clients of one disk, or of all.
    pub fn close(&mut self, disk: Option<usize>, port: &dyn Port) {
        let is_on = |claim: &Claim| disk.is_none_or(|number| number == claim.number);
        self.hang_up(port, |_, ring| ring.claims.iter().flatten().any(is_on));
    }

    pub fn poll(&mut self, port: &mut dyn Port) -> bool {
        let mut worked = false;
        self.all.retain(|index, ring| {
            worked |= ring.take(index, &mut self.data, port).unwrap_or_else(|fault| {
                self.warnings.warn(format_args!("hanging up on a client: {fault}"));
                ring.hang_up(port);
                true
            });
            ring.peer.is_some() || ring.in_flight > 0
        });
        worked
    }

    fn index(token: u64) -> usize {
        (token >> 32).try_into().unwrap_or(usize::MAX)
    }

    pub fn complete(&mut self, token: u64, status: Status) {
        let Some(ring) = self.all.get_mut(Self::index(token)) else { return };
        ring.in_flight -= 1;
        match &mut ring.peer {
            Some(peer) => peer.answer((token & 0xffff) as u16, status),
            None if ring.in_flight == 0 => drop(self.all.remove(Self::index(token))),
            None => {}
        }
    }

    pub fn clients(&self) -> usize {
        self.all.iter().filter(|(_, ring)| ring.peer.is_some()).count()
    }

    pub fn is_abandoned(&self, token: u64) -> bool {
        self.all.get(Self::index(token)).is_none_or(|ring| ring.peer.is_none())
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

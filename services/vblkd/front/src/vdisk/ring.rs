//! The server's side of clients' rings. A client may write anything to its ring at any time; one
//! that makes no sense is hung up on.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use slab::Slab;
use vblk_os::{Doorbell, Interest, Interrupt, Link, Slice, Words, shm};
use vblk_ring::{CHANNEL_BYTES, Channel, Entry, Fault, Segment, Side, Status, ToDriver, ToRouter};
use vblk_vdisk::{Geometry, Greeting, POOL_BYTES, Refusal, VERSION};

use super::directory::Claim;
use crate::warnings::Warnings;
use crate::{Port, Request};

const MAX_RINGS: usize = 64;
/// Counting the answers that the client has left no room for.
const MAX_IN_FLIGHT: usize = 1024;
const MAX_SEGMENTS: usize = 256;
const BATCH: usize = 64;

/// The ids of poller events. Those below are the owner's.
const BELL: u32 = 15;
const FIRST_LINK: u32 = 16;

struct Ring {
    /// By export.
    claims: Vec<Option<Claim>>,
    /// `None` once the client has gone. The rest stays until its requests have finished.
    peer: Option<Peer>,
    in_flight: usize,
    /// The scheme handle that it was made from.
    handle: Option<usize>,
}

struct Peer {
    link: Link,
    heard: OwnedFd,
    client: Interrupt,
    channel: Channel<Words>,
    pool: Slice,
    backlog: VecDeque<Entry>,
    /// The data of the command that is arriving, and whether any of it was outside the pool.
    data: Vec<Slice>,
    wild: bool,
}

impl Peer {
    fn answer(&mut self, tag: u32, status: Status) {
        let entry = ToRouter::Answer { tag, status }.encode();
        if !(self.backlog.is_empty() && self.channel.push(&entry)) {
            self.backlog.push_back(entry);
        }
    }

    fn add(&mut self, Segment { region, len, offset }: Segment) {
        let slice = offset.try_into().ok().and_then(|offset| self.pool.get(offset, len as usize));
        match slice.filter(|_| region == 0 && self.data.len() < MAX_SEGMENTS) {
            Some(slice) => self.data.push(slice),
            None => self.wild = true,
        }
    }
}

impl Ring {
    fn has_room(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| self.in_flight + peer.backlog.len() < MAX_IN_FLIGHT)
    }

    fn take(&mut self, index: usize, port: &mut dyn Port) -> Result<bool, Fault> {
        for taken in 0..BATCH {
            let has_room = self.has_room();
            let Some(peer) = self.peer.as_mut().filter(|_| has_room) else { return Ok(taken > 0) };
            let (tag, op, extent, last) =
                match peer.channel.pop()?.map(ToDriver::decode).transpose()? {
                    None => return Ok(taken > 0),
                    Some(ToDriver::Command { tag, op, extent, last }) => (tag, op, extent, last),
                    Some(ToDriver::Segment(segment)) => {
                        peer.add(segment);
                        continue;
                    }
                };
            if last.len != 0 {
                peer.add(last);
            }
            let sound = !std::mem::take(&mut peer.wild) && !op.is_query();
            match self
                .claims
                .get(usize::from(extent.export))
                .and_then(Option::as_ref)
                .filter(|_| sound)
            {
                None => peer.answer(tag, Status::Invalid),
                Some(claim) if op.writes() && !claim.writes() => peer.answer(tag, Status::ReadOnly),
                Some(claim) => {
                    let (token, offset, len) =
                        ((index as u64) << 32 | u64::from(tag), extent.offset, extent.len);
                    let request =
                        Request { token, op, offset, len, write_through: false, volatile: true };
                    port.submit_to(claim.number, request, &mut peer.data);
                    self.in_flight += 1;
                }
            }
            peer.data.clear();
        }
        Ok(true)
    }

    fn hang_up(&mut self, port: &dyn Port) {
        if let Some(peer) = self.peer.take() {
            port.poller().remove(&peer.link);
            port.poller().remove(&peer.heard);
        }
        // A scheme's handle keeps its claim when its ring ends.
        if self.handle.is_none() {
            self.claims.iter().flatten().flat_map(|it| &it.ticket).for_each(|it| it.hang_up());
        }
    }
}

pub struct Rings {
    all: Slab<Ring>,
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

/// Tells a client why it gets no ring.
pub fn refuse(link: &Link, refusal: Refusal) {
    let _ = link.send(&greeting(Some(refusal), &[]), &[]);
}

impl Rings {
    pub fn new(warnings: Warnings) -> Self {
        Self { all: Slab::new(), warnings }
    }

    /// Makes a ring for a new link, whose buffer is still empty, and greets its client.
    pub fn attach(
        &mut self,
        link: Link,
        claims: Vec<Result<Claim, String>>,
        handle: Option<usize>,
        port: &dyn Port,
    ) {
        let make = || {
            if self.all.len() == MAX_RINGS {
                return Err(io::Error::other("there are too many rings"));
            }
            let [ours, theirs] = Doorbell::between()?;
            let (ring, pool) =
                (shm::create("vdisk-ring", CHANNEL_BYTES)?, shm::create("vdisk-pool", POOL_BYTES)?);
            let channel = Channel::new(shm::map(&ring)?.into_words(), Side::Function)
                .map_err(io::Error::other)?;
            // Only this client's data is ever in it, so a driver may use it in place.
            let mapped = shm::map_lendable(pool.try_clone()?)?;
            let handles = [&theirs[0], &theirs[1], &ring, &pool].map(AsFd::as_fd);
            link.send(&greeting(None, &claims), &handles)?;
            Ok((ours, channel, mapped))
        };
        let ([heard, client], channel, pool) = match make() {
            Ok(parts) => parts,
            Err(error) => {
                self.warnings.warn(format_args!("a client gets no ring: {error}"));
                return refuse(&link, Refusal::Other(error.to_string()));
            }
        };
        let id = FIRST_LINK + u32::try_from(self.all.vacant_key()).unwrap_or_default();
        let watched = (port.poller().add(&heard, port.key(BELL), Interest::Bell))
            .and_then(|()| port.poller().add(&link, port.key(id), Interest::Level));
        let (client, backlog, data) = (Interrupt(client), VecDeque::new(), Vec::new());
        let peer = Some(Peer { link, heard, client, channel, pool, backlog, data, wild: false });
        let claims = claims.into_iter().map(Result::ok).collect();
        let index = self.all.insert(Ring { claims, peer, in_flight: 0, handle });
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
            worked |= ring.take(index, port).unwrap_or_else(|fault| {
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
            Some(peer) => peer.answer((token & 0xffff_ffff).try_into().unwrap_or(0), status),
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
        for peer in self.peers() {
            while peer.backlog.front().is_some_and(|entry| peer.channel.push(entry)) {
                peer.backlog.pop_front();
            }
            if peer.channel.publish() {
                peer.client.ring();
            }
        }
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        self.all.iter_mut().all(|(_, ring)| {
            let takes = ring.has_room();
            ring.peer
                .as_mut()
                .is_none_or(|peer| peer.channel.prepare_to_wait(takes, !peer.backlog.is_empty()))
        })
    }

    pub fn awake(&mut self) {
        self.peers().for_each(|peer| peer.channel.awake());
    }
}

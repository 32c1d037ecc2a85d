//! One client's ring, doorbells and pool: how they are made, kept for the next router, and taken
//! over from the last.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use vblk_os::{Doorbell, Interrupt, Link, Slice, Words, shm};
use vblk_ring::{CHANNEL_BYTES, Channel, Fault, Segment, Side, Status, ToDriver, ToRouter};
use vblk_vdisk::{Greeting, POOL_BYTES};

use super::journal::{self, Journal, MAX_SEGMENTS};
use crate::{Deposits, Kept, Key, Port};

/// The parts of a connection's key, in the order in which they are deposited. The client's ends of
/// the doorbells are kept only until it has been greeted.
const CLIENTS_BELLS: u16 = 1;
const JOURNAL: u16 = 2;
/// Our ends of the doorbells, the ring and the pool.
const SHARED: u16 = 3;

pub struct Peer {
    pub heard: OwnedFd,
    client: Interrupt,
    channel: Channel<Words>,
    pool: Slice,
    journal: Journal,
    /// The slots of the commands that the last router left unanswered, with the latest first.
    to_repeat: Vec<u16>,
    /// The answers that the client has left no room for, each with its slot.
    backlog: VecDeque<(u16, Status)>,
}

/// All that a router needs to serve a ring whose client is the scheme server's: the doorbell that it
/// waits for, the one that it rings, the ring, the pool and the journal.
pub struct RingHandles([OwnedFd; 5]);

impl RingHandles {
    /// Also returns the doorbell that the client waits for, and the one that it rings.
    pub fn create() -> io::Result<(Self, [OwnedFd; 2])> {
        let ([heard, client, ring, pool], clients_bells) = create_shared()?;
        let journal = shm::create("vdisk-journal", journal::BYTES)?;
        Ok((Self([heard, client, ring, pool, journal]), clients_bells))
    }

    pub fn received(handles: Vec<OwnedFd>) -> io::Result<Self> {
        Ok(Self(handles.try_into().map_err(|_| io::ErrorKind::InvalidData)?))
    }

    pub fn all(&self) -> &[OwnedFd] {
        &self.0
    }

    /// The ring and the pool.
    pub fn memory(&self) -> [BorrowedFd<'_>; 2] {
        [self.0[2].as_fd(), self.0[3].as_fd()]
    }
}

/// Makes our ends of the doorbells, the ring and the pool; and the client's ends of the doorbells.
fn create_shared() -> io::Result<([OwnedFd; 4], [OwnedFd; 2])> {
    let [[heard, client], clients_bells] = Doorbell::between()?;
    let ring = shm::create("vdisk-ring", CHANNEL_BYTES)?;
    Ok(([heard, client, ring, shm::create("vdisk-pool", POOL_BYTES)?], clients_bells))
}

/// Whether drivers may use a pool in place. They may not if it holds the data of several disks.
#[derive(Clone, Copy)]
pub enum Lending {
    Allowed,
    Forbidden,
}

impl Peer {
    fn map(shared: [OwnedFd; 4], journal: Slice, lending: Lending) -> io::Result<Self> {
        let [heard, client, ring, pool] = shared;
        let (journal, found) = Journal::open(journal);
        let memory = shm::map(&ring)?.into_words();
        let channel = Channel::resume(memory, Side::Function, found.produced, found.consumed);
        let client = Interrupt(client);
        // The last router may have died between an answer and its doorbell.
        if found.produced > 0 {
            client.ring();
        }
        Ok(Self {
            heard,
            client,
            channel: channel.map_err(io::Error::other)?,
            pool: match lending {
                Lending::Allowed => shm::map_lendable(pool)?,
                Lending::Forbidden => shm::map(pool)?,
            },
            journal,
            to_repeat: found.unanswered,
            backlog: VecDeque::new(),
        })
    }

    /// Takes up a ring that the scheme server has made, where the last router left it.
    pub fn of_a_scheme(handles: RingHandles, lending: Lending) -> io::Result<Self> {
        let RingHandles([heard, client, ring, pool, journal]) = handles;
        Self::map([heard, client, ring, pool], shm::map(journal)?, lending)
    }

    /// Takes up the ring that the last router made for a connection, or makes and deposits one if it
    /// had not got that far. Greets the client unless that is known to have been done, so a kill
    /// right after the greeting has it sent twice.
    pub fn of_a_socket(
        link: &Link,
        key: Key,
        mut deposits: Deposits,
        greeting: &Greeting,
        port: &dyn Port,
    ) -> io::Result<Self> {
        let (shared, journal, clients_bells) = if let Some(shared) = deposits.remove(&SHARED) {
            let journal = deposits.remove(&JOURNAL).unwrap_or_default();
            let bells = deposits.remove(&CLIENTS_BELLS).and_then(|it| it.handles.try_into().ok());
            let shared = shared.handles.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
            (shared, Kept::adopt(journal, journal::BYTES)?, bells)
        } else {
            let (shared, bells) = create_shared()?;
            port.keep(key.part(CLIENTS_BELLS), &bells.each_ref().map(AsFd::as_fd))?;
            let journal = Kept::create(port, key.part(JOURNAL), journal::BYTES)?;
            port.keep(key.part(SHARED), &shared.each_ref().map(AsFd::as_fd))?;
            (shared, journal, Some(bells))
        };
        let [ring, pool] = [shared[2].try_clone()?, shared[3].try_clone()?];
        let peer = Self::map(shared, Slice::clone(&journal), Lending::Allowed)?;
        if let Some([heard, rung]) = clients_bells {
            link.send(greeting, &[&heard, &rung, &ring, &pool].map(AsFd::as_fd))?;
            port.release(key.part(CLIENTS_BELLS));
        }
        Ok(peer)
    }

    /// Takes one entry: a command that the last router left unanswered, or else the ring's next.
    /// Returns `None` if there is none or no room for it, and otherwise the message with its slot.
    #[inline]
    pub fn take(&mut self) -> Result<Option<(ToDriver, u16)>, Fault> {
        if let Some(slot) = self.to_repeat.pop() {
            return Ok(Some((ToDriver::decode(self.journal.command(slot))?, slot)));
        } else if !self.journal.has_room() {
            return Ok(None);
        }
        let Some(entry) = self.channel.pop()? else { return Ok(None) };
        let (message, (_, consumed)) = (ToDriver::decode(entry)?, self.channel.positions());
        let slot = match message {
            ToDriver::Segment(segment) => self.journal.add_segment(segment, consumed),
            ToDriver::Command { .. } => self.journal.add_command(&entry, consumed),
        };
        Ok(Some((message, slot)))
    }

    /// Adds a command's buffers to `data`. Fails if there are too many, or one is outside the pool.
    #[inline]
    pub fn gather(&self, slot: u16, last: Segment, data: &mut Vec<Slice>) -> Option<()> {
        for Segment { region, len, offset } in
            self.journal.segments(slot)?.chain((last.len != 0).then_some(last))
        {
            let slice = self.pool.get(offset.try_into().ok()?, len as usize);
            data.push(slice.filter(|_| region == 0 && data.len() < MAX_SEGMENTS)?);
        }
        Some(())
    }

    #[inline]
    pub fn answer(&mut self, slot: u16, status: Status) {
        if !(self.backlog.is_empty() && self.push_answer(slot, status)) {
            self.backlog.push_back((slot, status));
        }
    }

    /// Returns false if the ring has no room.
    #[inline]
    fn push_answer(&mut self, slot: u16, status: Status) -> bool {
        let Ok(ToDriver::Command { tag, .. }) = ToDriver::decode(self.journal.command(slot)) else {
            unreachable!("it was a command when it was taken");
        };
        let is_pushed = self.channel.push(&ToRouter::Answer { tag, status }.encode());
        if is_pushed {
            self.journal.note_answer(slot, self.channel.positions().0);
        }
        is_pushed
    }

    #[inline]
    pub fn publish(&mut self) {
        while let Some(&(slot, status)) = self.backlog.front()
            && self.push_answer(slot, status)
        {
            self.backlog.pop_front();
        }
        self.channel.echo();
        if self.channel.publish() {
            self.client.ring();
        }
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        self.to_repeat.is_empty()
            && self.channel.prepare_to_wait(self.journal.has_room(), !self.backlog.is_empty())
    }

    pub fn awake(&mut self) {
        self.channel.awake();
    }
}

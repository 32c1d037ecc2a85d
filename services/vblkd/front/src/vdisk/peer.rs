//! One client's ring, doorbells and pool: how they are made, kept for the next router, and taken
//! over from the last.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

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
    pub link: Link,
    /// `None` if the keeper does not hold the link.
    pub key: Option<Key>,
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

/// The memory and doorbells of a ring that has no client yet.
pub struct Parts {
    shared: [OwnedFd; 4],
    journal: Slice,
    /// `None` once the client has been greeted.
    clients_bells: Option<[OwnedFd; 2]>,
}

impl Parts {
    /// Makes a new ring, and deposits it if the keeper holds its client's connection.
    pub fn create(key: Option<Key>, port: &dyn Port) -> io::Result<Self> {
        let [[heard, client], clients_bells] = Doorbell::between()?;
        let ring = shm::create("vdisk-ring", CHANNEL_BYTES)?;
        let shared = [heard, client, ring, shm::create("vdisk-pool", POOL_BYTES)?];
        let journal = match key {
            None => Slice::anonymous(journal::BYTES)?,
            Some(key) => {
                port.keep(key.part(CLIENTS_BELLS), &clients_bells.each_ref().map(AsFd::as_fd))?;
                let journal = Kept::create(port, key.part(JOURNAL), journal::BYTES)?;
                port.keep(key.part(SHARED), &shared.each_ref().map(AsFd::as_fd))?;
                Slice::clone(&journal)
            }
        };
        Ok(Self { shared, journal, clients_bells: Some(clients_bells) })
    }

    /// Takes the ring that the last router made, or makes one if it had not got that far.
    pub fn inherit(key: Key, mut deposits: Deposits, port: &dyn Port) -> io::Result<Self> {
        let Some(shared) = deposits.remove(&SHARED) else { return Self::create(Some(key), port) };
        let journal = Kept::adopt(deposits.remove(&JOURNAL).unwrap_or_default(), journal::BYTES)?;
        Ok(Self {
            shared: shared.handles.try_into().map_err(|_| io::ErrorKind::InvalidData)?,
            journal: Slice::clone(&journal),
            clients_bells: deposits
                .remove(&CLIENTS_BELLS)
                .and_then(|it| it.handles.try_into().ok()),
        })
    }
}

impl Peer {
    /// Maps a ring, and greets its client unless that is known to have been done. A kill right
    /// after the greeting thus has it sent twice. On failure the link comes back.
    pub fn open(
        link: Link,
        key: Option<Key>,
        parts: io::Result<Parts>,
        greeting: &Greeting,
        port: &dyn Port,
    ) -> Result<Self, (Link, io::Error)> {
        let map = || {
            let Parts { shared: [heard, client, ring, pool], journal, clients_bells } = parts?;
            let (journal, found) = Journal::open(journal);
            let memory = shm::map(&ring)?.into_words();
            let channel = Channel::resume(memory, Side::Function, found.produced, found.consumed)
                .map_err(io::Error::other)?;
            // Only this client's data is ever in it, so a driver may use it in place.
            let mapped = shm::map_lendable(pool.try_clone()?)?;
            let client = Interrupt(client);
            if let Some(bells) = clients_bells {
                link.send(greeting, &[&bells[0], &bells[1], &ring, &pool].map(AsFd::as_fd))?;
                key.iter().for_each(|key| port.release(key.part(CLIENTS_BELLS)));
            } else {
                // The last router may have died between an answer and its doorbell.
                client.ring();
            }
            Ok((heard, client, channel, mapped, journal, found.unanswered))
        };
        match map() {
            Ok((heard, client, channel, pool, journal, to_repeat)) => {
                let backlog = VecDeque::new();
                Ok(Self { link, key, heard, client, channel, pool, journal, to_repeat, backlog })
            }
            Err(error) => Err((link, error)),
        }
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

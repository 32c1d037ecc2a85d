//! The commands of one connection, each in a slot with its data, until it has been answered.
//!
//! A host never has more commands in flight than there are slots, and each slot has a buffer. So a
//! command never waits for memory, with the data that would free some behind it. A command that is
//! too long for that buffer waits for one of a few large ones. Its data is asked for only then.

mod execute;
mod saved;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use vblk_nvme::Command;
use vblk_nvme::tcp::{self, Transfer};
use vblk_os::Slice;

pub use self::saved::RECORD_BYTES;
use super::framing::{Fatal, Framing};
use super::target::{Queue, Target};
use crate::stream::{Records, Stream};
use crate::{Port, Ticket};

pub const SLOTS: u8 = 128;
pub const MAX_TRANSFER: u32 = 1 << 20;
const SLOT_BYTES: u32 = 128 << 10;
/// How many buffers of [`MAX_TRANSFER`] follow those of the slots.
const LARGE_BUFFERS: u8 = 16;
/// Writes can wait for ever on a full pool, so they leave this many of those to reads.
const LARGE_FOR_READS: usize = 4;
/// The most data that comes inside a command.
pub const INLINE: u32 = 16 << 10;
pub const BUFFER_BYTES: usize = large_buffer_at(LARGE_BUFFERS);

struct Slot {
    command: Command,
    /// How much data it has, how much of that has come, and how much has been asked for.
    len: u32,
    received: u32,
    requested: u32,
    /// Its data's digest was wrong.
    is_garbled: bool,
    /// The buffer is to be sent if it succeeds.
    sends_data: bool,
    /// It is an Asynchronous Event Request that has no answer yet.
    awaits_event: bool,
    /// The large buffer that it has in place of its own.
    large: Option<u8>,
}

impl Slot {
    /// `inline` bytes of data follow the command.
    fn new(command: Command, inline: u32) -> Self {
        Self {
            command,
            len: 0,
            received: inline,
            requested: inline,
            is_garbled: false,
            sends_data: false,
            awaits_event: false,
            large: None,
        }
    }
}

pub struct Slots {
    pub stream: Stream,
    pub framing: Framing,
    pub queue: Option<Queue>,
    /// Set once it is a queue of the disk.
    pub ticket: Option<Ticket>,
    connection: usize,
    /// Where the host has found us.
    here: Option<SocketAddr>,
    records: Records,
    slots: Vec<Slot>,
    free: Vec<u8>,
    free_large: Vec<u8>,
    /// The slots that wait for a large buffer: those that read, and those that write.
    waiting: [VecDeque<u8>; 2],
    /// The slots whose commands the last router left unanswered, with all of their data.
    inherited: Vec<u8>,
    /// How many commands have come, for the head of the submission queue.
    taken: u64,
}

const fn large_buffer_at(number: u8) -> usize {
    SLOTS as usize * SLOT_BYTES as usize + number as usize * MAX_TRANSFER as usize
}

impl Slots {
    /// Goes on from where `records` are. Hangs up if they make no sense.
    pub fn open(
        stream: Stream,
        records: Records,
        ticket: Option<Ticket>,
        connection: usize,
        port: &dyn Port,
    ) -> io::Result<Self> {
        let here = rustix::net::getsockname(&stream.socket).ok().and_then(|it| it.try_into().ok());
        let answered = stream.outbox.answered().collect();
        let mut slots = Self {
            stream,
            framing: Framing::default(),
            queue: None,
            ticket,
            connection,
            here,
            records,
            slots: Vec::new(),
            free: Vec::new(),
            free_large: (0..LARGE_BUFFERS).rev().collect(),
            waiting: Default::default(),
            inherited: Vec::new(),
            taken: 0,
        };
        slots.restore(answered).inspect_err(|_| slots.stream.hang_up(port))?;
        slots.free_answered();
        Ok(slots)
    }

    fn buffer(&self, slot: u8, offset: u32, len: u32) -> Slice {
        let large = self.slots[usize::from(slot)].large;
        let start = large.map_or(usize::from(slot) * SLOT_BYTES as usize, large_buffer_at);
        self.stream.buffers.slice(start + offset as usize, len as usize)
    }

    fn has_large_buffer_for(&self, writes: bool) -> bool {
        self.free_large.len() > if writes { LARGE_FOR_READS } else { 0 }
    }

    /// Sees to it that a slot's buffer holds `len` bytes. Returns false if it cannot yet.
    fn make_room(&mut self, number: u8, len: u32, writes: bool) -> bool {
        let is_enough = len <= SLOT_BYTES || self.slots[usize::from(number)].large.is_some();
        let grows = !is_enough && self.has_large_buffer_for(writes);
        if grows {
            self.slots[usize::from(number)].large = self.free_large.pop();
        }
        is_enough || grows
    }

    /// The list in `waiting` whose first command can have its large buffer now.
    #[inline]
    fn resumable(&self) -> Option<usize> {
        let can_go = |writes: &bool| {
            !self.waiting[usize::from(*writes)].is_empty() && self.has_large_buffer_for(*writes)
        };
        [true, false].into_iter().find(can_go).map(usize::from)
    }

    /// Whether a command that has been taken can go on.
    #[inline]
    pub fn can_resume(&self) -> bool {
        !self.inherited.is_empty() || self.resumable().is_some()
    }

    pub fn resume(&mut self, target: &mut Target, port: &mut dyn Port) {
        let inherited = self.inherited.pop();
        let waiting = || self.resumable().and_then(|list| self.waiting[list].pop_front());
        if let Some(number) = inherited.or_else(waiting) {
            self.execute(number, target, port);
        }
    }

    /// Returns its slot and the place for its data, if `inline` bytes follow.
    pub fn take_command(
        &mut self,
        command: Command,
        inline: u32,
        target: &mut Target,
        port: &mut dyn Port,
    ) -> Result<Option<(u8, Slice)>, Fatal> {
        let slot = Slot::new(command, inline);
        let most = if self.queue.is_some() { SLOTS } else { 1 };
        let number =
            self.free.pop().or(u8::try_from(self.slots.len()).ok().filter(|it| *it < most));
        let number = number.ok_or(Fatal(
            tcp::OUT_OF_SEQUENCE,
            0,
            "it has more commands in flight than its queue holds",
        ))?;
        match self.slots.get_mut(usize::from(number)) {
            Some(old) => *old = slot,
            None => self.slots.push(slot),
        }
        self.taken = self.taken.wrapping_add(1);
        self.save_command(number);
        if inline == 0 {
            self.execute(number, target, port);
            return Ok(None);
        }
        self.save_slot(number);
        Ok(Some((number, self.buffer(number, 0, inline))))
    }

    /// Returns the slot and the place for the `len` bytes that follow.
    pub fn take_data(&mut self, transfer: Transfer, len: u32) -> Result<(u8, Slice), Fatal> {
        let number = u8::try_from(transfer.tag.get()).unwrap_or(u8::MAX);
        let slot = self.slots.get_mut(usize::from(number)).filter(|slot| slot.requested > 0);
        let slot =
            slot.ok_or(Fatal(tcp::INVALID_FIELD, 10, "it sent data that nobody asked for"))?;
        if transfer.command != slot.command.id || transfer.len != len || len == 0 {
            let field = if transfer.command == slot.command.id { 16 } else { 8 };
            return Err(Fatal(tcp::INVALID_FIELD, field, "a header of data is malformed"));
        } else if transfer.offset != slot.received || len > slot.requested - slot.received {
            return Err(Fatal(tcp::DATA_OUT_OF_RANGE, 0, "it sent other data than was asked for"));
        }
        slot.received += len;
        self.save_slot(number);
        Ok((number, self.buffer(number, transfer.offset.get(), len)))
    }

    /// The place that the last router gave out last, if it can have been `len` bytes of this slot.
    pub fn part_being_received(&self, number: u8, len: u32) -> Option<Slice> {
        let slot = self.slots.get(usize::from(number)).filter(|slot| slot.requested > 0)?;
        Some(self.buffer(number, slot.received.checked_sub(len)?, len))
    }

    /// The place that was last given out is full.
    pub fn has_received(
        &mut self,
        number: u8,
        is_garbled: bool,
        target: &mut Target,
        port: &mut dyn Port,
    ) {
        let slot = &mut self.slots[usize::from(number)];
        slot.is_garbled |= is_garbled;
        if slot.received == slot.requested {
            slot.requested = 0;
            self.execute(number, target, port);
        } else {
            self.save_slot(number);
        }
    }

    pub fn push(&mut self, kind: u8, rest: &[u8], data: Option<&Slice>, frees: Option<u8>) {
        self.framing.push(&mut self.stream.outbox, kind, rest, data, frees);
    }

    /// Sends as much as one system call takes.
    pub fn send(&mut self) {
        self.stream.send();
        self.free_answered();
    }

    /// Frees the slots whose responses have gone, and commits.
    fn free_answered(&mut self) {
        while let Some(number) = self.stream.outbox.next_ended() {
            self.free_slot(number.try_into().expect("a slot's number"));
        }
    }

    fn free_slot(&mut self, number: u8) {
        let slot = &mut self.slots[usize::from(number)];
        slot.awaits_event = false;
        self.free_large.extend(slot.large.take());
        self.free.push(number);
        self.save_as_free(number);
    }

    pub fn release_memory_if_quiet(&mut self) {
        let in_use = self.slots.len() - self.free.len();
        // An admin queue always has requests for events, but those have no data.
        let is_admin = self.queue.is_some_and(|queue| queue.id == 0);
        let idle =
            if is_admin { self.slots.iter().filter(|it| it.awaits_event).count() } else { 0 };
        self.stream.release_memory_if_quiet(in_use == idle);
    }
}

//! The commands of one connection, each in a slot with its data, until it has been answered.
//!
//! A host never has more commands in flight than there are slots, and each slot has a buffer. So a
//! command never waits for memory, with the data that would free some behind it. A command that is
//! too long for that buffer waits for one of a few large ones. Its data is asked for only then.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use vblk_nvme::command::Descriptor;
use vblk_nvme::tcp::{self, Transfer};
use vblk_nvme::{Command, Status, fabrics};
use vblk_os::Slice;
use zerocopy::{FromZeros, IntoBytes, transmute};

use super::outbox::{Fatal, Outbox};
use super::target::{Done, Queue, Tag, Target};
use crate::nvme::Outcome;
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

pub struct Slots {
    pub queue: Option<Queue>,
    pub outbox: Outbox,
    /// Set once it is a queue of the disk.
    pub ticket: Option<Ticket>,
    connection: usize,
    /// Where the host has found us.
    here: Option<SocketAddr>,
    buffers: Option<Slice>,
    slots: Vec<Slot>,
    free: Vec<u8>,
    free_large: Vec<u8>,
    /// The slots that wait for a large buffer: those that read, and those that write.
    waiting: [VecDeque<u8>; 2],
    /// How many commands have come, for the head of the submission queue.
    taken: u64,
}

fn is_connect(command: &Command) -> bool {
    (command.opcode, command.namespace.as_bytes()[0]) == (fabrics::OPCODE, fabrics::CONNECT)
}

fn large_buffer_at(number: u8) -> usize {
    usize::from(SLOTS) * SLOT_BYTES as usize + usize::from(number) * MAX_TRANSFER as usize
}

impl Slots {
    pub fn new(connection: usize, socket: &OwnedFd) -> Self {
        let here = rustix::net::getsockname(socket).ok().and_then(|it| it.try_into().ok());
        let (queue, outbox, ticket, buffers, slots, free, waiting) = Default::default();
        let free_large = (0..LARGE_BUFFERS).rev().collect();
        Self {
            queue,
            outbox,
            ticket,
            connection,
            here,
            buffers,
            slots,
            free,
            free_large,
            waiting,
            taken: 0,
        }
    }

    pub fn allocate(&mut self) -> Result<(), Fatal> {
        let buffers = Slice::anonymous(large_buffer_at(LARGE_BUFFERS));
        self.buffers =
            Some(buffers.or(Err(Fatal(tcp::UNSUPPORTED_PARAMETER, 0, "we are out of memory")))?);
        Ok(())
    }

    fn buffer(&self, slot: u8, offset: u32, len: u32) -> Slice {
        let large = self.slots[usize::from(slot)].large;
        let start = large.map_or(usize::from(slot) * SLOT_BYTES as usize, large_buffer_at);
        self.buffers.as_ref().expect("it has greeted").slice(start + offset as usize, len as usize)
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
    pub fn resumable(&self) -> Option<usize> {
        let can_go = |writes: &bool| {
            !self.waiting[usize::from(*writes)].is_empty() && self.has_large_buffer_for(*writes)
        };
        [true, false].into_iter().find(can_go).map(usize::from)
    }

    pub fn resume(&mut self, target: &mut Target, port: &mut dyn Port) {
        if let Some(number) = self.resumable().and_then(|list| self.waiting[list].pop_front()) {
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
        let slot = Slot {
            command,
            len: 0,
            received: inline,
            requested: inline,
            is_garbled: false,
            sends_data: false,
            awaits_event: false,
            large: None,
        };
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
        self.taken += 1;
        if inline == 0 {
            self.execute(number, target, port);
        }
        Ok((inline > 0).then(|| (number, self.buffer(number, 0, inline))))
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
        Ok((number, self.buffer(number, transfer.offset.get(), len)))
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
        }
    }

    /// Takes a command, and takes it again when the data that this asks for has come.
    fn execute(&mut self, number: u8, target: &mut Target, port: &mut dyn Port) {
        let done = self.try_to_execute(number, target, port);
        self.slots[usize::from(number)].awaits_event = matches!(done, Ok(Done::AwaitsEvent));
        // A request that is aborted ends before its Abort does (5.1.1 of the base specification).
        self.answer_event_requests(target);
        match done {
            Ok(Done::Later | Done::AwaitsEvent) => {}
            Ok(Done::Reset) => {
                for (number, slot) in (0..SLOTS).zip(&mut self.slots) {
                    self.free.extend(std::mem::take(&mut slot.awaits_event).then_some(number));
                }
                self.finish(number, Ok(0), target);
            }
            Ok(Done::Result(result)) => self.finish(number, Ok(result), target),
            Ok(Done::Data(bytes)) => {
                let len = bytes.len().try_into().unwrap_or(u32::MAX);
                let outcome = self.prepare_to_send(number, len);
                outcome.iter().for_each(|buffer| buffer.write(0, &bytes));
                self.finish(number, outcome.map(|_| 0), target);
            }
            Ok(Done::Refused(status, result)) => self.respond(number, Err(status), result, target),
            Err(status) => self.finish(number, Err(status), target),
        }
    }

    pub fn announce_growth(&mut self, target: &mut Target) {
        if let Some(controller) = target.controller(self.queue.filter(|queue| queue.id == 0)) {
            controller.announce_growth();
            self.answer_event_requests(target);
        }
    }

    fn answer_event_requests(&mut self, target: &mut Target) {
        let admin = self.queue.filter(|queue| queue.id == 0);
        while let Some((id, outcome)) =
            target.controller(admin).and_then(|it| it.events.next_answer())
        {
            let mut all = (0..SLOTS).zip(&mut self.slots);
            if let Some((number, slot)) = all.find(|(_, it)| it.awaits_event && it.command.id == id)
            {
                slot.awaits_event = false;
                self.finish(number, outcome.map(u64::from), target);
            }
        }
    }

    fn try_to_execute(
        &mut self,
        number: u8,
        target: &mut Target,
        port: &mut dyn Port,
    ) -> Outcome<Done> {
        let Slot { command, is_garbled, .. } = self.slots[usize::from(number)];
        if is_garbled {
            return Err(Status::TRANSIENT_TRANSPORT_ERROR);
        }
        let Some(queue) = self.queue else {
            let len = is_connect(&command).then_some(1024).ok_or(Status::OUT_OF_SEQUENCE)?;
            let Some(data) = self.receive(number, len)? else { return Ok(Done::Later) };
            return Ok(match target.connect(self.connection, self.here, &command, data.load(0)) {
                Ok(queue) => Done::Result(self.queue.insert(queue).controller.into()),
                Err(refusal) => refusal,
            });
        };
        if is_connect(&command) {
            return Err(Status::OUT_OF_SEQUENCE);
        } else if queue.id == 0 {
            return target.admin(queue, self.connection, &command, port);
        }
        let plan = target.plan(queue, &command)?;
        if plan.writes() && !self.ticket.as_ref().is_some_and(Ticket::may_write) {
            return Err(Status::RESERVATION_CONFLICT);
        } else if !self.make_room(number, plan.data_len, plan.writes()) {
            self.waiting[usize::from(plan.writes())].push_back(number);
            return Ok(Done::Later);
        }
        let data = match plan.data_len {
            0 => None,
            len if !plan.takes_data() => Some(self.prepare_to_send(number, len)?),
            len => match self.receive(number, len)? {
                None => return Ok(Done::Later),
                data => data,
            },
        };
        let tag = Tag::Command { connection: self.connection, slot: number, id: command.id.get() };
        target
            .start(tag, plan, data, port)
            .map_or(Ok(Done::Later), |outcome| outcome.map(|it| Done::Result(it.into())))
    }

    fn descriptor(&self, number: u8, len: u32) -> Outcome<Descriptor> {
        let command = &self.slots[usize::from(number)].command;
        let descriptor: Descriptor = transmute!(command.data);
        if !matches!(command.pointer_kind(), 1 | 2) {
            Err(Status::INVALID_FIELD)
        } else if ![Descriptor::IN_CAPSULE, Descriptor::BY_TRANSPORT].contains(&descriptor.kind) {
            Err(Status::INVALID_SGL_TYPE)
        } else if descriptor.len < len || (descriptor.len > len && !command.may_have_excess()) {
            Err(Status::INVALID_SGL_LENGTH)
        } else {
            Ok(descriptor)
        }
    }

    /// A command's data from the host, or `None` if it has just been asked for.
    fn receive(&mut self, number: u8, len: u32) -> Outcome<Option<Slice>> {
        let (descriptor, slot) =
            (self.descriptor(number, len)?, &mut self.slots[usize::from(number)]);
        if descriptor.kind == Descriptor::IN_CAPSULE {
            let offset =
                u32::try_from(descriptor.address.get()).ok().filter(|it| *it < slot.received);
            let offset = offset.ok_or(Status::INVALID_SGL_OFFSET)?;
            let fits = len <= slot.received - offset;
            return if fits {
                Ok(Some(self.buffer(number, offset, len)))
            } else {
                Err(Status::INVALID_SGL_LENGTH)
            };
        }
        if std::mem::replace(&mut slot.len, len) == len {
            return Ok(Some(self.buffer(number, 0, len)));
        }
        (slot.received, slot.requested) = (0, len);
        let request = Transfer {
            command: slot.command.id,
            tag: u16::from(number).into(),
            len: len.into(),
            ..Transfer::new_zeroed()
        };
        self.outbox.push(tcp::READY_TO_TRANSFER, request.as_bytes(), None, None);
        Ok(None)
    }

    fn prepare_to_send(&mut self, number: u8, len: u32) -> Outcome<Slice> {
        if self.descriptor(number, len)?.kind != Descriptor::BY_TRANSPORT {
            return Err(Status::INVALID_SGL_TYPE);
        } else if !self.make_room(number, len, false) {
            // Only an admin command gets here without room. It has been carried out, so cannot wait.
            return Err(Status::TRANSIENT_TRANSPORT_ERROR);
        }
        let slot = &mut self.slots[usize::from(number)];
        (slot.len, slot.sends_data) = (len, true);
        Ok(self.buffer(number, 0, len))
    }

    pub fn finish(&mut self, number: u8, outcome: Outcome<u64>, target: &mut Target) {
        let Slot { command, len, sends_data, .. } = self.slots[usize::from(number)];
        if sends_data && outcome.is_ok() {
            let transfer =
                Transfer { command: command.id, len: len.into(), ..Transfer::new_zeroed() };
            self.outbox.push(
                tcp::CONTROLLER_DATA,
                transfer.as_bytes(),
                Some(self.buffer(number, 0, len)),
                None,
            );
        }
        self.respond(number, outcome.map(drop), outcome.unwrap_or(0), target);
    }

    fn respond(&mut self, number: u8, outcome: Outcome<()>, result: u64, target: &mut Target) {
        let mut completion =
            target.conclude(self.queue, self.slots[usize::from(number)].command.id.get(), outcome);
        [completion.result, completion.reserved] =
            vblk_nvme::command::halves(result).map(Into::into);
        let head = self.queue.map_or(0, |queue| self.taken % u64::from(queue.entries));
        completion.submission_head = u16::try_from(head).unwrap_or(0).into();
        self.outbox.push(tcp::RESPONSE, completion.as_bytes(), None, Some(number));
    }

    pub fn send(&mut self, socket: &OwnedFd) -> io::Result<()> {
        let were_free = self.free.len();
        let result = self.outbox.send(socket, &mut self.free);
        for number in &self.free[were_free..] {
            self.free_large.extend(self.slots[usize::from(*number)].large.take());
        }
        result
    }
}

//! One connection: its PDUs, and the slots that hold its commands and their data.
//!
//! A host never has more commands in flight than its queue has entries, and each entry has a
//! buffer. So a command never waits for memory, with the data that would free some behind it.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::Instant;

use vblk_nvme::command::Descriptor;
use vblk_nvme::tcp::{self, DATA_DIGEST, DIGEST_BYTES, Greeting, HEADER_DIGEST, Header, Transfer};
use vblk_nvme::{Command, Status};
use vblk_os::Slice;
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use super::outbox::{Outbox, digest_of};
use super::target::{Done, Queue, Tag, Target};
use crate::Port;
use crate::inbox::Inbox;
use crate::nvme::Outcome;

pub const SLOTS: u8 = 128;
pub const MAX_TRANSFER: u32 = 128 << 10;
/// The most data that comes inside a command.
pub const INLINE: u32 = 16 << 10;
/// The most PDUs, or reads from the socket, in a turn.
const BATCH: usize = 64;

/// What ends a connection: a status for the host, the offset of a bad field, and words for the log.
struct Fatal(u16, u32, &'static str);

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
}

enum Expecting {
    Greeting,
    Header,
    /// `done` bytes of this part of the slot's buffer have come.
    Data {
        slot: u8,
        part: Slice,
        done: usize,
    },
    Nothing,
}

pub struct Connection {
    pub socket: OwnedFd,
    id: usize,
    pub since: Instant,
    pub queue: Option<Queue>,
    expecting: Expecting,
    inbox: Inbox,
    /// Nothing has been made of the bytes in the inbox for want of more.
    is_starved: bool,
    outbox: Outbox,
    is_writable: bool,
    buffers: Option<Slice>,
    slots: Vec<Slot>,
    free: Vec<u8>,
    /// How many commands have come, for the head of the submission queue.
    taken: u64,
}

impl Connection {
    pub fn new(socket: OwnedFd, id: usize) -> Self {
        Self {
            socket,
            id,
            since: Instant::now(),
            queue: None,
            expecting: Expecting::Greeting,
            inbox: Inbox::new(size_of::<Header>() + size_of::<Command>()),
            is_starved: true,
            outbox: Outbox::default(),
            is_writable: true,
            buffers: None,
            slots: Vec::new(),
            free: Vec::new(),
            taken: 0,
        }
    }

    pub fn event(&mut self, closed: bool) {
        self.inbox.event(closed);
        self.is_writable = true;
        // What a host that has left sent last must not land on what it sends next.
        if closed {
            self.expecting = Expecting::Nothing;
        }
    }

    fn may_receive(&self, target: &Target) -> bool {
        let is_held =
            self.queue.is_some_and(|queue| queue.id > 0) && !target.namespace.takes_commands();
        !is_held
            && !matches!(self.expecting, Expecting::Nothing)
            && (!self.is_starved || self.inbox.is_readable())
    }

    pub fn has_work(&self, target: &Target) -> bool {
        self.may_receive(target) || (self.is_writable && !self.outbox.is_empty())
    }

    /// Returns whether there was work.
    pub fn poll(&mut self, target: &mut Target, port: &mut dyn Port) -> bool {
        for round in 0..BATCH {
            if !self.may_receive(target) || target.doomed.contains(&self.id) {
                return round > 0;
            }
            if self.is_starved {
                self.read();
            }
            match self.parse(target, port) {
                Ok(progress) => self.is_starved = !progress,
                Err(Fatal(status, information, why)) => {
                    target.warnings.warn(format_args!("dropped a client: {why}"));
                    let header_len = self.inbox.bytes().get(2).map_or(0, |len| usize::from(*len));
                    let culprit = self.inbox.bytes();
                    self.outbox.terminate(
                        status,
                        information,
                        &culprit[..culprit.len().min(header_len.max(8))],
                    );
                    self.expecting = Expecting::Nothing;
                }
            }
            if self.is_starved && self.inbox.has_ended() {
                self.expecting = Expecting::Nothing;
            }
        }
        true
    }

    fn read(&mut self) {
        match &mut self.expecting {
            Expecting::Data { part, done, .. } if *done < part.len() => {
                *done += self.inbox.read(&self.socket, std::slice::from_ref(part), *done);
            }
            _ => drop(self.inbox.read(&self.socket, &[], 0)),
        }
    }

    /// Returns whether it got any further.
    fn parse(&mut self, target: &mut Target, port: &mut dyn Port) -> Result<bool, Fatal> {
        if let Expecting::Data { slot, part, done } = &mut self.expecting {
            let here = &self.inbox.bytes()[..self.inbox.bytes().len().min(part.len() - *done)];
            part.write(*done, here);
            *done += here.len();
            self.inbox.consume(here.len());
            let digest_len = if self.outbox.digests & DATA_DIGEST == 0 { 0 } else { DIGEST_BYTES };
            let Some(digest) = self.inbox.bytes().get(..digest_len).filter(|_| *done == part.len())
            else {
                return Ok(false);
            };
            let (number, slot) = (*slot, &mut self.slots[usize::from(*slot)]);
            slot.is_garbled |= !digest.is_empty() && digest != digest_of(part).to_le_bytes();
            self.inbox.consume(digest_len);
            self.expecting = Expecting::Header;
            if slot.received == slot.requested {
                slot.requested = 0;
                self.execute(number, target, port);
            }
            return Ok(true);
        }
        let Ok((header, _)) = Header::read_from_prefix(self.inbox.bytes()) else {
            return Ok(false);
        };
        let (head_len, data_len) = self.check(header)?;
        let Some(head) = self.inbox.bytes().get(..head_len) else { return Ok(false) };
        let (covered, digest) = head.split_at(header.header_len.into());
        if header.flags & HEADER_DIGEST != 0
            && digest[..DIGEST_BYTES] != crc32c::crc32c(covered).to_le_bytes()
        {
            let given = u32::read_from_prefix(digest).map_or(0, |(given, _)| u32::from_le(given));
            return Err(Fatal(tcp::BAD_HEADER_DIGEST, given, "a header's digest is wrong"));
        }
        let rest = &covered[size_of::<Header>()..];
        let malformed = || Fatal(tcp::INVALID_FIELD, 2, "a header is malformed");
        match header.kind {
            tcp::CONNECTION_REQUEST => {
                self.greet(Greeting::read_from_bytes(rest).map_err(|_| malformed())?)?
            }
            tcp::COMMAND => self.take_command(
                Command::read_from_bytes(rest).map_err(|_| malformed())?,
                data_len,
                target,
                port,
            )?,
            _ => {
                self.take_data(Transfer::read_from_bytes(rest).map_err(|_| malformed())?, data_len)?
            }
        }
        self.inbox.consume(head_len);
        Ok(true)
    }

    /// Returns how much of the PDU comes before its data, and how much data there is.
    fn check(&self, header: Header) -> Result<(usize, u32), Fatal> {
        let bad = |offset| Fatal(tcp::INVALID_FIELD, offset, "a header is malformed");
        let (rest, most) = match (header.kind, matches!(self.expecting, Expecting::Greeting)) {
            (tcp::CONNECTION_REQUEST, true) => (size_of::<Greeting>(), 0),
            (tcp::COMMAND, false) => (size_of::<Command>(), INLINE),
            (tcp::HOST_DATA, false) => (size_of::<Transfer>(), MAX_TRANSFER),
            (tcp::HOST_TERMINATES, _) => {
                return Err(Fatal(tcp::OUT_OF_SEQUENCE, 0, "it has found fault with us"));
            }
            (tcp::CONNECTION_REQUEST | tcp::COMMAND | tcp::HOST_DATA, _) => {
                return Err(Fatal(tcp::OUT_OF_SEQUENCE, 0, "it must greet first, and only once"));
            }
            _ => return Err(Fatal(tcp::INVALID_FIELD, 0, "it does not speak NVMe/TCP")),
        };
        if usize::from(header.header_len) != size_of::<Header>() + rest {
            return Err(bad(2));
        }
        let [header_digest, data_digest] = [HEADER_DIGEST, DATA_DIGEST]
            .map(|it| if self.outbox.digests & it == 0 { 0 } else { 4 });
        let head_len = u32::from(header.header_len) + header_digest;
        let has_data = header.len > head_len;
        let digests = self.outbox.digests
            & if has_data { HEADER_DIGEST | DATA_DIGEST } else { HEADER_DIGEST };
        if header.flags & HEADER_DIGEST != digests & HEADER_DIGEST
            || (has_data && header.flags & DATA_DIGEST != digests & DATA_DIGEST)
        {
            return Err(bad(1));
        } else if !has_data {
            return if header.len == head_len { Ok((head_len as usize, 0)) } else { Err(bad(4)) };
        } else if u32::from(header.data_offset) < head_len {
            return Err(bad(3));
        }
        match header.len.get().checked_sub(u32::from(header.data_offset) + data_digest) {
            None | Some(0) => Err(bad(4)),
            Some(len) if len > most => {
                Err(Fatal(tcp::TOO_MUCH_DATA, 0, "it sent more data at once than it may"))
            }
            Some(len) => Ok((header.data_offset.into(), len)),
        }
    }

    fn greet(&mut self, theirs: Greeting) -> Result<(), Fatal> {
        if theirs.version != 0 {
            return Err(Fatal(
                tcp::UNSUPPORTED_PARAMETER,
                8,
                "it speaks another version of NVMe/TCP",
            ));
        } else if theirs.alignment > 31 {
            return Err(Fatal(tcp::INVALID_FIELD, 10, "it asks for an impossible alignment"));
        }
        let buffers = Slice::anonymous(usize::from(SLOTS) * MAX_TRANSFER as usize);
        self.buffers =
            Some(buffers.or(Err(Fatal(tcp::UNSUPPORTED_PARAMETER, 0, "we are out of memory")))?);
        let mut ours = Greeting::new_zeroed();
        (ours.digests, ours.limit) =
            (theirs.digests & (HEADER_DIGEST | DATA_DIGEST), MAX_TRANSFER.into());
        self.outbox.push(tcp::CONNECTION_RESPONSE, ours.as_bytes(), None, None);
        (self.outbox.digests, self.outbox.alignment) =
            (ours.digests, (usize::from(theirs.alignment) + 1) * 4);
        self.expecting = Expecting::Header;
        Ok(())
    }

    fn buffer(&self, slot: u8, offset: u32, len: u32) -> Slice {
        let start = usize::from(slot) * MAX_TRANSFER as usize + offset as usize;
        self.buffers.as_ref().expect("it has greeted").slice(start, len as usize)
    }

    fn take_command(
        &mut self,
        command: Command,
        inline: u32,
        target: &mut Target,
        port: &mut dyn Port,
    ) -> Result<(), Fatal> {
        let slot = Slot {
            command,
            len: 0,
            received: inline,
            requested: inline,
            is_garbled: false,
            sends_data: false,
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
        match inline {
            0 => self.execute(number, target, port),
            _ => {
                self.expecting =
                    Expecting::Data { slot: number, part: self.buffer(number, 0, inline), done: 0 }
            }
        }
        Ok(())
    }

    fn take_data(&mut self, transfer: Transfer, len: u32) -> Result<(), Fatal> {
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
        let part = self.buffer(number, transfer.offset.get(), len);
        self.expecting = Expecting::Data { slot: number, part, done: 0 };
        Ok(())
    }

    /// Takes a command, and takes it again when the data that this asks for has come.
    fn execute(&mut self, number: u8, target: &mut Target, port: &mut dyn Port) {
        match self.try_to_execute(number, target, port) {
            Ok(Done::Later) => {}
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
        while let Some((id, outcome)) = self
            .queue
            .filter(|it| it.id == 0)
            .and_then(|it| target.controller(Some(it))?.events.next_answer())
        {
            if let Some(number) = target.take_event_slot(self.queue, id) {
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
            let len = Target::data_to_connect(&command)?;
            let Some(data) = self.receive(number, len)? else { return Ok(Done::Later) };
            return Ok(match target.connect(self.id, &self.socket, &command, data.load(0)) {
                Ok(queue) => Done::Result(self.queue.insert(queue).controller.into()),
                Err(refusal) => refusal,
            });
        };
        if queue.id == 0 {
            return target.admin(queue, self.id, number, &command, port);
        }
        let plan = target.plan(queue, &command)?;
        let data = match plan.data_len {
            0 => None,
            len if !plan.takes_data() => Some(self.prepare_to_send(number, len)?),
            len => match self.receive(number, len)? {
                None => return Ok(Done::Later),
                data => data,
            },
        };
        let tag = Tag::Command { connection: self.id, slot: number, id: command.id.get() };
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

    /// Sends what it can. Returns false if the connection is over.
    pub fn publish(&mut self) -> bool {
        if self.is_writable && !self.outbox.is_empty() {
            match self.outbox.send(&self.socket, &mut self.free).map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => self.is_writable = false,
                Err(_) => return false,
            }
        }
        !matches!(self.expecting, Expecting::Nothing)
    }
}

//! One connection: cuts what it receives into PDUs, and checks their headers.
//!
//! Each PDU, and each completion, is one transaction in the stream's records.

mod saved;

use std::io;

use vblk_nvme::Command;
use vblk_nvme::command::nvm;
use vblk_nvme::tcp::{self, DATA_DIGEST, DIGEST_BYTES, Greeting, HEADER_DIGEST, Header, Transfer};
use vblk_os::Slice;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::saved::Progress;
use super::framing::{self, Fatal, MAX_HEAD, digest_of};
use super::slots::{self, MAX_TRANSFER, SLOTS, Slots};
use super::target::Target;
use crate::Port;
use crate::stream::{Layout, MAX_SEGMENTS, Stream};
use crate::writers::{Client, Ticket, Verdict};

/// The most that is pushed to the outbox at once. For each slot that is a request for data, or
/// data with its header and digest, and a response. A greeting and a termination come on top.
const MAX_PUSHES: usize = 4 * SLOTS as usize + 2;
const _: () = assert!(MAX_PUSHES < MAX_SEGMENTS);

pub const LAYOUT: Layout = Layout {
    version: *b"nvme   1",
    record_bytes: size_of::<Progress>() + slots::RECORD_BYTES,
    reply_bytes: MAX_PUSHES * MAX_HEAD,
    buffer_bytes: slots::BUFFER_BYTES,
};

/// The most PDUs, or reads from the socket, in a turn.
const BATCH: usize = 64;
const DIGESTS: u8 = HEADER_DIGEST | DATA_DIGEST;
const MAX_ALIGNMENT: u8 = 31;
/// What precedes a PDU's data is measured in one byte.
const HEAD_ROOM: usize = 256;

enum Expecting {
    Greeting,
    Header,
    /// A PDU's data, for this part of the slot's buffer, and its digest.
    Data {
        slot: u8,
        part: Slice,
    },
    Nothing,
}

pub struct Connection {
    id: usize,
    pub slots: Slots,
    expecting: Expecting,
    /// What the records say of `expecting` and of the framing.
    saved: Progress,
    /// Nothing has been made of the bytes in the inbox for want of more.
    is_starved: bool,
    /// The next command is its first write, which waits for those of the disk's last writer.
    awaits_disk: bool,
}

impl Connection {
    /// Goes on from where the stream's records are, and gives `target` the controller of an admin
    /// queue. Hangs up if the records make no sense.
    pub fn open(
        mut stream: Stream,
        ticket: Option<Ticket>,
        id: usize,
        target: &mut Target,
        port: &dyn Port,
    ) -> io::Result<Self> {
        stream.inbox.set_header_len(size_of::<Header>() + size_of::<Command>());
        let saved: Progress = stream.records.load(0);
        let records = stream.records.from(size_of::<Progress>());
        let mut slots = Slots::open(stream, records, ticket, id, port)?;
        let expecting = saved.framing().and_then(|framing| {
            slots.framing = framing;
            let expecting = saved.expecting(&slots)?;
            slots.restore_session(target).map(|()| expecting)
        });
        let expecting = expecting.inspect_err(|_| slots.stream.hang_up(port))?;
        let closed = slots.stream.inbox.is_closing();
        let mut connection =
            Self { id, slots, expecting, saved, is_starved: false, awaits_disk: false };
        connection.event(closed, target);
        Ok(connection)
    }

    pub fn event(&mut self, closed: bool, target: &mut Target) {
        self.slots.stream.event(closed);
        // What a host that has left sent last must not land on what it sends next.
        if closed {
            target.doomed.push(self.id);
        }
    }

    /// Until a connection that has ended is forgotten, its writes are not yet orphans to wait for.
    fn is_held(&self, target: &Target) -> bool {
        self.slots.queue.is_some_and(|queue| queue.id > 0)
            && !(target.namespace.takes_commands() && target.doomed.is_empty())
    }

    fn may_receive(&self, target: &Target) -> bool {
        let must_wait =
            self.awaits_disk && self.slots.ticket.as_ref().is_some_and(Ticket::must_wait);
        !self.is_held(target)
            && !must_wait
            && !matches!(self.expecting, Expecting::Nothing)
            && (!self.is_starved || self.slots.stream.inbox.is_readable())
    }

    fn may_resume(&self, target: &Target) -> bool {
        self.slots.can_resume() && !self.is_held(target)
    }

    pub fn has_work(&self, target: &Target) -> bool {
        self.may_receive(target) || self.may_resume(target) || self.slots.stream.outbox.has_work()
    }

    /// Returns whether there was work.
    pub fn poll(&mut self, target: &mut Target, port: &mut dyn Port) -> bool {
        for round in 0..BATCH {
            if self.may_resume(target) {
                self.slots.resume(target, port);
                self.commit();
                continue;
            }
            if !self.may_receive(target) || target.doomed.contains(&self.id) {
                return round > 0;
            }
            if self.is_starved {
                self.read();
            }
            let parsed = self.parse(target, port);
            match parsed.and_then(|progress| self.join(target, port).map(|()| progress)) {
                Ok(progress) => self.is_starved = !progress,
                Err(fatal) => self.terminate(&fatal, target),
            }
            self.commit();
            if self.is_starved && self.slots.stream.inbox.has_ended() {
                target.doomed.push(self.id);
            }
        }
        true
    }

    #[inline]
    fn commit(&mut self) {
        let progress = Progress::of(&self.expecting, self.slots.framing);
        if std::mem::replace(&mut self.saved, progress) != progress {
            self.slots.stream.records.store(0, &progress);
        }
        self.slots.stream.records.commit();
    }

    #[cold]
    fn terminate(&mut self, &Fatal(status, information, why): &Fatal, target: &mut Target) {
        target.warnings.warn(format_args!("dropped a client: {why}"));
        let Stream { inbox, outbox, .. } = &mut self.slots.stream;
        // The host's own termination gets no answer.
        if let culprit @ [kind, _, len, ..] = inbox.peek(&mut [0; HEAD_ROOM])
            && *kind != tcp::HOST_TERMINATES
        {
            let len = culprit.len().min(usize::from(*len).max(size_of::<Header>()));
            framing::push_termination(outbox, status, information, &culprit[..len]);
        }
        self.slots.framing.is_terminated = true;
        self.expecting = Expecting::Nothing;
    }

    /// Makes it one of the disk's clients, once it has said which host it is.
    fn join(&mut self, target: &mut Target, port: &dyn Port) -> Result<(), Fatal> {
        if self.slots.ticket.is_none()
            && let Some(named) = target.host(self.slots.queue)
        {
            let Stream { key, socket, client, .. } = &mut self.slots.stream;
            if let Client::Tcp { host, .. } = client {
                *host = Some(named);
            }
            let ticket = port.join(*key, client.clone(), super::PROTOCOL, socket);
            let no_handle = Fatal(tcp::UNSUPPORTED_PARAMETER, 0, "we are out of handles");
            self.slots.ticket = Some(ticket.or(Err(no_handle))?);
        }
        Ok(())
    }

    /// Claims the disk for a command that writes. Returns false if the command has to wait.
    #[inline]
    fn claim_for(&mut self, command: &Command, target: &mut Target) -> bool {
        let writes =
            matches!(command.opcode, nvm::WRITE | nvm::WRITE_ZEROES | nvm::DATASET_MANAGEMENT)
                && self.slots.queue.is_some_and(|queue| queue.id > 0);
        let verdict = self.slots.ticket.as_ref().filter(|_| writes).map(Ticket::claim);
        if let Some(Verdict::Refused(why)) = &verdict {
            let client = &self.slots.stream.client;
            target.warnings.warn(format_args!("refused a write by {client}: {why}"));
        }
        self.awaits_disk = matches!(verdict, Some(Verdict::Wait));
        !self.awaits_disk
    }

    fn read(&mut self) {
        match &self.expecting {
            Expecting::Data { part, .. } => self.slots.stream.read(std::slice::from_ref(part)),
            _ => self.slots.stream.read(&[]),
        }
    }

    /// Returns whether it got any further.
    fn parse(&mut self, target: &mut Target, port: &mut dyn Port) -> Result<bool, Fatal> {
        let has_taken_head =
            !matches!(self.expecting, Expecting::Data { .. }) && self.take_head(target, port)?;
        Ok(self.take_data(target, port) || has_taken_head)
    }

    /// Takes what has come of a PDU's data, if any is expected. Returns whether it is whole.
    fn take_data(&mut self, target: &mut Target, port: &mut dyn Port) -> bool {
        let Expecting::Data { slot, part } = &self.expecting else { return false };
        let has_digest = self.slots.framing.digests & DATA_DIGEST != 0;
        let inbox = &mut self.slots.stream.inbox;
        if !inbox.take_payload(std::slice::from_ref(part))
            || (has_digest && inbox.len() < DIGEST_BYTES)
        {
            return false;
        }
        let mut is_garbled = false;
        if has_digest {
            is_garbled = inbox.peek(&mut [0; DIGEST_BYTES]) != digest_of(part).to_le_bytes();
            inbox.consume(DIGEST_BYTES, 0);
        }
        self.slots.has_received(*slot, is_garbled, target, port);
        self.expecting = Expecting::Header;
        true
    }

    /// Takes all that precedes the next PDU's data. Returns false if some has yet to come.
    fn take_head(&mut self, target: &mut Target, port: &mut dyn Port) -> Result<bool, Fatal> {
        let inbox = &self.slots.stream.inbox;
        let Ok(header) = Header::read_from_bytes(inbox.peek(&mut [0; size_of::<Header>()])) else {
            return Ok(false);
        };
        let (head_len, data_len) =
            self.slots.framing.check(header, matches!(self.expecting, Expecting::Greeting))?;
        if inbox.len() < head_len {
            return Ok(false);
        }
        let mut head = [0; HEAD_ROOM];
        let head = inbox.peek(&mut head[..head_len]);
        let (covered, digest) = head.split_at(header.header_len.into());
        if header.flags & HEADER_DIGEST != 0
            && digest[..DIGEST_BYTES] != crc32c::crc32c(covered).to_le_bytes()
        {
            let given = u32::read_from_prefix(digest).map_or(0, |(given, _)| u32::from_le(given));
            return Err(Fatal(tcp::BAD_HEADER_DIGEST, given, "a header's digest is wrong"));
        }
        let rest = &covered[size_of::<Header>()..];
        let malformed = || Fatal(tcp::INVALID_FIELD, 2, "a header is malformed");
        let room = match header.kind {
            tcp::CONNECTION_REQUEST => {
                self.greet(Greeting::read_from_bytes(rest).map_err(|_| malformed())?)?;
                None
            }
            tcp::COMMAND => {
                let command = Command::read_from_bytes(rest).map_err(|_| malformed())?;
                if !self.claim_for(&command, target) {
                    return Ok(true);
                }
                self.slots.take_command(command, data_len, target, port)?
            }
            _ => {
                let transfer = Transfer::read_from_bytes(rest).map_err(|_| malformed())?;
                Some(self.slots.take_data(transfer, data_len)?)
            }
        };
        self.expecting =
            room.map_or(Expecting::Header, |(slot, part)| Expecting::Data { slot, part });
        self.slots.stream.inbox.consume(head_len, data_len.into());
        Ok(true)
    }

    fn greet(&mut self, theirs: Greeting) -> Result<(), Fatal> {
        if theirs.version != 0 {
            return Err(Fatal(
                tcp::UNSUPPORTED_PARAMETER,
                8,
                "it speaks another version of NVMe/TCP",
            ));
        } else if theirs.alignment > MAX_ALIGNMENT {
            return Err(Fatal(tcp::INVALID_FIELD, 10, "it asks for an impossible alignment"));
        }
        let mut ours = Greeting::new_zeroed();
        ours.digests = theirs.digests & DIGESTS;
        ours.limit = MAX_TRANSFER.into();
        self.slots.push(tcp::CONNECTION_RESPONSE, ours.as_bytes(), None, None);
        self.slots.framing.digests = ours.digests;
        self.slots.framing.alignment = theirs.alignment;
        Ok(())
    }

    /// Sends what it can. Returns false if the connection is over.
    pub fn publish(&mut self) -> bool {
        if self.slots.stream.outbox.has_work() {
            self.slots.send();
        }
        !self.slots.stream.outbox.has_ended() && !matches!(self.expecting, Expecting::Nothing)
    }
}

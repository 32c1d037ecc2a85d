//! One connection: cuts what it receives into PDUs, and checks their headers.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::Instant;

use vblk_nvme::Command;
use vblk_nvme::command::nvm;
use vblk_nvme::tcp::{self, DATA_DIGEST, DIGEST_BYTES, Greeting, HEADER_DIGEST, Header, Transfer};
use vblk_os::Slice;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::outbox::{Fatal, digest_of};
use super::slots::{INLINE, MAX_TRANSFER, Slots};
use super::target::Target;
use crate::Port;
use crate::inbox::Inbox;
use crate::writers::{Client, Ticket, Verdict};

/// The most PDUs, or reads from the socket, in a turn.
const BATCH: usize = 64;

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
    pub slots: Slots,
    expecting: Expecting,
    inbox: Inbox,
    /// Nothing has been made of the bytes in the inbox for want of more.
    is_starved: bool,
    is_writable: bool,
    client: Client,
    /// The next command is its first write, which waits for those of the disk's last writer.
    awaits_disk: bool,
}

impl Connection {
    pub fn new(socket: OwnedFd, client: Client, id: usize) -> Self {
        Self {
            slots: Slots::new(id, &socket),
            socket,
            id,
            since: Instant::now(),
            expecting: Expecting::Greeting,
            inbox: Inbox::new(size_of::<Header>() + size_of::<Command>()),
            is_starved: true,
            is_writable: true,
            client,
            awaits_disk: false,
        }
    }

    pub fn event(&mut self, closed: bool, target: &mut Target) {
        self.inbox.event(closed);
        self.is_writable = true;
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
            && (!self.is_starved || self.inbox.is_readable())
    }

    fn may_resume(&self, target: &Target) -> bool {
        self.slots.resumable().is_some() && !self.is_held(target)
    }

    pub fn has_work(&self, target: &Target) -> bool {
        self.may_receive(target)
            || self.may_resume(target)
            || (self.is_writable && !self.slots.outbox.is_empty())
    }

    /// Returns whether there was work.
    pub fn poll(&mut self, target: &mut Target, port: &mut dyn Port) -> bool {
        for round in 0..BATCH {
            if self.may_resume(target) {
                self.slots.resume(target, port);
                continue;
            }
            if !self.may_receive(target) || target.doomed.contains(&self.id) {
                return round > 0;
            }
            if self.is_starved {
                self.read();
            }
            match self
                .parse(target, port)
                .and_then(|progress| self.join(target, port).map(|()| progress))
            {
                Ok(progress) => self.is_starved = !progress,
                Err(Fatal(status, information, why)) => {
                    target.warnings.warn(format_args!("dropped a client: {why}"));
                    // The host's own termination gets no answer.
                    if let culprit @ [kind, _, len, ..] = self.inbox.bytes()
                        && *kind != tcp::HOST_TERMINATES
                    {
                        let len = culprit.len().min(usize::from(*len).max(size_of::<Header>()));
                        self.slots.outbox.terminate(status, information, &culprit[..len]);
                    }
                    self.expecting = Expecting::Nothing;
                }
            }
            if self.is_starved && self.inbox.has_ended() {
                target.doomed.push(self.id);
            }
        }
        true
    }

    /// Makes it one of the disk's clients, once it has said which host it is.
    fn join(&mut self, target: &mut Target, port: &dyn Port) -> Result<(), Fatal> {
        if self.slots.ticket.is_none()
            && let Some(named) = target.host(self.slots.queue)
        {
            if let Client::Tcp { host, .. } = &mut self.client {
                *host = Some(named);
            }
            let ticket =
                port.writers(None).join(self.client.clone(), super::PROTOCOL, Some(&self.socket));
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
            target.warnings.warn(format_args!("refused a write by {}: {why}", self.client));
        }
        self.awaits_disk = matches!(verdict, Some(Verdict::Wait));
        !self.awaits_disk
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
            let digest_len =
                if self.slots.outbox.digests & DATA_DIGEST == 0 { 0 } else { DIGEST_BYTES };
            let Some(digest) = self.inbox.bytes().get(..digest_len).filter(|_| *done == part.len())
            else {
                return Ok(false);
            };
            let is_garbled = !digest.is_empty() && digest != digest_of(part).to_le_bytes();
            self.slots.has_received(*slot, is_garbled, target, port);
            self.inbox.consume(digest_len);
            self.expecting = Expecting::Header;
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
            room.map_or(Expecting::Header, |(slot, part)| Expecting::Data { slot, part, done: 0 });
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
            .map(|it| if self.slots.outbox.digests & it == 0 { 0 } else { 4 });
        let head_len = u32::from(header.header_len) + header_digest;
        let has_data = header.len > head_len;
        let digests = self.slots.outbox.digests
            & if has_data { HEADER_DIGEST | DATA_DIGEST } else { HEADER_DIGEST };
        if header.flags & HEADER_DIGEST != digests & HEADER_DIGEST
            || (has_data && header.flags & DATA_DIGEST != digests & DATA_DIGEST)
        {
            return Err(bad(1));
        } else if !has_data {
            return if header.len == head_len { Ok((head_len as usize, 0)) } else { Err(bad(4)) };
        } else if most == 0 {
            return Err(bad(4));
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
        self.slots.allocate()?;
        let mut ours = Greeting::new_zeroed();
        (ours.digests, ours.limit) =
            (theirs.digests & (HEADER_DIGEST | DATA_DIGEST), MAX_TRANSFER.into());
        self.slots.outbox.push(tcp::CONNECTION_RESPONSE, ours.as_bytes(), None, None);
        (self.slots.outbox.digests, self.slots.outbox.alignment) =
            (ours.digests, (usize::from(theirs.alignment) + 1) * 4);
        Ok(())
    }

    /// Sends what it can. Returns false if the connection is over.
    pub fn publish(&mut self) -> bool {
        if self.is_writable && !self.slots.outbox.is_empty() {
            match self.slots.send(&self.socket).map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => self.is_writable = false,
                Err(_) => return false,
            }
        }
        !matches!(self.expecting, Expecting::Nothing)
    }
}

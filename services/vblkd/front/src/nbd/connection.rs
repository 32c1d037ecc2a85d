//! One client's connection, from the greeting to the last reply.
//!
//! Its two directions end separately. Whole requests that a client sent before it left are still
//! carried out, and those that it sent before `NBD_CMD_DISC` are still answered.

use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::net::{Shutdown, shutdown};
use vblk_ring::Status;

use super::command::{self, Failure};
use super::handshake::{Handshake, Next, Terms};
use super::jobs::Jobs;
use super::wire::{self, Header, Violation};
use super::{Export, PROTOCOL, token};
use crate::inbox::Inbox;
use crate::writers::{Client, Ticket, Verdict};
use crate::{Port, Request};

// What one connection may do in a turn.
const STEPS: usize = 128;
const READS: usize = 4;
const SENDS: usize = 4;

enum Input {
    Handshake(Handshake),
    /// Negotiated, but behind the writes of a client that has left.
    Held,
    Header,
    /// The next request is its first write, which waits for those of the disk's last writer.
    AwaitsDisk,
    /// The payload of a write. That of a refused one is dropped.
    Payload {
        job: usize,
        received: usize,
        request: Result<Request, Failure>,
    },
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    Writable,
    Full,
    Ended,
}

enum Step {
    Taken,
    NeedsBytes,
    /// Waits for a reply to be sent, or to be admitted.
    Blocked,
}

pub struct Connection {
    pub socket: OwnedFd,
    /// Its place among the connections, which its tokens name.
    id: usize,
    /// Connections that came later have higher ones.
    pub serial: u64,
    input: Input,
    output: Output,
    inbox: Inbox,
    jobs: Jobs,
    /// Set once the client has finished the handshake.
    terms: Option<Terms>,
    client: Client,
    /// Set once it has been admitted.
    ticket: Option<Ticket>,
    writes_in_flight: usize,
    /// Something has changed since input last came to a halt.
    stirred: bool,
}

impl Connection {
    pub fn new(socket: OwnedFd, client: Client, id: usize, serial: u64) -> Self {
        let mut jobs = Jobs::default();
        if let Some(job) = jobs.begin(Header::default(), 0) {
            Handshake::greet(&mut jobs.get(job).reply);
            jobs.queue_reply(job);
        }
        Self {
            socket,
            id,
            serial,
            input: Input::Handshake(Handshake::default()),
            output: Output::Writable,
            inbox: Inbox::new(wire::header_len(false)),
            jobs,
            terms: None,
            client,
            ticket: None,
            writes_in_flight: 0,
            stirred: false,
        }
    }

    pub fn event(&mut self, closed: bool) {
        self.inbox.event(closed);
        if self.output == Output::Full {
            self.output = Output::Writable;
        }
        self.stirred = true;
    }

    pub fn is_negotiated(&self) -> bool {
        self.terms.is_some()
    }

    pub fn is_held(&self) -> bool {
        matches!(self.input, Input::Held)
    }

    pub fn admit(&mut self, export: &mut Export, port: &dyn Port) {
        self.input = Input::Header;
        self.stirred = true;
        match port.writers(None).join(self.client.clone(), PROTOCOL, Some(&self.socket)) {
            Ok(ticket) => self.ticket = Some(ticket),
            Err(error) => self.drop_client(&Violation::NoHandle(error), export),
        }
    }

    pub fn hang_up_if_evicted(&mut self, export: &mut Export) {
        if self.ticket.as_ref().is_some_and(Ticket::is_evicted) && !self.has_ended() {
            self.drop_client(&Violation::Evicted, export);
        }
    }

    fn drop_client(&mut self, violation: &Violation, export: &mut Export) {
        export.warnings.warn(format_args!("dropped a client: {violation}"));
        self.end_input();
        self.output = Output::Ended;
        let _ = shutdown(&self.socket, Shutdown::Both);
    }

    /// Whether it has been waiting for the disk, and may ask again.
    fn may_go_on(&self) -> bool {
        matches!(self.input, Input::AwaitsDisk)
            && !self.ticket.as_ref().is_some_and(Ticket::must_wait)
    }

    /// Whether it has sent its last request.
    pub fn has_ended(&self) -> bool {
        matches!(self.input, Input::Ended)
    }

    /// Whether the client has left, and writes of its may be yet to land. One that has closed only
    /// its sending side and is not reading has not left, and must not stop others.
    pub fn has_orphaned_writes(&self) -> bool {
        if matches!(self.input, Input::Ended) {
            return self.writes_in_flight > 0;
        }
        let may_submit = self.is_negotiated() && self.output != Output::Full;
        self.inbox.is_closing() && (self.writes_in_flight > 0 || may_submit)
    }

    pub fn has_work(&self) -> bool {
        self.stirred || self.may_go_on() || (self.jobs.has_replies() && self.output != Output::Full)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.input, Input::Ended) && self.jobs.is_empty()
    }

    /// Takes a bounded batch of input. Returns whether there was any reason to look.
    pub fn poll(&mut self, export: &mut Export, port: &mut dyn Port) -> bool {
        if self.may_go_on() {
            self.input = Input::Header;
        } else if !self.stirred {
            return false;
        }
        self.stirred = true;
        let mut reads = 0;
        for _ in 0..STEPS {
            match self.step(export, port) {
                Ok(Step::Taken) => continue,
                Ok(Step::NeedsBytes) if self.inbox.is_readable() => {
                    if reads == READS {
                        break;
                    }
                    reads += 1;
                    self.read();
                    continue;
                }
                Ok(Step::NeedsBytes) if self.inbox.has_ended() => self.end_input(),
                Ok(Step::NeedsBytes | Step::Blocked) => {}
                Err(violation) => self.drop_client(&violation, export),
            }
            self.stirred = false;
            break;
        }
        true
    }

    fn read(&mut self) {
        if let Input::Payload { job, received, request: Ok(_) } = &mut self.input {
            *received += self.inbox.read(&self.socket, &self.jobs.get(*job).payload, *received);
        } else {
            self.inbox.read(&self.socket, &[], 0);
        }
    }

    fn end_input(&mut self) {
        if let Input::Payload { job, .. } = self.input {
            self.jobs.end(job);
        }
        self.input = Input::Ended;
        self.ticket.iter().for_each(Ticket::hang_up);
    }

    fn step(&mut self, export: &mut Export, port: &mut dyn Port) -> Result<Step, Violation> {
        match &mut self.input {
            Input::Handshake(_) => self.negotiate(export),
            Input::Held | Input::AwaitsDisk | Input::Ended => Ok(Step::Blocked),
            Input::Header => self.take_header(export, port),
            Input::Payload { job, received, request } => {
                let (id, request, job) = (*job, *request, self.jobs.get(*job));
                let missing =
                    usize::try_from(job.header.len.get()).unwrap_or(usize::MAX) - *received;
                let len = missing.min(self.inbox.bytes().len());
                if request.is_ok() {
                    job.fill(*received, &self.inbox.bytes()[..len]);
                }
                self.inbox.consume(len);
                *received += len;
                if len < missing {
                    return Ok(Step::NeedsBytes);
                }
                self.input = Input::Header;
                self.start(id, request, export, port);
                Ok(Step::Taken)
            }
        }
    }

    fn negotiate(&mut self, export: &mut Export) -> Result<Step, Violation> {
        let Input::Handshake(handshake) = &mut self.input else { return Ok(Step::Blocked) };
        let Some(job) = self.jobs.begin(Header::default(), 0) else {
            return Ok(Step::Blocked);
        };
        let reply = &mut self.jobs.get(job).reply;
        let result = handshake.step(self.inbox.bytes(), reply, &export.disk, export.has_room());
        if reply.is_empty() {
            self.jobs.end(job);
        } else {
            self.jobs.queue_reply(job);
        }
        let Some((len, next)) = result? else { return Ok(Step::NeedsBytes) };
        self.inbox.consume(len);
        match next {
            Next::Negotiate => {}
            Next::Abort => self.input = Input::Ended,
            Next::Transmit(terms) => {
                self.jobs.allocate_buffers().map_err(Violation::NoMemory)?;
                (self.input, self.terms) = (Input::Held, Some(terms));
                self.inbox.set_header_len(wire::header_len(terms.extended));
                export.negotiated += 1;
            }
        }
        Ok(Step::Taken)
    }

    fn take_header(&mut self, export: &mut Export, port: &mut dyn Port) -> Result<Step, Violation> {
        let terms = self.terms.unwrap_or_default();
        let Some(header) = wire::parse_header(self.inbox.bytes(), terms.extended)? else {
            return Ok(Step::NeedsBytes);
        };
        if header.command == wire::command::DISC {
            self.end_input();
            return Ok(Step::Blocked);
        }
        let mut request = command::decode(&header, terms, &export.disk);
        let writes = request.is_ok_and(|request| request.op.writes());
        match self.ticket.as_ref().filter(|_| writes).map(Ticket::claim) {
            None | Some(Verdict::Granted) => {}
            Some(Verdict::Wait) => {
                self.input = Input::AwaitsDisk;
                return Ok(Step::Blocked);
            }
            Some(Verdict::Refused(why)) => {
                export.warnings.warn(format_args!("refused a write by {}: {why}", self.client));
                request = Err(command::IN_USE);
            }
        }
        let len = request.ok().filter(|it| it.op.has_data()).map_or(0, |it| it.len);
        let len = len.try_into().expect("at most the largest payload");
        let Some(job) = self.jobs.begin(header, len) else { return Ok(Step::Blocked) };
        self.inbox.consume(wire::header_len(terms.extended));
        if command::payload_len(&header, terms) > 0 {
            self.input = Input::Payload { job, received: 0, request };
        } else {
            self.start(job, request, export, port);
        }
        Ok(Step::Taken)
    }

    fn start(
        &mut self,
        job: usize,
        request: Result<Request, Failure>,
        export: &mut Export,
        port: &mut dyn Port,
    ) {
        match request {
            Ok(request) => {
                self.writes_in_flight += usize::from(request.op.writes());
                export.data.extend_from_slice(&self.jobs.get(job).payload);
                port.submit(Request { token: token(self.id, job), ..request }, &mut export.data);
            }
            Err(failure) => {
                if ![command::NOT_FAST, command::IN_USE].contains(&failure) {
                    export.warnings.warn(format_args!("refused a request: {}", failure.message));
                }
                self.reply(job, Err(failure));
            }
        }
    }

    pub fn complete(&mut self, job: usize, status: Status, holes: &[Range<u64>]) {
        use wire::command::{TRIM, WRITE, WRITE_ZEROES};
        if matches!(self.jobs.get(job).header.command.get(), WRITE | TRIM | WRITE_ZEROES) {
            self.writes_in_flight -= 1;
        }
        self.reply(job, command::outcome(status).map(|()| holes));
    }

    fn reply(&mut self, id: usize, result: Result<&[Range<u64>], Failure>) {
        let job = self.jobs.get(id);
        command::encode_reply(&job.header, self.terms.unwrap_or_default(), result, &mut job.reply);
        if result.is_err() || job.header.command != wire::command::READ {
            self.jobs.free_payload(id);
            self.stirred |= self.has_backlog();
        }
        self.jobs.queue_reply(id);
    }

    /// Whether input may be waiting for a job or for buffers.
    fn has_backlog(&self) -> bool {
        !self.inbox.bytes().is_empty() || !self.is_negotiated()
    }

    pub fn publish(&mut self) {
        self.send();
        // A client that has left keeps nobody waiting merely by not reading its replies.
        if (self.has_ended() || self.inbox.is_closing())
            && !self.has_orphaned_writes()
            && !matches!(self.input, Input::Payload { .. })
            && let Some(ticket) = self.ticket.as_ref().filter(|it| it.has_left())
        {
            ticket.release();
        }
    }

    fn send(&mut self) {
        for _ in 0..SENDS {
            if !self.jobs.has_replies() || self.output == Output::Full {
                break;
            }
            self.stirred |= self.has_backlog();
            if self.output == Output::Ended {
                return self.jobs.discard_replies();
            }
            match self.jobs.send(&self.socket).map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => self.output = Output::Full,
                Err(_) => self.output = Output::Ended,
            }
        }
    }
}

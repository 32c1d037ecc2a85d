//! One client's connection, from the greeting to the last reply.
//!
//! Its two directions end separately. Whole requests that a client sent before it left are still
//! carried out, and those that it sent before `NBD_CMD_DISC` are still answered.
//!
//! Each step of input, and each completion, is one transaction in the stream's records.

mod progress;
mod requests;

use std::io;

use self::progress::{Phase, Progress};
use super::command::MAX_REPLY;
use super::handshake::{self, Handshake, Next};
use super::jobs::{self, Jobs, MAX_JOBS};
use super::wire::{self, Header, Violation};
use super::{Export, PROTOCOL};
use crate::Port;
use crate::stream::{Damaged, Layout, Stream};
use crate::writers::Ticket;

pub const LAYOUT: Layout = Layout {
    version: *b"nbd    1",
    record_bytes: progress::RECORD_BYTES + jobs::RECORD_BYTES,
    reply_bytes: MAX_JOBS * MAX_REPLY,
    buffer_bytes: jobs::BUFFER_BYTES,
};

// What one connection may do in a turn.
const STEPS: usize = 128;
const READS: usize = 4;
const SENDS: usize = 4;

enum Step {
    Taken,
    NeedsBytes,
    /// Waits for a reply to be sent, for the disk, or to be admitted.
    Blocked,
}

pub struct Connection {
    pub stream: Stream,
    /// Its place among the connections, which its tokens name.
    id: usize,
    progress: Progress,
    jobs: Jobs,
    /// The jobs that the last router left unanswered. They go ahead of new input.
    inherited: Vec<usize>,
    /// What becomes of the write whose payload is coming, once that has been decided.
    pending: Option<requests::Decision>,
    /// Set once it has been admitted.
    ticket: Option<Ticket>,
    /// The next request is its first write, which waits for those of the disk's last writer.
    awaits_disk: bool,
    writes_in_flight: usize,
    /// Something has changed since input last came to a halt.
    stirred: bool,
    /// Where a reply is put together.
    reply: Vec<u8>,
}

impl Connection {
    /// Goes on from where the stream's records are. Hangs up if they make no sense.
    pub fn open(
        mut stream: Stream,
        ticket: Option<Ticket>,
        id: usize,
        port: &dyn Port,
    ) -> io::Result<Self> {
        let (progress, mut jobs, inherited) =
            Self::restore(&stream, ticket.is_some()).inspect_err(|_| stream.hang_up(port))?;
        jobs.end_answered(&mut stream.outbox);
        stream.inbox.set_header_len(wire::header_len(progress.handshake.terms.extended));
        ticket.iter().filter(|_| progress.has_ended).for_each(Ticket::hang_up);
        Ok(Self {
            stream,
            id,
            progress,
            jobs,
            inherited,
            pending: None,
            ticket,
            awaits_disk: false,
            writes_in_flight: 0,
            stirred: true,
            reply: Vec::new(),
        })
    }

    fn restore(
        stream: &Stream,
        is_admitted: bool,
    ) -> Result<(Progress, Jobs, Vec<usize>), Damaged> {
        let progress = Progress::load(&stream.records)?;
        let records = stream.records.from(progress::RECORD_BYTES);
        let (jobs, unanswered) =
            Jobs::open(records, stream.buffers.clone(), stream.outbox.answered())?;
        let is_sound = (is_admitted || unanswered.is_empty())
            && progress.receiving.is_none_or(|job| unanswered.contains(&job));
        if is_sound { Ok((progress, jobs, unanswered)) } else { Err(Damaged("requests")) }
    }

    fn save_progress(&self) {
        self.progress.store(&self.stream.records);
    }

    pub fn event(&mut self, closed: bool) {
        self.stream.event(closed);
        self.stirred = true;
    }

    pub fn is_negotiated(&self) -> bool {
        self.progress.phase == Phase::Transmission
    }

    /// Whether it has negotiated, and is behind the writes of a client that has left.
    pub fn is_held(&self) -> bool {
        self.is_negotiated() && self.ticket.is_none() && !self.has_ended()
    }

    pub fn admit(&mut self, export: &mut Export, port: &dyn Port) {
        self.stirred = true;
        let Stream { key, client, socket, .. } = &self.stream;
        match port.join(*key, client.clone(), PROTOCOL, socket) {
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
        // The greeting tells a client of another protocol what it has reached.
        self.stream.send();
        self.stream.shut_down();
    }

    /// Whether it has been waiting for the disk, and may ask again.
    fn may_go_on(&self) -> bool {
        self.awaits_disk && !self.ticket.as_ref().is_some_and(Ticket::must_wait)
    }

    /// Whether it has sent its last request.
    pub fn has_ended(&self) -> bool {
        self.progress.has_ended
    }

    /// Whether the client has left, and writes of its may be yet to land. One that has closed only
    /// its sending side and is not reading has not left, and must not stop others.
    pub fn has_orphaned_writes(&self) -> bool {
        let has_writes = self.writes_in_flight > 0 || !self.inherited.is_empty();
        if self.has_ended() {
            return has_writes;
        }
        let may_submit = self.is_negotiated() && !self.stream.outbox.is_full();
        self.stream.inbox.is_closing() && (has_writes || may_submit)
    }

    pub fn has_work(&self) -> bool {
        self.stirred || self.may_go_on() || self.stream.outbox.has_work()
    }

    pub fn is_finished(&self) -> bool {
        self.has_ended() && self.jobs.is_empty()
    }

    /// Takes a bounded batch of input. Returns whether there was any reason to look.
    pub fn poll(&mut self, export: &mut Export, port: &mut dyn Port) -> bool {
        if self.may_go_on() {
            self.awaits_disk = false;
        } else if !self.stirred {
            return false;
        }
        self.stirred = true;
        let mut reads = 0;
        for _ in 0..STEPS {
            let step = self.step(export, port);
            self.stream.records.commit();
            match step {
                Ok(Step::Taken) => continue,
                Ok(Step::NeedsBytes) if self.stream.inbox.is_readable() => {
                    if reads == READS {
                        break;
                    }
                    reads += 1;
                    let payload = self.progress.receiving.map(|job| &self.jobs.get(job).payload);
                    self.stream.read(payload.map_or(&[], Vec::as_slice));
                    continue;
                }
                Ok(Step::NeedsBytes) if self.stream.inbox.has_ended() => self.end_input(),
                Ok(Step::NeedsBytes | Step::Blocked) => {}
                Err(violation) => self.drop_client(&violation, export),
            }
            self.stirred = false;
            break;
        }
        true
    }

    fn end_input(&mut self) {
        if let Some(job) = self.progress.receiving.take() {
            self.inherited.retain(|other| *other != job);
            self.jobs.end(job);
        }
        self.progress.has_ended = true;
        self.save_progress();
        self.stream.records.commit();
        self.ticket.iter().for_each(Ticket::hang_up);
    }

    fn step(&mut self, export: &mut Export, port: &mut dyn Port) -> Result<Step, Violation> {
        if self.awaits_disk || self.is_held() {
            Ok(Step::Blocked)
        } else if let Some(&job) = self.inherited.last() {
            Ok(self.take_inherited(job, export, port))
        } else if self.has_ended() {
            Ok(Step::Blocked)
        } else if !self.is_negotiated() {
            self.negotiate(export)
        } else if let Some(job) = self.progress.receiving {
            Ok(self.take_payload(job, export, port))
        } else {
            self.take_header(export, port)
        }
    }

    /// Greets the client, or answers its next message.
    #[cold]
    fn negotiate(&mut self, export: &mut Export) -> Result<Step, Violation> {
        let Some(job) = self.jobs.begin(Header::default(), 0) else {
            return Ok(Step::Blocked);
        };
        let inbox = &mut self.stream.inbox;
        self.reply.clear();
        let result = if self.progress.phase == Phase::Greeting {
            Handshake::greet(&mut self.reply);
            Ok(Some((0, Next::Negotiate)))
        } else {
            let mut input = vec![0; inbox.len().min(handshake::MAX_MESSAGE)];
            let input = inbox.peek(&mut input);
            self.progress.handshake.step(input, &mut self.reply, &export.disk, export.has_room())
        };
        if self.reply.is_empty() {
            self.jobs.end(job);
        } else {
            self.stream.outbox.push_bytes(&self.reply);
            self.stream.outbox.finish_message(Some(job));
        }
        let Some((len, next)) = result? else { return Ok(Step::NeedsBytes) };
        inbox.consume(len, 0);
        match next {
            Next::Negotiate => self.progress.phase = Phase::Handshake,
            Next::Abort => self.progress.has_ended = true,
            Next::Transmit => {
                self.progress.phase = Phase::Transmission;
                inbox.set_header_len(wire::header_len(self.progress.handshake.terms.extended));
                export.negotiated += 1;
            }
        }
        self.save_progress();
        Ok(Step::Taken)
    }

    /// Whether input may be waiting for a job or for buffers.
    fn has_backlog(&self) -> bool {
        !self.stream.inbox.is_empty() || !self.is_negotiated()
    }

    pub fn publish(&mut self) {
        for _ in 0..SENDS {
            if !self.stream.outbox.has_work() {
                break;
            }
            self.stirred |= self.has_backlog();
            self.stream.send();
            self.jobs.end_answered(&mut self.stream.outbox);
        }
        // A client that has left keeps nobody waiting merely by not reading its replies.
        if (self.has_ended() || self.stream.inbox.is_closing())
            && !self.has_orphaned_writes()
            && self.progress.receiving.is_none()
            && let Some(ticket) = self.ticket.as_ref().filter(|it| it.has_left())
        {
            ticket.release();
        }
    }

    pub fn release_memory_if_quiet(&mut self) {
        self.stream.release_memory_if_quiet(self.jobs.is_empty());
    }
}

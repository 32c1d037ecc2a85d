//! The life of one request: its header, its payload, the router, and its reply.

use std::ops::Range;

use vblk_ring::Status;

use super::{Connection, Step};
use crate::nbd::command::{self, Failure};
use crate::nbd::wire::{self, Header, Violation};
use crate::nbd::{Export, token};
use crate::writers::{Ticket, Verdict};
use crate::{Port, Request};

/// What to ask of the router, or the error to answer with.
pub type Decision = Result<Request, Failure>;

/// How large a buffer a request needs.
fn data_len(decision: Decision) -> usize {
    let len = decision.ok().filter(|it| it.op.has_data()).map_or(0, |it| it.len);
    len.try_into().expect("at most the largest payload")
}

impl Connection {
    /// Checks a request, and claims the disk if it writes. `None` if it has to wait for the disk.
    #[inline]
    fn decide(&mut self, header: &Header, export: &mut Export) -> Option<Decision> {
        let decision = command::decode(header, self.progress.handshake.terms, &export.disk);
        let writes = decision.is_ok_and(|request| request.op.writes());
        match self.ticket.as_ref().filter(|_| writes).map(Ticket::claim) {
            None | Some(Verdict::Granted) => Some(decision),
            Some(Verdict::Wait) => {
                self.awaits_disk = true;
                None
            }
            Some(Verdict::Refused(why)) => {
                let client = &self.stream.client;
                export.warnings.warn(format_args!("refused a write by {client}: {why}"));
                Some(Err(command::IN_USE))
            }
        }
    }

    pub(super) fn take_header(
        &mut self,
        export: &mut Export,
        port: &mut dyn Port,
    ) -> Result<Step, Violation> {
        let terms = self.progress.handshake.terms;
        let mut bytes = [0; size_of::<Header>()];
        let bytes = self.stream.inbox.peek(&mut bytes);
        let Some(header) = wire::parse_header(bytes, terms.extended)? else {
            return Ok(Step::NeedsBytes);
        };
        if header.command == wire::command::DISC {
            self.end_input();
            return Ok(Step::Blocked);
        }
        let Some(decision) = self.decide(&header, export) else { return Ok(Step::Blocked) };
        let Some(job) = self.jobs.begin(header, data_len(decision)) else {
            return Ok(Step::Blocked);
        };
        let payload_len = command::payload_len(&header, terms);
        self.stream.inbox.consume(wire::header_len(terms.extended), payload_len);
        if self.stream.inbox.take_payload(&self.jobs.get(job).payload) {
            self.start(job, decision, export, port);
        } else {
            self.pending = Some(decision);
            self.progress.receiving = Some(job);
            self.save_progress();
        }
        Ok(Step::Taken)
    }

    pub(super) fn take_payload(
        &mut self,
        job: usize,
        export: &mut Export,
        port: &mut dyn Port,
    ) -> Step {
        if !self.stream.inbox.take_payload(&self.jobs.get(job).payload) {
            return Step::NeedsBytes;
        }
        self.progress.receiving = None;
        self.save_progress();
        let decision = self.pending.take().expect("a decision that was made with the header");
        self.start(job, decision, export, port);
        Step::Taken
    }

    /// Takes up the last of the jobs that the last router left unanswered.
    #[cold]
    pub(super) fn take_inherited(
        &mut self,
        job: usize,
        export: &mut Export,
        port: &mut dyn Port,
    ) -> Step {
        let header = self.jobs.get(job).header;
        let Some(mut decision) = self.decide(&header, export) else { return Step::Blocked };
        self.inherited.pop();
        // The last router refused this write, and so has dropped its data.
        if data_len(decision) > 0 && self.jobs.get(job).payload.is_empty() {
            decision = Err(command::IN_USE);
        }
        if data_len(decision) == 0 {
            self.jobs.free_payload(job);
        }
        if self.progress.receiving == Some(job) {
            self.pending = Some(decision);
        } else {
            self.start(job, decision, export, port);
        }
        Step::Taken
    }

    fn start(&mut self, job: usize, decision: Decision, export: &mut Export, port: &mut dyn Port) {
        match decision {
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
        self.writes_in_flight -= usize::from(command::writes(&self.jobs.get(job).header));
        self.reply(job, command::outcome(status).map(|()| holes));
        self.stream.records.commit();
    }

    fn reply(&mut self, job: usize, result: Result<&[Range<u64>], Failure>) {
        let header = self.jobs.get(job).header;
        if result.is_err() || header.command != wire::command::READ {
            self.jobs.free_payload(job);
            self.stirred |= self.has_backlog();
        }
        self.reply.clear();
        command::encode_reply(&header, self.progress.handshake.terms, result, &mut self.reply);
        let outbox = &mut self.stream.outbox;
        outbox.push_bytes(&self.reply);
        self.jobs.get(job).payload.iter().for_each(|chunk| outbox.push_data(chunk));
        outbox.finish_message(Some(job));
    }
}

//! Carries out the command in a slot: finds its data, hands it to the target, and answers it.
//!
//! Until a command has been answered it can be executed again, which is how a successor resumes it.

use vblk_nvme::command::Descriptor;
use vblk_nvme::tcp::{self, Transfer};
use vblk_nvme::{Command, Status, fabrics};
use vblk_os::Slice;
use zerocopy::{FromZeros, IntoBytes, transmute};

use super::{SLOTS, Slot, Slots};
use crate::nvme::Outcome;
use crate::nvme_tcp::target::{Done, Tag, Target};
use crate::{Port, Ticket};

fn is_connect(command: &Command) -> bool {
    (command.opcode, command.namespace.as_bytes()[0]) == (fabrics::OPCODE, fabrics::CONNECT)
}

impl Slots {
    /// Takes a command, and takes it again when the data that this asks for has come.
    pub(super) fn execute(&mut self, number: u8, target: &mut Target, port: &mut dyn Port) {
        let done = self.try_to_execute(number, target, port);
        self.slots[usize::from(number)].awaits_event = matches!(done, Ok(Done::AwaitsEvent));
        // A request that is aborted ends before its Abort does (5.1.1 of the base specification).
        self.answer_event_requests(target);
        match done {
            Ok(Done::Later | Done::AwaitsEvent) => {}
            Ok(Done::Reset) => {
                let all = (0..SLOTS).zip(&self.slots);
                let waiting = all.filter(|(_, it)| it.awaits_event).map(|(number, _)| number);
                for request in waiting.collect::<Vec<_>>() {
                    self.free_slot(request);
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
        self.save_slot(number);
        self.save_session(target);
    }

    pub fn announce_growth(&mut self, target: &mut Target) {
        if let Some(controller) = target.controller(self.queue.filter(|queue| queue.id == 0)) {
            controller.announce_growth();
            self.answer_event_requests(target);
            self.save_session(target);
            self.records.commit();
        }
    }

    /// Takes the outcome of the flush that a shutdown of this admin queue's controller waits for.
    pub fn finish_shutdown(&mut self, outcome: Outcome, target: &mut Target) {
        if let Some(controller) = target.controller(self.queue) {
            controller.has_shut_down(outcome.is_ok());
            self.save_session(target);
            self.records.commit();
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
                self.save_slot(number);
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
                Ok(queue) => {
                    self.queue = Some(queue);
                    self.save_queue(queue);
                    Done::Result(queue.controller.into())
                }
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
        slot.received = 0;
        slot.requested = len;
        let request = Transfer {
            command: slot.command.id,
            tag: u16::from(number).into(),
            len: len.into(),
            ..Transfer::new_zeroed()
        };
        self.push(tcp::READY_TO_TRANSFER, request.as_bytes(), None, None);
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
        slot.len = len;
        slot.sends_data = true;
        Ok(self.buffer(number, 0, len))
    }

    pub fn finish(&mut self, number: u8, outcome: Outcome<u64>, target: &mut Target) {
        let Slot { command, len, sends_data, .. } = self.slots[usize::from(number)];
        if sends_data && outcome.is_ok() {
            let transfer =
                Transfer { command: command.id, len: len.into(), ..Transfer::new_zeroed() };
            let data = self.buffer(number, 0, len);
            self.push(tcp::CONTROLLER_DATA, transfer.as_bytes(), Some(&data), None);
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
        self.push(tcp::RESPONSE, completion.as_bytes(), None, Some(number));
    }
}

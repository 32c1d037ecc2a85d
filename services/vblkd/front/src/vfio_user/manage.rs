//! The admin queue, and the admin commands that only a PCI function has: those for its queues.

use vblk_nvme::command::admin::{self, CONTIGUOUS, INTERRUPTS};
use vblk_nvme::{Command, Completion, PAGE_BYTES, Status};

use super::function::{Function, Tag};
use super::pointer;
use super::queues::Completions;
use super::ring::Ring;
use crate::nvme::{Answer, Namespace, Outcome, dword, words};

const SUBMISSION: usize = 0;
const COMPLETION: usize = 1;

impl Function {
    #[inline]
    pub(super) fn has_admin_work(&mut self) -> bool {
        if !self.is_active() {
            return false;
        }
        let has_next = match self.deleting {
            Some((queue, _)) => self.is_drained(queue),
            None => self.queues.waiting(0) > 0,
        };
        has_next || self.queues.mistake.is_some() || self.controller.events.has_answer()
    }

    /// Whether every command that was taken from a queue has its completion.
    fn is_drained(&mut self, queue: u16) -> bool {
        self.queues.submissions(queue).is_none_or(|queue| queue.in_flight == 0)
    }

    /// Makes or removes at most one queue, because a new queue clears its part of the record, of
    /// which the last snapshot must have no need. A snapshot must follow.
    pub(super) fn serve_admin(&mut self, namespace: &mut Namespace<Tag>) {
        if let Some((queue, id)) = self.deleting
            && self.is_drained(queue)
        {
            // Those that its completion queue has no room for count as aborted (5.6).
            self.queues.publish(&mut self.interrupts);
            self.queues.remove_submissions(queue);
            self.deleting = None;
            return self.answer(id, Ok(0));
        }
        // Before the command, or a read of the log would miss a mistake that came ahead of it.
        if let Some(event) = self.queues.mistake.take() {
            self.controller.events.log_error(u16::MAX, u16::MAX, Status::INVALID_FIELD);
            self.controller.events.raise(event);
        }
        if self.deleting.is_none()
            && self.queues.waiting(0) > 0
            && let Some(command) = self.queues.take_admin()
        {
            let outcome = self.execute(&command, namespace);
            // A request that is aborted ends before its Abort does (5.1.1).
            if command.opcode == admin::ABORT {
                self.answer_event_requests();
            }
            if let Some(outcome) = outcome.transpose() {
                self.answer(command.id.get(), outcome);
            }
        }
        self.answer_event_requests();
    }

    fn answer(&mut self, id: u16, outcome: Outcome) {
        self.queues.complete(self.controller.events.conclude(0, id, outcome), None);
    }

    fn answer_event_requests(&mut self) {
        while let Some((id, outcome)) = self.controller.events.next_answer() {
            self.answer(id, outcome);
        }
    }

    /// `None` if it ends later.
    fn execute(
        &mut self,
        command: &Command,
        namespace: &mut Namespace<Tag>,
    ) -> Outcome<Option<u32>> {
        let [id, _] = words(command, 0);
        match command.opcode {
            _ if command.pointer_kind() != 0 || command.is_fused() => {
                return Err(Status::INVALID_FIELD);
            }
            admin::CREATE_COMPLETION_QUEUE => {
                let vector = words(command, 1)[1];
                let ring = self.new_ring::<Completion>(command, COMPLETION)?;
                let vector = (dword(command, 1) & INTERRUPTS != 0).then_some(vector);
                if vector.is_some_and(|vector| vector >= self.interrupts.count()) {
                    return Err(Status::INVALID_VECTOR);
                }
                self.queues.add_completions(id, Completions::new(ring, vector));
                self.controller.features.has_made_queues = true;
            }
            admin::CREATE_SUBMISSION_QUEUE => {
                let (ring, completions) =
                    (self.new_ring::<Command>(command, SUBMISSION)?, words(command, 1)[1]);
                // Section 5.4 tells an id that no I/O queue can have from one that none has yet.
                if completions == 0 || completions > self.controller.features.queues[COMPLETION] {
                    return Err(Status::INVALID_QUEUE_ID);
                } else if self.queues.completions(completions).is_none() {
                    return Err(Status::INVALID_COMPLETION_QUEUE);
                }
                self.queues.add_submissions(id, ring, completions);
            }
            admin::DELETE_SUBMISSION_QUEUE => {
                self.queues
                    .submissions(id)
                    .filter(|_| id != 0)
                    .ok_or(Status::INVALID_QUEUE_ID)?
                    .ring
                    .close();
                namespace.abandon(
                    Status::QUEUE_DELETED,
                    |tag| matches!(*tag, Tag::Command { queue, .. } if queue == id),
                );
                self.deleting = Some((id, command.id.get()));
                return Ok(None);
            }
            admin::DELETE_COMPLETION_QUEUE => {
                self.queues.completions(id).filter(|_| id != 0).ok_or(Status::INVALID_QUEUE_ID)?;
                if self.queues.submissions.iter().flatten().any(|queue| queue.completions == id) {
                    return Err(Status::INVALID_QUEUE_DELETION);
                }
                self.queues.completions[usize::from(id)] = None;
            }
            admin::DOORBELL_BUFFERS => {
                let addresses = command.data.map(|it| it.get());
                let is_sound = addresses.iter().all(|it| it % PAGE_BYTES as u64 == 0)
                    && addresses[0] != addresses[1];
                if !is_sound || !self.queues.use_shadow(&self.memory, addresses) {
                    return Err(Status::INVALID_FIELD);
                }
            }
            _ => match self.controller.execute(command, namespace, &[])? {
                Answer::Result(result) => return Ok(Some(result)),
                Answer::Later => return Ok(None),
                Answer::Abort { queue, id } => {
                    self.queues.record.abort(queue, id);
                    namespace.abandon(Status::ABORTED, |tag| {
                        matches!(*tag, Tag::Command { queue: q, id: i, .. } if (q, i) == (queue, id))
                    });
                    return Ok(Some(1));
                }
                Answer::Data(bytes) => {
                    let len = bytes.len().try_into().or(Err(Status::INVALID_FIELD))?;
                    pointer::resolve(command, len, &self.memory, &mut self.data)?;
                    self.data.drain(..).fold(&bytes[..], |rest, slice| {
                        slice.write(0, &rest[..slice.len()]);
                        &rest[slice.len()..]
                    });
                }
            },
        }
        Ok(Some(0))
    }

    /// The checks that creating either kind of queue has (5.3, 5.4).
    fn new_ring<T>(&mut self, command: &Command, kind: usize) -> Outcome<Ring> {
        let ([id, last], address) = (words(command, 0), command.data[0].get());
        let is_taken = match kind {
            SUBMISSION => self.queues.submissions(id).is_some(),
            _ => self.queues.completions(id).is_some(),
        };
        if is_taken || id > self.controller.features.queues[kind] {
            Err(Status::INVALID_QUEUE_ID)
        } else if last == 0
            || last >= self.controller.profile.max_entries
            || !self.controller.has_entry_sizes()
        {
            Err(Status::INVALID_QUEUE_SIZE)
        } else if dword(command, 1) & CONTIGUOUS == 0 {
            Err(Status::INVALID_FIELD)
        } else if address % PAGE_BYTES as u64 != 0 {
            Err(Status::INVALID_PRP_OFFSET)
        } else {
            let doorbell = (usize::from(id) * 2 + kind) * 4;
            Ring::new::<T>(&self.memory, address, last + 1, doorbell).ok_or(Status::INVALID_FIELD)
        }
    }
}

//! The PCI function: its registers, and the way of a command from its queue and back.
//!
//! A reset drops every queue and the shadow doorbells at once, so nothing is written there
//! afterwards. The controller stays ready until its last request has let go of the guest's buffers.

use vblk_nvme::register::{self, ADMIN_QUEUE_SIZES, DOORBELLS};
use vblk_nvme::{Command, Completion, Status};
use vblk_os::Slice;

use super::config::Config;
use super::interrupts::Interrupts;
use super::pointer;
use super::queues::{Completions, Queues};
use super::record::{Mark, Place, Record, Stage};
use super::ring::Ring;
use crate::guest_memory::Memory;
use crate::nvme::{Change, Controller, Namespace, Outcome, Plan, Profile, Transport};
use crate::{Disk, Port};

pub const BAR_BYTES: usize = 0x4000;
pub const MSIX_TABLE: u32 = 0x2000;
pub const MSIX_PENDING: u32 = 0x3800;

pub const MAX_QUEUES: u16 = 256;
const MAX_ENTRIES: u16 = 4096;
const MAX_TRANSFER: u32 = 1 << 20;
/// The most commands that one queue submits in a turn: half of a usual depth, so that the
/// client wakes and refills while the other half is served.
const BATCH: u16 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    Command { queue: u16, id: u16, place: Place },
    Shutdown,
}

/// Whether a write of `len` bytes to the BAR reaches only one doorbell.
pub fn is_doorbell(offset: usize, len: usize) -> bool {
    (DOORBELLS..MSIX_TABLE as usize).contains(&offset) && len == size_of::<u32>()
}

pub struct Function {
    pub config: Config,
    pub controller: Controller,
    pub memory: Memory,
    pub queues: Queues,
    pub interrupts: Interrupts,
    /// AQA, and both halves of ASQ and of ACQ.
    pub(super) admin_registers: [u32; 5],
    /// The queue that is being deleted, and the command that waits for it. No other admin command
    /// is taken meanwhile.
    pub(super) deleting: Option<(u16, u16)>,
    /// The queue that is served first, so that all get their share when there is little room.
    first: u16,
    /// The commands that the last router left unanswered, from the last. They precede any others.
    pub(super) replay: Vec<(Place, Mark)>,
    /// The last router died during the flush of a shutdown.
    pub(super) owes_flush: bool,
    pub(super) data: Vec<Slice>,
}

impl Function {
    pub fn new(disk: &Disk, record: Record) -> Self {
        let max_queues = disk.queues.clamp(1, MAX_QUEUES);
        let profile = Profile {
            transport: Transport::Pci,
            max_transfer: MAX_TRANSFER,
            max_entries: MAX_ENTRIES,
            max_queues,
        };
        Self {
            config: Config::new(max_queues + 1),
            controller: Controller::new(profile, 0),
            memory: Memory::with_many_regions(disk.zero_copy),
            queues: Queues::new(record),
            interrupts: Interrupts::new(max_queues + 1),
            admin_registers: [0; 5],
            deleting: None,
            first: 1,
            replay: Vec::new(),
            owes_flush: false,
            data: Vec::new(),
        }
    }

    /// Of the whole function.
    pub fn reset(&mut self, namespace: &mut Namespace<Tag>) {
        self.config = Config::new(self.interrupts.count());
        self.admin_registers = [0; 5];
        self.controller.reset();
        self.drop_queues(namespace);
    }

    fn drop_queues(&mut self, namespace: &mut Namespace<Tag>) {
        self.queues.clear();
        self.replay.clear();
        self.deleting = None;
        self.interrupts.reset();
        namespace.orphan(|_| true);
        self.end_reset(namespace);
    }

    #[inline]
    pub fn end_reset(&mut self, namespace: &Namespace<Tag>) {
        if self.controller.is_resetting() && !namespace.has_orphans() {
            self.controller.has_drained();
        }
    }

    /// A dword of the BAR. What is not a register reads as zero.
    pub fn read(&self, offset: usize) -> u32 {
        let admin =
            offset.checked_sub(ADMIN_QUEUE_SIZES).and_then(|at| self.admin_registers.get(at / 4));
        self.controller.read(offset).or(admin.copied()).unwrap_or(0)
    }

    #[inline]
    pub fn write(
        &mut self,
        offset: usize,
        value: u32,
        namespace: &mut Namespace<Tag>,
        port: &mut dyn Port,
    ) {
        match offset {
            DOORBELLS.. if offset < MSIX_TABLE as usize && self.controller.is_running() => {
                self.queues.ring(offset - DOORBELLS, value)
            }
            register::CONFIGURATION => match self.controller.configure(value) {
                Change::None => {}
                Change::Enable => self.enable().unwrap_or_else(|| self.controller.fail()),
                Change::Reset => self.drop_queues(namespace),
                Change::Shutdown => self.flush_for_shutdown(namespace, port),
            },
            ADMIN_QUEUE_SIZES..0x38 => {
                let index = (offset - ADMIN_QUEUE_SIZES) / 4;
                self.admin_registers[index] = value & [0x0fff_0fff, !0xfff, !0, !0xfff, !0][index];
            }
            _ => {}
        }
    }

    fn flush_for_shutdown(&mut self, namespace: &mut Namespace<Tag>, port: &mut dyn Port) {
        let outcome = namespace.start(Tag::Shutdown, Plan::FLUSH, &mut self.data, false, port);
        outcome.into_iter().for_each(|outcome| self.complete(Tag::Shutdown, outcome));
    }

    fn enable(&mut self) -> Option<()> {
        let [sizes, halves @ ..] = self.admin_registers;
        let entries =
            |shift: u32| u16::try_from((sizes >> shift & 0xfff) + 1).ok().filter(|it| *it > 1);
        let address = |at: usize| u64::from(halves[at + 1]) << 32 | u64::from(halves[at]);
        let submissions = Ring::new::<Command>(&self.memory, address(0), entries(0)?, 0)?;
        let completions = Ring::new::<Completion>(&self.memory, address(2), entries(16)?, 4)?;
        self.queues.add_completions(0, Completions::new(completions, Some(0)));
        self.queues.add_submissions(0, submissions, 0);
        Some(())
    }

    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.controller.is_running() && self.config.is_bus_master()
    }

    fn io_queues(&self) -> std::ops::Range<u16> {
        1..self.queues.submissions.len().try_into().unwrap_or(0)
    }

    #[inline]
    pub fn can_replay(&self, namespace: &Namespace<Tag>) -> bool {
        self.owes_flush
            || (!self.replay.is_empty() && self.is_active() && namespace.takes_commands())
    }

    /// Does again what the last router left unanswered, as far as there is room.
    #[cold]
    pub fn replay(&mut self, namespace: &mut Namespace<Tag>, port: &mut dyn Port) {
        if std::mem::take(&mut self.owes_flush) {
            self.flush_for_shutdown(namespace, port);
        }
        while self.can_replay(namespace)
            && let Some((place, Mark { stage, queue, .. })) = self.replay.pop()
        {
            let tag = self.start(queue, &self.queues.record.command(place), place, namespace, port);
            if stage == Stage::Aborted {
                namespace.abandon(Status::ABORTED, |it| *it == tag);
            } else if self.deleting.is_some_and(|(deleted, _)| deleted == queue) {
                namespace.abandon(Status::QUEUE_DELETED, |it| *it == tag);
            }
        }
    }

    /// Takes a batch from each I/O queue. Returns whether any had commands.
    #[inline]
    pub fn poll(&mut self, namespace: &mut Namespace<Tag>, port: &mut dyn Port) -> bool {
        if !self.is_active() || !self.replay.is_empty() {
            return false;
        }
        let mut worked = false;
        let all = self.io_queues();
        for queue in (self.first..all.end).chain(1..self.first.min(all.end)) {
            if !self.takes_commands(namespace) {
                self.first = queue;
                break;
            }
            let waiting = self.queues.waiting(queue).min(BATCH);
            for _ in 0..waiting {
                let Some((command, place)) =
                    namespace.takes_commands().then(|| self.queues.take(queue)).flatten()
                else {
                    break;
                };
                self.start(queue, &command, place, namespace, port);
            }
            if waiting > 0 {
                self.queues.took(queue);
                worked = true;
            }
        }
        worked
    }

    #[inline]
    fn takes_commands(&self, namespace: &Namespace<Tag>) -> bool {
        namespace.takes_commands() && self.queues.record.has_room()
    }

    #[inline]
    fn start(
        &mut self,
        queue: u16,
        command: &Command,
        place: Place,
        namespace: &mut Namespace<Tag>,
        port: &mut dyn Port,
    ) -> Tag {
        let tag = Tag::Command { queue, id: command.id.get(), place };
        let started = namespace.plan(command, &self.controller).and_then(|plan| {
            pointer::resolve(command, plan.data_len, &self.memory, &mut self.data)?;
            Ok(namespace.start(tag, plan, &mut self.data, true, port))
        });
        if let Some(outcome) = started.unwrap_or_else(|status: Status| Some(Err(status))) {
            self.complete(tag, outcome);
        }
        tag
    }

    #[inline]
    pub fn complete(&mut self, tag: Tag, outcome: Outcome) {
        match tag {
            Tag::Command { queue, id, place } => {
                let completion = self.controller.events.conclude(queue, id, outcome);
                self.queues.complete(completion, Some(place));
            }
            Tag::Shutdown => self.controller.has_shut_down(outcome.is_ok()),
        }
    }

    #[inline]
    pub fn publish(&mut self) {
        if self.is_active() {
            self.queues.publish(&mut self.interrupts);
            self.interrupts.publish(&self.controller);
        }
    }

    /// Commands that there is no room for are not work: a completion will wake the worker.
    pub fn prepare_to_sleep(&mut self, namespace: &Namespace<Tag>) -> bool {
        self.end_reset(namespace);
        self.interrupts.prepare_to_sleep();
        if !self.is_active() {
            return true;
        }
        self.queues.want_doorbells(true);
        let has_commands = self.takes_commands(namespace)
            && self.io_queues().any(|id| self.queues.waiting(id) > 0);
        !has_commands && !self.queues.can_publish()
    }
}

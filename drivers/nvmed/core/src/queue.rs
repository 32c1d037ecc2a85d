//! One worker's I/O queue: sending commands, reaping them, and what follows when one is overdue.
//!
//! A command stays in its slot until it has ended, so that it can be sent again. One that is
//! overdue is aborted; if that does not bring it back, the controller is reset. Nothing here
//! allocates or takes a lock, unless the drive misbehaves.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::sync::atomic::Ordering;
use core::time::Duration;

use vblk_nvme::command::nvm;
use vblk_nvme::register::status;
use vblk_nvme::{Command, Completion, PAGE_BYTES, Status as DriveStatus};
use vblk_ring::Status;

use crate::memory::{Access, LIST_BYTES, LISTS};
use crate::pair::Pair;
use crate::request::Job;
use crate::{Controller, Error, Interrupts, Platform, Request, Run, power};

const MAX_JOBS: u16 = 256;
/// What Linux allows, and so what drives are built to keep.
const TIMEOUT: Duration = Duration::from_secs(30);
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often commands in flight are looked over, and failed ones sent again.
const WATCH_EVERY: Duration = Duration::from_millis(250);
const MAX_RETRIES: u8 = 4;
/// A command that outlives more resets than this fails the drive.
const MAX_RESETS: u8 = 2;
/// Interrupts are masked after this many turns with completions and no sleep between them.
const BUSY_TURNS: u8 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Free,
    Sent,
    Aborting,
    /// It failed, and is sent again at the next watch.
    Resting,
}

struct Slot {
    /// The low byte of its id is the slot's index. The high byte counts, so that a second
    /// completion is not taken for that of the next command.
    command: Command,
    stage: Stage,
    since: Duration,
    job: u16,
    retries: u8,
    resets: u8,
}

pub struct Queue<'a, P> {
    controller: &'a Controller<P>,
    pair: Pair,
    /// The controller's, as last seen. Odd while this queue is parked.
    epoch: u32,
    slots: Vec<Slot>,
    free_slots: Vec<u8>,
    jobs: Vec<Job>,
    free_jobs: Vec<u16>,
    /// The jobs that have more to send. They take turns.
    waiting: VecDeque<u16>,
    pub(crate) next_watch: Duration,
    /// Something has completed since the last watch.
    alive: bool,
    busy_turns: u8,
    /// Write Zeroes is offered, and has not failed. Many drives offer one that does not work.
    write_zeroes: bool,
}

impl<'a, P: Platform> Queue<'a, P> {
    pub(crate) fn new(controller: &'a Controller<P>, id: u16) -> Self {
        let place = controller.place(id);
        controller.admin.platform.memory().clear(place.completions, PAGE_BYTES);
        let free_slots: Vec<_> = (0..=u8::MAX).take(usize::from(place.entries) - 1).rev().collect();
        let slot = |&index: &u8| Slot {
            command: Command { id: u16::from(index).into(), ..Command::new(0, 0, []) },
            stage: Stage::Free,
            since: Duration::ZERO,
            job: 0,
            retries: 0,
            resets: 0,
        };
        Self {
            controller,
            pair: Pair::new(place),
            epoch: 0,
            slots: free_slots.iter().rev().map(slot).collect(),
            free_slots,
            jobs: (0..MAX_JOBS).map(|_| Job::new()).collect(),
            free_jobs: (0..MAX_JOBS).rev().collect(),
            waiting: VecDeque::with_capacity(MAX_JOBS.into()),
            next_watch: Duration::ZERO,
            alive: false,
            busy_turns: 0,
            write_zeroes: controller.drive.write_zeroes,
        }
    }

    /// The interrupt that says that there are completions.
    pub fn vector(&self) -> u16 {
        self.controller.vector(self.pair.place.id)
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        !self.free_jobs.is_empty()
    }

    /// Takes a request, whose data is in `runs`. Returns its status if there is one at once;
    /// otherwise a [`Self::turn`] gives it. Panics unless there is room.
    #[inline]
    pub fn submit(
        &mut self,
        request: Request,
        runs: impl IntoIterator<Item = Run>,
    ) -> Option<Status> {
        let job = *self.free_jobs.last().expect("room for a request");
        let status = self.jobs[usize::from(job)].accept(&self.controller.drive, request, runs);
        self.jobs[usize::from(job)].uses_write_zeroes = self.write_zeroes;
        if status.is_none() {
            self.free_jobs.pop();
            self.waiting.push_back(job);
        }
        status
    }

    /// Reaps, sends what waits, and rings each doorbell at most once. Tells `done` of each
    /// request that has ended. Returns whether anything happened.
    #[inline]
    pub fn turn(&mut self, now: Duration, mut done: impl FnMut(u64, Status)) -> bool {
        let epoch = self.controller.epoch.load(Ordering::Acquire);
        let changed = epoch != self.epoch;
        if changed {
            self.enter(epoch, now);
        }
        if self.is_parked() {
            return changed;
        }
        let (reaped, memory) = (self.reap(&mut done), self.controller.admin.platform.memory());
        let mut sent = false;
        while let Some(&index) = self.free_slots.last()
            && let Some(number) = self.waiting.pop_front()
        {
            let job = &mut self.jobs[usize::from(number)];
            let list = self.pair.place.submissions + LISTS + usize::from(index) * LIST_BYTES;
            let command =
                job.has_more().then(|| job.next_command(&self.controller.drive, memory, list));
            if let Some(command) = command.flatten() {
                job.commands += 1;
                self.free_slots.pop();
                let slot = &mut self.slots[usize::from(index)];
                slot.command = Command { id: slot.command.id, ..command };
                (slot.job, slot.retries, slot.resets) = (number, 0, 0);
                self.send(index.into(), now);
            }
            self.move_on(number, &mut done);
            sent = true;
        }
        if now >= self.next_watch && self.is_busy() {
            self.watch(now);
        }
        self.pair.ring(&self.controller.admin.platform);
        changed || reaped || sent
    }

    fn is_parked(&self) -> bool {
        self.epoch % 2 == 1
    }

    #[inline]
    fn is_busy(&self) -> bool {
        self.free_slots.len() < self.slots.len()
    }

    #[inline]
    fn send(&mut self, index: usize, now: Duration) {
        let slot = &mut self.slots[index];
        // Some drives mistake the id 0xffff for "none". No slot has the index 0xff.
        slot.command.id = slot.command.id.get().wrapping_add(0x100).into();
        (slot.stage, slot.since) = (Stage::Sent, now);
        self.pair.push(self.controller.admin.platform.memory(), &slot.command);
    }

    /// Takes a job that is not in `waiting`, and puts it there or ends it if it can.
    #[inline]
    fn move_on(&mut self, number: u16, done: &mut impl FnMut(u64, Status)) {
        let job = &mut self.jobs[usize::from(number)];
        job.is_waiting = job.has_more();
        if job.is_waiting {
            self.waiting.push_back(number);
        } else if job.commands == 0 {
            done(job.tag, job.status);
            self.free_jobs.push(number);
        }
    }

    #[inline]
    fn reap(&mut self, done: &mut impl FnMut(u64, Status)) -> bool {
        let (platform, mut any) = (&self.controller.admin.platform, false);
        // Bounded, as a drive can go on completing what it never had.
        for _ in 0..self.slots.len() {
            let Some(completion) = self.pair.pop(platform.memory()) else { break };
            any = true;
            let [index, _] = completion.id.get().to_le_bytes();
            let ours = completion.queue.get() == self.pair.place.id;
            let Some(slot) = self.slots.get_mut(usize::from(index)).filter(|slot| {
                ours && slot.command.id == completion.id
                    && matches!(slot.stage, Stage::Sent | Stage::Aborting)
            }) else {
                log::warn!(
                    "the drive completed command {:#x}, which it did not have",
                    completion.id
                );
                continue;
            };
            self.alive = true;
            let status = match completion.status().code() {
                // It may have succeeded only because the one that failed dropped the data.
                _ if slot.command.opcode == nvm::FLUSH
                    && self.controller.failure.get().is_some() =>
                {
                    Some(Status::Io)
                }
                DriveStatus::SUCCESS => Some(Status::Ok),
                code if slot.command.opcode == nvm::WRITE_ZEROES
                    && code != DriveStatus::CAPACITY_EXCEEDED =>
                {
                    // Bad media says nothing about the command.
                    let is_broken = !completion.status().is_media_error();
                    self.fall_back_on_writes(index.into(), is_broken);
                    continue;
                }
                _ => judge(self.controller, slot, &completion),
            };
            let Some(status) = status else { continue };
            slot.stage = Stage::Free;
            self.free_slots.push(index);
            let (number, job) = (slot.job, &mut self.jobs[usize::from(slot.job)]);
            (job.commands, job.status) = (job.commands - 1, job.status.and(status));
            if !job.is_waiting {
                self.move_on(number, done);
            }
        }
        if any && self.busy_turns < BUSY_TURNS {
            self.busy_turns += 1;
            self.mask(true);
        }
        any
    }

    /// Frees the slot of a Write Zeroes that has failed, and has its job write the zeros instead.
    #[cold]
    fn fall_back_on_writes(&mut self, index: usize, is_broken: bool) {
        if is_broken && core::mem::take(&mut self.write_zeroes) {
            log::warn!("the drive has failed a Write Zeroes, so zeros are written from now on");
        }
        let slot = &mut self.slots[index];
        slot.stage = Stage::Free;
        self.free_slots.push(slot.command.id.get().to_le_bytes()[0]);
        let job = &mut self.jobs[usize::from(slot.job)];
        job.commands -= 1;
        job.start_over_with_writes();
        if !core::mem::replace(&mut job.is_waiting, true) {
            self.waiting.push_back(slot.job);
        }
    }

    /// Masks or unmasks our vector if the queue counts as busy, and has the vector to itself.
    fn mask(&self, masked: bool) {
        if self.busy_turns == BUSY_TURNS && self.vector() != 0 {
            self.controller.admin.platform.interrupts().mask(self.vector(), masked);
        }
    }

    /// Parks for a reset, or comes back from one and sends every unfinished command again.
    #[cold]
    fn enter(&mut self, epoch: u32, now: Duration) {
        self.epoch = epoch;
        if self.is_parked() {
            self.controller.parked.fetch_add(1, Ordering::Release);
            return self.controller.admin.platform.interrupts().wake_all();
        }
        // A flush may have failed just before the reset, and must not be sent again.
        let memory = self.controller.admin.platform.memory();
        for late in core::iter::from_fn(|| self.pair.pop(memory)).take(self.slots.len()) {
            let is_flush =
                |slot: &Slot| slot.command.id == late.id && slot.command.opcode == nvm::FLUSH;
            if !matches!(
                late.status().code(),
                DriveStatus::SUCCESS | DriveStatus::ABORTED | DriveStatus::QUEUE_DELETED
            ) && self.slots.iter().any(is_flush)
            {
                self.controller.fail(Error::FlushFailed(late.status()));
            }
        }
        if self.controller.failure.get().is_some() {
            return self.enter(epoch + 1, now);
        }
        memory.clear(self.pair.place.completions, PAGE_BYTES);
        self.pair = Pair::new(self.pair.place);
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if slot.stage == Stage::Free {
                continue;
            }
            // It may be what has hung the drive.
            if slot.command.opcode == nvm::WRITE_ZEROES {
                self.fall_back_on_writes(index, true);
                continue;
            }
            slot.resets += 1;
            if slot.resets > MAX_RESETS {
                self.controller.fail(Error::Silent);
                return self.enter(epoch + 1, now);
            }
            self.send(index, now);
        }
    }

    #[cold]
    fn watch(&mut self, now: Duration) {
        let controller = self.controller;
        self.next_watch = now + WATCH_EVERY;
        // A register is slow to read, so only a drive that has gone quiet is asked.
        let waited = |slot: &Slot| slot.stage != Stage::Free && now >= slot.since + WATCH_EVERY;
        if !core::mem::take(&mut self.alive) && self.slots.iter().any(waited) {
            match power::read_status(controller.admin.platform.registers()) {
                Err(error) => {
                    controller.fail(error);
                    return;
                }
                Ok(value) if value & (status::READY | status::FATAL) != status::READY => {
                    log::warn!("the drive has stopped, with status {value:#x}; resetting it");
                    return controller.halt();
                }
                Ok(_) => {}
            }
        }
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            let age = now.saturating_sub(slot.since);
            match slot.stage {
                Stage::Resting => self.send(index, now),
                Stage::Sent | Stage::Aborting if age >= TIMEOUT + ABORT_TIMEOUT => {
                    log::warn!("a command has not come back in {age:.0?}; resetting the drive");
                    return controller.halt();
                }
                Stage::Sent if age >= TIMEOUT => {
                    let (queue, id) = (self.pair.place.id, slot.command.id.get());
                    if controller.admin.abort(queue, id, controller.drive.abort_limit) {
                        log::warn!("a command has not come back in {age:.0?}; aborting it");
                        slot.stage = Stage::Aborting;
                    }
                }
                _ => {}
            }
        }
    }

    /// Unmasks the interrupt. Returns false if there is work already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.mask(false);
        self.busy_turns = 0;
        let memory = self.controller.admin.platform.memory();
        self.controller.epoch.load(Ordering::Acquire) == self.epoch
            && (self.is_parked() || self.pair.peek(memory).is_none())
    }

    /// When the next turn is due even without an interrupt. An idle queue has no deadline.
    pub fn deadline(&self) -> Option<Duration> {
        (self.is_busy() && !self.is_parked()).then_some(self.next_watch)
    }
}

/// The status of a command that has failed, or `None` if it has not ended with that.
#[cold]
fn judge<P: Platform>(
    controller: &Controller<P>,
    slot: &mut Slot,
    completion: &Completion,
) -> Option<Status> {
    let (status, flush) = (completion.status(), slot.command.opcode == nvm::FLUSH);
    let aborted = slot.stage == Stage::Aborting && status.code() == DriveStatus::ABORTED;
    // The drive has tried all that it can on bad media. And a second flush could succeed
    // without the data that the first one lost.
    let passing = !flush && !status.forbids_retry() && !status.is_media_error();
    if (aborted || passing) && slot.retries < MAX_RETRIES {
        (slot.stage, slot.retries) = (Stage::Resting, slot.retries + 1);
        return None;
    }
    if flush {
        controller.fail(Error::FlushFailed(status));
        return Some(Status::Io);
    }
    let Command { opcode, namespace, dwords: [low, high, ..], .. } = slot.command;
    let block = u64::from(high.get()) << 32 | u64::from(low.get());
    log::warn!("command {opcode:#04x} at block {block} of namespace {namespace} failed: {status}");
    Some(if status.code() == DriveStatus::CAPACITY_EXCEEDED { Status::NoSpace } else { Status::Io })
}

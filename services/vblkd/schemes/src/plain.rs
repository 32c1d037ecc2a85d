//! Plain reads and writes of any byte range, as file systems and some VMMs make them.
//!
//! A call is carried out in steps, each one command through a buffer of its own. A write of part
//! of a block is a read, a merge and a write. Steps that write the same blocks take turns, so that
//! a merge never brings back bytes that another call has replaced. A step takes its data from the
//! caller when it starts, so it can start again with another backend.

use std::collections::VecDeque;
use std::ops::Range;

use vblk_os::Slice;
use vblk_ring::{Extent, Op, Segment, Status, ToDriver};

const STEP_BYTES: usize = 256 << 10;
const SLOTS: u8 = 56;
/// The least that a backend's pool must hold.
pub const POOL_BYTES: usize = SLOTS as usize * STEP_BYTES;
/// These are only for a disk that has no slot, so that disks which hang leave room for others.
const RESERVED_SLOTS: usize = 16;
const SLOTS_OF_A_DISK: usize = 32;
/// Writes can wait for ever on a full pool, so they leave slots for reads.
const WRITE_SLOTS_OF_A_DISK: usize = 20;

/// The waiting side of a call. `at` is an offset into its own buffer.
pub trait Caller {
    fn receive(&mut self, at: usize, from: &Slice);
    fn provide(&self, at: usize, into: &Slice);
}

/// What a call is made on.
#[derive(Clone, Copy)]
pub struct Target {
    pub seat: usize,
    pub disk: usize,
    pub size: u64,
    pub block_size: u32,
    pub writes: bool,
}

pub struct Call<C> {
    pub caller: C,
    pub target: Target,
    /// A read, a write or a flush.
    pub op: Op,
    pub offset: u64,
    pub len: usize,
    pub write_through: bool,
    /// The caller would rather fail than wait for space.
    pub is_impatient: bool,
}

/// What is to become of a call's next step.
pub enum Route<'a> {
    /// It goes to this export, through a buffer in this pool.
    Export(u16, &'a Slice),
    Wait,
    Fail,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It holds no block, and has no command in flight.
    Ready,
    /// It reads the old content of the block that it is to write a part of.
    Fetching,
    Fetched,
    Moving,
    /// All is written, and the flush has yet to start.
    Written,
    Flushing,
}

struct Active<C> {
    call: Call<C>,
    slot: u8,
    /// Of its last command.
    tag: u32,
    done: usize,
    stage: Stage,
}

impl<C> Active<C> {
    /// The blocks of the present step, and the part of them that is the caller's.
    fn step(&self) -> (Range<u64>, Range<usize>) {
        let (block, left) = (self.call.target.block_size as usize, self.call.len - self.done);
        let offset = self.call.offset + self.done as u64;
        let skip = usize::try_from(offset % block as u64).unwrap_or_default();
        let len = match self.call.op {
            Op::Write if skip > 0 || left < block => left.min(block - skip),
            Op::Write => (left - left % block).min(STEP_BYTES),
            _ => left.min(STEP_BYTES - skip),
        };
        let start = offset - skip as u64;
        (start..start + (skip + len).next_multiple_of(block) as u64, skip..skip + len)
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.stage, Stage::Fetching | Stage::Moving | Stage::Flushing)
    }

    /// Whether it is writing any of these blocks of a disk.
    fn holds(&self, disk: usize, blocks: &Range<u64>) -> bool {
        let overlaps = |own: Range<u64>| own.start < blocks.end && blocks.start < own.end;
        (self.call.op, self.call.target.disk) == (Op::Write, disk)
            && matches!(self.stage, Stage::Fetching | Stage::Fetched | Stage::Moving)
            && overlaps(self.step().0)
    }

    fn buffer_offset(&self) -> usize {
        usize::from(self.slot) * STEP_BYTES
    }

    fn buffer(&self, pool: &Slice, part: &Range<usize>) -> Slice {
        pool.slice(self.buffer_offset() + part.start, part.len())
    }
}

pub struct Plain<C> {
    active: Vec<Active<C>>,
    free_slots: Vec<u8>,
    /// Bounded by the callers' threads, each of which waits for its call.
    waiting: VecDeque<Call<C>>,
    last_tag: u32,
    /// For the owner to drain: each call, and how many bytes it has had.
    pub finished: Vec<(Call<C>, Result<usize, Status>)>,
    /// For the owner to drain: the tags of commands that should not wait for space.
    pub given_up: Vec<u32>,
}

impl<C: Caller> Plain<C> {
    pub fn new() -> Self {
        Self {
            active: Vec::with_capacity(SLOTS.into()),
            free_slots: (0..SLOTS).rev().collect(),
            waiting: VecDeque::new(),
            last_tag: 0,
            finished: Vec::new(),
            given_up: Vec::new(),
        }
    }

    /// As with a file, a call that reaches past the end is cut short there.
    pub fn start(&mut self, mut call: Call<C>) {
        let room = call.target.size.saturating_sub(call.offset).try_into().unwrap_or(usize::MAX);
        let result = match call.op {
            Op::Write if !call.target.writes => Err(Status::ReadOnly),
            Op::Write if room == 0 && call.len > 0 => Err(Status::NoSpace),
            Op::Read | Op::Write if room == 0 || call.len == 0 => Ok(0),
            _ => {
                call.len = call.len.min(room);
                return self.waiting.push_back(call);
            }
        };
        self.finished.push((call, result));
    }

    pub fn has_commands_in_flight(&self) -> bool {
        self.active.iter().any(Active::is_in_flight)
    }

    /// Makes the calls that `picks` picks impatient.
    pub fn give_up(&mut self, picks: impl Fn(&Call<C>) -> bool) {
        for active in self.active.iter_mut().filter(|it| picks(&it.call)) {
            active.call.is_impatient = true;
            self.given_up.extend(active.is_in_flight().then_some(active.tag));
        }
        self.waiting.iter_mut().for_each(|call| call.is_impatient |= picks(call));
    }

    /// The backend has gone with its buffers, so every step starts again.
    pub fn forget_commands(&mut self) {
        for active in &mut self.active {
            active.stage = match active.stage {
                Stage::Written | Stage::Flushing => Stage::Written,
                _ => Stage::Ready,
            };
        }
    }

    fn may_start(&self, call: &Call<C>) -> bool {
        let of_its_disk =
            || self.active.iter().filter(|it| it.call.target.disk == call.target.disk);
        let writes = || of_its_disk().filter(|it| it.call.op == Op::Write).count();
        match of_its_disk().count() {
            0 => true,
            SLOTS_OF_A_DISK.. => false,
            _ => {
                self.free_slots.len() > RESERVED_SLOTS
                    && (call.op != Op::Write || writes() < WRITE_SLOTS_OF_A_DISK)
            }
        }
    }

    fn admit_the_waiting(&mut self) {
        let mut position = 0;
        while let (Some(call), Some(&slot)) = (self.waiting.get(position), self.free_slots.last()) {
            if self.may_start(call)
                && let Some(call) = self.waiting.remove(position)
            {
                let stage = if call.op == Op::Flush { Stage::Written } else { Stage::Ready };
                self.free_slots.pop();
                self.active.push(Active { call, slot, tag: 0, done: 0, stage });
            } else {
                position += 1;
            }
        }
    }

    /// Gives `send` the command of each step that can start. It returns false if it has no room.
    pub fn advance<'a>(
        &mut self,
        route: impl Fn(&Target) -> Route<'a>,
        mut send: impl FnMut(&ToDriver) -> bool,
    ) {
        let mut index = 0;
        self.admit_the_waiting();
        while let Some(active) = self.active.get(index) {
            let has_failed = !active.is_in_flight()
                && match route(&active.call.target) {
                    Route::Export(export, pool) => {
                        self.start_step(index, export, pool).is_some_and(|it| !send(&it))
                    }
                    Route::Wait => false,
                    Route::Fail => true,
                };
            if has_failed {
                self.finish(index, Status::Io);
                self.admit_the_waiting();
            } else {
                index += 1;
            }
        }
    }

    /// Returns `None` if the step has to wait for another call's.
    fn start_step(&mut self, index: usize, export: u16, pool: &Slice) -> Option<ToDriver> {
        let active = &self.active[index];
        let (call, (blocks, part)) = (&active.call, active.step());
        let len = blocks.end - blocks.start;
        let is_held = || self.active.iter().any(|other| other.holds(call.target.disk, &blocks));
        let (op, stage) = match (call.op, active.stage) {
            (_, Stage::Written) => (Op::Flush, Stage::Flushing),
            (Op::Write, Stage::Ready) if is_held() => return None,
            (Op::Write, Stage::Ready) if (part.len() as u64) < len => (Op::Read, Stage::Fetching),
            (op, _) => (op, Stage::Moving),
        };
        if op == Op::Write {
            call.caller.provide(active.done, &active.buffer(pool, &part));
        }
        let (offset, len) = if op == Op::Flush { (0, 0) } else { (blocks.start, len) };
        let last =
            Segment { region: 0, len: len.try_into().ok()?, offset: active.buffer_offset() as u64 };
        let (tag, active) = (self.last_tag.wrapping_add(1), &mut self.active[index]);
        self.last_tag = tag;
        active.tag = tag;
        active.stage = stage;
        self.given_up.extend(active.call.is_impatient.then_some(tag));
        Some(ToDriver::Command { tag, op, extent: Extent { export, offset, len }, last })
    }

    /// Takes the answer to a command. `pool` has what it has read.
    pub fn complete(&mut self, tag: u32, status: Status, pool: &Slice) {
        let Some(index) = self.active.iter().position(|it| it.tag == tag && it.is_in_flight())
        else {
            return;
        };
        let active = &mut self.active[index];
        match active.stage {
            Stage::Fetching if status == Status::Ok => active.stage = Stage::Fetched,
            Stage::Moving if status == Status::Ok => {
                let (_, part) = active.step();
                if active.call.op == Op::Read {
                    active.call.caller.receive(active.done, &active.buffer(pool, &part));
                }
                active.done += part.len();
                if active.done < active.call.len {
                    active.stage = Stage::Ready;
                } else if active.call.op == Op::Write && active.call.write_through {
                    active.stage = Stage::Written;
                } else {
                    self.finish(index, status);
                }
            }
            _ => self.finish(index, status),
        }
    }

    fn finish(&mut self, index: usize, status: Status) {
        let Active { call, slot, done, .. } = self.active.remove(index);
        self.free_slots.push(slot);
        self.finished.push((call, status.result().map(|()| done)));
    }
}

#[cfg(test)]
mod tests;

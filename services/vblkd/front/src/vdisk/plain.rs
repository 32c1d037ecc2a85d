//! Plain reads and writes of any byte range, as file systems and today's VMMs make them.
//!
//! A call is carried out in steps, each one request through a buffer of its own. A write of part
//! of a block is a read, a merge and a write. Steps that write the same blocks take turns, so that
//! a merge never brings back bytes that another call has replaced.

use std::collections::VecDeque;
use std::ops::Range;

use vblk_os::Slice;
use vblk_ring::{Op, Status};

use super::directory::Claim;
use crate::{Port, Request};

const SLOTS: usize = 32;
/// Writes can wait for ever on a full pool, so they leave slots for reads, and one disk's for others.
const WRITE_SLOTS: usize = 28;
const WRITE_SLOTS_OF_A_DISK: usize = 20;
const STEP_BYTES: usize = 256 << 10;
/// How much memory [`Plain::new`] takes.
pub const STAGING_BYTES: usize = SLOTS * STEP_BYTES;
/// Marks the tokens of these requests.
pub const TOKEN: u64 = 1 << 63;

/// The waiting side of a call. `at` is an offset into its own buffer.
pub trait Caller {
    fn receive(&mut self, at: usize, from: &Slice);
    fn provide(&self, at: usize, into: &Slice);
}

pub struct Call<C> {
    pub caller: C,
    pub claim: Claim,
    /// A read, a write or a flush.
    pub op: Op,
    pub offset: u64,
    pub len: usize,
    pub write_through: bool,
    /// The caller would rather fail than wait for space.
    pub impatient: bool,
}

struct Active<C> {
    call: Call<C>,
    done: usize,
    /// The request that is in flight, and the blocks that it is for.
    step: Option<(Op, Range<u64>)>,
    /// Its buffer holds the old content of the block that it is to write.
    has_block: bool,
}

impl<C> Active<C> {
    /// The blocks of the next step, and the part of them that is the caller's.
    fn next(&self) -> (Range<u64>, Range<usize>) {
        let (block, left) = (self.call.claim.disk.block_size as usize, self.call.len - self.done);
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
}

pub struct Plain<C> {
    staging: Slice,
    slots: Vec<Option<Active<C>>>,
    /// Bounded by the callers' threads, each of which waits for its call.
    waiting: VecDeque<Call<C>>,
    /// A call may be able to go on.
    pub is_due: bool,
    /// For the owner to drain: each caller, and how many bytes it has had.
    pub finished: Vec<(C, Result<usize, Status>)>,
    buffers: Vec<Slice>,
}

impl<C: Caller> Plain<C> {
    pub fn new(staging: Slice) -> Self {
        let slots = (0..SLOTS).map(|_| None).collect();
        let (waiting, finished, buffers) = Default::default();
        Self { staging, slots, waiting, is_due: false, finished, buffers }
    }

    /// As with a file, a call that reaches past the end is cut short there.
    pub fn start(&mut self, mut call: Call<C>) {
        let room =
            call.claim.disk.size.saturating_sub(call.offset).try_into().unwrap_or(usize::MAX);
        let result = match call.op {
            Op::Write if !call.claim.writes() => Err(Status::ReadOnly),
            Op::Write if room == 0 && call.len > 0 => Err(Status::NoSpace),
            Op::Read | Op::Write if room == 0 || call.len == 0 => Ok(0),
            _ => {
                (call.len, self.is_due) = (call.len.min(room), true);
                return self.waiting.push_back(call);
            }
        };
        self.finished.push((call.caller, result));
    }

    pub fn calls(&mut self) -> impl Iterator<Item = &mut Call<C>> {
        self.slots.iter_mut().flatten().map(|it| &mut it.call).chain(&mut self.waiting)
    }

    fn slot(token: u64) -> usize {
        usize::try_from(token & !TOKEN).unwrap_or_default()
    }

    pub fn call(&self, token: u64) -> Option<&Call<C>> {
        self.slots.get(Self::slot(token))?.as_ref().map(|active| &active.call)
    }

    fn buffer(&self, slot: usize, part: Range<usize>) -> Slice {
        self.staging.slice(slot * STEP_BYTES + part.start, part.len())
    }

    /// Submits each step that can be. Returns whether there was any.
    pub fn poll(&mut self, port: &mut dyn Port) -> bool {
        let mut any = false;
        for slot in 0..if std::mem::take(&mut self.is_due) { SLOTS } else { 0 } {
            if self.slots[slot].is_none() {
                let next = self.waiting.iter().position(|call| self.may_start(call));
                let next = next.and_then(|position| self.waiting.remove(position));
                self.slots[slot] =
                    next.map(|call| Active { call, done: 0, step: None, has_block: false });
            }
            any |= self.submit_step(slot, port);
        }
        any
    }

    fn may_start(&self, call: &Call<C>) -> bool {
        let writes = || self.slots.iter().flatten().filter(|it| it.call.op == Op::Write);
        let of_its_disk = writes().filter(|it| it.call.claim.number == call.claim.number);
        call.op != Op::Write
            || (writes().count() < WRITE_SLOTS && of_its_disk.count() < WRITE_SLOTS_OF_A_DISK)
    }

    fn submit_step(&mut self, slot: usize, port: &mut dyn Port) -> bool {
        let Some(active @ Active { call, step: None, .. }) = &self.slots[slot] else {
            return false;
        };
        let (blocks, part) = active.next();
        let len = usize::try_from(blocks.end - blocks.start).unwrap_or_default();
        let mut op = call.op;
        if op == Op::Write {
            let holds = |other: &Active<C>| {
                let theirs = other.step.clone().map_or_else(|| other.next().0, |step| step.1);
                (other.call.op, other.call.claim.number) == (op, call.claim.number)
                    && (other.step.is_some() || other.has_block)
                    && (theirs.start < blocks.end && blocks.start < theirs.end)
            };
            if !active.has_block && self.slots.iter().flatten().any(holds) {
                return false;
            } else if part.len() < len && !active.has_block {
                op = Op::Read;
            } else {
                call.caller.provide(active.done, &self.buffer(slot, part.clone()));
            }
        }
        // A flush covers every write that has finished, so only the last step needs one.
        let write_through = call.write_through && active.done + part.len() == call.len;
        let (token, offset, number) = (TOKEN | slot as u64, blocks.start, call.claim.number);
        let request =
            Request { token, op, offset, len: len as u64, write_through, volatile: false };
        self.buffers.extend(op.has_data().then(|| self.buffer(slot, 0..len)));
        port.submit_to(number, request, &mut self.buffers);
        self.slots[slot].iter_mut().for_each(|active| active.step = Some((op, blocks.clone())));
        true
    }

    pub fn complete(&mut self, token: u64, status: Status) {
        let slot = Self::slot(token);
        let Some(mut active) = self.slots[slot].take() else { return };
        let (op, part) = (active.step.take().map(|step| step.0), active.next().1);
        self.is_due = true;
        active.has_block = op != Some(active.call.op);
        if !active.has_block {
            if (active.call.op, status) == (Op::Read, Status::Ok) {
                active.call.caller.receive(active.done, &self.buffer(slot, part.clone()));
            }
            active.done += part.len();
        }
        if status != Status::Ok || active.done == active.call.len {
            self.finished.push((active.call.caller, status.result().map(|()| active.done)));
        } else {
            self.slots[slot] = Some(active);
        }
    }
}

#[cfg(test)]
mod tests;

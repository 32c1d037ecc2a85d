//! The NVM command set (6): checks each command, and has the router carry it out.
//!
//! A job whose queue has gone is an *orphan*. It is answered to nobody, and a transport lets no
//! new command through until it has ended, or an old write could land on top of a newer one.

use std::ops::Range;

use slab::Slab;
use vblk_nvme::command::{BlockRange, nvm};
use vblk_nvme::{ALL_NAMESPACES, Command, PAGE_BYTES, Status};
use vblk_os::Slice;
use vblk_ring::{Op, Status as Routed};
use zerocopy::{FromZeros, IntoBytes};

use super::{Controller, Outcome, dword, qword, words};
use crate::{Disk, Port, Request};

pub const NAMESPACE: u32 = 1;
const MAX_JOBS: usize = 4096;
/// Each holds a copy of what it reads.
const MAX_COMPARES: usize = 16;
const MAX_RANGES: usize = 256;

/// A command that has passed its checks.
#[derive(Clone, Copy)]
pub struct Plan {
    opcode: u8,
    /// `None` if there is nothing to do.
    op: Option<Op>,
    offset: u64,
    len: u64,
    write_through: bool,
    /// How much data the transport has to find for it.
    pub data_len: u32,
}

impl Plan {
    pub const FLUSH: Self = Self {
        opcode: nvm::FLUSH,
        op: Some(Op::Flush),
        offset: 0,
        len: 0,
        write_through: false,
        data_len: 0,
    };

    pub fn writes(&self) -> bool {
        self.op.is_some_and(|op| op.writes())
    }

    pub fn takes_data(&self) -> bool {
        self.data_len > 0 && self.opcode != nvm::READ
    }
}

enum Rest {
    Nothing,
    /// What is being read, and what it should be.
    Compare(Slice, Vec<Slice>),
    /// Still to be deallocated.
    Ranges(Vec<Range<u64>>),
}

struct Job<T> {
    /// `None` for an orphan.
    tag: Option<T>,
    op: Op,
    rest: Rest,
    /// Set if it must not wait for space. It is the answer if the job stops between two ranges.
    abandoned: Option<Status>,
}

/// For the health log. Reads, then writes.
#[derive(Default)]
pub struct Counts {
    pub bytes: [u64; 2],
    pub commands: [u64; 2],
    pub media_errors: u64,
}

/// `T` tells the transport whose a job is.
pub struct Namespace<T> {
    pub disk: Disk,
    pub counts: Counts,
    jobs: Slab<Job<T>>,
    /// The jobs whose next range is due.
    continued: Vec<usize>,
    compares: usize,
    orphans: usize,
}

/// Fills `bytes` from `slices`, less their first `skip` bytes.
fn gather(slices: &[Slice], mut skip: usize, mut bytes: &mut [u8]) {
    for slice in slices {
        let start = skip.min(slice.len());
        let (here, rest) = bytes.split_at_mut(bytes.len().min(slice.len() - start));
        slice.read(start, here);
        (skip, bytes) = (skip - start, rest);
    }
}

fn are_equal(read: &Slice, expected: &[Slice]) -> bool {
    let [mut ours, mut theirs] = [[0; PAGE_BYTES]; 2];
    (0..read.len()).step_by(PAGE_BYTES).all(|at| {
        let len = PAGE_BYTES.min(read.len() - at);
        read.read(at, &mut ours[..len]);
        gather(expected, at, &mut theirs[..len]);
        ours[..len] == theirs[..len]
    })
}

impl<T> Namespace<T> {
    pub fn new(disk: Disk) -> Self {
        let (counts, jobs, continued) = Default::default();
        Self { disk, counts, jobs, continued, compares: 0, orphans: 0 }
    }

    #[inline]
    pub fn takes_commands(&self) -> bool {
        self.jobs.len() < MAX_JOBS && self.compares < MAX_COMPARES && self.orphans == 0
    }

    /// Returns whether the disk has grown.
    pub fn change(&mut self, disk: Disk) -> bool {
        std::mem::replace(&mut self.disk, disk).size != self.disk.size
    }

    pub fn has_orphans(&self) -> bool {
        self.orphans > 0
    }

    #[inline]
    fn bytes_of(&self, start: u64, blocks: u64) -> Outcome<Range<u64>> {
        let shift = self.disk.block_size.trailing_zeros();
        let end = start.checked_add(blocks).filter(|end| *end <= self.disk.size >> shift);
        end.map(|end| start << shift..end << shift).ok_or(Status::OUT_OF_RANGE)
    }

    #[inline]
    pub fn plan(&self, command: &Command, controller: &Controller) -> Outcome<Plan> {
        let (opcode, flags) = (command.opcode, dword(command, 2));
        let op = match opcode {
            nvm::FLUSH => Op::Flush,
            nvm::READ | nvm::COMPARE => Op::Read,
            nvm::WRITE => Op::Write,
            nvm::WRITE_ZEROES if flags & nvm::MAY_DEALLOCATE != 0 => Op::Unmap,
            nvm::WRITE_ZEROES => Op::Zero,
            nvm::DATASET_MANAGEMENT => Op::Discard,
            _ => return Err(Status::INVALID_OPCODE),
        };
        match (command.namespace.get(), op) {
            _ if command.is_fused() => return Err(Status::INVALID_FIELD),
            (NAMESPACE | ALL_NAMESPACES, Op::Flush) => return Ok(Plan::FLUSH),
            (NAMESPACE, _) if op.writes() && self.disk.read_only => {
                return Err(Status::WRITE_PROTECTED);
            }
            (NAMESPACE, Op::Discard) => {
                let data_len = ((dword(command, 0) & 0xff) + 1) * 16;
                let op = (dword(command, 1) & nvm::DEALLOCATE != 0).then_some(op);
                return Ok(Plan { opcode, op, data_len, ..Plan::FLUSH });
            }
            (NAMESPACE, _) => {}
            (ALL_NAMESPACES, _) => return Err(Status::INVALID_FIELD),
            _ => return Err(Status::INVALID_NAMESPACE),
        }
        let blocks = u32::from(words(command, 2)[0]) + 1;
        let data_len = if op.has_data() { blocks * self.disk.block_size } else { 0 };
        if data_len > controller.profile.max_transfer {
            return Err(Status::INVALID_FIELD);
        }
        let Range { start, end } = self.bytes_of(qword(command, 0), blocks.into())?;
        let write_through = flags & nvm::FORCE_UNIT_ACCESS != 0 || !controller.features.write_cache;
        Ok(Plan { opcode, op: Some(op), offset: start, len: end - start, write_through, data_len })
    }

    /// `data` holds the plan's `data_len`, and is left empty. `volatile` says that the host can
    /// still change it. Returns the outcome, unless [`Self::complete`] will.
    #[inline]
    pub fn start(
        &mut self,
        tag: T,
        plan: Plan,
        data: &mut Vec<Slice>,
        volatile: bool,
        port: &mut dyn Port,
    ) -> Option<Outcome> {
        let Plan { offset, len, write_through, .. } = plan;
        let prepared = match (plan.op, plan.opcode) {
            // Only shutdowns, over and over, get past `takes_commands`.
            _ if self.jobs.len() >= 2 * MAX_JOBS => Err(Status::INTERNAL_ERROR),
            (Some(op), nvm::COMPARE) => self.prepare_to_compare(plan, data).map(|rest| (op, rest)),
            (Some(op), nvm::DATASET_MANAGEMENT) => {
                self.read_ranges(plan, data).map(|rest| (op, rest))
            }
            (Some(op), _) => Ok((op, Rest::Nothing)),
            (None, _) => Err(Status::SUCCESS),
        };
        let (op, rest) = match prepared {
            Ok(prepared) => prepared,
            Err(status) => {
                data.clear();
                return Some(if status == Status::SUCCESS { Ok(0) } else { Err(status) });
            }
        };
        let token = self.jobs.insert(Job { tag: Some(tag), op, rest, abandoned: None });
        if op == Op::Discard {
            data.clear();
            self.deallocate_next(token, port);
            return None;
        }
        if op.has_data() {
            self.counts.bytes[usize::from(op.writes())] += len;
            self.counts.commands[usize::from(op.writes())] += 1;
        }
        port.submit(
            Request { token: token as u64, op, offset, len, write_through, volatile },
            data,
        );
        None
    }

    fn prepare_to_compare(&mut self, plan: Plan, data: &mut Vec<Slice>) -> Outcome<Rest> {
        let read = Slice::anonymous(plan.data_len as usize).or(Err(Status::INTERNAL_ERROR))?;
        self.compares += 1;
        Ok(Rest::Compare(read.clone(), std::mem::replace(data, vec![read])))
    }

    fn read_ranges(&self, plan: Plan, data: &[Slice]) -> Outcome<Rest> {
        let mut all = [BlockRange::new_zeroed(); MAX_RANGES];
        let given = &mut all[..plan.data_len as usize / size_of::<BlockRange>()];
        gather(data, 0, given.as_mut_bytes());
        let ranges = given.iter().map(|it| self.bytes_of(it.start.get(), it.blocks.get().into()));
        ranges.collect::<Outcome<_>>().map(Rest::Ranges)
    }

    fn deallocate_next(&mut self, token: usize, port: &mut dyn Port) {
        let Rest::Ranges(ranges) = &mut self.jobs[token].rest else { return };
        let Range { start: offset, end } = ranges.pop().unwrap_or_default();
        let (token, op, len) = (token as u64, Op::Discard, end - offset);
        port.submit(
            Request { token, op, offset, len, write_through: false, volatile: false },
            &mut Vec::new(),
        );
    }

    pub fn has_work(&self) -> bool {
        !self.continued.is_empty()
    }

    /// Goes on with the jobs that take several requests. Returns whether there were any.
    #[inline]
    pub fn poll(&mut self, port: &mut dyn Port) -> bool {
        let any = self.has_work();
        while let Some(token) = self.continued.pop() {
            self.deallocate_next(token, port);
        }
        any
    }

    /// Takes the router's answer. Returns the command that has ended with it, if any.
    #[inline]
    pub fn complete(&mut self, token: u64, status: Routed) -> Option<(T, Outcome)> {
        let token = usize::try_from(token).ok()?;
        let job = self.jobs.get(token)?;
        let has_more = matches!(&job.rest, Rest::Ranges(ranges) if !ranges.is_empty());
        if has_more && status == Routed::Ok && job.abandoned.is_none() {
            self.continued.push(token);
            return None;
        }
        let Job { tag, op, rest, abandoned } = self.jobs.remove(token);
        self.compares -= usize::from(matches!(rest, Rest::Compare(..)));
        self.orphans -= usize::from(tag.is_none());
        let outcome = match (status, &rest) {
            (Routed::Ok, Rest::Compare(read, expected)) if !are_equal(read, expected) => {
                Err(Status::COMPARE_FAILURE)
            }
            (Routed::Ok, _) if has_more => Err(abandoned.unwrap_or(Status::ABORTED)),
            (Routed::Ok, _) => Ok(0),
            // The host has lost patience with a write that waits for space. Linux gives up after five
            // more attempts if it hears "aborted", and starts afresh after an error of the path.
            (Routed::NoSpace | Routed::Full, _) if abandoned.is_some() => Err(Status::PATH_ERROR),
            (Routed::NoSpace | Routed::Full, _) => Err(Status::CAPACITY_EXCEEDED),
            (Routed::ReadOnly, _) => Err(Status::WRITE_PROTECTED),
            _ => {
                self.counts.media_errors += 1;
                Err(if op == Op::Read { Status::UNRECOVERED_READ } else { Status::WRITE_FAULT })
            }
        };
        Some((tag?, outcome))
    }

    pub fn is_abandoned(&self, token: u64) -> bool {
        let job = usize::try_from(token).ok().and_then(|token| self.jobs.get(token));
        job.is_none_or(|job| job.abandoned.is_some())
    }

    /// Has these jobs end soon, rather than wait for space or go on to further ranges.
    pub fn abandon(&mut self, status: Status, picks: impl Fn(&T) -> bool) {
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| job.tag.as_ref().is_some_and(&picks))
        {
            job.abandoned.get_or_insert(status);
        }
    }

    pub fn orphan(&mut self, picks: impl Fn(&T) -> bool) {
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| job.tag.as_ref().is_some_and(&picks))
        {
            (job.tag, job.abandoned) = (None, Some(Status::ABORTED));
            self.orphans += 1;
        }
    }
}

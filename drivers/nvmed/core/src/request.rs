//! A client's request: checking it against its volume, and cutting it into commands.
//!
//! This is the only way from a client to the drive. So a client reaches only the blocks of its
//! own volume, and only with the five commands that are made here.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use vblk_nvme::command::{BlockRange, halves, nvm};
use vblk_nvme::{Command, PAGE_BYTES};
use vblk_ring::{Op, Status};

use crate::memory::{Access, ZEROS};
use crate::partition::Partition;
use crate::pointer::Pointer;
use crate::{Dma, Drive, Namespace, Run};

/// Enough for 128 KiB of scattered pages; a request with more makes its list grow once.
const USUAL_RUNS: usize = 36;
/// The most that is written from the page of zeros by one command.
const ZERO_PAGES: usize = 64;

/// The part of a namespace that a client may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Volume {
    pub namespace: Namespace,
    start: u64,
    blocks: u64,
}

impl Volume {
    pub fn whole(namespace: Namespace) -> Self {
        Self { namespace, start: 0, blocks: namespace.blocks }
    }

    pub fn part(namespace: Namespace, partition: &Partition) -> Self {
        Self { namespace, start: partition.start, blocks: partition.blocks }
    }

    pub fn bytes(&self) -> u64 {
        self.blocks << self.namespace.block_shift
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// Comes back with its status.
    pub tag: u64,
    pub op: Op,
    pub volume: &'a Volume,
    /// In bytes, from the start of the volume.
    pub offset: u64,
    pub len: u64,
}

/// A request that has been accepted.
pub(crate) struct Job {
    pub tag: u64,
    /// Its first error.
    pub status: Status,
    /// Its commands that have not ended.
    pub commands: u16,
    /// It is on the list of those that have more to send.
    pub is_waiting: bool,
    /// If it makes zeros, it does so by that command, and not by writing them.
    pub uses_write_zeroes: bool,
    op: Op,
    namespace: u32,
    block_shift: u8,
    unmaps: bool,
    boundary: u16,
    first_block: u64,
    /// What is left to be sent. A flush counts as one block.
    block: u64,
    blocks: u64,
    sent_bytes: u64,
    runs: Vec<Run>,
}

impl Job {
    pub fn new() -> Self {
        Self {
            tag: 0,
            status: Status::Ok,
            commands: 0,
            is_waiting: false,
            uses_write_zeroes: false,
            op: Op::Flush,
            namespace: 0,
            block_shift: 0,
            unmaps: false,
            boundary: 0,
            first_block: 0,
            block: 0,
            blocks: 0,
            sent_bytes: 0,
            runs: Vec::with_capacity(USUAL_RUNS),
        }
    }

    /// Becomes `request`, or returns its status if the drive need not hear of it.
    #[inline]
    pub fn accept(
        &mut self,
        drive: &Drive,
        request: Request,
        runs: impl IntoIterator<Item = Run>,
    ) -> Option<Status> {
        let Request { tag, op, volume, offset, len } = request;
        let Namespace { id, block_shift, unmaps, boundary, read_only, .. } = volume.namespace;
        self.runs.clear();
        let (mut given, mut bits) = (0, 0);
        for run in runs {
            (given, bits) = (given + run.len, bits | run.address | run.len);
            match self.runs.last_mut() {
                Some(last) if last.address + last.len == run.address => last.len += run.len,
                _ => self.runs.push(run),
            }
        }
        let inside = offset <= volume.bytes() && len <= volume.bytes() - offset;
        let aligned = (offset | len) & ((1 << block_shift) - 1) == 0 && bits % 4 == 0;
        let blocks = match op {
            Op::Flush if drive.volatile_cache => 1,
            Op::Flush => return Some(Status::Ok),
            _ if op.is_query() || !inside || !aligned => return Some(Status::Invalid),
            _ if given != if op.has_data() { len } else { 0 } => return Some(Status::Invalid),
            _ if op.writes() && read_only => return Some(Status::ReadOnly),
            _ if len == 0 || (op == Op::Discard && !drive.deallocate) => return Some(Status::Ok),
            _ => len >> block_shift,
        };
        (self.tag, self.op, self.status, self.sent_bytes) = (tag, op, Status::Ok, 0);
        (self.namespace, self.block_shift, self.unmaps) = (id, block_shift, unmaps);
        (self.block, self.blocks) = (volume.start + (offset >> block_shift), blocks);
        self.first_block = self.block;
        self.boundary = if op.has_data() { boundary } else { 0 };
        self.is_waiting = true;
        None
    }

    /// Has all of its zeros written, unless it is doing so already.
    pub fn start_over_with_writes(&mut self) {
        if core::mem::take(&mut self.uses_write_zeroes) {
            self.blocks += self.block - self.first_block;
            self.block = self.first_block;
        }
    }

    /// Whether more commands have to be sent for it.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.blocks > 0 && self.status == Status::Ok
    }

    /// Makes the next command, with its list at `list`. Fails the job if it cannot.
    #[inline]
    pub fn next_command(
        &mut self,
        drive: &Drive,
        memory: &impl Dma,
        list: usize,
    ) -> Option<Command> {
        let mut blocks = self.blocks.min(drive.max_blocks(self.block_shift));
        if self.boundary != 0 {
            blocks = blocks.min(u64::from(self.boundary) - self.block % u64::from(self.boundary));
        }
        let opcode = if self.op == Op::Read { nvm::READ } else { nvm::WRITE };
        let mut command = Command::new(opcode, self.namespace, halves(self.block));
        let (pointer, shift) = (Pointer { memory, list, sgl: drive.sgl }, self.block_shift);
        let mut flags = 0;
        match self.op {
            Op::Flush => {
                self.blocks = 0;
                return Some(Command::new(nvm::FLUSH, self.namespace, []));
            }
            Op::Discard => {
                let count = self.blocks.try_into().unwrap_or(u32::MAX);
                let (attributes, start) = (0.into(), self.block.into());
                memory.store(list, &BlockRange { attributes, blocks: count.into(), start });
                (self.block, self.blocks) =
                    (self.block + u64::from(count), self.blocks - u64::from(count));
                let dwords = [0, nvm::DEALLOCATE];
                let mut command = Command::new(nvm::DATASET_MANAGEMENT, self.namespace, dwords);
                // Some drives fetch 4 KiB of ranges, however few there are.
                command.data = [list, ZEROS].map(|at| memory.address_of(at).into());
                return Some(command);
            }
            Op::Zero | Op::Unmap if self.uses_write_zeroes => {
                command.opcode = nvm::WRITE_ZEROES;
                flags = if self.op == Op::Unmap && self.unmaps { nvm::MAY_DEALLOCATE } else { 0 };
            }
            Op::Zero | Op::Unmap => {
                let page = Run { address: memory.address_of(ZEROS), len: PAGE_BYTES as u64 };
                let zeros = core::iter::repeat_n(page, ZERO_PAGES);
                blocks = pointer.point(&mut command, zeros, (0, blocks << shift), shift) >> shift;
            }
            _ => {
                let (runs, part) = (self.runs.iter().copied(), (self.sent_bytes, blocks << shift));
                blocks = pointer.point(&mut command, runs, part, shift) >> shift;
            }
        }
        // A block is scattered in a way that this drive cannot follow.
        let Some(last) = blocks.checked_sub(1) else {
            self.status = Status::Invalid;
            return None;
        };
        command.dwords[2] = (flags | halves(last)[0]).into();
        (self.block, self.blocks) = (self.block + blocks, self.blocks - blocks);
        self.sent_bytes += blocks << shift;
        Some(command)
    }
}

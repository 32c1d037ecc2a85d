//! Keeps a mirror's sums as its writes pass, and verifies its reads against them.
//!
//! What must stay true: a block's sum is that of its data on the legs in sync, or else
//! [`UNKNOWN`]. So a write makes its sums unknown when it goes to the legs, and sets them when one
//! of those has taken it. A read that fails its check is not judged here. It may have raced a
//! write, or its client may have changed the buffer, so the mirror reads the legs again.

use vblk_os::Slice;
use vblk_ring::{Extent, Op, Outcome, Status};
use vblk_sums::{BLOCK, Flag, Slot, Table, UNKNOWN, ZEROS, sum_of};

use crate::buffers::{BufferPool, LARGEST_BUFFER};
use crate::data::Lists;
use crate::request::{Id, Request};

pub(crate) const BLOCK_BYTES: u64 = BLOCK as u64;
#[expect(clippy::cast_possible_truncation, reason = "a buffer fits into memory")]
const MOST_BLOCKS: usize = LARGEST_BUFFER as usize / BLOCK;

/// How a request to a mirror is checked.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Check {
    /// It has no data, or that has no sums.
    #[default]
    None,
    /// It is for whole blocks.
    Whole(Slot),
    /// It is for a part of one block. All of that block is read into a private buffer first.
    Part(Slot),
    /// It is a write of a part, and its buffer now holds the whole new block.
    Merged(Slot),
}

/// What the table has for the start of an extent.
pub(crate) struct Lookup {
    /// How much of the extent can be checked as one request.
    pub len: u64,
    /// `None` if the mirror has to be called first.
    pub check: Option<Check>,
}

pub(crate) struct Checker {
    table: Table,
    /// By request: the sums of a write that is on its way.
    pending: Vec<[u32; MOST_BLOCKS]>,
}

/// Gives `each` the sum of every block in `slices`, until it returns false.
#[inline]
fn all_sums(slices: impl Iterator<Item = Slice>, mut each: impl FnMut(u32) -> bool) -> bool {
    // A block that lies in several slices is put together here.
    let (mut joined, mut filled) = (None, 0);
    for slice in slices {
        let mut at = 0;
        while at < slice.len() {
            let len = (BLOCK - filled).min(slice.len() - at);
            let sum = if len == BLOCK {
                Some(slice.digest(at, BLOCK, sum_of))
            } else {
                let joined = joined.get_or_insert([0; BLOCK]);
                slice.read(at, &mut joined[filled..filled + len]);
                filled = (filled + len) % BLOCK;
                (filled == 0).then(|| sum_of(joined))
            };
            if sum.is_some_and(|sum| !each(sum)) {
                return false;
            }
            at += len;
        }
    }
    true
}

impl Checker {
    pub fn new(table: Table) -> Self {
        Self { table, pending: Vec::new() }
    }

    /// `is_granted` says that the mirror itself has routed the request. It waits for such a request
    /// before it evicts the page, so a page that is leaving will do.
    #[inline]
    pub fn look_up(&self, op: Op, extent: Extent, is_granted: bool) -> Lookup {
        let Extent { offset, len, .. } = extent;
        let covered = self.table.covered();
        if offset >= covered || matches!(op, Op::Flush | Op::IsBlank) {
            return Lookup { len, check: Some(Check::None) };
        }
        let len = len.min(covered - offset);
        // A hole on a leg may be a lost write, so the mirror answers these from the sums.
        if op.is_query() {
            return Lookup { len, check: is_granted.then_some(Check::None) };
        }
        let (span, skew) = (self.table.page_span(), offset % BLOCK_BYTES);
        let is_part = skew != 0 || len < BLOCK_BYTES;
        let len = match op {
            _ if is_part => len.min(BLOCK_BYTES - skew),
            Op::Write => (len - len % BLOCK_BYTES).min(LARGEST_BUFFER),
            _ => len - len % BLOCK_BYTES,
        };
        let slot = self.table.find(offset / span);
        let slot = slot.filter(|slot| is_granted || !self.table.has(*slot, Flag::Leaving));
        slot.inspect(|slot| self.table.set(*slot, Flag::Used));
        let check = slot.map(if is_part { Check::Part } else { Check::Whole });
        Lookup { len: len.min(span - offset % span), check }
    }

    /// Whether `data` is what the whole blocks of `extent` should hold.
    #[inline]
    fn verifies(&self, slot: Slot, extent: Extent, data: impl Iterator<Item = Slice>) -> bool {
        let mut positions = self.table.positions(extent.offset, extent.len);
        let matches = |sum| positions.next().is_some_and(|at| self.table.sum(slot, at) == sum);
        // An eviction does not wait for reads, so the slot may have another page by now.
        all_sums(data, matches)
            && self.table.page_in(slot) == Some(extent.offset / self.table.page_span())
    }

    /// Whether a read that is not of a part has brought the right data, as far as is known.
    #[inline]
    pub fn verifies_read(&self, request: &Request, lists: &Lists) -> bool {
        let Check::Whole(slot) = request.check else { return true };
        self.verifies(slot, request.extent, lists.slices(&request.data, request.extent.len))
    }

    /// Precedes a write of whole blocks. `data` cannot change any more, and is empty for zeros.
    #[inline]
    pub fn begin_write(
        &mut self,
        id: Id,
        slot: Slot,
        extent: Extent,
        data: impl Iterator<Item = Slice>,
    ) {
        for position in self.table.positions(extent.offset, extent.len) {
            self.table.set_sum(slot, position, UNKNOWN);
        }
        self.table.set(slot, Flag::Unsaved);
        if self.pending.len() <= id as usize {
            self.pending.resize(id as usize + 1, [ZEROS; MOST_BLOCKS]);
        }
        self.pending[id as usize] = [ZEROS; MOST_BLOCKS];
        let mut pending = self.pending[id as usize].iter_mut();
        all_sums(data, |sum| pending.next().map(|it| *it = sum).is_some());
    }

    /// Follows the legs of a request. Leaves a write of a part [`Check::Merged`], if it is to go on.
    #[inline]
    pub fn finish(&self, id: Id, request: &mut Request, buffers: &BufferPool, lists: &Lists) {
        let (writes, has_failed) = (request.op.writes(), request.outcome.status() != Status::Ok);
        let is_verified = match request.check {
            Check::Whole(slot) | Check::Merged(slot) if writes => {
                return self.end_write(id, slot, request);
            }
            // The failure of a read is told as it is. A write has not got as far as that.
            _ if has_failed => !writes,
            Check::Part(slot) => self.use_part(slot, request, buffers, lists),
            _ => self.verifies_read(request, lists),
        };
        if !is_verified {
            request.outcome = Outcome::unverified(&request.route.legs);
        }
    }

    /// Verifies the block that has been read for a part of it. Then it gives a read that part, or
    /// puts a write's data in its place. So no rot beside a write gets a good sum.
    #[expect(clippy::cast_possible_truncation, reason = "less than a block")]
    fn use_part(
        &self,
        slot: Slot,
        request: &mut Request,
        pool: &BufferPool,
        lists: &Lists,
    ) -> bool {
        let block = pool.bytes_of(request.buffer, BLOCK_BYTES).expect("a part has a buffer");
        let Extent { offset, len, .. } = request.extent;
        let part = block.slice((offset % BLOCK_BYTES) as usize, len as usize);
        if !self.verifies(slot, request.extent.rounded_to(BLOCK_BYTES), std::iter::once(block)) {
            return false;
        }
        if request.op.writes() {
            lists.gather(&request.data, &part);
            request.check = Check::Merged(slot);
        } else {
            lists.scatter(&request.data, &part);
        }
        true
    }

    #[inline]
    fn end_write(&self, id: Id, slot: Slot, request: &Request) {
        let is_taken = |(child, status)| status == Status::Ok && self.table.is_in_sync(child);
        if request.outcome.iter().any(is_taken) {
            // Only zeros are written in runs that are longer than `pending`.
            let sums = self.pending[id as usize].iter().chain(std::iter::repeat(&ZEROS));
            let Extent { offset, len, .. } = request.extent;
            for (position, sum) in self.table.positions(offset, len).zip(sums) {
                self.table.set_sum(slot, position, *sum);
            }
            self.table.set(slot, Flag::Unsaved);
        }
    }
}

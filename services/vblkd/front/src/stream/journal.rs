//! Records in kept memory that change in transactions, whenever the process may be killed.
//!
//! Before a record is overwritten, its old bytes go into an undo log. [`Records::commit`] empties
//! the log with one store. A successor puts back whatever the log holds, and so finds all records
//! as they were at the last commit.

use std::sync::atomic::{AtomicU32, Ordering, compiler_fence};

use vblk_os::Slice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Damaged;

/// Several times what the largest transaction stores. Only the pages that are used cost memory.
pub const LOG_BYTES: usize = 64 << 10;

/// Follows the old bytes in the log, so that the log can be read backwards.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    offset: u32,
    len: u32,
}

/// A range of the records. Its clones and parts share one transaction.
#[derive(Clone)]
pub struct Records {
    /// The log's length, and then every record.
    all: Slice,
    log: Slice,
    /// Where this range starts in `all`.
    start: usize,
}

/// Narrows an offset or a length in a stream's memory, which is far smaller than 4 GiB.
#[inline]
pub fn narrow(value: usize) -> u32 {
    value.try_into().expect("an offset in a stream's memory")
}

impl Records {
    /// What precedes the first record.
    pub const OVERHEAD: usize = 8;

    /// Undoes the transaction that a predecessor left open. Being killed here does no harm, as
    /// the log stays whole until all of it has been undone.
    pub fn recover(all: Slice, log: Slice) -> Result<Self, Damaged> {
        let records = Self { all, log, start: Self::OVERHEAD };
        let mut end = records.log_len().load(Ordering::Relaxed) as usize;
        while end > 0 {
            end = records.undo(end).ok_or(Damaged("undo log"))?;
        }
        records.commit();
        Ok(records)
    }

    /// Undoes the entry that ends at `end` in the log. Returns where it starts.
    fn undo(&self, end: usize) -> Option<usize> {
        let at = end.checked_sub(size_of::<Entry>())?;
        let Entry { offset, len } = self.log.get(at, size_of::<Entry>())?.load(0);
        let (offset, len) = (offset as usize, len as usize);
        let start = at.checked_sub(len).filter(|_| offset >= Self::OVERHEAD)?;
        may_be_killed();
        self.all.get(offset, len)?.copy_from(0, &self.log.slice(start, len));
        Some(start)
    }

    /// The records from `offset` on.
    pub fn from(&self, offset: usize) -> Self {
        Self { start: self.start + offset, ..self.clone() }
    }

    #[inline]
    pub fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        self.all.load(self.start + offset)
    }

    /// Changes a record as part of the open transaction.
    #[inline]
    pub fn store<T: FromBytes + IntoBytes + Immutable>(&self, offset: usize, value: &T) {
        let (at, len) = (self.start + offset, size_of::<T>());
        let end = self.log_len().load(Ordering::Relaxed) as usize;
        self.log.store(end, &self.all.load::<T>(at));
        self.log.store(end + len, &Entry { offset: narrow(at), len: narrow(len) });
        self.set_log_len(end + len + size_of::<Entry>());
        self.all.store(at, value);
    }

    /// Makes every store since the last commit final.
    #[inline]
    pub fn commit(&self) {
        self.set_log_len(0);
    }

    #[inline]
    fn log_len(&self) -> &AtomicU32 {
        self.all.atomic_u32(0).expect("aligned records")
    }

    /// A killed process has made exactly the stores before some instruction, so it is only the
    /// compiler that has to be kept from reordering them.
    #[inline]
    fn set_log_len(&self, len: usize) {
        may_be_killed();
        compiler_fence(Ordering::SeqCst);
        self.log_len().store(narrow(len), Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        may_be_killed();
    }
}

/// Marks a point at which the unit tests try a kill.
#[inline]
pub fn may_be_killed() {
    #[cfg(all(test, target_os = "linux"))]
    super::tests::count_down();
}

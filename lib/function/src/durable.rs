//! Tells a successor whether all that the function itself has written is durable.
//!
//! If so, it need not flush before it opens. That flush takes as long as writing out everything that
//! clients have left in the child's cache, and they all wait for it.

use std::cell::Cell;

use vblk_os::Slice;
use vblk_ring::{Op, Status};

/// For a function that has one child.
pub(crate) struct Durability {
    /// The keep's last byte, which is 1 while all is durable.
    flag: Slice,
    /// The ticket of a flush that covers every write so far.
    covering_flush: Cell<Option<u32>>,
}

impl Durability {
    pub fn new(keep: &Slice) -> Self {
        Self { flag: keep.slice(keep.len() - 1, 1), covering_flush: Cell::new(None) }
    }

    pub fn is_all_durable(&self) -> bool {
        self.flag.load::<u8>(0) == 1
    }

    /// Precedes each of the function's own requests. `is_alone` says that no other is under way.
    pub fn begin(&self, op: Op, ticket: u32, is_alone: bool) {
        match op {
            Op::Read => {}
            Op::Flush if is_alone => self.covering_flush.set(Some(ticket)),
            Op::Flush => {}
            _ => self.doubt(),
        }
    }

    pub fn end(&self, ticket: u32, status: Status) {
        if status != Status::Ok {
            self.doubt();
        } else if self.covering_flush.get() == Some(ticket) {
            self.covering_flush.set(None);
            self.flag.store(0, &1u8);
        }
    }

    fn doubt(&self) {
        self.covering_flush.set(None);
        self.flag.store(0, &0u8);
    }
}

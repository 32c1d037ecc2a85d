//! A node's entry in the stack's record, as the supervisor keeps it: changed in memory at once, and
//! on disk a little later or not at all.

use std::collections::VecDeque;

use serde_json::Value;
use vblk_function::control::{Order, Remembered};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Medium {
    #[default]
    Writable,
    /// A write fails, and voids the notes that were there.
    Full,
    /// A write fails, and leaves them.
    ReadOnly,
}

#[derive(Default)]
pub struct Record {
    pub medium: Medium,
    pub identity: Option<String>,
    pub stored: Value,
    latest: Value,
    /// Notes on their way to the disk, with the ticket of the process that still waits for them.
    writes: VecDeque<(Value, Option<u32>)>,
}

impl Record {
    /// What a new process is told. Its predecessor gets no more answers.
    pub fn tell_process(&mut self) -> Remembered {
        self.writes.iter_mut().for_each(|(_, ticket)| *ticket = None);
        let (identity, notes) = (self.identity.clone(), self.latest.clone());
        Remembered { identity, notes, ..Remembered::default() }
    }

    pub fn take(&mut self, ticket: u32, notes: Value) {
        self.latest = notes.clone();
        self.writes.push_back((notes, Some(ticket)));
    }

    pub fn is_busy(&self) -> bool {
        !self.writes.is_empty()
    }

    /// May finish one write. Returns the answer to it.
    pub fn turn(&mut self) -> Option<Order> {
        if !self.is_busy() || fastrand::u8(..4) > 0 {
            return None;
        }
        let (notes, ticket) = self.writes.pop_front()?;
        let is_erasing = notes.is_null();
        match self.medium {
            Medium::Writable => self.stored = notes,
            Medium::Full => self.stored = Value::Null,
            Medium::ReadOnly => {}
        }
        let is_durable = self.medium == Medium::Writable || (is_erasing && self.stored.is_null());
        Some(Order::Remembered { ticket: ticket?, is_durable })
    }

    /// The supervisor has died, with what it had not written.
    pub fn reopen(&mut self) {
        self.writes.clear();
        self.latest = self.stored.clone();
    }
}

//! The records of a connection's queue and slots, from which a successor rebuilds them.

use vblk_nvme::Command;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{LARGE_BUFFERS, MAX_TRANSFER, SLOT_BYTES, SLOTS, Slot, Slots};
use crate::nvme_tcp::target::{Queue, SESSION_BYTES, Target};
use crate::stream::Damaged;

const TAKEN_AT: usize = 0;
const QUEUE_AT: usize = TAKEN_AT + size_of::<u64>();
const SLOTS_AT: usize = QUEUE_AT + size_of::<Queue>();
const SLOT_RECORD_BYTES: usize = size_of::<Status>() + size_of::<Command>();
/// Only an admin queue has one.
const SESSION_AT: usize = status_at(SLOTS);
pub const RECORD_BYTES: usize = SESSION_AT + SESSION_BYTES;

const fn status_at(number: u8) -> usize {
    SLOTS_AT + number as usize * SLOT_RECORD_BYTES
}

const fn command_at(number: u8) -> usize {
    status_at(number) + size_of::<Status>()
}

/// A [`Slot`], less its command.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Status {
    len: u32,
    received: u32,
    requested: u32,
    /// [`NEVER_USED`], [`FREE`] or [`USED`].
    usage: u8,
    is_garbled: u8,
    sends_data: u8,
    awaits_event: u8,
    /// One more than the number of its large buffer, or zero.
    large: u8,
    reserved: [u8; 7],
}

/// Slots come into use in order, so none after such a one has been used either.
const NEVER_USED: u8 = 0;
const FREE: u8 = 1;
const USED: u8 = 2;

impl Slot {
    pub(super) fn capacity(&self) -> u32 {
        if self.large.is_some() { MAX_TRANSFER } else { SLOT_BYTES }
    }

    fn is_sound(&self) -> bool {
        self.len.max(self.received).max(self.requested) <= self.capacity()
            && (self.requested == 0 || (self.received <= self.requested && !self.awaits_event))
    }
}

impl Slots {
    /// Records a new command, but not yet the rest of its slot.
    #[inline]
    pub(super) fn save_command(&self, number: u8) {
        self.records.store(TAKEN_AT, &self.taken);
        self.records.store(command_at(number), &self.slots[usize::from(number)].command);
    }

    #[inline]
    pub(super) fn save_slot(&self, number: u8) {
        let slot = &self.slots[usize::from(number)];
        let status = Status {
            len: slot.len,
            received: slot.received,
            requested: slot.requested,
            usage: USED,
            is_garbled: slot.is_garbled.into(),
            sends_data: slot.sends_data.into(),
            awaits_event: slot.awaits_event.into(),
            large: slot.large.map_or(0, |large| large + 1),
            reserved: [0; 7],
        };
        self.records.store(status_at(number), &status);
    }

    #[inline]
    pub(super) fn save_as_free(&self, number: u8) {
        self.records.store(status_at(number), &Status { usage: FREE, ..Status::new_zeroed() });
    }

    pub(super) fn save_queue(&self, queue: Queue) {
        self.records.store(QUEUE_AT, &queue);
    }

    /// Records the controller, if this is its admin queue. That is part of the transaction that
    /// queues a command's response, so each admin command takes effect exactly once.
    #[inline]
    pub(super) fn save_session(&self, target: &Target) {
        if let Some(queue) = self.queue.filter(|queue| queue.id == 0) {
            target.save_session(queue, &self.records.from(SESSION_AT));
        }
    }

    /// Gives the target the controller, if this is its admin queue.
    pub fn restore_session(&self, target: &mut Target) -> Result<(), Damaged> {
        let Some(queue) = self.queue.filter(|queue| queue.id == 0) else { return Ok(()) };
        target.restore_session(queue, self.connection, self.here, &self.records.from(SESSION_AT))
    }

    /// Fills new slots from their records. `answered` are those that have a response queued.
    pub(super) fn restore(&mut self, mut answered: Vec<usize>) -> Result<(), Damaged> {
        self.taken = self.records.load(TAKEN_AT);
        self.queue = Some(self.records.load::<Queue>(QUEUE_AT)).filter(|queue| queue.entries > 0);
        for number in 0..SLOTS {
            let status: Status = self.records.load(status_at(number));
            match status.usage {
                NEVER_USED => break,
                FREE => {
                    self.slots.push(Slot::new(Command::new_zeroed(), 0));
                    self.free.insert(0, number);
                    continue;
                }
                USED => self.restore_slot(number, &status)?,
                _ => return Err(Damaged("commands")),
            }
            let slot = &self.slots[usize::from(number)];
            if slot.requested > 0 || slot.awaits_event {
                continue;
            }
            match answered.iter().position(|other| *other == usize::from(number)) {
                Some(at) => drop(answered.swap_remove(at)),
                None => self.inherited.push(number),
            }
        }
        if answered.is_empty() { Ok(()) } else { Err(Damaged("responses")) }
    }

    fn restore_slot(&mut self, number: u8, status: &Status) -> Result<(), Damaged> {
        let slot = Slot {
            command: self.records.load(command_at(number)),
            len: status.len,
            received: status.received,
            requested: status.requested,
            is_garbled: status.is_garbled != 0,
            sends_data: status.sends_data != 0,
            awaits_event: status.awaits_event != 0,
            large: status.large.checked_sub(1),
        };
        let is_free = |large| large < LARGE_BUFFERS && self.free_large.contains(&large);
        if !slot.is_sound() || !slot.large.is_none_or(is_free) {
            return Err(Damaged("commands"));
        }
        self.free_large.retain(|large| Some(*large) != slot.large);
        self.slots.push(slot);
        Ok(())
    }
}

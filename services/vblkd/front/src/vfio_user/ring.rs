//! What submission and completion queues have in common (4.1), and the shadow doorbells (7.13).

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use vblk_nvme::{Command, Completion, PAGE_BYTES};
use vblk_os::Slice;
use zerocopy::IntoBytes;

use super::record::Record;
use crate::guest_memory::{GuestAddress, Memory};

/// Where a completion has its phase tag, in the lowest bit of a word.
const PHASE_AT: usize = std::mem::offset_of!(Completion, tagged_status);

/// What a snapshot has of a ring.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Layout {
    address: u64,
    entries: u16,
    broken: bool,
}

pub struct Ring {
    address: u64,
    len: usize,
    /// `None` while the VMM has taken that memory away.
    bytes: Option<Slice>,
    entries: u16,
    pub head: u16,
    pub tail: u16,
    /// How many commands have been taken from it, or completions posted to it.
    pub count: u64,
    /// The tag of the next completion.
    phase: bool,
    /// The offset of its doorbell among all.
    pub doorbell: usize,
    /// Its doorbell was given a value that makes no sense. It is left alone until it is deleted.
    broken: bool,
}

fn slice_at(memory: &Memory, address: u64, len: usize) -> Option<Slice> {
    memory.find(GuestAddress(address)).and_then(|(region, offset)| region.get(offset, len))
}

impl Ring {
    /// `None` unless it lies, aligned, in one region of the guest's memory.
    pub fn new<T>(memory: &Memory, address: u64, entries: u16, doorbell: usize) -> Option<Self> {
        let layout = Layout { address, entries, broken: false };
        let ring = Self::restore::<T>(layout, memory, doorbell, 0, Some(0))?;
        ring.bytes.as_ref()?.atomic_u16(0)?;
        Some(ring)
    }

    /// `rung` is the last value of its doorbell. Without one, the ring starts out so that it
    /// accepts any value that its shadow doorbell can have.
    pub fn restore<T>(
        Layout { address, entries, broken }: Layout,
        memory: &Memory,
        doorbell: usize,
        count: u64,
        rung: Option<u64>,
    ) -> Option<Self> {
        i64::try_from(count).ok()?;
        let ours = u16::try_from(count.checked_rem(entries.into())?).ok()?;
        let len = usize::from(entries) * size_of::<T>();
        let bytes = slice_at(memory, address, len);
        let phase = (count / u64::from(entries)).is_multiple_of(2);
        let mut ring = Self {
            address,
            len,
            bytes,
            entries,
            head: ours,
            tail: ours,
            count,
            phase,
            doorbell,
            broken,
        };
        let theirs = match rung {
            Some(rung) => u16::try_from(rung).ok().filter(|it| *it < entries)?,
            None if ring.has_commands() => ours,
            None => ring.after(ours),
        };
        *(if ring.has_commands() { &mut ring.tail } else { &mut ring.head }) = theirs;
        Some(ring)
    }

    pub fn layout(&self) -> Layout {
        Layout { address: self.address, entries: self.entries, broken: self.broken }
    }

    pub fn remap(&mut self, memory: &Memory) {
        self.bytes = slice_at(memory, self.address, self.len);
    }

    /// No more commands are taken from it.
    pub fn close(&mut self) {
        self.broken = true;
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        !self.broken && self.bytes.is_some()
    }

    /// Whether it is a submission queue's.
    #[inline]
    fn has_commands(&self) -> bool {
        self.doorbell.is_multiple_of(8)
    }

    /// The tail or the head, whichever its doorbell moves.
    #[inline]
    pub fn host_index(&self) -> u16 {
        if self.has_commands() { self.tail } else { self.head }
    }

    #[inline]
    fn after(&self, index: u16) -> u16 {
        if index + 1 == self.entries { 0 } else { index + 1 }
    }

    #[inline]
    pub fn before_head(&self) -> u16 {
        self.head.checked_sub(1).unwrap_or(self.entries - 1)
    }

    #[inline]
    fn distance(&self, from: u16, to: u16) -> u16 {
        if to >= from { to - from } else { self.entries - from + to }
    }

    /// How many entries lie between the head and the tail.
    #[inline]
    pub fn used(&self) -> u16 {
        self.distance(self.head, self.tail)
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.after(self.tail) != self.head
    }

    /// Takes the host's new tail or head. Returns false if that breaks the queue.
    #[inline]
    pub fn accept(&mut self, value: u32) -> bool {
        let (is_tail, used) = (self.has_commands(), self.used());
        match u16::try_from(value).ok().filter(|new| *new < self.entries) {
            _ if self.broken => {}
            Some(new) if is_tail && self.distance(self.head, new) >= used => self.tail = new,
            Some(new) if !is_tail && self.distance(self.head, new) <= used => self.head = new,
            _ => {
                self.broken = true;
                return false;
            }
        }
        true
    }

    #[inline]
    pub fn take(&mut self) -> Option<Command> {
        let command = self.bytes.as_ref()?.load(usize::from(self.head) * size_of::<Command>());
        self.head = self.after(self.head);
        self.count += 1;
        Some(command)
    }

    /// Shows the host a completion. The ring must be open, and have room.
    #[inline]
    pub fn post(&mut self, completion: &Completion, record: &Record) {
        let Some(bytes) = &self.bytes else { return };
        let at = usize::from(self.tail) * size_of::<Completion>();
        let tagged = completion.tagged_status.get() | u16::from(self.phase);
        bytes.write(at, &completion.as_bytes()[..PHASE_AT]);
        if let Some(word) = bytes.atomic_u16(at + PHASE_AT) {
            word.store(tagged.to_le(), Ordering::Release);
        }
        self.count_post(record);
    }

    #[inline]
    fn count_post(&mut self, record: &Record) {
        self.tail = self.after(self.tail);
        self.phase ^= self.tail == 0;
        self.count += 1;
        record.set_count(self.doorbell, self.count);
    }

    /// Counts the completion at the tail, if the last router posted it and died before it could.
    /// Returns whether that was so.
    pub fn count_in_last_post(&mut self, record: &Record) -> bool {
        let at = usize::from(self.tail) * size_of::<Completion>() + PHASE_AT;
        let tag = self.bytes.as_ref().map(|bytes| bytes.load::<u8>(at) & 1);
        let was_posted = tag == Some(self.phase.into());
        if was_posted {
            // A head that only stands in for the shadow's has to stay just past the tail.
            let was_full = !self.has_room();
            self.count_post(record);
            if was_full {
                self.head = self.after(self.tail);
            }
        }
        was_posted
    }
}

/// The host's indices, and our event indices.
pub struct Shadow {
    pub addresses: [u64; 2],
    /// `None` unless both are in the guest's memory.
    pages: Option<[Slice; 2]>,
}

impl Shadow {
    pub fn new(memory: &Memory, addresses: [u64; 2]) -> Self {
        let [doorbells, events] = addresses
            .map(|it| slice_at(memory, it, PAGE_BYTES).filter(|it| it.atomic_u32(0).is_some()));
        Self { addresses, pages: doorbells.zip(events).map(Into::into) }
    }

    pub fn is_mapped(&self) -> bool {
        self.pages.is_some()
    }

    /// The host's index for `ring`, if it is not the one that we have.
    #[inline]
    pub fn news(&self, ring: &Ring) -> Option<u32> {
        let word = self.pages.as_ref()?[0].atomic_u32(ring.doorbell)?;
        Some(u32::from_le(word.load(Ordering::Acquire)))
            .filter(|it| *it != u32::from(ring.host_index()))
    }

    #[inline]
    fn store(&self, page: usize, ring: &Ring, index: u16) {
        if let Some(word) = self.pages.as_ref().and_then(|it| it[page].atomic_u32(ring.doorbell)) {
            word.store(u32::from(index).to_le(), Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn set_event(&self, ring: &Ring, index: u16) {
        self.store(1, ring, index);
    }

    /// Some hosts leave there what an earlier queue had, or tell us of the page only now.
    pub fn prepare(&self, ring: &Ring) {
        if ring.doorbell >= 8 {
            self.store(0, ring, ring.host_index());
            self.set_event(ring, ring.before_head());
        }
    }
}

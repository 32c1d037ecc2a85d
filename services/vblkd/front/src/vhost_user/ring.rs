//! A split virtqueue in guest memory (§2.7): its indices, its entries and its notifications.
//!
//! The guest may change any of it at any time. Each value is read once and then checked, and our
//! own positions are kept here, never read back.

use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use vblk_os::Slice;
use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::QueueError;
use crate::guest_memory::{Memory, UserAddress};

/// The most that virtio allows, and what crosvm uses.
pub const MAX_SIZE: u16 = 32768;

// Both rings are flags, an index, the entries and an event index (§2.7.6, §2.7.8).
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;

/// §2.7.5
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Descriptor {
    pub address: U64,
    pub len: U32,
    pub flags: U16,
    pub next: U16,
}
const _: () = assert!(size_of::<Descriptor>() == 16);

/// §2.7.8
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Used {
    head: U32,
    len: U32,
}
const _: () = assert!(size_of::<Used>() == 8);

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct Addresses {
    pub descriptors: UserAddress,
    pub available: UserAddress,
    pub used: UserAddress,
}

struct Areas {
    descriptors: Slice,
    available: Slice,
    used: Slice,
}

impl Areas {
    fn find(memory: &Memory, at: Addresses, size: u16) -> Option<Self> {
        let size = usize::from(size);
        let ring = |address, entry_len: usize| {
            let ring = memory.user_slice(address, ENTRIES + size * entry_len + size_of::<U16>())?;
            ring.atomic_u16(FLAGS).is_some().then_some(ring)
        };
        Some(Self {
            descriptors: memory.user_slice(at.descriptors, size * size_of::<Descriptor>())?,
            available: ring(at.available, size_of::<U16>())?,
            used: ring(at.used, size_of::<Used>())?,
        })
    }
}

#[inline]
fn load(ring: &Slice, offset: usize) -> u16 {
    ring.atomic_u16(offset).map_or(0, |word| u16::from_le(word.load(Ordering::Acquire)))
}

#[inline]
fn store(ring: &Slice, offset: usize, value: u16) {
    if let Some(word) = ring.atomic_u16(offset) {
        word.store(value.to_le(), Ordering::Release);
    }
}

#[inline]
fn event_offset(ring: &Slice) -> usize {
    ring.len() - size_of::<U16>()
}

pub struct Ring {
    areas: Areas,
    size: u16,
    event_idx: bool,
    pub next_available: u16,
    next_used: u16,
    published: u16,
}

impl Ring {
    pub fn new(
        memory: &Memory,
        at: Addresses,
        size: u32,
        base: u16,
        event_idx: bool,
    ) -> Result<Self, QueueError> {
        let valid = u16::try_from(size).ok().filter(|&n| n.is_power_of_two() && n <= MAX_SIZE);
        let size = valid.ok_or(QueueError::Size(size))?;
        let areas = Areas::find(memory, at, size).ok_or(QueueError::Rings)?;
        let used = load(&areas.used, INDEX);
        if event_idx {
            // §2.7.10.2
            store(&areas.used, FLAGS, 0);
        }
        Ok(Self { areas, size, event_idx, next_available: base, next_used: used, published: used })
    }

    /// Follows a change of the memory table. While the rings are not in it, the old mapping serves.
    pub fn remap(&mut self, memory: &Memory, at: Addresses) {
        if let Some(areas) = Areas::find(memory, at, self.size) {
            self.areas = areas;
        }
    }

    pub fn size(&self) -> u16 {
        self.size
    }

    #[inline]
    fn entry_at<T>(&self, index: u16) -> usize {
        ENTRIES + usize::from(index & (self.size - 1)) * size_of::<T>()
    }

    /// How many requests the driver says are waiting.
    #[inline]
    pub fn waiting(&self) -> u16 {
        load(&self.areas.available, INDEX).wrapping_sub(self.next_available)
    }

    /// The first of them.
    #[inline]
    pub fn next_head(&self) -> u16 {
        load(&self.areas.available, self.entry_at::<U16>(self.next_available))
    }

    #[inline]
    pub fn descriptor(&self, index: u16) -> Result<Descriptor, QueueError> {
        if index >= self.size {
            return Err(QueueError::Index);
        }
        Ok(self.areas.descriptors.load(usize::from(index) * size_of::<Descriptor>()))
    }

    /// The used index as the driver sees it.
    pub fn used_index(&self) -> u16 {
        self.published
    }

    pub fn used_head(&self, index: u16) -> Option<u16> {
        let used: Used = self.areas.used.load(self.entry_at::<Used>(index));
        u16::try_from(used.head.get()).ok().filter(|&head| head < self.size)
    }

    #[inline]
    pub fn push_used(&mut self, head: u16, len: u32) {
        let used = Used { head: u32::from(head).into(), len: len.into() };
        self.areas.used.store(self.entry_at::<Used>(self.next_used), &used);
        self.next_used = self.next_used.wrapping_add(1);
    }

    /// Shows the driver what was pushed. Returns whether it wants to be told (§2.7.7.2).
    pub fn publish(&mut self) -> bool {
        let (old, new) = (self.published, self.next_used);
        self.published = new;
        store(&self.areas.used, INDEX, new);
        // Either the driver sees the index, or we see its request for a call.
        fence(Ordering::SeqCst);
        let available = &self.areas.available;
        if self.event_idx {
            load(available, event_offset(available)).wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(load(available, FLAGS)) & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }

    /// §2.7.10. After asking for kicks, fence and then look at [`Self::waiting`] once more.
    pub fn want_kicks(&self, wanted: bool) {
        const _: () = assert!(VRING_USED_F_NO_NOTIFY == 1);
        let used = &self.areas.used;
        if self.event_idx {
            // The driver reaches an index that is just behind it only once in 65,536 requests.
            store(used, event_offset(used), self.next_available.wrapping_sub((!wanted).into()));
        } else {
            store(used, FLAGS, (!wanted).into());
        }
    }
}

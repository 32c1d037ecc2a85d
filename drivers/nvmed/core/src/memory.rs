//! Where everything is in the driver's DMA memory, and copying to and from it.

use core::sync::atomic::Ordering::Relaxed;

use vblk_nvme::{Command, PAGE_BYTES};
use zerocopy::{Immutable, IntoBytes};

use crate::Dma;

/// With more, the memory would be over 4 MiB, the most that Redox gives in one piece.
pub const MAX_QUEUES: usize = 16;
pub(crate) const QUEUE_ENTRIES: u16 = 256;
/// Each command has this much for its PRP list, SGL or range. A transfer that needs more is cut
/// into several commands, so no list is ever chained or crosses a page.
pub(crate) const LIST_BYTES: usize = 512;

pub(crate) const ADMIN_SUBMISSIONS: usize = 0;
pub(crate) const ADMIN_COMPLETIONS: usize = PAGE_BYTES;
/// The data of the one admin command that is waited for, or of a read of the driver's own.
pub(crate) const SCRATCH: usize = 2 * PAGE_BYTES;
pub(crate) const SHADOW_DOORBELLS: usize = 3 * PAGE_BYTES;
pub(crate) const EVENT_INDICES: usize = 4 * PAGE_BYTES;
/// What is written where the drive has no write-zeroes.
pub(crate) const ZEROS: usize = 5 * PAGE_BYTES;
const FIRST_QUEUE: usize = 6 * PAGE_BYTES;

// Within a queue's part, which starts with its submissions.
pub(crate) const COMPLETIONS: usize = QUEUE_ENTRIES as usize * size_of::<Command>();
pub(crate) const LISTS: usize = COMPLETIONS + PAGE_BYTES;

/// How much memory this many I/O queues need. That is also where the next one's would start.
pub const fn memory_bytes(queues: usize) -> usize {
    FIRST_QUEUE + queues * (LISTS + QUEUE_ENTRIES as usize * LIST_BYTES)
}

/// Offsets and lengths are multiples of 4.
pub(crate) trait Access: Dma {
    #[inline]
    fn address_of(&self, offset: usize) -> u64 {
        self.address() + offset as u64
    }

    #[inline]
    fn store<T: IntoBytes + Immutable>(&self, offset: usize, value: &T) {
        let (from, _) = value.as_bytes().as_chunks();
        for (word, bytes) in self.words()[offset / 4..][..from.len()].iter().zip(from) {
            word.store(u32::from_ne_bytes(*bytes), Relaxed);
        }
    }

    #[inline]
    fn load(&self, offset: usize, into: &mut [u8]) {
        let (into, _) = into.as_chunks_mut();
        for (word, bytes) in self.words()[offset / 4..][..into.len()].iter().zip(into) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
    }

    fn clear(&self, offset: usize, len: usize) {
        self.words()[offset / 4..][..len / 4].iter().for_each(|word| word.store(0, Relaxed));
    }
}

impl<D: Dma> Access for D {}

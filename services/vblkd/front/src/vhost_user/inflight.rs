//! The record of requests in flight. A VMM may keep it for us, and then it outlasts even the whole
//! stack. For any other client we make one of our own, which outlasts the router.
//!
//! The layout is that of "Inflight I/O tracking", for split rings. Whenever the process dies, a
//! request that was taken from the available ring is either marked here, or behind the used
//! ring's index. It is both only between `Header::used_index` and that index, so the used ring
//! itself lists the marks to ignore, and the specification's list of the last batch is not kept.

use std::io;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, compiler_fence};

use serde::{Deserialize, Serialize};
use vblk_os::{Slice, shm};
use zerocopy::native_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::MAX_QUEUES;
use super::error::{Error, QueueError};
use super::ring::{self, Ring};
use crate::guest_memory::{self, Memory};
use crate::vmm::{Handles, Part, part};
use crate::{Deposit, Kept, Port};

const VERSION: u16 = 1;
/// The largest queue that QEMU lets a guest choose.
const LEAST_ENTRIES: u16 = 1024;

/// "Inflight description". The `vhost` crate's has implicit padding, which a reply would leak.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Description {
    len: U64,
    offset: U64,
    queues: U16,
    queue_size: U16,
    padding: [u8; 4],
}
const _: () = assert!(size_of::<Description>() == 24);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    features: U64,
    /// Zero while the record says nothing.
    version: U16,
    entries: U16,
    last_batch_head: U16,
    used_index: U16,
}
const _: () = assert!(size_of::<Header>() == 16);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    in_flight: u8,
    padding: [u8; 5],
    next: U16,
    counter: U64,
}
const _: () = assert!(size_of::<Entry>() == 16);

const fn entry_at(head: u16) -> usize {
    size_of::<Header>() + head as usize * size_of::<Entry>()
}

/// Our own region has room for the most queues, of the largest size. Untouched pages are free.
const OWN_STRIDE: usize = entry_at(ring::MAX_SIZE).next_multiple_of(64);
const OWN_BYTES: usize = OWN_STRIDE * MAX_QUEUES as usize;

/// Where a VMM's region is, for the next router.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct Source {
    file: u16,
    offset: u64,
    len: u64,
    queues: u16,
}

/// One record for each queue, of equal sizes.
#[derive(Clone)]
pub struct Region {
    bytes: Slice,
    stride: usize,
    /// `None` for our own.
    source: Option<(Source, Part)>,
}

impl Region {
    /// Makes the memory for a region, and fills in where it is.
    pub fn create(description: &mut Description) -> Result<OwnedFd, Error> {
        // A guest may make a queue larger than the VMM expects, and untouched pages are free.
        let entries = description.queue_size.get().max(LEAST_ENTRIES);
        let len = queue_count(description.queues.get())? * entry_at(entries).next_multiple_of(64);
        (description.len, description.offset) = ((len as u64).into(), 0.into());
        Ok(shm::create("vblk-inflight", len)?)
    }

    /// Maps a VMM's region. `part` is where the keeper has `file`.
    pub fn map(
        description: &Description,
        file: &OwnedFd,
        part: Part,
        memory: &Memory,
    ) -> Result<Self, Error> {
        let source = Source {
            file: part.number(),
            offset: description.offset.get(),
            len: description.len.get(),
            queues: description.queues.get(),
        };
        Self::map_source(source, file, part, memory)
    }

    pub fn restore(source: Source, handles: &mut Handles, memory: &Memory) -> io::Result<Self> {
        let (file, part) = handles.adopt_file(source.file)?;
        Self::map_source(source, file, part, memory).map_err(io::Error::other)
    }

    fn map_source(
        source: Source,
        file: &OwnedFd,
        part: Part,
        memory: &Memory,
    ) -> Result<Self, Error> {
        let queues = queue_count(source.queues)?;
        if source.len > 64 << 20 {
            return Err(guest_memory::Error::TooMuch.into());
        }
        let bytes = memory.map(file, source.offset, source.len, false)?;
        Ok(Self { stride: bytes.len() / queues, bytes, source: Some((source, part)) })
    }

    pub fn create_own(handles: &Handles, port: &dyn Port) -> io::Result<Self> {
        Kept::create(port, handles.key(part::REQUESTS), OWN_BYTES).map(Self::own)
    }

    pub fn adopt_own(deposit: Deposit) -> io::Result<Self> {
        Kept::adopt(deposit, OWN_BYTES).map(Self::own)
    }

    fn own(kept: Kept) -> Self {
        Self { bytes: Slice::clone(&kept), stride: OWN_STRIDE, source: None }
    }

    /// `None` for our own.
    pub fn source(&self) -> Option<Source> {
        self.source.as_ref().map(|(source, _)| *source)
    }

    pub fn record(&self, queue: usize, size: u16) -> Result<Record, QueueError> {
        let part = self.bytes.get(queue * self.stride, self.stride);
        let bytes = part.and_then(|part| part.get(0, entry_at(size)));
        Ok(Record { bytes: bytes.ok_or(QueueError::Untracked)?, counter: 0 })
    }
}

fn queue_count(queues: u16) -> Result<usize, Error> {
    match queues {
        0 => Err(Error::Malformed),
        1..=MAX_QUEUES => Ok(queues.into()),
        _ => Err(Error::NoSuchQueue(u32::from(queues) - 1)),
    }
}

/// One queue's record. Heads must be less than the queue's size.
pub struct Record {
    bytes: Slice,
    counter: u64,
}

impl Record {
    /// A kill leaves behind all the stores up to some point, provided that the compiler has kept
    /// their order. The next reader is a later process, so no more is needed.
    #[inline]
    fn store<T: IntoBytes + Immutable>(&self, offset: usize, value: T) {
        compiler_fence(Ordering::SeqCst);
        self.bytes.store(offset, &value);
        compiler_fence(Ordering::SeqCst);
    }

    /// Returns the heads that were in flight, newest first, or `None` if the record was blank.
    pub fn recover(&mut self, ring: &Ring) -> Option<Vec<u16>> {
        let header: Header = self.bytes.load(0);
        let (recorded, used) = (header.used_index.get(), ring.used_index());
        let unsettled = used.wrapping_sub(recorded);
        if header.version != VERSION || header.entries != ring.size() || unsettled > ring.size() {
            self.retire();
            self.bytes.zero();
            let (entries, used_index) = (ring.size().into(), used.into());
            self.store(0, Header { entries, used_index, ..Header::new_zeroed() });
            self.store(offset_of!(Header, version), VERSION);
            return None;
        }
        let published = (0..unsettled).filter_map(|n| ring.used_head(recorded.wrapping_add(n)));
        self.settle(published, used);

        let entries = (0..ring.size()).map(|head| (self.bytes.load::<Entry>(entry_at(head)), head));
        let mut marked: Vec<_> = entries
            .filter(|(entry, _)| entry.in_flight != 0)
            .map(|(entry, head)| (entry.counter.get(), head))
            .collect();
        marked.sort_unstable();
        self.counter = marked.last().map_or(0, |(counter, _)| counter.wrapping_add(1));
        Some(marked.into_iter().rev().map(|(_, head)| head).collect())
    }

    #[inline]
    pub fn mark(&mut self, head: u16) {
        self.store(entry_at(head) + offset_of!(Entry, counter), self.counter);
        self.store(entry_at(head) + offset_of!(Entry, in_flight), 1u8);
        self.counter = self.counter.wrapping_add(1);
    }

    /// Clears the marks of `heads`, which the used ring has published up to `used_index`.
    #[inline]
    pub fn settle(&self, heads: impl Iterator<Item = u16>, used_index: u16) {
        for head in heads {
            self.store(entry_at(head) + offset_of!(Entry, in_flight), 0u8);
        }
        self.store(offset_of!(Header, used_index), used_index);
    }

    /// Blanks the record of an idle queue, whose next ring may be a different one.
    pub fn retire(&self) {
        self.store(offset_of!(Header, version), 0u16);
    }
}

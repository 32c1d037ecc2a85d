//! Walks a descriptor chain (§2.7.5) and sorts its bytes into a header, data and a status byte.
//!
//! Where the descriptors' boundaries fall means nothing (§2.7.4). The walk is bounded, and reads
//! each descriptor once. It is our own because `virtio-queue` cannot start from a recorded head.

use vblk_os::Slice;
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use zerocopy::{FromZeros, IntoBytes};

use super::error::QueueError;
use super::ring::{Descriptor, Ring};
use crate::guest_memory::{GuestAddress, Memory};

pub const HEADER_LEN: usize = 16;
/// Far more than we advertise: a driver may ignore that, or have read it from an older release.
const MAX_DESCRIPTORS: usize = 1024 + 2;

pub enum Stop {
    /// The chain names memory that the client may be about to map again.
    Unmapped,
    Broken(QueueError),
}

impl From<QueueError> for Stop {
    fn from(error: QueueError) -> Self {
        Self::Broken(error)
    }
}

/// The chain that was last walked. One is reused for all requests.
#[derive(Default)]
pub struct Chain {
    pub header: [u8; HEADER_LEN],
    header_len: usize,
    /// What lies between the header and the status byte.
    pub data: Vec<Slice>,
    /// How many bytes of `data` are for the device to read, and how many for it to write.
    pub readable: u64,
    pub writable: u64,
    /// Why the request must fail, whatever it asks for.
    pub flaw: Option<&'static str>,
    ends_writable: bool,
}

impl Chain {
    /// Returns the status byte.
    #[inline]
    pub fn walk(&mut self, ring: &Ring, memory: &Memory, head: u16) -> Result<Slice, Stop> {
        self.data.clear();
        (self.header_len, self.readable, self.writable) = (0, 0, 0);
        (self.flaw, self.ends_writable) = (None, false);

        let mut table = None;
        let mut descriptor = ring.descriptor(head)?;
        for _ in 0..=MAX_DESCRIPTORS {
            let flags = u32::from(descriptor.flags.get());
            let next = if flags & VRING_DESC_F_INDIRECT != 0 {
                // §2.7.5.3.1
                if table.is_some() || flags & VRING_DESC_F_NEXT != 0 {
                    return Err(QueueError::Indirect.into());
                }
                table = Some(Table::new(&descriptor)?);
                0
            } else {
                self.add(memory, &descriptor, flags & VRING_DESC_F_WRITE != 0)?;
                if flags & VRING_DESC_F_NEXT == 0 {
                    return Ok(self.finish()?);
                }
                descriptor.next.get()
            };
            descriptor = match &table {
                Some(table) => table.descriptor(memory, next)?,
                None => ring.descriptor(next)?,
            };
        }
        Err(QueueError::Endless.into())
    }

    #[inline]
    fn add(&mut self, memory: &Memory, buffer: &Descriptor, writable: bool) -> Result<(), Stop> {
        let (mut address, mut left) =
            (GuestAddress(buffer.address.get()), buffer.len.get() as usize);
        while left > 0 {
            let Some((region, offset)) = memory.find(address) else {
                if memory.may_return(address) {
                    return Err(Stop::Unmapped);
                }
                (self.flaw, self.ends_writable) = (Some("a buffer is outside guest memory"), false);
                break;
            };
            // Each region that a buffer crosses adds a slice, so descriptors alone are no bound.
            if self.data.len() > 2 * MAX_DESCRIPTORS {
                return Err(QueueError::Endless.into());
            }
            let len = left.min(region.len() - offset);
            self.add_bytes(region, offset, len, writable);
            (address.0, left) = (address.0 + len as u64, left - len);
        }
        Ok(())
    }

    #[inline]
    fn add_bytes(&mut self, region: &Slice, offset: usize, len: usize, writable: bool) {
        self.ends_writable = writable;
        if writable {
            self.writable += len as u64;
            return self.data.push(region.slice(offset, len));
        }
        if self.writable > 0 {
            // §2.7.4.2
            self.flaw = Some("a readable buffer follows a writable one");
        }
        let of_header = len.min(HEADER_LEN - self.header_len);
        if of_header == HEADER_LEN {
            region.read(offset, &mut self.header);
        } else if of_header > 0 {
            region.read(offset, &mut self.header[self.header_len..][..of_header]);
        }
        self.header_len += of_header;
        if len > of_header {
            self.readable += (len - of_header) as u64;
            self.data.push(region.slice(offset + of_header, len - of_header));
        }
    }

    #[inline]
    fn finish(&mut self) -> Result<Slice, QueueError> {
        let last = self.data.pop().filter(|_| self.ends_writable).ok_or(QueueError::NoStatus)?;
        self.writable -= 1;
        if self.header_len < HEADER_LEN {
            self.flaw.get_or_insert("its header is incomplete");
        }
        if last.len() == 1 {
            return Ok(last);
        }
        self.data.push(last.slice(0, last.len() - 1));
        Ok(last.slice(last.len() - 1, 1))
    }

    /// Copies from the start of the data.
    pub fn read(&self, mut into: &mut [u8]) {
        for slice in &self.data {
            let (here, rest) = into.split_at_mut(slice.len().min(into.len()));
            slice.read(0, here);
            into = rest;
        }
    }

    /// Copies as much as fits to the start of the data, all of which must be writable.
    pub fn write(&self, mut from: &[u8]) {
        for slice in &self.data {
            let (here, rest) = from.split_at(slice.len().min(from.len()));
            slice.write(0, here);
            from = rest;
        }
    }
}

/// A table of indirect descriptors (§2.7.5.3).
struct Table {
    start: u64,
    len: u64,
}

impl Table {
    const ENTRY_LEN: u64 = size_of::<Descriptor>() as u64;

    #[inline]
    fn new(descriptor: &Descriptor) -> Result<Self, QueueError> {
        let (start, len) = (descriptor.address.get(), u64::from(descriptor.len.get()));
        let valid = len.is_multiple_of(Self::ENTRY_LEN) && start.checked_add(len).is_some();
        valid.then_some(Self { start, len }).ok_or(QueueError::Indirect)
    }

    #[inline]
    fn descriptor(&self, memory: &Memory, index: u16) -> Result<Descriptor, Stop> {
        let offset = u64::from(index) * Self::ENTRY_LEN;
        if offset >= self.len {
            return Err(QueueError::Index.into());
        }
        let mut descriptor = Descriptor::new_zeroed();
        match memory.read(GuestAddress(self.start + offset), descriptor.as_mut_bytes()) {
            Ok(()) => Ok(descriptor),
            Err(address) if memory.may_return(address) => Err(Stop::Unmapped),
            Err(_) => Err(QueueError::Indirect.into()),
        }
    }
}

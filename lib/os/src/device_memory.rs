//! Memory that a driver's threads share with a device: its registers, and its queues.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;

use crate::memory::Mapping;

/// Plain memory, reached as atomics only.
pub struct SharedWords(Mapping);

impl SharedWords {
    pub fn map(memory: impl AsFd, len: usize) -> io::Result<Self> {
        Mapping::shared(memory, 0, len).map(Self)
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, any bits are valid,
        // and atomics may be changed by others.
        unsafe { std::slice::from_raw_parts(self.0.base.cast(), self.0.len / 4) }
    }
}

/// A device's registers. Its methods panic if the offset is misaligned or outside.
pub struct Mmio(Mapping);

impl Mmio {
    pub fn map(device: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        Mapping::shared(device, offset, len).map(Self)
    }

    pub fn bytes(&self) -> usize {
        self.0.len
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u32 {
        assert!(offset.is_multiple_of(4) && offset / 4 < self.0.len / 4);
        self.0.base.wrapping_byte_add(offset).cast()
    }

    #[inline]
    pub fn read(&self, offset: usize) -> u32 {
        // SAFETY: `at` is aligned and inside a live mapping, which is not Rust's memory.
        u32::from_le(unsafe { self.at(offset).read_volatile() })
    }

    #[inline]
    pub fn write(&self, offset: usize, value: u32) {
        // SAFETY: as for `read`. The device can write only to memory that was mapped for it,
        // and none of that is ever behind a reference, but as atomics.
        unsafe { self.at(offset).write_volatile(value.to_le()) }
    }
}

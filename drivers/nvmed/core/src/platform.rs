//! All that the driver needs from the system that it runs on.

use core::sync::atomic::AtomicU32;
use core::time::Duration;

/// BAR 0. There is no 64-bit access, as not every controller or bus takes one.
pub trait Registers {
    fn bytes(&self) -> usize;
    fn read(&self, offset: usize) -> u32;
    /// The device sees earlier writes to [`Dma`] memory before this one.
    fn write(&self, offset: usize, value: u32);
}

/// The driver's own memory: [`crate::memory_bytes`] long, page-aligned, and contiguous as the
/// device sees it. It may start with any content.
pub trait Dma {
    fn words(&self) -> &[AtomicU32];
    /// Where the device finds the first word.
    fn address(&self) -> u64;
}

/// The admin queue raises vector 0, and [`crate::Queue::vector`] names each of the others.
pub trait Interrupts {
    /// At least one.
    fn vectors(&self) -> u16;
    /// An interrupt that comes while its vector is masked is raised when it is unmasked.
    fn mask(&self, vector: u16, masked: bool);
    /// Has the controller's thread, and each queue's, take another turn soon.
    fn wake_all(&self);
}

pub trait Clock {
    /// Monotonic.
    fn now(&self) -> Duration;
    /// Waits for a millisecond or less.
    fn pause(&self);
}

pub trait Witness {
    /// Makes sure that no later driver serves this drive, even if this one is killed right now.
    fn note_failure(&self);
}

/// All of them, behind a reference that every queue's thread can have.
pub trait Platform {
    fn registers(&self) -> &impl Registers;
    fn memory(&self) -> &impl Dma;
    fn interrupts(&self) -> &impl Interrupts;
    fn clock(&self) -> &impl Clock;
    fn witness(&self) -> &impl Witness;
}

impl<T: Registers + Dma + Interrupts + Clock + Witness> Platform for &T {
    fn registers(&self) -> &impl Registers {
        *self
    }

    fn memory(&self) -> &impl Dma {
        *self
    }

    fn interrupts(&self) -> &impl Interrupts {
        *self
    }

    fn clock(&self) -> &impl Clock {
        *self
    }

    fn witness(&self) -> &impl Witness {
        *self
    }
}

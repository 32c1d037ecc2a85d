//! The operating system's side of the driver's traits.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use vblk_nvmed_core::{Clock, Dma, Interrupts, Registers, Witness, memory_bytes};
use vblk_os::pci::Vectors;
use vblk_os::{Doorbell, Mmio, SharedWords};

pub type Controller = vblk_nvmed_core::Controller<&'static Hardware>;
pub type Queue = vblk_nvmed_core::Queue<'static, &'static Hardware>;

pub struct Hardware {
    registers: Mmio,
    pub vectors: Vectors,
    memory: SharedWords,
    /// The first word of the keep.
    failed: SharedWords,
    /// Known once the controller has been stopped and the memory mapped for it.
    pub address: AtomicU64,
    /// Each thread's.
    pub wake: Vec<(OwnedFd, Doorbell)>,
    epoch: Instant,
}

impl Hardware {
    pub fn new(
        registers: Mmio,
        vectors: Vectors,
        [keep, memory]: [&OwnedFd; 2],
        queues: usize,
    ) -> io::Result<Self> {
        Ok(Self {
            registers,
            vectors,
            memory: SharedWords::map(memory, memory_bytes(queues))?,
            failed: SharedWords::map(keep, 4)?,
            address: AtomicU64::new(0),
            wake: (0..=queues).map(|_| Doorbell::pair()).collect::<io::Result<_>>()?,
            epoch: Instant::now(),
        })
    }
}

impl Registers for Hardware {
    fn bytes(&self) -> usize {
        self.registers.bytes()
    }

    fn read(&self, offset: usize) -> u32 {
        self.registers.read(offset)
    }

    #[inline]
    fn write(&self, offset: usize, value: u32) {
        self.registers.write(offset, value);
    }
}

impl Dma for Hardware {
    #[inline]
    fn words(&self) -> &[AtomicU32] {
        self.memory.words()
    }

    #[inline]
    fn address(&self) -> u64 {
        self.address.load(Ordering::Relaxed)
    }
}

impl Interrupts for Hardware {
    fn vectors(&self) -> u16 {
        self.vectors.count().try_into().unwrap_or(u16::MAX)
    }

    fn mask(&self, vector: u16, masked: bool) {
        self.vectors.mask(vector, masked);
    }

    fn wake_all(&self) {
        self.wake.iter().for_each(|(_, bell)| bell.ring());
    }
}

impl Witness for Hardware {
    fn note_failure(&self) {
        self.failed.words()[0].store(1, Ordering::SeqCst);
    }
}

impl Clock for Hardware {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn pause(&self) {
        std::thread::sleep(Duration::from_micros(100));
    }
}

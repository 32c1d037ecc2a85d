//! The supervisor's hold on a device. pcid does not stop one whose driver has gone, so this does.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libredox::flag::{O_CREAT, O_RDWR};

use super::super::open;
use super::Layout;
use super::channel::{Channel, bar_offset};
use crate::grant::{VECTOR_BYTES, VECTOR_CONTROL};
use crate::{Doorbell, Mmio};

// The configuration space (PCI Local Bus 3.0, chapter 6).
const COMMAND: u16 = 0x04;
const MEMORY_SPACE: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const CLASS: u16 = 0x08;
const NVME_CLASS: u32 = 0x01_08_02;

/// Where an x86 CPU takes interrupt messages, and the vector of the kernel's interrupt 0.
const MESSAGE_ADDRESS: u32 = 0xfee0_0000;
const FIRST_VECTOR: u32 = 32;

pub struct Device {
    channel: Channel,
    layout: Layout,
    translation: OwnedFd,
    /// Redox has no hot-plug, so it is never rung.
    removal: (OwnedFd, Doorbell),
    interrupts: Vec<OwnedFd>,
}

/// Reserves an interrupt on the first CPU. Returns its handle, and the message that raises it.
fn reserve_interrupt() -> io::Result<(OwnedFd, [u32; 3])> {
    let mut cpu = [0; 8];
    if File::open("/scheme/irq/bsp")?.read(&mut cpu)? == 0 {
        return Err(io::Error::other("the kernel does not say which CPU is the first"));
    }
    let reserve = |irq: u32| {
        let handle =
            open(&format!("/scheme/irq/cpu-{:02x}/{irq}", cpu[0]), O_CREAT | O_RDWR).ok()?;
        Some((handle, [MESSAGE_ADDRESS | u32::from(cpu[0]) << 12, 0, FIRST_VECTOR + irq]))
    };
    // Those below belong to the IOAPIC's pins.
    (24..224).find_map(reserve).ok_or_else(|| io::Error::other("no interrupt is free"))
}

impl Device {
    /// Opens an NVMe drive with up to `vectors` interrupts. Fails with `WouldBlock` if another
    /// driver holds it.
    pub fn open(address: &str, vectors: usize) -> io::Result<Self> {
        let channel = Channel::open(address)?;
        if channel.read_config(CLASS)? >> 8 != NVME_CLASS {
            return Err(io::Error::other(format!("{address} is not an NVMe drive")));
        }
        let no_table = |_| io::Error::other(format!("{address} has no MSI-X"));
        let (bar, offset, count) = channel.vector_table().map_err(no_table)?;
        // pcid maps a BAR from its start, whatever the offset.
        let (offset, start, count) = (bar_offset(bar), offset as usize, usize::from(count));
        let table = Mmio::map(&channel, offset, start + count * VECTOR_BYTES)?;
        let mut interrupts = Vec::new();
        for entry in (start..).step_by(VECTOR_BYTES).take(count) {
            // The driver unmasks those that it uses.
            table.write(entry + VECTOR_CONTROL, 1);
            if interrupts.len() < vectors {
                let (handle, message) = reserve_interrupt()?;
                (entry..).step_by(4).zip(message).for_each(|(at, word)| table.write(at, word));
                interrupts.push(handle);
            }
        }
        channel.enable_msi_x()?;
        let registers = (bar_offset(0), channel.function()?.1);
        let this = Self {
            layout: Layout {
                registers,
                vector_table: Some((offset, start)),
                vectors: interrupts.len(),
            },
            translation: open("/scheme/memory/translation", O_RDWR)?,
            removal: Doorbell::pair()?,
            channel,
            interrupts,
        };
        this.set_bus_master(true)?;
        Ok(this)
    }

    fn set_bus_master(&self, on: bool) -> io::Result<()> {
        // The upper half is status, whose bits are cleared by writing them.
        let others = self.channel.read_config(COMMAND)? & 0xffff & !BUS_MASTER | MEMORY_SPACE;
        self.channel.write_config(COMMAND, if on { others | BUS_MASTER } else { others })
    }

    /// What [`super::Grant::new`] takes.
    pub fn grant(&self, _driver: u32) -> (Layout, Vec<BorrowedFd<'_>>) {
        let first = [self.channel.as_fd(), self.translation.as_fd(), self.removal.0.as_fd()];
        (self.layout, first.into_iter().chain(self.interrupts.iter().map(AsFd::as_fd)).collect())
    }

    /// Returns when the device can reach no memory any more, whatever state it is in.
    pub fn cut_off(self) {}
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Err(error) = self.set_bus_master(false) {
            log::error!("a drive cannot be stopped, and may still write to memory: {error}");
        }
    }
}

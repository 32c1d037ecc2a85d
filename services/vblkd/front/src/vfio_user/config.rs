//! The function's configuration space: one BAR, power management, MSI-X and PCI Express.
//!
//! The VMM keeps the MSI-X table and its masks, so only their place is given here.

use super::function::{BAR_BYTES, MSIX_PENDING, MSIX_TABLE};
use crate::nvme::VENDOR;

pub const BYTES: usize = 4096;
const DEVICE: u32 = 0x766b;

const COMMAND: usize = 0x04;
const BUS_MASTER: u8 = 1 << 2;

pub struct Config {
    pub bytes: Vec<u8>,
    writable: Vec<u8>,
}

impl Config {
    pub fn new(vectors: u16) -> Self {
        let (id, bar) =
            (DEVICE << 16 | u32::from(VENDOR), u32::try_from(BAR_BYTES).expect("a small BAR"));
        // Each register that is not zero, with its value and the bits that can be written.
        let registers = [
            (0x00, id, 0),
            // It has capabilities. Memory space, bus master and INTx disable can be set.
            (COMMAND, 0x0010_0000, 0x0406),
            // Mass storage, non-volatile memory, NVM Express.
            (0x08, 0x0108_0201, 0),
            (0x0c, 0, 0xff),
            // 64 bits wide.
            (0x10, 0x4, !(bar - 1)),
            (0x14, 0, !0),
            (0x2c, id, 0),
            (0x34, 0x40, 0),
            (0x3c, 0, 0xff),
            // Power management 1.2. Leaving D3 resets nothing.
            (0x40, 0x0003_5001, 0),
            (0x44, 0x8, 0x3),
            (0x50, u32::from(vectors - 1) << 16 | 0x6011, 0xc000_0000),
            (0x54, MSIX_TABLE, 0),
            (0x58, MSIX_PENDING, 0),
            // An endpoint of version 2, with a link of four lanes at 8 GT/s.
            (0x60, 0x0002_0010, 0),
            (0x64, 0x8000, 0),
            (0x68, 0, 0x78ff),
            (0x6c, 0x43, 0),
            (0x70, 0x0043_0000, 0),
        ];
        let (mut bytes, mut writable) = (vec![0; BYTES], vec![0; BYTES]);
        for (offset, value, mask) in registers {
            bytes[offset..offset + 4].copy_from_slice(&u32::to_le_bytes(value));
            writable[offset..offset + 4].copy_from_slice(&u32::to_le_bytes(mask));
        }
        Self { bytes, writable }
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        for ((byte, mask), new) in
            self.bytes[offset..].iter_mut().zip(&self.writable[offset..]).zip(data)
        {
            *byte = *byte & !mask | new & mask;
        }
    }

    /// Whether the function may touch the guest's memory.
    #[inline]
    pub fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }
}

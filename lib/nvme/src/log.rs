//! Log pages (5.14.1), and the asynchronous events that point to them (5.2.1).

use zerocopy::little_endian::{U16, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const ERRORS: u8 = 0x01;
pub const HEALTH: u8 = 0x02;
pub const FIRMWARE: u8 = 0x03;
pub const CHANGED_NAMESPACES: u8 = 0x04;
pub const EFFECTS: u8 = 0x05;
pub const DISCOVERY: u8 = 0x70;

/// The size of one entry of the error log.
pub const ERROR_ENTRY_BYTES: usize = size_of::<ErrorEntry>();

/// Error Information (5.14.1.1).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ErrorEntry {
    pub count: U64,
    pub queue: U16,
    pub id: U16,
    pub tagged_status: U16,
    /// Where in the command the fault is, or all ones.
    pub parameter: U16,
    at_16: [u8; 48],
}

/// SMART / Health Information (5.14.1.2).
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Health {
    /// One bit for each of [`WARNINGS`].
    pub warnings: u8,
    pub kelvin: U16,
    pub spare_percent: u8,
    pub spare_threshold_percent: u8,
    pub used_percent: u8,
    at_6: [u8; 26],
    /// In units of 512,000 bytes.
    pub units_read: U128,
    pub units_written: U128,
    /// Reads, then writes.
    pub commands: [U128; 2],
    at_96: [u8; 16],
    pub power_cycles: U128,
    pub power_on_hours: U128,
    pub unsafe_shutdowns: U128,
    pub media_errors: U128,
    pub logged_errors: U128,
    at_192: [u8; 320],
}

const _: () = assert!(size_of::<Health>() == 512 && ERROR_ENTRY_BYTES == 64);

/// In [`Health::warnings`].
pub const TEMPERATURE_WARNING: u8 = 1 << 1;

/// What each critical warning means, from the lowest bit up.
pub const WARNINGS: [&str; 5] = [
    "spare blocks are running out",
    "the temperature is out of range",
    "reliability is degraded",
    "the media has become read-only",
    "the backup of its volatile memory has failed",
];

/// The result of an Asynchronous Event Request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub u32);

impl Event {
    pub const NO_SUCH_DOORBELL: Self = Self(0x01_00_00);
    pub const BAD_DOORBELL_VALUE: Self = Self(0x01_01_00);
    pub const TEMPERATURE: Self = Self(0x02_01_01);
    pub const NAMESPACE_CHANGED: Self = Self(0x04_00_02);

    /// The page to read. No further event of the same type comes until then.
    pub fn log_page(self) -> u8 {
        self.0.to_le_bytes()[2]
    }
}

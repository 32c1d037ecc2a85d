//! NVMe over Fabrics 1.1, whose section numbers these are: its commands and its discovery log.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The opcode of them all. Their type is where other commands have the low byte of the namespace.
pub const OPCODE: u8 = 0x7f;
pub const PROPERTY_SET: u8 = 0x00;
pub const CONNECT: u8 = 0x01;
pub const PROPERTY_GET: u8 = 0x04;

pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
/// In bytes, without the zero that ends it.
pub const MAX_NQN: usize = 223;
/// Asks for a new controller.
pub const ANY_CONTROLLER: u16 = 0xffff;

/// The data of a Connect command (3.3).
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Connect {
    pub host_id: [u8; 16],
    pub controller: U16,
    at_18: [u8; 238],
    pub subsystem: [u8; 256],
    pub host: [u8; 256],
    at_768: [u8; 256],
}

/// A discovery log (5.3) with one entry.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Discovery {
    pub generation: U64,
    pub records: U64,
    at_16: [u8; 1008],
    pub transport: u8,
    pub address_family: u8,
    pub subsystem_type: u8,
    pub requirements: u8,
    pub port_id: U16,
    pub controller: U16,
    pub max_admin_entries: U16,
    at_1034: [u8; 22],
    pub service: [u8; 32],
    at_1088: [u8; 192],
    pub subsystem: [u8; 256],
    pub address: [u8; 256],
    at_1792: [u8; 256],
}

impl Discovery {
    pub const TCP: u8 = 3;
    pub const IPV4: u8 = 1;
    pub const IPV6: u8 = 2;
    pub const NVM_SUBSYSTEM: u8 = 2;
}

const _: () = assert!(size_of::<Connect>() == 1024 && size_of::<Discovery>() == 2048);

//! What the Identify command returns (5.15.2). Fields that nothing uses are left unnamed.

use core::mem::offset_of;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::PAGE_BYTES;

/// Values of CNS, in dword 10.
pub const NAMESPACE: u32 = 0;
pub const CONTROLLER: u32 = 1;
pub const ACTIVE_NAMESPACES: u32 = 2;
pub const NAMESPACE_IDS: u32 = 3;

/// The type of one of those ids.
pub const UUID: u8 = 3;

/// The active ids above the one asked for, in rising order, and then zeros.
pub type NamespaceList = [U32; PAGE_BYTES / 4];

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Controller {
    pub vendor: U16,
    pub subsystem_vendor: U16,
    pub serial: [u8; 20],
    pub model: [u8; 40],
    pub firmware: [u8; 8],
    at_72: [u8; 4],
    /// CMIC.
    pub sharing: u8,
    /// MDTS: a transfer is at most 2 to the power of this many pages. Zero for no limit.
    pub max_transfer: u8,
    pub id: U16,
    pub version: U32,
    at_84: [u8; 4],
    /// RTD3E: how long a shutdown is expected to take.
    pub shutdown_micros: U32,
    /// OAES.
    pub optional_events: U32,
    /// CTRATT.
    pub attributes: U32,
    at_100: [u8; 11],
    /// CNTRLTYPE.
    pub kind: u8,
    at_112: [u8; 144],
    /// OACS.
    pub optional_admin: U16,
    /// ACL: one less than the aborts that may be outstanding.
    pub abort_limit: u8,
    /// AERL: likewise for event requests.
    pub event_limit: u8,
    /// FRMW.
    pub firmware_slots: u8,
    /// LPA.
    pub log_attributes: u8,
    /// ELPE: one less than the entries of the error log.
    pub error_limit: u8,
    at_263: [u8; 3],
    /// WCTEMP and CCTEMP.
    pub kelvin_limits: [U16; 2],
    at_270: [u8; 50],
    /// KAS, in tenths of a second.
    pub keep_alive_granularity: U16,
    at_322: [u8; 190],
    /// SQES and CQES.
    pub entry_sizes: [u8; 2],
    /// MAXCMD.
    pub max_commands: U16,
    /// NN: the highest namespace id.
    pub namespaces: U32,
    /// ONCS.
    pub optional_nvm: U16,
    at_522: [u8; 3],
    /// VWC, in the lowest bit.
    pub volatile_cache: u8,
    at_526: [u8; 10],
    /// SGLS: SGLs are supported if the lowest two bits are 1 or 2.
    pub sgl_support: U32,
    at_540: [u8; 228],
    /// SUBNQN.
    pub subsystem: [u8; 256],
    at_1024: [u8; 768],
    /// IOCCSZ and IORCSZ, in units of 16 bytes.
    pub capsule_sizes: [U32; 2],
    at_1800: [u8; 3],
    /// MSDBD.
    pub max_descriptors: u8,
    at_1804: [u8; 2292],
}

impl Controller {
    /// In `sharing`.
    pub const SEVERAL_CONTROLLERS: u8 = 1 << 1;
    /// In `attributes`.
    pub const LONG_HOST_ID_AND_TRAFFIC_KEEPS_ALIVE: u32 = 1 | 1 << 6;
    /// Values of `kind`.
    pub const IO: u8 = 1;
    pub const DISCOVERY: u8 = 2;
    /// A value of `firmware_slots`.
    pub const ONE_READ_ONLY_SLOT: u8 = 1 << 1 | 1;
    /// In `log_attributes`.
    pub const HEALTH_BY_NAMESPACE_AND_EFFECTS_LOG: u8 = 1 | 1 << 1;
    pub const LONG_LOGS: u8 = 1 << 2;
    /// A value of `volatile_cache`.
    pub const CACHE_AND_FLUSH_OF_ALL: u8 = 7;
    /// In `sgl_support`.
    pub const SGLS: u32 = 1;
    pub const SGL_OFFSETS: u32 = 1 << 20;
    /// In `optional_admin`.
    pub const DOORBELL_BUFFERS: u16 = 1 << 8;
    /// In `optional_nvm`.
    pub const COMPARE: u16 = 1;
    pub const DATASET_MANAGEMENT: u16 = 1 << 2;
    pub const WRITE_ZEROES: u16 = 1 << 3;
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Namespace {
    /// NSZE. Zero if the namespace is not active.
    pub blocks: U64,
    /// NCAP and NUSE.
    pub capacity: U64,
    pub in_use: U64,
    /// NSFEAT.
    pub features: u8,
    /// NLBAF: the highest valid index into `formats`.
    pub last_format: u8,
    /// FLBAS: see [`Self::format`].
    pub formatted: u8,
    at_27: [u8; 2],
    /// DPS: the type of protection information, in the lowest three bits.
    pub protection: u8,
    /// NMIC: 1 if several controllers may have it.
    pub sharing: u8,
    at_31: [u8; 2],
    /// DLFEAT.
    pub deallocation: u8,
    at_34: [u8; 12],
    /// NOIOB: commands are faster if they do not cross multiples of this many blocks.
    pub optimal_boundary: U16,
    at_48: [u8; 16],
    /// NPWG, NPWA, NPDG, NPDA and NOWS: each one less than a number of blocks.
    pub preferred: [U16; 5],
    at_74: [u8; 25],
    /// NSATTR.
    pub attributes: u8,
    at_100: [u8; 4],
    /// NGUID and EUI64.
    pub unique_ids: [u8; 24],
    /// Version 1.4 has the first 16.
    pub formats: [Format; 64],
    at_384: [u8; 3712],
}

impl Namespace {
    /// In `features`: `preferred` is set.
    pub const HAS_PREFERENCES: u8 = 1 << 4;
    /// In `deallocation`: write-zeroes may be asked to deallocate.
    pub const ZEROES_DEALLOCATE: u8 = 1 << 3;
    /// In `attributes`.
    pub const WRITE_PROTECTED: u8 = 1;

    /// The format in use. Version 2.0 put the upper bits of its index in bits 5 and 6.
    pub fn format(&self) -> Option<Format> {
        let upper = if self.last_format >= 16 { self.formatted >> 1 & 0x30 } else { 0 };
        let index = upper | self.formatted & 0x0f;
        (index <= self.last_format).then(|| self.formats[usize::from(index)])
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Format {
    pub metadata_bytes: U16,
    /// LBADS: a block has 2 to the power of this many bytes.
    pub block_shift: u8,
    pub performance: u8,
}

const _: () = {
    assert!(size_of::<Controller>() == PAGE_BYTES && size_of::<Namespace>() == PAGE_BYTES);
    assert!(offset_of!(Controller, at_322) == 322 && offset_of!(Controller, at_540) == 540);
    assert!(offset_of!(Namespace, at_48) == 48 && offset_of!(Namespace, formats) == 128);
};

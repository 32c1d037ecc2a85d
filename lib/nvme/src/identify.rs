//! What the Identify command returns (5.15.2). Fields that nothing uses are left unnamed.

use core::mem::offset_of;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::PAGE_BYTES;

/// Values of CNS, in dword 10.
pub const NAMESPACE: u32 = 0;
pub const CONTROLLER: u32 = 1;
pub const ACTIVE_NAMESPACES: u32 = 2;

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
    at_72: [u8; 5],
    /// MDTS: a transfer is at most 2 to the power of this many pages. Zero for no limit.
    pub max_transfer: u8,
    at_78: [u8; 10],
    /// RTD3E: how long a shutdown is expected to take.
    pub shutdown_micros: U32,
    /// OAES.
    pub optional_events: U32,
    at_96: [u8; 160],
    /// OACS.
    pub optional_admin: U16,
    /// ACL: one less than the aborts that may be outstanding.
    pub abort_limit: u8,
    at_259: [u8; 257],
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
    at_540: [u8; 3556],
}

impl Controller {
    /// In `optional_admin`.
    pub const DOORBELL_BUFFERS: u16 = 1 << 8;
    /// In `optional_nvm`.
    pub const DATASET_MANAGEMENT: u16 = 1 << 2;
    pub const WRITE_ZEROES: u16 = 1 << 3;
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Namespace {
    /// NSZE. Zero if the namespace is not active.
    pub blocks: U64,
    at_8: [u8; 17],
    /// NLBAF: the highest valid index into `formats`.
    pub last_format: u8,
    /// FLBAS: see [`Self::format`].
    pub formatted: u8,
    at_27: [u8; 2],
    /// DPS: the type of protection information, in the lowest three bits.
    pub protection: u8,
    at_30: [u8; 3],
    /// DLFEAT.
    pub deallocation: u8,
    at_34: [u8; 12],
    /// NOIOB: commands are faster if they do not cross multiples of this many blocks.
    pub optimal_boundary: U16,
    at_48: [u8; 51],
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
    assert!(offset_of!(Controller, at_96) == 96 && offset_of!(Controller, at_540) == 540);
    assert!(offset_of!(Namespace, at_48) == 48 && offset_of!(Namespace, formats) == 128);
};

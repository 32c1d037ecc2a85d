//! The PDUs of the NVMe/TCP transport.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const CONNECTION_REQUEST: u8 = 0x00;
pub const CONNECTION_RESPONSE: u8 = 0x01;
pub const HOST_TERMINATES: u8 = 0x02;
pub const CONTROLLER_TERMINATES: u8 = 0x03;
pub const COMMAND: u8 = 0x04;
pub const RESPONSE: u8 = 0x05;
pub const HOST_DATA: u8 = 0x06;
pub const CONTROLLER_DATA: u8 = 0x07;
pub const READY_TO_TRANSFER: u8 = 0x09;

/// In [`Header::flags`], and the first two also in [`Greeting::digests`].
pub const HEADER_DIGEST: u8 = 1;
pub const DATA_DIGEST: u8 = 2;
pub const LAST_DATA: u8 = 4;
/// No response follows this data.
pub const SUCCEEDED: u8 = 8;
/// A digest is a CRC-32C.
pub const DIGEST_BYTES: usize = 4;

/// Why a connection is terminated.
pub const INVALID_FIELD: u16 = 1;
pub const OUT_OF_SEQUENCE: u16 = 2;
pub const BAD_HEADER_DIGEST: u16 = 3;
pub const DATA_OUT_OF_RANGE: u16 = 4;
pub const TOO_MUCH_DATA: u16 = 5;
pub const UNSUPPORTED_PARAMETER: u16 = 6;

/// The start of every PDU.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    pub flags: u8,
    /// Of this and what its kind adds, without the digest.
    pub header_len: u8,
    pub data_offset: u8,
    pub len: U32,
}

/// The rest of a connection request or response.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
    pub version: U16,
    /// The sender wants data to start at multiples of 4 bytes times one more than this.
    pub alignment: u8,
    pub digests: u8,
    /// From a controller, the most data that it takes in one PDU.
    pub limit: U32,
    reserved: [u8; 112],
}

/// The rest of the header of data, or of a request for it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Transfer {
    pub command: U16,
    pub tag: U16,
    pub offset: U32,
    pub len: U32,
    pub reserved: U32,
}

/// The rest of a termination's header. The header that caused it follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Termination {
    pub status: U16,
    /// For a bad field, its offset.
    pub information: U32,
    pub reserved: [u8; 10],
}

const _: () = assert!(size_of::<Header>() == 8 && size_of::<Greeting>() == 120);
const _: () = assert!(size_of::<Transfer>() == 16 && size_of::<Termination>() == 16);

//! The numbers and layouts of the NBD protocol. Quoted headings are those of its `proto.md`.

#![no_std]
#![forbid(unsafe_code)]

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAGIC: u64 = u64::from_be_bytes(*b"NBDMAGIC");
pub const OPTION_MAGIC: u64 = u64::from_be_bytes(*b"IHAVEOPT");
pub const OPTION_REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;
pub const REQUEST_MAGIC: u32 = 0x2560_9513;
pub const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
pub const CHUNK_MAGIC: u32 = 0x668e_33ef;
pub const EXTENDED_REQUEST_MAGIC: u32 = 0x21e4_1c71;
pub const EXTENDED_CHUNK_MAGIC: u32 = 0x6e8a_278c;

/// "Size constraints": what a client may assume without asking.
pub const MAX_PAYLOAD: u32 = 32 << 20;

/// "Handshake flags", which the client's flags mirror.
pub mod handshake_flag {
    pub const FIXED_NEWSTYLE: u16 = 1 << 0;
    pub const NO_ZEROES: u16 = 1 << 1;
}

/// "Transmission flags"
pub mod export_flag {
    pub const HAS_FLAGS: u16 = 1 << 0;
    pub const READ_ONLY: u16 = 1 << 1;
    pub const SEND_FLUSH: u16 = 1 << 2;
    pub const SEND_FUA: u16 = 1 << 3;
    pub const SEND_TRIM: u16 = 1 << 5;
    pub const SEND_WRITE_ZEROES: u16 = 1 << 6;
    pub const SEND_DF: u16 = 1 << 7;
    pub const CAN_MULTI_CONN: u16 = 1 << 8;
    pub const SEND_FAST_ZERO: u16 = 1 << 11;
}

/// "Option types"
pub mod option {
    pub const EXPORT_NAME: u32 = 1;
    pub const ABORT: u32 = 2;
    pub const LIST: u32 = 3;
    pub const INFO: u32 = 6;
    pub const GO: u32 = 7;
    pub const STRUCTURED_REPLY: u32 = 8;
    pub const LIST_META_CONTEXT: u32 = 9;
    pub const SET_META_CONTEXT: u32 = 10;
    pub const EXTENDED_HEADERS: u32 = 11;
}

/// "Option reply types"
pub mod option_reply {
    pub const ACK: u32 = 1;
    pub const SERVER: u32 = 2;
    pub const INFO: u32 = 3;
    pub const META_CONTEXT: u32 = 4;
    pub const ERR_UNSUP: u32 = 1 << 31 | 1;
    pub const ERR_POLICY: u32 = 1 << 31 | 2;
    pub const ERR_INVALID: u32 = 1 << 31 | 3;
    pub const ERR_TLS_REQUIRED: u32 = 1 << 31 | 5;
    pub const ERR_UNKNOWN: u32 = 1 << 31 | 6;
    pub const ERR_EXT_HEADER_REQD: u32 = 1 << 31 | 10;
}

/// What an [`option_reply::INFO`] describes.
pub mod info {
    pub const EXPORT: u16 = 0;
    pub const NAME: u16 = 1;
    pub const BLOCK_SIZE: u16 = 3;
}

/// "Request types"
pub mod command {
    pub const READ: u16 = 0;
    pub const WRITE: u16 = 1;
    pub const DISC: u16 = 2;
    pub const FLUSH: u16 = 3;
    pub const TRIM: u16 = 4;
    pub const WRITE_ZEROES: u16 = 6;
    pub const BLOCK_STATUS: u16 = 7;
}

/// "Command flags"
pub mod command_flag {
    pub const FUA: u16 = 1 << 0;
    pub const NO_HOLE: u16 = 1 << 1;
    pub const DF: u16 = 1 << 2;
    pub const REQ_ONE: u16 = 1 << 3;
    pub const FAST_ZERO: u16 = 1 << 4;
    pub const PAYLOAD_LEN: u16 = 1 << 5;
}

/// "Structured reply flags" and "Structured reply types"
pub mod chunk {
    pub const FLAG_DONE: u16 = 1;
    pub const NONE: u16 = 0;
    pub const OFFSET_DATA: u16 = 1;
    pub const BLOCK_STATUS: u16 = 5;
    pub const BLOCK_STATUS_EXT: u16 = 6;
    pub const ERROR: u16 = 1 << 15 | 1;
}

/// "Error values", which are the same on every system.
pub mod errno {
    pub const PERM: u32 = 1;
    pub const IO: u32 = 5;
    pub const INVAL: u32 = 22;
    pub const NOSPC: u32 = 28;
    pub const NOTSUP: u32 = 95;
    pub const SHUTDOWN: u32 = 108;
}

/// "The `base:` metadata namespace"
pub mod allocation {
    pub const NAMESPACE: &[u8] = b"base:";
    pub const NAME: &[u8] = b"base:allocation";
    /// Ours to choose.
    pub const ID: u32 = 1;
    pub const HOLE_OF_ZEROS: u32 = 0b11;
}

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident, $size:literal { $($field:ident: $kind:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $kind),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

layouts! {
    /// "Newstyle negotiation"
    Greeting, 18 { magic: U64, option_magic: U64, flags: U16 }
    OptionHeader, 16 { magic: U64, option: U32, len: U32 }
    Export, 10 { size: U64, flags: U16 }
    /// "Fixed newstyle negotiation"
    OptionReply, 20 { magic: U64, option: U32, kind: U32, len: U32 }
    BlockSizes, 12 { minimum: U32, preferred: U32, maximum: U32 }
    /// "Request message"
    RequestHeader, 28 { magic: U32, flags: U16, command: U16, cookie: U64, offset: U64, len: U32 }
    /// "Simple reply message"
    SimpleReply, 16 { magic: U32, error: U32, cookie: U64 }
    /// "Structured reply chunk message"
    ChunkHeader, 20 { magic: U32, flags: U16, kind: U16, cookie: U64, len: U32 }
    ErrorChunk, 6 { error: U32, message_len: U16 }
    Extent, 8 { len: U32, flags: U32 }
    /// These three take the place of their namesakes once extended headers have been agreed on.
    ExtendedRequestHeader, 32 { magic: U32, flags: U16, command: U16, cookie: U64, offset: U64, len: U64 }
    ExtendedChunkHeader, 32 { magic: U32, flags: U16, kind: U16, cookie: U64, offset: U64, len: U64 }
    ExtendedExtent, 16 { len: U64, flags: U64 }
}

/// A length of ours as the protocol counts it. All of them are far below the limit.
pub fn len32(len: impl TryInto<u32>) -> U32 {
    len.try_into().unwrap_or(u32::MAX).into()
}

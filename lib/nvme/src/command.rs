//! Submission queue entries (4.2), and the opcodes and fields of the commands in them.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Command {
    pub opcode: u8,
    pub flags: u8,
    pub id: U16,
    pub namespace: U32,
    pub reserved: U64,
    pub metadata: U64,
    /// Two PRP entries (4.3), or with [`USES_SGL`] one [`Descriptor`].
    pub data: [U64; 2],
    /// Command dwords 10 to 15.
    pub dwords: [U32; 6],
}

const _: () = assert!(size_of::<Command>() == 64);

/// In [`Command::flags`].
pub const USES_SGL: u8 = 1 << 6;

impl Command {
    #[inline]
    pub fn new<const N: usize>(opcode: u8, namespace: u32, dwords: [u32; N]) -> Self {
        let mut command = Self { opcode, namespace: namespace.into(), ..Self::new_zeroed() };
        command.dwords[..N].copy_from_slice(&dwords.map(U32::new));
        command
    }

    #[inline]
    pub fn is_fused(&self) -> bool {
        self.flags & 3 != 0
    }

    /// Whether its SGL may be longer than its data: Linux sends room for 256 ranges to deallocate,
    /// however many there are.
    pub fn may_have_excess(&self) -> bool {
        self.opcode == nvm::DATASET_MANAGEMENT
    }

    /// PSDT: 0 for PRP entries, 1 or 2 for an SGL.
    #[inline]
    pub fn pointer_kind(&self) -> u8 {
        self.flags >> 6
    }

    /// Sets the first PRP entry.
    #[must_use]
    pub fn pointing_at(mut self, address: u64) -> Self {
        self.data[0] = address.into();
        self
    }
}

/// The low and the high half, as two dwords hold a 64-bit field.
#[inline]
pub fn halves(value: u64) -> [u32; 2] {
    [value & 0xffff_ffff, value >> 32].map(|half| half.try_into().unwrap_or_default())
}

/// An SGL descriptor (4.4).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub address: U64,
    pub len: U32,
    reserved: [u8; 3],
    pub kind: u8,
}

const _: () = assert!(size_of::<Descriptor>() == 16);

impl Descriptor {
    pub const DATA_BLOCK: u8 = 0x00;
    pub const SEGMENT: u8 = 0x20;
    pub const LAST_SEGMENT: u8 = 0x30;
    /// On a fabric: data in the command's own capsule, and data that the transport moves.
    pub const IN_CAPSULE: u8 = 0x01;
    pub const BY_TRANSPORT: u8 = 0x5a;

    #[inline]
    pub fn new(kind: u8, address: u64, len: u32) -> Self {
        Self { address: address.into(), len: len.into(), reserved: [0; 3], kind }
    }
}

/// One range of a Dataset Management command (6.7).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BlockRange {
    pub attributes: U32,
    pub blocks: U32,
    pub start: U64,
}

const _: () = assert!(size_of::<BlockRange>() == 16);

/// The admin command set (5).
pub mod admin {
    pub const DELETE_SUBMISSION_QUEUE: u8 = 0x00;
    pub const CREATE_SUBMISSION_QUEUE: u8 = 0x01;
    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const DELETE_COMPLETION_QUEUE: u8 = 0x04;
    pub const CREATE_COMPLETION_QUEUE: u8 = 0x05;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0a;
    pub const ASYNC_EVENT: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;
    pub const DOORBELL_BUFFERS: u8 = 0x7c;

    /// In dword 11 of the commands that create queues.
    pub const CONTIGUOUS: u32 = 1;
    pub const INTERRUPTS: u32 = 2;

    /// Features (5.21.1).
    pub const NUMBER_OF_QUEUES: u32 = 0x07;
    pub const EVENT_CONFIGURATION: u32 = 0x0b;
    /// In the event configuration, and in the controller's `optional_events`.
    pub const NAMESPACE_NOTICES: u32 = 1 << 8;
}

/// The NVM command set (6).
pub mod nvm {
    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;
    pub const COMPARE: u8 = 0x05;
    pub const WRITE_ZEROES: u8 = 0x08;
    pub const DATASET_MANAGEMENT: u8 = 0x09;

    /// The most blocks that a read, write or write-zeroes can name.
    pub const MAX_BLOCKS: u64 = 1 << 16;
    /// In dword 12 of those.
    pub const FORCE_UNIT_ACCESS: u32 = 1 << 30;
    /// In dword 12 of write-zeroes.
    pub const MAY_DEALLOCATE: u32 = 1 << 25;
    /// In dword 11 of dataset management.
    pub const DEALLOCATE: u32 = 1 << 2;
}

//! An instruction as it is stored, in one or two slots of eight bytes (RFC 9669, section 3).

use zerocopy::little_endian::{I16, I32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Slot {
    pub opcode: u8,
    pub registers: u8,
    pub offset: I16,
    pub imm: I32,
}

pub(crate) const SLOT_BYTES: usize = 8;
const _: () = assert!(size_of::<Slot>() == SLOT_BYTES);

// Classes.
pub(crate) const LD: u8 = 0;
pub(crate) const LDX: u8 = 1;
pub(crate) const ST: u8 = 2;
pub(crate) const STX: u8 = 3;
pub(crate) const ALU: u8 = 4;
pub(crate) const JMP: u8 = 5;
pub(crate) const JMP32: u8 = 6;
pub(crate) const ALU64: u8 = 7;

// Modes of loads and stores.
pub(crate) const ABS: u8 = 1;
pub(crate) const IND: u8 = 2;
pub(crate) const MEM: u8 = 3;
pub(crate) const MEMSX: u8 = 4;
pub(crate) const ATOMIC: u8 = 6;

// Whole opcodes.
pub(crate) const GOTO: u8 = 0x05;
pub(crate) const GOTOL: u8 = 0x06;
pub(crate) const LDDW: u8 = 0x18;
pub(crate) const CALL: u8 = 0x85;
pub(crate) const CALLX: u8 = 0x8d;
pub(crate) const EXIT: u8 = 0x95;

impl Slot {
    pub fn class(self) -> u8 {
        self.opcode & 7
    }

    pub fn dst(self) -> u8 {
        self.registers & 15
    }

    pub fn src(self) -> u8 {
        self.registers >> 4
    }

    /// Of arithmetic or a jump.
    pub fn code(self) -> u8 {
        self.opcode >> 4
    }

    /// Whether arithmetic or a jump takes `src` rather than `imm`.
    pub fn takes_register(self) -> bool {
        self.opcode & 8 != 0
    }

    /// Of a load or store.
    pub fn mode(self) -> u8 {
        self.opcode >> 5
    }

    /// Of a load or store.
    pub fn bytes(self) -> u8 {
        [4, 2, 1, 8][usize::from(self.opcode >> 3 & 3)]
    }

    /// The number in the two slots of an `lddw`.
    pub fn wide(self, next: Self) -> u64 {
        u64::from(next.imm.get().cast_unsigned()) << 32 | u64::from(self.imm.get().cast_unsigned())
    }
}

//! An instruction as the machine runs it: checked, linked, and told apart by one byte.

pub(crate) const FRAME_POINTER: u8 = 10;
/// A register that no program can name, and that is always zero.
pub(crate) const ZERO: u8 = 11;

/// The operand is always `src + imm`, with `src` [`ZERO`] or `imm` 0. That spares a branch, or
/// else a second kind for each operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub kind: Kind,
    pub dst: u8,
    pub src: u8,
    /// Added to the address of a load or store.
    pub offset: i16,
    /// Where a jump or a local call leads.
    pub target: u16,
    pub imm: u64,
}

const _: () = assert!(size_of::<Op>() == 16);

#[derive(Clone, Copy, Debug, PartialEq)]
#[rustfmt::skip]
pub(crate) enum Kind {
    Add, Sub, Mul, Div, Sdiv, Mod, Smod, Or, And, Xor, Lsh, Rsh, Arsh, Neg,
    Mov, MovS8, MovS16, MovS32,

    Add32, Sub32, Mul32, Div32, Sdiv32, Mod32, Smod32, Or32, And32, Xor32, Lsh32, Rsh32, Arsh32,
    Neg32, Mov32, Mov32S8, Mov32S16,

    Le16, Le32, Le64, Swap16, Swap32, Swap64,

    Jeq, Jne, Jset, Jgt, Jge, Jlt, Jle, Jsgt, Jsge, Jslt, Jsle,
    Jeq32, Jne32, Jset32, Jgt32, Jge32, Jlt32, Jle32, Jsgt32, Jsge32, Jslt32, Jsle32,
    Goto, Call, Helper, Return,

    Lddw, Load8, Load16, Load32, Load64, LoadS8, LoadS16, LoadS32,
    Store8, Store16, Store32, Store64,

    // These have a number from `atomic` in `imm`.
    Atomic32, Atomic64,

    // The second slot of an `lddw`, which nothing leads to.
    Filler,
}

/// RFC 9669, section 5.3.
pub(crate) mod atomic {
    pub const ADD: u64 = 0x00;
    pub const OR: u64 = 0x40;
    pub const AND: u64 = 0x50;
    pub const XOR: u64 = 0xa0;
    pub const FETCH: u64 = 0x01;
    pub const XCHG: u64 = 0xe0 | FETCH;
    pub const CMPXCHG: u64 = 0xf0 | FETCH;
}

impl Op {
    pub const FILLER: Self =
        Self { kind: Kind::Filler, dst: 0, src: ZERO, offset: 0, target: 0, imm: 0 };
}

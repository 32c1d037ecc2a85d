//! Checks one instruction by itself, and turns it into an [`Op`].
//!
//! Whatever passes names only r0 to r10 and does not write r10. Where it leads is for `link`.

use crate::FRAME_BYTES;
use crate::op::Kind::*;
use crate::op::atomic::{ADD, AND, CMPXCHG, FETCH, OR, XCHG, XOR};
use crate::op::{FRAME_POINTER, Kind, Op, ZERO};
use crate::slot::{self, Slot};

/// The fields that an instruction gives a meaning to. The others must be zero (section 3.1).
type Fields = u8;
const DST: Fields = 1;
const SRC: Fields = 2;
const OFFSET: Fields = 4;
const IMM: Fields = 8;

pub(crate) fn decode(slot: Slot) -> Result<Op, String> {
    let (kind, fields) = identify(slot).ok_or_else(|| why_unknown(slot))?;
    let (dst, src, offset) = (slot.dst(), slot.src(), slot.offset.get());
    let imm = i64::from(slot.imm.get()).cast_unsigned();
    let set = [(DST, dst != 0), (SRC, src != 0), (OFFSET, offset != 0), (IMM, imm != 0)];
    if set.iter().any(|&(field, set)| set && fields & field == 0) {
        return Err("a field that it does not use is not zero".into());
    }
    if dst.max(src) > FRAME_POINTER {
        return Err(format!("there is no register r{}", dst.max(src)));
    }
    let src = if fields & SRC == 0 { ZERO } else { src };
    let op = Op { kind, dst, src, offset, target: 0, imm };
    if written(slot, op) == Some(FRAME_POINTER) {
        return Err("it writes to r10, which is read-only".into());
    }
    let frame = -(FRAME_BYTES as i128)..=-i128::from(slot.bytes());
    if base(slot) == Some(FRAME_POINTER) && !frame.contains(&offset.into()) {
        return Err(format!("it reaches outside the function's {FRAME_BYTES} bytes of stack"));
    }
    Ok(op)
}

/// What kind of instruction it is, if any.
pub(crate) fn identify(slot: Slot) -> Option<(Kind, Fields)> {
    match slot.class() {
        slot::ALU | slot::ALU64 if slot.code() == 0xd => byte_swap(slot),
        slot::ALU | slot::ALU64 => arithmetic(slot),
        slot::JMP | slot::JMP32 => jump(slot),
        _ => load_or_store(slot),
    }
}

fn why_unknown(slot: Slot) -> String {
    match (slot.opcode, slot.class(), slot.mode()) {
        (slot::CALLX, ..) => "calls through a pointer are not supported".into(),
        (_, slot::LD, slot::ABS | slot::IND) => "there is no packet to load from".into(),
        (opcode, ..) => format!("it is not a known instruction (opcode {opcode:#04x})"),
    }
}

fn operand(slot: Slot) -> Fields {
    if slot.takes_register() { SRC } else { IMM }
}

/// Section 4.1.
fn arithmetic(slot: Slot) -> Option<(Kind, Fields)> {
    let (wide, register) = (slot.class() == slot::ALU64, slot.takes_register());
    let kinds = match (slot.code(), slot.offset.get()) {
        (0x0, 0) => [Add32, Add],
        (0x1, 0) => [Sub32, Sub],
        (0x2, 0) => [Mul32, Mul],
        (0x3, 0) => [Div32, Div],
        (0x3, 1) => [Sdiv32, Sdiv],
        (0x4, 0) => [Or32, Or],
        (0x5, 0) => [And32, And],
        (0x6, 0) => [Lsh32, Lsh],
        (0x7, 0) => [Rsh32, Rsh],
        (0x8, 0) if !register => return Some((if wide { Neg } else { Neg32 }, DST)),
        (0x9, 0) => [Mod32, Mod],
        (0x9, 1) => [Smod32, Smod],
        (0xa, 0) => [Xor32, Xor],
        (0xb, 0) => [Mov32, Mov],
        (0xb, 8) if register => [Mov32S8, MovS8],
        (0xb, 16) if register => [Mov32S16, MovS16],
        (0xb, 32) if register && wide => [MovS32; 2],
        (0xc, 0) => [Arsh32, Arsh],
        _ => return None,
    };
    Some((kinds[usize::from(wide)], DST | OFFSET | operand(slot)))
}

/// Section 4.2. The machine is little-endian on any host.
fn byte_swap(slot: Slot) -> Option<(Kind, Fields)> {
    let kinds = match (slot.class(), slot.takes_register()) {
        (slot::ALU, false) => [Le16, Le32, Le64],
        (slot::ALU, true) | (slot::ALU64, false) => [Swap16, Swap32, Swap64],
        _ => return None,
    };
    let width = [16, 32, 64].iter().position(|&bits| bits == slot.imm.get())?;
    Some((kinds[width], DST | IMM))
}

/// Section 4.3.
fn jump(slot: Slot) -> Option<(Kind, Fields)> {
    let kinds = match (slot.opcode, slot.code()) {
        (slot::GOTO, _) => return Some((Goto, OFFSET)),
        (slot::GOTOL, _) => return Some((Goto, IMM)),
        (slot::CALL, _) => return Some((Call, SRC | IMM)),
        (slot::EXIT, _) => return Some((Return, 0)),
        (_, 0x1) => [Jeq32, Jeq],
        (_, 0x2) => [Jgt32, Jgt],
        (_, 0x3) => [Jge32, Jge],
        (_, 0x4) => [Jset32, Jset],
        (_, 0x5) => [Jne32, Jne],
        (_, 0x6) => [Jsgt32, Jsgt],
        (_, 0x7) => [Jsge32, Jsge],
        (_, 0xa) => [Jlt32, Jlt],
        (_, 0xb) => [Jle32, Jle],
        (_, 0xc) => [Jslt32, Jslt],
        (_, 0xd) => [Jsle32, Jsle],
        _ => return None,
    };
    Some((kinds[usize::from(slot.class() == slot::JMP)], DST | OFFSET | operand(slot)))
}

/// Section 5.
fn load_or_store(slot: Slot) -> Option<(Kind, Fields)> {
    let size = slot.bytes().ilog2() as usize;
    let stores = [Store8, Store16, Store32, Store64];
    let (kind, fields) = match (slot.class(), slot.mode()) {
        // Any other `src` asks for something of Linux's, such as a map by file descriptor.
        _ if slot.opcode == slot::LDDW && slot.src() == 0 => return Some((Lddw, DST | IMM)),
        (slot::LDX, slot::MEM) => ([Load8, Load16, Load32, Load64][size], SRC),
        (slot::LDX, slot::MEMSX) => (*[LoadS8, LoadS16, LoadS32].get(size)?, SRC),
        (slot::ST, slot::MEM) => (stores[size], IMM),
        (slot::STX, slot::MEM) => (stores[size], SRC),
        (slot::STX, slot::ATOMIC) if is_atomic(slot.imm.get().try_into().ok()?) => {
            (*[Atomic32, Atomic64].get(size.checked_sub(2)?)?, SRC | IMM)
        }
        _ => return None,
    };
    Some((kind, DST | OFFSET | fields))
}

fn is_atomic(imm: u64) -> bool {
    matches!(imm & !FETCH, ADD | OR | AND | XOR) || matches!(imm, XCHG | CMPXCHG)
}

/// The register that it names and changes.
fn written(slot: Slot, op: Op) -> Option<u8> {
    match (slot.class(), op.kind) {
        (slot::LD | slot::LDX | slot::ALU | slot::ALU64, _) => Some(op.dst),
        (_, Atomic32 | Atomic64) if op.imm & FETCH != 0 && op.imm != CMPXCHG => Some(op.src),
        _ => None,
    }
}

/// The register that holds the address of a load or store.
fn base(slot: Slot) -> Option<u8> {
    match slot.class() {
        slot::LDX => Some(slot.src()),
        slot::ST | slot::STX => Some(slot.dst()),
        _ => None,
    }
}

//! Instructions in LLVM's assembly language, with decimal numbers.

use zerocopy::IntoBytes;

use crate::decode::identify;
use crate::op::Kind::{self, *};
use crate::op::atomic::{ADD, AND, CMPXCHG, FETCH, OR, XCHG, XOR};
use crate::slot::{self, Slot};

/// `next` matters only to an `lddw`. What is no instruction is shown as bytes.
pub(crate) fn spell(slot: Slot, next: Slot) -> String {
    let Some((kind, _)) = identify(slot) else { return unknown(slot) };
    let (offset, imm) = (slot.offset.get(), slot.imm.get());
    let r = if matches!(slot.class(), slot::ALU | slot::JMP32) { 'w' } else { 'r' };
    let (d, s) = (slot.dst(), slot.src());
    let operand = if slot.takes_register() { format!("{r}{s}") } else { imm.to_string() };
    match (kind, slot.class()) {
        (Lddw, _) => format!("r{d} = {} ll", slot.wide(next).cast_signed()),
        (Neg | Neg32, _) => format!("{r}{d} = -{r}{d}"),
        (MovS8 | MovS16 | MovS32 | Mov32S8 | Mov32S16, _) => {
            format!("{r}{d} = (s{offset}){operand}")
        }
        (Le16 | Le32 | Le64, _) => format!("r{d} = le{imm} r{d}"),
        (Swap16 | Swap32 | Swap64, slot::ALU) => format!("r{d} = be{imm} r{d}"),
        (Swap16 | Swap32 | Swap64, _) => format!("r{d} = bswap{imm} r{d}"),
        (Goto, slot::JMP) => format!("goto {offset:+}"),
        (Goto, _) => format!("gotol {imm:+}"),
        (Call, _) => format!("call {imm}"),
        (Return, _) => "exit".into(),
        (Atomic32 | Atomic64, _) => atomic(slot),
        (_, slot::LDX) => format!("r{d} = *{}", pointer(slot, s)),
        (_, slot::ST) => format!("*{} = {imm}", pointer(slot, d)),
        (_, slot::STX) => format!("*{} = r{s}", pointer(slot, d)),
        (_, slot::ALU | slot::ALU64) => format!("{r}{d} {}= {operand}", operator(kind)),
        _ => format!("if {r}{d} {} {operand} goto {offset:+}", operator(kind)),
    }
}

fn unknown(slot: Slot) -> String {
    if slot.opcode == slot::CALLX {
        // Before version 19, LLVM put the register in `imm`.
        return format!("callx r{}", slot.imm.get() | i32::from(slot.dst()));
    }
    slot.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" ")
}

fn operator(kind: Kind) -> &'static str {
    match kind {
        Add | Add32 => "+",
        Sub | Sub32 => "-",
        Mul | Mul32 => "*",
        Div | Div32 => "/",
        Sdiv | Sdiv32 => "s/",
        Mod | Mod32 => "%",
        Smod | Smod32 => "s%",
        Or | Or32 => "|",
        And | And32 | Jset | Jset32 => "&",
        Xor | Xor32 => "^",
        Lsh | Lsh32 => "<<",
        Rsh | Rsh32 => ">>",
        Arsh | Arsh32 => "s>>",
        Jeq | Jeq32 => "==",
        Jne | Jne32 => "!=",
        Jgt | Jgt32 => ">",
        Jge | Jge32 => ">=",
        Jlt | Jlt32 => "<",
        Jle | Jle32 => "<=",
        Jsgt | Jsgt32 => "s>",
        Jsge | Jsge32 => "s>=",
        Jslt | Jslt32 => "s<",
        Jsle | Jsle32 => "s<=",
        _ => "",
    }
}

fn place(slot: Slot, base: u8) -> String {
    let offset = slot.offset.get();
    format!("r{base} {} {}", if offset < 0 { '-' } else { '+' }, offset.unsigned_abs())
}

fn pointer(slot: Slot, base: u8) -> String {
    let sign = if slot.mode() == slot::MEMSX { 's' } else { 'u' };
    format!("({sign}{} *)({})", 8 * slot.bytes(), place(slot, base))
}

fn atomic(slot: Slot) -> String {
    let (r, width) = if slot.bytes() == 4 { ('w', "32_32") } else { ('r', "_64") };
    let (s, place, pointer) = (slot.src(), place(slot, slot.dst()), pointer(slot, slot.dst()));
    let imm = u64::from(slot.imm.get().cast_unsigned());
    let (name, operator) = match imm & !FETCH {
        OR => ("or", '|'),
        AND => ("and", '&'),
        XOR => ("xor", '^'),
        _ => ("add", '+'),
    };
    match imm {
        XCHG => format!("{r}{s} = xchg{width}({place}, {r}{s})"),
        CMPXCHG => format!("{r}0 = cmpxchg{width}({place}, {r}0, {r}{s})"),
        _ if imm & FETCH != 0 => format!("{r}{s} = atomic_fetch_{name}({pointer}, {r}{s})"),
        ADD => format!("lock *{pointer} += r{s}"),
        _ => format!("lock *{pointer} {operator}= {r}{s}"),
    }
}

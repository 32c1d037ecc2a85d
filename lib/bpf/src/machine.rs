//! The interpreter. It allocates only to say why it has stopped a program.

use std::sync::atomic::AtomicU64;

use crate::address::{self, CONTEXT, STACK};
use crate::alu::{div, extend, low, rem, signed, signed_div, signed_rem};
use crate::memory::{Access, Memory};
use crate::op::Kind::*;
use crate::op::atomic::{AND, CMPXCHG, FETCH, OR, XCHG, XOR};
use crate::op::{FRAME_POINTER, Op};
use crate::{FRAME_BYTES, MAX_CALL_DEPTH, Program};

const STACK_BYTES: usize = MAX_CALL_DEPTH * FRAME_BYTES;
const R10: usize = FRAME_POINTER as usize;

/// So many that no byte needs a bounds check.
type Registers = [u64; 256];

/// The stack is not cleared between runs, so each program needs a machine of its own.
#[derive(Default)]
pub struct Machine(Box<State>);

struct State {
    registers: Registers,
    stack: [u8; STACK_BYTES],
    /// By the frame of the function that was called. No program can reach them.
    callers: [Caller; MAX_CALL_DEPTH - 1],
}

#[derive(Clone, Copy, Default)]
struct Caller {
    next: usize,
    /// r6 to r10.
    saved: [u64; 5],
}

impl Default for State {
    fn default() -> Self {
        Self { registers: [0; 256], stack: [0; STACK_BYTES], callers: Default::default() }
    }
}

/// The entry function has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub value: u64,
    /// The `exit` instruction, for [`Program::describe`].
    pub at: usize,
}

/// The program was stopped. What it had written until then stays written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trap {
    /// For [`Program::describe`].
    pub at: usize,
    pub why: String,
}

impl Machine {
    /// Runs the entry function with r1 pointing to `context`.
    ///
    /// `maps` has an entry for each of [`Program::maps`]. `budget` goes down by one for each
    /// instruction that is begun. `helper` gets an index into the helpers that the program was
    /// loaded with, and r1 to r5; its error stops the program at that call.
    pub fn run(
        &mut self,
        program: &Program,
        context: &mut [u8],
        maps: &[impl AsRef<[AtomicU64]>],
        budget: &mut u32,
        mut helper: impl FnMut(usize, [u64; 5]) -> Result<u64, String>,
    ) -> Result<Exit, Trap> {
        let State { registers, stack, callers } = &mut *self.0;
        let floor = STACK_BYTES - FRAME_BYTES;
        let mut memory = Memory { context, stack, floor, maps, data: &program.data };
        registers[..R10].fill(0);
        registers[1] = address::start(CONTEXT);
        registers[R10] = address::start(STACK) + STACK_BYTES as u64;
        let (ops, mut next, mut left) = (&program.ops[..], program.entry, *budget);

        let stop = 'run: loop {
            let op = &ops[next];
            next += 1;
            let Some(rest) = left.checked_sub(1) else { break Stop::Budget };
            left = rest;
            let dst = usize::from(op.dst);
            let a = registers[dst];
            let b = registers[usize::from(op.src)].wrapping_add(op.imm);

            macro_rules! jump_if {
                ($condition:expr) => {{
                    if $condition {
                        // A conditional move would make the next fetch wait for the comparison.
                        std::hint::black_box(());
                        next = op.target.into();
                    }
                    continue;
                }};
            }
            macro_rules! access {
                ($access:ident, $bytes:literal, $base:expr, |$address:ident| $how:expr) => {{
                    let $address = $base.wrapping_add_signed(op.offset.into());
                    match $how {
                        Some(value) => value,
                        None => break 'run Stop::Fault(Access::$access, $bytes, $address),
                    }
                }};
            }
            macro_rules! load {
                ($bytes:literal) => {
                    access!(Read, $bytes, b, |address| memory.load::<$bytes>(address))
                };
            }
            macro_rules! store {
                ($bytes:literal) => {{
                    access!(Write, $bytes, a, |address| memory.store::<$bytes>(address, b));
                    continue;
                }};
            }
            macro_rules! atomic {
                ($bytes:literal) => {{
                    access!(Atomic, $bytes, a, |address| {
                        atomic::<$bytes, _>(op, address, registers, &mut memory)
                    });
                    continue;
                }};
            }

            registers[dst] = match op.kind {
                Add => a.wrapping_add(b),
                Sub => a.wrapping_sub(b),
                Mul => a.wrapping_mul(b),
                Div => div(a, b),
                Sdiv => signed_div(a.cast_signed(), b.cast_signed()),
                Mod => rem(a, b),
                Smod => signed_rem(a.cast_signed(), b.cast_signed()),
                Or => a | b,
                And => a & b,
                Xor => a ^ b,
                Lsh => a << (b & 63),
                Rsh => a >> (b & 63),
                Arsh => (a.cast_signed() >> (b & 63)).cast_unsigned(),
                Neg => a.wrapping_neg(),
                Mov => b,
                MovS8 => extend::<8>(b),
                MovS16 => extend::<16>(b),
                MovS32 => extend::<32>(b),

                Add32 => low(a.wrapping_add(b)).into(),
                Sub32 => low(a.wrapping_sub(b)).into(),
                Mul32 => low(a.wrapping_mul(b)).into(),
                Div32 => div(low(a).into(), low(b).into()),
                Sdiv32 => low(signed_div(signed::<32>(a), signed::<32>(b))).into(),
                Mod32 => rem(low(a).into(), low(b).into()),
                Smod32 => low(signed_rem(signed::<32>(a), signed::<32>(b))).into(),
                Or32 => low(a | b).into(),
                And32 => low(a & b).into(),
                Xor32 => low(a ^ b).into(),
                Lsh32 => (low(a) << (b & 31)).into(),
                Rsh32 => (low(a) >> (b & 31)).into(),
                Arsh32 => (low(a).cast_signed() >> (b & 31)).cast_unsigned().into(),
                Neg32 => low(a.wrapping_neg()).into(),
                Mov32 => low(b).into(),
                Mov32S8 => low(extend::<8>(b)).into(),
                Mov32S16 => low(extend::<16>(b)).into(),

                Le16 => a & 0xffff,
                Le32 => low(a).into(),
                Le64 => a,
                Swap16 => a.swap_bytes() >> 48,
                Swap32 => a.swap_bytes() >> 32,
                Swap64 => a.swap_bytes(),

                Jeq => jump_if!(a == b),
                Jne => jump_if!(a != b),
                Jset => jump_if!(a & b != 0),
                Jgt => jump_if!(a > b),
                Jge => jump_if!(a >= b),
                Jlt => jump_if!(a < b),
                Jle => jump_if!(a <= b),
                Jsgt => jump_if!(a.cast_signed() > b.cast_signed()),
                Jsge => jump_if!(a.cast_signed() >= b.cast_signed()),
                Jslt => jump_if!(a.cast_signed() < b.cast_signed()),
                Jsle => jump_if!(a.cast_signed() <= b.cast_signed()),

                Jeq32 => jump_if!(low(a) == low(b)),
                Jne32 => jump_if!(low(a) != low(b)),
                Jset32 => jump_if!(low(a & b) != 0),
                Jgt32 => jump_if!(low(a) > low(b)),
                Jge32 => jump_if!(low(a) >= low(b)),
                Jlt32 => jump_if!(low(a) < low(b)),
                Jle32 => jump_if!(low(a) <= low(b)),
                Jsgt32 => jump_if!(signed::<32>(a) > signed::<32>(b)),
                Jsge32 => jump_if!(signed::<32>(a) >= signed::<32>(b)),
                Jslt32 => jump_if!(signed::<32>(a) < signed::<32>(b)),
                Jsle32 => jump_if!(signed::<32>(a) <= signed::<32>(b)),
                Goto => jump_if!(true),

                Lddw => {
                    next += 1;
                    b
                }
                Filler => unreachable!("the linker lets nothing lead into an lddw"),
                Load8 => load!(1),
                Load16 => load!(2),
                Load32 => load!(4),
                Load64 => load!(8),
                LoadS8 => extend::<8>(load!(1)),
                LoadS16 => extend::<16>(load!(2)),
                LoadS32 => extend::<32>(load!(4)),
                Store8 => store!(1),
                Store16 => store!(2),
                Store32 => store!(4),
                Store64 => store!(8),
                Atomic32 => atomic!(4),
                Atomic64 => atomic!(8),

                Helper => {
                    let [_, r1, r2, r3, r4, r5, ..] = *registers;
                    match helper(low(b) as usize, [r1, r2, r3, r4, r5]) {
                        Ok(r0) => r0,
                        Err(why) => break Stop::Helper(why),
                    }
                }
                Call => {
                    let Some(floor) = memory.floor.checked_sub(FRAME_BYTES) else {
                        break Stop::Depth;
                    };
                    let saved = std::array::from_fn(|index| registers[6 + index]);
                    callers[floor / FRAME_BYTES] = Caller { next, saved };
                    registers[R10] -= FRAME_BYTES as u64;
                    (memory.floor, next) = (floor, op.target.into());
                    continue;
                }
                Return => {
                    let Some(caller) = callers.get(memory.floor / FRAME_BYTES) else {
                        *budget = left;
                        return Ok(Exit { value: registers[0], at: next - 1 });
                    };
                    registers[6..=R10].copy_from_slice(&caller.saved);
                    (memory.floor, next) = (memory.floor + FRAME_BYTES, caller.next);
                    continue;
                }
            };
        };
        *budget = left;
        let why = match stop {
            Stop::Budget => "it has used up its instructions".into(),
            Stop::Depth => format!("it nests calls more than {MAX_CALL_DEPTH} deep"),
            Stop::Fault(access, bytes, address) => memory.explain(access, bytes, address),
            Stop::Helper(why) => why,
        };
        Err(Trap { at: next - 1, why })
    }
}

enum Stop {
    Budget,
    Depth,
    Fault(Access, usize, u64),
    Helper(String),
}

/// RFC 9669, section 5.3.
#[inline(always)]
fn atomic<const N: usize, M: AsRef<[AtomicU64]>>(
    op: &Op,
    address: u64,
    registers: &mut Registers,
    memory: &mut Memory<M>,
) -> Option<()> {
    let src = usize::from(op.src);
    let value = registers[src];
    let expected = if N == 4 { low(registers[0]).into() } else { registers[0] };
    let old = memory.update::<N>(address, |old| match (op.imm, op.imm & !FETCH) {
        (CMPXCHG, _) if old != expected => old,
        (CMPXCHG | XCHG, _) => value,
        (_, OR) => old | value,
        (_, AND) => old & value,
        (_, XOR) => old ^ value,
        _ => old.wrapping_add(value),
    })?;
    if op.imm & FETCH != 0 {
        registers[if op.imm == CMPXCHG { 0 } else { src }] = old;
    }
    Some(())
}

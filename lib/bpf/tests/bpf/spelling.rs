//! One instruction of each form, as LLVM writes it.

use vblk_bpf::forge::{Forge, instruction};

use crate::Rig;

#[test]
fn instructions_are_spelled_as_in_llvm() {
    for ((opcode, src, offset, imm), text) in [
        ((0x07, 0, 0, -8), "r1 += -8"),
        ((0xcc, 2, 0, 0), "w1 s>>= w2"),
        ((0x3f, 2, 1, 0), "r1 s/= r2"),
        ((0x84, 0, 0, 0), "w1 = -w1"),
        ((0xbc, 2, 16, 0), "w1 = (s16)w2"),
        ((0xdc, 0, 0, 32), "r1 = be32 r1"),
        ((0xd7, 0, 0, 16), "r1 = bswap16 r1"),
        ((0x61, 2, 8, 0), "r1 = *(u32 *)(r2 + 8)"),
        ((0x91, 2, -1, 0), "r1 = *(s8 *)(r2 - 1)"),
        ((0x6a, 0, 2, 7), "*(u16 *)(r1 + 2) = 7"),
        ((0x7b, 2, 0, 0), "*(u64 *)(r1 + 0) = r2"),
        ((0xdb, 2, 0, 0), "lock *(u64 *)(r1 + 0) += r2"),
        ((0xc3, 2, 0, 0xa1), "w2 = atomic_fetch_xor((u32 *)(r1 + 0), w2)"),
        ((0xc3, 2, 4, 0xe1), "w2 = xchg32_32(r1 + 4, w2)"),
        ((0xdb, 2, 0, 0xf1), "r0 = cmpxchg_64(r1 + 0, r0, r2)"),
        ((0xd6, 0, 0, 5), "if w1 s<= 5 goto +0"),
        ((0x2d, 2, -1, 0), "if r1 > r2 goto -1"),
    ] {
        let rig = Rig::new(Forge::default(), &[instruction(opcode, 1, src, offset, imm)]);
        assert_eq!(rig.program.describe(0), format!("instruction 0 ({text})"));
    }
}

#[test]
fn lddw_takes_two_numbers_and_names_its_variable() {
    let forge = Forge::default().zeroed_map("table", 8).address(1, "table").lddw(2, u64::MAX);
    let program = Rig::new(forge, &[]).program;
    assert_eq!(program.describe(0), "instruction 0 (r1 = 0 ll <table>)");
    assert_eq!(program.describe(2), "instruction 2 (r2 = -1 ll)");
    assert_eq!(program.describe(4), "instruction 4 (exit)");
    assert_eq!(program.describe(5), "instruction 5");
}

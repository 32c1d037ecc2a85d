//! Each operation and each jump on the numbers at the edges, against RFC 9669's definitions worked
//! in 128 bits, where nothing overflows.

use vblk_bpf::forge::{EXIT, Forge, instruction};

use crate::Rig;

#[rustfmt::skip]
const EDGES: [u64; 20] = [
    0, 1, 3, 31, 32, 63, 64, 65, 0x80, 0x8000, 0x7fff_ffff, 0x8000_0000, 0xffff_ffff, 1 << 32,
    0x0123_4567_89ab_cdef, u64::MAX >> 1, 1 << 63, 0xffff_ffff_8000_0000, u64::MAX - 12, u64::MAX,
];

/// An operand of some width, as an unsigned and as a signed number.
#[derive(Clone, Copy)]
struct Number {
    u: i128,
    s: i128,
}

fn number(value: i128, bits: u32) -> Number {
    let u = value.rem_euclid(1 << bits);
    Number { u, s: if u >> (bits - 1) == 1 { u - (1 << bits) } else { u } }
}

/// For both widths and both sources: the opcode's low bits, `src`, `imm`, and the operands.
fn each_case(classes: [u8; 2], mut check: impl FnMut(Forge, (u8, u8, i32), [Number; 2], u32)) {
    for (class, bits) in classes.into_iter().zip([32, 64]) {
        for (a, b) in EDGES.into_iter().flat_map(|a| EDGES.map(|b| (a, b))) {
            let imm = i32::try_from(number(b.into(), 32).s).unwrap();
            for (form, b_seen) in [((class | 8, 2, 0), b.into()), ((class, 0, imm), imm.into())] {
                let operands = [number(a.into(), bits), number(b_seen, bits)];
                check(Forge::default().lddw(0, a).lddw(2, b), form, operands, bits);
            }
        }
    }
}

#[test]
fn arithmetic_wraps_masks_and_divides_as_specified() {
    type Rule = fn(Number, Number, i128) -> i128;
    let rules: [(u8, i16, Rule); 14] = [
        (0x00, 0, |a, b, _| a.u + b.u),
        (0x10, 0, |a, b, _| a.u - b.u),
        (0x20, 0, |a, b, _| a.s * b.s),
        (0x30, 0, |a, b, _| if b.u == 0 { 0 } else { a.u / b.u }),
        (0x30, 1, |a, b, _| if b.u == 0 { 0 } else { a.s / b.s }),
        (0x40, 0, |a, b, _| a.u | b.u),
        (0x50, 0, |a, b, _| a.u & b.u),
        (0x60, 0, |a, b, bits| a.u << (b.u % bits)),
        (0x70, 0, |a, b, bits| a.u >> (b.u % bits)),
        (0x90, 0, |a, b, _| if b.u == 0 { a.u } else { a.u % b.u }),
        (0x90, 1, |a, b, _| if b.u == 0 { a.u } else { a.s % b.s }),
        (0xa0, 0, |a, b, _| a.u ^ b.u),
        (0xb0, 0, |_, b, _| b.u),
        (0xc0, 0, |a, b, bits| a.s >> (b.u % bits)),
    ];
    for (code, offset, rule) in rules {
        each_case([4, 7], |forge, (low, src, imm), [a, b], bits| {
            let mut rig = Rig::new(forge, &[instruction(code | low, 0, src, offset, imm)]);
            let expected = number(rule(a, b, bits.into()), bits).u;
            let what = rig.program.describe(4);
            assert_eq!(i128::from(rig.value()), expected, "{what} on {:#x}, {:#x}", a.u, b.u);
        });
    }
}

#[test]
fn jumps_compare_as_specified() {
    type Rule = fn(Number, Number) -> bool;
    let rules: [(u8, Rule); 11] = [
        (0x10, |a, b| a.u == b.u),
        (0x20, |a, b| a.u > b.u),
        (0x30, |a, b| a.u >= b.u),
        (0x40, |a, b| a.u & b.u != 0),
        (0x50, |a, b| a.u != b.u),
        (0x60, |a, b| a.s > b.s),
        (0x70, |a, b| a.s >= b.s),
        (0xa0, |a, b| a.u < b.u),
        (0xb0, |a, b| a.u <= b.u),
        (0xc0, |a, b| a.s < b.s),
        (0xd0, |a, b| a.s <= b.s),
    ];
    for (code, rule) in rules {
        each_case([6, 5], |forge, (low, src, imm), [a, b], _| {
            let mut rig = Rig::new(forge, &[instruction(code | low, 0, src, 1, imm), EXIT]);
            let (jumped, what) = (rig.run().unwrap().at == 6, rig.program.describe(4));
            assert_eq!(jumped, rule(a, b), "{what} on {:#x}, {:#x}", a.u, b.u);
        });
    }
}

#[test]
fn one_operand_is_negated_extended_or_swapped() {
    for (opcode, offset, imm, expected) in [
        (0x87, 0, 0, 0xfedc_ba98_7654_3211),
        (0x84, 0, 0, 0x7654_3211),
        (0xbf, 8, 0, 0xffff_ffff_ffff_ffef),
        (0xbf, 16, 0, 0xffff_ffff_ffff_cdef),
        (0xbf, 32, 0, 0xffff_ffff_89ab_cdef),
        (0xbc, 8, 0, 0xffff_ffef),
        (0xbc, 16, 0, 0xffff_cdef),
        (0xd4, 0, 16, 0xcdef),
        (0xd4, 0, 32, 0x89ab_cdef),
        (0xd4, 0, 64, 0x0123_4567_89ab_cdef),
        (0xdc, 0, 16, 0xefcd),
        (0xdc, 0, 32, 0xefcd_ab89),
        (0xdc, 0, 64, 0xefcd_ab89_6745_2301),
        (0xd7, 0, 16, 0xefcd),
        (0xd7, 0, 32, 0xefcd_ab89),
        (0xd7, 0, 64, 0xefcd_ab89_6745_2301),
    ] {
        let forge = Forge::default().lddw(0, 0x0123_4567_89ab_cdef);
        let mut rig = Rig::new(forge, &[instruction(opcode, 0, 0, offset, imm)]);
        assert_eq!(rig.value(), expected, "{}", rig.program.describe(2));
    }
}

#[test]
fn goto_and_gotol_lead_both_ways() {
    let code = [instruction(0x06, 0, 0, 0, 1), EXIT, instruction(0x05, 0, 0, -2, 0)];
    assert_eq!(Rig::new(Forge::default(), &code).run().unwrap().at, 1);
    let code = [instruction(0x05, 0, 0, 1, 0), EXIT, instruction(0x06, 0, 0, 0, -2)];
    assert_eq!(Rig::new(Forge::default(), &code).run().unwrap().at, 1);
}

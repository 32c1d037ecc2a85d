//! Loads, stores and atomics in each kind of region, and at its edges.

use std::sync::atomic::Ordering::Relaxed;

use vblk_bpf::forge::{EXIT, Forge, Instruction, instruction};
use vblk_bpf::{Machine, Map};

use crate::Rig;

/// The bits of the opcode, and the bytes.
const SIZES: [(u8, usize); 4] = [(0x10, 1), (0x08, 2), (0x00, 4), (0x18, 8)];
const VALUE: u64 = 0x1122_3344_5566_7788;

fn pattern<const N: usize>() -> [u8; N] {
    std::array::from_fn(|index| u8::try_from(index).unwrap().wrapping_mul(73) ^ 0x9c)
}

/// r1 is the context, r2 a map that ends within a word, r3 a constant, and r4 `VALUE`.
fn rig(code: &[Instruction]) -> Rig {
    let forge = Forge::default().map("table", &pattern::<21>()).map("then", &[1; 8]);
    let forge = forge.constant("fixed", &pattern::<21>()).constant("next", &VALUE.to_le_bytes());
    let mut rig = Rig::new(forge.address(2, "table").address(3, "fixed").lddw(4, VALUE), code);
    rig.context = pattern();
    rig
}

fn bytes_of(rig: &Rig, base: u8) -> Vec<u8> {
    let map = rig.maps[0].iter().flat_map(|word| word.load(Relaxed).to_le_bytes());
    if base == 1 { rig.context.into() } else { map.collect() }
}

fn range(offset: i16, bytes: usize, size: usize) -> Option<std::ops::Range<usize>> {
    usize::try_from(offset).ok().map(|start| start..start + bytes).filter(|it| it.end <= size)
}

#[test]
fn load_reads_at_any_offset_within_a_region_and_at_no_other() {
    let modes =
        SIZES.map(|it| (it, false)).into_iter().chain(SIZES[..3].iter().map(|it| (*it, true)));
    for ((bits, bytes), signed) in modes {
        for (base, size) in [(1, 64), (2, 21), (3, 21)] {
            for offset in -9..66 {
                let expected = range(offset, bytes, size).map(|range| {
                    let negative = signed && pattern::<64>()[range.end - 1] >= 0x80;
                    let mut value = [if negative { 0xff } else { 0 }; 8];
                    value[..bytes].copy_from_slice(&pattern::<64>()[range]);
                    u64::from_le_bytes(value)
                });
                let opcode = bits | if signed { 0x81 } else { 0x61 };
                let mut rig = rig(&[instruction(opcode, 0, base, offset, 0)]);
                let value = rig.run().ok().map(|exit| exit.value);
                assert_eq!(value, expected, "{}", rig.program.describe(6));
            }
        }
    }
}

#[test]
fn store_changes_all_of_its_bytes_or_none_and_no_others() {
    let sources = [(0x63, 4, 0, VALUE), (0x62, 0, -2, u64::MAX - 1)];
    for ((bits, bytes), (opcode, src, imm, value)) in
        SIZES.into_iter().flat_map(|size| sources.map(|source| (size, source)))
    {
        for (base, size) in [(1, 64), (2, 21)] {
            for offset in -9..66 {
                let mut rig = rig(&[instruction(opcode | bits, base, src, offset, imm)]);
                let (mut expected, range) = (bytes_of(&rig, base), range(offset, bytes, size));
                assert_eq!(rig.run().is_ok(), range.is_some(), "{}", rig.program.describe(6));
                if let Some(range) = range {
                    expected[range].copy_from_slice(&value.to_le_bytes()[..bytes]);
                }
                assert_eq!(bytes_of(&rig, base), expected, "{}", rig.program.describe(6));
            }
        }
    }
}

#[test]
fn atomics_change_their_bytes_and_fetch_what_was_there() {
    for (opcode, offset, bytes) in [(0xc3, 8, 4), (0xc3, 12, 4), (0xdb, 8, 8)] {
        let place = range(offset, bytes, 21).unwrap();
        let old =
            pattern::<21>()[place.clone()].iter().rfold(0, |it, byte| it << 8 | u64::from(*byte));
        let sum = old.wrapping_add(VALUE);
        // Only as much of r0 is compared as the operation is wide.
        let same = if bytes == 4 { old | 1 << 40 } else { old };
        #[rustfmt::skip]
        let cases = [
            (0x00, 5, sum, [5, VALUE]), (0x01, 5, sum, [5, old]),
            (0x40, 5, old | VALUE, [5, VALUE]), (0x41, 5, old | VALUE, [5, old]),
            (0x50, 5, old & VALUE, [5, VALUE]), (0x51, 5, old & VALUE, [5, old]),
            (0xa0, 5, old ^ VALUE, [5, VALUE]), (0xa1, 5, old ^ VALUE, [5, old]),
            (0xe1, 5, VALUE, [5, old]),
            (0xf1, 5, old, [old, VALUE]), (0xf1, same, VALUE, [old, VALUE]),
        ];
        for ((imm, r0, new, after), base) in cases.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
            for (register, expected) in [0, 4].into_iter().zip(after) {
                let mut rig = rig(&[
                    instruction(0x79, 0, 1, 56, 0),
                    instruction(opcode, base, 4, offset, imm),
                    instruction(0xbf, 0, register, 0, 0),
                ]);
                rig.context[56..].copy_from_slice(&r0.to_le_bytes());
                let mut memory = bytes_of(&rig, base);
                memory[place.clone()].copy_from_slice(&new.to_le_bytes()[..bytes]);
                let found = (rig.value(), bytes_of(&rig, base));
                assert_eq!(found, (expected, memory), "{}", rig.program.describe(7));
            }
        }
    }
}

#[test]
fn trap_says_what_was_reached_for() {
    let load = |base, offset| instruction(0x79, 0, base, offset, 0);
    let copy_r10 = instruction(0xbf, 5, 10, 0, 0);
    let far = [instruction(0xb7, 5, 0, 0, 1), instruction(0x67, 5, 0, 0, 40)];
    #[rustfmt::skip]
    let cases: [(&[Instruction], &str); 12] = [
        (&[load(1, 60)], "reads 8 bytes at offset 60 of the context, which has 64"),
        (&[load(2, -8)], "reads 8 bytes at offset -8 of the map `table`, which has 21"),
        (&[far[0], far[1], instruction(0x0f, 2, 5, 0, 0), load(2, 0)],
            "reads 8 bytes at offset 1099511627776 of the map `table`, which has 21"),
        (&[load(3, 24)], "reads 8 bytes at offset 24 of the constant `fixed`, which has 21"),
        (&[instruction(0x72, 2, 0, 21, 0)],
            "writes 1 byte at offset 21 of the map `table`, which has 21"),
        (&[instruction(0x72, 3, 0, 0, 0)], "writes 1 byte of the constant `fixed`"),
        (&[instruction(0xdb, 3, 0, 0, 0)], "atomically changes 8 bytes of the constant `fixed`"),
        (&[instruction(0xdb, 2, 0, 4, 0)],
            "atomically changes 8 bytes of the map `table` at an address that is not a multiple of 8"),
        (&[load(0, 16)], "reads 8 bytes at 0x10, by a null pointer"),
        (&[load(4, 0)], "reads 8 bytes at 0x1122334455667788, which is not the address of anything"),
        (&[copy_r10, load(5, -4)], "reads 8 bytes at r10 - 4, outside the stack"),
        (&[copy_r10, instruction(0x72, 5, 0, -513, 0)], "writes 1 byte at r10 - 513, outside the stack"),
    ];
    for (code, why) in cases {
        let trap = rig(code).run().unwrap_err();
        assert_eq!((trap.at, trap.why), (5 + code.len(), format!("it {why}")));
    }
}

#[test]
fn frame_is_reached_from_calls_within_it_but_not_after_its_return() {
    let (call, load) = (instruction(0x85, 0, 1, 0, 1), instruction(0x79, 0, 1, -8, 0));
    let (store, copy_r10) = (instruction(0x7a, 10, 0, -8, 7), instruction(0xbf, 1, 10, 0, 0));
    assert_eq!(rig(&[store, copy_r10, call, EXIT, load]).value(), 7);
    let trap =
        rig(&[instruction(0x85, 0, 1, 0, 2), load, EXIT, store, copy_r10]).run().unwrap_err();
    assert_eq!(trap.why, "it reads 8 bytes at r10 - 520, outside the stack");
}

#[test]
fn address_within_data_leads_to_its_variable() {
    let forge = Forge::default().map("a", &[1; 8]).map("b", &[2; 8]).pointer("pointer", "b");
    let code = [instruction(0x79, 1, 1, 0, 0), instruction(0x71, 0, 1, 7, 0)];
    assert_eq!(Rig::new(forge.address(1, "pointer"), &code).value(), 2);
}

#[test]
fn maps_and_constants_are_listed() {
    let forge = Forge::default().zeroed_map("z", 20).map("a", &[1, 0, 0, 0, 0, 0, 0, 0, 2, 3]);
    let forge = forge.constant("wide", &VALUE.to_le_bytes()).constant("narrow", &[1; 4]);
    let program = Rig::new(forge, &[]).program;
    let map = |name: &str, words, initial| Map { name: name.into(), words, initial };
    assert_eq!(program.maps(), [map("a", 2, vec![1, 0x302]), map("z", 3, vec![])]);
    let constants = ["wide", "narrow", "a", "none"].map(|name| program.constant(name));
    assert_eq!(constants, [Some(VALUE), None, None, None]);
}

#[test]
fn map_that_is_given_short_or_not_at_all_gives_a_trap() {
    let mut rig = rig(&[instruction(0x7b, 2, 4, 4, 0)]);
    rig.maps[0].truncate(1);
    assert!(rig.trap().ends_with("which has 8"));
    rig.maps.clear();
    assert!(rig.trap().ends_with("which has 0"));
}

#[test]
fn narrow_stores_do_not_undo_what_another_writer_does_to_the_word() {
    const ROUNDS: u64 = 200_000;
    let forge = Forge::default().zeroed_map("shared", 8).address(2, "shared");
    let Rig { program, maps, .. } = &Rig::new(forge, &[instruction(0x62, 2, 0, 4, 0)]);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| (0..ROUNDS).for_each(|_| _ = maps[0][0].fetch_add(1, Relaxed)));
        let mut machine = Machine::default();
        while !other.is_finished() {
            machine.run(program, &mut [], maps, &mut 10, crate::helper).unwrap();
        }
    });
    assert_eq!(maps[0][0].load(Relaxed), ROUNDS);
}

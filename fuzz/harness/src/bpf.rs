//! An eBPF program of mostly valid instructions is put in an object, damaged, loaded and run.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vblk_bpf::forge::{EXIT, Forge, Instruction, instruction};
use vblk_bpf::{MAX_MAP_BYTES, MAX_MAPS, Machine, Map, Program};

use crate::input::{Input, low};

const VARIABLES: [&str; 5] = ["table", "odd", "zeros", "fixed", "pointer"];
const BUDGET: u32 = 500;
/// A map that damage has made larger is given short, which `run` must bear too.
const MAX_WORDS: usize = 64;
const GUARD: u64 = 0x5afe_5afe_5afe_5afe;

/// Returns whether the object loaded.
pub fn bpf(bytes: &[u8]) -> bool {
    crate::in_bounded_memory(bytes, |input| {
        let mut object = object(input);
        for _ in 0..input.pick(&[0, 0, 1, 2, 8]) {
            input.spoil(1, &mut object);
        }
        match Program::load(&object, "entry", &["echo", "fail"]) {
            Ok(program) => run(&program, input),
            Err(error) => {
                assert!(!error.to_string().contains(char::is_control), "{error:?}");
                return false;
            }
        }
        true
    })
}

fn object(input: &mut Input) -> Vec<u8> {
    let mut forge = (Forge::default().map("table", &[7; 32]).map("odd", &[9; 13]))
        .zeroed_map("zeros", 64)
        .constant("fixed", &[3; 16])
        .pointer("pointer", input.pick(&VARIABLES[..4]));
    for register in 2..5 {
        forge = forge.address(register, input.pick(&VARIABLES));
    }
    for name in ["second", "third"] {
        for _ in 0..input.below(16) {
            forge = match input.below(16) {
                13 => forge.address(input.byte() % 10, input.pick(&VARIABLES)),
                14 => forge.lddw(input.byte() % 10, input.number()),
                15 => forge.call(input.pick(&["echo", "fail", "entry"])),
                _ => forge.code(&[any_instruction(input)]),
            };
        }
        forge = forge.code(&[EXIT]).function(name);
    }
    forge.code(&[EXIT]).finish()
}

fn any_instruction(input: &mut Input) -> Instruction {
    let (register, other) = (input.byte() % 10, input.byte() % 11);
    let (source, src, imm) =
        if input.one_in(2) { (8, other, 0) } else { (0, 0, low(input.number())) };
    let size = (input.byte() % 4) << 3;
    let base = input.pick(&[1, 2, 3, 4, 10, other]);
    let offset = i16::from(input.byte() % 24);
    let offset = if base == 10 { -8 - offset } else { offset - 2 };
    let distance = input.pick(&[0, 1, 2, -2, -3]);
    match input.below(32) {
        0..8 => {
            let code = input.pick(&[0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12]);
            let signed = matches!(code, 3 | 9) && input.one_in(2);
            let opcode = code << 4 | source | input.pick(&[4, 7]);
            instruction(opcode, register, src, signed.into(), imm)
        }
        8..12 => {
            let code = input.pick(&[1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13]);
            instruction(code << 4 | source | input.pick(&[5, 6]), register, src, distance, imm)
        }
        12..18 => instruction(0x61 | size, register, base, offset, 0),
        18..24 => instruction(0x62 | size | source >> 3, base, src, offset, imm),
        24..28 => {
            let imm = input.pick(&[0, 1, 0x40, 0x51, 0xa1, 0xe1, 0xf1]);
            instruction(input.pick(&[0xc3, 0xdb]), base, register, offset & !3, imm)
        }
        28..30 => instruction(0x85, 0, 1, 0, distance.into()),
        30 => instruction(input.byte(), register, src, input.pick(&[0, 1, 8, 16, 32]), imm),
        _ => input.bytes(),
    }
}

fn run(program: &Program, input: &mut Input) {
    assert!(program.maps().len() <= MAX_MAPS);
    assert!(program.maps().iter().map(|map| 8 * map.words).sum::<usize>() <= MAX_MAP_BYTES);
    let maps: Vec<_> = program.maps().iter().map(guarded).collect();
    let mut context = vec![input.byte(); input.pick(&[32, 0, 5])];
    let mut machine = Machine::default();
    program.constant("pointer");
    for _ in 0..2 {
        let (mut budget, mut calls) = (BUDGET, 0);
        let helper = |index: usize, arguments: [u64; 5]| {
            calls += 1;
            [Ok(arguments[0]), Err("it failed".into())][index].clone()
        };
        match machine.run(program, &mut context, &maps, &mut budget, helper) {
            Ok(exit) => assert!(program.describe(exit.at).ends_with("(exit)")),
            Err(trap) => assert!(program.describe(trap.at).ends_with(')'), "{trap:?}"),
        }
        assert!(budget < BUDGET && calls <= BUDGET - budget);
    }
    for (map, words) in program.maps().iter().zip(&maps) {
        assert!(words.get(map.words).is_none_or(|guard| guard.load(Relaxed) == GUARD));
    }
}

/// With one word too many, which no program may change.
fn guarded(map: &Map) -> Vec<AtomicU64> {
    assert!(map.initial.len() <= map.words);
    let words = map.initial.iter().copied().chain(std::iter::repeat(0)).take(map.words);
    words.chain([GUARD]).take(MAX_WORDS).map(AtomicU64::new).collect()
}

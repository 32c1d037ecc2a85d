//! What `load` refuses, and what it says.

use vblk_bpf::forge::{EXIT, Forge, Instruction, instruction};
use vblk_bpf::{MAX_INSTRUCTIONS, MAX_MAP_BYTES, MAX_MAPS, MAX_OBJECT, Program};

use crate::{Rig, refusal};

fn ended(forge: Forge) -> String {
    refusal(&forge.code(&[EXIT]).finish())
}

#[test]
fn bad_instruction_is_named() {
    const UNUSED: &str = "a field that it does not use is not zero";
    const R10: &str = "it writes to r10, which is read-only";
    const OUT: &str = "it leads out of the code";
    const STACK: &str = "it reaches outside the function's 512 bytes of stack";
    #[rustfmt::skip]
    let cases = [
        ((0xff, 0, 0, 0, 1), "ff 00 00 00 01 00 00 00", "it is not a known instruction (opcode 0xff)"),
        ((0x20, 0, 0, 0, 0), "20 00 00 00 00 00 00 00", "there is no packet to load from"),
        ((0x8d, 0, 0, 0, 2), "callx r2", "calls through a pointer are not supported"),
        ((0xb7, 11, 0, 0, 0), "r11 = 0", "there is no register r11"),
        ((0xbf, 0, 11, 0, 0), "r0 = r11", "there is no register r11"),
        ((0xbf, 0, 1, 0, 1), "r0 = r1", UNUSED),
        ((0xb7, 0, 1, 0, 1), "r0 = 1", UNUSED),
        ((0x07, 10, 0, 0, 8), "r10 += 8", R10),
        ((0x79, 10, 1, 0, 0), "r10 = *(u64 *)(r1 + 0)", R10),
        ((0xdb, 1, 10, 0, 0xe1), "r10 = xchg_64(r1 + 0, r10)", R10),
        ((0x18, 10, 0, 0, 0), "r10 = 0 ll", R10),
        ((0x18, 0, 0, 0, 0), "r0 = 0 ll", "its second half is missing"),
        ((0x05, 0, 0, 1, 0), "goto +1", OUT),
        ((0x15, 0, 0, -3, 0), "if r0 == 0 goto -3", OUT),
        ((0x06, 0, 0, 0, i32::MIN), "gotol -2147483648", OUT),
        ((0x85, 0, 1, 0, 1), "call 1", OUT),
        ((0x79, 0, 10, -4, 0), "r0 = *(u64 *)(r10 - 4)", STACK),
        ((0x72, 10, 0, -513, 0), "*(u8 *)(r10 - 513) = 0", STACK),
        ((0x85, 0, 0, 0, 1), "call 1",
            "it calls a helper by number, as on Linux (the helpers are `fail`, `mix`)"),
    ];
    for ((opcode, dst, src, offset, imm), text, why) in cases {
        let forge = Forge::default().code(&[EXIT, instruction(opcode, dst, src, offset, imm)]);
        assert_eq!(ended(forge), format!("instruction 1 ({text}): {why}"));
    }
}

#[test]
fn variants_that_the_rfc_does_not_define_are_unknown() {
    #[rustfmt::skip]
    let cases = [
        (0x8f, 0, 0), (0x3f, 2, 0), (0xb7, 8, 0), (0xbc, 32, 0), (0x0f, 1, 0), (0xdf, 0, 16),
        (0xdc, 0, 8), (0x86, 0, 0), (0x96, 0, 0), (0x99, 0, 0), (0xd3, 0, 0), (0xcb, 0, 0),
        (0xdb, 0, 0xe0), (0xdb, 0, 0x10), (0xdb, 0, -1), (0x00, 0, 0),
    ];
    for (opcode, offset, imm) in cases {
        let why = ended(Forge::default().code(&[instruction(opcode, 0, 0, offset, imm)]));
        assert!(why.contains("not a known instruction"), "{why}");
    }
}

#[test]
fn nothing_leads_into_an_lddw() {
    for jump in [instruction(0x05, 0, 0, 1, 0), instruction(0x85, 0, 1, 0, 1)] {
        let why = ended(Forge::default().code(&[jump]).lddw(0, 5));
        assert!(why.ends_with("it leads into the middle of instruction 1 (r0 = 5 ll)"), "{why}");
    }
    let split = Forge::default().code(&[instruction(0x18, 0, 0, 0, 0)]).function("half");
    assert!(ended(split.code(&[[0; 8]])).ends_with("its second half is missing"));
}

#[test]
fn no_function_runs_past_its_end() {
    let lasts: [&[Instruction]; 3] = [
        &[instruction(0xb7, 0, 0, 0, 0)],
        &[instruction(0x15, 0, 0, -1, 0)],
        &[instruction(0x18, 0, 0, 0, 0), [0; 8]],
    ];
    for last in lasts {
        let forge = || Forge::default().code(last);
        for why in [refusal(&forge().finish()), ended(forge().function("next"))] {
            assert!(why.ends_with("the function ends after it, without an exit"), "{why}");
        }
    }
}

#[test]
fn reference_to_the_wrong_thing_is_named() {
    let forge = || Forge::default().zeroed_map("table", 8);
    assert_eq!(
        ended(forge().call("printf")),
        "instruction 0 (call -1 <printf>): it calls `printf`, which is neither defined nor a \
         helper (the helpers are `fail`, `mix`)"
    );
    for (forge, why) in [
        (forge().call("table"), "it calls `table`, which is not code"),
        (forge().address(1, "errno"), "it refers to `errno`, which the object does not define"),
        (forge().address(1, "entry"), "it takes the address of code, which is not supported"),
        (forge().relocate(3, "table").lddw(1, 0), "it has a relocation of the unsupported type 3"),
        (forge().relocate(1, "table").address(1, "table"), "it has two relocations"),
    ] {
        let found = ended(forge);
        assert!(found.starts_with("instruction 0 (") && found.ends_with(why), "{found}");
    }
}

#[test]
fn limits_can_be_reached_but_not_passed() {
    let code = |count: usize| Forge::default().code(&vec![EXIT; count - 1]);
    let maps =
        |count| (0..count).fold(Forge::default(), |it, n| it.zeroed_map(&format!("m{n}"), 8));
    let bytes = |size| Forge::default().zeroed_map("a", 8).zeroed_map("b", size as u64 - 8);
    for forge in [code(MAX_INSTRUCTIONS), maps(MAX_MAPS), bytes(MAX_MAP_BYTES)] {
        Rig::new(forge, &[]);
    }
    assert_eq!(
        ended(code(MAX_INSTRUCTIONS + 1)),
        "it has 4097 instructions, and the limit is 4096"
    );
    assert!(ended(maps(MAX_MAPS + 1)).starts_with("it has 17 maps"));
    assert!(ended(bytes(MAX_MAP_BYTES + 1)).starts_with("its maps take 16777224 bytes"));
    assert_eq!(ended(Forge::default().map("a", &vec![1; MAX_OBJECT])), "it is larger than 1 MiB");
}

#[test]
fn name_that_could_upset_a_terminal_is_refused() {
    for name in ["\x1b[2J", &"long".repeat(64)] {
        assert!(ended(Forge::default().zeroed_map(name, 8)).contains("a name is not text"));
    }
}

#[test]
fn what_is_no_object_is_told_apart() {
    assert_eq!(refusal(b""), "it is empty");
    assert!(refusal("/* ½ */\nint entry(void);\n".as_bytes()).starts_with("it is text"));
    assert!(refusal(&EXIT).starts_with("it is not an ELF object"));
    let object = Forge::default().code(&[EXIT]).finish();
    assert!((4..object.len()).all(|len| refusal(&object[..len]).starts_with("it is damaged")));
    let why = Program::load(&object, "main", &[]).unwrap_err().to_string();
    assert_eq!(why, "it has no function `main` (its global functions: `entry`)");
}

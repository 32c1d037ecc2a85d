//! Helpers, local calls and the budget.

use vblk_bpf::forge::{EXIT, Forge, Instruction, instruction};
use vblk_bpf::{Exit, MAX_CALL_DEPTH};

use crate::Rig;

fn set(dst: u8, imm: i32) -> Instruction {
    instruction(0xb7, dst, 0, 0, imm)
}

fn call(distance: i32) -> Instruction {
    instruction(0x85, 0, 1, 0, distance)
}

#[test]
fn helper_gets_five_arguments_and_returns_r0() {
    let forge = Forge::default().code(&[1, 2, 3, 4, 5].map(|it| set(it, it.into()))).call("mix");
    assert_eq!(Ok(Rig::new(forge, &[]).value()), crate::helper(1, [1, 2, 3, 4, 5]));
}

#[test]
fn error_of_a_helper_stops_the_program_at_the_call() {
    let mut rig = Rig::new(Forge::default().call("mix").call("fail"), &[]);
    assert_eq!(rig.trap(), "instruction 1 (call -1 <fail>): it asked to fail");
}

#[test]
fn call_keeps_r6_to_r9_and_the_frame_of_the_caller() {
    let fill = |imm| [6, 7, 8, 9].map(|dst| set(dst, imm));
    let store = |imm| instruction(0x7a, 10, 0, -8, imm);
    let forge = Forge::default().code(&fill(1)).code(&[store(10), call(6)]);
    let forge = forge.code(&[instruction(0x79, 0, 10, -8, 0)]);
    let forge = forge.code(&[6, 7, 8, 9].map(|src| instruction(0x0f, 0, src, 0, 0))).code(&[EXIT]);
    let mut rig = Rig::new(forge.code(&fill(100)), &[store(1000)]);
    assert_eq!(rig.run(), Ok(Exit { value: 14, at: 11 }));
}

#[test]
fn calls_nest_eight_deep_and_no_more() {
    let nest = |depth: usize| {
        let count = [instruction(0x07, 0, 0, 0, 1), instruction(0x7a, 10, 0, -512, 0)];
        let until = instruction(0x15, 0, 0, 1, depth.try_into().unwrap());
        Rig::new(Forge::default().code(&count), &[until, call(-4)])
    };
    assert_eq!(nest(MAX_CALL_DEPTH).value(), 8);
    let mut rig = nest(MAX_CALL_DEPTH + 1);
    for _ in 0..2 {
        assert_eq!(rig.trap(), "instruction 3 (call -4 <entry>): it nests calls more than 8 deep");
        assert_eq!(rig.budget % 32, 0, "each run starts at the first frame");
    }
}

#[test]
fn budget_counts_each_instruction_once() {
    let mut rig = Rig::new(Forge::default().lddw(0, 7).call("mix"), &[]);
    rig.budget = 8;
    for left in [5, 2] {
        rig.value();
        assert_eq!(rig.budget, left);
    }
    assert_eq!(rig.trap(), "instruction 3 (exit): it has used up its instructions");
    assert_eq!(rig.budget, 0);
}

#[test]
fn endless_loop_is_stopped() {
    let mut rig = Rig::new(Forge::default(), &[instruction(0x05, 0, 0, -1, 0)]);
    rig.budget = 1000;
    assert_eq!(rig.trap(), "instruction 0 (goto -1): it has used up its instructions");
}

#[test]
fn run_allocates_nothing() {
    let forge = Forge::default().zeroed_map("count", 8).address(6, "count").call("mix");
    let mut rig = Rig::new(forge, &[call(1), EXIT, instruction(0xdb, 6, 0, 0, 0)]);
    assert_eq!(allocation_counter::measure(|| _ = rig.value()).count_total, 0);
}

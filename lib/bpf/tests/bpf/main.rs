//! The runtime through its interface: on forged objects, and on what clang makes.

mod arithmetic;
mod calls;
mod clang;
mod memory;
mod refusals;
mod spelling;

use std::sync::atomic::AtomicU64;

use vblk_bpf::forge::{EXIT, Forge, Instruction};
use vblk_bpf::{Exit, Machine, Program, Trap};

const HELPERS: &[&str] = &["fail", "mix"];

/// Each argument counts differently. `c/native.c` has the same.
fn helper(index: usize, arguments: [u64; 5]) -> Result<u64, String> {
    match HELPERS[index] {
        "mix" => Ok(arguments.iter().fold(0, |sum, it| sum.wrapping_mul(31).wrapping_add(*it))),
        _ => Err("it asked to fail".into()),
    }
}

/// A program with all that it runs on.
struct Rig {
    program: Program,
    machine: Machine,
    context: [u8; 64],
    maps: Vec<Vec<AtomicU64>>,
    budget: u32,
}

impl Rig {
    fn load(object: &[u8]) -> Self {
        let program = Program::load(object, "entry", HELPERS).unwrap_or_else(|why| panic!("{why}"));
        let maps = program.maps().iter().map(|map| {
            let words = map.initial.iter().copied().chain(std::iter::repeat(0));
            words.take(map.words).map(AtomicU64::new).collect()
        });
        let maps = maps.collect();
        Self { program, machine: Machine::default(), context: [0; 64], maps, budget: 1 << 28 }
    }

    /// Ends the code with these instructions and an exit.
    fn new(forge: Forge, code: &[Instruction]) -> Self {
        Self::load(&forge.code(code).code(&[EXIT]).finish())
    }

    fn run(&mut self) -> Result<Exit, Trap> {
        self.machine.run(&self.program, &mut self.context, &self.maps, &mut self.budget, helper)
    }

    fn value(&mut self) -> u64 {
        self.run().unwrap_or_else(|it| panic!("{}: {}", self.program.describe(it.at), it.why)).value
    }

    fn trap(&mut self) -> String {
        let trap = self.run().unwrap_err();
        format!("{}: {}", self.program.describe(trap.at), trap.why)
    }
}

fn refusal(object: &[u8]) -> String {
    Program::load(object, "entry", HELPERS).unwrap_err().to_string()
}

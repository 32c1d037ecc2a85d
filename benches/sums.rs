//! What checksums cost: a mirror of two files against one of the first format, which has none.
//!
//! The files are in `target`, so that has to be on the file system that is to be measured. Arguments
//! choose the rows whose names contain them.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Instant;

use vblk_testkit::bench::{Cell, Order, Rounds, prefill};
use vblk_testkit::{MIB, Stack, Vhost, leg_size, strip_sums_from};

const SIZE: usize = 1024 * MIB;
/// Holds the sums of an eighth of the mirror.
const SMALL_CACHE: &str = "mirror.safe.sum_cache = '144K'";
const LOADS: [&str; 6] =
    ["read-1", "read-32", "write-1", "write-32", "128k-read-8", "128k-write-8"];

fn mirror(direct: bool, has_sums: bool) -> Stack {
    let size = if has_sums { leg_size(SIZE) } else { SIZE + MIB };
    let file = |name| {
        format!("file.{name} = {{ path = '{name}.img', size = {size}, direct = {direct} }}\n")
    };
    let top = "mirror.safe.on = ['a', 'b']\ndisk.web = { on = 'safe', vhost_user = 'web.vhost' }";
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let mut stack =
        Stack::new_in(folder, env!("CARGO_BIN_EXE_vblk"), &(file("a") + &file("b") + top));
    stack.up();
    if !has_sums {
        stack.down();
        ["a.img", "b.img"].iter().for_each(|leg| strip_sums_from(&stack.path(leg)));
        stack.up();
    }
    prefill(&mut stack.vhost("web.vhost"), SIZE);
    stack
}

/// The seconds that this many threads for each leg take to read both, a mebibyte at a time.
fn time_to_read(stack: &Stack, direct: bool, threads: usize) -> f64 {
    let read = |leg, first: usize| {
        let flags = if direct { libc::O_DIRECT } else { 0 };
        let file = File::options().read(true).custom_flags(flags).open(stack.path(leg)).unwrap();
        let mut memory = vec![0; MIB + 4096];
        let aligned = memory.as_ptr().align_offset(4096);
        for at in (first * MIB..SIZE).step_by(threads * MIB) {
            file.read_exact_at(&mut memory[aligned..][..MIB], at as u64).unwrap();
        }
    };
    let began = Instant::now();
    std::thread::scope(|scope| {
        for (leg, first) in (0..threads).flat_map(|first| [("a.img", first), ("b.img", first)]) {
            scope.spawn(move || read(leg, first));
        }
    });
    began.elapsed().as_secs_f64()
}

/// The rates of both, and the median of their ratios over short rounds in turn.
fn compare_rates(cell: Cell, clients: [&mut Vhost; 2]) -> String {
    let [mut ours, mut theirs, mut ratios] = <[Rounds; 3]>::default();
    for round in 0..31 {
        let mut rates = [0.0; 2];
        for side in [round % 2, 1 - round % 2] {
            cell.run([&mut *clients[side]], 0.03);
            rates[side] = cell.run([&mut *clients[side]], 0.08).iops();
        }
        ours.add(rates[0]);
        theirs.add(rates[1]);
        ratios.add(rates[0] / rates[1]);
    }
    format!("{} | {} | {:.2}", ours.summary(), theirs.summary(), ratios.median().unwrap())
}

fn scrub(stack: &Stack, direct: bool) -> String {
    let [mut ours, mut plain, mut ratios] = <[Rounds; 3]>::default();
    for _ in 0..7 {
        let best = [1, 4]
            .map(|threads| time_to_read(stack, direct, threads))
            .into_iter()
            .fold(f64::MAX, f64::min);
        let began = Instant::now();
        stack.run("mirror scrub safe").ok();
        let took = began.elapsed().as_secs_f64();
        ours.add((2 * SIZE / MIB) as f64 / took);
        plain.add((2 * SIZE / MIB) as f64 / best);
        ratios.add(best / took);
    }
    format!("{} | {} | {:.2}", ours.summary(), plain.summary(), ratios.median().unwrap())
}

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let is_wanted = |name: &str| wanted.iter().all(|part| name.contains(part));
    println!("| Files | Load | With sums | Without | Ratio |\n|---|---|--:|--:|--:|");
    for (medium, direct) in [("cached", false), ("direct", true)] {
        if wanted.iter().any(|it| ["cached", "direct"].contains(&it.as_str()) && it != medium) {
            continue;
        }
        let (mut with, without) = (mirror(direct, true), mirror(direct, false));
        let compare = |with: &Stack, remark: &str| {
            let (mut ours, mut theirs) = (with.vhost("web.vhost"), without.vhost("web.vhost"));
            for load in LOADS {
                let cell = Cell { order: Order::Random, ..Cell::parse(load).unwrap() };
                let name = format!("{medium} | {cell}{remark}");
                if is_wanted(&name) {
                    // A host may drop pages that have not been used for a while.
                    [with, &without].iter().for_each(|it| _ = time_to_read(it, direct, 1));
                    println!("| {name} | {} |", compare_rates(cell, [&mut ours, &mut theirs]));
                }
            }
            ours.flush().and(theirs.flush()).unwrap();
        };
        compare(&with, "");
        if is_wanted(&format!("{medium} scrub")) {
            println!("| {medium} | scrub | {} |", scrub(&with, direct));
        }
        with.set(SMALL_CACHE);
        with.restart();
        compare(&with, ", an eighth of the sums in memory");
        assert_eq!(with.node("safe")["detail"], "");
    }
}

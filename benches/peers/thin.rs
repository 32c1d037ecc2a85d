//! What thin provisioning costs, against qcow2: first writes to a cluster, and flushes.

use std::fmt::Write;

use vblk_testkit::bench::{Cell, Order, Rounds, prefill};
use vblk_testkit::{MIB, Vhost, tool};

use crate::layers::{self, Layers, Medium};
use crate::qemu::{Qemu, Tuning};
use crate::{Args, best};

const VOLUME_MIB: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Empty,
    Shared,
    Written,
}

const CASES: [(&str, State, &str, bool); 6] = [
    ("First writes, depth 1", State::Empty, "write-1", false),
    ("First writes, depth 32", State::Empty, "write-32", false),
    ("After a snapshot, depth 1", State::Shared, "write-1", false),
    ("After a snapshot, depth 32", State::Shared, "write-32", false),
    ("First writes, each flushed", State::Empty, "write-1", true),
    ("Overwrites, each flushed", State::Written, "write-1", true),
];

/// A flush at the end counts, so that neither side leaves work undone.
fn rate(cell: Cell, client: &mut Vhost) -> f64 {
    let sample = cell.run([&mut *client], 0.4);
    let start = std::time::Instant::now();
    client.flush().unwrap();
    f64::from(sample.requests) / (sample.time + start.elapsed()).as_secs_f64()
}

fn ours(args: &Args, medium: Medium, state: State, cell: Cell) -> f64 {
    let stack = layers::start(args, Layers::Snap, medium, VOLUME_MIB);
    let mut client = stack.vhost("web.vhost");
    if state != State::Empty {
        prefill(&mut client, VOLUME_MIB * MIB);
    }
    if state == State::Shared {
        stack.run("snap create pool/web@before").ok();
    }
    rate(cell, &mut client)
}

fn theirs(args: &Args, medium: Medium, state: State, cell: Cell, tuning: Tuning) -> f64 {
    let mut qemu = Qemu::create(args, Layers::Snap, medium, VOLUME_MIB, true);
    qemu.start(tuning).unwrap();
    if state != State::Empty {
        prefill(&mut qemu.connect(), VOLUME_MIB * MIB);
    }
    if state == State::Shared {
        qemu.stop();
        tool(qemu.dir.path(), "qemu-img snapshot -c before a.img").ok();
        qemu.start(tuning).unwrap();
    }
    rate(cell, &mut qemu.connect())
}

pub fn run(args: &Args) -> String {
    let mut table =
        "| Medium | 4 KiB writes | vblk | qcow2 | Ratio |\n|---|---|--:|--:|--:|\n".to_owned();
    for &medium in &args.medium {
        let tunings = Qemu::create(args, Layers::Snap, medium, VOLUME_MIB, true).tunings();
        for (name, state, load, flushes) in CASES {
            let cell =
                Cell { order: Order::EachClusterOnce, flushes, ..Cell::parse(load).unwrap() };
            let tuning = best(&tunings, |it| theirs(args, medium, state, cell, it));
            let pair =
                || [ours(args, medium, state, cell), theirs(args, medium, state, cell, tuning)];
            let ([ours, theirs], ratio) = crate::pairs(args.rounds, pair);
            let rates = [ours, theirs].each_ref().map(Rounds::summary).join(" | ");
            writeln!(table, "| {} | {name} | {rates} | {} |", medium.name(), ratio.ratios())
                .unwrap();
        }
    }
    table
}

//! What thin provisioning costs, against qcow2 with subclusters: writes to new and to shared clusters.

use std::fmt::Write;

use vblk_testkit::bench::{Cell, Order, prefill};
use vblk_testkit::{MIB, Vhost, tool};

use crate::layers::{self, Layers, Medium};
use crate::qemu::{Qemu, Tuning};
use crate::{Args, best};

const VOLUME_MIB: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Empty,
    Shared,
    /// The same for vblk. The peer's snapshot is a backing file, where subclusters spare it the copy.
    Backed,
}

/// In a random order, later writes find clusters that earlier ones have taken.
const CASES: [(&str, State, Order); 5] = [
    ("Empty, random", State::Empty, Order::Random),
    ("Empty, each cluster once", State::Empty, Order::EachClusterOnce),
    ("After a snapshot, random", State::Shared, Order::Random),
    ("After a snapshot, each cluster once", State::Shared, Order::EachClusterOnce),
    ("The same, against a backing file", State::Backed, Order::EachClusterOnce),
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
        stack.run("snap create pool/web@before").ok();
    }
    rate(cell, &mut client)
}

fn theirs(args: &Args, medium: Medium, state: State, cell: Cell, tuning: Tuning) -> f64 {
    let mut qemu = Qemu::create(args, Layers::Snap, medium, VOLUME_MIB, true);
    qemu.start(tuning).unwrap();
    if state != State::Empty {
        prefill(&mut qemu.connect(), VOLUME_MIB * MIB);
        qemu.stop();
        let run = |line| tool(qemu.dir.path(), line).ok();
        if state == State::Shared {
            run("qemu-img snapshot -c before a.img");
        } else {
            run("mv a.img base.img");
            run("qemu-img create -f qcow2 -o extended_l2=on -F qcow2 -b base.img a.img");
        }
        qemu.start(tuning).unwrap();
    }
    rate(cell, &mut qemu.connect())
}

pub fn run(args: &Args) -> String {
    let mut table =
        "| Files | Volume | Depth 1 | Ratio | Depth 32 | Ratio |\n|---|---|--:|--:|--:|--:|\n"
            .to_owned();
    for &medium in &args.medium {
        let tunings = Qemu::create(args, Layers::Snap, medium, VOLUME_MIB, true).tunings();
        let loads = ["write-1", "write-32"].map(|name| {
            let load = Cell::parse(name).unwrap();
            (load, best(&tunings, |it| theirs(args, medium, State::Empty, load, it)))
        });
        for (name, state, order) in CASES {
            let figures = loads.map(|(load, tuning)| {
                let cell = Cell { order, ..load };
                let pair =
                    || [ours(args, medium, state, cell), theirs(args, medium, state, cell, tuning)];
                let (rates, ratio) = crate::pairs(args.rounds.div_ceil(2), pair);
                let [ours, theirs] = rates.map(|it| it.median().unwrap() / 1e3);
                format!("{ours:.1}, {theirs:.1} | {}", ratio.ratios())
            });
            writeln!(table, "| {} | {name} | {} |", medium.name(), figures.join(" | ")).unwrap();
        }
    }
    table
}

//! The full stack with O_DIRECT, against fio on the stack's own two files.

use std::fmt::Write;

use vblk_testkit::MIB;
use vblk_testkit::bench::{Cell, Mix, Rounds, prefill};

use crate::layers::{self, Layers, Medium};
use crate::{Args, fio, pairs};

/// fio's writes spoil the data, so all reads come first.
const LOADS: [&str; 4] = ["read-32", "128k-read-8", "write-32", "128k-write-8"];

pub fn run(args: &Args) -> String {
    let stack = layers::start(args, Layers::All, Medium::Direct, args.mib);
    let mut client = stack.vhost("web.vhost");
    prefill(&mut client, args.mib * MIB);
    // The span lies in the volume's clusters, past the mirror's and the pool's headers.
    let engine = format!("--ioengine=io_uring --direct=1 --offset=32m --size={}m", args.mib - 32);
    let mut table = "| Load | vblk | fio | Ratio |\n|---|--:|--:|--:|\n".to_owned();
    for cell in LOADS.map(|it| Cell::parse(it).unwrap()) {
        let (jobs, copies) = match cell.mix {
            Mix::Read => ("--name=a --filename=a.img", 1.0),
            _ => ("--name=a --filename=a.img --name=b --filename=b.img", 2.0),
        };
        let limit = || fio::rate(stack.dir(), cell, &format!("{engine} {jobs}")) / copies;
        let (sides, ratio) = pairs(2 * args.rounds, || [cell.measure(&mut client, 0.3), limit()]);
        let rates = sides.each_ref().map(Rounds::summary).join(" | ");
        writeln!(table, "| {cell} | {rates} | {} |", ratio.ratios()).unwrap();
    }
    table
}

//! What a light load costs in CPU and in latency, against qemu-storage-daemon with its polling off.

use std::fmt::Write;
use std::path::Path;

use vblk_testkit::bench::{Cell, prefill};
use vblk_testkit::{MIB, Proc};

use crate::layers::{self, Layers};
use crate::qemu::Qemu;
use crate::side::{Figures, Server};
use crate::{Args, best};

const RATES: [u32; 3] = [1000, 5000, 10_000];

pub fn run(args: &Args) -> String {
    let mut table = "| Files | A second | Reads, % of a core | Ratio | Median, µs | Writes, % of a core | Ratio | Median, µs |\n\
        |---|--:|--:|--:|--:|--:|--:|--:|\n"
        .to_owned();
    let seconds = 3.0 * args.seconds;
    for &medium in &args.medium {
        let mut stack = layers::start(args, Layers::All, medium, args.mib);
        let mut vblk = Server::new(stack.vhost("web.vhost"), layers::processes(&mut stack));
        prefill(&mut vblk.client, args.mib * MIB);
        let mut qemu = Qemu::create(args, Layers::All, medium, args.mib, false);
        qemu.polls = false;
        let tunings = qemu.tunings();
        let dirs = [stack.dir(), qemu.dir.path()].map(Path::to_owned);
        let mut start = |tuning| {
            let processes = vec![Proc(qemu.start(tuning).unwrap())];
            Server::new(qemu.connect(), processes)
        };
        prefill(&mut start(tunings[0]).client, args.mib * MIB);

        let mut lines = RATES.map(|rate| format!("| {} | {rate} |", medium.name()));
        for mix in ["read", "write"] {
            let cells = RATES.map(|rate| Cell::parse(&format!("{mix}-1@{rate}")).unwrap());
            let thrift = |tuning| {
                let mut figures = Figures::default();
                start(tuning).round(cells[1], seconds, &mut figures);
                1.0 / figures.cpu.median().unwrap()
            };
            let tuning = best(&tunings, thrift);
            let mut peer = start(tuning);
            for (cell, line) in cells.into_iter().zip(&mut lines) {
                dirs.iter().for_each(|dir| medium.warm_up(dir));
                let mut sides = <[Figures; 2]>::default();
                for _ in 0..args.rounds {
                    vblk.round(cell, seconds, &mut sides[0]);
                    peer.round(cell, seconds, &mut sides[1]);
                }
                let [cpu, their_cpu] = sides.each_ref().map(|it| it.cpu.median().unwrap());
                let [share, their_share] = sides
                    .each_ref()
                    .map(|it| it.cpu.median().unwrap() * it.iops.median().unwrap() / 1e4);
                let [median, their_median] = sides.map(|it| it.median.median().unwrap());
                let ratio = cpu / their_cpu;
                write!(line, " {share:.1}, {their_share:.1} | {ratio:.2} |").unwrap();
                write!(line, " {median:.0}, {their_median:.0} |").unwrap();
            }
        }
        writeln!(table, "{}", lines.join("\n")).unwrap();
    }
    table
}

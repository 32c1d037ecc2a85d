//! A plain, cached file over NBD on a Unix socket, with fio as the client.

use std::fmt::Write;
use std::path::Path;

use vblk_testkit::bench::{Cell, Rounds, prefill};
use vblk_testkit::{MIB, wait_until};

use crate::layers::{self, Layers, Medium};
use crate::qemu::Qemu;
use crate::{Args, best};

const LOADS: [&str; 6] =
    ["read-1", "write-1", "read-32", "write-32", "128k-read-8", "128k-write-8"];
/// nbdkit's threads for a connection.
const THREADS: [u8; 3] = [1, 2, 16];

fn fio(socket: &Path, cell: Cell) -> f64 {
    let (dir, name) = (socket.parent().unwrap(), socket.file_name().unwrap().display());
    crate::fio::rate(
        dir,
        cell,
        &format!("--name=load --ioengine=nbd --uri=nbd+unix:///?socket={name}"),
    )
}

pub fn run(args: &Args) -> String {
    let stack = layers::start(args, Layers::Plain, Medium::Cached, args.mib);
    prefill(&mut stack.vhost("web.vhost"), args.mib * MIB);
    let mut qemu = Qemu::create(args, Layers::Plain, Medium::Cached, args.mib, false);
    // nbdkit serves `b.img`.
    for copy in [qemu.dir.path().join("a.img"), stack.path("b.img")] {
        std::fs::copy(stack.path("a.img"), copy).unwrap();
    }
    qemu.nbd = true;
    let (tunings, theirs) = (qemu.tunings(), qemu.dir.path().join("disk.nbd"));
    let kit = |threads| stack.path(&format!("kit{threads}"));
    let _kits = THREADS.map(|threads| {
        let server =
            stack.tool(&format!("nbdkit -f -t {threads} -U kit{threads} file b.img")).spawn();
        wait_until("nbdkit", || kit(threads).exists());
        server
    });

    let mut table = "| Load | vblk | nbdkit | Ratio | qemu-storage-daemon | Ratio |\n|---|--:|--:|--:|--:|--:|\n".to_owned();
    for cell in LOADS.map(|it| Cell::parse(it).unwrap()) {
        [stack.dir(), qemu.dir.path()].into_iter().for_each(|dir| Medium::Cached.warm_up(dir));
        let threads = best(&THREADS, |it| fio(&kit(it), cell));
        let tuning = best(&tunings, |it| qemu.start(it).map(|_| fio(&theirs, cell)).unwrap());
        qemu.start(tuning).unwrap();
        let (mut rates, mut ratios) = <([Rounds; 3], [Rounds; 3])>::default();
        for _ in 0..args.rounds {
            let round = [&stack.path("web.nbd"), &kit(threads), &theirs].map(|it| fio(it, cell));
            for side in 0..3 {
                rates[side].add(round[side]);
                ratios[side].add(round[0] / round[side]);
            }
        }
        let peers =
            [1, 2].map(|side| format!("{} | {}", rates[side].summary(), ratios[side].ratios()));
        writeln!(table, "| {cell} | {} | {} |", rates[0].summary(), peers.join(" | ")).unwrap();
    }
    table
}

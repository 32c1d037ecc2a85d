//! A plain file on tmpfs over NBD on a Unix socket, with fio as the client.

use std::fmt::Write;
use std::path::Path;

use vblk_testkit::bench::{Cell, Mix, Order, Rounds, prefill};
use vblk_testkit::{MIB, tool, wait_until};

use crate::layers::{self, Layers, Medium};
use crate::qemu::Qemu;
use crate::{Args, best};

const LOADS: [&str; 6] =
    ["read-1", "write-1", "read-32", "write-32", "128k-read-8", "128k-write-8"];
/// nbdkit's threads for a connection.
const THREADS: [u8; 3] = [1, 2, 16];

fn fio(socket: &Path, Cell { len, mix, order, depth, .. }: Cell) -> f64 {
    let op = if mix == Mix::Read { "read" } else { "write" };
    let order = if order == Order::Random { "rand" } else { "" };
    let line = format!(
        "fio --name=load --ioengine=nbd --rw={order}{op} --bs={len} --iodepth={depth} --norandommap
         --time_based --runtime=300ms --thread --output-format=json"
    );
    let output = tool(Path::new("/"), &line)
        .arg(format!("--uri=nbd+unix:///?socket={}", socket.display()))
        .ok();
    let report: serde_json::Value =
        serde_json::from_str(&output[output.find('{').unwrap()..]).unwrap();
    report["jobs"][0][op]["iops"].as_f64().unwrap()
}

pub fn run(args: &Args) -> String {
    let stack = layers::start(args, Layers::Plain, Medium::Tmpfs, args.mib);
    prefill(&mut stack.vhost("web.vhost"), args.mib * MIB);
    let mut qemu = Qemu::create(args, Layers::Plain, Medium::Tmpfs, args.mib, false);
    for copy in [qemu.dir.path().join("a.img"), stack.path("kit.img")] {
        std::fs::copy(stack.path("a.img"), copy).unwrap();
    }
    qemu.nbd = true;
    let (tunings, theirs) = (qemu.tunings(), qemu.dir.path().join("disk.nbd"));
    let kit = |threads| stack.path(&format!("kit{threads}"));
    let _kits = THREADS.map(|threads| {
        let server =
            stack.tool(&format!("nbdkit -f -t {threads} -U kit{threads} file kit.img")).spawn();
        wait_until("nbdkit", || kit(threads).exists());
        server
    });

    let mut table = "| Load | vblk | nbdkit | Ratio | qemu-storage-daemon | Ratio |\n|---|--:|--:|--:|--:|--:|\n".to_owned();
    for cell in LOADS.map(|it| Cell::parse(it).unwrap()) {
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

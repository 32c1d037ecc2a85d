//! vblk against itself, on tmpfs: what a pool, a light load and many disks cost.

use std::fmt::Write;
use std::time::Duration;

use vblk_testkit::bench::{Cell, Rounds, prefill};
use vblk_testkit::{MIB, Stack, Vhost};

use crate::layers::{self, Layers, Medium};
use crate::side::cpu_time;
use crate::{Args, pairs};

const DISKS: usize = 64;

fn filled(args: &Args, layers: Layers) -> (Vhost, Stack) {
    let stack = layers::start(args, layers, Medium::Tmpfs, args.mib);
    let mut client = stack.vhost("web.vhost");
    prefill(&mut client, args.mib * MIB);
    (client, stack)
}

/// A pool whose disks together are as large as the one of [`filled`].
fn many(args: &Args) -> (Vec<Vhost>, Stack) {
    let mib = args.mib / DISKS;
    let mut config =
        format!("file.a = {{ path = 'a.img', size = '{}M' }}\nsnap.pool.on = 'a'\n", 2 * args.mib);
    for n in 0..DISKS {
        writeln!(config, "snap.pool.volumes.v{n} = '{mib}M'").unwrap();
        writeln!(config, "disk.d{n} = {{ on = 'pool/v{n}', vhost_user = '{n}.vhost' }}").unwrap();
    }
    let mut stack = Stack::new_in(&Medium::Tmpfs.dir(args), &args.vblk, &config);
    stack.up();
    let mut clients: Vec<_> = (0..DISKS).map(|n| stack.vhost(&format!("{n}.vhost"))).collect();
    clients.iter_mut().for_each(|client| prefill(client, mib * MIB));
    (clients, stack)
}

pub fn run(args: &Args) -> String {
    let mut table = "| Figure | Measured | Goal |\n|---|--:|--:|\n".to_owned();
    let (mut plain, mut snap, mut many) =
        (filled(args, Layers::Plain), filled(args, Layers::Snap), many(args));
    // Until it has been busy for a moment, vblk reaches a file in memory by system calls.
    let warm = |clients: &mut [Vhost]| Cell::parse("mixed-32").unwrap().run(clients, 2.0);
    let rate = |cell: Cell, clients: &mut [Vhost]| {
        cell.run(&mut *clients, args.seconds / 2.0);
        cell.run(clients, args.seconds).iops()
    };
    let [plain, snap] = [&mut plain.0, &mut snap.0].map(std::slice::from_mut);
    for cell in ["read-32", "write-32"].map(|it| Cell::parse(it).unwrap()) {
        warm(plain);
        warm(snap);
        let (_, ratio) = pairs(6 * args.rounds, || [rate(cell, snap), rate(cell, plain)]);
        writeln!(table, "| Warm snap over plain: {cell} | {} | 0.95 |", ratio.ratios()).unwrap();
        warm(&mut many.0);
        let (_, ratio) = pairs(3 * args.rounds, || [rate(cell, &mut many.0), rate(cell, snap)]);
        writeln!(table, "| {DISKS} disks on a pool over one: {cell} | {} | 0.8 |", ratio.ratios())
            .unwrap();
    }

    let (mut client, mut stack) = filled(args, Layers::All);
    let processes = layers::processes(&mut stack);
    let (cell, mut shares) = (Cell::parse("mixed-1@1000").unwrap(), Rounds::default());
    for _ in 0..args.rounds {
        let before = cpu_time(&processes);
        let time = cell.run([&mut client], 1.0).time;
        shares.add(100.0 * (cpu_time(&processes) - before).div_duration_f64(time));
    }
    writeln!(table, "| All three, % of a core: {cell} | {} | under 10 |", shares.ratios()).unwrap();

    Cell::parse("128k-mixed-128").unwrap().run([&mut client], 0.5);
    drop(client);
    // Long enough for the mirror to mark its regions clean.
    std::thread::sleep(Duration::from_secs(12));
    let memory =
        processes.iter().map(|it| it.bytes("smaps_rollup", "Pss") + it.bytes("status", "VmPTE"));
    writeln!(
        table,
        "| All three, idle after a heavy load: MiB | {} | under 64 |",
        memory.sum::<usize>() / MIB
    )
    .unwrap();
    table
}

//! vblk against itself, on cached files: what a pool and many disks cost, and what a second worker gains.

use std::fmt::Write;
use std::time::Duration;

use vblk_testkit::bench::{Cell, prefill};
use vblk_testkit::{MIB, Stack, Vhost};

use crate::layers::{self, Layers, Medium};
use crate::{Args, pairs};

const DISKS: usize = 64;

fn filled(args: &Args, layers: Layers) -> (Vhost, Stack) {
    let stack = layers::start(args, layers, Medium::Cached, args.mib);
    let mut client = stack.vhost("web.vhost");
    prefill(&mut client, args.mib * MIB);
    (client, stack)
}

/// A pool whose disks together are as large as the one of [`filled`]. `below` makes the node `below`.
fn many(args: &Args, disks: usize, below: &str) -> (Vec<Vhost>, Stack) {
    let mib = args.mib / disks;
    let mut config = format!("{below}\nsnap.pool.on = 'below'\n");
    for n in 0..disks {
        writeln!(config, "snap.pool.volumes.v{n} = '{mib}M'").unwrap();
        writeln!(config, "disk.d{n} = {{ on = 'pool/v{n}', vhost_user = '{n}.vhost' }}").unwrap();
    }
    let mut stack = Stack::new_in(&args.dir, &args.vblk, &config);
    stack.up();
    let mut clients: Vec<_> = (0..disks).map(|n| stack.vhost(&format!("{n}.vhost"))).collect();
    clients.iter_mut().for_each(|client| prefill(client, mib * MIB));
    (clients, stack)
}

/// Two disks of a pool on a mirror.
fn with_workers(args: &Args, workers: usize) -> (Vec<Vhost>, Stack) {
    let size = 2 * args.mib;
    let below = format!(
        "workers = {workers}
        file.a = {{ path = 'a.img', size = '{size}M' }}
        file.b = {{ path = 'b.img', size = '{size}M' }}
        mirror.below.on = ['a', 'b']"
    );
    many(args, 2, &below)
}

pub fn run(args: &Args) -> String {
    let mut table = "| Figure | Measured | Goal |\n|---|--:|--:|\n".to_owned();
    let file =
        format!("workers = 1\nfile.below = {{ path = 'a.img', size = '{}M' }}", 2 * args.mib);
    let (mut plain, mut snap, mut many) =
        (filled(args, Layers::Plain), filled(args, Layers::Snap), many(args, DISKS, &file));
    let rate = |cell: Cell, clients: &mut [Vhost]| {
        crate::side::write_out_the_cache();
        cell.run(&mut *clients, args.seconds / 2.0);
        cell.run(clients, args.seconds).iops()
    };
    let dirs = [&plain.1, &snap.1, &many.1].map(Stack::dir);
    let [plain, snap] = [&mut plain.0, &mut snap.0].map(std::slice::from_mut);
    for cell in ["read-32", "write-32"].map(|it| Cell::parse(it).unwrap()) {
        dirs.iter().for_each(|dir| Medium::Cached.warm_up(dir));
        let (_, ratio) = pairs(6 * args.rounds, || [rate(cell, snap), rate(cell, plain)]);
        writeln!(table, "| Warm snap over plain: {cell} | {} | 0.95 |", ratio.ratios()).unwrap();
        let (_, ratio) = pairs(3 * args.rounds, || [rate(cell, &mut many.0), rate(cell, snap)]);
        writeln!(table, "| {DISKS} disks on a pool over one: {cell} | {} | 0.8 |", ratio.ratios())
            .unwrap();
    }

    let (mut two, mut one) = (with_workers(args, 2), with_workers(args, 1));
    for cell in
        ["read-32", "read-128", "128k-read-8", "write-32"].map(|it| Cell::parse(it).unwrap())
    {
        [&two.1, &one.1].iter().for_each(|stack| Medium::Cached.warm_up(stack.dir()));
        let (_, ratio) =
            pairs(3 * args.rounds, || [rate(cell, &mut two.0), rate(cell, &mut one.0)]);
        writeln!(table, "| Two workers over one: {cell} | {} | 1.6 |", ratio.ratios()).unwrap();
    }

    let (mut client, mut stack) = filled(args, Layers::All);
    let processes = layers::processes(&mut stack);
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

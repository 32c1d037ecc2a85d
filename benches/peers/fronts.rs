//! One full stack on cached files, through each front end, against its own rate over vhost-user-blk.
//!
//! fio is the client of NBD, and a second stack's `remote` that of NVMe/TCP, on loopback.

use std::fmt::Write;
use std::time::Instant;

use vblk_testkit::bench::{Cell, Mix, Order, Rounds, prefill};
use vblk_testkit::{MIB, Stack, reserve_port};
use vblk_vdisk::{Client, Op, Request, Status};

use crate::layers::{self, Layers, Medium};
use crate::{Args, fio};

const LOADS: [&str; 7] =
    ["read-1", "write-1", "read-32", "write-32", "512-read-32", "1024k-read-4", "1024k-write-4"];
const UUID: &str = "0b0e1f43-52b6-4a39-9d0c-7e2a1c5d8f10";
const SECONDS: f64 = 0.2;

/// Requests a second over the vdisk ring.
fn ring_rate(client: &mut Client, size: usize, Cell { len, mix, order, depth, .. }: Cell) -> f64 {
    let op = if mix == Mix::Read { Op::Read } else { Op::Write };
    let (began, mut sent) = (Instant::now(), 0u32);
    let mut free: Vec<u32> = (0..).take(depth).collect();
    while began.elapsed().as_secs_f64() < SECONDS || client.in_flight() > 0 {
        for tag in free.drain(..).filter(|_| began.elapsed().as_secs_f64() < SECONDS) {
            let block = if order == Order::Random { fastrand::usize(..) } else { sent as usize };
            let offset = (block % (size / len) * len) as u64;
            let buffer = tag as usize * len.max(4096);
            client.submit(Request { tag, op, offset, len: len as u64, buffer }).unwrap();
            sent += 1;
        }
        let done = |tag, status| {
            assert_eq!(status, Status::Ok);
            free.push(tag);
        };
        client.wait(done).unwrap();
    }
    f64::from(sent) / began.elapsed().as_secs_f64()
}

pub fn run(args: &Args) -> String {
    let mut stack = layers::start(args, Layers::All, Medium::Cached, args.mib);
    let (address, _reservation) = reserve_port();
    stack.set(&format!(
        "disk.web = {{ shared = true, vdisk = 'web.ring', nvme_tcp = '{address}', uuid = '{UUID}' }}"
    ));
    stack.restart();
    let mut vhost = stack.vhost("web.vhost");
    prefill(&mut vhost, args.mib * MIB);
    let mut ring = Client::open(&stack.path("web.ring")).unwrap();
    ring.pool().write(0, &vblk_testkit::noise(1, 4 * MIB));
    let config = format!(
        "remote.far.url = 'nvme+tcp://{address}/nqn.2014-08.org.nvmexpress:uuid:{UUID}/1'
        disk.web = {{ on = 'far', vhost_user = 'web.vhost' }}"
    );
    let mut host = Stack::new_in(&args.dir, &args.vblk, &config);
    host.up();
    let mut over_tcp = host.vhost("web.vhost");

    let mut table =
        "| Load | vhost-user-blk | The ring | NBD | NVMe/TCP |\n|---|--:|--:|--:|--:|\n".to_owned();
    for cell in LOADS.map(|it| Cell::parse(it).unwrap()) {
        Medium::Cached.warm_up(stack.dir());
        let mut sides = <[Rounds; 4]>::default();
        for _ in 0..args.rounds {
            let nbd = "--name=load --ioengine=nbd --uri=nbd+unix:///?socket=web.nbd";
            sides[0].add(cell.run([&mut vhost], SECONDS).iops());
            sides[1].add(ring_rate(&mut ring, args.mib * MIB, cell));
            sides[2].add(fio::rate(stack.dir(), cell, nbd));
            sides[3].add(cell.run([&mut over_tcp], SECONDS).iops());
        }
        let rates = sides.map(|it| format!("{:.1}", it.median().unwrap() / 1e3)).join(" | ");
        writeln!(table, "| {cell} | {rates} |").unwrap();
    }
    table
}

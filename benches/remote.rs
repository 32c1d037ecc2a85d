//! A mirror of a local file and a disk on nbdkit, over TCP on loopback. Reads are set against the
//! local file alone, and writes against qemu-storage-daemon's quorum over the same server.

use std::net::TcpStream;
use std::path::Path;

use vblk_testkit::bench::{Cell, prefill, take_turns};
use vblk_testkit::{MIB, Stack, Vhost, leg_size, reserve_port, wait_until};

const SIZE: usize = 512 * MIB;

fn compare(cell: &str, peer: &str, clients: [&mut Vhost; 2]) {
    let ([ours, theirs], ratio) = take_turns(Cell::parse(cell).unwrap(), clients);
    println!(
        "| {} | {} | {peer} | {} | {ratio:.2} |",
        cell.replace('-', ", depth "),
        ours.summary(),
        theirs.summary()
    );
}

fn main() {
    let ((address, _reserved), vblk) = (reserve_port(), env!("CARGO_BIN_EXE_vblk"));
    let (folder, port) = (Path::new(env!("CARGO_TARGET_TMPDIR")), address.port());
    let mut local = Stack::new_in(
        folder,
        vblk,
        "file.a = { path = 'a.img', size = '512M' }\ndisk.web = { on = 'a', vhost_user = 'web.vhost' }",
    );
    let mut mirror = Stack::new_in(
        folder,
        vblk,
        &format!(
            "file.a = {{ path = 'a.img', size = {} }}
        remote.far.url = 'nbd://{address}/ours'
        mirror.safe.on = ['a', 'far']
        disk.web = {{ on = 'safe', vhost_user = 'web.vhost' }}",
            leg_size(SIZE)
        ),
    );
    std::fs::create_dir(local.path("far")).unwrap();
    for (name, size) in [("far/ours", leg_size(SIZE)), ("far/theirs", SIZE), ("theirs.img", SIZE)] {
        local.write(name, []);
        local.open(name).set_len(size as u64).unwrap();
    }
    let _server = local.tool(&format!("nbdkit -f -i 127.0.0.1 -p {port} file dir=far")).spawn();
    wait_until("nbdkit", || TcpStream::connect(address).is_ok());
    mirror.run("format safe --yes").ok();
    mirror.up();
    local.up();
    mirror.wait_for_state("safe", "ok");
    let _peer = local.tool(&format!(
        "qemu-storage-daemon --pidfile pid --object iothread,id=io,poll-max-ns=1000000,thread-pool-max=1
         --blockdev file,node-name=a,filename=theirs.img
         --blockdev nbd,node-name=far,server.type=inet,server.host=127.0.0.1,server.port={port},export=theirs
         --blockdev quorum,node-name=mirror,children.0=a,children.1=far,vote-threshold=1,read-pattern=fifo
         --export vhost-user-blk,id=disk,node-name=mirror,writable=on,iothread=io,fixed-iothread=on,addr.type=unix,addr.path=peer.vhost"
    )).spawn();
    wait_until("the peer", || local.path("pid").exists());
    let mut clients =
        [mirror.vhost("web.vhost"), local.vhost("web.vhost"), local.vhost("peer.vhost")];
    clients.iter_mut().for_each(|client| prefill(client, SIZE));

    let [ours, local, peer] = &mut clients;
    println!("| 4 KiB random | Mirror | Against | Its rate | Ratio |\n|---|--:|---|--:|--:|");
    for cell in ["read-1", "read-32"] {
        compare(cell, "the local file alone", [ours, local]);
    }
    for cell in ["write-1", "write-32"] {
        compare(cell, "qemu-storage-daemon", [ours, peer]);
    }
    assert_eq!(mirror.node("safe")["state"], "ok");
}

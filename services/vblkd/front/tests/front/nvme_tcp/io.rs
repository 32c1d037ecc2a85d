//! Commands on an I/O queue.

use vblk_front::Disk;
use vblk_ring::{Op, Status};

use super::peer::*;
use super::wire::*;
use crate::worker::{SIZE, disk, noise};

#[test]
fn bad_commands_get_their_status_and_reach_nothing() {
    let server = Server::new();
    let (_admin, mut io) = server.host();
    let end = u32::try_from(SIZE / 512).unwrap();
    let (read, write) = (|| blocks(READ, 0, 512), || in_capsule(blocks(WRITE, 0, 512)));
    for (command, status) in [
        (blocks(READ, 0, (1 << 20) + 512), INVALID_FIELD),
        (blocks(WRITE, 0, (1 << 20) + 512), INVALID_FIELD),
        (blocks(READ, end, 512), 0x80),
        (blocks(WRITE, end - 1, 1024), 0x80),
        (blocks(WRITE_ZEROES, 0, 1024).with(40, &[0xff; 8]), 0x80),
        (read().with(0, &[0x7e]), INVALID_OPCODE),
        (command(0x7f, 4, &[0, CSTS], 0), INVALID_OPCODE),
        (read().with(4, &[2]), 0xb),
        // Fused, and with PRPs.
        (read().with(1, &[0x41]), INVALID_FIELD),
        (read().with(1, &[0]), INVALID_FIELD),
        (read().with(39, &[0]), 0x11),
        (in_capsule(read()), 0x11),
        (read().with(32, &le32(508)), 0xf),
        (write().with(32, &le32(1024)), 0xf),
        (write().with(24, &[4]), 0xf),
        (write().with(24, &le32(516)), 0x16),
        (write().with(28, &[1]), 0x16),
    ] {
        let reply = io.call(&command, &[1; 512]);
        assert_eq!((reply.status, reply.may_retry), (status, false), "{command:?}");
        assert!(reply.data.is_empty());
    }
    assert!(server.worker.seen().is_empty());
    assert_eq!(io.read(end - 1, 512), [0; 512]);
}

#[test]
fn data_in_a_capsule_may_have_an_offset() {
    let server = Server::new();
    let ((_admin, mut io), data) = (server.host(), noise(1, 1024));
    io.ok(&in_capsule(blocks(WRITE, 0, 512)).with(24, &[16]), &data);
    assert_eq!(io.read(0, 512), data[16..528]);
}

#[test]
fn failures_below_have_their_status_and_send_no_data() {
    let server = Server::new();
    let (_admin, mut io) = server.host();
    for (below, opcode, status) in
        [(Status::Io, READ, 0x281), (Status::Io, WRITE, 0x280), (Status::NoSpace, WRITE, 0x81)]
    {
        server.worker.with(move |it| it.status = below);
        let reply = io.call(&blocks(opcode, 0, 512), &[1; 512]);
        assert_eq!((reply.status, reply.data.len()), (status, 0));
    }
    let server = Server::of(Disk { read_only: true, ..disk() }, &[]);
    let (_admin, mut io) = server.host();
    assert_eq!(io.status(&blocks(WRITE, 0, 512)), 0x20);
}

#[test]
fn compare_and_deallocate_take_their_data() {
    let server = Server::new();
    let (_admin, mut io) = server.host();
    let ranges = vec![0; 32].with(4, &[2, 0, 0, 0, 8]).with(20, &[1, 0, 0, 0, 64]);
    io.ok(&command(DATASET_MANAGEMENT, 1, &[1, 4], 32), &ranges);
    let mut seen: Vec<_> =
        server.worker.seen().iter().map(|it| (it.op, it.offset, it.len)).collect();
    seen.sort_by_key(|it| it.1);
    assert_eq!(seen, [(Op::Discard, 4096, 1024), (Op::Discard, 32 << 10, 512)]);
    let compare = blocks(COMPARE, 0, 8192);
    io.ok(&compare, &[0; 8192]);
    assert_eq!(io.call(&compare, &vec![0; 8192].with(8191, &[1])).status, 0x285);
}

#[test]
fn writes_go_through_with_fua_or_without_a_cache() {
    let server = Server::new();
    let (mut first, mut io) = server.host();
    let write = blocks(WRITE, 0, 512);
    io.ok(&write, &[1; 512]);
    io.ok(&write.clone().with(51, &[0x40]), &[1; 512]);
    io.ok(&command(FLUSH, 1, &[], 0), &[]);
    first.ok(&admin(SET_FEATURES, &[6, 0]), &[]);
    io.ok(&write, &[1; 512]);
    let seen: Vec<_> = server.worker.seen().iter().map(|it| (it.op, it.write_through)).collect();
    assert_eq!(
        seen,
        [(Op::Write, false), (Op::Write, true), (Op::Flush, false), (Op::Write, true)]
    );
}

#[test]
fn full_queue_of_writes_gets_its_data_in_any_order() {
    let server = Server::new();
    let (_admin, mut io) = server.host();
    (0..128).for_each(|n| io.submit(&blocks(WRITE, n.into(), 512).with(2, &[n]), &[]));
    let requests: Vec<_> = (0..128).map(|_| io.next().0).collect();
    requests.iter().rev().for_each(|r2t| io.put(&io.answer(r2t, &[r2t[8]; 512])));
    let mut replies: Vec<_> = (0..128).map(|_| io.reply(&[])).collect();
    replies.sort_by_key(|it| it.id);
    for (id, reply) in replies.iter().enumerate() {
        assert_eq!((reply.id, reply.status, reply.queue, reply.head), (id, 0, 1, 1));
    }
    assert!(io.read(0, 128 * 512).into_iter().eq((0..128).flat_map(|n| [n; 512])));
}

#[test]
fn one_command_too_many_ends_the_connection() {
    let server = Server::new();
    let (_admin, mut io) = server.host();
    server.worker.hold(|_| true);
    (0..129).for_each(|n| io.submit(&blocks(READ, 0, 512).with(2, &[n]), &[]));
    assert_eq!(io.termination(), (2, 0));
    assert_eq!(server.worker.seen().len(), 128);
}

#[test]
fn host_that_does_not_read_holds_up_nobody_and_loses_nothing() {
    let server = Server::new();
    let ((_admin, mut deaf), (_other, mut io)) = (server.host(), server.host());
    let data = noise(1, 128 << 10);
    io.ok(&blocks(WRITE, 0, data.len()), &data);
    (0..128).for_each(|n| deaf.submit(&blocks(READ, 0, data.len()).with(2, &[n]), &[]));
    server.worker.wait_for_requests(129);
    server.worker.settle();
    assert_eq!(io.read(0, 512), data[..512]);
    assert!((0..128).all(|_| deaf.reply(&[]).data == data));
}

#[test]
fn transfers_of_up_to_1_mib_take_turns_and_writes_that_wait_hold_up_no_read() {
    let server = Server::new();
    let (_admin, mut io) = server.host();
    // The sizes of blktests' nvme/029, and the largest.
    for len in [511, 512, 513, 1023, 1024, 1025, 2048].map(|sectors| sectors * 512) {
        let data = noise(len as u64, len);
        io.ok(&blocks(WRITE, 511, len), &data);
        assert!(io.read(511, len) == data);
    }
    const LEN: usize = 256 << 10;
    let first_block = |id: u8| 4096 + u32::from(id) * 512;
    let answer = |io: &mut Queue, r2t: &[u8]| io.put(&io.answer(r2t, &vec![r2t[8]; LEN]));
    server.worker.hold(|it| it.op == Op::Write);
    (0..20).for_each(|id| io.submit(&blocks(WRITE, first_block(id), LEN).with(2, &[id]), &[]));
    let asked: Vec<_> = (0..12).map(|_| io.next().0).collect();
    asked.iter().for_each(|r2t| answer(&mut io, r2t));
    assert_eq!(io.read(1 << 20, 1 << 20), vec![0; 1 << 20]);
    server.worker.hold(|_| false);
    for _ in 0..20 + 8 {
        match io.next().0 {
            r2t if r2t[0] == R2T => answer(&mut io, &r2t),
            response => assert_eq!(response[22..24], [0, 0]),
        }
    }
    assert!((0..20).all(|id| io.read(first_block(id), LEN) == vec![id; LEN]));
}

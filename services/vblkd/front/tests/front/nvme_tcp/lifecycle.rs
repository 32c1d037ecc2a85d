//! Shutdowns, resets, and hosts that fall silent or leave.

use std::time::{Duration, Instant};

use vblk_ring::Op;

use super::peer::*;
use super::wire::*;
use crate::worker::eventually;

const SHUT_DOWN: u32 = ENABLED | 1 << 14;

fn start_write(io: &mut Queue, byte: u8) {
    io.submit(&in_capsule(blocks(WRITE, 0, 512)), &[byte; 512]);
}

/// A host with a write that does not complete.
fn stuck_host(server: &Server) -> (Queue, Queue) {
    let (admin, mut io) = server.host();
    server.worker.hold(|_| true);
    start_write(&mut io, 1);
    server.worker.wait_for_requests(1);
    (admin, io)
}

/// Checks that a write of twos waits for the stuck one, and lands on it.
fn comes_second(server: &Server, io: &mut Queue) {
    server.worker.settle();
    assert_eq!(server.worker.seen().len(), 1);
    server.worker.hold(|_| false);
    assert_eq!(io.reply(&[]).status, 0);
    assert_eq!(io.read(0, 512), [2; 512]);
}

#[test]
fn shutdown_is_complete_after_a_flush() {
    let server = Server::new();
    let mut admin = server.admin();
    server.worker.hold(|it| it.op == Op::Flush);
    admin.set(CC, SHUT_DOWN);
    assert_eq!(admin.get(CSTS), 1 | 1 << 2);
    server.worker.hold(|_| false);
    eventually(|| admin.get(CSTS) == 1 | 2 << 2);
}

#[test]
fn reset_waits_for_the_flush_of_a_shutdown() {
    let server = Server::new();
    let mut admin = server.admin();
    server.worker.hold(|_| true);
    admin.set(CC, SHUT_DOWN);
    admin.set(CC, 0);
    // Or that flush could pass for the next shutdown's.
    assert_eq!(admin.get(CSTS), 1);
    server.worker.hold(|_| false);
    eventually(|| admin.get(CSTS) == 0);
}

#[test]
fn reset_drops_the_queues_and_waits_for_their_writes() {
    let server = Server::new();
    let (mut admin, mut io) = stuck_host(&server);
    admin.set(CC, 0);
    assert!(io.is_hung_up());
    assert_eq!((admin.get(CSTS), admin.status(&identify())), (1, SEQUENCE_ERROR));
    server.worker.hold(|_| false);
    eventually(|| admin.get(CSTS) == 0);
    admin.set(CC, ENABLED);
    assert_eq!(server.greet().connect(1, admin.controller, NQN).read(0, 512), [1; 512]);
}

#[test]
fn new_host_waits_for_the_writes_of_one_that_left() {
    let server = Server::new();
    let (admin, mut old) = stuck_host(&server);
    drop(admin);
    assert!(old.is_hung_up());
    let (_admin, mut io) = server.host();
    start_write(&mut io, 2);
    comes_second(&server, &mut io);
}

#[test]
fn second_path_waits_for_the_writes_of_one_that_ends_in_the_same_turn() {
    for closes_admin in [false, true] {
        let server = Server::new();
        let (_admin, mut io) = server.host();
        let (admin, old) = stuck_host(&server);
        let (closed, _kept) = if closes_admin { (admin, old) } else { (old, admin) };
        let mut io = server.worker.with(move |_| {
            drop(closed);
            start_write(&mut io, 2);
            io
        });
        comes_second(&server, &mut io);
    }
}

#[test]
fn unread_write_of_a_host_that_left_is_dropped() {
    let server = Server::new();
    let (_admin, mut waiting) = server.host();
    let (admin, mut old) = stuck_host(&server);
    drop(admin);
    assert!(old.is_hung_up());
    start_write(&mut waiting, 3);
    drop(waiting);
    let (_admin, mut io) = server.host();
    start_write(&mut io, 2);
    comes_second(&server, &mut io);
    assert_eq!(server.worker.seen().len(), 3);
}

#[test]
fn silent_host_loses_its_queues() {
    let server = Server::new();
    let (mut first, mut io) = server.host();
    let start = Instant::now();
    first.ok(&admin(SET_FEATURES, &[0xf, 100]), &[]);
    assert!(first.is_hung_up() && io.is_hung_up());
    assert!(start.elapsed() >= Duration::from_millis(100));

    let mut second = server.greet();
    second.ok(&connect(0).with(48, &[100]), &names(0xffff, NQN));
    assert!(second.is_hung_up());
}

#[test]
fn any_command_moves_the_deadline() {
    let server = Server::new();
    let (mut first, mut io) = server.host();
    let deadline = || {
        server.worker.settle();
        server.worker.with(|below| below.deadline)
    };
    assert_eq!(deadline(), None);
    first.ok(&admin(SET_FEATURES, &[0xf, 3_600_000]), &[]);
    let mut last = deadline().unwrap();
    for (queue, command) in [(&mut io, blocks(READ, 0, 512)), (&mut first, admin(KEEP_ALIVE, &[]))]
    {
        assert_eq!(deadline(), Some(last));
        let sent = Instant::now();
        queue.ok(&command, &[]);
        last = deadline().unwrap();
        assert!(last >= sent + Duration::from_secs(3600));
    }
}

#[test]
fn second_host_reads_but_writes_only_after_the_first_has_left_and_its_writes_have_ended() {
    let server = Server::new();
    server.worker.with(|below| below.writers.set_shared(false));
    let other_host = |queue: u16, controller: u16| {
        let mut it = server.greet();
        let reply = it.ok(&connect(queue), &names(controller, NQN).with(0, &[0xee; 16]));
        (it, u16::try_from(reply.result).unwrap())
    };
    let (mut admin, controller) = other_host(0, 0xffff);
    admin.set(CC, ENABLED);
    let (mut io, _) = other_host(1, controller);
    let first = stuck_host(&server);
    start_write(&mut io, 3);
    let refusal = io.reply(&[]);
    assert_eq!((refusal.status, refusal.may_retry), (0x83, false));
    server.worker.hold(|it| it.op == Op::Write);
    assert_eq!(io.read(0, 512), [0; 512]);
    drop(first);
    start_write(&mut io, 2);
    server.worker.settle();
    assert_eq!(server.worker.seen().len(), 2);
    server.worker.hold(|_| false);
    assert_eq!(io.reply(&[]).status, 0);
    assert_eq!(io.read(0, 512), [2; 512]);
}

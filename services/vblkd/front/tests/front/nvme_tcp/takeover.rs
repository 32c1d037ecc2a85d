//! What a successor makes of controllers, and of what happens to them while there is no router.
//!
//! The unit tests of `stream` try a kill at every point of one host's conversation.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use vblk_ring::Op;

use super::peer::*;
use super::wire::*;
use crate::worker::{SIZE, eventually, noise};

#[test]
fn growth_during_the_pause_is_announced_once() {
    let mut server = Server::new();
    let mut queue = server.admin();
    queue.submit(&admin(ASYNC_EVENT, &[]).with(2, &[9]), &[]);
    queue.ok(&admin(SET_FEATURES, &[0xb, 1 << 8]), &[]);
    server.size.store(2 * SIZE, Relaxed);
    server.worker.take_over();
    let event = queue.reply(&[]);
    assert_eq!((event.id, event.result), (9, 0x04_00_02));
    server.worker.take_over();
    assert_eq!(queue.ok(&log_page(4, 0, 4), &[]).data, [1, 0, 0, 0]);
    server.worker.take_over();
    assert_eq!(queue.ok(&log_page(4, 0, 4), &[]).data, [0; 4]);
}

#[test]
fn keep_alive_timer_starts_afresh() {
    let mut server = Server::new();
    let mut queue = server.admin();
    queue.ok(&admin(SET_FEATURES, &[0xf, 3_600_000]), &[]);
    server.worker.kill();
    let revived = Instant::now();
    server.worker.revive();
    server.worker.settle();
    let deadline = server.worker.with(|below| below.deadline).unwrap();
    assert!(deadline >= revived + Duration::from_secs(3600));
}

#[test]
fn shutdown_is_flushed_again() {
    let mut server = Server::new();
    let mut queue = server.admin();
    server.worker.hold(|_| true);
    queue.set(CC, ENABLED | 1 << 14);
    server.worker.take_over();
    eventually(|| queue.get(CSTS) == 1 | 2 << 2);
    assert_eq!(server.worker.seen().iter().map(|it| it.op).collect::<Vec<_>>(), [Op::Flush]);
}

#[test]
fn writes_of_a_host_that_left_in_the_pause_are_not_done_again() {
    let mut server = Server::new();
    let (admin, mut old) = server.host();
    let (_admin, mut io) = server.host();
    server.worker.hold(|_| true);
    old.submit(&in_capsule(blocks(WRITE, 0, 512)), &[1; 512]);
    server.worker.wait_for_requests(1);
    server.worker.kill();
    drop(admin);
    server.worker.revive();
    assert!(old.is_hung_up());
    assert_eq!(io.read(0, 512), [0; 512]);
    // Two connections, and the memory of each.
    assert_eq!(server.worker.kept(), 4);
}

#[test]
fn queues_stay_taken_and_controllers_keep_their_ids() {
    let mut server = Server::new();
    let (queue, _io) = server.host();
    server.worker.take_over();
    let again = server.greet().call(&connect(1), &names(queue.controller, NQN));
    assert_eq!(again.status, SEQUENCE_ERROR);
    server.greet().connect(2, queue.controller, NQN).read(0, 512);
    assert_ne!(server.admin().controller, queue.controller);
}

#[test]
fn commands_that_wait_for_large_buffers_survive() {
    let mut server = Server::new();
    let (_admin, mut io) = server.host();
    let data = noise(1, 256 << 10);
    io.ok(&blocks(WRITE, 0, data.len()), &data);
    server.worker.hold(|_| true);
    (0..40).for_each(|id| io.submit(&blocks(READ, 0, data.len()).with(2, &[id]), &[]));
    server.worker.settle();
    server.worker.take_over();
    let replies: Vec<_> = (0..40).map(|_| io.reply(&[])).collect();
    assert!(replies.iter().all(|reply| reply.status == 0 && reply.data == data));
    let mut ids: Vec<_> = replies.iter().map(|reply| reply.id).collect();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..40));
}

#[test]
fn counts_and_errors_that_the_host_has_seen_stay() {
    let mut server = Server::new();
    let (mut queue, mut io) = server.host();
    io.read(0, 512);
    (0..20).for_each(|_| assert_eq!(io.status(&command(0x7e, 1, &[], 0)), INVALID_OPCODE));
    let mut logs = || [1, 2].map(|page| queue.ok(&log_page(page, 0, 512), &[]).data);
    let before = logs();
    server.worker.take_over();
    assert_eq!(logs(), before);
}

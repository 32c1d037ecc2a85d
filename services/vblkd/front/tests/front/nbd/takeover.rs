//! What a successor makes of clients that wait, leave or compete while there is no router.
//!
//! The unit tests of `stream` try a kill at every point of one client's conversation.

use super::peer::*;
use crate::worker::{disk, eventually, noise};

#[test]
fn only_unanswered_requests_are_done_again() {
    let mut server = Server::new(disk());
    let mut client = server.connect(false);
    server.worker.hold(|request| request.offset == 512);
    // The first reply fills the socket, so the one to the last write is queued and not sent.
    client.put(&request(READ, 0, 1 << 20, 8 << 20));
    server.worker.settle();
    client.put(&[write(512, &[1; 512]), write(0, &[2; 512])].concat());
    server.worker.settle();
    server.worker.take_over();
    assert_eq!(client.reply(8 << 20).cookie, 1 << 20);
    assert_eq!([client.reply(0).cookie, client.reply(0).cookie], [0, 512]);
    assert_eq!(server.worker.seen().iter().map(|it| it.offset).collect::<Vec<_>>(), [512]);
    assert_eq!(client.read(0, 1024), [[2; 512], [1; 512]].concat());
}

#[test]
fn full_queue_and_largest_payload_survive() {
    let mut server = Server::new(disk());
    let mut client = server.connect(true);
    server.worker.hold(|_| true);
    let data = noise(1, 32 << 20);
    let flushes = request(FLUSH, 0, 0, 0).repeat(300);
    client.put(&[write(0, &data), flushes].concat());
    server.worker.wait_for_requests(256);
    server.worker.take_over();
    assert!((0..301).all(|_| client.reply(0).error == 0));
    assert!(client.read(0, data.len()) == data);
}

#[test]
fn writes_of_a_client_that_left_in_the_pause_precede_those_of_the_next() {
    let mut server = Server::new(disk());
    server.worker.with(|below| below.writers.set_shared(false));
    let mut old = server.connect(false);
    let mut next = server.negotiate();
    server.worker.hold(|_| true);
    old.put(&write(0, &[1; 1024]));
    server.worker.wait_for_requests(1);
    server.worker.kill();
    old.put(&write(0, &[2; 512]));
    drop(old);
    next.put(&[option(1, b""), write(0, &[3; 512])].concat());
    server.worker.revive();
    next.take(10);
    assert_eq!(next.reply(0).error, 0);
    assert_eq!(next.read(0, 1024), [[3; 512], [1; 512]].concat());
    drop(next);
    eventually(|| server.worker.kept() == 0);
}

#[test]
fn disconnect_is_still_answered_and_nothing_after_it_is_read() {
    let mut server = Server::new(disk());
    let mut client = server.connect(false);
    server.worker.hold(|_| true);
    client.put(&[write(0, &[1; 512]), request(DISC, 0, 0, 0), write(0, &[2; 512])].concat());
    server.worker.settle();
    server.worker.take_over();
    assert_eq!(client.reply(0).error, 0);
    assert!(client.is_hung_up());
    assert_eq!(server.connect(false).read(0, 512), [1; 512]);
}

#[test]
fn survivors_count_against_the_limit() {
    let mut server = Server::new(disk());
    let _clients: Vec<_> = (0..32).map(|_| server.connect(false)).collect();
    server.worker.take_over();
    assert_eq!(server.negotiate().verdict(GO, &export("")), 1 << 31 | 2);
}

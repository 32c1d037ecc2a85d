//! Who gets a queue: `allow`, discovery and the Connect command.

use vblk_front::Disk;

use super::peer::*;
use super::wire::*;
use crate::worker::{disk, eventually};

const IN_DATA: usize = 1 << 16;

#[test]
fn only_allowed_addresses_are_served() {
    assert!(Server::of(disk(), &["127.0.0.2/32"]).dial().is_hung_up());
    assert_eq!(Server::of(disk(), &["127.0.0.1/32"]).admin().get(CSTS), 1);
}

#[test]
fn discovery_leads_to_the_disk() {
    let server = Server::new();
    let mut queue = server.greet().connect(0, 0xffff, DISCOVERY);
    queue.set(CC, ENABLED);
    assert_eq!(queue.ok(&identify(), &[]).data[111], 2);
    assert_eq!(number(&queue.ok(&log_page(0x70, 0, 16), &[]).data[8..]), 1);
    let entry = queue.ok(&log_page(0x70, 1024, 1024), &[]).data;
    let text = |at: usize, len| str::from_utf8(&entry[at..at + len]).unwrap();
    assert_eq!(entry[..10], [3, 1, 2, 0, 1, 0, 0xff, 0xff, 32, 0]);
    let address = format!("{}:{}", text(512, 256).trim_end(), text(32, 32).trim_end());
    assert_eq!(address, server.address.to_string());
    assert_eq!(text(256, 256).trim_end_matches('\0'), NQN);
    assert_eq!(queue.status(&log_page(2, 0, 512)), 0x109);
    assert_eq!(queue.status(&log_page(0x70, 2052, 4)), INVALID_FIELD);
    let reply = server.greet().call(&connect(1), &names(queue.controller, DISCOVERY));
    assert_eq!((reply.status, reply.result), (INVALID_PARAMETERS, 42));
    let reply = server.greet().call(&connect(1), &names(queue.controller, NQN));
    assert_eq!((reply.status, reply.result), (INVALID_PARAMETERS, IN_DATA | 16));
}

#[test]
fn wrong_parameter_is_named_and_the_host_may_try_again() {
    let server = Server::of(Disk { queues: 4, ..disk() }, &[]);
    let (mut first, mut queue) = (server.admin(), server.greet());
    assert_eq!(first.ok(&admin(SET_FEATURES, &[7, 0x1_0001]), &[]).result, 0x1_0001);
    let (new, old) = (names(0xffff, NQN), names(first.controller, NQN));
    for (command, data, field) in [
        (connect(3), old.clone(), 42),
        (connect(0xffff), old.clone(), 42),
        (connect(0).with(44, &[0]), new.clone(), 44),
        (connect(1).with(44, &[128]), old.clone(), 44),
        (connect(0), old.clone(), IN_DATA | 16),
        (connect(1), new.clone(), IN_DATA | 16),
        (connect(1), names(first.controller + 1, NQN), IN_DATA | 16),
        (connect(1), old.clone().with(0, &[8]), IN_DATA | 16),
        (connect(1), old.clone().with(520, b"x"), IN_DATA | 16),
        (connect(0), new.clone().with(256 + NQN.len(), b"1"), IN_DATA | 256),
        (connect(0), new.clone().with(512, &[0]), IN_DATA | 512),
        (connect(0), new.clone().with(512, &[b'n'; 224]), IN_DATA | 512),
    ] {
        let reply = queue.call(&command, &data);
        assert_eq!((reply.status, reply.result), (INVALID_PARAMETERS, field));
    }
    assert_eq!(queue.call(&connect(0).with(40, &[1]), &new).status, 0x180);
    assert_eq!(queue.call(&connect(0).with(32, &le32(512)), &new).status, 0xf);
    // Its data comes by R2T.
    queue.ok(&connect(2).with(39, &[0x5a]), &old);
    assert_eq!(queue.read(0, 512), [0; 512]);
    server.greet().ok(&connect(0), &new.with(512, &[b'n'; 223]));
}

#[test]
fn queue_is_connected_once() {
    let server = Server::new();
    let (mut admin, mut io) = server.host();
    let data = names(admin.controller, NQN);
    assert_eq!(server.greet().call(&connect(1), &data).status, SEQUENCE_ERROR);
    assert_eq!(admin.call(&connect(0), &names(0xffff, NQN)).status, SEQUENCE_ERROR);
    assert_eq!(io.call(&connect(2), &data).status, SEQUENCE_ERROR);
}

#[test]
fn ninth_controller_is_told_to_try_again() {
    let server = Server::new();
    let mut all: Vec<_> = (0..8).map(|_| server.admin()).collect();
    let (mut ninth, data) = (server.greet(), names(0xffff, NQN));
    let reply = ninth.call(&connect(0), &data);
    assert_eq!((reply.status, reply.may_retry), (0x181, true));
    server.greet().connect(0, 0xffff, DISCOVERY);
    all.pop();
    eventually(|| ninth.call(&connect(0), &data).status == 0);
}

#[test]
fn commands_need_a_connect_and_an_enabled_controller() {
    let server = Server::new();
    let mut queue = server.greet();
    for early in [identify(), blocks(READ, 0, 512), command(0x7f, 4, &[0, CSTS], 0)] {
        assert_eq!(queue.status(&early), SEQUENCE_ERROR);
    }
    let mut queue = server.greet().connect(0, 0xffff, NQN);
    assert_eq!((queue.status(&identify()), queue.get(CSTS)), (SEQUENCE_ERROR, 0));
    let reply = server.greet().call(&connect(1), &names(queue.controller, NQN));
    assert_eq!((reply.status, reply.result), (INVALID_PARAMETERS, 42));
    queue.set(CC, ENABLED);
    assert_eq!((queue.status(&identify()), queue.get(CSTS)), (0, 1));
}

#[test]
fn oldest_of_too_many_idle_connections_is_dropped() {
    let server = Server::new();
    let mut admin = server.admin();
    let mut idle: Vec<_> = (0..65).map(|_| server.greet()).collect();
    assert!(idle[0].is_hung_up());
    idle.remove(1).connect(1, admin.controller, NQN);
    assert_eq!(admin.get(CSTS), 1);
}

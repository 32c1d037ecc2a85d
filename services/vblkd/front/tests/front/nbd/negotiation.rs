//! Who may connect, and the handshake.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use vblk_front::Nbd;

use super::peer::*;
use crate::worker::{PATIENCE, SIZE, Worker, disk, medium};

const ERROR: u32 = 1 << 31;

#[test]
fn options_list_and_describe_the_export() {
    let server = Server::new(disk());
    let mut client = server.negotiate();
    assert_eq!(client.ask(3, &[]), [(2, string("web")), (ACK, vec![])]);
    let replies = client.ask(6, &[string("web"), vec![0, 1, 0, 1]].concat());
    assert_eq!(replies[0].1, [&[0, 0], &SIZE.to_be_bytes()[..], &[9, 0x6d]].concat());
    assert_eq!(replies[1].1, [0, 3, 0, 0, 2, 0, 0, 0, 0x10, 0, 2, 0, 0, 0]);
    assert_eq!(replies[2].1, b"\0\x01web");
    assert_eq!(client.ask(9, &query("base:"))[0], (4, b"\0\0\0\0base:allocation".into()));
    assert_eq!(client.verdict(2, &[]), ACK);
    assert!(client.is_hung_up());
}

#[test]
fn refused_option_leaves_the_negotiation_open() {
    let server = Server::new(disk());
    let mut client = server.negotiate();
    assert_eq!(client.verdict(5, &[]), ERROR | 1);
    assert_eq!(client.verdict(GO, &export("other")), ERROR | 6);
    assert_eq!(client.verdict(GO, &[0xff; 6]), ERROR | 3);
    assert_eq!(client.verdict(SET_META_CONTEXT, &query("base:allocation")), ERROR | 3);
    assert_eq!(client.verdict(STRUCTURED_REPLY, &[]), ACK);
    assert_eq!(client.ask(SET_META_CONTEXT, &query("base:")).len(), 1);
    assert_eq!(client.verdict(GO, &export("web")), ACK);
    assert_eq!(client.call(&request(BLOCK_STATUS, 0, 0, 512)).error, 22);
}

#[test]
fn export_name_pads_its_reply_unless_told_not_to() {
    let server = Server::new(disk());
    for (flags, len) in [(1, 134), (3, 10)] {
        let mut client = server.greet();
        // A client may send its first request without waiting.
        client.put(&[vec![0, 0, 0, flags], option(1, b""), request(FLUSH, 0, 0, 0)].concat());
        assert_eq!(client.take(len)[..8], SIZE.to_be_bytes());
        assert_eq!(client.reply(0).error, 0);
    }
    let mut client = server.negotiate();
    client.put(&option(1, b"other"));
    assert!(client.is_hung_up());
}

#[test]
fn silent_clients_do_not_lock_others_out() {
    let server = Server::new(disk());
    let mut first = server.connect(false);
    let mut silent: Vec<_> = (0..100).map(|_| server.greet()).collect();
    server.connect(true).read(0, 512);
    first.read(0, 512);
    assert!(silent[0].is_hung_up());
    server.worker.settle();
}

#[test]
fn connections_are_bounded_and_their_places_reused() {
    let server = Server::new(disk());
    let mut clients: Vec<_> = (0..32).map(|_| server.connect(false)).collect();
    let mut extra = server.negotiate();
    assert_eq!(extra.verdict(GO, &export("")), ERROR | 2);
    clients.pop();
    server.worker.settle();
    assert_eq!(extra.verdict(GO, &export("")), ACK);
}

#[test]
fn tcp_client_is_greeted_only_if_allowed() {
    for (allow, greeting_len) in [("127.0.0.0/8", 18), ("192.0.2.0/24", 0)] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let allow = Some(vec![allow.parse().unwrap()]);
        let _worker = Worker::listen(&medium(), listener.into(), move |port| {
            Nbd::new(allow.clone(), disk(), port)
        });
        assert_eq!(socket.read(&mut [0; 64]).unwrap(), greeting_len);
    }
}

#[test]
fn option_over_32_kib_ends_the_connection_at_its_header() {
    let server = Server::new(disk());
    let mut client = server.negotiate();
    assert_eq!(client.verdict(99, &[0; 32 << 10]), ERROR | 1);
    client.put(&option(99, &[0; (32 << 10) + 1])[..16]);
    assert!(client.is_hung_up());
}

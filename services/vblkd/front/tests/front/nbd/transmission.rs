//! Requests and replies, and clients that stall or leave.

use std::io::Write;
use std::net::Shutdown;
use std::thread;

use vblk_front::Disk;
use vblk_ring::{Op, Status};

use super::peer::*;
use crate::worker::{SIZE, disk, noise};

const MAX_PAYLOAD: usize = 32 << 20;

#[test]
fn pipelined_writes_of_all_sizes_read_back() {
    for structured in [false, true] {
        let server = Server::new(disk());
        let mut client = server.connect(structured);
        let mut rng = fastrand::Rng::with_seed(7);
        let lens: Vec<_> =
            (0..600).map(|_| 512 * (1 + (rng.usize(..400) >> rng.u8(..9)))).collect();
        let data = |n: u64| noise(n, lens[usize::try_from(n).unwrap()]);
        let stream: Vec<_> = (0..600).flat_map(|n| write(n << 20, &data(n))).collect();
        let mut sender = client.socket.try_clone().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut rest = &stream[..];
                while let Some(piece) = rest.split_off(..rng.usize(1..100_000)) {
                    sender.write_all(piece).unwrap();
                }
                sender.write_all(rest).unwrap();
            });
            assert!((0..600).all(|_| client.reply(0).error == 0));
        });
        assert!((0..600).all(|n| client.read(n << 20, data(n).len()) == data(n)));
    }
}

#[test]
fn largest_payload_works_and_one_block_more_is_refused() {
    let server = Server::new(disk());
    let mut client = server.connect(true);
    let data = noise(8, MAX_PAYLOAD + 512);
    assert_eq!(client.call(&write(512, &data[..MAX_PAYLOAD])).error, 0);
    let refusal = client.call(&write(0, &data));
    assert_eq!((refusal.error, &refusal.data[..]), (22, &b"the payload is larger than 32 MiB"[..]));
    assert_eq!(client.call(&request(READ, 0, 0, data.len())).error, 22);
    assert!(client.read(512, MAX_PAYLOAD) == data[..MAX_PAYLOAD]);
}

#[test]
fn commands_and_flags_reach_the_router_as_ops() {
    let server = Server::new(disk());
    let mut client = server.connect(false);
    for (request, op, write_through) in [
        ([request(WRITE, 1, 0, 512), vec![0; 512]].concat(), Op::Write, true),
        (write(0, &[0; 512]), Op::Write, false),
        (request(FLUSH, 1, 0, 0), Op::Flush, false),
        (request(TRIM, 1, 0, 512), Op::Discard, true),
        (request(WRITE_ZEROES, 0, 0, 512), Op::Unmap, false),
        (request(WRITE_ZEROES, 3, 0, 512), Op::Zero, true),
    ] {
        assert_eq!(client.call(&request).error, 0);
        let seen = server.worker.seen().pop().unwrap();
        assert_eq!((seen.op, seen.write_through, seen.volatile), (op, write_through, false));
    }
}

#[test]
fn bad_request_gets_its_error_and_the_stream_stays_in_step() {
    for structured in [false, true] {
        let server = Server::new(disk());
        let mut client = server.connect(structured);
        for (request, error) in [
            (request(99, 0, 0, 512), 22),
            (request(READ, 2, 0, 512), 22),
            (request(READ, 0, 0, 0), 22),
            (request(READ, 0, 1, 512), 22),
            (request(READ, 0, u64::MAX - 511, 1024), 22),
            (request(TRIM, 0, SIZE, 512), 22),
            (write(SIZE - 512, &[1; 1024]), 28),
            (write(0, &[]), 22),
        ] {
            assert_eq!(client.call(&request).error, error);
        }
        assert_eq!(client.read(SIZE - 512, 512), [0; 512]);
    }
    let server = Server::new(Disk { read_only: true, ..disk() });
    assert_eq!(server.connect(false).call(&write(0, &[1; 512])).error, 1);
}

#[test]
fn failed_read_sends_its_error_and_no_data() {
    let server = Server::new(disk());
    let mut client = server.connect(false);
    client.call(&write(0, &[1; 512]));
    for (status, error) in [(Status::Io, 5), (Status::NoSpace, 28), (Status::ReadOnly, 1)] {
        server.worker.with(move |below| below.status = status);
        assert_eq!(client.call(&request(READ, 0, 0, 512)).error, error);
    }
    client.put(&request(DISC, 0, 0, 0));
    assert!(client.is_hung_up());
}

#[test]
fn block_status_covers_the_range_and_no_more() {
    let server = Server::new(disk());
    let mut client = server.connect(true);
    server.worker.with(|below| below.holes = vec![0..1024, 4096..8192]);
    assert_eq!(client.extents(0, 512, 4096), [(512, 3), (3072, 0), (512, 3)]);
    assert_eq!(client.extents(8, 1024, 8192), [(3072, 0)]);
    assert_eq!(client.extents(0, 8192, 1 << 30), [(64 << 20, 0)]);
    assert_eq!(server.worker.seen().pop().unwrap().len, 64 << 20);
}

#[test]
fn disconnect_first_answers_what_is_in_flight() {
    let server = Server::new(disk());
    let mut client = server.connect(false);
    server.worker.hold(|_| true);
    client.put(&[write(0, &[1; 512]), request(DISC, 0, 0, 0), write(0, &[2; 512])].concat());
    server.worker.settle();
    server.worker.hold(|_| false);
    assert_eq!(client.reply(0).error, 0);
    assert!(client.is_hung_up());
    assert_eq!(server.worker.seen().len(), 1);
}

#[test]
fn half_a_write_is_never_submitted() {
    let server = Server::new(disk());
    server.connect(false).put(&write(0, &[1; 4096])[..4000]);
    assert_eq!(server.connect(false).read(0, 4096), [0; 4096]);
    assert_eq!(server.worker.seen().len(), 1);
}

#[test]
fn client_that_never_reads_stops_only_itself() {
    let server = Server::new(disk());
    let mut stalled = server.connect(false);
    stalled.put(&request(READ, 0, 0, 1 << 20).repeat(100));
    stalled.socket.shutdown(Shutdown::Write).unwrap();
    server.worker.settle();
    assert!(server.worker.seen().len() < 50);
    server.connect(false).read(0, 512);
    assert!((0..100).all(|_| stalled.reply(1 << 20).error == 0));
    assert!(stalled.is_hung_up());
}

#[test]
fn writes_of_a_client_that_left_precede_those_of_the_next() {
    let server = Server::new(disk());
    server.worker.hold(|request| request.offset > 0);
    // More than may be in flight, so that some are still unread when the client leaves.
    let writes: Vec<_> = (1..=300).flat_map(|n| write(n * 512, &[1; 512])).collect();
    server.connect(false).put(&[writes, write(0, &[1; 512])].concat());
    let mut next = server.connect(false);
    next.put(&write(0, &[2; 512]));
    server.worker.settle();
    assert!(server.worker.seen().iter().all(|request| request.offset > 0));
    server.worker.hold(|_| false);
    assert_eq!(next.reply(0).error, 0);
    assert_eq!(next.read(0, 1024), [[2; 512], [1; 512]].concat());
    assert_eq!(server.worker.seen().len(), 303);
}

#[test]
fn block_status_stops_at_1024_extents() {
    let server = Server::new(disk());
    server.worker.with(|below| below.holes = (0..600).map(|n| n << 10..n << 10 | 512).collect());
    assert_eq!(server.connect(true).extents(0, 0, 1 << 20), [(512, 3), (512, 0)].repeat(512));
}

#[test]
fn requests_wait_behind_256_others_or_36_mib() {
    for (len, most) in [(512, 256), (1 << 20, 36)] {
        let server = Server::new(disk());
        let mut client = server.connect(false);
        server.worker.hold(|_| true);
        client.put(&request(READ, 0, 0, len).repeat(most + 1));
        server.worker.wait_for_requests(most);
        server.worker.settle();
        assert_eq!(server.worker.seen().len(), most);
        server.worker.hold(|_| false);
        assert!((0..=most).all(|_| client.reply(len).error == 0));
    }
}

#[test]
fn fast_zero_succeeds_only_where_it_is_a_cheap_unmap() {
    const NO_HOLE: u16 = 2;
    const FAST: u16 = 16;
    for (unmaps, flags, error) in [(true, FAST, 0), (true, FAST | NO_HOLE, 95), (false, FAST, 95)] {
        let server = Server::new(Disk { unmaps, ..disk() });
        assert_eq!(server.connect(true).call(&request(WRITE_ZEROES, flags, 0, 512)).error, error);
        assert_eq!(server.worker.seen().len(), usize::from(error == 0));
    }
}

#[test]
fn extended_header_with_a_stray_payload_is_refused_and_the_stream_stays_in_step() {
    let server = Server::new(disk());
    let mut client = server.negotiate();
    assert_eq!(client.verdict(11, &[]), ACK);
    assert_eq!(client.verdict(STRUCTURED_REPLY, &[]), 1 << 31 | 10);
    assert_eq!(client.verdict(GO, &export("")), ACK);
    let mut call = |command, flags, len: usize, payload: &[u8]| {
        let fields = &request(command, flags, 512, 0)[4..24];
        client.put(&[b"\x21\xe4\x1c\x71", fields, &(len as u64).to_be_bytes(), payload].concat());
        let header = client.take(32);
        assert_eq!((&header[..6], &header[8..24]), (&b"\x6e\x8a\x27\x8c\0\x01"[..], &fields[4..]));
        let len = usize::from_be_bytes(header[24..].try_into().unwrap());
        (u16::from_be_bytes([header[6], header[7]]), client.take(len))
    };
    assert_eq!(call(WRITE, 32, 512, &[7; 512]), (0, vec![]));
    assert_eq!(call(TRIM, 32, 512, &[1; 512]).0, 0x8001);
    assert_eq!(call(READ, 0, 1 << 32 | 512, &[]).0, 0x8001);
    assert_eq!(call(READ, 0, 512, &[]).1[8..], [7; 512]);
    client.put(&request(FLUSH, 0, 0, 0).repeat(2));
    assert!(client.is_hung_up());
}

#[test]
fn writer_that_has_stopped_sending_and_reads_nothing_keeps_nobody_waiting() {
    let server = Server::new(disk());
    server.worker.with(|below| below.writers.set_shared(false));
    let mut stalled = server.connect(false);
    assert_eq!(stalled.call(&write(0, &[1; 512])).error, 0);
    stalled.put(&request(READ, 0, 0, 1 << 20).repeat(100));
    stalled.socket.shutdown(Shutdown::Write).unwrap();
    server.worker.settle();
    assert_eq!(server.connect(false).call(&write(0, &[2; 512])).error, 0);
}

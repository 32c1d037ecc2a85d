//! PDUs: digests, alignment, pieces, and the errors that end a connection.

use super::peer::*;
use super::wire::*;
use crate::worker::noise;

#[test]
fn data_reads_back_with_any_digests_and_alignment() {
    let server = Server::new();
    for (digests, alignment) in [(0, 0), (1, 2), (2, 7), (3, 0), (3, 30), (0, 31)] {
        let (_admin, mut io) = server.host_with(digests, alignment);
        let cases = [(512, 0), (16 << 10, 0), (512, 4), (68 << 10, 33 << 10), (128 << 10, 1 << 20)];
        for (len, piece) in cases {
            let (data, write) = (noise(u64::from(alignment + digests), len), blocks(WRITE, 3, len));
            io.piece = piece;
            io.ok(&if piece == 0 { in_capsule(write) } else { write }, &data);
            assert!(io.read(3, len) == data);
            io.ok(&blocks(WRITE_ZEROES, 3, len), &[]);
        }
    }
}

#[test]
fn bytes_may_arrive_one_by_one() {
    let server = Server::new();
    let (_admin, mut io) = server.host_with(3, 0);
    let trickle = |io: &mut Queue, bytes: Vec<u8>| {
        for byte in bytes {
            io.put(&[byte]);
            server.worker.with(|_| ());
        }
    };
    let data = noise(1, 1024);
    let first = io.capsule(&in_capsule(blocks(WRITE, 0, 512)), &data[..512]);
    trickle(&mut io, first);
    assert_eq!(io.reply(&[]).status, 0);
    let second = io.capsule(&blocks(WRITE, 1, 512), &[]);
    trickle(&mut io, second);
    let (r2t, _) = io.next();
    io.piece = 200;
    let pieces = io.answer(&r2t, &data[512..]);
    trickle(&mut io, pieces);
    assert_eq!(io.reply(&[]).status, 0);
    assert_eq!(io.read(0, 1024), data);
}

#[test]
fn wrong_data_digest_fails_only_its_command() {
    let server = Server::new();
    let (_admin, mut io) = server.host_with(3, 0);
    io.put(&io.capsule(&in_capsule(blocks(WRITE, 0, 512)), &[1; 512]).with(100, &[2]));
    let first = io.reply(&[]);
    io.submit(&blocks(WRITE, 0, 1024), &[]);
    let (r2t, _) = io.next();
    io.piece = 512;
    io.put(&io.answer(&r2t, &[1; 1024]).with(100, &[2]));
    for reply in [first, io.reply(&[])] {
        assert_eq!((reply.status, reply.may_retry), (0x22, true));
    }
    assert_eq!(io.read(0, 1024), [0; 1024]);
}

#[test]
fn wrong_header_digest_ends_the_connection() {
    let server = Server::new();
    let (_admin, mut io) = server.host_with(1, 0);
    io.put(&io.capsule(&blocks(READ, 0, 512), &[]).with(72, &[1, 2, 3, 4]));
    assert_eq!(io.termination(), (3, 0x0403_0201));
    assert!(server.worker.seen().is_empty());
}

#[test]
fn bad_greeting_is_named_and_quoted() {
    let server = Server::new();
    for (offset, value, expected) in [
        (0, 4, (2, 0)),
        (0, 99, (1, 0)),
        (2, 64, (1, 2)),
        (4, 132, (1, 4)),
        (8, 1, (6, 8)),
        (10, 32, (1, 10)),
    ] {
        let mut queue = server.dial();
        queue.put(&greeting(0, 0).with(offset, &[value]));
        assert_eq!(queue.termination(), expected, "{value} at {offset}");
    }
    let (mut queue, bad) = (server.dial(), greeting(0, 32));
    queue.put(&bad);
    assert_eq!(queue.next().1, bad);
}

#[test]
fn bad_header_is_named() {
    let server = Server::new();
    let good = pdu(0, CAPSULE, 0, &in_capsule(blocks(WRITE, 0, 512)), &[0; 512]);
    for (bad, expected) in [
        (greeting(0, 0), (2, 0)),
        (good.clone().with(0, &[RESPONSE]), (1, 0)),
        (good.clone().with(1, &[1]), (1, 1)),
        (good.clone().with(1, &[2]), (1, 1)),
        (good.clone().with(2, &[24]), (1, 2)),
        (good.clone().with(3, &[68]), (1, 3)),
        (good.clone().with(4, &le32(71)), (1, 4)),
        (good.with(4, &le32(72 + (16 << 10) + 1)), (5, 0)),
        (pdu(0, H2C_DATA, 4, &vec![0; 16].with(8, &[4]), &[0; 4]), (1, 10)),
    ] {
        let (_admin, mut io) = server.host();
        io.put(&bad);
        assert_eq!(io.termination(), expected, "{:?}", &bad[..8]);
    }
}

#[test]
fn data_that_was_not_asked_for_ends_the_connection() {
    let server = Server::new();
    let changes = [(8, 9, (1, 8)), (10, 9, (1, 10)), (12, 4, (4, 0)), (16, 4, (1, 16))];
    for (offset, value, expected) in changes {
        let (_admin, mut io) = server.host();
        io.submit(&blocks(WRITE, 0, 512), &[]);
        let (r2t, _) = io.next();
        io.put(&io.answer(&r2t, &[1; 512]).with(offset, &[value]));
        assert_eq!(io.termination(), expected);
    }
    let (_admin, mut io) = server.host();
    io.submit(&blocks(WRITE, 0, 512), &[]);
    let (r2t, _) = io.next();
    io.put(&io.answer(&r2t.with(16, &le32(516)), &[1; 516]));
    assert_eq!(io.termination(), (4, 0));
    assert!(server.worker.seen().is_empty());
}

#[test]
fn termination_by_the_host_is_not_answered() {
    let server = Server::new();
    let mut queue = server.greet();
    queue.put(&pdu(0, H2C_TERM, 0, &[0; 16], &[]));
    assert!(queue.is_hung_up());
}

#[test]
fn nothing_follows_a_termination() {
    let server = Server::new();
    let (_admin, mut io) = server.host();
    server.worker.hold(|_| true);
    (0..100).for_each(|_| io.submit(&command(FLUSH, 1, &[], 0), &[]));
    server.worker.wait_for_requests(100);
    // Some of them complete in the turn that finds the error.
    let mut io = server.worker.with(move |below| {
        below.holds = |_| false;
        io.put(&greeting(0, 0));
        io
    });
    while io.next().0[0] != C2H_TERM {}
    assert!(io.is_hung_up());
}

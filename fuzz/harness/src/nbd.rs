//! Two NBD clients that send anything, in any pieces. A third must be served afterwards.

use std::io::{Read, Write};
use std::net::Shutdown;

use vblk_front::{Nbd, Request};

use crate::front::{Rig, SIZE};
use crate::input::{Input, low};

const GO: u32 = 7;
const WRITE: u16 = 1;

fn string(text: &str) -> Vec<u8> {
    [&low::<u32>(text.len() as u64).to_be_bytes(), text.as_bytes()].concat()
}

fn option(code: u32, data: &[u8]) -> Vec<u8> {
    let len = low::<u32>(data.len() as u64).to_be_bytes();
    [b"IHAVEOPT", &code.to_be_bytes()[..], &len, data].concat()
}

fn request(flags: u16, command: u16, offset: u64, len: u32) -> Vec<u8> {
    let kind = [flags.to_be_bytes(), command.to_be_bytes()];
    [
        b"\x25\x60\x95\x13",
        kind.as_flattened(),
        b"a cookie",
        &offset.to_be_bytes(),
        &len.to_be_bytes(),
    ]
    .concat()
}

fn any_option(input: &mut Input) -> Vec<u8> {
    let code = low(input.mostly(&[3, 5, 6, 8, 8, 9, 10, 10]));
    let name = input.pick(&["", "web", "web", "other"]);
    let query = string(input.pick(&["base:allocation", "base:", "other:"]));
    let mut data = match code {
        1 => name.into(),
        6 | GO => [string(name), vec![0, 1, 0, input.byte() % 4]].concat(),
        9 | 10 => [string(name), vec![0, 0, 0, 1], query].concat(),
        _ => Vec::new(),
    };
    input.spoil(4, &mut data);
    option(code, &data)
}

fn any_request(input: &mut Input) -> Vec<u8> {
    let flags = low(input.mostly(&[0, 0, 0, 0, 1, 2, 4, 8]));
    let command = low(input.mostly(&[0, 1, 3, 4, 6, 7]));
    let offset = input.mostly(&[0, 4096, SIZE - 4096, SIZE]);
    let len: u32 = low(input.mostly(&[512, 4096, 4096, 68 << 10]));
    let payload = if command == WRITE { len.min(68 << 10) } else { 0 };
    [request(flags, command, offset, len), vec![7; payload as usize]].concat()
}

/// A client's flags, some options, and one that ends the handshake.
fn handshake(input: &mut Input) -> Vec<u8> {
    let mut bytes = vec![0, 0, 0, input.pick(&[3, 1])];
    if input.one_in(2) {
        let query = [string(""), vec![0, 0, 0, 1], string("base:allocation")].concat();
        bytes.extend([option(8, &[]), option(10, &query)].concat());
    }
    (0..input.below(5)).for_each(|_| bytes.extend(any_option(input)));
    bytes.extend(if input.one_in(4) { option(1, b"web") } else { option(GO, &[0; 6]) });
    bytes
}

fn check(request: &Request) {
    let Request { op, offset, len, .. } = *request;
    assert!(offset + len <= SIZE && (len <= 32 << 20 || !op.has_data()), "{request:?}");
}

/// Returns whether a request got through.
pub fn nbd(bytes: &[u8]) -> bool {
    crate::in_bounded_memory(bytes, run)
}

fn run(input: &mut Input) -> bool {
    let mut rig = Rig::new(input, check, |_, disk, port| Nbd::new(None, disk, port));
    let (mut clients, mut replies) = ([None, None], vec![0; 256 << 10]);
    while !input.is_empty() {
        let client = &mut clients[input.below(2)];
        let mut bytes = match (&mut *client, input.below(32)) {
            (None, _) | (_, 31) => {
                *client = Some(rig.connect());
                handshake(input)
            }
            (_, 0..16) => any_request(input),
            // More than a connection may have in flight.
            (_, 16) => {
                request(0, input.pick(&[0, 3, 4]), 0, input.pick(&[512, 1 << 20])).repeat(300)
            }
            (_, 17) => (0..input.below(40)).map(|_| input.byte()).collect(),
            (Some(socket), step) => {
                match step {
                    18 => drop(socket.shutdown(input.pick(&[Shutdown::Write, Shutdown::Read]))),
                    19..24 => drop(socket.read(&mut replies)),
                    _ => rig.complete_one(input),
                }
                Vec::new()
            }
        };
        let len = bytes.len().min(256);
        input.spoil(16, &mut bytes[..len]);
        let (first, rest) = bytes.split_at(input.below(len + 1));
        for piece in [first, rest] {
            // What a full or closed socket does not take is lost, which is one more kind of garbage.
            let _ = client.as_ref().unwrap().write(piece);
            rig.settle();
        }
    }
    let reached = rig.below.submitted > 0;
    drop(clients);
    rig.drain();

    let mut client = rig.connect();
    client.write_all(&[vec![0, 0, 0, 3], option(1, b""), request(0, 3, 0, 0)].concat()).unwrap();
    rig.drain();
    let len = client.read(&mut replies).unwrap();
    assert_eq!(replies[28..len], *b"\x67\x44\x66\x98\0\0\0\0a cookie");
    reached
}

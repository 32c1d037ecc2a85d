//! For each protocol, a conversation that passes through every state that a connection can be in.

#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../../tests/front/nvme_tcp/wire.rs"]
mod wire;

use self::wire::*;
use super::rig::Rig;
use crate::{Disk, FrontEnd, Nbd, NvmeTcp, Port};

pub struct Script {
    pub is_tcp: bool,
    pub open: fn(Disk, &mut dyn Port) -> Box<dyn FrontEnd>,
    /// Returns what the client heard in each exchange.
    pub converse: fn(&mut Rig) -> Vec<Vec<u8>>,
}

/// More than a socket holds, so that it takes several calls in either direction.
const LARGE: usize = 640 << 10;

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub const NBD: Script = Script {
    is_tcp: false,
    open: |disk, port| Box::new(Nbd::new(None, disk, port).unwrap()),
    converse: nbd,
};

fn nbd(rig: &mut Rig) -> Vec<Vec<u8>> {
    let be32 = |value: usize| u32::try_from(value).unwrap().to_be_bytes();
    let option =
        |code, data: &[u8]| [b"IHAVEOPT", &be32(code)[..], &be32(data.len()), data].concat();
    let request = |command: u8, offset: u64, len| {
        let (start, offset) = ([0x25, 0x60, 0x95, 0x13, 0, 0, 0, command], offset.to_be_bytes());
        [&start[..], &offset, &offset, &be32(len)].concat()
    };
    let read = |offset, len| request(0, offset, len);
    let write = |offset, seed, len| [request(1, offset, len), noise(seed, len)].concat();
    let context = [&be32(0)[..], &be32(1), &be32(15), b"base:allocation"].concat();
    let go = option(7, &[0; 6]);
    let (small, large) = (write(512, 2, 512), write(1 << 20, 3, LARGE));
    let mixed = [write(512, 4, 1024), read(4096, 512), request(7, 8192, 512), read(1 << 20, LARGE)];
    let exchanges: [(&[u8], usize); 13] = [
        (&[], 18),
        (&[&be32(3)[..], &option(8, &[]), &option(10, &context), &go[..9]].concat(), 79),
        (&go[9..], 86),
        // Cut in the middle of a header, and of a payload.
        (&[&write(512, 1, 512), &small[..10]].concat(), 16),
        (&small[10..100], 0),
        (&small[100..], 16),
        (&read(512, 512), 28 + 512),
        (&large[..LARGE / 2], 0),
        (&large[LARGE / 2..], 16),
        // This one is refused, and its data is dropped.
        (&write(1 << 30, 5, 140 << 10), 56),
        (&mixed.concat(), 16 + 28 + 512 + 32 + 28 + LARGE),
        (&request(3, 0, 0), 16),
        (&read(0, 2048), 28 + 2048),
    ];
    let client = rig.connect();
    exchanges.iter().map(|(bytes, len)| rig.exchange(client, bytes, *len)).collect()
}

pub const NVME_TCP: Script = Script {
    is_tcp: true,
    open: |disk, port| Box::new(NvmeTcp::new(Vec::new(), disk, port).unwrap()),
    converse: nvme_tcp,
};

/// One I/O queue has digests. Large transfers use another, as `wire` computes them bit by bit.
fn nvme_tcp(rig: &mut Rig) -> Vec<Vec<u8>> {
    let capsule = |command: Vec<u8>, data: &[u8]| pdu(0, CAPSULE, 0, &command, data);
    let with_digests = |command: Vec<u8>, data: &[u8]| pdu(3, CAPSULE, 0, &command, data);
    let set = |value| capsule(command(0x7f, 0, &[0, CC, value], 0), &[]);
    let small = with_digests(in_capsule(blocks(WRITE, 1, 512)), &noise(2, 512));
    // The queues are in another order than their controller needs them.
    let [io, host, bulk] = [(); 3].map(|()| rig.connect());
    let before: [(usize, &[u8], usize); 16] = [
        (host, &greeting(0, 0)[..50], 0),
        (host, &greeting(0, 0)[50..], 128),
        (host, &capsule(connect(0), &names(0xffff, NQN)), 24),
        (host, &set(ENABLED), 24),
        (host, &capsule(admin(ASYNC_EVENT, &[]).with(2, &[9]), &[]), 0),
        (host, &capsule(admin(SET_FEATURES, &[0xb, 2]), &[]), 24),
        (io, &greeting(3, 7), 128),
        (io, &with_digests(connect(1), &names(1, NQN)), 28),
        (bulk, &greeting(0, 0), 128),
        (bulk, &capsule(connect(2), &names(1, NQN)), 24),
        (io, &with_digests(in_capsule(blocks(WRITE, 1, 512)), &noise(1, 512)), 28),
        // Cut in the middle of a header, of the data, and of its digest.
        (io, &small[..30], 0),
        (io, &small[30..200], 0),
        (io, &small[200..small.len() - 2], 0),
        (io, &small[small.len() - 2..], 28),
        (io, &small.clone().with(100, &[!small[100]]), 28),
    ];
    let mut heard = Vec::from(before.map(|(queue, bytes, len)| rig.exchange(queue, bytes, len)));

    // A successor may give a command another slot, and so another tag.
    let request = rig.exchange(bulk, &capsule(blocks(WRITE, 2048, LARGE), &[]), 24);
    let piece = |at: usize, seed| {
        let rest = [&request[8..12], &le32(at), &le32(LARGE / 2), &[0; 4]].concat();
        pdu(0, H2C_DATA, 0, &rest, &noise(seed, LARGE / 2))
    };
    let after: [(usize, &[u8], usize); 9] = [
        (bulk, &piece(0, 3), 0),
        (bulk, &piece(LARGE / 2, 4), 24),
        (bulk, &capsule(blocks(READ, 2048, LARGE), &[]), 24 + LARGE + 24),
        (io, &with_digests(blocks(READ, 0, 1024), &[]), 32 + 1024 + 4 + 28),
        // A threshold under the temperature answers the request for an event.
        (host, &capsule(admin(SET_FEATURES, &[4, 200]), &[]), 48),
        (host, &capsule(admin(0xa, &[4]), &[]), 24),
        (host, &capsule(identify(), &[]), 24 + 4096 + 24),
        (host, &set(ENABLED | 1 << 14), 24),
        (host, &capsule(command(0x7f, 4, &[0, CSTS], 0), &[]), 24),
    ];
    heard.extend(after.map(|(queue, bytes, len)| rig.exchange(queue, bytes, len)));
    heard
}

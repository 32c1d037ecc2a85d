//! A function and a driver that write anything to their rings, under a router with clients.
//!
//! No file may see a request beyond the function's rights, a detached function must be fenced, and
//! each request must be answered exactly once.

use std::io;
use std::ops::Range;

use vblk_os::{Slice, Words};
use vblk_ring::{CHANNEL_BYTES, Channel, Entry, Op, Side, ToDriver, ToFunction, ToRouter};
use vblk_router::{Attachment, Client, Edge, Event, Files, POOL_BYTES, Router, Submission};
use zerocopy::{IntoBytes, transmute};

use crate::input::{Input, low};
use crate::memory;

const SIZE: u64 = 1 << 20;
const PLACES: [u64; 6] = [0, 0, 512, 4096, 256 << 10, SIZE];
const LENGTHS: [u64; 5] = [512, 512, 4096, 256 << 10, SIZE];
// The nodes. The function sits on the other three.
const READ_ONLY: usize = 0;
const WRITABLE: usize = 1;
const DRIVER: usize = 2;
const FUNCTION: usize = 3;

/// The tokens of the requests that the files have not finished.
struct Pending(Vec<u32>);

impl Files for Pending {
    fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        let allowed = file as usize == WRITABLE || op == Op::Read;
        let aligned = (range.start | range.end).is_multiple_of(512);
        assert!(allowed && aligned && range.end <= SIZE, "{op:?} of {range:?} in file {file}");
        let len: u64 = data.map(|slice| slice.len() as u64).sum();
        assert_eq!(len, if op.has_data() { range.end - range.start } else { 0 });
        self.0.push(token);
        None
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, range: Range<u64>) -> Option<Range<u64>> {
        Some(range.start..range.end.min(4096)).filter(|hole| !hole.is_empty())
    }
}

struct Peer {
    ring: Slice,
    channel: Channel<Words>,
    /// Of the requests that it has been given.
    tags: Vec<u32>,
}

impl Peer {
    fn new() -> Self {
        let ring = memory(CHANNEL_BYTES);
        let channel = Channel::new(ring.clone().into_words(), Side::Function).unwrap();
        Self { ring, channel, tags: Vec::new() }
    }

    fn listen(&mut self) {
        while let Ok(Some(entry)) = self.channel.pop() {
            match (ToFunction::decode(entry), ToDriver::decode(entry)) {
                (Ok(ToFunction::Call(call)), _) => self.tags.push(call.tag),
                // The ticket of a route is its tag.
                (Ok(ToFunction::Routed { ticket, .. }), _) => self.tags.push(ticket),
                (_, Ok(ToDriver::Command { tag, .. })) => self.tags.push(tag),
                _ => {}
            }
        }
    }

    /// An entry that is laid out by hand, and is mostly well-formed.
    fn entry(&mut self, kinds: &[u8], input: &mut Input) -> Entry {
        let kind = input.pick(kinds);
        let tag = match kind {
            16 | 17 if !self.tags.is_empty() => self.tags.swap_remove(input.below(self.tags.len())),
            16 | 17 if !input.one_in(8) => return ToRouter::Room.encode(),
            _ => input.byte().into(),
        };
        let code = input.byte() % if kind == 16 { 7 } else { 9 };
        let head = [kind, code, input.byte(), input.pick(&[1, 1, 1, 2, 2, 3, 4, 0])];
        let children = input.bytes::<4>().map(|child| child % 5);
        let mut entry = [0; 8];
        entry[0] = transmute!([head, tag.to_ne_bytes()]);
        entry[1] = transmute!([children, [0; 4]]);
        entry[2] = if kind == 17 { tag.into() } else { input.mostly(&PLACES) };
        entry[3] = input.mostly(&LENGTHS);
        entry[4..].fill_with(|| input.pick(&PLACES));
        input.spoil(8, entry.as_mut_bytes());
        entry
    }
}

fn edge(node: usize) -> Edge {
    Edge { node, export: 0, size: SIZE, block_size: 512, writable: node != READ_ONLY }
}

fn attach(router: &mut Router<Pending>, node: usize, transforms: bool) -> Peer {
    let (peer, lower) = (Peer::new(), memory(POOL_BYTES));
    let ring = peer.ring.clone();
    if node == DRIVER {
        router.attach_driver(node, ring, lower, true).unwrap();
        router.serve(node, 0);
        return peer;
    }
    let (own, upper) = (memory(2 << 20), transforms.then(|| memory(POOL_BYTES)));
    let children = vec![Some(edge(READ_ONLY)), Some(edge(WRITABLE)), Some(edge(DRIVER)), None];
    router
        .attach(node, Attachment { ring, own, upper, lower, sums: None, children, exports: 1 })
        .unwrap();
    router.serve(node, if transforms { 0 } else { 64 << 10 });
    peer
}

fn check_round_trip(entry: Entry) {
    if let Ok(message) = ToRouter::decode(entry) {
        assert_eq!(ToRouter::decode(message.encode()), Ok(message));
    }
    if let Ok(message) = ToFunction::decode(entry) {
        assert_eq!(ToFunction::decode(message.encode()), Ok(message));
    }
    if let Ok(message) = ToDriver::decode(entry) {
        assert_eq!(ToDriver::decode(message.encode()), Ok(message));
    }
}

/// Returns whether a request was answered before the peers were given up.
pub fn ring(bytes: &[u8]) -> bool {
    crate::in_bounded_memory(bytes, run)
}

fn run(input: &mut Input) -> bool {
    use Op::*;
    let (mut router, guest) = (Router::new(Pending(Vec::new())), memory(256 << 10));
    router.add_file(READ_ONLY, 0, 1, memory(POOL_BYTES));
    router.add_file(WRITABLE, 1, 1, memory(POOL_BYTES));
    let transforms = input.one_in(3);
    let mut peers = [DRIVER, FUNCTION].map(|node| attach(&mut router, node, transforms));
    let mut submitted = 0;
    while !input.is_empty() {
        let node = input.pick(&[FUNCTION, FUNCTION, FUNCTION, DRIVER]);
        let peer = &mut peers[node - DRIVER];
        match input.below(32) {
            0..7 => {
                let op = input.pick(&[Read, Write, Flush, Discard, Zero, Unmap, Holes, IsZero]);
                let (offset, len) = (input.pick(&PLACES), input.pick(&LENGTHS[..4]));
                let mut data = Vec::from_iter(op.has_data().then(|| guest.slice(0, low(len))));
                let (client, write_through) = (Client { id: 0, token: submitted }, input.one_in(4));
                let request = Submission { client, op, offset, len, write_through, volatile: true };
                router.submit(&edge(node), request, &mut data);
                submitted += 1;
            }
            7..22 => {
                let kinds: &[u8] = if node == DRIVER { &[16] } else { &[16, 17, 17, 18, 19, 20] };
                let entry = peer.entry(kinds, input);
                check_round_trip(entry);
                for _ in 0..if input.one_in(32) { 300 } else { 1 } {
                    let _ = peer.channel.push(&entry);
                }
            }
            22..28 if !router.files.0.is_empty() => {
                let token = router.files.0.swap_remove(input.below(router.files.0.len()));
                let error = input.pick(&[io::ErrorKind::Other, io::ErrorKind::StorageFull]);
                router
                    .file_finished(token, if input.one_in(8) { Err(error.into()) } else { Ok(()) });
            }
            28 | 29 => check_round_trip(peer.entry(&[1, 2, 3, 32, 33], input)),
            30 => {
                // The greeting, an index or the flag, of either side.
                let word = input.pick(&[0, CHANNEL_BYTES / 16]) + input.pick(&[0, 8, 9, 16]);
                peer.ring.store(8 * word, &input.number());
            }

            _ => {}
        }
        let _ = peer.channel.publish();
        while router.poll() {}
        router.publish(|_| ());
        if !input.one_in(8) {
            peers.iter_mut().for_each(Peer::listen);
        }
        for event in std::mem::take(&mut router.events) {
            if let Event::Fenced { node } | Event::Misbehaved { node: node @ DRIVER, .. } = event {
                peers[node - DRIVER] = attach(&mut router, node, transforms);
            }
        }
    }
    let answered = router.completions.iter().any(|it| it.status == vblk_ring::Status::Ok);
    for node in [DRIVER, FUNCTION] {
        router.detach(node, true);
        router.fail(node);
    }
    while let Some(token) = router.files.0.pop() {
        router.file_finished(token, Ok(()));
    }
    assert!(router.events.contains(&Event::Fenced { node: FUNCTION }), "it is never fenced");
    let mut tokens: Vec<_> = router.completions.iter().map(|it| it.client.token).collect();
    tokens.sort_unstable();
    assert!(tokens.iter().copied().eq(0..submitted), "{tokens:?} of {submitted} were answered");
    answered
}

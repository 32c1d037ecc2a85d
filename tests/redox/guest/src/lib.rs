//! What the Redox tests share with those on Linux: their config, their data, and a load by ring.

use std::ops::Range;

use fastrand::Rng;
use vblk_vdisk::{Client, Op, Request, Status};

pub const MIB: usize = 1 << 20;

/// The tests in the machine print this, and then read a phase's name from the console.
pub const WHICH_PHASE: &str = "Which phase?";
/// Where the machine reaches an NBD server.
pub const NBD_SERVER: &str = "10.0.2.100:10809";

/// The test's stack, from the mirror `safe` up. `fs` is for RedoxFS.
pub const STACK: &str = r#"
snap.pool = { on = "safe", volumes = { fs = "40M", plain = "8M", ring = "8M" } }
crypt.fs-key = { on = "pool/fs", key_file = "luks.key" }
crypt.plain-key = { on = "pool/plain", key_file = "test.key", format = "plain" }
crypt.ring-key = { on = "pool/ring", key_file = "test.key", format = "plain", allow_discards = true }
disk.fs = { on = "fs-key", nbd = "fs.nbd" }
disk.plain = { on = "plain-key", nbd = "plain.nbd" }
disk.ring = { on = "ring-key", nbd = "ring.nbd" }
"#;

/// A disk on the snapshot that the first boot takes.
pub const SNAPSHOT: &str = r#"
crypt.then-key = { on = "pool/fs@then", key_file = "luks.key" }
disk.then = { on = "then-key", nbd = "then.nbd" }
"#;

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

const DEPTH: usize = 32;
const LANE: usize = 128 << 10;

/// Keeps a random request in flight in each of 32 lanes of the disk for as long as `go_on` says,
/// and checks every read. Returns what the start of the disk then holds.
pub fn ring_load(client: &mut Client, seed: u64, mut go_on: impl FnMut() -> bool) -> Vec<u8> {
    let (mut rng, mut model) = (Rng::with_seed(seed), noise(seed, DEPTH * LANE));
    let block = client.geometry().block_size as usize;
    // The pool is laid out like the disk.
    let submit = |client: &mut Client, lane: usize, op, range: &Range<usize>| {
        let (tag, offset, len) = (lane.try_into().unwrap(), range.start as u64, range.len() as u64);
        client.submit(Request { tag, op, offset, len, buffer: range.start }).unwrap();
    };
    client.pool().write(0, &model);
    let mut lanes: Vec<_> =
        (0..DEPTH).map(|lane| (Op::Write, lane * LANE..(lane + 1) * LANE)).collect();
    lanes.iter().enumerate().for_each(|(lane, (op, range))| submit(client, lane, *op, range));
    let mut done = Vec::new();
    while client.wait(|tag, status| done.push((tag as usize, status))).unwrap() > 0 {
        for (lane, status) in done.drain(..) {
            let (op, range) = lanes[lane].clone();
            assert_eq!(status, Status::Ok, "{op:?} of {range:?}");
            if op == Op::Read {
                let mut got = vec![0; range.len()];
                client.pool().read(range.start, &mut got);
                assert!(got == model[range.clone()], "wrong bytes in {range:?}");
            }
            if !go_on() {
                continue;
            }
            let len = block * rng.usize(1..=LANE / 8 / block);
            let start = lane * LANE + block * rng.usize(..=(LANE - len) / block);
            let op = [Op::Flush, Op::Zero, Op::Unmap, Op::Write, Op::Read][match rng.u8(..100) {
                special @ ..3 => special.into(),
                ..50 => 3,
                _ => 4,
            }];
            match op {
                Op::Write => rng.fill(&mut model[start..][..len]),
                Op::Zero | Op::Unmap => model[start..][..len].fill(0),
                _ => {}
            }
            client
                .pool()
                .write(start, if op == Op::Write { &model[start..][..len] } else { &[0xa5; 64] });
            lanes[lane] = (op, start..start + len);
            submit(client, lane, op, &lanes[lane].1);
        }
    }
    model
}

//! Killing each process under verifying loads, one by ring and one by plain calls.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use fastrand::Rng;
use serde_json::json;
use vblk_redox_guest::{noise, ring_load};
use vblk_vdisk::{Client, Request};

use crate::system::*;

/// Not a multiple of the block size, so that neighbours share a block.
const LANE: usize = 200_001;

fn plain_load(disk: &File, lane: usize, mut go_on: impl FnMut() -> bool) {
    let (mut rng, mut model) = (Rng::with_seed(lane as u64), noise(lane as u64, LANE));
    let at = |offset| (lane * LANE + offset) as u64;
    let check = |model: &[u8], start, len| {
        let mut got = vec![0; len];
        disk.read_exact_at(&mut got, at(start)).unwrap();
        assert!(got == model[start..][..len], "wrong bytes at {}", at(start));
    };
    disk.write_all_at(&model, at(0)).unwrap();
    while go_on() {
        let len = rng.usize(1..9000);
        let start = [0, LANE - len, rng.usize(..LANE - len)][rng.usize(..3)];
        check(&model, start, len);
        rng.fill(&mut model[start..][..len]);
        disk.write_all_at(&model[start..][..len], at(start)).unwrap();
    }
    check(&model, 0, LANE);
}

pub fn run() {
    let (stop, counts) = (AtomicBool::new(false), [(); 3].map(|()| AtomicU64::new(0)));
    let go_on = |load: usize| (counts[load].fetch_add(1, Relaxed), !stop.load(Relaxed)).1;
    let advance = || {
        let goals = counts.each_ref().map(|count| count.load(Relaxed) + 20);
        wait_for("the loads", || {
            counts.iter().zip(goals).all(|(it, goal)| it.load(Relaxed) >= goal).then_some(())
        });
    };
    let [plain, other] =
        ["plain", "other"].map(|it| open_to_write(&format!("/scheme/vdisk/{it}")).unwrap());
    let open_ring = || Client::open("/scheme/vdisk/ring".as_ref());
    let model = thread::scope(|scope| {
        let by_ring = scope.spawn(|| ring_load(&mut open_ring().unwrap(), 1, || go_on(0)));
        for (disk, load, lane) in [(&plain, 1, 0), (&plain, 1, 1), (&plain, 1, 2), (&other, 2, 0)] {
            scope.spawn(move || plain_load(disk, lane, || go_on(load)));
        }
        let victims = [
            ("", "ring-key"),
            ("", "plain-key"),
            ("", "pool"),
            ("", "safe"),
            ("", "c"),
            (A, "nvmed"),
            (B, "nvmed"),
            (A, "router"),
        ];
        for (round, (of, name)) in victims.into_iter().cycle().take(2 * victims.len()).enumerate() {
            advance();
            // After a snapshot every write allocates again, so snap too dies with work in hand.
            call("snap.create", json!({"snapshots": [format!("pool/ring@{round}")]}));
            kill(of, name);
        }
        advance();
        stop.store(true, Relaxed);
        by_ring.join().unwrap()
    });
    wait_for("the mirror", || node("", "safe").filter(|it| it["state"] == "ok"));
    show("vblk status");
    let [by_ring, plain_calls, other_calls] = counts.map(AtomicU64::into_inner);
    ok(&format!(
        "crypt, snap, mirror, remote, nvmed and a drive's router are each killed twice: \
         no error in {by_ring} requests by ring and {} plain writes",
        plain_calls + other_calls
    ));

    let mut client = open_ring().unwrap();
    kill("", "router");
    client.submit(Request::flush(0)).unwrap();
    assert_eq!(client.wait(|_, _| ()).unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert!(plain.read_at(&mut [0], 0).is_err());
    drop(client);
    assert!(wait_for("the disk", || fs::read("/scheme/vdisk/ring").ok()).starts_with(&model));
    // Once a process has had a dead scheme's handle, the programs that it starts crash.
    call("down", json!({}));
    assert!(
        fs::read(format!("{A}/1")).unwrap()[1 << 20..]
            == fs::read(format!("{B}/1")).unwrap()[1 << 20..]
    );
    ok("after the router's death clients open the disk again, and the legs are identical");
}

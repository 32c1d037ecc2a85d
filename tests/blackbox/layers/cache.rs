//! A cache serves from memory what its child holds, and nothing else.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use vblk_testkit::{KIB, MIB, Stack, assert_same, noise, wait_until};

use super::CACHE;
use crate::reload::{load, reload};
use crate::{FILLED, SNAP, assert_filled, fill, small, started};

/// Changes the file behind the cache's back, which tells a hit from a miss.
fn overwrite_the_file(stack: &Stack, seed: u64) {
    stack.write_at("a.img", 0, &noise(seed, FILLED));
}

#[test]
fn it_writes_through_and_serves_what_was_written_or_read() {
    let stack = started(small(&[CACHE]));
    fill(&stack, 1);
    assert_same(&stack.read_at("a.img", 0, FILLED), &noise(1, FILLED), "the file");
    overwrite_the_file(&stack, 2);
    assert_filled(&stack, 1);
    stack.kill("hot");
    assert_filled(&stack, 2);
    overwrite_the_file(&stack, 3);
    // Zeroing more than it holds pushes nothing out, and reading that much does.
    stack.nbd("web.nbd").zero(FILLED, 16 * MIB, true).unwrap();
    assert_filled(&stack, 2);
    stack.nbd("web.nbd").read(FILLED, 16 * MIB).unwrap();
    assert_filled(&stack, 3);
}

#[test]
fn no_change_leaves_stale_data() {
    let stack = started(small(&[CACHE]));
    let mut client = stack.nbd("web.nbd");
    for change in 0..4 {
        fill(&stack, change);
        let (offset, len) = (3584, 300 * KIB + 1024);
        match change {
            0 => client.trim(offset, len),
            1 | 2 => client.zero(offset, len, change == 1),
            _ => client.write(offset, &noise(9, len)),
        }
        .unwrap();
        let file = stack.read_at("a.img", 0, MIB);
        assert!(file != noise(change, FILLED)[..MIB], "nothing has changed");
        // By the sector, as a larger read goes below if any of it is missing.
        for (at, sector) in (0..).step_by(512).zip(file.chunks(512)) {
            assert_same(&client.read(at, 512).unwrap(), sector, "a sector");
        }
    }
}

#[test]
fn what_a_failed_child_may_have_lost_is_not_served() {
    let stack = started(small(&[CACHE]));
    fill(&stack, 1);
    stack.open("a.img").set_len(0).unwrap();
    let mut client = stack.nbd("web.nbd");
    assert!(client.flush().is_err() && client.read(0, 512).is_err());
}

#[test]
fn a_rollback_below_empties_it() {
    let stack = started(small(&[SNAP, CACHE, "cache.hot.on = 'pool/web'"]));
    fill(&stack, 1);
    stack.run("snap create pool/web@past").ok();
    fill(&stack, 2);
    wait_until("the client to leave", || stack.run("snap rollback pool/web@past").code == Some(0));
    assert_filled(&stack, 1);
}

#[test]
fn its_size_changes_under_load_and_bounds_its_memory() {
    let stack = started(small(&[CACHE, "file.a.size = '128M'"]));
    let resident_kib = || stack.proc("hot").bytes("status", "RssAnon") / KIB;
    let load = load(&stack);
    for size in ["1G", "1M", "16M"] {
        let changes = reload(&stack, &format!("cache.hot.size = '{size}'"));
        assert_eq!(changes["changed"], json!(["hot"]));
        load.advance(200);
    }
    load.finish();
    stack.nbd("web.nbd").read_all().unwrap();
    assert!((16 * KIB..24 * KIB).contains(&resident_kib()), "{}", resident_kib());
    assert_eq!(stack.restarts("hot"), 0);
}

#[test]
fn status_shows_its_hit_rate_and_then_it_sleeps() {
    let stack = started(small(&[CACHE]));
    let (mut client, process) = (stack.nbd("web.nbd"), stack.proc("hot"));
    (0..4).for_each(|_| drop(client.read(0, 4 * KIB).unwrap()));
    wait_until("the hit rate", || stack.node("hot")["detail"] == "75% hits in 4 reads");
    assert!(stack.run("status").ok().contains("75% hits"));
    wait_until("it to sleep for longer than its timer", || {
        let before = process.activity();
        sleep(Duration::from_millis(1500));
        process.activity() == before
    });
}

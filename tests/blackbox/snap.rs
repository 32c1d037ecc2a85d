//! The thin pool as users meet it: the keys of `[snap]`, `snap create` and `snap list`.

use std::io::ErrorKind::StorageFull;
use std::thread;

use serde_json::Value;
use vblk_testkit::{KIB, Load, MIB, Stack, assert_same, assert_says, noise};

use crate::{FILLED, SNAP, assert_filled, fill, plain_stack, small, started, unaligned, used};

/// The only pool in `snap list --json`.
pub fn pool(stack: &Stack) -> Value {
    serde_json::from_str::<Value>(&stack.run("snap list --json").ok()).unwrap()[0].take()
}

fn names(stack: &Stack) -> Vec<Value> {
    pool(stack)["volumes"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect()
}

#[test]
fn cluster_size_is_the_unit_of_allocation_and_is_fixed_by_the_header() {
    for size in [4 * KIB, MIB] {
        let keys = format!("snap.pool.cluster_size = {size}\nfile.a.size = '64M'");
        let mut stack = started(small(&[SNAP, &keys]));
        stack.nbd("web.nbd").write(9 * MIB + 512, &[1; 512]).unwrap();
        assert_eq!(pool(&stack)["volumes"][0]["mapped"], size);

        let load = Load::start(stack.vhost("web.vhost"), 1, 16, 4 * MIB);
        load.advance(500);
        stack.run("snap create pool/web@midway").ok();
        load.advance(500);
        let (_, model) = load.finish();
        stack.down();

        stack.set("snap.pool.cluster_size = '64K'");
        stack.refuses("up", 1, &[r#"snap "pool""#, "cluster_size", &format!("made with {size}")]);
        stack.unset("snap.pool.cluster_size");
        stack.up();
        model.verify(&stack.vhost("web.vhost").read(0, model.span()).unwrap());
    }
}

/// A volume on a pool that cannot hold 8 MiB.
fn tight(keys: &str) -> Stack {
    started(small(&[SNAP, "file.a.size = '8M'", keys]))
}

fn assert_full_but_readable(stack: &Stack, data: &[u8]) {
    stack.wait_for_state("pool", "full");
    assert_says(&stack.run("status").ok(), &["pool pool is full"]);
    assert_same(&stack.vhost("web.vhost").read(0, MIB).unwrap(), &data[..MIB], "the full pool");
}

#[test]
fn by_default_a_write_to_a_full_pool_waits_for_a_discard() {
    let (stack, data) = (tight(""), noise(1, 8 * MIB));
    let (mut nbd, pieces) = (stack.nbd("web.nbd"), data.clone());
    let writer = thread::spawn(move || {
        (0..).zip(pieces.chunks(MIB)).try_for_each(|(index, piece)| nbd.write(index * MIB, piece))
    });
    assert_full_but_readable(&stack, &data);
    assert!(!writer.is_finished());

    let mut other = stack.nbd("web.nbd");
    other.trim(0, 4 * MIB).unwrap();
    writer.join().unwrap().unwrap();
    assert_same(&other.read(4 * MIB, 4 * MIB).unwrap(), &data[4 * MIB..], "what had to wait");
    stack.wait_for_state("pool", "ok");
}

#[test]
fn with_when_full_fail_only_writes_that_need_space_fail() {
    let (stack, data) = (tight("snap.pool.when_full = 'fail'"), noise(1, 8 * MIB));
    let mut nbd = stack.nbd("web.nbd");
    let filled = (0..).zip(data.chunks(MIB)).try_for_each(|(at, piece)| nbd.write(at * MIB, piece));
    assert_eq!(filled.unwrap_err().kind(), StorageFull);
    assert_full_but_readable(&stack, &data);
    fill(&stack, 2);
    nbd.flush().unwrap();

    nbd.trim(FILLED, 2 * MIB).unwrap();
    nbd.write(12 * MIB, &data[..MIB]).unwrap();
    assert_filled(&stack, 2);
    stack.wait_for_state("pool", "ok");
}

#[test]
fn a_stack_whose_write_waits_for_space_still_goes_down() {
    let mut stack = tight("");
    let mut nbd = stack.nbd("web.nbd");
    let writer = thread::spawn(move || nbd.write(0, &noise(1, 8 * MIB)));
    stack.wait_for_state("pool", "full");
    stack.down();
    writer.join().unwrap().unwrap_err();
}

#[test]
fn a_volume_grows_at_a_restart_and_never_shrinks() {
    let mut stack = used(small(&[SNAP]));
    // Large enough to need a deeper map.
    stack.set("snap.pool.volumes.web = '1T'");
    stack.up();
    let last = (1 << 40) - 512;
    assert_eq!(stack.nbd("web.nbd").read(last, 512).unwrap(), [0; 512]);
    stack.nbd("web.nbd").write(last, &[1; 512]).unwrap();

    stack.set("snap.pool.volumes.web = '1M'");
    stack.restart();
    assert_eq!(stack.nbd("web.nbd").read(last, 512).unwrap(), [1; 512]);
    assert_filled(&stack, 1);
}

#[test]
fn snap_create_takes_all_of_its_snapshots_or_none() {
    let mut stack = started(small(&[SNAP, "snap.pool.volumes.logs = '1M'"]));
    assert_says(
        &stack.run("snap create pool/web@one pool/logs@one").ok(),
        &["web@one", "logs@one"],
    );
    for (second, code, cause) in [
        ("pool/web@one", 1, "web@one exists already"),
        ("pool/logs@two", 1, "logs@two exists already"),
        ("pool/nothing@two", 1, "no volume nothing"),
        ("lake/web@two", 2, "no [snap.lake]"),
        ("pool/web", 2, "not POOL/VOLUME@NAME"),
        ("pool/web@a.b", 2, "web@a.b"),
    ] {
        stack.refuses(&format!("snap create pool/logs@two {second}"), code, &[cause]);
    }
    stack.restart();
    assert_eq!(names(&stack), ["pool/logs", "pool/logs@one", "pool/web", "pool/web@one"]);
}

#[test]
fn snap_list_shows_sizes_and_a_snapshot_copies_nothing() {
    let stack = started(small(&[SNAP]));
    fill(&stack, 1);
    stack.run("snap create pool/web@monday").ok();
    let listing = pool(&stack);
    let used = usize::try_from(listing["used"].as_u64().unwrap()).unwrap();
    assert!((FILLED..FILLED + MIB).contains(&used), "{listing}");
    let snapshot = &listing["volumes"][1];
    assert!(snapshot["size"] == 16 * MIB && snapshot["mapped"] == FILLED, "{listing}");
    assert!(snapshot["created"].is_u64() && listing["volumes"][0]["created"].is_null());

    let text = unaligned(&stack.run("snap list pool").ok());
    assert_says(&text, &["pool/web 16 MiB 2 MiB pool/web@monday 16 MiB 2 MiB 20"]);
    assert_says(&stack.run("snap list lake").fails(2), &["no [snap.lake]"]);
}

#[test]
fn a_served_snapshot_keeps_its_content_while_the_volume_changes() {
    let mut stack = started(plain_stack());
    fill(&stack, 1);
    stack.run("snap create pool/web@then").ok();
    stack.set("crypt.then = { on = 'pool/web@then', key_file = 'web.key', format = 'plain' }");
    // Without `read_only`: that follows from the snapshot.
    stack.set("disk.past = { on = 'then', nbd = 'past.nbd' }");
    stack.restart();

    let mut past = stack.nbd("past.nbd");
    assert!(past.is_read_only() && past.write(0, &[1; 512]).is_err());
    let load = Load::start(stack.vhost("web.vhost"), 2, 16, 2 * FILLED);
    for _ in 0..10 {
        load.advance(100);
        assert_same(&past.read(0, FILLED).unwrap(), &noise(1, FILLED), "the snapshot");
    }
    load.finish().0.discard(0, FILLED).unwrap();
    assert_same(&past.read(0, FILLED).unwrap(), &noise(1, FILLED), "the snapshot");
}

#[test]
fn a_disk_on_a_snapshot_that_was_never_taken_is_refused() {
    let stack = used(small(&[SNAP]));
    stack.set("disk.web.on = 'pool/web@never'");
    stack.refuses("up", 1, &[r#"disk "web""#, "no snapshot web@never"]);
}

//! The thin pool as users meet it: the keys of `[snap]`, `snap create` and `snap list`.

use std::io::ErrorKind::StorageFull;
use std::thread;

use serde_json::Value;
use vblk_testkit::{KIB, Load, MIB, Op, Signal, Stack, assert_same, assert_says, noise};

use crate::{FILLED, SNAP, assert_filled, fill, plain_stack, small, started, unaligned, used};

/// The only pool in `snap list --json`.
pub fn pool(stack: &Stack) -> Value {
    serde_json::from_str::<Value>(&stack.run("snap list --json").ok()).unwrap()[0].take()
}

pub fn names(stack: &Stack) -> Vec<Value> {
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
        stack.refuses(
            "up",
            1,
            &[r#"snap "pool""#, "cluster_size", &format!("made with {}K", size / KIB)],
        );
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
    assert_says(&stack.run("status").ok(), &[r#"pool "pool" is full"#]);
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
fn a_waiting_write_holds_up_neither_a_restart_above_it_nor_the_next_client() {
    let mut stack = small(&[SNAP, "file.a.size = '8M'", "disk.web.on = 'secret'"]);
    stack.set("crypt.secret = { on = 'pool/web', key_file = 'web.key', format = 'plain' }");
    stack.write("web.key", noise(9, 64));
    stack.up();
    fill(&stack, 1);
    let mut vhost = stack.vhost("web.vhost");
    (2..16).for_each(|slot| vhost.submit(slot, Op::Write(slot * MIB, MIB)));
    vhost.complete(&mut Vec::new());
    let mut nbd = stack.nbd("web.nbd");
    stack.wait_for_state("pool", "full");
    let header = [&0x2560_9513_0000_0001u64.to_be_bytes()[..], &[0; 8], &(15 * MIB).to_be_bytes()];
    nbd.send_raw(&[&header.concat()[..], &512u32.to_be_bytes(), &[1; 512]].concat()).unwrap();

    stack.kill("secret");
    assert_filled(&stack, 1);
    drop((vhost, nbd));
    assert_filled(&stack, 1);
    assert_same(&stack.vhost("web.vhost").read(0, FILLED).unwrap(), &noise(1, FILLED), "the disk");
    stack.down();
}

/// Where the blocks with this magic are in the pool's file.
pub fn blocks(stack: &Stack, magic: &[u8]) -> Vec<usize> {
    let image = stack.read("a.img");
    (0..image.len()).step_by(4 * KIB).filter(|at| image[*at..].starts_with(magic)).collect()
}

#[test]
fn a_bad_block_amid_the_committed_log_is_refused_and_not_skipped() {
    let mut stack = started(small(&[SNAP]));
    fill(&stack, 1);
    stack.nbd("web.nbd").write(8 * MIB, &[1; 512]).unwrap();
    stack.nbd("web.nbd").flush().unwrap();
    drop(stack.stop(Signal::KILL));
    stack.write_at("a.img", blocks(&stack, b"vblkplog")[0] + 100, b"rot");
    stack.refuses("up", 1, &["its log cannot be replayed", "damaged"]);
}

#[test]
fn a_damaged_map_fails_its_own_volume_and_no_other() {
    let mut stack = used(small(&[SNAP]));
    // The directory's nodes begin with a name.
    let map = |at: &usize| stack.read_at("a.img", at + 64, 3) != b"web";
    let node = blocks(&stack, b"vblknode").into_iter().find(map).unwrap();
    let sound = stack.read_at("a.img", node + 100, 3);
    stack.write_at("a.img", node + 100, b"rot");
    stack.set("snap.pool.volumes.logs = '1M'\ndisk.logs = { on = 'pool/logs', nbd = 'logs.nbd' }");
    stack.up();
    stack.nbd("web.nbd").read(0, 512).unwrap_err();
    stack.wait_for_state("pool", "degraded");
    let mut logs = stack.nbd("logs.nbd");
    logs.write(0, &noise(3, MIB)).unwrap();
    assert_same(&logs.read_all().unwrap(), &noise(3, MIB), "the other volume");

    // The damage is remembered until a check finds none.
    drop(logs);
    stack.restart();
    assert_says(&stack.run("status --check").fails(1), &["pool is degraded"]);
    stack.down();
    stack.write_at("a.img", node + 100, &sound);
    stack.run("snap check pool").ok();
    stack.up();
    stack.run("status --check").ok();
}

#[test]
fn the_deepest_map_outgrows_the_cache_and_survives_a_snapshot_and_a_kill() {
    let keys = "file.a.size = '1G'\nsnap.pool.cluster_size = '4K'\nsnap.pool.volumes.web = '1P'";
    let mut stack = started(small(&[SNAP, keys]));
    // Each of these takes up to three nodes of its own.
    let mut rng = fastrand::Rng::with_seed(1);
    let places: Vec<_> = (0..7000).map(|_| rng.usize(..1 << 41) * 512).collect();
    let sector = |round: usize, at: usize| noise((at + round) as u64, 512);
    let mut nbd = stack.nbd("web.nbd");
    places.iter().for_each(|&at| nbd.write(at, &sector(0, at)).unwrap());
    stack.run("snap create pool/web@then").ok();
    places[..1000].iter().for_each(|&at| nbd.write(at, &sector(1, at)).unwrap());

    drop(stack.stop(Signal::KILL));
    stack.set("disk.past = { on = 'pool/web@then', nbd = 'past.nbd' }");
    stack.up();
    let (mut now, mut past) = (stack.nbd("web.nbd"), stack.nbd("past.nbd"));
    for (index, &at) in places.iter().enumerate() {
        assert!(now.read(at, 512).unwrap() == sector((index < 1000).into(), at), "at {at}");
        assert!(past.read(at, 512).unwrap() == sector(0, at), "at {at} of the snapshot");
    }
}

#[test]
fn a_stale_header_copy_is_replaced_before_the_other_is_relied_on() {
    let mut stack = used(small(&[SNAP]));
    let stale = stack.read_at("a.img", 0, 4096);
    stack.up();
    fill(&stack, 2);
    stack.run("snap create pool/web@later").ok();
    stack.down();
    stack.write_at("a.img", 0, &stale);
    stack.up();
    stack.down();
    stack.write_at("a.img", 4096, &[0xff; 512]);
    assert_eq!(names(&started(stack)), ["pool/web", "pool/web@later"]);
}

#[test]
fn a_pool_with_a_stale_header_copy_opens_on_a_full_one() {
    let mut stack = small(&[SNAP, "file.a.size = '8M'\nsnap.pool.when_full = 'fail'"]);
    stack.set("snap.top = { on = 'pool/web', volumes.web = '4M' }\ndisk.web.on = 'top/web'");
    stack.set("disk.raw = { on = 'pool/web', nbd = 'raw.nbd', read_only = true }");
    stack.up();
    let old_header = stack.nbd("raw.nbd").read(0, 4096).unwrap();
    fill(&stack, 1);
    stack.down();

    let config = stack.read("vblk.toml");
    stack.configure("file.a.path = 'a.img'\nsnap.pool = { on = 'a', when_full = 'fail' }");
    stack.set("disk.raw = { on = 'pool/web', nbd = 'raw.nbd' }");
    stack.up();
    stack.nbd("raw.nbd").write(0, &old_header).unwrap();
    stack.run("snap create pool/web@shared").ok();
    stack.nbd("raw.nbd").write(8 * MIB, &noise(2, 8 * MIB)).unwrap_err();
    stack.down();
    stack.write("vblk.toml", config);
    assert_filled(&started(stack), 1);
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
    assert_says(&text, &["pool/web 16 MiB 2 MiB 0 B pool/web@monday 16 MiB 2 MiB 0 B 20"]);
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

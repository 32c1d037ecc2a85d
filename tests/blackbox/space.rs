//! A pool's space: the figures, the warnings, growth, and the holes in the files below.

use std::os::unix::fs::MetadataExt;

use vblk_testkit::{KIB, Load, MIB, Stack, assert_same, assert_says, noise, wait_until};

use crate::check::assert_sound;
use crate::clone::{BUSY, load};
use crate::delete::used;
use crate::snap::pool;
use crate::{MIRROR, SNAP, assert_legs_identical, fill, small, started};

fn allocated(stack: &Stack, file: &str) -> usize {
    usize::try_from(stack.path(file).metadata().unwrap().blocks()).unwrap() * 512
}

#[test]
fn freed_space_is_punched_out_of_both_legs_beside_a_load() {
    let mut stack = small(&[MIRROR, SNAP, BUSY, "snap.pool.on = 'safe'\nfile.b.size = '128M'"]);
    stack.set("snap.pool.volumes.web = '32M'");
    stack.up();
    let (mut nbd, kept) = (stack.nbd("web.nbd"), noise(2, 32 * MIB));
    nbd.write(0, &noise(1, 32 * MIB)).unwrap();
    stack.run("snap create pool/web@old").ok();
    nbd.write(0, &kept).unwrap();
    assert!(allocated(&stack, "a.img") >= 64 * MIB);

    let load = load(&stack, "busy.vhost");
    // The load holds up to 8 MiB, and what it has released and is still to be punched.
    let shrink_to = |data: usize| {
        let has_shrunk = |leg| allocated(&stack, leg) < data + 12 * MIB;
        wait_until("the files to shrink", || has_shrunk("a.img") && has_shrunk("b.img"));
    };
    stack.run("snap delete pool/web@old").ok();
    shrink_to(32 * MIB);
    nbd.trim(MIB, 31 * MIB).unwrap();
    shrink_to(MIB);
    load.advance(300);
    drop(load.finish());
    assert_same(&nbd.read(0, MIB).unwrap(), &kept[..MIB], "what was kept");
    assert_sound(&stack);
    stack.down();
    assert_legs_identical(&stack);
}

#[test]
fn crypt_below_passes_punches_on_only_if_it_allows_discards() {
    for allows in [false, true] {
        let mut stack = small(&[SNAP, "snap.pool.on = 'secret'"]);
        stack.set("crypt.secret = { on = 'a', key_file = 'key', format = 'plain' }");
        stack.set(&format!("crypt.secret.allow_discards = {allows}"));
        stack.write("key", noise(9, 64));
        stack.run("format secret --yes").ok();
        stack.up();
        stack.nbd("web.nbd").write(0, &noise(1, 8 * MIB)).unwrap();
        stack.nbd("web.nbd").trim(0, 8 * MIB).unwrap();
        // A clean stop leaves nothing to punch.
        stack.down();
        let left = allocated(&stack, "a.img");
        assert!(if allows { left < MIB } else { left >= 8 * MIB }, "{left}");
    }
}

#[test]
fn list_says_what_deleting_each_would_free() {
    let stack = started(small(&[SNAP]));
    fill(&stack, 1);
    stack.run("snap create pool/web@a").ok();
    stack.nbd("web.nbd").write(0, &noise(2, MIB)).unwrap();
    stack.run("snap create pool/web@b").ok();
    let exclusive = || {
        let volumes = pool(&stack)["volumes"].as_array().unwrap().clone();
        volumes.iter().map(|it| it["exclusive"].clone()).collect::<Vec<_>>()
    };
    // With the one node of its map.
    let (own, before) = (MIB + 64 * KIB, used(&stack));
    assert_eq!(exclusive(), [0, own, 0]);
    stack.run("snap delete pool/web@a").ok();
    assert_eq!(before - used(&stack), own);

    let load = load(&stack, "web.vhost");
    for _ in 0..5 {
        // The directory and the two volumes' own are all that is used, but for what they share.
        let listing = pool(&stack);
        let figure = |at: usize, key: &str| listing["volumes"][at][key].as_u64().unwrap();
        let sum = figure(0, "exclusive") + figure(1, "mapped") + 2 * 65_536;
        assert_eq!(listing["used"], sum, "{listing}");
        load.advance(100);
    }
    load.finish();
}

#[test]
fn status_shows_the_use_and_each_warning_is_logged_once() {
    let mut stack = started(small(&[SNAP, "snap.pool.volumes.web = '64M'"]));
    let capacity = usize::try_from(stack.node("pool")["capacity"].as_u64().unwrap()).unwrap();
    assert_eq!(pool(&stack)["capacity"], capacity);
    assert!(stack.node("a").get("capacity").is_none());
    let mut nbd = stack.nbd("web.nbd");
    let load = load(&stack, "web.vhost");
    for percent in [50, 85, 97] {
        let end = capacity * percent / 100 / 512 * 512;
        nbd.write(8 * MIB, &noise(1, end - 8 * MIB)).unwrap();
        stack.kill("pool");
    }
    load.finish().0.write(0, &noise(2, 8 * MIB)).unwrap();
    wait_until("the figures", || stack.node("pool")["used"] == pool(&stack)["used"]);
    assert_eq!(stack.node("pool")["state"], "ok");
    assert_says(&stack.run("status").ok(), &["MiB of 30.0 MiB used (9"]);
    stack.run("down").ok();
    let log = stack.ended().stderr;
    let count = |mark| log.matches(&format!("warning: snap \"pool\": over {mark}% full")).count();
    assert_eq!([80, 95].map(count), [1, 1], "{log}");
}

#[test]
fn a_completely_full_pool_grows_with_its_file() {
    let mut stack = started(small(&[SNAP, "file.a.size = '8M'\nsnap.pool.when_full = 'fail'"]));
    let data = noise(1, 16 * MIB);
    stack.nbd("web.nbd").write(0, &data).unwrap_err();
    drop(stack.stop(vblk_testkit::Signal::KILL));
    stack.open("a.img").set_len(64 << 20).unwrap();
    stack.set("file.a.size = '64M'\nsnap.pool.volumes.web = '1G'");
    stack.up();
    stack.nbd("web.nbd").write(1000 * MIB, &data).unwrap();
    assert_same(&stack.nbd("web.nbd").read(0, MIB).unwrap(), &data[..MIB], "what it held");
    assert_sound(&stack);
}

#[test]
fn a_load_that_waits_on_a_full_pool_goes_on_once_that_is_grown() {
    let stack = started(small(&[SNAP, "file.a.size = '8M'"]));
    let load = Load::start(stack.vhost("web.vhost"), 1, 16, 16 * MIB);
    stack.wait_for_state("pool", "full");
    stack.set("file.a.size = '64M'\nsnap.pool.volumes.web = '1G'");
    stack.run("reload").ok();
    load.advance(2000);
    load.finish();
    assert_eq!(stack.node("pool")["state"], "ok");
    assert_sound(&stack);
}

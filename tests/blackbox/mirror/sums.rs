//! A mirror returns what was written, or an error, and heals the leg that was wrong.

use serde_json::json;
use vblk_testkit::{
    KIB, Load, MIB, Machine, Process, Signal, Stack, assert_same, assert_says, noise,
    strip_sums_from, wait_until,
};

use crate::files::host::allocated;
use crate::reload::reload;
use crate::{
    FILLED, FULL_STACK, MIRROR, assert_filled, assert_legs_identical, fill, small, started, up,
    used,
};

const ONE_LEG: &str = "mirror.safe.on = ['a']\ndisk.web.on = 'safe'";
/// Where the sums of a mirror on files of 32 MiB begin.
const SUMS: usize = 32 * MIB - 32 * KIB;

fn flip(stack: &Stack, leg: &str, offset: usize) {
    stack.write_at(leg, offset, &[stack.read_at(leg, offset, 1)[0] ^ 1]);
}

fn detail(stack: &Stack) -> String {
    stack.node("safe")["detail"].as_str().unwrap().into()
}

fn crash(stack: &mut Stack) {
    let children = ["router", "safe"].map(|node| stack.proc(node));
    drop(stack.stop(Signal::KILL));
    wait_until("the children to end", || children.iter().all(|child| child.has_ended()));
}

/// From leg b, since the stack started.
fn bytes_read(stack: &Stack) -> u64 {
    let status = stack.call("metrics", json!({})).unwrap();
    let leg = status["nodes"].as_array().unwrap().iter().find(|node| node["name"] == "b");
    leg.unwrap()["traffic"]["read"]["bytes"].as_u64().unwrap()
}

/// A mirror of the first format that holds the data of seed 1.
pub fn without_sums() -> Stack {
    let stack = used(small(&[MIRROR]));
    ["a.img", "b.img"].iter().for_each(|leg| strip_sums_from(&stack.path(leg)));
    stack
}

#[test]
fn a_flipped_bit_is_healed_by_a_read_and_status_metrics_and_the_log_name_the_leg() {
    let mut stack = started(used(small(&[MIRROR])));
    flip(&stack, "a.img", MIB + 5000);
    assert_same(
        &stack.nbd("web.nbd").read(4608, 512).unwrap(),
        &noise(1, FILLED)[4608..5120],
        "a sector",
    );
    assert_legs_identical(&stack);
    stack.wait_for_log(&["leg a had wrong data at byte 4096; healed 4096 bytes"]);
    for _ in 0..2 {
        wait_until("the status", || detail(&stack) == "healed 4 KiB on leg a");
        assert_eq!(stack.node("safe")["healed_bytes"], json!({"a": 4096, "b": 0}));
        assert_says(
            &stack.run("metrics").ok(),
            &["vblk_mirror_healed_bytes_total{", "leg=\"a\"} 4096\n"],
        );
        stack.run("status --check").ok();
        stack.restart();
    }
}

#[test]
fn a_leg_that_has_lost_a_write_and_its_sums_or_misplaced_one_is_healed() {
    let mut stack = used(small(&[MIRROR]));
    let old = stack.read("a.img");
    stack.up();
    fill(&stack, 2);
    stack.down();
    stack.write_at("a.img", MIB, &old[MIB..2 * MIB]);
    stack.write_at("a.img", SUMS, &old[SUMS..]);
    stack.write_at("a.img", 2 * MIB, &stack.read_at("a.img", 2 * MIB + 8 * KIB, 4 * KIB));
    stack.up();
    assert_filled(&stack, 2);
    stack.wait_for_log(&["leg a had wrong checksums"]);
    stack.run("mirror scrub safe --repair").ok();
    assert_legs_identical(&stack);
}

#[test]
#[ignore = "needs nbdinfo"]
fn a_write_that_left_a_hole_is_not_reported_as_zeros() {
    let stack = started(used(small(&[MIRROR])));
    stack.tool("fallocate --punch-hole --offset 1M --length 1M a.img").ok();
    let map = stack.tool("nbdinfo --map nbd+unix:///?socket=web.nbd").ok();
    assert_eq!(crate::unaligned(&map), "0 2097152 0 data 2097152 30375936 3 hole,zero");
    assert_filled(&stack, 1);
}

#[test]
fn a_block_that_no_leg_has_right_is_an_error_until_it_is_written_or_a_leg_is_trusted() {
    for (config, legs) in [(ONE_LEG, &["a.img"][..]), (MIRROR, &["a.img", "b.img"])] {
        let stack = started(used(small(&[config])));
        for at in [0, 8 * KIB] {
            legs.iter().for_each(|leg| flip(&stack, leg, MIB + at));
        }
        let mut disk = stack.nbd("web.nbd");
        assert!(disk.read(512, 512).is_err() && disk.write(512, &[7; 512]).is_err());
        assert_same(
            &disk.read(4096, 4096).unwrap(),
            &noise(1, FILLED)[4096..8192],
            "the next block",
        );
        stack.wait_for_state("safe", "degraded");
        assert_says(&stack.run("status").ok(), &["no leg has the right data at byte 0", "restore"]);
        let scrub = stack.run("mirror scrub safe --repair");
        assert_says(&scrub.stdout, &["wrong, as on every leg", "8 KiB damaged, 0 B repaired"]);
        assert_says(&scrub.fails(1), &["--trust LEG"]);

        disk.write(0, &[7; 4096]).unwrap();
        assert_says(&stack.run("mirror scrub safe --repair --trust a").ok(), &["4 KiB repaired"]);
        assert_eq!(disk.read(8 * KIB, 512).unwrap()[0], noise(1, FILLED)[8 * KIB] ^ 1);
        stack.run("status --check").ok();
    }
}

#[test]
fn a_block_that_is_known_to_be_lost_stays_so_through_a_crash_and_a_scrub_that_had_passed_it() {
    let mut stack = started(used(small(&[ONE_LEG, "mirror.safe.resync_rate = '1M'"])));
    let scrub = Process::spawn(&mut stack.command("mirror scrub safe"));
    wait_until("the scrub", || stack.node("safe")["progress"]["percent"].as_u64() > Some(0));
    flip(&stack, "a.img", MIB);
    assert!(stack.nbd("web.nbd").read(0, 4096).is_err());
    scrub.wait().ok();
    stack.wait_for_state("safe", "degraded");

    stack.nbd("web.nbd").write(8192, &[7; 4096]).unwrap();
    crash(&mut stack);
    stack.up();
    assert!(stack.nbd("web.nbd").read(0, 4096).is_err());
    stack.nbd("web.nbd").write(0, &[7; 4096]).unwrap();
    crash(&mut stack);
    stack.up();
    assert_eq!(stack.nbd("web.nbd").read(0, 4096).unwrap(), [7; 4096]);
    stack.wait_for_state("safe", "ok");
}

#[test]
fn where_every_leg_has_lost_its_sums_the_majority_decides_and_a_tie_is_reported() {
    let third = "file.c = { path = 'c.img', size = '32M' }\nmirror.safe.on = ['a', 'b', 'c']";
    for (more, legs) in [(third, &["a.img", "b.img", "c.img"][..]), ("", &["a.img", "b.img"])] {
        let stack = used(small(&[MIRROR, more]));
        legs.iter().for_each(|leg| stack.write_at(leg, SUMS, &[0; 512]));
        flip(&stack, "a.img", MIB);
        let stack = started(stack);
        let read = stack.nbd("web.nbd").read(0, FILLED).unwrap();
        let sound_from = if legs.len() == 3 { 0 } else { 4096 };
        assert_same(&read[sound_from..], &noise(1, FILLED)[sound_from..], "the disk");
        assert_same(&stack.read_at("b.img", MIB, FILLED), &noise(1, FILLED), "a sound leg");
        stack.wait_for_state("safe", if legs.len() == 3 { "ok" } else { "degraded" });
    }
}

#[test]
fn a_scrub_that_is_cancelled_stays_so() {
    let mut stack = started(used(small(&[MIRROR, "mirror.safe.resync_rate = '1K'"])));
    assert_says(&stack.run("mirror scrub safe --cancel").fails(1), &["not being scrubbed"]);
    let scrub = Process::spawn(&mut stack.command("mirror scrub safe --repair"));
    wait_until("the scrub", || stack.node("safe")["progress"]["job"] == "scrub");
    assert_says(&stack.run("mirror scrub safe").fails(1), &["--cancel"]);
    stack.run("mirror scrub safe --cancel").ok();
    assert_says(&scrub.wait().fails(1), &["cancelled"]);
    crash(&mut stack);
    stack.up();
    assert!(stack.run("mirror scrub safe --cancel").fails(1).contains("not being scrubbed"));
}

#[test]
fn a_leg_that_keeps_rotting_is_failing_but_stays_until_a_scrub_finds_it_sound() {
    let stack = started(small(&[MIRROR]));
    let (mut disk, data) = (stack.nbd("web.nbd"), noise(3, 24 * MIB));
    disk.write(0, &data).unwrap();
    (0..12).for_each(|place| flip(&stack, "b.img", MIB + place * 2 * MIB));
    flip(&stack, "a.img", MIB + 4096);
    assert_says(
        &stack.run("mirror scrub safe --repair").ok(),
        &["52 KiB damaged, 52 KiB repaired"],
    );
    stack.wait_for_state("safe", "degraded");
    assert_says(
        &stack.run("status").ok(),
        &["leg b is failing: it was wrong in 12 places", "replace that leg"],
    );
    assert_same(&disk.read(0, data.len()).unwrap(), &data, "the disk");
    stack.run("mirror scrub safe").ok();
    stack.wait_for_state("safe", "ok");
}

#[test]
fn a_new_leg_gets_no_rot_from_the_source_and_stays_sparse() {
    let stack = started(used(small(&[MIRROR])));
    stack.nbd("web.nbd").zero(8 * MIB, 16 * MIB, false).unwrap();
    flip(&stack, "a.img", MIB);
    reload(&stack, "file.c = { path = 'c.img', size = '32M' }\nmirror.safe.on = ['a', 'b', 'c']");
    stack.run("mirror wait safe").ok();
    assert_same(&stack.read_at("c.img", MIB, FILLED), &noise(1, FILLED), "the new leg");
    assert!(allocated(&stack.path("c.img")) < 3 * MIB);
    assert_says(&stack.run("mirror scrub safe").ok(), &["identical"]);
}

#[test]
fn no_kill_raises_a_false_alarm_even_if_few_sums_fit_into_memory() {
    for config in
        [ONE_LEG, "file.b = { path = 'b.img', size = '256M' }\nmirror.safe.on = ['a', 'b']"]
    {
        let more = "file.a.size = '256M'\nmirror.safe.sum_cache = '64K'\ndisk.web.on = 'safe'";
        let mut stack = started(small(&[config, more]));
        let load = Load::start(stack.vhost("web.vhost"), 1, 32, 200 * MIB);
        for node in ["safe", "router", "safe", "router"] {
            load.advance(500);
            stack.kill(node);
        }
        load.advance(500);
        let (vhost, model) = load.finish();
        drop(vhost);
        crash(&mut stack);
        stack.up();
        model.verify(&stack.nbd("web.nbd").read_all().unwrap()[..model.span()]);
        stack.run("mirror wait safe").ok();
        stack.run("mirror scrub safe").ok();
        assert_eq!(detail(&stack), "");
    }
}

#[test]
fn a_huge_mirror_opens_scrubs_and_grows_without_reading_or_keeping_its_sums() {
    let mut stack = started(small(&[MIRROR, "file.a.size = '4T'\nfile.b.size = '4T'"]));
    fill(&stack, 1);
    stack.restart();
    assert!(bytes_read(&stack) < 2 * MIB as u64);
    stack.run("mirror scrub safe").ok();
    reload(&stack, "file.a.size = '5T'\nfile.b.size = '5T'");
    assert_eq!(stack.node("safe")["state"], "ok");
    flip(&stack, "a.img", MIB);
    assert_filled(&stack, 1);
    assert!(allocated(&stack.path("a.img")) < 4 * MIB);
}

#[test]
fn a_scrub_goes_on_after_a_kill_a_reload_and_a_restart() {
    let mut stack = started(small(&[MIRROR, "mirror.safe.resync_rate = '2M'"]));
    stack.nbd("web.nbd").write(0, &noise(1, 30 * MIB)).unwrap();
    stack.restart();
    flip(&stack, "b.img", MIB);
    let percent = |stack: &Stack| {
        let progress = stack.node("safe")["progress"].clone();
        progress["percent"].as_u64().filter(|_| progress["job"] == "scrub").unwrap_or(0)
    };
    let waiter = Process::spawn(&mut stack.command("mirror scrub safe --repair"));
    wait_until("a third", || percent(&stack) > 33);
    stack.kill("safe");
    reload(&stack, "mirror.safe.sum_cache = '1M'");
    wait_until("a half", || percent(&stack) > 50);
    assert!(bytes_read(&stack) < 26 * MIB as u64, "it has started over");
    reload(&stack, "mirror.safe.resync_rate = '1G'");
    assert_says(&waiter.wait().ok(), &["4 KiB damaged, 4 KiB repaired"]);

    reload(&stack, "mirror.safe.resync_rate = '4M'");
    let _waiter = Process::spawn(&mut stack.command("mirror scrub safe"));
    wait_until("a half", || percent(&stack) > 50);
    stack.restart();
    assert!(percent(&stack) >= 50);
    stack.run("mirror scrub safe").ok();
    assert!(bytes_read(&stack) < 18 * MIB as u64, "it has started over");
}

#[test]
fn a_mirror_without_sums_says_so_stays_as_it_is_and_gains_them_under_load() {
    let mut stack = started(without_sums());
    assert_eq!(stack.node("safe")["size"], 31 * MIB);
    assert_eq!(detail(&stack), "no checksums until each leg has 33M");
    stack.run("status --check").ok();
    assert_eq!(stack.read_at("a.img", 14, 2), [0, 0]);

    stack.nbd("web.nbd").write(30 * MIB, &noise(2, MIB)).unwrap();
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    reload(&stack, "file.a.size = '33M'\nfile.b.size = '33M'\nmirror.safe.resync_rate = '8M'");
    stack.kill("safe");
    stack.run("mirror wait safe").ok();
    let (vhost, model) = load.finish();
    drop(vhost);
    assert_eq!(detail(&stack), "");
    stack.restart();
    stack.write_at("a.img", MIB, &noise(9, 31 * MIB));
    let all = stack.nbd("web.nbd").read_all().unwrap();
    model.verify(&all[..model.span()]);
    assert_same(&all[30 * MIB..31 * MIB], &noise(2, MIB), "the old end");
}

#[test]
fn gaining_sums_blesses_neither_version_of_a_block_in_which_the_legs_differ() {
    let stack = without_sums();
    flip(&stack, "a.img", MIB);
    let stack = started(stack);
    reload(&stack, "file.a.size = '33M'\nfile.b.size = '33M'");
    wait_until("the sums", || {
        stack.node("safe")["progress"].is_null() && detail(&stack).contains("legs differ")
    });
    assert_same(&stack.read_at("b.img", MIB, FILLED), &noise(1, FILLED), "the sound leg");
    stack.run("mirror scrub safe --repair --trust b").ok();
    assert_filled(&stack, 1);
    stack.run("status --check").ok();
}

#[test]
#[ignore = "needs QEMU, a guest kernel, nbdcopy and e2fsprogs"]
fn a_guests_ext4_stays_whole_while_both_legs_are_spoiled_under_it() {
    let mut stack = up(FULL_STACK);
    let boot = |stack: &Stack, script| {
        let (disks, modules, programs) = (&[&*stack.path("web.vhost")], &["ext4"], &["mke2fs"]);
        Machine { script, disks, modules, programs, ..Machine::default() }.boot()
    };
    // Each block has one leg on which it may be spoiled. The pool's metadata is among them.
    let spoil = |stack: &Stack, seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for block in std::iter::repeat_with(|| rng.usize(256..16_384)).take(3000) {
            stack.write_at(["a.img", "b.img"][block % 2], block * 4096 + block % 4000, b"spoiled");
        }
    };
    let mut guest =
        boot(&stack, concat!(include_str!("../guest/probe.sh"), include_str!("../guest/fill.sh")));
    for round in 0..6 {
        guest.hear_more("synced", 4);
        spoil(&stack, round);
    }
    guest.tell("stop");
    let manifest = guest.hear("manifest");
    guest.finish();

    stack.restart();
    spoil(&stack, 6);
    let mut guest = boot(&stack, include_str!("../guest/verify.sh"));
    assert_eq!(guest.hear("manifest"), manifest);
    guest.finish();
    stack.tool("nbdcopy nbd+unix:///?socket=web.nbd web.img").ok();
    stack.tool("e2fsck -fn web.img").ok();
    crate::check::assert_sound(&stack);
    assert!(stack.node("safe")["healed_bytes"]["a"].as_u64().unwrap() > MIB as u64);
    stack.run("mirror scrub safe --repair").ok();
    stack.run("mirror scrub safe").ok();
    stack.run("status --check").ok();
}

//! Adding, dropping, replacing and scrubbing a mirror's legs, under load.

use std::fs;

use serde_json::{Value, json};
use vblk_testkit::{
    Drive, KIB, Lab, MIB, Signal, Stack, assert_same, assert_says, noise, strip_sums_from, wait_for,
};

use crate::reload::{load, reload};
use crate::{
    FILLED, MIRROR, VBLK, assert_filled, assert_legs_identical, fill, small, started, used,
};

fn detail(stack: &Stack) -> String {
    stack.node("safe")["detail"].as_str().unwrap().into()
}

fn file(name: &str, size: &str) -> String {
    format!("file.{name} = {{ path = '{name}.img', size = '{size}' }}\n")
}

#[test]
fn a_disk_migrates_to_larger_storage_by_way_of_four_legs() {
    let mut stack = started(small(&[MIRROR]));
    let load = load(&stack);
    let new = file("c", "48M") + &file("d", "48M");
    reload(
        &stack,
        &format!("{new}mirror.safe = {{ on = ['a', 'b', 'c', 'd'], resync_rate = '1M' }}"),
    );
    wait_for("an estimate", || detail(&stack).contains("% to copy, about ").then_some(()));

    // Neither new leg has all of the data yet.
    stack.set("mirror.safe.on = ['c', 'd']");
    assert_says(&stack.run("reload").fails(1), &["gone back"]);
    stack.unset("mirror.safe.resync_rate");
    reload(&stack, "mirror.safe.on = ['a', 'b', 'c', 'd']");
    stack.wait_for_state("safe", "ok");

    ["file.a", "file.b"].into_iter().for_each(|old| stack.unset(old));
    assert_eq!(reload(&stack, "mirror.safe.on = ['c', 'd']")["removed"], json!(["a", "b"]));
    let old = stack.open("a.img");
    wait_for("the old leg's lock", || old.try_lock().ok());
    assert_eq!(stack.nbd("web.nbd").size(), 47 * MIB - 52 * KIB);
    load.advance(500);
    let (_, model) = load.finish();
    stack.restart();
    stack.wait_for_state("safe", "ok");
    for leg in ["c.img", "d.img"] {
        model.verify(&stack.read_at(leg, MIB, model.span()));
    }
}

#[test]
fn a_leg_is_replaced_in_one_step_and_a_dropped_one_is_taken_back_only_when_asked() {
    let mut stack = started(small(&[MIRROR, &file("c", "32M")]));
    let load = load(&stack);
    reload(&stack, "mirror.safe.on = ['c', 'b']");
    stack.wait_for_state("safe", "ok");
    reload(&stack, "mirror.safe.on = ['c']");
    load.advance(500);

    stack.set("mirror.safe.on = ['a', 'b', 'c']");
    assert_says(
        &stack.run("reload --overwrite a").fails(1),
        &["leg b", "dropped", "--overwrite b"],
    );
    stack.run("reload --overwrite a --overwrite b --overwrite c").ok();
    stack.wait_for_state("safe", "ok");
    let (_, model) = load.finish();
    stack.down();
    model.verify(&stack.read_at("a.img", MIB, model.span()));
    assert_legs_identical(&stack);
}

#[test]
fn a_running_mirror_never_takes_its_data_from_a_leg_that_was_forced_elsewhere() {
    let mut stack = used(small(&[MIRROR]));
    let mut elsewhere = small(&[MIRROR, "mirror.safe.on = ['b']"]);
    stack.rename("b.img", elsewhere.path("b.img").to_str().unwrap());
    stack.unset("file.b.size");
    stack.run("mirror force safe a --yes").ok();
    elsewhere.run("mirror force safe b --yes").ok();
    // So that its header is the newer one.
    for _ in 0..3 {
        elsewhere.up();
        fill(&elsewhere, 2);
        elsewhere.down();
    }
    stack.up();
    fs::copy(elsewhere.path("b.img"), stack.path("b.img")).unwrap();
    reload(&stack, "");
    assert_says(&detail(&stack), &["leg b is out", "went on separately"]);
    assert_filled(&stack, 1);
    stack.run("reload --overwrite b").ok();
    stack.wait_for_state("safe", "ok");
    stack.down();
    assert_same(&stack.read_at("b.img", MIB, MIB), &noise(1, 2 * MIB)[..MIB], "the leg");
}

#[test]
fn a_leg_that_returns_gets_only_the_dirty_regions() {
    let mut stack = started(small(&[MIRROR]));
    stack.nbd("web.nbd").write(16 * MIB, &noise(1, 4 * MIB)).unwrap();
    stack.restart();
    let load = load(&stack);
    stack.open("b.img").set_len(31 * MIB as u64).unwrap();
    stack.wait_for_state("b", "failed");
    load.advance(500);
    stack.open("b.img").set_len(32 * MIB as u64).unwrap();
    // A copy of everything would wipe this out.
    stack.write_at("b.img", 18 * MIB, b"canary");
    reload(&stack, "");
    stack.wait_for_state("safe", "ok");
    let (_, model) = load.finish();
    model.verify(&stack.read_at("b.img", MIB, model.span()));
    assert_eq!(stack.read_at("b.img", 18 * MIB, 6), b"canary");
}

#[test]
fn scrub_finds_what_differs_under_load_and_its_sum_or_else_the_majority_repairs_it() {
    let three_legs = || small(&[MIRROR, &file("c", "32M"), "mirror.safe.on = ['a', 'b', 'c']"]);
    let without_sums = used(three_legs());
    ["a.img", "b.img", "c.img"].iter().for_each(|leg| strip_sums_from(&without_sums.path(leg)));
    scrub_three_legs(started(without_sums), "31 MiB");
    scrub_three_legs(started(three_legs()), "30.96 MiB");
}

fn scrub_three_legs(mut stack: Stack, size: &str) {
    let data = noise(1, 4 * MIB);
    stack.nbd("web.nbd").write(16 * MIB, &data).unwrap();
    let load = load(&stack);
    assert_eq!(
        stack.run("mirror scrub safe").ok(),
        format!("compared {size}: the legs are identical\n")
    );

    stack.write_at("a.img", 17 * MIB + 4095, b"xx");
    stack.write_at("c.img", 30 * MIB, b"in a hole");
    let outcome = stack.run("mirror scrub safe --json");
    let found: Value = outcome.stdout.parse().unwrap();
    assert_says(&outcome.fails(1), &["--repair"]);
    let fault = |leg, offset, length| json!({"leg": leg, "offset": offset, "length": length, "unreadable": false});
    assert_eq!(
        found["faults"],
        json!([fault("a", 16 * MIB, 8 * KIB), fault("c", 29 * MIB, 4 * KIB)])
    );
    assert_says(
        &stack.run("mirror scrub safe --repair").ok(),
        &["12 KiB damaged, 12 KiB repaired"],
    );
    assert_same(&stack.nbd("web.nbd").read(16 * MIB, 4 * MIB).unwrap(), &data, "the disk");
    load.finish();

    stack.down();
    assert_legs_identical(&stack);
    stack.run("mirror scrub safe").ok();
    stack.write_at("b.img", MIB, b"rot");
    stack.run("mirror scrub safe").fails(1);
}

#[test]
fn without_sums_a_scrub_repairs_two_legs_only_when_told_and_its_result_outlives_the_stack() {
    let mut stack = crate::mirror::sums::without_sums();
    stack.write_at("a.img", MIB + 4096, b"rot");
    let data = || ["a.img", "b.img"].map(|leg| stack.read(leg).split_off(MIB));
    let before = data();
    assert_says(&stack.run("mirror scrub safe --repair").fails(1), &["--repair --trust LEG"]);
    assert!(data() == before, "it has guessed");
    stack.refuses("mirror scrub safe --repair --trust c", 1, &["no leg c"]);
    stack.up();
    let results = || {
        let metrics = stack.run("metrics").ok();
        ["compared", "damaged", "repaired"].map(|name| {
            let start = format!("vblk_scrub_{name}_bytes{{");
            let line = metrics.lines().find(|line| line.starts_with(&start)).expect(name);
            line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()
        })
    };
    assert_eq!(results(), [31 * MIB, 4 * KIB, 0]);
    stack.run("mirror scrub safe --repair --trust b").ok();
    assert_eq!(results(), [31 * MIB, 4 * KIB, 4 * KIB]);
    assert_filled(&stack, 1);
    assert_legs_identical(&stack);
}

#[test]
fn filling_a_leg_spreads_no_rot_although_it_is_interrupted() {
    let mut stack = used(small(&[MIRROR, &file("c", "32M")]));
    let sound = stack.read("b.img").split_off(MIB);
    stack.write_at("a.img", 3 * MIB - 512, b"rot");
    stack.up();
    reload(&stack, "mirror.safe = { on = ['a', 'b', 'c'], resync_rate = '1K' }");
    stack.kill("safe");
    drop(stack.stop(Signal::KILL));
    stack.unset("mirror.safe.resync_rate");
    stack.up();
    stack.run("mirror wait safe").ok();
    assert_same(&stack.read("b.img")[MIB..], &sound, "the sound leg");
}

#[test]
fn what_was_written_while_a_leg_was_out_is_not_copied_between_the_others() {
    let mut stack =
        started(small(&[MIRROR, &file("c", "32M"), "mirror.safe.on = ['a', 'b', 'c']"]));
    stack.open("c.img").set_len(31 * MIB as u64).unwrap();
    fill(&stack, 1);
    stack.nbd("web.nbd").flush().unwrap();
    stack.down();
    stack.open("c.img").set_len(32 * MIB as u64).unwrap();
    stack.write_at("a.img", MIB, b"rot");
    stack.up();
    stack.run("mirror wait safe").ok();
    assert_same(&stack.read_at("b.img", MIB, FILLED), &noise(1, FILLED), "the sound leg");
    assert!(stack.read("c.img")[MIB..] == stack.read("a.img")[MIB..]);
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn a_drive_becomes_a_leg_and_a_read_that_it_fails_is_tried_again() {
    let drives = &[Drive { options: "", namespaces: &[(1, 32, ""), (2, 4, "")] }];
    Lab { drives, ..Lab::default() }.test(VBLK, || {
        let mut stack = small(&[MIRROR, "mirror.safe.on = ['b']"]);
        stack.run(&format!("nvme bind {}", Lab::PCI[0])).ok();
        stack.set(&format!(
            "nvme.n.pci = '{}'\ndisk.other = {{ on = 'n/2', nbd = 'other.nbd' }}",
            Lab::PCI[0]
        ));
        stack.unset("file.a");
        stack.up();
        let (data, load) = (noise(1, MIB), load(&stack));
        stack.nbd("web.nbd").write(16 * MIB, &data).unwrap();
        stack.set("mirror.safe.on = ['n/1', 'b']");
        assert_says(&stack.run("reload").fails(1), &["--overwrite n/1"]);
        stack.run("reload --overwrite n/1").ok();
        stack.wait_for_state("safe", "ok");
        reload(&stack, "mirror.safe.on = ['n/1']");
        load.finish();

        Lab::fail_one_read("a1");
        assert_same(&stack.nbd("web.nbd").read(16 * MIB, MIB).unwrap(), &data, "the disk");
        stack.wait_for_log(&["leg n/1 failed a read at byte 16777216"]);
        assert_eq!(stack.node("safe")["state"], "ok");
    });
}

#[test]
fn a_reload_that_fails_leaves_the_mirror_serving() {
    let stack = started(small(&[MIRROR]));
    let load = load(&stack);
    stack.set("file.b.direct = true");
    assert_says(
        &stack.run("reload").fails(1),
        &["b.img", "needs `vblk down`", "nothing was changed"],
    );

    stack.write("other.img", noise(7, 32 * MIB));
    stack.set("file.b = { path = 'other.img', direct = false }");
    assert_says(&stack.run("reload").fails(1), &["leg b", "other data", "gone back"]);
    stack.wait_for_state("safe", "ok");

    // The new node fails only after the mirror has dropped the leg.
    stack.set("file.b.path = 'b.img'\nmirror.safe.on = ['a']");
    stack.set("crypt.keyless = { on = 'safe', key_file = 'none', format = 'plain' }");
    stack.set("disk.late = { on = 'keyless', nbd = 'late.nbd', read_only = true }");
    assert_says(&stack.run("reload").fails(1), &["gone back"]);
    assert_says(&detail(&stack), &["dropped"]);
    load.advance(300);
    load.finish();
}

//! Starts without a leg that was in sync, which the record allows or not, and what `force` says.

use std::{fs, thread};

use vblk_testkit::{MIB, Process, Signal, Stack, assert_says, wait_until};

use super::{assert_heals, assert_out, mirror};
use crate::files::host::Mount;
use crate::{OTHER_DISK, VBLK, assert_filled, fill, small, started, used};

/// Has the running mirror put a leg out, and go on to the data of seed 2. The leg stays whole.
fn go_on_without(stack: &Stack, leg: &str) {
    let file = stack.open(&format!("{leg}.img"));
    file.set_len(32 * MIB as u64 - 4096).unwrap();
    stack.nbd("web.nbd").flush().unwrap();
    assert_out(stack, leg);
    file.set_len(32 * MIB as u64).unwrap();
    fill(stack, 2);
    stack.nbd("web.nbd").flush().unwrap();
}

#[test]
fn a_mirror_starts_without_either_leg_after_a_stop_or_a_crash() {
    for (leg, crashes) in [("a", false), ("a", true), ("b", true)] {
        let mut stack = started(mirror());
        fill(&stack, 2);
        match crashes {
            true => drop(stack.stop(Signal::KILL)),
            false => stack.down(),
        }
        let file = format!("{leg}.img");
        stack.rename(&file, "away");
        stack.up();
        assert_out(&stack, leg);
        assert_filled(&stack, 2);
        fill(&stack, 3);
        stack.down();
        stack.rename("away", &file);
        stack.up();
        assert_heals(&mut stack, 3);
    }
}

#[test]
fn a_stale_leg_does_not_start_alone_whatever_has_become_of_the_record() {
    let mut stack = mirror();
    let old_record = stack.read("vblk.record");
    stack.up();
    fill(&stack, 1);
    go_on_without(&stack, "b");
    drop(stack.stop(Signal::KILL));
    stack.rename("a.img", "away");
    let refusal = ["may hold the newest data is missing", "`vblk mirror force safe b`"];
    stack.refuses("up", 1, &refusal);
    stack.refuses("mirror force safe b", 1, &["It is stale", "record", "nothing was changed"]);
    stack.write("vblk.record", old_record);
    stack.refuses("up", 1, &refusal);
    fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.refuses("up", 1, &refusal);
    stack.refuses("mirror force safe b", 1, &["It may be stale", " s ago", "nothing was changed"]);
}

#[test]
fn a_record_that_cannot_be_written_stops_vouching_and_stops_nothing() {
    let mut stack = started(mirror());
    fill(&stack, 1);
    fs::create_dir(stack.path("vblk.record.new")).unwrap();
    go_on_without(&stack, "b");
    drop(stack.stop(Signal::KILL));
    fs::remove_dir(stack.path("vblk.record.new")).unwrap();
    stack.rename("a.img", "away");
    stack.refuses("up", 1, &["may hold the newest data is missing"]);
}

#[test]
#[ignore = "needs root"]
fn writes_wait_while_a_record_that_cannot_change_vouches_for_a_failed_leg() {
    // Only the config and the record are on the file system that turns read-only.
    let (mount, rest) = (Mount::new("tmpfs", MIB), small(&[]));
    let [run, a, b, socket] = ["run", "a.img", "b.img", "web.nbd"].map(|it| rest.path(it));
    let config = format!(
        "run_dir = {run:?}
        file.a = {{ path = {a:?}, size = '32M' }}
        file.b = {{ path = {b:?}, size = '32M' }}
        mirror.safe.on = ['a', 'b']
        disk.web = {{ on = 'safe', nbd = {socket:?} }}"
    );
    let stack = started(Stack::new_in(&mount.path(""), VBLK, &config));
    let remount = |how| rest.tool(&format!("mount -o remount,{how}")).arg(mount.path("")).ok();
    fill(&rest, 1);
    remount("ro");
    rest.open("b.img").set_len(31 * MIB as u64).unwrap();
    let mut nbd = rest.nbd("web.nbd");
    let flush = thread::spawn(move || nbd.flush());
    wait_until("the reason", || stack.node("safe")["detail"].to_string().contains("writes wait"));
    stack.kill("safe");
    assert_filled(&rest, 1);
    assert!(!flush.is_finished());
    remount("rw");
    flush.join().unwrap().unwrap();
    fill(&rest, 2);
}

#[test]
fn a_leg_that_has_turned_blank_is_filled_only_when_asked() {
    let mut stack = mirror();
    stack.open("b.img").set_len(0).unwrap();
    stack.open("b.img").set_len(32 * MIB as u64).unwrap();
    stack.up();
    stack.run("reload").ok();
    assert_says(&stack.node("safe")["detail"].to_string(), &["blank", "reload --overwrite b"]);
    assert!(stack.read("b.img") == vec![0; 32 * MIB]);
    stack.run("reload --overwrite b").ok();
    assert_heals(&mut stack, 1);
}

#[test]
fn another_mirror_in_the_place_of_both_legs_is_refused() {
    let (stack, other) = (mirror(), used(small(&[crate::MIRROR])));
    ["a.img", "b.img"].into_iter().for_each(|leg| stack.write(leg, other.read(leg)));
    stack.refuses("up", 1, &["it had the mirror", "`vblk adopt safe`"]);
}

#[test]
fn force_says_what_a_stale_leg_lacks_and_waits_for_a_yes() {
    let mut stack = started(mirror());
    stack.refuses("mirror force safe b", 1, &["in sync", "over all of a", "nothing was changed"]);
    go_on_without(&stack, "b");
    stack.down();
    let warning = ["It is stale: leg a went on without it", " s ago", "over all of a"];
    stack.refuses("mirror force safe b", 1, &warning);
    let mut force = Process::spawn(&mut stack.command("mirror force safe b"));
    force.tell("yes");
    force.wait().ok();
    stack.up();
    assert_heals(&mut stack, 1);
}

#[test]
fn a_force_that_is_declined_leaves_a_failed_mirror_as_it_was() {
    let mut stack = mirror();
    stack.set(OTHER_DISK);
    ["a.img", "vblk.record"].into_iter().for_each(|it| fs::remove_file(stack.path(it)).unwrap());
    stack.up();
    let before = stack.node("safe")["detail"].clone();
    stack.refuses("mirror force safe b", 1, &["It may be stale", "nothing was changed"]);
    assert_eq!(stack.node("safe")["detail"], before);
    stack.unchanged_by(|| stack.run("reload").ok());
    assert_eq!(stack.node("safe")["state"], "failed");
}

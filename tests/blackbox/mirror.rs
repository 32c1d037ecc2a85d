//! The mirror through the loss, return and replacement of its legs. A stale leg is never read, and
//! when vblk cannot know which leg is right it asks.

mod disputes;
mod missing;
mod restores;
mod slow;
mod space;
pub mod sums;

use std::time::Duration;
use std::{fs, thread};

use vblk_testkit::{Load, MIB, Stack, assert_says, noise, wait_until};

use crate::{MIRROR, OTHER_DISK, assert_filled, assert_legs_identical, fill, small, started, used};

/// A mirror that holds the data of seed 1, and whose missing files are not made anew.
fn mirror() -> Stack {
    let stack = used(small(&[MIRROR]));
    stack.unset("file.a.size");
    stack.unset("file.b.size");
    stack
}

fn load(stack: &Stack) -> Load {
    Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB)
}

#[track_caller]
fn assert_heals(stack: &mut Stack, seed: u64) {
    assert_filled(stack, seed);
    stack.wait_for_state("safe", "ok");
    assert_filled(stack, seed);
    stack.down();
    assert_legs_identical(stack);
}

#[track_caller]
fn assert_out(stack: &Stack, leg: &str) {
    let node = stack.node("safe");
    assert_eq!(node["state"], "degraded");
    assert_says(node["detail"].as_str().unwrap(), &[&format!("leg {leg} is out")]);
}

#[test]
fn after_a_load_each_leg_holds_the_data_byte_for_byte() {
    let stack = started(small(&[MIRROR]));
    let load = load(&stack);
    load.advance(3000);
    let (mut vhost, model) = load.finish();
    model.verify(&stack.read_at("a.img", MIB, model.span()));
    vhost.discard(512, MIB).unwrap();
    assert_legs_identical(&stack);
}

#[test]
fn regions_are_marked_ahead_of_a_sequential_writer_only() {
    let mut stack = started(small(&[MIRROR]));
    // Bits clear after five quiet seconds, which a busy machine can put between two writes.
    wait_until("the bits of 0 to 14, 20, 21 and 30", || {
        stack.restart();
        let mut client = stack.nbd("web.nbd");
        let sequential = (0..8 * MIB).step_by(MIB / 4);
        for at in sequential.chain([20 * MIB, 21 * MIB + 512, 30 * MIB]) {
            client.write(at, &noise(1, MIB / 4)).unwrap();
        }
        let bits = 0x7fff_u64 | 3 << 20 | 1 << 30;
        ["a.img", "b.img"].iter().all(|leg| stack.read_at(leg, 8192 + 64, 8) == bits.to_le_bytes())
    });
}

#[test]
fn a_leg_cut_short_is_put_out_by_a_read_and_may_then_be_missing() {
    let mut stack = started(mirror());
    stack.open("a.img").set_len(MIB as u64).unwrap();
    assert_filled(&stack, 1);
    stack.wait_for_state("safe", "degraded");
    let load = load(&stack);
    load.advance(1000);
    drop(load.finish());
    fill(&stack, 2);
    stack.down();

    fs::remove_file(stack.path("a.img")).unwrap();
    stack.up();
    assert_out(&stack, "a");
    assert_filled(&stack, 2);

    stack.set("file.a.size = '32M'");
    stack.run("reload --overwrite a").ok();
    assert_heals(&mut stack, 2);
}

/// A write makes such a file long again, with a hole where the data was.
fn cut_short_under_load(leg: &str) {
    let stack = started(mirror());
    let load = load(&stack);
    load.advance(2000);
    stack.open(&format!("{leg}.img")).set_len(MIB as u64).unwrap();
    load.advance(2000);
    load.finish().0.flush().unwrap();
    assert_out(&stack, leg);
}

#[test]
fn the_leg_that_is_read_can_be_cut_short_under_load() {
    cut_short_under_load("a");
}

#[test]
fn the_leg_that_is_only_written_can_be_cut_short_under_load() {
    cut_short_under_load("b");
}

/// What the load above comes upon only by chance.
#[test]
fn a_leg_cut_short_is_not_read_after_a_write_has_made_it_long_again() {
    let stack = started(mirror());
    stack.open("a.img").set_len(MIB as u64).unwrap();
    stack.nbd("web.nbd").write(8 * MIB, &[1; 512]).unwrap();
    assert_filled(&stack, 1);
}

#[test]
fn without_the_record_a_missing_leg_needs_force_and_a_blank_one_is_then_filled() {
    let mut stack = mirror();
    fs::remove_file(stack.path("a.img")).unwrap();
    fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.refuses("up", 1, &[r#"mirror "safe""#, "missing", "`vblk mirror force safe b`"]);
    stack.refuses("mirror force safe a", 1, &["leg a cannot be used"]);
    stack.refuses("mirror force safe c", 2, &["no leg c", "a, b"]);

    stack.run("mirror force safe b --yes").ok();
    stack.up();
    assert_out(&stack, "a");
    assert_filled(&stack, 1);

    stack.set("file.a.size = '32M'");
    stack.run("reload --overwrite a").ok();
    assert_heals(&mut stack, 1);
}

#[test]
fn force_starts_the_failed_disk_of_a_running_stack() {
    let mut stack = used(small(&[MIRROR, OTHER_DISK]));
    // It is made anew, but a blank leg is no proof that the lost one held nothing newer.
    fs::remove_file(stack.path("a.img")).unwrap();
    fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.up();
    let mut other = stack.nbd("other.nbd");
    assert_eq!(stack.node("web")["state"], "failed");
    stack.refuses("mirror force safe a", 1, &["leg a is blank"]);

    stack.run("mirror force safe b --yes").ok();
    stack.wait_for_state("web", "ok");
    other.read(0, 512).unwrap();
    assert_heals(&mut stack, 1);
}

#[test]
fn legs_are_known_by_their_headers_not_by_their_order() {
    let mut stack = mirror();
    stack.set("mirror.safe.on = ['b', 'a']");
    stack.up();
    assert_eq!(stack.node("safe")["state"], "ok");
    assert_filled(&stack, 1);
    fill(&stack, 2);
    assert_heals(&mut stack, 2);
}

#[test]
fn an_old_copy_of_either_leg_is_never_read_and_is_resynced() {
    for leg in ["a.img", "b.img"] {
        let mut stack = mirror();
        let old = stack.read(leg);
        stack.up();
        fill(&stack, 2);
        stack.down();
        stack.write(leg, old);
        stack.up();
        assert_heals(&mut stack, 2);
    }
}

#[test]
fn legs_that_went_on_separately_need_force() {
    for (winner, winning_seed) in [("a", 2), ("b", 3)] {
        let mut stack = mirror();
        for (leg, absent, seed) in [("a", "b.img", 2), ("b", "a.img", 3)] {
            stack.rename(absent, "away");
            stack.run(&format!("mirror force safe {leg} --yes")).ok();
            stack.up();
            fill(&stack, seed);
            stack.down();
            stack.rename("away", absent);
        }
        stack.refuses("up", 1, &["legs a and b went on separately", "`vblk mirror force safe"]);
        stack.run(&format!("mirror force safe {winner} --yes")).ok();
        stack.up();
        assert_heals(&mut stack, winning_seed);
    }
}

#[test]
fn resync_rate_slows_a_resync_that_a_load_runs_through() {
    let mut stack = started(small(&[MIRROR]));
    stack.vhost("web.vhost").write(0, &noise(1, 30 * MIB)).unwrap();
    stack.down();

    // At this rate it takes longer than a test may, and without one well under a second.
    stack.set("mirror.safe.resync_rate = '128K'");
    stack.run("mirror force safe b --yes").ok();
    stack.up();
    let slow = load(&stack);
    slow.advance(1000);
    thread::sleep(Duration::from_secs(1));
    let (_, model) = slow.finish();
    assert_eq!(stack.node("safe")["state"], "resyncing");

    stack.set("mirror.safe.resync_rate = '32M'");
    stack.restart();
    model.verify(&stack.vhost("web.vhost").read(0, model.span()).unwrap());
    let fast = load(&stack);
    stack.wait_for_state("safe", "ok");
    drop(fast.finish());
    assert_legs_identical(&stack);
}

#[test]
fn a_copy_of_a_leg_that_was_taken_while_it_ran_is_known_to_be_old() {
    let mut stack = started(mirror());
    fill(&stack, 2);
    let copy = stack.read("a.img");
    stack.nbd("web.nbd").write(8 * MIB, &[3; 512]).unwrap();
    fill(&stack, 3);
    stack.down();
    stack.write("a.img", copy);
    stack.up();
    assert_heals(&mut stack, 3);
}

#[test]
fn a_half_filled_leg_cannot_be_forced_over_a_whole_one() {
    let mut stack = started(mirror());
    stack.open("b.img").set_len(0).unwrap();
    stack.nbd("web.nbd").flush().unwrap();
    stack.set("file.b.size = '32M'\nmirror.safe.resync_rate = '1K'");
    stack.run("reload --overwrite b").ok();
    stack.wait_for_state("safe", "resyncing");
    assert_says(&stack.run("mirror force safe b --yes").fails(1), &["leg b lacks writes"]);
    stack.down();
    stack.refuses("mirror force safe b", 1, &["filled only in part"]);
}

#[test]
fn a_leg_of_another_mirror_is_left_alone_for_good_after_a_force() {
    let (mut stack, foreign) = (mirror(), used(small(&[MIRROR])).read("b.img"));
    stack.write("b.img", &foreign);
    stack.refuses("up", 1, &["different mirrors", "`vblk mirror force safe LEG`"]);
    stack.run("mirror force safe a --yes").ok();
    stack.up();
    stack.kill("safe");
    assert_out(&stack, "b");
    fill(&stack, 2);
    stack.down();
    assert!(stack.read("b.img") == foreign);
}

//! Damage that a scrub has found in a mirror without sums, and that nobody has decided on.

use vblk_testkit::{MIB, Signal, Stack, assert_same, assert_says, noise};

use super::assert_heals;
use super::sums::without_sums;
use crate::{FILLED, assert_legs_identical, started, unaligned};

/// A running mirror whose scrub has found rot, which is in the leg that is read.
fn disputed() -> Stack {
    let stack = without_sums();
    stack.unset("file.b.size");
    stack.write_at("a.img", MIB + 4096, b"rot");
    let stack = started(stack);
    let outcome = stack.run("mirror scrub safe");
    let rows = ["a 4096 4 KiB differs, and may be right", "b 4096 4 KiB differs, and may be right"];
    assert_says(&unaligned(&outcome.stdout), &rows);
    outcome.fails(1);
    stack
}

/// Writes what is there already, beside the rot.
fn write_nearby(stack: &Stack) {
    let mut client = stack.nbd("web.nbd");
    client.write(8192, &noise(1, FILLED)[8192..12288]).unwrap();
    client.flush().unwrap();
}

#[track_caller]
fn assert_stands(stack: &Stack) {
    let says = &["is degraded", "a scrub has found"];
    assert_says(&stack.run("mirror wait safe").fails(1), says);
    stack.run("status --check").fails(1);
    assert_same(&stack.read_at("b.img", MIB, FILLED), &noise(1, FILLED), "the sound leg");
}

#[test]
fn the_sound_copy_outlives_restarts_and_reloads_until_a_leg_is_trusted() {
    let mut stack = disputed();
    assert_stands(&stack);
    write_nearby(&stack);
    stack.run("restart safe").ok();
    assert_stands(&stack);
    write_nearby(&stack);
    drop(stack.stop(Signal::KILL));
    std::fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.up();
    assert_stands(&stack);

    stack.set("mirror.safe.on = ['a']");
    assert_says(&stack.run("reload").fails(1), &["leg b may have the only sound copy"]);
    // A leg that is filled from the rotten one makes no majority.
    stack.set("file.c = { path = 'c.img', size = '32M' }\nmirror.safe.on = ['a', 'b', 'c']");
    stack.run("reload").ok();
    assert_stands(&stack);
    assert_says(&stack.run("mirror scrub safe --repair").fails(1), &["--trust LEG"]);
    assert_stands(&stack);

    stack.run("mirror scrub safe --repair --trust b").ok();
    stack.run("status --check").ok();
    stack.restart();
    assert_heals(&mut stack, 1);
}

#[test]
fn a_leg_that_returns_does_not_lose_its_version_until_the_other_is_forced() {
    let mut stack = disputed();
    stack.down();
    stack.rename("b.img", "away");
    stack.up();
    write_nearby(&stack);
    stack.rename("away", "b.img");
    stack.run("reload").ok();
    assert_stands(&stack);
    assert_says(&stack.node("safe")["detail"].to_string(), &["leg b is out", "only sound copy"]);

    stack.refuses("mirror force safe a", 1, &["A scrub has found"]);
    stack.run("mirror force safe a --yes").ok();
    stack.run("reload").ok();
    stack.run("mirror wait safe").ok();
    assert_legs_identical(&stack);
}

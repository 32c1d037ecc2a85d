//! Legs on file systems that fill up.

use std::thread;

use vblk_testkit::{KIB, MIB, Stack, assert_same, assert_says, noise, wait_until};

use crate::files::host::{Mount, allocated};
use crate::{FILLED, MIRROR, assert_filled, fill, small, started};

/// A running mirror with the data of seed 1, and these of its legs on `mount`.
fn mirror_on(mount: &Mount, legs: &[&str]) -> Stack {
    let stack = small(&[MIRROR]);
    for leg in legs {
        stack.set(&format!("file.{leg}.path = {:?}", mount.path(&format!("{leg}.img"))));
    }
    let stack = started(stack);
    fill(&stack, 1);
    stack
}

#[track_caller]
fn assert_whole(stack: &Stack) {
    stack.wait_for_state("safe", "ok");
    assert_says(&stack.run("mirror scrub safe").ok(), &["identical"]);
}

#[test]
#[ignore = "needs root"]
fn a_full_leg_leaves_the_mirror_and_returns_when_it_has_room() {
    for (full, other) in [("a", "b"), ("b", "a")] {
        let mount = Mount::new("tmpfs", 16 * MIB);
        let stack = mirror_on(&mount, &[full]);
        mount.fill_up();
        let (mut nbd, data) = (stack.nbd("web.nbd"), noise(2, MIB));
        nbd.write(8 * MIB, &data).unwrap();
        nbd.flush().unwrap();
        assert_says(
            &stack.node("safe")["detail"].to_string(),
            &[&format!("{full} is out of space")],
        );
        assert_same(&nbd.read(8 * MIB, MIB).unwrap(), &data, "the write");

        // The full leg alone would read differently.
        stack.set(&format!("mirror.safe.on = ['{full}']"));
        assert_says(&stack.run("reload").fails(1), &["gone back"]);
        stack.set(&format!("mirror.safe.on = ['{full}', '{other}']"));
        assert_same(&nbd.read(8 * MIB, MIB).unwrap(), &data, "the write");

        mount.make_room();
        assert_whole(&stack);
        assert_filled(&stack, 1);
    }
}

#[test]
#[ignore = "needs root"]
fn a_new_leg_that_fills_up_holds_no_write_back_and_goes_on_later() {
    let mount = Mount::new("tmpfs", 4 * MIB);
    let stack = mirror_on(&mount, &[]);
    std::fs::write(mount.path("junk"), vec![1; 3 * MIB]).unwrap();
    stack.set(&format!("file.c = {{ path = {:?}, size = '32M' }}", mount.path("c.img")));
    stack.set("mirror.safe.on = ['a', 'b', 'c']");
    stack.run("reload").ok();
    stack.wait_for_state("safe", "degraded");
    fill(&stack, 2);
    mount.make_room();
    assert_whole(&stack);
    assert_filled(&stack, 2);
}

#[test]
#[ignore = "needs root"]
fn with_every_leg_full_writes_wait_and_all_else_works() {
    let mount = Mount::new("tmpfs", 16 * MIB);
    let mut stack = mirror_on(&mount, &["a", "b"]);
    mount.fill_up();
    let waiting_write = |stack: &Stack| {
        let mut nbd = stack.nbd("web.nbd");
        let writer = thread::spawn(move || nbd.write(8 * MIB, &noise(2, 512 * KIB)));
        stack.wait_for_state("safe", "full");
        writer
    };
    let writer = waiting_write(&stack);
    assert_filled(&stack, 1);
    assert_says(&stack.run("mirror scrub safe").ok(), &["identical"]);
    stack.down();
    writer.join().unwrap().unwrap_err();

    stack.up();
    let writer = waiting_write(&stack);
    stack.nbd("web.nbd").trim(0, FILLED).unwrap();
    writer.join().unwrap().unwrap();
    assert_whole(&stack);
    let written = stack.nbd("web.nbd").read(8 * MIB, 512 * KIB).unwrap();
    assert_same(&written, &noise(2, 512 * KIB), "the write");
}

#[test]
#[ignore = "needs root"]
fn a_trim_frees_space_on_a_leg_that_is_out_for_lack_of_it() {
    let mount = Mount::new("tmpfs", 16 * MIB);
    let stack = mirror_on(&mount, &["b"]);
    let mut nbd = stack.nbd("web.nbd");
    nbd.write(24 * MIB, &noise(3, 4 * MIB)).unwrap();
    mount.fill_up();
    // A resync meets this first, and would never get as far as the trimmed part.
    nbd.write(8 * MIB, &noise(2, MIB)).unwrap();
    nbd.trim(24 * MIB, 4 * MIB).unwrap();
    wait_until("the leg to shrink", || allocated(&mount.path("b.img")) < 4 * MIB);
    assert_whole(&stack);
}

//! Legs that are put back from a backup.

use vblk_testkit::{MIB, Signal, assert_says, wait_until};

use super::{assert_heals, assert_out, mirror};
use crate::{assert_filled, fill, started};

#[test]
fn a_leg_that_was_restored_with_the_record_and_used_has_parted_from_the_other() {
    // Either leg may have got further, or both equally far.
    for (runs_before, runs_after) in [(1, 1), (3, 1), (1, 3)] {
        let mut stack = mirror();
        let backup = ["a.img", "vblk.record"].map(|file| (file, stack.read(file)));
        for (runs, seed) in [(runs_before, 2), (runs_after, 3)] {
            if seed == 3 {
                backup.iter().for_each(|(file, bytes)| stack.write(file, bytes));
                stack.rename("b.img", "away");
            }
            for _ in 0..runs {
                stack.up();
                fill(&stack, seed);
                stack.down();
            }
        }
        let other = stack.read("away");
        stack.up();
        stack.rename("away", "b.img");
        stack.run("reload").ok();
        assert_out(&stack, "b");
        assert_says(&stack.node("safe")["detail"].to_string(), &["went on separately"]);
        assert_filled(&stack, 3);
        stack.down();
        stack.refuses("up", 1, &["legs a and b went on separately", "`vblk mirror force safe"]);
        assert!(stack.read("b.img") == other);
        stack.refuses("mirror force safe a", 1, &["leg b went on without it"]);
        stack.refuses("mirror force safe b", 1, &["leg a went on without it"]);
        stack.run("mirror force safe b --yes").ok();
        stack.up();
        assert_heals(&mut stack, 2);
    }
}

#[test]
fn a_copy_of_a_running_leg_is_known_to_be_old_although_no_region_goes_quiet() {
    let mut stack = started(mirror());
    let write = |seed| {
        fill(&stack, seed);
        // Whatever a write marks ahead of itself stays busy too.
        let mut client = stack.nbd("web.nbd");
        (2..8).for_each(|region| client.write(region * MIB, &[1; 512]).unwrap());
        client.flush().unwrap();
    };
    let marked = || stack.read_at("b.img", 8192 + 64, 8);
    let header = || stack.read_at("b.img", 0, 512);
    let moves_on = |seed| {
        write(seed);
        let before = header();
        wait_until("the headers to move on", || {
            write(seed);
            header() != before
        });
    };
    wait_until("only busy regions to be marked", || {
        write(2);
        marked() == 0xff_u64.to_le_bytes()
    });
    let copy = stack.read("a.img");
    moves_on(3);
    // The second of the two rounds is under way, and a write to a clean region waits for it.
    stack.nbd("web.nbd").write(20 * MIB, &[1; 512]).unwrap();
    drop(stack.stop(Signal::KILL));
    stack.write("a.img", copy);
    stack.up();
    assert_heals(&mut stack, 3);
}

#[test]
fn a_leg_that_is_restored_under_a_running_mirror_is_put_out_and_filled_again() {
    for is_seen_by_status in [true, false] {
        let mut stack = mirror();
        let backup = stack.read("a.img");
        stack.up();
        fill(&stack, 2);
        stack.write_at("a.img", 0, &backup);
        stack.nbd("web.nbd").write(16 * MIB, &[1; 512]).unwrap();
        if is_seen_by_status {
            wait_until("the leg to be out", || stack.node("safe")["state"] == "degraded");
            assert_says(&stack.node("safe")["detail"].to_string(), &["leg a is out", "older copy"]);
            assert_filled(&stack, 2);
            stack.down();
        } else {
            // `vblk down` would ask for the status first.
            stack.stop(Signal::TERM).ok();
        }
        stack.up();
        assert_heals(&mut stack, 2);
    }
}

#[test]
fn a_copy_of_a_stack_leaves_the_original_a_leg_that_is_outside_its_folder() {
    let (mut original, drive) = (mirror(), crate::stack(""));
    std::fs::rename(original.path("b.img"), drive.path("b.img")).unwrap();
    original.set(&format!("file.b.path = {:?}", drive.path("b.img")));
    let copy = crate::stack("");
    for file in ["vblk.toml", "a.img", "vblk.record"] {
        copy.write(file, original.read(file));
    }
    drive.unchanged_by(|| copy.refuses("up", 1, &["leg b belongs", "still there"]));

    // With all legs of its own, a copy just starts.
    copy.write("b.img", drive.read("b.img"));
    copy.set("file.b.path = 'b.img'");
    fill(&started(copy), 2);
    original.up();
    assert_filled(&original, 1);
}

//! Acknowledged data survives the death of any process, and the death of a function is only a
//! pause. `guest.rs` has the client that can also ride out the death of the router.

use std::time::{Duration, Instant};
use std::{fs, thread};

use vblk_testkit::{DEADLINE, Load, MIB, Proc, Process, Signal, Stack, assert_says, wait_until};

use crate::{
    CRYPT, FUNCTIONS, SNAP, STORES, assert_filled, assert_legs_identical, fill, luks_stack,
    plain_stack, small, started, used,
};

#[test]
fn a_deep_load_notices_the_death_of_no_function() {
    let mut stack = started(luks_stack());
    // A restart must do without it.
    stack.rename("web.key", "away");
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    for node in FUNCTIONS {
        load.advance(500);
        // After a snapshot every write allocates again, so snap too dies with work in hand.
        stack.run(&format!("snap create pool/web@before-{node}")).ok();
        stack.freeze_and_kill(node);
        load.advance(500);
        stack.kill(node);
    }
    load.advance(500);
    let (_, model) = load.finish();
    assert_eq!(FUNCTIONS.map(|node| stack.restarts(node)), [2; 3]);
    assert_eq!(stack.restarts("router"), 0);

    stack.wait_for_state("safe", "ok");
    stack.rename("away", "web.key");
    stack.down();
    assert_legs_identical(&stack);
    stack.up();
    model.verify(&stack.vhost("web.vhost").read(0, model.span()).unwrap());
}

#[test]
fn a_stopped_function_is_left_alone_until_something_waits_for_it() {
    let mut stack = started(small(&[SNAP]));
    stack.proc("pool").signal(Signal::STOP);
    thread::sleep(Duration::from_secs(6));
    assert_eq!(stack.restarts("pool"), 0);
    assert_says(&stack.run("snap list").fails(1), &["died before it answered"]);
    fill(&stack, 1);
    stack.wait_for_log(&[r#"snap "pool" died (killed because it hung)"#]);
    stack.nbd("web.nbd").flush().unwrap();
    stack.proc("pool").signal(Signal::STOP);
    stack.restart();
    assert_filled(&stack, 1);
}

#[test]
fn unflushed_writes_survive_the_death_of_the_router() {
    let stack = started(plain_stack());
    fill(&stack, 1);
    stack.kill("router");
    assert_filled(&stack, 1);
    assert_eq!(stack.restarts("router"), 1);
}

#[test]
fn children_die_with_the_supervisor_and_unflushed_writes_survive() {
    let mut stack = started(plain_stack());
    let mut children = FUNCTIONS.map(|name| stack.proc(name)).to_vec();
    children.push(stack.proc("router"));
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    load.advance(1000);
    let (mut vhost, model) = load.finish();
    // The load flushes now and then. Nothing flushes these new clusters.
    vhost.write(model.span(), &[7; MIB]).unwrap();

    assert!(!children.iter().any(|child| child.has_ended()));
    assert_eq!(stack.stop(Signal::KILL).code, None);
    wait_until("the children to end", || children.iter().all(|child| child.has_ended()));

    stack.up();
    let mut vhost = stack.vhost("web.vhost");
    model.verify(&vhost.read(0, model.span()).unwrap());
    assert!(vhost.read(model.span(), MIB).unwrap() == [7; MIB]);
}

/// Kills a first `up` when `moment` returns, and asserts that the next makes a working stack.
fn resumes(mut stack: Stack, moment: impl FnOnce(&Stack, &mut Process)) {
    let mut first = Process::spawn(&mut stack.command("up"));
    moment(&stack, &mut first);
    first.signal(Signal::KILL);
    drop(first);
    stack.up();
    fill(&stack, 1);
    assert_filled(&stack, 1);
    stack.down();
}

#[test]
fn a_first_up_that_is_killed_at_any_moment_resumes() {
    const MOMENTS: u32 = 16;
    // The moments are spread over the time that it takes on this machine.
    let start = Instant::now();
    let (_stack, whole) = (started(plain_stack()), start.elapsed());
    for moment in 0..MOMENTS {
        resumes(plain_stack(), |_, _| thread::sleep(whole * moment / MOMENTS));
    }
}

#[test]
fn a_first_up_that_is_killed_inside_a_header_resumes() {
    for (layer, _) in STORES {
        resumes(small(&[layer]), |stack, up| {
            let has_begun =
                || fs::exists(stack.path("a.img")).unwrap() && stack.read_at("a.img", 0, 1) != [0];
            // `wait_until` backs off, and would miss the few flushes that a header takes.
            let start = Instant::now();
            while !has_begun() {
                assert!(up.is_running() && start.elapsed() < DEADLINE);
                thread::sleep(Duration::from_micros(50));
            }
        });
    }
}

#[test]
fn a_new_router_gets_the_same_file_whatever_has_its_name_now() {
    let stack = started(small(&[]));
    fill(&stack, 1);
    stack.rename("a.img", "moved.img");
    stack.write("a.img", vec![0; 32 * MIB]);
    stack.kill("router");
    assert_filled(&stack, 1);
}

#[test]
fn a_stop_just_after_the_routers_death_still_flushes() {
    let mut stack = started(small(&[SNAP]));
    fill(&stack, 1);
    // The pool commits what a dead process logged with a checkpoint, which rewrites its header.
    let header = stack.read_at("a.img", 0, 4096);
    stack.proc("router").kill();
    // `timeout` sends its signal twice. By the second, the supervisor may have ended.
    let supervisor = Proc(stack.supervisor().pid());
    (0..2).for_each(|_| supervisor.signal(Signal::TERM));
    stack.ended().ok();
    assert!(stack.read_at("a.img", 0, 4096) != header);
}

#[test]
fn a_luks_header_that_was_left_half_made_is_made_again_before_it_is_used() {
    let mut stack = used(small(&[CRYPT]));
    let mut sector =
        b"vblk is making a store here, and will begin again at its next start.\n".to_vec();
    sector.resize(512, 0);
    stack.write_at("a.img", 0, &sector);
    // A store is recorded only once it is whole.
    fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.up();
    assert_eq!(stack.read_at("a.img", 0, 4), b"LUKS");
}

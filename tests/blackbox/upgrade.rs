//! `vblk restart`. `guest.rs` has the router's under a guest, and `tests/hostile` bad executables.

use std::process::Command;

use vblk_testkit::{Load, MIB, Process, Stack, assert_says, wait_until};

use crate::{
    CRYPT, FUNCTIONS, VBLK, assert_filled, fill, luks_stack, plain_stack, small, started, used,
};

/// Replaces the executable as a package manager does.
fn install(stack: &Stack, from: &str) {
    stack.tool("cp").arg(from).arg("new").ok();
    stack.rename("new", "vblk");
}

fn up_from_a_copy(mut stack: Stack) -> Stack {
    install(&stack, VBLK);
    let mut up = Command::new("./vblk");
    up.arg("up").current_dir(stack.dir());
    stack.up_with(&mut up);
    stack
}

fn is_new(stack: &Stack, node: &str) -> bool {
    stack.proc(node).path("exe").read_link().unwrap() == stack.path("vblk")
}

#[test]
fn each_process_is_upgraded_when_asked_and_only_then() {
    let stack = up_from_a_copy(luks_stack());
    stack.rename("web.key", "away");
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    install(&stack, VBLK);
    for node in FUNCTIONS {
        load.advance(300);
        stack.kill(node);
        assert!(!is_new(&stack, node));
        assert_eq!(stack.run(&format!("restart {node}")).ok(), format!("restarted {node}\n"));
        assert!(is_new(&stack, node));
        load.advance(300);
        stack.kill(node);
        assert!(is_new(&stack, node));
    }
    let (vhost, model) = load.finish();
    assert_eq!(FUNCTIONS.map(|node| stack.restarts(node)), [3; 3]);

    drop(vhost);
    install(&stack, VBLK);
    stack.run("restart router").ok();
    assert!(FUNCTIONS.iter().chain(&["router"]).all(|node| is_new(&stack, node)));
    model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
}

#[test]
fn what_cannot_be_restarted_or_run_is_refused_and_disturbs_nothing() {
    let stack = up_from_a_copy(plain_stack());
    assert_says(&stack.run("restart nobody").fails(2), &["no node nobody"]);
    assert_says(&stack.run("restart a").fails(1), &["has no process"]);
    for (file, why) in [("/bin/true", "cannot work with"), ("vblk.toml", "cannot be run")] {
        install(&stack, file);
        assert_says(&stack.run("restart pool").fails(1), &[why]);
    }
    stack.rename("vblk", "away");
    assert_says(&stack.run("restart router").fails(1), &["cannot be opened"]);
    assert_eq!(["pool", "router"].map(|node| stack.restarts(node)), [0, 0]);
}

#[test]
fn a_kill_at_any_step_of_an_upgrade_loses_nothing() {
    let stack = started(plain_stack());
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    for step in 0..12 {
        let (node, victim) = (FUNCTIONS[step % 3], FUNCTIONS[step / 4]);
        let restart = Process::spawn(&mut stack.command(&format!("restart {node}")));
        std::thread::sleep(std::time::Duration::from_millis(step as u64));
        stack.kill_if_running(victim);
        restart.wait().ok();
        load.advance(100);
        // Or the kills would add up to a node that keeps dying.
        stack.run(&format!("restart {victim}")).ok();
    }
    load.finish();
}

#[test]
fn a_hung_router_is_replaced_also_after_a_restart_that_waits_for_it() {
    let stack = started(plain_stack());
    fill(&stack, 1);
    stack.proc("router").signal(vblk_testkit::Signal::STOP);
    let waiting = Process::spawn(&mut stack.command("restart pool"));
    stack.wait_for_state("pool", "restarting");
    stack.run("restart router").ok();
    waiting.wait().ok();
    assert_filled(&stack, 1);
}

#[test]
fn a_restart_that_a_node_does_not_survive_says_so() {
    let stack = started(small(&[crate::SNAP]));
    stack.open("a.img").set_len(MIB as u64).unwrap();
    assert_says(&stack.run("restart router").fails(1), &[r#"file "a" has failed"#]);
}

#[test]
fn a_failed_node_and_its_disk_get_another_chance() {
    let mut stack = used(small(&[CRYPT, crate::OTHER_DISK]));
    stack.rename("web.key", "away");
    stack.up();
    assert_says(&stack.run("restart secret").fails(1), &["web.key"]);
    stack.rename("away", "web.key");
    stack.run("restart secret").ok();
    assert_filled(&stack, 1);

    wait_until("it to be given up", || {
        stack.kill_if_running("secret");
        stack.node("secret")["state"] == "failed"
    });
    assert_says(&stack.run("status").ok(), &["keeps dying"]);
    let mut nbd = stack.nbd("web.nbd");
    nbd.read(0, 512).unwrap_err();
    stack.nbd("other.nbd").read(0, 512).unwrap();
    stack.run("restart secret").ok();
    nbd.read(0, 512).unwrap();
}

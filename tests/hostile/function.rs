//! A function that misbehaves harms no disk that is not above it.

use std::os::unix::fs::symlink;
use std::process::Command;

use vblk_testkit::{Load, MIB, Op, Stack, assert_same, assert_says, noise, wait_until};

use crate::misdeeds::POISON;
use crate::{VBLK, beside_a_load, shared_pool};

/// The disk `bad` is on a crypt node of this name.
fn config(name: &str) -> Stack {
    let stack = shared_pool();
    stack.set(&format!("crypt.{name} = {{ on = 'pool/bad', key_file = 'key', format = 'plain' }}"));
    stack.set(&format!("disk.bad.on = '{name}'"));
    stack.write("key", noise(1, 64));
    stack
}

/// Runs the stack from this program, whose functions are those of `misdeeds.rs`.
fn up(mut stack: Stack) -> Stack {
    let config = stack.path("vblk.toml");
    stack.up_with(Command::new(std::env::current_exe().unwrap()).env(crate::CONFIG, config));
    stack
}

/// Its requests fail, and the log says `why` if that costs it its life.
pub fn gets_errors(name: &str, why: Option<&str>) {
    let stack = up(config(name));
    beside_a_load(&stack, || {
        let mut bad = stack.nbd("bad.nbd");
        for _ in 0..3 {
            bad.write(0, &[1; 4096]).unwrap_err();
            bad.read(0, 4096).unwrap_err();
        }
    });
    assert_eq!(stack.restarts(name) > 0, why.is_some());
    stack.wait_for_log(why.as_slice());
}

/// `name` is `silent` for one that still answers pings.
pub fn never_answers(name: &str) {
    let stack = up(config(name));
    let mut bad = stack.vhost("bad.vhost");
    (0..64).for_each(|slot| bad.submit(slot, Op::Write(0, MIB)));
    bad.send();
    wait_until("a call", || stack.calls(name) > 0);
    beside_a_load(&stack, || {
        stack.run("snap create pool/good@now pool/bad@now").ok();
        wait_until("the watchdog", || name == "silent" || stack.restarts(name) > 0);
    });
}

pub fn poison_fails_alone_and_then_bars_its_volume() {
    let stack = up(shared_pool());
    let load = Load::start(stack.vhost("good.vhost"), 1, 32, 8 * MIB);
    let mut bad = stack.nbd("bad.nbd");
    for round in 1..=3 {
        bad.write(0, &noise(round, MIB)).unwrap();
        load.advance(200);
        bad.write(POISON, &[1; 512]).unwrap_err();
        load.advance(200);
    }
    stack.wait_for_state("bad", "failed");
    bad.read(0, 512).unwrap_err();
    bad.write(POISON, &[1; 512]).unwrap_err();
    assert_eq!(stack.restarts("pool"), 12);
    assert_eq!(["pool", "good"].map(|node| stack.node(node)["state"].clone()), ["degraded", "ok"]);
    assert_says(&stack.run("status").ok(), &["pool/bad", "vblk restart pool"]);
    stack.wait_for_log(&[&format!("Write of 512 bytes at {POISON}")]);

    stack.run("restart pool").ok();
    assert_same(&bad.read(0, MIB).unwrap(), &noise(3, MIB), "the volume that was barred");
    load.finish();
}

/// The real stack is upgraded to this program.
pub fn an_upgrade_goes_back(name: &str, why: &str) {
    let mut stack = config(name);
    let (installed, config) = (stack.path("vblk"), stack.path("vblk.toml"));
    symlink(VBLK, &installed).unwrap();
    stack.up_with(Command::new(&installed).arg("-c").arg(config).arg("up"));
    let load = Load::start(stack.vhost("bad.vhost"), 1, 32, 8 * MIB);
    load.advance(200);

    symlink(std::env::current_exe().unwrap(), stack.path("new")).unwrap();
    stack.rename("new", "vblk");
    let outcome = stack.run(&format!("restart {name}"));
    load.advance(200);
    load.finish();
    // One that crashes only at its first call has opened, and so the command may have ended.
    assert!(outcome.code == Some(1) || name == "garbage", "{outcome:?}");
    stack.wait_for_log(&["goes back to the executable before", why]);
    assert_eq!(stack.proc(name).path("exe").read_link().unwrap().as_os_str(), VBLK);
}

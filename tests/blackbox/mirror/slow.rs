//! A leg that is slow or frozen does not hold the disk.

use vblk_testkit::{Load, MIB, Stack, assert_says, wait_until};

use crate::files::host::Mount;
use crate::{MIRROR, assert_filled, fill, small, started};

/// A mirror whose legs are each on a file system of their own.
fn on_two_file_systems() -> ([Mount; 2], Stack) {
    let mounts = [(); 2].map(|()| Mount::new("ext4", 64 * MIB));
    let [a, b] = mounts.each_ref().map(|mount| mount.path("leg.img"));
    let paths = format!("file.a.path = {a:?}\nfile.b.path = {b:?}\nmirror.safe.timeout = 1");
    (mounts, started(small(&[MIRROR, &paths])))
}

#[test]
#[ignore = "needs root"]
fn a_frozen_leg_leaves_and_comes_back_by_itself() {
    let (mounts, stack) = on_two_file_systems();
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    for (mount, leg) in mounts.iter().zip(["a", "b"]) {
        load.advance(500);
        let frozen = mount.freeze();
        load.advance(2000);
        stack.wait_for_state("safe", "degraded");
        assert_says(
            &stack.run("status").ok(),
            &[&format!("leg {leg} was too slow"), "returns by itself"],
        );
        drop(frozen);
        stack.wait_for_state("safe", "ok");
    }
    let (_, model) = load.finish();
    for mount in &mounts {
        model.verify(&std::fs::read(mount.path("leg.img")).unwrap()[MIB..][..model.span()]);
    }
    assert_eq!((stack.restarts("safe"), &stack.node("safe")["detail"]), (0, &"".into()));
}

#[test]
#[ignore = "needs root"]
fn the_last_leg_is_waited_for_however_long_it_is_frozen() {
    let (mounts, stack) = on_two_file_systems();
    let first = mounts[0].freeze();
    fill(&stack, 1);
    let second = mounts[1].freeze();
    std::thread::scope(|scope| {
        let mut disk = stack.nbd("web.nbd");
        let writer = scope.spawn(move || disk.write(8 * MIB, &[7; 4096]));
        std::thread::sleep(std::time::Duration::from_secs(3));
        assert!(!writer.is_finished());
        drop((first, second));
        writer.join().unwrap().unwrap();
    });
    wait_until("both legs", || stack.node("safe")["state"] == "ok");
    assert_filled(&stack, 1);
}

#[test]
#[ignore = "needs root"]
fn a_mirror_restarts_and_drops_a_leg_that_is_still_frozen() {
    let (mounts, stack) = on_two_file_systems();
    let _frozen = mounts[1].freeze();
    fill(&stack, 1);
    stack.kill("safe");
    fill(&stack, 2);
    crate::reload::reload(
        &stack,
        "mirror.safe.on = ['a']\ndisk.rest = { on = 'b', nbd = 'rest.nbd', read_only = true }",
    );
    assert_filled(&stack, 2);
}

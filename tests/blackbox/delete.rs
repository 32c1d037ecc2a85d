//! `snap delete`, and the space that it frees.

use std::thread;

use vblk_testkit::{KIB, Load, MIB, Stack, assert_same, assert_says, noise, wait_until};

use crate::snap::{names, pool};
use crate::{SNAP, assert_filled, fill, small, started};

/// The bytes in use, once nothing is left to free.
pub fn used(stack: &Stack) -> usize {
    wait_until("the space to be freed", || pool(stack)["deleting"] == 0);
    pool(stack)["used"].as_u64().unwrap().try_into().unwrap()
}

#[test]
fn a_deleted_snapshot_frees_what_only_it_held_and_its_name() {
    let mut stack = started(small(&[SNAP]));
    for (seed, name) in [(1, "first"), (2, "second"), (3, "third")] {
        fill(&stack, seed);
        stack.run(&format!("snap create pool/web@{name}")).ok();
    }
    let before = used(&stack);
    assert_eq!(stack.run("snap delete pool/web@first").ok(), "deleted pool/web@first\n");
    // Its data, and the one node of its map.
    assert_eq!(before - used(&stack), 2 * MIB + 64 * KIB);
    stack.run("snap delete pool/web@third").ok();
    assert_eq!(before - used(&stack), 2 * MIB + 64 * KIB, "the volume shares all of that one");

    stack.run("snap create pool/web@first").ok();
    stack.set("disk.past = { on = 'pool/web@second', nbd = 'past.nbd' }");
    stack.restart();
    assert_eq!(names(&stack), ["pool/web", "pool/web@second", "pool/web@first"]);
    assert_same(&stack.nbd("past.nbd").read(0, 2 * MIB).unwrap(), &noise(2, 2 * MIB), "the second");
    assert_filled(&stack, 3);
}

#[test]
fn nothing_that_a_config_names_is_deleted_and_a_volume_only_when_asked() {
    let mut stack =
        started(small(&[SNAP, "snap.pool.volumes.old = '8M'\ndisk.web.on = 'pool/old'"]));
    fill(&stack, 1);
    stack.run("snap create pool/old@kept").ok();
    let refuses = |stack: &Stack, args: &str, code, why: &str| {
        assert_says(&stack.run(&format!("snap delete {args}")).fails(code), &[why]);
    };
    refuses(&stack, "pool/web", 2, "--volume");
    refuses(&stack, "--volume pool/old@kept", 2, "POOL/VOLUME");
    refuses(&stack, "nowhere/old@kept", 2, "nowhere");
    refuses(&stack, "pool/old@never", 1, "no snapshot old@never");
    refuses(&stack, "--volume pool/web", 1, "names pool/web");
    stack.unset("snap.pool.volumes.old");
    stack.set("disk.web.on = 'pool/old@kept'");
    refuses(&stack, "pool/old@kept", 1, "vblk.toml names");
    refuses(&stack, "--volume pool/old", 1, "running stack's config names");

    stack.set("disk.web.on = 'pool/web'");
    stack.restart();
    refuses(&stack, "--volume pool/old", 1, "old@kept");
    stack.run("snap delete pool/old@kept").ok();
    stack.run("snap delete --volume pool/old").ok();
    assert_eq!((names(&stack), used(&stack)), (vec!["pool/web".into()], 64 * KIB));

    stack.set("snap.pool.volumes.old = '8M'\ndisk.web.on = 'pool/old'");
    stack.run("forget web").ok();
    stack.restart();
    assert!(stack.nbd("web.nbd").read_all().unwrap().iter().all(|byte| *byte == 0));
}

#[test]
fn a_full_pool_deletes_and_then_takes_writes_again() {
    for when_full in ["wait", "fail"] {
        let keys = format!("file.a.size = '8M'\nsnap.pool.when_full = '{when_full}'");
        let (stack, data) = (started(small(&[SNAP, &keys])), noise(2, 4 * MIB));
        let mut nbd = stack.nbd("web.nbd");
        nbd.write(0, &noise(1, 4 * MIB)).unwrap();
        stack.run("snap create pool/web@old").ok();
        thread::scope(|scope| {
            let writer = scope.spawn(|| nbd.write(0, &data));
            stack.wait_for_state("pool", "full");
            wait_until("the write to fail", || when_full == "wait" || writer.is_finished());
            stack.run("snap delete pool/web@old").ok();
            assert_eq!(writer.join().unwrap().is_ok(), when_full == "wait");
        });
        nbd.write(0, &data).unwrap();
        assert_same(&nbd.read(0, data.len()).unwrap(), &data, "the volume");
        stack.wait_for_state("pool", "ok");
    }
}

#[test]
fn freeing_a_deep_map_goes_on_after_kills_and_under_load() {
    let keys = "file.a.size = '128M'\nsnap.pool = { cluster_size = '4K', volumes.web = '1T' }";
    let stack = started(small(&[SNAP, keys]));
    let (mut nbd, places) = (stack.nbd("web.nbd"), || (1..2000).map(|index| index * 500 * MIB));
    places().for_each(|at| nbd.write(at, &[1; 512]).unwrap());
    stack.vhost("web.vhost").write(0, &noise(1, 8 * MIB)).unwrap();
    let alone = used(&stack);

    stack.run("snap create pool/web@old").ok();
    places().filter(|at| at % 3 != 0).for_each(|at| nbd.write(at, &[2; 512]).unwrap());
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    load.advance(500);
    stack.run("snap delete pool/web@old").ok();
    stack.kill("pool");
    stack.kill("pool");
    let (mut vhost, _) = load.finish();
    vhost.write(0, &noise(1, 8 * MIB)).unwrap();
    assert_eq!(used(&stack), alone);
    places().for_each(|at| assert_eq!(nbd.read(at, 512).unwrap()[0], 1 + u8::from(at % 3 != 0)));
}

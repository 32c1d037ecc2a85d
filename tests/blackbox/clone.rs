//! `snap clone` and `snap rollback`.

use serde_json::Value;
use vblk_testkit::{Load, MIB, Signal, Stack, assert_same, assert_says, noise};

use crate::check::assert_sound;
use crate::delete::used;
use crate::snap::names;
use crate::{FILLED, SNAP, assert_filled, fill, small, started};

/// A second volume in the pool, for a load.
pub const BUSY: &str = r#"
file.a.size = "128M"
snap.pool.volumes.busy = "16M"
disk.busy = { on = "pool/busy", vhost_user = "busy.vhost" }
"#;

pub fn load(stack: &Stack, socket: &str) -> Load {
    let load = Load::start(stack.vhost(socket), 7, 16, 8 * MIB);
    load.advance(300);
    load
}

#[test]
fn a_clone_copies_nothing_and_goes_its_own_way_also_once_its_snapshot_is_gone() {
    let mut stack = started(small(&[SNAP, "file.a.size = '128M'"]));
    let before = noise(1, 16 * MIB);
    stack.nbd("web.nbd").write(0, &before).unwrap();
    stack.run("snap create pool/web@gold").ok();
    let taken = used(&stack);
    assert_eq!(stack.run("snap clone pool/web@gold pool/one").ok(), "made pool/one\n");
    assert_eq!(used(&stack), taken);
    assert_eq!(stack.read_at("a.img", 14, 2), [2, 0], "earlier releases must refuse it");
    let web = load(&stack, "web.vhost");
    stack.run("snap clone pool/web@gold pool/two").ok();
    web.advance(300);
    drop(web.finish());

    drop(stack.stop(Signal::KILL));
    // One is listed, and larger than its snapshot; the other is not listed.
    stack.set("snap.pool.volumes.one = '1G'\ndisk.one = { on = 'pool/one', vhost_user = 'one' }");
    stack.set("disk.two = { on = 'pool/two', nbd = 'two' }");
    stack.up();
    assert_same(&stack.vhost("one").read(0, 16 * MIB).unwrap(), &before, "the first clone");
    let loads = [load(&stack, "web.vhost"), Load::start(stack.vhost("one"), 8, 16, 16 * MIB)];
    stack.run("snap delete pool/web@gold").ok();
    loads[1].advance(500);
    stack.kill("pool");
    loads[1].advance(500);
    assert_eq!(loads.map(|load| load.finish().0.size()), [16 * MIB, 1024 * MIB]);
    assert_same(&stack.nbd("two").read_all().unwrap(), &before, "the second clone");
    assert_sound(&stack);
}

#[test]
fn rollback_keeps_later_snapshots_and_the_size_and_frees_the_rest() {
    let mut stack = started(small(&[SNAP, BUSY]));
    fill(&stack, 1);
    stack.run("snap create pool/web@early").ok();
    // Large enough to need a deeper map than the snapshot has.
    stack.set("snap.pool.volumes.web = '1T'");
    stack.restart();
    let far = 900 << 30;
    fill(&stack, 2);
    stack.nbd("web.nbd").write(far, &[2; 512]).unwrap();
    stack.run("snap create pool/web@late").ok();
    fill(&stack, 3);
    assert_filled(&stack, 3);

    let busy = load(&stack, "busy.vhost");
    assert_eq!(stack.run("snap rollback pool/web@early").ok(), "rolled back to pool/web@early\n");
    assert_filled(&stack, 1);
    assert_eq!(stack.nbd("web.nbd").read(far, 512).unwrap(), [0; 512]);
    fill(&stack, 4);
    stack.run("snap rollback pool/web@late").ok();
    stack.kill("pool");
    busy.advance(300);
    drop(busy.finish());
    assert_filled(&stack, 2);
    assert_eq!(stack.nbd("web.nbd").read(far, 512).unwrap(), [2; 512]);

    let taken = used(&stack);
    fill(&stack, 5);
    stack.run("snap rollback pool/web@late").ok();
    assert_eq!(used(&stack), taken);
    stack.run("snap rollback pool/web@early").ok();
    assert_filled(&stack, 1);
    assert_sound(&stack);
}

#[test]
fn rollback_waits_for_clients_to_leave_and_restarts_what_is_above() {
    let stack = started(crate::luks_stack());
    crate::reload::reload(
        &stack,
        "snap.pool.volumes.busy = '16M'\ndisk.busy = { on = 'pool/busy', vhost_user = 'busy.vhost' }",
    );
    fill(&stack, 1);
    stack.run("snap create pool/web@one").ok();
    fill(&stack, 2);
    let (busy, client, pids) = (
        load(&stack, "busy.vhost"),
        stack.vhost("web.vhost"),
        ["secret", "pool"].map(|it| stack.pid(it)),
    );
    assert_says(
        &stack.run("snap rollback pool/web@one").fails(1),
        &["a client is attached to disk \"web\""],
    );
    assert_filled(&stack, 2);
    drop(client);
    stack.run("snap rollback pool/web@one").ok();
    assert_filled(&stack, 1);
    assert!(stack.pid("secret") != pids[0] && stack.pid("pool") == pids[1]);
    busy.finish();
}

#[test]
fn a_full_pool_rolls_back_and_then_has_room() {
    let stack = started(small(&[SNAP, "file.a.size = '8M'\nsnap.pool.when_full = 'fail'"]));
    fill(&stack, 1);
    stack.run("snap create pool/web@small").ok();
    stack.nbd("web.nbd").write(0, &noise(2, 8 * MIB)).unwrap_err();
    stack.wait_for_state("pool", "full");
    assert_sound(&stack);
    stack.run("snap clone pool/web@small pool/copy").ok();
    stack.run("snap rollback pool/web@small").ok();
    stack.wait_for_state("pool", "ok");
    assert_filled(&stack, 1);
    fill(&stack, 3);
    assert_filled(&stack, 3);
    assert_sound(&stack);
}

#[test]
fn every_snap_command_works_with_the_stack_down() {
    let mut stack = crate::used(crate::plain_stack());
    stack.run("snap create pool/web@one").ok();
    stack.up();
    fill(&stack, 2);
    stack.down();
    let diff: Value = stack.run("snap diff pool/web@one pool/web").ok().parse().unwrap();
    assert_eq!(diff[0]["length"], FILLED);
    stack.run("snap clone pool/web@one pool/copy").ok();
    stack.run("snap rollback pool/web@one").ok();
    stack.run("snap delete pool/web@one").ok();
    assert_eq!(names(&stack), ["pool/web", "pool/copy"]);
    stack.run("snap delete --volume pool/copy").ok();
    assert_sound(&stack);
    assert_filled(&started(stack), 1);
}

#[test]
fn a_wrong_name_is_refused_with_the_cause() {
    let stack = started(small(&[SNAP]));
    stack.run("snap create pool/web@one").ok();
    for (args, code, cause) in [
        ("clone pool/web pool/new", 2, "not POOL/VOLUME@NAME"),
        ("clone pool/web@one lake/new", 2, "in the pool of its snapshot"),
        ("clone pool/web@one pool/new@x", 2, "pool/new@x"),
        ("clone pool/web@two pool/new", 1, "no snapshot web@two"),
        ("clone pool/web@one pool/web", 1, "web exists already"),
        ("rollback pool/web", 2, "not POOL/VOLUME@NAME"),
        ("rollback pool/web@two", 1, "no snapshot web@two"),
        ("diff web pool/web", 2, "web is not POOL/VOLUME"),
        ("diff pool/web lake/web", 2, "not in one pool"),
        ("diff pool/web pool/logs", 1, "no volume logs"),
        ("check lake", 2, "no [snap.lake]"),
    ] {
        assert_says(&stack.run(&format!("snap {args}")).fails(code), &[cause]);
    }
    assert_eq!(names(&stack), ["pool/web", "pool/web@one"]);
}

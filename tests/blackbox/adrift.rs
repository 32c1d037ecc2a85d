//! Files that are deleted under a running stack, which then has the last copy of a disk or its key.

use std::fs;

use vblk_testkit::{Stack, assert_says};

use crate::{MIRROR, assert_filled, fill, luks_stack, small, started};

#[track_caller]
fn assert_is_refused(stack: &Stack, command: &str, cause: &str) {
    let says = [cause, "disk \"web\" would lose its data", "nothing was changed"];
    assert_says(&stack.run(command).fails(1), &says);
    assert_filled(stack, 1);
}

#[test]
fn a_reload_closes_a_deleted_file_only_by_force_or_with_its_disk() {
    let deleted = || {
        let stack = started(small(&[crate::OTHER_DISK]));
        fill(&stack, 1);
        stack.write("backup.img", stack.read("a.img"));
        fs::remove_file(stack.path("a.img")).unwrap();
        stack
    };
    let stack = deleted();
    for change in ["file.a.read_only = true", "file.a = { read_only = false, path = 'backup.img' }"]
    {
        stack.set(change);
        assert_is_refused(&stack, "reload", "its file has been deleted");
    }
    stack.run("reload --force").ok();

    let stack = deleted();
    stack.unset("file.a");
    stack.unset("disk.web");
    stack.run("reload").ok();
}

#[test]
fn a_reload_follows_a_file_that_has_been_moved() {
    let stack = started(small(&[]));
    fill(&stack, 1);
    stack.rename("a.img", "moved.img");
    stack.set("file.a.path = 'moved.img'");
    stack.run("reload").ok();
    assert_filled(&stack, 1);
}

#[test]
fn a_mirror_whose_files_are_all_deleted_is_saved_one_leg_at_a_time() {
    let mut stack = started(small(&[MIRROR, "mirror.safe.resync_rate = '64K'"]));
    fill(&stack, 1);
    ["a.img", "b.img"].iter().for_each(|name| fs::remove_file(stack.path(name)).unwrap());
    assert!(!stack.run("status").ok().contains("--overwrite"));
    assert_is_refused(&stack, "reload --overwrite a --overwrite b", "its file has been deleted");

    // A leg that is being filled is no copy yet.
    stack.run("reload --overwrite a").ok();
    assert_is_refused(&stack, "reload --overwrite b", "its file has been deleted");
    assert_says(&stack.run("down").fails(1), &["last copy"]);

    stack.unset("mirror.safe.resync_rate");
    stack.run("reload").ok();
    vblk_testkit::wait_until("the copy", || stack.node("web")["state"] == "ok");
    stack.run("reload --overwrite b").ok();
    stack.run("mirror wait safe").ok();
    stack.restart();
    assert_filled(&stack, 1);
}

#[test]
fn a_crypt_node_whose_key_file_is_gone_is_not_closed_unasked() {
    let mut stack = started(luks_stack());
    fill(&stack, 1);
    stack.run("snap create pool/web@old").ok();
    stack.rename("web.key", "away.key");
    assert_is_refused(&stack, "snap rollback pool/web@old", "web.key is missing");
    assert_says(&stack.run("status").ok(), &["put its key file back"]);
    assert_says(&stack.run("down").fails(1), &["its key"]);

    stack.unset("crypt.secret");
    stack.set("crypt.hidden = { on = 'pool/web', key_file = 'web.key' }\ndisk.web.on = 'hidden'");
    assert_is_refused(&stack, "reload", "web.key is missing");
    stack.set("crypt.hidden.key_file = 'away.key'");
    stack.run("reload").ok();
    stack.restart();
    assert_filled(&stack, 1);
}

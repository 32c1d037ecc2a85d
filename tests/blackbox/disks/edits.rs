//! Commands beside a person who edits the config's files.

use std::fs;

use vblk_testkit::assert_says;

use super::{HOST, assert_filled, files, fill, fragment, refused, volume_names};
use crate::up;

#[test]
fn disk_of_another_file_or_shape_is_left_to_its_author() {
    let stack = up(HOST);
    for command in ["set main iops=1", "resize main 1G", "delete main --yes"] {
        refused(&stack, &format!("disk {command}"), 1, &["is defined in", "vblk.toml"]);
    }
    refused(&stack, "disk create main --pool pool --size 1M", 1, &["[disk.main] already"]);

    fs::create_dir(stack.path("vblk.d")).unwrap();
    let by_hand = "snap.pool.volumes.other = '1M'\ndisk.web = { on = 'pool/other', iops = 7 }\n";
    stack.write("vblk.d/web.toml", by_hand);
    stack.run("reload").ok();
    for command in ["resize web 1G", "delete web --yes"] {
        refused(&stack, &format!("disk {command}"), 1, &["not as `disk create` writes it"]);
    }
    refused(&stack, "disk create web --pool pool --size 1M", 1, &["has not made it"]);
    stack.run("disk set web iops=8").ok();
    assert_eq!(fragment(&stack, "web"), by_hand.replace('7', "8"));
}

#[test]
fn comments_are_kept_even_before_a_reload() {
    let stack = up(HOST);
    stack.run("disk create web --pool pool --size 1M --set iops=7").ok();
    let commented = fragment(&stack, "web")
        .replace("iops = 7", "# agreed by phone\niops = 7 # for now")
        .replace("web = \"1M\"", "web = \"1M\" # ticket 12");
    stack.write("vblk.d/web.toml", &commented);
    stack.run("disk set web iops=8").ok();
    stack.run("disk resize web 2M").ok();
    let expected = commented.replace("= 7 #", "= 8 #").replace("\"1M\" #", "\"2M\" #");
    assert_eq!(fragment(&stack, "web"), expected);
}

#[test]
fn edit_that_was_not_reloaded_is_neither_applied_nor_lost() {
    let stack = up(HOST);
    stack.run("disk create web --pool pool --size 1M").ok();
    stack.set("file.new = { path = 'new.img', size = '1M' }");
    stack.write("vblk.d/web.toml", fragment(&stack, "web") + "serial = 'edited'\n");
    stack.write("vblk.d/placed.toml", "");
    stack.run("disk create other --pool pool --size 1M").ok();
    assert!(!stack.path("new.img").exists());
    assert_eq!(stack.node("web")["serial"], "web");
    for command in [
        "set web iops=1",
        "resize web 2M",
        "delete web --yes",
        "create placed --pool pool --size 1M",
    ] {
        refused(&stack, &format!("disk {command}"), 1, &["run `vblk reload` first"]);
    }
    stack.run("reload").ok();
    assert_eq!(stack.node("web")["serial"], "edited");
    stack.run("disk resize web 2M").ok();
}

#[test]
fn command_leaves_no_config_that_the_next_start_refuses() {
    let mut stack = up(HOST);
    stack.run("disk create web --pool pool --size 1M").ok();
    stack.run("snap create pool/web@gold").ok();
    stack.set("disk.later = { on = 'pool/web@gold', nbd = 'later.nbd' }");
    let next_start = "the next start would refuse";
    refused(&stack, "disk create later --pool pool --size 1M", 2, &[next_start, "used twice"]);
    refused(&stack, "disk set web nbd=later.nbd", 2, &[next_start, "is already the `nbd`"]);
    refused(&stack, "disk delete web --yes", 1, &["on one of its snapshots"]);

    stack.write("vblk.d/typo.toml", "[disk");
    refused(&stack, "disk create x --pool pool --size 1M", 2, &["mend the config", "typo.toml:1"]);
    assert_says(&stack.run("disk list").ok(), &["web"]);
    fs::remove_file(stack.path("vblk.d/typo.toml")).unwrap();
    stack.restart();
    refused(&stack, "disk delete web --yes", 1, &["on one of its snapshots"]);
}

#[test]
fn fragment_that_is_removed_by_hand_leaves_its_volume() {
    let stack = up(HOST);
    stack.run("disk create web --pool pool --size 1M").ok();
    fill(&stack, "web", 1);
    stack.rename("vblk.d/web.toml", "web.toml");
    stack.run("reload --force").ok();
    assert_eq!(stack.run("disk delete web --yes").ok(), "there is no disk \"web\"\n");
    refused(&stack, "disk create web --pool pool --size 1M", 1, &["pool/web exists"]);
    assert!(files(&stack).is_empty() && volume_names(&stack) == ["web"]);
    stack.rename("web.toml", "vblk.d/web.toml");
    stack.run("reload").ok();
    assert_filled(&stack, "web", 1);
}

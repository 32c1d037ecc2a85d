//! A system whose root is on vblk. The host's `root.rs` says which drives each phase has.

use std::fs;

use serde_json::json;

use crate::load::{Load, advance, check_files};
use crate::system::*;

const VBLK: &str = "vblk -c /scheme/vblk/root.toml";
/// Stands for all that an upgrade changes.
const VERSION: &str = "/etc/version";
const FILES: &str = "/test/load";

#[track_caller]
fn assert_version(expected: &str) {
    assert_eq!(fs::read_to_string(VERSION).unwrap(), expected);
}

fn mirror_state() -> String {
    node(ROOT, "drives").unwrap()["state"].as_str().unwrap().into()
}

fn wait_for_the_resync() {
    show(&format!("{VBLK} mirror wait drives"));
}

pub fn upgrade() {
    show(&format!("{VBLK} status"));
    assert_eq!(mirror_state(), "ok");
    assert_eq!(list("/scheme/vdisk"), ["guest"]);
    refused(&format!("{VBLK} down"), "the root file system is on this stack");
    ok("the root is on crypt, snap and a mirror, and the default stack is on the root");

    fs::write(VERSION, "old").unwrap();
    show("vblk root snapshot before");
    fs::write(VERSION, "new").unwrap();
    let loads = [Load::on_files(FILES)];
    let victims = [
        (ROOT, "secret"),
        (ROOT, "pool"),
        (ROOT, "drives"),
        (ROOT, "router"),
        (BOOT_DRIVE, "nvmed"),
        (A, "router"),
    ];
    for (of, name) in victims {
        advance(&loads);
        kill(of, name);
        advance(&loads);
        ok(&format!("the root goes on after the death of {}", title(of, name)));
    }
    Load::finish_all(loads);
    wait_for("the mirror", || (mirror_state() == "ok").then_some(()));
}

pub fn degraded() {
    show(&format!("{VBLK} status"));
    assert_eq!(mirror_state(), "degraded");
    assert_version("new");
    check_files(FILES);
    fs::write(VERSION, "degraded").unwrap();
    show("vblk root snapshot degraded");
    run("vblk root snapshot third");
    refused("vblk root snapshot fourth", "room for 3 snapshots");
    run(&format!("{VBLK} snap delete pool/root@third"));
    // The next boot has to find no mark.
    run("vblk root rollback before --yes");
    run("vblk root rollback --cancel");
    fs::write(VERSION, "newest").unwrap();
    ok("the root boots from one drive, and takes no snapshot that could fill its pool");
}

pub fn resynced() {
    assert_version("newest");
    wait_for_the_resync();
    assert!(show(&format!("{VBLK} mirror scrub drives")).contains("identical"));
    refused("vblk root rollback never --yes", "it has: before, degraded");
    show("vblk root rollback before --yes");
    ok("the drive that is back is brought up to date");
}

pub fn rolled_back() {
    assert_version("old");
    assert!(!fs::exists(FILES).unwrap());
    assert!(!call(ROOT, "snap.list", json!({})).to_string().contains("rollback@"));
    show(&format!("{VBLK} snap list"));
    fs::write(VERSION, "left alone").unwrap();
    run("vblk root snapshot of-the-left");
    ok("the upgrade is undone, once");
}

pub fn chosen() {
    assert_version("degraded");
    assert!(run(&format!("{VBLK} snap list")).contains("of-the-left"));
    wait_for_the_resync();
    ok("of two drives that disagree the chosen one is kept, and the console rolls back");
}

pub fn replaced() {
    assert_version("degraded");
    show(&format!("{VBLK} status"));
    if mirror_state() == "degraded" {
        show(&format!("{VBLK} reload --overwrite drive1/1p4"));
    }
    wait_for_the_resync();
    ok("a new drive takes the place of a lost one");
}

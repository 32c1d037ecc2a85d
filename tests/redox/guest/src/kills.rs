//! Killing and stopping each process, under mounted file systems and other verifying loads.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use rustix::process::Signal;
use serde_json::json;

use crate::lab::signal;
use crate::load::{Load, advance, check_files};
use crate::system::*;
use crate::{disks, vm};

const MOUNTED: &str = "/scheme/test/load";
const ON_THE_ROOT: &str = "/test/load";

fn writer(disk: &str) -> Arc<fs::File> {
    open_to_write(&format!("/scheme/vdisk/{disk}")).unwrap().into()
}

pub fn run() {
    disks::mount();
    let (plain, other) = (writer("plain"), writer("other"));
    let loads = [
        Load::on_files(MOUNTED),
        Load::on_files(ON_THE_ROOT),
        Load::by_ring("/scheme/vdisk/ring"),
        Load::plain(&plain, 0),
        Load::plain(&plain, 1),
        Load::plain(&other, 0),
    ];
    let victims = [
        (MAIN, "fs-key"),
        (MAIN, "ring-key"),
        (MAIN, "pool"),
        (MAIN, "safe"),
        (MAIN, "c"),
        (MAIN, "router"),
        (A, "nvmed"),
        (B, "nvmed"),
        (A, "router"),
        (BOOT_DRIVE, "nvmed"),
        (BOOT_DRIVE, "router"),
    ];
    advance(&loads);
    for (round, (of, name)) in victims.into_iter().enumerate() {
        // After a snapshot every write allocates again, so snap too dies with work in hand.
        call(MAIN, "snap.create", json!({"snapshots": [format!("pool/ring@{round}")]}));
        kill(of, name);
        advance(&loads);
        ok(&format!("RedoxFS goes on after the death of {}", title(of, name)));
        call(MAIN, "snap.delete", json!({"snapshot": format!("pool/ring@{round}")}));
    }
    assert_eq!(open_to_write("/scheme/vdisk/fs").unwrap_err().raw_os_error(), Some(NO_LOCK));
    call(MAIN, "restart", json!({"node": "router"}));
    advance(&loads);
    let [mounted, root, ring, plain @ ..] = loads.map(Load::finish);
    wait_for("the mirror", || node(MAIN, "safe").filter(|it| it["state"] == "ok"));
    show("vblk status");
    let plain: u64 = plain.iter().sum();
    ok(&format!(
        "no error in {mounted} files on the stack, {root} on the root, {ring} requests by ring and {plain} plain writes"
    ));

    call(MAIN, "down", json!({}));
    assert!(
        fs::read(format!("{A}/1")).unwrap()[1 << 20..]
            == fs::read(format!("{B}/1")).unwrap()[1 << 20..]
    );
    ok("the legs are identical");
}

/// Stops a process. Its supervisor has to replace it.
fn hang(of: &str, name: &str, loads: &[Load]) {
    let old = pid(of, name);
    signal(old, Signal::STOP);
    wait_for("its successor", || {
        node(of, name).filter(|it| it["pid"].is_u64() && it["pid"] != old)
    });
    advance(loads);
    ok(&format!("{} is replaced when it hangs", title(of, name)));
}

/// Adds the disk `foreign`, on a daemon that is not ours, and returns that daemon's pid. It is a
/// RedoxFS with one file, because Redox's own nvmed does not survive being stopped.
fn add_foreign_disk() -> u64 {
    super::system::run(&format!("redoxfs-mkfs {STOCK}/1"));
    assert!(
        Command::new("redoxfs")
            .args([&format!("{STOCK}/1"), "disk.foreign"])
            .status()
            .unwrap()
            .success()
    );
    fs::write("/scheme/disk.foreign/1", vec![0; 4 << 20]).unwrap();
    let config = fs::read_to_string("/etc/vblk.toml").unwrap();
    let more = "remote.far.url = '/scheme/disk.foreign/1'\ndisk.foreign.on = 'far'\n";
    fs::write("/etc/vblk.toml", format!("{config}{more}")).unwrap();
    call(MAIN, "reload", json!({}));
    fs::write("/etc/vblk.toml", config).unwrap();
    let all = fs::read_to_string("/scheme/sys/context").unwrap();
    let daemons = all.lines().filter(|line| line.ends_with("/redoxfs"));
    daemons.map(|line| line.split_whitespace().next().unwrap().parse().unwrap()).max().unwrap()
}

/// Follows [`run`], after a power cut.
pub fn hangs() {
    disks::check_files_and_snapshot();
    [MOUNTED, ON_THE_ROOT].into_iter().for_each(check_files);
    ok("the files that were written during the kills are there after a power cut");

    let daemon = add_foreign_disk();
    let (loads, other) =
        ([Load::on_files(MOUNTED), Load::on_files(ON_THE_ROOT)], writer("foreign"));
    let stuck: Vec<_> = (0..4).map(|lane| Load::plain(&other, lane)).collect();
    advance(&stuck);
    signal(daemon, Signal::STOP);
    advance(&loads);
    // The next router's remote has to open the hung driver's disk again.
    kill(MAIN, "router");
    advance(&loads);
    let before: Vec<_> = stuck.iter().map(Load::rounds).collect();
    assert_eq!(fs::read("/scheme/vdisk/part").unwrap().len(), 2 << 20);
    call(MAIN, "snap.create", json!({"snapshots": ["pool/fs@hung"]}));
    assert_ne!(node(MAIN, "far").unwrap()["state"], "ok");
    assert_eq!(stuck.iter().map(Load::rounds).collect::<Vec<_>>(), before);
    signal(daemon, Signal::CONT);
    advance(&stuck);
    Load::finish_all(stuck);
    ok("while a foreign driver hangs only its disk waits, across a router's death too");

    hang(MAIN, "router", &loads);
    hang(BOOT_DRIVE, "nvmed", &loads);
    Load::finish_all(loads);
}

pub fn under_a_guest() {
    let victims = [
        (MAIN, "plain-key"),
        (MAIN, "pool"),
        (MAIN, "safe"),
        (MAIN, "router"),
        (A, "nvmed"),
        (A, "router"),
    ];
    vm::run_linux("plain", || {
        for (of, name) in victims {
            kill(of, name);
            let served = || call(MAIN, "metrics", json!({})).to_string();
            let before = served();
            wait_for("the guest's next request", || (served() != before).then_some(()));
            println!("killed {}", title(of, name));
        }
    });
    ok("a Linux guest under RVVM outlives crypt, snap, mirror, nvmed and both routers");
}

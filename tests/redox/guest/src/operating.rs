//! What an operator does to a running stack: a classifier, a reload, and watching.

use std::fs;
use std::os::unix::fs::FileExt;
use std::thread;

use serde_json::json;
use vblk_redox_guest::{MIB, noise};

use crate::system::*;

const DISK: &str = "/scheme/vdisk/plain";

fn classifier() {
    let disk = open_to_write(DISK).unwrap();
    disk.write_all_at(&noise(7, 2 * MIB), 0).unwrap();
    show("vblk classifier load plain /test/protect.o");
    show("vblk classifier set plain ranges 0 0 1M");
    let written = || [0, 1 << 20].map(|at| disk.write_all_at(&[1; 4096], at).is_ok());
    assert_eq!(written(), [false, true]);
    kill(MAIN, "plain-key");
    assert_eq!(written(), [false, true]);
    assert_eq!(show("vblk classifier get plain refused 0").trim(), "2");
    assert!(
        fs::read(DISK)
            .unwrap()
            .starts_with(&[noise(7, 2 * MIB)[..MIB].to_vec(), vec![1; 4096]].concat())
    );
    run("vblk classifier unload plain");
    assert_eq!(written(), [true, true]);
    ok("a classifier is loaded, refuses writes to its range, counts them, and is unloaded");
}

fn reload() {
    let config = fs::read_to_string("/etc/vblk.toml").unwrap();
    run("vblk snap create pool/ring@gold");
    run("vblk snap clone pool/ring@gold pool/copy");
    let more = "slice.half = { on = 'pool/copy', size = '4M' }\ndisk.copy.on = 'half'\n";
    fs::write("/etc/vblk.toml", format!("{config}{more}")).unwrap();
    assert!(show("vblk reload").contains("added half, copy"));
    fs::write("/scheme/vdisk/copy", noise(8, 4 * MIB)).unwrap();
    assert!(fs::read("/scheme/disk.vblk/copy").unwrap() == noise(8, 4 * MIB));
    fs::write("/etc/vblk.toml", config).unwrap();
    assert!(show("vblk reload").contains("removed"));
    assert!(!list("/scheme/vdisk").contains(&"copy".into()));
    run("vblk snap delete --volume pool/copy");
    run("vblk snap delete pool/ring@gold");
    show("vblk snap check pool");
    show("vblk mirror scrub safe");
    ok(
        "a reload adds a disk on a slice of a clone and removes it; the pool and the legs are sound",
    );
}

fn watching() {
    assert!(show("vblk top plain -n 1").contains("plain-key"));
    assert!(run("vblk metrics").contains("vblk_disk_request_duration_seconds_count"));
    let disk = open_to_write(DISK).unwrap();
    let trace = thread::scope(|scope| {
        let trace = scope.spawn(|| call(MAIN, "trace", json!({"disk": "plain", "seconds": 3})));
        while !trace.is_finished() {
            disk.read_exact_at(&mut [0; 4096], 0).unwrap();
        }
        trace.join().unwrap()
    });
    let crypt = &trace["requests"][0]["hops"][0];
    assert_eq!([&crypt["node"], &crypt["hops"][0]["node"]], ["plain-key", "pool"], "{crypt}");
    ok(&format!(
        "top and metrics work, and a trace has {} requests",
        trace["requests"].as_array().unwrap().len()
    ));
}

pub fn run_all() {
    classifier();
    reload();
    watching();
}

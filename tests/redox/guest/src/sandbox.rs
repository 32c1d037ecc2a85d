//! What a sandboxed process can reach.

use std::fs::{self, File};

use rustix::process::{Pid, test_kill_process};
use vblk_os::process;
use vblk_os::sandbox::{self, Policy};

use crate::system::*;

/// The last is relative to the working directory.
const PATHS: [&str; 7] = [
    "/etc/vblk.toml",
    "/scheme/memory/physical",
    "/scheme/memory/translation",
    "/scheme/irq/bsp",
    "/scheme/vdisk/fs",
    "/scheme/sys/context",
    "etc/vblk.toml",
];

/// Confines itself as a function does. Says what it can do before and after.
pub fn probe() {
    let link = process::attach("probe").unwrap();
    let (parent, _) = link.receive::<i32>().unwrap();
    std::env::set_current_dir("/").unwrap();
    let powers = || {
        let signals = test_kill_process(Pid::from_raw(parent).unwrap()).is_ok();
        PATHS
            .into_iter()
            .filter(|path| File::open(path).is_ok())
            .chain(signals.then_some("signal"))
            .collect::<Vec<_>>()
    };
    let before = powers();
    sandbox::isolate().and_then(|()| sandbox::filter(Policy::Function)).unwrap();
    link.send(&(before, powers()), &[]).unwrap();
}

pub fn check() {
    let mut probe = process::spawn("probe", "").unwrap();
    probe.link.send(&std::process::id(), &[]).unwrap();
    let ((before, after), _) = probe.link.receive::<(Vec<String>, Vec<String>)>().unwrap();
    assert_eq!((before.len(), after), (PATHS.len() + 1, vec![]), "{before:?}");
    assert!(probe.child.wait().unwrap().success());
    ok("a function cannot open a file or physical memory, or signal another process");

    println!("{}", fs::read_to_string("/scheme/sys/context").unwrap());
    println!("{}", fs::read_to_string("/scheme/sys/iostat").unwrap());
    let _ = pid("", "router");
}

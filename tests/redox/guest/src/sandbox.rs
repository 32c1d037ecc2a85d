//! What a sandboxed process can reach.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;

use rustix::process::{Pid, test_kill_process};
use serde_json::json;
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Slice, process, shm};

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
    let mut probe = process::spawn(None, "probe", "").unwrap();
    probe.link.send(&std::process::id(), &[]).unwrap();
    let ((before, after), _) = probe.link.receive::<(Vec<String>, Vec<String>)>().unwrap();
    assert_eq!((before.len(), after), (PATHS.len() + 1, vec![]), "{before:?}");
    assert!(probe.child.wait().unwrap().success());
    ok("a function cannot open a file or physical memory, or signal another process");

    let [users, handles] =
        ["context", "iostat"].map(|it| fs::read_to_string(format!("/scheme/sys/{it}")).unwrap());
    let processes = [
        (MAIN, "router"),
        (MAIN, "fs-key"),
        (MAIN, "pool"),
        (MAIN, "safe"),
        (A, "nvmed"),
        (B, "nvmed"),
    ];
    for (of, name) in processes {
        let pid = pid(of, name);
        let user = ((1 << 30) + pid).to_string();
        let threads = users.lines().filter_map(|line| line.strip_prefix(&format!("{pid} ")));
        let threads: Vec<_> = threads.map(str::trim_start).collect();
        assert!(
            !threads.is_empty() && threads.iter().all(|it| it.starts_with(&user)),
            "{threads:?}"
        );
        if of == MAIN && name != "router" {
            check_handles(&handles, pid);
        }
        println!("{name}: pid {pid}, user {user}");
    }
    ok("nvmed, mirror, snap and crypt are separate processes, each of a user of its own");

    let status = call(MAIN, "status", json!({}));
    let nodes = status["nodes"].as_array().unwrap().iter().filter(|it| it["pid"].is_u64()).count();
    let threads = users.lines().filter(|line| line.ends_with(" /usr/bin/vblk"));
    let processes: BTreeSet<_> = threads.map(|line| line.split_whitespace().next()).collect();
    assert_eq!(processes.len(), nodes + ["supervisor", "router"].len(), "{users}");
    check_shared_memory();
    ok("no process keeps the shared memory, and a function cannot take it from under a device");
}

/// Unmaps a piece of shared memory by way of the handle that a function would get.
fn check_shared_memory() {
    const UNMAP: usize = 1;
    let memory = shm::create("test", 5000).unwrap();
    let mut theirs = File::from(shm::for_untrusted(memory.as_fd()).unwrap());
    shm::map(&theirs).unwrap().write(4999, &[7]);
    theirs.write_all(&[UNMAP, 0, 8192].map(usize::to_ne_bytes).concat()).unwrap();
    assert!(Slice::map(&theirs, 0, 4096).is_err());
    assert_eq!(shm::map(&memory).map(|it| (it.len(), it.load::<u8>(4999))).unwrap(), (5000, 7));
}

/// A function has pipes, event queues, random bytes, its empty namespace, and handles to itself.
fn check_handles(all: &str, pid: u64) {
    let lines = all.lines().skip_while(|line| !line.starts_with(&format!("{pid}: "))).skip(1);
    let lines = lines.take_while(|line| line.starts_with([' ', 'U']));
    // Each is its scheme's number, its number there, its flags and its path.
    let distinct: BTreeSet<_> = lines.filter_map(|line| Some(line.split_once(':')?.1)).collect();
    let count = |path| distinct.iter().filter(|line| line.ends_with(path)).count();
    let plain: usize = ["/scheme/pipe/", "/scheme/event/", "/scheme/rand/"].map(count).iter().sum();
    let own = (count("/scheme/proc/"), count("/scheme/kernel.proc/"));
    assert_eq!((own, distinct.len() - plain), ((2, 1), 4), "{distinct:#?}");
}

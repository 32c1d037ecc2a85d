//! What a sandboxed process can reach.

use std::collections::BTreeSet;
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
    let mut probe = process::spawn(None, "probe", "").unwrap();
    probe.link.send(&std::process::id(), &[]).unwrap();
    let ((before, after), _) = probe.link.receive::<(Vec<String>, Vec<String>)>().unwrap();
    assert_eq!((before.len(), after), (PATHS.len() + 1, vec![]), "{before:?}");
    assert!(probe.child.wait().unwrap().success());
    ok("a function cannot open a file or physical memory, or signal another process");

    let [users, handles] =
        ["context", "iostat"].map(|it| fs::read_to_string(format!("/scheme/sys/{it}")).unwrap());
    let processes =
        [(MAIN, "router"), (MAIN, "fs-key"), (MAIN, "pool"), (MAIN, "safe"), (A, "nvmed"), (B, "nvmed")];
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

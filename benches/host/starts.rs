//! From `vblk up` to its `ready`.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use vblk_config::MAX_NODES;
use vblk_testkit::{MIB, Proc, Process, Stack};

use crate::{Args, DISKS, POOL, host, row, time};

const ENCRYPTED_DISKS: usize = 500;

/// Times the first start, which makes everything, and the second.
fn start_twice(stack: &mut Stack, what: &str) {
    for which in ["first", "second"] {
        let up = time(|| stack.up());
        let status = time(|| drop(stack.run("status --check").ok()));
        let down = time(|| stack.down());
        let figures = format!("{up:.2?} (`status` {status:.0?}, `down` {down:.2?})");
        row(&format!("`up` with {what}, {which} time"), figures);
    }
}

pub fn at_the_limit(args: &Args) {
    // With one socket each, which is what a limit of 20,000 handles allows.
    let config = |nodes: usize| {
        let disk = |it| {
            format!(
                "snap.pool.volumes.v{it} = '1M'\ndisk.d{it} = {{ on = 'pool/v{it}', nbd = 'run/{it}' }}\n"
            )
        };
        POOL.to_owned() + &(2..nodes).map(disk).collect::<String>()
    };
    let mut stack = host(args, 0, false);
    stack.configure(&config(MAX_NODES));
    start_twice(&mut stack, &format!("{MAX_NODES} nodes"));
    stack.configure(&config(MAX_NODES + 1));
    let refusal = time(|| assert!(stack.up_refused().fails(2).contains("nodes")));
    row("The refusal of one more", format!("{refusal:.0?}"));
}

pub fn plain(args: &Args) {
    start_twice(&mut host(args, DISKS, false), &format!("{DISKS} disks"));
}

/// What a stack's processes take, with shared pages counted once, and with their page tables.
fn memory(supervisor: Proc) -> usize {
    let of =
        |it: Proc| Some(it.try_bytes("smaps_rollup", "Pss")? + it.try_bytes("status", "VmPTE")?);
    supervisor.children().into_iter().chain([supervisor]).filter_map(of).sum()
}

pub fn encrypted(args: &Args) {
    let what = format!("{ENCRYPTED_DISKS} encrypted disks");
    start_twice(&mut host(args, ENCRYPTED_DISKS, true), &what);

    // Looking at so many processes slows them down, so this start is not timed.
    let stack = host(args, ENCRYPTED_DISKS, true);
    let mut up = Process::spawn(stack.command("up").stderr(Stdio::null()));
    let (supervisor, is_ready) = (Proc(up.pid()), AtomicBool::new(false));
    let most = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut most = 0;
            while !is_ready.load(Relaxed) {
                most = memory(supervisor).max(most);
                thread::sleep(Duration::from_millis(20));
            }
            memory(supervisor).max(most)
        });
        let has_started = up.prints("ready", |out| out.ends_with("ready\n"));
        is_ready.store(true, Relaxed);
        assert!(has_started);
        watcher.join().unwrap()
    });
    row("The most memory during such a first start", format!("{} MiB", most / MIB));
    stack.run("down").ok();
}

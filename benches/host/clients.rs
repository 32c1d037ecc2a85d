//! What a busy client notices of the rest of the host.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use vblk_testkit::bench::{Cell, prefill, take_turns};
use vblk_testkit::{KIB, MIB, Op, Proc, Stack, Vhost, noise};

use crate::{Args, DISKS, host, in_milliseconds, row, time};

const BUSY_DISKS: usize = 64;
const KILLS: usize = 15;
/// The part of its disk that a [`Watcher`] uses.
const SPAN: usize = 4 * MIB;

/// Keeps clients busy with random 4 KiB reads and writes, and knows their longest wait.
#[derive(Default)]
struct Watcher {
    must_stop: AtomicBool,
    longest_micros: AtomicU64,
}

impl Watcher {
    fn keep_busy(&self, mut client: Vhost, depth: usize) {
        let submit = |client: &mut Vhost, slot| {
            let op = if fastrand::bool() { Op::Read } else { Op::Write };
            client.submit(slot, op(fastrand::usize(..SPAN / (4 * KIB)) * 4 * KIB, 4 * KIB));
            Instant::now()
        };
        let mut sent: Vec<_> = (0..depth).map(|slot| submit(&mut client, slot)).collect();
        let mut done = Vec::new();
        while !client.is_idle() {
            client.complete(&mut done);
            for (slot, result) in done.drain(..) {
                result.unwrap();
                let micros = sent[slot].elapsed().as_micros().try_into().unwrap();
                self.longest_micros.fetch_max(micros, Relaxed);
                if !self.must_stop.load(Relaxed) {
                    sent[slot] = submit(&mut client, slot);
                }
            }
        }
    }

    /// The longest wait of the requests that have ended during `action`.
    fn longest_wait(&self, action: impl FnOnce()) -> Duration {
        self.longest_micros.store(0, Relaxed);
        action();
        Duration::from_micros(self.longest_micros.load(Relaxed))
    }
}

/// Runs `action` while the first `disks` disks are busy.
fn under_load(stack: &Stack, disks: usize, depth: usize, action: impl FnOnce(&Watcher)) {
    let connect = |number| {
        let mut client = stack.vhost(&format!("run/d{number}.vhost"));
        client.write(0, &noise(1, SPAN)).unwrap();
        client.flush().unwrap();
        client
    };
    let clients: Vec<_> = (0..disks).map(connect).collect();
    let watcher = &Watcher::default();
    thread::scope(|scope| {
        for client in clients {
            scope.spawn(move || watcher.keep_busy(client, depth));
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| action(watcher)));
        watcher.must_stop.store(true, Relaxed);
        outcome.unwrap();
    });
}

/// Keeps all threads of a process, and those that they start, on one core.
fn pin(process: Proc, core: usize) {
    for thread in process.path("task").read_dir().unwrap() {
        let id = thread.unwrap().file_name().to_str().unwrap().parse().unwrap();
        let _ = sched_setaffinity(Pid::from_raw(id), &only(core));
    }
}

fn only(core: usize) -> CpuSet {
    let mut cores = CpuSet::new();
    cores.set(core);
    cores
}

pub fn beside_creates(args: &Args) {
    create_all(args, false);
    let all_cores = sched_getaffinity(None).unwrap();
    create_all(args, true);
    sched_setaffinity(None, &all_cores).unwrap();
}

/// If `is_apart`, the commands and the supervisor have one core, and the neighbour's I/O another.
fn create_all(args: &Args, is_apart: bool) {
    let mut stack = host(args, 1, false);
    stack.up();
    let supervisor = Proc(stack.supervisor().pid());
    under_load(&stack, 1, 1, |watcher| {
        if is_apart {
            let io = [Proc(std::process::id()), stack.proc("router"), stack.proc("pool")];
            io.into_iter().for_each(|process| pin(process, 0));
            pin(supervisor, 1);
            sched_setaffinity(None, &only(1)).unwrap();
        }
        let (mut times, mut stalls, mut controls) = (Vec::new(), Vec::new(), Vec::new());
        for number in 1..=DISKS {
            let mut create = stack.command(&format!("disk create d{number} --pool pool --size 1G"));
            let run = || assert!(create.output().unwrap().status.success());
            stalls.push(watcher.longest_wait(|| times.push(time(run))));
            // What the machine's scheduler costs the neighbour when anything else runs.
            let end = Instant::now() + times[number - 1];
            controls.push(watcher.longest_wait(|| while Instant::now() < end {}));
        }
        let cores = if is_apart { "on a core of its own" } else { "on any core" };
        row(&format!("`disk create` {cores}, the first 100"), in_milliseconds(times[..100].into()));
        row(&format!("The last 100 of {DISKS}"), in_milliseconds(times[DISKS - 100..].into()));
        let describe = |stalls: Vec<Duration>| {
            let long = stalls.iter().filter(|it| **it >= Duration::from_millis(5)).count();
            format!("{}; {long} of 5 ms or more", in_milliseconds(stalls))
        };
        row("A busy neighbour's longest wait during each", describe(stalls));
        row("The same beside an empty loop that runs as long", describe(controls));
    });
}

pub fn among_idle_disks(args: &Args) {
    let mut stacks = [DISKS + 1, 1].map(|disks| host(args, disks, false));
    stacks.iter_mut().for_each(Stack::up);
    let crowded = &stacks[0];
    let attach = |number: usize| {
        let mut guest = crowded.vhost(&format!("run/d{number}.vhost"));
        let mut other = crowded.nbd(&format!("run/d{}.nbd", number + 1));
        assert_eq!(guest.read(0, 512).unwrap(), other.read(0, 512).unwrap());
        (guest, other)
    };
    let _idle_clients: Vec<_> = (1..=DISKS).step_by(2).map(attach).collect();
    let mut clients = stacks.each_ref().map(|stack| stack.vhost("run/d0.vhost"));
    clients.iter_mut().for_each(|client| prefill(client, 256 * MIB));
    for load in ["read-32", "read-1"] {
        let cell = Cell::parse(load).unwrap();
        let ([among, alone], ratio) = take_turns(cell, clients.each_mut());
        let figure = format!("{ratio:.2} ({} and {} thousand)", among.summary(), alone.summary());
        row(&format!("{cell}, among {DISKS} idle clients against alone"), figure);
    }

    thread::sleep(Duration::from_secs(10));
    let supervisor = Proc(stacks[0].supervisor().pid());
    let cpu = || -> Duration {
        let processes = supervisor.children().into_iter().chain([supervisor]);
        processes.flat_map(|it| it.activity().into_values()).map(|it| it.cpu).sum()
    };
    let before = cpu();
    thread::sleep(Duration::from_secs(10));
    row("CPU time of that stack in 10 idle seconds", format!("{:.1?}", cpu() - before));
}

pub fn through_router_kills(args: &Args) {
    for (disks, is_encrypted) in [(BUSY_DISKS, false), (DISKS, false), (BUSY_DISKS, true)] {
        let mut stack = host(args, disks, is_encrypted);
        stack.up();
        under_load(&stack, BUSY_DISKS, 4, |watcher| {
            let kill = |_| {
                let router = stack.proc("router");
                watcher.longest_wait(|| {
                    router.kill();
                    // Past the back-off for a process that keeps dying.
                    thread::sleep(Duration::from_secs(2));
                })
            };
            let pauses = (0..KILLS).map(kill).collect();
            assert_eq!(stack.restarts("router"), KILLS as u64);
            let kind = if is_encrypted { "encrypted " } else { "" };
            let what = format!("A killed router, with {BUSY_DISKS} of {disks} {kind}disks busy");
            row(&what, in_milliseconds(pauses));
        });
    }
}

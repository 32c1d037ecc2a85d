//! A large thin pool against its targets: how long a snapshot pauses I/O, what 1,000 snapshots cost
//! a read, and the time and memory that opening it takes. See `cargo bench --bench pool -- --help`.
//!
//! The disk sits straight on the pool, and that on a file, so that nothing else hides snap's cost.

mod full;
#[path = "full/written.rs"]
mod written;

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use vblk_testkit::bench::{Cell, prefill, take_turns};
use vblk_testkit::{MIB, Op, Signal, Stack, Vhost, noise, wait_until};

const DEPTH: usize = 32;
const BLOCK: usize = 4096;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Pause,
    Reads,
    Open,
}

#[derive(Parser)]
struct Args {
    /// Run just these parts
    #[arg(long, value_delimiter = ',', default_value = "pause,reads,open")]
    only: Vec<Part>,
    /// The size of the full volume; `open` also takes one of ten times that
    #[arg(long, default_value_t = 1024)]
    gib: u64,
    /// How often `pause` and `open` measure
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// For `pause`, write the map directly, as `open` does, and not through snap
    #[arg(long)]
    quick_fill: bool,
    /// Where the images go; they take up to 5 GiB
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// A stack that has been up once.
fn stack(args: &Args, gib: u64) -> Stack {
    let config = format!(
        r#"file.a = {{ path = "a.img", size = "{}G" }}
        snap.pool = {{ on = "a", volumes.web = "{gib}G" }}
        disk.web = {{ on = "pool/web", vhost_user = "web.vhost" }}"#,
        gib + gib / 32 + 8
    );
    let mut stack = Stack::new_in(&args.dir, env!("CARGO_BIN_EXE_vblk"), &config);
    stack.up();
    stack.down();
    stack
}

/// Not by the command line, whose start would take a core from the load.
fn call(stack: &Stack, method: &str, params: Value) -> Value {
    stack.call(method, params).unwrap()
}

fn snapshot(stack: &Stack, name: impl std::fmt::Display) {
    call(stack, "snap.create", json!({"snapshots": [format!("pool/web@{name}")]}));
}

fn check(stack: &Stack) {
    assert_eq!(call(stack, "snap.check", json!({"pool": "pool"}))["problems"], json!([]));
}

/// The longest times, in ms.
#[derive(Default)]
struct Longest {
    /// In which no write ended.
    pause: f64,
    /// That one request took.
    wait: f64,
}

/// Keeps requests in flight until `next` has no more.
fn drive(client: &mut Vhost, depth: usize, mut next: impl FnMut() -> Option<Op>) -> Longest {
    let (mut last_write, mut longest) = (Instant::now(), Longest::default());
    let mut sent = [(Instant::now(), false); DEPTH];
    let (mut free, mut done): (Vec<_>, _) = ((0..depth).collect(), Vec::new());
    loop {
        for (slot, op) in free.drain(..).zip(std::iter::from_fn(&mut next)) {
            client.submit(slot, op);
            sent[slot] = (Instant::now(), matches!(op, Op::Write(..)));
        }
        if client.is_idle() {
            return longest;
        }
        client.complete(&mut done);
        for (slot, result) in done.drain(..) {
            result.unwrap();
            let (at, is_write) = sent[slot];
            longest.wait = longest.wait.max(at.elapsed().as_secs_f64() * 1e3);
            if is_write {
                let since = std::mem::replace(&mut last_write, Instant::now());
                longest.pause = longest.pause.max(since.elapsed().as_secs_f64() * 1e3);
            }
            free.push(slot);
        }
    }
}

/// While `action` runs, and for 200 requests after it.
fn during(
    client: &mut Vhost,
    depth: usize,
    mut next: impl FnMut() -> Op,
    action: impl FnOnce() + Send,
) -> Longest {
    thread::scope(|scope| {
        let (action, mut after) = (scope.spawn(action), 0..200);
        drive(client, depth, || (!action.is_finished() || after.next().is_some()).then(&mut next))
    })
}

fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    format!("{:.1} | {:.1}", values[values.len() / 2], values[values.len() - 1])
}

fn pause(args: &Args) {
    let mut stack = stack(args, args.gib);
    eprintln!("filling the volume");
    match args.quick_fill {
        true => written::fill(&stack.open("a.img")),
        false => full::fill(vec![stack.open("a.img")], 0, args.gib << 30),
    }
    stack.up();
    let mut client = stack.vhost("web.vhost");
    // A block in every run of clusters, so that all of the volume is leased for writing.
    let places: Vec<_> = (0..client.size()).step_by(16 * MIB).collect();
    let any = || {
        let at = places[fastrand::usize(..places.len())];
        if fastrand::bool() { Op::Read(at, BLOCK) } else { Op::Write(at, BLOCK) }
    };
    println!("| Depth | Snapshot | Pause, ms: median | Worst | Longest wait, ms: median | Worst |");
    println!("|--:|---|--:|--:|--:|--:|");
    for depth in [1, DEPTH] {
        let (mut without, mut with) = (Vec::new(), Vec::new());
        for _ in 0..args.rounds {
            let mut all = places.iter().map(|at| Op::Write(*at, BLOCK));
            drive(&mut client, DEPTH, || all.next());
            let wait = || thread::sleep(Duration::from_millis(10));
            without.push(during(&mut client, depth, any, wait));
            with.push(during(&mut client, depth, any, || {
                wait();
                snapshot(&stack, "now");
            }));
            call(&stack, "snap.delete", json!({"snapshot": "pool/web@now"}));
            wait_until("its space", || call(&stack, "snap.list", json!({}))[0]["deleting"] == 0);
        }
        for (name, rounds) in [("none", without), ("one", with)] {
            let (pauses, waits) = rounds.iter().map(|it| (it.pause, it.wait)).unzip();
            println!("| {depth} | {name} | {} | {} |", spread(pauses), spread(waits));
        }
    }
    check(&stack);
}

fn reads(args: &Args) {
    let mut sides = [0, 1000].map(|snapshots| {
        let mut stack = stack(args, 1);
        stack.up();
        let mut client = stack.vhost("web.vhost");
        prefill(&mut client, 1024 * MIB);
        // So that each snapshot has a map and clusters of its own.
        for name in 0..snapshots {
            snapshot(&stack, name);
            for _ in 0..4 {
                let at = fastrand::usize(..client.size() / BLOCK) * BLOCK;
                client.write(at, &noise(name, BLOCK)).unwrap();
            }
        }
        (client, stack)
    });
    println!(
        "| Depth | Reads under no snapshot, kIOPS | Under 1,000 | Change |\n|--:|--:|--:|--:|"
    );
    for depth in [1, DEPTH] {
        let [(none, _), (many, _)] = &mut sides;
        let ([many, none], ratio) =
            take_turns(Cell::parse(&format!("read-{depth}")).unwrap(), [many, none]);
        let change = 100.0 * (ratio - 1.0);
        println!("| {depth} | {} | {} | {change:+.1}% |", none.summary(), many.summary());
    }
}

fn milliseconds(action: impl FnOnce()) -> f64 {
    let start = Instant::now();
    action();
    start.elapsed().as_secs_f64() * 1e3
}

fn open(args: &Args) {
    println!(
        "| Mapped, GiB | `up`, ms: median | Worst | After a kill | Worst | `list`, ms | `check`, ms \
        | Longest read meanwhile, ms | Peak memory, MiB |\n{}|",
        "|--:".repeat(9)
    );
    for gib in [args.gib, 10 * args.gib] {
        let mut stack = stack(args, gib);
        written::fill(&stack.open("a.img"));
        let blocks = usize::try_from(gib << 30).unwrap() / BLOCK;
        let anywhere = || fastrand::usize(..blocks) * BLOCK;
        let (mut clean, mut killed) = (Vec::new(), Vec::new());
        for round in 0..args.rounds {
            clean.push(milliseconds(|| stack.up()));
            // Each of these copies a leaf, and leaves that in the log to be done again.
            snapshot(&stack, round);
            let mut writes = (0..fastrand::usize(..1000)).map(|_| Op::Write(anywhere(), BLOCK));
            drive(&mut stack.vhost("web.vhost"), DEPTH, || writes.next());
            drop(stack.stop(Signal::KILL));
            killed.push(milliseconds(|| stack.up()));
            stack.down();
        }

        stack.up();
        let (mut client, read) = (stack.vhost("web.vhost"), || Op::Read(anywhere(), BLOCK));
        // Many times what fills the cache.
        let mut reads = (0..300_000).map(|_| read());
        drive(&mut client, DEPTH, || reads.next());
        for name in 0..args.rounds {
            call(&stack, "snap.delete", json!({"snapshot": format!("pool/web@{name}")}));
        }
        let listed = milliseconds(|| drop(call(&stack, "snap.list", json!({}))));
        let mut checked = 0.0;
        let longest =
            during(&mut client, 1, read, || checked = milliseconds(|| check(&stack))).wait;
        let peak = stack.proc("pool").bytes("status", "VmHWM") as f64 / MIB as f64;
        let (clean, killed) = (spread(clean), spread(killed));
        println!(
            "| {gib} | {clean} | {killed} | {listed:.0} | {checked:.0} | {longest:.1} | {peak:.0} |"
        );
    }
}

fn main() {
    let args = Args::parse();
    for part in &args.only {
        match part {
            Part::Pause => pause(&args),
            Part::Reads => reads(&args),
            Part::Open => open(&args),
        }
        println!();
    }
}

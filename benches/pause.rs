//! How long a guest waits when a function is killed, on the full stack with a full 1 TiB volume.
//!
//! The stack runs on sparse files that hold only metadata. See `cargo bench --bench pause -- --help`.

mod full;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use vblk_testkit::{Proc, Stack, Vhost, noise, strip_sums_from};

const DEPTH: usize = 32;
/// Where a leg's data starts.
const LEG_HEADER: u64 = 1 << 20;

#[derive(Parser)]
struct Args {
    /// The size of the volume, all of which is mapped
    #[arg(long, default_value_t = 1024)]
    gib: u64,
    /// How often each function is killed
    #[arg(long, default_value_t = 15)]
    kills: usize,
    /// Where the images go; they take about 5 GiB
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// Random 4 KiB reads and writes. Kills `victim` after `before` requests, and returns the longest
/// that any request took from then on.
fn longest_wait(client: &mut Vhost, before: usize, victim: Option<Proc>) -> Duration {
    let (blocks, mut done) = (client.size() / 4096, Vec::new());
    let (mut sent, mut count, mut longest) = ([Instant::now(); DEPTH], 0, Duration::ZERO);
    let submit = |client: &mut Vhost, slot| {
        let op = if fastrand::bool() { vblk_testkit::Op::Read } else { vblk_testkit::Op::Write };
        client.submit(slot, op(fastrand::usize(..blocks) * 4096, 4096));
        Instant::now()
    };
    (0..DEPTH).for_each(|slot| sent[slot] = submit(client, slot));
    while !client.is_idle() {
        client.complete(&mut done);
        for (slot, result) in done.drain(..) {
            result.unwrap();
            count += 1;
            if count == before {
                victim.into_iter().for_each(Proc::kill);
            } else if count > before {
                longest = longest.max(sent[slot].elapsed());
            }
            if count < before + 200 {
                sent[slot] = submit(client, slot);
            }
        }
    }
    longest
}

fn main() {
    let args = Args::parse();
    let (size, legs) = (args.gib << 30, args.gib + args.gib / 50 + 8);
    let config = format!(
        r#"file.a = {{ path = "a.img", size = "{legs}G" }}
        file.b = {{ path = "b.img", size = "{legs}G" }}
        mirror.safe.on = ["a", "b"]
        snap.pool = {{ on = "safe", volumes.web = {size} }}
        crypt.secret = {{ on = "pool/web", key_file = "web.key", format = "plain" }}
        disk.web = {{ on = "secret", vhost_user = "web.vhost" }}"#
    );
    let mut stack = Stack::new_in(&args.dir, env!("CARGO_BIN_EXE_vblk"), &config);
    stack.write("web.key", noise(1, 64));
    stack.up();
    stack.down();
    // The metadata is written behind the mirror's back, which sums would take for damage.
    ["a.img", "b.img"].iter().for_each(|leg| strip_sums_from(&stack.path(leg)));
    eprintln!("filling the volume");
    full::fill(["a.img", "b.img"].map(|leg| stack.open(leg)).into(), LEG_HEADER, size);
    stack.up();
    // So that every write copies a cluster, and leaves snap's successor a log to replay.
    stack.run("snap create pool/web@full").ok();
    eprint!("{}", stack.run("snap list").ok());

    let mut client = stack.vhost("web.vhost");
    println!("| Killed | Longest wait, ms: median | Worst |\n|---|--:|--:|");
    for (name, node) in [("nothing", ""), ("crypt", "secret"), ("snap", "pool"), ("mirror", "safe")]
    {
        let measure = |_| {
            // Past the back-off for a process that keeps dying.
            std::thread::sleep(Duration::from_millis(1100));
            let victim = (!node.is_empty()).then(|| stack.proc(node));
            longest_wait(&mut client, fastrand::usize(1..1500), victim).as_secs_f64() * 1e3
        };
        let mut waits: Vec<_> = (0..args.kills).map(measure).collect();
        waits.sort_by(f64::total_cmp);
        println!("| {name} | {:.1} | {:.1} |", waits[waits.len() / 2], waits[waits.len() - 1]);
        assert!(node.is_empty() || stack.restarts(node) == args.kills as u64);
    }
}

//! How long a guest waits when a function is killed, on the full stack with a full 1 TiB volume.
//!
//! The pool is filled here, by the real router and snap, on a backend that stores only metadata.
//! The real stack then runs on those sparse files. See `cargo bench --bench pause -- --help`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use serde_json::json;
use vblk_function::control::{Child, KEEP_BYTES, Making, Order, Report};
use vblk_function::{Environment, Geometry, OWN_BYTES, Runner, Start};
use vblk_os::Slice;
use vblk_ring::{CHANNEL_BYTES, Op, Status};
use vblk_router::{Attachment, Client, Edge, Files, POOL_BYTES, Router, Submission};
use vblk_testkit::{Proc, Stack, Vhost, noise};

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

/// The legs of a mirror. Guests' data is written as zeros, and dropped.
struct MetadataOnly([File; 2]);

impl Files for MetadataOnly {
    fn submit(
        &mut self,
        _: u32,
        _: u32,
        op: Op,
        range: Range<u64>,
        mut data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        let Some(slice) = data.next() else { return Some(Ok(())) };
        let (mut bytes, at) = (vec![0; slice.len()], LEG_HEADER + range.start);
        slice.read(0, &mut bytes);
        Some(match op {
            Op::Read => self.0[0].read_exact_at(&mut bytes, at).map(|()| slice.write(0, &bytes)),
            _ => self.0.iter().try_for_each(|leg| leg.write_all_at(&bytes, at)),
        })
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

/// Maps all of the volume.
fn fill(stack: &Stack, size: u64) {
    let memory = |len| Slice::anonymous(len).unwrap();
    let edge = |node, size| Edge { node, export: 0, size, block_size: 512, writable: true };
    let below = stack.open("a.img").metadata().unwrap().len() - LEG_HEADER;
    let mut router = Router::new(MetadataOnly(["a.img", "b.img"].map(|leg| stack.open(leg))));
    router.add_file(0, 0, 1, memory(POOL_BYTES));
    let (ring, own, lower) = (memory(CHANNEL_BYTES), memory(OWN_BYTES), memory(POOL_BYTES));
    let (keep, random) = (memory(KEEP_BYTES), fastrand::fill);
    let environment = Environment {
        ring: ring.clone(),
        own: own.clone(),
        pools: None,
        keep,
        secret: None,
        random,
    };
    let children = vec![Some(edge(0, below))];
    router.attach(1, Attachment { ring, own, upper: None, lower, children, exports: 1 }).unwrap();
    let geometry = Geometry {
        size: below,
        block_size: 512,
        granularity: 4096,
        read_only: false,
        unmaps: true,
        fresh: false,
    };
    let start = Start {
        name: "pool".into(),
        settings: json!({"volumes": {}, "fail_when_full": true}),
        children: vec![Child { name: "safe".into(), geometry: Ok(geometry) }],
        exports: vec!["web".into()],
        making: Making::Never,
        boot: 0,
        transforms: false,
    };
    let mut snap = Runner::new::<vblk_snap::Snap>(start, environment).unwrap();
    let (client, op) = (Client { id: 0, token: 0 }, Op::Zero);
    let all =
        Submission { client, op, offset: 0, len: size, write_through: false, volatile: false };
    router.submit(&edge(1, size), all, &mut Vec::new());
    loop {
        snap.turn(Duration::ZERO).unwrap();
        let _ = snap.publish();
        router.poll();
        router.publish(|_| ());
        if let Some(completion) = router.completions.pop() {
            assert_eq!(completion.status, Status::Ok);
            snap.order(Order::Stop).unwrap();
        }
        match snap.take_reports().pop() {
            None => {}
            Some(Report::Ready(offer)) => router.serve(1, offer.boundary),
            Some(Report::Stopped(Ok(()))) => return,
            Some(report) => panic!("{report:?}"),
        }
    }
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
    eprintln!("filling the volume");
    fill(&stack, size);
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

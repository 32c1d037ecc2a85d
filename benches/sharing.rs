//! What a classifier and a trace cost, and how well limits and weights hold. Arguments choose among
//! `classifier`, `trace`, `limits`, `weights` and `neighbour`.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use vblk_os::Slice;
use vblk_router::{
    Classifier, Client, Counters, Edge, Files, Meters, POOL_BYTES, Router, Share, Submission,
    Traces,
};
use vblk_testkit::bench::{Rounds, prefill};
use vblk_testkit::classifier::example;
use vblk_testkit::{KIB, MIB, Op, Stack, Vhost};

const VBLK: &str = env!("CARGO_BIN_EXE_vblk");
const SIZE: usize = 256 * MIB;
/// A name, and whether the file is opened with O_DIRECT.
const BACKENDS: [(&str, bool); 2] = [("cached", false), ("direct", true)];

struct Instantly;

impl Files for Instantly {
    fn submit(
        &mut self,
        _: u32,
        _: u32,
        _: vblk_ring::Op,
        _: Range<u64>,
        _: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        Some(Ok(()))
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Watch {
    Nothing,
    Counts,
    Trace,
}

/// Nanoseconds for a write through the real router, to a file that answers at once.
fn route(object: Option<&[u8]>, watch: Watch) -> f64 {
    const REQUESTS: u32 = 2_000_000;
    let memory = |len| Slice::anonymous(len).unwrap();
    let (mut router, buffer, mut data) = (Router::new(Instantly), memory(4096), Vec::new());
    let edge = Edge { node: 0, export: 0, size: 1 << 40, block_size: 512, writable: true };
    router.add_file(0, 0, 1, memory(POOL_BYTES));
    router.set_disk(1, edge, vec![Some(edge)], Share::default(), None);
    router.set_classifier(
        1,
        object.map(|object| {
            let classifier = Classifier::load(object).unwrap();
            let maps =
                classifier.maps().iter().map(|map| memory(map.words * 8).into_words()).collect();
            classifier.with_maps(maps)
        }),
    );
    let shared = memory(Traces::bytes_for(1));
    let [switch, traces] = [shared.clone(), shared].map(Traces::new);
    let counters = Counters::new(memory(Counters::bytes_for(2)));
    router.meters =
        (watch != Watch::Nothing).then(|| Meters::new(counters, traces, 0, vblk_os::now));
    let (start, client, op) = (Instant::now(), Client { id: 0, token: 0 }, vblk_ring::Op::Write);
    for number in 0..u64::from(REQUESTS) {
        // Anew before it is full.
        if watch == Watch::Trace && number % 8192 == 0 {
            switch.start(number + 1, None);
        }
        router.begin(Duration::from_micros(2 * number));
        data.push(buffer.clone());
        let write = Submission {
            client,
            op,
            offset: number << 12,
            len: 4096,
            write_through: false,
            volatile: true,
        };
        router.submit_to(1, write, &mut data);
        let done = router.completions.pop().unwrap();
        assert_eq!(done.status, vblk_ring::Status::Ok);
        if let (Some(visit), Some(meters)) = (done.visit, &router.meters) {
            meters.counters.count(&visit, done.status, visit.arrived);
        }
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(REQUESTS)
}

fn compare(heading: &str, sides: &[(&str, Option<&[u8]>, Watch)]) {
    let mut rounds: Vec<_> = sides.iter().map(|_| Rounds::default()).collect();
    for _ in 0..7 {
        for ((_, object, watch), it) in sides.iter().zip(&mut rounds) {
            it.add(route(*object, *watch) * 1e3);
        }
    }
    println!("| {heading} | Nanoseconds in the router | More than the first |\n|---|--:|--:|");
    for ((name, ..), it) in sides.iter().zip(&rounds) {
        let more = (it.median().unwrap() - rounds[0].median().unwrap()) / 1e3;
        println!("| {name} | {} | {more:.0} |", it.summary());
    }
}

fn classifiers() {
    let stack = Stack::new(VBLK, "");
    let [pass, protect] = ["pass", "protect"].map(|name| {
        example(&stack, name);
        stack.read(&format!("{name}.o"))
    });
    let sides = [("none", None), ("pass", Some(&*pass)), ("protect", Some(&*protect))];
    compare("Classifier", &sides.map(|(name, object)| (name, object, Watch::Counts)));
}

fn traces() {
    let sides = [
        ("nothing, which no stack runs with", None, Watch::Nothing),
        ("counts and samples, with the trace off", None, Watch::Counts),
        ("a trace", None, Watch::Trace),
    ];
    compare("Recorded", &sides);
}

/// Two disks on slices of one file.
fn two_disks(direct: bool) -> (Stack, [Vhost; 2]) {
    let mut stack = Stack::new_in(
        Path::new(env!("CARGO_TARGET_TMPDIR")),
        VBLK,
        &format!(
            "file.a = {{ path = 'a.img', size = '512M', direct = {direct} }}
        slice.low = {{ on = 'a', size = '256M' }}
        slice.high = {{ on = 'a', offset = '256M' }}
        disk.x = {{ on = 'low', vhost_user = 'x.vhost' }}
        disk.y = {{ on = 'high', vhost_user = 'y.vhost' }}"
        ),
    );
    stack.up();
    let mut clients = ["x.vhost", "y.vhost"].map(|socket| stack.vhost(socket));
    clients.iter_mut().for_each(|client| prefill(client, SIZE));
    (stack, clients)
}

fn change(stack: &Stack, changes: &str) {
    stack.set(changes);
    stack.run("reload").ok();
}

/// Random reads for so many seconds. Gives when each ended, and how long it took.
fn drive(client: &mut Vhost, (len, depth): (usize, usize), seconds: f64) -> Vec<(f64, f64)> {
    let (start, mut rng) = (Instant::now(), fastrand::Rng::new());
    let mut next = || Op::Read(rng.usize(..SIZE / len) * len, len);
    let (mut sent, mut done, mut ended) =
        (vec![0.0; depth], Vec::new(), Vec::with_capacity(1 << 22));
    (0..depth).for_each(|slot| client.submit(slot, next()));
    while !client.is_idle() {
        client.complete(&mut done);
        let now = start.elapsed().as_secs_f64();
        for (slot, result) in done.drain(..) {
            result.unwrap();
            if now < seconds {
                ended.push((now, now - std::mem::replace(&mut sent[slot], now)));
                client.submit(slot, next());
            }
        }
    }
    ended
}

fn together(
    [x, y]: &mut [Vhost; 2],
    loads: [(usize, usize); 2],
    seconds: f64,
) -> [Vec<(f64, f64)>; 2] {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| drive(y, loads[1], seconds));
        [drive(x, loads[0], seconds), other.join().unwrap()]
    })
}

fn limits() {
    println!("| Limit | Load | Lowest and highest five seconds |\n|---|---|--:|");
    for (limit, load, rate) in [
        ("iops = 100", (4 * KIB, 1), 100.0),
        ("iops = 50000", (4 * KIB, 32), 50_000.0),
        ("bandwidth = '200M'", (128 * KIB, 32), 1600.0),
    ] {
        let (stack, [mut client, _]) = two_disks(false);
        change(&stack, &format!("disk.x.{limit}"));
        let ended = drive(&mut client, load, 12.0);
        let by = |time| ended.partition_point(|it| it.0 < time);
        let windows =
            (0..=700).map(|it| f64::from(it) / 100.0).map(|from| by(from + 5.0) - by(from));
        let [low, high] =
            [windows.clone().min(), windows.max()].map(|it| it.unwrap() as f64 / rate * 20.0);
        println!(
            "| `{limit}` | {} KiB, depth {} | {low:.1}% to {high:.1}% |",
            load.0 / KIB,
            load.1
        );
    }
}

fn weights() {
    println!(
        "| Backend | Load of each | Without weights | With 1:3 | Total, with to without |\n|---|---|--:|--:|--:|"
    );
    for (name, direct) in BACKENDS {
        let (stack, mut clients) = two_disks(direct);
        for load in [(4 * KIB, 32), (4 * KIB, 64), (128 * KIB, 32)] {
            let [mut plain, mut weighted, mut totals] = [(); 3].map(|()| Rounds::default());
            for _ in 0..5 {
                let mut measure =
                    || together(&mut clients, [load; 2], 1.0).map(|it| it.len() as f64);
                let without = measure();
                change(&stack, "disk.x.weight = 100\ndisk.y.weight = 300");
                let with = measure();
                ["disk.x.weight", "disk.y.weight"].into_iter().for_each(|key| stack.unset(key));
                change(&stack, "");
                plain.add(without[1] / without[0]);
                weighted.add(with[1] / with[0]);
                totals.add((with[0] + with[1]) / (without[0] + without[1]));
            }
            let [plain, weighted, totals] = [plain, weighted, totals].map(|it| it.ratios());
            println!(
                "| {name} | {} KiB, depth {} | {plain} | {weighted} | {totals} |",
                load.0 / KIB,
                load.1
            );
        }
    }
}

fn neighbour() {
    println!("| Backend | Flood | Alone | Beside it | With equal weights |\n|---|---|--:|--:|--:|");
    for (name, direct) in BACKENDS {
        let (stack, mut clients) = two_disks(direct);
        for len in [4 * KIB, 128 * KIB] {
            let mut rounds = [(); 3].map(|()| Rounds::default());
            for _ in 0..5 {
                let mut p99 = |depth| {
                    let [mut ended, _] = together(&mut clients, [(4 * KIB, 1), (len, depth)], 1.0);
                    ended.sort_by(|a, b| a.1.total_cmp(&b.1));
                    ended[ended.len() * 99 / 100].1 * 1e9
                };
                rounds[0].add(p99(0));
                rounds[1].add(p99(64));
                change(&stack, "disk.x.weight = 100");
                rounds[2].add(p99(64));
                stack.unset("disk.x.weight");
                change(&stack, "");
            }
            println!(
                "| {name} | {} KiB, depth 64 | {} |",
                len / KIB,
                rounds.map(|it| it.summary()).join(" | ")
            );
        }
    }
}

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let parts: [(_, fn()); 5] = [
        ("classifier", classifiers),
        ("trace", traces),
        ("limits", limits),
        ("weights", weights),
        ("neighbour", neighbour),
    ];
    for (_, part) in
        parts.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|it| it == name))
    {
        part();
        println!();
    }
}

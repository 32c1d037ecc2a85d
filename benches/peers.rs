//! vblk's full stack against qemu-storage-daemon with the same layers: 4 KiB random I/O through
//! the same libblkio client, on prefilled files in tmpfs.
//!
//! The sides take turns in short rounds, so that a slow moment on the machine hits both. For each
//! cell the peer first auditions several tunings and keeps its best. The table goes to standard
//! output and progress to standard error; see `cargo bench --bench peers -- --help`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use vblk_testkit::peer::{Peer, Tuning};
use vblk_testkit::{MIB, Op, Stack, Vhost, assert_same, noise, tool};

const BLOCK: usize = 4096;

/// Native AIO needs no second thread on tmpfs and wins at depth 1, but older kernels refuse
/// O_DIRECT there. At depth 32 on two cores, the thread pool wins if it is kept small.
const TUNINGS: &[Tuning] = &[
    Tuning { name: "threads", aio: "aio=threads", pool: 64 },
    Tuning { name: "threads-1", aio: "aio=threads", pool: 1 },
    Tuning { name: "threads-2", aio: "aio=threads", pool: 2 },
    Tuning { name: "io_uring", aio: "aio=io_uring", pool: 64 },
    Tuning { name: "native", aio: "aio=native,cache.direct=on", pool: 64 },
];

#[derive(Parser)]
struct Args {
    /// What to measure: read or write, and the queue depth
    #[arg(long, value_delimiter = ',', default_value = "read-1,write-1,read-32,write-32")]
    #[arg(value_parser = Cell::parse)]
    cell: Vec<Cell>,
    /// Run only this side
    #[arg(long)]
    side: Option<Side>,
    /// Audition only these tunings of the peer
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = TUNINGS.iter().map(|tuning| tuning.name).collect::<Vec<_>>())]
    tuning: Vec<String>,
    /// The length of a round
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The working set; each side stores it twice
    #[arg(long, default_value_t = 1024)]
    mib: usize,
    /// Where the images go
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Side {
    Vblk,
    Qemu,
}

#[derive(Clone, Copy)]
struct Cell {
    write: bool,
    depth: usize,
}

impl Cell {
    fn parse(text: &str) -> Result<Self, String> {
        match text.split_once('-').map(|(kind, depth)| (kind, depth.parse())) {
            Some((kind @ ("read" | "write"), Ok(depth @ 1..=Vhost::SLOTS))) => {
                Ok(Self { write: kind == "write", depth })
            }
            _ => Err(format!("expected read-DEPTH or write-DEPTH, up to {}", Vhost::SLOTS)),
        }
    }

    /// IOPS over `seconds`, after a warm-up that lets caches fill and polling adapt.
    fn measure(self, client: &mut Vhost, seconds: f64) -> f64 {
        // Random data, so that neither side can take a short cut for zeros.
        for slot in 0..self.depth {
            fastrand::fill(&mut client.buffer(slot)[..BLOCK]);
        }
        self.drive(client, Duration::from_millis(200));
        self.drive(client, Duration::from_secs_f64(seconds))
    }

    fn drive(self, client: &mut Vhost, time: Duration) -> f64 {
        let blocks = client.size() / BLOCK;
        let op = if self.write { Op::Write } else { Op::Read };
        let mut rng = fastrand::Rng::new();
        let mut next = || op(rng.usize(..blocks) * BLOCK, BLOCK);
        let (start, mut done, mut count) = (Instant::now(), Vec::new(), 0u32);
        (0..self.depth).for_each(|slot| client.submit(slot, next()));
        while !client.is_idle() {
            client.complete(&mut done);
            let go_on = start.elapsed() < time;
            for (slot, result) in done.drain(..) {
                result.unwrap();
                count += 1;
                if go_on {
                    client.submit(slot, next());
                }
            }
        }
        f64::from(count) / start.elapsed().as_secs_f64()
    }
}

/// Writes the whole disk and reads it back: no request meets a hole, and each side is seen to work.
fn prefill(client: &mut Vhost, size: usize) {
    assert_eq!(client.size(), size);
    let offsets = (0..size).step_by(MIB);
    let data = |offset| noise(offset as u64, MIB);
    offsets.clone().for_each(|offset| client.write(offset, &data(offset)).unwrap());
    client.flush().unwrap();
    offsets.for_each(|at| assert_same(&client.read(at, MIB).unwrap(), &data(at), "the prefill"));
}

fn start_vblk(args: &Args) -> (Vhost, Stack) {
    // Room for the LUKS2 header, then for the pool's and the mirror's metadata.
    let (volume, leg) = (args.mib + 16, args.mib + args.mib / 16 + 64);
    let config = format!(
        r#"
        file.a = {{ path = "a.img", size = "{leg}M" }}
        file.b = {{ path = "b.img", size = "{leg}M" }}
        mirror.safe = {{ on = ["a", "b"] }}
        snap.pool = {{ on = "safe", volumes = {{ web = "{volume}M" }} }}
        crypt.secret = {{ on = "pool/web", key_file = "web.key", pbkdf = "pbkdf2" }}
        disk.web = {{ on = "secret", vhost_user = "web.vhost" }}
        "#
    );
    let mut stack = Stack::new_in(&args.dir, env!("CARGO_BIN_EXE_vblk"), &config);
    stack.up();
    let mut client = stack.vhost("web.vhost");
    prefill(&mut client, args.mib * MIB);
    let pids =
        ["router", "secret", "pool", "safe"].map(|node| format!("{node} {}", stack.pid(node)));
    eprintln!("vblk is in {}; pids: {}", stack.dir().display(), pids.join(", "));
    (client, stack)
}

/// Also gives those of the chosen tunings that this host allows.
fn create_peer(args: &Args) -> (Peer, Vec<Tuning>) {
    let banner = tool(&args.dir, "qemu-storage-daemon --version").ok();
    eprintln!("{}", banner.lines().next().unwrap_or_default());
    let peer = Peer::create(&args.dir, args.mib * MIB);
    let mut running = peer.start(TUNINGS[0]).unwrap();
    prefill(&mut running.client, args.mib * MIB);
    running.stop();

    let mut tunings = TUNINGS.to_vec();
    tunings.retain(|tuning| args.tuning.is_empty() || args.tuning.contains(&tuning.name.into()));
    tunings.retain(|&tuning| {
        let started = peer.start(tuning).map(|running| running.stop());
        started.inspect_err(|why| eprintln!("{} cannot run here: {why}", tuning.name)).is_ok()
    });
    (peer, tunings)
}

fn measure_peer(peer: &Peer, tuning: Tuning, cell: Cell, seconds: f64) -> f64 {
    let mut running = peer.start(tuning).unwrap();
    let iops = cell.measure(&mut running.client, seconds);
    running.stop();
    iops
}

/// The tuning with the best median over three short rounds.
fn audition(peer: &Peer, tunings: &[Tuning], cell: Cell) -> Tuning {
    if let [only] = tunings {
        return *only;
    }
    let mut results: Vec<_> = tunings.iter().map(|&tuning| (tuning, Rounds::default())).collect();
    for _ in 0..3 {
        for (tuning, rounds) in &mut results {
            rounds.add(measure_peer(peer, *tuning, cell, 0.4));
        }
    }
    results.sort_by(|(_, a), (_, b)| b.0[1].total_cmp(&a.0[1]));
    for (tuning, rounds) in &results {
        eprintln!("  {:16}{}", tuning.name, rounds.summary());
    }
    results.first().expect("no tuning of the peer can run here").0
}

/// Each round's IOPS, lowest first.
#[derive(Default)]
struct Rounds(Vec<f64>);

impl Rounds {
    fn add(&mut self, iops: f64) {
        self.0.push(iops);
        self.0.sort_by(f64::total_cmp);
    }

    fn median(&self) -> Option<f64> {
        let upper = self.0.get(self.0.len() / 2)?;
        Some((self.0[(self.0.len() - 1) / 2] + upper) / 2.0)
    }

    fn summary(&self) -> String {
        let Some(median) = self.median() else { return "-".into() };
        let [median, low, high] = [median, self.0[0], self.0[self.0.len() - 1]].map(|n| n / 1e3);
        format!("{median:.1} ({low:.1}–{high:.1})")
    }
}

fn main() {
    let args = Args::parse();
    let peer = (args.side != Some(Side::Vblk)).then(|| create_peer(&args));
    let mut vblk = (args.side != Some(Side::Qemu)).then(|| start_vblk(&args));

    let mut rows = Vec::new();
    for &cell in &args.cell {
        let (kind, depth) = (if cell.write { "write" } else { "read" }, cell.depth);
        eprintln!("{kind}-{depth}");
        let peer = peer.as_ref().map(|(peer, tunings)| (peer, audition(peer, tunings, cell)));
        let (mut ours, mut theirs) = (Rounds::default(), Rounds::default());
        for _ in 0..args.rounds {
            if let Some((client, _)) = &mut vblk {
                ours.add(cell.measure(client, args.seconds));
            }
            if let Some((peer, tuning)) = peer {
                theirs.add(measure_peer(peer, tuning, cell, args.seconds));
            }
        }
        let ratio = ours.median().zip(theirs.median());
        let ratio = ratio.map_or("-".into(), |(ours, theirs)| format!("{:.2}", ours / theirs));
        let (ours, theirs) = (ours.summary(), theirs.summary());
        let tuning = peer.map_or("-", |(_, tuning)| tuning.name);
        rows.push(format!("| {kind} | {depth} | {ours} | {theirs} | {ratio} | {tuning} |"));
    }

    let Args { rounds, seconds, mib, .. } = args;
    println!(
        "Thousands of IOPS over {mib} MiB: median (range) of {rounds} rounds of {seconds} s.\n"
    );
    println!("| 4 KiB random | Depth | vblk | qemu-storage-daemon | Ratio | Its best tuning |");
    println!("|---|--:|--:|--:|--:|---|\n{}", rows.join("\n"));
}

//! vblk's full stack against qemu-storage-daemon with the same layers: 4 KiB random I/O through
//! the same libblkio client, on prefilled files in tmpfs.
//!
//! The sides take turns in short rounds, so that a slow moment on the machine hits both. For each
//! cell the peer first auditions several tunings and keeps its best. The table goes to standard
//! output and progress to standard error; see `cargo bench --bench peers -- --help`.

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use vblk_testkit::bench::{Cell, Rounds, prefill};
use vblk_testkit::peer::{Peer, Tuning};
use vblk_testkit::{MIB, Stack, Vhost, tool};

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
    results.sort_by(|(_, a), (_, b)| b.median().partial_cmp(&a.median()).unwrap());
    for (tuning, rounds) in &results {
        eprintln!("  {:16}{}", tuning.name, rounds.summary());
    }
    results.first().expect("no tuning of the peer can run here").0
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

//! vblk against its peers. `cargo bench --bench peers -- --publish` runs all of it, and rewrites
//! the tables of docs/performance.md, its chart and its CSV file.
//!
//! The sides take turns in short rounds, so that a slow moment on the machine hits all of them. A
//! peer first auditions its tunings, and keeps the best for each load.

mod chart;
mod cipher;
mod commands;
mod cpu;
mod fio;
mod fronts;
mod layers;
mod limit;
mod matrix;
mod nbd;
mod qemu;
mod scale;
mod side;
mod tables;
mod thin;

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};
use vblk_testkit::bench::{Cell, Rounds};

use layers::{Layers, Medium};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Matrix,
    Limit,
    Cpu,
    Thin,
    Fronts,
    Commands,
    Nbd,
    Cipher,
    Scale,
}

#[derive(Parser)]
struct Args {
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "matrix,limit,cpu,thin,fronts,commands,nbd,cipher,scale"
    )]
    part: Vec<Part>,
    #[arg(long, value_delimiter = ',', default_value = "cached,direct")]
    medium: Vec<Medium>,
    #[arg(long, value_delimiter = ',', default_value = "plain,snap,mirror,all")]
    stack: Vec<Layers>,
    /// The matrix's client never sleeps
    #[arg(long)]
    client_polls: bool,
    /// Only these loads, such as read-1, durable-32, 128k-write-8, 512-mixed-32x4 or read-1@10000
    #[arg(long, value_delimiter = ',', value_parser = Cell::parse)]
    cell: Vec<Cell>,
    /// Another server's vhost-user socket, for each cell of the matrix. ITS DISK IS OVERWRITTEN
    #[arg(long, value_name = "NAME=SOCKET", value_parser = named_socket)]
    peer: Vec<(String, PathBuf)>,
    /// Keep those servers stopped outside their turns: for one that polls even when it is idle
    #[arg(long, requires = "peer")]
    pause_peers: bool,
    /// Leave qemu-storage-daemon out of the matrix, and print no tables of it
    #[arg(long)]
    alone: bool,
    /// The length of a round
    #[arg(long, default_value_t = 0.1)]
    seconds: f64,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..1000))]
    rounds: u32,
    /// The working set
    #[arg(long, default_value_t = 1024)]
    mib: usize,
    /// A folder on a real file system
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    dir: PathBuf,
    /// The executable to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_vblk"))]
    vblk: PathBuf,
    /// Put the results into docs/
    #[arg(long, conflicts_with_all = ["medium", "stack", "client_polls", "cell", "alone"])]
    publish: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn named_socket(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, _)| !name.contains([',', '"']));
    parts.map(|(name, path)| (name.into(), path.into())).ok_or("expected NAME=SOCKET")
}

/// Each side's figures, and the first over the second in each round.
fn pairs(rounds: u32, mut round: impl FnMut() -> [f64; 2]) -> ([Rounds; 2], Rounds) {
    let [mut first, mut second, mut ratios] = <[Rounds; 3]>::default();
    for [ours, theirs] in (0..rounds).map(|_| round()) {
        first.add(ours);
        second.add(theirs);
        ratios.add(ours / theirs);
    }
    ([first, second], ratios)
}

/// Tries each choice once.
fn best<T: Copy>(choices: &[T], mut rate: impl FnMut(T) -> f64) -> T {
    choices.iter().map(|&it| (rate(it), it)).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
}

fn main() {
    let args = Args::parse();
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    // In the manual, a table follows a comment with its name, and ends at a blank line.
    let show = |name: &str, table: String| {
        println!("{table}");
        if args.publish {
            let (path, marker) = (docs.join("performance.md"), format!("<!-- {name} -->\n"));
            let text = fs::read_to_string(&path).unwrap();
            let (before, rest) = text.split_once(&marker).expect("a place for the table");
            let after = rest.find("\n\n").map_or("", |end| &rest[end + 1..]);
            fs::write(path, [before, &marker, &table, after].concat()).unwrap();
        }
    };
    for part in &args.part {
        match part {
            Part::Matrix if args.alone => drop(matrix::run(&args)),
            Part::Matrix => {
                let rows = matrix::run(&args);
                show("goals", tables::goals(&rows));
                let folder =
                    if args.publish { &docs } else { Path::new(env!("CARGO_TARGET_TMPDIR")) };
                fs::write(folder.join("performance.csv"), tables::csv(&rows)).unwrap();
                fs::write(folder.join("performance.svg"), chart::draw(&rows)).unwrap();
                println!("Every cell is in {}/performance.csv and .svg.\n", folder.display());
            }
            Part::Limit => show("limit", limit::run(&args)),
            Part::Cpu => show("cpu", cpu::run(&args)),
            Part::Thin => show("thin", thin::run(&args)),
            Part::Fronts => show("fronts", fronts::run(&args)),
            Part::Commands => show("commands", commands::run(&args)),
            Part::Nbd => show("nbd", nbd::run(&args)),
            Part::Cipher => show("cipher", cipher::run(&args)),
            Part::Scale => show("scale", scale::run(&args)),
        }
    }
}

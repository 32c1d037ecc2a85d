//! A full host: how long thousands of disks take to start and to make, what they cost a busy one,
//! and how long clients wait when the router is killed.
//!
//! See `cargo bench --bench host -- --help`.

mod clients;
mod starts;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use vblk_testkit::Stack;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Limit,
    Up,
    Encrypted,
    Create,
    Idle,
    Router,
}

#[derive(Parser)]
struct Args {
    /// What to measure; by default everything
    parts: Vec<Part>,
    /// Where the stacks go; it should be on ext4
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

const DISKS: usize = 2000;
const POOL: &str = "file.store = { path = 'store.img', size = '1T' }\nsnap.pool.on = 'store'\n";

/// A pool with the disks `d0`, `d1`…, each in a fragment such as `disk create` writes.
fn host(args: &Args, disks: usize, is_encrypted: bool) -> Stack {
    let stack = Stack::new_in(&args.dir, env!("CARGO_BIN_EXE_vblk"), POOL);
    std::fs::create_dir(stack.path("vblk.d")).unwrap();
    for name in (0..disks).map(|number| format!("d{number}")) {
        let mut text = format!("snap.pool.volumes.{name} = '256M'\n");
        let mut on = format!("pool/{name}");
        if is_encrypted {
            text += &format!("crypt.{name}-crypt = {{ on = '{on}', key_file = '{name}.key' }}\n");
            on = format!("{name}-crypt");
        }
        text += &format!(
            "disk.{name} = {{ on = '{on}', vhost_user = 'run/{name}.vhost', nbd = 'run/{name}.nbd' }}\n"
        );
        stack.write(&format!("vblk.d/{name}.toml"), text);
    }
    stack
}

fn time(action: impl FnOnce()) -> Duration {
    let start = Instant::now();
    action();
    start.elapsed()
}

/// The median and the worst.
fn in_milliseconds(mut times: Vec<Duration>) -> String {
    times.sort();
    let at = |index: usize| times[index].as_secs_f64() * 1e3;
    format!("{:.1} ms, worst {:.1} ms", at(times.len() / 2), at(times.len() - 1))
}

fn row(what: &str, figure: impl std::fmt::Display) {
    println!("| {what} | {figure} |");
}

fn main() {
    let args = Args::parse();
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limit = rustix::process::Rlimit { current: most, maximum: most };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    println!("| | Measured |\n|---|--:|");
    let is_wanted = |part: &&Part| args.parts.is_empty() || args.parts.contains(part);
    for part in Part::value_variants().iter().filter(is_wanted) {
        match part {
            Part::Limit => starts::at_the_limit(&args),
            Part::Up => starts::plain(&args),
            Part::Encrypted => starts::encrypted(&args),
            Part::Create => clients::beside_creates(&args),
            Part::Idle => clients::among_idle_disks(&args),
            Part::Router => clients::through_router_kills(&args),
        }
    }
}

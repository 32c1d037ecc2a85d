//! The commands and their arguments. Most are thin clients of the control socket.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use clap::{CommandFactory, Parser, Subcommand};
use serde_json::json;
use vblk_config::Config;
use vblk_supervisor::{self as supervisor, Amendment, Job};

use crate::client::{self, call, confirm, misuse, try_call};
use crate::render::print;
use crate::{
    check, classifier, crypt, disk, format, metrics, mirror, mounts, nvme, reload, root, snap,
    status, top, trace, vm,
};

const EXIT_STATUS: &str =
    "The exit status is 0 for done, 1 for failed, and 2 for bad usage or a bad config.";

/// Virtual disks from sandboxed processes: encryption, snapshots and mirroring.
#[derive(Parser)]
#[command(name = "vblk", version, after_long_help = EXIT_STATUS)]
pub struct Arguments {
    /// The config, which also says which running stack is meant [default: ./vblk.toml, then /etc/vblk.toml]
    #[arg(short, long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the stack in the foreground
    Up,
    /// Flush and stop the running stack
    Down {
        /// Do not ask, although a disk's files have been deleted and its data ends with the stack
        #[arg(long)]
        yes: bool,
    },
    /// Validate the config and draw its graph; touches nothing
    Check {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the graph with each node's health and space, and what to do next
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Exit 1 unless the stack is up and every node is ok
        #[arg(long)]
        check: bool,
    },
    /// Watch each disk's and node's rates, latencies and lease hits
    Top(top::Options),
    /// Record requests, and show where their time goes, hop by hop
    Trace(trace::Options),
    /// Print every count in Prometheus's text format
    Metrics,
    /// Make a node and the nodes above it anew, destroying what they hold
    Format {
        /// The lowest node to make anew
        node: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Accept that a node, and those above it, have another store than before
    Adopt {
        /// The lowest node whose store has been replaced
        node: String,
    },
    /// Forget what a node, and those above it, have had, so that what is missing is made anew
    Forget {
        /// The lowest node whose store is gone for good
        node: String,
    },
    /// Switch the running stack to the changed config; a bad one changes nothing
    Reload {
        /// Hang up on the clients of disks and endpoints that are removed or replaced, and give up deleted files
        #[arg(long)]
        force: bool,
        /// Let a mirror take this leg although it is missing, or holds other data, which is destroyed
        #[arg(long, value_name = "LEG")]
        overwrite: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Replace a node's process, or the router, from the executable that is on disk now
    Restart {
        /// A node, or "router"
        node: String,
    },
    /// Take, clone, compare and delete snapshots, and check a pool
    #[command(subcommand)]
    Snap(snap::Command),
    /// Create, change, grow, delete and list disks
    #[command(subcommand)]
    Disk(disk::Command),
    /// Look after a mirror
    #[command(subcommand)]
    Mirror(mirror::Command),
    /// Add, change and remove passphrases
    #[command(subcommand)]
    Crypt(crypt::Command),
    /// Swap a disk's eBPF classifier, and read and write its maps
    #[command(subcommand)]
    Classifier(classifier::Command),
    /// Find NVMe drives, take them from the kernel, and ask them
    #[command(subcommand)]
    Nvme(nvme::Command),
    /// Put Redox's root file system on vblk, and take and roll back its snapshots
    #[command(subcommand)]
    Root(root::Command),
    /// Boot a guest on these disks in the system's VMM
    Vm(vm::Options),
    /// Print a script that completes commands in this shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the lines that order a systemd unit after the mounts of the config's files
    #[command(hide = true)]
    Mounts,
    /// Write the man pages into this folder
    #[command(hide = true)]
    Man { folder: PathBuf },
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.trim_end_matches('s').parse().ok().filter(|it| (0.001..=86_400.0).contains(it));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("expected seconds from 0.001 to 86400, such as 2 or 0.5")
}

pub fn run(Arguments { config, command }: Arguments) -> anyhow::Result<()> {
    let usual = || {
        ["vblk.toml", "/etc/vblk.toml"].map(PathBuf::from).into_iter().find(|path| path.exists())
    };
    let nowhere = || {
        misuse("there is no ./vblk.toml and no /etc/vblk.toml; name a config with -c FILE".into())
    };
    let path = config.or_else(usual).ok_or_else(nowhere);
    match command {
        Command::Up => supervisor::run(Config::load(&path?, vblk_kinds::ALL)?, Job::Serve),
        Command::Down { yes } => down(&path?, yes),
        Command::Check { json } => check::run(&path?, json),
        Command::Status { json, check } => status::run(&path?, json, check),
        Command::Top(options) => top::run(&options, &path?),
        Command::Trace(options) => trace::run(&options, &path?),
        Command::Metrics => metrics::run(&path?),
        Command::Format { node, yes } => {
            format::run(Config::load(&path?, vblk_kinds::ALL)?, &node, yes)
        }
        Command::Adopt { node } => amend(&path?, &node, Amendment::Adopt),
        Command::Forget { node } => amend(&path?, &node, Amendment::Forget),
        Command::Reload { force, overwrite, json } => reload::run(&path?, force, &overwrite, json),
        Command::Restart { node } => {
            call(&path?, "restart", json!({"node": node}))?;
            print(&format!("restarted {node}\n"))
        }
        Command::Snap(command) => snap::run(command, &path?),
        Command::Disk(command) => disk::run(command, &path?),
        Command::Mirror(command) => mirror::run(command, &path?),
        Command::Crypt(command) => crypt::run(command, &path?),
        Command::Classifier(command) => classifier::run(command, &path?),
        // Some of them need no config.
        Command::Nvme(command) => nvme::run(command, path),
        Command::Root(command) => root::run(command),
        Command::Vm(options) => vm::run(&options, &path?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "vblk", &mut script);
            print(&String::from_utf8(script)?)
        }
        Command::Mounts => mounts::run(&Config::load(&path?, vblk_kinds::ALL)?),
        Command::Man { folder } => clap_mangen::generate_to(Arguments::command(), &folder)
            .with_context(|| format!("{} cannot be written to", folder.display())),
    }
}

fn down(path: &Path, yes: bool) -> anyhow::Result<()> {
    let nodes = client::status(path, "status")?.nodes;
    let adrift = nodes.iter().filter(|node| node.kind == "disk" && node.is_adrift);
    let disks: Vec<_> = adrift.map(|node| &*node.name).collect();
    if !disks.is_empty() {
        eprintln!(
            "Files that {} cannot start without are no longer at their paths, as `vblk status` shows. If they were deleted, this destroys the last copy of the data or of its key.",
            disks.join(" and ")
        );
        confirm(yes)?;
    }
    call(path, "down", json!({})).map(drop)
}

fn amend(path: &Path, name: &str, amendment: Amendment) -> anyhow::Result<()> {
    let next = match try_call(path, amendment.method(), json!({"node": name}))? {
        Some(_) => "reload",
        None => {
            let config = Config::load(path, vblk_kinds::ALL)?;
            let missing = || misuse(format!("the config has no node {name}"));
            supervisor::amend(&config, config.find(name).ok_or_else(missing)?, amendment)?;
            "up"
        }
    };
    let what = match amendment {
        Amendment::Adopt => format!("takes the store that {name} finds, if there is one"),
        Amendment::Forget => format!("takes {name} for a new node, and makes what is missing"),
    };
    print(&format!("the next `vblk {next}` {what}\n"))
}

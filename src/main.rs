//! The `vblk` executable: the command line, and under other names each of its processes.

#![forbid(unsafe_code)]

mod classifier;
mod commands;
mod crypt;
mod mirror;
mod nvme;
mod render;
mod snap;
mod vm;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use vblk_function::process::run as run_function;
use vblkd::console::Logger;
use vblkd::control;

/// Virtual disks from sandboxed processes: encryption, snapshots and mirroring.
#[derive(Parser)]
#[command(version)]
struct Arguments {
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
    Down,
    /// Validate the config and draw its graph; touches nothing
    Check {
        #[arg(long)]
        json: bool,
    },
    /// Show the graph with each node's health
    Status {
        #[arg(long)]
        json: bool,
    },
    /// Make a node and the nodes above it anew, destroying what they hold
    Format {
        node: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Switch the running stack to the changed config; a bad one changes nothing
    Reload {
        /// Hang up on the clients of disks and endpoints that are removed or replaced
        #[arg(long)]
        force: bool,
        /// Let a mirror take this leg although it holds other data, which is destroyed
        #[arg(long, value_name = "LEG")]
        overwrite: Vec<String>,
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
    /// Boot a guest on these disks in the system's VMM
    Vm {
        #[arg(required = true, value_name = "DISK")]
        disks: Vec<String>,
        /// For the VMM
        #[arg(last = true)]
        args: Vec<std::ffi::OsString>,
    },
}

fn main() -> ExitCode {
    let result = match vblk_os::process::role().as_deref() {
        Some("router") => vblkd::worker::run(),
        Some(role @ "probe") => vblkd::supervisor::probe(role),
        Some(role @ "nvmed") => vblk_nvmed::run(role),
        Some(role @ "remote") => vblk_remote::run(role),
        Some(role @ "crypt") => run_function::<vblk_crypt::Crypt>(role),
        Some(role @ "snap") => run_function::<vblk_snap::Snap>(role),
        Some(role @ "mirror") => run_function::<vblk_mirror::Mirror>(role),
        Some(role @ "slice") => run_function::<vblk_slice::Slice>(role),
        Some(role @ "stripe") => run_function::<vblk_stripe::Stripe>(role),
        Some(role @ "cache") => run_function::<vblk_cache::Cache>(role),
        _ => {
            if log::set_logger(&Logger).is_ok() {
                log::set_max_level(log::LevelFilter::Info);
            }
            commands::run(Arguments::parse())
        }
    };
    let result = result.inspect_err(|error| log::error!("{error:#}"));
    log::logger().flush();
    let Err(error) = result else { return ExitCode::SUCCESS };
    let misuse = error
        .downcast_ref::<control::Error>()
        .is_some_and(|error| error.code == control::INVALID_PARAMS);
    ExitCode::from(if misuse || error.is::<vblk_config::Error>() { 2 } else { 1 })
}

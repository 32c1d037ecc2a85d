//! The `vblk` executable: the command line, and under other names each of its processes.

#![forbid(unsafe_code)]

mod check;
mod classifier;
mod client;
mod commands;
mod crypt;
mod disk;
mod format;
mod metrics;
mod mirror;
mod mounts;
mod nvme;
mod progress;
mod reload;
mod render;
mod root;
mod snap;
mod status;
mod top;
mod trace;
mod vm;

use std::process::ExitCode;

use clap::Parser;
use vblk_supervisor::console::Logger;
use vblk_supervisor::control;

fn main() -> ExitCode {
    let result = match vblk_os::process::role().as_deref() {
        Some("router") => vblkd::worker::run(),
        Some(role @ "probe") => vblk_supervisor::probe(role),
        Some(role @ "hash") => crypt::hash(role),
        Some(role @ "nvmed") => vblk_nvmed::run(role),
        Some(role @ "remote") => vblk_remote::run(role),
        role => match role.and_then(vblk_kinds::find) {
            Some(kind) => (kind.run)(kind.name),
            None => run_command(),
        },
    };
    let result = result.inspect_err(|error| log::error!("{error:#}"));
    log::logger().flush();
    let Err(error) = result else { return ExitCode::SUCCESS };
    let misuse = error
        .downcast_ref::<control::Error>()
        .is_some_and(|error| error.code == control::INVALID_PARAMS);
    ExitCode::from(if misuse || error.is::<vblk_config::Error>() { 2 } else { 1 })
}

fn run_command() -> anyhow::Result<()> {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    commands::run(commands::Arguments::parse())
}

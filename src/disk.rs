//! `vblk disk`: looking after a disk's clients.

use std::path::Path;

use clap::Subcommand;
use serde_json::json;

use crate::client::call;

#[derive(Subcommand)]
pub enum Command {
    /// Hang up on the client that writes to a disk, so that another can
    Evict { name: String },
}

pub fn run(Command::Evict { name }: Command, path: &Path) -> anyhow::Result<()> {
    call(path, "disk.evict", json!({"disk": name})).map(drop)
}

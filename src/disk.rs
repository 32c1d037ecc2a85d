//! `vblk disk`: looking after a disk's clients.

use std::path::Path;

use clap::Subcommand;
use serde_json::json;

use crate::client::call;
use crate::render::print;

#[derive(Subcommand)]
pub enum Command {
    /// Hang up on the client that writes to a disk, so that another can
    Evict { name: String },
}

pub fn run(Command::Evict { name }: Command, path: &Path) -> anyhow::Result<()> {
    match call(path, "disk.evict", json!({"disk": name}))?["client"].as_str() {
        Some(client) => print(&format!("evicted {client}\n")),
        None => print(&format!("no client has claimed disk \"{name}\"\n")),
    }
}

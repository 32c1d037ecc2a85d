//! `vblk classifier`: swapping a disk's eBPF program, and reaching its maps.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use serde_json::{Value, json};

use crate::client::call;
use crate::render::{pretty, print, row, table};

#[derive(Subcommand)]
pub enum Command {
    /// Give a disk this classifier, in place of any other; it stays through restarts
    Load { disk: String, file: PathBuf },
    /// Take a disk's classifier away
    Unload { disk: String },
    /// Show a disk's classifier and its maps
    Show {
        disk: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a map's 64-bit words, one a line
    Get {
        disk: String,
        map: String,
        /// The first word [default: all of them]
        index: Option<usize>,
        /// [default: 1]
        count: Option<usize>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write words of a map, from an index on; they stay through restarts
    Set {
        disk: String,
        map: String,
        index: usize,
        /// Each as 4096, 0x1000 or 4K
        #[arg(required = true, value_parser = word)]
        values: Vec<u64>,
    },
}

fn word(text: &str) -> Result<u64, String> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).map_err(|error| error.to_string()),
        None => text.parse().or_else(|_| vblk_config::parse_size(text)),
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    let call = |method, params| call(path, &format!("classifier.{method}"), params);
    match command {
        Command::Load { disk, file } => {
            let absolute = serde_json::to_value(std::path::absolute(&file)?)?;
            call("load", json!({"disk": disk, "file": absolute}))?;
            print(&format!("disk \"{disk}\" runs {}\n", file.display()))
        }
        Command::Unload { disk } => {
            call("unload", json!({"disk": disk}))?;
            print(&format!("disk \"{disk}\" has no classifier now\n"))
        }
        Command::Show { disk, json } => {
            let shown = call("show", json!({"disk": disk}))?;
            let text = |it: &Value| it.as_str().unwrap_or_default().replace(char::is_control, " ");
            let maps =
                items(&shown["maps"]).map(|it| row([&text(&it["name"]), &it["words"].to_string()]));
            let rows: Vec<_> = [row(["MAP", "WORDS"])].into_iter().chain(maps).collect();
            print(&if json {
                pretty(&shown)
            } else {
                format!("{}\n{}", text(&shown["file"]), table(&rows))
            })
        }
        Command::Get { disk, map, index, count, json } => {
            let count = count.or(index.map(|_| 1));
            let words =
                call("get", json!({"disk": disk, "map": map, "index": index, "count": count}))?;
            print(&if json {
                pretty(&words)
            } else {
                items(&words).map(|it| format!("{it}\n")).collect()
            })
        }
        Command::Set { disk, map, index, values } => {
            call("set", json!({"disk": disk, "map": map, "index": index, "values": values}))
                .map(drop)
        }
    }
}

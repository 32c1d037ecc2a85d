//! `vblk snap`: the volumes and snapshots of a pool.

use std::path::Path;

use anyhow::ensure;
use clap::Subcommand;
use serde_json::json;
use vblk_config::{Config, format_size};
use vblk_snap::Listing;

use crate::commands::{call, pretty, print};
use crate::render::{row, table};

#[derive(Subcommand)]
pub enum Command {
    /// Take snapshots; several in one pool are taken at one instant
    Create {
        #[arg(required = true, value_name = "POOL/VOL@NAME")]
        snapshots: Vec<String>,
    },
    /// Delete a snapshot or a volume; its space is freed in the background
    Delete {
        #[arg(value_name = "POOL/VOL@NAME", required_unless_present = "volume")]
        snapshot: Option<String>,
        /// Delete this volume, which must have no snapshots
        #[arg(long, value_name = "POOL/VOL", conflicts_with = "snapshot")]
        volume: Option<String>,
    },
    /// List volumes and snapshots with the space that each holds
    List {
        /// Only this pool
        pool: Option<String>,
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    match command {
        Command::Create { snapshots } => {
            call(path, "snap.create", json!({"snapshots": snapshots}))?;
            print(&snapshots.iter().map(|name| format!("made {name}\n")).collect::<String>())
        }
        Command::Delete { snapshot, volume } => {
            let key = if volume.is_some() { "volume" } else { "snapshot" };
            let name = volume.or(snapshot).unwrap_or_default();
            // The stack knows only the config that it last loaded.
            let is_named = Config::load(path).is_ok_and(|config| config.names_volume(&name));
            ensure!(
                !is_named || name.contains('@') == (key == "volume"),
                "{} names {name}, so it cannot be deleted",
                path.display()
            );
            call(path, "snap.delete", json!({key: name}))?;
            print(&format!("deleted {name}\n"))
        }
        Command::List { pool, json } => {
            let pools = call(path, "snap.list", json!({"pool": pool}))?;
            print(&if json {
                pretty(&pools)
            } else {
                render(&serde_json::from_value::<Vec<_>>(pools)?)
            })
        }
    }
}

fn render(pools: &[Listing]) -> String {
    let mut rows = vec![row(["NAME", "SIZE", "USED", "CREATED"])];
    for pool in pools {
        let note = if pool.deleting > 0 {
            format!("(freeing {} deleted)", pool.deleting)
        } else {
            String::new()
        };
        rows.push(row([&pool.pool, &format_size(pool.capacity), &format_size(pool.used), &note]));
        for volume in &pool.volumes {
            let time = volume
                .created
                .and_then(|time| jiff::Timestamp::from_second(time.try_into().ok()?).ok());
            let time = time.map(|time| time.to_string()).unwrap_or_default();
            rows.push(row([
                &volume.name,
                &format_size(volume.size),
                &format_size(volume.mapped),
                &time,
            ]));
        }
    }
    table(&rows)
}

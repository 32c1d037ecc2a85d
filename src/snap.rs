//! `vblk snap`: the volumes and snapshots of a pool.

use std::path::Path;

use anyhow::ensure;
use clap::Subcommand;
use serde_json::{Value, from_value, json};
use vblk_config::{Config, format_size};
use vblk_snap::{Checked, Difference, Listing, Page};

use crate::client::{Call, misuse, try_call, with_node};
use crate::progress;
use crate::render::{pretty, print, row, table};

#[derive(Subcommand)]
pub enum Command {
    /// Take snapshots; several in one pool are taken at one instant
    Create {
        #[arg(required = true, value_name = "POOL/VOL@NAME")]
        snapshots: Vec<String>,
    },
    /// Make a new writable volume that starts as a snapshot
    Clone {
        #[arg(value_name = "POOL/VOL@NAME")]
        snapshot: String,
        #[arg(value_name = "POOL/NEW")]
        volume: String,
    },
    /// Put a volume back to one of its snapshots; later snapshots are kept
    Rollback {
        #[arg(value_name = "POOL/VOL@NAME")]
        snapshot: String,
    },
    /// Print the ranges in which two snapshots or volumes of one pool differ, as JSON
    Diff {
        #[arg(value_name = "A")]
        from: String,
        #[arg(value_name = "B")]
        to: String,
        /// Give the offsets of this disk, which is on B, and not those of the volume
        #[arg(long, value_name = "NAME")]
        disk: Option<String>,
        /// Changes nothing: it is always JSON
        #[arg(long)]
        json: bool,
    },
    /// Verify a pool's maps, checksums and reference counts; exits 1 if it is damaged
    Check {
        pool: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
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
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    match command {
        Command::Create { snapshots } => {
            ask(path, &snapshots[0], "snap.create", json!({"snapshots": snapshots}))?;
            print(&snapshots.iter().map(|name| format!("made {name}\n")).collect::<String>())
        }
        Command::Clone { snapshot, volume } => {
            ask(path, &snapshot, "snap.clone", json!({"snapshot": snapshot, "volume": volume}))?;
            print(&format!("made {volume}\n"))
        }
        Command::Rollback { snapshot } => {
            ask(path, &snapshot, "snap.rollback", json!({"snapshot": snapshot}))?;
            print(&format!("rolled back to {snapshot}\n"))
        }
        Command::Diff { from, to, disk, json: _ } => {
            with_node(path, "snap", pool_of(&from)?, |call| diff(call, &from, &to, disk.as_deref()))
        }
        Command::Check { pool, json } => check(path, &pool, json),
        Command::Delete { snapshot, volume } => {
            let key = if volume.is_some() { "volume" } else { "snapshot" };
            let name = volume.or(snapshot).unwrap_or_default();
            ask(path, &name, "snap.delete", json!({key: name}))?;
            print(&format!("deleted {name}\n"))
        }
        Command::List { pool, json } => {
            let pools = list(path, pool)?;
            print(&if json { pretty(&pools) } else { render(&from_value::<Vec<_>>(pools)?) })
        }
    }
}

fn pool_of(name: &str) -> anyhow::Result<&str> {
    let pool = name.split_once('/').map(|(pool, _)| pool);
    pool.ok_or_else(|| misuse(format!("{name} is not POOL/VOLUME or POOL/VOLUME@NAME")))
}

/// Calls a method about a volume or snapshot, whether the stack is up or down.
fn ask(path: &Path, name: &str, method: &str, params: Value) -> anyhow::Result<Value> {
    with_node(path, "snap", pool_of(name)?, |call| call(method, params))
}

fn list(path: &Path, pool: Option<String>) -> anyhow::Result<Value> {
    let of =
        |pool: &str| with_node(path, "snap", pool, |call| call("snap.list", json!({"pool": pool})));
    if let Some(pool) = pool {
        return of(&pool);
    }
    if let Some(pools) = try_call(path, "snap.list", json!({}))? {
        return Ok(pools);
    }
    let config = Config::load(path, vblk_kinds::ALL)?;
    let pools = config.nodes.iter().filter(|node| node.kind.is_pool());
    pools.map(|node| Ok(of(&node.name)?[0].take())).collect()
}

/// Prints each page as it comes. After an error the list is left open, so that no script can take
/// it for the whole.
fn diff(call: Call, from: &str, to: &str, disk: Option<&str>) -> anyhow::Result<()> {
    let line = |Difference { offset, length }| {
        format!("\n  {{\"offset\": {offset}, \"length\": {length}}}")
    };
    let (mut next, mut last, mut text) = (Some(0), None::<Difference>, "[".to_owned());
    while let Some(offset) = next {
        let params = json!({"from": from, "to": to, "disk": disk, "offset": offset});
        let page: Page = from_value(call("snap.diff", params)?)?;
        ensure!(page.next.is_none_or(|next| next > offset), "the pool's answer makes no sense");
        for range in page.ranges {
            match &mut last {
                Some(last) if last.offset.saturating_add(last.length) >= range.offset => {
                    last.length =
                        range.offset.saturating_add(range.length).saturating_sub(last.offset);
                }
                _ => text.extend(last.replace(range).map(|done| line(done) + ",")),
            }
        }
        print(&std::mem::take(&mut text))?;
        next = page.next;
    }
    print(&(last.map(|last| line(last) + "\n").unwrap_or_default() + "]\n"))
}

fn check(path: &Path, pool: &str, json: bool) -> anyhow::Result<()> {
    let found = with_node(path, "snap", pool, |call| {
        progress::during(call, pool, || call("snap.check", json!({"pool": pool})))
    })?;
    let Checked { problems } = from_value(found.clone())?;
    print(&match &problems[..] {
        _ if json => pretty(&found),
        [] => format!("pool \"{pool}\" is sound\n"),
        _ => problems.iter().map(|it| it.replace(char::is_control, " ") + "\n").collect(),
    })?;
    ensure!(problems.is_empty(), "pool \"{pool}\" is damaged");
    Ok(())
}

fn render(pools: &[Listing]) -> String {
    let mut rows = vec![row(["NAME", "SIZE", "USED", "EXCLUSIVE", "CREATED"])];
    for pool in pools {
        let note = if pool.deleting > 0 {
            format!("(freeing {} deleted)", pool.deleting)
        } else {
            String::new()
        };
        rows.push(row([
            &pool.pool,
            &format_size(pool.capacity),
            &format_size(pool.used),
            "",
            &note,
        ]));
        for volume in &pool.volumes {
            let time = volume
                .created
                .and_then(|time| jiff::Timestamp::from_second(time.try_into().ok()?).ok());
            let time = time.map(|time| time.to_string()).unwrap_or_default();
            rows.push(row([
                &volume.name,
                &format_size(volume.size),
                &format_size(volume.mapped),
                &volume.exclusive.map_or_else(|| "?".into(), format_size),
                &time,
            ]));
        }
    }
    table(&rows)
}

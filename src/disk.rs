//! `vblk disk`: creating, changing, growing, deleting and listing the disks of a running stack.

use std::path::{self, Path, PathBuf};

use anyhow::Context as _;
use clap::Subcommand;
use serde_json::{Map, Value, from_value, json};
use vblk_config::{check_name, format_size, parse_size};
use vblk_supervisor::control::disk::{Listed, Outcome};

use crate::client::{call, confirm, misuse};
use crate::render::{or_dash, pretty, print, row, table};

#[derive(Subcommand)]
pub enum Command {
    /// Make a volume in a pool and a disk on it, and print its endpoints
    Create {
        name: String,
        /// The pool that gets the volume POOL/NAME
        #[arg(long)]
        pool: String,
        /// What the client sees [default: the size of the snapshot]
        #[arg(long, value_parser = parse_size, required_unless_present = "from")]
        size: Option<u64>,
        /// Start as this snapshot, which is in the same pool
        #[arg(long, value_name = "POOL/VOL@NAME")]
        from: Option<String>,
        /// Encrypt it with a volume key of its own; this file is generated if it is missing
        #[arg(long, value_name = "FILE")]
        key_file: Option<PathBuf>,
        /// Give the disk one of the config's keys; an empty value leaves a default endpoint out
        #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
        set: Vec<(String, String)>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Change a disk's keys; an empty value removes one
    Set {
        name: String,
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_setting)]
        settings: Vec<(String, String)>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Grow a disk, so that its client sees exactly this size
    Resize {
        name: String,
        #[arg(value_parser = parse_size)]
        size: u64,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Destroy a disk with its volume and snapshots; refused while it has a client
    Delete {
        name: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List each disk with its size, space, state and client
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Hang up on the client that writes to a disk, so that another can
    Evict { name: String },
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as iops=5000")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    match command {
        Command::Create { name, pool, size, from, key_file, set, json } => {
            let key_file = key_file.as_deref().map(absolute_key_file).transpose()?;
            let params = json!({
                "disk": name, "pool": pool, "size": size, "from": from, "key_file": key_file,
                "set": keys(set)?,
            });
            report(call(path, "disk.create", params)?, json, "made")
        }
        Command::Set { name, settings, json } => {
            let params = json!({"disk": name, "set": keys(settings)?});
            report(call(path, "disk.set", params)?, json, "changed")
        }
        Command::Resize { name, size, json } => {
            report(call(path, "disk.resize", json!({"disk": name, "size": size}))?, json, "grew")
        }
        Command::Delete { name, yes, json } => {
            check_name(&name).map_err(misuse)?;
            if !yes {
                eprintln!(
                    "This destroys disk \"{name}\", with its volume and all of its snapshots."
                );
            }
            confirm(yes)?;
            let reply = call(path, "disk.delete", json!({"disk": name}))?;
            print(&match reply["deleted"] == true {
                _ if json => pretty(&reply),
                true => format!("deleted disk \"{name}\"\n"),
                false => format!("there is no disk \"{name}\"\n"),
            })
        }
        Command::List { json } => {
            let disks = call(path, "disk.list", json!({}))?;
            print(&if json { pretty(&disks) } else { render(&from_value::<Vec<_>>(disks)?) })
        }
        Command::Evict { name } => {
            match call(path, "disk.evict", json!({"disk": name}))?["client"].as_str() {
                Some(client) => print(&format!("evicted {client}\n")),
                None => print(&format!("no client has claimed disk \"{name}\"\n")),
            }
        }
    }
}

/// The stack has another working directory.
fn absolute_key_file(file: &Path) -> anyhow::Result<String> {
    if file == Path::new("-") {
        return Err(misuse(
            "--key-file must be a file, as each start of the stack reads it".into(),
        ));
    }
    let file = path::absolute(file).context("--key-file cannot be resolved")?;
    let not_utf8 = || misuse(format!("{} is not UTF-8, as a config must be", file.display()));
    Ok(file.to_str().ok_or_else(not_utf8)?.to_owned())
}

fn keys(settings: Vec<(String, String)>) -> anyhow::Result<Map<String, Value>> {
    let mut keys = Map::new();
    for (key, value) in settings {
        if keys.insert(key.clone(), value.into()).is_some() {
            return Err(misuse(format!("the key {key:?} is given twice")));
        }
    }
    Ok(keys)
}

/// Prints what has become of a disk, and its endpoints.
fn report(reply: Value, json: bool, verb: &str) -> anyhow::Result<()> {
    if json {
        return print(&pretty(&reply));
    }
    let Outcome { disk: Listed { name, size, endpoints, .. }, changed, notes } = from_value(reply)?;
    let size = or_dash(size.map(format_size));
    let mut text = match changed {
        true => format!("{verb} disk \"{name}\": {size}\n"),
        false => format!("disk \"{name}\" is as asked for already: {size}\n"),
    };
    text.extend(notes.iter().map(|note| format!("{note}\n")));
    let endpoints = json!(endpoints);
    let endpoints = endpoints.as_object().into_iter().flatten();
    let rows = endpoints.filter_map(|(key, address)| Some(row([key, address.as_str()?])));
    print(&(text + &table(&rows.collect::<Vec<_>>())))
}

fn render(disks: &[Listed]) -> String {
    let mut rows = vec![row(["NAME", "SIZE", "USED", "STATE", "VOLUME", "CLIENT"])];
    rows.extend(disks.iter().map(|disk| {
        row([
            &disk.name,
            &or_dash(disk.size.map(format_size)),
            &or_dash(disk.used.map(format_size)),
            &disk.state.to_string(),
            &or_dash(disk.volume.as_ref()),
            &or_dash(disk.client.as_ref()),
        ])
    }));
    table(&rows)
}

//! `vblk root`: Redox's root file system on crypt, a pool and a mirror of two drives.
//!
//! Nothing about such a root is stored outside its drives. Its config is written anew at each boot,
//! from the drives that are there, and a rollback that is due is marked in the pool itself.

mod boot;
mod console;
#[cfg(not(target_os = "redox"))]
mod create;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context as _, ensure};
use clap::Subcommand;
use serde_json::{Value, json};
use vblk_config::format_size;
use vblk_function::store::Uuid;
use vblk_snap::Listing;

use crate::client::{self, Call, confirm, misuse};
use crate::render::print;

/// The config of the running root, in a ramfs.
const CONFIG: &str = "/scheme/vblk/root.toml";

/// The nodes above the mirror `drives`. They follow the keys of the pool's table.
const ABOVE_THE_POOL: &str = r#"
[crypt.secret]
on = "pool/root"

[disk.root]
on = "secret"
"#;

/// What a snapshot's name follows.
const OF_THE_ROOT: &str = "pool/root@";
/// A snapshot of this empty volume says that the root is to be rolled back to its namesake.
const OF_THE_MARKER: &str = "pool/rollback@";

#[derive(Subcommand)]
pub enum Command {
    #[cfg(not(target_os = "redox"))]
    #[command(flatten)]
    Make(create::Command),
    /// Take a snapshot of the running root
    Snapshot { name: String },
    /// Have the next boot start from a snapshot, which discards all that has been written since
    Rollback {
        #[arg(required_unless_present = "cancel")]
        name: Option<String>,
        /// Keep the root as it is after all
        #[arg(long, conflicts_with = "name")]
        cancel: bool,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Find the root's drives, ask for its passphrase and serve it; the initfs runs this
    #[command(hide = true)]
    Boot { uuid: String },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let call = |method: &str, params| {
        ensure!(Path::new(CONFIG).exists(), "this machine is no Redox with its root on vblk");
        client::call(CONFIG.as_ref(), method, params)
    };
    match command {
        #[cfg(not(target_os = "redox"))]
        Command::Make(command) => create::run(command),
        Command::Snapshot { name } => snapshot(&call, &name),
        Command::Rollback { name: None, .. } => {
            Pool::list(&call)?.unmark(&call)?;
            print("the next boot keeps the root as it is\n")
        }
        Command::Rollback { name: Some(name), yes, .. } => mark(&call, &name, yes),
        Command::Boot { uuid } => boot::run(&uuid),
    }
}

/// The mirror that the leg at this offset has all of.
fn whole_copy_at(drive: &File, offset: u64) -> Option<Uuid> {
    let mut headers = [0; vblk_mirror::HEADER_BYTES];
    drive.read_exact_at(&mut headers, offset).ok()?;
    vblk_mirror::whole_copy_of(&headers)
}

struct Pool(Listing);

impl Pool {
    fn list(call: Call) -> anyhow::Result<Self> {
        Ok(Self(serde_json::from_value(call("snap.list", json!({"pool": "pool"}))?[0].take())?))
    }

    fn names_after(&self, prefix: &str) -> Vec<&str> {
        self.0.volumes.iter().filter_map(|it| it.name.strip_prefix(prefix)).collect()
    }

    fn snapshots(&self) -> Vec<&str> {
        self.names_after(OF_THE_ROOT)
    }

    fn unmark(&self, call: Call) -> anyhow::Result<()> {
        let delete =
            |name| call("snap.delete", json!({"snapshot": format!("{OF_THE_MARKER}{name}")}));
        self.names_after(OF_THE_MARKER).into_iter().try_for_each(|name| delete(name).map(drop))
    }
}

/// How many whole copies of a volume a pool holds, beside its own maps.
fn copies_that_fit(capacity: u64, volume: u64) -> u64 {
    capacity / (volume + volume / 64 + (4 << 20))
}

fn create_snapshot(call: Call, prefix: &str, name: &str) -> anyhow::Result<Value> {
    call("snap.create", json!({"snapshots": [format!("{prefix}{name}")]}))
}

/// RedoxFS writes all over its disk and frees nothing, so each snapshot comes to hold a whole copy.
/// If the pool filled, the root would hang, and with it every command that could make room.
fn snapshot(call: Call, name: &str) -> anyhow::Result<()> {
    let pool = Pool::list(call)?;
    let size = pool
        .0
        .volumes
        .iter()
        .find(|it| it.name == "pool/root")
        .context("the pool has no root")?
        .size;
    let most = copies_that_fit(pool.0.capacity, size).saturating_sub(1);
    ensure!(
        (pool.snapshots().len() as u64) < most,
        "the drives have room for {most} snapshots of a root of {}; delete one first, with \
         `vblk -c {CONFIG} snap delete {OF_THE_ROOT}NAME`",
        format_size(size)
    );
    create_snapshot(call, OF_THE_ROOT, name)?;
    print(&format!("`vblk root rollback {name}` goes back to the root as it is now\n"))
}

fn mark(call: Call, name: &str, yes: bool) -> anyhow::Result<()> {
    let pool = Pool::list(call)?;
    if !pool.snapshots().contains(&name) {
        return Err(misuse(format!(
            "the root has no snapshot {name}; it has: {}",
            pool.snapshots().join(", ")
        )));
    }
    if !yes {
        eprintln!("The next boot will discard all that has been written to the root since {name}.");
    }
    confirm(yes)?;
    pool.unmark(call)?;
    create_snapshot(call, OF_THE_MARKER, name)?;
    print(&format!(
        "the next boot starts from {name}; `vblk root rollback --cancel` prevents that\n"
    ))
}

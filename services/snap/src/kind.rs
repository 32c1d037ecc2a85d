//! `[snap.NAME]` in a config: its keys, and what the rest of vblk may know of such a node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vblk_config::{Entry, Fault, Header, Home, Layer, LayerKind, Table, check_name};
use vblk_function::process::run;

pub const KIND: LayerKind = LayerKind { name: "snap", parse, run: run::<crate::Snap> };

const MAX_VOLUME_BYTES: u64 = 1 << 50;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Settings {
    pub cluster_size: Option<u32>,
    pub fail_when_full: bool,
    /// For a new pool; by default it follows from the size. The config has no key for it.
    pub log_blocks: Option<u64>,
}

fn parse(table: &Table, _: &Home) -> Result<Layer, Fault> {
    table.only(&["on", "volumes", "cluster_size", "when_full"])?;
    let when_full = table.optional("when_full", |entry| entry.one_of(&["wait", "fail"]))?;
    let volumes = table.optional("volumes", volumes)?.unwrap_or_default();
    let settings = Settings {
        cluster_size: table.optional("cluster_size", |it| it.power_of_two(4 << 10..=16 << 20))?,
        fail_when_full: when_full == Some("fail"),
        log_blocks: None,
    };
    Ok(Layer { header: Header::Store, volumes: Some(volumes), ..Layer::new(KIND.name, &settings) })
}

fn volumes(entry: &Entry) -> Result<BTreeMap<String, u64>, Fault> {
    let volumes = (entry.table())
        .ok_or_else(|| entry.must_be("a table of names and sizes, such as { web = \"2G\" }"))?;
    let volume = |volume: &Entry| {
        check_name(volume.key).map_err(|why| volume.key_fault(why))?;
        Ok((volume.key.to_owned(), volume.capacity(MAX_VOLUME_BYTES)?))
    };
    volumes.iter().map(volume).collect()
}

//! `[mirror.NAME]` in a config: its keys, and what the rest of vblk may know of such a node.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vblk_config::{Children, Entry, Fault, Header, Home, Layer, LayerKind, Table, Window};
use vblk_function::process::run;

use crate::format::DATA_OFFSET;
use crate::page::SUMS_PER_SECTOR;

pub const KIND: LayerKind = LayerKind { name: "mirror", parse, run: run::<crate::Mirror> };

/// The sums of 240 GiB. Only the part that is in use takes memory.
const USUAL_SUM_CACHE: u64 = 256 << 20;
const LARGEST_SUM_CACHE: u64 = 64 << 30;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct Settings {
    /// Bytes a second.
    pub resync_rate: Option<u64>,
    /// How long a leg that is not on a remote may lag behind another.
    pub timeout: Duration,
    /// The size of the table of sums.
    pub sum_cache: u64,
    /// For a new mirror; by default it follows from the size. The config has no key for it.
    pub region_size: Option<u64>,
    /// Tests lower it to have many pages in a small mirror. The config has no key for it.
    pub sums_per_sector: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            resync_rate: None,
            timeout: Duration::from_secs(5),
            sum_cache: USUAL_SUM_CACHE,
            region_size: None,
            sums_per_sector: SUMS_PER_SECTOR,
        }
    }
}

fn sum_cache(entry: &Entry) -> Result<u64, Fault> {
    let bytes = entry.capacity(LARGEST_SUM_CACHE)?;
    if bytes < 64 << 10 { Err(entry.must_be("at least 64K")) } else { Ok(bytes) }
}

fn parse(table: &Table, _: &Home) -> Result<Layer, Fault> {
    table.only(&["on", "resync_rate", "timeout", "sum_cache"])?;
    let usual = Settings::default();
    let settings = Settings {
        resync_rate: table.optional("resync_rate", Entry::rate)?,
        timeout: table.optional("timeout", Entry::timeout)?.unwrap_or(usual.timeout),
        sum_cache: table.optional("sum_cache", sum_cache)?.unwrap_or(usual.sum_cache),
        ..usual
    };
    Ok(Layer {
        header: Header::Store,
        children: Children::Copies,
        sums_bytes: Some(settings.sum_cache.try_into().unwrap_or(usize::MAX)),
        window: Some(Window { offset: DATA_OFFSET, size: None }),
        ..Layer::new(KIND.name, &settings)
    })
}

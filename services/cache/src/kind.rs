//! `[cache.NAME]` in a config: its keys, and what the rest of vblk may know of such a node.

use serde::{Deserialize, Serialize};
use vblk_config::{Fault, Home, Layer, LayerKind, Table, Window, format_size};
use vblk_function::process::run;

pub const KIND: LayerKind = LayerKind { name: "cache", parse, run: run::<crate::Cache> };

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Settings {
    /// How many bytes of data it keeps.
    pub size: u64,
}

fn parse(table: &Table, _: &Home) -> Result<Layer, Fault> {
    table.only(&["on", "size"])?;
    let entry = table.required("size", "\"256M\"")?;
    let size = entry.capacity(1 << 40)?;
    if size < 1 << 20 {
        return Err(entry.must_be("at least 1M"));
    }
    Ok(Layer {
        changes_data: true,
        window: Some(Window { offset: 0, size: None }),
        follows_readers: true,
        keeps_copies: true,
        facts: vec![format_size(size)],
        ..Layer::new(KIND.name, &Settings { size })
    })
}

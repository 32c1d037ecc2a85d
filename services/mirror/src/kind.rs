//! `[mirror.NAME]` in a config: its keys, and what the rest of vblk may know of such a node.

use serde::{Deserialize, Serialize};
use vblk_config::{Children, Entry, Fault, Header, Home, Layer, LayerKind, Table, Window};
use vblk_function::process::run;

use crate::format::DATA_OFFSET;

pub const KIND: LayerKind = LayerKind { name: "mirror", parse, run: run::<crate::Mirror> };

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Settings {
    /// Bytes a second.
    pub resync_rate: Option<u64>,
    /// For a new mirror; by default it follows from the size. The config has no key for it.
    pub region_size: Option<u64>,
}

fn parse(table: &Table, _: &Home) -> Result<Layer, Fault> {
    table.only(&["on", "resync_rate"])?;
    let resync_rate = table.optional("resync_rate", Entry::rate)?;
    Ok(Layer {
        header: Header::Store,
        children: Children::Copies,
        window: Some(Window { offset: DATA_OFFSET, size: None }),
        ..Layer::new(KIND.name, &Settings { resync_rate, region_size: None })
    })
}

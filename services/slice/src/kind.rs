//! `[slice.NAME]` in a config: its keys, and what the rest of vblk may know of such a node.

use serde::{Deserialize, Serialize};
use vblk_config::{Fault, Home, Layer, LayerKind, MAX_FILE_BYTES, Table, Window, format_size};
use vblk_function::process::run;

pub const KIND: LayerKind = LayerKind { name: "slice", parse, run: run::<crate::Slice> };

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Settings {
    pub offset: u64,
    /// Without one, it reaches to the end of its child.
    pub size: Option<u64>,
}

fn parse(table: &Table, _: &Home) -> Result<Layer, Fault> {
    table.only(&["on", "offset", "size"])?;
    let offset = table.optional("offset", |entry| entry.offset(MAX_FILE_BYTES))?.unwrap_or(0);
    let size = table.optional("size", |entry| entry.capacity(MAX_FILE_BYTES))?;
    let length = size.map_or("all".into(), format_size);
    Ok(Layer {
        window: Some(Window { offset, size }),
        is_a_part: true,
        identity: format!("from byte {offset}"),
        follows_readers: true,
        facts: vec![format!("{length} from {}", format_size(offset))],
        ..Layer::new(KIND.name, &Settings { offset, size })
    })
}

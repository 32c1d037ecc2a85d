//! `[stripe.NAME]` in a config: its keys, and what the rest of vblk may know of such a node.

use serde::{Deserialize, Serialize};
use vblk_config::{Children, Fault, Header, Home, Layer, LayerKind, Table, format_size};
use vblk_function::process::run;

pub const KIND: LayerKind = LayerKind { name: "stripe", parse, run: run::<crate::Stripe> };

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Settings {
    /// A power of two from 4 KiB to 1 GiB. By default it follows from the size.
    pub chunk_size: Option<u64>,
}

fn parse(table: &Table, _: &Home) -> Result<Layer, Fault> {
    table.only(&["on", "chunk_size"])?;
    let chunk_size = table.optional("chunk_size", |entry| entry.power_of_two(4 << 10..=1 << 30))?;
    let chunk_size = chunk_size.map(u64::from);
    Ok(Layer {
        header: Header::Store,
        children: Children::Parts,
        facts: Vec::from_iter(chunk_size.map(|size| format!("chunks of {}", format_size(size)))),
        ..Layer::new(KIND.name, &Settings { chunk_size })
    })
}

//! The function that shows a part of its child.
//!
//! Two leases cover all of it, so it is called only for flushes, discards and errors.

#![forbid(unsafe_code)]

mod kind;

use anyhow::ensure;
use vblk_function::{Call, Context, Extent, Function, Geometry, Legs, Offer, Reply, Start};

pub use kind::{KIND, Settings};

impl Settings {
    /// The slice's size on the child with this name.
    fn size_on(self, name: &str, child: Geometry) -> anyhow::Result<u64> {
        let (offset, block_size) = (self.offset, child.block_size);
        ensure!(
            offset < child.size,
            "offset = {offset} is past the end of {name}, which has {} bytes",
            child.size
        );
        let room = child.size - offset;
        let size = self.size.unwrap_or(room);
        for (key, value) in [("offset", offset), ("size", size)] {
            ensure!(
                value.is_multiple_of(block_size.into()),
                "{key} = {value} is no multiple of the {block_size}-byte blocks of {name}"
            );
        }
        ensure!(
            size <= room,
            "size = {size} reaches past the end of {name}, which has {room} bytes after the offset"
        );
        Ok(size)
    }
}

pub struct Slice {
    cx: Context,
    offset: u64,
    size: u64,
}

impl Slice {
    fn lease(&self) {
        let (all, below) =
            (Extent { export: 0, offset: 0, len: self.size }, Legs::one(0, self.offset));
        self.cx.lease_reads(all, below);
        self.cx.lease_writes(all, below);
    }
}

impl Function for Slice {
    type Settings = Settings;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        let (name, child) = start.only_child()?;
        let size = settings.size_on(name, child)?;
        let slice = Self { cx, offset: settings.offset, size };
        slice.lease();
        // It makes nothing, so it is fresh only if its child is, however new the slice itself.
        let exports = vec![Ok(Geometry { size, ..child })];
        Ok((slice, Offer { exports, boundary: 0, size, made: Vec::new() }))
    }

    async fn serve(&self, call: &Call) -> Reply {
        if let Some(outcome) = call.outcome {
            return Reply::Done(outcome.status());
        }
        // An error costs a node its leases.
        self.lease();
        Reply::Route(Legs::one(0, self.offset + call.extent.offset))
    }
}

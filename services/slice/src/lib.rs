//! The function that shows a part of its child.
//!
//! Two leases cover all of it, so it is called only for flushes, discards and errors.

#![forbid(unsafe_code)]

mod kind;

use std::cell::Cell;

use anyhow::ensure;
use vblk_function::control::{Update, Updated};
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
    settings: Cell<Settings>,
    child_name: String,
    child: Cell<Geometry>,
    size: Cell<u64>,
}

impl Slice {
    fn lease(&self) {
        let all = Extent { export: 0, offset: 0, len: self.size.get() };
        let below = Legs::one(0, self.settings.get().offset);
        self.cx.lease_reads(all, below);
        self.cx.lease_writes(all, below);
    }
}

impl Function for Slice {
    type Settings = Settings;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        let (name, child) = start.only_child()?;
        let size = settings.size_on(name, child)?;
        let slice = Self {
            cx,
            settings: Cell::new(settings),
            child_name: name.into(),
            child: Cell::new(child),
            size: Cell::new(size),
        };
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
        Reply::Route(Legs::one(0, self.settings.get().offset + call.extent.offset))
    }

    async fn update(&self, settings: Option<Settings>, update: Update) -> anyhow::Result<Updated> {
        let settings = settings.unwrap_or(self.settings.get());
        let child = update.only_child()?.map_or(self.child.get(), |(_, child)| child);
        let size = settings.size_on(&self.child_name, child)?;
        ensure!(settings.offset == self.settings.get().offset, "it cannot move while it is in use");
        ensure!(size >= self.size.get(), "it cannot shrink while it is in use");
        self.settings.set(settings);
        self.child.set(child);
        self.size.set(size);
        self.lease();
        Ok(Updated::of(Geometry { size, ..child }))
    }
}

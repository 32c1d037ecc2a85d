//! The encryption function: LUKS and plain AES-XTS, bit for bit as dm-crypt stores them.
//!
//! It is called once for each write, to encrypt it, and once for each read, after the router
//! has fetched the ciphertext by lease.

pub mod keys;
mod kind;
mod open;
pub mod passphrase;

use std::cell::Cell;

use anyhow::Context as _;
use serde_json::Value;
use vblk_function::control::{Making, Update, Updated};
use vblk_function::{
    Call, Context, Extent, Function, Geometry, Legs, Offer, Op, Reply, Start, Status,
};

pub use kind::{KIND, Settings};
pub use vblk_luks::{self as luks, xts};

use keys::Keys;
use xts::{TWEAK_UNIT, Xts};

pub struct Crypt {
    cx: Context,
    xts: Xts,
    keys: Keys,
    sector_size: usize,
    first_tweak: u64,
    data_offset: u64,
    child_name: String,
    geometry: Cell<Geometry>,
    allow_discards: Cell<bool>,
}

impl Crypt {
    fn lease(&self) {
        let all = Extent { export: 0, offset: 0, len: self.geometry.get().size };
        self.cx.lease_reads(all, Legs::one(0, self.data_offset));
    }
}

/// How many bytes of data a volume has on this child.
fn size_on(volume: &luks::Volume, child: Geometry) -> u64 {
    let size = volume.data_size.unwrap_or(child.size.saturating_sub(volume.data_offset));
    size - size % u64::from(volume.sector_size)
}

impl Function for Crypt {
    type Settings = Settings;

    const RELIES_ON_OWN_WRITES_ONLY: bool = true;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        let (name, child) = start.only_child()?;
        let (volume, made) = open::volume(&cx, &start, &settings).await?;
        let luks::Volume { data_offset, sector_size, first_tweak, .. } = volume;
        anyhow::ensure!(
            sector_size >= child.block_size && data_offset % u64::from(child.block_size) == 0,
            "its sectors of {sector_size} bytes do not fit the {}-byte blocks of {name}",
            child.block_size
        );
        let size = size_on(&volume, child);
        anyhow::ensure!(size > 0, "{name} has no room for data");
        let granularity = child.granularity.max(sector_size);
        let geometry =
            Geometry { size, block_size: sector_size, granularity, unmaps: false, ..child };
        let crypt = Self {
            keys: Keys::new(&cx, child),
            cx,
            xts: Xts::new(&volume.key)?,
            sector_size: sector_size as usize,
            first_tweak,
            data_offset,
            child_name: name.into(),
            geometry: Cell::new(geometry),
            allow_discards: Cell::new(settings.allow_discards),
        };
        crypt.lease();
        // A plain volume has no header to say that it is new.
        let fresh =
            made.is_some() || (settings.plain && (child.fresh || start.making == Making::Always));
        let made = made.iter().map(|version| format!("a {} header", version.name())).collect();
        Ok((
            crypt,
            Offer { exports: vec![Ok(Geometry { fresh, ..geometry })], boundary: 0, size, made },
        ))
    }

    async fn serve(&self, call: &Call) -> Reply {
        let below = Legs::one(0, self.data_offset + call.extent.offset);
        let tweak = self.first_tweak.wrapping_add(call.extent.offset / TWEAK_UNIT as u64);
        match (call.op, call.outcome.map(|outcome| outcome.status())) {
            (Op::Read, Some(Status::Ok)) => {
                call.transform(|from, to| self.xts.decrypt(tweak, self.sector_size, from, to));
                Reply::Done(Status::Ok)
            }
            (_, Some(status)) => Reply::Done(status),
            (Op::Write, None) => {
                call.transform(|from, to| self.xts.encrypt(tweak, self.sector_size, from, to));
                Reply::Route(below)
            }
            (Op::Discard, None) if !self.allow_discards.get() => Reply::Done(Status::Ok),
            (Op::Discard | Op::Flush, None) => Reply::Route(below),
            (_, None) => {
                self.lease();
                Reply::Route(below)
            }
        }
    }

    async fn update(&self, settings: Option<Settings>, update: Update) -> anyhow::Result<Updated> {
        let volume = open::recall(&self.cx).context("it has lost its volume key")?;
        let child = update.only_child()?;
        // The other settings are for making a header.
        if let Some(settings) = settings {
            open::check_settings(&settings, &volume, &self.child_name)?;
            self.allow_discards.set(settings.allow_discards);
        }
        if let Some((_, child)) = child {
            self.geometry.set(Geometry { size: size_on(&volume, child), ..self.geometry.get() });
            self.lease();
        }
        Ok(Updated::of(self.geometry.get()))
    }

    async fn command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        self.keys.command(method, params).await
    }
}

//! What a drive says of itself, its namespaces and its health, checked and put in plain units.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use vblk_nvme::command::{admin, nvm};
use vblk_nvme::{Command, PAGE_BYTES, identify, log, register};

use crate::admin::Admin;
use crate::{Error, Platform, Registers};

/// Bounds a list that the drive could go on with for hours.
const MAX_NAMESPACES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Drive {
    pub model: String,
    pub serial: String,
    pub firmware: String,
    /// Of NVMe: major and minor.
    pub version: (u16, u8),
    /// In bytes.
    pub max_transfer: Option<u64>,
    pub volatile_cache: bool,
    pub sgl: bool,
    pub shadow_doorbells: bool,
    pub write_zeroes: bool,
    pub deallocate: bool,
    pub(crate) namespace_notices: bool,
    pub(crate) abort_limit: u8,
    pub(crate) last_namespace: u32,
    pub(crate) shutdown_micros: u32,
}

/// A namespace that can be served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Namespace {
    pub id: u32,
    pub blocks: u64,
    /// From 9 to 12.
    pub block_shift: u8,
    pub read_only: bool,
    /// Writing zeros may give the space back.
    pub unmaps: bool,
    /// In blocks; zero for none.
    pub(crate) boundary: u16,
    pub(crate) unique_ids: [u8; 24],
}

/// Why a namespace is left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("it is not active, or is of another command set")]
    Inactive,
    #[error("it is formatted with {0} bytes of metadata for each block")]
    Metadata(u16),
    #[error("it is formatted with protection information")]
    Protection,
    #[error("its blocks have 2^{0} bytes, and only 512 to 4096 can be served")]
    BlockSize(u8),
    #[error("its format makes no sense")]
    Nonsense,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Health {
    pub warnings: Vec<String>,
    pub celsius: i32,
    pub spare_percent: u8,
    pub used_percent: u8,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub power_cycles: u64,
    pub power_on_hours: u64,
    pub unsafe_shutdowns: u64,
    pub media_errors: u64,
    pub logged_errors: u64,
}

impl From<&log::Health> for Health {
    fn from(page: &log::Health) -> Self {
        let count =
            |value: zerocopy::little_endian::U128| value.get().try_into().unwrap_or(u64::MAX);
        Self {
            warnings: warnings(page.warnings).map(String::from).collect(),
            celsius: i32::from(page.kelvin.get()) - 273,
            spare_percent: page.spare_percent,
            used_percent: page.used_percent,
            bytes_read: count(page.units_read).saturating_mul(512_000),
            bytes_written: count(page.units_written).saturating_mul(512_000),
            power_cycles: count(page.power_cycles),
            power_on_hours: count(page.power_on_hours),
            unsafe_shutdowns: count(page.unsafe_shutdowns),
            media_errors: count(page.media_errors),
            logged_errors: count(page.logged_errors),
        }
    }
}

pub(crate) fn warnings(bits: u8) -> impl Iterator<Item = &'static str> {
    (0..).zip(log::WARNINGS).filter(move |(bit, _)| bits >> bit & 1 != 0).map(|(_, text)| text)
}

fn text(field: &[u8]) -> String {
    let shown = |byte: &u8| if byte.is_ascii_graphic() { char::from(*byte) } else { ' ' };
    field.iter().map(shown).collect::<String>().trim().into()
}

impl<P: Platform> Admin<P> {
    pub fn drive(&self) -> Result<Drive, Error> {
        use identify::Controller;
        let it: Controller =
            self.fetch(Command::new(admin::IDENTIFY, 0, [identify::CONTROLLER]))?;
        let [_, minor, low, high] = self.platform.registers().read(register::VERSION).to_le_bytes();
        let limited = (1..32).contains(&it.max_transfer);
        Ok(Drive {
            model: text(&it.model),
            serial: text(&it.serial),
            firmware: text(&it.firmware),
            version: (u16::from_le_bytes([low, high]), minor),
            max_transfer: limited.then(|| (PAGE_BYTES as u64) << it.max_transfer),
            volatile_cache: it.volatile_cache & 1 != 0,
            sgl: matches!(it.sgl_support.get() & 3, 1 | 2),
            shadow_doorbells: it.optional_admin.get() & Controller::DOORBELL_BUFFERS != 0,
            write_zeroes: it.optional_nvm.get() & Controller::WRITE_ZEROES != 0,
            deallocate: it.optional_nvm.get() & Controller::DATASET_MANAGEMENT != 0,
            namespace_notices: it.optional_events.get() & admin::NAMESPACE_NOTICES != 0,
            abort_limit: it.abort_limit.saturating_add(1),
            last_namespace: it.namespaces.get(),
            shutdown_micros: it.shutdown_micros.get(),
        })
    }

    pub fn namespace(&self, drive: &Drive, id: u32) -> Result<Result<Namespace, Unusable>, Error> {
        if id == 0 || id == vblk_nvme::ALL_NAMESPACES || id > drive.last_namespace {
            return Ok(Err(Unusable::Inactive));
        }
        match self.fetch(Command::new(admin::IDENTIFY, id, [identify::NAMESPACE])) {
            Err(Error::Refused { .. }) => Ok(Err(Unusable::Inactive)),
            other => Ok(judge(drive, id, &other?)),
        }
    }

    pub fn namespace_ids(&self, drive: &Drive) -> Result<Vec<u32>, Error> {
        // The list came with version 1.1, and some later drives still refuse it.
        match (drive.version >= (1, 1)).then(|| self.listed_ids(drive)) {
            None | Some(Err(Error::Refused { .. })) => {}
            Some(listed) => return listed,
        }
        let mut ids = Vec::new();
        for id in (1..=drive.last_namespace).take(MAX_NAMESPACES) {
            ids.extend((self.namespace(drive, id)? != Err(Unusable::Inactive)).then_some(id));
        }
        Ok(ids)
    }

    fn listed_ids(&self, drive: &Drive) -> Result<Vec<u32>, Error> {
        let (mut ids, mut last) = (Vec::new(), 0);
        while ids.len() < MAX_NAMESPACES && last < drive.last_namespace {
            let command = Command::new(admin::IDENTIFY, last, [identify::ACTIVE_NAMESPACES]);
            for id in self.fetch::<identify::NamespaceList>(command)? {
                if id.get() <= last {
                    return Ok(ids);
                }
                last = id.get();
                ids.push(last);
            }
        }
        Ok(ids)
    }
}

fn judge(drive: &Drive, id: u32, it: &identify::Namespace) -> Result<Namespace, Unusable> {
    let format = it.format().ok_or(Unusable::Nonsense)?;
    match (it.blocks.get(), format.metadata_bytes.get(), format.block_shift) {
        (0, ..) => Err(Unusable::Inactive),
        _ if it.protection & 7 != 0 => Err(Unusable::Protection),
        (_, metadata @ 1.., _) => Err(Unusable::Metadata(metadata)),
        (_, _, shift @ (..9 | 13..)) => Err(Unusable::BlockSize(shift)),
        (blocks, _, shift) if blocks >= 1 << (62 - shift) => Err(Unusable::Nonsense),
        (blocks, _, block_shift) => Ok(Namespace {
            id,
            blocks,
            block_shift,
            read_only: it.attributes & identify::Namespace::WRITE_PROTECTED != 0,
            unmaps: drive.write_zeroes
                && it.deallocation & identify::Namespace::ZEROES_DEALLOCATE != 0,
            boundary: it.optimal_boundary.get(),
            unique_ids: it.unique_ids,
        }),
    }
}

impl Drive {
    /// The most blocks that one read, write or write-zeroes may name. MDTS does not bind
    /// write-zeroes, but drives are only ever tried with what Linux sends, and there it does.
    #[inline]
    pub(crate) fn max_blocks(&self, block_shift: u8) -> u64 {
        (self.max_transfer.unwrap_or(u64::MAX) >> block_shift).min(nvm::MAX_BLOCKS)
    }
}

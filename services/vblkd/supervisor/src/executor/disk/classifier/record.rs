//! What commands have done to a disk's classifier, kept in a file: after a restart of the stack
//! or of the host, a guest must come back to the same program.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vblk_config::Config;

use super::Object;
use crate::record::replace;

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Record {
    /// Stands for the disk's `on` and for the content of the config's classifier.
    pub config: u128,
    /// Holds only for that config.
    pub command: Option<Command>,
    /// What has been set in each map: its length, and words by their index.
    pub maps: BTreeMap<String, (usize, BTreeMap<usize, u64>)>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub enum Command {
    Load(Object),
    Unload,
}

pub fn fingerprint(on: &[String], configured: Option<&Object>) -> u128 {
    let object = configured.map_or(&[][..], |it| &it.bytes[..]);
    Uuid::new_v5(&Uuid::new_v5(&Uuid::nil(), on.join(" ").as_bytes()), object).as_u128()
}

/// The file is in the run directory, unless a reboot empties that. Then it is beside the stack's
/// record, and one that an earlier release left in the run directory is moved there.
pub fn path(config: &Config, disk: &str) -> PathBuf {
    let name = format!("classifier-{disk}.json");
    let in_run_dir = config.run_dir.join(&name);
    let is_volatile =
        ["/run", "/var/run", "/dev/shm"].iter().any(|it| config.run_dir.starts_with(it));
    let Some(record) = config.record_path().filter(|_| is_volatile) else { return in_run_dir };
    let lasting = record.with_added_extension(name);
    match fs::read(&in_run_dir) {
        Ok(text)
            if replace(&lasting, &text).and_then(|()| fs::remove_file(&in_run_dir)).is_err() =>
        {
            in_run_dir
        }
        _ => lasting,
    }
}

impl Record {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let record = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            text => text.and_then(|text| Ok(serde_json::from_slice(&text)?)),
        };
        record.with_context(|| {
            format!("{} cannot be read (remove it to go by the config alone)", path.display())
        })
    }

    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        let write = || {
            if self.command.is_none() && self.maps.is_empty() {
                return if path.exists() { fs::remove_file(path) } else { Ok(()) };
            }
            replace(path, &serde_json::to_vec(self)?)
        };
        write().with_context(|| format!("{} cannot be written", path.display()))
    }
}

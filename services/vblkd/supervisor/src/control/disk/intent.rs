//! An *intent* is a hidden file among the fragments, which says that a volume is to be deleted.
//!
//! It stands for a volume that belongs to a `disk` command and to no fragment: a clone whose disk is
//! not there yet, or the volume of a disk that has gone. Its name has all that it says, so one rename
//! turns a fragment into an intent or back, also on a full file system.
//!
//! No other volume is ever deleted for it. It names the pool's store, it lapses if the config names
//! the volume, and every command that could make a volume of that name settles it first.

use std::path::PathBuf;

use uuid::Uuid;
use vblk_config::Config;

use super::folder::{self, Folder};
use super::pool::Pool;
use crate::control::locks::Locked;
use crate::control::{Error, Server, find};

const SUFFIX: &str = ".intent";

pub(super) struct Intent {
    pub pool: String,
    pub volume: String,
    store: Uuid,
    /// `.VOLUME.POOL.STORE.intent`, in the folder.
    pub path: PathBuf,
}

impl Intent {
    /// Makes no file.
    pub fn new(folder: &Folder, pool: &str, volume: &str, store: Uuid) -> Self {
        let path = folder.join(&format!(".{volume}.{pool}.{}{SUFFIX}", store.simple()));
        Self { pool: pool.to_owned(), volume: volume.to_owned(), store, path }
    }

    pub fn all_in(folder: &Folder) -> Result<Vec<Self>, Error> {
        let parse = |(stem, path): (String, PathBuf)| {
            let [volume, pool, store] = stem.split('.').collect::<Vec<_>>()[..] else {
                return None;
            };
            let store = Uuid::try_parse(store).ok()?;
            Some(Self { pool: pool.to_owned(), volume: volume.to_owned(), store, path })
        };
        Ok(folder.hidden_files(SUFFIX)?.into_iter().filter_map(parse).collect())
    }

    /// As `POOL/VOLUME`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.pool, self.volume)
    }
}

impl Server {
    /// Locks volumes, each named as `POOL/VOLUME`, and settles what an interrupted command has left
    /// of them.
    pub(in crate::control) fn lock_volumes(&self, names: &[String]) -> Result<Locked<'_>, Error> {
        let locked = self.locks.take(names);
        for intent in Intent::all_in(&Folder::of(&self.config()))? {
            if names.contains(&intent.full_name()) {
                self.settle(&intent)?;
            }
        }
        Ok(locked)
    }

    /// Deletes an intent's volume, and then the intent. The caller has locked the volume.
    pub(super) fn settle(&self, intent: &Intent) -> Result<(), Error> {
        let Intent { pool, volume, store, path } = intent;
        let full_name = intent.full_name();
        let folder = Folder::of(&self.config());
        let settle = || {
            // Or a power cut could bring back the fragment, and with it a blank volume.
            folder.sync()?;
            let on_disk = self.configs.on_disk().map_err(Error::failed)?;
            let uses_it = |config: &Config| config.uses_volume(pool, volume);
            if uses_it(&on_disk) || self.configs.has_or_will_have(uses_it) {
                log::warn!("{full_name} was to be deleted, and stays because the config names it");
            } else if find(&self.config(), pool, "snap").is_err() {
                log::warn!("{full_name} was to be deleted, and stays because its pool has gone");
            } else {
                Pool { server: self, name: pool }.delete(volume, *store)?;
            }
            folder::remove(path)?;
            // Or a power cut could bring back the intent, when another volume has the name.
            folder.sync()
        };
        settle().map_err(|error| {
            Error::failed(format!(
                "{full_name} is yet to be deleted, by `vblk disk delete {volume}` or at the next \
                 reload or start: {error}"
            ))
        })
    }

    /// Settles the intents for one pool, or for all. Those that fail stay for a later try.
    pub(in crate::control) fn settle_intents(&self, pool: Option<&str>) {
        let intents = Intent::all_in(&Folder::of(&self.config())).unwrap_or_default();
        for intent in intents.iter().filter(|it| pool.is_none_or(|pool| pool == it.pool)) {
            if let Err(error) = self.lock_volumes(&[intent.full_name()]) {
                log::warn!("{error}");
            }
        }
    }

    /// Finishes or undoes the `disk` commands that the end of the last run has interrupted. It waits
    /// for the pools that those concern.
    pub(crate) fn finish_interrupted(&self) {
        for (name, path) in Folder::of(&self.config()).drafts().unwrap_or_default() {
            if let Some(_locked) = self.locks.try_take(&[name].into()) {
                let _ = folder::remove(&path);
            }
        }
        self.settle_intents(None);
    }

    /// Has a thread do that, so that a pool that is stalled holds up nobody.
    pub(in crate::control) fn finish_interrupted_soon(&self) {
        let server = self.clone();
        let _ = std::thread::Builder::new().spawn(move || server.finish_interrupted());
    }
}

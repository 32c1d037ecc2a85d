//! Classifiers' files. Those of a config are read once, with it, so that neither a restart nor going
//! back from a reload finds another program there.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use vblk_config::{Config, Kind};
use vblk_router::Classifier;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Object {
    pub file: String,
    pub bytes: Vec<u8>,
}

impl Object {
    /// Reads and checks it.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            // Opening a pipe would wait for its writer.
            ensure!(path.metadata()?.is_file(), "it is not a file");
            let mut bytes = Vec::new();
            File::open(path)?.take(vblk_bpf::MAX_OBJECT as u64 + 1).read_to_end(&mut bytes)?;
            Classifier::load(&bytes).map_err(anyhow::Error::msg)?;
            Ok(Self { file: path.display().to_string(), bytes })
        };
        read().with_context(|| format!("the classifier {} is refused", path.display()))
    }
}

/// Each that a config names, or why it is refused.
#[derive(Clone)]
pub struct Objects(BTreeMap<PathBuf, Result<Object, String>>);

impl Objects {
    pub fn read(config: &Config) -> Self {
        let mut all = BTreeMap::new();
        for node in &config.nodes {
            if let Kind::Disk(disk) = &node.kind
                && let Some(path) = &disk.classifier
            {
                all.entry(path.clone())
                    .or_insert_with(|| Object::read(path).map_err(|it| format!("{it:#}")));
            }
        }
        Self(all)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        self.0.keys().try_for_each(|path| self.get(path).map(drop))
    }

    pub(super) fn get(&self, path: &Path) -> anyhow::Result<Object> {
        self.0
            .get(path)
            .context("its classifier has left the config")?
            .clone()
            .map_err(anyhow::Error::msg)
    }
}

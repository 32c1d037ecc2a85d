//! Classifiers' files. Those of a config are read once, with it, so that neither a restart nor going
//! back from a change finds another program there.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, ensure};
use vblk_config::{Config, Kind};
use vblk_router::Classifier;

use super::Object;

/// Reads and checks one.
pub fn read(path: &Path) -> anyhow::Result<Object> {
    let read = || {
        // Opening a pipe would wait for its writer.
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let mut bytes = Vec::new();
        File::open(path)?.take(vblk_bpf::MAX_OBJECT as u64 + 1).read_to_end(&mut bytes)?;
        Classifier::load(&bytes).map_err(anyhow::Error::msg)?;
        Ok(Object { file: path.display().to_string(), bytes: bytes.into() })
    };
    read().with_context(|| format!("the classifier {} is refused", path.display()))
}

/// Reads each file once, however many disks have it.
pub fn classifier_reader() -> impl FnMut(&Path) -> Result<Object, String> {
    let mut known = BTreeMap::new();
    move |path| {
        let read = || read(path).map_err(|error| format!("{error:#}"));
        known.entry(path.to_owned()).or_insert_with(read).clone()
    }
}

/// Fails if any classifier that a config names is refused.
pub fn check_classifiers(config: &Config) -> anyhow::Result<()> {
    let mut read = classifier_reader();
    for node in &config.nodes {
        if let Kind::Disk(disk) = &node.kind
            && let Some(path) = &disk.classifier
        {
            read(path).map_err(anyhow::Error::msg)?;
        }
    }
    Ok(())
}

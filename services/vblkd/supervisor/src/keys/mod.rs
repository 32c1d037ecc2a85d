//! Key files and passphrases. The supervisor opens and makes key files, but never reads one.

mod budget;
mod files;
pub mod hashing;
pub mod place;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, bail};
use vblk_function::process::generated;
use vblk_os::process::secret;
use vblk_os::{file, process};
use zeroize::Zeroizing;

pub use files::{KeyFiles, Stamp};

use crate::console::say;

/// A passphrase that stands in for the config's `key_file`.
#[derive(Clone)]
pub struct Passphrase {
    /// What messages call it.
    pub name: String,
    pub bytes: Arc<Zeroizing<Vec<u8>>>,
}

impl std::fmt::Debug for Passphrase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

/// The function reads it; we only open it.
pub fn open_key(path: &Path) -> anyhow::Result<Option<File>> {
    let opened =
        path.metadata().and_then(|found| found.is_file().then(|| File::open(path)).transpose());
    match opened {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Ok(None) => bail!("its key file {} is not a regular file", path.display()),
        other => other.with_context(|| format!("its key file {} cannot be opened", path.display())),
    }
}

/// `made_with` is a node that was made with the file. Putting the lost file back later would lock
/// out whatever is made with a new one.
pub fn make_key_file(path: &Path, made_with: Option<&str>) -> anyhow::Result<()> {
    if let Some(other) = made_with.filter(|_| !path.exists()) {
        bail!(
            "its key file {} is missing, and {other} was made with that file; put it back from a \
             backup, or name another `key_file`",
            path.display()
        );
    }
    let mut random = Zeroizing::new([0; generated::RANDOM_BYTES]);
    secret::expect_secrets();
    secret::lock(&*random);
    process::random(random.as_mut_slice())?;
    let key = generated::passphrase(&random);
    secret::lock(key.as_bytes());
    match file::create(path, |file| file.write_all(key.as_bytes())) {
        // Another node has the same key file, and was quicker.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
        other => {
            other.with_context(|| format!("its key file {} cannot be made", path.display()))?
        }
    }
    say(&format!("made {}, a random passphrase", path.display()));
    log::warn!("back up {}: without it the data is lost", path.display());
    Ok(())
}

pub fn pipe_of(bytes: Arc<Zeroizing<Vec<u8>>>) -> io::Result<OwnedFd> {
    let (reader, mut writer) = io::pipe()?;
    // It may be longer than a pipe holds.
    std::thread::Builder::new().spawn(move || writer.write_all(&bytes))?;
    Ok(reader.into())
}

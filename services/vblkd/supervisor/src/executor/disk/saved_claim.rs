//! What outlives the supervisor too: a VM that will reconnect, and evicted processes that may try.
//!
//! It is a file in the run directory, for as long as there is any of those. It counts only while
//! those very processes run, so it needs no flush, and losing it only frees the disk.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};
use vblk_front::Writer;
use vblk_os::socket;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Process {
    pub writer: Writer,
    /// With these, its id cannot be taken for that of a later process.
    boot: String,
    started: u64,
}

impl Process {
    /// `None` unless the writer is a process that runs.
    pub fn of(writer: &Writer, boot: u128) -> Option<Self> {
        let started = socket::process_start(writer.client.process()?)?;
        Some(Self { writer: writer.clone(), boot: format!("{boot:x}"), started })
    }

    fn is_running(&self, boot: u128) -> bool {
        Self::of(&self.writer, boot).as_ref() == Some(self)
    }
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Saved {
    pub holder: Option<Process>,
    pub barred: Vec<Process>,
}

impl Saved {
    /// Leaves out the processes that have ended.
    pub fn load(path: &Path, boot: u128) -> io::Result<Self> {
        let mut saved: Self = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        saved.holder.take_if(|it| !it.is_running(boot));
        saved.barred.retain(|it| it.is_running(boot));
        Ok(saved)
    }

    pub fn store(&self, path: &Path) -> io::Result<()> {
        if *self == Self::default() {
            return match fs::remove_file(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                other => other,
            };
        }
        let draft = path.with_extension("claim-draft");
        fs::write(&draft, serde_json::to_vec(self)?)?;
        fs::rename(draft, path)
    }
}

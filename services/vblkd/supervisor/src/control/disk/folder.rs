//! The folder of a config's fragments, and how its files are replaced in one step.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use vblk_config::Config;

use crate::control::Error;

pub(super) struct Folder {
    path: PathBuf,
    main_file: PathBuf,
}

/// New content that is durable under a hidden name. Dropping it removes that file.
pub(super) struct Draft(PathBuf);

fn failure(path: &Path, verb: &str) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::failed(format!("{} cannot be {verb}: {error}", path.display()))
}

impl Folder {
    pub fn of(config: &Config) -> Self {
        Self { path: config.sources().folder(), main_file: config.path.clone() }
    }

    pub fn join(&self, file_name: &str) -> PathBuf {
        self.path.join(file_name)
    }

    /// Makes the folder, durably, unless it is there.
    pub fn make(&self) -> Result<(), Error> {
        match fs::create_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            other => other.map_err(failure(&self.path, "made"))?,
        }
        self.path.parent().map_or(Ok(()), sync_folder)
    }

    /// Writes what is to become the fragment of this name. Whoever may read the main file may read it.
    pub fn draft(&self, name: &str, text: &str) -> Result<Draft, Error> {
        let draft = Draft(self.join(&format!(".{name}.draft")));
        let mode = self.main_file.metadata().map_or(0o600, |it| it.permissions().mode() & 0o666);
        let write = || {
            let mut options = File::options();
            options.write(true).create(true).truncate(true).mode(mode | 0o600);
            let mut file = options.open(&draft.0)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()
        };
        write().map_err(failure(&draft.0, "written"))?;
        Ok(draft)
    }

    /// The drafts that are there, each with the name of its fragment.
    pub fn drafts(&self) -> Result<Vec<(String, PathBuf)>, Error> {
        self.hidden_files(".draft")
    }

    /// The files named `.STEM` and then `suffix`, each with its `STEM`.
    pub fn hidden_files(&self, suffix: &str) -> Result<Vec<(String, PathBuf)>, Error> {
        let entries = match fs::read_dir(&self.path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(Vec::new());
            }
            other => other.map_err(failure(&self.path, "read"))?,
        };
        let mut found = Vec::new();
        for entry in entries {
            let entry = entry.map_err(failure(&self.path, "read"))?;
            let name = entry.file_name();
            let stem = name.to_str().and_then(|it| it.strip_prefix('.')?.strip_suffix(suffix));
            found.extend(stem.map(|stem| (stem.to_owned(), entry.path())));
        }
        Ok(found)
    }

    /// Makes the renames and removals so far durable.
    pub fn sync(&self) -> Result<(), Error> {
        sync_folder(&self.path)
    }
}

fn sync_folder(path: &Path) -> Result<(), Error> {
    let folder = File::open(path).map_err(failure(path, "synced"))?;
    let is_real = |error: &io::Error| {
        matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::NOSPC | Errno::ROFS))
    };
    // Not every system can sync a folder, and each says so in its own way.
    folder.sync_all().err().filter(is_real).map_or(Ok(()), Err).map_err(failure(path, "synced"))
}

pub(super) fn rename(from: &Path, to: &Path) -> Result<(), Error> {
    fs::rename(from, to).map_err(failure(from, "renamed"))
}

pub(super) fn remove(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.map_err(failure(path, "removed")),
    }
}

impl Draft {
    /// That is durable after the next [`Folder::sync`].
    pub fn rename_to(self, path: &Path) -> Result<(), Error> {
        rename(&self.0, path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

//! Makes a config's paths absolute, and finds its run directory.
//!
//! Links in the config's folder are resolved, so that every way to name a config finds the same
//! stack. Links in the paths that it gives are kept: `/dev/disk/by-id/...` must stay what it is.

use std::io;
use std::path::{self, Component, Path, PathBuf};

use crate::config::Config;
use crate::error::{Error, Fault, quote};
use crate::table::Entry;

pub(crate) const CONTROL_SOCKET: &str = "control.sock";
pub(crate) const SHORTER_RUN_DIR: &str =
    "set `run_dir` to a short, absolute path above the first table";

/// `sun_path` has 108 bytes, and C clients need one for the NUL.
const MAX_SOCKET_BYTES: usize = 107;
const MAX_PATH_BYTES: usize = 4095;

/// Where a config is. The paths in its fragments are relative to the same folder.
#[derive(Debug, Default)]
pub struct Home {
    pub config: PathBuf,
    folder: PathBuf,
}

impl Home {
    pub(crate) fn find(config: &Path) -> Result<Self, Error> {
        Self::of(config).map_err(|error| {
            Error::whole_file(config, format!("cannot resolve the config's folder: {error}"))
        })
    }

    fn of(config: &Path) -> io::Result<Self> {
        let config = path::absolute(config)?;
        let folder = config.parent().unwrap_or(&config).canonicalize()?;
        Ok(Self { config: folder.join(config.file_name().unwrap_or_default()), folder })
    }

    pub fn path(&self, entry: &Entry) -> Result<PathBuf, Fault> {
        let text = entry.string()?;
        if text.trim().is_empty() {
            return Err(entry.must_be("a path, and this is empty"));
        }
        if text.len() > MAX_PATH_BYTES {
            return Err(entry.must_be(&format!("a path of at most {MAX_PATH_BYTES} bytes")));
        }
        if text.contains(char::is_control) {
            return Err(entry
                .fault(format!("the path {} has a control character", quote(text)))
                .help("a backslash starts an escape; separate folders with `/`"));
        }
        if text == "~" || text.starts_with("~/") {
            return Err(entry.fault("`~` is not expanded in a config").help("write the full path"));
        }
        // The folder holds no links, so a leading `..` can be taken off it.
        let mut base = self.folder.clone();
        let mut parts = Path::new(text).components().filter(|&c| c != Component::CurDir).peekable();
        while parts.next_if_eq(&Component::ParentDir).is_some() {
            base.pop();
        }
        base.extend(parts);
        Ok(base)
    }

    pub fn socket(&self, entry: &Entry) -> Result<PathBuf, Fault> {
        let path = self.path(entry)?;
        match too_long_for_a_socket(&path) {
            None => Ok(path),
            Some(message) => Err(entry.fault(message).help(format!(
                "give `{}` a shorter, absolute path, or move the config to a shorter one",
                entry.key
            ))),
        }
    }

    /// The run directory. One that is given must leave room for the control socket's name.
    pub(crate) fn checked_run_dir(&self, entry: Option<&Entry>) -> Result<PathBuf, Fault> {
        let run_dir = self.run_dir(entry)?;
        match entry.zip(too_long_for_a_socket(&run_dir.join(CONTROL_SOCKET))) {
            Some((entry, message)) => Err(entry.fault(message).help(SHORTER_RUN_DIR)),
            None => Ok(run_dir),
        }
    }

    pub fn run_dir(&self, entry: Option<&Entry>) -> Result<PathBuf, Fault> {
        if let Some(entry) = entry {
            return self.path(entry);
        }
        let stem = self.config.file_stem().unwrap_or_default();
        Ok(if below_etc(&self.folder).is_some() {
            Path::new("/run/vblk").join(stem)
        } else {
            self.folder.join(format!(".{}.run", stem.display()))
        })
    }
}

/// The folder for the fragments of the config at this path.
pub(crate) fn fragments_of(config: &Path) -> PathBuf {
    config.with_extension("d")
}

/// The `NAME` of `NAME.toml`. Hidden files are no fragments: editors and the `disk` commands keep
/// their drafts so.
pub(crate) fn fragment_name(file_name: &str) -> Option<&str> {
    file_name.strip_suffix(".toml").filter(|_| !file_name.starts_with('.'))
}

fn below_etc(path: &Path) -> Option<&Path> {
    path.strip_prefix(Path::new("/etc").canonicalize().ok()?).ok()
}

impl Config {
    /// Where the stack keeps what it remembers of its stores. A config that is in no file has none.
    pub fn record_path(&self) -> Option<PathBuf> {
        self.path.file_name()?;
        let system = below_etc(&self.path).map(|rest| Path::new("/var/lib/vblk").join(rest));
        Some(system.as_ref().unwrap_or(&self.path).with_extension("record"))
    }
}

pub(crate) fn too_long_for_a_socket(path: &Path) -> Option<String> {
    let length = path.as_os_str().len();
    (length > MAX_SOCKET_BYTES).then(|| {
        let path = quote(&path.to_string_lossy());
        format!("the socket path {path} is {length} bytes long; the limit is {MAX_SOCKET_BYTES}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn config_in_etc_runs_under_run() {
        let run_dir = |path| Home::of(Path::new(path)).unwrap().run_dir(None).unwrap();
        assert_eq!(run_dir("/etc/vblk.toml"), Path::new("/run/vblk/vblk"));
        assert_eq!(run_dir("/etc/../lab.toml"), Path::new("/.lab.run"));
    }

    #[test]
    fn config_in_etc_has_its_record_under_var() {
        let record =
            |path: &str| Config { path: path.into(), ..Config::of_nodes(Vec::new()) }.record_path();
        assert_eq!(record("/etc/lab/vblk.toml"), Some("/var/lib/vblk/lab/vblk.record".into()));
        assert_eq!(record("/srv/lab.toml"), Some("/srv/lab.record".into()));
    }
}

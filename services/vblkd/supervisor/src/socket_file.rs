//! The name of a Unix socket that we listen on.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail, ensure};
use vblk_os::ListenerLock;

/// The name is removed when this is dropped.
pub struct SocketFile {
    path: PathBuf,
    _lock: ListenerLock,
}

impl SocketFile {
    /// Replaces only a socket that nobody listens on.
    pub fn bind(path: &Path) -> anyhow::Result<(UnixListener, Self)> {
        let bind = || {
            let folder = path.parent().unwrap_or(path);
            ensure!(folder.is_dir(), "the folder {} does not exist", folder.display());
            match path.symlink_metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Ok(found) if !found.file_type().is_socket() => {
                    bail!("something else has that name")
                }
                _ if vblk_os::is_listening(path)? => bail!("it is in use by another program"),
                _ => std::fs::remove_file(path)?,
            }
            let lock = ListenerLock::take(path)?;
            Ok((UnixListener::bind(path)?, Self { path: path.to_owned(), _lock: lock }))
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// Whether somebody has removed the name, so that no new client finds the socket.
    pub fn is_gone(&self) -> bool {
        self.path.metadata().is_err()
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

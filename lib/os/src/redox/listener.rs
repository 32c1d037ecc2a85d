//! Tells whether anybody listens on a Unix socket.
//!
//! RedoxFS keeps a handle to each socket that has a name on it. So the socket of a process that
//! has died still listens, and whoever connects waits for ever. Each of our listeners therefore
//! holds the lock of a file beside its socket, which does end with the process.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use super::file;

/// Shows that this process serves a socket. Its file is removed when this is dropped.
pub struct ListenerLock {
    path: PathBuf,
    _locked: Option<File>,
}

fn lock_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("lock")
}

impl ListenerLock {
    /// Call it before binding, once it is known that nobody listens there.
    pub fn take(socket: &Path) -> io::Result<Self> {
        let (path, mut locked) = (lock_path(socket), None);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        // It is locked before it has its name, so `is_abandoned` cannot get the lock first.
        file::create(&path, |new| {
            locked = Some(new.try_clone()?);
            file::lock(new, true)
        })?;
        Ok(Self { path, _locked: locked })
    }
}

impl Drop for ListenerLock {
    fn drop(&mut self) {
        // A file that is left is not locked, and so says that the socket is abandoned.
        let _ = fs::remove_file(&self.path);
    }
}

/// Whether this socket was left by a process of ours that has died. Do not connect to it then.
pub fn is_abandoned(socket: &Path) -> bool {
    File::open(lock_path(socket)).and_then(|it| file::lock(&it, false)).is_ok()
}

/// Whether a program listens on this socket. One from an earlier boot fails in several ways.
pub fn is_listening(path: &Path) -> io::Result<bool> {
    Ok(!is_abandoned(path) && UnixStream::connect(path).is_ok())
}

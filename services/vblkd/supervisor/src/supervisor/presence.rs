//! Looks at the paths of open files and of sockets, for what their nodes would notice too late: a
//! file that still serves but would not be there after a restart, or a socket that nobody can find.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use vblk_config::Kind;

use super::{Phase, Supervisor};

/// A file system that takes longer is not waited for, and its files count as they did before.
const PATIENCE: Duration = Duration::from_secs(1);

/// A file's device and inode, or a block device's own number.
#[derive(Clone, Copy, PartialEq)]
pub struct FileId(u64, u64);

impl FileId {
    pub fn of(metadata: &Metadata) -> Self {
        match metadata.file_type().is_block_device() {
            true => Self(metadata.rdev(), 0),
            false => Self(metadata.dev(), metadata.ino()),
        }
    }
}

/// What each path leads to, by slot.
pub type Look = Receiver<Vec<(usize, io::Result<Metadata>)>>;

impl Supervisor {
    /// Brings each node's `gone` and `trouble` up to date.
    pub(super) fn look_for_files(&mut self) {
        if self.look.as_ref().is_some_and(|it| matches!(it.try_recv(), Err(TryRecvError::Empty))) {
            return;
        }
        let mut paths: Vec<(usize, PathBuf)> = Vec::new();
        for &node in self.order.iter().filter(|node| self.nodes[**node].phase == Phase::Up) {
            if let Kind::File(file) = &self.config.nodes[node].kind {
                paths.push((node, file.path.clone()));
            }
            let sockets = self.nodes[node].listeners.iter().filter_map(|it| it.path());
            paths.extend(sockets.map(|path| (node, path.into())));
        }
        let (sender, look) = mpsc::channel();
        let find = |(node, path): (usize, PathBuf)| (node, path.metadata());
        // If there is no thread to be had, the channel ends at once.
        let _ = std::thread::Builder::new()
            .spawn(move || sender.send(paths.into_iter().map(find).collect()));
        let Ok(found) = look.recv_timeout(PATIENCE) else { return self.look = Some(look) };
        self.look = None;
        found.iter().for_each(|(node, _)| self.nodes[*node].trouble = None);
        for (node, found) in found {
            let state = &mut self.nodes[node];
            if let Kind::Disk(_) = self.config.nodes[node].kind {
                if found.is_err() {
                    state.trouble = Some(
                        "one of its sockets has been deleted, so no new client can use that".into(),
                    );
                }
                continue;
            }
            state.gone = match found {
                Ok(file) if state.file_id.is_none_or(|open| open == FileId::of(&file)) => {
                    // What is served is rounded up to a block.
                    let is_short = file.is_file() && Some(file.len() + 4096) <= state.size;
                    state.trouble = is_short.then(|| "the file has been cut short".into());
                    None
                }
                Ok(_) => Some("another file has taken its path".into()),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    Some("its file has been deleted or moved".into())
                }
                Err(error) => Some(format!("its path leads nowhere: {error}")),
            };
        }
    }
}

//! Finds the open files that their paths no longer lead to. They still serve, but would not be
//! there after a restart.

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
    pub fn of(metadata: &std::fs::Metadata) -> Self {
        match metadata.file_type().is_block_device() {
            true => Self(metadata.rdev(), 0),
            false => Self(metadata.dev(), metadata.ino()),
        }
    }
}

/// What each path leads to, by slot.
pub type Look = Receiver<Vec<(usize, io::Result<FileId>)>>;

impl Supervisor {
    /// Brings each node's `gone` up to date.
    pub(super) fn look_for_files(&mut self) {
        if self.look.as_ref().is_some_and(|it| matches!(it.try_recv(), Err(TryRecvError::Empty))) {
            return;
        }
        let path = |node: &usize| match &self.config.nodes[*node].kind {
            Kind::File(file) if self.nodes[*node].phase == Phase::Up => {
                Some((*node, file.path.clone()))
            }
            _ => None,
        };
        let paths: Vec<(usize, PathBuf)> = self.order.iter().filter_map(path).collect();
        let (sender, look) = mpsc::channel();
        let find =
            |(node, path): (usize, PathBuf)| (node, path.metadata().map(|it| FileId::of(&it)));
        // If there is no thread to be had, the channel ends at once.
        let _ = std::thread::Builder::new()
            .spawn(move || sender.send(paths.into_iter().map(find).collect()));
        let Ok(found) = look.recv_timeout(PATIENCE) else { return self.look = Some(look) };
        self.look = None;
        for (node, found) in found {
            self.nodes[node].gone = match found {
                Ok(id) if self.nodes[node].file_id.is_none_or(|open| open == id) => None,
                Ok(_) => Some("another file has taken its path".into()),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    Some("its file has been deleted or moved".into())
                }
                Err(error) => Some(format!("its path leads nowhere: {error}")),
            };
        }
    }
}

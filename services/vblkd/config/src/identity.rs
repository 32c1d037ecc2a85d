//! Tells whether two paths lead to one file, whether or not that exists yet.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

/// How many links Linux follows in one path.
const MAX_LINKS: u32 = 40;

/// Equal for any two paths to one file.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Identity {
    /// Without links, `.` or `..`, so its bytes can be compared, which is quicker than its parts.
    Path(OsString),
    /// Device and inode. For hard links only, since not every Redox scheme numbers its files.
    Inode(u64, u64),
}

/// Remembers the folders that it has resolved: thousands of sockets are usually in one.
#[derive(Default)]
pub(crate) struct Resolver {
    folders: HashMap<PathBuf, PathBuf>,
}

impl Resolver {
    pub fn identity(&mut self, path: &Path) -> Identity {
        // Asking a disk scheme would open the disk, which keeps its driver's other clients out.
        if path.to_string_lossy().starts_with("/scheme/disk.") {
            return Identity::Path(path.components().collect::<PathBuf>().into());
        }
        let mut found = path.symlink_metadata();
        let is_link = found.as_ref().is_ok_and(|it| it.is_symlink());
        if is_link {
            found = path.metadata();
        }
        let real = match (found, path.parent().zip(path.file_name())) {
            (Ok(file), _) if file.is_file() && file.nlink() > 1 => {
                return Identity::Inode(file.dev(), file.ino());
            }
            (Ok(_), Some((folder, name))) if !is_link => self.folder(folder).join(name),
            // Behind a missing folder, `..` may lead back to a link.
            (Err(_), Some((folder, name))) if !is_link && !has_parent_step(folder) => {
                self.folder(folder).join(name)
            }
            _ => follow(path, &mut { MAX_LINKS }),
        };
        Identity::Path(real.into())
    }

    pub fn folder(&mut self, path: &Path) -> &Path {
        self.folders.entry(path.to_owned()).or_insert_with(|| follow(path, &mut { MAX_LINKS }))
    }
}

fn has_parent_step(path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir)
}

/// Like `canonicalize`, but also for what is missing, and through links that dangle.
fn follow(path: &Path, links_left: &mut u32) -> PathBuf {
    let mut real = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(part);
        if let (Ok(target), 1..) = (real.read_link(), *links_left) {
            *links_left -= 1;
            real.pop();
            real = follow(&real.join(target), links_left);
        }
    }
    real
}

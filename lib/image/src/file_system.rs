//! Whole files in a RedoxFS that is not mounted.

use std::fs::File;
use std::io::{self, Cursor};
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context as _, anyhow};
use redoxfs::{BLOCK_SIZE, Disk, DiskFile, DiskIo, Node, TreePtr};

use crate::drive;

/// The root file system of an image.
pub struct FileSystem(redoxfs::FileSystem<DiskFile>);

fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

impl FileSystem {
    pub fn open(image: &Path, writes: bool) -> anyhow::Result<Self> {
        let file = File::options().read(true).write(writes).open(image)?;
        let start = drive::system_partition(&file)?.start;
        let opened = redoxfs::FileSystem::open(file.into(), None, Some(start / BLOCK_SIZE), false);
        Ok(Self(opened.map_err(|error| {
            anyhow!(
                "its third partition is encrypted, or is no RedoxFS of version {} ({error})",
                redoxfs::VERSION
            )
        })?))
    }

    pub fn read(&mut self, path: &str) -> anyhow::Result<Vec<u8>> {
        let read = self.0.tx(|files| {
            let find = |folder, name| files.find_node(folder, name).map(|node| node.ptr());
            let node = path.split('/').try_fold(TreePtr::root(), find)?;
            let node = files.read_tree(node)?;
            let mut content = vec![0; node.data().size().try_into().unwrap_or(usize::MAX)];
            files.read_node_inner(&node, 0, &mut content).map(|_| content)
        });
        read.map_err(|error| anyhow!("/{path} cannot be read: {error}"))
    }

    /// Makes or replaces a file that anyone may read and run, and makes the folders that it is in.
    pub fn write(&mut self, path: &str, content: &[u8]) -> anyhow::Result<()> {
        write(&mut self.0, path, content)?;
        Ok(self.0.disk.file.sync_all()?)
    }
}

fn write<D: Disk>(
    system: &mut redoxfs::FileSystem<D>,
    path: &str,
    content: &[u8],
) -> anyhow::Result<()> {
    let written = system.tx(|files| {
        let (mut node, mut names) = (TreePtr::root(), path.split('/').peekable());
        while let Some(name) = names.next() {
            let kind = if names.peek().is_some() { Node::MODE_DIR } else { Node::MODE_FILE };
            let found = files.find_node(node, name);
            node = found.or_else(|_| files.create_node(node, name, kind | 0o755, now(), 0))?.ptr();
        }
        files.truncate_node(node, 0, now(), 0)?;
        files.write_node(node, 0, content, now(), 0)
    });
    written
        .map_err(|error| io::Error::from_raw_os_error(error.errno))
        .with_context(|| format!("/{path} cannot be written"))?;
    Ok(())
}

/// The bytes of a new file system with these files, of whole MiB and at least `size`.
pub fn with_files(files: &[(&str, &[u8])], size: u64) -> anyhow::Result<Vec<u8>> {
    let content: usize = files.iter().map(|(_, content)| content.len()).sum();
    let size = (content + content / 8 + (4 << 20)).max(size.try_into()?).next_multiple_of(1 << 20);
    let mut bytes = vec![0; size];
    let created = redoxfs::FileSystem::create(DiskIo(Cursor::new(&mut bytes[..])), None, now(), 0);
    let mut system = created.map_err(|error| anyhow!("RedoxFS cannot be made: {error}"))?;
    files.iter().try_for_each(|(path, content)| write(&mut system, path, content))?;
    drop(system);
    Ok(bytes)
}

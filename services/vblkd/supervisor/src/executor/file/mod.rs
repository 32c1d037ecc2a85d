//! A file node's file. Whatever touches it runs in the node's lane, so a file system that does not
//! answer holds up no other node.

mod mark;
pub mod refusals;
mod shared;

use std::fs::Metadata;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use vblk_config::format_size;
use vblk_function::control::Making;
use vblk_os::file::{self, Locked, Pinned};
use vblk_supervisor_core::{
    Event, FileOpening, Mark, NodeEvent, Obstacle, OpenFile, Sight, Trouble,
};

use super::child::Shared;
use super::handle::{Address, obstacle};
use super::threads::Lane;

pub struct File {
    pub address: Address,
    lane: Lane<Store>,
    /// The file and its fence, once for each worker that has yet to be given them.
    pub for_router: Vec<Vec<Shared>>,
}

#[derive(Default)]
struct Store {
    title: String,
    path: PathBuf,
    /// After a router's death it is the same file that is opened again, not the same name.
    pinned: Option<Pinned>,
    id: Option<FileId>,
    /// The greatest that it has had.
    length: u64,
    /// The line to print if it has been made, and not yet been opened.
    made: Option<String>,
    /// What the core was last told.
    sight: Sight,
}

/// A file's device and inode, or a block device's own number.
#[derive(Clone, Copy, PartialEq)]
struct FileId(u64, u64);

impl FileId {
    fn of(metadata: &Metadata) -> Self {
        match metadata.file_type().is_block_device() {
            true => Self(metadata.rdev(), 0),
            false => Self(metadata.dev(), metadata.ino()),
        }
    }
}

impl File {
    pub fn new(address: Address, title: String) -> Self {
        Self {
            address,
            lane: Lane::new(Store { title, ..Store::default() }),
            for_router: Vec::new(),
        }
    }

    pub fn open(&mut self, opening: Box<FileOpening>) {
        // No router has had them, and the fence would keep the file from the next.
        let unused = std::mem::take(&mut self.for_router);
        let address = self.address.clone();
        self.lane.run(move |store| {
            drop(unused);
            let (result, handles) = match store.open(&opening) {
                Ok((file, handles)) => (Ok(file), vec![handles; opening.workers]),
                Err(obstacle) => (Err(obstacle), Vec::new()),
            };
            // A file that is refused is left to the tools that mend it.
            store.pinned.take_if(|_| opening.is_first && result.is_err());
            let opened = Event::Node(address.node, NodeEvent::FileOpened(result));
            address.file(|file| {
                file.for_router = handles;
                vec![opened]
            });
        });
    }

    /// Closes a file that the core has refused after all.
    pub fn let_go(&mut self) {
        let unused = std::mem::take(&mut self.for_router);
        self.lane.run(move |store| drop((unused, store.pinned.take())));
    }

    pub fn grow(&self, size: Option<u64>, least: u64) {
        let address = self.address.clone();
        self.lane.run(move |store| {
            let grown = store.grow(size, least);
            let cannot = |error| format!("{} cannot be grown: {error}", store.path.display());
            address.answer(NodeEvent::FileGrown(grown.map_err(cannot)));
        });
    }

    pub fn sample(&self, has_header: bool) {
        let address = self.address.clone();
        self.lane.run(move |store| {
            let mark = store.peek().and_then(|file| mark::at_rest(&file, has_header));
            address.answer(NodeEvent::FileSampled(mark.ok()));
        });
    }

    /// Looks whether the path still leads to the file, unless its lane is held up. It keeps `done`
    /// until the core has been told.
    pub fn look(&self, done: impl Send + 'static) {
        let address = self.address.clone();
        if self.lane.is_idle() {
            self.lane.run(move |store| {
                let sight = store.look();
                if std::mem::replace(&mut store.sight, sight.clone()) != sight {
                    address.answer(NodeEvent::Looked(sight));
                }
                drop(done);
            });
        }
    }

    pub fn close(self, closed: impl FnOnce() + Send + 'static) {
        let unused = self.for_router;
        self.lane.run(move |store| {
            drop((unused, store.pinned.take()));
            closed();
        });
    }
}

impl Store {
    fn peek(&self) -> io::Result<std::fs::File> {
        file::peek(self.pinned.as_ref().ok_or(ErrorKind::NotFound)?, false)
    }

    /// Makes the file first, if it may be made and the config says how large.
    fn open(&mut self, opening: &FileOpening) -> Result<(OpenFile, Vec<Shared>), Obstacle> {
        let FileOpening { file: config, writes, .. } = opening;
        let path = config.path.display();
        self.path.clone_from(&config.path);
        // A dead router's write must not land on top of its successor's, however long it takes.
        if !opening.is_offered_again && self.pinned.as_ref().is_some_and(Pinned::is_in_use) {
            return Err(Obstacle::Fenced);
        }
        self.make_if_missing(opening).map_err(obstacle)?;
        let pinned = self.pinned.take().map_or_else(|| file::pin(&config.path), Ok);
        let locked = pinned.and_then(|pinned| file::open(self.pinned.insert(pinned), *writes));
        let locked = locked.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                Obstacle::Taken(format!("{path} is in use by another program, or mounted"))
            }
            ErrorKind::NotFound if config.size.is_none() && *writes => {
                Obstacle::Refused(format!("{path} does not exist (a new file needs a `size`)"))
            }
            ErrorKind::InvalidData => {
                Obstacle::LostWrites(format!("{path} cannot be opened: {error}"))
            }
            _ => obstacle(anyhow!(error).context(format!("{path} cannot be opened"))),
        })?;
        self.prepare(opening, locked).map_err(obstacle)
    }

    fn make_if_missing(&mut self, opening: &FileOpening) -> anyhow::Result<()> {
        let FileOpening { file: config, writes, making, expected, .. } = opening;
        if let Some(expected) = expected.as_ref().filter(|_| self.made.is_none()) {
            refusals::check_is_the_same(expected)?;
        }
        if let Some(size) = config.size
            && *writes
            && *making != Making::Never
            && !config.path.exists()
        {
            let path = config.path.display();
            refusals::check_can_exist(config)?;
            file::create(&config.path, |file| file.set_len(size))
                .with_context(|| format!("{path} cannot be made"))?;
            self.made = Some(format!("made {path}, {}, sparse", format_size(size)));
        }
        Ok(())
    }

    fn prepare(
        &mut self,
        opening: &FileOpening,
        Locked { mut file, size: mut length, fence }: Locked,
    ) -> anyhow::Result<(OpenFile, Vec<Shared>)> {
        let FileOpening { file: config, writes, making, .. } = opening;
        let path = config.path.display();
        let metadata = file.metadata()?;
        let is_emptied =
            *making == Making::Always || (length == 0 && *writes && *making == Making::IfBlank);
        if is_emptied && metadata.is_file() {
            length = config.size.unwrap_or(length);
            let emptied =
                file.set_len(0).and_then(|()| file.set_len(length)).and_then(|()| file.sync_all());
            emptied.with_context(|| format!("{path} cannot be emptied"))?;
        } else if let Some(wanted) =
            config.size.filter(|it| *it != length && *making == Making::IfBlank)
        {
            let advice = if wanted > length { "; `vblk reload` grows it" } else { "" };
            log::warn!(
                "{}: {path} keeps its {length} bytes, though the config says {wanted}{advice}",
                self.title
            );
        }
        if !config.declared_raw && opening.is_first {
            refusals::check_is_raw(&mut file, &config.path)?;
        }
        let alignment = config.direct.then(|| file::bypass_cache(&file)).transpose();
        let alignment =
            alignment.with_context(|| format!("{path} is on a file system without direct I/O"))?;
        let mark = self.peek().and_then(|file| match writes {
            true => mark::of(&file),
            false => mark::at_rest(&file, opening.has_header),
        });
        self.id = Some(FileId::of(&metadata));
        self.length = self.length.max(length);
        let opened = OpenFile {
            length,
            alignment,
            unmaps: *writes && file::unmaps(&file),
            is_fresh: is_emptied || self.made.is_some(),
            is_shared: opening.is_first && shared::is_shared(&config.path),
            mark: mark.ok(),
            made: self.made.take(),
        };
        Ok((opened, [file.into()].into_iter().chain(fence).map(Arc::new).collect()))
    }

    fn grow(&mut self, size: Option<u64>, least: u64) -> io::Result<(u64, Option<Mark>)> {
        let mut found = self.peek()?;
        let mut length = found.seek(SeekFrom::End(0))?;
        if let (Some(size), Some(pinned)) = (size, &self.pinned)
            && (least..size).contains(&length)
            && found.metadata()?.is_file()
        {
            file::peek(pinned, true)?.set_len(size)?;
            length = size;
        }
        self.length = self.length.max(length);
        Ok((length, mark::of(&found).ok()))
    }

    /// Finds a file that still serves, but would not be there after a restart.
    fn look(&self) -> Sight {
        let detail = match self.path.metadata() {
            Ok(file) if self.id == Some(FileId::of(&file)) => {
                return match file.is_file() && file.len() + 4096 <= self.length {
                    true => Sight::of(Trouble::FileCutShort, "the file has been cut short"),
                    false => Sight::default(),
                };
            }
            Ok(_) => "another file has taken its path".into(),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                "its file has been deleted or moved".into()
            }
            Err(error) => format!("its path leads nowhere: {error}"),
        };
        let open = self.peek().and_then(|file| file.metadata());
        let is_deleted = open.is_ok_and(|open| open.is_file() && open.nlink() == 0);
        Sight { is_deleted, ..Sight::of(Trouble::FileGone, &detail) }
    }
}

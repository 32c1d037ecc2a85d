//! The handles of the disk schemes, and the calls on them that are answered at once.

use std::collections::BTreeMap;

use redox_scheme::scheme::SchemeSync;
use redox_scheme::{CallerCtx, OpenResult};
use slab::Slab;
use syscall::dirent::{DirEntry, DirentBuf, DirentKind};
use syscall::schemev2::NewFdFlags;
use syscall::{
    EBADF, EINVAL, EISDIR, EMFILE, ENOENT, ENOTDIR, Error, MODE_DIR, MODE_FILE, O_DIRECTORY,
    O_STAT, Result, Stat,
};
use vblk_front::Disk;

use crate::Listed;
use crate::seats::Seats;

const MAX_HANDLES: usize = 4096;

pub enum Handle {
    /// The one that the namespace holds.
    Root,
    /// It has a seat if a ring to a drive has been made from it.
    Folder {
        seat: Option<usize>,
    },
    Disk {
        seat: usize,
        is_async: bool,
    },
    /// A disk that was opened only to be looked at.
    Description(Box<Disk>),
    Text(String),
}

/// One scheme's view of the server, for one call.
pub struct View<'a> {
    pub scheme: &'a str,
    pub handles: &'a mut Slab<Handle>,
    pub disks: &'a BTreeMap<usize, Listed>,
    pub seats: &'a Seats,
}

pub fn is_the_folder(path: &str) -> bool {
    matches!(path.trim_matches('/'), "" | ".")
}

pub fn insert(handles: &mut Slab<Handle>, handle: Handle) -> Result<OpenResult> {
    if handles.len() == MAX_HANDLES {
        return Err(Error::new(EMFILE));
    }
    Ok(OpenResult::ThisScheme { number: handles.insert(handle), flags: NewFdFlags::POSITIONED })
}

impl View<'_> {
    fn get(&self, id: usize) -> Result<&Handle> {
        self.handles.get(id).ok_or(Error::new(EBADF))
    }

    fn disk(&self, id: usize) -> Result<Option<&Disk>> {
        Ok(match self.get(id)? {
            Handle::Disk { seat, .. } => self.seats.disk(*seat).map(|(disk, _)| disk),
            Handle::Description(disk) => Some(disk),
            _ => None,
        })
    }

    fn listed(&self) -> impl Iterator<Item = &Disk> {
        self.disks.values().map(|listed| &listed.disk)
    }

    /// What reading a folder or a text gives.
    fn text(&self, id: usize) -> Result<String> {
        match self.get(id)? {
            Handle::Text(text) => Ok(text.clone()),
            Handle::Folder { .. } => {
                Ok(self.listed().map(|disk| format!("{}\n", disk.name)).collect())
            }
            _ => Err(Error::new(EBADF)),
        }
    }
}

impl SchemeSync for View<'_> {
    /// Opens the folder, or a disk that is only to be looked at.
    fn openat(
        &mut self,
        at: usize,
        path: &str,
        flags: usize,
        _: u32,
        _: &CallerCtx,
    ) -> Result<OpenResult> {
        let (Handle::Root | Handle::Folder { .. }) = self.get(at)? else {
            return Err(Error::new(ENOTDIR));
        };
        let handle = match (is_the_folder(path), flags & O_STAT != 0) {
            (true, false) if flags & O_DIRECTORY == 0 => return Err(Error::new(EISDIR)),
            (true, _) => Handle::Folder { seat: None },
            (false, true) => {
                let disk = self.listed().find(|disk| disk.name == path.trim_matches('/'));
                Handle::Description(disk.ok_or(Error::new(ENOENT))?.clone().into())
            }
            (false, false) => return Err(Error::new(ENOTDIR)),
        };
        insert(self.handles, handle)
    }

    /// Among what is refused here is RedoxFS's `uring`, after which that makes plain calls.
    fn dup(&mut self, _: usize, _: &[u8], _: &CallerCtx) -> Result<OpenResult> {
        Err(Error::new(EINVAL))
    }

    fn read(
        &mut self,
        id: usize,
        into: &mut [u8],
        offset: u64,
        _: u32,
        _: &CallerCtx,
    ) -> Result<usize> {
        let text = self.text(id)?;
        let rest = offset
            .try_into()
            .ok()
            .and_then(|at: usize| text.as_bytes().get(at..))
            .unwrap_or_default();
        let len = rest.len().min(into.len());
        into[..len].copy_from_slice(&rest[..len]);
        Ok(len)
    }

    fn fsize(&mut self, id: usize, _: &CallerCtx) -> Result<u64> {
        Ok(self
            .disk(id)?
            .map_or_else(|| self.text(id).map_or(0, |it| it.len() as u64), |it| it.size))
    }

    fn fstat(&mut self, id: usize, stat: &mut Stat, caller: &CallerCtx) -> Result<()> {
        let st_size = self.fsize(id, caller)?;
        let st_blksize = self.disk(id)?.map_or(512, |disk| disk.block_size);
        let st_mode = match self.get(id)? {
            Handle::Root | Handle::Folder { .. } => MODE_DIR | 0o500,
            Handle::Disk { .. } | Handle::Description(_) => MODE_FILE | 0o600,
            Handle::Text(_) => MODE_FILE | 0o400,
        };
        let st_blocks = st_size / u64::from(st_blksize);
        *stat = Stat { st_mode, st_size, st_blksize, st_blocks, st_nlink: 1, ..Stat::default() };
        Ok(())
    }

    fn fcntl(&mut self, _: usize, _: usize, _: usize, _: &CallerCtx) -> Result<usize> {
        Ok(0)
    }

    fn fpath(&mut self, id: usize, into: &mut [u8], _: &CallerCtx) -> Result<usize> {
        let name = self.disk(id)?.map_or("", |disk| &disk.name);
        let path = format!("/scheme/{}/{name}", self.scheme);
        let len = path.len().min(into.len());
        into[..len].copy_from_slice(&path.as_bytes()[..len]);
        Ok(len)
    }

    fn getdents<'a>(
        &mut self,
        id: usize,
        mut into: DirentBuf<&'a mut [u8]>,
        from: u64,
    ) -> Result<DirentBuf<&'a mut [u8]>> {
        let Handle::Folder { .. } = self.get(id)? else {
            return Err(Error::new(ENOTDIR));
        };
        for (disk, next_opaque_id) in self.listed().zip(1..).filter(|(_, next)| *next > from) {
            let entry = DirEntry {
                inode: next_opaque_id,
                next_opaque_id,
                name: &disk.name,
                kind: DirentKind::Regular,
            };
            match into.entry(entry) {
                // The buffer is full, and the caller will come back for the rest.
                Err(_) if next_opaque_id > from + 1 => break,
                other => other?,
            }
        }
        Ok(into)
    }
}

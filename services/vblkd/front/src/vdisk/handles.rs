//! The handles of the disk schemes, and the calls on them that are answered at once.

use std::os::fd::IntoRawFd;

use redox_scheme::scheme::SchemeSync;
use redox_scheme::{CallerCtx, OpenResult};
use slab::Slab;
use syscall::dirent::{DirEntry, DirentBuf, DirentKind};
use syscall::schemev2::NewFdFlags;
use syscall::{
    EACCES, EBADF, EINVAL, EIO, EISDIR, EMFILE, ENOENT, ENOLCK, ENOTDIR, EROFS, Error, MODE_DIR,
    MODE_FILE, O_ACCMODE, O_DIRECTORY, O_STAT, O_WRONLY, Result, Stat,
};
use vblk_os::Link;

use super::directory::{Claim, Denial, Directory};
use super::ring::{Origin, Rings};
use crate::{Client, Port};

const MAX_HANDLES: usize = 4096;

pub enum Handle {
    /// `opened` is false for the one that the namespace holds.
    Folder {
        opened: bool,
    },
    /// One that was opened only to be looked at cannot be read.
    Disk {
        claim: Claim,
        usable: bool,
    },
    Text(String),
}

impl From<Denial> for Error {
    fn from(denial: Denial) -> Self {
        Self::new(match denial {
            Denial::NoSuchDisk => ENOENT,
            Denial::ReadOnly => EROFS,
            Denial::InUse => ENOLCK,
        })
    }
}

/// One scheme's view of the front end, for one call.
pub struct View<'a> {
    pub scheme: &'a str,
    pub handles: &'a mut Slab<Handle>,
    pub directory: &'a mut Directory,
    pub rings: &'a mut Rings,
    pub port: &'a dyn Port,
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

    /// What reading a folder or a text gives.
    fn text(&self, id: usize) -> Result<String> {
        Ok(match self.get(id)? {
            Handle::Text(text) => text.clone(),
            _ => self.directory.disks().map(|disk| format!("{}\n", disk.name)).collect(),
        })
    }
}

impl SchemeSync for View<'_> {
    fn openat(
        &mut self,
        at: usize,
        path: &str,
        flags: usize,
        _: u32,
        caller: &CallerCtx,
    ) -> Result<OpenResult> {
        let looks = flags & O_STAT != 0;
        let handle = match (self.get(at)?, path.trim_matches('/')) {
            _ if caller.uid != 0 => return Err(Error::new(EACCES)),
            (Handle::Folder { .. }, "" | ".") if looks || flags & O_DIRECTORY != 0 => {
                Handle::Folder { opened: true }
            }
            (Handle::Folder { .. }, "" | ".") => return Err(Error::new(EISDIR)),
            (Handle::Folder { .. }, name) if looks || flags & O_DIRECTORY == 0 => {
                let writes = !looks && flags & O_ACCMODE & O_WRONLY != 0;
                let claim = if writes && !self.directory.of_a_drive {
                    let client = Client::Process(caller.pid.try_into().unwrap_or(u32::MAX));
                    let join =
                        |disk| self.port.writers(Some(disk)).join(client, "a scheme", None).ok();
                    self.directory.claim_among_writers(name, join)?
                } else {
                    self.directory.claim(name, writes)?
                };
                // The supervisor is about to change or close it, believing that it has no client.
                if self.port.is_sealed(claim.number) {
                    return Err(Error::new(syscall::EBUSY));
                }
                Handle::Disk { claim, usable: !looks }
            }
            _ => return Err(Error::new(ENOTDIR)),
        };
        insert(self.handles, handle)
    }

    /// `ring` on a disk gives the client's end of a link, and so does `ring EXPORTS` on a drive.
    fn dup(&mut self, id: usize, request: &[u8], _: &CallerCtx) -> Result<OpenResult> {
        let request = str::from_utf8(request).ok().and_then(|it| it.strip_prefix("ring"));
        let claims = match (self.get(id)?, request) {
            (Handle::Disk { claim, usable: true }, Some("")) => vec![Ok(claim.clone())],
            (Handle::Folder { opened: true }, Some(exports)) if self.directory.of_a_drive => {
                self.directory.claim_exports(exports)?
            }
            _ => return Err(Error::new(EINVAL)),
        };
        let (link, theirs) = Link::pair().or(Err(Error::new(EIO)))?;
        self.rings.attach(link, claims, Origin::Scheme(id), self.port);
        Ok(OpenResult::OtherScheme {
            fd: theirs.into_raw_fd().try_into().or(Err(Error::new(EIO)))?,
        })
    }

    fn read(
        &mut self,
        id: usize,
        into: &mut [u8],
        offset: u64,
        _: u32,
        _: &CallerCtx,
    ) -> Result<usize> {
        if let Handle::Disk { .. } | Handle::Folder { opened: false } = self.get(id)? {
            return Err(Error::new(EBADF));
        }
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
        match self.get(id)? {
            Handle::Disk { claim, .. } => Ok(claim.disk.size),
            _ => Ok(self.text(id)?.len() as u64),
        }
    }

    fn fstat(&mut self, id: usize, stat: &mut Stat, caller: &CallerCtx) -> Result<()> {
        let st_size = self.fsize(id, caller)?;
        let (st_mode, st_blksize) = match self.get(id)? {
            Handle::Folder { .. } => (MODE_DIR | 0o500, 512),
            Handle::Disk { claim, .. } => (MODE_FILE | 0o600, claim.disk.block_size),
            Handle::Text(_) => (MODE_FILE | 0o400, 512),
        };
        let st_blocks = st_size / u64::from(st_blksize);
        *stat = Stat { st_mode, st_size, st_blksize, st_blocks, st_nlink: 1, ..Stat::default() };
        Ok(())
    }

    fn fcntl(&mut self, _: usize, _: usize, _: usize, _: &CallerCtx) -> Result<usize> {
        Ok(0)
    }

    fn fpath(&mut self, id: usize, into: &mut [u8], _: &CallerCtx) -> Result<usize> {
        let name =
            if let Handle::Disk { claim, .. } = self.get(id)? { &claim.disk.name } else { "" };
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
        let Handle::Folder { opened: true } = self.get(id)? else {
            return Err(Error::new(ENOTDIR));
        };
        for (disk, next_opaque_id) in
            self.directory.disks().zip(1..).filter(|(_, next)| *next > from)
        {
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

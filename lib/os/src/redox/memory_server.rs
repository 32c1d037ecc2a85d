//! The process that keeps the supervisor's shared memory, and serves it as a scheme with no name.
//!
//! Shared memory on Redox lives in the scheme that gives it out. `/scheme/shm` will not do: it is
//! not there before the root file system, is not contiguous for a device, lets any holder resize,
//! and lets anyone open by name. Nor can the supervisor hold the pages, as they must outlive it.
//!
//! A piece is made by deriving `LENGTH`, or `LENGTH contiguous`, from the first handle. The server
//! exits when all its handles, and so all mappings, are gone: no peer is left with dead memory.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use redox_scheme::scheme::{SchemeState, SchemeSync};
use redox_scheme::{CallerCtx, OpenResult, RequestKind, Response, SignalBehavior, Socket};
use slab::Slab;
use syscall::schemev2::NewFdFlags;
use syscall::{EACCES, EINVAL, ENOMEM, EOPNOTSUPP, Error, MapFlags, MunmapFlags, Result, Stat};

use super::open;
use super::sandbox::{self, Policy};
use crate::memory::Mapping;

pub const ROLE: &str = "memory";
const LARGEST: usize = 64 << 20;

enum Handle {
    Source,
    Piece(Mapping),
}

struct Server {
    handles: Slab<Handle>,
    /// Only root can open it.
    contiguous: Option<OwnedFd>,
}

impl Server {
    fn piece(&self, id: usize) -> Result<&Mapping> {
        match self.handles.get(id) {
            Some(Handle::Piece(mapping)) => Ok(mapping),
            _ => Err(Error::new(EINVAL)),
        }
    }
}

impl SchemeSync for Server {
    fn dup(&mut self, old: usize, name: &[u8], _: &CallerCtx) -> Result<OpenResult> {
        let Some(Handle::Source) = self.handles.get(old) else { return Err(Error::new(EACCES)) };
        let name = str::from_utf8(name).unwrap_or_default();
        let (len, backing) = match name.strip_suffix(" contiguous") {
            Some(len) => (len, Some(self.contiguous.as_ref().ok_or(Error::new(EACCES))?.as_fd())),
            None => (name, None),
        };
        let len = len.parse().ok().filter(|len| (1..=LARGEST).contains(len));
        let mapping = Mapping::private(backing, len.ok_or(Error::new(EINVAL))?);
        let number = self.handles.insert(Handle::Piece(mapping.or(Err(Error::new(ENOMEM)))?));
        Ok(OpenResult::ThisScheme { number, flags: NewFdFlags::empty() })
    }

    fn fstat(&mut self, id: usize, stat: &mut Stat, _: &CallerCtx) -> Result<()> {
        *stat = Stat {
            st_mode: syscall::MODE_FILE,
            st_size: self.piece(id)?.len as u64,
            ..Stat::default()
        };
        Ok(())
    }

    fn fcntl(&mut self, _: usize, _: usize, _: usize, _: &CallerCtx) -> Result<usize> {
        Ok(0)
    }

    fn mmap_prep(
        &mut self,
        id: usize,
        offset: u64,
        len: usize,
        flags: MapFlags,
        _: &CallerCtx,
    ) -> Result<usize> {
        // The pages that follow a piece are another's. And a private copy would split ours off
        // from those of the device.
        let piece = self.piece(id)?;
        let fits = offset == 0 && len <= piece.len.next_multiple_of(syscall::PAGE_SIZE);
        let sound = fits && flags.contains(MapFlags::MAP_SHARED);
        sound.then(|| piece.base.addr()).ok_or(Error::new(EINVAL))
    }

    fn munmap(&mut self, _: usize, _: u64, _: usize, _: MunmapFlags, _: &CallerCtx) -> Result<()> {
        Ok(())
    }
}

pub fn run() -> io::Result<()> {
    let link = crate::process::attach(ROLE)?;
    sandbox::isolate()?;
    let socket = Socket::create().map_err(|error| io::Error::from_raw_os_error(error.errno))?;
    let contiguous = open("/scheme/memory/zeroed@wb?phys_contiguous", libredox::flag::O_RDWR).ok();
    let (mut server, mut state) = (Server { handles: Slab::new(), contiguous }, SchemeState::new());
    let source = socket.create_this_scheme_fd(0, server.handles.insert(Handle::Source), 0, 0);
    // Not through `own`, which would make a call to this very thread.
    let source =
        libredox::Fd::new(source.map_err(|error| io::Error::from_raw_os_error(error.errno))?);
    sandbox::filter(Policy::Function)?;
    // SAFETY: `source` is open for as long as it is borrowed.
    let borrowed = unsafe {
        std::os::fd::BorrowedFd::borrow_raw(source.raw().try_into().map_err(io::Error::other)?)
    };
    link.send(&(), &[borrowed])?;
    drop(source);

    while !server.handles.is_empty()
        && let Ok(Some(request)) = socket.next_request(SignalBehavior::Restart)
    {
        let response = match request.kind() {
            RequestKind::Call(call) => call.handle_sync(&mut server, &mut state),
            RequestKind::SendFd(request) => Response::err(EOPNOTSUPP, request),
            RequestKind::RecvFd(request) => Response::err(EOPNOTSUPP, request),
            RequestKind::OnClose { id } => {
                server.handles.try_remove(id);
                continue;
            }
            _ => continue,
        };
        let _ = socket.write_response(response, SignalBehavior::Restart);
    }
    Ok(())
}

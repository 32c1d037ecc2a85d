//! Linux has no schemes. A Unix socket stands in for the one that gives out rings.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::Link;

/// Whether disks appear as schemes.
pub const SUPPORTED: bool = false;

pub fn is_served(_name: &str) -> bool {
    false
}

pub fn open_stream(_path: &Path) -> Option<io::Result<(File, File)>> {
    None
}

/// Asks a disk for a ring. The handle, if any, must be kept for as long as the link.
pub fn connect(path: &Path, _exports: Option<&str>) -> io::Result<(Link, Option<OwnedFd>)> {
    Ok((Link::adopt(UnixStream::connect(path)?.into())?, None))
}

/// Opens another driver's disk. Returns its size and block size too.
pub fn open_disk(_path: &Path, _writes: bool) -> io::Result<(File, u64, u32)> {
    Err(io::Error::new(ErrorKind::Unsupported, "only Redox has schemes"))
}

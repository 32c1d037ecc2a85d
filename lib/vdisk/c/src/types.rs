//! The structures, constants and error codes of `include/vdisk.h`. Change both together.

use std::ffi::c_int;
use std::io::{self, ErrorKind};

use vblk_vdisk::Op;

/// By their numbers in the header.
const OPS: [Op; 6] = [Op::Read, Op::Write, Op::Flush, Op::Discard, Op::Zero, Op::Unmap];

const _: () = assert!(vblk_vdisk::DEPTH == 256, "the header has this number as VDISK_DEPTH");

#[repr(C)]
pub struct Geometry {
    size: u64,
    block_size: u32,
    granularity: u32,
    read_only: bool,
    unmaps: bool,
}

impl From<vblk_vdisk::Geometry> for Geometry {
    fn from(geometry: vblk_vdisk::Geometry) -> Self {
        let vblk_vdisk::Geometry { size, block_size, granularity, read_only, unmaps } = geometry;
        Self { size, block_size, granularity, read_only, unmaps }
    }
}

#[repr(C)]
pub struct Request {
    tag: u32,
    op: u32,
    offset: u64,
    len: u64,
    buffer: usize,
}

impl Request {
    pub fn decode(&self) -> io::Result<vblk_vdisk::Request> {
        let Self { tag, op, offset, len, buffer } = *self;
        let op = *OPS.get(op as usize).ok_or(ErrorKind::InvalidInput)?;
        Ok(vblk_vdisk::Request { tag, op, offset, len, buffer })
    }
}

#[repr(C)]
pub struct Completion {
    pub tag: u32,
    pub result: c_int,
}

/// 0, or a negated errno value.
pub fn code(result: io::Result<()>) -> c_int {
    result.map_or_else(|error| negated_errno(&error), |()| 0)
}

pub fn negated_errno(error: &io::Error) -> c_int {
    -error.raw_os_error().unwrap_or(match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::InvalidFilename => libc::EINVAL,
        ErrorKind::ReadOnlyFilesystem => libc::EROFS,
        ErrorKind::StorageFull => libc::ENOSPC,
        ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => libc::EPIPE,
        ErrorKind::ResourceBusy => libc::EBUSY,
        ErrorKind::WouldBlock => libc::EAGAIN,
        _ => libc::EIO,
    })
}

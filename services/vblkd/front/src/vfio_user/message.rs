//! The header that every message and reply has.

use std::io;

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::vmm::{Channel, MAX_MESSAGE};

/// The most data in one access to a region.
pub const MAX_DATA: usize = MAX_MESSAGE / 2;

const TYPE: u32 = 0xf;
const REPLY: u32 = 1;
const NO_REPLY: u32 = 1 << 4;
const ERROR: u32 = 1 << 5;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    id: u16,
    pub command: u16,
    size: u32,
    flags: u32,
    error: u32,
}

pub fn framing(start: &[u8]) -> io::Result<usize> {
    let Ok((header, _)) = Header::read_from_prefix(start) else { return Ok(size_of::<Header>()) };
    let size = header.size as usize;
    if !(size_of::<Header>()..=MAX_MESSAGE).contains(&size) || header.flags & TYPE != 0 {
        return Err(io::Error::other("it sent what is no vfio-user command, or one over 8 KiB"));
    }
    Ok(size)
}

impl Header {
    /// Answers the message, unless it is posted. The channel sends that with its next commit.
    #[inline]
    pub fn reply(self, channel: &mut Channel, result: Result<&[u8], Errno>) {
        if self.flags & NO_REPLY != 0 {
            return;
        }
        let body = result.unwrap_or_default();
        let error = result.err().map_or(0, |errno| errno.raw_os_error().cast_unsigned());
        let size = (size_of::<Self>() + body.len()).try_into().expect("a short reply");
        let flags = REPLY | if result.is_ok() { 0 } else { ERROR };
        channel.reply(Self { size, flags, error, ..self }.as_bytes(), body, None);
    }
}

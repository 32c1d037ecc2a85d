//! The protocol's numbers and layouts, and the ways in which a client can break it.

pub use vblk_nbd::*;
use zerocopy::FromBytes;

/// A request's header of either form, in the wider one.
pub type Header = ExtendedRequestHeader;

pub fn header_len(is_extended: bool) -> usize {
    if is_extended { size_of::<ExtendedRequestHeader>() } else { size_of::<RequestHeader>() }
}

/// The header at the start of `bytes`, if it is whole.
pub fn parse_header(bytes: &[u8], is_extended: bool) -> Result<Option<Header>, Violation> {
    let (header, magic) = if is_extended {
        let Ok((header, _)) = Header::read_from_prefix(bytes) else { return Ok(None) };
        (header, EXTENDED_REQUEST_MAGIC)
    } else {
        let Ok((header, _)) = RequestHeader::read_from_prefix(bytes) else { return Ok(None) };
        let RequestHeader { magic, flags, command, cookie, offset, len } = header;
        let len = u64::from(len.get()).into();
        (Header { magic, flags, command, cookie, offset, len }, REQUEST_MAGIC)
    };
    if header.magic == magic { Ok(Some(header)) } else { Err(Violation::RequestMagic) }
}

/// Why a client is hung up on.
#[derive(Debug, thiserror::Error)]
pub enum Violation {
    #[error("it does not speak fixed newstyle NBD")]
    Handshake,
    #[error("it sent an option of {0} bytes")]
    LongOption(u32),
    #[error("it asked for an export that is neither \"\" nor the disk's name")]
    NoSuchExport,
    #[error("the disk has too many connections")]
    Full,
    #[error("a request has the wrong magic number")]
    RequestMagic,
    #[error("it has been evicted")]
    Evicted,
    #[error("there is no handle left for it: {0}")]
    NoHandle(std::io::Error),
}

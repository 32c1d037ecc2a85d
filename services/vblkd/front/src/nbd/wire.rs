//! The protocol's numbers and layouts, and the ways in which a client can break it.

pub use vblk_nbd::*;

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
    #[error("there is no memory for its buffers: {0}")]
    NoMemory(std::io::Error),
}

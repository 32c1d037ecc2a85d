//! Why a message is refused, or a queue stopped.

use std::io;

use vhost::vhost_user::message::FrontendReq;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("message {0} is unknown")]
    Unknown(u32),
    #[error("{0:?} failed: {1}")]
    Failed(FrontendReq, Box<Error>),
    #[error("it is not supported")]
    Unsupported,
    #[error("the message is malformed")]
    Malformed,
    #[error("the message has the wrong number of handles")]
    Handles,
    #[error("features {0:#x} were not offered")]
    Features(u64),
    #[error("there is no queue {0}: raise the disk's `queues`")]
    NoSuchQueue(u32),
    #[error(transparent)]
    Memory(#[from] crate::guest_memory::Error),
    #[error("there is no such memory region")]
    NoSuchRegion,
}

impl Error {
    /// Whether the client simply left.
    pub fn is_hang_up(&self) -> bool {
        matches!(self, Self::Io(error) if crate::vmm::is_hang_up(error))
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// A fault of the driver's that no status byte can report.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum QueueError {
    #[error("its size, {0}, is not a power of two of at most 32768")]
    Size(u32),
    #[error("its rings are misaligned or outside shared memory (does the VMM share its RAM?)")]
    Rings,
    #[error("it is larger than its part of the inflight region")]
    Untracked,
    #[error("the driver offered more requests than the queue holds")]
    Overrun,
    #[error("a descriptor index is outside its table")]
    Index,
    #[error("a descriptor chain loops or is too long")]
    Endless,
    #[error("an indirect descriptor is malformed")]
    Indirect,
    #[error("a request does not end in a writable status byte")]
    NoStatus,
}

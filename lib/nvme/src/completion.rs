//! Completion queue entries and their status (4.6).

use core::fmt;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    pub result: U32,
    pub reserved: U32,
    pub submission_head: U16,
    pub queue: U16,
    pub id: U16,
    /// The phase tag in the lowest bit, and the [`Status`] above it.
    pub tagged_status: U16,
}

const _: () = assert!(size_of::<Completion>() == 16);

impl Completion {
    #[inline]
    pub fn phase(&self) -> bool {
        self.tagged_status.get() & 1 != 0
    }

    #[inline]
    pub fn status(&self) -> Status {
        Status(self.tagged_status.get() >> 1)
    }
}

/// The code in the low byte, its type above that, and then flags (4.6.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u16);

impl Status {
    pub const SUCCESS: Self = Self(0x000);
    pub const INVALID_OPCODE: Self = Self(0x001);
    pub const INVALID_FIELD: Self = Self(0x002);
    pub const TRANSFER_ERROR: Self = Self(0x004);
    pub const INTERNAL_ERROR: Self = Self(0x006);
    pub const ABORTED: Self = Self(0x007);
    pub const QUEUE_DELETED: Self = Self(0x008);
    pub const INVALID_NAMESPACE: Self = Self(0x00b);
    pub const OUT_OF_SEQUENCE: Self = Self(0x00c);
    pub const INVALID_SGL_SEGMENT: Self = Self(0x00d);
    pub const TOO_MANY_DESCRIPTORS: Self = Self(0x00e);
    pub const INVALID_SGL_LENGTH: Self = Self(0x00f);
    pub const INVALID_SGL_TYPE: Self = Self(0x011);
    pub const INVALID_PRP_OFFSET: Self = Self(0x013);
    pub const INVALID_SGL_OFFSET: Self = Self(0x016);
    pub const WRITE_PROTECTED: Self = Self(0x020);
    pub const TRANSIENT_TRANSPORT_ERROR: Self = Self(0x022);
    pub const OUT_OF_RANGE: Self = Self(0x080);
    pub const CAPACITY_EXCEEDED: Self = Self(0x081);
    pub const NOT_READY: Self = Self(0x082);
    pub const RESERVATION_CONFLICT: Self = Self(0x083);
    pub const INVALID_COMPLETION_QUEUE: Self = Self(0x100);
    pub const INVALID_QUEUE_ID: Self = Self(0x101);
    pub const INVALID_QUEUE_SIZE: Self = Self(0x102);
    pub const TOO_MANY_EVENT_REQUESTS: Self = Self(0x105);
    pub const INVALID_VECTOR: Self = Self(0x108);
    pub const INVALID_LOG_PAGE: Self = Self(0x109);
    pub const INVALID_QUEUE_DELETION: Self = Self(0x10c);
    pub const NOT_SAVEABLE: Self = Self(0x10d);
    pub const INCOMPATIBLE_FORMAT: Self = Self(0x180);
    pub const CONTROLLER_BUSY: Self = Self(0x181);
    pub const INVALID_CONNECT_PARAMETER: Self = Self(0x182);
    pub const INVALID_HOST: Self = Self(0x184);
    pub const WRITE_FAULT: Self = Self(0x280);
    pub const UNRECOVERED_READ: Self = Self(0x281);
    pub const COMPARE_FAILURE: Self = Self(0x285);
    pub const ACCESS_DENIED: Self = Self(0x286);
    pub const PATH_ERROR: Self = Self(0x300);

    pub const DO_NOT_RETRY: u16 = 1 << 14;

    /// Without its flags, to compare with the constants.
    #[inline]
    pub fn code(self) -> Self {
        Self(self.0 & 0x7ff)
    }

    pub fn is_media_error(self) -> bool {
        self.code().0 >> 8 == 2
    }

    pub fn forbids_retry(self) -> bool {
        self.0 & Self::DO_NOT_RETRY != 0
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.code() {
            Self::SUCCESS => "success",
            Self::INVALID_OPCODE => "unknown command",
            Self::INVALID_FIELD => "invalid field",
            Self::TRANSFER_ERROR => "data transfer error",
            Self::INTERNAL_ERROR => "internal error",
            Self::ABORTED => "aborted",
            Self::INVALID_NAMESPACE => "no such namespace",
            Self::WRITE_PROTECTED => "write-protected",
            Self::OUT_OF_RANGE => "block out of range",
            Self::CAPACITY_EXCEEDED => "capacity exceeded",
            Self::NOT_READY => "namespace not ready",
            Self::RESERVATION_CONFLICT => "reservation conflict",
            Self::WRITE_FAULT => "write fault",
            Self::UNRECOVERED_READ => "unrecovered read error",
            Self::ACCESS_DENIED => "access denied",
            _ if self.is_media_error() => "media error",
            _ => "error",
        };
        write!(f, "{meaning} (status {:#05x})", self.code().0)
    }
}

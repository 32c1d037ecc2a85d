//! Why a LUKS device does not open. Text from a header is escaped and cut short before it gets
//! into a message, since messages end up on terminals.

use crate::xts::KeyError;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Every key slot was tried.
    #[error("the passphrase opens no key slot")]
    WrongKey,
    /// The passphrase may belong to this slot, so it is not known to be wrong.
    #[error("key slot {slot} cannot be tried, and the passphrase opens no other: {cause}")]
    UnusableSlot { slot: u8, cause: Box<Error> },
    #[error("the LUKS header has no key slot in use")]
    NoKeySlot,
    #[error("key slot {0} is not in use")]
    NoSuchSlot(u8),
    #[error("that is its last passphrase, without which the data would be lost")]
    LastKey,
    /// A change needs room too: a slot that is overwritten in place is lost to a power cut.
    #[error("the header's {0} cannot take another passphrase; remove one first")]
    NoRoom(&'static str),
    #[error("a re-encryption is unfinished (`cryptsetup reencrypt --resume-only` finishes it)")]
    Reencrypting,
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("neither copy of the LUKS2 header is valid (first: {primary}; second: {secondary})")]
    Damaged { primary: String, secondary: String },
    #[error("invalid LUKS header: {0}")]
    Invalid(String),
    #[error("cannot read {length} bytes of the LUKS header at offset {offset}: {cause}")]
    Read { offset: u64, length: usize, cause: String },
    #[error("cannot allocate the {kib} KiB that Argon2 needs")]
    OutOfMemory { kib: u32 },
    #[error("this CPU gives wrong results for AES, so nothing is encrypted or decrypted with it")]
    FaultyCipher,
    #[error(transparent)]
    Key(#[from] KeyError),
}

impl Error {
    pub(super) fn invalid(problem: impl Into<String>) -> Error {
        Error::Invalid(problem.into())
    }

    /// Refuses something by the name that the header gives it.
    pub(super) fn unsupported(what: &str, name: &str) -> Error {
        Error::Unsupported(format!("{what} {:?}", shorten(name)))
    }
}

pub(super) fn shorten(text: &str) -> String {
    text.chars().take(120).collect()
}

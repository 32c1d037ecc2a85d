//! LUKS headers: find one, unlock it, change it, make one. Reads and randomness are passed in.
//!
//! A header is untrusted. Whatever it holds, the result is an error or a volume that lies inside
//! the device and clear of the header, in bounded time and memory. Every read is aligned to
//! 4096 bytes and lies inside the device.
//!
//! `luks1` knows LUKS1's layout; `binary`, `metadata`, `luks2` and `rewrite` know LUKS2's.
//! `key_slot`, `pbkdf`, `stripes` and `hash` know only the cryptography, which both share.

mod binary;
mod error;
mod excerpt;
mod find;
mod format;
mod hash;
mod header;
mod key_slot;
mod luks1;
mod luks2;
mod metadata;
mod pbkdf;
mod rewrite;
mod signature;
mod stripes;
pub mod xts;

use zeroize::Zeroizing;

pub use error::Error;
pub use excerpt::Excerpt;
pub use find::find;
pub use format::{Options, Version, format, uuid_of};
pub use hash::Hash;
pub use header::{Header, NewKey, Step};
pub use key_slot::{KeySlot, SALT_SIZE};
pub use luks2::MAX_SLOTS;
pub use metadata::{Base64, Kdf};
pub use pbkdf::{Argon2Cost, Pbkdf};
pub use signature::foreign_signature;

/// The alignment of every read.
const BLOCK: usize = 4096;

/// The only cipher that is supported, for data and for key slots.
const CIPHER: &str = "aes-xts-plain64";

/// All that is needed to read and write the data.
#[derive(Clone, PartialEq, Eq)]
pub struct Volume {
    /// 32 or 64 bytes.
    pub key: Zeroizing<Vec<u8>>,
    /// In bytes from the start of the device; a multiple of 512.
    pub data_offset: u64,
    /// In bytes, a whole number of sectors. `None` means up to the end of the device.
    pub data_size: Option<u64>,
    pub sector_size: u32,
    /// The tweak of the sector at `data_offset`, in 512-byte units.
    pub first_tweak: u64,
}

impl Volume {
    /// Whether it has no header.
    pub fn is_plain(&self) -> bool {
        self.data_offset == 0
    }
}

/// Leaves the key out.
impl std::fmt::Debug for Volume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Volume")
            .field("data_offset", &self.data_offset)
            .field("data_size", &self.data_size)
            .field("sector_size", &self.sector_size)
            .field("first_tweak", &self.first_tweak)
            .finish_non_exhaustive()
    }
}

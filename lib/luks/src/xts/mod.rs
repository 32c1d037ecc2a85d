//! AES-XTS over runs of sectors, bit for bit as dm-crypt's `aes-xts-plain64` stores them.
//!
//! Every engine must agree with `reference`, allocate nothing, and write each byte of the
//! destination once, with its final value: another process maps that buffer, and anything
//! half-done there would show it plaintext or tweaks.

mod portable;
#[cfg(test)]
mod reference;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod vector;

/// The bytes that one step of the tweak stands for, whatever the sector size.
pub const TWEAK_UNIT: usize = 512;

const MAX_SECTOR_SIZE: usize = 4096;

/// Whether dm-crypt has sectors of this many bytes: 512, 1024, 2048 or 4096.
pub fn is_sector_size(bytes: usize) -> bool {
    bytes.is_power_of_two() && (TWEAK_UNIT..=MAX_SECTOR_SIZE).contains(&bytes)
}

/// A key that is not two AES-128 or two AES-256 keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("an AES-XTS key has 32 or 64 bytes, not {length}")]
pub struct KeyError {
    pub length: usize,
}

/// An expanded key and the fastest engine that this processor runs. Zeroised on drop.
pub struct Xts {
    engine: Engine,
}

// Boxed, so that moving an `Xts` leaves no copy of the round keys behind.
enum Engine {
    #[cfg(target_arch = "x86_64")]
    Vector(Box<vector::Cipher>),
    Portable128(Box<portable::Cipher<aes::Aes128>>),
    Portable256(Box<portable::Cipher<aes::Aes256>>),
}

impl Xts {
    /// Expands `key`: the data key and then the tweak key, 32 or 64 bytes in all.
    pub fn new(key: &[u8]) -> Result<Xts, KeyError> {
        #[cfg(target_arch = "x86_64")]
        for width in vector::Width::WIDEST_FIRST {
            if let Some(xts) = Self::vector(key, width) {
                return Ok(xts);
            }
        }
        Self::portable(key)
    }

    #[cfg(target_arch = "x86_64")]
    fn vector(key: &[u8], width: vector::Width) -> Option<Xts> {
        let engine = Engine::Vector(vector::Cipher::new(key, width)?);
        Some(Xts { engine })
    }

    fn portable(key: &[u8]) -> Result<Xts, KeyError> {
        let engine = match key.len() {
            32 => Engine::Portable128(portable::Cipher::new(key)?),
            _ => Engine::Portable256(portable::Cipher::new(key)?),
        };
        Ok(Xts { engine })
    }

    /// The name of the engine in use, for logs and benchmarks.
    pub fn engine(&self) -> &'static str {
        match &self.engine {
            #[cfg(target_arch = "x86_64")]
            Engine::Vector(cipher) => cipher.name(),
            Engine::Portable128(_) | Engine::Portable256(_) => "portable",
        }
    }

    /// Encrypts the sectors of `src` into `dst`.
    ///
    /// `first_tweak` counts 512-byte units: each sector adds `sector_size / 512`, and it wraps.
    ///
    /// # Panics
    /// Unless [`is_sector_size`] holds and both buffers are the same whole number of sectors.
    pub fn encrypt(&self, first_tweak: u64, sector_size: usize, src: &[u8], dst: &mut [u8]) {
        self.run::<true>(first_tweak, sector_size, src, dst);
    }

    /// Undoes [`Xts::encrypt`], under the same rules.
    pub fn decrypt(&self, first_tweak: u64, sector_size: usize, src: &[u8], dst: &mut [u8]) {
        self.run::<false>(first_tweak, sector_size, src, dst);
    }

    fn run<const ENCRYPT: bool>(&self, tweak: u64, sector_size: usize, src: &[u8], dst: &mut [u8]) {
        assert!(is_sector_size(sector_size), "bad sector size {sector_size}");
        assert_eq!(src.len(), dst.len(), "the buffers differ in length");
        assert!(src.len().is_multiple_of(sector_size), "partial sector");
        match &self.engine {
            #[cfg(target_arch = "x86_64")]
            Engine::Vector(cipher) => cipher.run::<ENCRYPT>(tweak, sector_size, src, dst),
            Engine::Portable128(cipher) => cipher.run::<ENCRYPT>(tweak, sector_size, src, dst),
            Engine::Portable256(cipher) => cipher.run::<ENCRYPT>(tweak, sector_size, src, dst),
        }
    }
}

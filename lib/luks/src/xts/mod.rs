//! AES-XTS over runs of sectors, bit for bit as dm-crypt's `aes-xts-plain64` stores them.
//!
//! Every engine must agree with `reference`, allocate nothing, and write each byte of the
//! destination once, with its final value: another process maps that buffer, and anything
//! half-done there would show it plaintext or tweaks. Processors and emulators have had faulty
//! vector instructions, so no engine is used before it has passed `self_test`.

mod portable;
mod reference;
mod self_test;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod vector;

use std::sync::OnceLock;

use vblk_os::process::secret;

use crate::Error;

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

/// An expanded key and the fastest engine that works on this processor. Zeroised on drop.
pub struct Xts {
    name: &'static str,
    engine: Engine,
}

// Boxed, so that moving an `Xts` leaves no copy of the round keys behind.
enum Engine {
    #[cfg(target_arch = "x86_64")]
    Vector(Box<vector::Cipher>),
    Portable128(Box<portable::Cipher<aes::Aes128>>),
    Portable256(Box<portable::Cipher<aes::Aes256>>),
    Reference128(Box<reference::Cipher<aes::Aes128>>),
    Reference256(Box<reference::Cipher<aes::Aes256>>),
}

/// An engine's name, and what expands a key for it if this processor has its instructions.
#[derive(Clone, Copy)]
struct Kind(&'static str, fn(&[u8]) -> Option<Engine>);

const REFERENCE: Kind = Kind("reference", |key| match key.len() {
    32 => reference::Cipher::new(key).map(Engine::Reference128),
    _ => reference::Cipher::new(key).map(Engine::Reference256),
});

const FASTEST_FIRST: &[Kind] = &[
    #[cfg(target_arch = "x86_64")]
    Kind("vaes512", |key| vector::Cipher::new(key, vector::Width::Bits512).map(Engine::Vector)),
    #[cfg(target_arch = "x86_64")]
    Kind("vaes256", |key| vector::Cipher::new(key, vector::Width::Bits256).map(Engine::Vector)),
    Kind("portable", |key| match key.len() {
        32 => portable::Cipher::new(key).map(Engine::Portable128),
        _ => portable::Cipher::new(key).map(Engine::Portable256),
    }),
    REFERENCE,
];

impl Kind {
    fn expand(self, key: &[u8]) -> Option<Xts> {
        Some(Xts { name: self.0, engine: self.1(key)? })
    }
}

impl Xts {
    /// Expands `key`: the data key and then the tweak key, 32 or 64 bytes in all.
    pub fn new(key: &[u8]) -> Result<Xts, Error> {
        static CHOSEN: [OnceLock<Option<Kind>>; 2] = [const { OnceLock::new() }; 2];
        let length = key.len();
        if !matches!(length, 32 | 64) {
            return Err(KeyError { length }.into());
        }
        let kind = CHOSEN[length / 64]
            .get_or_init(|| self_test::first_that_passes(FASTEST_FIRST, REFERENCE, length));
        let xts = kind.and_then(|kind| kind.expand(key)).ok_or(Error::FaultyCipher)?;
        match &xts.engine {
            #[cfg(target_arch = "x86_64")]
            Engine::Vector(cipher) => secret::lock(&**cipher),
            Engine::Portable128(cipher) => secret::lock(&**cipher),
            Engine::Portable256(cipher) => secret::lock(&**cipher),
            Engine::Reference128(cipher) => secret::lock(&**cipher),
            Engine::Reference256(cipher) => secret::lock(&**cipher),
        }
        Ok(xts)
    }

    /// The name of the engine in use, for logs and benchmarks.
    pub fn engine(&self) -> &'static str {
        self.name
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
            Engine::Reference128(cipher) => cipher.run::<ENCRYPT>(tweak, sector_size, src, dst),
            Engine::Reference256(cipher) => cipher.run::<ENCRYPT>(tweak, sector_size, src, dst),
        }
    }
}

//! Seals a volume key under a slot key, opens it again, and tells whether a key is the right one.
//!
//! Nothing here knows where a header keeps these things. A slot key is a hashed passphrase. Any
//! one opens a slot to some key: only a [`KeyDigest`] says that it is the volume's.

use zeroize::Zeroizing;

use super::{BLOCK, Error, Hash, Pbkdf, stripes};
use crate::xts::{KeyError, Xts};

/// The number that cryptsetup always uses, and so also the most that is accepted.
pub const STRIPES: usize = 4000;

/// Of a new salt, and of every one in LUKS1.
pub const SALT_SIZE: usize = 32;

/// Key material has small sectors, numbered from zero, whatever the data has.
const SECTOR_SIZE: usize = 512;

pub struct KeySlot {
    /// Where the sealed key lies on the device.
    pub offset: u64,
    pub pbkdf: Pbkdf,
    pub salt: Vec<u8>,
    /// The size of the key that the passphrase yields, which encrypts the stripes.
    pub slot_key_size: usize,
    pub volume_key_size: usize,
    pub stripes: usize,
    pub stripe_hash: Hash,
}

impl KeySlot {
    /// The other methods rely on this having passed.
    pub fn check(&self) -> Result<(), Error> {
        for length in [self.slot_key_size, self.volume_key_size] {
            if !matches!(length, 32 | 64) {
                return Err(KeyError { length }.into());
            }
        }
        if !(1..=STRIPES).contains(&self.stripes) {
            let refused = format!("a key in {} stripes", self.stripes);
            return Err(Error::Unsupported(refused));
        }
        self.pbkdf.check()
    }

    /// The bytes that the sealed key takes on disk.
    pub fn material_size(&self) -> usize {
        self.stripes_size().next_multiple_of(SECTOR_SIZE)
    }

    /// The room that a new slot is given.
    pub fn area_size(&self) -> u64 {
        self.material_size().next_multiple_of(BLOCK) as u64
    }

    fn stripes_size(&self) -> usize {
        self.stripes * self.volume_key_size
    }

    pub fn seal(
        &self,
        key: &[u8],
        slot_key: &[u8],
        mut random: impl FnMut(&mut [u8]),
    ) -> Result<Vec<u8>, Error> {
        let mut material = Zeroizing::new(vec![0; self.material_size()]);
        random(&mut material);
        stripes::split(self.stripe_hash, key, &mut material[..self.stripes_size()]);
        let mut sealed = vec![0; material.len()];
        self.cipher(slot_key)?.encrypt(0, SECTOR_SIZE, &material, &mut sealed);
        Ok(sealed)
    }

    /// `material` has [`KeySlot::material_size`] bytes.
    pub fn open(&self, material: &[u8], slot_key: &[u8]) -> Result<Zeroizing<Vec<u8>>, Error> {
        let mut opened = Zeroizing::new(vec![0; material.len()]);
        self.cipher(slot_key)?.decrypt(0, SECTOR_SIZE, material, &mut opened);
        let split = &opened[..self.stripes_size()];
        Ok(stripes::merge(self.stripe_hash, self.volume_key_size, split))
    }

    fn cipher(&self, slot_key: &[u8]) -> Result<Xts, Error> {
        if slot_key.len() != self.slot_key_size {
            let refused = format!("a key of {} bytes for this slot", slot_key.len());
            return Err(Error::Unsupported(refused));
        }
        Xts::new(slot_key)
    }
}

/// A salted hash of the volume key.
#[derive(PartialEq)]
pub struct KeyDigest {
    pub hash: Hash,
    pub iterations: u32,
    pub salt: Vec<u8>,
    pub digest: Vec<u8>,
}

impl KeyDigest {
    pub fn matches(&self, key: &[u8]) -> Result<bool, Error> {
        // A short digest would match wrong keys. One converted from LUKS1 has 20 bytes.
        let length = self.digest.len();
        if !(20..=64).contains(&length) {
            return Err(Error::invalid(format!("the key digest has {length} bytes")));
        }
        let pbkdf = Pbkdf::Pbkdf2 { hash: self.hash, iterations: self.iterations };
        Ok(*pbkdf.derive(key, &self.salt, length)? == self.digest)
    }
}

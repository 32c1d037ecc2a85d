//! Seals a volume key under a passphrase, opens it again, and tells whether a key is the right one.
//!
//! Nothing here knows where a header keeps these things. Any passphrase opens a slot to some key:
//! only a [`KeyDigest`] says that it is the volume's.

use zeroize::Zeroizing;

use super::{Error, Hash, Pbkdf, stripes};
use crate::xts::KeyError;
use crate::xts::reference::{self, Direction};

/// The number that cryptsetup always uses, and so also the most that is accepted.
pub const STRIPES: usize = 4000;

/// Key material has small sectors, numbered from zero, whatever the data has.
const SECTOR_SIZE: usize = 512;

pub struct KeySlot {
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
        Ok(())
    }

    /// The bytes that the sealed key takes on disk.
    pub fn material_size(&self) -> usize {
        self.stripes_size().next_multiple_of(SECTOR_SIZE)
    }

    fn stripes_size(&self) -> usize {
        self.stripes * self.volume_key_size
    }

    pub fn seal(
        &self,
        key: &[u8],
        passphrase: &[u8],
        mut random: impl FnMut(&mut [u8]),
    ) -> Result<Vec<u8>, Error> {
        let mut material = Zeroizing::new(vec![0; self.material_size()]);
        random(&mut material);
        stripes::split(self.stripe_hash, key, &mut material[..self.stripes_size()]);
        self.crypt(Direction::Encrypt, passphrase, &mut material)?;
        Ok(material.to_vec())
    }

    /// `material` has [`KeySlot::material_size`] bytes.
    pub fn open(&self, material: &[u8], passphrase: &[u8]) -> Result<Zeroizing<Vec<u8>>, Error> {
        let mut material = Zeroizing::new(material.to_vec());
        self.crypt(Direction::Decrypt, passphrase, &mut material)?;
        let split = &material[..self.stripes_size()];
        Ok(stripes::merge(self.stripe_hash, self.volume_key_size, split))
    }

    fn crypt(&self, direction: Direction, passphrase: &[u8], data: &mut [u8]) -> Result<(), Error> {
        let key = self.pbkdf.derive(passphrase, &self.salt, self.slot_key_size)?;
        Ok(reference::apply(direction, &key, 0, SECTOR_SIZE, data)?)
    }
}

/// A salted hash of the volume key.
pub struct KeyDigest {
    pub pbkdf: Pbkdf,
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
        Ok(*self.pbkdf.derive(key, &self.salt, length)? == self.digest)
    }
}

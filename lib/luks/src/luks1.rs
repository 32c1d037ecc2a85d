//! The LUKS1 header: validates it, makes it and changes its key slots.
//!
//! The layout is the "partition header" of the LUKS1 On-Disk Format Specification. It has one
//! copy and no checksum, and it spans two sectors, with slot 6 in both. So a slot's state, which
//! is one word, never changes in the same write as the rest of that slot.

use std::ops::Range;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use super::binary::{PRIMARY_MAGIC, text, until_nul};
use super::header::{Layout, Step, check_data_area, disjoint};
use super::key_slot::{KeyDigest, KeySlot, SALT_SIZE, STRIPES};
use super::{BLOCK, CIPHER, Error, Hash, Pbkdf, Volume};
use crate::xts::KeyError;

pub const SECTOR: u32 = 512;
pub const DIGEST_SIZE: usize = 20;
/// What cryptsetup puts in place of the magic while it re-encrypts.
pub const REENCRYPTING_MAGIC: [u8; 6] = *b"LUKS\xde\xad";

const ENABLED: u32 = 0x00ac_71f3;
const DISABLED: u32 = 0x0000_dead;

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    magic: [u8; 6],
    version: U16,
    cipher: [u8; 32],
    mode: [u8; 32],
    hash: [u8; 32],
    data_sector: U32,
    key_size: U32,
    digest: [u8; DIGEST_SIZE],
    digest_salt: [u8; SALT_SIZE],
    digest_iterations: U32,
    uuid: [u8; 40],
    slots: [Slot; 8],
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Slot {
    state: U32,
    iterations: U32,
    salt: [u8; SALT_SIZE],
    sector: U32,
    stripes: U32,
}

const _: () = assert!(size_of::<Header>() == 592);

fn bytes(sectors: U32) -> u64 {
    u64::from(sectors.get()) * u64::from(SECTOR)
}

fn sectors(bytes: u64) -> U32 {
    u32::try_from(bytes / u64::from(SECTOR)).expect("a new header is small").into()
}

impl Header {
    /// A header whose only slot in use is `first`. The others follow it, as cryptsetup's do.
    pub fn new(
        volume: &Volume,
        digest: &KeyDigest,
        first: &KeySlot,
        uuid: &str,
    ) -> Result<Self, Error> {
        let (cipher, mode) = CIPHER.split_once('-').expect("a cipher and its mode");
        let mut header = Header {
            magic: PRIMARY_MAGIC,
            version: 1.into(),
            cipher: text(cipher),
            mode: text(mode),
            hash: text(first.stripe_hash.name()),
            data_sector: sectors(volume.data_offset),
            key_size: u32::try_from(volume.key.len()).expect("a short key").into(),
            digest_iterations: digest.iterations.into(),
            uuid: text(uuid),
            ..Header::new_zeroed()
        };
        header.digest.copy_from_slice(&digest.digest);
        header.digest_salt.copy_from_slice(&digest.salt);
        for (number, slot) in (0..).zip(&mut header.slots) {
            slot.state = DISABLED.into();
            slot.sector = sectors(first.offset + number * first.area_size());
        }
        header.describe(0, first)?;
        let stripes = header.slots[0].stripes;
        header.slots.iter_mut().for_each(|slot| slot.stripes = stripes);
        header.slots[0].state = ENABLED.into();
        Ok(header)
    }

    pub fn uuid(&self) -> String {
        until_nul(&self.uuid).escape_ascii().to_string()
    }

    pub fn hash(&self) -> Result<Hash, Error> {
        Hash::from_name(&String::from_utf8_lossy(until_nul(&self.hash)))
    }

    pub fn layout(&self, device_size: u64) -> Result<Layout, Error> {
        let [cipher, mode] = [&self.cipher, &self.mode].map(|it| until_nul(it).escape_ascii());
        let cipher = format!("{cipher}-{mode}");
        // QEMU may add a hash for the IV, for which plain64 has no use.
        if cipher.split(':').next() != Some(CIPHER) {
            return Err(Error::unsupported("cipher", &cipher));
        }
        let (hash, length) = (self.hash()?, self.key_size.get() as usize);
        if !matches!(length, 32 | 64) {
            return Err(KeyError { length }.into());
        }
        let volume = Volume {
            key: Zeroizing::default(),
            data_offset: bytes(self.data_sector),
            data_size: None,
            sector_size: SECTOR,
            first_tweak: 0,
        };
        let (mut slots, mut end) = (Vec::new(), size_of::<Self>() as u64);
        for (number, entry) in (0..).zip(&self.slots).filter(|(_, it)| it.state == ENABLED) {
            let slot = KeySlot {
                offset: bytes(entry.sector),
                pbkdf: Pbkdf::Pbkdf2 { hash, iterations: entry.iterations.get() },
                salt: entry.salt.to_vec(),
                slot_key_size: length,
                volume_key_size: length,
                stripes: entry.stripes.get() as usize,
                stripe_hash: hash,
            };
            let checked = slot.check();
            if checked.is_ok() {
                end = end.max(slot.offset + slot.material_size() as u64);
            }
            slots.push((number, checked.map(|()| slot)));
        }
        check_data_area(&volume, end, device_size)?;
        let digest = KeyDigest {
            hash,
            iterations: self.digest_iterations.get(),
            salt: self.digest_salt.to_vec(),
            digest: self.digest.to_vec(),
        };
        Ok(Layout { volume, digest, slots })
    }

    /// Where the first slot that is not in use lies.
    pub fn free_area(&self) -> Result<u64, Error> {
        Ok(bytes(self.slots[self.free_slot()?].sector))
    }

    fn free_slot(&self) -> Result<usize, Error> {
        self.slots
            .iter()
            .position(|slot| slot.state == DISABLED)
            .ok_or(Error::NoRoom("8 key slots"))
    }

    /// The writes that put `added` to use, in the free slot, and then give up the slots `gone`.
    pub fn change(&self, added: Option<&KeySlot>, gone: &[u8]) -> Result<Vec<Step>, Error> {
        self.check_areas()?;
        let (mut header, mut steps) = (self.clone(), Vec::new());
        let mut write = |it: &Self| steps.push(Step { offset: 0, bytes: it.as_bytes().to_vec() });
        if let Some(slot) = added {
            let number = self.free_slot()?;
            header.describe(number, slot)?;
            write(&header);
            header.slots[number].state = ENABLED.into();
            write(&header);
        }
        for number in gone.iter().copied().map(usize::from) {
            header.slots[number].state = DISABLED.into();
            write(&header);
            header.slots[number].iterations.zero();
            header.slots[number].salt.zero();
            write(&header);
        }
        Ok(steps)
    }

    fn describe(&mut self, number: usize, slot: &KeySlot) -> Result<(), Error> {
        let iterations = match slot.pbkdf {
            Pbkdf::Pbkdf2 { hash, iterations } if hash == self.hash()? => iterations,
            _ => {
                let refused = "in LUKS1, any PBKDF but PBKDF2 with the header's hash";
                return Err(Error::Unsupported(refused.into()));
            }
        };
        let entry = &mut self.slots[number];
        entry.iterations = iterations.into();
        entry.salt.copy_from_slice(&slot.salt);
        entry.stripes = u32::try_from(slot.stripes).expect("checked stripes").into();
        Ok(())
    }

    /// Each slot, in use or not, must have room of its own between the header and the data.
    fn check_areas(&self) -> Result<(), Error> {
        let area = |slot: &Slot| -> Range<u64> {
            let stripes = u64::from(slot.stripes.get()).max(STRIPES as u64);
            let size = (stripes * u64::from(self.key_size.get())).next_multiple_of(SECTOR.into());
            bytes(slot.sector)..bytes(slot.sector) + size
        };
        let inside = |area: &Range<u64>| {
            area.start >= size_of::<Self>() as u64 && area.end <= bytes(self.data_sector)
        };
        if !disjoint(self.slots.iter().map(area))?.iter().all(inside) {
            return Err(Error::invalid("a key slot lies outside the key slot area"));
        }
        Ok(())
    }

    /// The header in a block of its own.
    pub fn block(&self) -> Vec<u8> {
        let mut block = self.as_bytes().to_vec();
        block.resize(BLOCK, 0);
        block
    }
}

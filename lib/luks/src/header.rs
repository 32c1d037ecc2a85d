//! A header of either version: unlocks it, and works out the writes that change its key slots.
//!
//! Everything that can be refused without the passphrase is refused before it is hashed.

use std::ops::Range;

use zeroize::Zeroizing;

use super::find::read_at;
use super::key_slot::{KeyDigest, KeySlot, SALT_SIZE, STRIPES};
use super::{BLOCK, Error, Hash, Pbkdf, Volume, luks1, luks2};

/// A header that is intact, though perhaps not usable.
pub struct Header {
    pub(super) device_size: u64,
    pub(super) stored: Stored,
}

pub(super) enum Stored {
    Luks1(Box<luks1::Header>),
    Luks2(Box<luks2::Header>),
}

/// The validated parts of a header.
pub(super) struct Layout {
    /// With an empty key.
    pub volume: Volume,
    pub digest: KeyDigest,
    /// The slots that hold the volume key, in the order to try them.
    pub slots: Vec<(u8, Result<KeySlot, Error>)>,
}

/// A passphrase that has been hashed for a slot that is yet to be made.
pub struct NewKey<'a> {
    pub pbkdf: Pbkdf,
    pub salt: &'a [u8],
    /// As long as the volume key.
    pub slot_key: &'a [u8],
}

/// One step of a change. It must be durable before the next one begins, and may be torn anywhere
/// between sectors.
pub struct Step {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Header {
    pub fn uuid(&self) -> String {
        match &self.stored {
            Stored::Luks1(header) => header.uuid(),
            Stored::Luks2(header) => header.binary.uuid(),
        }
    }

    /// LUKS1 has one hash for all of its slots, and no PBKDF but PBKDF2.
    pub fn luks1_hash(&self) -> Result<Option<Hash>, Error> {
        match &self.stored {
            Stored::Luks1(header) => header.hash().map(Some),
            Stored::Luks2(_) => Ok(None),
        }
    }

    fn layout(&self) -> Result<Layout, Error> {
        match &self.stored {
            Stored::Luks1(header) => header.layout(self.device_size),
            Stored::Luks2(header) => header.layout(self.device_size),
        }
    }

    /// Whether it is one copy of two, and the other is missing, damaged or older.
    pub fn lacks_its_twin(&self) -> bool {
        matches!(&self.stored, Stored::Luks2(header) if !header.has_twin)
    }

    /// Where and how the data is stored. The key is empty.
    pub fn locked_volume(&self) -> Result<Volume, Error> {
        Ok(self.layout()?.volume)
    }

    /// Whether the key slots of either header open the other's data. The two then have one digest
    /// of the volume key. Their UUIDs prove nothing: re-encryption keeps that, and changes the key.
    pub fn has_the_key_of(&self, other: &Self) -> bool {
        let (Ok(one), Ok(other)) = (self.layout(), other.layout()) else { return false };
        let shape = |it: &Volume| (it.data_offset, it.sector_size, it.first_tweak);
        one.digest == other.digest && shape(&one.volume) == shape(&other.volume)
    }

    /// The slots that a passphrase can open here, by number.
    pub fn slots(&self) -> Result<Vec<(u8, KeySlot)>, Error> {
        let all = self.layout()?.slots.into_iter();
        Ok(all.filter_map(|(number, slot)| Some((number, slot.ok()?))).collect())
    }

    /// Tries `passphrase` on each key slot. Like cryptsetup, it leaves out slots whose priority
    /// is "ignore".
    pub async fn unlock(
        &self,
        read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
        passphrase: &[u8],
    ) -> Result<Volume, Error> {
        self.unlock_in_turn(read, passphrase, |_| ()).await
    }

    /// The same. Before each hash, `wait_for_turn` is told how much memory that needs. What it
    /// returns is dropped when the hash has ended.
    pub async fn unlock_in_turn<Turn>(
        &self,
        read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
        passphrase: &[u8],
        wait_for_turn: impl Fn(u64) -> Turn,
    ) -> Result<Volume, Error> {
        let Layout { volume, digest, slots } = self.layout()?;
        if slots.is_empty() {
            return Err(Error::NoKeySlot);
        }
        let open = async |slot: Result<KeySlot, Error>| {
            let slot = slot?;
            let turn = wait_for_turn(slot.pbkdf.memory());
            let slot_key = slot.pbkdf.derive(passphrase, &slot.salt, slot.slot_key_size)?;
            drop(turn);
            open_slot(&read, &slot, &slot_key).await
        };
        let mut unusable = None;
        for (number, slot) in slots {
            match open(slot).await {
                Ok(key) if digest.matches(&key)? => return Ok(Volume { key, ..volume }),
                Ok(_) => {}
                Err(cause) => {
                    let cause = Box::new(cause);
                    unusable.get_or_insert(Error::UnusableSlot { slot: number, cause });
                }
            }
        }
        Err(unusable.unwrap_or(Error::WrongKey))
    }

    /// Whether `slot_key` opens this slot to `key`. It is quick, as it leaves out the header's
    /// digest, which is made to be slow.
    pub async fn opens(
        &self,
        read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
        number: u8,
        slot_key: &[u8],
        key: &[u8],
    ) -> Result<bool, Error> {
        let slots = self.slots()?;
        let (_, slot) = slots.iter().find(|it| it.0 == number).ok_or(Error::NoSuchSlot(number))?;
        let found = open_slot(&read, slot, slot_key).await?;
        let difference = found.iter().zip(key).fold(0, |sum, (one, other)| sum | (one ^ other));
        Ok(found.len() == key.len() && difference == 0)
    }

    /// The steps that seal `key` in a new slot, take the slots `old` away, or do both. Wherever
    /// they stop, either all of `old` or the new slot opens, and so does every other slot.
    pub fn change(
        &self,
        key: &[u8],
        new: Option<NewKey>,
        old: &[u8],
        mut random: impl FnMut(&mut [u8]),
    ) -> Result<Vec<Step>, Error> {
        let (gone, left): (Vec<_>, Vec<_>) =
            self.slots()?.into_iter().partition(|(number, _)| old.contains(number));
        if let Some(number) = old.iter().find(|number| gone.iter().all(|it| it.0 != **number)) {
            return Err(Error::NoSuchSlot(*number));
        }
        if new.is_none() && left.is_empty() {
            return Err(Error::LastKey);
        }
        let (mut steps, mut added) = (Vec::new(), None);
        if let Some(NewKey { pbkdf, salt, slot_key }) = new {
            if salt.len() != SALT_SIZE {
                return Err(Error::Unsupported(format!("a new salt of {} bytes", salt.len())));
            }
            let mut slot = KeySlot {
                offset: 0,
                pbkdf,
                salt: salt.to_vec(),
                slot_key_size: key.len(),
                volume_key_size: key.len(),
                stripes: STRIPES,
                stripe_hash: self.luks1_hash()?.unwrap_or(Hash::Sha256),
            };
            slot.check()?;
            slot.offset = match &self.stored {
                Stored::Luks1(header) => header.free_area()?,
                Stored::Luks2(header) => header.free_area(slot.area_size())?,
            };
            steps.push(Step { offset: slot.offset, bytes: slot.seal(key, slot_key, &mut random)? });
            added = Some(slot);
        }
        let numbers: Vec<_> = gone.iter().map(|(number, _)| *number).collect();
        match &self.stored {
            Stored::Luks1(header) => steps.extend(header.change(added.as_ref(), &numbers)?),
            Stored::Luks2(header) => {
                steps.extend(header.change(added.as_ref(), &numbers, &mut random)?);
            }
        }
        for (_, slot) in gone {
            let mut wipe = Step { offset: slot.offset, bytes: vec![0; slot.material_size()] };
            random(&mut wipe.bytes);
            steps.push(wipe);
        }
        Ok(steps)
    }
}

async fn open_slot(
    read: &impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    slot: &KeySlot,
    slot_key: &[u8],
) -> Result<Zeroizing<Vec<u8>>, Error> {
    // A slot need not be aligned. Each layout has checked that the widened read is in the device.
    let skip = usize::try_from(slot.offset % BLOCK as u64).expect("less than a block");
    let end = skip + slot.material_size();
    let mut blocks = vec![0; end.next_multiple_of(BLOCK)];
    read_at(read, slot.offset - skip as u64, &mut blocks).await?;
    slot.open(&blocks[skip..end], slot_key)
}

pub(super) fn check_data_area(volume: &Volume, slots_end: u64, size: u64) -> Result<(), Error> {
    let offset = volume.data_offset;
    if offset < slots_end {
        return Err(Error::invalid(format!(
            "the data at offset {offset} overlaps the header and key slots, which end at \
             {slots_end} (is this a detached header?)"
        )));
    }
    let least = volume.data_size.unwrap_or(volume.sector_size.into());
    let fits = |end: u64| end <= size && slots_end.next_multiple_of(BLOCK as u64) <= size;
    if !offset.checked_add(least).is_some_and(fits) {
        return Err(Error::invalid(format!(
            "the data at offset {offset} does not fit in the device's {size} bytes"
        )));
    }
    Ok(())
}

/// Sorts the areas of key slots. Were two to overlap, writing one would destroy the other.
pub(super) fn disjoint(areas: impl Iterator<Item = Range<u64>>) -> Result<Vec<Range<u64>>, Error> {
    let mut areas: Vec<_> = areas.collect();
    areas.sort_by_key(|area| area.start);
    if areas.windows(2).any(|pair| pair[0].end > pair[1].start) {
        return Err(Error::invalid("two of its key slots overlap"));
    }
    Ok(areas)
}

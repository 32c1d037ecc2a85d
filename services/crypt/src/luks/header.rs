//! Validates what a LUKS2 header says, and unlocks it.
//!
//! Everything that can be refused without the passphrase is refused before it is hashed. The
//! areas must lie in this order inside the device: both copies, the key slots, the data.

use std::cmp::Reverse;

use zeroize::Zeroizing;

use super::find::read_at;
use super::key_slot::{KeyDigest, KeySlot};
use super::metadata::{DYNAMIC, Decimal, Digest, Metadata, Segment, Slot};
use super::{BLOCK, CIPHER, Error, Hash, Pbkdf, Volume};
use crate::xts::{self, KeyError};

/// As in cryptsetup. Each slot costs a passphrase hash.
const MAX_SLOTS: usize = 32;

/// A copy of a header that is intact, though perhaps not usable.
#[derive(Debug)]
pub struct Header {
    /// Of one copy.
    pub(super) size: u64,
    pub(super) seqid: u64,
    pub(super) uuid: String,
    pub(super) device_size: u64,
    pub(super) metadata: Metadata,
}

/// The validated parts of a header.
struct Layout {
    /// With an empty key.
    volume: Volume,
    digest: KeyDigest,
    /// The slots that hold the volume key, in the order to try them.
    slots: Vec<u8>,
}

impl Header {
    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    /// Tries `passphrase` on each key slot. Like cryptsetup, it leaves out slots whose priority
    /// is "ignore".
    pub async fn unlock(
        &self,
        read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
        passphrase: &[u8],
    ) -> Result<Volume, Error> {
        let layout = self.layout()?;
        if layout.slots.is_empty() {
            return Err(Error::NoKeySlot);
        }
        let mut unusable = None;
        for &slot in &layout.slots {
            let entry = &self.metadata.keyslots[&slot];
            match open_slot(&read, entry, passphrase).await {
                Ok(key) if layout.digest.matches(&key)? => {
                    return Ok(Volume { key, ..layout.volume });
                }
                Ok(_) => {}
                Err(cause) => {
                    let cause = Box::new(cause);
                    unusable.get_or_insert(Error::UnusableSlot { slot, cause });
                }
            }
        }
        Err(unusable.unwrap_or(Error::WrongKey))
    }

    /// Opens the volume with the key from an earlier [`Header::unlock`], which spares a restart
    /// the passphrase hash.
    pub fn unlock_with_volume_key(&self, key: &[u8]) -> Result<Volume, Error> {
        let layout = self.layout()?;
        if !matches!(key.len(), 32 | 64) {
            return Err(KeyError { length: key.len() }.into());
        }
        // HMAC pads its key with zeros, so the digest alone does not fix the length.
        let same_size = |slot| self.metadata.keyslots[slot].key_size == key.len();
        if !layout.slots.iter().all(same_size) || !layout.digest.matches(key)? {
            return Err(Error::WrongVolumeKey);
        }
        let key = Zeroizing::new(key.to_vec());
        Ok(Volume { key, ..layout.volume })
    }

    fn layout(&self) -> Result<Layout, Error> {
        self.check_requirements()?;
        let Metadata { segments, digests, .. } = &self.metadata;
        let (1, Some((&id, segment))) = (segments.len(), segments.first_key_value()) else {
            let refused = format!("a volume of {} segments", segments.len());
            return Err(Error::Unsupported(refused));
        };
        let volume = locked_volume(segment)?;
        self.check_data_area(&volume, self.slots_end()?)?;
        let digest = digests
            .values()
            .find(|digest| digest.segments.contains(&Decimal(id.into())))
            .ok_or_else(|| Error::invalid("the data has no key digest"))?;
        Ok(Layout { volume, digest: key_digest(digest)?, slots: self.slots_to_try(digest)? })
    }

    fn check_requirements(&self) -> Result<(), Error> {
        let requirements = self.metadata.config.requirements.as_ref();
        match requirements.and_then(|all| all.mandatory.first()) {
            None => Ok(()),
            Some(name) if name.starts_with("online-reencrypt") => Err(Error::Reencrypting),
            Some(name) => Err(Error::unsupported("LUKS2 requirement", name)),
        }
    }

    /// The end of the area that holds every key slot.
    fn slots_end(&self) -> Result<u64, Error> {
        let config = &self.metadata.config;
        if config.json_size.0 != self.size - BLOCK as u64 {
            return Err(Error::invalid("its two sizes disagree"));
        }
        let size = config.keyslots_size.0;
        if !size.is_multiple_of(BLOCK as u64) {
            return Err(Error::invalid("the key slot area is misaligned"));
        }
        let start = 2 * self.size;
        let end = start.saturating_add(size);
        for (id, Slot { area, .. }) in &self.metadata.keyslots {
            if area.offset.0 < start || area.offset.0.saturating_add(area.size.0) > end {
                let problem = format!("key slot {id} lies outside the key slot area");
                return Err(Error::Invalid(problem));
            }
        }
        Ok(end)
    }

    fn check_data_area(&self, volume: &Volume, slots_end: u64) -> Result<(), Error> {
        let (offset, device_size) = (volume.data_offset, self.device_size);
        if offset < slots_end {
            return Err(Error::invalid(format!(
                "the data at offset {offset} overlaps the header and key slots, which end at \
                 {slots_end} (is this a detached header?)"
            )));
        }
        let least = volume.data_size.unwrap_or(volume.sector_size.into());
        if offset.checked_add(least).is_none_or(|end| end > device_size) {
            return Err(Error::invalid(format!(
                "the data at offset {offset} does not fit in the device's {device_size} bytes"
            )));
        }
        Ok(())
    }

    fn slots_to_try(&self, digest: &Digest) -> Result<Vec<u8>, Error> {
        let slots = &self.metadata.keyslots;
        if slots.len() > MAX_SLOTS {
            return Err(Error::invalid(format!("it has {} key slots", slots.len())));
        }
        let priority = |id: &u8| slots[id].priority.unwrap_or(1);
        let holds_the_key = |id: &u8| digest.keyslots.contains(&Decimal((*id).into()));
        let mut ids: Vec<u8> = slots.keys().copied().collect();
        ids.retain(|id| holds_the_key(id) && priority(id) > 0);
        ids.sort_by_key(|id| Reverse(priority(id)));
        Ok(ids)
    }
}

fn expect(what: &str, found: &str, supported: &str) -> Result<(), Error> {
    if found == supported {
        return Ok(());
    }
    Err(Error::unsupported(what, found))
}

fn locked_volume(segment: &Segment) -> Result<Volume, Error> {
    expect("segment type", &segment.kind, "crypt")?;
    if let Some(integrity) = &segment.integrity {
        return Err(Error::unsupported("integrity protection", &integrity.kind));
    }
    expect("cipher", &segment.encryption, CIPHER)?;
    let sector_size = check_sector_size(segment.sector_size)?;
    if !segment.offset.0.is_multiple_of(xts::TWEAK_UNIT as u64) {
        return Err(Error::invalid("the data offset is misaligned"));
    }
    let data_size = match segment.size.parse::<u64>() {
        Ok(size) if size > 0 && size.is_multiple_of(sector_size.into()) => Some(size),
        _ if segment.size == DYNAMIC => None,
        _ => return Err(Error::invalid("the data is not one or more whole sectors")),
    };
    let Some(Decimal(first_tweak)) = segment.iv_tweak else {
        return Err(Error::invalid("the data has no iv_tweak"));
    };
    Ok(Volume {
        key: Zeroizing::default(),
        data_offset: segment.offset.0,
        data_size,
        sector_size,
        first_tweak,
    })
}

pub(super) fn check_sector_size(size: u32) -> Result<u32, Error> {
    if xts::is_sector_size(size as usize) {
        return Ok(size);
    }
    Err(Error::Unsupported(format!("sector size {size}")))
}

fn key_digest(digest: &Digest) -> Result<KeyDigest, Error> {
    expect("digest type", &digest.kind, "pbkdf2")?;
    Ok(KeyDigest {
        pbkdf: Pbkdf::Pbkdf2 {
            hash: Hash::from_name(&digest.hash)?,
            iterations: digest.iterations,
        },
        salt: digest.salt.0.clone(),
        digest: digest.digest.0.clone(),
    })
}

fn key_slot(entry: &Slot) -> Result<KeySlot, Error> {
    expect("key slot type", &entry.kind, "luks2")?;
    expect("key slot area type", &entry.area.kind, "raw")?;
    expect("key slot cipher", &entry.area.encryption, CIPHER)?;
    let (Some(kdf), Some(splitter)) = (&entry.kdf, &entry.af) else {
        return Err(Error::invalid("the key slot lacks its kdf or its af"));
    };
    expect("anti-forensic splitter", &splitter.kind, "luks1")?;
    let slot = KeySlot {
        pbkdf: kdf.pbkdf()?,
        salt: kdf.salt.0.clone(),
        slot_key_size: entry.area.key_size,
        volume_key_size: entry.key_size,
        stripes: splitter.stripes,
        stripe_hash: Hash::from_name(&splitter.hash)?,
    };
    slot.check()?;
    if slot.material_size() as u64 > entry.area.size.0 {
        return Err(Error::invalid("the key slot is too small for its stripes"));
    }
    Ok(slot)
}

async fn open_slot(
    read: &impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    entry: &Slot,
    passphrase: &[u8],
) -> Result<Zeroizing<Vec<u8>>, Error> {
    let slot = key_slot(entry)?;
    // A slot need not be aligned. The area around it is, so the widened read stays inside that.
    let offset = entry.area.offset.0;
    let skip = usize::try_from(offset % BLOCK as u64).expect("less than a block");
    let end = skip + slot.material_size();
    let mut blocks = vec![0; end.next_multiple_of(BLOCK)];
    read_at(read, offset - skip as u64, &mut blocks).await?;
    slot.open(&blocks[skip..end], passphrase)
}

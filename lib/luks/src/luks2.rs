//! Validates what a LUKS2 header says.
//!
//! The areas must lie in this order inside the device: both copies, the key slots, the data.

use std::cmp::Reverse;

use zeroize::Zeroizing;

use super::binary::BinaryHeader;
use super::header::{Layout, check_data_area};
use super::key_slot::{KeyDigest, KeySlot};
use super::metadata::{DYNAMIC, Decimal, Digest, Metadata, Segment, Slot};
use super::{BLOCK, CIPHER, Error, Hash, Volume};
use crate::xts;

/// As in cryptsetup. Each slot costs a passphrase hash.
pub const MAX_SLOTS: u8 = 32;

/// One intact copy.
pub struct Header {
    pub offset: u64,
    pub size: u64,
    /// Why the other copy could not be read. It may then be the newer one.
    pub unread: Option<Error>,
    /// The other copy is intact too, and as new.
    pub has_twin: bool,
    pub binary: BinaryHeader,
    pub json: Vec<u8>,
    pub metadata: Metadata,
}

impl Header {
    pub fn layout(&self, device_size: u64) -> Result<Layout, Error> {
        self.check_requirements()?;
        let volume = locked_volume(self.segment()?.1)?;
        check_data_area(&volume, self.slots_end()?, device_size)?;
        let (_, digest) = self.digest()?;
        let slots = self.slots_to_try(digest)?.into_iter();
        let slots = slots.map(|id| (id, key_slot(&self.metadata.keyslots[&id]))).collect();
        Ok(Layout { volume, digest: key_digest(digest)?, slots })
    }

    fn segment(&self) -> Result<(&u8, &Segment), Error> {
        let segments = &self.metadata.segments;
        let only = segments.first_key_value().filter(|_| segments.len() == 1);
        only.ok_or_else(|| Error::Unsupported(format!("a volume of {} segments", segments.len())))
    }

    /// The digest of the data's key, with its number.
    pub fn digest(&self) -> Result<(&u8, &Digest), Error> {
        let segment = Decimal((*self.segment()?.0).into());
        let found = self.metadata.digests.iter().find(|(_, it)| it.segments.contains(&segment));
        found.ok_or_else(|| Error::invalid("the data has no key digest"))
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
    pub fn slots_end(&self) -> Result<u64, Error> {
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

    fn slots_to_try(&self, digest: &Digest) -> Result<Vec<u8>, Error> {
        let slots = &self.metadata.keyslots;
        if slots.len() > MAX_SLOTS.into() {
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
        hash: Hash::from_name(&digest.hash)?,
        iterations: digest.iterations,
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
        offset: entry.area.offset.0,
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

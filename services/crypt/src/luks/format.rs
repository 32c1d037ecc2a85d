//! Makes a new LUKS2 header with one key slot.
//!
//! Sizes and offsets are cryptsetup's defaults, which leaves it room to add keys and re-encrypt.

use std::collections::BTreeMap;

use zeroize::Zeroizing;

use super::binary::{Contents, SIZES};
use super::header::check_sector_size;
use super::key_slot::{KeySlot, STRIPES};
use super::metadata::{
    Area, Base64, Config, DYNAMIC, Decimal, Digest, Kdf, Metadata, Segment, Slot, Splitter,
};
use super::{BLOCK, CIPHER, Error, Hash, Pbkdf, Volume};

/// Where the data of a new volume starts.
pub const DATA_OFFSET: u64 = 16 << 20;

const COPY_SIZE: usize = SIZES[0];
const SLOTS_OFFSET: u64 = 2 * COPY_SIZE as u64;
/// AES-256, twice.
const KEY_SIZE: usize = 64;
const SALT_SIZE: usize = 32;
const HASH: Hash = Hash::Sha256;
/// cryptsetup's minimum. The digest hashes a random key, which needs no slowing down.
const DIGEST_ITERATIONS: u32 = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Options {
    pub sector_size: u32,
    pub pbkdf: Pbkdf,
}

/// What to write, end to end from offset 0. Each part is a multiple of 4096 bytes.
///
/// A device has a header as soon as either copy is there, so make `key_slot` durable first.
/// Whatever an older format left between these parts and [`DATA_OFFSET`] is the caller's to erase.
pub struct Image {
    pub primary: Vec<u8>,
    pub secondary: Vec<u8>,
    pub key_slot: Vec<u8>,
}

/// Makes a volume key and seals it in slot 0. `random` must be fit for making keys.
pub fn format(
    options: &Options,
    passphrase: &[u8],
    mut random: impl FnMut(&mut [u8]),
) -> Result<(Volume, Image), Error> {
    let volume = Volume {
        sector_size: check_sector_size(options.sector_size)?,
        key: Zeroizing::new(random_bytes(&mut random, KEY_SIZE)),
        data_offset: DATA_OFFSET,
        data_size: None,
        first_tweak: 0,
    };
    let slot = KeySlot {
        pbkdf: options.pbkdf,
        salt: random_bytes(&mut random, SALT_SIZE),
        slot_key_size: KEY_SIZE,
        volume_key_size: KEY_SIZE,
        stripes: STRIPES,
        stripe_hash: HASH,
    };
    let mut key_slot = slot.seal(&volume.key, passphrase, &mut random)?;
    key_slot.resize(key_slot.len().next_multiple_of(BLOCK), 0);

    let metadata = Metadata {
        keyslots: [(0, slot_entry(slot, key_slot.len()))].into(),
        tokens: BTreeMap::new(),
        segments: [(0, segment_entry(&volume))].into(),
        digests: [(0, digest_entry(&volume.key, &mut random))].into(),
        config: Config {
            json_size: Decimal((COPY_SIZE - BLOCK) as u64),
            keyslots_size: Decimal(DATA_OFFSET - SLOTS_OFFSET),
            requirements: None,
        },
    };
    let contents = Contents {
        size: COPY_SIZE,
        seqid: 1,
        uuid: &random_uuid(&mut random),
        json: &serde_json::to_vec(&metadata).expect("these types always serialise"),
    };
    let image = Image {
        primary: contents.encode(0, &mut random),
        secondary: contents.encode(COPY_SIZE as u64, &mut random),
        key_slot,
    };
    Ok((volume, image))
}

fn slot_entry(slot: KeySlot, area_size: usize) -> Slot {
    Slot {
        kind: "luks2".into(),
        key_size: slot.volume_key_size,
        area: Area {
            kind: "raw".into(),
            offset: Decimal(SLOTS_OFFSET),
            size: Decimal(area_size as u64),
            encryption: CIPHER.into(),
            key_size: slot.slot_key_size,
        },
        af: Some(Splitter {
            kind: "luks1".into(),
            stripes: slot.stripes,
            hash: slot.stripe_hash.name().into(),
        }),
        kdf: Some(Kdf::new(slot.pbkdf, slot.salt)),
        priority: None,
    }
}

fn segment_entry(volume: &Volume) -> Segment {
    Segment {
        kind: "crypt".into(),
        offset: Decimal(volume.data_offset),
        size: DYNAMIC.into(),
        iv_tweak: Some(Decimal(volume.first_tweak)),
        encryption: CIPHER.into(),
        sector_size: volume.sector_size,
        integrity: None,
    }
}

fn digest_entry(key: &[u8], random: impl FnMut(&mut [u8])) -> Digest {
    let salt = random_bytes(random, SALT_SIZE);
    let mut digest = vec![0; HASH.output_size()];
    HASH.pbkdf2(key, &salt, DIGEST_ITERATIONS, &mut digest);
    Digest {
        kind: "pbkdf2".into(),
        keyslots: vec![Decimal(0)],
        segments: vec![Decimal(0)],
        hash: HASH.name().into(),
        iterations: DIGEST_ITERATIONS,
        salt: Base64(salt),
        digest: Base64(digest),
    }
}

fn random_bytes(mut random: impl FnMut(&mut [u8]), length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random(&mut bytes);
    bytes
}

/// A version 4 UUID (RFC 9562).
fn random_uuid(mut random: impl FnMut(&mut [u8])) -> String {
    let mut bytes = [0; 16];
    random(&mut bytes);
    bytes[6] = (bytes[6] & 0x0f) | 0x40;
    bytes[8] = (bytes[8] & 0x3f) | 0x80;
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-")
}

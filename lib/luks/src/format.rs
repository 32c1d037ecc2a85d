//! Makes a new header with one key slot.
//!
//! Sizes and offsets are cryptsetup's defaults, which leaves it room to add keys and re-encrypt.

use std::collections::BTreeMap;

use zerocopy::FromBytes;
use zeroize::Zeroizing;

use super::binary::{BinaryHeader, SIZES};
use super::key_slot::{KeyDigest, KeySlot, SALT_SIZE, STRIPES};
use super::luks2::check_sector_size;
use super::metadata::{Base64, Config, DYNAMIC, Decimal, Digest, Metadata, Segment, Slot};
use super::{BLOCK, CIPHER, Error, Hash, Pbkdf, Volume, luks1};

const COPY_SIZE: usize = SIZES[0];
/// AES-256, twice.
const KEY_SIZE: usize = 64;
/// cryptsetup's minimum. The digest hashes a random key, which needs no slowing down.
const DIGEST_ITERATIONS: u32 = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Luks1,
    Luks2,
}

impl Version {
    pub fn name(self) -> &'static str {
        match self {
            Version::Luks1 => "LUKS1",
            Version::Luks2 => "LUKS2",
        }
    }

    /// Where the data of a new volume starts.
    pub const fn data_offset(self) -> u64 {
        match self {
            Version::Luks1 => 2 << 20,
            Version::Luks2 => 16 << 20,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Options {
    pub version: Version,
    pub sector_size: u32,
    pub pbkdf: Pbkdf,
}

/// Makes a volume key and seals it in slot 0. `random` must be fit for making keys.
///
/// Also returns what to write at offset 0, a multiple of 4096 bytes. Whatever an older format
/// left beyond that is the caller's to erase.
pub fn format(
    options: &Options,
    passphrase: &[u8],
    mut random: impl FnMut(&mut [u8]),
) -> Result<(Volume, Vec<u8>), Error> {
    let Options { version, sector_size, pbkdf } = *options;
    let (offset, hash, digest_size) = match (version, pbkdf) {
        (Version::Luks2, _) => (2 * COPY_SIZE, Hash::Sha256, Hash::Sha256.output_size()),
        _ if sector_size != luks1::SECTOR => {
            return Err(Error::Unsupported(format!("LUKS1 with sectors of {sector_size} bytes")));
        }
        (_, Pbkdf::Pbkdf2 { hash, .. }) => (BLOCK, hash, luks1::DIGEST_SIZE),
        _ => return Err(Error::Unsupported("LUKS1 with Argon2".into())),
    };
    let volume = Volume {
        sector_size: check_sector_size(sector_size)?,
        key: Zeroizing::new(random_bytes(&mut random, KEY_SIZE)),
        data_offset: version.data_offset(),
        data_size: None,
        first_tweak: 0,
    };
    let slot = KeySlot {
        offset: offset as u64,
        pbkdf,
        salt: random_bytes(&mut random, SALT_SIZE),
        slot_key_size: KEY_SIZE,
        volume_key_size: KEY_SIZE,
        stripes: STRIPES,
        stripe_hash: hash,
    };
    let (salt, mut digest) = (random_bytes(&mut random, SALT_SIZE), vec![0; digest_size]);
    hash.pbkdf2(&volume.key, &salt, DIGEST_ITERATIONS, &mut digest);
    let digest = KeyDigest { hash, iterations: DIGEST_ITERATIONS, salt, digest };

    let uuid = random_uuid(&mut random);
    let mut image = match version {
        Version::Luks1 => luks1::Header::new(&volume, &digest, &slot, &uuid)?.block(),
        Version::Luks2 => {
            let json = serde_json::to_vec(&metadata(&volume, digest, &slot));
            let json = json.expect("these types always serialise");
            let binary = BinaryHeader::new(COPY_SIZE, &uuid);
            let mut copy = |offset| binary.encode(offset, 1, &json, &mut random);
            [copy(0)?, copy(COPY_SIZE as u64)?].concat()
        }
    };
    let slot_key = pbkdf.derive(passphrase, &slot.salt, KEY_SIZE)?;
    image.extend(slot.seal(&volume.key, &slot_key, &mut random)?);
    image.resize(image.len().next_multiple_of(BLOCK), 0);
    Ok((volume, image))
}

/// The UUID in an image that [`format`] has made. Both versions have it in the same place.
pub fn uuid_of(image: &[u8]) -> String {
    BinaryHeader::ref_from_prefix(image).expect("a whole block").0.uuid()
}

fn metadata(volume: &Volume, digest: KeyDigest, slot: &KeySlot) -> Metadata {
    Metadata {
        keyslots: [(0, Slot::new(slot))].into(),
        tokens: BTreeMap::new(),
        segments: [(0, segment_entry(volume))].into(),
        digests: [(0, digest_entry(digest))].into(),
        config: Config {
            json_size: Decimal((COPY_SIZE - BLOCK) as u64),
            keyslots_size: Decimal(volume.data_offset - slot.offset),
            requirements: None,
        },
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

fn digest_entry(KeyDigest { hash, iterations, salt, digest }: KeyDigest) -> Digest {
    Digest {
        kind: "pbkdf2".into(),
        keyslots: vec![Decimal(0)],
        segments: vec![Decimal(0)],
        hash: hash.name().into(),
        iterations,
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

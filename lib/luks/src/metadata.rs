//! The "JSON Area" of a LUKS2 header, as types. Nothing in them has been validated.
//!
//! Kinds are strings and their fields optional, so that a header with a feature that we lack
//! still parses: it must be refused by name, not taken for damaged and passed over for an older
//! copy. Unknown fields are skipped without being stored, so these types can write a new header
//! but must not be used to rewrite an existing one.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use zeroize::Zeroize;

use super::key_slot::KeySlot;
use super::{Argon2Cost, CIPHER, Error, Hash, Pbkdf};

#[derive(Debug, Serialize, Deserialize)]
pub struct Metadata {
    pub keyslots: BTreeMap<u8, Slot>,
    pub tokens: BTreeMap<u8, Token>,
    pub segments: BTreeMap<u8, Segment>,
    pub digests: BTreeMap<u8, Digest>,
    pub config: Config,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Slot {
    #[serde(rename = "type")]
    pub kind: String,
    pub key_size: usize,
    pub area: Area,
    pub af: Option<Splitter>,
    pub kdf: Option<Kdf>,
    /// 0: only when asked for by number. 1, or absent: normal. 2: tried first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u8>,
}

impl Slot {
    pub fn new(slot: &KeySlot) -> Slot {
        Slot {
            kind: "luks2".into(),
            key_size: slot.volume_key_size,
            area: Area {
                kind: "raw".into(),
                offset: Decimal(slot.offset),
                size: Decimal(slot.area_size()),
                encryption: CIPHER.into(),
                key_size: slot.slot_key_size,
            },
            af: Some(Splitter {
                kind: "luks1".into(),
                stripes: slot.stripes,
                hash: slot.stripe_hash.name().into(),
            }),
            kdf: Some(Kdf::new(slot.pbkdf, slot.salt.clone())),
            priority: None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Area {
    #[serde(rename = "type")]
    pub kind: String,
    pub offset: Decimal,
    pub size: Decimal,
    #[serde(default)]
    pub encryption: String,
    #[serde(default)]
    pub key_size: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Splitter {
    #[serde(rename = "type")]
    pub kind: String,
    pub stripes: usize,
    pub hash: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Kdf {
    #[serde(rename = "type")]
    kind: String,
    pub salt: Base64,
    #[serde(skip_serializing_if = "Option::is_none")]
    hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    iterations: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpus: Option<u32>,
}

impl Kdf {
    pub fn new(pbkdf: Pbkdf, salt: Vec<u8>) -> Kdf {
        let argon2 = |kind: &str, cost: Argon2Cost| Kdf {
            kind: kind.into(),
            time: Some(cost.passes),
            memory: Some(cost.memory_kib),
            cpus: Some(cost.lanes),
            ..Kdf::default()
        };
        let unsalted = match pbkdf {
            Pbkdf::Argon2id(cost) => argon2("argon2id", cost),
            Pbkdf::Argon2i(cost) => argon2("argon2i", cost),
            Pbkdf::Pbkdf2 { hash, iterations } => Kdf {
                kind: "pbkdf2".into(),
                hash: Some(hash.name().into()),
                iterations: Some(iterations),
                ..Kdf::default()
            },
        };
        Kdf { salt: Base64(salt), ..unsalted }
    }

    /// A missing cost reads as zero, which every PBKDF refuses.
    pub fn pbkdf(&self) -> Result<Pbkdf, Error> {
        let cost = Argon2Cost {
            memory_kib: self.memory.unwrap_or(0),
            passes: self.time.unwrap_or(0),
            lanes: self.cpus.unwrap_or(0),
        };
        match self.kind.as_str() {
            "argon2id" => Ok(Pbkdf::Argon2id(cost)),
            "argon2i" => Ok(Pbkdf::Argon2i(cost)),
            "pbkdf2" => Ok(Pbkdf::Pbkdf2 {
                hash: Hash::from_name(self.hash.as_deref().unwrap_or_default())?,
                iterations: self.iterations.unwrap_or(0),
            }),
            other => Err(Error::unsupported("PBKDF", other)),
        }
    }
}

/// Tells other programs where to get a passphrase. We are always given one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Token {}

#[derive(Debug, Serialize, Deserialize)]
pub struct Segment {
    #[serde(rename = "type")]
    pub kind: String,
    pub offset: Decimal,
    /// A decimal number, or [`DYNAMIC`].
    pub size: String,
    pub iv_tweak: Option<Decimal>,
    #[serde(default)]
    pub encryption: String,
    #[serde(default)]
    pub sector_size: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub integrity: Option<Integrity>,
}

/// The size of a segment that reaches to the end of the device.
pub const DYNAMIC: &str = "dynamic";

#[derive(Debug, Serialize, Deserialize)]
pub struct Integrity {
    #[serde(rename = "type")]
    pub kind: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Digest {
    #[serde(rename = "type")]
    pub kind: String,
    pub keyslots: Vec<Decimal>,
    pub segments: Vec<Decimal>,
    pub hash: String,
    pub iterations: u32,
    pub salt: Base64,
    pub digest: Base64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Config {
    pub json_size: Decimal,
    pub keyslots_size: Decimal,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requirements: Option<Requirements>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Requirements {
    #[serde(default)]
    pub mandatory: Vec<String>,
}

/// A number in a string, which is how LUKS2 keeps 64 bits safe from JSON parsers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decimal(pub u64);

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map(Decimal).map_err(de::Error::custom)
    }
}

#[derive(Debug, Default)]
pub struct Base64(pub Vec<u8>);

/// It may be a slot key.
impl Drop for Base64 {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let bytes = BASE64_STANDARD.decode(text).map_err(de::Error::custom)?;
        Ok(Base64(bytes))
    }
}

//! One copy of a LUKS2 header: a binary block, then JSON, under one checksum.
//!
//! The layout is the "Binary Header" of the LUKS2 On-Disk Format Specification. The second copy
//! directly follows the first, so its offset equals the size of either.

use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{BLOCK, Error, Hash};

/// LUKS1 has the same magic, and its version in the same place.
pub const PRIMARY_MAGIC: [u8; 6] = *b"LUKS\xba\xbe";
const SECONDARY_MAGIC: [u8; 6] = *b"SKUL\xba\xbe";

/// The sizes that a copy may have, which also bound the JSON.
pub const SIZES: [usize; 9] =
    [16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20];

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct BinaryHeader {
    magic: [u8; 6],
    pub version: U16,
    size: U64,
    pub seqid: U64,
    label: [u8; 48],
    checksum_hash: [u8; 32],
    salt: [u8; 64],
    uuid: [u8; 40],
    subsystem: [u8; 48],
    offset: U64,
    reserved: [u8; 184],
    checksum: [u8; 64],
    padding: [u8; 7 * 512],
}

const _: () = assert!(size_of::<BinaryHeader>() == BLOCK);

impl BinaryHeader {
    /// For copies of `size` bytes.
    pub fn new(size: usize, uuid: &str) -> Self {
        Self {
            version: 2.into(),
            size: (size as u64).into(),
            checksum_hash: text(Hash::Sha256.name()),
            uuid: text(uuid),
            ..Self::new_zeroed()
        }
    }

    /// Whether this has the magic of a copy that lies at `offset`.
    pub fn has_magic(&self, offset: u64) -> bool {
        self.magic == magic_at(offset)
    }

    /// The size of the whole copy, if this block is plausible at `offset`.
    pub fn copy_size(&self, offset: u64) -> Result<usize, String> {
        if self.version != 2 {
            return Err(format!("unknown version {}", self.version));
        }
        if self.offset != offset {
            return Err(format!("it belongs at offset {}", self.offset));
        }
        SIZES
            .into_iter()
            .find(|&size| self.size == size as u64 && (offset == 0 || self.size == offset))
            .ok_or_else(|| format!("impossible size {}", self.size))
    }

    /// Checks the checksum, and returns the text in `json_area`.
    pub fn verify<'a>(&self, json_area: &'a [u8]) -> Result<&'a [u8], String> {
        let hash = self.hash().map_err(|error| error.to_string())?;
        let length = hash.output_size();
        if self.compute_checksum(hash, json_area)[..length] != self.checksum[..length] {
            return Err("wrong checksum".into());
        }
        Ok(until_nul(json_area))
    }

    pub fn uuid(&self) -> String {
        until_nul(&self.uuid).escape_ascii().to_string()
    }

    fn hash(&self) -> Result<Hash, Error> {
        Hash::from_name(&String::from_utf8_lossy(until_nul(&self.checksum_hash)))
    }

    fn compute_checksum(&self, hash: Hash, json_area: &[u8]) -> [u8; 64] {
        let mut blank = self.clone();
        blank.checksum = [0; 64];
        hash.digest(&[blank.as_bytes(), json_area])
    }

    /// The whole copy that lies at `offset`. This block must be new, or plausible.
    pub fn encode(
        &self,
        offset: u64,
        seqid: u64,
        json: &[u8],
        mut random: impl FnMut(&mut [u8]),
    ) -> Result<Vec<u8>, Error> {
        let mut copy = vec![0; self.size.get().try_into().expect("one of the sizes")];
        let (block, json_area) = copy.split_at_mut(BLOCK);
        if json.len() >= json_area.len() {
            return Err(Error::NoRoom("JSON area"));
        }
        json_area[..json.len()].copy_from_slice(json);

        let (magic, offset, seqid) = (magic_at(offset), offset.into(), seqid.into());
        let mut header = Self { magic, offset, seqid, ..self.clone() };
        random(&mut header.salt);
        header.checksum = header.compute_checksum(self.hash()?, json_area);
        block.copy_from_slice(header.as_bytes());
        Ok(copy)
    }
}

fn magic_at(offset: u64) -> [u8; 6] {
    match offset {
        0 => PRIMARY_MAGIC,
        _ => SECONDARY_MAGIC,
    }
}

/// A field that holds `short`.
pub fn text<const N: usize>(short: &str) -> [u8; N] {
    let mut field = [0; N];
    field[..short.len()].copy_from_slice(short.as_bytes());
    field
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

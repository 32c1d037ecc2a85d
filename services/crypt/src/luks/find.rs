//! Finds the copies of a header and chooses between them.
//!
//! "No header" invites the caller to make one, so it is the answer only when every place where a
//! copy could lie was read and has no magic.

use zerocopy::{FromZeros, IntoBytes};

use super::binary::{BinaryHeader, SIZES};
use super::error::shorten;
use super::{BLOCK, Error, Header};

/// Why there is no valid copy in some place.
enum Fault {
    Absent,
    Damaged(String),
    /// The place could not be read, or holds LUKS1.
    Failed(Error),
}

/// Returns the newest valid copy of the header, or `None` if the device holds no LUKS magic.
///
/// `read` fills a buffer from an offset. A copy that cannot be read counts as invalid.
pub async fn find(
    read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    device_size: u64,
) -> Result<Option<Header>, Error> {
    let primary = match load(&read, device_size, 0).await {
        Ok(first) => {
            // A valid first copy says where its twin is. Any other is left from an older format.
            return Ok(Some(match load(&read, device_size, first.size).await {
                Ok(second) if second.seqid > first.seqid => second,
                _ => first,
            }));
        }
        Err(Fault::Failed(Error::Luks1)) => return Err(Error::Luks1),
        Err(fault) => fault,
    };

    // Nearest first: a header overwrites the older copies before its own, not those beyond.
    let mut secondary = Fault::Absent;
    for offset in SIZES {
        match load(&read, device_size, offset as u64).await {
            Ok(second) => return Ok(Some(second)),
            Err(fault) if matches!(secondary, Fault::Absent) => secondary = fault,
            Err(_) => {}
        }
    }

    let missing = || "no LUKS magic".to_owned();
    let (primary, secondary) = match (primary, secondary) {
        (Fault::Absent, Fault::Absent) => return Ok(None),
        (Fault::Failed(error), _) | (_, Fault::Failed(error)) => return Err(error),
        (Fault::Damaged(first), Fault::Damaged(second)) => (first, second),
        (Fault::Damaged(first), Fault::Absent) => (first, missing()),
        (Fault::Absent, Fault::Damaged(second)) => (missing(), second),
    };
    Err(Error::Damaged { primary, secondary })
}

async fn load(
    read: &impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    device_size: u64,
    offset: u64,
) -> Result<Header, Fault> {
    let json_offset = offset + BLOCK as u64;
    if json_offset > device_size {
        return Err(Fault::Absent);
    }
    let mut binary = BinaryHeader::new_zeroed();
    let block = binary.as_mut_bytes();
    read_at(read, offset, block).await.map_err(Fault::Failed)?;
    if !binary.has_magic(offset) {
        return Err(Fault::Absent);
    }
    if offset == 0 && binary.version == 1 {
        return Err(Fault::Failed(Error::Luks1));
    }

    let size = binary.copy_size(offset).map_err(Fault::Damaged)?;
    if offset + size as u64 > device_size {
        return Err(Fault::Damaged("the device ends inside it".into()));
    }
    let mut json_area = vec![0; size - BLOCK];
    read_at(read, json_offset, &mut json_area).await.map_err(Fault::Failed)?;
    let json = binary.verify(&json_area).map_err(Fault::Damaged)?;
    let metadata = serde_json::from_slice(json)
        .map_err(|error| Fault::Damaged(format!("bad JSON: {}", shorten(&error.to_string()))))?;
    Ok(Header {
        size: size as u64,
        seqid: binary.seqid.get(),
        uuid: binary.uuid(),
        device_size,
        metadata,
    })
}

pub(super) async fn read_at(
    read: &impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    offset: u64,
    buffer: &mut [u8],
) -> Result<(), Error> {
    let length = buffer.len();
    read(offset, buffer).await.map_err(|cause| Error::Read { offset, length, cause })
}

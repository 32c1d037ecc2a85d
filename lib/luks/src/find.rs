//! Finds the copies of a header and chooses between them.
//!
//! "No header" invites the caller to make one, so it is the answer only when every place where a
//! copy could lie was read and has no magic.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::binary::{BinaryHeader, SIZES};
use super::error::shorten;
use super::header::Stored;
use super::{BLOCK, Error, Header, luks1, luks2};

/// Why there is no valid copy in some place.
enum Fault {
    Absent,
    Damaged(String),
    /// The place could not be read.
    Failed(Error),
    /// What is there rules LUKS2 out.
    Luks1(Result<Box<luks1::Header>, Error>),
}

/// Returns the newest valid copy of the header, or `None` if the device holds no LUKS magic.
///
/// `read` fills a buffer from an offset. A copy that cannot be read counts as invalid.
pub async fn find(
    read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    device_size: u64,
) -> Result<Option<Header>, Error> {
    let found = |stored| Some(Header { device_size, stored });
    let luks2 = |copy| found(Stored::Luks2(Box::new(copy)));
    let primary = match load(&read, device_size, 0).await {
        Ok(first) => {
            // A valid first copy says where its twin is. Any other is left from an older format.
            return Ok(luks2(match load(&read, device_size, first.size).await {
                Ok(second) if second.binary.seqid > first.binary.seqid => second,
                Ok(second) if second.binary.seqid == first.binary.seqid => {
                    luks2::Header { has_twin: true, ..first }
                }
                Err(Fault::Failed(error)) => luks2::Header { unread: Some(error), ..first },
                _ => first,
            }));
        }
        Err(Fault::Luks1(header)) => return Ok(found(Stored::Luks1(header?))),
        Err(fault) => fault,
    };

    // Nearest first: a header overwrites the older copies before its own, not those beyond.
    let mut secondary = Fault::Absent;
    for offset in SIZES {
        match load(&read, device_size, offset as u64).await {
            Ok(second) => {
                let unread = if let Fault::Failed(error) = primary { Some(error) } else { None };
                return Ok(luks2(luks2::Header { unread, ..second }));
            }
            Err(fault) if matches!(secondary, Fault::Absent) => secondary = fault,
            Err(_) => {}
        }
    }

    let why = |fault| match fault {
        Fault::Failed(error) => Err(error),
        Fault::Damaged(why) => Ok(why),
        Fault::Absent | Fault::Luks1(_) => Ok("no LUKS magic".to_owned()),
    };
    match (primary, secondary) {
        (Fault::Absent, Fault::Absent) => Ok(None),
        (first, second) => Err(Error::Damaged { primary: why(first)?, secondary: why(second)? }),
    }
}

async fn load(
    read: &impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    device_size: u64,
    offset: u64,
) -> Result<luks2::Header, Fault> {
    let json_offset = offset + BLOCK as u64;
    if json_offset > device_size {
        return Err(Fault::Absent);
    }
    let mut binary = BinaryHeader::new_zeroed();
    let block = binary.as_mut_bytes();
    read_at(read, offset, block).await.map_err(Fault::Failed)?;
    if offset == 0 && block.starts_with(&luks1::REENCRYPTING_MAGIC) {
        return Err(Fault::Luks1(Err(Error::Reencrypting)));
    }
    if !binary.has_magic(offset) {
        return Err(Fault::Absent);
    }
    if offset == 0 && binary.version == 1 {
        let (header, _) = luks1::Header::read_from_prefix(binary.as_bytes()).expect("a block");
        return Err(Fault::Luks1(Ok(Box::new(header))));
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
    Ok(luks2::Header {
        offset,
        size: size as u64,
        unread: None,
        has_twin: false,
        json: json.to_vec(),
        binary,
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

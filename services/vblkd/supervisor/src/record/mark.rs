//! Tells a node's file from another one in its place, although it may have no header.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// This much of each end of a raw disk holds its partition table and its first superblock.
const SAMPLE_BYTES: u64 = 2 << 20;
/// Both copies of a header of vblk's own, or the start of a LUKS header.
const HEADER_BYTES: u64 = 8 << 10;
/// The [`Mark::sample`] of nothing but zeros.
const ZEROS: u32 = 0;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Mark {
    /// A file's inode and time of birth, or a device's serial number. A copy has another.
    object: String,
    size: u64,
    /// A checksum of a part of the content, which a copy shares. There is none while a stack may
    /// be writing, or if that part cannot be read.
    sample: Option<u32>,
}

/// How a file differs from the one that was there before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Blank,
    CutShort { from: u64 },
    Replaced,
}

impl Mark {
    /// A mark that stays true while the file is written to.
    pub fn of(mut file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let object = if metadata.file_type().is_block_device() {
            device_label(&metadata)
        } else {
            let birth = vblk_os::file::birth(&metadata);
            format!("inode {} of {}", metadata.ino(), birth.unwrap_or_default().as_nanos())
        };
        Ok(Self { object, size: file.seek(SeekFrom::End(0))?, sample: None })
    }

    /// A mark with a sample, for a file that nothing writes to.
    pub fn at_rest(file: &File, has_header: bool) -> io::Result<Self> {
        let mark = Self::of(file)?;
        let len = mark.size.min(if has_header { HEADER_BYTES } else { SAMPLE_BYTES });
        let mut bytes = vec![0; 2 * usize::try_from(len).map_err(io::Error::other)?];
        let (head, tail) = bytes.split_at_mut(usize::try_from(len).map_err(io::Error::other)?);
        let read = file.read_exact_at(head, 0).and_then(|()| match has_header {
            true => Ok(()),
            false => file.read_exact_at(tail, mark.size - len),
        });
        let is_zeros = bytes == vec![0; bytes.len()];
        let sum = if is_zeros { ZEROS } else { crc32fast::hash(&bytes).max(ZEROS + 1) };
        Ok(Self { sample: read.ok().map(|()| sum), ..mark })
    }

    /// Compares the file that was `found` with this one. Where there is a header, the function
    /// that reads it knows better what is whole and what is the same.
    pub fn change_to(&self, found: &Self, has_header: bool) -> Option<Change> {
        let is_same_object = self.object == found.object;
        let is_same_content = self.sample.is_some() && self.sample == found.sample;
        // The guest may have erased its own disk, unless a clean stop saw data on it.
        let may_have_been_erased = is_same_object && (has_header || self.sample.is_none());
        if found.sample == Some(ZEROS) && !is_same_content && !may_have_been_erased {
            Some(Change::Blank)
        } else if has_header {
            None
        } else if found.size < self.size {
            Some(Change::CutShort { from: self.size })
        } else {
            (!is_same_object && !is_same_content).then_some(Change::Replaced)
        }
    }
}

/// What Linux calls a block device, whichever number it has in this boot. It is empty for a device
/// that has no such name.
fn device_label(device: &Metadata) -> String {
    const NAMES: [&str; 7] = [
        "dm/uuid",
        "md/uuid",
        "wwid",
        "device/wwid",
        "serial",
        "device/serial",
        "loop/backing_file",
    ];
    // The layout of glibc's `dev_t`.
    let number = device.rdev();
    let major = (number >> 8 & 0xfff) | (number >> 32 & 0xffff_f000);
    let minor = (number & 0xff) | (number >> 12 & 0xffff_ff00);
    let folder = Path::new("/sys/dev/block").join(format!("{major}:{minor}"));
    let read =
        |name: &str| fs::read_to_string(folder.join(name)).ok().map(|it| it.trim().to_owned());
    match read("start") {
        Some(start) => {
            let drive = NAMES.iter().find_map(|name| read(&format!("../{name}")));
            format!("{} from sector {start}", drive.unwrap_or_default())
        }
        None => NAMES.into_iter().find_map(read).unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_or_edit_in_place_is_the_same_disk_and_all_else_is_not() {
        let mark = |object: &str, size, sample| Mark { object: object.into(), size, sample };
        let (stopped, crashed) = (mark("a", 9, Some(7)), mark("a", 9, None));
        for (known, found, raw, with_header) in [
            (&stopped, mark("a", 9, Some(8)), None, None),
            (&stopped, mark("copy", 9, Some(7)), None, None),
            (&stopped, mark("b", 9, Some(8)), Some(Change::Replaced), None),
            (&stopped, mark("b", 9, None), Some(Change::Replaced), None),
            (&stopped, mark("a", 9, Some(ZEROS)), Some(Change::Blank), None),
            (&stopped, mark("b", 9, Some(ZEROS)), Some(Change::Blank), Some(Change::Blank)),
            (&stopped, mark("a", 8, Some(7)), Some(Change::CutShort { from: 9 }), None),
            (&crashed, mark("a", 9, Some(ZEROS)), None, None),
            (&crashed, mark("b", 9, Some(7)), Some(Change::Replaced), None),
            (&mark("a", 9, Some(ZEROS)), mark("copy", 9, Some(ZEROS)), None, None),
        ] {
            let changes = [false, true].map(|has_header| known.change_to(&found, has_header));
            assert_eq!(changes, [raw, with_header], "{known:?} and {found:?}");
        }
    }
}

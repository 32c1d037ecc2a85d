//! Takes the [`Mark`] of a file, by which the record tells it from another one in its place.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;

use vblk_supervisor_core::Mark;

/// This much of each end of a raw disk holds its partition table and its first superblock.
const SAMPLE_BYTES: u64 = 2 << 20;
/// Both copies of a header of vblk's own, or the start of a LUKS header.
const HEADER_BYTES: u64 = 8 << 10;

/// A mark that stays true while the file is written to.
pub fn of(mut file: &File) -> io::Result<Mark> {
    let metadata = file.metadata()?;
    let object = if metadata.file_type().is_block_device() {
        device_label(&metadata)
    } else {
        let birth = vblk_os::file::birth(&metadata);
        format!("inode {} of {}", metadata.ino(), birth.unwrap_or_default().as_nanos())
    };
    Ok(Mark { object, size: file.seek(SeekFrom::End(0))?, sample: None })
}

/// A mark with a sample, for a file that nothing writes to.
pub fn at_rest(file: &File, has_header: bool) -> io::Result<Mark> {
    let mark = of(file)?;
    let len = mark.size.min(if has_header { HEADER_BYTES } else { SAMPLE_BYTES });
    let mut bytes = vec![0; 2 * usize::try_from(len).map_err(io::Error::other)?];
    let (head, tail) = bytes.split_at_mut(usize::try_from(len).map_err(io::Error::other)?);
    let read = file.read_exact_at(head, 0).and_then(|()| match has_header {
        true => Ok(()),
        false => file.read_exact_at(tail, mark.size - len),
    });
    let is_zeros = bytes == vec![0; bytes.len()];
    let sum = if is_zeros { Mark::ZEROS } else { crc32fast::hash(&bytes).max(Mark::ZEROS + 1) };
    Ok(Mark { sample: read.ok().map(|()| sum), ..mark })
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

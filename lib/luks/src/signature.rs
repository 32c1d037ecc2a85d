//! Recognises what else a device may hold.
//!
//! Partitioning a LUKS2 disk, or making a file system on it, often destroys only one copy of the
//! header. The other then looks like the remedy for a damaged disk. cryptsetup asks libblkid before
//! it believes a lone copy; this knows the common signatures among libblkid's.

use super::find::read_at;
use super::{BLOCK, Error};

/// All of the signatures lie below this.
const END: usize = 132 << 10;

/// Each has at least four bytes, so that a key slot's random bytes are not taken for one.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (512, b"EFI PART", "a GPT partition table"),
    (4096, b"EFI PART", "a GPT partition table"),
    (0, b"XFSB", "an XFS file system"),
    (0x1_0040, b"_BHRfS_M", "a btrfs file system"),
    (3, b"NTFS    ", "an NTFS file system"),
    (3, b"EXFAT   ", "an exFAT file system"),
    (54, b"FAT1", "a FAT file system"),
    (82, b"FAT32", "a FAT file system"),
    (1024, b"\x10\x20\xf5\xf2", "an F2FS file system"),
    (1024, b"\xe2\xe1\xf5\xe0", "an EROFS file system"),
    (1024, b"H+\x00\x04", "an HFS+ file system"),
    (32, b"NXSB", "an APFS container"),
    (0, b"hsqs", "a SquashFS file system"),
    (0, b"RedoxFS\0", "a RedoxFS file system"),
    (0x8000, b"JFS1", "a JFS file system"),
    (0x8001, b"CD001", "an ISO 9660 file system"),
    (0x8001, b"BEA01", "a UDF file system"),
    (0x1_0034, b"ReIsEr", "a ReiserFS file system"),
    (0x1_0000, b"\x01\x16\x19\x70", "a GFS2 file system"),
    (8192, b"OCFSV2", "an OCFS2 file system"),
    (128 << 10, b"\x0c\xb1\xba\x00\x00\x00\x00\x00", "a member of a ZFS pool"),
    (4086, b"SWAPSPACE2", "swap space"),
    (0xfff6, b"SWAPSPACE2", "swap space"),
    (0, b"LABELONE", "an LVM physical volume"),
    (512, b"LABELONE", "an LVM physical volume"),
    (0, b"\xfc\x4e\x2b\xa9", "a member of an MD array"),
    (4096, b"\xfc\x4e\x2b\xa9", "a member of an MD array"),
    (4120, b"\xc6\x85\x73\xf6", "a bcache or bcachefs device"),
    (0, b"bluestore block device", "a Ceph OSD"),
    (3, b"-FVE-FS-", "a BitLocker volume"),
    (0, b"QFI\xfb", "a qcow2 image"),
    (0, b"vblkpool", "a thin pool"),
    (0, b"vblkmirr", "a leg of a mirror"),
    (0, b"vblkstrp", "a member of a stripe"),
];

/// Names what the start of the device holds besides LUKS, if it is anything known. A block that
/// cannot be read counts as empty: it may be the very damage that the other copy is there for.
pub async fn foreign_signature(
    read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    device_size: u64,
) -> Option<&'static str> {
    let mut start = vec![0; END];
    let offsets = (0..).step_by(BLOCK).take_while(|offset| offset + BLOCK as u64 <= device_size);
    for (block, offset) in start.chunks_mut(BLOCK).zip(offsets) {
        read_at(&read, offset, block).await.unwrap_or_else(|_: Error| block.fill(0));
    }
    let has = |offset: usize, magic: &[u8]| start[offset..].starts_with(magic);
    // These two have a magic of two bytes, so more must fit: the block size, and the boot flags.
    let is_ext = has(1080, b"\x53\xef") && start[1048] <= 6 && has(1049, &[0; 3]);
    let is_mbr = has(510, b"\x55\xaa") && (0..4).all(|it| start[446 + 16 * it] & 0x7f == 0);
    let listed = SIGNATURES.iter().find(|(offset, magic, _)| has(*offset, magic));
    listed
        .map(|(.., name)| *name)
        .or(is_ext.then_some("an ext2, ext3 or ext4 file system"))
        .or(is_mbr.then_some("a partition table"))
}

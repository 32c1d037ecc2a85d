//! What tests know of the layout of a mirror's leg.

use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::MIB;

/// The offsets in a header, as `docs/formats.md` gives them.
const CHECKSUM: usize = 8;
const FEATURES: usize = 14;
const SIZE: usize = 96;
const SUMS: usize = 4080;

/// How long the legs of a new mirror of this size are.
pub fn leg_size(size: usize) -> usize {
    MIB + size + (size / 4096).div_ceil(1000) * 4096
}

/// The part of a leg that is the mirror's data.
pub fn data_on(leg: &[u8]) -> &[u8] {
    &leg[MIB..][..usize::from_le_bytes(leg[SIZE..][..8].try_into().unwrap())]
}

/// Makes the first 8 KiB of a leg those of the first format, which has no checksums. The data then
/// has `size` bytes.
pub fn strip_sums(headers: &mut [u8], size: u64) {
    for header in headers.chunks_mut(4096).filter(|it| it.starts_with(b"vblkmirr")) {
        header[FEATURES..][..2].fill(0);
        header[SIZE..][..8].copy_from_slice(&size.to_le_bytes());
        header[SUMS..].fill(0);
        header[CHECKSUM..][..4].fill(0);
        let checksum = crc32fast::hash(header);
        header[CHECKSUM..][..4].copy_from_slice(&checksum.to_le_bytes());
    }
}

/// Does that to a leg's file, whose stack is down. The data then reaches to its end.
pub fn strip_sums_from(leg: &Path) {
    let file = std::fs::File::options().read(true).write(true).open(leg).unwrap();
    let mut headers = [0; 8192];
    file.read_exact_at(&mut headers, 0).unwrap();
    strip_sums(&mut headers, file.metadata().unwrap().len() / 4096 * 4096 - (1 << 20));
    file.write_all_at(&headers, 0).unwrap();
}

//! The headers of mirrors that have crypt or a slice between them and this disk.
//!
//! Such a header is not in the first sector, and may be ciphertext. But a host that takes the
//! mirror over must change it. So a new connection is used only if each is as this stack left it.

use vblk_os::Slice;
use vblk_ring::Op;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::keep::SECTOR;
use crate::server::Command;

const MAX_HEADERS: usize = 64;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    offset: u64,
    /// The checksums of what its first sector has last held, newest first. A server that loses its
    /// cache goes back to an earlier one. All are zero until the sector has been seen.
    sums: [u32; 4],
}

/// A count, and that many [`Header`]s, in memory that outlives the process.
#[derive(Clone)]
pub struct HiddenHeaders(pub Slice);

fn place(number: usize) -> usize {
    size_of::<u64>() + number * size_of::<Header>()
}

fn sum_of(sector: &[u8; SECTOR]) -> u32 {
    crc32c::crc32c(sector).max(1)
}

impl HiddenHeaders {
    fn all(&self) -> impl Iterator<Item = (usize, Header)> {
        (0..self.0.load::<u8>(0).into()).map(|number| (place(number), self.0.load(place(number))))
    }

    pub fn add(&self, offset: u64) {
        let count = self.0.load::<u8>(0);
        if usize::from(count) < MAX_HEADERS && self.all().all(|(_, it)| it.offset != offset) {
            self.0.store(place(count.into()), &Header { offset, sums: [0; 4] });
            self.0.store(0, &(count + 1));
        }
    }

    /// Takes a write that is about to be sent, or a read that has succeeded. A read counts only as
    /// the first sight of a header: a later one may show another host's.
    #[inline]
    pub fn note(&self, command: &Command) {
        let covered = command.offset..command.offset + command.len;
        for (at, mut header) in self.all().filter(|(_, it)| covered.contains(&it.offset)) {
            let inside = usize::try_from(header.offset - command.offset).ok();
            let sum = command.data.as_ref().zip(inside).map(|(data, at)| sum_of(&data.load(at)));
            match sum {
                Some(sum) if header.sums[0] == 0 || command.op == Op::Write => {
                    header.sums.rotate_right(1);
                    header.sums[0] = sum;
                }
                None if command.op.writes() => header.sums = [0; 4],
                _ => {}
            }
            self.0.store(at, &header);
        }
    }

    /// Where the headers are that have been seen.
    pub fn offsets(&self) -> Vec<u64> {
        self.all().filter(|(_, it)| it.sums[0] != 0).map(|(_, it)| it.offset).collect()
    }

    pub fn is_ours(&self, offset: u64, sector: &[u8; SECTOR]) -> bool {
        self.all().any(|(_, it)| it.offset == offset && it.sums.contains(&sum_of(sector)))
    }
}

//! Reads GPT and MBR partition tables (UEFI 2.10, chapter 5), numbered as Linux numbers them.
//!
//! A partition is a client's fence. So one that overlaps another, or the table that describes
//! it, is not served: its client could write outside it, or move the fence.

use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MBR_SIGNATURE: u16 = 0xaa55;
const PROTECTIVE: u8 = 0xee;
const EXTENDED: [u8; 3] = [0x05, 0x0f, 0x85];
const MAX_LOGICAL: usize = 252;
const MAX_GPT_BYTES: u64 = 1 << 20;
const MAX_GPT_ENTRIES: u32 = 1024;

/// In blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Partition {
    pub number: u32,
    pub start: u64,
    pub blocks: u64,
    /// It is inside the namespace, and overlaps nothing.
    pub sound: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
pub enum Flaw {
    #[error("its partition table cannot be read")]
    Unreadable,
    #[error("both copies of its GPT are damaged")]
    Damaged,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct MbrEntry {
    boot: u8,
    first_chs: [u8; 3],
    kind: u8,
    last_chs: [u8; 3],
    start: U32,
    blocks: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct Mbr {
    code: [u8; 446],
    entries: [MbrEntry; 4],
    signature: U16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct GptHeader {
    signature: [u8; 8],
    revision: U32,
    bytes: U32,
    checksum: U32,
    reserved: U32,
    block: U64,
    other_copy: U64,
    first_usable: U64,
    last_usable: U64,
    disk: [u8; 16],
    entries: U64,
    entry_count: U32,
    entry_bytes: U32,
    entries_checksum: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct GptEntry {
    kind: [u8; 16],
    id: [u8; 16],
    first: U64,
    last: U64,
}

const _: () = assert!(size_of::<Mbr>() == 512 && size_of::<GptHeader>() == 92);

struct Scan<R> {
    read: R,
    block_bytes: usize,
    blocks: u64,
    found: Vec<Partition>,
    /// The blocks that hold the table itself, as start and length.
    table: Vec<(u64, u64)>,
}

/// Lists the partitions of a namespace; none if it has no table. `read` fills one block, or
/// returns false.
pub fn scan(
    blocks: u64,
    block_shift: u8,
    read: impl FnMut(u64, &mut [u8]) -> bool,
) -> Result<Vec<Partition>, Flaw> {
    let mut scan =
        Scan { read, block_bytes: 1 << block_shift, blocks, found: vec![], table: vec![(0, 1)] };
    match scan.mbr(0)? {
        Some(entries) if entries.iter().any(|entry| entry.kind == PROTECTIVE) => {
            scan.gpt(1).or_else(|| scan.gpt(blocks - 1)).ok_or(Flaw::Damaged)?
        }
        Some(entries) => scan.primaries(entries)?,
        None => {}
    }
    let spans: Vec<_> =
        scan.found.iter().map(|it| (it.start, it.blocks)).chain(scan.table).collect();
    for (index, it) in scan.found.iter_mut().enumerate() {
        let end = it.start.saturating_add(it.blocks);
        let overlaps = |(other, &(start, len)): (usize, &(u64, u64))| {
            other != index && start < end && it.start < start.saturating_add(len)
        };
        it.sound &= it.blocks > 0 && end <= blocks && !spans.iter().enumerate().any(overlaps);
    }
    Ok(scan.found)
}

impl<R: FnMut(u64, &mut [u8]) -> bool> Scan<R> {
    fn bytes(&mut self, start: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len.next_multiple_of(self.block_bytes)];
        for (part, index) in bytes.chunks_mut(self.block_bytes).zip(0..) {
            let block = start.checked_add(index).filter(|block| *block < self.blocks)?;
            (self.read)(block, part).then_some(())?;
        }
        Some(bytes)
    }

    fn mbr(&mut self, block: u64) -> Result<Option<[MbrEntry; 4]>, Flaw> {
        let bytes = self.bytes(block, size_of::<Mbr>()).ok_or(Flaw::Unreadable)?;
        let (mbr, _) = Mbr::read_from_prefix(&bytes).map_err(|_| Flaw::Unreadable)?;
        // The boot sector of a FAT file system has the signature too.
        let plausible = mbr.entries.iter().all(|entry| entry.boot & 0x7f == 0);
        Ok((mbr.signature == MBR_SIGNATURE && plausible).then_some(mbr.entries))
    }

    fn add(&mut self, number: u32, base: u64, entry: &MbrEntry) {
        let (start, blocks) = (base + u64::from(entry.start.get()), entry.blocks.get().into());
        self.found.push(Partition { number, start, blocks, sound: true });
    }

    fn primaries(&mut self, entries: [MbrEntry; 4]) -> Result<(), Flaw> {
        let used = || entries.iter().zip(1..).filter(|(entry, _)| entry.blocks != 0);
        for (entry, number) in used().filter(|(entry, _)| !EXTENDED.contains(&entry.kind)) {
            self.add(number, 0, entry);
        }
        let Some((extended, _)) = used().find(|(entry, _)| EXTENDED.contains(&entry.kind)) else {
            return Ok(());
        };
        let base = u64::from(extended.start.get());
        let (mut next, mut number) = (Some(base), 5);
        while let Some(block) = next.take_if(|block| *block < self.blocks)
            && !self.table.contains(&(block, 1))
            && self.table.len() <= MAX_LOGICAL
        {
            self.table.push((block, 1));
            for entry in self.mbr(block)?.iter().flatten().take(2).filter(|it| it.blocks != 0) {
                if EXTENDED.contains(&entry.kind) {
                    next = Some(base + u64::from(entry.start.get()));
                } else {
                    self.add(number, block, entry);
                    number += 1;
                }
            }
        }
        Ok(())
    }

    /// Takes the copy of the GPT whose header is in `block`, if it is whole.
    fn gpt(&mut self, block: u64) -> Option<()> {
        let mut bytes = self.bytes(block, self.block_bytes)?;
        let (mut header, _) = GptHeader::read_from_prefix(&bytes).ok()?;
        let checksum = core::mem::take(&mut header.checksum);
        header.write_to_prefix(&mut bytes).ok()?;
        let covered = bytes.get(..usize::try_from(header.bytes.get()).ok()?)?;
        let (count, each) = (header.entry_count.get(), header.entry_bytes.get());
        let len = u64::from(count) * u64::from(each);
        let whole = &header.signature == b"EFI PART"
            && covered.len() >= size_of::<GptHeader>()
            && checksum == crc32fast::hash(covered)
            && header.block == block;
        if !whole || each < 128 || count > MAX_GPT_ENTRIES || len > MAX_GPT_BYTES {
            return None;
        }
        let entries = self.bytes(header.entries.get(), len.try_into().ok()?)?;
        let table_blocks = (entries.len() / self.block_bytes) as u64;
        let entries = &entries[..len.try_into().ok()?];
        if header.entries_checksum != crc32fast::hash(entries) {
            return None;
        }
        self.table.extend([(1, 1), (self.blocks - 1, 1), (header.entries.get(), table_blocks)]);
        for (bytes, number) in entries.chunks(each.try_into().ok()?).zip(1..) {
            let (GptEntry { kind, first, last, .. }, _) = GptEntry::read_from_prefix(bytes).ok()?;
            if kind != [0; 16] {
                self.found.push(Partition {
                    number,
                    start: first.get(),
                    blocks: last.get().saturating_add(1).saturating_sub(first.get()),
                    sound: first >= header.first_usable && last <= header.last_usable,
                });
            }
        }
        Some(())
    }
}

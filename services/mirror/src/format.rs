//! What a leg holds: two copies of the header, the write-intent bitmap, the alike bitmap, and
//! from `data_offset` on the data, byte for byte. The sums follow that (`page.rs`).

use std::ops::Range;

use anyhow::ensure;
use vblk_function::store::{BLOCK_BYTES, Block, Uuid, WORDS};
use vblk_function::{Extent, MAX_LEGS};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::dispute::StoredDispute;
use crate::history::History;
use crate::page::Paging;

pub const HEADER_MAGIC: [u8; 8] = *b"vblkmirr";
pub const BITMAP_MAGIC: [u8; 8] = *b"vblkbits";
pub const ALIKE_MAGIC: [u8; 8] = *b"vblksame";
/// The `generation` of a bitmap block whose block of alike bits is valid.
pub const HAS_ALIKE: u64 = 1;
/// The feature flag of a header whose `sums_offset` is set.
pub const HAS_SUMS: u16 = 1;
pub const DATA_OFFSET: u64 = 1 << 20;
pub const REGIONS_PER_BLOCK: usize = WORDS * 64;
const BITMAP_OFFSET: u64 = 2 * BLOCK_BYTES;
const MAX_REGIONS: u64 = (DATA_OFFSET - BITMAP_OFFSET) / BLOCK_BYTES * REGIONS_PER_BLOCK as u64;

/// The body of a header block. The block's `store` names the mirror, and its `generation`
/// counts changes; 0 means that the mirror is still being made.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// The leg that this copy is on.
    pub leg: Uuid,
    pub data_offset: U64,
    pub region_size: U64,
    pub size: U64,
    /// The slot of the leg that is read, and that is right where legs differ.
    pub source: U64,
    pub count: U64,
    pub slots: [Slot; MAX_LEGS],
    /// For each slot, the last generation that was sent to its leg. Zero if that is not known.
    pub tried: [U64; MAX_LEGS],
    /// The fields from here on are zeros in the headers of the first release.
    pub tenure: Tenure,
    /// The first generation that this run of the owner's stack wrote.
    pub session: U64,
    /// In seconds since 1970.
    pub written_at: U64,
    /// 0 if the owner has stopped and given the legs up, else 1.
    pub is_open: U64,
    /// The owner's name, filled up with zeros.
    pub host: [u8; 64],
    /// Where the owner's config is, in its supervisor's words, filled up with zeros.
    pub place: [u8; 1024],
    pub history: History,
    pub dispute: StoredDispute,
    /// For each slot whose leg is catching up: it has the regions below this, except the dirty ones.
    pub filled: [U32; MAX_LEGS],
    /// Where the sums begin, which is where the data ends unless a growth was interrupted. Zero if
    /// the mirror has had no room for them.
    pub sums_offset: U64,
    /// How many bytes at the start of the data have sums.
    pub covered: U64,
}

/// Who may write the legs: see `owner.rs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tenure {
    pub owner: Uuid,
    pub epoch: U64,
    /// The epoch that the last force began.
    pub forced: U64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Slot {
    pub leg: Uuid,
    /// 1 if it has every acknowledged write, else 0.
    pub in_sync: U64,
    /// A generation that its own header is known to have reached.
    pub known: U64,
}

const _: () = assert!(size_of::<Header>() == 4032);

impl Header {
    pub fn parse(block: &Block) -> anyhow::Result<Self> {
        let header: Self = block.body();
        let (size, region) = (header.size.get(), header.region_size.get());
        let sums_offset = header.sums_offset.get();
        let has_sound_sums = match block.features.get() & HAS_SUMS {
            0 => sums_offset == 0 && header.covered == 0,
            _ => sums_offset.checked_sub(DATA_OFFSET).is_some_and(|room| {
                (size..=region.saturating_mul(MAX_REGIONS)).contains(&room)
                    && room % BLOCK_BYTES == 0
                    && header.covered <= size
                    && header.covered % BLOCK_BYTES == 0
            }),
        };
        ensure!(
            has_sound_sums
                && header.data_offset == DATA_OFFSET
                && region.is_power_of_two()
                && (BLOCK_BYTES..=1 << 40).contains(&region)
                && size % BLOCK_BYTES == 0
                && (1..=MAX_REGIONS).contains(&size.div_ceil(region))
                && header.count <= MAX_LEGS as u64
                && header.source < header.count,
            "its header makes no sense"
        );
        Ok(header)
    }

    /// How long a leg has to be.
    pub fn leg_size(&self, paging: Paging) -> u64 {
        match self.sums_offset.get() {
            0 => DATA_OFFSET + self.size.get(),
            at => at + paging.bytes_for(at - DATA_OFFSET),
        }
    }

    pub fn filled_on(&self, leg: Uuid) -> usize {
        let found = self.slots().zip(self.filled).find(|(slot, _)| slot.leg == leg);
        found.map_or(0, |(_, filled)| filled.get() as usize)
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().zip(0..self.count.get()).map(|(slot, _)| slot)
    }

    /// The highest generation that a leg can have if it has not gone on by itself, which takes
    /// two before the first write.
    pub fn limit_of(&self, leg: Uuid) -> Option<u64> {
        Some(self.tried_on(leg)?.saturating_add(1))
    }

    pub fn tried_on(&self, leg: Uuid) -> Option<u64> {
        let (slot, tried) = self.slots().zip(self.tried).find(|(slot, _)| slot.leg == leg)?;
        Some(slot.known.get().max(tried.get()))
    }

    pub fn source_leg(&self) -> Uuid {
        let source = self.slots().zip(0u64..).find(|(_, slot)| *slot == self.source.get());
        source.map(|(slot, _)| slot.leg).unwrap_or_default()
    }

    pub fn host_name(&self) -> String {
        String::from_utf8_lossy(&self.host).trim_end_matches('\0').into()
    }

    pub fn place(&self) -> String {
        String::from_utf8_lossy(&self.place).trim_end_matches('\0').into()
    }

    pub fn has_in_sync(&self, leg: Uuid) -> bool {
        self.slots().any(|slot| slot.leg == leg && slot.in_sync != 0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub size: u64,
    pub region_size: u64,
}

impl Layout {
    /// About a thousand regions: the first write to a clean one costs a flush, and a crash
    /// costs a copy of each dirty one.
    pub fn new(size: u64, region_size: Option<u64>) -> Self {
        let usual = (size / 1024).next_power_of_two().clamp(1 << 20, 64 << 20);
        let least = size.div_ceil(MAX_REGIONS).next_power_of_two();
        Self { size, region_size: region_size.unwrap_or(usual).max(least) }
    }

    pub fn largest_size(&self) -> u64 {
        self.region_size * MAX_REGIONS
    }

    pub fn grown_to(self, size: u64) -> Self {
        Self { size: size.max(self.size), ..self }
    }

    pub fn all(&self) -> Extent {
        Extent { export: 0, offset: 0, len: self.size }
    }

    pub fn regions(&self) -> usize {
        self.regions_of(self.all()).end
    }

    #[expect(clippy::cast_possible_truncation, reason = "at most MAX_REGIONS")]
    pub fn regions_of(&self, extent: Extent) -> Range<usize> {
        (extent.offset / self.region_size) as usize
            ..extent.end().div_ceil(self.region_size) as usize
    }

    pub fn extent_of(&self, regions: Range<usize>) -> Extent {
        let offset = regions.start as u64 * self.region_size;
        Extent {
            export: 0,
            offset,
            len: self.size.min(regions.end as u64 * self.region_size) - offset,
        }
    }

    pub fn bitmap_blocks(&self) -> Range<usize> {
        0..self.regions().div_ceil(REGIONS_PER_BLOCK)
    }

    /// Alike bits fill the bitmap's space from its end. The very largest mirrors have none.
    pub fn alike_offset(&self, block: usize) -> Option<u64> {
        let fits = bitmap_offset(2 * self.bitmap_blocks().end) <= DATA_OFFSET;
        fits.then(|| DATA_OFFSET - (block as u64 + 1) * BLOCK_BYTES)
    }

    pub fn regions_in_block(&self, block: usize) -> Range<usize> {
        block * REGIONS_PER_BLOCK..self.regions().min((block + 1) * REGIONS_PER_BLOCK)
    }
}

pub fn bitmap_offset(block: usize) -> u64 {
    BITMAP_OFFSET + block as u64 * BLOCK_BYTES
}

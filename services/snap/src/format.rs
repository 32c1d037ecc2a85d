//! What a pool holds: two copies of the header, the log, and then clusters.
//!
//! Clusters come in groups of 504. The first 32 KiB of a group are the homes of the space map's
//! blocks. Any other cluster is free, holds data, or holds one node of a tree in its first block.

use anyhow::ensure;
use vblk_function::store::{BLOCK_BYTES, Block, WORDS};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const HEADER_MAGIC: [u8; 8] = *b"vblkpool";
pub const LOG_MAGIC: [u8; 8] = *b"vblkplog";
pub const NODE_MAGIC: [u8; 8] = *b"vblknode";
pub const SPACE_MAGIC: [u8; 8] = *b"vblkspac";

/// A header's feature: something has been deleted, so volumes and records may be of those kinds.
pub const HAS_DELETED: u16 = 1;
/// Another: writable volumes may share clusters, so a count of one is not enough to write in place.
pub const HAS_CLONES: u16 = 2;
pub const FEATURES: u16 = HAS_DELETED | HAS_CLONES;

/// Entries in a node, and clusters in a group.
pub const FANOUT: u64 = WORDS as u64;
pub const SPACE_LEVELS: u32 = 4;
pub const MAX_DEPTH: u32 = 5;
pub const MAX_VOLUMES: usize = 65_536;
pub const MAX_VOLUME_SIZE: u64 = 1 << 50;
pub const RECORDS_PER_BLOCK: usize = 41;
pub const VOLUMES_PER_LEAF: usize = 28;
/// With these, a header still fits one sector.
pub const LISTED_SPARES: usize = 48;
const MAX_LOG_BLOCKS: u64 = 1024;
const ADDRESS_BITS: u32 = 40;

/// The body of a header block, whose `generation` counts checkpoints.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub cluster_size: U64,
    pub log_blocks: U64,
    pub clusters: U64,
    /// The entry of the space map's top block.
    pub space: U64,
    /// The tree whose leaves hold the volumes.
    pub directory: U64,
    pub directory_depth: U32,
    pub volumes: U32,
    /// Not zero if both homes of every block of counts have been written. Earlier releases ignore
    /// this and what follows, and write zeros here.
    pub has_filled_homes: U64,
    /// Free clusters whose first block has space below, or zeros. Only a hint.
    pub spares: [U64; LISTED_SPARES],
}

/// Where a block of metadata is, in blocks, under 24 bits of the generation that wrote it. So
/// an older block in that place is never believed. Zero points nowhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pointer(pub u64);

impl Pointer {
    pub fn new(stamp: u64, address: u64) -> Self {
        Self(stamp << ADDRESS_BITS | address)
    }

    pub fn stamp_of(generation: u64) -> u64 {
        generation % (u64::MAX >> ADDRESS_BITS) + 1
    }

    pub fn stamp(self) -> u64 {
        self.0 >> ADDRESS_BITS
    }

    pub fn address(self) -> u64 {
        self.0 & ((1 << ADDRESS_BITS) - 1)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }
}

/// Padded with zeros.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Name([u8; 64]);

impl Name {
    pub fn new(text: &str) -> anyhow::Result<Self> {
        let mut name = Self::new_zeroed();
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        ensure!(
            (1..=name.0.len()).contains(&text.len()) && text.bytes().all(allowed),
            "{text:?} is not a name: use 1 to 64 letters, digits, _ and -"
        );
        name.0[..text.len()].copy_from_slice(text.as_bytes());
        Ok(name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).trim_end_matches('\0').to_owned()
    }
}

/// A volume or snapshot in the directory. Its position there is its number.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Volume {
    pub name: Name,
    pub kind: U32,
    /// For a snapshot, the volume that it is of.
    pub origin: U32,
    pub size: U64,
    /// Its map, whose leaves hold a cluster number, or 0, for each cluster of the volume.
    pub root: U64,
    pub depth: U64,
    /// How many clusters it maps.
    pub mapped: U64,
    /// Seconds since 1970, for a snapshot.
    pub created: U64,
    /// For a deleted one, the index below which its references have been dropped.
    pub reclaimed: U64,
    /// Higher in a snapshot that was taken later. Equals go by their position.
    pub serial: U64,
    /// One more than the offset of a LUKS header whose passphrases vblk has changed, or zero.
    pub luks_header: U64,
    pub reserved: U64,
}

impl Volume {
    /// A place in the directory that can be used again.
    pub const VACANT: u32 = 0;
    pub const WRITABLE: u32 = 1;
    pub const SNAPSHOT: u32 = 2;
    /// It has no name any more, but still refers to clusters.
    pub const DELETED: u32 = 3;
}

/// One change, in the log.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    pub kind: U32,
    pub volume: U32,
    /// The first cluster of the volume that it concerns; for a snapshot, the new number.
    pub index: U64,
    /// The cluster that is mapped, how many are unmapped, or when the snapshot was taken.
    pub value: U64,
    pub reserved: U64,
    pub name: Name,
}

impl Record {
    pub const MAP: u32 = 1;
    /// Stays within one leaf.
    pub const UNMAP: u32 = 2;
    pub const SNAPSHOT: u32 = 3;
    /// One step of freeing what a deleted volume holds.
    pub const RECLAIM: u32 = 4;

    pub fn new(kind: u32, volume: u32, index: u64, value: u64) -> Self {
        Self {
            kind: kind.into(),
            volume: volume.into(),
            index: index.into(),
            value: value.into(),
            ..Self::new_zeroed()
        }
    }
}

/// The body of a log block. Its `generation` is that of the header that it follows, and its
/// `address` its position in the log.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LogBlock {
    /// The boot of the machine that wrote it.
    pub boot: U128,
    /// How many blocks from the start of the log map only data that is durable.
    pub committed: U32,
    pub count: U32,
    pub records: [Record; RECORDS_PER_BLOCK],
}

const _: () = assert!(size_of::<Header>() == 440 && size_of::<Record>() == 96);
const _: () = assert!(size_of::<Volume>() * VOLUMES_PER_LEAF == WORDS * 8);
const _: () = assert!(size_of::<LogBlock>() <= WORDS * 8);

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub cluster_size: u64,
    pub log_blocks: u64,
    pub clusters: u64,
}

impl Layout {
    /// A pool that fills `size` bytes.
    pub fn new(cluster_size: u64, log_blocks: Option<u64>, size: u64) -> anyhow::Result<Self> {
        let log_blocks = log_blocks.unwrap_or((size / 128 / BLOCK_BYTES).clamp(32, MAX_LOG_BLOCKS));
        ensure!(
            cluster_size.is_power_of_two()
                && (BLOCK_BYTES..=16 << 20).contains(&cluster_size)
                && (1..=MAX_LOG_BLOCKS).contains(&log_blocks),
            "its header makes no sense"
        );
        let layout = Self { cluster_size, log_blocks, clusters: 0 };
        let room = size.min(BLOCK_BYTES << ADDRESS_BITS).saturating_sub(layout.offset(0));
        Ok(Self { clusters: (room / cluster_size).min(FANOUT.pow(SPACE_LEVELS)), ..layout })
    }

    /// The layout that a header describes, grown to fill `size` bytes.
    pub fn parse(block: &Block, size: u64) -> anyhow::Result<(Self, Header)> {
        let header: Header = block.body();
        let layout = Self::new(header.cluster_size.get(), Some(header.log_blocks.get()), size)?;
        ensure!(
            layout.clusters >= header.clusters.get(),
            "it is shorter than the pool that it held"
        );
        ensure!(
            header.volumes.get() as usize <= MAX_VOLUMES
                && (1..=MAX_DEPTH).contains(&header.directory_depth.get()),
            "its header makes no sense"
        );
        Ok((layout, header))
    }

    pub fn log_offset(&self, position: u64) -> u64 {
        (2 + position) * BLOCK_BYTES
    }

    /// Where a cluster starts. It must be below `clusters`.
    pub fn offset(&self, cluster: u64) -> u64 {
        self.log_offset(self.log_blocks).next_multiple_of(self.cluster_size)
            + cluster * self.cluster_size
    }

    pub fn cluster_at(&self, pointer: Pointer) -> u64 {
        (pointer.address() * BLOCK_BYTES).saturating_sub(self.offset(0)) / self.cluster_size
    }

    /// How many clusters at the start of each group belong to the space map.
    pub fn head(&self) -> u64 {
        (u64::from(2 * SPACE_LEVELS) * BLOCK_BYTES).div_ceil(self.cluster_size)
    }

    /// Where nodes go while there is room: in the last 64th of the pool. Their counts then share
    /// a few blocks, which is all that copying a node above the leaves has to read and change.
    pub fn first_for_nodes(&self) -> u64 {
        (self.clusters - self.clusters / 64).saturating_sub(1) / FANOUT * FANOUT
    }

    pub fn is_usable(&self, cluster: u64) -> bool {
        cluster < self.clusters && cluster % FANOUT >= self.head()
    }

    /// How many of the clusters below `end` can be allocated.
    pub fn usable_below(&self, end: u64) -> u64 {
        let end = end.min(self.clusters);
        end / FANOUT * (FANOUT - self.head()) + (end % FANOUT).saturating_sub(self.head())
    }
}

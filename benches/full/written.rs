//! Writes the metadata of a full volume straight into a pool, as docs/formats.md describes it and
//! where snap would put it. Mapping 10 TiB a cluster at a time would take a quarter of an hour.

use std::fs::File;
use std::os::unix::fs::FileExt;

use vblk_function::store::{BLOCK_BYTES, Block, WORDS};
use zerocopy::{FromZeros, IntoBytes};

const FANOUT: u64 = WORDS as u64;
const ADDRESS_BITS: u32 = 40;
const CLUSTER: u64 = 64 << 10;

struct Pool<'a> {
    file: &'a File,
    header: Block,
    /// The block at which cluster 0 is.
    base: u64,
    /// Data takes the clusters below this, and nodes those in the range.
    data: u64,
    nodes: std::ops::Range<u64>,
}

/// The first cluster of each group is the space map's.
fn take(next: &mut u64) -> u64 {
    *next += 1 + u64::from(next.is_multiple_of(FANOUT));
    *next - 1
}

impl Pool<'_> {
    fn address(&self, cluster: u64) -> u64 {
        self.base + cluster * (CLUSTER / BLOCK_BYTES)
    }

    /// Returns the stamp that a pointer to the block has.
    fn write(&self, magic: &[u8; 8], address: u64, words: &[u64]) -> u64 {
        let mut block = Block::new(*magic, self.header.store);
        (block.address, block.generation) = (address.into(), self.header.generation);
        block.words.iter_mut().zip(words).for_each(|(slot, word)| slot.set(*word));
        self.file.write_all_at(block.sealed(), address * BLOCK_BYTES).unwrap();
        (self.header.generation.get() + 1) << ADDRESS_BITS
    }

    fn node(&mut self, words: &[u64]) -> u64 {
        let cluster = take(&mut self.nodes.end);
        self.write(b"vblknode", self.address(cluster), words) | self.address(cluster)
    }

    /// A map of this depth for `count` clusters.
    fn map(&mut self, depth: u32, count: u64) -> u64 {
        let Some(level) = depth.checked_sub(1) else { return take(&mut self.data) };
        let span = FANOUT.pow(level);
        let parts = (0..count.div_ceil(span)).map(|part| span.min(count - part * span));
        let words: Vec<_> = parts.map(|count| self.map(level, count)).collect();
        self.node(&words)
    }

    /// The word that stands for the clusters from `first` on, `depth` levels above their counts.
    fn counts(&self, depth: u32, first: u64) -> u64 {
        let Some(level) = depth.checked_sub(1) else {
            return (!first.is_multiple_of(FANOUT)).into();
        };
        let span = FANOUT.pow(level);
        let is_used =
            |at: u64| at < self.data || (at < self.nodes.end && at + span > self.nodes.start);
        let starts = (0..FANOUT).map(|part| first + part * span);
        let words: Vec<_> =
            starts.map(|at| if is_used(at) { self.counts(level, at) } else { 0 }).collect();
        let used: u64 = words.iter().map(|word| word % (1 << ADDRESS_BITS)).sum();
        self.write(b"vblkspac", self.address(first) + u64::from(2 * level), &words) | used
    }
}

/// The pool is new, has clusters of 64 KiB and one volume, and was stopped cleanly.
pub fn fill(file: &File) {
    let read = |address: u64| {
        let mut block = Block::new_zeroed();
        file.read_exact_at(block.as_mut_bytes(), address * BLOCK_BYTES).unwrap();
        block
    };
    let header = read(0);
    let [_, log_blocks, clusters, _, directory] = header.body::<[u64; 5]>();
    let mut volume = read(directory % (1 << ADDRESS_BITS)).body::<[u64; 18]>();
    let base = (2 + log_blocks).next_multiple_of(CLUSTER / BLOCK_BYTES);
    let nodes = (clusters - clusters / 64) / FANOUT * FANOUT;
    let mut pool = Pool { file, header, base, data: 0, nodes: nodes..nodes };

    let [.., size, root, depth, mapped, _, _, _, _, _] = &mut volume;
    *mapped = *size / CLUSTER;
    *root = pool.map((*depth).try_into().unwrap(), *mapped);
    assert!(pool.data <= nodes && pool.nodes.end < clusters, "the pool is too small");
    pool.header.words[4] = pool.node(&volume).into();
    pool.header.words[3] = pool.counts(4, 0).into();
    (0..2).for_each(|copy| file.write_all_at(pool.header.sealed(), copy * BLOCK_BYTES).unwrap());
}

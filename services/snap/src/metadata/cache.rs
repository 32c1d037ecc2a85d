//! The blocks of metadata that are in memory: a bounded number of clean ones, and those that
//! the next checkpoint will write.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use vblk_function::store::{BLOCK_BYTES, Block, Uuid, WORDS};
use zerocopy::little_endian::U64;

use super::Snag;
use crate::format::Pointer;

/// 64 MiB, enough to map 500 GiB of 64 KiB clusters.
const CAPACITY: usize = 16_384;

pub type Words = [U64; WORDS];

struct Clean {
    block: Box<Block>,
    used: Cell<bool>,
}

pub struct Cache {
    uuid: Uuid,
    clean: BTreeMap<Pointer, Clean>,
    dirty: BTreeMap<Pointer, Box<Block>>,
    bad: BTreeSet<Pointer>,
    hand: Pointer,
}

impl Cache {
    pub fn new(uuid: Uuid) -> Self {
        Self {
            uuid,
            clean: BTreeMap::new(),
            dirty: BTreeMap::new(),
            bad: BTreeSet::new(),
            hand: Pointer::default(),
        }
    }

    /// Blocks are evicted only by [`Self::admit`] and [`Self::mark_clean`], so what an operation
    /// has found once it will find again.
    pub fn get(&self, pointer: Pointer, magic: [u8; 8]) -> Result<&Words, Snag> {
        let block = match self.dirty.get(&pointer) {
            Some(block) => block,
            None if self.bad.contains(&pointer) => return Err(Snag::Damaged),
            None => {
                let clean = self.clean.get(&pointer).ok_or(Snag::Miss(pointer, magic))?;
                clean.used.set(true);
                &clean.block
            }
        };
        if block.magic == magic { Ok(&block.words) } else { Err(Snag::Damaged) }
    }

    /// Takes a block that was read for a miss.
    pub fn admit(&mut self, pointer: Pointer, block: Box<Block>) {
        self.clean.insert(pointer, Clean { block, used: Cell::new(true) });
        self.evict();
    }

    /// Makes a block that is not what it should be count as damaged, and no longer as missing.
    pub fn condemn(&mut self, pointer: Pointer) {
        if self.bad.len() == CAPACITY {
            self.bad.clear();
        }
        self.bad.insert(pointer);
    }

    fn evict(&mut self) {
        while self.clean.len() > CAPACITY {
            let next = self.clean.range(self.hand..).next().or(self.clean.first_key_value());
            let Some((&pointer, clean)) = next else { return };
            self.hand = Pointer(pointer.0.saturating_add(1));
            if !clean.used.replace(false) {
                self.clean.remove(&pointer);
            }
        }
    }

    pub fn forget(&mut self, pointer: Pointer) {
        self.clean.remove(&pointer);
    }

    pub fn is_dirty(&self, pointer: Pointer) -> bool {
        self.dirty.contains_key(&pointer)
    }

    pub fn unwritten(&self, pointer: Pointer) -> Option<&Words> {
        self.dirty.get(&pointer).map(|block| &block.words)
    }

    /// Makes a block for the next checkpoint, which is `generation`.
    pub fn create(&mut self, pointer: Pointer, magic: [u8; 8], generation: u64, words: Words) {
        let mut block = Box::new(Block::new(magic, self.uuid));
        (block.address, block.generation, block.words) =
            (pointer.address().into(), generation.into(), words);
        self.dirty.insert(pointer, block);
    }

    /// The words of a block that [`Self::create`] made.
    pub fn edit(&mut self, pointer: Pointer) -> &mut Words {
        &mut self.dirty.get_mut(&pointer).expect("a dirty block").words
    }

    pub fn dirty(&self) -> impl ExactSizeIterator<Item = Pointer> {
        self.dirty.keys().copied()
    }

    /// Where a dirty block goes, and its bytes.
    pub fn sealed(&mut self, pointer: Pointer) -> (u64, Vec<u8>) {
        let block = self.dirty.get_mut(&pointer).expect("a dirty block");
        (pointer.address() * BLOCK_BYTES, block.sealed().to_vec())
    }

    pub fn mark_clean(&mut self) {
        let written = std::mem::take(&mut self.dirty).into_iter();
        self.clean.extend(
            written.map(|(pointer, block)| (pointer, Clean { block, used: Cell::new(true) })),
        );
        self.evict();
    }
}

//! Brings blocks of metadata in from the disk.

use vblk_function::store::{BLOCK_BYTES, Block};
use vblk_function::{Status, join_all};
use zerocopy::{FromZeros, IntoBytes};

use crate::format::{Pointer, SPACE_MAGIC};
use crate::{Error, Snap};

/// How many blocks one task reads at once. Most of the buffers are left to others.
pub const READS: usize = 16;

impl Snap {
    /// Reads a block of metadata, unless what is there is not the block meant.
    pub(crate) async fn read_block(
        &self,
        pointer: Pointer,
        magic: [u8; 8],
    ) -> Result<Option<Box<Block>>, Status> {
        let mut block = Box::new(Block::new_zeroed());
        match self.cx.read(0, pointer.address() * BLOCK_BYTES, block.as_mut_bytes()).await {
            Err(Status::Invalid) => return Ok(None),
            result => result?,
        }
        let is_right = block.is(magic, self.uuid, pointer.address())
            && Pointer::stamp_of(block.generation.get()) == pointer.stamp();
        Ok(is_right.then_some(block))
    }

    /// Gets the block that an operation has missed, and those that it would miss next.
    pub(crate) async fn fetch(&self, pointer: Pointer, magic: [u8; 8]) -> Result<(), Error> {
        let mut further = self.metadata.borrow().further_misses.take();
        let is_on_its_way = |pointer: &Pointer| self.fetching.borrow().contains(pointer);
        if is_on_its_way(&pointer) {
            self.changed.until(|| !is_on_its_way(&pointer)).await;
            return Ok(());
        }
        let generation = self.metadata.borrow().generation;
        self.fetching.borrow_mut().push(pointer);
        further.retain(|it| *it != pointer);
        further.dedup();
        for batch in further.chunks(READS) {
            let read = join_all(batch.iter().map(|it| self.read_block(*it, SPACE_MAGIC))).await;
            // One that fails is missed again, and dealt with then.
            for (pointer, block) in batch.iter().zip(read) {
                if let Ok(Some(block)) = block {
                    self.metadata.borrow_mut().cache.admit(*pointer, block);
                }
            }
        }
        let read = self.read_block(pointer, magic).await;
        self.fetching.borrow_mut().retain(|it| *it != pointer);
        self.changed.notify();
        // After a checkpoint, the place may rightly hold something else.
        if self.metadata.borrow().generation != generation {
            return Ok(());
        }
        match read? {
            Some(block) => self.metadata.borrow_mut().cache.admit(pointer, block),
            // The operation may be able to go round it.
            None => {
                self.metadata.borrow_mut().cache.condemn(pointer);
                self.damaged();
                let offset = pointer.address() * BLOCK_BYTES;
                log::warn!("the block of metadata at byte {offset} is bad");
            }
        }
        Ok(())
    }
}

//! Hands out a node's buffers, first come first served within a size.
//!
//! Writes can be parked below for long (on a full thin pool, say), so they never get all of
//! the buffers. The buffer freed last is reused first, while it is still in the cache.

use std::collections::VecDeque;

use crate::Id;

/// Size and number of the buffers in each class.
const CLASSES: [(u32, u32); 3] = [(4 << 10, 512), (32 << 10, 128), (128 << 10, 64)];

pub(crate) const LARGEST_BUFFER: u64 = CLASSES[2].0 as u64;
/// The memory that one pool takes.
pub const POOL_BYTES: usize = (CLASSES[0].0 * CLASSES[0].1
    + CLASSES[1].0 * CLASSES[1].1
    + CLASSES[2].0 * CLASSES[2].1) as usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub offset: u32,
    class: u8,
    writes: bool,
}

#[derive(Default)]
struct Class {
    free: Vec<u32>,
    write_quota: u32,
    /// Reads, then writes.
    waiting: [VecDeque<Id>; 2],
}

#[derive(Default)]
pub(crate) struct Pool {
    classes: [Class; 3],
}

impl Pool {
    pub fn new() -> Self {
        let mut base = 0;
        let classes = CLASSES.map(|(size, count)| {
            let free = (0..count).rev().map(|index| base + index * size).collect();
            base += size * count;
            Class { free, write_quota: count / 4 * 3, ..Class::default() }
        });
        Self { classes }
    }

    /// Takes a buffer, or queues the request for [`Self::release`] to name.
    pub fn acquire(&mut self, id: Id, len: u64, writes: bool) -> Option<Buffer> {
        let class = CLASSES.iter().map(|(size, _)| u8::from(len > u64::from(*size))).sum();
        let buffer = self.take(class, writes);
        if buffer.is_none() {
            self.classes[usize::from(class)].waiting[usize::from(writes)].push_back(id);
        }
        buffer
    }

    fn take(&mut self, class: u8, writes: bool) -> Option<Buffer> {
        let from = &mut self.classes[usize::from(class)];
        let quota = from.write_quota.checked_sub(writes.into())?;
        let offset = from.free.pop()?;
        from.write_quota = quota;
        Some(Buffer { offset, class, writes })
    }

    /// Returns the request that gets the buffer next. It is one of the same direction if there
    /// is one, so that neither direction starves the other.
    pub fn release(&mut self, buffer: Buffer) -> Option<(Id, Buffer)> {
        let index = usize::from(buffer.class);
        self.classes[index].free.push(buffer.offset);
        self.classes[index].write_quota += u32::from(buffer.writes);
        let class = &self.classes[index];
        let no_write_runs = class.write_quota == CLASSES[index].1 / 4 * 3;
        let first = buffer.writes || no_write_runs;
        [first, !first].into_iter().find_map(|writes| {
            self.classes[index].waiting[usize::from(writes)].front()?;
            let buffer = self.take(buffer.class, writes)?;
            Some((self.classes[index].waiting[usize::from(writes)].pop_front()?, buffer))
        })
    }

    /// Empties the queues.
    pub fn take_waiting(&mut self) -> Vec<Id> {
        let queues = self.classes.iter_mut().flat_map(|class| &mut class.waiting);
        queues.flat_map(|queue| queue.drain(..)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parked_writes_leave_buffers_for_reads() {
        let mut pool = Pool::new();
        let writes: Vec<_> =
            (0..100).filter_map(|id| pool.acquire(id, LARGEST_BUFFER, true)).collect();
        assert_eq!(writes.len(), 48);
        let read = pool.acquire(100, LARGEST_BUFFER, false).unwrap();
        assert!(pool.release(read).is_none());
        assert_eq!(pool.release(writes[0]).unwrap().0, 48);
    }

    #[test]
    fn a_flood_of_reads_lets_a_write_through() {
        let mut pool = Pool::new();
        let reads: Vec<_> =
            (0..100).filter_map(|id| pool.acquire(id, LARGEST_BUFFER, false)).collect();
        assert!(pool.acquire(100, LARGEST_BUFFER, true).is_none());
        assert_eq!(pool.release(reads[0]).unwrap().0, 100);
        assert_eq!(pool.release(reads[1]).unwrap().0, 64);
    }
}

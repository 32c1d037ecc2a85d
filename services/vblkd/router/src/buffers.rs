//! Hands out a node's buffers, first come first served within a size.
//!
//! Writes can be parked below for long (on a full thin pool, say), so they never get all of
//! the buffers. The buffer freed last is reused first, while it is still in the cache. So a pool
//! touches only as much of its memory as it has needed at one time.

use std::collections::VecDeque;

use vblk_os::Slice;

/// Size and number of the buffers in each class.
const CLASSES: [(u32, u32); 3] = [(4 << 10, 512), (32 << 10, 128), (128 << 10, 64)];

pub(crate) const LARGEST_BUFFER: u64 = CLASSES[2].0 as u64;
/// The memory that one pool of buffers takes.
pub const POOL_BYTES: usize = (CLASSES[0].0 * CLASSES[0].1
    + CLASSES[1].0 * CLASSES[1].1
    + CLASSES[2].0 * CLASSES[2].1) as usize;

/// The id of a request that waits for a buffer.
type Waiter = u32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub offset: u32,
    class: u8,
    writes: bool,
}

impl Buffer {
    /// The first `len` bytes of this buffer, in the memory of a pool.
    #[inline]
    pub fn within(self, memory: &Slice, len: u64) -> Option<Slice> {
        memory.get(self.offset as usize, len.try_into().ok()?)
    }
}

/// The buffers of one size.
struct SizeClass {
    /// The offsets of the buffers that have never been used.
    unused: std::iter::StepBy<std::ops::Range<u32>>,
    freed: Vec<u32>,
    /// How many more buffers writes may take.
    write_quota: u32,
    /// Reads, then writes.
    waiting: [VecDeque<Waiter>; 2],
}

fn full_write_quota(count: u32) -> u32 {
    count / 4 * 3
}

pub(crate) struct BufferPool {
    memory: Slice,
    classes: [SizeClass; 3],
}

impl BufferPool {
    /// `memory` is [`POOL_BYTES`] long.
    pub fn new(memory: Slice) -> Self {
        let mut end = 0;
        let classes = CLASSES.map(|(size, count)| {
            let start = end;
            end += size * count;
            SizeClass {
                unused: (start..end).step_by(size as usize),
                freed: Vec::new(),
                write_quota: full_write_quota(count),
                waiting: Default::default(),
            }
        });
        Self { memory, classes }
    }

    /// The first `len` bytes of a request's buffer, if it has one.
    #[inline]
    pub fn bytes_of(&self, buffer: Option<Buffer>, len: u64) -> Option<Slice> {
        buffer?.within(&self.memory, len)
    }

    /// Takes a buffer, or queues the request for [`Self::release`] to name.
    pub fn acquire(&mut self, id: Waiter, len: u64, writes: bool) -> Option<Buffer> {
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
        let offset = from.freed.pop().or_else(|| from.unused.next())?;
        from.write_quota = quota;
        Some(Buffer { offset, class, writes })
    }

    /// Returns the request that gets the buffer next. It is one of the same direction if there
    /// is one, so that neither direction starves the other.
    pub fn release(&mut self, buffer: Buffer) -> Option<(Waiter, Buffer)> {
        let index = usize::from(buffer.class);
        let class = &mut self.classes[index];
        class.freed.push(buffer.offset);
        class.write_quota += u32::from(buffer.writes);
        let no_write_runs = class.write_quota == full_write_quota(CLASSES[index].1);
        let first = buffer.writes || no_write_runs;
        [first, !first].into_iter().find_map(|writes| {
            self.classes[index].waiting[usize::from(writes)].front()?;
            let buffer = self.take(buffer.class, writes)?;
            Some((self.classes[index].waiting[usize::from(writes)].pop_front()?, buffer))
        })
    }

    /// Empties the queues.
    pub fn take_waiting(&mut self) -> Vec<Waiter> {
        let queues = self.classes.iter_mut().flat_map(|class| &mut class.waiting);
        queues.flat_map(|queue| queue.drain(..)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> BufferPool {
        BufferPool::new(Slice::anonymous(POOL_BYTES).unwrap())
    }

    #[test]
    fn parked_writes_leave_buffers_for_reads() {
        let mut pool = pool();
        let writes: Vec<_> =
            (0..100).filter_map(|id| pool.acquire(id, LARGEST_BUFFER, true)).collect();
        assert_eq!(writes.len(), 48);
        let read = pool.acquire(100, LARGEST_BUFFER, false).unwrap();
        assert!(pool.release(read).is_none());
        assert_eq!(pool.release(writes[0]).unwrap().0, 48);
    }

    #[test]
    fn a_flood_of_reads_lets_a_write_through() {
        let mut pool = pool();
        let reads: Vec<_> =
            (0..100).filter_map(|id| pool.acquire(id, LARGEST_BUFFER, false)).collect();
        assert!(pool.acquire(100, LARGEST_BUFFER, true).is_none());
        assert_eq!(pool.release(reads[0]).unwrap().0, 100);
        assert_eq!(pool.release(reads[1]).unwrap().0, 64);
    }

    #[test]
    fn buffers_cover_the_memory_without_overlap() {
        let mut pool = pool();
        let mut end = 0;
        for (size, _) in CLASSES {
            while let Some(buffer) = pool.acquire(0, size.into(), false) {
                assert_eq!(buffer.offset, end);
                end += size;
            }
        }
        assert_eq!(end as usize, POOL_BYTES);
    }
}

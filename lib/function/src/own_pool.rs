//! The buffers of a function's own requests.
//!
//! A child that hangs never holds all of them. The buffers of a child that has been abandoned are
//! not used again until it is taken back, as its requests may still read or fill them.

use std::cell::RefCell;

use vblk_os::Slice;
use vblk_ring::Status;

use crate::task::Signal;

pub(crate) const BUFFER_BYTES: u32 = 128 << 10;
const BUFFERS: u32 = 64;
/// The size of the pool for a function's own requests.
pub const OWN_BYTES: usize = (BUFFER_BYTES * BUFFERS) as usize;

#[derive(Clone, Default)]
struct Child {
    /// How many buffers are in use for it.
    held: usize,
    /// Set while it is abandoned: the buffers that it may still be using.
    quarantine: Option<Vec<u32>>,
}

pub(crate) struct OwnPool {
    memory: Slice,
    free: RefCell<Vec<u32>>,
    children: RefCell<Vec<Child>>,
    changed: Signal,
}

/// Its owner awaits every request that uses it.
pub(crate) struct Buffer<'a> {
    pool: &'a OwnPool,
    child: u8,
    pub offset: u32,
}

impl OwnPool {
    /// Stands for the child of a buffer that goes to none.
    pub const NO_CHILD: u8 = u8::MAX;

    pub fn new(memory: Slice, changed: Signal) -> Self {
        let free = (0..BUFFERS).rev().map(|index| index * BUFFER_BYTES).collect();
        Self { memory, free: RefCell::new(free), children: RefCell::default(), changed }
    }

    fn with_child<T>(&self, child: u8, change: impl FnOnce(&mut Child) -> T) -> T {
        let mut children = self.children.borrow_mut();
        let index = usize::from(child.wrapping_add(1));
        if children.len() <= index {
            children.resize(index + 1, Child::default());
        }
        change(&mut children[index])
    }

    fn is_abandoned(&self, child: u8) -> bool {
        self.with_child(child, |it| it.quarantine.is_some())
    }

    /// A child gets at most three quarters of what the others have left.
    pub async fn take_for(&self, child: u8) -> Result<Buffer<'_>, Status> {
        let has_room = || self.with_child(child, |it| it.held < 3 * self.free.borrow().len());
        self.changed.until(|| has_room() || self.is_abandoned(child)).await;
        if self.is_abandoned(child) {
            return Err(Status::Io);
        }
        self.with_child(child, |it| it.held += 1);
        Ok(Buffer { pool: self, child, offset: self.free.borrow_mut().pop().expect("it has room") })
    }

    pub fn abandon(&self, child: u8) {
        self.with_child(child, |it| _ = it.quarantine.get_or_insert_default());
        self.changed.notify();
    }

    pub fn take_back(&self, child: u8) {
        self.free
            .borrow_mut()
            .extend(self.with_child(child, |it| it.quarantine.take()).into_iter().flatten());
        self.changed.notify();
    }
}

impl Buffer<'_> {
    /// Its first `len` bytes, or all of it. Fails once its child has been abandoned.
    pub fn bytes(&self, len: usize) -> Result<Slice, Status> {
        if self.pool.is_abandoned(self.child) {
            return Err(Status::Io);
        }
        Ok(self.pool.memory.slice(self.offset as usize, len.min(BUFFER_BYTES as usize)))
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        self.pool.with_child(self.child, |child| {
            child.held -= 1;
            child.quarantine.as_mut().unwrap_or(&mut self.pool.free.borrow_mut()).push(self.offset);
        });
        self.pool.changed.notify();
    }
}

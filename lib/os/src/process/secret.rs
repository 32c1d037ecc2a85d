//! Keeps keys and passphrases out of swap.
//!
//! An ordinary user may lock as little as 64 KiB, so a process cannot simply lock all that it has.
//! What holds a key for long is locked by name, with [`lock`], which fits in that. Where the limit
//! allows, [`Allocator`] locks every other allocation too. Pages are never unlocked, because
//! another secret may share them. Redox has no swap, so nothing is locked there.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::mm::{self, MprotectFlags};

use crate::memory::Mapping;
use crate::system::process::{lock_memory, raise_lock_limit};

/// With a lower limit than this, only what is named is locked.
const AMPLE_LIMIT: u64 = 1 << 20;
/// How much of a stack is locked under a low limit, and under an ample one.
const LEAST_STACK: usize = 24 << 10;
const AMPLE_STACK: usize = 128 << 10;

static HAS_SECRETS: AtomicBool = AtomicBool::new(false);
static LOCKS_HEAP: AtomicBool = AtomicBool::new(false);

/// From now on, memory is wiped when it is freed, and [`lock`] takes effect.
pub fn expect_secrets() {
    if !HAS_SECRETS.swap(true, Relaxed) {
        raise_lock_limit();
    }
}

/// The same, for a process that works with keys throughout. It also locks each new allocation,
/// if the limit allows. Call it before entering the sandbox.
pub fn lock_heap() {
    expect_secrets();
    LOCKS_HEAP.store(raise_lock_limit() >= AMPLE_LIMIT, Relaxed);
}

/// Wipes and locks the part of this thread's stack that the caller's next calls will use.
#[inline(never)]
pub fn lock_stack() {
    // The lowest pages stay unlocked: a stack that ends in a locked page cannot grow past the limit.
    let mut below = [0u8; AMPLE_STACK + (16 << 10)];
    let below = black_box(&mut below);
    let len = if LOCKS_HEAP.load(Relaxed) { AMPLE_STACK } else { LEAST_STACK };
    lock(&below[below.len() - len..]);
}

/// Locks the pages of `secret`. Before [`expect_secrets`] it does nothing, and so makes no system
/// call under the simulator.
pub fn lock<T: ?Sized>(secret: &T) {
    if HAS_SECRETS.load(Relaxed) {
        lock_memory(std::ptr::from_ref(secret).cast(), size_of_val(secret)).unwrap_or_else(warn);
    }
}

fn warn(error: io::Error) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::warn!(
            "a key cannot be kept out of swap ({error}); raise `ulimit -l`, or LimitMEMLOCK"
        );
    });
}

/// Keeps shared memory out of swap, also while no other process maps it. This process can neither
/// read nor write it.
pub struct Resident {
    _mapping: Mapping,
}

impl Resident {
    /// Returns `None` if it cannot be done, or need not be.
    pub fn new(memory: BorrowedFd, len: usize) -> Option<Self> {
        let lock = || {
            let mapping = Mapping::private(Some(memory), len)?;
            // SAFETY: nothing refers to the mapping's bytes.
            let protect = |flags| unsafe { mm::mprotect(mapping.base, len, flags) };
            // Locking a private mapping that may be written would lock a copy of each page.
            protect(MprotectFlags::READ)?;
            lock_memory(mapping.base.cast(), len)?;
            protect(MprotectFlags::empty())?;
            Ok(Self { _mapping: mapping })
        };
        cfg!(target_os = "linux").then(|| lock().map_err(warn).ok()).flatten()
    }
}

/// The system's allocator, which also does what [`expect_secrets`] and [`lock_heap`] promise.
/// Parsers and ciphers leave copies of a key in buffers that their callers cannot reach.
pub struct Allocator;

fn locked(block: *mut u8, layout: Layout) -> *mut u8 {
    if LOCKS_HEAP.load(Relaxed) && !block.is_null() {
        // Argon2's memory is over an ordinary user's limit.
        let _ = lock_memory(block, layout.size());
    }
    block
}

// SAFETY: every block comes from `System` and goes back to it, with the same layout.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that `System` asks for.
        locked(unsafe { System.alloc(layout) }, layout)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        locked(unsafe { System.alloc_zeroed(layout) }, layout)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if HAS_SECRETS.load(Relaxed) {
            // SAFETY: the caller owns the block, which has this size.
            unsafe { block.write_bytes(0, layout.size()) };
            // Or the compiler would drop a write to memory that is about to be freed.
            black_box(block);
        }
        // SAFETY: the block came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `size` makes a valid layout with the old alignment. The
        // two blocks are distinct, and each has at least the length that is copied.
        unsafe {
            if !HAS_SECRETS.load(Relaxed) {
                return System.realloc(block, layout, size);
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            new
        }
    }
}

//! Memory that another process, a guest or the kernel may change at any time.
//!
//! Its bytes are copied in and out through raw pointers, reached as atomics, or hashed in place.
//! A racing peer can make a copy or a hash hold garbage, and nothing
//! worse. Every [`Slice`] keeps its mapping alive, so none can dangle.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, compiler_fence};

use rustix::mm::{self, MapFlags, ProtFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::shm::len_of;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// QEMU's virtio-mem gives a file of far more huge pages than exist. Without `NORESERVE`, mapping
/// it would reserve them all.
#[cfg(target_os = "linux")]
const SHARED: MapFlags = MapFlags::SHARED.union(MapFlags::NORESERVE);
#[cfg(target_os = "redox")]
const SHARED: MapFlags = MapFlags::SHARED;

pub(crate) struct Mapping {
    pub base: *mut c_void,
    pub len: usize,
    /// The file and the offset in it, if it may be lent.
    origin: Option<(OwnedFd, u64)>,
}

// SAFETY: it only owns a range of addresses, which any thread may use or unmap.
unsafe impl Send for Mapping {}
// SAFETY: nothing in it changes through a shared reference.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory of our own, from `backing` or else from the system's usual source.
    pub fn private(backing: Option<BorrowedFd>, len: usize) -> io::Result<Self> {
        let (anywhere, private) = (ptr::null_mut(), MapFlags::PRIVATE);
        // SAFETY: the kernel picks an address that overlaps nothing.
        let base = unsafe {
            match backing {
                Some(backing) => mm::mmap(anywhere, len, READ_WRITE, private, backing, 0),
                None => mm::mmap_anonymous(anywhere, len, READ_WRITE, private),
            }
        }?;
        Ok(Self { base, len, origin: None })
    }

    pub fn shared(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that overlaps nothing.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, SHARED, file, offset) }?;
        Ok(Self { base, len, origin: None })
    }

    /// Makes the system bring in the page that has this offset.
    #[cfg(target_os = "redox")]
    pub fn touch(&self, offset: usize) {
        assert!(offset < self.len);
        // SAFETY: the byte is inside a live mapping, and its value is not used.
        unsafe { self.base.cast::<u8>().add(offset).read_volatile() };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that we made, and its last slice is gone.
        let _ = unsafe { mm::munmap(self.base, self.len) };
    }
}

/// A range of a mapping. Cloning it costs a counter increment.
///
/// Methods that take an offset panic if the range is outside the slice. Cut a range that a
/// peer named with [`Self::get`].
#[derive(Clone)]
pub struct Slice {
    mapping: Rc<Mapping>,
    start: NonNull<u8>,
    len: usize,
}

impl Slice {
    /// Zeroed, page-aligned private memory. Pages cost nothing until they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::whole(Mapping::private(None, len)?)
    }

    /// Maps `len` bytes of a file, shared, from the page-aligned `offset`.
    pub fn map(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        Self::whole(Mapping::shared(file, offset, len)?)
    }

    /// The same, for memory that may be lent to a driver, all of it.
    pub fn map_lendable(file: OwnedFd, offset: u64, len: usize) -> io::Result<Self> {
        let mut mapping = Mapping::shared(&file, offset, len)?;
        mapping.origin = Some((file, offset));
        Self::whole(mapping)
    }

    fn whole(mapping: Mapping) -> io::Result<Self> {
        let start = NonNull::new(mapping.base.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, len: mapping.len, mapping: Rc::new(mapping) })
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn mapping(&self) -> Weak<Mapping> {
        Rc::downgrade(&self.mapping)
    }

    /// The mapping that this lies in, if it may be lent.
    #[inline]
    pub fn lendable(&self) -> Option<Lendable> {
        self.mapping.origin.as_ref().map(|_| Lendable(Rc::downgrade(&self.mapping)))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte, for system calls and for checking alignment.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    fn find(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: the offset is at most `self.len`, so the result is within the mapping.
        (offset.checked_add(len)? <= self.len).then(|| unsafe { self.start.add(offset) })
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        self.find(offset, len).expect("a range inside the slice").as_ptr()
    }

    #[inline]
    pub fn get(&self, offset: usize, len: usize) -> Option<Self> {
        let start = self.find(offset, len)?;
        Some(Self { mapping: self.mapping.clone(), start, len })
    }

    #[inline]
    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("a range inside the slice")
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checked the source, which no reference such as `into` can overlap.
        unsafe {
            ptr::copy_nonoverlapping(self.at(offset, into.len()), into.as_mut_ptr(), into.len())
        };
        // Keeps the compiler from reading the source again in place of the checked copy.
        compiler_fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: `at` checked the target, which no reference such as `from` can overlap.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.at(offset, from.len()), from.len()) }
    }

    #[inline]
    pub fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    #[inline]
    pub fn store<T: IntoBytes + Immutable>(&self, offset: usize, value: &T) {
        self.write(offset, value.as_bytes());
    }

    /// Hashes a range without copying it. `hash` must take the same steps whatever the bytes are.
    #[inline]
    pub fn digest(&self, offset: usize, len: usize, hash: fn(&[u8]) -> u32) -> u32 {
        // SAFETY: `at` checked the range, and `hash` is a plain function, so it can neither keep the
        // reference nor reach this slice to write to it. If a peer writes meanwhile, the result is
        // garbage as a copy would be, since no branch or address in `hash` depends on the bytes.
        hash(unsafe { std::slice::from_raw_parts(self.at(offset, len), len) })
    }

    /// Copies all of `from` to `offset`.
    #[inline]
    pub fn copy_from(&self, offset: usize, from: &Self) {
        // SAFETY: both ranges are inside live mappings, and `copy` allows overlap.
        unsafe { ptr::copy(from.as_ptr(), self.at(offset, from.len), from.len) }
    }

    #[inline]
    pub fn zero(&self) {
        // SAFETY: the whole slice is inside a live, writable mapping.
        unsafe { self.start.write_bytes(0, self.len) }
    }

    /// The atomic at `offset`, if it is inside the slice and aligned.
    #[inline]
    pub fn atomic_u16(&self, offset: usize) -> Option<&AtomicU16> {
        let at = self.find(offset, size_of::<u16>())?.cast::<AtomicU16>();
        let at = at.is_aligned().then_some(at)?;
        // SAFETY: in bounds, aligned, alive as long as `self`, and valid whatever its bits.
        Some(unsafe { at.as_ref() })
    }

    /// The same for 32 bits.
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> Option<&AtomicU32> {
        let at = self.find(offset, size_of::<u32>())?.cast::<AtomicU32>();
        let at = at.is_aligned().then_some(at)?;
        // SAFETY: as above.
        Some(unsafe { at.as_ref() })
    }

    /// Whether no other slice of its mapping is left.
    pub fn is_last(&self) -> bool {
        Rc::strong_count(&self.mapping) == 1
    }

    /// Views the slice as atomic words. Panics unless it is aligned for them.
    pub fn into_words(self) -> Words {
        assert!(self.start.cast::<AtomicU64>().is_aligned());
        Words(self)
    }
}

/// Whether a system call failed because its buffer was not there.
pub fn is_bad_address(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

/// Whether a system call failed because handles or memory have run out, which may pass.
pub fn is_shortage(error: &io::Error) -> bool {
    use libc::{EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC, ETOOMANYREFS};
    // A poller that may watch no more handles says ENOSPC.
    matches!(error.raw_os_error(), Some(EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | ETOOMANYREFS))
}

/// Maps the whole of it.
pub fn map_whole(memory: impl AsFd) -> io::Result<Slice> {
    Slice::map(&memory, 0, len_of(memory.as_fd())?)
}

/// Maps the whole of memory that may be lent to a driver.
pub fn map_whole_lendable(memory: OwnedFd) -> io::Result<Slice> {
    let len = len_of(memory.as_fd())?;
    Slice::map_lendable(memory, 0, len)
}

/// Names a mapping, without keeping it alive.
#[derive(Clone)]
pub struct Lendable(Weak<Mapping>);

impl Lendable {
    /// Where in the mapping `slice` starts, if it lies in this one.
    #[inline]
    pub fn offset_of(&self, slice: &Slice) -> Option<u64> {
        let offset = slice.as_ptr().addr() - slice.mapping.base.addr();
        ptr::eq(self.0.as_ptr(), Rc::as_ptr(&slice.mapping)).then_some(offset as u64)
    }

    /// Whether its last slice has been dropped.
    #[inline]
    pub fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// The file, offset and length that another process maps it by.
    pub fn handle(&self) -> Option<(OwnedFd, u64, u64)> {
        let mapping = self.0.upgrade()?;
        let (file, offset) = mapping.origin.as_ref()?;
        Some((file.try_clone().ok()?, *offset, mapping.len as u64))
    }
}

/// The memory of a ring.
pub struct Words(Slice);

impl AsRef<[AtomicU64]> for Words {
    #[inline]
    fn as_ref(&self) -> &[AtomicU64] {
        let (start, count) = (self.0.as_ptr().cast(), self.0.len / size_of::<AtomicU64>());
        // SAFETY: in bounds, aligned by `into_words`, alive as long as `self`, and atomics may
        // be changed by others.
        unsafe { std::slice::from_raw_parts(start, count) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slice_outlives_its_parent_and_stays_in_bounds() {
        let part = Slice::anonymous(8192).unwrap().slice(4096, 16);
        part.store(8, &7u64);
        assert_eq!(part.load::<[u64; 2]>(0), [0, 7]);
        assert!(part.get(16, 0).is_some());
        assert!(part.get(9, 8).is_none());
        assert!(part.get(usize::MAX, 2).is_none());
        assert!(part.atomic_u16(1).is_none() && part.atomic_u16(16).is_none());
    }
}

//! The C interface of [`vblk_vdisk::Client`]. It only translates types and errors.
//!
//! `include/vdisk.h` documents every function, and is the contract that makes them sound: pointers
//! are valid for their lengths, a disk comes from `vdisk_open`, and one thread uses it at a time.
//! A pointer to a single value is therefore taken as a reference, which has the same ABI.

#![allow(unsafe_code)]

mod types;

use std::collections::VecDeque;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::slice;

use vblk_vdisk::{Client, DEPTH, SCRATCH_OFFSET, status_to_result};

use types::{Completion, Geometry, Request, code, negated_errno};

/// `struct vdisk`.
pub struct Disk {
    client: Client,
    /// Answers that the caller has not collected yet.
    completions: VecDeque<Completion>,
}

// SAFETY: the header lets a disk move between threads. A `Client` is not `Send` because its mappings
// have counts that are not atomic. Nothing here clones one, so every holder moves with the disk.
unsafe impl Send for Disk {}

impl Disk {
    fn blocking(&mut self, call: impl FnOnce(&mut Client) -> io::Result<()>) -> c_int {
        if self.completions.is_empty() { code(call(&mut self.client)) } else { -libc::EBUSY }
    }

    fn collect(&mut self, into: &mut [MaybeUninit<Completion>], may_wait: bool) -> c_int {
        let waits = may_wait && self.completions.is_empty();
        let keep = |tag, status| {
            self.completions.push_back(Completion { tag, result: code(status_to_result(status)) });
        };
        if let Err(error) = if waits { self.client.wait(keep) } else { self.client.poll(keep) } {
            return negated_errno(&error);
        }
        let count = into.len().min(self.completions.len());
        for (slot, completion) in into.iter_mut().zip(self.completions.drain(..count)) {
            slot.write(completion);
        }
        count.try_into().expect("at most DEPTH")
    }
}

/// An array that the caller wants filled.
///
/// # Safety
///
/// Unless `len` is 0, `start` points to that many elements, which nothing else uses during `'a`.
unsafe fn output<'a, T>(start: *mut T, len: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for the elements. An empty array may be null, so it is kept out.
    if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(start, len) } }
}

/// # Safety
///
/// `path` is a C string, and `message` has room for `message_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vdisk_open(
    path: *const c_char,
    disk: &mut MaybeUninit<Option<Box<Disk>>>,
    message: *mut MaybeUninit<u8>,
    message_size: usize,
) -> c_int {
    // SAFETY: the caller passes a terminated string, which outlasts this call.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    match Client::open(path.as_ref()) {
        Ok(client) => {
            let completions = VecDeque::with_capacity(DEPTH);
            disk.write(Some(Box::new(Disk { client, completions })));
            0
        }
        Err(error) => {
            disk.write(None);
            // SAFETY: the caller lends this many bytes for the call, and `path` is not used again.
            let message = unsafe { output(message, message_size) };
            let text = error.to_string();
            let terminated = text.bytes().take(message_size.saturating_sub(1)).chain([0]);
            for (slot, byte) in message.iter_mut().zip(terminated) {
                slot.write(byte);
            }
            if error.kind() == ErrorKind::WouldBlock { -libc::EBUSY } else { negated_errno(&error) }
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn vdisk_close(disk: Option<Box<Disk>>) {
    drop(disk);
}

#[unsafe(no_mangle)]
pub extern "C" fn vdisk_get_geometry(disk: &Disk) -> Geometry {
    disk.client.geometry().into()
}

/// # Safety
///
/// `data` has room for `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vdisk_read(
    disk: &mut Disk,
    data: *mut u8,
    len: usize,
    offset: u64,
) -> c_int {
    // SAFETY: the caller lends `len` bytes for the call. They may be uninitialised, but `read_at`
    // only writes them. They are not in the scratch area, which `vdisk_pool` does not give out.
    let data = unsafe { output(data, len) };
    disk.blocking(|client| client.read_at(data, offset))
}

/// # Safety
///
/// `data` points to `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vdisk_write(
    disk: &mut Disk,
    data: *const u8,
    len: usize,
    offset: u64,
) -> c_int {
    // SAFETY: the caller lends `len` bytes for the call. They are not in the scratch area, which
    // `vdisk_pool` does not give out. An empty array may be null, so it is kept out.
    let data = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(data, len) } };
    disk.blocking(|client| client.write_at(data, offset))
}

#[unsafe(no_mangle)]
pub extern "C" fn vdisk_flush(disk: &mut Disk) -> c_int {
    disk.blocking(Client::flush)
}

#[unsafe(no_mangle)]
pub extern "C" fn vdisk_zero(disk: &mut Disk, len: u64, offset: u64, may_unmap: bool) -> c_int {
    disk.blocking(|client| client.zero(offset, len, may_unmap))
}

#[unsafe(no_mangle)]
pub extern "C" fn vdisk_discard(disk: &mut Disk, len: u64, offset: u64) -> c_int {
    disk.blocking(|client| client.discard(offset, len))
}

#[unsafe(no_mangle)]
pub extern "C" fn vdisk_pool(disk: &Disk, size: &mut MaybeUninit<usize>) -> *mut u8 {
    size.write(SCRATCH_OFFSET);
    disk.client.pool().as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn vdisk_submit(disk: &mut Disk, request: &Request) -> c_int {
    if disk.client.in_flight() + disk.completions.len() == DEPTH {
        return -libc::EAGAIN;
    }
    code(request.decode().and_then(|request| disk.client.submit(request)))
}

/// # Safety
///
/// `completions` has room for `capacity` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vdisk_poll(
    disk: &mut Disk,
    completions: *mut MaybeUninit<Completion>,
    capacity: usize,
) -> c_int {
    // SAFETY: the caller lends this many elements for the call.
    disk.collect(unsafe { output(completions, capacity) }, false)
}

/// # Safety
///
/// `completions` has room for `capacity` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vdisk_wait(
    disk: &mut Disk,
    completions: *mut MaybeUninit<Completion>,
    capacity: usize,
) -> c_int {
    // SAFETY: the caller lends this many elements for the call.
    disk.collect(unsafe { output(completions, capacity) }, true)
}

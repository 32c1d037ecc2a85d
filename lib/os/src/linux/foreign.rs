//! Memory whose file is a client's, who can cut it short at any time.
//!
//! Touching what is gone raises SIGBUS. The handler puts zeros of our own in its place, so the
//! access goes on, and raises the client's [`Alarm`].

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::rc::{Rc, Weak};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Slice;
use crate::memory::Mapping;

struct Guarded {
    mapping: Weak<Mapping>,
    page: usize,
    alarm: Alarm,
}

thread_local! {
    /// A slice never leaves its thread, and neither does its fault.
    static GUARDED: RefCell<Vec<Guarded>> = const { RefCell::new(Vec::new()) };
}

/// Says whether any memory that it guards has been found missing.
#[derive(Clone, Default)]
pub struct Alarm(Rc<AtomicBool>);

impl Alarm {
    /// Makes it safe to touch the mapping of `slice`, which is replaced in units of `page`.
    pub fn guard(&self, slice: &Slice, page: usize) {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(install);
        // SAFETY: sysconf only returns a number.
        let least = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        let page = page.max(least.try_into().unwrap_or(1));
        GUARDED.with_borrow_mut(|all| {
            // Only now and then, as a guest can have tens of thousands of regions.
            if all.len() == all.capacity() {
                all.retain(|it| it.mapping.strong_count() > 0);
            }
            all.push(Guarded { mapping: slice.mapping(), page, alarm: self.clone() });
        });
        compiler_fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        compiler_fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed)
    }
}

fn install() {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the form that SA_SIGINFO means.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_fault as extern "C" fn(_, _, _) as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut());
    }
}

extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, and this field is only a number.
    let address = unsafe { (*info).si_addr() }.addr();
    let mended = GUARDED.try_with(|all| {
        all.try_borrow().is_ok_and(|all| all.iter().any(|guarded| guarded.mend(address)))
    });
    if mended != Ok(true) {
        std::process::abort();
    }
}

impl Guarded {
    /// Replaces all from the page of `address` on, as a file loses its end.
    fn mend(&self, address: usize) -> bool {
        let Some(mapping) = self.mapping.upgrade() else { return false };
        let offset = address.wrapping_sub(mapping.base.addr());
        if offset >= mapping.len {
            return false;
        }
        self.alarm.0.store(true, Ordering::Relaxed);
        let start = offset - offset % self.page;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        let (at, rights) =
            (mapping.base.wrapping_byte_add(start), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: each range lies in a live mapping of ours, which stays readable and writable.
        // Its users allow for its bytes to change at any time.
        let replace = |len| unsafe { mm::mmap_anonymous(at, len, rights, flags) }.is_ok();
        // A host that does not overcommit may refuse the first.
        replace(mapping.len - start) || replace(self.page.min(mapping.len - start))
    }
}

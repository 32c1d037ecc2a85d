//! Confines a process to the handles that it holds. There is no way back and no way to opt out.
//!
//! Redox's usual null namespace is not enough: in it root can still open physical memory, and
//! the working directory still opens files.

#![allow(unsafe_code)]

use std::fs::File;
use std::hash::RandomState;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

use libredox::call;
use syscall::{CallFlags, FileTableVerb};
use zerocopy::IntoBytes;

use super::{number, own, this_thread};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Function,
    /// A function that holds keys, and may lock its memory.
    Crypt,
    Driver,
    Router,
}

/// Each process becomes the user of this number plus its pid. So none can signal another.
const FIRST_USER: u32 = 1 << 30;

/// Lets go of whatever was inherited by mistake. Call it before receiving any handle, and before
/// starting any thread.
pub fn isolate() -> io::Result<()> {
    let (process, thread) = (redox_cur_procfd_v0(), this_thread());
    let mut table = File::from(own(call::dup(thread, "filetable-binary"))?);
    let (mut open, keep) = (Vec::new(), [process, thread, call::getns()?, number(&table)]);
    table.read_to_end(&mut open)?;
    for handle in open.as_chunks().0.iter().map(|bytes| usize::from_ne_bytes(*bytes)) {
        // All of our own are closed on exec, and those that came through one are not.
        let inherited =
            call::fcntl(handle, libc::F_GETFD as usize, 0).is_ok_and(|flags| flags == 0);
        if !inherited || handle < 3 || keep.contains(&handle) {
            continue;
        }
        if handle & syscall::UPPER_FDTBL_TAG == 0 {
            // It is closed even if its scheme is dead, and says so.
            let _ = call::close(handle);
        } else {
            // Among our parent's handles to itself is one to our own table, which the C library
            // needs and does not name. So each of them becomes that.
            let (from_to, verb) = ([number(&table), handle], FileTableVerb::Dup2 as u64);
            call::call_wo(number(&table), from_to.as_bytes(), CallFlags::empty(), &[verb])?;
        }
    }
    Ok(())
}

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

unsafe extern "C" {
    safe fn redox_cur_procfd_v0() -> usize;
    fn setresuid(real: u32, effective: u32, saved: u32) -> i32;
    fn setresgid(real: u32, effective: u32, saved: u32) -> i32;
}

/// From here on nothing can be opened, and the process is not root. Covers all its threads.
pub fn filter(_policy: Policy) -> io::Result<()> {
    // Both open the generator on first use, and keep it.
    super::process::prepare_random()?;
    let _ = RandomState::new();

    // Nothing can be opened relative to a pipe once its other end has been made.
    let (nowhere, _) = io::pipe()?;
    // SAFETY: it takes a handle that is open, and makes its own copy.
    check(unsafe { libc::fchdir(nowhere.as_raw_fd()) })?;

    call::close(call::setns(call::mkns(&[])?)?)?;

    if call::geteuid()? == 0 {
        let user = FIRST_USER + std::process::id();
        // SAFETY: both take plain numbers.
        check(unsafe { setresgid(user, user, user) | setresuid(user, user, user) })?;
    }
    Ok(())
}

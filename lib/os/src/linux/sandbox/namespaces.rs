//! Enters new namespaces, but only where they can be used.
//!
//! Ubuntu 24.04 lets an ordinary user unshare, and then puts the process under an AppArmor profile
//! that forbids mounts. That profile also refuses many calls on handles from the old mount
//! namespace, and there is no way back. So a process that is thrown away tries first.

use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::process::{self, Pid, WaitOptions};
use rustix::thread::{self, UnshareFlags};

/// The variable by which a parent tells its child not to try.
pub const UNUSABLE: &str = "VBLK_NO_NAMESPACES";

/// Whether a child of this process can unshare and then mount. It is tried once.
pub fn are_usable() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    match ANSWER.get().copied().or_else(try_in_a_child) {
        Some(answer) => *ANSWER.get_or_init(|| answer),
        None => false,
    }
}

/// Returns `None` if there was no child to try, or it was killed.
fn try_in_a_child() -> Option<bool> {
    // SAFETY: the child only makes system calls, which need no lock or allocation, and exits.
    let child = unsafe {
        match libc::fork() {
            0 => {
                let tried = unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS);
                libc::_exit(tried.and_then(|()| enter_empty_root()).is_err().into())
            }
            child => Pid::from_raw(child.max(0))?,
        }
    };
    let wait = || process::waitpid(Some(child), WaitOptions::empty());
    let (_, status) = rustix::io::retry_on_intr(wait).ok()??;
    Some(status.exit_status()? == 0)
}

fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate handles, and no caller does.
    unsafe { thread::unshare_unsafe(flags) }
}

pub fn enter() -> rustix::io::Result<()> {
    if std::env::var_os(UNUSABLE).is_some() {
        return Err(Errno::PERM);
    }
    unshare(
        UnshareFlags::NEWUSER
            | UnshareFlags::NEWNS
            | UnshareFlags::NEWNET
            | UnshareFlags::NEWIPC
            | UnshareFlags::NEWUTS,
    )
}

pub fn enter_empty_root() -> rustix::io::Result<()> {
    // Any directory serves. Mounts in a new user namespace never propagate out of it.
    mount::mount(c"none", c"/proc", c"tmpfs", MountFlags::RDONLY, None)?;
    process::chroot(c"/proc")?;
    process::chdir(c"/")
}

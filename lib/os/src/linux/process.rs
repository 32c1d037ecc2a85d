//! Linux's side of [`crate::process`].

#![allow(unsafe_code)]

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
pub use std::process::Child;
use std::process::Command;
use std::sync::Once;

use rustix::fs::{self, OFlags};
use rustix::process::{self, Resource, Rlimit, Signal};

use super::sandbox::{namespaces, user};
use crate::process::{Spawned, USER_ROLE, spawn};

/// One particular executable, whatever becomes of its name.
pub struct Executable(OwnedFd);

impl Executable {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, OFlags::PATH | OFlags::CLOEXEC, fs::Mode::empty())?))
    }

    /// Whether going from `other`, or by default from this process's own, changes anything.
    pub fn differs_from(&self, other: Option<&Self>) -> bool {
        let other = other.map_or_else(|| fs::stat("/proc/self/exe"), |it| fs::fstat(&it.0));
        let [this, other] =
            [fs::fstat(&self.0), other].map(|it| it.map(|it| (it.st_dev, it.st_ino)));
        this != other
    }
}

/// The name that we were started by, which may be a link that an upgrade changes.
pub fn installed_path() -> io::Result<PathBuf> {
    std::path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()))
}

/// The child shows as `vblk-ROLE NODE`, and is killed when the thread that started it ends.
pub fn start(
    executable: Option<&Executable>,
    role: &str,
    node: &str,
    link: BorrowedFd,
    log: BorrowedFd,
) -> io::Result<Child> {
    // Not by name, so that a crash never brings in a release that nobody has asked for.
    let file = executable.map_or("exe".into(), |it| format!("fd/{}", it.0.as_raw_fd()));
    let mut command = Command::new(format!("/proc/self/{file}"));
    command.arg0(format!("vblk-{role}")).arg(node).current_dir("/");
    command.stdin(link.try_clone_to_owned()?);
    command.stdout(log.try_clone_to_owned()?).stderr(log.try_clone_to_owned()?);
    // glibc opens files in /proc and /sys to manage further arenas, which the sandbox forbids.
    command.env_clear().env("MALLOC_ARENA_MAX", "1");
    if !namespaces::are_usable() {
        command.env(namespaces::UNUSABLE, "1");
    }
    // Whatever the supervisor inherited without close-on-exec stays with it.
    // SAFETY: these calls only set a flag on handles.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
            (3..1024).for_each(|handle| _ = libc::fcntl(handle, libc::F_SETFD, libc::FD_CLOEXEC));
        }
    }
    // With `pre_exec` this would be a `fork`, whose cost grows with the supervisor's threads and
    // memory. So the child does the rest itself, in `detach`.
    command.spawn()
}

/// What a child does before anything else.
fn detach(role: &str) {
    // Linux schedules each session as a group, and a yield does not cross groups: the router could
    // not hand its core to a function. So a child only leaves the process group that the terminal
    // signals, unless its filter may let it open that terminal.
    let _ = match role {
        user::ROLE | "remote" => process::setsid().map(drop),
        _ => process::setpgid(None, None),
    };
    // If the parent has ended already, so has the link, which the child reads next.
    let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
    // SAFETY: ignoring a signal runs no code.
    unsafe {
        // A service manager signals every process; the supervisor stops them in order.
        libc::signal(libc::SIGTERM, libc::SIG_IGN);
        // A limit on file size is an error for one request, not the end of the router.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}

/// The child is ours until it is confined, and only then becomes the user's program.
pub fn spawn_users(executable: &Executable, node: &str) -> io::Result<Spawned> {
    let mut spawned = spawn(None, user::ROLE, node)?;
    if spawned.link.send(&(), &[executable.0.as_fd()]).is_err() {
        // Whoever reads the link hears of that as of any other death.
        let _ = spawned.child.kill();
    }
    Ok(spawned)
}

/// The first call of `main`. Does not return if this process is to become a user's program.
pub fn role() -> Option<String> {
    let name = std::env::args_os().next()?.into_string().ok()?;
    let role = name.strip_prefix("vblk-")?;
    rustix::net::sockopt::socket_type(io::stdin()).ok()?;
    // A user's program is confined by now, and has all this from the process that became it.
    if role != USER_ROLE {
        static DETACH: Once = Once::new();
        DETACH.call_once(|| detach(role));
    }
    if role == user::ROLE {
        user::run();
    }
    Some(role.to_owned())
}

pub fn set_name(name: &str) -> io::Result<()> {
    Ok(rustix::thread::set_name(&CString::new(name)?)?)
}

/// Tells a service manager that the stack is up, as sd_notify(3) does.
pub fn notify_ready() {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    };
    let send = |to| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &to);
    if let Err(error) = address.and_then(send) {
        log::warn!("the service manager cannot be told at {}: {error}", name.display());
    }
}

/// The CPU is taken to be real.
pub fn slowness() -> u32 {
    1
}

/// Lifts the soft limit on open files to the hard one: each queue of a guest takes two.
pub fn raise_handle_limit() {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Every handle's number is below this.
pub fn handle_limit() -> u64 {
    process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Lifts the limit on locked memory as far as this process may, and returns it. Root needs that
/// too, as its privilege ends at the sandbox.
pub fn raise_lock_limit() -> u64 {
    let maximum = process::getrlimit(Resource::Memlock).maximum;
    let set =
        |limit| process::setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    let _ = set(None).or_else(|_| set(maximum));
    process::getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX)
}

/// Keeps the pages of this range out of swap, until they are unmapped.
pub fn lock_memory(start: *const u8, len: usize) -> io::Result<()> {
    // SAFETY: mlock changes no byte, and fails for a range that is not mapped.
    match len == 0 || unsafe { libc::syscall(libc::SYS_mlock, start, len) } == 0 {
        true => Ok(()),
        false => Err(io::Error::last_os_error()),
    }
}

/// Runs `make` so that what it makes is open to its owner only. Other threads are affected too.
pub fn privately<T>(make: impl FnOnce() -> T) -> T {
    let old = process::umask(fs::Mode::from_bits_truncate(0o077));
    let made = make();
    process::umask(old);
    made
}

/// Differs between any two boots of this machine.
pub fn boot_id() -> io::Result<u128> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16).map_err(io::Error::other)
}

/// Fills `bytes` from the kernel's cryptographic generator.
pub fn random(mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let flags = rustix::rand::GetRandomFlags::empty();
        let filled = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut *bytes, flags))?;
        bytes = &mut bytes[filled..];
    }
    Ok(())
}

/// Fills `bytes` so that they differ from any others, as a UUID must.
pub fn unique(bytes: &mut [u8]) -> io::Result<()> {
    random(bytes)
}

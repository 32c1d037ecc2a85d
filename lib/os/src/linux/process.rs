//! Starting a child from our own executable, and what the child does first.
//!
//! A child has three handles: its link as standard input, and a pipe for its log as standard
//! output and error. It has no terminal, no arguments but its name and no environment to speak
//! of, and it is killed when the thread that started it ends.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::{self, PipeReader, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::{self, Resource, Rlimit, Signal};

use crate::Link;

pub struct Spawned {
    pub child: Child,
    pub link: Link,
    /// Lines of a level, a space and a text. Untrusted.
    pub log: PipeReader,
}

/// Runs this executable as `vblk-ROLE NODE`.
pub fn spawn(role: &str, node: &str) -> io::Result<Spawned> {
    let (link, theirs) = Link::pair()?;
    let (log, writer) = io::pipe()?;
    // Losing log lines is better than stalling I/O behind a terminal.
    rustix::io::ioctl_fionbio(&writer, true)?;
    // The very file that we run from, so both ends of a link are always the same release.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(format!("vblk-{role}")).arg(node).current_dir("/");
    // glibc opens files in /proc and /sys to manage further arenas, which the sandbox forbids.
    command.env_clear().env("MALLOC_ARENA_MAX", "1");
    command.stdin(theirs).stdout(writer.try_clone()?).stderr(writer);
    // SAFETY: the closure makes only async-signal-safe system calls, and closes nothing that
    // the standard library still needs before the exec.
    unsafe {
        command.pre_exec(|| {
            process::setsid()?;
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // A service manager signals every process; the supervisor stops them in order.
            libc::signal(libc::SIGTERM, libc::SIG_IGN);
            // A limit on file size is an error for one request, not the end of the router.
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            // Whatever the supervisor inherited without close-on-exec stays with it.
            if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
                for handle in 3..1024 {
                    libc::fcntl(handle, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
            Ok(())
        });
    }
    Ok(Spawned { child: command.spawn()?, link, log })
}

/// The role that [`spawn`] gave this process, if it was started so.
pub fn role() -> Option<String> {
    let name = std::env::args_os().next()?.into_string().ok()?;
    let spawned = rustix::net::sockopt::socket_type(io::stdin()).is_ok();
    name.strip_prefix("vblk-").filter(|_| spawned).map(str::to_owned)
}

/// Takes the child's name, sends its log to the supervisor, and returns its link.
pub fn attach(role: &str) -> io::Result<Link> {
    rustix::thread::set_name(&CString::new(format!("vblk-{role}"))?)?;
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    // Half of a process is of no use, and the supervisor restarts only what has died.
    std::panic::set_hook(Box::new(|panic| {
        log::error!("{}", panic.to_string().replace('\n', " "));
        std::process::abort();
    }));
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let _ =
            io::stderr().write_all(format!("{} {}\n", record.level(), record.args()).as_bytes());
    }

    fn flush(&self) {}
}

/// Lifts the soft limit on open files to the hard one: each queue of a guest takes two.
pub fn raise_handle_limit() {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Runs `make` so that what it makes is open to its owner only. Other threads are affected too.
pub fn privately<T>(make: impl FnOnce() -> T) -> T {
    let old = process::umask(rustix::fs::Mode::from_bits_truncate(0o077));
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

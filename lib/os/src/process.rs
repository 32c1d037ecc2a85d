//! Starting a child from our own executable or a user's, and what the child does first.
//!
//! A child has three handles: its link as standard input, and a pipe for its log as standard
//! output and error. It has no terminal, no arguments but its name and no environment to speak
//! of, and it does not outlive its parent.

pub mod secret;

use std::io::{self, PipeReader, Write};
use std::os::fd::AsFd;

pub use crate::system::process::{
    Child, Executable, boot_id, handle_limit, installed_path, notify_ready, privately,
    raise_handle_limit, random, unique,
};
use crate::{Link, system};

/// The role of a user's program.
pub const USER_ROLE: &str = "user";

pub struct Spawned {
    pub child: Child,
    pub link: Link,
    /// Lines of a level, a space and a text. Untrusted.
    pub log: PipeReader,
}

/// Runs an executable, by default this one, in a role, for a node.
pub fn spawn(executable: Option<&Executable>, role: &str, node: &str) -> io::Result<Spawned> {
    let (link, theirs) = Link::pair()?;
    let (log, writer) = io::pipe()?;
    // Losing log lines is better than stalling I/O behind a terminal.
    crate::socket::set_nonblocking(&writer)?;
    let child = system::process::start(executable, role, node, theirs.as_fd(), writer.as_fd())?;
    Ok(Spawned { child, link, log })
}

/// Runs a user's program in [`USER_ROLE`], as confined from its start as the system allows. If it
/// turns out that it cannot be run, the only message on its link is a string that says why.
pub fn spawn_users(executable: &Executable, node: &str) -> io::Result<Spawned> {
    system::process::spawn_users(executable, node)
}

/// The role that [`spawn`] gave this process, if it was started so.
pub fn role() -> Option<String> {
    system::process::role()
}

/// Takes the child's name, sends its log to the supervisor, and returns its link.
pub fn attach(role: &str) -> io::Result<Link> {
    system::process::set_name(&format!("vblk-{role}"))?;
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    // Half of a process is of no use, and the supervisor restarts only what has died.
    std::panic::set_hook(Box::new(|panic| {
        log::error!("{}", panic.to_string().replace('\n', " "));
        std::process::abort();
    }));
    // On Redox, the standard library's copy would not be closed on exec, and so count as a stray.
    Link::adopt(rustix::io::fcntl_dupfd_cloexec(io::stdin(), 3)?)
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

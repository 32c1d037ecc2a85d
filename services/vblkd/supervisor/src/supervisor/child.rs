//! A process of ours: hearing from it, and passing on its log.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGKILL, SIGSYS};
use vblk_os::Link;
use vblk_os::process::{self, Executable, Spawned};

use super::Event;
use crate::console::LogLimit;

const LOG_LINE_BYTES: u64 = 1024;

pub struct Death {
    pub how: String,
    /// It was not killed from outside, so its executable or a request may be to blame.
    pub crashed: bool,
}

/// Killed when dropped.
pub struct Child {
    process: process::Child,
    pub link: Arc<Link>,
}

impl Child {
    pub fn spawn(
        executable: Option<&Executable>,
        role: &str,
        node: &str,
        title: String,
    ) -> io::Result<Self> {
        Self::adopt(process::spawn(executable, role, node)?, title)
    }

    /// The only way in which a user's program may be run.
    pub fn spawn_users(executable: &Executable, node: &str, title: String) -> io::Result<Self> {
        Self::adopt(process::spawn_users(executable, node)?, title)
    }

    fn adopt(Spawned { child, link, log }: Spawned, title: String) -> io::Result<Self> {
        let child = Self { process: child, link: Arc::new(link) };
        std::thread::Builder::new().spawn(move || relay_log(log, &title))?;
        Ok(child)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
    }

    /// Makes sure that it is dead, and says how it died.
    pub fn reap(mut self) -> Death {
        self.kill();
        let status = self.process.wait();
        let signal = status.as_ref().ok().and_then(ExitStatusExt::signal);
        let how = match status {
            _ if signal == Some(SIGSYS) => "stopped by the sandbox".into(),
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        Death { how, crashed: signal != Some(SIGKILL) }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        let _ = self.process.wait();
    }
}

/// Turns each message on a link into an event, and its end, or any garbage, into `None`.
pub fn listen<T: DeserializeOwned>(
    link: Arc<Link>,
    events: SyncSender<Event>,
    event: impl Fn(Option<(T, Vec<OwnedFd>)>) -> Event + Send + 'static,
) -> io::Result<()> {
    let listen = move || {
        while let Ok(message) = link.receive() {
            events.send(event(Some(message))).ok()?;
        }
        events.send(event(None)).ok()
    };
    std::thread::Builder::new().spawn(listen).map(drop)
}

fn relay_log(pipe: PipeReader, title: &str) {
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    let mut limit = LogLimit::default();
    while pipe.by_ref().take(LOG_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        let text = printable(String::from_utf8_lossy(&line).trim_end());
        let parts =
            text.split_once(' ').and_then(|(level, text)| Some((level.parse().ok()?, text)));
        let (level, text) = parts.unwrap_or((log::Level::Warn, &text));
        if limit.allows(title) {
            log::log!(level, "{title}: {text}");
        }
        line.clear();
    }
}

/// A child's words, made fit for a terminal.
pub fn printable(text: &str) -> String {
    text.chars().take(4096).map(|char| if char.is_control() { ' ' } else { char }).collect()
}

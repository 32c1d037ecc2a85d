//! A process of ours: hearing from it, passing on its log, and judging how often it dies.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use signal_hook::consts::SIGSYS;
use vblk_os::Link;
use vblk_os::process::{self, Spawned};

use super::Event;
use crate::console::LogLimit;

const LOG_LINE_BYTES: u64 = 1024;
/// A process that served for this long starts with a clean record.
const GOOD_SERVICE: Duration = Duration::from_secs(1);
const MAX_QUICK_DEATHS: u32 = 10;

/// Killed when dropped.
pub struct Child {
    process: process::Child,
    pub link: Arc<Link>,
}

impl Child {
    pub fn spawn(role: &str, node: &str, title: String) -> io::Result<Self> {
        let Spawned { child, link, log } = process::spawn(role, node)?;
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
    pub fn reap(mut self) -> String {
        self.kill();
        match self.process.wait() {
            Ok(status) if status.signal() == Some(SIGSYS) => "stopped by the sandbox".into(),
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        }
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
        if limit.allows() {
            log::log!(level, "{title}: {text}");
        }
        line.clear();
    }
}

/// A child's words, made fit for a terminal.
pub fn printable(text: &str) -> String {
    text.chars().take(4096).map(|char| if char.is_control() { ' ' } else { char }).collect()
}

#[derive(Default)]
pub struct Deaths {
    pub total: u64,
    quick: u32,
    pub serving_since: Option<Instant>,
    pub last: Option<Instant>,
}

impl Deaths {
    /// Notes a death. Returns when to start again, or `None` if it keeps dying.
    pub fn note(&mut self) -> Option<Instant> {
        let served = self.serving_since.take().is_some_and(|since| since.elapsed() >= GOOD_SERVICE);
        self.quick = if served { 0 } else { self.quick + 1 };
        (self.total, self.last) = (self.total + 1, Some(Instant::now()));
        let pause = Duration::from_millis(((1 << self.quick.min(MAX_QUICK_DEATHS)) - 1).min(250));
        (self.quick < MAX_QUICK_DEATHS).then(|| Instant::now() + pause)
    }
}

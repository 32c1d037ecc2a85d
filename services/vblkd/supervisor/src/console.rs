//! The supervisor's output. A thread of its own writes it, and drops lines if it must: a
//! terminal that is paused, or a pipe that nobody reads, must not hold up a restart.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::time::{Duration, Instant};

enum Line {
    Result(String),
    Log(String),
    /// Dropped when all before it has been written.
    Mark(#[expect(dead_code, reason = "only its drop counts")] Sender<()>),
}

static LINES: LazyLock<SyncSender<Line>> = LazyLock::new(|| {
    let (sender, lines) = mpsc::sync_channel(8192);
    std::thread::spawn(move || {
        for line in lines {
            let _ = match line {
                Line::Result(text) => io::stdout().write_all(text.as_bytes()),
                Line::Log(text) => io::stderr().write_all(text.as_bytes()),
                Line::Mark(_) => Ok(()),
            };
        }
    });
    sender
});

/// Prints a line to standard output.
pub(crate) fn say(line: &str) {
    let _ = LINES.try_send(Line::Result(format!("{line}\n")));
}

/// Logs to standard error. Flush it before exiting.
pub struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let level = match record.level() {
            log::Level::Error => "error: ",
            log::Level::Warn => "warning: ",
            _ => "",
        };
        let _ = LINES.try_send(Line::Log(format!("{level}{}\n", record.args())));
    }

    fn flush(&self) {
        let (mark, written) = mpsc::channel();
        let _ = LINES.try_send(Line::Mark(mark));
        let _ = written.recv_timeout(Duration::from_secs(5));
    }
}

/// Lets one source log twenty lines in ten seconds.
#[derive(Default)]
pub(crate) struct LogLimit {
    since: Option<Instant>,
    count: u32,
}

impl LogLimit {
    pub fn allows(&mut self, source: &str) -> bool {
        if self.since.is_none_or(|since| since.elapsed() > Duration::from_secs(10)) {
            *self = Self { since: Some(Instant::now()), count: 0 };
        }
        self.count = self.count.saturating_add(1);
        if self.count == 21 {
            log::warn!("{source}: further lines are left out for up to ten seconds");
        }
        self.count <= 20
    }
}

//! The supervisor's output. A thread of its own writes it, and drops lines if it must: a
//! terminal that is paused, or a pipe that nobody reads, must not hold up a restart.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

enum Line {
    Result(String),
    Log(String),
    /// Dropped when all before it has been written.
    Mark(#[expect(dead_code, reason = "only its drop counts")] Sender<()>),
}

/// How many lines may wait. That is more than the largest stack prints when it starts.
const MAX_WAITING: usize = 8 * vblk_config::MAX_NODES;

static WAITING: AtomicUsize = AtomicUsize::new(0);
static LINES: LazyLock<Sender<Line>> = LazyLock::new(|| {
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        for line in lines {
            WAITING.fetch_sub(1, Relaxed);
            let _ = match line {
                Line::Result(text) => io::stdout().write_all(text.as_bytes()),
                Line::Log(text) => io::stderr().write_all(text.as_bytes()),
                Line::Mark(_) => Ok(()),
            };
        }
    });
    sender
});

fn send(line: Line) {
    if WAITING.load(Relaxed) < MAX_WAITING {
        WAITING.fetch_add(1, Relaxed);
        let _ = LINES.send(line);
    }
}

/// Prints a line to standard output.
pub(crate) fn say(line: &str) {
    send(Line::Result(format!("{line}\n")));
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
        send(Line::Log(format!("{level}{}\n", record.args())));
    }

    fn flush(&self) {
        let (mark, written) = mpsc::channel();
        send(Line::Mark(mark));
        let _ = written.recv_timeout(Duration::from_secs(5));
    }
}

//! The bar that a long job shows, if standard error is a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde_json::json;
use vblk_function::control::{Job, Progress};
use vblk_supervisor::{NodeStatus, Status};

use crate::client::Call;
use crate::render::{bar, cut, screen};

pub const EVERY: Duration = Duration::from_millis(200);

/// "safe: resync ████░░░░ 52%, about 9 s left", if the node is at a job.
pub fn describe(node: &NodeStatus) -> Option<String> {
    let Progress { job, percent } = node.progress?;
    // A mirror's detail ends with the time that is left, or with what holds the job up.
    let outlook = node.detail.rsplit_once("% to ").and_then(|(_, rest)| rest.split_once(", "));
    let outlook = outlook.filter(|_| job != Job::Check).map(|(_, outlook)| format!(", {outlook}"));
    let (name, bar) = (&node.name, bar(percent.into()));
    Some(format!("{name}: {job} {bar} {percent}%{}", outlook.unwrap_or_default()))
}

/// Wiped when it is dropped.
pub struct Line {
    is_seen: bool,
}

impl Default for Line {
    fn default() -> Self {
        Self { is_seen: io::stderr().is_terminal() }
    }
}

impl Line {
    pub fn show(&self, node: &NodeStatus) {
        self.draw(&describe(node).unwrap_or_default());
    }

    fn draw(&self, text: &str) {
        if self.is_seen {
            // The cursor goes back, so that a log line takes the bar's place.
            let line = format!("{}\x1b[K\r", cut(text, screen(io::stderr()).0));
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.draw("");
    }
}

/// Shows a node's progress for as long as `job` takes.
pub fn during<T>(call: Call, name: &str, job: impl FnOnce() -> T) -> T {
    let (running, ended) = mpsc::channel::<()>();
    let watch = move || {
        let line = Line::default();
        while line.is_seen && ended.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
            let status: Status = serde_json::from_value(call("status", json!({})).ok()?).ok()?;
            line.show(status.nodes.iter().find(|node| node.name == name)?);
        }
        Some(())
    };
    std::thread::scope(|scope| {
        let _running = running;
        scope.spawn(watch);
        job()
    })
}

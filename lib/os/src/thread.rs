//! What the scheduler says about a thread of another process, to tell a hang from a busy machine.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct ThreadId {
    process: u32,
    thread: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It runs or waits for a core, and has had this much time on one so far.
    Runnable(Duration),
    /// It waits for something, and a signal would end that.
    Blocked,
    /// It waits for a device, a file system or memory, and not even a kill would end that.
    Uninterruptible,
    /// A signal or a debugger has stopped it.
    Stopped,
}

#[cfg(target_os = "linux")]
impl ThreadId {
    pub fn current() -> Option<Self> {
        let thread = rustix::thread::gettid().as_raw_pid().cast_unsigned();
        Some(Self { process: std::process::id(), thread })
    }

    /// Returns `None` if the thread has ended, or `/proc` cannot be read.
    pub fn activity(self) -> Option<Activity> {
        let stat = std::fs::read(format!("/proc/{}/task/{}/stat", self.process, self.thread));
        let stat = stat.ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name before them may hold anything. See proc_pid_stat(5), fields 3, 14 and 15.
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let ticks = |at: usize| fields.get(at)?.parse::<u64>().ok();
        let millis = (ticks(11)? + ticks(12)?) * 1000 / rustix::param::clock_ticks_per_second();
        Some(match *fields.first()? {
            "R" => Activity::Runnable(Duration::from_millis(millis)),
            "D" => Activity::Uninterruptible,
            "T" | "t" => Activity::Stopped,
            _ => Activity::Blocked,
        })
    }
}

/// Redox says nothing about other threads.
#[cfg(target_os = "redox")]
impl ThreadId {
    pub fn current() -> Option<Self> {
        None
    }

    pub fn activity(self) -> Option<Activity> {
        None
    }
}

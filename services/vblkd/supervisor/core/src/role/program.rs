//! Which executable a process is started from, and when it goes back to the one before.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// A new executable that crashes within this time is given up for the one before.
const PROBATION: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The executor's handle of one particular file, whatever has its name now. It has one handle
    /// for each file. Without any, this is the supervisor's own file, or the one at `exec`.
    pub file: Option<Arc<dyn Any + Send + Sync>>,
    /// The path of a user's program. That must never be started as one of ours.
    pub exec: Option<PathBuf>,
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        let address = |it: &Self| it.file.as_ref().map(|file| Arc::as_ptr(file).cast::<()>());
        address(self) == address(other) && self.exec == other.exec
    }
}

#[derive(Default)]
pub struct Programs {
    pub current: Program,
    /// The one before, and until when it may return.
    fallback: Option<(Program, Duration)>,
    /// An upgrade is waiting for the process, so the one before may return however long that takes.
    pub is_awaited: bool,
}

impl Programs {
    pub fn new(current: Program) -> Self {
        Self { current, ..Self::default() }
    }

    pub fn can_fall_back(&self, now: Duration) -> bool {
        self.fallback.as_ref().is_some_and(|(_, until)| self.is_awaited || now < *until)
    }

    pub fn upgrade(&mut self, new: &Program, now: Duration) {
        self.fallback.take_if(|(_, until)| now >= *until);
        self.is_awaited = true;
        if *new != self.current {
            let old = std::mem::replace(&mut self.current, new.clone());
            // One that is still on probation is nothing to go back to.
            let proven = self.fallback.take().map_or(old, |(older, _)| older);
            self.fallback = Some((proven, now + PROBATION));
        }
    }

    /// Goes back to the executable before, if this trouble may be the new one's fault. Returns
    /// what to tell the user of that.
    pub fn fall_back(&mut self, title: &str, trouble: &str, now: Duration) -> Option<String> {
        let may = self.can_fall_back(now);
        (self.current, _) = self.fallback.take().filter(|_| may)?;
        let error =
            format!("{title} goes back to the executable before, as the new one failed: {trouble}");
        log::error!("{error}");
        Some(error)
    }
}

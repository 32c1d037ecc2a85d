//! When to try again what the host has not allowed for now.

use std::time::Duration;

use crate::event::Obstacle;

/// A dead stack's I/O holds its locks for a moment. Whoever holds one for longer is someone else.
const LOCK_WAIT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A node that has never opened counts as failed after a shortage this long, so that nobody waits
/// for it. It keeps trying all the same.
const SHORTAGE_WAIT: Duration = Duration::from_secs(2);

/// The attempts that have failed since the last success.
#[derive(Debug, Default)]
pub struct Retry {
    since: Option<Duration>,
    pause: Duration,
    /// What the host is short of, if that is the trouble.
    pub shortage: Option<String>,
    /// That shortage has lasted.
    pub is_lasting: bool,
}

impl Retry {
    /// Returns when to try again, or else why not to. `locks_released` is when a process that may
    /// have had what is taken last ended.
    pub fn after(
        &mut self,
        title: &str,
        obstacle: Obstacle,
        now: Duration,
        locks_released: Duration,
    ) -> Result<Duration, String> {
        let since = *self.since.get_or_insert(now);
        match obstacle {
            Obstacle::Shortage(reason) => {
                if self.shortage.is_none() {
                    log::warn!("{title}: {reason}; trying again");
                }
                self.shortage = Some(reason);
                self.is_lasting = now >= since + SHORTAGE_WAIT;
            }
            Obstacle::Fenced => {}
            Obstacle::Taken(_) if now < locks_released + LOCK_WAIT => {}
            lasting => {
                *self = Self::default();
                return Err(lasting.into_reason());
            }
        }
        self.pause = (self.pause * 5 / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        Ok(now + self.pause)
    }
}

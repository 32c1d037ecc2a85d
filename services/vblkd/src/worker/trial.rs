//! Finds the disk whose clients keep crashing routers.
//!
//! A successor takes up each client's state and repeats its unanswered requests, so whatever
//! crashed one router crashes the next. Once that has happened, disks that have survivors open one
//! at a time, in all workers together, and the pulse names the one that is on trial. If the router
//! crashes or hangs then, the keeper drops that disk's clients.

use std::io;
use std::time::Duration;

use vblk_os::Interest;

use super::disks::Opening;
use super::{LINK, Worker};

/// A trial lasts until the disk has no request in flight, within these bounds.
const SHORTEST: Duration = Duration::from_millis(2);
const LONGEST: Duration = Duration::from_millis(50);
pub const LOOK_EVERY: Duration = SHORTEST;

/// The worker serves as ever meanwhile, but takes no orders.
pub enum Trial {
    /// Another worker has a disk on trial.
    Waiting(Box<Opening>),
    /// `since` is set once the disk has had a whole turn.
    Running { disk: usize, since: Option<Duration> },
}

impl Worker {
    pub(super) fn open_or_try(&mut self, opening: Opening) {
        let keeper = &self.core.keeper;
        if keeper.is_wary.get() && keeper.has_estate(opening.node) {
            self.core.poller.remove(&self.link);
            self.trial = Some(Trial::Waiting(opening.into()));
        } else {
            self.open_disk(&opening);
        }
    }

    /// Ends a turn. Returns whether it has opened a disk.
    #[cold]
    pub(super) fn pursue_trial(&mut self) -> io::Result<bool> {
        match self.trial.take() {
            Some(Trial::Waiting(opening)) if self.core.keeper.pulse.begin_trial(opening.node) => {
                self.trial = Some(Trial::Running { disk: opening.node, since: None });
                self.open_disk(&opening);
                return Ok(true);
            }
            Some(Trial::Running { disk, since }) => {
                let since = since.unwrap_or_else(vblk_os::now);
                let is_busy =
                    self.fronts.of_disk(Some(disk)).iter().any(|id| self.core.router.owes(*id));
                if self.now < since + if is_busy { LONGEST } else { SHORTEST } {
                    self.trial = Some(Trial::Running { disk, since: Some(since) });
                } else {
                    self.core.keeper.pulse.end_trial();
                    self.core.poller.add(&self.link, LINK, Interest::Level)?;
                }
            }
            waiting => self.trial = waiting,
        }
        Ok(false)
    }
}

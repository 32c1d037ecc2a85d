//! What the mirror says of itself in `vblk status`.

use vblk_function::control::{Cause, Job};
use vblk_function::{Health, Status};

use crate::progress::Progress;
use crate::{Mirror, STUCK_RECORD};

const DISPUTED: &str = "a scrub has found that its legs differ, and reads may be wrong";

impl Mirror {
    /// Tells the background task and the supervisor that something has changed.
    pub(crate) fn report(&self) {
        self.changed.notify();
        let members = self.members.borrow();
        self.cx.set_whole_children(members.in_sync().map(|child| members.name_of(child)).collect());
        let left = self.regions.borrow().lacked_by(members.live()).count_ones(..);

        let percent = |left: u64, of: u64| (u128::from(left) * 100).div_ceil(of.into());
        let now = self.cx.now();
        let copying = || {
            let time = self.resyncing.get().map(|mut it| {
                it.left = left as u64;
                it.time_left(now)
            });
            let stuck =
                |at| format!(", held up until the unreadable block at byte {at} is overwritten");
            let time = self.unreadable.get().map(stuck).or(time);
            format!(
                "{}% to copy{}",
                percent(left as u64, self.layout().regions() as u64),
                time.unwrap_or_default()
            )
        };
        let scrubbing = |it: Progress| {
            format!("{}% to scrub{}", percent(it.left, self.layout().size), it.time_left(now))
        };
        let (health, detail) = match (self.trouble.get(), members.absences()) {
            _ if self.taken.get().is_some() => {
                (Health::Failed, self.taken.get().cloned().unwrap_or_default())
            }
            _ if self.record_is_stuck.get() => {
                (Health::Degraded, format!("writes wait: {STUCK_RECORD}"))
            }
            (Status::NoSpace | Status::Full, _) => {
                (Health::Full, "its legs are out of space".into())
            }
            (Status::Ok, Some(absences)) if members.is_catching_up() => {
                (Health::Degraded, format!("{absences}; {}", copying()))
            }
            (Status::Ok, Some(absences)) => (Health::Degraded, absences),
            (Status::Ok, None) if left == 0 && !members.is_catching_up() => {
                (Health::Ok, self.scrubbing.get().map(scrubbing).unwrap_or_default())
            }
            (Status::Ok, None) if self.geometry.read_only => {
                (Health::Degraded, "its legs may differ, and it is read-only".into())
            }
            (Status::Ok, None) => (Health::Resyncing, copying()),
            (status, _) => (Health::Failed, format!("no leg takes writes: {status}")),
        };
        let resync = (health == Health::Resyncing || members.is_catching_up())
            .then(|| Job::Resync.with(left as u64, self.layout().regions() as u64));
        let (health, cause, detail) = match health {
            Health::Ok | Health::Resyncing | Health::Degraded if self.dispute.borrow().stands() => {
                let rest = if detail.is_empty() { detail } else { format!("; {detail}") };
                (Health::Degraded, Some(Cause::ScrubFaults), format!("{DISPUTED}{rest}"))
            }
            Health::Degraded if !self.record_is_stuck.get() => {
                (health, members.cause_of_absences(), detail)
            }
            _ => (health, self.taken.get().map(|_| Cause::TakenOver), detail),
        };
        self.cx.set_cause(cause);
        self.cx.set_health(health, detail);
        let scrub = self.scrubbing.get().map(|it| Job::Scrub.with(it.left, self.layout().size));
        self.cx.set_progress(resync.or(scrub));
    }
}

//! What the mirror says of itself in `vblk status`.

use vblk_config::format_size;
use vblk_function::control::{Cause, Job};
use vblk_function::{Health, Status};

use crate::format::DATA_OFFSET;
use crate::progress::Progress;
use crate::{Mirror, STUCK_RECORD};

impl Mirror {
    /// What is wrong with the data, the gravest first.
    fn faults(&self) -> Vec<(Cause, String)> {
        let lost = self.lost.borrow().describe();
        let mut faults: Vec<_> = lost.map(|text| (Cause::DataLost, text)).into_iter().collect();
        let dispute = self.dispute.borrow();
        if dispute.lists_blocks() {
            let text = "a scrub has found that its legs differ, and reads may be wrong";
            faults.push((Cause::ScrubFaults, text.into()));
        } else if dispute.stands() {
            faults.push((
                Cause::ScrubFaults,
                "a scrub has found damage that `--repair` mends".into(),
            ));
        }
        for member in self.members.borrow().list.iter().filter(|it| it.rot.is_failing()) {
            let (name, places) = (&member.name, member.rot.places);
            faults.push((
                Cause::LegFailing,
                format!("leg {name} is failing: it was wrong in {places} places"),
            ));
        }
        faults
    }

    /// What is worth knowing, and needs nothing to be done at once.
    fn remarks(&self) -> Vec<String> {
        let members = self.members.borrow();
        let healed = members.list.iter().filter(|member| member.rot.healed_bytes > 0);
        let healed = healed
            .map(|it| format!("healed {} on leg {}", format_size(it.rot.healed_bytes), it.name));
        let size = self.size_in_headers.get();
        let uncovered = match self.sums_at.get() {
            None => {
                let needed = (DATA_OFFSET + size + self.paging.bytes_for(size)).div_ceil(1 << 20);
                Some(format!("no checksums until each leg has {needed}M"))
            }
            Some(_) if self.table.covered() < size && !members.is_whole() => {
                Some("some data has no checksums until every leg is back".into())
            }
            Some(_) => None,
        };
        healed.chain(uncovered).collect()
    }

    /// Tells the background task and the supervisor that something has changed.
    pub(crate) fn report(&self) {
        self.changed.notify();
        let members = self.members.borrow();
        self.cx.set_whole_children(members.in_sync().map(|child| members.name_of(child)).collect());
        self.table.set_in_sync(members.in_sync());
        let left = self.due_regions().count_ones(..);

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
            let job =
                if self.regions.borrow().lack_any(members.live()) { "copy" } else { "checksum" };
            format!(
                "{}% to {job}{}",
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
            (Status::Ok, None) if !self.can_copy() => {
                (Health::Ok, self.scrubber.progress.get().map(scrubbing).unwrap_or_default())
            }
            (Status::Ok, None) if self.geometry.read_only && members.list.len() == 1 => {
                (Health::Ok, String::new())
            }
            (Status::Ok, None) if self.geometry.read_only => {
                (Health::Degraded, "its legs may differ, and it is read-only".into())
            }
            (Status::Ok, None) => (Health::Resyncing, copying()),
            (status, _) => (Health::Failed, format!("no leg takes writes: {status}")),
        };
        let resync = (health == Health::Resyncing || members.is_catching_up())
            .then(|| Job::Resync.with(left as u64, self.layout().regions() as u64));
        let serves = matches!(health, Health::Ok | Health::Resyncing | Health::Degraded);
        let faults = if serves { self.faults() } else { Vec::new() };
        let (health, cause) = match (faults.first(), health) {
            (Some((cause, _)), _) => (Health::Degraded, Some(*cause)),
            (None, Health::Degraded) if !self.record_is_stuck.get() => {
                (health, members.cause_of_absences())
            }
            _ => (health, self.taken.get().map(|_| Cause::TakenOver)),
        };
        let mut parts: Vec<_> = faults.into_iter().map(|(_, text)| text).collect();
        parts.extend(self.remarks().into_iter().filter(|_| serves));
        parts.extend(Some(detail).filter(|it| !it.is_empty()));
        let detail = parts.join("; ");
        self.cx.set_cause(cause);
        self.cx.set_health(health, detail);
        let scrub =
            self.scrubber.progress.get().map(|it| Job::Scrub.with(it.left, self.layout().size));
        self.cx.set_progress(resync.or(scrub));
    }
}

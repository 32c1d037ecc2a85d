//! What the pool says of itself: its state and space in `vblk status`, and warnings as it fills.

use std::time::Duration;

use vblk_function::Health;
use vblk_function::control::Space;

use crate::{Error, Snap};

const BETWEEN_REPORTS: Duration = Duration::from_secs(1);
/// In percent. A warning is given again only after use has been [`SLACK`] below its mark.
const MARKS: [u64; 2] = [80, 95];
const SLACK: u64 = 5;

fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).clamp(1, 5);
    let (tenths, unit) = ((bytes * 10) >> (10 * power), &"KMGTP"[power as usize - 1..][..1]);
    format!("{}.{} {unit}iB", tenths / 10, tenths % 10)
}

fn percent(Space { used, capacity }: Space) -> u64 {
    used * 100 / capacity.max(1)
}

fn describe(space: Space) -> String {
    format!("{} of {} used ({}%)", size(space.used), size(space.capacity), percent(space))
}

impl Snap {
    fn space(&self) -> Space {
        let metadata = self.metadata.borrow();
        let (capacity, size) = (metadata.capacity(), self.layout().cluster_size);
        Space { used: metadata.used_clusters().min(capacity) * size, capacity: capacity * size }
    }

    pub(crate) fn report(&self) {
        let (space, trouble) = (self.space(), self.trouble.borrow());
        let (health, trouble) = match &*trouble {
            (Health::Ok, _) if self.notes.get().damaged.is_some() => {
                (Health::Degraded, "some of its metadata is damaged")
            }
            (health, trouble) => (*health, trouble.as_str()),
        };
        let separator = if trouble.is_empty() { "" } else { "; " };
        self.cx.set_health(health, format!("{trouble}{separator}{}", describe(space)));
        if self.reported.replace(Some(space)) != Some(space) {
            self.cx.report_space(space);
        }
    }

    pub(crate) async fn keep_reporting(&self) {
        loop {
            self.changed.until(|| self.reported.get() != Some(self.space())).await;
            self.warn_if_filling();
            self.report();
            self.cx.sleep(BETWEEN_REPORTS).await;
        }
    }

    /// The last mark that was passed is in the keep, so a successor does not repeat the warning.
    pub(crate) fn warn_if_filling(&self) {
        let (space, warned) = (self.space(), self.cx.keep().load::<u64>(0));
        let is_past =
            |mark: &u64| percent(space) + if *mark <= warned { SLACK } else { 0 } >= *mark;
        let mark = MARKS.into_iter().rfind(is_past).unwrap_or(0);
        if mark > warned {
            log::warn!("over {mark}% full, with {}; grow it, or delete snapshots", describe(space));
        }
        self.cx.keep().store(0, &mark);
    }

    pub(crate) fn set_health(&self, health: Health, trouble: String) {
        if !self.broken.get() {
            self.trouble.replace((health, trouble));
            self.report();
        }
    }

    pub(crate) fn recover_from_full(&self) {
        if self.trouble.borrow().0 == Health::Full && !self.starved.get() {
            self.set_health(Health::Ok, String::new());
        }
    }

    pub(crate) fn announce_room(&self) {
        self.recover_from_full();
        self.cx.announce_room();
    }

    pub(crate) fn damaged(&self) -> Error {
        self.note_damage(true);
        Error::Damaged
    }
}

//! Keeps count of what each leg has had wrong, and of data that no leg has right.

use serde::{Deserialize, Serialize};
use vblk_function::control::Gauge;

use crate::Mirror;

/// A leg that has been healed in this many places is reported as failing. It is not put out: it may
/// have the only right copy of some other block.
const FAILING_AT: u32 = 10;
/// Faults that lie closer together than this count as one place.
const ONE_PLACE: u64 = 1 << 20;

/// Of one leg. The stack's record keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Rot {
    pub healed_bytes: u64,
    /// How many places have been healed since a scrub last found nothing wrong with the leg.
    pub places: u32,
    last_at: u64,
}

impl Rot {
    pub fn is_failing(&self) -> bool {
        self.places >= FAILING_AT
    }
}

impl Mirror {
    /// `fault` completes "leg a … at byte 4096".
    pub(crate) fn note_healed(&self, child: u8, offset: u64, bytes: u64, fault: &str) {
        let mut members = self.members.borrow_mut();
        let member = &mut members.list[usize::from(child)];
        let (name, rot) = (&member.name, &mut member.rot);
        log::warn!("leg {name} {fault} at byte {offset}; healed {bytes} bytes");
        let goes_on = rot.places > 0 && (1..=ONE_PLACE).contains(&offset.wrapping_sub(rot.last_at));
        rot.healed_bytes += bytes;
        rot.places = rot.places.saturating_add((!goes_on).into());
        rot.last_at = offset;
        drop(members);
        self.are_notes_due.set(true);
        self.report_healed();
    }

    pub(crate) fn note_lost(&self, offset: u64) {
        if self.lost.replace(Some(offset)) != Some(offset) {
            log::error!("no leg has the right data at byte {offset}, so reads of it fail");
            self.are_notes_due.set(true);
            self.report();
        }
    }

    pub(crate) fn report_healed(&self) {
        let members = self.members.borrow();
        let legs = members.list.iter();
        self.cx.report_healed(
            legs.map(|it| Gauge { name: it.name.clone(), value: it.rot.healed_bytes }).collect(),
        );
        self.report();
    }
}

//! Keeps count of what each leg has had wrong, and of data that no leg has right.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use vblk_function::control::Gauge;
use vblk_function::store::BLOCK_BYTES;

use crate::Mirror;

/// A leg that has been healed in this many places is reported as failing. It is not put out: it may
/// have the only right copy of some other block.
const FAILING_AT: u32 = 10;
/// Faults that lie closer together than this count as one place.
const ONE_PLACE: u64 = 1 << 20;

/// The record has room for only so many lost blocks.
const MOST_LISTED: usize = 200;

/// The blocks that no leg has been found to have right. The stack's record keeps them, so that they
/// get no new sum after a power cut. No lease covers one, and it leaves the record before it is written.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Lost {
    /// By offset.
    pub listed: BTreeSet<u64>,
    /// Some did not fit, and no scrub has found them gone.
    pub has_more: bool,
}

impl Lost {
    pub fn has(&self, offset: u64) -> bool {
        self.listed.contains(&offset)
    }

    /// The listed blocks that lie wholly in this range.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = u64> {
        self.listed.range(range.clone()).copied().filter(|block| block + BLOCK_BYTES <= range.end)
    }

    pub fn describe(&self) -> Option<String> {
        let first = self.listed.first().map(|at| format!(" at byte {at}"));
        let is_all = self.listed.len() == 1 && !self.has_more;
        let places = first.or(self.has_more.then(|| " in places".into()))?;
        let rest = if is_all || self.listed.is_empty() { "" } else { " and elsewhere" };
        Some(format!("no leg has the right data{places}{rest}"))
    }
}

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
        let mut lost = self.lost.borrow_mut();
        let is_news = match lost.listed.len() < MOST_LISTED || lost.has(offset) {
            true => lost.listed.insert(offset),
            false => !std::mem::replace(&mut lost.has_more, true),
        };
        drop(lost);
        if is_news {
            log::error!("no leg has the right data at byte {offset}, so reads of it fail");
            self.are_notes_due.set(true);
            self.report();
        }
    }

    /// Takes the blocks that lie wholly in this range off the list. Returns whether it had any.
    pub(crate) fn forget_lost(&self, range: Range<u64>) -> bool {
        let blocks: Vec<_> = self.lost.borrow().within(&range).collect();
        for block in &blocks {
            self.lost.borrow_mut().listed.remove(block);
            self.are_notes_due.set(true);
            self.report();
        }
        !blocks.is_empty()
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

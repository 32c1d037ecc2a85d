//! Scrubs one batch of data, and lists what is wrong in it.

use std::cell::{Cell, RefCell};

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Extent, Status, join_all};
use vblk_sums::{BLOCK, UNKNOWN, ZEROS, sum_of};

use super::Scrub;
use crate::Mirror;
use crate::format::DATA_OFFSET;
use crate::verdict::{Finding, Verdict};
use crate::verify::blocks_in;

const MAX_LISTED: usize = 100;
/// How many windows are read side by side.
const READERS: usize = 20;

/// What a scrub has found. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Scrubbed {
    pub compared: u64,
    /// Where some leg is wrong, differs or cannot be read.
    pub damaged: u64,
    pub repaired: u64,
    /// The damage of which nothing says which leg is right.
    pub undecided: u64,
    /// The damage of which no leg is right.
    pub lost: u64,
    /// How many legs it has read.
    pub legs: usize,
    /// The first places.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Fault {
    pub leg: String,
    pub offset: u64,
    pub length: u64,
    pub unreadable: bool,
    /// Nothing says which leg is right here, so each is listed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undecided: bool,
    /// No leg is right here, so each is listed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lost: bool,
}

impl Mirror {
    /// Returns how many bytes it has read of each leg.
    pub(super) async fn scrub_batch(
        &self,
        batch: Extent,
        scrub: &mut Scrub,
    ) -> anyhow::Result<u64> {
        let purpose = self.purpose_of(&scrub.remedy)?;
        let legs = self.legs_in_sync();
        scrub.found.legs = legs.len();
        scrub
            .flawless
            .retain(|name, _| legs.iter().any(|it| self.members.borrow().name_of(*it) == *name));
        if self.is_untouched(batch, &legs).await {
            return Ok(0);
        }
        let pages = self.pages_of(batch);
        let sums_of = async |page| match self.extent_of_page(page).offset < self.table.covered() {
            true => self.check_page(page).await,
            false => Ok(Vec::new()),
        };
        let sums = join_all(pages.clone().map(sums_of)).await;
        let sums = sums
            .into_iter()
            .collect::<Result<Vec<_>, _>>()
            .context("its checksums cannot be read")?;

        // Most differences are writes under way, so only a second look has to hold those up.
        let (next, read, suspects) =
            (Cell::new(batch.offset), Cell::new(0), RefCell::new(Vec::new()));
        let reader = async || {
            while next.get() < batch.end() {
                let window = self.first_window(next.get(), batch.end());
                next.set(window.end());
                let page = usize::try_from(self.page_at(window.offset) - pages.start).unwrap_or(0);
                if !self.looks_right(window, &legs, &sums[page], &read).await {
                    suspects.borrow_mut().push(window);
                }
            }
        };
        join_all((0..READERS).map(|_| reader())).await;
        let mut suspects = suspects.into_inner();
        suspects.sort_by_key(|window| window.offset);
        for window in suspects {
            self.tally(&self.verify(window, purpose).await?, scrub);
        }
        Ok(read.get())
    }

    /// Whether an extent is a hole on these legs, and has never had sums of anything else.
    pub(crate) async fn is_untouched(&self, extent: Extent, legs: &[u8]) -> bool {
        self.is_hole_on(legs, DATA_OFFSET + extent.offset, extent.len).await
            && self.has_blank_sums(extent).await
    }

    /// Whether each leg matches the sums in `page`, or where there are none, the other legs.
    async fn looks_right(
        &self,
        window: Extent,
        legs: &[u8],
        page: &[u32],
        read: &Cell<u64>,
    ) -> bool {
        let (at, blocks) = (DATA_OFFSET + window.offset, blocks_in(window.len));
        let summed = self.table.covered().saturating_sub(window.offset).min(window.len);
        let expected = page.get(self.table.positions(window.offset, summed)).unwrap_or_default();
        if expected.iter().all(|sum| *sum == ZEROS) && self.is_hole_on(legs, at, window.len).await {
            return true;
        }
        read.update(|bytes| bytes + window.len);
        let sums_on = async |child: &u8| {
            let mut sums = Vec::with_capacity(blocks);
            let read = self.cx.read_with(*child, at, blocks * BLOCK, |_, part| {
                sums.extend(
                    (0..part.len()).step_by(BLOCK).map(|at| part.digest(at, BLOCK, sum_of)),
                );
            });
            read.await.map(|()| sums)
        };
        let found: Vec<Result<_, Status>> = join_all(legs.iter().map(sums_on)).await;
        !expected.contains(&UNKNOWN)
            && found
                .iter()
                .all(|it| *it == found[0] && it.as_ref().is_ok_and(|it| it.starts_with(expected)))
    }

    fn tally(&self, verdict: &Verdict, scrub: &mut Scrub) {
        // A write has failed here, and the resync will see to it.
        if verdict.may_differ {
            return;
        }
        for (index, finding) in verdict.findings.iter().enumerate() {
            let offset = verdict.offset_of(index);
            let undecided = matches!(finding, Finding::Undecided(_));
            let lost = matches!(finding, Finding::Lost(_));
            let is_overruled = matches!(finding, Finding::Trusted(_));
            let is_wrong =
                |it: &&_| finding.right().is_none() || is_overruled || verdict.is_wrong(it, index);
            let wrong: Vec<_> = verdict.in_sync().filter(is_wrong).collect();
            if wrong.is_empty() {
                continue;
            }
            let has_failed = |child| verdict.failed.iter().any(|(it, _)| *it == child);
            let is_repaired = scrub.remedy.repair
                && finding.right().is_some()
                && !wrong.iter().any(|it| has_failed(it.child));
            for version in &wrong {
                let leg = self.members.borrow().name_of(version.child);
                scrub.flawless.remove(&leg);
                let unreadable = !version.readable[index];
                scrub.found.note(Fault {
                    leg,
                    offset,
                    length: BLOCK_BYTES,
                    unreadable,
                    undecided,
                    lost,
                });
            }
            scrub.found.damaged += BLOCK_BYTES;
            scrub.found.repaired += u64::from(is_repaired) * BLOCK_BYTES;
            scrub.found.undecided += u64::from(undecided) * BLOCK_BYTES;
            scrub.found.lost += u64::from(lost) * BLOCK_BYTES;
            if !is_repaired && !lost && wrong.iter().any(|it| it.readable[index]) {
                match finding {
                    Finding::Proven(_) => scrub.dispute.legs = self.uuids_of_voters(),
                    _ => scrub.dispute.add(offset),
                }
            }
        }
    }
}

impl Scrubbed {
    fn note(&mut self, fault: Fault) {
        let is_before = |it: &&mut Fault| {
            **it == Fault {
                offset: fault.offset.wrapping_sub(it.length),
                length: it.length,
                ..fault.clone()
            }
        };
        match self.faults.iter_mut().rfind(is_before) {
            Some(before) => before.length += fault.length,
            None => self.faults.push(fault),
        }
        self.faults.truncate(MAX_LISTED);
    }
}

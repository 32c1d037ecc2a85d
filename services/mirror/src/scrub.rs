//! Starts, resumes and ends the scrubs that read all of every leg in sync.
//!
//! A scrub runs in the background, and a command only waits for it. The stack's record has how far
//! it has come, so the next process goes on from there.

mod batch;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vblk_function::Extent;
use vblk_function::store::BLOCK_BYTES;

pub use self::batch::Scrubbed;
use crate::dispute::Dispute;
use crate::progress::Progress;
use crate::verdict::Purpose;
use crate::verify::CHUNK;
use crate::{Mirror, first_of};

/// The record has room for only so many.
const MAX_NOTED: usize = 32;
/// The data of this many pages of sums is read before what looks wrong in it is looked at again.
const BATCH_PAGES: u64 = 32;
const BETWEEN_NOTES: Duration = Duration::from_secs(2);

/// What is kept of the last scrub that ran to its end.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct LastScrub {
    compared: u64,
    damaged: u64,
    repaired: u64,
    /// In seconds since 1970.
    finished: u64,
}

/// What a scrub is asked to do about damage.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Remedy {
    repair: bool,
    /// The leg that the user has declared right where nothing else decides.
    trust: Option<String>,
}

/// A scrub that has not ended. It goes on at `found.compared`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Scrub {
    remedy: Remedy,
    found: Scrubbed,
    /// The blocks that it has left different.
    dispute: Dispute,
    /// The legs that have been in sync throughout, and have had no fault, each with how much had been
    /// healed on it before.
    flawless: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Scrubber {
    pub running: RefCell<Option<Scrub>>,
    pub progress: Cell<Option<Progress>>,
    pub last: Cell<Option<LastScrub>>,
    /// How many have ended in this process, and how the last of them did.
    ended: Cell<u64>,
    result: RefCell<Option<(Remedy, Result<Value, String>)>>,
    is_cancelled: Cell<bool>,
    /// The one that ends first in this process was begun by a predecessor.
    pub is_inherited: Cell<bool>,
}

impl Scrubber {
    pub fn for_the_record(&self) -> Option<Scrub> {
        let mut scrub = self.running.borrow().clone()?;
        scrub.found.faults.truncate(MAX_NOTED);
        Some(scrub)
    }
}

impl Mirror {
    pub(crate) fn set_last_scrub(&self, scrub: Option<LastScrub>) {
        self.scrubber.last.set(scrub);
        if let Some(LastScrub { compared, damaged, repaired, finished }) = scrub {
            self.cx.report_gauges(&[
                ("scrub_compared_bytes", compared),
                ("scrub_damaged_bytes", damaged),
                ("scrub_repaired_bytes", repaired),
                ("scrub_finished_seconds", finished),
            ]);
        }
    }

    /// Starts a scrub, or joins one that does the same, and waits for its end. With `rejoin` it only
    /// waits for one that a predecessor has begun, and returns null if there is none. With `cancel`
    /// it ends the one that is running.
    pub(crate) async fn scrub(&self, params: &Value) -> anyhow::Result<Value> {
        let trust = params["trust"].as_str().map(String::from);
        let remedy = Remedy { repair: params["repair"] == true, trust };
        let Scrubber { running, ended, result, is_inherited, .. } = &self.scrubber;
        if params["cancel"] == true {
            ensure!(running.borrow().is_some(), "it is not being scrubbed");
            let before = ended.get();
            self.scrubber.is_cancelled.set(true);
            self.changed.notify();
            self.changed.until(|| ended.get() > before).await;
            self.update_notes().await;
            return Ok(Value::Null);
        }
        let joins = running.borrow().as_ref().map(|scrub| scrub.remedy == remedy);
        let mut awaited = ended.get() + 1;
        match joins {
            _ if params["rejoin"] == true && (!is_inherited.get() || ended.get() > 1) => {
                return Ok(Value::Null);
            }
            None | Some(false) if params["rejoin"] == true => awaited = 0,
            Some(joins) => ensure!(
                joins,
                "it is being scrubbed already, with other options; `vblk mirror scrub {} --cancel` ends that",
                self.name
            ),
            None => self.begin_scrub(remedy.clone())?,
        }
        self.changed.until(|| ended.get() >= awaited).await;
        let result = result.borrow().clone().filter(|(done, _)| *done == remedy);
        result.map_or(Ok(Value::Null), |(_, result)| result.map_err(|why| anyhow!(why)))
    }

    fn begin_scrub(&self, remedy: Remedy) -> anyhow::Result<()> {
        self.purpose_of(&remedy)?;
        ensure!(
            !self.can_copy(),
            "its legs may differ until it has resynced; run `vblk mirror wait {}` first",
            self.name
        );
        let members = self.members.borrow();
        let flawless =
            members.list.iter().map(|it| (it.name.clone(), it.rot.healed_bytes)).collect();
        let scrub =
            Scrub { remedy, found: Scrubbed::default(), dispute: Dispute::default(), flawless };
        self.scrubber.running.replace(Some(scrub));
        self.changed.notify();
        Ok(())
    }

    /// Fails if the scrub cannot begin or go on.
    fn purpose_of(&self, Remedy { repair, trust }: &Remedy) -> anyhow::Result<Purpose<'static>> {
        let members = self.members.borrow();
        let trusted = trust.as_ref().map(|leg| members.find_in_sync(leg)).transpose()?;
        ensure!(!repair || !self.geometry.read_only, "it is read-only");
        ensure!(
            members.in_sync().count() > 1
                || self.table.covered() > 0 && !self.is_disputed_by_absent_leg(),
            "only one of its legs is in sync"
        );
        Ok(Purpose::Scrub { repair: *repair, trusted: trusted.map(u8::try_from).transpose()? })
    }

    pub(crate) async fn run_scrubs(&self) {
        let Scrubber { running, progress, ended, result, .. } = &self.scrubber;
        loop {
            self.changed.until(|| running.borrow().is_some()).await;
            let Some(mut scrub) = running.borrow().clone() else { continue };
            let outcome = self.run_scrub(&mut scrub).await;
            self.scrubber.is_cancelled.set(false);
            running.take();
            progress.set(None);
            self.are_notes_due.set(true);
            let outcome =
                outcome.map(|()| json!(scrub.found)).map_err(|error| format!("{error:#}"));
            result.replace(Some((scrub.remedy, outcome)));
            ended.update(|count| count + 1);
            self.report();
        }
    }

    async fn run_scrub(&self, scrub: &mut Scrub) -> anyhow::Result<()> {
        // What the mirror grows by meanwhile is left to the resync.
        let size = self.size_in_headers.get();
        let mut progress = Progress::new(self.cx.now(), size.saturating_sub(scrub.found.compared));
        let mut next_note = Duration::ZERO;
        while scrub.found.compared < size {
            progress.left = size - scrub.found.compared;
            self.scrubber.progress.set(Some(progress));
            self.scrubber.running.replace(Some(scrub.clone()));
            self.report();
            if self.cx.now() >= next_note {
                self.update_notes().await;
                next_note = self.cx.now() + BETWEEN_NOTES;
            }
            let may_go_on = || self.geometry.read_only || !self.can_copy();
            let is_cancelled = || self.scrubber.is_cancelled.get();
            self.changed.until(|| is_cancelled() || !self.stopping.get() && may_go_on()).await;
            ensure!(!is_cancelled(), "the scrub has been cancelled");
            self.check_not_taken()?;
            let rate = self.settings.get().resync_rate;
            let most = rate.map_or(u64::MAX, |rate| (rate / 4).max(CHUNK) / CHUNK * CHUNK);
            let most = most.min(BATCH_PAGES * self.paging.span());
            let batch =
                Extent { export: 0, offset: scrub.found.compared, len: most.min(progress.left) };
            let repaired = scrub.found.repaired;
            let read = self.scrub_batch(batch, scrub).await?;
            scrub.found.compared = batch.end();
            // A successor would not find again what has been repaired.
            if scrub.found.repaired > repaired {
                next_note = Duration::ZERO;
            }
            first_of(self.keep_to_rate(read), self.changed.until(is_cancelled)).await;
        }
        self.finish_scrub(scrub).await
    }

    async fn finish_scrub(&self, scrub: &mut Scrub) -> anyhow::Result<()> {
        // A record that was restored may list blocks that have been written since.
        let listed = self.lost.borrow().listed.clone();
        for offset in listed.into_iter().filter(|offset| *offset < self.layout().size) {
            let block = Extent { export: 0, offset, len: BLOCK_BYTES };
            self.verify(block, Purpose::Scrub { repair: false, trusted: None }).await?;
        }
        let Scrubbed { compared, damaged, repaired, lost, .. } = scrub.found;
        self.set_last_scrub(Some(LastScrub { compared, damaged, repaired, finished: self.time() }));
        self.lost.borrow_mut().has_more &= lost > 0;
        for member in &mut self.members.borrow_mut().list {
            // Clients may have met faults behind the scrub.
            if scrub.flawless.get(&member.name) == Some(&member.rot.healed_bytes) {
                member.rot.places = 0;
            }
        }
        if scrub.dispute.stands() {
            scrub.dispute.legs = self.uuids_of_voters();
        }
        if self.dispute.replace(scrub.dispute.clone()) != scrub.dispute {
            self.members.borrow_mut().changes += 1;
        }
        self.record().await.context("what it has found cannot be written to the headers")
    }
}

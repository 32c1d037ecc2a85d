//! Finding sectors that are unreadable or differ, and writing them again from another leg.

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use vblk_function::store::{BLOCK_BYTES, Block};
use vblk_function::{Call, Extent, Leg, Legs, Op, Outcome, Reply, Status};

use crate::Mirror;
use crate::dispute::Dispute;
use crate::format::DATA_OFFSET;
use crate::progress::Progress;
use crate::resync::CHUNK;

/// A leg that needs more than this in one process's life is dying, and is put out.
const MAX_REPAIRS: u32 = 20;
const MAX_LISTED: usize = 100;

/// What a scrub has found. Sizes are in bytes.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Scrubbed {
    pub compared: u64,
    /// Where some leg differs, or cannot be read.
    pub damaged: u64,
    pub repaired: u64,
    /// The damage of which nothing says which leg is right.
    pub undecided: u64,
    /// The first places.
    pub faults: Vec<Fault>,
    #[serde(skip)]
    dispute: Dispute,
}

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
#[derive(Clone, Copy)]
struct Remedy {
    repair: bool,
    /// The leg that the user has declared right where nothing else decides.
    trusted: Option<u8>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Fault {
    pub leg: String,
    pub offset: u64,
    pub length: u64,
    pub unreadable: bool,
    /// Nothing says which leg is right here, so each is listed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undecided: bool,
}

/// One leg's bytes, with whether each block could be read.
struct Version {
    child: u8,
    bytes: Vec<u8>,
    readable: Vec<bool>,
}

impl Version {
    fn block(&self, index: usize) -> Option<&[u8]> {
        self.bytes.chunks(size_of::<Block>()).nth(index).filter(|_| self.readable[index])
    }
}

/// The version of a block that more than half of the legs that can read it have.
fn majority<'a>(versions: &[&'a Version], index: usize) -> Option<&'a Version> {
    let readable = || versions.iter().copied().filter(|version| version.readable[index]);
    let votes = |one: &Version| readable().filter(|it| it.block(index) == one.block(index)).count();
    readable().find(|version| 2 * votes(version) > readable().count())
}

pub(crate) fn whole_blocks(extent: Extent) -> Extent {
    let offset = extent.offset - extent.offset % BLOCK_BYTES;
    Extent { offset, len: extent.end().next_multiple_of(BLOCK_BYTES) - offset, ..extent }
}

impl Mirror {
    /// Serves a read that has failed from another leg, and mends the legs that failed it.
    pub(crate) async fn read_elsewhere(
        &self,
        call: &Call,
        outcome: Outcome,
    ) -> Result<Reply, Status> {
        let mut failed: Vec<_> = outcome.iter().map(|(child, _)| child).collect();
        loop {
            let untried = |child: &u8| !failed.contains(child);
            let good = self.members.borrow().in_sync().find(untried).ok_or(outcome.status())?;
            let read = call.send(Legs::one(good, DATA_OFFSET + call.extent.offset)).await;
            if read.status() == Status::Ok && self.mend(call.extent, good, &failed).await.is_ok() {
                self.record().await?;
                return Ok(Reply::Done(Status::Ok));
            }
            failed.push(good);
        }
    }

    /// Those of `failed` that this does not cure are put out.
    async fn mend(&self, extent: Extent, good: u8, failed: &[u8]) -> Result<(), Status> {
        let mut results = vec![(good, Status::Ok)];
        if self.geometry.read_only {
            results.extend(failed.iter().map(|child| (*child, Status::Io)));
            return self.weigh(results.into_iter());
        }
        // Also so that the sector is written again if its leg is put out, and returns.
        let has_intent = self.set_intent(extent).await.is_ok();
        let window = whole_blocks(extent);
        self.without_writes(window, async || {
            for &child in failed {
                let may_try =
                    has_intent && self.members.borrow_mut().count_repair(child) <= MAX_REPAIRS;
                let is_cured = may_try && self.cure(window, good, child).await.is_ok();
                if is_cured {
                    let name = self.members.borrow().name_of(child);
                    log::warn!(
                        "leg {name} could not read byte {}, and has been repaired there",
                        extent.offset
                    );
                }
                results.push((child, if is_cured { Status::Ok } else { Status::Io }));
            }
            self.weigh(results.into_iter())
        })
        .await
    }

    /// Writes a window that has no writes to a leg that has failed to read it. A block which that leg
    /// can read, and which differs, is left as it is: it may be the only sound copy.
    async fn cure(&self, window: Extent, good: u8, failed: u8) -> Result<(), Status> {
        let mut offset = window.offset;
        while offset < window.end() {
            let chunk = Extent { offset, len: CHUNK.min(window.end() - offset), ..window };
            let ours = self.read_version(failed, chunk).await;
            let theirs = self.read_version(good, chunk).await;
            let differs = |index| ours.readable[index] && ours.block(index) != theirs.block(index);
            let differing: Vec<_> = (0..ours.readable.len()).map(differs).collect();
            for run in differing.chunk_by(|one, next| one == next) {
                let len = run.len() as u64 * BLOCK_BYTES;
                match run[0] {
                    true => log::warn!("its legs do not read alike at byte {offset}: scrub it"),
                    false => self.rewrite(Extent { offset, len, ..window }, good, failed).await?,
                }
                offset += len;
            }
        }
        Ok(())
    }

    /// Copies a window of at most [`CHUNK`] that has no writes, and sees that it can be read back.
    async fn rewrite(&self, window: Extent, from: u8, to: u8) -> Result<(), Status> {
        self.check_not_taken()?;
        self.members.borrow().in_sync().find(|child| *child == from).ok_or(Status::Io)?;
        let [from, to] = [from, to].map(|child| Leg { child, offset: DATA_OFFSET + window.offset });
        self.cx.copy(from, to, window.len).await.map_err(|(_, status)| status)?;
        self.cx.flush(to.child).await?;
        let mut bytes = vec![0; window.len.try_into().or(Err(Status::Io))?];
        self.cx.read(to.child, to.offset, &mut bytes).await
    }

    pub(crate) fn set_last_scrub(&self, scrub: Option<LastScrub>) {
        self.last_scrub.set(scrub);
        if let Some(LastScrub { compared, damaged, repaired, finished }) = scrub {
            self.cx.report_gauges(&[
                ("scrub_compared_bytes", compared),
                ("scrub_damaged_bytes", damaged),
                ("scrub_repaired_bytes", repaired),
                ("scrub_finished_seconds", finished),
            ]);
        }
    }

    pub(crate) async fn scrub(
        &self,
        repair: bool,
        trust: Option<&str>,
    ) -> anyhow::Result<Scrubbed> {
        let trusted = trust.map(|leg| self.members.borrow().find_in_sync(leg)).transpose()?;
        let remedy = Remedy { repair, trusted: trusted.map(u8::try_from).transpose()? };
        ensure!(!repair || !self.geometry.read_only, "it is read-only");
        ensure!(self.members.borrow().in_sync().count() > 1, "only one of its legs is in sync");
        ensure!(!self.can_copy(), "its legs differ until it has resynced");
        ensure!(self.scrubbing.get().is_none(), "it is being scrubbed already");
        let (mut found, mut offset) = (Scrubbed::default(), 0);
        // What the mirror grows by meanwhile is left to the resync.
        let layout = self.layout();
        let mut progress = Progress::new(self.cx.now(), layout.size);
        let result = async {
            while offset < layout.size {
                progress.left = layout.size - offset;
                self.scrubbing.set(Some(progress));
                self.report();
                let region =
                    layout.extent_of(layout.regions_of(Extent { offset, len: 1, export: 0 }));
                self.scrub_region(region, remedy, &mut found).await?;
                offset = region.end();
            }
            Ok(())
        };
        let result: anyhow::Result<()> = result.await;
        self.scrubbing.set(None);
        self.report();
        result?;
        let Scrubbed { compared, damaged, repaired, .. } = found;
        self.set_last_scrub(Some(LastScrub { compared, damaged, repaired, finished: self.time() }));
        if found.dispute.stands() {
            let legs = self.voters().into_iter();
            let uuids = legs.map(|child| self.members.borrow().list[usize::from(child)].uuid);
            found.dispute.legs = uuids.collect();
        }
        if self.dispute.replace(found.dispute.clone()) != found.dispute {
            self.members.borrow_mut().changes += 1;
        }
        self.report();
        self.record().await.context("what it has found cannot be written to the headers")?;
        self.update_notes().await;
        Ok(found)
    }

    /// The legs that have a say on a disputed block.
    fn voters(&self) -> Vec<u8> {
        let (members, dispute) = (self.members.borrow(), self.dispute.borrow());
        let is_involved = |child: &u8| dispute.involves(members.list[usize::from(*child)].uuid);
        let involved: Vec<_> = members.in_sync().filter(is_involved).collect();
        if involved.len() > 1 { involved } else { members.in_sync().collect() }
    }

    async fn is_hole_everywhere(&self, extent: Extent) -> bool {
        let legs: Vec<_> = self.members.borrow().in_sync().collect();
        for child in legs {
            if self
                .cx
                .request(Op::IsZero, child, DATA_OFFSET + extent.offset, extent.len)
                .await
                .is_err()
            {
                return false;
            }
        }
        true
    }

    async fn scrub_region(
        &self,
        region: Extent,
        remedy: Remedy,
        found: &mut Scrubbed,
    ) -> anyhow::Result<()> {
        let mut offset =
            if self.is_hole_everywhere(region).await { region.end() } else { region.offset };
        while offset < region.end() {
            let window = Extent { offset, len: CHUNK.min(region.end() - offset), ..region };
            offset = window.end();
            if self.is_hole_everywhere(window).await {
                continue;
            }
            // Most differences are writes under way, so only a second look has to hold them up.
            let versions = self.read_versions(window).await;
            ensure!(versions.len() > 1, "only one of its legs is still in sync");
            if versions
                .iter()
                .any(|it| it.readable.contains(&false) || it.bytes != versions[0].bytes)
            {
                self.without_writes(window, async || self.judge(window, remedy, found).await)
                    .await?;
            }
            self.keep_to_rate(window.len).await;
        }
        found.compared += region.len;
        Ok(())
    }

    /// The source's comes first.
    async fn read_versions(&self, window: Extent) -> Vec<Version> {
        let legs: Vec<_> = self.members.borrow().in_sync().collect();
        let mut versions = Vec::new();
        for child in legs {
            versions.push(self.read_version(child, window).await);
        }
        versions
    }

    async fn read_version(&self, child: u8, window: Extent) -> Version {
        let mut bytes = vec![0; usize::try_from(window.len).unwrap_or(0)];
        let at = DATA_OFFSET + window.offset;
        let is_whole = self.cx.read(child, at, &mut bytes).await.is_ok();
        let mut readable = Vec::new();
        for (block, index) in bytes.chunks_mut(size_of::<Block>()).zip(0..) {
            let at = at + index * BLOCK_BYTES;
            readable.push(is_whole || self.cx.read(child, at, block).await.is_ok());
        }
        Version { child, bytes, readable }
    }

    /// What most legs have is right, and else what the trusted leg has. Where neither decides,
    /// every leg is listed, and nothing is written.
    async fn judge(
        &self,
        window: Extent,
        remedy: Remedy,
        found: &mut Scrubbed,
    ) -> Result<(), Status> {
        let versions = self.read_versions(window).await;
        // A write has failed here, and the resync will see to it.
        let lacked = self.regions.borrow().lacked_by(versions.iter().map(|it| it.child));
        if lacked.contains_any_in_range(self.layout().regions_of(window)) {
            return Ok(());
        }
        let voters = self.voters();
        for (index, offset) in (window.offset..window.end()).step_by(size_of::<Block>()).enumerate()
        {
            let readable = || versions.iter().filter(|it| it.readable[index]);
            let trusted = readable().find(|it| Some(it.child) == remedy.trusted);
            let is_disputed = self.dispute.borrow().overlaps(offset, BLOCK_BYTES);
            let voters = readable().filter(|it| !is_disputed || voters.contains(&it.child));
            let right = majority(&voters.collect::<Vec<_>>(), index).or(trusted);
            let is_undecided = right.is_none() && readable().next().is_some();
            let differs =
                readable().zip(readable().skip(1)).any(|(a, b)| a.block(index) != b.block(index));
            let is_wrong =
                |it: &&Version| right.is_none_or(|right| it.block(index) != right.block(index));
            let (mut any, mut is_repaired) = (false, remedy.repair && right.is_some());
            for wrong in versions.iter().filter(is_wrong) {
                any = true;
                found.note(Fault {
                    leg: self.members.borrow().name_of(wrong.child),
                    offset,
                    length: BLOCK_BYTES,
                    unreadable: !wrong.readable[index],
                    undecided: is_undecided,
                });
                if let Some(right) = right.filter(|_| remedy.repair) {
                    let block = Extent { offset, len: BLOCK_BYTES, ..window };
                    self.set_intent(block).await?;
                    is_repaired &= self.rewrite(block, right.child, wrong.child).await.is_ok();
                }
            }
            found.damaged += u64::from(any) * BLOCK_BYTES;
            found.repaired += u64::from(any && is_repaired) * BLOCK_BYTES;
            found.undecided += u64::from(is_undecided) * BLOCK_BYTES;
            if differs && !is_repaired {
                found.dispute.add(offset);
            }
        }
        Ok(())
    }
}

impl Scrubbed {
    fn note(&mut self, fault: Fault) {
        let is_before = |it: &&mut Fault| {
            (&it.leg, it.offset + it.length, it.unreadable, it.undecided)
                == (&fault.leg, fault.offset, fault.unreadable, fault.undecided)
        };
        match self.faults.iter_mut().rfind(is_before) {
            Some(before) => before.length += fault.length,
            None => self.faults.push(fault),
        }
        self.faults.truncate(MAX_LISTED);
    }
}

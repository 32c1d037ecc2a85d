//! `snap check`: reads all metadata from the disk, and compares counts with references.
//!
//! The maps are those of a view. The counts are taken as they are when the check comes to them,
//! and the tally makes up for what has changed since the view's instant.

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use vblk_function::join_all;
use vblk_function::store::{BLOCK_BYTES, Block};

use crate::Snap;
use crate::fetch::READS;
use crate::format::{FANOUT, Pointer, SPACE_LEVELS, SPACE_MAGIC};
use crate::metadata::Tally;
use crate::survey::Survey;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Checked {
    /// Each in a sentence, for people. A sound pool has none.
    pub problems: Vec<String>,
}

/// What was read for a pointer, unless it was bad.
type Fetched = Option<(Pointer, Option<Box<Block>>)>;

impl Snap {
    pub(crate) async fn check(&self) -> anyhow::Result<Checked> {
        let _held = self.one_survey.take().await;
        let (mut problems, first) = self.audit(Tally::new(self.layout().clusters)).await?;
        // What lies under a bad block is not known, so the counts are bound to seem wrong.
        if let Some(second) = first.closer_look().filter(|_| problems.is_empty()) {
            problems = self.audit(second).await?.0;
            if problems.is_empty() {
                problems.push("its reference counts differ from its maps".into());
            }
        }
        if self.note_damage(!problems.is_empty()) {
            self.notes.get().store(&self.cx).await;
        }
        Ok(Checked { problems })
    }

    async fn audit(&self, tally: Tally) -> anyhow::Result<(Vec<String>, Tally)> {
        let survey = Survey::new(self, Some(tally));
        survey.take_counts(0, SPACE_LEVELS - 1, None).await?;
        survey.walk_directory().await?;
        survey.walk_maps().await?;
        let tally = self.metadata.borrow_mut().tally().map(std::mem::take).unwrap_or_default();
        for (cluster, account) in tally.wrong() {
            survey.complain(|| {
                let (offset, count) = (self.layout().offset(cluster), account.count);
                let place =
                    format!("the cluster at byte {offset} of the pool has a count of {count}");
                match account.references {
                    0 => format!("{place}, but nothing refers to it"),
                    found => format!("{}: {place} instead of {found}", survey.name(account.volume)),
                }
            });
        }
        Ok((survey.problems.take(), tally))
    }
}

impl Survey<'_> {
    /// Reads the block of the space map at `level` that covers `first`, if it is on the disk.
    async fn fetch_counts(&self, first: u64, level: u32) -> anyhow::Result<Fetched> {
        let found = self.snap.persist(|metadata| metadata.counts_at(first, level)).await?;
        let is_written = |pointer: &Pointer| !self.snap.metadata.borrow().cache.is_dirty(*pointer);
        let Some(pointer) = found.map(|it| it.pointer).filter(is_written) else { return Ok(None) };
        let (block, offset) =
            (self.snap.read_block(pointer, SPACE_MAGIC).await, pointer.address() * BLOCK_BYTES);
        let block = block.with_context(|| format!("the counts at byte {offset} cannot be read"))?;
        Ok(Some((pointer, block)))
    }

    /// Tallies the counts under one block of the space map, in the order of their clusters.
    async fn take_counts(&self, first: u64, level: u32, mut read: Fetched) -> anyhow::Result<()> {
        let (layout, span) = (self.snap.layout(), FANOUT.pow(level));
        let end = first + span * FANOUT;
        let found = loop {
            let found = self.snap.persist(|metadata| metadata.counts_at(first, level)).await?;
            let Some(found) = found else { break None };
            match (&read, self.snap.metadata.borrow().cache.unwritten(found.pointer)) {
                (_, Some(words)) => break Some((found, Some(*words))),
                (Some((pointer, block)), _) if *pointer == found.pointer => {
                    break Some((found, block.as_ref().map(|block| block.words)));
                }
                _ => {}
            }
            read = self.fetch_counts(first, level).await?;
        };
        self.check_view()?;
        let sound = found.and_then(|(found, words)| {
            let offset = found.pointer.address() * BLOCK_BYTES;
            let fault = match &words {
                None => "is bad",
                Some(words) if !found.adds_up(words, level) => "does not add up",
                Some(_) => return words,
            };
            self.complain(|| format!("the block of counts at byte {offset} of the pool {fault}"));
            None
        });
        if sound.is_some() && level > 0 {
            let starts = (first..end.min(layout.clusters)).step_by(span.try_into()?);
            for batch in starts.collect::<Vec<_>>().chunks(READS) {
                let read = join_all(batch.iter().map(|at| self.fetch_counts(*at, level - 1))).await;
                for (at, read) in batch.iter().zip(read) {
                    Box::pin(self.take_counts(*at, level - 1, read?)).await?;
                }
            }
        } else if let Some(tally) = self.snap.metadata.borrow_mut().tally() {
            let counts = (first..).zip(sound.iter().flatten()).filter(|(_, count)| **count != 0);
            for (cluster, count) in counts {
                tally.add_count(cluster, count.get());
                if !self.snap.layout().is_usable(cluster) {
                    self.complain(|| format!("cluster {cluster} has a count, but cannot be used"));
                }
            }
            tally.counted = end;
        }
        Ok(())
    }
}

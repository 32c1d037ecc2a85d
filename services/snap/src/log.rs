//! Makes changes to the metadata last.
//!
//! A change is made in memory and appended to the log, unflushed, before it is acknowledged.
//! That survives the death of any process. To survive a power cut it must be *committed*: a
//! flush makes its data durable, a later log block says so, and a second flush follows. After
//! a reboot only committed blocks count.
//!
//! A *checkpoint* writes the changed blocks and then the header, and starts the log over. Each
//! process begins with one before it appends, so no log block is ever written twice in a
//! generation, and nothing left of an older log can be taken for its continuation.
//!
//! A log block that finds no space below is replaced by a checkpoint, whose space has been taken in
//! advance (`prepare.rs`). If even that finds none, as on a file system that copies on write, the
//! pool is *starved*: it changes nothing more, and tries that checkpoint again every second.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::Duration;

use vblk_function::store::{self, Block};
use vblk_function::{Health, Status, join_all};
use zerocopy::{FromZeros, IntoBytes};

use crate::format::{HEADER_MAGIC, LOG_MAGIC, LogBlock, RECORDS_PER_BLOCK, Record};
use crate::metadata::{Metadata, Snag};
use crate::{Error, Snap};

/// A checkpoint is due at this many changed blocks, or this much effort. That bounds the memory that
/// changes take, and the time that replaying them does.
const MAX_DIRTY: usize = 1024;
const MAX_EFFORT: u64 = 1 << 14;
const RETRY_WHEN_FULL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Log {
    pub boot: u128,
    /// The copy of the header that is sure to be whole and current.
    pub header_copy: u8,
    /// Each record, and whether it begins a change. A change is never split between blocks.
    pending: VecDeque<(Record, bool)>,
    /// How many records there have been, and how many of them are written and committed.
    appended: u64,
    written: u64,
    committed: u64,
    /// The next block, once this process has a log of its own.
    position: Option<u32>,
    /// A task is writing a block or a checkpoint.
    writing: bool,
    /// A checkpoint is being written, so the metadata must not change.
    frozen: bool,
}

impl Log {
    /// Whether a checkpoint would spare the next start any work.
    pub fn has_news(&self) -> bool {
        self.position.is_some_and(|position| position > 0) || self.committed < self.appended
    }
}

impl Snap {
    /// Returns the records that count, from the log that a predecessor left.
    /// A log that `is_suspect` is read as if the machine had been booted since.
    pub(crate) async fn read_log(&self, is_suspect: bool) -> Result<Vec<Record>, Error> {
        let (generation, boot) = (self.metadata.borrow().generation, self.log.borrow().boot);
        let boot = if is_suspect { !boot } else { boot };
        let (mut blocks, mut batch) = (Vec::<LogBlock>::new(), vec![Block::new_zeroed(); 32]);
        let (mut committed, mut certain) = (0, 0);
        for first in (0..self.layout().log_blocks).step_by(batch.len()) {
            batch.truncate((self.layout().log_blocks - first).try_into().unwrap_or(usize::MAX));
            self.cx.read(0, self.layout().log_offset(first), batch.as_mut_bytes()).await?;
            for (block, position) in batch.iter().zip(first..) {
                if block.generation == generation && block.is(LOG_MAGIC, self.uuid, position) {
                    let body: LogBlock = block.body();
                    committed = committed.max(body.committed.get() as usize);
                    certain = if body.boot == boot { position } else { certain };
                    blocks.extend((blocks.len() as u64 == position).then_some(body));
                }
            }
        }
        // A power cut explains a gap only among blocks that were not committed.
        if blocks.len() < committed || (blocks.len() as u64) < certain {
            return Err(Error::Damaged);
        }
        let (mut log, mut records) = (self.log.borrow_mut(), Vec::new());
        for (position, block) in
            blocks.iter().enumerate().take_while(|(at, it)| *at < committed || it.boot == boot)
        {
            records.extend(block.records.iter().take(block.count.get() as usize));
            if position >= committed && block.count != 0 {
                (log.appended, log.written) = (1, 1);
            }
        }
        Ok(records)
    }

    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        match (self.broken.get(), self.starved.get()) {
            (true, _) => Err(Status::Io.into()),
            (_, true) => Err(Error::Starved),
            _ => Ok(()),
        }
    }

    /// Returns when the metadata may be changed, which it then may until the next `await`.
    pub(crate) async fn ready_to_change(&self) -> Result<(), Error> {
        let due = || {
            let metadata = self.metadata.borrow();
            self.log.borrow().position.is_none()
                || metadata.cache.dirty().len() > MAX_DIRTY
                || metadata.effort > MAX_EFFORT
        };
        loop {
            self.until_thawed().await;
            self.check_writable()?;
            if !due() {
                return Ok(());
            }
            self.as_writer(async || if due() { self.write_checkpoint().await } else { Ok(()) })
                .await?;
        }
    }

    /// Makes one change in memory. Returns the number to give [`Self::logged`].
    pub(crate) async fn change(&self, records: &[Record]) -> Result<u64, Error> {
        loop {
            self.ready_to_change().await?;
            let result = self.metadata.borrow_mut().apply(records, false);
            match result {
                Ok(()) => break,
                Err(snag) => self.overcome(snag).await?,
            }
        }
        self.warn_if_filling();
        let mut log = self.log.borrow_mut();
        log.pending
            .extend(records.iter().enumerate().map(|(position, record)| (*record, position == 0)));
        log.appended += records.len() as u64;
        Ok(log.appended)
    }

    /// Returns when a change would survive the death of this process. Changes that are made
    /// while a block is being written share the next one.
    pub(crate) async fn logged(&self, change: u64) -> Result<(), Error> {
        let done = || self.log.borrow().written >= change;
        loop {
            self.changed.until(|| done() || !self.log.borrow().writing).await;
            if done() {
                return Ok(());
            }
            self.as_writer(async || if done() { Ok(()) } else { self.write_block(0).await })
                .await?;
        }
    }

    /// Whether a flush of the child is all that [`Self::commit`] would do.
    pub(crate) fn is_committed(&self) -> bool {
        let log = self.log.borrow();
        log.committed >= log.written && !self.broken.get()
    }

    /// Makes every write and change that has been acknowledged durable.
    pub(crate) async fn commit(&self) -> Result<(), Error> {
        self.check_writable()?;
        let wanted = self.log.borrow().written;
        let needed = || self.log.borrow().committed < wanted;
        if needed() {
            let _held = self.one_commit.take().await;
            if needed() {
                let generation = self.metadata.borrow().generation;
                let Log { position, written, .. } = *self.log.borrow();
                self.flush_below().await?;
                self.as_writer(async || match position {
                    _ if self.metadata.borrow().generation != generation => Ok(()),
                    Some(blocks) => self.write_block(blocks).await,
                    None => self.write_checkpoint().await,
                })
                .await?;
                self.flush_below().await?;
                let mut log = self.log.borrow_mut();
                log.committed = log.committed.max(written);
                return Ok(());
            }
        }
        Ok(self.flush_below().await?)
    }

    /// Makes a change that the log has no record for. It is durable before any other is made.
    pub(crate) async fn change_by_checkpoint(
        &self,
        change: impl Fn(&mut Metadata) -> Result<(), Snag>,
    ) -> Result<(), Error> {
        self.flush_ahead().await?;
        loop {
            let snag = Cell::new(None);
            self.as_writer(async || {
                snag.set(change(&mut self.metadata.borrow_mut()).err());
                if snag.get().is_some() { Ok(()) } else { self.write_checkpoint().await }
            })
            .await?;
            match snag.get() {
                Some(snag) => self.overcome(snag).await?,
                None => return Ok(()),
            }
        }
    }

    /// Precedes a checkpoint that no guest has asked for. Writes that need a cluster wait during
    /// a checkpoint, and most of its time would go into flushing what they have written so far.
    pub(crate) async fn flush_ahead(&self) -> Result<(), Error> {
        let is_allocating = !self.is_committed();
        if is_allocating && self.check_writable().is_ok() {
            self.flush_below().await?;
        }
        Ok(())
    }

    /// Returns when no checkpoint is being written, which holds until the next `await`.
    pub(crate) async fn until_thawed(&self) {
        self.changed.until(|| !self.log.borrow().frozen).await;
    }

    pub(crate) async fn checkpoint(&self) -> Result<(), Error> {
        let generation = self.metadata.borrow().generation;
        // One that ends while we wait was frozen before we came, or began later: it will do.
        let overtaken = || self.metadata.borrow().generation != generation;
        self.as_writer(async || if overtaken() { Ok(()) } else { self.write_checkpoint().await })
            .await
    }

    async fn as_writer(
        &self,
        write: impl AsyncFnOnce() -> Result<(), Status>,
    ) -> Result<(), Error> {
        // In turn, or a task that writes block after block would keep every flush waiting.
        let _held = self.one_writer.take().await;
        self.check_writable()?;
        self.run_writer(write).await
    }

    /// The caller holds `one_writer`.
    async fn run_writer(
        &self,
        write: impl AsyncFnOnce() -> Result<(), Status>,
    ) -> Result<(), Error> {
        self.log.borrow_mut().writing = true;
        let result = write().await;
        self.starved.set(result.is_err_and(Status::is_out_of_space));
        if self.starved.get() {
            self.set_health(Health::Full, "there is no space below it for its metadata".into());
        } else if let Err(status) = result {
            // Memory is ahead of the disk now, and there is no telling by how much.
            self.set_health(
                Health::Failed,
                format!("writing its metadata failed ({status}), so it serves only reads"),
            );
            self.broken.set(true);
            self.revoke_writes(0..self.metadata.borrow().volumes.len());
        }
        let mut log = self.log.borrow_mut();
        (log.writing, log.frozen) = (false, false);
        self.changed.notify();
        if self.starved.get() { Err(Error::Starved) } else { Ok(result?) }
    }

    /// Tries again the checkpoint that has left the pool starved, if one has.
    pub(crate) async fn retry_checkpoint(&self) {
        let _held = self.one_writer.take().await;
        if self.starved.get()
            && self.run_writer(async || self.write_checkpoint().await).await.is_ok()
        {
            self.announce_room();
            // It may have stored a deletion.
            self.begin_to_reclaim();
        }
    }

    pub(crate) async fn end_starvation(&self) {
        loop {
            self.changed.until(|| self.starved.get()).await;
            self.cx.sleep(RETRY_WHEN_FULL).await;
            self.retry_checkpoint().await;
        }
    }

    /// Appends a block of pending records, which says that `committed` blocks are.
    async fn write_block(&self, committed: u32) -> Result<(), Status> {
        let position = self
            .log
            .borrow()
            .position
            .filter(|position| u64::from(*position) < self.layout().log_blocks)
            .filter(|_| self.suspect_log.get() != Some(self.metadata.borrow().generation));
        let Some(position) = position else { return self.write_checkpoint().await };
        let (mut block, mut body) = (Block::new(LOG_MAGIC, self.uuid), LogBlock::new_zeroed());
        {
            let mut log = self.log.borrow_mut();
            let ends_a_change =
                |count: &usize| log.pending.get(*count).is_none_or(|(_, begins)| *begins);
            let count =
                (0..=log.pending.len().min(RECORDS_PER_BLOCK)).rfind(ends_a_change).unwrap_or(0);
            for (slot, (record, _)) in body.records.iter_mut().zip(log.pending.drain(..count)) {
                *slot = record;
                body.count += 1;
            }
            (body.boot, body.committed) = (log.boot.into(), committed.into());
        }
        (block.generation, block.address) =
            (self.metadata.borrow().generation.into(), u64::from(position).into());
        block.set_body(&body);
        match self.cx.write(0, self.layout().log_offset(position.into()), block.sealed()).await {
            Err(status) if status.is_out_of_space() => return self.write_checkpoint().await,
            result => result?,
        }
        let mut log = self.log.borrow_mut();
        log.written += u64::from(body.count.get());
        log.position = Some(position + 1);
        Ok(())
    }

    async fn write_checkpoint(&self) -> Result<(), Status> {
        self.log.borrow_mut().frozen = true;
        let mut header = self.metadata.borrow_mut().checkpoint(Block::new(HEADER_MAGIC, self.uuid));
        let dirty: Vec<_> = self.metadata.borrow().cache.dirty().collect();
        for batch in dirty.chunks(32) {
            let writes = batch.iter().map(async |pointer| {
                let (offset, bytes) = self.metadata.borrow_mut().cache.sealed(*pointer);
                self.cx.write(0, offset, &bytes).await
            });
            join_all(writes).await.into_iter().collect::<Result<(), _>>()?;
        }
        // Both these blocks and the data that they map, before the header points at them.
        self.flush_below().await?;
        let mut copy = self.log.borrow().header_copy;
        let written = store::write_header(&self.cx, 0, &mut header, &mut copy).await;
        self.log.borrow_mut().header_copy = copy;
        written?;
        self.metadata.borrow_mut().checkpointed();
        let mut log = self.log.borrow_mut();
        log.pending.clear();
        (log.written, log.committed) = (log.appended, log.appended);
        log.position = Some(0);
        Ok(())
    }
}

//! Makes free clusters ready before they are used, a batch at a time. Two promises rest on this.
//!
//! **No lost cache shows one volume another's data.** A mapping can outlive the write that filled
//! its cluster, if the device loses its cache while the machine runs on. So a cluster is handed
//! out only once it is durably blank. On a sparse file that is mostly one query for a whole batch.
//!
//! **A pool on a full file system can still give space back.** That takes a checkpoint, which
//! writes to new places. So each place that a checkpoint may use has been written before: the
//! spares for nodes, and both homes of every block of counts.

use std::time::Duration;

use vblk_function::store::Block;
use vblk_function::{Op, Status, join_all};

use crate::fetch::READS;
use crate::metadata::{Purpose, Snag};
use crate::{Error, Snap};

/// Not zeros, which a sparse copy of the file would turn into a hole again.
const FILLER: [u8; size_of::<Block>()] = [0xff; _];
const RETRY: Duration = Duration::from_secs(5);

impl Snap {
    pub(crate) fn is_preparing(&self) -> bool {
        self.preparations.get() % 2 == 1
    }

    pub(crate) async fn finish_preparing(&self) {
        let preparations = self.preparations.get();
        self.changed.until(|| self.preparations.get() != preparations).await;
    }

    /// Deals with [`Snag::Unprepared`]. `Ok` means: run the operation again.
    pub(crate) async fn prepare(&self, purpose: Purpose, wanted: usize) -> Result<(), Error> {
        if self.is_preparing() {
            self.finish_preparing().await;
            return Ok(());
        }
        self.check_writable()?;
        let batch = self.metadata.borrow_mut().hold_batch(purpose, wanted);
        let batch = match batch {
            Ok(batch) => batch,
            Err(Snag::Miss(pointer, magic)) => return self.fetch(pointer, magic).await,
            Err(_) => return Err(self.damaged()),
        };
        self.preparations.update(|count| count + 1);
        let results = match (self.fill_new_homes(batch[0]).await, purpose) {
            (Err(error), _) => vec![Err(error); batch.len()],
            (Ok(()), Purpose::Node) => self.fill_spares(&batch).await,
            (Ok(()), Purpose::Data) => self.make_blank(&batch).await,
        };
        for (cluster, result) in batch.into_iter().zip(&results) {
            self.metadata.borrow_mut().take_back(cluster, result.ok().map(|()| purpose));
        }
        self.preparations.update(|count| count + 1);
        self.changed.notify();

        match results[0] {
            _ if results.iter().any(Result::is_ok) => Ok(()),
            // The nodes that a checkpoint frees have their space already.
            Err(Error::Below(status)) if status.is_out_of_space() && purpose == Purpose::Node => {
                let result = self.make_room().await;
                result.map_err(|error| if error == Error::Full { status.into() } else { error })
            }
            result => result,
        }
    }

    /// Writes a block at each of these offsets, and returns the results in their order.
    async fn fill(&self, offsets: &[u64]) -> Vec<Result<(), Status>> {
        let mut results = Vec::new();
        for some in offsets.chunks(READS) {
            results.extend(join_all(some.iter().map(|at| self.cx.write(0, *at, &FILLER))).await);
        }
        results
    }

    /// Stops counting at the first failure. A replay that runs out of the spares that the header
    /// lists takes the lowest free clusters, and must find no gap among them.
    async fn fill_spares(&self, batch: &[u64]) -> Vec<Result<(), Error>> {
        let offsets: Vec<_> = batch.iter().map(|cluster| self.layout().offset(*cluster)).collect();
        let mut so_far = Ok(());
        let results = self.fill(&offsets).await.into_iter().map(|result| {
            so_far = so_far.and(result.map_err(Error::Below));
            so_far
        });
        results.collect()
    }

    async fn make_blank(&self, batch: &[u64]) -> Vec<Result<(), Error>> {
        // There, each cluster is flushed before it is mapped.
        if self.is_far.get() {
            return vec![Ok(()); batch.len()];
        }
        // Where zeros have to be written, only the clusters that need them get them.
        let runs: Vec<_> =
            batch.chunk_by(|one, next| self.child.get().unmaps && one + 1 == *next).collect();
        let cleared = join_all(runs.iter().map(|run| self.clear(run))).await;
        let mut flushed = Ok(());
        if self.has_unflushed_holes.replace(false) {
            flushed = self.flush_below().await;
            self.has_unflushed_holes.update(|has| has || flushed.is_err());
        }
        let results = runs.iter().zip(cleared).flat_map(|(run, cleared)| {
            std::iter::repeat_n(cleared.and(flushed).map_err(Error::Below), run.len())
        });
        results.collect()
    }

    /// Makes a run of clusters blank. Where zeroing is cheap it is done even to a blank run, so that
    /// no first write has to zero the rest of its cluster. The next commit flushes those zeros.
    async fn clear(&self, run: &[u64]) -> Result<(), Status> {
        let (offset, len) =
            (self.layout().offset(run[0]), run.len() as u64 * self.layout().cluster_size);
        let is_blank = self.cx.request(Op::IsBlank, 0, offset, len).await.is_ok();
        if is_blank && !self.child.get().unmaps {
            return Ok(());
        }
        let result = self.cx.request(Op::Unmap, 0, offset, len).await;
        self.has_unflushed_holes.update(|has| has || !is_blank);
        result
    }

    /// Writes both homes of each block of counts that using `cluster` would bring into being.
    async fn fill_new_homes(&self, cluster: u64) -> Result<(), Error> {
        let find = || self.metadata.borrow().new_homes(cluster);
        if find().is_empty() {
            return Ok(());
        }
        // No checkpoint may write to one of them meanwhile.
        let _held = self.one_writer.take().await;
        self.check_writable()?;
        Ok(self.fill(&find()).await.into_iter().collect::<Result<(), _>>()?)
    }

    /// Writes the unused homes in a pool that an earlier release has written to. It waits for this
    /// process's first checkpoint, so a pool that is only read is left as it is.
    pub(crate) async fn fill_old_homes(&self) {
        if self.metadata.borrow().has_filled_homes {
            return;
        }
        let opened_at = self.metadata.borrow().generation;
        self.changed.until(|| self.metadata.borrow().generation != opened_at).await;
        let mut from = 0;
        while from < self.layout().clusters {
            match self.fill_some_old_homes(from).await {
                Ok(next) => from = next,
                Err(Error::Starved | Error::Below(Status::Full | Status::NoSpace)) => {
                    self.cx.sleep(RETRY).await
                }
                Err(_) => return,
            }
        }
        self.metadata.borrow_mut().has_filled_homes = true;
    }

    /// Returns the cluster to go on from.
    async fn fill_some_old_homes(&self, from: u64) -> Result<u64, Error> {
        let held = self.one_writer.take().await;
        self.check_writable()?;
        let found = self.metadata.borrow().unused_homes(from, READS);
        match found {
            Ok((homes, next)) => {
                self.fill(&homes).await.into_iter().collect::<Result<(), _>>()?;
                Ok(next)
            }
            Err(snag) => {
                drop(held);
                self.overcome(snag).await.map(|()| from)
            }
        }
    }
}

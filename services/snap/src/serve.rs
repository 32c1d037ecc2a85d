//! Reads, writes and discards that the router has no lease for.
//!
//! A cluster is mapped only once it reads as the volume did there, but for the write in hand; and a
//! mapping is leased or acknowledged only once it is in the log.

use std::ops::Range;

use vblk_function::store::BLOCK_BYTES;
use vblk_function::{Call, Extent, Health, Leg, Legs, Op, Reply, Status, join};

use crate::format::{FANOUT, Record};
use crate::metadata::{Need, Run};
use crate::{Error, Snap};

/// Marks clusters of a volume as changing, for as long as it lives.
pub struct Busy<'a>(&'a Snap, usize, Range<u64>);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0
            .busy
            .borrow_mut()
            .retain(|(volume, indices)| (*volume, indices) != (self.1, &self.2));
        self.0.changed.notify();
    }
}

/// A cluster that is set aside. Unless it has been mapped by then, it is free when this goes.
struct Reserved<'a> {
    snap: &'a Snap,
    cluster: u64,
    /// It durably holds nobody's data. That is not seen to while the pool's child is far.
    is_blank: bool,
    /// It has been zeroed with its batch. A blank cluster need not read as zeros.
    is_zeros: bool,
    is_mapped: bool,
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        if !self.is_mapped {
            self.snap.metadata.borrow_mut().let_go(self.cluster);
            self.snap.changed.notify();
        }
    }
}

fn number(volume: usize) -> u32 {
    volume.try_into().expect("at most MAX_VOLUMES")
}

impl Snap {
    fn is_idle(&self, volume: usize, indices: &Range<u64>) -> bool {
        let overlaps = |other: &Range<u64>| other.start < indices.end && indices.start < other.end;
        !self.busy.borrow().iter().any(|(other, busy)| *other == volume && overlaps(busy))
    }

    fn mark_busy(&self, volume: usize, indices: Range<u64>) -> Busy<'_> {
        self.busy.borrow_mut().push((volume, indices.clone()));
        Busy(self, volume, indices)
    }

    /// Makes a whole volume busy, and returns when nothing of it is leased, changing or below.
    pub(crate) async fn seize(&self, volume: usize) -> Result<Busy<'_>, Error> {
        let busy = self.mark_busy(volume, 0..u64::MAX);
        let marks = || self.busy.borrow().iter().filter(|(other, _)| *other == volume).count();
        self.changed.until(|| marks() == 1).await;
        let exports: Vec<_> = self.exports.borrow().of(volume).collect();
        for export in exports {
            self.cx.revoke(Extent { export, offset: 0, len: u64::MAX }).await?;
        }
        Ok(busy)
    }

    fn index_of(&self, call: &Call) -> u64 {
        call.extent.offset / self.layout().cluster_size
    }

    fn extent_of(&self, call: &Call, indices: &Range<u64>) -> Extent {
        let size = self.layout().cluster_size;
        Extent {
            offset: indices.start * size,
            len: (indices.end - indices.start) * size,
            ..call.extent
        }
    }

    /// Waits until the call's cluster is not changing, and returns the run around it that is
    /// not either. That holds until the caller's next `await`.
    async fn settled_run(&self, call: &Call, volume: usize) -> Result<Run, Error> {
        let (index, writes) = (self.index_of(call), call.op.writes());
        let paused = || writes && self.snapshots.get() % 2 == 1;
        let mut run = loop {
            self.changed.until(|| !paused() && self.is_idle(volume, &(index..index + 1))).await;
            self.check_export(call, volume)?;
            let run = self.metadata.borrow().run(volume, index, writes);
            match run {
                Ok(run) => break run,
                Err(snag) => self.overcome(snag).await?,
            }
        };
        for (_, busy) in self.busy.borrow().iter().filter(|(other, _)| *other == volume) {
            if busy.start > index {
                run.indices.end = run.indices.end.min(busy.start);
            } else if busy.end > run.indices.start {
                run.cluster = run.cluster.map(|cluster| cluster + (busy.end - run.indices.start));
                run.indices.start = busy.end;
            }
        }
        Ok(run)
    }

    /// Leases a run, and returns where the call's own bytes are.
    fn lease(&self, call: &Call, run: &Run) -> Legs {
        let extent = self.extent_of(call, &run.indices);
        let legs = run
            .cluster
            .map_or_else(Legs::default, |cluster| Legs::one(0, self.layout().offset(cluster)));
        self.cx.lease_reads(extent, legs);
        if run.exclusive {
            self.cx.lease_writes(extent, legs);
        }
        legs.shifted(call.extent.offset - extent.offset)
    }

    pub(crate) async fn read(&self, call: &Call, volume: usize) -> Result<Reply, Error> {
        Ok(Reply::Route(self.lease(call, &self.settled_run(call, volume).await?)))
    }

    pub(crate) async fn write(&self, call: &Call, volume: usize) -> Result<Reply, Error> {
        let mut spare = None;
        loop {
            let run = self.settled_run(call, volume).await?;
            self.check_writable()?;
            if run.exclusive {
                return Ok(Reply::Route(self.lease(call, &run)));
            }
            if run.cluster.is_none() && call.op == Op::Unmap {
                return Ok(Reply::Done(Status::Ok));
            }
            let generation = self.metadata.borrow().generation;
            // Space comes first: a cluster that is busy holds up reads, which a full pool must not.
            let result = match spare.take() {
                None => self.reserve().await.map(|new| spare = Some(new)),
                Some(new) => {
                    let old =
                        run.cluster.map(|first| first + (self.index_of(call) - run.indices.start));
                    match self.remap(call, volume, old, new).await {
                        Ok(()) => return Ok(Reply::Done(Status::Ok)),
                        error => error,
                    }
                }
            };
            match result {
                // After a checkpoint the cluster may be the volume's alone.
                Err(Error::Full) if self.metadata.borrow().generation != generation => {}
                Err(Error::Full) => self.wait_for_space().await?,
                Err(Error::Below(status)) if status.is_out_of_space() => {
                    self.metadata.borrow_mut().forget_blank();
                    return Err(status.into());
                }
                result => result?,
            }
        }
    }

    async fn reserve(&self) -> Result<Reserved<'_>, Error> {
        let cluster = self.persist(|metadata| metadata.reserve()).await?;
        let is_blank = !self.is_far.get();
        let is_zeros = is_blank && self.child.get().unmaps;
        Ok(Reserved { snap: self, cluster, is_blank, is_zeros, is_mapped: false })
    }

    /// Gives the call's cluster a new place, with the call's data in the midst of what it held.
    async fn remap(
        &self,
        call: &Call,
        volume: usize,
        old: Option<u64>,
        mut new: Reserved<'_>,
    ) -> Result<(), Error> {
        let (index, cluster) = (self.index_of(call), new.cluster);
        let busy = self.mark_busy(volume, index..index + 1);
        let record = Record::new(Record::MAP, number(volume), index, cluster);
        let needs_flush = self.is_far.get() || !new.is_blank;
        let may_map_first = old.is_none() && new.is_zeros && !needs_flush;
        // A write that fails leaves its cluster mapped, so one that is likely to goes first.
        let may_map_first = may_map_first && !self.last_fill_failed.get();
        let is_zeros = new.is_zeros;
        let filling = async {
            let filled = self.fill_cluster(call, old, cluster, is_zeros).await;
            self.last_fill_failed.set(filled.is_err());
            filled
        };
        let mut snapshots = 0;
        let mapping = async {
            let change = self.change(&[record]).await?;
            new.is_mapped = true;
            snapshots = self.snapshots.get();
            self.logged(change).await
        };
        let (filled, logged) = if may_map_first {
            // The write is routed before any `await`, so a snapshot that gets the mapping waits for it.
            join(filling, mapping).await
        } else {
            filling.await?;
            if needs_flush || self.is_far.get() {
                self.flush_below().await?;
            }
            (Ok(()), mapping.await)
        };
        if new.is_mapped {
            let exclusive =
                logged.is_ok() && snapshots == self.snapshots.get() && snapshots.is_multiple_of(2);
            self.lease(call, &Run { indices: busy.2.clone(), cluster: Some(cluster), exclusive });
        }
        logged.and(filled.map_err(Error::Below))
    }

    /// Writes the call's data to its place in `new`, and around it what `old` has, or zeros.
    async fn fill_cluster(
        &self,
        call: &Call,
        old: Option<u64>,
        new: u64,
        is_zeros: bool,
    ) -> Result<(), Status> {
        let layout = self.layout();
        let (start, base) = (call.extent.offset % layout.cluster_size, layout.offset(new));
        let end = start + call.extent.len;
        let fill_gap = async |at: u64, len: u64| match old {
            _ if len == 0 => Ok(()),
            None if is_zeros => Ok(()),
            None => self.cx.request(Op::Unmap, 0, base + at, len).await,
            Some(old) => {
                let [from, to] =
                    [layout.offset(old), base].map(|base| Leg { child: 0, offset: base + at });
                self.cx.copy(from, to, len).await.map_err(|(_, status)| status)
            }
        };
        // No read may still be on its way to the old place once that is no longer ours.
        let revoke = old.map(|_| self.cx.revoke(call.extent.rounded_to(layout.cluster_size)));
        let gaps = async {
            let (before, after) =
                join(fill_gap(0, start), fill_gap(end, layout.cluster_size - end)).await;
            before.and(after)
        };
        let data = async { call.send(Legs::one(0, base + start)).await.status().result() };
        let result = if call.extent.rounded_to(BLOCK_BYTES) == call.extent {
            let (gaps, data) = join(gaps, data).await;
            gaps.and(data)
        } else {
            // Two workers must not each merge a part into one block of a mirror.
            gaps.await?;
            data.await
        };
        match revoke {
            Some(revoke) => result.and(revoke.await),
            None => result,
        }
    }

    /// `Ok` means that there may be space after all.
    async fn wait_for_space(&self) -> Result<(), Error> {
        let has_room = || {
            let metadata = self.metadata.borrow();
            metadata.has_room(Need::Data, 0)
                || metadata.has_released()
                || metadata.kept_for_view() > 0
        };
        // Writes that are under way, and what was deleted, may yet give some back.
        let is_final = || !self.metadata.borrow().has_reserved() && !self.reclaimable.get();
        // Or leave the cluster unshared, so that it needs none.
        let was_reclaiming = self.reclaimable.get();
        self.changed.until(|| has_room() || is_final()).await;
        if !has_room() && !was_reclaiming {
            let writes = if self.fail_when_full.get() { "fail" } else { "wait" };
            self.set_health(
                Health::Full,
                format!("pool {:?} is full: writes that need space {writes}", self.name),
            );
            return Err(if self.fail_when_full.get() { Error::Full } else { Status::Full.into() });
        }
        Ok(())
    }

    /// Discards or zeroes whole clusters.
    pub(crate) async fn unmap(&self, call: &Call, volume: usize) -> Result<Reply, Error> {
        loop {
            match self.try_to_unmap(call, volume).await {
                // Unsharing a map takes space too.
                Err(Error::Full) if call.op == Op::Unmap => self.wait_for_space().await?,
                Ok(()) | Err(Error::Full) => return Ok(Reply::Done(Status::Ok)),
                Err(error) => return Err(error),
            }
        }
    }

    async fn try_to_unmap(&self, call: &Call, volume: usize) -> Result<(), Error> {
        let indices = self.index_of(call)..call.extent.end() / self.layout().cluster_size;
        self.changed.until(|| self.is_idle(volume, &indices)).await;
        self.check_export(call, volume)?;
        self.check_writable()?;
        let _busy = self.mark_busy(volume, indices.clone());
        self.cx.revoke(call.extent).await?;
        let mut index = indices.start;
        while index < indices.end {
            let run = self.persist(|metadata| metadata.run(volume, index, false)).await?;
            if run.cluster.is_none() {
                index = run.indices.end;
                continue;
            }
            self.keep_pace_with_punching().await;
            let end = indices.end.min((index + 1).next_multiple_of(FANOUT));
            let change = self
                .change(&[Record::new(Record::UNMAP, number(volume), index, end - index)])
                .await?;
            self.logged(change).await?;
            if self.metadata.borrow().has_released() {
                self.announce_room();
            }
            index = end;
        }
        Ok(())
    }
}

//! Builds a map that is a snapshot's but for some ranges, which are as its volume has them now.
//!
//! That takes many steps, so the map is *staged*: on the disk it belongs to a deleted volume, which
//! a crash leaves to be freed. One last checkpoint gives it to the volume or to a clone.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::metadata::{Metadata, Snag};
use crate::{Error, Snap};

/// How many bytes are compared or copied at once.
const STEP: u64 = 128 << 10;

/// Cuts a range into pieces of at most [`STEP`], at each end of `kept` too.
fn pieces(whole: Range<u64>, kept: &[Range<u64>]) -> Vec<Range<u64>> {
    let ends = kept.iter().flat_map(|range| [range.start, range.end]);
    let mut cuts: BTreeSet<_> = ends.filter(|at| whole.contains(at)).collect();
    cuts.extend((0..).map(|step| whole.start + step * STEP).take_while(|at| *at < whole.end));
    let ends = cuts.iter().skip(1).chain([&whole.end]);
    cuts.iter().zip(ends).map(|(start, end)| *start..*end).collect()
}

fn covers(kept: &[Range<u64>], part: &Range<u64>) -> bool {
    kept.iter().any(|range| range.start <= part.start && part.end <= range.end)
}

impl Snap {
    fn range_of(&self, index: u64) -> Range<u64> {
        index * self.layout().cluster_size..(index + 1) * self.layout().cluster_size
    }

    async fn read_piece(&self, volume: usize, piece: &Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; usize::try_from(piece.end - piece.start).expect("at most a step")];
        self.read_volume(volume, piece.start, &mut bytes).await?;
        Ok(bytes)
    }

    /// The clusters in which `kept` may differ between a snapshot and its volume.
    pub(super) async fn clusters_to_graft(
        &self,
        snapshot: usize,
        kept: &[Range<u64>],
    ) -> Result<BTreeSet<u64>, Error> {
        let (volume, size) = (self.origin_of(snapshot), self.layout().cluster_size);
        let mut differing = BTreeSet::new();
        for range in kept {
            let (mut index, end) = (range.start / size, range.end.div_ceil(size));
            while index < end {
                let mut note = |run: Range<u64>| differing.extend(run.start..run.end.min(end));
                let pair = [snapshot, volume];
                index = self.persist(|metadata| metadata.compare(pair, index, &mut note)).await?;
            }
        }
        // Where a header ends inside a cluster, it is mostly the data after it that has changed.
        for index in differing.clone().into_iter().filter(|it| !covers(kept, &self.range_of(*it))) {
            let mut is_same = true;
            for piece in pieces(self.range_of(index), kept).iter().filter(|it| covers(kept, it)) {
                is_same = is_same
                    && self.read_piece(snapshot, piece).await?
                        == self.read_piece(volume, piece).await?;
            }
            if is_same {
                differing.remove(&index);
            }
        }
        Ok(differing)
    }

    /// Stages the map, and has `finish` put it to use. The caller has seized the snapshot's volume.
    pub(super) async fn graft(
        &self,
        snapshot: usize,
        kept: &[Range<u64>],
        finish: impl Fn(&mut Metadata, usize) -> Result<(), Snag>,
    ) -> Result<(), Error> {
        let clusters = self.clusters_to_graft(snapshot, kept).await?;
        let staged = self.metadata.borrow().volumes.vacancies().next().ok_or(Error::Full)?;
        let build = async {
            self.change_by_checkpoint(|metadata| metadata.stage(snapshot, staged)).await?;
            let volume = self.origin_of(snapshot);
            self.change_staged(|metadata| metadata.deepen_staged(staged, volume)).await?;
            for index in clusters {
                if covers(kept, &self.range_of(index)) {
                    let cluster = self.cluster_of(volume, index).await?.unwrap_or(0);
                    self.change_staged(|metadata| metadata.map_staged(staged, index, cluster))
                        .await?;
                } else {
                    self.merge_cluster(staged, snapshot, index, kept).await?;
                }
            }
            self.change_by_checkpoint(|metadata| finish(metadata, staged)).await
        };
        let result = build.await;
        if result.is_err() {
            self.metadata.borrow_mut().abandon_staged(staged);
            self.begin_to_reclaim();
        }
        result
    }

    /// Makes a change that needs no record in the log, as a crash does away with its map.
    async fn change_staged(
        &self,
        change: impl Fn(&mut Metadata) -> Result<(), Snag>,
    ) -> Result<(), Error> {
        loop {
            self.ready_to_change().await?;
            let result = change(&mut self.metadata.borrow_mut());
            match result {
                Ok(()) => return Ok(()),
                Err(snag) => self.overcome(snag).await?,
            }
        }
    }

    /// Gives the staged map a new cluster, for one that is only partly kept.
    async fn merge_cluster(
        &self,
        staged: usize,
        snapshot: usize,
        index: u64,
        kept: &[Range<u64>],
    ) -> Result<(), Error> {
        let cluster = self.persist(Metadata::reserve_for_staged).await?;
        let whole = self.range_of(index);
        let fill = async {
            for piece in pieces(whole.clone(), kept) {
                let source = if covers(kept, &piece) { self.origin_of(snapshot) } else { snapshot };
                let bytes = self.read_piece(source, &piece).await?;
                self.cx
                    .write(0, self.layout().offset(cluster) + (piece.start - whole.start), &bytes)
                    .await?;
            }
            self.change_staged(|metadata| metadata.map_staged(staged, index, cluster)).await
        };
        let result = fill.await;
        if result.is_err() {
            self.metadata.borrow_mut().let_go(cluster);
        }
        self.changed.notify();
        result
    }
}

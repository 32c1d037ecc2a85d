//! `snap diff`, a page at a time.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Snap;

/// A page ends after this many leaves, or with the leaf that brings it to this many ranges.
const MAX_LEAVES: usize = 1024;
const MAX_RANGES: usize = 4096;
/// How many leaves are compared before calls get a turn.
const TURN: usize = 32;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Diff {
    /// Each as `VOLUME` or `VOLUME@NAME`.
    pub names: [String; 2],
    /// Where the page starts, in bytes.
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Difference {
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Page {
    /// In order. Neighbours are merged, though not across pages.
    pub ranges: Vec<Difference>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<u64>,
}

impl Snap {
    pub(crate) async fn diff(&self, Diff { names, offset }: Diff) -> anyhow::Result<Page> {
        let volumes = [self.find(&names[0])?, self.find(&names[1])?];
        let [one, other] = volumes.map(|number| self.metadata.borrow().volumes[number].size.get());
        let (size, cluster_size) = (one.max(other), self.layout.cluster_size);
        let (mut index, end) = (offset / cluster_size, size.div_ceil(cluster_size));
        let mut runs = Vec::<Range<u64>>::new();
        for leaves in 1..=MAX_LEAVES {
            if index >= end || runs.len() >= MAX_RANGES {
                break;
            }
            let mut note = |run: Range<u64>| match runs.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => runs.push(run),
            };
            index = self.persist(|metadata| metadata.compare(volumes, index, &mut note)).await?;
            if leaves % TURN == 0 {
                self.give_way().await;
            }
        }
        let byte = |index: u64| index.saturating_mul(cluster_size).max(offset).min(size);
        let ranges = runs.iter().map(|run| Difference {
            offset: byte(run.start),
            length: byte(run.end) - byte(run.start),
        });
        let ranges = ranges.filter(|range| range.length > 0).collect();
        Ok(Page { ranges, next: (index < end).then(|| byte(index)) })
    }
}

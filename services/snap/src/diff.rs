//! `snap diff`, a page at a time.

use std::ops::Range;

use anyhow::Context as _;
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
    /// What lies between the second of `names` and a disk, from the bottom up. With any, all
    /// offsets are that disk's.
    #[serde(default)]
    pub layers: Vec<Layer>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    Slice { offset: u64, size: Option<u64> },
    Luks,
    Plain { sector_size: u32 },
    Disk { block_size: u32 },
}

/// The part of a volume that a disk shows.
struct Window {
    start: u64,
    len: u64,
    /// The disk's ranges begin and end at multiples of this.
    unit: u64,
    /// From this offset of the disk on, the two differ even where their maps do not: a hole
    /// decrypts to noise, and so does what another key has written.
    all_from: u64,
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
    async fn window(&self, volumes: [usize; 2], layers: &[Layer]) -> anyhow::Result<Window> {
        let [old, new] = volumes.map(|number| self.metadata.borrow().volumes[number].size.get());
        let len = if layers.is_empty() { old.max(new) } else { new };
        let mut window = Window { start: 0, len, unit: 1, all_from: u64::MAX };
        // In bytes of the volume.
        let mut same_until = u64::MAX;
        for layer in layers {
            let (skipped, size, unit) = match *layer {
                Layer::Slice { offset, size } => (offset, size, 1),
                Layer::Disk { block_size } => (0, None, block_size),
                Layer::Plain { sector_size } => {
                    same_until = same_until.min(old);
                    (0, None, sector_size)
                }
                Layer::Luks => {
                    let header = self.luks_header(volumes[1], window.start).await?;
                    let header = header.context("the disk's crypt node has no LUKS header")?;
                    let before = self.luks_header(volumes[0], window.start).await?;
                    let is_same_key = before.is_some_and(|it| it.has_the_key_of(&header));
                    same_until = same_until.min(if is_same_key { old } else { 0 });
                    let data = header.locked_volume()?;
                    (data.data_offset, data.data_size, data.sector_size)
                }
            };
            window.start = window.start.saturating_add(skipped);
            window.unit = window.unit.max(unit.into());
            window.len = window.len.saturating_sub(skipped).min(size.unwrap_or(u64::MAX));
            window.len -= window.len % window.unit;
        }
        let all_from = same_until.saturating_sub(window.start).min(window.len);
        Ok(Window { all_from: all_from - all_from % window.unit, ..window })
    }

    pub(crate) async fn diff(&self, Diff { names, offset, layers }: Diff) -> anyhow::Result<Page> {
        let volumes = [self.find(&names[0])?, self.find(&names[1])?];
        let Window { start, len, unit, all_from } = self.window(volumes, &layers).await?;
        let cluster_size = self.layout().cluster_size;
        let end = start.saturating_add(all_from).div_ceil(cluster_size);
        let mut index = start.saturating_add(offset) / cluster_size;
        let byte =
            |index: u64| index.saturating_mul(cluster_size).saturating_sub(start).min(all_from);
        let mut runs = Vec::<Range<u64>>::new();
        let note = |runs: &mut Vec<Range<u64>>, run: Range<u64>| {
            let run = (run.start - run.start % unit).max(offset)..run.end.next_multiple_of(unit);
            match runs.last_mut() {
                _ if run.is_empty() => {}
                Some(last) if last.end >= run.start => last.end = run.end,
                _ => runs.push(run),
            }
        };
        for leaves in 1..=MAX_LEAVES {
            if index >= end || runs.len() >= MAX_RANGES {
                break;
            }
            let mut differs = |run: Range<u64>| note(&mut runs, byte(run.start)..byte(run.end));
            index = self.persist(|metadata| metadata.compare(volumes, index, &mut differs)).await?;
            if leaves % TURN == 0 {
                self.give_way().await;
            }
        }
        if index >= end {
            note(&mut runs, all_from..len);
        }
        let ranges =
            runs.iter().map(|run| Difference { offset: run.start, length: run.end - run.start });
        Ok(Page { ranges: ranges.collect(), next: (index < end).then(|| byte(index)) })
    }
}

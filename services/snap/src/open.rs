//! Finds or makes the pool, replays its log, and makes the volumes that the config lists.
//! A pool that has all of them is opened without a single write.

use std::cell::{Cell, RefCell};

use anyhow::{Context as _, ensure};
use vblk_function::control::Making;
use vblk_function::store::{self, Block};
use vblk_function::{Context, Lock, Offer, Signal, Start, join_all};
use zerocopy::FromZeros;

use crate::format::{FEATURES, HEADER_MAGIC, Header, Layout, Record, VOLUMES_PER_LEAF, Volume};
use crate::log::Log;
use crate::metadata::{Metadata, Need, Snag};
use crate::notes::{self, Notes};
use crate::update::Provided;
use crate::{Error, Settings, Snap};

const CLUSTER_SIZE: u32 = 64 << 10;
const READ_AHEAD: usize = 32;
/// Whether an earlier try has found no space below the pool. If so, no volume is made or grown.
#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    Unknown,
    Lacking,
}

/// A full pool would otherwise warn of each of thousands of volumes.
const MAX_WARNINGS: usize = 16;
/// No log of any release changes more blocks than this.
const MAX_REPLAYED: usize = 8192;

pub async fn open(
    cx: Context,
    start: &Start,
    settings: &Settings,
    space: Space,
) -> anyhow::Result<(Snap, Offer)> {
    let is_far = cx.situation().standing(0).is_far;
    if start.children.iter().any(|child| child.geometry.is_err()) && !is_far {
        notes::suspect_unread_log(&cx).await;
    }
    let (below, child) = start.only_child()?;
    ensure!(child.size >= 2 * store::BLOCK_BYTES, "{below} is too small for a pool");
    let found = match start.making {
        Making::Always => None,
        _ => store::read_header_with(&cx, 0, HEADER_MAGIC, FEATURES)
            .await
            .context(below.to_owned())?,
    };
    let mut made = Vec::new();
    let (block, header_copy) = match found {
        Some(found) => found,
        None => {
            made.push("a thin pool".to_owned());
            make(&cx, start, settings).await?
        }
    };
    store::recognise(&cx, start, store::identity("pool", block.store)).context(below.to_owned())?;
    let (layout, header) = Layout::parse(&block, child.size).context(below.to_owned())?;
    settings.check(layout)?;
    let mut log = Log::default();
    log.boot = start.boot;
    log.header_copy = header_copy;
    let notes = Notes::at_start(&cx, block.store, block.generation.get()).await;
    let suspect_log = notes.suspect_log.is_some();
    let mut snap = Snap {
        name: start.name.clone(),
        uuid: block.store,
        layout: Cell::new(layout),
        read_only: child.read_only,
        fail_when_full: Cell::new(settings.fail_when_full),
        is_far: Cell::new(is_far),
        child: Cell::new(child),
        exports: RefCell::default(),
        metadata: RefCell::new(Metadata::new(block.store, layout, block.generation.get(), &header)),
        log: RefCell::new(log),
        busy: RefCell::default(),
        fetching: RefCell::default(),
        snapshots: Cell::new(0),
        punches: Cell::new(0),
        preparations: Cell::new(0),
        has_unflushed_holes: Cell::new(false),
        suspect_log: Cell::new(None),
        notes: Cell::new(notes),
        last_fill_failed: Cell::new(false),
        starved: Cell::new(false),
        one_command: Lock::new(&cx),
        one_survey: Lock::new(&cx),
        one_commit: Lock::new(&cx),
        one_writer: Lock::new(&cx),
        changed: Signal::new(&cx),
        broken: Cell::new(false),
        stopping: Cell::new(false),
        trouble: RefCell::default(),
        reported: Cell::new(None),
        reclaimable: Cell::new(!child.read_only),
        cx: cx.clone(),
    };
    snap.metadata.get_mut().features = block.features.get() & FEATURES;
    let directory = snap.read_directory(header.volumes.get() as usize).await;
    directory.context("its list of volumes cannot be read")?;
    snap.replay(suspect_log).await.context("its log cannot be replayed")?;
    let mut provided = Provided::nothing(&cx.remembered().exports);
    provided.lacks_space = space == Space::Lacking;
    let may_make = start.making != Making::Never || cx.situation().is_reloaded;
    if may_make && !snap.read_only && !provided.lacks_space {
        snap.provide(&cx.situation().volumes, &mut provided).await?;
    }
    // The volumes that are there can still be used.
    provided.failures.iter().take(MAX_WARNINGS).for_each(|failure| log::warn!("{failure}"));
    snap.warn_if_filling();
    snap.report();

    let names = (0..=u16::MAX).zip(&start.exports);
    let exports = names.map(|(export, name)| snap.open_export(export, name, &provided)).collect();
    made.append(&mut provided.made);
    Ok((snap, Offer { exports, boundary: layout.cluster_size, size: child.size, made }))
}

/// An empty pool is only a header: a space map and a directory that were never written are empty.
async fn make(cx: &Context, start: &Start, settings: &Settings) -> anyhow::Result<(Block, u8)> {
    let (below, child) = start.only_child()?;
    store::check_blank(cx, start, 0, child)
        .await
        .with_context(|| format!("{below} has no thin pool"))?;
    let cluster_size = settings.cluster_size.unwrap_or(CLUSTER_SIZE).into();
    let layout = Layout::new(cluster_size, settings.log_blocks, child.size)?;
    let least = Need::Data as u64 + Need::Change as u64;
    ensure!(
        layout.usable_below(u64::MAX) >= least,
        "{below} is too small for a pool with this cluster size, which needs {} bytes",
        layout.offset(least + layout.head())
    );
    let uuid = store::new_uuid(cx);
    let empty = Header { directory_depth: 1.into(), ..Header::new_zeroed() };
    let mut metadata = Metadata::new(uuid, layout, 0, &empty);
    metadata.has_filled_homes = true;
    let (mut header, mut copy) = (metadata.checkpoint(Block::new(HEADER_MAGIC, uuid)), 0);
    let write = async {
        store::write_marker(cx, 0, child).await?;
        store::write_header(cx, 0, &mut header, &mut copy).await
    };
    write.await.with_context(|| format!("writing a pool's header to {below} failed"))?;
    Ok((header, copy))
}

impl Snap {
    /// Reads the directory's `count` entries, many leaves at a time.
    async fn read_directory(&self, count: usize) -> Result<(), Error> {
        let leaves: Vec<_> = (0..count).step_by(VOLUMES_PER_LEAF).collect();
        for batch in leaves.chunks(READ_AHEAD) {
            let look = async |&first: &usize| self.persist(|it| it.look_at_entry(first)).await;
            join_all(batch.iter().map(look)).await.into_iter().collect::<Result<(), _>>()?;
        }
        self.persist(|metadata| metadata.read_volumes(count)).await
    }

    async fn replay(&self, is_suspect: bool) -> Result<(), Error> {
        let records = self.read_log(is_suspect).await?;
        let data = || {
            records
                .iter()
                .filter(|record| record.kind == Record::MAP)
                .map(|record| record.value.get())
        };
        // Nodes need not land where they did before, but they must keep clear of this data.
        data().for_each(|cluster| self.metadata.borrow_mut().hold(cluster));
        for (position, record) in records.iter().enumerate() {
            if position % READ_AHEAD == 0 {
                // The answers do not matter: this brings their leaves in, all at once.
                join_all(
                    records[position..].iter().take(READ_AHEAD).map(|it| self.is_unreadable(it)),
                )
                .await;
            }
            // Never a checkpoint in the midst of this: it would drop the rest of the log.
            let apply = |metadata: &mut Metadata| match metadata
                .apply(std::slice::from_ref(record), true)
            {
                Err(Snag::NoSpace) => Err(Snag::Damaged),

                _ if metadata.cache.dirty().len() > MAX_REPLAYED => Err(Snag::Damaged),
                result => result,
            };
            match self.persist(apply).await {
                Err(Error::Damaged) if self.is_unreadable(record).await => {
                    if record.kind == Record::MAP {
                        self.metadata.borrow_mut().let_go(record.value.get());
                    }
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// Whether the part of a map that a record changes is lost anyway. Reads of it fail, so
    /// skipping the record hides nothing, and lets the other volumes open.
    async fn is_unreadable(&self, record: &Record) -> bool {
        let (volume, index) = (record.volume.get() as usize, record.index.get());
        let holds = |it: &Volume| index < it.size.get().div_ceil(self.layout().cluster_size);
        matches!(record.kind.get(), Record::MAP | Record::UNMAP)
            && self.metadata.borrow().volumes.get(volume).is_some_and(holds)
            && self.persist(|metadata| metadata.run(volume, index, false)).await.err()
                == Some(Error::Damaged)
    }
}

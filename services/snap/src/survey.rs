//! Walks all maps of a view side by side, for `snap check` and for what each volume alone holds.
//!
//! Whoever shares a node or a cluster has it at the same index. So all references to it meet at one
//! step of the walk, each node is visited once, and nothing needs to be remembered afterwards.
//! Nodes are read from the disk and not kept: the cache is for guests.

use std::cell::{Cell, RefCell};

use anyhow::{Context as _, ensure};
use vblk_function::control::Job;
use vblk_function::join_all;
use vblk_function::store::{BLOCK_BYTES, WORDS};

use crate::Snap;
use crate::fetch::READS;
use crate::format::{FANOUT, MAX_DEPTH, NODE_MAGIC, Pointer, Volume};
use crate::metadata::{Tally, Tree, View, Words};

/// How many entries of one level are in memory. With more nodes than fit, they are read again
/// for each band of entries.
const MAX_ENTRIES: usize = 1 << 19;
/// How many entries are looked at before calls get a turn.
const TURN: usize = 1 << 14;
const MAX_PROBLEMS: usize = 100;

/// The references to one node or cluster.
#[derive(Clone, Copy)]
struct Held {
    word: u64,
    references: u32,
    /// One of the volumes that reach it; none for the directory.
    volume: Option<u32>,
    /// No other does.
    alone: bool,
}

fn merge(held: &mut Vec<Held>) {
    held.sort_unstable_by_key(|it| (it.word, it.volume));
    held.dedup_by(|next, first| {
        let same = next.word == first.word;
        if same {
            (first.references, first.alone) = (first.references + next.references, false);
        }
        same
    });
}

/// The pool has one view, so the caller holds `one_survey`.
pub struct Survey<'a> {
    pub snap: &'a Snap,
    pub view: View,
    /// Everything is visited and tallied, not only what a volume may hold alone.
    is_check: bool,
    /// The roots that the walk has not come down to, each with its level.
    roots: RefCell<Vec<(u32, Held)>>,
    /// How many clusters each volume alone holds.
    pub alone: RefCell<Vec<u64>>,
    pub problems: RefCell<Vec<String>>,
    nodes: Cell<u64>,
    /// How many clusters have been visited.
    visited: Cell<u64>,
    effort: Cell<usize>,
}

impl Drop for Survey<'_> {
    fn drop(&mut self) {
        self.snap.metadata.borrow_mut().close_view();
        self.snap.changed.notify();
        self.snap.cx.set_progress(None);
    }
}

impl<'a> Survey<'a> {
    pub fn new(snap: &'a Snap, tally: Option<Tally>) -> Self {
        let is_check = tally.is_some();
        let view = snap.metadata.borrow_mut().open_view(tally);
        let alone = vec![0; view.volumes.len()].into();
        let (roots, problems, nodes, visited, effort) = Default::default();
        Self { snap, view, is_check, roots, alone, problems, nodes, visited, effort }
    }

    pub fn check_view(&self) -> anyhow::Result<()> {
        ensure!(
            self.snap.metadata.borrow().has_view(),
            "it changed too much meanwhile for the space that is left; try again with fewer writes"
        );
        Ok(())
    }

    pub fn complain(&self, problem: impl FnOnce() -> String) {
        let mut problems = self.problems.borrow_mut();
        match problems.len() {
            ..MAX_PROBLEMS => problems.push(problem()),
            MAX_PROBLEMS => problems.push("further damage is not listed".into()),
            _ => {}
        }
    }

    pub fn name(&self, volume: Option<u32>) -> String {
        match volume.map(|number| &self.view.volumes[number as usize]) {
            None => "the list of volumes".into(),
            Some(volume) if volume.kind == Volume::DELETED => "a deleted volume".into(),
            Some(volume) => self.snap.full_name(&self.view.volumes, volume),
        }
    }

    /// Says what is wrong with the part of a map that starts at `first`.
    fn complain_of(&self, held: &Held, first: u64, what: std::fmt::Arguments) {
        self.complain(|| {
            let others = if held.alone { "" } else { " and others that share it" };
            let offset = first.saturating_mul(self.snap.layout().cluster_size);
            let place = held.volume.map(|_| format!(", from byte {offset}")).unwrap_or_default();
            format!("{}{others}{place}: {what}", self.name(held.volume))
        });
    }

    pub async fn walk_maps(&self) -> anyhow::Result<()> {
        // What a deleted volume holds is as good as free already.
        let counts = |it: &Volume| self.is_check || it.kind != Volume::DELETED;
        let volumes = (0..).zip(&self.view.volumes).filter(|(_, it)| counts(it));
        self.walk_trees(volumes.map(|(number, it)| (Some(number), it.tree()))).await
    }

    pub async fn walk_directory(&self) -> anyhow::Result<()> {
        self.walk_trees([(None, self.view.directory)].into_iter()).await
    }

    async fn walk_trees(
        &self,
        trees: impl Iterator<Item = (Option<u32>, Tree)>,
    ) -> anyhow::Result<()> {
        let roots = trees.filter(|(_, tree)| !tree.root.is_null()).map(|(volume, tree)| {
            (tree.depth - 1, Held { word: tree.root.0, references: 1, volume, alone: true })
        });
        self.roots.replace(roots.collect());
        self.walk(MAX_DEPTH - 1, 0, Vec::new()).await?;
        self.check_view()
    }

    /// Returns whether the cluster is one that a map may refer to.
    fn note(&self, held: &Held, cluster: u64, first: u64) -> bool {
        if !self.snap.layout().is_usable(cluster) {
            self.complain_of(held, first, format_args!("it points outside the pool's clusters"));
            return false;
        }
        if self.is_check {
            self.visited.update(|count| count + 1);
            if let Some(tally) = self.snap.metadata.borrow_mut().tally() {
                tally.add_references(cluster, held.references.into(), held.volume);
            }
        } else if let Some(volume) = held.volume.filter(|_| held.alone) {
            self.alone.borrow_mut()[volume as usize] += 1;
        }
        true
    }

    async fn read(&self, node: Pointer) -> anyhow::Result<Option<Words>> {
        if let Some(words) = self.view.unwritten.get(&node) {
            return Ok(Some(**words));
        }
        let block = self.snap.read_block(node, NODE_MAGIC).await;
        self.check_view()?;
        let offset = node.address() * BLOCK_BYTES;
        let block = block.with_context(|| format!("the node at byte {offset} cannot be read"))?;
        Ok(block.map(|block| block.words))
    }

    async fn spend(&self, effort: usize) {
        self.effort.update(|sum| sum + effort);
        if self.effort.get() >= TURN {
            self.effort.set(0);
            let left = self.view.used.saturating_sub(self.visited.get());
            self.snap.cx.set_progress(self.is_check.then(|| Job::Check.with(left, self.view.used)));
            self.snap.give_way().await;
        }
    }

    /// Visits the nodes that are at one level and index in any map, and all that is below them.
    async fn walk(&self, level: u32, first: u64, mut nodes: Vec<Held>) -> anyhow::Result<()> {
        let mut leads_to_roots = false;
        if first == 0 {
            let mut roots = self.roots.borrow_mut();
            nodes.extend(roots.extract_if(.., |(at, _)| *at == level).map(|(_, root)| root));
            leads_to_roots = !roots.is_empty();
            merge(&mut nodes);
        }
        if !(self.is_check || leads_to_roots || nodes.iter().any(|node| node.alone)) {
            return Ok(());
        }
        // Maps that lead to the same nodes over and over would otherwise take for ever.
        self.nodes.update(|count| count + nodes.len() as u64);
        ensure!(
            self.nodes.get() <= self.snap.layout().clusters.min(2 * self.view.used + FANOUT),
            "it is damaged: its maps have more nodes than it has clusters in use"
        );
        nodes.retain(|it| self.note(it, self.snap.layout().cluster_at(Pointer(it.word)), first));

        let width = (MAX_ENTRIES / nodes.len().max(1)).min(WORDS);
        for start in (0..WORDS).step_by(width) {
            let columns = start..(start + width).min(WORDS);
            let mut band = Vec::with_capacity(nodes.len() * columns.len());
            for batch in nodes.chunks(READS) {
                let read = join_all(batch.iter().map(|node| self.read(Pointer(node.word)))).await;
                for (node, words) in batch.iter().zip(read) {
                    match words? {
                        Some(words) => {
                            band.extend(words[columns.clone()].iter().map(|it| it.get()))
                        }
                        None => {
                            band.resize(band.len() + columns.len(), 0);
                            if start == 0 {
                                let at = Pointer(node.word).address() * BLOCK_BYTES;
                                let what = format_args!("the node at byte {at} of the pool is bad");
                                self.complain_of(node, first, what);
                            }
                        }
                    }
                }
                self.spend(batch.len() * columns.len()).await;
            }
            let first = first + start as u64 * FANOUT.pow(level);
            self.walk_band(level, first, &nodes, &band, columns.len()).await?;
        }
        Ok(())
    }

    /// `band` has `width` entries of each node, the first of which is for the index `first`.
    async fn walk_band(
        &self,
        level: u32,
        first: u64,
        nodes: &[Held],
        band: &[u64],
        width: usize,
    ) -> anyhow::Result<()> {
        let (span, mut below) = (FANOUT.pow(level), Vec::new());
        let (mut walks, mut reads) = (Vec::new(), 0);
        for column in 0..width {
            let index = first + column as u64 * span;
            let refers = |node: &Held| match node.volume {
                Some(volume) => self.view.volumes[volume as usize].reclaimed < index + span,
                None => level > 0,
            };
            let entries =
                nodes.iter().enumerate().map(|(row, it)| (it, band[row * width + column]));
            let entries = entries.filter(|(node, word)| *word != 0 && refers(node));
            below.clear();
            below.extend(entries.map(|(node, word)| Held { word, references: 1, ..*node }));
            merge(&mut below);
            if level == 0 {
                below.iter().for_each(|held| _ = self.note(held, held.word, index));
            } else if index == 0 || !below.is_empty() {
                reads += below.len();
                walks.push(self.walk(level - 1, index, std::mem::take(&mut below)));
            }
            // Only leaves are walked side by side, which bounds what is in memory.
            if !walks.is_empty() && (level > 1 || reads >= READS || column + 1 == width) {
                let walked = Box::pin(join_all(std::mem::take(&mut walks))).await;
                walked.into_iter().collect::<anyhow::Result<()>>()?;
                reads = 0;
            }
            self.spend(nodes.len()).await;
        }
        Ok(())
    }
}

//! Copy-on-write radix trees: each volume's map, and the directory.
//!
//! A node or cluster counts one reference for each node or volume that points at it. So a
//! snapshot is one more reference to a root, and sharing sinks a level each time that a shared
//! node is copied.

use vblk_function::store::BLOCK_BYTES;
use zerocopy::FromZeros;

use super::cache::Words;
use super::space::{Purpose, digit};
use super::{Metadata, Snag};
use crate::format::{FANOUT, MAX_DEPTH, NODE_MAGIC, Pointer};

#[derive(Clone, Copy)]
pub struct Tree {
    pub root: Pointer,
    pub depth: u32,
}

/// The deepest node on the way to an index.
pub(super) struct Found<'a> {
    /// `None` if the whole tree is empty.
    pub words: Option<&'a Words>,
    /// 0 for a leaf. In a higher node, the word on the way is zero.
    pub level: u32,
}

impl Metadata {
    /// Walks towards `index`, showing `visit` each node on the way.
    pub(super) fn descend(
        &self,
        tree: Tree,
        index: u64,
        mut visit: impl FnMut(Pointer) -> Result<(), Snag>,
    ) -> Result<Found<'_>, Snag> {
        let (mut found, mut node) = (Found { words: None, level: tree.depth }, tree.root);
        while found.level > 0 && !node.is_null() {
            visit(node)?;
            let words = self.cache.get(node, NODE_MAGIC)?;
            found = Found { words: Some(words), level: found.level - 1 };
            node = Pointer(words[digit(index, found.level)].get());
        }
        Ok(found)
    }

    pub(super) fn is_shared(&self, node: Pointer) -> Result<bool, Snag> {
        Ok(self.references(self.layout.cluster_at(node))? > 1)
    }

    fn new_node(&mut self, words: Words) -> Result<Pointer, Snag> {
        let cluster = self.find_free(Purpose::Node)?;
        self.add(cluster, 1)?;
        self.hide_from_view(cluster);
        let node = Pointer::new(self.stamp(), self.layout.offset(cluster) / BLOCK_BYTES);
        self.cache.create(node, NODE_MAGIC, self.generation + 1, words);
        Ok(node)
    }

    /// What a node refers to. Their counts are then in the cache.
    pub fn clusters_below(&self, node: Pointer, level: u32) -> Result<Vec<u64>, Snag> {
        let words = self.cache.get(node, NODE_MAGIC)?.iter().map(|word| word.get());
        let cluster = |word| if level == 0 { word } else { self.layout.cluster_at(Pointer(word)) };
        let below: Vec<_> = words.filter(|word| *word != 0).map(cluster).collect();
        self.check_references(&below)?;
        Ok(below)
    }

    /// A node that may be changed, to take the place of `node`, which may be null.
    fn own(&mut self, node: Pointer, level: u32) -> Result<Pointer, Snag> {
        if node.is_null() {
            return self.new_node(Words::new_zeroed());
        }
        let shared = self.is_shared(node)?;
        if !shared && self.cache.is_dirty(node) {
            return Ok(node);
        }
        let words = *self.cache.get(node, NODE_MAGIC)?;
        let below = if shared { self.clusters_below(node, level)? } else { Vec::new() };
        // The last step that can miss.
        let copy = self.new_node(words)?;
        self.add_all(&below, 1)?;
        self.release_node(node)?;
        if !shared {
            self.cache.forget(node);
        }
        Ok(copy)
    }

    /// Makes the path to `index` changeable, and returns its leaf. `tree` is valid afterwards
    /// even on an error, and must be stored back.
    pub(super) fn own_path(&mut self, tree: &mut Tree, index: u64) -> Result<Pointer, Snag> {
        tree.root = self.own(tree.root, tree.depth - 1)?;
        (1..tree.depth).rev().try_fold(tree.root, |node, level| {
            let child = Pointer(self.cache.edit(node)[digit(index, level)].get());
            let child = self.own(child, level - 1)?;
            self.cache.edit(node)[digit(index, level)].set(child.0);
            Ok(child)
        })
    }

    /// Deepens a tree until it has room for `entries`. The same holds for `tree` as above.
    pub(super) fn deepen(&mut self, tree: &mut Tree, entries: u64) -> Result<(), Snag> {
        while FANOUT.pow(tree.depth) < entries && tree.depth < MAX_DEPTH {
            if !tree.root.is_null() {
                let mut words = Words::new_zeroed();
                words[0].set(tree.root.0);
                tree.root = self.new_node(words)?;
            }
            tree.depth += 1;
        }
        Ok(())
    }
}

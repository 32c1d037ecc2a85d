//! Finds where two maps differ, without looking into what they share.

use std::ops::Range;

use zerocopy::FromZeros;

use super::cache::Words;
use super::space::digit;
use super::{Metadata, Snag};
use crate::format::{FANOUT, NODE_MAGIC, Pointer};

impl Metadata {
    /// A map counts as having nodes above its root, which lead to nothing else.
    fn words_at(&self, node: Pointer, level: u32, depth: u32) -> Result<Words, Snag> {
        if level < depth && !node.is_null() {
            return self.cache.get(node, NODE_MAGIC).copied();
        }
        let mut words = Words::new_zeroed();
        words[0].set(node.0);
        Ok(words)
    }

    /// Shows `differs` the clusters that differ in at most one leaf, from `index` on. Returns the
    /// index to go on from, which is higher.
    pub fn compare(
        &self,
        volumes: [usize; 2],
        mut index: u64,
        mut differs: impl FnMut(Range<u64>),
    ) -> Result<u64, Snag> {
        let trees = volumes.map(|number| self.volumes[number].tree());
        let (mut nodes, mut level) = (trees.map(|it| it.root), trees[0].depth.max(trees[1].depth));
        loop {
            let span = FANOUT.pow(level);
            let (first, end) = (index - index % span, index - index % span + span);
            if nodes[0] == nodes[1] {
                return Ok(end);
            }
            level -= 1;
            let one = self.words_at(nodes[0], level, trees[0].depth)?;
            let other = self.words_at(nodes[1], level, trees[1].depth)?;
            let mut columns = (digit(index, level)..one.len()).filter(|at| one[*at] != other[*at]);
            if level == 0 {
                columns.for_each(|at| differs(first + at as u64..first + at as u64 + 1));
                return Ok(end);
            }
            let Some(column) = columns.next() else { return Ok(end) };
            index = index.max(first + column as u64 * FANOUT.pow(level));
            nodes = [one[column], other[column]].map(|word| Pointer(word.get()));
        }
    }
}

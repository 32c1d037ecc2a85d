//! Gives up what a deleted volume refers to, a step at a time and from left to right.
//!
//! Its map is never changed. `Volume::reclaimed` says how far the references have been dropped,
//! so a node is looked at only on the way to that index.

use zerocopy::FromZeros;

use super::space::digit;
use super::{Metadata, Need, Snag};
use crate::format::{FANOUT, HAS_DELETED, NODE_MAGIC, Pointer, Volume};

/// What lies under damaged metadata stays in use for good.
fn unless_damaged<T>(result: Result<T, Snag>) -> Result<Option<T>, Snag> {
    match result {
        Err(Snag::Damaged) => Ok(None),
        other => other.map(Some),
    }
}

impl Metadata {
    /// Marks a volume as deleted. The log has no record for this: a checkpoint must follow, and
    /// nothing of the volume is given up before that.
    pub fn delete(&mut self, number: usize) -> Result<(), Snag> {
        self.check_room(Need::Release)?;
        self.touch(number)?;
        self.volumes.edit(number, |volume| volume.kind = Volume::DELETED.into());
        self.features |= HAS_DELETED;
        Ok(())
    }

    /// Makes a reclaimed volume's place vacant. A checkpoint must follow before it is used: a
    /// replay that meets other damage may not get as far.
    pub fn retire(&mut self, number: usize) -> Result<(), Snag> {
        self.check_room(Need::Release)?;
        self.touch(number)?;
        self.volumes.set(number, Volume { depth: 1.into(), ..Volume::new_zeroed() });
        Ok(())
    }

    pub fn is_reclaimed(&self, number: usize) -> bool {
        self.volumes[number].kind != Volume::DELETED || self.volumes[number].root == 0
    }

    /// Drops one leaf, or one reference to a shared subtree.
    pub(super) fn reclaim(&mut self, number: usize) -> Result<(), Snag> {
        if self.is_reclaimed(number) {
            return Ok(());
        }
        self.touch(number)?;
        let (tree, index) = (self.volumes[number].tree(), self.volumes[number].reclaimed.get());
        // Each node on the way, with the index at which it ends.
        let (mut path, mut data) = (Vec::new(), Vec::new());
        let (mut node, mut next) = (tree.root, 0);
        for level in (0..tree.depth).rev() {
            let span = FANOUT.pow(level);
            next = (index + 1).next_multiple_of(span * FANOUT);
            path.push((node, next));
            let words = match unless_damaged(self.is_shared(node))? {
                Some(false) => unless_damaged(self.cache.get(node, NODE_MAGIC))?,
                _ => None,
            };
            let Some(words) = words else { break };
            let mut used = words[digit(index, level)..].iter().map(|word| word.get());
            if level == 0 {
                data.extend(used.filter(|word| *word != 0));
                break;
            }
            node = Pointer(words[digit(index, level)].get());
            if node.is_null() {
                let gap = used.position(|word| word != 0);
                next = gap.map_or(next, |gap| index - index % span + gap as u64 * span);
                break;
            }
        }
        path.retain(|(_, end)| *end == next);
        let mut nodes = Vec::new();
        for (node, _) in path {
            let count = self.references(self.layout.cluster_at(node));
            nodes.extend(unless_damaged(count)?.map(|_| node));
        }
        let is_sound = unless_damaged(self.check_references(&data))?.is_some();
        // Nothing can miss from here on.
        for node in nodes {
            unless_damaged(self.release_node(node))?;
        }
        if is_sound {
            unless_damaged(self.add_all(&data, -1))?;
        }
        self.volumes.edit(number, |volume| {
            volume.reclaimed = next.into();
            if next == FANOUT.pow(tree.depth) {
                volume.root = 0.into();
                volume.reclaimed = 0.into();
            }
        });
        Ok(())
    }
}

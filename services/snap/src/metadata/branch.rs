//! Gives a snapshot's map to a writable volume: a new one, or the one that it was taken of.
//!
//! The log has no record for either: a checkpoint must follow. All that can miss comes first, and
//! changes nothing that a volume reads as.

use zerocopy::FromZeros;

use super::{Metadata, Need, Snag};
use crate::format::{FANOUT, HAS_CLONES, HAS_DELETED, Name, VOLUMES_PER_LEAF, Volume};

/// How many more nodes than one change a rollback can take, for its further directory entries.
const FURTHER_NODES: u64 = 4;

impl Metadata {
    fn share_root(&mut self, number: usize) -> Result<(), Snag> {
        let root = self.volumes[number].tree().root;
        if root.is_null() {
            return Ok(());
        }
        let cluster = self.layout.cluster_at(root);
        self.references(cluster)?;
        self.add(cluster, 1)
    }

    pub fn clone_snapshot(&mut self, snapshot: usize, name: Name) -> Result<(), Snag> {
        self.check_room(Need::Change)?;
        let number = self.vacancies().next().ok_or(Snag::NoSpace)?;
        self.touch(number)?;
        self.share_root(snapshot)?;
        let Volume { size, root, depth, mapped, .. } = self.volumes[snapshot];
        let kind = Volume::WRITABLE.into();
        self.place(
            number,
            Volume { name, kind, size, root, depth, mapped, ..Volume::new_zeroed() },
        );
        self.features |= HAS_CLONES;
        Ok(())
    }

    /// The volume's present map goes to a deleted entry, and is freed as any other of those.
    pub fn roll_back(&mut self, snapshot: usize) -> Result<(), Snag> {
        let number = self.volumes[snapshot].origin.get() as usize;
        let present = self.volumes[number];
        let spare = self.vacancies().next().ok_or(Snag::NoSpace)?;
        let is_shallow = self.volumes[snapshot].depth < present.depth;
        if is_shallow || (spare == self.volumes.len() && spare.is_multiple_of(VOLUMES_PER_LEAF)) {
            self.check_room_beside(Need::Change, FURTHER_NODES)?;
        } else {
            self.check_room(Need::Release)?;
        }
        if is_shallow {
            let entries = FANOUT.pow(present.tree().depth);
            self.change_map(snapshot, |this, tree| this.deepen(tree, entries))?;
        }
        self.touch(number)?;
        self.touch(spare)?;
        self.share_root(snapshot)?;
        let Volume { root, depth, mapped, .. } = self.volumes[snapshot];
        self.volumes[number] = Volume { root, depth, mapped, ..present };
        self.place(spare, Volume { kind: Volume::DELETED.into(), ..present });
        self.features |= HAS_DELETED;
        Ok(())
    }
}

//! Gives a snapshot's map to a writable volume: a new one, or the one that it was taken of.
//!
//! The log has no record for either: a checkpoint must follow. All that can miss comes first, and
//! changes nothing that a volume reads as.

use zerocopy::FromZeros;

use super::space::Purpose;
use super::{Metadata, Need, Snag};
use crate::format::{FANOUT, HAS_CLONES, HAS_DELETED, Name, Record, VOLUMES_PER_LEAF, Volume};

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
        let number = self.volumes.vacancies().next().ok_or(Snag::NoSpace)?;
        self.touch(number)?;
        self.share_root(snapshot)?;
        let Volume { size, root, depth, mapped, .. } = self.volumes[snapshot];
        let kind = Volume::WRITABLE.into();
        self.volumes
            .set(number, Volume { name, kind, size, root, depth, mapped, ..Volume::new_zeroed() });
        self.features |= HAS_CLONES;
        Ok(())
    }

    /// The volume's present map goes to a deleted entry, and is freed as any other of those.
    pub fn roll_back(&mut self, snapshot: usize) -> Result<(), Snag> {
        let number = self.volumes[snapshot].origin.get() as usize;
        let present = self.volumes[number];
        let spare = self.volumes.vacancies().next().ok_or(Snag::NoSpace)?;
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
        self.volumes.set(number, Volume { root, depth, mapped, ..present });
        self.volumes.set(spare, Volume { kind: Volume::DELETED.into(), ..present });
        self.features |= HAS_DELETED;
        Ok(())
    }
}

/// The steps of a staged map. They leave a full pool what it needs to give space back.
impl Metadata {
    /// Puts a copy of a snapshot's map in the vacant place `staged`.
    pub fn stage(&mut self, snapshot: usize, staged: usize) -> Result<(), Snag> {
        self.check_room_beside(Need::Release, FURTHER_NODES)?;
        self.touch(staged)?;
        self.share_root(snapshot)?;
        let Volume { size, root, depth, mapped, .. } = self.volumes[snapshot];
        let kind = Volume::STAGED.into();
        self.volumes
            .set(staged, Volume { kind, size, root, depth, mapped, ..Volume::new_zeroed() });
        self.features |= HAS_DELETED;
        Ok(())
    }

    /// Makes the staged map as deep as that of a volume, which may have grown.
    pub fn deepen_staged(&mut self, staged: usize, volume: usize) -> Result<(), Snag> {
        let [depth, wanted] = [staged, volume].map(|it| self.volumes[it].tree().depth);
        self.check_room_beside(Need::Release, wanted.saturating_sub(depth).into())?;
        self.change_map(staged, |this, tree| this.deepen(tree, FANOUT.pow(wanted)))
    }

    /// Sets a cluster aside, as [`Self::reserve`] does, but from the room that guests leave.
    pub fn reserve_for_staged(&mut self) -> Result<u64, Snag> {
        self.check_room_beside(Need::Release, 1)?;
        let cluster = self.find_free(Purpose::Data)?;
        self.hold(cluster);
        Ok(cluster)
    }

    /// `cluster` is one that is set aside, one that another map has, or zero for a hole.
    pub fn map_staged(&mut self, staged: usize, index: u64, cluster: u64) -> Result<(), Snag> {
        let tree = self.volumes[staged].tree();
        let (mut copies, mut is_own) = (tree.depth, true);
        self.descend(tree, index, |node| {
            is_own = is_own && !self.is_shared(node)? && self.cache.is_dirty(node);
            copies -= u32::from(is_own);
            Ok(())
        })?;
        self.check_room_beside(Need::Release, copies.into())?;
        if cluster != 0 {
            self.count(cluster)?;
        }
        let number = staged.try_into().expect("at most MAX_VOLUMES");
        self.replace(&Record::new(Record::MAP, number, index, cluster), 1, cluster)
    }

    /// Ends a clone.
    pub fn name_staged(&mut self, staged: usize, name: Name) -> Result<(), Snag> {
        self.touch_staged(staged)?;
        let kind = Volume::WRITABLE.into();
        self.volumes.set(staged, Volume { name, kind, ..self.volumes[staged] });
        self.features |= HAS_CLONES;
        Ok(())
    }

    /// Ends a rollback. The volume's present map takes the staged one's place, as deleted.
    pub fn swap_staged(&mut self, staged: usize, volume: usize) -> Result<(), Snag> {
        self.touch_staged(staged)?;
        self.touch(volume)?;
        let (present, Volume { root, depth, mapped, .. }) =
            (self.volumes[volume], self.volumes[staged]);
        self.volumes.set(volume, Volume { root, depth, mapped, ..present });
        self.volumes.set(staged, Volume { kind: Volume::DELETED.into(), ..present });
        Ok(())
    }

    /// Lets a staged map be freed, if there still is one. The disk has it as deleted already.
    pub fn abandon_staged(&mut self, staged: usize) {
        if self.volumes.get(staged).is_some_and(|it| it.kind == Volume::STAGED) {
            self.volumes.edit(staged, |entry| entry.kind = Volume::DELETED.into());
        }
    }

    /// The nodes of the directory that this moves are free again after the checkpoint.
    fn touch_staged(&mut self, staged: usize) -> Result<(), Snag> {
        self.check_room(Need::Release)?;
        self.touch(staged)
    }
}

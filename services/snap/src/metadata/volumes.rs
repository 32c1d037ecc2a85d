//! The directory of volumes, and the changes that the log records.

use std::collections::BTreeSet;
use std::ops::Range;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::space::digit;
use super::{Metadata, Need, Snag, Tree};
use crate::format::{
    FANOUT, HAS_CLONES, MAX_DEPTH, MAX_VOLUME_SIZE, MAX_VOLUMES, Name, Pointer, Record,
    VOLUMES_PER_LEAF, Volume,
};

/// Clusters of a volume that are all unmapped, or that lie end to end in the pool.
#[derive(Clone, Debug)]
pub struct Run {
    pub indices: Range<u64>,
    /// Where the first of them is.
    pub cluster: Option<u64>,
    /// It was asked for, and no other volume or snapshot has any of them.
    pub exclusive: bool,
}

fn directory_index(volume: usize) -> u64 {
    (volume / VOLUMES_PER_LEAF) as u64 * FANOUT
}

impl Volume {
    /// A map that a rollback or a clone is building. This kind is only in memory, where it keeps
    /// the map from being freed. It is stored as [`Self::DELETED`].
    pub const STAGED: u32 = 4;

    pub fn tree(&self) -> Tree {
        Tree {
            root: Pointer(self.root.get()),
            depth: self.depth.get().try_into().unwrap_or(MAX_DEPTH),
        }
    }
}

impl Metadata {
    /// Misses unless the leaf of the directory that has this entry is in the cache.
    pub fn look_at_entry(&self, number: usize) -> Result<(), Snag> {
        self.descend(self.directory, directory_index(number), |_| Ok(())).map(drop)
    }

    /// Reads the directory, going on from where a miss stopped it.
    pub fn read_volumes(&mut self, count: usize) -> Result<(), Snag> {
        while self.volumes.len() < count {
            let found =
                self.descend(self.directory, directory_index(self.volumes.len()), |_| Ok(()))?;
            let leaf = found.words.filter(|_| found.level == 0).ok_or(Snag::Damaged)?;
            let entries = <[Volume; VOLUMES_PER_LEAF]>::read_from_bytes(leaf.as_bytes())
                .map_err(|_| Snag::Damaged)?;
            for volume in entries.into_iter().take(count - self.volumes.len()) {
                let sane = (1..=MAX_DEPTH.into()).contains(&volume.depth.get())
                    && volume.size <= MAX_VOLUME_SIZE
                    && self.clusters_of(&volume) <= FANOUT.pow(volume.tree().depth)
                    && volume.reclaimed < FANOUT.pow(volume.tree().depth)
                    && volume.kind <= Volume::DELETED
                    && (volume.origin.get() as usize) < count;
                self.volumes.set(self.volumes.len(), sane.then_some(volume).ok_or(Snag::Damaged)?);
            }
        }
        Ok(())
    }

    pub(super) fn store_volumes(&mut self) {
        for number in std::mem::take(&mut self.changed_volumes) {
            let mut leaf = Pointer::default();
            let found = self.descend(self.directory, directory_index(number), |node| {
                leaf = node;
                Ok(())
            });
            found.expect("its path is dirty");
            if let Some(mut volume) = self.volumes.get(number).copied() {
                if volume.kind == Volume::STAGED {
                    volume.kind = Volume::DELETED.into();
                }
                let at = number % VOLUMES_PER_LEAF * size_of::<Volume>();
                self.cache.edit(leaf).as_mut_bytes()[at..][..size_of::<Volume>()]
                    .copy_from_slice(volume.as_bytes());
            }
        }
    }

    /// Precedes any change to a volume's entry, so that a checkpoint never has to allocate.
    pub(super) fn touch(&mut self, number: usize) -> Result<(), Snag> {
        if !self.changed_volumes.contains(&number) {
            let (mut tree, index) = (self.directory, directory_index(number));
            let result = self
                .deepen(&mut tree, index + FANOUT)
                .and_then(|()| self.own_path(&mut tree, index));
            self.directory = tree;
            result?;
            self.changed_volumes.insert(number);
        }
        Ok(())
    }

    pub(super) fn change_map<T>(
        &mut self,
        number: usize,
        change: impl FnOnce(&mut Self, &mut Tree) -> Result<T, Snag>,
    ) -> Result<T, Snag> {
        self.touch(number)?;
        let mut tree = self.volumes[number].tree();
        let result = change(self, &mut tree);
        self.volumes.edit(number, |volume| {
            volume.root = tree.root.0.into();
            volume.depth = u64::from(tree.depth).into();
        });
        result
    }

    fn clusters_of(&self, volume: &Volume) -> u64 {
        volume.size.get().div_ceil(self.layout.cluster_size)
    }

    /// Makes a volume, or grows it. The log has no record for this: a checkpoint must follow.
    pub fn provide(&mut self, name: Name, size: u64) -> Result<(), Snag> {
        self.check_room(Need::Change)?;
        let old = self.volumes.find(&name.text());
        let number = old.or(self.volumes.vacancies().next()).filter(|_| size <= MAX_VOLUME_SIZE);
        let number = number.ok_or(Snag::NoSpace)?;
        self.touch(number)?;
        if old.is_none() {
            // Its map is empty, so deepening that cannot fail and leave it without a size.
            let (kind, depth) = (Volume::WRITABLE.into(), 1.into());
            self.volumes.set(number, Volume { name, kind, depth, ..Volume::new_zeroed() });
        }
        self.change_map(number, |this, tree| {
            this.deepen(tree, size.div_ceil(this.layout.cluster_size))
        })?;
        self.volumes.edit(number, |volume| volume.size = size.into());
        Ok(())
    }

    /// The log has no record for this: a checkpoint must follow.
    pub fn set_luks_header(&mut self, number: usize, mark: u64) -> Result<(), Snag> {
        self.check_room(Need::Release)?;
        self.touch(number)?;
        self.volumes.edit(number, |volume| volume.luks_header = mark.into());
        Ok(())
    }

    /// The longest run around `index` that one node describes.
    ///
    /// A count of one does not prove a cluster exclusive if a clone has just left it: a power cut
    /// could bring that back, to find this volume's data. What is deleted never comes back.
    pub fn run(&self, volume: usize, index: u64, to_write: bool) -> Result<Run, Snag> {
        let (volume, mut exclusive) = (&self.volumes[volume], to_write);
        let found = self.descend(volume.tree(), index, |node| {
            exclusive = exclusive && !self.is_shared(node)?;
            Ok(())
        })?;
        let end = self.clusters_of(volume);
        let Some(words) = found.words else {
            return Ok(Run { indices: 0..end, cluster: None, exclusive: false });
        };
        let here = digit(index, found.level);
        let cluster = words[here].get();
        if cluster != 0 && !self.layout.is_usable(cluster) {
            return Err(Snag::Damaged);
        }
        exclusive = exclusive
            && cluster != 0
            && self.references(cluster)? == 1
            && !self.left.contains(&cluster);
        let counts = if exclusive { self.group(cluster)? } else { None };
        // A run of clusters ends with its group, as the next one starts with the space map.
        let continues = |&other: &usize| match words[other].get() {
            word if cluster == 0 => word == 0,
            word => {
                word.wrapping_add(here as u64) == cluster + other as u64
                    && self.layout.is_usable(word)
                    && counts.is_none_or(|counts| {
                        counts[digit(word, 0)] == 1 && !self.left.contains(&word)
                    })
            }
        };
        let before = (0..here).rev().take_while(continues).count() as u64;
        let from_here = (here..words.len()).take_while(continues).count() as u64;
        let span = FANOUT.pow(found.level);
        let start = index - index % span;
        let indices = start - before * span..end.min(start + from_here * span);
        Ok(Run { indices, cluster: (cluster != 0).then(|| cluster - before), exclusive })
    }

    /// Makes all of these changes or none. More than one must all be snapshots.
    pub fn apply(&mut self, records: &[Record], replaying: bool) -> Result<(), Snag> {
        if let [record] = records
            && record.kind == Record::RECLAIM
        {
            let number = Some(record.volume.get() as usize).filter(|it| *it < self.volumes.len());
            self.check_room(if replaying { Need::Replay } else { Need::Release })?;
            return self.reclaim(number.ok_or(Snag::Damaged)?);
        }
        let mut need = Need::Change;
        for record in records {
            let volume = self
                .volumes
                .get(record.volume.get() as usize)
                .filter(|it| it.kind == Volume::WRITABLE);
            let volume = volume.ok_or(Snag::Damaged)?;
            if record.kind != Record::SNAPSHOT && record.index >= self.clusters_of(volume) {
                return Err(Snag::Damaged);
            }
            if record.kind == Record::UNMAP {
                need = Need::Release;
                self.descend(volume.tree(), record.index.get(), |node| {
                    need = if self.is_shared(node)? { Need::Change } else { need };
                    Ok(())
                })?;
            }
        }
        // Snapshots in further leaves of the directory take up to two nodes for each.
        let leaves: BTreeSet<_> =
            records.iter().skip(1).map(|it| it.index.get() / VOLUMES_PER_LEAF as u64).collect();
        self.check_room_beside(
            if replaying { Need::Replay } else { need },
            2 * leaves.len() as u64,
        )?;
        match records {
            [record] if record.kind == Record::MAP => {
                let cluster = record.value.get();
                if self.count(cluster)? != 0 {
                    return Err(Snag::Damaged);
                }
                self.replace(record, 1, cluster)
            }
            [record] if record.kind == Record::UNMAP => self.replace(record, record.value.get(), 0),
            _ => self.snapshot(records),
        }
    }

    /// Sets `count` entries of one leaf to `cluster`, and releases what they held.
    pub(super) fn replace(
        &mut self,
        record: &Record,
        count: u64,
        cluster: u64,
    ) -> Result<(), Snag> {
        let (number, index) = (record.volume.get() as usize, record.index.get());
        let leaf = self.change_map(number, |this, tree| this.own_path(tree, index))?;
        let first = digit(index, 0);
        let count = usize::try_from(count).map_err(|_| Snag::Damaged)?;
        let old: Vec<_> = self.cache.edit(leaf)[first..]
            .get(..count)
            .ok_or(Snag::Damaged)?
            .iter()
            .map(|word| word.get())
            .filter(|it| *it != 0)
            .collect();
        self.check_references(&old)?;
        // Nothing can miss from here on.
        self.cache.edit(leaf)[first..][..count].fill(cluster.into());
        self.volumes.edit(number, |volume| {
            let with_new = volume.mapped.get().saturating_add((cluster != 0).into());
            volume.mapped = with_new.saturating_sub(old.len() as u64).into();
        });
        if cluster != 0 {
            self.add(cluster, 1)?;
        }
        if self.features & HAS_CLONES != 0 {
            self.left.extend(&old);
        }
        self.add_all(&old, -1)
    }

    fn snapshot(&mut self, records: &[Record]) -> Result<(), Snag> {
        let root_of = |this: &Self, record: &Record| {
            let root = this.volumes[record.volume.get() as usize].tree().root;
            (!root.is_null()).then(|| this.layout.cluster_at(root))
        };
        let (mut end, mut numbers) = (self.volumes.len(), Vec::new());
        for record in records {
            let number = usize::try_from(record.index.get()).unwrap_or(MAX_VOLUMES);
            let is_vacant =
                self.volumes.get(number).map_or(number == end, |it| it.kind == Volume::VACANT);
            if record.kind != Record::SNAPSHOT || !is_vacant || number >= MAX_VOLUMES {
                return Err(Snag::Damaged);
            }
            end = end.max(number + 1);
            numbers.push(number);
            self.touch(number)?;
            root_of(self, record).map(|root| self.references(root)).transpose()?;
        }
        let last = self.volumes.last_serial();
        for ((record, number), later) in records.iter().zip(numbers).zip(1..) {
            root_of(self, record).map(|root| self.add(root, 1)).transpose()?;
            self.volumes.set(
                number,
                Volume {
                    serial: last.saturating_add(later).into(),
                    name: record.name,
                    kind: Volume::SNAPSHOT.into(),
                    origin: record.volume,
                    created: record.value,
                    ..self.volumes[record.volume.get() as usize]
                },
            );
        }
        Ok(())
    }
}

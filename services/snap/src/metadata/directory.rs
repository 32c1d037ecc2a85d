//! The entries of the directory, with indices that keep every look-up from growing with their number.

use std::collections::BTreeSet;
use std::ops::Deref;

use zerocopy::FromZeros;

use crate::format::{MAX_VOLUMES, Name, Volume};

/// What an entry is found by. The order puts the snapshots of one volume side by side.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    kind: u32,
    origin: u32,
    name: Name,
    number: usize,
}

impl Key {
    fn of(number: usize, entry: &Volume) -> Self {
        match entry.kind.get() {
            kind @ (Volume::WRITABLE | Volume::SNAPSHOT) => {
                Self { kind, origin: entry.origin.get(), name: entry.name, number }
            }
            kind => Self { number, ..Self::first(kind, 0) },
        }
    }

    /// Precedes every key of this kind and origin.
    fn first(kind: u32, origin: u32) -> Self {
        Self { kind, origin, name: Name::new_zeroed(), number: 0 }
    }
}

/// Reads as a slice of the entries, by their numbers.
#[derive(Default)]
pub struct Directory {
    entries: Vec<Volume>,
    index: BTreeSet<Key>,
    last_serial: u64,
}

impl Deref for Directory {
    type Target = [Volume];

    fn deref(&self) -> &[Volume] {
        &self.entries
    }
}

impl Directory {
    /// Replaces an entry, or adds one after the last.
    pub(super) fn set(&mut self, number: usize, entry: Volume) {
        let key = Key::of(number, &entry);
        let old_key = self.entries.get(number).map(|old| Key::of(number, old));
        if old_key != Some(key) {
            old_key.inspect(|old_key| _ = self.index.remove(old_key));
            self.index.insert(key);
        }
        self.last_serial = self.last_serial.max(entry.serial.get());
        match self.entries.get_mut(number) {
            Some(old) => *old = entry,
            None => self.entries.push(entry),
        }
    }

    pub(super) fn edit(&mut self, number: usize, change: impl FnOnce(&mut Volume)) {
        let mut entry = self.entries[number];
        change(&mut entry);
        self.set(number, entry);
    }

    /// No entry has a higher [`Volume::serial`].
    pub(super) fn last_serial(&self) -> u64 {
        self.last_serial
    }

    /// The keys from `first` on that have its kind and origin.
    fn keys_from(&self, first: Key) -> impl Iterator<Item = &Key> {
        let keys = self.index.range(first..);
        keys.take_while(move |key| (key.kind, key.origin) == (first.kind, first.origin))
    }

    /// The number of `web` or `web@monday`.
    pub fn find(&self, full_name: &str) -> Option<usize> {
        let find = |kind: u32, origin: usize, name: &str| {
            let name = Name::new(name).ok()?;
            let first = Key { name, ..Key::first(kind, origin.try_into().ok()?) };
            self.keys_from(first).next().filter(|key| key.name == name).map(|key| key.number)
        };
        match full_name.split_once('@') {
            None => find(Volume::WRITABLE, 0, full_name),
            Some((volume, name)) => {
                find(Volume::SNAPSHOT, find(Volume::WRITABLE, 0, volume)?, name)
            }
        }
    }

    /// In the order of their names.
    pub fn snapshots_of(&self, volume: usize) -> impl Iterator<Item = &Volume> {
        let origin = volume.try_into().expect("at most MAX_VOLUMES");
        self.keys_from(Key::first(Volume::SNAPSHOT, origin)).map(|key| &self.entries[key.number])
    }

    /// The numbers of the entries that have been deleted and are not vacant yet.
    pub fn deleted(&self) -> impl Iterator<Item = usize> {
        self.keys_from(Key::first(Volume::DELETED, 0)).map(|key| key.number)
    }

    /// The numbers that new volumes can take, lowest first.
    pub fn vacancies(&self) -> impl Iterator<Item = usize> {
        let vacant = self.keys_from(Key::first(Volume::VACANT, 0)).map(|key| key.number);
        vacant.chain(self.entries.len()..MAX_VOLUMES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(kind: u32, origin: u32, name: &str) -> Volume {
        let name = Name::new(name).unwrap();
        Volume { kind: kind.into(), origin: origin.into(), name, ..Volume::new_zeroed() }
    }

    #[test]
    fn the_indices_follow_each_change_of_an_entry() {
        let mut directory = Directory::default();
        directory.set(0, entry(Volume::WRITABLE, 0, "web2"));
        directory.set(1, entry(Volume::WRITABLE, 0, "web"));
        directory.set(2, entry(Volume::SNAPSHOT, 1, "web"));
        let found = ["web", "web2", "we", "web@web", "web2@web"].map(|it| directory.find(it));
        assert_eq!(found, [Some(1), Some(0), None, Some(2), None]);
        assert_eq!([0, 1].map(|it| directory.snapshots_of(it).count()), [0, 1]);

        directory.edit(2, |snapshot| snapshot.kind = Volume::DELETED.into());
        assert_eq!(directory.find("web@web"), None);
        assert_eq!(Vec::from_iter(directory.deleted()), [2]);
        directory.set(0, Volume::new_zeroed());
        assert_eq!(directory.find("web2"), None);
        assert_eq!(Vec::from_iter(directory.vacancies().take(2)), [0, 3]);
    }
}

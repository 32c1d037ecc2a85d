//! Locks by name, so that a command waits only for those that concern the same disk or volume.
//!
//! A disk and its fragment go by `NAME`, a volume by `POOL/VOLUME`, and the main file by the empty
//! name. Whoever takes several in turn takes them in that order: the main file, disks, volumes.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, MutexGuard};

#[derive(Debug, Default)]
pub(super) struct Locks {
    held: Mutex<BTreeSet<String>>,
    released: Condvar,
}

/// Releases its names when it is dropped.
#[must_use]
pub(super) struct Locked<'a> {
    locks: &'a Locks,
    names: BTreeSet<String>,
}

impl Locks {
    fn held(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.held.lock().expect("nobody panics with it")
    }

    /// Waits until all of these names are free, and takes them in one step.
    pub fn take(&self, names: impl IntoIterator<Item = impl Into<String>>) -> Locked<'_> {
        let names: BTreeSet<_> = names.into_iter().map(Into::into).collect();
        let held = self.released.wait_while(self.held(), |held| !held.is_disjoint(&names));
        held.expect("nobody panics with it").extend(names.iter().cloned());
        Locked { locks: self, names }
    }

    /// Takes all of these names, unless one of them is held.
    pub fn try_take(&self, names: &BTreeSet<String>) -> Option<Locked<'_>> {
        let mut held = self.held();
        held.is_disjoint(names).then(|| {
            held.extend(names.iter().cloned());
            Locked { locks: self, names: names.clone() }
        })
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.locks.held().retain(|name| !self.names.contains(name));
        self.locks.released.notify_all();
    }
}

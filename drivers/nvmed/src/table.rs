//! A table that the main thread changes, and that the workers read for each command.
//!
//! Each worker has a copy of it, and takes the lock only when that is out of date.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

pub struct Table<T> {
    version: AtomicU64,
    entries: Mutex<Vec<Option<T>>>,
}

impl<T: Clone> Table<T> {
    pub fn new() -> Self {
        Self { version: AtomicU64::new(1), entries: Mutex::default() }
    }

    /// Returns the entry that was there.
    pub fn replace(&self, position: usize, entry: Option<T>) -> Option<T> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if entries.len() <= position {
            entries.resize(position + 1, None);
        }
        self.version.fetch_add(1, Ordering::Release);
        std::mem::replace(&mut entries[position], entry)
    }

    pub fn entries(&self) -> Vec<T> {
        let entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        entries.iter().flatten().cloned().collect()
    }

    pub fn view(&self) -> View<'_, T> {
        View { table: self, version: 0, entries: Vec::new() }
    }
}

/// One worker's copy.
pub struct View<'a, T> {
    table: &'a Table<T>,
    version: u64,
    entries: Vec<Option<T>>,
}

impl<T: Clone> View<'_, T> {
    #[inline]
    pub fn get(&mut self, position: usize) -> Option<&T> {
        let version = self.table.version.load(Ordering::Acquire);
        if std::mem::replace(&mut self.version, version) != version {
            let current = self.table.entries.lock().unwrap_or_else(PoisonError::into_inner);
            self.entries.clone_from(&current);
        }
        self.entries.get(position)?.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_sees_entries_that_are_added_and_withdrawn_later() {
        let table = Table::new();
        let mut view = table.view();
        assert_eq!(view.get(3), None);
        table.replace(3, Some('a'));
        assert_eq!(view.get(3), Some(&'a'));
        assert_eq!(table.replace(3, None), Some('a'));
        assert_eq!(view.get(3), None);
    }
}

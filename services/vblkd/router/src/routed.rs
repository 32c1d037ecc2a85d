//! The requests that a node has routed below, by lease or not, and that have not finished.
//!
//! Two things rest on this list. A revoke finishes when the requests that were on it before,
//! in its range, are gone. And writes to several legs wait for earlier ones that they overlap,
//! so that every leg sees them in the same order.

use vblk_ring::Extent;

use crate::request::Id;

struct Entry {
    id: Id,
    extent: Extent,
    writes: bool,
    ordered: bool,
    /// How many earlier entries it still waits for.
    blockers: usize,
    serial: u64,
}

struct Revoke {
    ticket: u32,
    extent: Extent,
    writes_only: bool,
    /// It covers the entries whose serial is lower.
    before: u64,
    left: usize,
}

impl Revoke {
    fn covers(&self, entry: &Entry) -> bool {
        entry.serial < self.before
            && (entry.writes || !self.writes_only)
            && entry.extent.overlaps(&self.extent)
    }
}

#[derive(Default)]
pub(crate) struct Routed {
    entries: Vec<Entry>,
    revokes: Vec<Revoke>,
    serial: u64,
    /// How many entries wait for another.
    blocked: usize,
    /// Entries that [`Self::remove`] has unblocked, for the caller to take.
    pub unblocked: Vec<Id>,
}

impl Routed {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns the entry's position, and whether it may go ahead now.
    pub fn add(&mut self, id: Id, extent: Extent, writes: bool, ordered: bool) -> (usize, bool) {
        let earlier = if ordered { &self.entries[..] } else { &[] };
        let blockers = earlier.iter().filter(|e| e.ordered && e.extent.overlaps(&extent)).count();
        self.blocked += usize::from(blockers > 0);
        self.entries.push(Entry { id, extent, writes, ordered, blockers, serial: self.serial });
        self.serial += 1;
        (self.entries.len() - 1, blockers == 0)
    }

    /// Returns the request whose entry has moved to `position`.
    pub fn remove(&mut self, position: usize) -> Option<Id> {
        let gone = self.entries.swap_remove(position);
        for revoke in &mut self.revokes {
            revoke.left -= usize::from(revoke.covers(&gone));
        }
        if gone.ordered && self.blocked > 0 {
            // Those that overlap it are all later, or it could not have gone ahead.
            for entry in
                self.entries.iter_mut().filter(|e| e.ordered && e.extent.overlaps(&gone.extent))
            {
                entry.blockers -= 1;
                if entry.blockers == 0 {
                    self.blocked -= 1;
                    self.unblocked.push(entry.id);
                }
            }
        }
        self.entries.get(position).map(|entry| entry.id)
    }

    pub fn revoke(&mut self, ticket: u32, extent: Extent, writes_only: bool) {
        let mut revoke = Revoke { ticket, extent, writes_only, before: self.serial, left: 0 };
        revoke.left = self.entries.iter().filter(|entry| revoke.covers(entry)).count();
        self.revokes.push(revoke);
    }

    /// Takes the ticket of a revoke that has finished.
    pub fn finished_revoke(&mut self) -> Option<u32> {
        let index = self.revokes.iter().position(|revoke| revoke.left == 0)?;
        Some(self.revokes.swap_remove(index).ticket)
    }

    pub fn forget_revokes(&mut self) {
        self.revokes.clear();
    }
}

//! Keeps the keeper and the supervisor told of who writes to each disk.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use vblk_front::{Key, Standing, Witness};
use vblk_protocol::Notice;
use vblk_protocol::keeper::ToKeeper;

use super::Worker;
use super::keeper::KeeperLink;

/// The disks whose writers may have changed since the last report.
pub type Changed = Rc<RefCell<Vec<usize>>>;

pub struct DiskWitness {
    pub disk: usize,
    pub keeper: Rc<KeeperLink>,
    pub changed: Changed,
}

impl Witness for DiskWitness {
    fn note_standing(&self, key: Key, standing: &Standing) {
        self.keeper.tell(&ToKeeper::Standing { key, standing: standing.clone() });
    }

    fn note_change(&self) {
        let mut changed = self.changed.borrow_mut();
        if changed.last() != Some(&self.disk) {
            changed.push(self.disk);
        }
    }
}

impl Worker {
    /// Comes before any client hears of a completion. So the supervisor knows of every writer that
    /// has had an answer, whenever the router dies.
    ///
    /// A change may let a claim at another of the disk's endpoints go ahead, so those are woken.
    /// Returns whether any of them was resting.
    #[inline]
    pub(super) fn report_writers(&mut self) -> io::Result<bool> {
        let mut woke = false;
        loop {
            let Some(node) = self.core.changed_writers.borrow_mut().pop() else { return Ok(woke) };
            woke |= self.fronts.wake_disk(node, self.now);
            if let Some(writer) = self.core.writers.get(&node).and_then(|it| it.take_change()) {
                self.link.send(&Notice::Writer { node, writer }, &[])?;
            }
        }
    }
}

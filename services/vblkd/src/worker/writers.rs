//! Keeps the supervisor told of who writes to each disk, and carries out its orders about them.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use vblk_front::{Client, News};

use super::Worker;
use vblk_protocol::Notice;

impl Worker {
    /// Comes before any client hears of a completion. So the supervisor knows of every writer that
    /// has had an answer, whenever the router dies.
    #[inline]
    pub(super) fn report_writers(&mut self) -> io::Result<()> {
        if self.core.a_writer_has_changed.take() {
            for (&node, writers) in &self.core.writers {
                if let Some(writer) = writers.take_change() {
                    self.link.send(&Notice::Writer { node, writer }, &[])?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn evict(
        &mut self,
        node: usize,
        client: Client,
        within: Option<Duration>,
        process: Option<OwnedFd>,
    ) {
        self.core.writers_of(node).evict(client, within, process);
        self.announce(Some(node), &News::Evicted);
    }

    /// The requests of a front end that has been closed outlive its tickets. The next writer waits
    /// for them all the same.
    pub(super) fn hold_back_writers(&mut self, disk: usize, front: u32) {
        if self.core.router.owes(front) {
            self.draining.push((front, self.core.writers_of(disk).hold_back()));
        }
    }

    #[inline]
    pub(super) fn release_the_drained(&mut self) {
        self.draining.retain(|(front, _)| self.core.router.owes(*front));
    }
}

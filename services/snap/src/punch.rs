//! Gives freed clusters back to what lies below, in the background.
//!
//! Nothing on disk says what is still to be punched, so a kill forgets it. That costs only space
//! below, until the cluster is next used.

use std::time::Duration;

use vblk_function::{Op, join_all};

use crate::Snap;

/// How long released clusters wait for a checkpoint that would have come anyway.
const PATIENCE: Duration = Duration::from_secs(2);
const WHEN_STOPPING: Duration = Duration::from_secs(10);
/// With this many clusters waiting to be punched, whatever frees many more waits too.
const MAX_BACKLOG: usize = 1 << 16;

impl Snap {
    pub(crate) async fn settle_releases(&self) {
        let is_due = || self.metadata.borrow().has_released_data() && self.check_writable().is_ok();
        loop {
            self.changed.until(is_due).await;
            let generation = self.metadata.borrow().generation;
            self.cx.sleep(PATIENCE).await;
            if self.metadata.borrow().generation == generation {
                // A failure has been reported, and has left the pool broken or starved.
                let _ = self.checkpoint().await;
            }
        }
    }

    pub(crate) async fn punch_freed(&self) {
        loop {
            self.changed.until(|| self.metadata.borrow().punchable() > 0).await;
            let runs = self.metadata.borrow_mut().hold_to_punch();
            self.punches.update(|count| count + 1);
            let discards = runs.iter().map(|run| {
                let len = (run.end - run.start) * self.layout().cluster_size;
                self.cx.request(Op::Discard, 0, self.layout().offset(run.start), len)
            });
            // One that fails leaves a free cluster as it was.
            join_all(discards).await;
            self.has_unflushed_holes.set(true);
            runs.into_iter().flatten().for_each(|it| self.metadata.borrow_mut().let_go(it));
            self.punches.update(|count| count + 1);
            self.changed.notify();
        }
    }

    pub(crate) fn is_punching(&self) -> bool {
        self.punches.get() % 2 == 1
    }

    pub(crate) async fn keep_pace_with_punching(&self) {
        self.changed.until(|| self.metadata.borrow().punchable() < MAX_BACKLOG).await;
    }

    pub(crate) async fn finish_punching(&self) {
        let is_done = || !self.is_punching() && self.metadata.borrow().punchable() == 0;
        let deadline = self.cx.now() + WHEN_STOPPING;
        self.changed.until(|| is_done() || self.cx.now() > deadline).await;
    }
}

//! What the pool leaves in the stack's record: that it is damaged, or that a flush has failed.
//!
//! After a failed flush the child may have lost its cache, as in a power cut. But the machine has not
//! been booted again, so the next process would believe the log's uncommitted blocks, and map
//! clusters whose data is gone. So the record is told which log is *suspect*. Of that log only the
//! committed blocks count.

use serde::{Deserialize, Serialize};
use serde_json::json;
use vblk_function::store::Uuid;
use vblk_function::{Context, Status};

use crate::Snap;

/// Stands for the generation of a log that could not even be read.
const WHICHEVER: u64 = u64::MAX;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub struct Notes {
    /// The generation of the header that the suspect log follows.
    pub suspect_log: Option<u64>,
    /// The pool's UUID, from when damage is found until a check finds none.
    pub damaged: Option<Uuid>,
}

impl Notes {
    fn remembered(cx: &Context) -> Self {
        Self::deserialize(&cx.remembered().notes).unwrap_or_default()
    }

    /// What the record has that applies to this pool at this generation.
    pub async fn at_start(cx: &Context, pool: Uuid, generation: u64) -> Self {
        let Self { suspect_log, damaged } = Self::remembered(cx);
        let is_suspect = [Some(WHICHEVER), Some(generation)].contains(&suspect_log);
        let notes = Self {
            suspect_log: is_suspect.then_some(generation),
            damaged: damaged.filter(|it| *it == pool),
        };
        // The logs that we are about to write are sound.
        if suspect_log == Some(WHICHEVER) {
            notes.store(cx).await;
        }
        notes
    }

    /// If that fails, a lost cluster reads as zeros, and still never as another's data.
    pub async fn store(self, cx: &Context) {
        cx.remember(json!(self)).await;
    }
}

/// For a process that cannot open, because its child has failed the flush that precedes that.
pub async fn suspect_unread_log(cx: &Context) {
    Notes { suspect_log: Some(WHICHEVER), ..Notes::remembered(cx) }.store(cx).await;
}

impl Snap {
    pub(crate) async fn flush_below(&self) -> Result<(), Status> {
        self.cx.flush(0).await.inspect_err(|status| self.note_flush(*status))
    }

    /// Takes the status of a flush of the child.
    pub(crate) fn note_flush(&self, status: Status) {
        // On the network, a cluster is durable before it is mapped.
        if status == Status::Io && !self.is_far.get() {
            let suspect_log = Some(self.metadata.borrow().generation);
            self.suspect_log.set(suspect_log);
            self.notes.update(|notes| Notes { suspect_log, ..notes });
            self.changed.notify();
        }
    }

    /// Returns whether that is news.
    pub(crate) fn note_damage(&self, is_damaged: bool) -> bool {
        let notes = Notes { damaged: is_damaged.then_some(self.uuid), ..self.notes.get() };
        let is_news = self.notes.replace(notes) != notes;
        self.changed.notify();
        self.report();
        is_news
    }

    /// A task of its own, so that no request waits for the record, which may be on the same device.
    pub(crate) async fn keep_notes(&self) {
        let mut stored = Notes::default();
        loop {
            self.changed.until(|| self.notes.get() != stored).await;
            stored = self.notes.get();
            stored.store(&self.cx).await;
        }
    }
}

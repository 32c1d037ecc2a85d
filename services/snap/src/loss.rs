//! What the pool does when a flush of its child fails.
//!
//! The child may have lost its cache, as in a power cut. But the machine has not been booted
//! again, so the next process would believe the log's uncommitted blocks, and map clusters whose
//! data is gone. So the stack's record is told which log is *suspect*. Of that log only the
//! committed blocks count.

use serde_json::json;
use vblk_function::{Context, Status};

use crate::Snap;

/// Stands for the generation of a log that could not even be read.
const WHICHEVER: u64 = u64::MAX;

async fn record(cx: &Context, generation: u64) {
    // If it cannot be stored, a lost cluster reads as zeros, and still never as another's data.
    cx.remember(json!({"suspect_log": generation})).await;
}

/// For a process that cannot open, because its child has failed the flush that precedes that.
pub async fn suspect_unread_log(cx: &Context) {
    record(cx, WHICHEVER).await;
}

/// Whether the log that follows the header of this generation is suspect.
pub async fn is_suspect(cx: &Context, generation: u64) -> bool {
    let noted = cx.remembered().notes["suspect_log"].as_u64();
    if noted == Some(WHICHEVER) {
        // The logs that we are about to write are sound.
        record(cx, generation).await;
    }
    noted == Some(WHICHEVER) || noted == Some(generation)
}

impl Snap {
    pub(crate) async fn flush_below(&self) -> Result<(), Status> {
        self.cx.flush(0).await.inspect_err(|status| self.note_flush(*status))
    }

    /// Takes the status of a flush of the child.
    pub(crate) fn note_flush(&self, status: Status) {
        // On the network, a cluster is durable before it is mapped.
        if status == Status::Io && !self.is_far {
            self.suspect_log.set(Some(self.metadata.borrow().generation));
            self.changed.notify();
        }
    }

    /// A task of its own, so that no request waits for the record, which may be on the same device.
    pub(crate) async fn record_suspect_logs(&self) {
        let mut recorded = None;
        loop {
            self.changed.until(|| self.suspect_log.get() != recorded).await;
            recorded = self.suspect_log.get();
            record(&self.cx, recorded.unwrap_or(WHICHEVER)).await;
        }
    }
}

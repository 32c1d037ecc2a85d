//! What a thin pool is told at its start.

use serde_json::{Value, json};
use vblk_config::Snap;

use super::Supervisor;

impl Supervisor {
    pub(super) fn pool_settings(&self, node: usize, snap: &Snap) -> Value {
        json!({
            "volumes": snap.volumes,
            "cluster_size": snap.cluster_size,
            "fail_when_full": snap.fail_when_full,
            "is_reloaded": self.reload.is_some(),
            "is_far": self.far_children(node) == [true],
        })
    }
}

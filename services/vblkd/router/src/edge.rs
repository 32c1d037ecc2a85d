//! The edges of the graph. Every request is checked against the edge that it crosses.

use serde::{Deserialize, Serialize};
use vblk_ring::{Op, Status};

/// The right to use an export.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Edge {
    pub node: usize,
    pub export: u16,
    pub size: u64,
    /// A power of two.
    pub block_size: u32,
    pub writable: bool,
}

impl Edge {
    /// The status of a request that stops at this edge, or `None` if it may cross.
    #[inline]
    pub(crate) fn stops(&self, op: Op, offset: u64, len: u64) -> Option<Status> {
        let aligned = (offset | len) & (u64::from(self.block_size) - 1) == 0;
        match op {
            Op::Flush => (!self.writable).then_some(Status::Ok),
            _ if op.writes() && !self.writable => Some(Status::ReadOnly),
            _ if !aligned || offset > self.size || len > self.size - offset => {
                Some(Status::Invalid)
            }
            _ => (len == 0).then_some(Status::Ok),
        }
    }
}

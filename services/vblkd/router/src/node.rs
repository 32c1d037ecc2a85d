//! What the router keeps for each node of the graph.

use std::collections::VecDeque;

use vblk_os::Slice;
use vblk_ring::{Extent, Legs, Op};

use crate::backend::File;
use crate::data::{Data, Lists};
use crate::driver::Driver;
use crate::flow::Request;
use crate::function::Peer;
use crate::lease::Leases;
use crate::meters::Sampler;
use crate::poison::Trial;
use crate::pool::{LARGEST_BUFFER, Pool};
use crate::routed::Routed;
use crate::steer::Steering;
use crate::watchdog::Watch;
use crate::{Edge, Id};

/// Keeps one call, or one system call on a file in memory, from taking very long.
const LARGEST_RANGE: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Failed,
    /// Its process is dead or still opening. Requests wait in `parked`.
    Paused,
    Serving,
}

#[derive(Default)]
pub(crate) struct Node {
    pub state: State,
    pub parked: VecDeque<Id>,
    pub file: Option<File>,
    pub peer: Option<Peer>,
    pub driver: Option<Driver>,
    /// Set for a disk.
    pub steering: Option<Steering>,
    /// `None` for a child that could not be opened.
    pub children: Vec<Option<Edge>>,
    /// Calls do not cross multiples of this, a power of two. Zero for no such rule.
    pub boundary: u64,
    pub leases: Leases,
    pub routed: Routed,
    pub pool: Pool,
    /// The buffers that go below: the lower pool of a function that changes data, or else the
    /// router's private copies.
    pub lower: Option<Slice>,
    /// Set only for a function that changes data.
    pub upper: Option<Slice>,
    /// Errors that the function has not dealt with. It holds no lease meanwhile, so that no
    /// later request overtakes them.
    pub errors: usize,
    pub own_in_flight: usize,
    /// A dead function's I/O is being waited for.
    pub fencing: bool,
    pub calls: u64,
    /// Other workers may have it too.
    pub is_shared: bool,
    pub sampler: Sampler,
    pub watch: Watch,
    pub trial: Trial,
    /// The exports whose requests keep crashing the function. They fail without a call.
    pub barred: Vec<u16>,
}

impl Node {
    /// Whether this request's data passes through the function's pools.
    pub fn transforms(&self, op: Op) -> bool {
        self.upper.is_some() && matches!(op, Op::Read | Op::Write | Op::Zero | Op::Unmap)
    }

    /// Whether the request's buffers can be used as they are, or need a copy in the node's pool.
    pub fn suits(&self, lists: &Lists, request: &Request) -> bool {
        match (&self.file, &self.driver) {
            (Some(file), _) => file.suits(lists, request),
            (_, Some(driver)) => driver.suits(lists, request),
            _ => true,
        }
    }

    /// How much of the start of `extent` can go as one request, and the lease that covers it.
    pub fn plan(&self, op: Op, extent: Extent, data: &Data, aligned: bool) -> (u64, Option<Legs>) {
        let copied = self.transforms(op)
            || !aligned
            || (op.has_data() && self.driver.is_some())
            || (op == Op::Write && data.volatile && self.children.len() > 1);
        let len = match op {
            Op::Flush => return (extent.len, None),
            _ if op.is_query() && self.steering.is_some() => return (extent.len, None),
            _ if copied => extent.len.min(LARGEST_BUFFER),
            _ if op.is_query() => extent.len,
            _ => extent.len.min(LARGEST_RANGE),
        };
        // A discard's meaning is the function's to decide. Giving space back may be, too.
        let leased = match op {
            Op::Discard => false,
            Op::Unmap if self.boundary != 0 => false,
            _ => !(op.writes() && self.upper.is_some()),
        };
        if leased && let Some((reach, legs)) = self.leases.find(op.writes(), extent) {
            return (len.min(reach), Some(legs));
        }
        if self.boundary == 0 {
            return (len, None);
        }
        let to_boundary = self.boundary - extent.offset % self.boundary;
        if matches!(op, Op::Discard | Op::Unmap)
            && to_boundary == self.boundary
            && len > to_boundary
            && self.steering.is_none()
        {
            return (len - len % self.boundary, None);
        }
        (len.min(to_boundary), None)
    }
}

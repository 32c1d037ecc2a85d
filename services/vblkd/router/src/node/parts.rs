//! The parts that several roles of a node have in common.

use std::collections::VecDeque;

use vblk_ring::{Extent, Legs, Op, Status};

use crate::buffers::{BufferPool, LARGEST_BUFFER};
use crate::checker::Check;
use crate::edge::Edge;
use crate::request::{Id, Request};
use crate::ring::Ring;
use crate::routed::Routed;

/// Keeps one call, or one system call on a file in memory, from taking very long.
const LARGEST_RANGE: u64 = 64 << 20;

/// What becomes of a request that arrives at a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Availability {
    Serving,
    /// It is parked, because the node's process is dead or still opening.
    #[default]
    Paused,
    Failed,
}

/// A function's or a driver's process. All but the ring outlives it, and passes to its successor.
#[derive(Default)]
pub(crate) struct Process {
    pub availability: Availability,
    /// `None` while no process is attached.
    pub ring: Option<Ring>,
    /// Requests that wait for a process, or for the end of a trial.
    pub parked: VecDeque<Id>,
    /// Calls do not cross multiples of this, a power of two. Zero for no such rule.
    pub boundary: u64,
    pub calls: u64,
    /// How many of the calls have been added to the shared counters.
    pub counted_calls: u64,
}

/// What a function or a disk needs to send requests on to its children.
#[derive(Default)]
pub(crate) struct Junction {
    /// `None` for a child that could not be opened. Changed only through `Nodes`.
    pub children: Vec<Option<Edge>>,
    pub routed: Routed,
    /// The buffers that go below: the lower pool of a function that changes data, or else the
    /// router's private copies. A disk with one child has none.
    pub buffers: Option<BufferPool>,
    /// It is a mirror's.
    pub has_sums: bool,
}

impl Junction {
    #[inline]
    pub fn child(&self, index: u8) -> Result<Edge, Status> {
        self.children.get(usize::from(index)).ok_or(Status::Invalid)?.ok_or(Status::Io)
    }

    /// Whether the request is copied if it goes to several children, or to a mirror's. A guest may
    /// change its buffer between one leg's write and the next, or after its sum has been taken. And
    /// a mirror's write may go on at a frozen leg when the client's request has ended.
    #[inline]
    pub fn may_copy(&self, request: &Request) -> bool {
        let data = &request.data;
        request.op == Op::Write
            && match self.has_sums {
                true => data.volatile || data.is_listed(),
                false => data.volatile && self.children.len() > 1,
            }
    }
}

/// How the start of an extent can be served as one request.
pub(crate) struct Plan {
    pub len: u64,
    /// The legs of the lease that covers all of `len`.
    pub lease: Option<Legs>,
    /// Whether it needs one of the node's buffers before it can go on.
    pub needs_buffer: bool,
    /// How it is checked if it goes by that lease.
    pub check: Check,
}

impl Plan {
    /// As much of `extent` as any node takes at once. `is_copied` says that it must fit a buffer.
    #[inline]
    pub fn new(op: Op, extent: Extent, is_copied: bool) -> Self {
        let len = match op {
            _ if is_copied => extent.len.min(LARGEST_BUFFER),
            _ if op.is_query() => extent.len,
            _ => extent.len.min(LARGEST_RANGE),
        };
        Self { len, lease: None, needs_buffer: false, check: Check::None }
    }

    /// Ends the plan at the next multiple of `boundary`, unless that is zero.
    #[inline]
    pub fn stop_at_boundary(&mut self, offset: u64, boundary: u64) {
        if boundary != 0 {
            self.len = self.len.min(boundary - offset % boundary);
        }
    }

    /// Keeps to a process's boundary. A discard or unmap may span several whole units of it.
    #[inline]
    pub fn fit_to_call(&mut self, op: Op, offset: u64, boundary: u64) {
        let may_span = matches!(op, Op::Discard | Op::Unmap) && boundary != 0;
        if may_span && offset.is_multiple_of(boundary) && self.len > boundary {
            self.len -= self.len % boundary;
        } else {
            self.stop_at_boundary(offset, boundary);
        }
    }
}

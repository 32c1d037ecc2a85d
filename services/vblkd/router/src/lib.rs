//! The router: moves each request through the graph of nodes, like an MMU whose page-fault
//! handlers are the functions.
//!
//! This crate makes no system call, reads no clock and starts no thread. Memory, time and files are
//! passed in, so the same code runs in a worker and under the simulator. One [`Router`] belongs
//! to one worker. The life of a request is in `flow.rs`.
//!
//! Calls go downwards, through three layers:
//!
//! 1. What the owner calls: `polling`, `messages`, `graph`, `processes`, `overdue` and `admission`.
//!    Each uses only those after it in this list.
//! 2. `flow`, which starts, routes and ends requests.
//! 3. The rest are types with their own state, which return what has happened and know no router.

#![forbid(unsafe_code)]

mod admission;
mod balancer;
mod buffers;
mod checker;
mod classifier;
mod counters;
mod data;
mod edge;
mod fair;
mod flow;
mod gate;
mod graph;
mod histogram;
mod lease;
mod limit;
mod messages;
mod meters;
mod node;
mod overdue;
mod peers;
mod poison;
mod polling;
mod processes;
mod request;
mod ring;
mod routed;
mod stall;
mod trace;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vblk_os::Slice;
use vblk_ring::{Op, Status};

pub use buffers::POOL_BYTES;
pub use classifier::Classifier;
pub use counters::{Class, Counters, Flow, Tally, Traffic, Usage};
pub use edge::Edge;
pub use gate::{Share, Visit};
pub use histogram::Histogram;
pub use meters::Meters;
pub use node::{Attachment, Files, Loan, Room};
pub use peers::Peers;
pub use ring::PATIENCE;
pub use trace::{Place, Span, Traces};

use data::Lists;
use gate::Gates;
use node::{Node, Nodes};
use overdue::Orphans;
use polling::QuietRings;
use processes::Watchdog;
use request::{Id, Requests};
use ring::ActiveRings;
use stall::Stalled;

/// Whom a request from outside is answered to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Client {
    /// The number of its front end.
    pub id: u32,
    pub token: u64,
}

/// A request from a front end.
#[derive(Clone, Copy, Debug)]
pub struct Submission {
    pub client: Client,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    /// Follow a write with a flush before completing it.
    pub write_through: bool,
    /// The client may change the buffers in flight.
    pub volatile: bool,
}

impl Submission {
    #[inline]
    fn fits(&self, buffers: &[Slice]) -> bool {
        let given: u64 = buffers.iter().map(|slice| slice.len() as u64).sum();
        given == if self.op.has_data() { self.len } else { 0 }
    }
}

#[derive(Debug)]
pub struct Completion {
    pub client: Client,
    pub status: Status,
    /// For [`Op::Holes`]: sorted, merged ranges that read as zeros.
    pub holes: Vec<Range<u64>>,
    /// For a request to a disk.
    pub visit: Option<Visit>,
}

/// What the supervisor must hear of.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Event {
    /// The process broke the protocol and has been detached. It should be killed.
    Misbehaved { node: usize, reason: String },
    /// The process ignored a ping while it had work, and has been detached. It should be killed.
    Hung { node: usize },
    /// This request has been failed, because the function crashes on it.
    Poison { node: usize, export: u16, what: String },
    /// A disk's classifier has broken a rule. All requests but flushes fail until it is replaced.
    ClassifierStopped { node: usize, reason: String },
    /// All I/O that a detached function caused has finished, so a successor may start.
    Fenced { node: usize },
    /// Nothing refers to this node any more, and its file has been closed.
    Removed { node: usize },
    /// A file or a driver has run out of space, or has space again.
    Full { node: usize, full: bool },
    /// A request to a file has failed. Not every one is told of.
    Faulted { node: usize, what: String },
    /// The file may have lost data, and fails every request from now on.
    Failed { node: usize, reason: String },
}

pub struct Router<F> {
    pub files: F,
    /// For the owner to drain.
    pub completions: Vec<Completion>,
    /// For the owner to drain.
    pub events: Vec<Event>,
    /// For the owner to drain.
    pub loans: Vec<Loan>,
    /// The most leases that a node holds, from when it is next attached.
    pub lease_capacity: usize,
    /// Without them nothing is counted or timed. Set before the first request.
    pub meters: Option<Meters>,
    /// The core that the worker runs on, for the owner to keep up to date.
    pub core: Option<usize>,
    /// The same for all workers of one process. Set before the first node is added.
    pub peers: Peers,
    nodes: Nodes,
    active: ActiveRings,
    quiet: QuietRings,
    watchdog: Watchdog,
    /// The nodes that have been removed, and still have requests.
    leaving: Vec<usize>,
    requests: Requests,
    lists: Lists,
    /// Requests that have ended. Their parents hear of it from `settle`, never from within the
    /// call that started them, so nothing here is re-entered.
    ended: VecDeque<(Id, Status)>,
    stalled: Stalled,
    orphans: Orphans,
    gates: Gates,
    /// Requests whose classifier has had its share of this turn.
    deferred: VecDeque<Id>,
    now: Duration,
    turn: u64,
}

impl<F: Files> Router<F> {
    pub fn new(files: F) -> Self {
        Self {
            files,
            completions: Vec::new(),
            events: Vec::new(),
            loans: Vec::new(),
            lease_capacity: lease::CAPACITY,
            meters: None,
            core: None,
            peers: Peers::default(),
            nodes: Nodes::default(),
            active: ActiveRings::new(),
            quiet: QuietRings::default(),
            watchdog: Watchdog::default(),
            leaving: Vec::new(),
            requests: Requests::new(),
            lists: Lists::default(),
            ended: VecDeque::with_capacity(1024),
            stalled: Stalled::default(),
            orphans: Orphans::default(),
            gates: Gates::default(),
            deferred: VecDeque::new(),
            now: Duration::ZERO,
            turn: 0,
        }
    }

    /// Whether no request is in flight.
    pub fn is_empty(&self) -> bool {
        self.request_count() == 0
    }

    /// How many requests are under way. A client's is counted again for each leg.
    pub fn request_count(&self) -> usize {
        self.requests.len()
    }

    /// How many requests have been passed to this node's process.
    pub fn calls(&self, node: usize) -> u64 {
        match self.nodes.get(node) {
            Node::Function(function) => function.process.calls,
            Node::Driver(driver) => driver.process.calls,
            _ => 0,
        }
    }
}

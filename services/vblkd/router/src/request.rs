//! A request, and the table of all that are in flight.
//!
//! A request stays in the table until it ends, whoever is working on it. That is what lets it
//! be replayed when a function dies.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use slab::Slab;
use vblk_ring::{Extent, Op, Outcome, Route, Status};

use crate::Client;
use crate::buffers::Buffer;
use crate::checker::Check;
use crate::data::Data;

/// An index into the table of requests, and a request's tag on a ring.
pub(crate) type Id = u32;

/// Front ends with a higher number than this share one count of requests.
const LAST_COUNTED_FRONT: u32 = 1 << 20;

/// Who is told when a request ends.
#[derive(Clone, Copy)]
pub(crate) enum Parent {
    Client {
        client: Client,
        /// A flush follows before the client is told.
        then_flush: bool,
        /// The epoch of the stalled writes in which it last started.
        epoch: u64,
    },
    /// A function has made the request itself.
    Function { node: usize, ticket: u32 },
    /// It was cut from a larger request at the same node.
    PieceOf(Id),
    /// It is the leg at this position in another request's route.
    LegOf(Id, u8),
    /// A mirror has given up waiting for it.
    Nobody,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Parked, waiting for a buffer, split, or with a file.
    Here,
    /// With the function or driver. `error` says that the call tells of a failed route.
    Called { error: bool },
    /// On the node's list of routed requests, at this position.
    Routed(usize),
}

pub(crate) struct Request {
    pub parent: Parent,
    /// Changed only by [`Requests::move_to`].
    pub node: usize,
    pub op: Op,
    pub extent: Extent,
    pub data: Data,
    pub stage: Stage,
    pub buffer: Option<Buffer>,
    /// How many of its function's crashes count against it.
    pub crashes: u8,
    /// The trials of a disk that has crashed its function wait for this request.
    pub delays_trials: bool,
    /// It was sent ahead of other stalled writes, to see whether there is room.
    pub is_probe: bool,
    pub is_timed: bool,
    /// What a classifier has its legs do instead.
    pub sent_as: Option<Op>,
    pub check: Check,
    /// When a mirror's read was sent to its leg.
    pub sent_at: Duration,
    /// How many ticks of the watchdog it has seen.
    pub ticks: u32,
    pub route: Route,
    pub outcome: Outcome,
    /// Pieces or legs in flight.
    pub pending: u8,
    /// How many bytes have been cut into pieces.
    pub cursor: u64,
    /// The first error of its pieces.
    pub status: Status,
}

impl Request {
    pub fn new(parent: Parent, node: usize, op: Op, extent: Extent, data: Data) -> Self {
        Self {
            parent,
            node,
            op,
            extent,
            data,
            stage: Stage::Here,
            buffer: None,
            crashes: 0,
            delays_trials: false,
            is_probe: false,
            is_timed: false,
            sent_as: None,
            check: Check::None,
            sent_at: Duration::ZERO,
            ticks: 0,
            route: Route::default(),
            outcome: Outcome::default(),
            pending: 0,
            cursor: 0,
            status: Status::Ok,
        }
    }

    /// Readies a client's request for another try. Returns whether `now` is a later epoch than
    /// that of its last try.
    pub fn start_over(&mut self, now: u64) -> bool {
        self.cursor = 0;
        self.status = Status::Ok;
        let Parent::Client { epoch, .. } = &mut self.parent else { return false };
        std::mem::replace(epoch, now) != now
    }
}

/// How many requests there are for each of a range of small numbers.
#[derive(Default)]
struct Counts(Vec<u32>);

impl Counts {
    #[inline]
    fn add(&mut self, number: usize) {
        if self.0.len() <= number {
            self.0.resize(number + 1, 0);
        }
        self.0[number] += 1;
    }

    #[inline]
    fn subtract(&mut self, number: usize) {
        self.0[number] -= 1;
    }

    #[inline]
    fn of(&self, number: usize) -> u32 {
        self.0.get(number).copied().unwrap_or(0)
    }
}

#[inline]
fn slot_of_front(front: u32) -> usize {
    if front <= LAST_COUNTED_FRONT { front as usize + 1 } else { 0 }
}

pub(crate) struct Requests {
    table: Slab<Request>,
    by_node: Counts,
    by_front: Counts,
}

impl Requests {
    pub fn new() -> Self {
        Self {
            table: Slab::with_capacity(1024),
            by_node: Counts::default(),
            by_front: Counts::default(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The id that the next request will get. It is the one that was freed last.
    #[inline]
    pub fn next_id(&self) -> Id {
        self.table.vacant_key().try_into().expect("front ends bound their requests")
    }

    #[inline]
    pub fn insert(&mut self, request: Request) -> Id {
        let id = self.next_id();
        self.by_node.add(request.node);
        if let Parent::Client { client, .. } = request.parent {
            self.by_front.add(slot_of_front(client.id));
        }
        self.table.insert(request);
        id
    }

    #[inline]
    pub fn remove(&mut self, id: Id) -> Request {
        let request = self.table.remove(id as usize);
        self.by_node.subtract(request.node);
        if let Parent::Client { client, .. } = request.parent {
            self.by_front.subtract(slot_of_front(client.id));
        }
        request
    }

    #[inline]
    pub fn move_to(&mut self, id: Id, node: usize) {
        let before = std::mem::replace(&mut self[id].node, node);
        self.by_node.subtract(before);
        self.by_node.add(node);
    }

    /// For an id that a process has named, and that may be wrong.
    #[inline]
    pub fn get(&self, id: Id) -> Option<&Request> {
        self.table.get(id as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &Request)> {
        self.table.iter().filter_map(|(id, request)| Some((id.try_into().ok()?, request)))
    }

    #[inline]
    pub fn count_at(&self, node: usize) -> u32 {
        self.by_node.of(node)
    }

    pub fn has_any_from(&self, front: u32) -> bool {
        self.by_front.of(slot_of_front(front)) > 0
    }
}

impl Index<Id> for Requests {
    type Output = Request;

    #[inline]
    fn index(&self, id: Id) -> &Request {
        &self.table[id as usize]
    }
}

impl IndexMut<Id> for Requests {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Request {
        &mut self.table[id as usize]
    }
}

//! The life of a request, from top to bottom.
//!
//! A request `arrive`s at a node. It is `split` if no single lease, cluster or buffer holds it.
//! A file or a driver serves it. Otherwise a lease routes it, or the function is called and
//! answers with a status or a route; at a disk's node, its classifier is. Each leg of a route is a new request that arrives at a child.
//! When the legs have finished, the request ends, unless the function has to hear of it first.
//!
//! A request stays in the table until it ends, whoever is working on it. That is what lets it
//! be replayed when a function dies.

use vblk_os::Slice;
use vblk_ring::{Call, Extent, Op, Outcome, Route, Status, ToFunction};

use crate::data::Data;
use crate::node::State;
use crate::pool::Buffer;
use crate::{Client, Completion, Edge, Files, Id, Router, Submission};

/// How many pieces of one request are in flight at once.
const WINDOW: u8 = 16;
/// With more requests than this the window is one piece, so that windows within windows cannot
/// multiply what clients have in flight.
const CROWDED: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) enum Parent {
    Client {
        client: Client,
        then_flush: bool,
        /// The epoch of `Stalled` in which it last set out.
        epoch: u64,
    },
    /// A function's own request.
    Function {
        node: usize,
        ticket: u32,
    },
    PieceOf(Id),
    LegOf(Id, u8),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Parked, waiting for a buffer, split, or with a file.
    Here,
    /// With the function or driver. `error` says that it counts in the node's `errors`.
    Called { error: bool },
    /// On the node's list of routed requests, at this position.
    Routed(usize),
}

pub(crate) struct Request {
    pub parent: Parent,
    pub node: usize,
    pub op: Op,
    pub extent: Extent,
    pub data: Data,
    pub stage: Stage,
    pub buffer: Option<Buffer>,
    /// How many of its function's crashes count against it.
    pub crashes: u8,
    pub is_timed: bool,
    /// What a classifier has its legs do instead.
    pub sent_as: Option<Op>,
    pub route: Route,
    outcome: Outcome,
    /// Pieces or legs in flight.
    pending: u8,
    /// How much has been cut into pieces, and their first error.
    cursor: u64,
    status: Status,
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
            is_timed: false,
            sent_as: None,
            route: Route::default(),
            outcome: Outcome::default(),
            pending: 0,
            cursor: 0,
            status: Status::Ok,
        }
    }

    /// Readies a client's request for another try. Returns whether that would be in a new epoch.
    pub fn start_over(&mut self, now: u64) -> bool {
        (self.cursor, self.status) = (0, Status::Ok);
        let Parent::Client { epoch, .. } = &mut self.parent else { return false };
        std::mem::replace(epoch, now) != now
    }

    /// Its buffer in one of its node's pools.
    pub fn buffer_in(&self, pool: &Option<Slice>) -> Option<Slice> {
        pool.as_ref()?.get(self.buffer?.offset as usize, self.extent.len.try_into().ok()?)
    }
}

impl Edge {
    /// The status of a request that stops at this edge.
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

impl<F: Files> Router<F> {
    pub(crate) fn enter(&mut self, edge: &Edge, submission: Submission, buffers: &mut Vec<Slice>) {
        let Submission { op, offset, len, .. } = submission;
        let fits = submission.fits(buffers);
        let (parent, data) = self.adopt(submission, buffers);
        self.cross(fits.then_some(edge).ok_or(Status::Invalid), parent, op, offset, len, data);
    }

    /// The same, but it is left for the caller to let it arrive. The edge must not stop it.
    pub(crate) fn hold(&mut self, edge: &Edge, submission: Submission, buffers: &mut Vec<Slice>) {
        let Submission { op, offset, len, .. } = submission;
        let (offset, len) = if op == Op::Flush { (0, 0) } else { (offset, len) };
        let (parent, data) = self.adopt(submission, buffers);
        let extent = Extent { export: edge.export, offset, len };
        let id = self.next_id();
        self.requests.insert(Request::new(parent, edge.node, op, extent, data));
        self.meet(id);
    }

    #[inline]
    fn adopt(&mut self, submission: Submission, buffers: &mut Vec<Slice>) -> (Parent, Data) {
        let Submission { client, op, write_through, volatile, .. } = submission;
        let parent = Parent::Client {
            client,
            then_flush: write_through && op.writes(),
            epoch: self.stalled.epoch,
        };
        (parent, self.lists.adopt(self.next_id(), buffers, volatile))
    }

    pub(crate) fn next_id(&self) -> Id {
        self.requests.vacant_key().try_into().expect("front ends bound their requests")
    }

    /// Makes a request and sends it over an edge, if the edge allows it.
    pub(crate) fn cross(
        &mut self,
        edge: Result<&Edge, Status>,
        parent: Parent,
        op: Op,
        offset: u64,
        len: u64,
        data: Data,
    ) {
        let id = self.next_id();
        let (node, export) = edge.map_or((0, 0), |edge| (edge.node, edge.export));
        let (offset, len) = if op == Op::Flush { (0, 0) } else { (offset, len) };
        self.requests.insert(Request::new(parent, node, op, Extent { export, offset, len }, data));
        match edge.map_or_else(Some, |edge| edge.stops(op, offset, len)) {
            Some(status) => self.end(id, status),
            None => self.start(id),
        }
    }

    /// Starts a request that is new to its node.
    #[inline]
    pub(crate) fn start(&mut self, id: Id) {
        self.meet(id);
        self.arrive(id);
    }

    /// Starts a request at its node, or starts it over.
    pub(crate) fn arrive(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        request.stage = Stage::Here;
        let (op, extent) = (request.op, request.extent);
        let Some(node) = self.nodes.get_mut(request.node) else { return self.end(id, Status::Io) };
        match node.state {
            State::Serving => {}
            State::Paused => return node.parked.push_back(id),
            State::Failed => return self.end(id, Status::Io),
        }
        let aligned = node.suits(&self.lists, request);
        let (len, lease) = node.plan(op, extent, &request.data, aligned);
        if len < extent.len {
            self.release_buffer(id);
            return self.split(id);
        }
        if !node.trial.admits(id, request.crashes) {
            return node.parked.push_back(id);
        }
        if (node.transforms(op) || !aligned) && request.buffer.is_none() {
            request.buffer = node.pool.acquire(id, len, op.writes());
            if request.buffer.is_none() {
                return;
            }
        }
        if node.file.is_some() {
            return self.serve_from_file(id);
        } else if node.driver.is_some() {
            return self.send_to_driver(id);
        } else if node.steering.is_some() {
            return self.steer(id);
        }
        if node.upper.is_some() {
            // What a function has changed is never known to be zeros, and zeros are changed too.
            match op {
                Op::Holes => return self.end(id, Status::Ok),
                Op::IsZero => return self.end(id, Status::HasData),
                Op::Zero | Op::Unmap => request.op = Op::Write,
                _ => {}
            }
            if let Some(upper) = request.buffer_in(&node.upper).filter(|_| op.writes()) {
                self.lists.gather(&request.data, &upper);
            }
        }
        let (index, is_barred) = (request.node, node.barred.contains(&extent.export));
        self.note_lookup(index, op, lease.is_some());
        match lease {
            None if is_barred => self.end(id, Status::Io),
            Some(legs) if self.read_at_once(id, &legs) => self.end(id, Status::Ok),
            Some(legs) => self.route(id, Route { legs, ..Route::default() }),
            None => self.call(id, None),
        }
    }

    /// Cuts further pieces off a request, or ends it after its last.
    fn split(&mut self, id: Id) {
        loop {
            let piece = self.next_id();
            let window = if self.requests.len() < CROWDED { WINDOW } else { 1 };
            let request = &mut self.requests[id as usize];
            let Request { op, extent, cursor, status, pending, crashes, .. } = *request;
            if cursor == extent.len || status != Status::Ok || pending >= window {
                if pending == 0 {
                    self.end(id, status);
                }
                return;
            }
            let node = &self.nodes[request.node];
            let aligned = node.suits(&self.lists, request);
            let rest =
                Extent { offset: extent.offset + cursor, len: extent.len - cursor, ..extent };
            let (len, _) = node.plan(op, rest, &request.data, aligned);
            request.cursor += len;
            request.pending += 1;
            let data = request.data.skipping(cursor);
            let new =
                Request::new(Parent::PieceOf(id), request.node, op, Extent { len, ..rest }, data);
            self.requests.insert(Request { crashes, ..new });
            self.start(piece);
        }
    }

    /// Passes a request to its node's function, with the outcome of its route if it had one.
    fn call(&mut self, id: Id, outcome: Option<Outcome>) {
        let request = &mut self.requests[id as usize];
        let node = &mut self.nodes[request.node];
        let error = outcome.is_some_and(|outcome| outcome.status() != Status::Ok);
        if error {
            node.errors += 1;
            node.leases.clear();
        }
        request.stage = Stage::Called { error };
        node.calls += 1;
        let buffer = request.buffer.map_or(0, |buffer| buffer.offset);
        node.send(ToFunction::Call(Call {
            tag: id,
            op: request.op,
            extent: request.extent,
            buffer,
            outcome,
        }));
        self.note_call(id);
    }

    /// The function's last word on a request.
    pub(crate) fn answer(&mut self, id: Id, status: Status) {
        let request = &self.requests[id as usize];
        if (request.op, status) == (Op::Read, Status::Ok)
            && let Some(upper) = request.buffer_in(&self.nodes[request.node].upper)
        {
            self.lists.scatter(&request.data, &upper);
        }
        self.end(id, status);
    }

    /// Sends a request where a lease or the function says. From here on a revoke waits for it.
    pub(crate) fn route(&mut self, id: Id, route: Route) {
        let request = &mut self.requests[id as usize];
        (request.route, request.outcome) = (route, Outcome::new(&route.legs));
        let writes = request.op.writes();
        let ordered = writes && route.legs.len() > 1;
        let (position, go) =
            self.nodes[request.node].routed.add(id, request.extent, writes, ordered);
        request.stage = Stage::Routed(position);
        if go {
            self.send_legs(id);
        }
    }

    fn send_legs(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        let Request { mut op, extent: Extent { len, .. }, route, node: index, .. } = *request;
        let node = &mut self.nodes[index];
        if route.legs.is_empty() {
            match op {
                Op::Read => self.lists.slices(&request.data, len).for_each(|slice| slice.zero()),
                Op::Holes => drop(self.lists.note_hole(&request.data, 0..len)),
                _ => {}
            }
            return self.legs_finished(id);
        }
        // A guest may change its buffer between one leg's write and the next.
        let copy = op == Op::Write && request.data.volatile && route.legs.len() > 1;
        if copy && node.upper.is_none() && node.children.len() > 1 {
            request.buffer = request.buffer.or_else(|| node.pool.acquire(id, len, true));
            let Some(lower) = request.buffer_in(&node.lower) else { return };
            self.lists.gather(&request.data, &lower);
        }
        let data =
            request.buffer_in(&node.lower).map_or_else(|| request.data.clone(), Data::stable);
        if op == Op::Discard && route.as_zeros {
            op = Op::Unmap;
        }
        op = request.sent_as.unwrap_or(op);
        // Two legs must not fill one buffer.
        let sound = route.legs.len() == 1 || op.writes() || op == Op::Flush;
        for (leg, position) in route.legs.iter().zip(0..) {
            self.requests[id as usize].pending += 1;
            let edge =
                if sound { self.nodes[index].child(leg.child) } else { Err(Status::Invalid) };
            let edge = edge.as_ref().map_err(|status| *status);
            self.cross(edge, Parent::LegOf(id, position), op, leg.offset, len, data.clone());
        }
    }

    fn legs_finished(&mut self, id: Id) {
        let Request { op, node: index, route, outcome, stage, .. } = self.requests[id as usize];
        if let Stage::Routed(position) = stage
            && let Some(moved) = self.nodes[index].routed.remove(position)
        {
            self.requests[moved as usize].stage = Stage::Routed(position);
        }
        self.requests[id as usize].stage = Stage::Here;

        let node = &self.nodes[index];
        let (transforms, serving) = (node.transforms(op), node.state == State::Serving);
        let steers = node.steering.is_some();
        let decode = transforms && op == Op::Read && !route.legs.is_empty();
        let settled = op.is_query() || (outcome.status() == Status::Ok && !decode);
        // The function may wait for a revoke, and that for a request in need of this buffer.
        if !transforms || !serving {
            self.release_buffer(id);
        }
        match route.resume {
            _ if steers => self.steer_again(id, route.resume, outcome),
            // A child that has failed just knows of no holes.
            None if op == Op::Holes => self.end(id, Status::Ok),
            None if settled => self.end(id, outcome.status()),
            _ if !serving => self.arrive(id),
            None => self.call(id, Some(outcome)),
            Some(ticket) => {
                self.requests[id as usize].stage = Stage::Called { error: false };
                self.nodes[index].send(ToFunction::Routed { ticket, outcome });
                self.note_call(id);
            }
        }
        // Only now, so that the function hears of an error before a revoke that covers it ends.
        self.note_progress(index);
        while let Some(next) = self.nodes[index].routed.unblocked.pop() {
            self.send_legs(next);
        }
    }

    /// Passes a request's buffer on to the next one that waits for it.
    pub(crate) fn release_buffer(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        let buffer = request.buffer.take();
        let Some((next, buffer)) = buffer.and_then(|it| self.nodes[request.node].pool.release(it))
        else {
            return;
        };
        let waiter = &mut self.requests[next as usize];
        waiter.buffer = Some(buffer);
        match waiter.stage {
            Stage::Routed(_) => self.send_legs(next),
            _ => self.arrive(next),
        }
    }

    pub(crate) fn end(&mut self, id: Id, status: Status) {
        self.requests[id as usize].stage = Stage::Here;
        self.note_end(id);
        self.ended.push_back((id, status));
    }

    /// Tells the parents of ended requests, which may end in turn.
    pub(crate) fn settle(&mut self) {
        while let Some((id, mut status)) = self.ended.pop_front() {
            self.release_buffer(id);
            if self.requests[id as usize].crashes != 0 {
                self.close_trial(id);
            }
            if matches!(self.requests[id as usize].parent, Parent::Client { .. })
                && self.waits_for_room(id, &mut status)
            {
                continue;
            }
            let Request { parent, node, op, extent, is_timed, .. } =
                self.requests.remove(id as usize);
            let status =
                if status == Status::HasData && !op.is_query() { Status::Io } else { status };
            if is_timed {
                self.finish_timing(id, parent, status);
            }
            match parent {
                Parent::Client { client, then_flush, epoch } => {
                    let holes = self.lists.close(id, extent.offset);
                    if then_flush && status == Status::Ok {
                        // The table hands out the slot that was freed last: this one.
                        let parent = Parent::Client { client, then_flush: false, epoch };
                        let extent = Extent { offset: 0, len: 0, ..extent };
                        self.requests.insert(Request::new(
                            parent,
                            node,
                            Op::Flush,
                            extent,
                            Data::default(),
                        ));
                        self.start(id);
                    } else {
                        let visit =
                            self.gates.leave(id).inspect(|it| self.finish_visit(it, status));
                        self.completions.push(Completion { client, status, holes, visit });
                    }
                }
                Parent::Function { node, ticket } => {
                    self.nodes[node].own_in_flight -= 1;
                    self.nodes[node].send(ToFunction::Done { ticket, status });
                    self.note_progress(node);
                }
                Parent::PieceOf(whole) => {
                    let request = &mut self.requests[whole as usize];
                    request.status = request.status.and(status);
                    request.pending -= 1;
                    self.split(whole);
                }
                Parent::LegOf(routed, position) => {
                    let request = &mut self.requests[routed as usize];
                    request.outcome.set(position.into(), status);
                    request.pending -= 1;
                    if request.pending == 0 {
                        self.legs_finished(routed);
                    }
                }
            }
        }
    }
}

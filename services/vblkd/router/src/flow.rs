//! The life of a request, from top to bottom.
//!
//! A request `cross`es an edge and `arrive`s at a node. It is `split` if no single lease, cluster
//! or buffer holds it. A file or a driver serves it. At a function's node a lease routes it, or
//! the function is called and answers with a status or a route; at a disk's node, its classifier
//! is. Each leg of a route is a new request that arrives at a child. When the legs have finished,
//! the request `end`s, unless the function has to hear of it first. Then `settle` tells its parent.
//! At a mirror, a write's sums are taken as its legs are sent, and a read is verified when its leg
//! has finished.

use std::io;
use std::ops::Range;

use vblk_os::Slice;
use vblk_ring::{Extent, Legs, Op, Outcome, Route, Status, ToFunction};

use crate::checker::{BLOCK_BYTES, Check};
use crate::data::Data;
use crate::node::{Availability, Decision, Node, Progress};
use crate::poison::Trials;
use crate::request::{Id, Parent, Request, Stage};
use crate::{Class, Client, Completion, Edge, Event, Files, Router, Submission};

/// How many pieces of one request are in flight at once.
const WINDOW: u8 = 16;
/// At a node with more requests than this the window is one piece, so that windows within windows
/// cannot multiply what clients have in flight. Requests that are stuck elsewhere do not count.
const CROWDED: u32 = 2048;

impl<F: Files> Router<F> {
    /// Starts a client's request.
    pub(crate) fn enter(&mut self, edge: &Edge, submission: Submission, buffers: &mut Vec<Slice>) {
        let Submission { op, offset, len, .. } = submission;
        let fits = submission.fits(buffers);
        let (parent, data) = self.adopt(submission, buffers);
        self.cross(fits.then_some(edge).ok_or(Status::Invalid), parent, op, offset, len, data);
    }

    /// Adds a client's request without starting it. The caller has checked it against `edge`, and
    /// starts it with `arrive`.
    pub(crate) fn hold(&mut self, edge: &Edge, submission: Submission, buffers: &mut Vec<Slice>) {
        let Submission { op, offset, len, .. } = submission;
        let (offset, len) = if op == Op::Flush { (0, 0) } else { (offset, len) };
        let (parent, data) = self.adopt(submission, buffers);
        let extent = Extent { export: edge.export, offset, len };
        let id = self.requests.insert(Request::new(parent, edge.node, op, extent, data));
        self.count_arrival(id);
    }

    /// Takes over a client's buffers, for the request that is made next.
    #[inline]
    fn adopt(&mut self, submission: Submission, buffers: &mut Vec<Slice>) -> (Parent, Data) {
        let Submission { client, op, write_through, volatile, .. } = submission;
        let then_flush = write_through && op.writes();
        let parent = Parent::Client { client, then_flush, epoch: self.stalled.epoch() };
        (parent, self.lists.adopt(self.requests.next_id(), buffers, volatile))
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
        let (node, export) = edge.map_or((0, 0), |edge| (edge.node, edge.export));
        // A function may ask for a flush of only what lies below `offset`. Only a file can make one.
        let may_be_partial = || {
            matches!((parent, self.nodes.get(node)), (Parent::Function { .. }, Node::File(_)))
                && edge.is_ok_and(|edge| edge.stops(Op::Read, 0, offset).is_none())
        };
        let (offset, len) = match op {
            Op::Flush => (if may_be_partial() { offset } else { 0 }, 0),
            _ => (offset, len),
        };
        let extent = Extent { export, offset, len };
        let id = self.requests.insert(Request::new(parent, node, op, extent, data));
        match edge.map_or_else(Some, |edge| edge.stops(op, offset, len)) {
            Some(status) => self.end(id, status),
            None => self.start(id),
        }
    }

    /// Starts a request that is new to its node.
    #[inline]
    fn start(&mut self, id: Id) {
        self.count_arrival(id);
        self.arrive(id);
    }

    #[inline]
    fn count_arrival(&mut self, id: Id) {
        if let Some(meters) = &mut self.meters {
            let node = self.nodes.get(self.requests[id].node);
            meters.note_arrival(id, &mut self.requests, node, self.now, || self.gates.mark_of(id));
        }
    }

    /// Starts a request at its node, or starts it over.
    pub(crate) fn arrive(&mut self, id: Id) {
        let request = &mut self.requests[id];
        request.stage = Stage::Here;
        let node = self.nodes.get_mut(request.node);
        match node.availability() {
            // Nobody wants an abandoned request done again, and a read has lost its buffers.
            Availability::Serving if matches!(request.parent, Parent::Nobody) => {
                return self.end(id, Status::Io);
            }
            Availability::Serving => {}
            Availability::Paused => {
                return node.process().expect("only a process pauses").parked.push_back(id);
            }
            Availability::Failed => return self.end(id, Status::Io),
        }
        let plan = node.plan(request, request.extent, &self.lists);
        if plan.len < request.extent.len {
            self.release_buffer(id);
            return self.split(id);
        }
        if let Node::Function(function) = node
            && !function.trials.admits(id, request.crashes)
        {
            Trials::park(&mut function.process.parked, id, request.crashes);
            // The request on trial may need this buffer.
            return self.release_buffer(id);
        }
        if plan.needs_buffer && request.buffer.is_none() {
            let writes = request.op.writes();
            request.buffer = node.buffers().and_then(|pool| pool.acquire(id, plan.len, writes));
            if request.buffer.is_none() {
                return;
            }
        }
        match node {
            Node::Vacant | Node::Awaited(_) => self.end(id, Status::Io),
            Node::File(file) if request.op == Op::Flush => {
                file.queue_flush(id, request.extent.offset);
                if let Some((first, result)) = file.start_flush(&mut self.files) {
                    self.take_file_result(first, result);
                }
            }
            Node::File(file) => match file.start(id, request, &mut self.lists, &mut self.files) {
                Progress::Pending => {}
                Progress::Answered(status) => self.end(id, status),
                Progress::Returned(result) => self.take_file_result(id, result),
            },
            // Nothing is known of what a drive holds.
            Node::Driver(_) if request.op == Op::Holes => self.end(id, Status::Ok),
            Node::Driver(_) if request.op.is_query() => self.end(id, Status::HasData),
            Node::Driver(driver) => {
                driver.command(id, request, &self.lists, &mut self.loans, &mut self.active);
                self.time_call(id);
            }
            Node::Disk(disk) => {
                let decision = disk.steer(request, self.turn, &self.lists);
                self.follow(id, decision);
            }
            Node::Function(_) => {
                request.check = plan.check;
                self.arrive_at_function(id, plan.lease);
            }
        }
    }

    /// Cuts further pieces off a request, or ends it after its last.
    fn split(&mut self, id: Id) {
        loop {
            let is_crowded = self.requests.count_at(self.requests[id].node) >= CROWDED;
            let window = if is_crowded { 1 } else { WINDOW };
            let whole = &mut self.requests[id];
            let Request { node, op, extent, cursor, status, pending, crashes, .. } = *whole;
            if cursor == extent.len || status != Status::Ok || pending >= window {
                if pending == 0 {
                    self.end(id, status);
                }
                return;
            }
            let rest =
                Extent { offset: extent.offset + cursor, len: extent.len - cursor, ..extent };
            let len = self.nodes.get_mut(node).plan(whole, rest, &self.lists).len;
            whole.cursor += len;
            whole.pending += 1;
            let data = whole.data.skipping(cursor);
            let piece = Request::new(Parent::PieceOf(id), node, op, Extent { len, ..rest }, data);
            let piece = self.requests.insert(Request { crashes, ..piece });
            self.start(piece);
        }
    }

    /// Ends a request with what its file has returned.
    pub(crate) fn take_file_result(&mut self, id: Id, result: io::Result<()>) {
        let request = &mut self.requests[id];
        // A client's missing memory is no fault of the file's, or a mirror would put a leg out.
        if request.data.volatile
            && result.as_ref().is_err_and(vblk_os::is_bad_address)
            && !std::mem::replace(&mut request.data.has_gaps, true)
        {
            return self.arrive(id);
        }
        let index = request.node;
        let Node::File(file) = self.nodes.get_mut(index) else { return };
        let status =
            file.judge(request, result, self.now, &self.lists, &mut self.files, &mut self.events);
        if request.op == Op::Flush {
            self.ended.extend(file.take_flushed().map(|id| (id, status)));
            if let Some((first, result)) = file.start_flush(&mut self.files) {
                self.take_file_result(first, result);
            }
            return;
        }
        if status == Status::Full {
            let room = || self.files.room(file.number);
            self.events.extend(self.stalled.note_full(index, self.now, room));
        }
        self.end(id, status);
    }

    /// Ends a request with its driver's answer.
    pub(crate) fn take_driver_answer(&mut self, id: Id, mut status: Status) {
        let request = &self.requests[id];
        if (request.op, status) == (Op::Read, Status::Ok)
            && let Some(pool) = self.nodes.get_mut(request.node).buffers()
            && let Some(bounce) = pool.bytes_of(request.buffer, request.extent.len)
        {
            self.lists.scatter(&request.data, &bounce);
        }
        if status.is_out_of_space() {
            status = Status::Full;
            self.events.extend(self.stalled.note_full(request.node, self.now, || None));
        }
        self.end(id, status);
    }

    /// Does what a disk's classifier has decided.
    #[inline]
    fn follow(&mut self, id: Id, decision: Decision) {
        match decision {
            Decision::End(status) => self.end(id, status),
            Decision::Route(route) => self.route(id, route),
            Decision::MoveTo(node) => {
                self.requests.move_to(id, node);
                self.start(id);
            }
            Decision::Defer => self.deferred.push_back(id),
            Decision::Stop(reason) => {
                self.events.push(Event::ClassifierStopped { node: self.requests[id].node, reason });
                self.end(id, Status::Io);
            }
        }
    }

    /// Routes a request by its lease, or calls the function.
    #[inline]
    fn arrive_at_function(&mut self, id: Id, lease: Option<Legs>) {
        let request = &mut self.requests[id];
        let Request { node, op, extent, .. } = *request;
        let function = self.nodes.get_mut(node).expect_function();
        if function.changes_data() {
            // What a function has changed is never known to be zeros, and zeros are changed too.
            match op {
                Op::Holes => return self.end(id, Status::Ok),
                Op::IsZero => return self.end(id, Status::HasData),
                Op::Zero | Op::Unmap => request.op = Op::Write,
                _ => {}
            }
            if let Some(upper) = function.upper_buffer(request).filter(|_| op.writes()) {
                self.lists.gather(&request.data, &upper);
            }
        }
        if let Some(meters) = self.meters.as_ref().filter(|_| op.has_data()) {
            meters.counters.count_lookup(node, lease.is_some());
        }
        let Some(legs) = lease else {
            if function.is_barred(extent.export) {
                return self.end(id, Status::Io);
            }
            function.call(id, request, None, &mut self.active);
            return self.time_call(id);
        };
        if self.read_at_once(id, &legs) {
            self.end(id, Status::Ok);
        } else {
            self.route(id, Route { legs, ..Route::default() });
        }
    }

    /// Serves a leased read from a file that answers at once. No revoke can come in between, so it
    /// needs no leg. Returns false if anything is amiss, which a leg then finds out properly.
    #[inline]
    fn read_at_once(&mut self, id: Id, legs: &Legs) -> bool {
        let request = &self.requests[id];
        let len = request.extent.len;
        if let (Op::Read, Some(leg)) = (request.op, legs.iter().next())
            && !request.is_timed
            && !matches!(request.check, Check::Part(_))
            && let Node::Function(function) = self.nodes.get(request.node)
            && (legs.len() == 1 || function.checker.is_some())
            && !function.changes_data()
            && function.balancer.is_prompt(leg.child)
            && let Ok(edge) = function.junction.child(leg.child)
            && let Node::File(file) = self.nodes.get(edge.node)
            && edge.stops(Op::Read, leg.offset, len).is_none()
            && file.read_at_once(request, leg.offset, &self.lists, &mut self.files)
            && function.checker.as_ref().is_none_or(|it| it.verifies_read(request, &self.lists))
        {
            if let Some(meters) = &self.meters {
                meters.counters.count_arrival(edge.node, Class::Read, len);
            }
            return true;
        }
        false
    }

    /// Ends a request with its function's answer.
    pub(crate) fn take_function_answer(&mut self, id: Id, status: Status) {
        let request = &self.requests[id];
        if (request.op, status) == (Op::Read, Status::Ok)
            && let Node::Function(function) = self.nodes.get(request.node)
            && let Some(upper) = function.upper_buffer(request)
        {
            self.lists.scatter(&request.data, &upper);
        }
        self.end(id, status);
    }

    /// Sends a request where its function says. A mirror's table of sums may have changed since the
    /// call, so that the request has to be cut or called for again.
    pub(crate) fn route_as_told(&mut self, id: Id, route: Route) {
        let request = &mut self.requests[id];
        if let Some(checker) = &self.nodes.get_mut(request.node).expect_function().checker {
            let found = checker.look_up(request.op, request.extent, true);
            match found.check.filter(|_| found.len == request.extent.len) {
                Some(check) => request.check = check,
                None if route.resume.is_none() => return self.arrive(id),
                None => {
                    request.route = route;
                    request.outcome = Outcome::unverified(&route.legs);
                    return self.return_to_function(id);
                }
            }
        }
        self.route(id, route);
    }

    /// Sends a request where a lease, a function or a classifier says. From here on a revoke waits
    /// for it.
    pub(crate) fn route(&mut self, id: Id, mut route: Route) {
        let request = &mut self.requests[id];
        let (writes, is_checked) = (request.op.writes(), request.check != Check::None);
        let node = self.nodes.get_mut(request.node);
        if let Node::Function(function) = node
            && function.checker.is_some()
            && (request.op == Op::Read || request.op.is_query())
            && let Some(mut leg) = { route.legs.iter().next() }
        {
            // Only the sums make sure that each of a mirror's legs reads the same.
            if is_checked {
                leg = function.balancer.choose(&route.legs, request.extent.offset, self.now);
                request.sent_at = self.now;
            }
            route.legs = Legs::one(leg.child, leg.offset);
        }
        request.route = route;
        request.outcome = Outcome::new(&route.legs);
        let ordered = writes && (route.legs.len() > 1 || is_checked);
        let extent =
            if is_checked { request.extent.rounded_to(BLOCK_BYTES) } else { request.extent };
        let (position, may_go) = node.expect_junction().routed.add(id, extent, writes, ordered);
        request.stage = Stage::Routed(position);
        if may_go {
            self.send_legs(id);
        }
    }

    fn send_legs(&mut self, id: Id) {
        let request = &mut self.requests[id];
        let Request { mut op, mut extent, route, node: index, check, .. } = *request;
        let mut legs = route.legs;
        if legs.is_empty() {
            match op {
                Op::Read => self.lists.slices(&request.data, extent.len).for_each(|it| it.zero()),
                Op::Holes => drop(self.lists.note_hole(&request.data, 0..extent.len)),
                _ => {}
            }
            request.check = Check::None;
            return self.legs_finished(id);
        }
        if op == Op::Discard && route.as_zeros {
            op = Op::Unmap;
        }
        op = request.sent_as.unwrap_or(op);
        let node = self.nodes.get_mut(index);
        let is_transformed = matches!(node, Node::Function(function) if function.changes_data());
        let junction = node.expect_junction();
        let is_part = matches!(check, Check::Part(_) | Check::Merged(_));
        if is_part {
            let block = extent.rounded_to(BLOCK_BYTES);
            legs = legs.shifted(block.offset.wrapping_sub(extent.offset));
            extent = block;
            op = Op::Write;
            if let Check::Part(_) = check {
                legs = legs.iter().take(1).collect();
                op = Op::Read;
            }
        }
        let is_copied =
            (legs.len() > 1 || junction.has_sums) && junction.may_copy(request) && !is_transformed;
        if (is_copied || is_part)
            && let Some(pool) = &mut junction.buffers
        {
            let writes = request.op.writes();
            request.buffer = request.buffer.or_else(|| pool.acquire(id, extent.len, writes));
            let Some(copy) = pool.bytes_of(request.buffer, extent.len) else { return };
            if !is_part {
                self.lists.gather(&request.data, &copy);
            }
        }
        let len = extent.len;
        let lower = junction.buffers.as_ref().and_then(|pool| pool.bytes_of(request.buffer, len));
        let data = lower.map_or_else(|| request.data.clone(), Data::stable);
        if let (Check::Whole(slot) | Check::Merged(slot), true) = (check, op.writes())
            && let Some(checker) = &mut node.expect_function().checker
        {
            checker.begin_write(id, slot, extent, self.lists.slices(&data, len));
        }
        // Two legs must not fill one buffer.
        let is_sound = legs.len() == 1 || op.writes() || op == Op::Flush;
        for (leg, position) in legs.iter().zip(0..) {
            self.requests[id].pending += 1;
            let edge = match is_sound {
                true => {
                    self.orphans.edge_to(self.nodes.get_mut(index).expect_junction(), leg.child)
                }
                false => Err(Status::Invalid),
            };
            let edge = edge.as_ref().map_err(|status| *status);
            self.cross(edge, Parent::LegOf(id, position), op, leg.offset, len, data.clone());
        }
    }

    fn legs_finished(&mut self, id: Id) {
        let request = &mut self.requests[id];
        let Request { node: index, stage, check, .. } = *request;
        let node = self.nodes.get_mut(index);
        if check != Check::None {
            node.expect_function().finish_check(id, request, &self.lists, self.now);
            if matches!((check, request.check), (Check::Part(_), Check::Merged(_))) {
                return self.send_legs(id);
            }
        }
        if let Stage::Routed(position) = stage
            && let Some(moved) = node.expect_junction().routed.remove(position)
        {
            self.requests[moved].stage = Stage::Routed(position);
        }
        self.requests[id].stage = Stage::Here;
        if let Node::Function(_) = node {
            self.return_to_function(id);
            // Only now, so that the function hears of an error before a revoke that covers it ends.
            self.finish_waits(index);
        } else {
            self.release_buffer(id);
            let Node::Disk(disk) = self.nodes.get_mut(index) else { return };
            let decision = disk.steer_again(&mut self.requests[id], self.turn, &self.lists);
            self.follow(id, decision);
        }
        while let Some(next) = self.nodes.get_mut(index).expect_junction().routed.unblocked.pop() {
            self.send_legs(next);
        }
    }

    /// Ends a request whose legs have finished, or tells its function how they went.
    #[inline]
    fn return_to_function(&mut self, id: Id) {
        let Request { op, node: index, route, outcome, .. } = self.requests[id];
        let function = self.nodes.get_mut(index).expect_function();
        let transforms = function.transforms(op);
        let is_serving = function.process.availability == Availability::Serving;
        let must_decode = transforms && op == Op::Read && !route.legs.is_empty();
        let is_settled = op.is_query() || (outcome.status() == Status::Ok && !must_decode);
        // The function may wait for a revoke, and that for a request in need of this buffer.
        if !transforms || !is_serving {
            self.release_buffer(id);
        }
        match route.resume {
            // A child that has failed just knows of no holes.
            None if op == Op::Holes => self.end(id, Status::Ok),
            None if is_settled => self.end(id, outcome.status()),
            _ if !is_serving => self.arrive(id),
            resume => {
                let request = &mut self.requests[id];
                let function = self.nodes.get_mut(index).expect_function();
                if let Some(ticket) = resume {
                    request.stage = Stage::Called { error: false };
                    function.send(ToFunction::Routed { ticket, outcome }, &mut self.active);
                } else {
                    function.call(id, request, Some(outcome), &mut self.active);
                }
                self.time_call(id);
            }
        }
    }

    /// Ends a function's revokes, or its fence, if nothing holds them up any more.
    #[inline]
    pub(crate) fn finish_waits(&mut self, index: usize) {
        if self.nodes.get_mut(index).expect_function().finish_waits(&mut self.active) {
            self.events.push(Event::Fenced { node: index });
        }
    }

    /// Passes a request's buffer on to the next one that waits for it.
    #[inline]
    pub(crate) fn release_buffer(&mut self, id: Id) {
        let request = &mut self.requests[id];
        if let Some(buffer) = request.buffer.take()
            && let Some(pool) = self.nodes.get_mut(request.node).buffers()
            && let Some((next, buffer)) = pool.release(buffer)
        {
            let waiter = &mut self.requests[next];
            waiter.buffer = Some(buffer);
            match waiter.stage {
                Stage::Routed(_) => self.send_legs(next),
                _ => self.arrive(next),
            }
        }
    }

    #[inline]
    fn time_call(&mut self, id: Id) {
        if let Some(meters) = self.meters.as_mut().filter(|_| self.requests[id].is_timed) {
            meters.note_call(id);
        }
    }

    pub(crate) fn end(&mut self, id: Id, status: Status) {
        let request = &mut self.requests[id];
        request.stage = Stage::Here;
        if let Some(meters) = self.meters.as_mut().filter(|_| request.is_timed) {
            meters.note_end(id);
        }
        self.ended.push_back((id, status));
    }

    /// Tells the parents of ended requests, which may end in turn.
    pub(crate) fn settle(&mut self) {
        while let Some((id, mut status)) = self.ended.pop_front() {
            self.release_buffer(id);
            if self.requests[id].crashes != 0 || self.requests[id].delays_trials {
                self.close_trial(id);
            }
            if matches!(self.requests[id].parent, Parent::Client { .. })
                && self.waits_for_room(id, &mut status)
            {
                continue;
            }
            let Request { parent, node, op, extent, is_timed, .. } = self.requests.remove(id);
            if status == Status::HasData && !op.is_query() {
                status = Status::Io;
            }
            if let Some(meters) = self.meters.as_mut().filter(|_| is_timed) {
                meters.finish_timing(id, parent, status);
            }
            match parent {
                Parent::Client { client, then_flush, epoch } => {
                    let holes = self.lists.close(id, extent.offset);
                    if then_flush && status == Status::Ok {
                        // The flush gets the id that was just freed, and so keeps the visit.
                        let parent = Parent::Client { client, then_flush: false, epoch };
                        let extent = Extent { offset: 0, len: 0, ..extent };
                        let flush = Request::new(parent, node, Op::Flush, extent, Data::default());
                        let flush = self.requests.insert(flush);
                        self.start(flush);
                    } else {
                        self.complete(id, client, status, holes);
                    }
                }
                Parent::Function { node, ticket } => {
                    let function = self.nodes.get_mut(node).expect_function();
                    function.own_in_flight -= 1;
                    function.send(ToFunction::Done { ticket, status }, &mut self.active);
                    self.finish_waits(node);
                }
                Parent::Nobody => self.orphans.note_end(node, extent.export),
                Parent::PieceOf(whole) => {
                    let request = &mut self.requests[whole];
                    request.status = request.status.and(status);
                    request.pending -= 1;
                    self.split(whole);
                }
                Parent::LegOf(routed, position) => {
                    let request = &mut self.requests[routed];
                    request.outcome.set(position.into(), status);
                    request.pending -= 1;
                    if request.pending == 0 {
                        self.legs_finished(routed);
                    }
                }
            }
        }
    }

    /// Hands a client's request back to the owner.
    #[inline]
    fn complete(&mut self, id: Id, client: Client, status: Status, holes: Vec<Range<u64>>) {
        let visit = self.gates.leave(id);
        if let (Some(visit), Some(meters)) = (&visit, &mut self.meters) {
            meters.finish_visit(visit, status);
        }
        self.completions.push(Completion { client, status, holes, visit });
    }

    /// Looks at a client's request that has ended. Returns true if it is to wait for room instead.
    #[inline]
    fn waits_for_room(&mut self, id: Id, status: &mut Status) -> bool {
        if std::mem::take(&mut self.requests[id].is_probe) && *status == Status::Ok {
            self.retry_stalled();
        }
        if *status != Status::Full {
            return false;
        }
        // A discard may be ignored. One that waited would hold up the next, which may free space.
        if self.requests[id].op == Op::Discard {
            *status = Status::Ok;
            return false;
        }
        // The news of room can overtake the request on its way up.
        if self.requests[id].start_over(self.stalled.epoch()) {
            self.arrive(id);
        } else {
            self.gates.release(id);
            self.stalled.add(id, self.now);
        }
        true
    }

    /// Starts over every write that waits for room.
    pub(crate) fn retry_stalled(&mut self) {
        for id in self.stalled.begin_epoch() {
            self.requests[id].start_over(self.stalled.epoch());
            self.arrive(id);
        }
    }

    /// Notes the end of a request that was at a function when that crashed.
    #[cold]
    fn close_trial(&mut self, id: Id) {
        let request = &mut self.requests[id];
        let index = request.node;
        if let Node::Function(function) = self.nodes.get_mut(index)
            && function.trials.note_end(id, request, &mut function.process.parked)
            && function.process.availability != Availability::Paused
        {
            self.unpark(index);
        }
    }

    /// Starts over the requests that wait for a node's process: the next suspect, or else all.
    pub(crate) fn unpark(&mut self, index: usize) {
        while let Node::Function(function) = self.nodes.get_mut(index)
            && let parked = &mut function.process.parked
            && let Some(suspect) = function.trials.next_suspect(parked, &self.requests)
        {
            self.arrive(suspect);
            if self.nodes.get_mut(index).expect_function().trials.is_running() {
                return;
            }
        }
        let process = self.nodes.get_mut(index).process();
        for id in process.map(|it| std::mem::take(&mut it.parked)).unwrap_or_default() {
            self.arrive(id);
        }
    }
}

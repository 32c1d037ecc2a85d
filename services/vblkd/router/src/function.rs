//! The router's side of a function: its ring, and what happens when it dies.
//!
//! Nothing that a function says is trusted. A wild route or request fails at the edge that it
//! would cross; a message that makes no sense detaches the function.
//!
//! A function's life here is `attach`, `serve`, `detach`, and then [`Event::Fenced`] once the
//! I/O that it caused has finished. Only then may the next one be attached: otherwise a dead
//! function's write could land on top of its successor's.

use std::collections::VecDeque;

use vblk_os::{Slice, Words};
use vblk_ring::{Channel, Extent, Fault, MAX_OWN, Side, Status, ToFunction, ToRouter};

use crate::data::Data;
use crate::flow::{Parent, Stage};
use crate::lease::Leases;
use crate::node::{Node, State};
use crate::poison::Trial;
use crate::pool::Pool;
use crate::watchdog::Watch;
use crate::{Edge, Event, Files, Id, Router};

/// How many of a function's messages are taken in a turn. Small, so that a client refills its
/// queue, and the function works on that, while we are busy with the rest.
const BATCH: usize = 8;

/// What a function shares with the router, and what it may reach.
pub struct Attachment {
    pub ring: Slice,
    /// The buffers of its own requests.
    pub own: Slice,
    /// For a function that changes data. [`crate::POOL_BYTES`] long.
    pub upper: Option<Slice>,
    /// [`crate::POOL_BYTES`] long. Shared with the function if it changes data, else private.
    pub lower: Slice,
    pub children: Vec<Option<Edge>>,
    pub exports: usize,
}

pub(crate) struct Peer {
    channel: Channel<Words>,
    /// What the ring had no room for.
    backlog: VecDeque<ToFunction>,
    own: Slice,
    /// Own requests and revokes whose end is not in the ring yet.
    owed: usize,
}

impl Peer {
    fn push(&mut self, message: &ToFunction) -> bool {
        let pushed = self.channel.push(&message.encode());
        self.owed -= usize::from(pushed && matches!(message, ToFunction::Done { .. }));
        pushed
    }

    fn owe(&mut self) -> Result<(), Fault> {
        self.owed += 1;
        if self.owed > MAX_OWN { Err(Fault("it has too many requests in flight")) } else { Ok(()) }
    }
}

impl Node {
    pub(crate) fn send(&mut self, message: ToFunction) {
        if let Some(peer) = &mut self.peer
            && !(peer.backlog.is_empty() && peer.push(&message))
        {
            peer.backlog.push_back(message);
        }
    }

    /// The ring of an attached node, and whether anything waits for room in it.
    pub(crate) fn channel(&mut self) -> (&mut Channel<Words>, bool) {
        match (&mut self.peer, &mut self.driver) {
            (Some(peer), _) => (&mut peer.channel, !peer.backlog.is_empty()),
            (_, Some(driver)) => (&mut driver.channel, !driver.backlog.is_empty()),
            _ => unreachable!("an attached node"),
        }
    }

    pub(crate) fn child(&self, index: u8) -> Result<Edge, Status> {
        self.children.get(usize::from(index)).ok_or(Status::Invalid)?.ok_or(Status::Io)
    }
}

impl<F: Files> Router<F> {
    /// Lets a starting function reach its children. Requests wait until [`Self::serve`].
    pub fn attach(&mut self, index: usize, attachment: Attachment) -> Result<(), Fault> {
        let Attachment { ring, own, upper, lower, children, exports } = attachment;
        let channel = Channel::new(ring.into_words(), Side::Router)?;
        let leases = Leases::new(exports, self.lease_capacity);
        let node = self.define(index);
        assert!(node.peer.is_none() && !node.fencing, "its predecessor is fenced");
        *node = Node {
            state: State::Paused,
            parked: std::mem::take(&mut node.parked),
            peer: Some(Peer { channel, backlog: VecDeque::new(), own, owed: 0 }),
            children,
            leases,
            pool: Pool::new(),
            lower: Some(lower),
            upper,
            calls: node.calls,
            watch: Watch::new(true),
            ..Node::default()
        };
        self.attached.push(index);
        Ok(())
    }

    /// Sends requests to an attached process, first those that its predecessor left.
    /// Its calls will not cross multiples of `boundary`, unless that is zero.
    pub fn serve(&mut self, index: usize, boundary: u64) {
        let node = self.define(index);
        if node.peer.is_some() || node.driver.is_some() {
            (node.state, node.boundary) = (State::Serving, boundary);
            self.replay(index);
        }
    }

    /// Changes an attached process's surroundings without a restart. `children` are the same
    /// children, perhaps grown. A `withdrawn` export loses its leases and its bar, so that its
    /// number can be used again.
    pub fn reshape(
        &mut self,
        index: usize,
        children: Vec<Option<Edge>>,
        exports: usize,
        withdrawn: &[u16],
    ) {
        let node = self.define(index);
        node.children = children;
        node.leases.extend_to(exports);
        for &export in withdrawn {
            let all = Extent { export, offset: 0, len: u64::MAX };
            node.leases.set(false, all, None);
            node.leases.set(true, all, None);
        }
        node.barred.retain(|export| !withdrawn.contains(export));
    }

    /// Fails the calls for these exports, until the node is next attached.
    pub fn bar(&mut self, index: usize, exports: Vec<u16>) {
        self.define(index).barred = exports;
    }

    /// Gives up on a detached node: every request to it fails.
    pub fn fail(&mut self, index: usize) {
        self.define(index).state = State::Failed;
        self.replay(index);
    }

    fn replay(&mut self, index: usize) {
        self.unpark(index);
        // A successor does not know whom its predecessor turned away.
        self.retry_stalled();
        self.settle();
    }

    /// Stops listening to a process, drops its leases and takes back its calls. `crashed`
    /// says that it was not ended from outside, so that one of those calls may be the cause.
    pub fn detach(&mut self, index: usize, crashed: bool) {
        let node = self.define(index);
        let (function, driver) = (node.peer.take().is_some(), node.driver.take().is_some());
        if !function && !driver {
            return;
        }
        (node.state, node.fencing) = (State::Paused, function);
        node.leases.clear();
        node.routed.forget_revokes();
        // Those that wait for a private copy are routed already, and go on.
        let mut unanswered =
            if driver || node.upper.is_some() { node.pool.take_waiting() } else { Vec::new() };
        let called = self.requests.iter().filter(|(_, request)| {
            request.node == index && matches!(request.stage, Stage::Called { .. })
        });
        unanswered.extend(called.filter_map(|(id, _)| Id::try_from(id).ok()));
        for id in unanswered {
            self.release_buffer(id);
            if !(crashed && function && self.blame(id)) {
                self.arrive(id);
            }
        }
        self.nodes[index].trial = Trial::None;
        self.attached.retain(|attached| *attached != index);
        self.loans.retain(|loan| loan.node != index);
        self.note_progress(index);
        self.settle();
    }

    /// Ends the revokes, or the fence, that nothing holds up any more.
    pub(crate) fn note_progress(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        while let Some(ticket) = node.routed.finished_revoke() {
            node.send(ToFunction::Done { ticket, status: Status::Ok });
        }
        if node.fencing && node.own_in_flight == 0 && node.routed.is_empty() {
            node.fencing = false;
            self.events.push(Event::Fenced { node: index });
        }
    }

    /// Acts on a batch of each process's messages. Returns whether there were any.
    pub fn poll(&mut self) -> bool {
        if !self.leaving.is_empty() {
            self.forget_the_drained();
        }
        let mut worked = false;
        for position in (0..self.attached.len()).rev() {
            let node = self.attached[position];
            let result = match self.nodes[node].driver {
                Some(_) => self.poll_driver(node),
                None => self.poll_function(node),
            };
            match result {
                Ok(any) => worked |= any,
                Err(fault) => {
                    self.events.push(Event::Misbehaved { node, reason: fault.to_string() });
                    self.detach(node, true);
                }
            }
        }
        worked
    }

    fn poll_function(&mut self, index: usize) -> Result<bool, Fault> {
        if self.peer(index).backlog.len() > self.requests.len() + MAX_OWN {
            return Err(Fault("it answers calls that it has not read"));
        }
        for taken in 0..BATCH {
            let Some(entry) = self.peer(index).channel.pop()? else { return Ok(taken > 0) };
            self.obey(index, ToRouter::decode(entry)?)?;
            self.settle();
        }
        Ok(true)
    }

    fn peer(&mut self, index: usize) -> &mut Peer {
        self.nodes[index].peer.as_mut().expect("an attached node")
    }

    fn obey(&mut self, index: usize, message: ToRouter) -> Result<(), Fault> {
        match message {
            ToRouter::Answer { tag, status } => {
                self.take_back(index, tag)?;
                self.answer(tag, status);
            }
            ToRouter::Route { tag, route } => {
                self.take_back(index, tag)?;
                self.route(tag, route);
            }
            ToRouter::Lease { extent, writes, legs } => {
                let node = &mut self.nodes[index];
                node.leases.set(writes, extent, (node.errors == 0).then_some(legs));
            }
            ToRouter::Revoke { ticket, extent, writes_only } => {
                self.peer(index).owe()?;
                let node = &mut self.nodes[index];
                node.leases.set(true, extent, None);
                if !writes_only {
                    node.leases.set(false, extent, None);
                }
                node.routed.revoke(ticket, extent, writes_only);
                self.note_progress(index);
            }
            ToRouter::Room => self.retry_stalled(),
            ToRouter::Feedback { tag, words } => {
                self.called(index, tag)?;
                self.feed_back(tag, words);
            }
            ToRouter::Own(own) => {
                let peer = self.peer(index);
                peer.owe()?;
                let mut data = Data::default();
                if own.op.has_data() {
                    let slice = own
                        .len
                        .try_into()
                        .ok()
                        .and_then(|len| peer.own.get(own.buffer as usize, len));
                    data = Data::stable(slice.ok_or(Fault("it named a buffer outside its pool"))?);
                }
                let node = &mut self.nodes[index];
                node.own_in_flight += 1;
                let edge = node.child(own.leg.child);
                let parent = Parent::Function { node: index, ticket: own.ticket };
                self.cross(
                    edge.as_ref().map_err(|status| *status),
                    parent,
                    own.op,
                    own.leg.offset,
                    own.len,
                    data,
                );
            }
        }
        Ok(())
    }

    /// Checks that the function holds the request that it speaks of. Says whether for an error.
    fn called(&self, index: usize, tag: Id) -> Result<bool, Fault> {
        let request = self.requests.get(tag as usize).filter(|request| request.node == index);
        match request.map(|request| request.stage) {
            Some(Stage::Called { error }) => Ok(error),
            _ => Err(Fault("it answered a request that it does not hold")),
        }
    }

    pub(crate) fn take_back(&mut self, index: usize, tag: Id) -> Result<(), Fault> {
        self.nodes[index].errors -= usize::from(self.called(index, tag)?);
        self.note_answer(tag);
        Ok(())
    }

    /// Ends a batch, and names each node whose doorbell must be rung.
    pub fn publish(&mut self, mut ring: impl FnMut(usize)) {
        for position in 0..self.attached.len() {
            let index = self.attached[position];
            if let Some(driver) = &mut self.nodes[index].driver {
                if driver.publish() {
                    ring(index);
                }
                self.recall_loans(index);
                continue;
            }
            let peer = self.peer(index);
            while let Some(message) = peer.backlog.front().copied()
                && peer.push(&message)
            {
                peer.backlog.pop_front();
            }
            if peer.channel.publish() {
                ring(index);
            }
        }
    }

    /// Asks every process for a doorbell. Returns false if there is work already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        (0..self.attached.len()).for_each(|position| self.recall_loans(self.attached[position]));
        if !self.leaving.is_empty() {
            self.forget_the_drained();
        }
        self.loans.is_empty()
            && self.events.is_empty()
            && self.deferred.is_empty()
            && self.attached.iter().all(|index| {
                let (channel, owes) = self.nodes[*index].channel();
                channel.prepare_to_sleep(owes)
            })
    }

    pub fn awake(&mut self) {
        self.attached.iter().for_each(|index| self.nodes[*index].channel().0.awake());
    }
}

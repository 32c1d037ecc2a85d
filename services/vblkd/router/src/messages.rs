//! Acts on what functions and drivers say.
//!
//! Nothing that they say is trusted. A wild route or request fails at the edge that it would
//! cross; a message that makes no sense is a [`Fault`], for which the process is detached.

use vblk_ring::{Fault, MAX_OWN, Op, Status, ToFunction, ToRouter};

use crate::node::{Driver, Node};
use crate::request::{Id, Parent, Request, Stage};
use crate::{Files, Router};

/// How many of a function's messages are taken in a turn. Small, so that a client refills its
/// queue, and the function works on that, while we are busy with the rest.
const FUNCTION_BATCH: usize = 8;
const DRIVER_BATCH: usize = 64;

impl<F: Files> Router<F> {
    /// Acts on a batch of one process's messages. Returns whether there were any.
    #[inline]
    pub(crate) fn take_messages(&mut self, index: usize) -> Result<bool, Fault> {
        let node = self.nodes.get_mut(index);
        let is_driver = matches!(node, Node::Driver(_));
        let backlog = node.ring().map_or(0, |ring| ring.backlog_len());
        if is_driver && backlog > self.requests.len() * Driver::MAX_ENTRIES {
            return Err(Fault("it answers commands that it has not read"));
        } else if !is_driver && backlog > self.requests.len() + MAX_OWN {
            return Err(Fault("it answers calls that it has not read"));
        }
        for taken in 0..if is_driver { DRIVER_BATCH } else { FUNCTION_BATCH } {
            let ring = self.nodes.get_mut(index).ring().expect("an active ring is attached");
            let Some(entry) = ring.receive()? else { return Ok(taken > 0) };
            match ToRouter::decode(entry)? {
                message if !is_driver => self.obey_function(index, message)?,
                ToRouter::Answer { tag, status } => {
                    self.take_back(index, tag)?;
                    self.take_driver_answer(tag, status);
                }
                _ => return Err(Fault("it said what only a function may")),
            }
            self.settle();
        }
        Ok(true)
    }

    fn obey_function(&mut self, index: usize, message: ToRouter) -> Result<(), Fault> {
        match message {
            ToRouter::Answer { tag, status } => {
                self.take_back(index, tag)?;
                self.take_function_answer(tag, status);
            }
            ToRouter::Route { tag, route } => {
                self.take_back(index, tag)?;
                self.route_as_told(tag, route);
            }
            ToRouter::Lease { extent, writes, legs } => {
                self.nodes.get_mut(index).expect_function().leases.set(writes, extent, Some(legs));
            }
            ToRouter::Revoke { ticket, extent, writes_only } => {
                let function = self.nodes.get_mut(index).expect_function();
                function.owe_reply()?;
                function.revoke(ticket, extent, writes_only);
                self.finish_waits(index);
            }
            ToRouter::Drain { ticket, extent } => {
                let function = self.nodes.get_mut(index).expect_function();
                function.owe_reply()?;
                function.junction.routed.revoke(ticket, extent, true);
                self.finish_waits(index);
            }
            ToRouter::Supply { ticket, tag, at, len, buffer } => {
                let data = self.part_of_call(index, tag, Op::Read, at, len)?.data.skipping(at);
                let function = self.nodes.get_mut(index).expect_function();
                function.owe_reply()?;
                self.lists.scatter(&data, &function.own_buffer(buffer, len)?);
                function.send(ToFunction::Done { ticket, status: Status::Ok }, &mut self.active);
            }
            ToRouter::Hole { tag, at, len } => {
                let data = self.part_of_call(index, tag, Op::Holes, at, len)?.data.clone();
                self.lists.note_hole(&data, at..at + len);
            }
            ToRouter::Abandon { child, routed_too } => self.abandon(index, child, routed_too)?,
            ToRouter::Room => self.retry_stalled(),
            ToRouter::Feedback { tag, words } => {
                self.check_call(index, tag)?;
                self.feed_back(tag, words);
            }
            ToRouter::Own(own) => {
                let function = self.nodes.get_mut(index).expect_function();
                let data = function.accept_own(&own)?;
                let edge = self.orphans.edge_to(&function.junction, own.leg.child);
                let edge = edge.as_ref().map_err(|status| *status);
                let parent = Parent::Function { node: index, ticket: own.ticket };
                let offset = if own.op == Op::Flush { own.buffer.into() } else { own.leg.offset };
                self.cross(edge, parent, own.op, offset, own.len, data);
            }
        }
        Ok(())
    }

    /// Checks that the process holds the request that it speaks of. Returns whether the call told
    /// of an error.
    #[inline]
    fn check_call(&self, index: usize, tag: Id) -> Result<bool, Fault> {
        let request = self.requests.get(tag).filter(|request| request.node == index);
        match request.map(|request| request.stage) {
            Some(Stage::Called { error }) => Ok(error),
            _ => Err(Fault("it answered a request that it does not hold")),
        }
    }

    /// Checks that the process holds a request of this kind, which has the part that it speaks of.
    fn part_of_call(
        &self,
        index: usize,
        tag: Id,
        op: Op,
        at: u64,
        len: u64,
    ) -> Result<&Request, Fault> {
        self.check_call(index, tag)?;
        let request = &self.requests[tag];
        let fits =
            request.op == op && at.checked_add(len).is_some_and(|it| it <= request.extent.len);
        fits.then_some(request).ok_or(Fault("it answered what was not asked"))
    }

    /// Takes a request back from the process that has answered it.
    #[inline]
    fn take_back(&mut self, index: usize, tag: Id) -> Result<(), Fault> {
        let was_error = self.check_call(index, tag)?;
        let request = &self.requests[tag];
        if was_error {
            self.nodes.get_mut(index).expect_function().leases.resume(request.extent.export);
        }
        if let Some(meters) = self.meters.as_mut().filter(|_| request.is_timed) {
            meters.note_answer(tag);
        }
        Ok(())
    }

    /// Gives a function's words to the classifier that sent it this request and waits for it.
    fn feed_back(&mut self, mut id: Id, words: [u64; 4]) {
        while let Parent::PieceOf(whole) = self.requests[id].parent {
            id = whole;
        }
        if let Parent::LegOf(above, _) = self.requests[id].parent
            && let Node::Disk(disk) = self.nodes.get_mut(self.requests[above].node)
        {
            disk.take_feedback(&self.requests[above], words);
        }
    }
}

//! Tells a mirror how long its legs have kept it waiting, and lets it stop waiting for one.
//!
//! I/O cannot be called back, so an abandoned request goes on as an *orphan* that nobody waits for.
//! Its leg gets nothing new until its orphans have ended: they could land on newer data. A client's
//! read is abandoned only if it cannot change the client's memory any more.

use std::collections::{BTreeMap, BTreeSet};

use vblk_ring::{Delay, Fault, MAX_LEGS, Op, Status, ToFunction};

use crate::data::Data;
use crate::node::{Junction, Node};
use crate::request::{Id, Parent, Request};
use crate::{Edge, Files, Router};

#[derive(Default)]
pub(crate) struct Orphans {
    /// How many there are, by node and export.
    counts: BTreeMap<(usize, u16), usize>,
    /// The mirrors that had a late leg at the last tick.
    delayed: BTreeSet<usize>,
}

impl Orphans {
    /// The edge to a child, unless that is a mirror's leg and has orphans.
    #[inline]
    pub fn edge_to(&self, junction: &Junction, child: u8) -> Result<Edge, Status> {
        let edge = junction.child(child)?;
        let is_closed = junction.has_sums && self.counts.contains_key(&(edge.node, edge.export));
        if is_closed { Err(Status::Io) } else { Ok(edge) }
    }

    pub fn note_end(&mut self, node: usize, export: u16) {
        self.counts.entry((node, export)).and_modify(|count| *count -= 1);
        self.counts.retain(|_, count| *count > 0);
    }
}

impl<F: Files> Router<F> {
    /// The mirror that waits for this request, and the child that it has gone to.
    fn mirror_above(&self, request: &Request) -> Option<(usize, usize)> {
        let index = match request.parent {
            Parent::Function { node, .. } => node,
            Parent::LegOf(above, _) => self.requests[above].node,
            _ => return None,
        };
        let Node::Function(function) = self.nodes.get(index) else { return None };
        let leads_here = |edge: &Option<Edge>| {
            edge.is_some_and(|it| (it.node, it.export) == (request.node, request.extent.export))
        };
        let child = function.junction.children.iter().take(MAX_LEGS).position(leads_here)?;
        function.junction.has_sums.then_some((index, child))
    }

    /// Counts a tick against each request to a mirror's leg, and tells the mirrors of late ones.
    pub(crate) fn report_delays(&mut self, mut ring_doorbell: impl FnMut(usize)) {
        let before = std::mem::take(&mut self.orphans.delayed).into_iter();
        let mut mirrors: BTreeMap<_, [Delay; MAX_LEGS]> =
            before.map(|index| (index, Default::default())).collect();
        let is_at_a_mirror = |it: &Request| matches!(self.nodes.get(it.node), Node::Function(node) if node.checker.is_some());
        let concerned =
            self.requests.iter().map(|(id, it)| (id, is_at_a_mirror(it), self.mirror_above(it)));
        let concerned: Vec<_> =
            concerned.filter(|(_, is_at, above)| *is_at || above.is_some()).collect();
        concerned.iter().for_each(|(id, ..)| self.requests[*id].ticks += 1);
        for (id, _, above) in concerned {
            let Some((index, child)) = above else { continue };
            let Request { parent, op, mut ticks, .. } = self.requests[id];
            // A client's request may have waited for the same leg before, for a write of metadata.
            if let (Parent::LegOf(whole, _), Delay::LATE..) = (parent, ticks) {
                ticks = self.requests[whole].ticks;
            }
            let delay = &mut mirrors.entry(index).or_default()[child];
            let longest =
                if op == Op::Flush { &mut delay.of_flushes } else { &mut delay.of_others };
            *longest = ticks.max(*longest);
        }
        for (index, delays) in mirrors {
            let Node::Function(function) = self.nodes.get_mut(index) else { continue };
            for (child, delay) in (0..).zip(delays) {
                function.balancer.set_stalled(child, delay.of_others >= Delay::LATE);
            }
            if delays.iter().any(|delay| delay.longest() >= Delay::LATE) {
                self.orphans.delayed.insert(index);
                function.send(ToFunction::Delays(delays), &mut self.active);
                if function.process.ring.as_mut().is_some_and(|ring| ring.publish()) {
                    ring_doorbell(index);
                }
            }
        }
    }

    /// Does what [`vblk_ring::ToRouter::Abandon`] asks.
    pub(crate) fn abandon(
        &mut self,
        index: usize,
        child: u8,
        routed_too: bool,
    ) -> Result<(), Fault> {
        if self.nodes.get_mut(index).expect_function().checker.is_none() {
            return Err(Fault("it said what only a mirror may"));
        }
        // A file's or a driver's buffer is copied to the client only when the read has ended.
        let is_bounced_read = |it: &Request| {
            (it.op, it.buffer.is_some()) == (Op::Read, true)
                && matches!(self.nodes.get(it.node), Node::File(_) | Node::Driver(_))
        };
        let is_meant = |(_, it): &(Id, &Request)| {
            let is_own = matches!(it.parent, Parent::Function { .. });
            (is_own || is_bounced_read(it) || routed_too && (it.op.writes() || it.op == Op::Flush))
                && self.mirror_above(it) == Some((index, child.into()))
        };
        let meant: Vec<_> = self.requests.iter().filter(is_meant).map(|(id, _)| id).collect();
        for id in meant {
            let request = &mut self.requests[id];
            let parent = std::mem::replace(&mut request.parent, Parent::Nobody);
            let Request { node, op, extent, .. } = *request;
            if op == Op::Read && matches!(parent, Parent::LegOf(..)) {
                request.data = Data::default();
            }
            *self.orphans.counts.entry((node, extent.export)).or_default() += 1;
            // A stand-in fails in its place.
            self.cross(Err(Status::Io), parent, op, extent.offset, extent.len, Data::default());
        }
        Ok(())
    }
}

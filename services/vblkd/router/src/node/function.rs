//! A function's node: its leases, its ring, and the fence that follows its death.
//!
//! A function's life here is `attach`, `serve`, `detach`, and then the end of the *fence*, when
//! all the I/O that it caused has finished. Only then may the next one be attached: otherwise a
//! dead function's write could land on top of its successor's.

use std::time::Duration;

use vblk_os::Slice;
use vblk_ring::{Call, Extent, Fault, Op, Outcome, Own, Status, ToFunction};

use super::parts::{Junction, Plan, Process};
use crate::balancer::Balancer;
use crate::buffers::BufferPool;
use crate::checker::{Check, Checker};
use crate::data::{Data, Lists};
use crate::edge::Edge;
use crate::lease::Leases;
use crate::poison::Trials;
use crate::request::{Id, Request, Stage};
use crate::ring::ActiveRings;

/// What a function shares with the router, and what it may reach.
pub struct Attachment {
    pub ring: Slice,
    /// The buffers of its own requests.
    pub own: Slice,
    /// For a function that changes data. [`crate::POOL_BYTES`] long.
    pub upper: Option<Slice>,
    /// [`crate::POOL_BYTES`] long. Shared with the function if it changes data, else private.
    pub lower: Slice,
    /// A mirror's table of sums.
    pub sums: Option<Slice>,
    pub children: Vec<Option<Edge>>,
    pub exports: usize,
}

pub(crate) struct Function {
    pub process: Process,
    pub junction: Junction,
    pub leases: Leases,
    pub trials: Trials,
    /// Set for a mirror.
    pub checker: Option<Checker>,
    pub balancer: Balancer,
    /// The buffers of its own requests.
    own: Slice,
    /// Set for a function that changes data. A buffer has the same offset here as below.
    upper: Option<Slice>,
    pub own_in_flight: usize,
    /// The process is dead, and its I/O is being waited for.
    pub is_fencing: bool,
    /// The exports whose requests keep crashing the function, in order. They fail without a call.
    barred: Vec<u16>,
}

impl Function {
    pub fn new(
        own: Slice,
        upper: Option<Slice>,
        lower: Slice,
        checker: Option<Checker>,
        leases: Leases,
    ) -> Self {
        let (buffers, has_sums) = (Some(BufferPool::new(lower)), checker.is_some());
        Self {
            process: Process::default(),
            junction: Junction { buffers, has_sums, ..Junction::default() },
            checker,
            balancer: Balancer::default(),
            leases,
            trials: Trials::default(),
            own,
            upper,
            own_in_flight: 0,
            is_fencing: false,
            barred: Vec::new(),
        }
    }

    #[inline]
    pub fn changes_data(&self) -> bool {
        self.upper.is_some()
    }

    /// Whether the data of such a request passes through the function's pools.
    #[inline]
    pub fn transforms(&self, op: Op) -> bool {
        self.changes_data() && matches!(op, Op::Read | Op::Write | Op::Zero | Op::Unmap)
    }

    /// The request's buffer as it looks from above, if the function changes its data.
    #[inline]
    pub fn upper_buffer(&self, request: &Request) -> Option<Slice> {
        request.buffer?.within(self.upper.as_ref()?, request.extent.len)
    }

    #[inline]
    pub fn plan(&mut self, request: &Request, extent: Extent) -> Plan {
        let op = request.op;
        let transforms = self.transforms(op);
        let mut plan = Plan::new(op, extent, transforms || self.junction.may_copy(request));
        plan.needs_buffer = transforms;
        // A discard's meaning is the function's to decide. Giving space back may be, too.
        let mut may_use_lease = match op {
            Op::Flush | Op::Discard => false,
            Op::Unmap if self.process.boundary != 0 => false,
            _ => !(op.writes() && self.changes_data()),
        };
        if let Some(checker) = &self.checker {
            let found = checker.look_up(op, extent, false);
            plan.len = plan.len.min(found.len);
            plan.check = found.check.unwrap_or(Check::None);
            may_use_lease &= found.check.is_some();
        }
        if may_use_lease && let Some((reach, legs)) = self.leases.find(op.writes(), extent) {
            plan.len = plan.len.min(reach);
            plan.lease = Some(legs);
        } else {
            plan.fit_to_call(op, extent.offset, self.process.boundary);
        }
        plan
    }

    /// Follows the legs of a mirror's request that is checked.
    #[inline]
    pub fn finish_check(&mut self, id: Id, request: &mut Request, lists: &Lists, now: Duration) {
        if let (Op::Read, Some(leg)) = (request.op, request.route.legs.iter().next()) {
            self.balancer.end(leg.child, request.sent_at, now);
        }
        if let (Some(checker), Some(buffers)) = (&self.checker, &self.junction.buffers) {
            checker.finish(id, request, buffers, lists);
        }
    }

    /// Does nothing while no process is attached.
    #[inline]
    pub fn send(&mut self, message: ToFunction, active: &mut ActiveRings) {
        if let Some(ring) = &mut self.process.ring {
            ring.send(message.encode(), matches!(message, ToFunction::Done { .. }), active);
        }
    }

    /// Passes a request to the process, with the outcome of its route if it had one.
    #[inline]
    pub fn call(
        &mut self,
        id: Id,
        request: &mut Request,
        outcome: Option<Outcome>,
        active: &mut ActiveRings,
    ) {
        let error = outcome.is_some_and(|it| it.status() != Status::Ok && !it.is_unverified());
        if error {
            self.leases.suspend(request.extent.export);
        }
        request.stage = Stage::Called { error };
        self.process.calls += 1;
        let buffer = request.buffer.map_or(0, |buffer| buffer.offset);
        let call = Call { tag: id, op: request.op, extent: request.extent, buffer, outcome };
        self.send(ToFunction::Call(call), active);
    }

    /// Notes a request or revoke of the function's own, which will need a reply.
    pub fn owe_reply(&mut self) -> Result<(), Fault> {
        self.process.ring.as_mut().map_or(Ok(()), |ring| ring.owe_reply())
    }

    pub fn own_buffer(&self, offset: u32, len: u64) -> Result<Slice, Fault> {
        let slice = usize::try_from(len).ok().and_then(|len| self.own.get(offset as usize, len));
        slice.ok_or(Fault("it named a buffer outside its pool"))
    }

    /// Checks and counts a request of the function's own, and returns its data.
    pub fn accept_own(&mut self, own: &Own) -> Result<Data, Fault> {
        self.owe_reply()?;
        let mut data = Data::default();
        if own.op.has_data() {
            data = Data::stable(self.own_buffer(own.buffer, own.len)?);
        }
        self.own_in_flight += 1;
        Ok(data)
    }

    /// Drops an extent's leases. [`Self::finish_waits`] replies when its routed requests are gone.
    pub fn revoke(&mut self, ticket: u32, extent: Extent, writes_only: bool) {
        self.leases.set(true, extent, None);
        if !writes_only {
            self.leases.set(false, extent, None);
        }
        self.junction.routed.revoke(ticket, extent, writes_only);
    }

    /// Ends the revokes, or the fence, that nothing holds up any more. Returns true for the fence.
    #[inline]
    pub fn finish_waits(&mut self, active: &mut ActiveRings) -> bool {
        while let Some(ticket) = self.junction.routed.finished_revoke() {
            self.send(ToFunction::Done { ticket, status: Status::Ok }, active);
        }
        let is_fenced =
            self.is_fencing && self.own_in_flight == 0 && self.junction.routed.is_empty();
        if is_fenced {
            self.is_fencing = false;
        }
        is_fenced
    }

    /// Forgets what the dead process has said. Returns the requests that wait for a buffer and
    /// must start over.
    pub fn begin_fence(&mut self) -> Vec<Id> {
        self.is_fencing = true;
        self.leases.clear();
        self.junction.routed.forget_revokes();
        // Those that wait for a private copy are routed already, and go on.
        let buffers = self.junction.buffers.as_mut().filter(|_| self.upper.is_some());
        buffers.map(BufferPool::take_waiting).unwrap_or_default()
    }

    pub fn bar(&mut self, mut exports: Vec<u16>) {
        exports.sort_unstable();
        self.barred = exports;
    }

    #[inline]
    pub fn is_barred(&self, export: u16) -> bool {
        self.barred.binary_search(&export).is_ok()
    }

    /// Forgets an export that nothing uses any more, so that its number can be used again.
    pub fn withdraw(&mut self, export: u16) {
        self.leases.clear_export(export);
        self.barred.retain(|barred| *barred != export);
    }
}

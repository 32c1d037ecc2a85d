//! A request that has reached the function, and what can become of it.

#![allow(unsafe_code)]

use std::cell::Cell;

use vblk_ring::{Extent, Leg, Legs, Op, Outcome, Route, Status, ToRouter};

use crate::own_pool::{BUFFER_BYTES, OwnPool};
use crate::rings::FIRST_RING;
use crate::{Context, Ticket};

pub struct Call {
    pub op: Op,
    pub extent: Extent,
    /// Set if the request has been below, by a lease or a [`Reply::Route`], and a leg failed;
    /// or, for a function that changes data, if a read has arrived in the lower pool.
    pub outcome: Option<Outcome>,
    /// The ring that it came by, and that all about it goes back by.
    ring: usize,
    tag: u32,
    buffer: u32,
    /// The request is below, or its buffers are lent out.
    busy: Cell<bool>,
    cx: Context,
}

#[derive(Clone, Copy, Debug)]
pub enum Reply {
    Done(Status),
    /// Send it to these legs; with none, a read returns zeros. An error comes as a new call.
    Route(Legs),
    /// The same, turning a discard into zeros that may be unmapped.
    RouteAsZeros(Legs),
}

impl From<Result<(), Status>> for Reply {
    fn from(result: Result<(), Status>) -> Self {
        Self::Done(result.into())
    }
}

impl Call {
    pub(crate) fn new(cx: Context, ring: usize, call: vblk_ring::Call) -> Self {
        let vblk_ring::Call { tag, op, extent, buffer, outcome } = call;
        Self { op, extent, outcome, ring, tag, buffer, busy: Cell::new(false), cx }
    }

    pub(crate) fn reply(self, reply: Reply) {
        let route = |legs, as_zeros| Route { legs, as_zeros, resume: None };
        self.cx.send(
            self.ring,
            match reply {
                Reply::Done(status) => ToRouter::Answer { tag: self.tag, status },
                Reply::Route(legs) => ToRouter::Route { tag: self.tag, route: route(legs, false) },
                Reply::RouteAsZeros(legs) => {
                    ToRouter::Route { tag: self.tag, route: route(legs, true) }
                }
            },
        );
    }

    /// Leaves words for the classifier of a disk that sits on this node, if it has asked to be
    /// called again for this request. Of a request in several calls, it gets the last words given.
    pub fn feed_back(&self, words: [u64; 4]) {
        assert!(!self.busy.get(), "one thing at a time with a call");
        self.cx.send(self.ring, ToRouter::Feedback { tag: self.tag, words });
    }

    /// Sends the request to these legs and waits for them. It still needs a reply.
    pub async fn send(&self, legs: Legs) -> Outcome {
        assert!(!self.busy.replace(true), "one thing at a time with a call");
        let ticket = self.cx.scheduler().ticket();
        let route = Route { legs, as_zeros: false, resume: Some(ticket.number()) };
        self.cx.send(self.ring, ToRouter::Route { tag: self.tag, route });
        let outcome = ticket.outcome().await;
        self.busy.set(false);
        outcome
    }

    /// Whether it has come from the worker that does the function's own requests. The kernel tells
    /// only one caller that a write-back has failed, so no other worker may be sent on with a flush.
    #[doc(hidden)]
    pub fn may_route_a_flush(&self) -> bool {
        self.ring == FIRST_RING
    }

    /// As [`Context::request`], but a write goes through the worker that this call came from. A
    /// mirror puts writes to one block in order only if they come through the same worker.
    #[doc(hidden)]
    pub fn request(&self, op: Op, child: u8, offset: u64, len: u64) -> Ticket {
        assert!(!op.has_data());
        let ring = if op == Op::Flush { FIRST_RING } else { self.ring };
        self.cx.own_by(ring, op, Leg { child, offset }, len, 0)
    }

    /// Gives a read its bytes from `at` on. It still needs a reply.
    #[doc(hidden)]
    pub async fn supply(&self, mut at: u64, bytes: &[u8]) -> Result<(), Status> {
        let own = self.cx.0.own.take_for(OwnPool::NO_CHILD).await?;
        for part in bytes.chunks(BUFFER_BYTES as usize) {
            own.bytes(part.len())?.write(0, part);
            let (tag, len, buffer) = (self.tag, part.len() as u64, own.offset);
            self.cx
                .ask(self.ring, |ticket| ToRouter::Supply { ticket, tag, at, len, buffer })
                .await?;
            at += len;
        }
        Ok(())
    }

    /// Tells an [`Op::Holes`] of a hole that begins `at` bytes into it. It still needs a reply.
    #[doc(hidden)]
    pub fn note_hole(&self, at: u64, len: u64) {
        self.cx.send(self.ring, ToRouter::Hole { tag: self.tag, at, len });
    }

    /// For a function that changes data: lends `change` the source and the target, which are
    /// the upper and the lower buffer for a write, and the reverse for a read.
    pub fn transform(&self, change: impl FnOnce(&[u8], &mut [u8])) {
        let (upper, lower) = self.cx.0.pools.as_ref().expect("a function that changes data");
        let (from, to) = match self.op {
            Op::Write => (upper, lower),
            Op::Read => (lower, upper),
            op => panic!("{op:?} has no data"),
        };
        let len = self.extent.len.try_into().unwrap_or(usize::MAX);
        let [from, to] = [from, to].map(|pool| pool.slice(self.buffer as usize, len));
        assert!(!self.busy.replace(true), "one thing at a time with a call");
        // SAFETY: the two slices are in bounds of two separate mappings. The router, which is
        // trusted, gives a buffer to one request at a time and leaves it alone while the request
        // is with us; `busy` rules out that it is below or already lent.
        let (source, target) = unsafe {
            (
                std::slice::from_raw_parts(from.as_ptr(), len),
                std::slice::from_raw_parts_mut(to.as_ptr(), len),
            )
        };
        change(source, target);
        self.busy.set(false);
    }
}

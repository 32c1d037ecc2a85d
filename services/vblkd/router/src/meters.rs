//! Counts every request at each node, and times some of them hop by hop.
//!
//! Reading the clock at each hop would cost more than routing does. So only a sample is timed, for
//! the nodes' histograms, unless a trace is on. All that a timed request leads to is timed too.

use std::time::Duration;

use vblk_ring::{Extent, Status};

use crate::counters::nanoseconds;
use crate::node::Node;
use crate::request::{Id, Parent, Request, Requests};
use crate::trace::{Mark, Recorder};
use crate::{Class, Counters, Place, Span, Traces, Visit};

/// The time between two samples of a busy source of requests.
const SPACING: Duration = Duration::from_millis(2);
/// After this long the next request is sampled, however few have come.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// Picks by count rather than by time, which would favour the first request of each batch.
#[derive(Default)]
struct Sampler {
    seen: u32,
    stride: u32,
    overdue: Duration,
}

impl Sampler {
    /// How many requests this one stands for: zero unless it is sampled.
    #[inline]
    fn weigh(&mut self, now: Duration) -> u32 {
        self.seen += 1;
        if self.seen < self.stride && now < self.overdue {
            return 0;
        }
        let took = (now + LONGEST_GAP).saturating_sub(self.overdue).as_nanos();
        let wanted = u128::from(self.seen) * SPACING.as_nanos() / took.max(1);
        // Odd, so as not to keep step with a queue.
        self.stride = wanted.min(2 * u128::from(self.seen)).try_into().unwrap_or(0) | 1;
        self.overdue = now + LONGEST_GAP;
        std::mem::take(&mut self.seen)
    }
}

#[derive(Clone, Copy, Default)]
struct Timing {
    weight: u32,
    span: Span,
    /// The span is not its own, but that of the whole that it is a piece of, or of its disk.
    is_part: bool,
    called: u64,
}

pub struct Meters {
    pub counters: Counters,
    pub(crate) recorder: Recorder,
    clock: fn() -> Duration,
    /// By request.
    timings: Vec<Timing>,
    /// By node, for the requests that begin there.
    samplers: Vec<Sampler>,
}

impl Meters {
    /// `clock` must be the one that [`crate::Router::begin`] is told.
    pub fn new(counters: Counters, traces: Traces, worker: usize, clock: fn() -> Duration) -> Self {
        let recorder = Recorder::new(traces, worker);
        Self { counters, recorder, clock, timings: Vec::new(), samplers: Vec::new() }
    }

    fn now(&self) -> u64 {
        nanoseconds((self.clock)())
    }

    /// Records a span that has nothing inside it.
    fn record_inside(&mut self, outer: Span, place: Place, start: u64, end: u64) {
        let id = self.recorder.new_id();
        let parent = outer.id;
        self.recorder.record(Span { id, parent, place, start, end, failed: false, ..outer });
    }

    /// Decides whether to time a request that a disk's client or a function has made.
    #[inline]
    pub(crate) fn mark(&mut self, node: usize, now: Duration) -> Mark {
        if self.samplers.len() <= node {
            self.samplers.resize_with(node + 1, Sampler::default);
        }
        let span = if self.recorder.wants(node) { self.recorder.new_id() } else { 0 };
        Mark { weight: self.samplers[node].weigh(now), span }
    }

    /// Counts a request that is new to `node`, and starts to time it if its parent is timed.
    /// `mark_of_visit` gives the mark that a client's request got at its disk.
    #[inline]
    pub(crate) fn note_arrival(
        &mut self,
        id: Id,
        requests: &mut Requests,
        node: &Node,
        now: Duration,
        mark_of_visit: impl FnOnce() -> Mark,
    ) {
        let request = &requests[id];
        let Some(class) = Class::of(request.op).filter(|_| !matches!(node, Node::Vacant)) else {
            return;
        };
        // A classifier may move a piece on to another node.
        let is_here = |whole: Id| requests[whole].node == request.node;
        let is_part = matches!(node, Node::Disk(_))
            || matches!(request.parent, Parent::PieceOf(whole) if is_here(whole));
        if !is_part {
            self.counters.count_arrival(request.node, class, request.extent.len);
        }
        let mark = match request.parent {
            Parent::Client { .. } => mark_of_visit(),
            Parent::Function { node, .. } => self.mark(node, now),
            Parent::Nobody => Mark::default(),
            Parent::PieceOf(above) | Parent::LegOf(above, _) => {
                if !requests[above].is_timed {
                    return;
                }
                let Timing { weight, span, .. } = self.timings[above as usize];
                Mark { weight, span: span.id }
            }
        };
        if mark != Mark::default() {
            let place = if matches!(node, Node::File(_)) { Place::File } else { Place::Router };
            self.start_timing(id, &mut requests[id], mark, class, place, is_part);
        }
    }

    #[cold]
    fn start_timing(
        &mut self,
        id: Id,
        request: &mut Request,
        mark: Mark,
        class: Class,
        place: Place,
        is_part: bool,
    ) {
        let Request { node, extent: Extent { offset, len, .. }, .. } = *request;
        let span = Span {
            id: if is_part || mark.span == 0 { mark.span } else { self.recorder.new_id() },
            parent: mark.span,
            start: self.now(),
            place,
            node,
            class,
            offset,
            len,
            ..Span::default()
        };
        self.timings.resize(self.timings.len().max(id as usize + 1), Timing::default());
        self.timings[id as usize] = Timing { weight: mark.weight, span, is_part, called: 0 };
        request.is_timed = true;
    }

    /// Notes that a timed request has been passed to a process.
    #[cold]
    pub(crate) fn note_call(&mut self, id: Id) {
        self.timings[id as usize].called = self.now();
    }

    /// Notes that a process has answered a timed request.
    #[cold]
    pub(crate) fn note_answer(&mut self, id: Id) {
        let Timing { span, called, .. } = self.timings[id as usize];
        if span.id != 0 {
            self.record_inside(span, Place::Process, called, self.now());
        }
    }

    /// Notes that a timed request has ended. Its parent may hear of that only after other legs
    /// have been served.
    #[cold]
    pub(crate) fn note_end(&mut self, id: Id) {
        self.timings[id as usize].span.end = self.now();
    }

    /// Records a timed request that has left the table.
    #[cold]
    pub(crate) fn finish_timing(&mut self, id: Id, parent: Parent, status: Status) {
        let Timing { weight, mut span, is_part: false, .. } = self.timings[id as usize] else {
            return;
        };
        span.failed = status != Status::Ok;
        if span.end == 0 {
            span.end = self.now();
        }
        let time = span.end.saturating_sub(span.start);
        self.counters.count_sample(span.node, span.class, time, weight);
        self.recorder.record(span);
        if let Parent::Function { node, .. } = parent {
            self.recorder.record(Span {
                id: span.parent,
                parent: 0,
                node,
                place: Place::Own,
                ..span
            });
        }
    }

    /// Records a client's request that has ended, if it is traced.
    #[inline]
    pub(crate) fn finish_visit(&mut self, visit: &Visit, status: Status) {
        if visit.mark.span != 0
            && let Some(class) = Class::of(visit.op)
        {
            let (offset, len) =
                if class == Class::Flush { (0, 0) } else { (visit.offset, visit.len) };
            let start = nanoseconds(visit.arrived);
            let span = Span {
                id: visit.mark.span,
                node: visit.disk,
                failed: status != Status::Ok,
                end: self.now(),
                class,
                offset,
                len,
                start,
                ..Span::default()
            };
            if !visit.waited.is_zero() {
                self.record_inside(span, Place::Limit, start, start + nanoseconds(visit.waited));
            }
            self.recorder.record(span);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_few_stand_for_all_and_resume_after_a_burst() {
        let mut sampler = Sampler::default();
        let weights = (0..1_000_000).map(|micros| sampler.weigh(Duration::from_micros(micros)));
        let weights: Vec<_> = weights.filter(|weight| *weight > 0).collect();
        assert!((450..550).contains(&weights.len()), "{}", weights.len());
        assert_eq!(weights.iter().sum::<u32>() + sampler.seen, 1_000_000);
        assert!((2..9).all(|seconds| sampler.weigh(Duration::from_secs(seconds)) > 0));
    }
}

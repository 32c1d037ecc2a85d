//! Counts every request at each node, and times some of them hop by hop.
//!
//! Reading the clock at each hop would cost more than routing does. So only a sample is timed, for
//! the nodes' histograms, unless a trace is on. All that a timed request leads to is timed too.

use std::time::Duration;

use vblk_ring::{Extent, Op, Status};

use crate::counters::nanoseconds;
use crate::flow::Parent;
use crate::trace::Recorder;
use crate::{Class, Counters, Files, Id, Place, Router, Span, Traces, Visit};

/// The time between two samples of a busy source of requests.
const SPACING: Duration = Duration::from_millis(2);
/// After this long the next request is sampled, however few have come.
const PATIENCE: Duration = Duration::from_millis(100);

/// Picks by count rather than by time, which would favour the first request of each batch.
#[derive(Default)]
pub(crate) struct Sampler {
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
        let took = (now + PATIENCE).saturating_sub(self.overdue).as_nanos();
        let wanted = u128::from(self.seen) * SPACING.as_nanos() / took.max(1);
        // Odd, so as not to keep step with a queue.
        self.stride = wanted.min(2 * u128::from(self.seen)).try_into().unwrap_or(0) | 1;
        self.overdue = now + PATIENCE;
        std::mem::take(&mut self.seen)
    }
}

/// Why a request is timed, as it passes that on to those that it leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    weight: u32,
    /// The span that theirs lie in, or zero if it is not traced.
    span: u64,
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
}

impl Meters {
    /// `clock` must be the one that [`Router::begin`] is told.
    pub fn new(counters: Counters, traces: Traces, worker: usize, clock: fn() -> Duration) -> Self {
        Self { counters, recorder: Recorder::new(traces, worker), clock, timings: Vec::new() }
    }

    fn now(&self) -> u64 {
        nanoseconds((self.clock)())
    }

    /// Records a span that has nothing inside it.
    fn record_inside(&mut self, outer: Span, place: Place, start: u64, end: u64) {
        let (id, parent) = (self.recorder.new_id(), outer.id);
        self.recorder.record(Span { id, parent, place, start, end, failed: false, ..outer });
    }
}

impl<F: Files> Router<F> {
    /// Decides on a request that a disk's client or a function has made.
    #[inline]
    pub(crate) fn mark_from(&mut self, node: usize) -> Mark {
        let Some(meters) = &mut self.meters else { return Mark::default() };
        let span = if meters.recorder.wants(node) { meters.recorder.new_id() } else { 0 };
        Mark { weight: self.nodes[node].sampler.weigh(self.now), span }
    }

    /// Takes note of a request that is new to its node.
    #[inline]
    pub(crate) fn meet(&mut self, id: Id) {
        let (Some(meters), request) = (&self.meters, &self.requests[id as usize]) else { return };
        let (Some(node), Some(class)) = (self.nodes.get(request.node), Class::of(request.op))
        else {
            return;
        };
        // A classifier may move a piece on to another node.
        let is_here = |whole: Id| self.requests[whole as usize].node == request.node;
        let is_part = node.steering.is_some()
            || matches!(request.parent, Parent::PieceOf(whole) if is_here(whole));
        if !is_part {
            meters.counters.count_arrival(request.node, class, request.extent.len, node.is_shared);
        }
        let mark = match request.parent {
            Parent::Client { .. } => self.gates.mark_of(id),
            Parent::Function { node, .. } => self.mark_from(node),
            Parent::PieceOf(above) | Parent::LegOf(above, _) => {
                if !self.requests[above as usize].is_timed {
                    return;
                }
                let Timing { weight, span, .. } = meters.timings[above as usize];
                Mark { weight, span: span.id }
            }
        };
        if mark != Mark::default() {
            self.start_timing(id, mark, class, is_part);
        }
    }

    #[cold]
    fn start_timing(&mut self, id: Id, mark: Mark, class: Class, is_part: bool) {
        let (Some(meters), request) = (&mut self.meters, &mut self.requests[id as usize]) else {
            return;
        };
        let (node, Extent { offset, len, .. }) = (request.node, request.extent);
        let span = Span {
            id: if is_part || mark.span == 0 { mark.span } else { meters.recorder.new_id() },
            parent: mark.span,
            place: if self.nodes[node].file.is_some() { Place::File } else { Place::Router },
            start: meters.now(),
            node,
            class,
            offset,
            len,
            ..Span::default()
        };
        meters.timings.resize(meters.timings.len().max(id as usize + 1), Timing::default());
        meters.timings[id as usize] = Timing { weight: mark.weight, span, is_part, called: 0 };
        request.is_timed = true;
    }

    /// Counts a request that a function's lease table has been asked about.
    #[inline]
    pub(crate) fn note_lookup(&self, node: usize, op: Op, is_hit: bool) {
        if let Some(meters) = self.meters.as_ref().filter(|_| op.has_data()) {
            meters.counters.count_lookup(node, is_hit);
        }
    }

    #[inline]
    fn if_timed(&mut self, id: Id, note: impl FnOnce(&mut Meters, usize)) {
        if self.requests[id as usize].is_timed
            && let Some(meters) = &mut self.meters
        {
            note(meters, id as usize);
        }
    }

    #[inline]
    pub(crate) fn note_call(&mut self, id: Id) {
        self.if_timed(id, |meters, id| meters.timings[id].called = meters.now());
    }

    #[inline]
    pub(crate) fn note_answer(&mut self, id: Id) {
        self.if_timed(id, |meters, id| {
            let Timing { span, called, .. } = meters.timings[id];
            if span.id != 0 {
                meters.record_inside(span, Place::Process, called, meters.now());
            }
        });
    }

    /// Its parent may hear of it only after other legs have been served.
    #[inline]
    pub(crate) fn note_end(&mut self, id: Id) {
        self.if_timed(id, |meters, id| meters.timings[id].span.end = meters.now());
    }

    /// For a timed request that has left the table.
    #[cold]
    pub(crate) fn finish_timing(&mut self, id: Id, parent: Parent, status: Status) {
        let Some(meters) = &mut self.meters else { return };
        let Timing { weight, mut span, is_part: false, .. } = meters.timings[id as usize] else {
            return;
        };
        span.failed = status != Status::Ok;
        if span.end == 0 {
            span.end = meters.now();
        }
        let time = span.end.saturating_sub(span.start);
        meters.counters.count_sample(span.node, span.class, time, weight);
        meters.recorder.record(span);
        if let Parent::Function { node, .. } = parent {
            let (id, place) = (span.parent, Place::Own);
            meters.recorder.record(Span { id, parent: 0, node, place, ..span });
        }
    }

    /// For a client's request that has ended.
    #[inline]
    pub(crate) fn finish_visit(&mut self, visit: &Visit, status: Status) {
        if visit.mark.span != 0
            && let (Some(meters), Some(class)) = (&mut self.meters, Class::of(visit.op))
        {
            let (id, node, start) = (visit.mark.span, visit.disk, nanoseconds(visit.arrived));
            let (offset, len) =
                if class == Class::Flush { (0, 0) } else { (visit.offset, visit.len) };
            let (end, failed) = (meters.now(), status != Status::Ok);
            let span = Span { id, node, class, failed, offset, len, start, end, ..Span::default() };
            if !visit.waited.is_zero() {
                meters.record_inside(span, Place::Limit, start, start + nanoseconds(visit.waited));
            }
            meters.recorder.record(span);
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

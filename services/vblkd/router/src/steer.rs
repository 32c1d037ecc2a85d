//! A disk's own node, where its classifier is the source of routes.
//!
//! A request stays with the classifier that first routed it, so one can be swapped under load.

use std::rc::Rc;

use vblk_ring::{Extent, Leg, Legs, Op, Outcome, Route, Status};

use crate::classifier::{Classifier, INSTRUCTIONS, Verdict, View};
use crate::flow::Parent;
use crate::{Event, Files, Id, Router};

/// The instructions after which a disk's further requests wait for the next turn, and what a call
/// counts as besides its own. One large request can be cut into a great many.
const IN_A_TURN: u32 = 50_000;
const A_CALL: u32 = 100;

#[derive(Default)]
pub(crate) struct Steering {
    pub classifier: Option<Rc<Classifier>>,
    pub size: u64,
    /// It has a classifier that may not run.
    is_stopped: bool,
    /// A turn's number, and what has been spent in it.
    spent: (u64, u32),
}

impl Steering {
    /// Whether requests may go straight to the first node.
    pub fn is_absent(&self) -> bool {
        self.classifier.is_none() && !self.is_stopped
    }
}

/// What is kept of a request from one call to the next.
pub(crate) struct Pass {
    classifier: Rc<Classifier>,
    hop: u32,
    budget: u32,
    feedback: [u64; 4],
    saved: [u64; 4],
}

impl<F: Files> Router<F> {
    /// Takes effect for the next request. The disk must have been set.
    pub fn set_classifier(&mut self, disk: usize, classifier: Option<Classifier>) {
        self.events
            .retain(|it| !matches!(it, Event::ClassifierStopped { node, .. } if *node == disk));
        let node = self.define(disk);
        node.boundary = classifier.as_ref().map_or(0, |it| it.boundary);
        let steering = node.steering.get_or_insert_default();
        (steering.classifier, steering.is_stopped) = (classifier.map(Rc::new), false);
    }

    /// Has a disk behave as if its classifier had broken a rule.
    pub fn stop_classifier(&mut self, disk: usize) {
        self.define(disk).steering.get_or_insert_default().is_stopped = true;
    }

    /// Takes up the requests that had to wait for this turn. It precedes the turn's submissions, which
    /// would otherwise overtake them for ever. Returns whether there were any.
    #[inline]
    pub fn resume(&mut self) -> bool {
        let count = self.deferred.len();
        for _ in 0..count {
            self.deferred.pop_front().into_iter().for_each(|id| self.arrive(id));
        }
        let has_probed = self.look_for_room();
        self.settle();
        count > 0 || has_probed
    }

    pub(crate) fn steer(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        let node = &mut self.nodes[request.node];
        let steering = node.steering.as_mut().expect("a disk's node");
        request.sent_as = None;
        let legs = match &steering.classifier {
            // Whatever this classifier or an earlier one did, the flush covers it.
            _ if request.op == Op::Flush => {
                node.children.iter().zip(0..).map(|(_, child)| Leg { child, offset: 0 }).collect()
            }
            _ if steering.is_stopped => return self.end(id, Status::Io),
            None => Legs::one(0, request.extent.offset),
            Some(_) if request.op == Op::Holes => return self.end(id, Status::Ok),
            Some(_) if request.op.is_query() => return self.end(id, Status::HasData),
            Some(_) if steering.spent.0 == self.turn && steering.spent.1 > IN_A_TURN => {
                return self.deferred.push_back(id);
            }
            Some(classifier) => {
                let (classifier, (hop, feedback, saved)) = (classifier.clone(), Default::default());
                let pass = Pass { classifier, hop, budget: INSTRUCTIONS, feedback, saved };
                return self.classify(id, pass, None);
            }
        };
        self.route(id, Route { legs, ..Route::default() });
    }

    /// The legs of a request that was routed from a disk's node have finished.
    pub(crate) fn steer_again(&mut self, id: Id, pass: Option<u32>, outcome: Outcome) {
        match pass.map(|key| self.passes.remove(key as usize)) {
            // It waits for room, and then starts over.
            Some(_) if outcome.iter().any(|(_, it)| it == Status::Full) => {
                self.end(id, Status::Full)
            }
            Some(pass) => self.classify(id, pass, Some(outcome)),
            None if self.requests[id as usize].op == Op::Holes => self.end(id, Status::Ok),
            None => self.end(id, outcome.status()),
        }
    }

    #[inline]
    fn classify(&mut self, id: Id, mut pass: Pass, last: Option<Outcome>) {
        if pass.classifier.is_stopped.get() {
            return self.end(id, Status::Io);
        }
        let request = &mut self.requests[id as usize];
        let (op, extent, disk) = (request.op, request.extent, request.node);
        let node = &mut self.nodes[disk];
        let steering = node.steering.as_mut().expect("a disk's node");
        let mut view = View {
            op: op as u32,
            hop: pass.hop,
            offset: extent.offset,
            len: extent.len,
            disk_size: steering.size,
            nodes: node.children.len().try_into().unwrap_or(0),
            status: last.map_or(0, |it| it.status() as u32),
            feedback: std::mem::take(&mut pass.feedback),
            saved: pass.saved,
            ..View::default()
        };
        for (to, (_, status)) in view.statuses.iter_mut().zip(last.iter().flat_map(Outcome::iter)) {
            *to = status as u8;
        }
        let before = pass.budget;
        let verdict = pass.classifier.run(op, &mut view, &node.children, &mut pass.budget);
        let earlier = if steering.spent.0 == self.turn { steering.spent.1 } else { 0 };
        steering.spent = (self.turn, earlier.saturating_add(A_CALL + before - pass.budget));
        match verdict {
            Ok(Verdict::Send { op: sent_as, legs, again }) => {
                // With nothing to do here afterwards, the request itself moves on, and needs no leg.
                // Not after an earlier hop: the flush of a write-through has to cover that too.
                if let (Some(Leg { child, offset }), 1, false) =
                    (legs.iter().next(), legs.len(), again)
                    && pass.hop == 0
                    && let Ok(edge) = node.child(child)
                    && edge.stops(sent_as, offset, extent.len).is_none()
                {
                    (request.node, request.op, request.sent_as) = (edge.node, sent_as, None);
                    request.extent = Extent { export: edge.export, offset, len: extent.len };
                    return self.start(id);
                }
                request.sent_as = Some(sent_as);
                let resume = again.then(|| {
                    let key =
                        self.passes.insert(Pass { hop: pass.hop + 1, saved: view.saved, ..pass });
                    key.try_into().expect("there are no more passes than requests")
                });
                self.route(id, Route { legs, resume, as_zeros: false });
            }
            Ok(Verdict::Done(status)) => {
                // The buffers may still hold what an earlier request left there.
                if (op, status) == (Op::Read, Status::Ok)
                    && last.is_none_or(|it| it.status() != status)
                {
                    self.lists.slices(&request.data, extent.len).for_each(|slice| slice.zero());
                }
                self.end(id, status);
            }
            Err(reason) => {
                pass.classifier.is_stopped.set(true);
                if steering.classifier.as_ref().is_some_and(|it| Rc::ptr_eq(it, &pass.classifier)) {
                    self.events.push(Event::ClassifierStopped { node: disk, reason });
                }
                self.end(id, Status::Io);
            }
        }
    }

    /// Gives a function's words to the classifier that sent it this request and waits for it.
    pub(crate) fn feed_back(&mut self, mut id: Id, words: [u64; 4]) {
        while let Parent::PieceOf(whole) = self.requests[id as usize].parent {
            id = whole;
        }
        if let Parent::LegOf(above, _) = self.requests[id as usize].parent
            && let above = &self.requests[above as usize]
            && self.nodes[above.node].steering.is_some()
            && let Some(key) = above.route.resume
        {
            self.passes[key as usize].feedback = words;
        }
    }
}

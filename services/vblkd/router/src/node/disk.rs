//! A disk's own node, where its classifier is the source of routes.
//!
//! A request stays with the classifier that first routed it, so one can be swapped under load.

use std::rc::Rc;

use slab::Slab;
use vblk_ring::{Extent, Leg, Legs, Op, Outcome, Route, Status};

use super::parts::{Junction, Plan};
use crate::classifier::{Classifier, INSTRUCTIONS, Verdict, View};
use crate::data::Lists;
use crate::request::Request;

/// The instructions after which a disk's further requests wait for the next turn, and what a call
/// counts as besides its own. One large request can be cut into a great many.
const INSTRUCTIONS_PER_TURN: u32 = 50_000;
const INSTRUCTIONS_PER_CALL: u32 = 100;

/// What is to happen to a request at a disk's node.
pub(crate) enum Decision {
    End(Status),
    Route(Route),
    /// Nothing is left to do here, so the request itself moves on to this node, and needs no leg.
    /// Its operation and extent have been changed to suit.
    MoveTo(usize),
    /// The classifier has had its share of this turn.
    Defer,
    /// The disk's classifier has just broken this rule. The request fails.
    Stop(String),
}

/// What is kept of a request from one call of its classifier to the next.
struct Pass {
    classifier: Rc<Classifier>,
    hop: u32,
    budget: u32,
    feedback: [u64; 4],
    saved: [u64; 4],
}

#[derive(Default)]
pub(crate) struct Disk {
    pub junction: Junction,
    pub size: u64,
    pub has_failed: bool,
    classifier: Option<Rc<Classifier>>,
    /// It has a classifier that may not run.
    is_stopped: bool,
    /// The requests that will come back to their classifier, by their route's `resume`.
    passes: Slab<Pass>,
    /// The last turn in which the classifier ran, and the instructions that it spent in that.
    turn: u64,
    spent: u32,
}

impl Disk {
    pub fn set_classifier(&mut self, classifier: Option<Classifier>) {
        self.classifier = classifier.map(Rc::new);
        self.is_stopped = false;
    }

    pub fn stop_classifier(&mut self) {
        self.is_stopped = true;
    }

    /// Whether requests must pass this node. Otherwise they go straight to the first child.
    #[inline]
    pub fn has_classifier(&self) -> bool {
        self.classifier.is_some() || self.is_stopped
    }

    #[inline]
    pub fn plan(&self, request: &Request, extent: Extent) -> Plan {
        let mut plan = Plan::new(request.op, extent, self.junction.may_copy(request));
        if let Some(classifier) = self.classifier.as_ref().filter(|_| !request.op.is_query()) {
            plan.stop_at_boundary(extent.offset, classifier.boundary);
        }
        plan
    }

    /// Decides on a request that has arrived in this `turn`.
    #[inline]
    pub fn steer(&mut self, request: &mut Request, turn: u64, lists: &Lists) -> Decision {
        request.sent_as = None;
        let legs = match &self.classifier {
            // Whatever this classifier or an earlier one did, the flush covers it.
            _ if request.op == Op::Flush => {
                let children = self.junction.children.iter().zip(0..);
                children.map(|(_, child)| Leg { child, offset: 0 }).collect()
            }
            _ if self.is_stopped => return Decision::End(Status::Io),
            None => Legs::one(0, request.extent.offset),
            Some(_) if request.op == Op::Holes => return Decision::End(Status::Ok),
            Some(_) if request.op.is_query() => return Decision::End(Status::HasData),
            Some(_) if self.spent_in(turn) > INSTRUCTIONS_PER_TURN => return Decision::Defer,
            Some(classifier) => {
                let pass = Pass {
                    classifier: classifier.clone(),
                    hop: 0,
                    budget: INSTRUCTIONS,
                    feedback: [0; 4],
                    saved: [0; 4],
                };
                return self.classify(request, pass, None, turn, lists);
            }
        };
        Decision::Route(Route { legs, ..Route::default() })
    }

    /// Decides on a request whose legs have finished.
    #[inline]
    pub fn steer_again(&mut self, request: &mut Request, turn: u64, lists: &Lists) -> Decision {
        let outcome = request.outcome;
        match request.route.resume.map(|key| self.passes.remove(key as usize)) {
            // It waits for room, and then starts over.
            Some(_) if outcome.iter().any(|(_, status)| status == Status::Full) => {
                Decision::End(Status::Full)
            }
            Some(pass) => self.classify(request, pass, Some(outcome), turn, lists),
            None if request.op == Op::Holes => Decision::End(Status::Ok),
            None => Decision::End(outcome.status()),
        }
    }

    /// Keeps a function's words for the next call about a routed request, if there will be one.
    pub fn take_feedback(&mut self, request: &Request, words: [u64; 4]) {
        if let Some(key) = request.route.resume {
            self.passes[key as usize].feedback = words;
        }
    }

    fn spent_in(&self, turn: u64) -> u32 {
        if self.turn == turn { self.spent } else { 0 }
    }

    /// What the classifier is shown. `last` is the outcome of the hop before.
    #[inline]
    fn view(&self, request: &Request, pass: &mut Pass, last: Option<Outcome>) -> View {
        let mut view = View {
            op: request.op as u32,
            hop: pass.hop,
            offset: request.extent.offset,
            len: request.extent.len,
            disk_size: self.size,
            nodes: self.junction.children.len().try_into().unwrap_or(0),
            status: last.map_or(0, |it| it.status() as u32),
            feedback: std::mem::take(&mut pass.feedback),
            saved: pass.saved,
            ..View::default()
        };
        for (to, (_, status)) in view.statuses.iter_mut().zip(last.iter().flat_map(Outcome::iter)) {
            *to = status as u8;
        }
        view
    }

    #[inline]
    fn classify(
        &mut self,
        request: &mut Request,
        mut pass: Pass,
        last: Option<Outcome>,
        turn: u64,
        lists: &Lists,
    ) -> Decision {
        if pass.classifier.is_stopped.get() {
            return Decision::End(Status::Io);
        }
        let Request { op, extent: Extent { len, .. }, .. } = *request;
        let mut view = self.view(request, &mut pass, last);
        let budget_before = pass.budget;
        let verdict = pass.classifier.run(op, &mut view, &self.junction.children, &mut pass.budget);
        let cost = INSTRUCTIONS_PER_CALL + budget_before - pass.budget;
        self.spent = self.spent_in(turn).saturating_add(cost);
        self.turn = turn;
        match verdict {
            Ok(Verdict::Send { op: sent_as, legs, again }) => {
                // It cannot move after an earlier hop: the flush of a write-through has to cover
                // that too.
                if let (Some(Leg { child, offset }), 1, false) =
                    (legs.iter().next(), legs.len(), again)
                    && pass.hop == 0
                    && let Ok(edge) = self.junction.child(child)
                    && edge.stops(sent_as, offset, len).is_none()
                {
                    request.op = sent_as;
                    request.extent = Extent { export: edge.export, offset, len };
                    return Decision::MoveTo(edge.node);
                }
                request.sent_as = Some(sent_as);
                let resume = again.then(|| {
                    let next = Pass { hop: pass.hop + 1, saved: view.saved, ..pass };
                    self.passes.insert(next).try_into().expect("no more passes than requests")
                });
                Decision::Route(Route { legs, resume, as_zeros: false })
            }
            Ok(Verdict::Done(status)) => {
                // The buffers may still hold what an earlier request left there.
                let has_read = last.is_some_and(|it| it.status() == Status::Ok);
                if op == Op::Read && status == Status::Ok && !has_read {
                    lists.slices(&request.data, len).for_each(|slice| slice.zero());
                }
                Decision::End(status)
            }
            Err(reason) => {
                pass.classifier.is_stopped.set(true);
                match &self.classifier {
                    Some(current) if Rc::ptr_eq(current, &pass.classifier) => {
                        Decision::Stop(reason)
                    }
                    _ => Decision::End(Status::Io),
                }
            }
        }
    }
}

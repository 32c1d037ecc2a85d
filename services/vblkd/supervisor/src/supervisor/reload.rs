//! `vblk reload`: takes the running graph to a new config, or back if that does not work.
//!
//! Nodes that leave are stopped from the top down. Then, from the bottom up, new nodes start and
//! kept ones are refreshed, which is how growth reaches a disk. A mirror's old leg goes last.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vblk_config::{Config, Kind};

use super::Objects;
use super::plan::Plan;
use super::stop::STOP_TIMEOUT;
use super::upgrade::Survey;
use super::{Answer, Node, Phase, Supervisor, above};
use vblk_protocol::Order;

pub struct Request {
    pub config: Arc<Config>,
    /// Hang up on the clients of whatever leaves.
    pub force: bool,
    /// The legs whose mirror may destroy what they hold.
    pub overwrite: Vec<String>,
}

/// A command for which all that is on one of its node's exports is stopped, and started again.
pub struct Interlude {
    pub name: String,
    pub export: String,
    pub method: String,
    pub params: Value,
}

/// The result of a reload. A node that was replaced is both removed and added.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Changes {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub changed: Vec<String>,
    /// What `up` would have printed.
    pub notes: Vec<String>,
}

enum Stage {
    Surveying(Survey, Box<Plan>),
    Retiring,
    Asking(mpsc::Receiver<Result<Value, String>>),
    Applying,
}

pub struct Reload {
    request: Request,
    interlude: Option<Interlude>,
    stage: Stage,
    /// The config to go back to if one of the `vital` nodes fails.
    undo: Option<Arc<Config>>,
    /// The classifiers of the config that is not in force: the new one, and then `undo`.
    objects: Objects,
    vital: BTreeSet<usize>,
    /// The kept nodes that have not been looked at.
    stale: BTreeSet<usize>,
    /// Until when a remote that leaves may wait for its server.
    pub patient_until: Instant,
    pub changes: Changes,
    errors: Vec<String>,
    answer: Answer,
}

impl Reload {
    pub fn survey(&mut self) -> Option<&mut Survey> {
        if let Stage::Surveying(survey, _) = &mut self.stage { Some(survey) } else { None }
    }

    pub fn can_go_back(&self) -> bool {
        self.undo.is_some()
    }

    pub fn can_go_back_for(&self, slot: usize) -> bool {
        self.undo.is_some() && self.vital.contains(&slot)
    }

    pub fn is_going_back(&self) -> bool {
        self.undo.is_none() && !self.errors.is_empty()
    }

    pub fn is_forced(&self) -> bool {
        self.request.force
    }

    pub fn may_overwrite(&self) -> &[String] {
        &self.request.overwrite
    }
}

impl Supervisor {
    pub(super) fn reload(
        &mut self,
        request: Request,
        interlude: Option<Interlude>,
        answer: Answer,
    ) {
        let mut replaced = BTreeSet::new();
        if let Some(Interlude { name, export, .. }) = &interlude {
            let used = format!("{name}/{export}");
            let is_user = |node: &&usize| {
                self.config.nodes[**node].on.iter().any(|it| self.config.edge_name(*it) == used)
            };
            replaced
                .extend(self.order.iter().filter(is_user).flat_map(|it| above(&self.config, *it)));
        } else {
            replaced.extend(
                self.order.iter().filter(|node| self.is_a_lost_leg(**node, &request.overwrite)),
            );
        }
        let plan = self.plan(&request.config, replaced);
        let (objects, checked) = match interlude {
            Some(_) => (self.objects.clone(), Ok(())),
            None => {
                let objects = Objects::read(&request.config);
                let checked = objects.check();
                (objects, checked)
            }
        };
        if let Err(error) = checked.and_then(|()| self.check_plan(&request, &plan)) {
            return drop(answer.send(Err(format!("{error:#}; nothing was changed"))));
        }
        let may_hang_up = !request.force && !self.doomed_endpoints(&plan).is_empty();
        let stage = Stage::Surveying(self.survey(may_hang_up), plan.into());
        let undo = interlude.is_none().then(|| self.server.config());
        let (vital, stale, changes, errors) = Default::default();
        let patient_until =
            Instant::now() + if request.force { Duration::ZERO } else { STOP_TIMEOUT };
        self.reload = Some(Reload {
            request,
            interlude,
            stage,
            undo,
            objects,
            vital,
            stale,
            patient_until,
            changes,
            errors,
            answer,
        });
    }

    fn adopt(&mut self, plan: Plan, reload: &mut Reload) {
        let Plan { graph, order, added, leaving } = plan;
        (reload.vital, reload.stale, reload.stage) =
            (BTreeSet::new(), BTreeSet::new(), Stage::Retiring);
        self.nodes.resize_with(graph.nodes.len(), Node::default);
        for &slot in &order {
            let (new, old) = (&graph.nodes[slot], self.find(&graph.nodes[slot].name));
            // What only gets another chance may fail again.
            let is_as_before = old.is_some_and(|old| {
                let names = |config: &Config, node: usize| {
                    config.nodes[node].on.iter().map(|it| config.edge_name(*it)).collect::<Vec<_>>()
                };
                self.config.nodes[old].kind == new.kind
                    && self.config.nodes[old].writes == new.writes
                    && names(&self.config, old) == names(&graph, slot)
            });
            let is_overwritten =
                new.on.iter().any(|it| reload.request.overwrite.contains(&graph.edge_name(*it)));
            let is_on_vital = new.on.iter().any(|it| reload.vital.contains(&it.node));
            let has_opened = old.is_some_and(|old| self.nodes[old].exports.is_some());
            if !is_as_before
                || is_overwritten
                || (has_opened && (is_on_vital || reload.interlude.is_some()))
            {
                reload.vital.insert(slot);
            }
        }
        for &slot in &order {
            let node = &mut self.nodes[slot];
            match added.get(&slot) {
                Some(workers) => {
                    *node = Node {
                        workers: workers.clone(),
                        program: self.router_program.copy(),
                        ..Node::default()
                    };
                    self.counters.1.clear(slot);
                    reload.changes.added.push(graph.nodes[slot].name.clone());
                }
                None if reload.interlude.is_some() => {}
                None if node.is_active() => drop(reload.stale.insert(slot)),
                None if node.exports.is_none() && node.function.pid().is_none() => node.try_again(),
                None => {}
            }
            node.exports.iter_mut().flatten().flatten().for_each(|used| used.fresh = false);
        }
        reload.changes.removed.extend(leaving.iter().map(|slot| graph.nodes[*slot].name.clone()));
        (self.config, self.order, self.leaving) = (Arc::new(graph), order, leaving);
        self.server.set_config(reload.request.config.clone());
        self.recorder.record.welcome(&reload.request.config);
        std::mem::swap(&mut self.objects, &mut reload.objects);
        self.locks_released = Instant::now();
        // Another disk may want their addresses.
        for slot in self.order.clone() {
            self.close_unwanted_endpoints(slot);
        }
    }

    /// Whether a node that has never opened must wait for its turn.
    pub(super) fn is_held_back(&self, slot: usize) -> bool {
        let waits = |reload: &Reload| match reload.stage {
            Stage::Retiring | Stage::Asking(_) => !self.is_needed_early(slot),
            Stage::Applying | Stage::Surveying(..) => {
                self.config.nodes[slot].on.iter().any(|edge| reload.stale.contains(&edge.node))
            }
        };
        self.nodes[slot].exports.is_none() && self.reload.as_ref().is_some_and(waits)
    }

    /// A kept node that dies comes back on its new children, and nothing above it can retire until
    /// then. Whatever else retires goes first, as it may be writing where those children will.
    fn is_needed_early(&self, slot: usize) -> bool {
        let is_down = |slot: &usize| {
            self.nodes[*slot].exports.is_some() && self.nodes[*slot].phase == Phase::Waiting
        };
        let is_stalled = |top: usize| {
            let (mut seen, mut next) = (BTreeSet::new(), vec![top]);
            while let Some(slot) = next.pop() {
                if seen.insert(slot) {
                    next.extend(self.below(slot));
                }
            }
            seen.iter().any(is_down)
        };
        above(&self.config, slot).iter().any(is_down) && self.retiring().all(is_stalled)
    }

    /// What has to stop, or to close an endpoint, before anything new may start.
    fn retiring(&self) -> impl Iterator<Item = usize> {
        let is_going = |slot: &&usize| {
            self.nodes[**slot].phase == Phase::Stopping || !self.nodes[**slot].is_active()
        };
        let is_closing = |slot: &&usize| {
            matches!(self.config.nodes[**slot].kind, Kind::Disk(_))
                && self.nodes[**slot].exports.is_some()
                && matches!(self.nodes[**slot].phase, Phase::Waiting | Phase::Starting)
        };
        let closing = self.leaving.iter().chain(&self.order).filter(is_closing);
        self.leaving.iter().filter(is_going).chain(closing).copied()
    }

    /// Takes a node's failure to follow the new config. Returns whether that is undone for it.
    pub(super) fn gives_up_reload(&mut self, slot: usize, reason: &str) -> bool {
        let error = format!("{}: {reason}", self.title(slot));
        let Some(reload) = &mut self.reload else { return false };
        let is_vital = reload.vital.contains(&slot);
        if is_vital { &mut reload.errors } else { &mut reload.changes.notes }.push(error);
        is_vital && reload.undo.is_some()
    }

    /// Moves the reload on by one step. Returns whether it did.
    pub(super) fn pursue_reload(&mut self, now: Instant) -> bool {
        let Some(mut reload) = self.reload.take() else { return false };
        match &reload.stage {
            _ if self.stopping.is_some() => {
                self.tell_workers(&Order::Unseal { question: 0 });
                let _ = reload.answer.send(Err("the stack is stopping".into()));
                return false;
            }
            Stage::Surveying(survey, _) if !survey.is_over(now) => {}
            Stage::Surveying(..) => return self.begin(reload),
            _ if !reload.errors.is_empty() && reload.undo.is_some() => {
                let config = self.with_grown_slices(reload.undo.take().expect("it is there"));
                log::error!("the new config does not work; going back to the one before");
                reload.errors.push("the stack has gone back to the config before".into());
                (reload.request.config, reload.request.overwrite) = (config, Vec::new());
                self.adopt(self.plan(&reload.request.config, BTreeSet::new()), &mut reload);
                self.reload = Some(reload);
                return true;
            }
            _ => {
                self.reload = Some(reload);
                return self.retire() | self.advance();
            }
        }
        self.reload = Some(reload);
        false
    }

    fn begin(&mut self, mut reload: Reload) -> bool {
        let Stage::Surveying(survey, plan) = std::mem::replace(&mut reload.stage, Stage::Retiring)
        else {
            return false;
        };
        if let Some(objection) = self.objection(&survey, &plan, reload.interlude.is_some()) {
            let _ = reload.answer.send(Err(objection));
        } else {
            self.adopt(*plan, &mut reload);
            self.reload = Some(reload);
            self.retire();
        }
        // Only now, so that no client has come since.
        self.tell_workers(&Order::Unseal { question: 0 });
        true
    }

    /// Stops the leaving nodes that nothing needs, and has the router forget those that have stopped.
    fn retire(&mut self) -> bool {
        let is_overdue = self.reload.as_ref().is_some_and(|it| Instant::now() >= it.patient_until);
        for slot in self.leaving.clone() {
            if is_overdue && self.waits_for_its_server(slot) {
                self.fail(slot, "it is given up, with what its server has not made durable".into());
            }
        }
        let mut moved = self.stop_unneeded(&self.leaving.clone());
        for slot in self.leaving.clone() {
            if !self.nodes[slot].is_active() && self.nodes[slot].remembered_by.is_none() {
                self.end_function(slot, false);
                self.nodes[slot].remembered_by =
                    Some(self.router.as_ref().map_or(0, |_| self.nodes[slot].workers.len()));
                self.tell_router(slot, &Order::Remove { node: slot }, &[]);
            }
            if self.nodes[slot].remembered_by == Some(0) {
                self.nodes[slot] = Node { phase: Phase::Stopped, ..Node::default() };
                self.leaving.retain(|other| *other != slot);
                Arc::make_mut(&mut self.config).nodes[slot].on.clear();
                (self.locks_released, moved) = (Instant::now(), true);
            }
        }
        moved
    }

    fn advance(&mut self) -> bool {
        let is_starting =
            |slot: &usize| matches!(self.nodes[*slot].phase, Phase::Waiting | Phase::Starting);
        let is_retiring = self.retiring().next().is_some();
        let is_settled = self.leaving.is_empty() && !self.order.iter().any(is_starting);
        let Some(reload) = &mut self.reload else { return false };
        match &reload.stage {
            Stage::Retiring if is_retiring => return false,
            Stage::Retiring | Stage::Surveying(..) => match reload.interlude.take() {
                None => reload.stage = Stage::Applying,
                Some(Interlude { name, method, params, .. }) => {
                    let (answer, answered) = mpsc::channel();
                    reload.stage = Stage::Asking(answered);
                    self.answer(super::Ask::Command { name, method, params }, answer);
                }
            },
            Stage::Asking(answered) => {
                let Ok(result) = answered.try_recv() else { return false };
                reload.errors.extend(result.err());
                reload.stage = Stage::Applying;
            }
            Stage::Applying if reload.stale.is_empty() && is_settled => self.finish(),
            Stage::Applying => {
                let is_due = |slot: &usize| {
                    let mut below = self.config.nodes[*slot].on.iter().map(|edge| edge.node);
                    reload.stale.contains(slot)
                        && !is_starting(slot)
                        && below.all(|it| !reload.stale.contains(&it) && !is_starting(&it))
                };
                let Some(slot) = self.order.iter().copied().find(is_due) else { return false };
                reload.stale.remove(&slot);
                match self.refresh(slot) {
                    Ok(changed) => {
                        let name = changed.then(|| self.config.nodes[slot].name.clone());
                        self.reload
                            .iter_mut()
                            .for_each(|it| it.changes.changed.extend(name.clone()));
                    }
                    Err(error) => drop(self.gives_up_reload(slot, &format!("{error:#}"))),
                }
            }
        }
        true
    }

    fn finish(&mut self) {
        let Some(Reload { changes, errors, answer, .. }) = self.reload.take() else { return };
        self.forget_unused_exports();
        self.record_reload();
        self.order.clone().into_iter().for_each(|node| self.save_classifier(node));
        let result = match errors.is_empty() {
            true => serde_json::to_value(changes).map_err(|error| error.to_string()),
            false => Err(errors.join("\n")),
        };
        let _ = answer.send(result);
    }
}

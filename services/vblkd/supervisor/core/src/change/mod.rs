//! A change to the graph, from its request to its answer. A reload, a `disk` command and a rollback
//! each submit one.
//!
//! It is planned (`plan.rs`), waits for the changes that it conflicts with (`locks.rs`), is vetted
//! (`vet.rs`), and finds out whether it would cut off a client. Until then it has touched nothing.
//! Then it is rolled out (`rollout.rs`). If a vital node fails, or nothing moves until the
//! deadline (`deadline.rs`), the inverse edits are rolled out (`undo.rs`).
//! So it happens whole or not at all.

mod deadline;
mod edits;
mod locks;
mod plan;
mod rollout;
mod undo;
mod vet;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vblk_protocol::Clients;

use self::deadline::PATIENCE;
pub use self::edits::{Edits, Link};
pub use self::locks::Locks;
use self::plan::Plan;
use self::rollout::{Rollout, Scope};
use crate::effect::{Checks, Effect};
use crate::event::Ticket;
use crate::facts::{Goal, Terms};
use crate::graph::{NodeId, Spec, layout};
use crate::moves;
use crate::nodes::Nodes;
use crate::record::{Amendment, Record, Waiter};
use crate::stack::{Asker, Note};
use crate::survey::{Entrance, Survey};

#[derive(Debug, Default)]
pub struct Change {
    pub edits: Edits,
    /// Hang up on the clients of whatever leaves.
    pub force: bool,
    /// The legs whose mirror may destroy what they hold.
    pub overwrite: BTreeSet<String>,
    /// Every node is to be looked at, and what has failed is tried again.
    pub is_reload: bool,
    pub command: Option<ExclusiveCommand>,
}

/// A command for which all that is on one of its node's exports is stopped, and started again.
#[derive(Clone, Debug)]
pub struct ExclusiveCommand {
    pub name: String,
    pub export: String,
    pub method: String,
    pub params: Value,
}

/// The result of a change. A node that was replaced is both removed and added.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Changes {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub changed: Vec<String>,
    /// What `up` would have printed.
    pub notes: Vec<String>,
}

enum Stage {
    /// Another change is working on this node or volume.
    Queued(String),
    /// The executor is checking the host.
    Checking,
    AwaitingRouter,
    /// The router is being asked for the clients that would be cut off.
    Surveying,
    OpeningStores,
    Retiring,
    Commanding,
    Applying,
    Withdrawing,
    /// The answer waits until a crash would not make the stack forget the change.
    Recording,
}

/// A change that has been requested, and not yet answered.
pub struct Underway {
    pub ticket: Ticket,
    change: Change,
    stage: Stage,
    pub deadline: Duration,
    /// Empty while it is queued.
    pub locks: Locks,
    /// The disks and endpoints that it closes.
    closing: Vec<Entrance>,
    /// Some nodes that it keeps need another worker.
    has_moves: bool,
    survey: Option<Survey>,
    rollout: Option<Rollout>,
    /// The node that has been sent its command.
    commanded: Option<String>,
    /// What takes the change back, for as long as that may be needed.
    undo: Option<Edits>,
    result: Changes,
    errors: Vec<String>,
}

/// What a call of [`Underway::pursue`] has come to.
#[derive(PartialEq)]
pub enum Progress {
    None,
    Moved,
    Answered,
}

/// Brings the first nodes into being. Only `needed` are started, with all that they sit on.
pub fn begin(
    nodes: &mut Nodes,
    edits: &Edits,
    needed: Option<&[NodeId]>,
    neighbours: Vec<Record>,
) -> anyhow::Result<()> {
    let plan = Plan::new(&nodes.stack, edits, BTreeSet::new(), &BTreeSet::new())?;
    let empty = std::mem::replace(&mut nodes.stack.graph, plan.graph);
    let stack = &mut nodes.stack;
    for other in neighbours {
        stack.recorder.edit().take_over(other, &stack.graph, stack.graph.wanted());
    }
    rollout::define(nodes, &empty, plan.added);
    let stack = &mut nodes.stack;
    let needed = stack.graph.below(needed.unwrap_or(stack.graph.wanted()).to_vec());
    for node in stack.graph.all() {
        stack.facts[node].goal = if needed.contains(&node) { Goal::Run } else { Goal::Stop };
    }
    for (disk, share) in layout::shares(&stack.graph) {
        stack.facts[disk].share = share;
    }
    Ok(())
}

/// A rollback of the volume below a node may bring back a store from before a `format`.
pub fn expect_rollback(record: &mut Record, above: &Spec) {
    if above.disk().is_none() {
        record.amend(Amendment::Adopt, &above.name);
    }
}

impl Underway {
    pub fn new(ticket: Ticket, change: Change, now: Duration) -> Self {
        Self {
            ticket,
            change,
            stage: Stage::Queued(String::new()),
            deadline: now + PATIENCE,
            locks: Locks::default(),
            closing: Vec::new(),
            has_moves: false,
            survey: None,
            rollout: None,
            commanded: None,
            undo: None,
            result: Changes::default(),
            errors: Vec::new(),
        }
    }

    /// Takes the next step if it can. `others` are the locks of the other changes.
    pub fn pursue<'a>(
        &mut self,
        nodes: &mut Nodes,
        others: impl Iterator<Item = &'a Locks>,
    ) -> Progress {
        let is_overdue = nodes.stack.now.elapsed >= self.deadline;
        if nodes.stack.is_stopping {
            return self.answer(nodes, Err("the stack is stopping".into()));
        }
        if !self.errors.is_empty()
            && self.rollout.is_none()
            && !matches!(self.stage, Stage::Recording)
        {
            return self.refuse(nodes);
        }
        if !self.errors.is_empty()
            && let Some(undo) = self.undo.take()
        {
            self.go_back(nodes, undo);
            return Progress::Moved;
        }
        let is_done = match &self.stage {
            Stage::Queued(wanted) if is_overdue => {
                self.fail(format!("another change is still working on {wanted}"))
            }
            Stage::Queued(_) => return self.admit(nodes, others),
            Stage::Checking if is_overdue => {
                self.fail("a file system that it needs does not answer".into())
            }
            Stage::AwaitingRouter | Stage::Surveying if is_overdue => {
                self.fail("the router did not say who is attached; try again".into())
            }
            Stage::AwaitingRouter => self.closing.is_empty() || nodes.stack.has_router,
            Stage::Surveying => self.survey.as_ref().is_none_or(Survey::is_answered),
            Stage::Recording if is_overdue => return self.conclude(nodes),
            Stage::Checking | Stage::Recording => false,
            Stage::Commanding => {
                self.cancel_command_if(nodes, is_overdue);
                false
            }
            Stage::OpeningStores | Stage::Retiring | Stage::Applying | Stage::Withdrawing => {
                let is_done = self.awaited(nodes).next().is_none();
                if !is_done && is_overdue {
                    self.lose_patience(nodes);
                    return Progress::Moved;
                }
                is_done
            }
        };
        if is_done && (self.errors.is_empty() || self.rollout.is_some()) {
            self.next_stage(nodes);
        }
        if is_done { Progress::Moved } else { Progress::None }
    }

    fn fail(&mut self, error: String) -> bool {
        self.errors.push(error);
        true
    }

    fn next_stage(&mut self, nodes: &mut Nodes) {
        let stage = match (&self.stage, &mut self.rollout) {
            (Stage::Checking, _) => {
                // A move takes a new router, which would know nothing of an earlier survey.
                if let Some(Ok(plan)) = self.has_moves.then(|| self.plan(nodes)) {
                    moves::make(&mut nodes.stack, plan.moves);
                }
                Stage::AwaitingRouter
            }
            (Stage::AwaitingRouter, _) => {
                let asks = !self.closing.is_empty();
                self.survey = asks.then(|| Survey::ask(&mut nodes.stack, &self.closing));
                Stage::Surveying
            }
            (Stage::Surveying, _) => {
                match self.check_no_client_is_cut_off(nodes).and_then(|()| self.plan(nodes)) {
                    Ok(plan) => self.roll_out(nodes, plan),
                    Err(error) => return self.errors.push(error),
                }
            }
            (Stage::OpeningStores, Some(rollout)) => {
                rollout.retire(nodes);
                Stage::Retiring
            }
            (Stage::Retiring, Some(_)) if self.change.command.is_some() => self.send_command(nodes),
            (Stage::Retiring | Stage::Commanding, Some(rollout)) => {
                rollout.apply(nodes);
                Stage::Applying
            }
            (Stage::Applying, Some(rollout)) => {
                self.undo = None;
                rollout.withdraw_exports(nodes);
                Stage::Withdrawing
            }
            (Stage::Withdrawing, _) => self.record(nodes),
            _ => return,
        };
        self.stage = stage;
        self.renew_deadline(nodes);
    }

    fn plan(&self, nodes: &Nodes) -> Result<Plan, String> {
        let (stack, change) = (&nodes.stack, &self.change);
        let graph = &stack.graph;
        let mut replaced = BTreeSet::new();
        if let Some(command) = &change.command {
            let export =
                graph.find(&command.name).and_then(|it| graph.find_export(it, &command.export));
            let users = export.iter().flat_map(|edge| graph.users(*edge)).copied();
            replaced = graph.above(users.filter(|user| graph.is_wanted(*user)).collect::<Vec<_>>());
        } else if change.is_reload {
            let is_lost = |node: &NodeId| vet::is_a_lost_leg(stack, *node, &change.overwrite);
            replaced.extend(graph.wanted().iter().copied().filter(is_lost));
        }
        Plan::new(stack, &change.edits, replaced, &BTreeSet::new()).map_err(|it| format!("{it:#}"))
    }

    /// Takes the locks unless another change has any of them, vets the change, and has the
    /// executor check the host.
    fn admit<'a>(
        &mut self,
        nodes: &mut Nodes,
        others: impl Iterator<Item = &'a Locks>,
    ) -> Progress {
        let others: Vec<_> = others.collect();
        if let Stage::Queued(wanted) = &self.stage
            && others.iter().any(|other| other.has(wanted))
        {
            return Progress::None;
        }
        let admitted = self.plan(nodes).and_then(|plan| {
            let mut locks = Locks::of(&nodes.stack.graph, &plan, &self.change.edits);
            locks
                .exclusive
                .extend(self.change.command.iter().map(|it| format!("{}/{}", it.name, it.export)));
            if let Some(wanted) = others.iter().find_map(|other| locks.conflict(other)) {
                self.stage = Stage::Queued(wanted.clone());
                return Ok(None);
            }
            let checks =
                vet::vet(&nodes.stack, &self.change, &plan).map_err(|it| format!("{it:#}"))?;
            self.locks = locks;
            self.has_moves = !plan.moves.is_empty();
            Ok(Some(self.add_closing(nodes, &plan, checks)))
        });
        match admitted {
            Ok(None) => return Progress::None,
            Ok(Some(checks)) => {
                nodes.stack.effects.push(Effect::Check(self.ticket, checks));
                self.stage = Stage::Checking;
                self.renew_deadline(nodes);
            }
            Err(error) => self.errors.push(error),
        }
        Progress::Moved
    }

    /// Notes the disks that leave, and asks for the numbers of the endpoints that kept ones lose.
    fn add_closing(&mut self, nodes: &Nodes, plan: &Plan, mut checks: Checks) -> Checks {
        if !self.change.force {
            self.closing = checks.closing.iter().map(|disk| (*disk, None)).collect();
            let reduced = |&node: &NodeId| {
                let spec = rollout::with_kept_endpoints(
                    nodes.stack.graph.spec(node),
                    plan.graph.spec(node),
                )?;
                Some((node, spec.disk()?.clone()))
            };
            checks.reduced = plan.altered.iter().filter_map(reduced).collect();
        }
        checks
    }

    /// Takes the executor's answer, which has the endpoints that would be closed.
    pub fn checked(&mut self, nodes: &mut Nodes, result: Result<Vec<(NodeId, u64)>, String>) {
        match (result, &self.stage) {
            (Ok(endpoints), Stage::Checking) => {
                self.closing.extend(endpoints.into_iter().map(|(disk, it)| (disk, Some(it))));
                self.next_stage(nodes);
            }
            (Err(error), Stage::Checking) => self.errors.push(error),
            _ => {}
        }
    }

    pub fn hear_clients(&mut self, question: u64, clients: &Clients) {
        self.survey.iter_mut().for_each(|survey| survey.hear(question, clients));
    }

    /// The next router knows nothing of the survey, and lets clients in. So the change asks again
    /// if it has not begun, and is given up if it has yet to close the disks.
    pub fn router_has_ended(&mut self) {
        match (self.survey.take(), &self.stage) {
            (Some(_), Stage::Surveying) => self.stage = Stage::AwaitingRouter,
            (Some(_), Stage::OpeningStores) => self
                .errors
                .push("the router died, so who is attached is not known; try again".into()),
            _ => {}
        }
    }

    fn check_no_client_is_cut_off(&self, nodes: &Nodes) -> Result<(), String> {
        let attached = self.survey.iter().flat_map(|survey| &survey.clients.attached);
        let disks: BTreeSet<_> = attached.map(|(disk, _)| nodes.stack.title(*disk)).collect();
        let disks = Vec::from_iter(disks).join(" and ");
        match self.change.is_reload {
            _ if disks.is_empty() => Ok(()),
            true => Err(format!("this would cut off a client of {disks} (--force hangs up on it)")),
            false => Err(format!("a client is attached to {disks}")),
        }
    }

    fn roll_out(&mut self, nodes: &mut Nodes, plan: Plan) -> Stage {
        let graph = &nodes.stack.graph;
        self.undo = self.change.command.is_none().then(|| self.change.edits.inverse(graph));
        let name = |node: &NodeId| plan.graph.spec(*node).name.clone();
        self.result.added =
            plan.graph.wanted().iter().filter(|it| plan.added.contains_key(it)).map(name).collect();
        self.result.removed =
            graph.wanted().iter().filter(|it| plan.leaving.contains(it)).map(name).collect();
        for node in plan.leaving.iter().filter(|_| self.change.command.is_some()) {
            expect_rollback(nodes.stack.recorder.edit(), plan.graph.spec(*node));
        }
        let terms = Terms {
            change: self.ticket,
            is_on_trial: false,
            can_undo: self.undo.is_some(),
            is_undoing: false,
            is_forced: self.change.force,
            overwrite: Arc::new(self.change.overwrite.clone()),
        };
        let scope = if self.change.is_reload { Scope::Everything } else { Scope::Edits };
        let mut rollout =
            Rollout::adopt(nodes, plan, self.change.edits.volumes.keys(), terms, scope);
        rollout.open_stores(nodes);
        self.rollout = Some(rollout);
        Stage::OpeningStores
    }

    fn send_command(&mut self, nodes: &mut Nodes) -> Stage {
        if let Some(ExclusiveCommand { name, method, params, .. }) = self.change.command.take() {
            let (asker, stack) = (Asker::Change(self.ticket), &mut nodes.stack);
            match stack.graph.find(&name).filter(|_| self.errors.is_empty()) {
                Some(node) => drop(
                    nodes.with_process(node, |it, stack| it.command(stack, asker, method, params)),
                ),
                None => stack.answer(asker, Err(format!("{name} was not asked to {method}"))),
            }
            self.commanded = Some(name);
        }
        Stage::Commanding
    }

    pub fn hear(&mut self, nodes: &mut Nodes, note: &Note) {
        let Some(rollout) = &mut self.rollout else { return };
        match note {
            Note::Moved(node) if rollout.moved(nodes, *node) => self.renew_deadline(nodes),
            Note::Changed(node) if rollout.accounts_for(nodes, *node) => {
                self.result.changed.push(nodes.stack.graph.spec(*node).name.clone());
            }
            Note::Printed(node, line) if rollout.accounts_for(nodes, *node) => {
                self.result.notes.push(line.clone())
            }
            Note::Refused(node, reason) if rollout.accounts_for(nodes, *node) => {
                let error = format!("{}: {reason}", nodes.stack.title(*node));
                match rollout.vital.contains(node) {
                    true => self.errors.push(error),
                    false => self.result.notes.push(error),
                }
            }
            Note::Replied(ticket, result) if *ticket == self.ticket => {
                self.errors.extend(result.clone().err());
                self.next_stage(nodes);
            }
            _ => {}
        }
    }

    fn record(&mut self, nodes: &mut Nodes) -> Stage {
        if let Some(rollout) = self.rollout.take() {
            rollout.finish(nodes);
        }
        let stack = &mut nodes.stack;
        stack.recorder.edit().follow(&stack.graph, &self.locks.exclusive);
        stack.recorder.wait(Waiter::Change(self.ticket));
        Stage::Recording
    }

    /// Follows [`Stage::Recording`].
    pub fn conclude(&mut self, nodes: &mut Nodes) -> Progress {
        let graph = &nodes.stack.graph;
        let changed = BTreeSet::from_iter(std::mem::take(&mut self.result.changed));
        let names = graph.wanted().iter().map(|node| &graph.spec(*node).name);
        self.result.changed = names.filter(|name| changed.contains(*name)).cloned().collect();
        let result = if self.errors.is_empty() {
            Ok(json!(self.result))
        } else {
            self.errors.dedup();
            Err(self.errors.join("\n"))
        };
        self.answer(nodes, result)
    }

    fn refuse(&mut self, nodes: &mut Nodes) -> Progress {
        self.answer(nodes, Err(format!("{}; nothing was changed", self.errors.join("\n"))))
    }

    fn answer(&mut self, nodes: &mut Nodes, result: Result<Value, String>) -> Progress {
        if let Some(survey) = self.survey.take() {
            survey.end(&mut nodes.stack);
        }
        nodes.stack.effects.push(Effect::Answer(self.ticket, result));
        Progress::Answered
    }
}

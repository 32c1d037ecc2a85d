//! All nodes with their roles: brings each into being, moves it on, and takes it away again.
//!
//! Every call into a role goes through [`Nodes::with`], which afterwards brings the node's facts up
//! to date and wakes the nodes that depend on them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use vblk_function::Health;
use vblk_protocol::{Notice, Order};
use vblk_router::Event as RouterEvent;

use crate::effect::Effect;
use crate::event::NodeEvent;
use crate::facts::{Facts, Goal, Phase};
use crate::graph::{Edge, NodeId};
use crate::record::Waiter;
use crate::role::{Disk, Process, Program, Role};
use crate::stack::{Note, Stack};
use crate::status::OUT_OF_SPACE;
use crate::watchdog::Watchdog;

/// After a router's death, the disks that have clients get the CPU to themselves for this long, if
/// more than `MANY_NODES` others have to start too.
const HEAD_START: Duration = Duration::from_millis(200);
const MANY_NODES: usize = 100;

/// How far a node that has stopped for good is from being gone.
enum Removal {
    /// This many workers have yet to say that they have forgotten it.
    InRouter(usize),
    /// The executor is closing what it had.
    Releasing,
    /// Only its place in the graph is left, for as long as a mirror has it as a failed leg.
    Released,
}

#[derive(Default)]
pub struct Nodes {
    pub stack: Stack,
    /// By id.
    roles: Vec<Option<Role>>,
    removals: BTreeMap<NodeId, Removal>,
    pub watchdog: Watchdog,
    /// What new processes of ours are started from.
    pub program: Program,
    /// The nodes in the phase `Starting`, and those in any that is active.
    pub starting: BTreeSet<NodeId>,
    pub active: BTreeSet<NodeId>,
}

impl Nodes {
    pub fn new(stack: Stack) -> Self {
        Self { stack, ..Self::default() }
    }

    pub fn role(&self, node: NodeId) -> Option<&Role> {
        self.roles.get(node)?.as_ref()
    }

    pub fn process(&self, node: NodeId) -> Option<&Process> {
        self.role(node)?.process()
    }

    /// Gives a node that has just been put into the graph its role.
    pub fn define(&mut self, node: NodeId, facts: Facts) {
        let stack = &mut self.stack;
        stack.facts.resize_with(stack.graph.id_limit(), Facts::default);
        self.roles.resize_with(stack.graph.id_limit(), || None);
        stack.facts[node] = Facts { birth: stack.unique(), ..facts };
        let spec = stack.graph.spec(node).clone();
        self.roles[node] = Some(Role::new(node, &spec.kind, &self.program));
        stack.effects.push(Effect::Define(node, spec));
        self.stack.wake(node);
        self.publish(node);
    }

    /// Calls a node's role, if the node exists. It is driven afterwards.
    pub fn with<T>(
        &mut self,
        node: NodeId,
        call: impl FnOnce(&mut Role, &mut Stack) -> T,
    ) -> Option<T> {
        let result = call(self.roles.get_mut(node)?.as_mut()?, &mut self.stack);
        self.stack.wake(node);
        self.publish(node);
        Some(result)
    }

    pub fn with_process<T>(
        &mut self,
        node: NodeId,
        call: impl FnOnce(&mut Process, &mut Stack) -> T,
    ) -> Option<T> {
        self.with(node, |role, stack| match role {
            Role::Process(process) => Some(call(process, stack)),
            _ => None,
        })?
    }

    pub fn with_disk(&mut self, node: NodeId, call: impl FnOnce(&mut Disk, &mut Stack)) {
        self.with(node, |role, stack| {
            if let Role::Disk(disk) = role {
                call(disk, stack);
            }
        });
    }

    /// Drives the next node that is due. Returns whether there was one.
    pub fn drive_next(&mut self) -> bool {
        let Some(node) = self.stack.agenda.next(self.stack.now.elapsed) else { return false };
        if let Some(Some(role)) = self.roles.get_mut(node)
            && !self.removals.contains_key(&node)
        {
            role.drive(&mut self.stack);
            self.publish(node);
        }
        if self.stack.graph.exists(node) && !self.stack.graph.is_wanted(node) {
            self.pursue_removal(node);
        }
        true
    }

    /// Makes a role's state known to the others.
    pub fn publish(&mut self, node: NodeId) {
        let (Some(role), stack) = (&self.roles[node], &mut self.stack) else { return };
        let phase = role.phase();
        let mut holds = Vec::from_iter(role.given_children());
        if phase.is_active() {
            holds.extend(stack.spec(node).on.iter().copied().chain(stack.opened_on(node)));
        }
        holds.extend(stack.facts[node].pinned.iter().flat_map(|spec| &spec.on));
        holds.sort_unstable();
        holds.dedup();
        if holds != stack.facts[node].holds {
            stack.hold(node, holds);
        }
        if !role.is_starting() {
            stack.agenda.start_has_ended(node);
        }
        let is_awaited = role.process().is_some_and(|process| process.is_awaited(stack));
        set_membership(&mut self.watchdog.awaited, node, is_awaited);
        set_membership(&mut self.starting, node, phase == Phase::Starting);
        set_membership(&mut self.active, node, phase.is_active());
        if phase != stack.facts[node].phase {
            stack.facts[node].phase = phase;
            stack.notes.push_back(Note::Moved(node));
            stack.wake(node);
            for user in stack.graph.all_users(node) {
                stack.agenda.wake(user, stack.facts[user].is_urgent);
            }
        }
    }

    /// A node that leaves is taken away once it has stopped, and nothing refers to it.
    fn pursue_removal(&mut self, node: NodeId) {
        let stack = &self.stack;
        let facts = &stack.facts[node];
        if !matches!(facts.goal, Goal::Stop | Goal::Abandon) || facts.phase.is_active() {
            return;
        }
        let is_unused = !stack.is_held(node) && stack.graph.all_users(node).next().is_none();
        match self.removals.get(&node) {
            None if is_unused || self.is_in_the_way(node) => self.remove_from_router(node),
            Some(Removal::Released) if is_unused => self.forget(node),
            _ => {}
        }
    }

    /// Whether this is a failed file that is still open. Its successor may need its lock, so it is
    /// closed without waiting for the mirror on it.
    pub fn is_in_the_way(&self, node: NodeId) -> bool {
        matches!(self.role(node), Some(Role::File(_)))
            && self.stack.facts[node].phase.failure().is_some()
    }

    pub fn remove_from_router(&mut self, node: NodeId) {
        if !self.removals.contains_key(&node) {
            self.stack.tell_router(node, || Order::Remove { node });
            let workers =
                if self.stack.has_router { self.stack.facts[node].workers.len() } else { 0 };
            self.await_workers(node, workers);
        }
    }

    fn await_workers(&mut self, node: NodeId, count: usize) {
        if count == 0 {
            self.stack.effects.push(Effect::Release(node));
        }
        let removal = if count == 0 { Removal::Releasing } else { Removal::InRouter(count) };
        self.removals.insert(node, removal);
    }

    pub fn any_is_being_removed(&self) -> bool {
        self.removals.values().any(|removal| !matches!(removal, Removal::Released))
    }

    fn released(&mut self, node: NodeId) {
        self.removals.insert(node, Removal::Released);
        self.roles[node] = None;
        self.stack.locks_released = self.stack.now.elapsed;
        self.stack.notes.push_back(Note::Moved(node));
        self.stack.wake(node);
    }

    fn forget(&mut self, node: NodeId) {
        self.removals.remove(&node);
        let stack = &mut self.stack;
        stack.hold(node, Vec::new());
        let children = stack.graph.spec(node).on.clone();
        stack.graph.remove(node);
        stack.facts[node] = Facts::default();
        for edge in children {
            stack.tidy_export(edge);
            for user in stack.graph.users(edge) {
                stack.agenda.wake(*user, false);
            }
        }
        stack.notes.push_back(Note::Moved(node));
    }

    pub fn hear(&mut self, node: NodeId, event: NodeEvent) {
        match event {
            NodeEvent::Released => self.released(node),
            NodeEvent::Looked(sight) => self.stack.facts[node].sight = sight,
            event => drop(self.with(node, |role, stack| role.hear(stack, event))),
        }
    }

    /// Takes what the router says about a node.
    pub fn hear_router(&mut self, notice: Notice) {
        match notice {
            Notice::Router(event) => self.hear_router_event(event),
            Notice::NeedsTick { worker } => drop(self.watchdog.asking.insert(worker)),
            Notice::Reshaped { node } => drop(self.with_process(node, Process::reshaped)),
            Notice::Lacks { node, reason } => {
                self.with(node, |role, stack| role.router_lacks(stack, reason));
            }
            Notice::Opened { node, result } => {
                self.with_disk(node, |disk, stack| disk.opened(stack, result))
            }
            Notice::Closed { node, result } => self.with_disk(node, |disk, stack| {
                if disk.is_closing() {
                    disk.closed(stack, result);
                }
            }),
            Notice::Blocking { node, reason } => {
                let detail = format!(
                    "io_uring is not available ({reason}), so each read and sync holds up the other disks of its worker"
                );
                self.with(node, |_, stack| {
                    // Each of its workers says so.
                    if stack.facts[node].health.1 != detail {
                        log::warn!("{}: {detail}", stack.title(node));
                    }
                    stack.set_health(node, Health::Ok, detail);
                });
            }
            // The executor deals with the rest.
            _ => {}
        }
    }

    fn hear_router_event(&mut self, event: RouterEvent) {
        match event {
            RouterEvent::Hung { node } => self.with_process(node, Process::hung),
            RouterEvent::Fenced { node } => self.with_process(node, |process, _| process.fenced()),
            RouterEvent::Misbehaved { node, reason } => {
                self.with_process(node, |process, stack| process.misbehaved(stack, &reason))
            }
            RouterEvent::Poison { node, export, what } => self.with_process(node, |process, stack| {
                let name = stack.graph.edge_name(Edge { node, export: export.into() });
                let title = stack.title(node);
                log::error!("{title}: a request to {name} keeps crashing it, and has been failed: {what}");
                process.deaths.note_poison(export, stack.now.elapsed);
            }),
            RouterEvent::Failed { node, reason } => {
                self.with(node, |role, stack| role.fail(stack, reason))
            }
            RouterEvent::Faulted { node, what } => {
                self.with(node, |_, stack| log::warn!("{}: {what}", stack.title(node)))
            }
            RouterEvent::Full { node, full } => self.with(node, |_, stack| {
                let count = &mut stack.facts[node].lacks_space;
                *count = if full { *count + 1 } else { count.saturating_sub(1) };
                // Only the first worker to find it full, and the last to find room, bring news.
                if *count != usize::from(full) {
                    return;
                }
                match (stack.may_log_health(node), full) {
                    (true, true) => log::warn!("{}: {}: {OUT_OF_SPACE}", stack.title(node), Health::Full),
                    (true, false) => log::info!("{}: it has space again", stack.title(node)),
                    (false, _) => {}
                }
            }),
            RouterEvent::Removed { node } => {
                if let Some(Removal::InRouter(count)) = self.removals.get(&node) {
                    self.await_workers(node, count - 1);
                }
                None
            }
            // The worker sends that as `Notice::Classified`.
            RouterEvent::ClassifierStopped { .. } => None,
        };
    }

    /// Everything starts over with the next router, first what the disks in `busy` need.
    pub fn router_has_ended(&mut self, busy: &[NodeId]) {
        self.stack.has_router = false;
        self.watchdog.asking.clear();
        let busy = busy.iter().copied().filter(|disk| self.stack.graph.exists(*disk));
        let urgent = self.stack.graph.below(busy.collect::<Vec<_>>());
        let has_many_idle_disks =
            !urgent.is_empty() && self.stack.graph.wanted().len() > urgent.len() + MANY_NODES;
        for node in self.stack.graph.all().collect::<Vec<_>>() {
            self.stack.facts[node].is_urgent = urgent.contains(&node);
            self.stack.facts[node].lacks_space = 0;
            match self.removals.get(&node) {
                Some(Removal::InRouter(_)) => self.await_workers(node, 0),
                Some(Removal::Releasing | Removal::Released) => {}
                None => drop(self.with(node, Role::router_has_ended)),
            }
            if has_many_idle_disks && !urgent.contains(&node) {
                self.with_disk(node, |disk, stack| disk.hold_back(stack.now.elapsed + HEAD_START));
            }
        }
    }

    pub fn wake_all(&mut self) {
        for node in self.stack.graph.all() {
            self.stack.agenda.wake(node, self.stack.facts[node].is_urgent);
        }
    }

    /// A node serves that had been given up. What has failed for lack of it is tried again, and
    /// the mirrors above it heal.
    pub fn retry_above(&mut self, returned: NodeId) {
        for node in self.stack.graph.above([returned]) {
            if self.stack.graph.spec(node).is_mirror() {
                self.with_process(node, |mirror, _| mirror.may_heal());
            } else if !self.stack.has_opened(node)
                && self.stack.facts[node].phase.failure().is_some()
            {
                self.with(node, |role, _| role.try_again());
            }
        }
    }

    /// Enters a node that serves, unless the record has it. A command may have had it forgotten.
    pub fn enter_in_record(&mut self, node: NodeId) {
        let stack = &mut self.stack;
        if stack.facts[node].phase == Phase::Up
            && stack.recorder.record().get(&stack.graph, node).is_none()
        {
            match &self.roles[node] {
                Some(Role::File(file)) => file.enter_in_record(stack),
                Some(Role::Process(process)) => process.enter_in_record(stack),
                Some(Role::Disk(disk)) => {
                    disk.geometry().into_iter().for_each(|it| disk.enter_in_record(stack, it))
                }
                None => {}
            }
        }
    }

    /// Tells one who has waited for the record that it has been written, or could not be.
    pub fn recorded(&mut self, waiter: Waiter) {
        let failure = self.stack.recorder.failure.clone();
        match waiter {
            Waiter::Client(ticket) => {
                let result = failure.map_or(Ok(().into()), |it| Err(it.message));
                self.stack.effects.push(Effect::Answer(ticket, result));
            }
            Waiter::Disk { node, birth } if self.stack.facts[node].birth == birth => {
                self.with_disk(node, |disk, _| disk.recorded())
            }
            Waiter::Function { node, generation, ticket, is_erasing } => {
                let is_durable = match &failure {
                    None => self.stack.recorder.has_file || is_erasing,
                    Some(failure) => is_erasing && !failure.has_old_notes,
                };
                self.with_process(node, |it, stack| {
                    it.remembered(stack, generation, ticket, is_durable)
                });
            }
            Waiter::Disk { .. } | Waiter::Change(_) => {}
        }
    }
}

fn set_membership(set: &mut BTreeSet<NodeId>, node: NodeId, is_member: bool) {
    match is_member {
        true => set.insert(node),
        false => set.remove(&node),
    };
}

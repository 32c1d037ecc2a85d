//! Brings the nodes into line with a plan, in three stages:
//!
//! 1. New files, remotes and drives open. They are what fails most often, and until they are there
//!    nothing that runs has been touched.
//! 2. The nodes that leave stop, from the top down, and disks close the endpoints that they lose.
//! 3. From the bottom up, new nodes start and kept ones are refreshed. That is how growth reaches a
//!    disk. A mirror's old leg goes last.
//!
//! A kept node goes on by its old spec until its turn comes, even if it dies meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use vblk_config::{Disk, Kind};

use super::edits::by_name;
use super::plan::Plan;
use crate::effect::Effect;
use crate::facts::{Facts, Goal, Phase, Terms};
use crate::graph::{Edge, Graph, NodeId, Presence, Spec, layout};
use crate::moves;
use crate::nodes::Nodes;
use crate::record::serials;
use crate::role::Role;

/// What a rollout has to see to, besides the plan's nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// All that is above those, and the users of the volumes that are edited.
    Edits,
    /// Every node, and what has failed or is missing is tried again.
    Everything,
}

pub struct Rollout {
    terms: Terms,
    scope: Scope,
    /// The nodes whose failure undoes the change. Any other had failed before, or has no part in it.
    pub vital: BTreeSet<NodeId>,
    /// The nodes that it has added or altered. No other change lets these start or have their spec.
    edited: BTreeSet<NodeId>,
    /// The nodes whose turn has not come.
    pending: BTreeSet<NodeId>,
    /// The nodes that have their turn, each with the request to refresh that it has to answer.
    working: BTreeMap<NodeId, u64>,
    /// Whether a pending node has its turn as soon as its children have had theirs.
    is_applying: bool,
    /// With their births, as their ids may be used again once they are gone.
    pub leaving: BTreeMap<NodeId, u64>,
    /// The pools and drives that may lose an export.
    owners: BTreeSet<NodeId>,
    /// All that has been given the terms.
    concerned: BTreeMap<NodeId, u64>,
}

impl Rollout {
    /// Puts the plan's graph in force. Nothing starts or stops yet. `volumes` are those that are
    /// edited, by pool and name.
    pub fn adopt<'a>(
        nodes: &mut Nodes,
        plan: Plan,
        volumes: impl Iterator<Item = &'a (String, String)>,
        terms: Terms,
        scope: Scope,
    ) -> Self {
        let Plan { graph, added, altered, leaving, moves } = plan;
        for &node in &altered {
            let stack = &mut nodes.stack;
            // The spec that is being undone is what it may have failed on. It has to go on by that
            // only if it has opened on other children, and has to wait for the old ones again.
            let spec = stack.spec(node);
            let has_moved = spec.on != graph.spec(node).on
                && spec.on.iter().all(|edge| stack.has_opened_on(node, *edge))
                && !graph.spec(node).on.iter().all(|edge| stack.has_opened_on(node, *edge));
            let facts = &mut stack.facts[node];
            facts.pinned = (!terms.is_undoing || has_moved).then_some(spec);
            if facts.goal != Goal::Wait {
                facts.goal = Goal::Run;
            }
        }
        let old = std::mem::replace(&mut nodes.stack.graph, graph);
        let edited: BTreeSet<_> = added.keys().chain(&altered).copied().collect();
        define(nodes, &old, added);
        moves::make(&mut nodes.stack, moves);

        let stack = &mut nodes.stack;
        let graph = &stack.graph;
        let mut pools = BTreeSet::new();
        let mut roots = edited.clone();
        for (pool, volume) in volumes {
            pools.extend(graph.find(pool));
            let export = graph.find(pool).and_then(|pool| graph.find_export(pool, volume));
            roots.extend(
                export.iter().flat_map(|it| graph.users(*it)).filter(|it| graph.is_wanted(**it)),
            );
        }
        let mut pending = graph.above(roots.iter().copied());
        let vital = find_vital(stack, &old, &terms, &edited, &roots, &pools);
        // What a driver is told depends on what sits on it, and a pool has to open new exports.
        let below = graph.below(edited.iter().chain(&leaving).copied()).into_iter();
        let is_told = |node: &NodeId| {
            graph.spec(*node).has_named_exports()
                || matches!(graph.spec(*node).kind, Kind::Remote(_))
        };
        let owners: BTreeSet<_> = below.filter(is_told).filter(|it| graph.is_wanted(*it)).collect();
        pending.extend(owners.iter().chain(&pools));
        if scope == Scope::Everything {
            pending.extend(graph.wanted());
        }
        let mut reweighted = Vec::new();
        for (disk, share) in layout::shares(graph) {
            let old = std::mem::replace(&mut stack.facts[disk].share, share);
            pending.extend((old != share).then_some(disk));
            reweighted.extend((old.weight != share.weight).then_some(disk));
        }

        let mut concerned = BTreeMap::new();
        for &node in &pending {
            let facts = &mut stack.facts[node];
            let is_on_trial = terms.can_undo && vital.contains(&node);
            facts.terms.push(Terms { is_on_trial, ..terms.clone() });
            concerned.insert(node, facts.birth);
        }
        // What has been served may have been written to since it was made.
        for edge in edited.iter().flat_map(|node| &graph.spec(*node).on) {
            let served = stack.facts[edge.node].served.as_mut();
            if let Some(Some((_, Ok(geometry)))) =
                served.and_then(|it| it.exports.get_mut(edge.export))
            {
                geometry.fresh = false;
            }
        }
        moves::point_out_rivals_apart(stack, &reweighted);
        let leaving = leaving.into_iter().map(|node| (node, stack.facts[node].birth)).collect();
        // So that they hold their old children.
        altered.into_iter().for_each(|node| nodes.publish(node));
        let working = BTreeMap::new();
        Self {
            terms,
            scope,
            vital,
            edited,
            pending,
            working,
            is_applying: false,
            leaving,
            owners,
            concerned,
        }
    }

    /// Takes over what the rollout that this one undoes has not finished.
    pub fn inherit(&mut self, nodes: &mut Nodes, undone: Self) {
        let stack = &mut nodes.stack;
        let exists = |(node, birth): &(NodeId, u64)| stack.facts[*node].birth == *birth;
        let leaving = undone.leaving.into_iter().filter(exists);
        self.leaving.extend(leaving.filter(|(node, _)| !stack.graph.is_wanted(*node)));
        for (node, birth) in Vec::from_iter(undone.concerned.into_iter().filter(exists)) {
            stack.facts[node].terms.retain(|terms| terms.change != self.terms.change);
            if stack.graph.is_wanted(node) {
                stack.facts[node].terms.push(self.terms.clone());
                self.concerned.insert(node, birth);
                self.pending.insert(node);
                self.edited.extend(undone.edited.get(&node));
            }
        }
    }

    /// Whether what happens to a node is this change's doing, and not that of one beside it.
    pub fn accounts_for(&self, nodes: &Nodes, node: NodeId) -> bool {
        let is_anothers = |it: &Terms| it.change != self.terms.change && it.is_on_trial;
        self.concerns(nodes, node)
            && (self.vital.contains(&node)
                || !nodes.stack.facts[node].terms.iter().any(is_anothers))
    }

    pub fn concerns(&self, nodes: &Nodes, node: NodeId) -> bool {
        let birth = self.concerned.get(&node).or(self.leaving.get(&node));
        birth == Some(&nodes.stack.facts[node].birth)
    }

    /// Stage 1. It is left out if such a node leaves too, as that may be the same file or disk.
    pub fn open_stores(&mut self, nodes: &mut Nodes) {
        let stack = &nodes.stack;
        let is_a_store = |node: &NodeId| stack.graph.spec(*node).on.is_empty();
        if !self.leaving.keys().any(is_a_store) {
            let is_new = |node: &NodeId| stack.facts[*node].goal == Goal::Wait;
            let stores: Vec<_> =
                self.pending.iter().copied().filter(is_a_store).filter(is_new).collect();
            stores.into_iter().for_each(|node| self.give_turn(nodes, node));
        }
    }

    /// Stage 2. If the change is forced, nothing waits for a server that is away.
    pub fn retire(&mut self, nodes: &mut Nodes) {
        let stack = &mut nodes.stack;
        for &node in self.leaving.keys() {
            let is_hopeless = self.terms.is_forced && stack.absent_server_below(node).is_some();
            if stack.facts[node].goal != Goal::Abandon {
                stack.facts[node].goal = if is_hopeless { Goal::Abandon } else { Goal::Stop };
            }
            stack.wake(node);
        }
        // Another disk may want their addresses.
        for &node in &self.pending {
            let reduced = stack.facts[node]
                .pinned
                .as_ref()
                .and_then(|old| with_kept_endpoints(old, stack.graph.spec(node)));
            if let Some(reduced) = reduced {
                stack.facts[node].pinned = Some(Arc::new(reduced));
                self.working.insert(node, stack.refresh(node));
            }
        }
        self.working.retain(|node, _| stack.facts[*node].phase == Phase::Up);
    }

    /// Stage 3.
    pub fn apply(&mut self, nodes: &mut Nodes) {
        self.is_applying = true;
        for node in Vec::from_iter(self.pending.iter().copied()) {
            self.give_turn_if_due(nodes, node);
        }
    }

    /// Ends stage 3: pools and drives withdraw the exports that nothing uses any more.
    pub fn withdraw_exports(&mut self, nodes: &mut Nodes) {
        for node in std::mem::take(&mut self.owners) {
            let facts = &nodes.stack.facts[node];
            if self.concerns(nodes, node) && facts.refresh.is_due() && facts.phase == Phase::Up {
                self.working.insert(node, facts.refresh.asked);
            }
        }
    }

    fn give_turn_if_due(&mut self, nodes: &mut Nodes, node: NodeId) {
        let is_done = |edge: &Edge| {
            !self.pending.contains(&edge.node) && !self.working.contains_key(&edge.node)
        };
        if self.pending.contains(&node) && nodes.stack.graph.spec(node).on.iter().all(is_done) {
            self.give_turn(nodes, node);
        }
    }

    fn give_turn(&mut self, nodes: &mut Nodes, node: NodeId) {
        self.pending.remove(&node);
        if !self.is_wanted(nodes, node) {
            // Another change has taken it away, and this one was only to refresh it.
            return;
        }
        let (is_own, is_edited) = (self.vital.contains(&node), self.edited.contains(&node));
        let facts = &nodes.stack.facts[node];
        // One that was down before will be up to date when it is back, whenever that is.
        let is_awaited = is_own
            || facts.phase != Phase::Starting
            || (facts.served.is_none() && (is_edited || facts.goal != Goal::Wait));
        nodes.with(node, |role, stack| {
            let facts = &mut stack.facts[node];
            if is_edited {
                facts.pinned = None;
                facts.goal = Goal::Run;
            }
            facts.refresh.retries |=
                self.scope == Scope::Everything || !self.terms.overwrite.is_empty();
            // A disk has no data of its own, so a second try hides no loss.
            let is_harmless = facts.served.is_none() || matches!(role, Role::Disk(_));
            if is_harmless && (is_own || self.scope == Scope::Everything) {
                role.try_again();
            }
        });
        let asked = nodes.stack.refresh(node);
        if is_awaited {
            self.working.insert(node, asked);
        }
        self.moved(nodes, node);
    }

    /// Follows any progress of a node. Returns whether that is progress of the rollout.
    pub fn moved(&mut self, nodes: &mut Nodes, node: NodeId) -> bool {
        if self.concerned.contains_key(&node) && !self.is_wanted(nodes, node) {
            // Another change has taken it away, and this one was only to refresh it.
            self.pending.remove(&node);
            self.working.remove(&node);
        }
        if !self.concerns(nodes, node) {
            return self.leaving.remove(&node).is_some();
        }
        let facts = &nodes.stack.facts[node];
        let is_done = |asked: &u64| {
            !facts.phase.is_active() || (facts.phase == Phase::Up && facts.refresh.done >= *asked)
        };
        if self.working.get(&node).is_some_and(is_done) {
            self.working.remove(&node);
        }
        if self.is_applying && !self.working.contains_key(&node) && !self.pending.contains(&node) {
            for parent in Vec::from_iter(nodes.stack.graph.parents(node)) {
                self.give_turn_if_due(nodes, parent);
            }
        }
        true
    }

    fn is_wanted(&self, nodes: &Nodes, node: NodeId) -> bool {
        self.concerns(nodes, node) && nodes.stack.graph.is_wanted(node)
    }

    /// The nodes that the present stage waits for: those that have their turn.
    pub fn working(&self) -> impl Iterator<Item = NodeId> {
        self.working.keys().copied()
    }

    /// The nodes that have to be gone: before stage 3 those that nothing lingers for, and then all.
    /// One that has been abandoned goes when its last request has ended, which may be never.
    pub fn going(&self, nodes: &Nodes) -> impl Iterator<Item = NodeId> {
        let stack = &nodes.stack;
        self.leaving.keys().copied().filter(move |&node| {
            let is_due = self.is_applying
                || stack.graph.presence(node) == Presence::Leaving
                || nodes.is_in_the_way(node);
            let is_hopeless =
                || stack.facts[node].goal == Goal::Abandon && self.is_stalled(nodes, node);
            is_due && !is_hopeless()
        })
    }

    /// Whether an abandoned node's last requests, or those of what is above it, wait for a server.
    fn is_stalled(&self, nodes: &Nodes, node: NodeId) -> bool {
        let stack = &nodes.stack;
        let is_left = |it: &NodeId| stack.graph.is_wanted(*it) && stack.waits_for_its_server(*it);
        (!stack.facts[node].phase.is_active() || stack.is_held(node) && self.is_applying)
            && stack.graph.below([node]).iter().any(is_left)
    }

    /// Stops waiting for a node that is not vital.
    pub fn skip(&mut self, nodes: &mut Nodes, node: NodeId) {
        self.working.remove(&node);
        self.moved(nodes, node);
    }

    /// Has the nodes that leave stop without a last flush.
    pub fn abandon(&mut self, nodes: &mut Nodes) {
        for node in Vec::from_iter(self.going(nodes)) {
            nodes.stack.facts[node].goal = Goal::Abandon;
            nodes.stack.wake(node);
        }
    }

    /// The nodes that leave, but that an undo can still keep.
    pub fn spared(&self, nodes: &Nodes) -> BTreeSet<NodeId> {
        let runs_on = |node: &NodeId| {
            let facts = &nodes.stack.facts[*node];
            let is_disk = nodes.stack.graph.spec(*node).disk().is_some();
            // An old leg is started again if it dies while its mirror still holds it.
            let is_running = matches!(facts.phase, Phase::Up | Phase::Starting);
            facts.goal == Goal::Run || (is_running && !is_disk)
        };
        self.leaving
            .keys()
            .copied()
            .filter(|node| self.concerns(nodes, *node))
            .filter(runs_on)
            .collect()
    }

    /// Lets go of the nodes. Those that it has not waited for go on by themselves.
    pub fn finish(mut self, nodes: &mut Nodes) {
        while let Some(node) = self.pending.pop_first() {
            self.give_turn(nodes, node);
        }
        for &node in self.concerned.keys() {
            if self.concerns(nodes, node) {
                nodes.stack.facts[node].terms.retain(|terms| terms.change != self.terms.change);
                nodes.stack.wake(node);
            }
            if self.is_wanted(nodes, node) && nodes.stack.facts[node].terms.is_empty() {
                nodes.enter_in_record(node);
                if self.vital.contains(&node) && nodes.stack.graph.spec(node).disk().is_some() {
                    nodes.stack.effects.push(Effect::CommitDisk(node));
                }
            }
        }
    }
}

/// Gives the nodes that have been added their roles. They wait for their turn.
pub fn define(nodes: &mut Nodes, old: &Graph, added: BTreeMap<NodeId, Vec<usize>>) {
    let ids = Vec::from_iter(added.keys().copied());
    let stack = &mut nodes.stack;
    stack.recorder.edit().welcome(&stack.graph, &ids);
    let mut serials = BTreeMap::from_iter(serials(&stack.graph, stack.recorder.record(), &ids));
    for (node, workers) in added {
        let replaces_another = old.find(&nodes.stack.graph.spec(node).name).is_some();
        let serial = serials.remove(&node).unwrap_or_default();
        nodes.define(node, Facts { workers, serial, replaces_another, ..Facts::default() });
    }
}

/// A node is vital if its config is new, if its mirror may overwrite a leg, or if it was serving
/// and sits on a vital node or on one of the edited volumes, which `roots` has the users of.
fn find_vital(
    stack: &crate::stack::Stack,
    old: &Graph,
    terms: &Terms,
    edited: &BTreeSet<NodeId>,
    roots: &BTreeSet<NodeId>,
    pools: &BTreeSet<NodeId>,
) -> BTreeSet<NodeId> {
    let graph = &stack.graph;
    let mut vital = BTreeSet::new();
    for &node in graph.wanted() {
        let spec = graph.spec(node);
        let before = old.find(&spec.name);
        let is_new = || {
            edited.contains(&node)
                && before.is_none_or(|it| by_name(old, it) != by_name(graph, node))
        };
        let overwrites =
            || spec.on.iter().any(|edge| terms.overwrite.contains(&graph.edge_name(*edge)));
        let follows =
            || roots.contains(&node) || spec.on.iter().any(|edge| vital.contains(&edge.node));
        let was_serving =
            before.is_some_and(|it| stack.has_opened(it) && stack.facts[it].phase.is_active());
        if is_new() || (!terms.overwrite.is_empty() && overwrites()) || (was_serving && follows()) {
            vital.insert(node);
        }
    }
    // Only now, as the pool's other disks have no part in the change.
    vital.extend(pools);
    vital
}

/// A disk's old spec without the endpoints that the new one lacks, if there are any such.
pub fn with_kept_endpoints(old: &Spec, new: &Spec) -> Option<Spec> {
    fn kept<T: Clone + PartialEq>(old: &Option<T>, new: &Option<T>) -> Option<T> {
        old.clone().filter(|_| old == new)
    }
    let (disk, new) = (old.disk()?, new.disk()?);
    let reduced = Disk {
        vdisk: kept(&disk.vdisk, &new.vdisk),
        vhost_user: kept(&disk.vhost_user, &new.vhost_user),
        vfio_user: kept(&disk.vfio_user, &new.vfio_user),
        nbd: kept(&disk.nbd, &new.nbd),
        nvme_tcp: kept(&disk.nvme_tcp, &new.nvme_tcp),
        ..disk.clone()
    };
    (reduced != *disk).then(|| Spec { kind: Kind::Disk(reduced.into()), ..old.clone() })
}

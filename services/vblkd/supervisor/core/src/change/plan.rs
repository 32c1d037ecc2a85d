//! Works out what edits mean for the running graph, on a copy of it.
//!
//! A node that is still the same thing is *kept*, with its id. Any other *leaves*, and a new one of
//! the same name is *added*; what sits on it then cannot be kept either, unless that is a mirror.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, ensure};
use vblk_config::{Disk, Kind, MAX_NODES};

use super::edits::{Edits, Link, by_name};
use crate::graph::layout::Rivals;
use crate::graph::{Graph, NodeId, Presence, Spec, layout};
use crate::moves;
use crate::stack::Stack;

pub struct Plan {
    /// It still has the nodes that leave.
    pub graph: Graph,
    /// With their workers.
    pub added: BTreeMap<NodeId, Vec<usize>>,
    /// The kept nodes whose spec differs, and those that were leaving and now stay.
    pub altered: BTreeSet<NodeId>,
    pub leaving: BTreeSet<NodeId>,
    /// The kept nodes that need another worker, each with that worker.
    pub moves: Vec<(NodeId, usize)>,
}

impl Plan {
    /// The nodes in `replaced` are not kept, whatever the edits say. Those in `spared` are leaving,
    /// but can be kept after all.
    pub fn new(
        stack: &Stack,
        edits: &Edits,
        mut replaced: BTreeSet<NodeId>,
        spared: &BTreeSet<NodeId>,
    ) -> anyhow::Result<Self> {
        loop {
            let mut plan = Planner::new(stack, edits, &replaced, spared).run()?;
            let had = |node| (!plan.added.contains_key(&node)).then(|| &*stack.facts[node].workers);
            let mut workers = layout::workers(&plan.graph, stack.host.workers, had, Rivals::Stay);
            // A node's leases belong to one worker, so it can only start over on another.
            let must_move = |node: &NodeId| had(*node).is_some_and(|had| had != workers[*node]);
            let moving = plan.graph.wanted().iter().copied().filter(must_move);
            let (movable, others): (Vec<_>, Vec<_>) =
                moving.partition(|it| moves::is_movable(stack, *it));
            if others.is_empty() {
                plan.moves = movable.into_iter().map(|node| (node, workers[node][0])).collect();
                for (node, own) in &mut plan.added {
                    *own = std::mem::take(&mut workers[*node]);
                }
                return Ok(plan);
            }
            replaced.extend(others);
        }
    }

    /// The nodes that it adds or alters.
    pub fn edited(&self) -> impl Iterator<Item = NodeId> {
        self.added.keys().chain(&self.altered).copied()
    }
}

struct Planner<'a> {
    stack: &'a Stack,
    edits: &'a Edits,
    replaced: &'a BTreeSet<NodeId>,
    spared: BTreeMap<&'a str, NodeId>,
    plan: Plan,
    /// The node that each name has in the new graph, as far as that has been decided.
    decided: BTreeMap<String, NodeId>,
    /// The names to look at: edited nodes, and the parents of those that leave.
    undecided: Vec<String>,
}

impl<'a> Planner<'a> {
    fn new(
        stack: &'a Stack,
        edits: &'a Edits,
        replaced: &'a BTreeSet<NodeId>,
        spared: &BTreeSet<NodeId>,
    ) -> Self {
        let name = |node: NodeId| &stack.graph.spec(node).name;
        let edited = edits.order.iter().rev().filter(|name| edits.nodes.contains_key(*name));
        let undecided = replaced.iter().map(|node| name(*node)).chain(edited).cloned().collect();
        let plan = Plan {
            graph: stack.graph.clone(),
            added: BTreeMap::new(),
            altered: BTreeSet::new(),
            moves: Vec::new(),
            leaving: BTreeSet::new(),
        };
        let spared = spared.iter().map(|node| (&**name(*node), *node)).collect();
        Self { stack, edits, replaced, spared, plan, decided: BTreeMap::new(), undecided }
    }

    fn run(mut self) -> anyhow::Result<Plan> {
        let old = &self.stack.graph;
        let is_removed = |name: &str| matches!(self.edits.nodes.get(name), Some(None));
        for node in
            self.edits.nodes.keys().filter(|it| is_removed(it)).filter_map(|it| old.find(it))
        {
            self.dismiss(node);
        }
        while let Some(name) = self.undecided.pop() {
            if !is_removed(&name) {
                self.decide(&name, 0)?;
            }
        }
        let Plan { graph, leaving, .. } = &mut self.plan;
        for ((pool, volume), size) in &self.edits.volumes {
            match (graph.find(pool).filter(|pool| graph.spec(*pool).is_pool()), size) {
                (Some(pool), Some(size)) => graph.volumes_mut(pool).insert(volume.clone(), *size),
                (Some(pool), None) => graph.volumes_mut(pool).remove(volume),
                (None, _) => None,
            };
        }
        let staying =
            leaving.iter().flat_map(|it| old.parents(*it)).filter(|it| !leaving.contains(it));
        let still_used = old.below(staying.collect::<Vec<_>>());
        for node in leaving.intersection(&still_used) {
            graph.dismiss(*node, Presence::Lingering);
        }
        graph.reorder(self.edits.order.iter().map(String::as_str));
        ensure!(graph.wanted().len() <= MAX_NODES, "a stack has at most {MAX_NODES} nodes");
        ensure!(graph.id_limit() <= crate::MAX_IDS, "too many nodes are still leaving");
        Ok(self.plan)
    }

    fn dismiss(&mut self, node: NodeId) {
        let old = &self.stack.graph;
        self.plan.graph.dismiss(node, Presence::Leaving);
        self.plan.leaving.insert(node);
        self.undecided.extend(old.parents(node).map(|parent| old.spec(parent).name.clone()));
    }

    /// Puts the node of this name into the new graph, after all that it sits on.
    fn decide(&mut self, name: &str, depth: usize) -> anyhow::Result<NodeId> {
        if let Some(node) = self.decided.get(name) {
            return Ok(*node);
        }
        // Each config has been checked, but two changes may not have known of each other.
        ensure!(depth <= 64, "the nodes form a cycle through {name}");
        let old = &self.stack.graph;
        let present = old.find(name);
        let wanted =
            self.edits.nodes.get(name).cloned().unwrap_or_else(|| Some(by_name(old, present?)));
        let wanted =
            wanted.with_context(|| format!("another change has removed {name}, or uses it"))?;
        let mut on = Vec::new();
        for Link { node, export } in &wanted.on {
            let child = self.decide(node, depth + 1)?;
            on.push(self.plan.graph.export(child, export));
        }
        let spec = wanted.with_children(on);

        let candidates = self.spared.get(name).copied().into_iter().chain(present);
        let mut candidates = candidates.filter(|node| !self.replaced.contains(node));
        let kept = candidates.find(|node| self.continues(*node, &spec));
        if let Some(present) = present.filter(|present| kept != Some(*present)) {
            self.dismiss(present);
        }
        let node = match kept {
            Some(node) if kept == present && **old.spec(node) == spec => node,
            Some(node) => {
                self.plan.graph.set(node, spec);
                self.plan.altered.insert(node);
                node
            }
            None => {
                let node = self.plan.graph.add(spec);
                if let Some(present) = present.filter(|_| self.plan.graph.spec(node).is_pool()) {
                    self.plan.graph.volumes_mut(node).clone_from(old.volumes(present));
                }
                self.plan.added.insert(node, Vec::new());
                node
            }
        };
        self.decided.insert(name.into(), node);
        Ok(node)
    }

    /// Whether `new` shows the same data as this node, and in the same way.
    fn continues(&self, node: NodeId, new: &Spec) -> bool {
        let old = self.stack.graph.spec(node);
        let shared = old.on.iter().filter(|edge| new.on.contains(edge)).count();
        let served = self.stack.facts[node].served.as_ref().map(|served| served.size);
        let fixed =
            |it: &Disk| (it.block_size, it.serial.clone(), it.uuid, it.queues, it.zero_copy);
        let has_same_rights = old.writes == new.writes;
        match (&old.kind, &new.kind) {
            (Kind::File(a), Kind::File(b)) => {
                (&a.path, a.direct) == (&b.path, b.direct) && has_same_rights
            }
            (Kind::Remote(a), Kind::Remote(b)) => a.target == b.target && has_same_rights,
            (Kind::Nvme(a), Kind::Nvme(b)) => a == b,
            (Kind::Layer(a), Kind::Layer(b)) => {
                let size = b.part().and_then(|window| window.size);
                // Another file with a member's header may be an old copy of that member.
                let has_its_members = shared == old.on.len() && shared == new.on.len();
                (a.kind, &a.identity) == (b.kind, &b.identity)
                    && size.is_none_or(|size| Some(size) >= served)
                    && (has_its_members || (shared > 0 && new.is_mirror()))
            }
            // A classifier or a user's function knows its children by their position.
            (Kind::Function(_), Kind::Function(_)) => old.on == new.on,
            (Kind::Disk(a), Kind::Disk(b)) => {
                old.on == new.on && fixed(a) == fixed(b) && has_same_rights
            }
            _ => false,
        }
    }
}

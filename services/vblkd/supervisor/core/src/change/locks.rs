//! Which changes may run side by side: those of which neither alters what the other relies on.

use std::collections::BTreeSet;

use super::edits::Edits;
use super::plan::Plan;
use crate::graph::{Graph, NodeId};

/// Nodes go by name, and a pool's volumes or a drive's namespaces as `NODE/NAME`. So two changes
/// can each put a disk on one pool.
#[derive(Default)]
pub struct Locks {
    pub exclusive: BTreeSet<String>,
    shared: BTreeSet<String>,
}

impl Locks {
    /// `old` is the graph that the plan was made for.
    pub fn of(old: &Graph, plan: &Plan, edits: &Edits) -> Self {
        let mut locks = Self { exclusive: edits.volume_names(), shared: BTreeSet::new() };
        // An edit that changes nothing now would do so after another change to its node.
        locks.exclusive.extend(edits.nodes.keys().cloned());
        locks.add(old, plan.leaving.iter().chain(&plan.altered).copied().collect());
        locks.add(&plan.graph, plan.edited().collect());
        let pools = edits.volumes.keys().filter_map(|(pool, _)| plan.graph.find(pool));
        locks.rely_on(&plan.graph, pools.collect());
        locks
    }

    fn add(&mut self, graph: &Graph, nodes: BTreeSet<NodeId>) {
        for spec in nodes.iter().map(|node| graph.spec(*node)) {
            let named = spec.on.iter().filter(|edge| graph.spec(edge.node).has_named_exports());
            self.exclusive.extend(named.map(|edge| graph.edge_name(*edge)));
            self.exclusive.insert(spec.name.clone());
        }
        self.rely_on(graph, nodes);
    }

    fn rely_on(&mut self, graph: &Graph, nodes: BTreeSet<NodeId>) {
        for spec in graph.below(nodes).into_iter().map(|node| graph.spec(node)) {
            self.shared.extend(spec.on.iter().map(|edge| graph.edge_name(*edge)));
            self.shared.insert(spec.name.clone());
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.exclusive.contains(name) || self.shared.contains(name)
    }

    /// Something that both need, and that either alters.
    pub fn conflict<'a>(&'a self, other: &'a Self) -> Option<&'a String> {
        let pairs = [
            (&self.exclusive, &other.exclusive),
            (&self.exclusive, &other.shared),
            (&self.shared, &other.exclusive),
        ];
        pairs.into_iter().find_map(|(one, other)| one.intersection(other).next())
    }
}

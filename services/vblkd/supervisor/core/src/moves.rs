//! Moves running nodes from one worker to another.
//!
//! The disks of a spread pool have to come together on its home when something is put below the pool
//! that only one worker can reach, such as a remote leg. A worker takes over clients only as it
//! starts, so the router is replaced, which is a pause for every client and cuts none off.

use std::collections::{BTreeMap, BTreeSet};

use vblk_config::Kind;

use crate::effect::Effect;
use crate::graph::NodeId;
use crate::graph::layout::{self, Rivals};
use crate::stack::Stack;

/// Whether a node has one of the workers of a spread pool that it sits on. Any other node that needs
/// another worker is replaced.
pub fn is_movable(stack: &Stack, node: NodeId) -> bool {
    let is_spread =
        |it: NodeId| stack.graph.spec(it).is_pool() && stack.facts[it].workers.len() > 1;
    stack.facts[node].workers.len() == 1 && stack.graph.below([node]).into_iter().any(is_spread)
}

/// Gives each of these nodes the worker that comes with it. All that it is connected to on its old
/// worker goes along, also what is leaving. The present router is told nothing from here on.
pub fn make(stack: &mut Stack, mut moves: Vec<(NodeId, usize)>) {
    let mut done = BTreeSet::new();
    while let Some((node, worker)) = moves.pop() {
        if stack.facts[node].workers == [worker] || !done.insert(node) {
            continue;
        }
        let old = std::mem::replace(&mut stack.facts[node].workers, vec![worker]);
        let (graph, facts) = (&stack.graph, &stack.facts);
        let children = graph.spec(node).on.iter().chain(&facts[node].holds).map(|edge| edge.node);
        let is_tied = |it: &NodeId| {
            facts[*it].workers == old && !matches!(graph.spec(*it).kind, Kind::Nvme(_))
        };
        moves.extend(children.chain(graph.all_users(node)).filter(is_tied).map(|it| (it, worker)));
        stack.moved.insert(node);
        stack.has_router = false;
    }
}

/// Everything starts over with a new router, so disks that compete by weight come together for free.
pub fn precede_a_router(stack: &mut Stack) {
    let had = |node: NodeId| Some(&*stack.facts[node].workers);
    let workers = layout::workers(&stack.graph, stack.host.workers, had, Rivals::Gather);
    let wanted = stack.graph.wanted().iter().copied();
    let moving: Vec<_> =
        wanted.filter(|node| stack.facts[*node].workers != workers[*node]).collect();
    if moving.iter().all(|node| is_movable(stack, *node)) {
        make(stack, moving.into_iter().map(|node| (node, workers[node][0])).collect());
    }
    for node in std::mem::take(&mut stack.moved) {
        if stack.graph.exists(node) && stack.graph.spec(node).disk().is_some() {
            stack.effects.push(Effect::MoveDisk { node, worker: stack.facts[node].workers[0] });
        }
    }
}

/// Says so if any of these disks, whose weights have changed, has rivals on another worker.
pub fn point_out_rivals_apart(stack: &mut Stack, disks: &[NodeId]) {
    let contest_of = |node: NodeId| stack.facts[node].share.weight.map(|(contest, _)| contest);
    // The last disk of a contest stands for it, and that should be one whose config has a weight.
    let mut disks = disks.to_vec();
    disks.sort_by_key(|it| stack.graph.spec(*it).disk().is_some_and(|disk| disk.weight.is_some()));
    let mut changed: BTreeMap<_, _> =
        disks.iter().filter_map(|it| Some((contest_of(*it)?, *it))).collect();
    let mut apart = Vec::new();
    for &node in stack.graph.wanted() {
        let Some(contest) = contest_of(node) else { continue };
        if changed
            .get(&contest)
            .is_some_and(|it| stack.facts[*it].workers != stack.facts[node].workers)
        {
            apart.extend(changed.remove(&contest));
        }
    }
    for disk in apart {
        let advice = "some of the disks that it competes with are on another worker, so weights hold among all only after `vblk restart router`";
        stack.print(disk, format!("{}: {advice}", stack.title(disk)));
    }
}

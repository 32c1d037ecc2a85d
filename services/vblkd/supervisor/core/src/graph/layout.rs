//! What follows from how the nodes are connected: which router worker serves each, and which disks
//! compete by weight. Both take time in proportion to the graph.

use std::collections::BTreeMap;

use vblk_config::Kind;
use vblk_router::Share;

use super::{Graph, NodeId};

const USUAL_WEIGHT: u32 = 100;

/// By id: one node that stands for all those connected to it. Only a child for which `connects`
/// holds ties its parents together.
fn groups(graph: &Graph, connects: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
    fn root(links: &mut [NodeId], mut node: NodeId) -> NodeId {
        while links[node] != node {
            links[node] = links[links[node]];
            node = links[node];
        }
        node
    }
    let mut links: Vec<_> = (0..graph.id_limit()).collect();
    for &node in graph.wanted() {
        for edge in graph.spec(node).on.iter().filter(|edge| connects(edge.node)) {
            let joined = root(&mut links, node);
            links[joined] = root(&mut links, edge.node);
        }
    }
    (0..links.len()).map(|node| root(&mut links, node)).collect()
}

/// By id: if the node is connected to several disks and any of them has a weight, the one with the
/// lowest id. The router knows the contest by that number.
fn contests(graph: &Graph) -> Vec<Option<NodeId>> {
    #[derive(Default)]
    struct Disks {
        all: Vec<NodeId>,
        has_a_weight: bool,
    }
    let groups = groups(graph, |_| true);
    let mut by_group = BTreeMap::<NodeId, Disks>::new();
    for node in graph.all().filter(|node| graph.is_wanted(*node)) {
        if let Some(disk) = graph.spec(node).disk() {
            let disks = by_group.entry(groups[node]).or_default();
            disks.all.push(node);
            disks.has_a_weight |= disk.weight.is_some();
        }
    }
    by_group.retain(|_, disks| disks.has_a_weight && disks.all.len() > 1);
    groups.iter().map(|group| by_group.get(group).map(|disks| disks.all[0])).collect()
}

/// The limits and the weight of each disk.
pub fn shares(graph: &Graph) -> impl Iterator<Item = (NodeId, Share)> {
    let contests = contests(graph);
    graph.wanted().iter().filter_map(move |&node| {
        let disk = graph.spec(node).disk()?;
        let weight = contests[node].map(|contest| (contest, disk.weight.unwrap_or(USUAL_WEIGHT)));
        let (iops, bandwidth) = (disk.iops, disk.bandwidth);
        Some((node, Share { iops, bandwidth, weight, writes_zeros: false }))
    })
}

/// By id: the workers of each wanted node, out of `count`.
///
/// Nodes that are connected share one worker, and a new group gets the worker that has fewest. A
/// drive connects nothing, as it has a ring to the worker of each group on it. But disks that
/// compete by weight need one worker to choose among them.
///
/// `had` gives the workers of a node that is running. It keeps them, unless its group has joined
/// another.
pub fn workers<'a>(
    graph: &Graph,
    count: usize,
    had: impl Fn(NodeId) -> Option<&'a [usize]>,
) -> Vec<Vec<usize>> {
    let contests = contests(graph);
    let has_rings =
        |node: NodeId| matches!(graph.spec(node).kind, Kind::Nvme(_)) && contests[node].is_none();
    let groups = groups(graph, |node| !has_rings(node));
    let mut workers = vec![Vec::new(); graph.id_limit()];
    let mut members = BTreeMap::<NodeId, Vec<NodeId>>::new();
    for &node in graph.wanted() {
        match has_rings(node) {
            true => workers[node] = had(node).unwrap_or_default().to_vec(),
            false => members.entry(groups[node]).or_default().push(node),
        }
    }

    let children = |node: &NodeId| graph.spec(*node).on.iter().map(|edge| edge.node);
    let present_worker = |members: &[NodeId]| {
        let disks = members.iter().copied().filter(|node| graph.spec(*node).disk().is_some());
        let others = members.iter().copied().rev().chain(members.iter().flat_map(children));
        disks.chain(others).find_map(&had).map(|workers| workers[0])
    };
    let mut all: Vec<_> = members.into_values().map(|it| (present_worker(&it), it)).collect();
    all.sort_by_key(|(worker, _)| worker.is_none());
    let mut load = vec![0; count];
    for (worker, members) in all {
        let worker = worker.or((0..count).min_by_key(|worker| load[*worker])).unwrap_or(0);
        load[worker] += 1;
        for node in members.iter().flat_map(children).chain(members.iter().copied()) {
            if !workers[node].contains(&worker) {
                workers[node].push(worker);
            }
        }
    }
    workers.iter_mut().filter(|it| it.is_empty()).for_each(|unused| unused.push(0));
    workers
}

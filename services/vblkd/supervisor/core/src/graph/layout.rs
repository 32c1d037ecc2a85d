//! What follows from how the nodes are connected: which of the router's workers serve each, and
//! which disks compete by weight. Both take time in proportion to the graph.

use std::collections::{BTreeMap, BTreeSet};

use vblk_config::Kind;
use vblk_router::Share;

use super::{Graph, NodeId};

const USUAL_WEIGHT: u32 = 100;

/// By id: one node that stands for all those connected to it. Only a child for which `connects`
/// holds ties all its parents together. Those that share an export of a pool are always tied.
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
        for &edge in &graph.spec(node).on {
            let other = match connects(edge.node) {
                true => edge.node,
                false if !graph.spec(edge.node).is_pool() => continue,
                false => graph
                    .users(edge)
                    .iter()
                    .copied()
                    .find(|it| graph.is_wanted(*it))
                    .unwrap_or(node),
            };
            let joined = root(&mut links, node);
            links[joined] = root(&mut links, other);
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

/// What becomes of running disks that compete by weight, but are on several workers of a pool.
#[derive(Clone, Copy, PartialEq)]
pub enum Rivals {
    /// They stay where they are, and only those of one worker compete.
    Stay,
    Gather,
}

fn is_drive(graph: &Graph, node: NodeId) -> bool {
    matches!(graph.spec(node).kind, Kind::Nvme(_))
}

fn children(graph: &Graph, node: NodeId) -> impl Iterator<Item = NodeId> {
    graph.spec(node).on.iter().map(|edge| edge.node)
}

/// Whether all that is below a pool can take the pool's requests from several workers.
///
/// A mirror orders overlapping writes only within a worker, and a file must be flushed by only one.
/// The pool sees to both, as it gives each cluster to one volume at a time and does all flushes. So
/// nothing else may sit on those nodes.
fn can_spread(graph: &Graph, pool: NodeId) -> bool {
    let suits = |node: NodeId| {
        let spec = graph.spec(node);
        let only_maps = matches!(spec.kind, Kind::File(_)) || spec.is_mirror() || spec.is_striped();
        node == pool || is_drive(graph, node) || (only_maps && graph.parents(node).count() == 1)
    };
    graph.spec(pool).is_pool() && graph.below([pool]).into_iter().all(suits)
}

/// By id: the workers of each wanted node, out of `count`.
///
/// Nodes that are connected form a group, which has one worker as its *home*. A new group gets the
/// worker that has fewest groups with disks. Two kinds of node connect nothing, unless the disks
/// above them compete by weight, for which one worker has to choose among them:
/// - A drive has a ring to each worker that uses it.
/// - A *spread* pool is attached to every worker, and so is all that is below it. So each of its
///   volumes can have any worker, and a new one needs no new ring. The pool's home comes first.
///
/// `had` gives the workers of a node that is running. It keeps them, unless its group has joined
/// another. So a pool that can be spread no longer stays attached, and has all its disks at home.
pub fn workers<'a>(
    graph: &Graph,
    count: usize,
    had: impl Fn(NodeId) -> Option<&'a [usize]>,
    rivals: Rivals,
) -> Vec<Vec<usize>> {
    let contests = contests(graph);
    let has_rings = |node: NodeId| is_drive(graph, node) && contests[node].is_none();
    let is_spread = |pool: &NodeId| {
        let may_spread = match had(*pool) {
            Some(had) => had.len() > 1 && (contests[*pool].is_none() || rivals == Rivals::Stay),
            None => count > 1 && contests[*pool].is_none(),
        };
        may_spread && can_spread(graph, *pool)
    };
    let spread: BTreeSet<_> = graph.wanted().iter().copied().filter(is_spread).collect();
    let groups = groups(graph, |node| !has_rings(node) && !spread.contains(&node));
    let mut members = BTreeMap::<NodeId, Vec<NodeId>>::new();
    for &node in graph.wanted().iter().filter(|node| !has_rings(**node)) {
        members.entry(groups[node]).or_default().push(node);
    }

    let mut layout = Layout {
        graph,
        workers: vec![Vec::new(); graph.id_limit()],
        reach: BTreeMap::new(),
        disk_groups: vec![0; count],
        pools: vec![0; count],
    };
    for &node in graph.wanted() {
        layout.workers[node] = had(node).unwrap_or_default().to_vec();
    }
    // The groups of spread pools come first, and then those that have to be near a running node.
    let mut all: Vec<_> =
        members.into_values().map(|it| (present_home(graph, &it, &had), it)).collect();
    all.sort_by_cached_key(|(home, it)| {
        (!it.iter().any(|node| spread.contains(node)), home.is_none())
    });
    for (present, members) in all {
        let is_new_rival =
            contests[members[0]].is_some() && members.iter().all(|it| had(*it).is_none());
        let home = layout.choose_home(&members, present, is_new_rival);
        layout.settle(&members, home);
        for &pool in members.iter().filter(|node| spread.contains(node)) {
            layout.spread(pool, home, &had);
        }
    }
    layout.workers.iter_mut().filter(|it| it.is_empty()).for_each(|unused| unused.push(0));
    layout.workers
}

/// The home that a group's running members have, or else the drives or volumes that it sits on.
fn present_home<'a>(
    graph: &Graph,
    members: &[NodeId],
    had: impl Fn(NodeId) -> Option<&'a [usize]>,
) -> Option<usize> {
    let all = || members.iter().copied();
    let is_on_several =
        |node: &NodeId| !is_drive(graph, *node) && had(*node).is_some_and(|it| it.len() > 1);
    let disks = all().filter(|node| graph.spec(*node).disk().is_some());
    let drives = all().flat_map(|node| children(graph, node)).filter(|it| is_drive(graph, *it));
    // The worker of a user that is leaving still has the volume's leases.
    let edges =
        all().flat_map(|node| &graph.spec(node).on).filter(|it| graph.spec(it.node).is_pool());
    let former_users = edges.flat_map(|edge| graph.users(*edge)).copied();
    let mut in_order = all()
        .filter(is_on_several)
        .chain(disks)
        .chain(all().rev())
        .chain(drives)
        .chain(former_users);
    in_order.find_map(|node| Some(had(node)?[0]))
}

/// What [`workers`] has decided so far.
struct Layout<'a> {
    graph: &'a Graph,
    workers: Vec<Vec<usize>>,
    /// For each spread pool: the workers that have it and all that is below it, its home first.
    reach: BTreeMap<NodeId, Vec<usize>>,
    /// By worker: how many groups with disks are at home there, and how many spread pools.
    disk_groups: Vec<usize>,
    pools: Vec<usize>,
}

impl Layout<'_> {
    /// A group that `is_new_rival` goes to the home of its pool, where the others will be gathered.
    fn choose_home(&self, members: &[NodeId], present: Option<usize>, is_new_rival: bool) -> usize {
        let below = members.iter().flat_map(|node| children(self.graph, *node));
        let reaches: Vec<_> = below.filter_map(|node| self.reach.get(&node)).collect();
        let pools_home = reaches.first().map(|reach| reach[0]);
        let is_possible = |worker: &usize| reaches.iter().all(|reach| reach.contains(worker));
        // Among equals a pool's home is best, as the pool's own requests then wake no other worker.
        let cost = |worker: &usize| {
            (self.disk_groups[*worker], Some(*worker) != pools_home, self.pools[*worker])
        };
        let best = (0..self.pools.len()).filter(is_possible).min_by_key(cost);
        let preferred = present.or(pools_home.filter(|_| is_new_rival)).filter(is_possible);
        preferred.or(best).or(pools_home).unwrap_or(0)
    }

    fn settle(&mut self, members: &[NodeId], home: usize) {
        let graph = self.graph;
        self.disk_groups[home] +=
            usize::from(members.iter().any(|it| graph.spec(*it).disk().is_some()));
        for &node in members {
            let workers = &mut self.workers[node];
            // A drive's rings are all alike, but a function does its own requests by its first.
            let is_at_home = workers.first() == Some(&home)
                || (is_drive(graph, node) && workers.contains(&home));
            if !is_at_home {
                *workers = vec![home];
            }
        }
        for child in members.iter().flat_map(|node| children(graph, *node)) {
            match self.reach.get(&child) {
                Some(reach) if !reach.contains(&home) => {
                    graph.below([child]).into_iter().for_each(|node| self.attach(node, home))
                }
                _ => self.attach(child, home),
            }
        }
    }

    /// Attaches a pool's new nodes to every worker that its running ones have.
    fn spread<'a>(
        &mut self,
        pool: NodeId,
        home: usize,
        had: impl Fn(NodeId) -> Option<&'a [usize]>,
    ) {
        let nodes = self.graph.below([pool]);
        let is_common = |worker: &usize| {
            *worker != home
                && nodes.iter().filter_map(|node| had(*node)).all(|had| had.contains(worker))
        };
        let reach: Vec<_> =
            [home].into_iter().chain((0..self.pools.len()).filter(is_common)).collect();
        for &node in nodes.iter().filter(|node| had(**node).is_none()) {
            reach.iter().for_each(|worker| self.attach(node, *worker));
        }
        self.pools[home] += 1;
        self.reach.insert(pool, reach);
    }

    fn attach(&mut self, node: NodeId, worker: usize) {
        if !self.workers[node].contains(&worker) {
            self.workers[node].push(worker);
        }
    }
}

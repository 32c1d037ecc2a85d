//! Shares the nodes out among the router's workers.

use std::num::NonZero;
use std::sync::LazyLock;

use vblk_config::{Config, Kind};
use vblk_os::scheme;

use super::share;

/// One thread serves a scheme, and so every disk in it.
const MOST: usize = if scheme::SUPPORTED { 1 } else { 16 };

pub static COUNT: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST));

/// The workers of each node. Nodes that are connected share one, and a new stack gets the one
/// that has fewest. A driver connects nothing: it has a ring to the worker of each stack on it.
/// But disks that compete by weight need one worker to choose among them.
///
/// `had` gives those of a node that is running. It keeps them, unless its stack has joined another.
pub fn assign<'a>(config: &Config, had: impl Fn(usize) -> Option<&'a [usize]>) -> Vec<Vec<usize>> {
    let is_drive = |node: usize| matches!(config.nodes[node].kind, Kind::Nvme(_));
    let is_driver: Vec<_> = (0..config.nodes.len())
        .map(|node| is_drive(node) && share::competitors(config, node).len() < 2)
        .collect();
    let is_driver = |node: usize| is_driver[node];
    let all = 0..config.nodes.len();
    let mut stack: Vec<_> = all.clone().collect();
    for (index, node) in config.nodes.iter().enumerate() {
        for edge in node.on.iter().filter(|edge| !is_driver(edge.node)) {
            let (joined, into) = (stack[edge.node], stack[index]);
            stack.iter_mut().filter(|stack| **stack == joined).for_each(|stack| *stack = into);
        }
    }
    let roots = all.clone().filter(|node| stack[*node] == *node && !is_driver(*node));
    let members = |root| all.clone().filter(|node| stack[*node] == root).collect::<Vec<_>>();
    let settled = |members: &Vec<usize>| {
        let is_disk = |node: &usize| matches!(config.nodes[*node].kind, Kind::Disk(_));
        let below = members.iter().flat_map(|node| &config.nodes[*node].on).map(|edge| edge.node);
        let disks = members.iter().copied().filter(is_disk);
        disks.chain(members.iter().copied().rev()).chain(below).find_map(&had).map(|had| had[0])
    };
    let mut stacks: Vec<_> = roots.map(members).map(|it| (settled(&it), it)).collect();
    stacks.sort_by_key(|(worker, _)| worker.is_none());

    let of_a_driver = |node| had(node).filter(|_| is_driver(node)).unwrap_or_default().to_vec();
    let (mut workers, mut load): (Vec<_>, _) =
        (all.clone().map(of_a_driver).collect(), vec![0; *COUNT]);
    for (worker, members) in stacks {
        let worker = worker.or((0..*COUNT).min_by_key(|worker| load[*worker])).unwrap_or(0);
        load[worker] += 1;
        let below = members.iter().flat_map(|node| &config.nodes[*node].on).map(|edge| edge.node);
        for node in below.chain(members.iter().copied()) {
            if !workers[node].contains(&worker) {
                workers[node].push(worker);
            }
        }
    }
    workers.iter_mut().filter(|it| it.is_empty()).for_each(|unused| unused.push(0));
    workers
}

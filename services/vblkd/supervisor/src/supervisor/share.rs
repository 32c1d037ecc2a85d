//! Works out which disks compete by weight.

use std::collections::BTreeSet;

use vblk_config::{Config, Kind};
use vblk_router::Share;

const USUAL_WEIGHT: u32 = 100;

/// The disks that are connected to `node`, through whatever they sit on, if any has a weight.
pub fn competitors(config: &Config, node: usize) -> BTreeSet<usize> {
    let weight = |node: usize| match &config.nodes[node].kind {
        Kind::Disk(disk) => Some(disk.weight),
        _ => None,
    };
    let all = || 0..config.nodes.len();
    if all().all(|node| weight(node).flatten().is_none()) {
        return BTreeSet::new();
    }
    let (mut found, mut before) = (vec![false; config.nodes.len()], 0);
    found[node] = true;
    loop {
        for (parent, edge) in
            all().flat_map(|it| config.nodes[it].on.iter().map(move |edge| (it, edge)))
        {
            let either = found[parent] | found[edge.node];
            (found[parent], found[edge.node]) = (either, either);
        }
        let count = found.iter().filter(|it| **it).count();
        if std::mem::replace(&mut before, count) == count {
            break;
        }
    }
    let disks = all().filter(|node| found[*node] && weight(*node).is_some());
    let has_weight = disks.clone().any(|disk| weight(disk).flatten().is_some());
    disks.filter(|_| has_weight).collect()
}

/// For any node but a disk it is the default.
pub fn of(config: &Config, node: usize) -> Share {
    let Kind::Disk(disk) = &config.nodes[node].kind else { return Share::default() };
    let competitors = competitors(config, node);
    let backend = competitors.first().filter(|_| competitors.len() > 1);
    let weight = backend.map(|first| (*first, disk.weight.unwrap_or(USUAL_WEIGHT)));
    Share { iops: disk.iops, bandwidth: disk.bandwidth, weight, writes_zeros: false }
}

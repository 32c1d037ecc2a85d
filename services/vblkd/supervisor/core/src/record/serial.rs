//! The serials of disks whose config gives none.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::Record;
use crate::graph::{Graph, NodeId};

/// The size of virtio-blk's device ID (virtio 1.2, 5.2.6).
const MAX_BYTES: usize = 20;

fn start_of(name: &str) -> &str {
    &name[..name.len().min(MAX_BYTES)]
}

/// The serial of each of these nodes that is a disk: the config's, or the one that it has had, or
/// the start of its name. If another disk would have that too, it is a shorter start and a hash.
pub fn serials(graph: &Graph, record: &Record, nodes: &[NodeId]) -> Vec<(NodeId, String)> {
    let is_disk = |node: &&NodeId| graph.spec(**node).disk().is_some();
    let fixed = |node: NodeId| {
        let configured = graph.spec(node).disk()?.serial.as_deref();
        configured.or_else(|| record.get(graph, node)?.serial.as_deref())
    };
    let disks = || nodes.iter().filter(is_disk).copied();
    let new_disks = disks().filter(|disk| fixed(*disk).is_none());
    let mut wishes = BTreeMap::from_iter(new_disks.map(|it| (start_of(&graph.spec(it).name), 0)));
    // Only the serials that are wished for matter, so that a change need not sort all of them.
    let configured =
        graph.wanted().iter().filter_map(|it| graph.spec(*it).disk()?.serial.as_deref());
    let is_in_force = |name: &str| {
        graph
            .find(name)
            .is_some_and(|it| graph.spec(it).disk().is_some_and(|disk| disk.serial.is_none()))
    };
    let recorded = record.0.iter().filter_map(|(name, entry)| {
        entry.serial.as_deref().filter(|it| wishes.contains_key(it) && is_in_force(name))
    });
    let taken: BTreeSet<_> =
        configured.filter(|it| wishes.contains_key(it)).chain(recorded).collect();
    for &disk in graph.wanted().iter().filter(is_disk) {
        if let Some(count) = wishes.get_mut(start_of(&graph.spec(disk).name)) {
            *count += usize::from(fixed(disk).is_none());
        }
    }
    let choose = |name: &str| {
        let plain = start_of(name);
        if !taken.contains(plain) && (name == plain || wishes[plain] == 1) {
            return plain.into();
        }
        let hash = Uuid::new_v5(&Uuid::nil(), name.as_bytes()).simple().to_string();
        format!("{plain:.9}-{hash:.10}")
    };
    let serial = |disk| fixed(disk).map_or_else(|| choose(&graph.spec(disk).name), String::from);
    disks().map(|disk| (disk, serial(disk))).collect()
}

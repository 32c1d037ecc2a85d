//! Works out what a new config means for the running graph. Nothing here changes anything.
//!
//! A node that is still the same thing is *kept*: it stays in its slot, and its exports keep their
//! numbers, because requests in flight go by those. Any other *leaves*, and a new one of the same
//! name is *added* in another slot.

use std::collections::{BTreeMap, BTreeSet};

use vblk_config::{Config, Disk, Edge, Kind, Node};

use vblk_function::Health;

use super::{Phase, Supervisor, workers};

pub struct Plan {
    /// By slot. It still has the nodes that leave, and the exports that only they use.
    pub graph: Config,
    /// The slot of each node of the new config.
    pub order: Vec<usize>,
    /// With their workers.
    pub added: BTreeMap<usize, Vec<usize>>,
    pub leaving: Vec<usize>,
}

/// Whether `new` shows the same data in the same way. `shared` counts the children that both have,
/// and `served` is the size that `old` has, if it has opened.
fn continues(old: &Node, new: &Node, shared: usize, served: Option<u64>) -> bool {
    let fixed = |it: &Disk| (it.block_size, it.serial.clone(), it.uuid, it.queues, it.zero_copy);
    let same_rights = old.writes == new.writes;
    (shared > 0 || new.on.is_empty())
        && match (&old.kind, &new.kind) {
            (Kind::File(a), Kind::File(b)) => {
                (&a.path, a.direct) == (&b.path, b.direct) && same_rights
            }
            (Kind::Layer(a), Kind::Layer(b)) => {
                let size = b.part().and_then(|part| part.size);
                // Another file with a member's header may be an old copy of it.
                let has_all = shared == old.on.len() && shared == new.on.len();
                (a.kind, &a.identity) == (b.kind, &b.identity)
                    && size.is_none_or(|size| Some(size) >= served)
                    && (has_all || !new.kind.has_parts())
            }
            (Kind::Disk(a), Kind::Disk(b)) => fixed(a) == fixed(b) && same_rights,
            (Kind::Remote(a), Kind::Remote(b)) => a.target == b.target && same_rights,
            (Kind::Function(_), Kind::Function(_)) => true,
            (a, b) => a == b,
        }
}

/// The number of the export with this name, which is added if need be.
fn number_of(exports: &mut Vec<String>, name: &str) -> usize {
    let at = |name| exports.iter().position(|it| it == name);
    let number = at(name).or_else(|| at("")).unwrap_or(exports.len());
    exports.resize(exports.len().max(number + 1), String::new());
    exports[number] = name.into();
    number
}

impl Supervisor {
    /// The nodes in `replaced` are not kept, whatever the config says.
    pub(super) fn plan(&self, new: &Config, mut replaced: BTreeSet<usize>) -> Plan {
        let (kept, workers) = loop {
            let kept = self.find_kept(new, &replaced);
            let had = |node: usize| kept[node].map(|slot| &*self.nodes[slot].workers);
            let workers = workers::assign(new, had);
            // A node's leases belong to one worker, so it can only start over on another.
            let must_move = |node: &usize| had(*node).is_some_and(|had| had != workers[*node]);
            let moved: Vec<_> =
                (0..kept.len()).filter(must_move).filter_map(|it| kept[it]).collect();
            if moved.is_empty() {
                break (kept, workers);
            }
            replaced.extend(moved);
        };

        let in_use = || self.order.iter().chain(&self.leaving).copied();
        let taken: BTreeSet<_> = in_use().collect();
        let mut free = (0..).filter(|slot| !taken.contains(slot));
        let order: Vec<_> = kept.iter().filter_map(|it| it.or_else(|| free.next())).collect();
        let (mut graph, mut added) = (Config::clone(&self.config), BTreeMap::new());
        for (((node, kept), &slot), workers) in new.nodes.iter().zip(kept).zip(&order).zip(workers)
        {
            let mut renumber = |edge: &Edge| {
                let (node, name) = (order[edge.node], &new.nodes[edge.node].exports[edge.export]);
                Edge { node, export: number_of(&mut graph.nodes[node].exports, name) }
            };
            let on = node.on.iter().map(&mut renumber).collect();
            let exports = kept.map_or(&node.exports, |slot| &graph.nodes[slot].exports).clone();
            let node = Node { on, exports, ..node.clone() };
            match graph.nodes.get_mut(slot) {
                Some(old) => *old = node,
                None => graph.nodes.push(node),
            }
            added.extend(kept.is_none().then_some((slot, workers)));
        }
        let leaving = in_use().filter(|slot| !order.contains(slot)).collect();
        Plan { graph, order, added, leaving }
    }

    /// For each node of `new`, the slot of the one that it continues.
    fn find_kept(&self, new: &Config, replaced: &BTreeSet<usize>) -> Vec<Option<usize>> {
        // A leg that a failed reload was to drop is still there when that is undone.
        let spared = self.leaving.iter().filter(|slot| self.nodes[**slot].phase == Phase::Up);
        let candidates: Vec<_> =
            spared.chain(&self.order).filter(|it| !replaced.contains(it)).collect();
        let mut kept = Vec::new();
        for node in &new.nodes {
            let is_same = |old: &Edge, new_edge: &Edge| {
                kept[new_edge.node] == Some(old.node)
                    && new.nodes[new_edge.node].exports[new_edge.export]
                        == self.config.nodes[old.node].exports[old.export]
            };
            let is_shared = |old: &&Edge| node.on.iter().any(|it| is_same(old, it));
            // A classifier or a user's function knows its nodes by their position.
            let is_on_the_same = |old: &Node| {
                old.on.len() == node.on.len()
                    && old.on.iter().zip(&node.on).all(|(a, b)| is_same(a, b))
            };
            let fits = |slot: usize| {
                let (old, served) = (&self.config.nodes[slot], self.nodes[slot].size);
                old.name == node.name
                    && (!matches!(node.kind, Kind::Disk(_) | Kind::Function(_))
                        || is_on_the_same(old))
                    && continues(old, node, old.on.iter().filter(is_shared).count(), served)
            };
            let found = candidates.iter().find(|slot| fits(***slot));
            kept.push(found.map(|slot| **slot));
        }
        kept
    }

    /// Only a mirror can make up for what a file has lost, or for a server that has another disk now.
    pub(super) fn is_a_lost_leg(&self, slot: usize, overwrite: &[String]) -> bool {
        let nodes = &self.config.nodes;
        let mut users =
            self.order.iter().filter(|it| nodes[**it].on.iter().any(|edge| edge.node == slot));
        let state = &self.nodes[slot];
        let is_lost = match (&nodes[slot].kind, &state.phase, &state.health) {
            (Kind::File(_), Phase::Failed(_), _) => true,
            (Kind::File(_), ..) => state.gone.is_some() && overwrite.contains(&nodes[slot].name),
            // One that is only out of reach has writes to fence, and others to send again.
            (Kind::Remote(_), Phase::Up, (Health::Failed, why)) => {
                why.contains(vblk_remote::ANOTHER_DISK)
            }
            _ => false,
        };
        is_lost && users.all(|user| nodes[*user].kind.has_copies() && nodes[*user].on.len() > 1)
    }
}

//! What one of a router's workers knows of its nodes. It asserts what the real one relies on.

use std::collections::{BTreeMap, BTreeSet};

use vblk_protocol::{Clients, Notice, Order};
use vblk_router::{Edge, Event};
use vblk_supervisor_core::NodeId;

#[derive(Debug, Default)]
pub struct Node {
    pub is_attached: bool,
    /// I/O of a process that has been detached is still under way.
    pub is_fencing: bool,
    pub is_serving: bool,
    pub has_failed: bool,
    pub exports: usize,
    pub children: Vec<Edge>,
    /// For a disk that is open: its size.
    pub open: Option<u64>,
}

#[derive(Default)]
pub struct Router {
    pub nodes: BTreeMap<NodeId, Node>,
    /// The disks that let no new client in, each with the question that has sealed it.
    pub seals: BTreeSet<(NodeId, u64)>,
    /// The disks whose last `SetDisk` lacked memory.
    lacking: BTreeSet<NodeId>,
    /// The functions whose home is another worker. That one alone may have some of their children.
    guests: BTreeSet<NodeId>,
}

impl Router {
    /// `clients` has the disks with one. If the router `lacks`, it has no handles for this order.
    pub fn obey(
        &mut self,
        order: Order,
        clients: &BTreeSet<NodeId>,
        lacks: bool,
    ) -> Option<Notice> {
        match order {
            Order::AddFile { node, .. }
                if self.nodes.get(&node).is_some_and(|it| it.is_serving) => {}
            Order::AddFile { node, .. }
            | Order::Attach { node, .. }
            | Order::SetDisk { node, .. }
                if lacks =>
            {
                self.lacking.insert(node);
                self.nodes.entry(node).or_default().exports = usize::MAX;
                return Some(Notice::Lacks { node, reason: "no handles".into() });
            }
            Order::AddFile { node, .. } => {
                self.nodes.insert(node, Node { is_serving: true, exports: 1, ..Node::default() });
            }
            Order::Attach { node, slot, children, exports, .. } => {
                let old = self.nodes.get(&node);
                assert!(
                    old.is_none_or(|it| !it.is_attached && !it.is_fencing),
                    "{node} is not fenced"
                );
                if slot > 0 {
                    self.guests.insert(node);
                }
                let children = self.check_edges(node, children);
                self.nodes
                    .insert(node, Node { is_attached: true, exports, children, ..Node::default() });
            }
            Order::Reshape { node, children, exports, withdrawn } => {
                let is_withdrawn =
                    |edge: &Edge| edge.node == node && withdrawn.contains(&edge.export);
                let user = self.nodes.iter().find(|(_, it)| it.uses(is_withdrawn));
                assert!(user.is_none(), "an export of {node} is withdrawn under {user:?}");
                let children = self.check_edges(node, children);
                let state = self.nodes.entry(node).or_default();
                state.children = children;
                state.exports = exports;
                return Some(Notice::Reshaped { node });
            }
            Order::Serve { node, .. } => {
                self.nodes.entry(node).and_modify(|state| state.is_serving = state.is_attached);
            }
            Order::Detach { node, .. } => self.detach(node),
            Order::Fail { node } => self.nodes.entry(node).or_default().has_failed = true,
            Order::Remove { node } => {
                let user = self
                    .nodes
                    .iter()
                    .find(|(_, it)| it.is_attached && it.uses(|edge| edge.node == node));
                let has_failed = self.nodes.get(&node).is_some_and(|it| it.has_failed);
                assert!(user.is_none() || has_failed, "{node} is removed under {user:?}");
                self.nodes.remove(&node);
                self.guests.remove(&node);
                return Some(Notice::Router(Event::Removed { node }));
            }
            Order::SetDisk { node, nodes, .. } => {
                self.lacking.remove(&node);
                let children = self.check_edges(node, nodes);
                self.nodes.entry(node).or_default().children = children;
            }
            Order::OpenDisk { node, .. } if self.lacking.contains(&node) => {}
            Order::OpenDisk { node, disk, .. } => {
                let state = self.nodes.get_mut(&node).unwrap();
                assert!(state.open <= Some(disk.size), "{} shrinks under its clients", disk.name);
                state.open = Some(disk.size);
                state.has_failed = false;
                return Some(Notice::Opened { node, result: Ok(()) });
            }
            Order::CloseDisk { node } => {
                self.nodes.entry(node).or_default().open = None;
                return Some(Notice::Closed { node, result: Ok(()) });
            }
            Order::Survey { question, seal } => {
                self.seals.extend(seal.iter().map(|(disk, _)| (*disk, question)));
                let attached =
                    seal.into_iter().filter(|(disk, _)| clients.contains(disk)).collect();
                return Some(Notice::Clients {
                    question,
                    clients: Clients { attached, ..Clients::default() },
                });
            }
            Order::Unseal { question } => self.seals.retain(|(_, other)| *other != question),
            _ => {}
        }
        None
    }

    pub fn detach(&mut self, node: NodeId) {
        if let Some(state) = self.nodes.get_mut(&node).filter(|state| state.is_attached) {
            state.is_attached = false;
            state.is_serving = false;
            state.is_fencing = true;
        }
    }

    /// Each leads to an export that the router has, and that nobody else writes to.
    fn check_edges(&self, user: NodeId, edges: Vec<Option<Edge>>) -> Vec<Edge> {
        let edges: Vec<_> = edges.into_iter().flatten().collect();
        for edge in &edges {
            let Some(child) = self.nodes.get(&edge.node) else {
                assert!(self.guests.contains(&user), "{user} sits on nothing");
                continue;
            };
            assert!(usize::from(edge.export) < child.exports, "{user} has an unknown export");
            let is_same = |other: &Edge| (other.node, other.export) == (edge.node, edge.export);
            let other = self.nodes.iter().find(|(node, it)| **node != user && it.uses(is_same));
            assert!(other.is_none(), "{user} writes where {other:?} does");
        }
        edges
    }
}

impl Node {
    fn uses(&self, picks: impl Fn(&Edge) -> bool) -> bool {
        (self.is_attached || self.is_fencing || self.open.is_some())
            && self.children.iter().any(picks)
    }
}

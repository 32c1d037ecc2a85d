//! What `vblk status` shows. Fields may be added; none is ever removed or changed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use vblk_function::control::{Cause, Progress, Server, Space};
use vblk_function::{Geometry, Health};
use vblk_router::{Traffic, Usage};

use crate::event::Trouble;
use crate::facts::Phase;
use crate::graph::{Edge, NodeId};
use crate::nodes::Nodes;
use crate::role::Role;
use crate::stack::Stack;

pub const OUT_OF_SPACE: &str = "what stores it is out of space";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Status {
    pub router: ProcessStatus,
    /// Children come before their parents.
    pub nodes: Vec<NodeStatus>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ProcessStatus {
    pub pid: Option<u32>,
    pub restarts: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NodeStatus {
    pub name: String,
    pub kind: String,
    pub state: Health,
    /// Why it is in that state, for people.
    pub detail: String,
    /// The same for programs, where it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// What it sits on, as the config names it.
    pub on: Vec<String>,
    pub size: Option<u64>,
    /// Only for a pool.
    #[serde(flatten)]
    pub space: Option<Space>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    #[serde(flatten)]
    pub process: ProcessStatus,
    pub calls: u64,
    /// It serves, but the files that have its data or its key are no longer at their paths.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_adrift: bool,
    /// What its process has reported for `vblk metrics`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub gauges: BTreeMap<String, u64>,
    /// For a mirror: how much each leg has had wrong, and has been given again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub healed_bytes: BTreeMap<String, u64>,
    /// These four only for a disk.
    #[serde(flatten)]
    pub face: Option<Face>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub classifier: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoints: Option<Endpoints>,
    /// For a disk: the client that has claimed it for writing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    /// Only from the method `metrics`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
}

/// What a disk shows to a guest.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Face {
    pub block_size: u32,
    pub read_only: bool,
    pub serial: String,
}

/// Where a disk is served now. `nbd` is a URI.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Endpoints {
    pub vhost_user: Option<String>,
    pub vfio_user: Option<String>,
    pub nbd: Option<String>,
    pub nvme_tcp: Option<String>,
    pub vdisk: Option<String>,
}

/// The status of these nodes, which has all that each sits on, children first. The executor adds
/// what only it knows: counts, endpoints, clients and classifiers.
pub fn of(nodes: &Nodes, which: &[NodeId]) -> Vec<(NodeId, NodeStatus)> {
    let stack = &nodes.stack;
    let is_lost = |node: NodeId| {
        matches!(stack.facts[node].sight.trouble, Some(Trouble::FileGone | Trouble::KeyLost))
    };
    let adrift = lost_without(stack, which, is_lost);
    let mut failed = BTreeSet::new();
    let mut all = Vec::new();
    for &node in which {
        let (spec, facts) = (stack.graph.spec(node), &stack.facts[node]);
        let (state, detail) = health(nodes, node, &failed, &adrift);
        if state == Health::Failed {
            failed.insert(node);
        }
        let process = nodes.process(node);
        let readings = process.map(|process| &process.readings);
        let disk = if let Some(Role::Disk(disk)) = nodes.role(node) { Some(disk) } else { None };
        let geometry = disk.and_then(|disk| disk.geometry());
        let face = |Geometry { block_size, read_only, .. }| Face {
            block_size,
            read_only,
            serial: facts.serial.clone(),
        };
        let cause = match (facts.sight.trouble, facts.server) {
            (Some(Trouble::KeyLost | Trouble::KeyOutdated), _) => Some(Cause::KeyFile),
            (Some(Trouble::SocketGone), _) => Some(Cause::Sockets),
            (_, Some(Server::TakenOver)) => Some(Cause::TakenOver),
            _ => readings.and_then(|it| it.cause),
        };
        all.push((
            node,
            NodeStatus {
                name: spec.name.clone(),
                kind: spec.kind.name().into(),
                state,
                detail,
                cause: cause.filter(|_| state != Health::Ok),
                on: spec.on.iter().map(|edge| stack.graph.edge_name(*edge)).collect(),
                size: geometry.map(|it| it.size).or(facts.served.as_ref().map(|it| it.size)),
                space: readings.and_then(|it| it.space),
                progress: readings.and_then(|it| it.progress),
                process: ProcessStatus {
                    pid: process.and_then(|it| it.pid),
                    restarts: process.map_or(0, |it| it.deaths.total),
                },
                calls: 0,
                is_adrift: adrift.contains(&node),
                gauges: readings.map(|it| it.gauges.clone()).unwrap_or_default(),
                healed_bytes: readings.map(|it| it.healed_bytes.clone()).unwrap_or_default(),
                face: geometry.map(face),
                usage: None,
                classifier: None,
                endpoints: None,
                client: None,
                traffic: None,
            },
        ));
    }
    all
}

/// `failed` has those of its children whose state is that.
fn health(
    nodes: &Nodes,
    node: NodeId,
    failed: &BTreeSet<NodeId>,
    adrift: &BTreeSet<NodeId>,
) -> (Health, String) {
    let (graph, facts) = (&nodes.stack.graph, &nodes.stack.facts[node]);
    let spec = graph.spec(node);
    let barred_of = |node| {
        let exports = nodes.process(node).into_iter().flat_map(|process| process.deaths.barred());
        exports.map(move |export| Edge { node, export: export.into() })
    };
    // A node learns that a child has failed only from its next request.
    let failed_child = |edge: &Edge| match failed.contains(&edge.node) {
        true => Some(graph.spec(edge.node).name.clone()),
        false => barred_of(edge.node).any(|it| it == *edge).then(|| graph.edge_name(*edge)),
    };
    let failed: Vec<_> = spec.on.iter().filter_map(failed_child).collect();
    let barred: Vec<_> = barred_of(node).map(|edge| graph.edge_name(edge)).collect();
    let gone = spec.on.iter().filter(|edge| adrift.contains(&edge.node));
    let gone: Vec<_> = gone.map(|edge| &*graph.spec(edge.node).name).collect();
    let (own, own_detail) = &facts.health;
    match &facts.phase {
        Phase::Failed(reason) => (Health::Failed, reason.clone()),
        Phase::Starting => {
            (Health::Restarting, nodes.role(node).and_then(Role::shortage).unwrap_or_default())
        }
        _ if spec.fails_without(failed.len()) => {
            (Health::Failed, format!("{} failed", failed.join(", ")))
        }
        _ if !barred.is_empty() => {
            let named = graph.exports(node).filter(|name| !name.is_empty()).count();
            let state = if barred.len() < named { Health::Degraded } else { Health::Failed };
            let (barred, name) = (barred.join(" and "), &spec.name);
            (
                state,
                format!(
                    "requests to {barred} keep crashing it, and fail until `vblk restart {name}`"
                ),
            )
        }
        _ if facts.lacks_space > 0 => (Health::Full, OUT_OF_SPACE.into()),
        _ if !failed.is_empty() && *own == Health::Ok => {
            (Health::Degraded, format!("{} failed", failed.join(", ")))
        }
        _ if *own == Health::Failed => facts.health.clone(),
        _ if facts.sight.trouble == Some(Trouble::FileGone) => {
            (Health::Degraded, facts.sight.detail.clone())
        }
        _ if !gone.is_empty() => {
            let loss = format!("{} would not be there after a restart", gone.join(" and "));
            (
                Health::Degraded,
                if *own == Health::Ok { loss } else { format!("{loss}; {own_detail}") },
            )
        }
        _ if facts.sight.trouble.is_some() && *own == Health::Ok => {
            (Health::Degraded, facts.sight.detail.clone())
        }
        _ => facts.health.clone(),
    }
}

/// The open nodes among `which` that have no data left without those that `is_lost`. Children come
/// first in `which`.
pub fn lost_without(
    stack: &Stack,
    which: &[NodeId],
    is_lost: impl Fn(NodeId) -> bool,
) -> BTreeSet<NodeId> {
    let is_open = |node: NodeId| stack.facts[node].phase.is_active() && stack.has_opened(node);
    let mut lost = BTreeSet::new();
    for &node in which.iter().filter(|node| is_open(**node)) {
        let spec = stack.graph.spec(node);
        let is_a_whole_copy = |leg: &Edge| {
            stack.facts[node].whole_children.contains(&stack.graph.edge_name(*leg))
                && is_open(leg.node)
                && !lost.contains(&leg.node)
        };
        let has_lost_a_child = spec.on.iter().any(|edge| lost.contains(&edge.node));
        if is_lost(node)
            || (has_lost_a_child && !(spec.is_mirror() && spec.on.iter().any(is_a_whole_copy)))
        {
            lost.insert(node);
        }
    }
    lost
}

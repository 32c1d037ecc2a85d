//! What `vblk status` shows. Fields may be added; none is ever removed or changed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vblk_config::{Edge, Kind};
use vblk_function::control::{Progress, Space};
use vblk_function::{Geometry, Health};
use vblk_router::{Traffic, Usage};

use super::{Endpoints, Phase, Supervisor};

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

impl Supervisor {
    pub(super) fn status(&self, with_traffic: bool) -> Status {
        let (mut nodes, mut states) = (Vec::new(), vec![Health::Ok; self.nodes.len()]);
        let adrift = self.adrift();
        for &slot in &self.order {
            let (config, node, calls) =
                (&self.config.nodes[slot], &self.nodes[slot], self.counters.1.calls(slot));
            // A node learns that a child has failed only from its next request.
            let is_barred = |edge: &Edge| {
                self.nodes[edge.node]
                    .function
                    .deaths
                    .barred()
                    .any(|it| usize::from(it) == edge.export)
            };
            let failed =
                config.on.iter().filter(|it| states[it.node] == Health::Failed || is_barred(it));
            let failed: Vec<_> = failed
                .map(|edge| match states[edge.node] {
                    Health::Failed => self.config.nodes[edge.node].name.clone(),
                    _ => self.config.edge_name(*edge),
                })
                .collect();
            let barred = node.function.deaths.barred();
            let barred: Vec<_> = barred
                .map(|it| self.config.edge_name(Edge { node: slot, export: it.into() }))
                .collect();
            let gone: Vec<_> = config.on.iter().filter(|it| adrift[it.node]).collect();
            let gone: Vec<_> = gone.iter().map(|it| &*self.config.nodes[it.node].name).collect();
            let (state, detail) = match &node.phase {
                Phase::Failed(reason) => (Health::Failed, reason.clone()),
                Phase::Waiting | Phase::Starting => (Health::Restarting, String::new()),
                _ if config.fails_without(failed.len()) => {
                    (Health::Failed, format!("{} failed", failed.join(", ")))
                }
                _ if !barred.is_empty() => (
                    if barred.len() < config.exports.len() {
                        Health::Degraded
                    } else {
                        Health::Failed
                    },
                    format!(
                        "requests to {} keep crashing it, and fail until `vblk restart {}`",
                        barred.join(" and "),
                        config.name
                    ),
                ),
                _ if node.lacks_space => (Health::Full, super::file::OUT_OF_SPACE.into()),
                _ if !failed.is_empty() && node.health.0 == Health::Ok => {
                    (Health::Degraded, format!("{} failed", failed.join(", ")))
                }
                _ if node.health.0 == Health::Failed => node.health.clone(),
                _ if node.gone.is_some() => {
                    (Health::Degraded, node.gone.clone().unwrap_or_default())
                }
                _ if !gone.is_empty() => {
                    let loss = format!("{} would not be there after a restart", gone.join(" and "));
                    match &node.health {
                        (Health::Ok, _) => (Health::Degraded, loss),
                        (_, own) => (Health::Degraded, format!("{loss}; {own}")),
                    }
                }
                _ => match node
                    .trouble
                    .clone()
                    .or_else(|| self.key_trouble(slot))
                    .filter(|_| node.health.0 == Health::Ok)
                {
                    Some(why) => (Health::Degraded, why),
                    None => node.health.clone(),
                },
            };
            states[slot] = state;
            nodes.push(NodeStatus {
                name: config.name.clone(),
                kind: config.kind.name().into(),
                state,
                detail,
                on: config.on.iter().map(|edge| self.config.edge_name(*edge)).collect(),
                size: node.size,
                space: node.space,
                progress: node.progress,
                process: ProcessStatus {
                    pid: node.function.pid(),
                    restarts: node.function.deaths.total,
                },
                calls,
                is_adrift: adrift[slot],
                gauges: node.gauges.clone(),
                usage: node.counted_since.map(|since| self.counters.1.usage(slot, since)),
                classifier: node.classifier.file(),
                face: match (&config.kind, node.shape) {
                    (Kind::Disk(disk), Some(Geometry { block_size, read_only, .. })) => {
                        Some(Face { block_size, read_only, serial: self.disk_serial(slot, disk) })
                    }
                    _ => None,
                },
                endpoints: self.endpoints_of(slot),
                client: self.client_of(slot),
                traffic: with_traffic.then(|| self.counters.1.traffic(slot)),
            });
        }
        let pid = self.router.as_ref().map(|router| router.child.pid());
        Status { router: ProcessStatus { pid, restarts: self.router_deaths.total }, nodes }
    }
}

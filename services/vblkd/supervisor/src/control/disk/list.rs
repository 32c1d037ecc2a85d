//! `disk.list`: each disk with its size, space, state and client.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vblk_config::Config;
use vblk_function::Health;

use crate::control::{Error, Server};
use crate::{Endpoints, NodeStatus, Status};

/// How long the list waits for the pools. One that is stalled costs only its disks' `used`.
const PATIENCE: Duration = Duration::from_secs(2);

/// Sizes are in bytes.
#[derive(Debug, Deserialize, Serialize)]
pub struct Listed {
    pub name: String,
    /// What a client sees, if the disk has opened.
    pub size: Option<u64>,
    pub block_size: Option<u32>,
    /// The pool's volume or snapshot that has its data, as `on` names it.
    pub volume: Option<String>,
    /// What that volume maps. Only `disk.list` asks the pool for it.
    pub used: Option<u64>,
    /// In `disk.list`, a disk that is well itself has the state of a node below it that is not.
    pub state: Health,
    pub detail: String,
    /// Its writer, for people.
    pub client: Option<String>,
    pub endpoints: Endpoints,
}

/// A part of the answer to a pool's command `volumes`.
#[derive(Deserialize)]
struct Mapped {
    name: String,
    mapped: u64,
}

impl Listed {
    pub(super) fn of(config: &Config, disk: NodeStatus) -> Self {
        Self {
            volume: volume_below(config, &disk.name),
            name: disk.name,
            size: disk.size,
            block_size: disk.face.map(|it| it.block_size),
            used: None,
            state: disk.state,
            detail: disk.detail,
            client: disk.client,
            endpoints: disk.endpoints.unwrap_or_default(),
        }
    }
}

/// Follows nodes that have one child down to a pool.
fn volume_below(config: &Config, disk: &str) -> Option<String> {
    let mut node = &config.nodes[config.find(disk)?];
    loop {
        let [edge] = node.on[..] else { return None };
        node = &config.nodes[edge.node];
        if node.kind.is_pool() {
            return Some(config.edge_name(edge));
        }
    }
}

/// For each node that is not well, or is above one that is not: the uppermost such node.
fn troubles<'a>(config: &'a Config, status: &'a Status) -> HashMap<&'a str, &'a NodeStatus> {
    let unwell = status.nodes.iter().filter(|node| node.state != Health::Ok);
    let mut troubles: HashMap<_, _> = unwell.map(|node| (&*node.name, node)).collect();
    // Children come before their parents.
    for node in &config.nodes {
        let mut children = node.on.iter().map(|edge| &*config.nodes[edge.node].name);
        if let Some(&trouble) = children.find_map(|child| troubles.get(child)) {
            troubles.entry(&node.name).or_insert(trouble);
        }
    }
    troubles
}

impl Server {
    /// By name.
    pub(super) fn list_disks(&self) -> Result<Vec<Listed>, Error> {
        let status = self.call("status", &Value::Null)?;
        let status = Status::deserialize(status).map_err(Error::failed)?;
        let config = self.config();
        let troubles = troubles(&config, &status);
        let describe = |node: &NodeStatus| {
            let mut disk = Listed::of(&config, node.clone());
            if let Some(below) = troubles.get(&*node.name).filter(|it| it.name != node.name) {
                disk.state = below.state;
                disk.detail = format!("{} {:?}: {}", below.kind, below.name, below.detail);
            }
            disk
        };
        let disks = status.nodes.iter().filter(|node| node.kind == "disk");
        let mut disks: Vec<_> = disks.map(describe).collect();
        disks.sort_by(|a, b| a.name.cmp(&b.name));

        let pools = disks.iter().filter_map(|disk| disk.volume.as_ref()?.split('/').next());
        let mapped = self.mapped_bytes(pools.map(String::from).collect());
        for disk in &mut disks {
            disk.used = disk.volume.as_ref().and_then(|volume| mapped.get(volume).copied());
        }
        Ok(disks)
    }

    /// By each volume's full name, for the pools that answer in time.
    fn mapped_bytes(&self, pools: BTreeSet<String>) -> HashMap<String, u64> {
        let (sender, answers) = mpsc::channel();
        for pool in pools {
            let (server, sender) = (self.clone(), sender.clone());
            let ask = move || sender.send(server.command("snap", &pool, "volumes", Value::Null));
            let _ = std::thread::Builder::new().spawn(ask);
        }
        drop(sender);
        let end = Instant::now() + PATIENCE;
        let mut mapped = HashMap::new();
        while let Ok(answer) = answers.recv_timeout(end.saturating_duration_since(Instant::now())) {
            let volumes =
                answer.ok().and_then(|it| Vec::<Mapped>::deserialize(&it["volumes"]).ok());
            mapped.extend(volumes.into_iter().flatten().map(|it| (it.name, it.mapped)));
        }
        mapped
    }
}

//! A random graph of real nodes, as the config that the supervisor is given.
//!
//! A run edits the nodes as a user edits the config's file. The supervisor hears of that at its
//! next start, or by [`Stack::reload`].

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use vblk_config::{Children, Disk, File, Header, Key, Layer, MAX_NODES, Window};
use vblk_function::control::Force;
use vblk_supervisor_core::{
    Change, Edits, Event, ExclusiveCommand, Link, NodeId, Request, Spec, Ticket,
};

use crate::device::Device;
use crate::legs::Legs;
use crate::snapshots::VOLUMES;
use crate::stack::{COMMAND, RELOAD, Stack};
use crate::updates::Offers;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    File(u64),
    Crypt,
    Snap,
    Mirror,
    Slice,
    Stripe,
    Cache,
}

pub struct Node {
    pub kind: Kind,
    pub on: Vec<usize>,
    /// A parent sits on the first of these, and a disk on each of the others.
    pub exports: Vec<String>,
    pub volumes: BTreeMap<String, u64>,
    pub settings: Value,
    /// The content of its key file.
    pub secret: Vec<u8>,
    /// Its first child is to count as being on the network.
    pub is_far: bool,
    /// The leg that a mirror's starts are to force.
    pub force: Option<Force>,
    /// `on` and `exports` as the supervisor last accepted them.
    pub accepted_on: Vec<usize>,
    pub accepted_exports: Vec<String>,
    pub legs: Legs,
    pub offers: Offers,
    /// The id that the supervisor has last given it. None while the supervisor does not have it.
    pub id: Option<NodeId>,
}

/// The largest table of sums that a mirror gets.
pub const MOST_SUMS: usize = 256 << 10;

/// How long the legs of a mirror of this size are.
fn leg_size(size: u64, sums_per_sector: u64) -> u64 {
    let blocks = size.div_ceil(4096);
    (1 << 20) + (blocks + blocks.div_ceil(8 * sums_per_sector)) * 4096
}

/// What the config calls the node at this position.
pub fn name_of(index: usize) -> String {
    format!("node{index}")
}

/// The position of the node with this name. A disk has none.
pub fn index_of(name: &str) -> Option<usize> {
    name.strip_prefix("node")?.parse().ok()
}

impl Node {
    /// The services' own parsers are of no use here, as a config cannot ask for stores this small.
    fn describe(&self, name: &str) -> vblk_config::Kind {
        let layer = |kind| Layer::new(kind, &self.settings);
        let store = |kind, children| Layer { header: Header::Store, children, ..layer(kind) };
        vblk_config::Kind::Layer(match self.kind {
            Kind::File(size) => {
                let file =
                    File { path: name.into(), size: Some(size), direct: false, declared_raw: true };
                return vblk_config::Kind::File(file);
            }
            Kind::Crypt => Layer {
                changes_data: true,
                header: if self.settings["plain"] == true { Header::None } else { Header::Key },
                key: Some(Key { file: Some("key".into()) }),
                ..layer("crypt")
            },
            Kind::Snap => Layer { volumes: Some(BTreeMap::new()), ..store("snap", Children::One) },
            Kind::Mirror => {
                let sums_bytes =
                    self.settings["sum_cache"].as_u64().map(|it| it.try_into().unwrap());
                Layer { sums_bytes, ..store("mirror", Children::Copies) }
            }
            Kind::Slice => {
                let offset = self.settings["offset"].as_u64().unwrap();
                let window = Window { offset, size: self.settings["size"].as_u64() };
                Layer { window: Some(window), is_a_part: true, ..layer("slice") }
            }
            Kind::Stripe => store("stripe", Children::Parts),
            Kind::Cache => Layer { changes_data: true, ..layer("cache") },
        })
    }

    pub fn accept(&mut self) {
        self.accepted_on.clone_from(&self.on);
        self.accepted_exports.clone_from(&self.exports);
    }
}

impl Stack {
    /// Adds `layers`, the first on top, so that the top serves `size` bytes. Returns the top.
    pub fn build(&mut self, layers: &[Kind], size: u64, tight: bool, rng: &mut Rng) -> usize {
        let kind = layers.first().copied().unwrap_or(Kind::File(size));
        let (mut exports, mut on) = (vec![String::new()], Vec::new());
        let (mut volumes, mut is_far) = (BTreeMap::new(), false);
        let settings = match kind {
            Kind::File(_) => {
                self.router.files.all.push(Device::new(size));
                Value::Null
            }
            Kind::Crypt => {
                on.push(self.build(&layers[1..], size, tight, rng));
                json!({"plain": true, "allow_discards": rng.bool()})
            }
            Kind::Snap => {
                on.push(self.build(
                    &layers[1..],
                    if tight { 1 << 20 } else { 24 * size },
                    false,
                    rng,
                ));
                exports = VOLUMES.map(String::from).into();
                let (cluster_size, log_blocks) = (4096 << rng.u32(..3), rng.u64(1..40));
                volumes = VOLUMES.map(|name| (name.into(), size)).into();
                json!({"cluster_size": cluster_size, "log_blocks": log_blocks, "fail_when_full": rng.bool()})
            }
            Kind::Mirror => {
                let (legs, per_sector) = (rng.usize(2..=3), [1, 2, 5, 125][rng.usize(..4)]);
                // Under a pool, sums that sparse would take thousands of steps to move.
                let per_sector = if size > 8 << 20 && layers.len() > 1 { 125 } else { per_sector };
                let each = leg_size(size, per_sector);
                on.extend((0..legs).map(|_| self.build(&layers[1..], each, false, rng)));
                // The smallest has four pages.
                let sum_cache = [20 << 10, 36 << 10, MOST_SUMS][rng.usize(..3)];
                let region_size = 32_768 << rng.u32(..4);
                is_far = rng.u8(..4) == 0;
                json!({"region_size": region_size, "sums_per_sector": per_sector, "sum_cache": sum_cache})
            }
            Kind::Slice => {
                let offset = 512 * rng.u64(..40);
                let below = (offset + size + 512 * rng.u64(..9)).next_multiple_of(4096);
                on.push(self.build(&layers[1..], below, false, rng));
                json!({"offset": offset, "size": rng.bool().then_some(size)})
            }
            Kind::Stripe => {
                let (members, chunk_size) = (rng.u64(2..=3), 4096 << rng.u32(..5));
                let each = size.div_ceil(members).next_multiple_of(chunk_size) + (1 << 20);
                on.extend((0..members).map(|_| self.build(&layers[1..], each, false, rng)));
                json!({"chunk_size": chunk_size})
            }
            Kind::Cache => {
                on.push(self.build(&layers[1..], size, tight, rng));
                json!({"size": 32_768 << rng.u32(..7)})
            }
        };
        self.nodes.push(Node {
            kind,
            on,
            exports,
            volumes,
            settings,
            secret: (0..).skip(self.nodes.len()).take(64).collect(),
            is_far,
            force: None,
            accepted_on: Vec::new(),
            accepted_exports: Vec::new(),
            legs: Legs::default(),
            offers: Offers::default(),
            id: None,
        });
        self.nodes.len() - 1
    }

    /// Has the mirrors wait for a leg however long it takes.
    pub fn never_time_out(&mut self) {
        for mirror in self.nodes.iter_mut().filter(|node| node.kind == Kind::Mirror) {
            mirror.settings["timeout"] = json!(Duration::from_secs(1 << 20));
        }
    }

    /// The top node, all that it sits on now, and the disks.
    pub fn config(&self) -> Edits {
        let top = self.nodes.len() - 1;
        let mut is_used = vec![false; top + 1];
        is_used[top] = true;
        for (index, node) in self.nodes.iter().enumerate().rev() {
            node.on.iter().for_each(|child| is_used[*child] |= is_used[index]);
        }
        let link = |node, export: &String| Link { node: name_of(node), export: export.clone() };
        let spec = |name, kind, on| Spec { name, kind, on, writes: true, classifier: None };
        let (mut config, mut specs, mut disks) = (Edits::default(), Vec::new(), Vec::new());
        for (index, node) in self.nodes.iter().enumerate().filter(|(index, _)| is_used[*index]) {
            let name = name_of(index);
            for (volume, size) in &node.volumes {
                config.volumes.insert((name.clone(), volume.clone()), Some(*size));
            }
            // A config has no room for a disk on each of this many exports, but one disk may sit
            // on four.
            let per_disk = if node.exports.len() > MAX_NODES / 2 { 4 } else { 1 };
            for exports in node.exports[usize::from(index != top)..].chunks(per_disk) {
                let on = exports.iter().map(|export| link(index, export)).collect();
                let kind = vblk_config::Kind::Disk(Disk::default().into());
                disks.push(spec(format!("disk{index}-{}", exports[0]), kind, on));
            }
            let on = node.on.iter().map(|&child| link(child, &self.nodes[child].exports[0]));
            specs.push(spec(name.clone(), node.describe(&name), on.collect()));
        }
        // Disks come last, so that a start numbers each pool's exports in the order of its list.
        for spec in specs.into_iter().chain(disks) {
            config.order.push(spec.name.clone());
            config.nodes.insert(spec.name.clone(), Some(spec));
        }
        config
    }

    /// Whether a change is unanswered or has yet to be submitted. No node's children or exports may
    /// be edited meanwhile, as the change's failure would take that edit back too.
    pub fn is_changing(&self) -> bool {
        self.change.is_some() || self.needs_reload
    }

    /// Submits the edits as a change, as soon as the change before has been answered.
    pub fn reload(&mut self) {
        self.needs_reload = self.change.is_some();
        if !self.needs_reload {
            self.submit_edits(RELOAD, Change::default());
        }
    }

    /// Submits `change` with the edits since the last one. It is answered under `ticket`.
    pub fn submit_edits(&mut self, ticket: Ticket, change: Change) {
        let (mut edits, graph) = (self.config(), self.supervisor.as_ref().unwrap().graph());
        // A volume that could not be grown is left to the next start, or every change would fail.
        let before = std::mem::replace(&mut self.submitted_volumes, edits.volumes.clone());
        edits
            .volumes
            .retain(|key, size| graph.find(&key.0).is_none() || before.get(key) != Some(size));
        for &id in graph.wanted() {
            let name = &graph.spec(id).name;
            edits.nodes.entry(name.clone()).or_insert(None);
            let volumes = graph.volumes(id).keys().map(|volume| (name.clone(), volume.clone()));
            let unlisted = volumes.filter(|key| !self.submitted_volumes.contains_key(key));
            edits.volumes.extend(unlisted.map(|key| (key, None)));
        }
        self.submit(ticket, Change { edits, ..change });
    }

    /// Rolls a pool's volume back, as `vblk snap rollback` does. It is answered under [`COMMAND`].
    pub fn roll_back(&mut self, pool: usize, snapshot: &str) {
        let command = ExclusiveCommand {
            name: name_of(pool),
            export: snapshot.split_once('@').unwrap().0.into(),
            method: "rollback".into(),
            params: snapshot.into(),
        };
        self.submit(COMMAND, Change { command: Some(command), ..Change::default() });
    }

    fn submit(&mut self, ticket: Ticket, change: Change) {
        assert!(self.change.replace(ticket).is_none(), "one change at a time");
        self.tell_supervisor(Event::Request(ticket, Request::Change(change)));
    }

    /// After a change that has failed, the user takes back its edits to children and exports.
    pub fn end_change(&mut self, has_succeeded: bool) {
        self.change = None;
        for node in &mut self.nodes {
            if has_succeeded {
                node.accept();
            } else {
                node.on.clone_from(&node.accepted_on);
                node.exports.clone_from(&node.accepted_exports);
            }
        }
    }
}

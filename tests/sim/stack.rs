//! A random graph of real nodes, and the little that a supervisor has to do for it.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use vblk_function::control::{self, KEEP_BYTES, Making, Order, Report};
use vblk_function::{Environment, Geometry, Health, OWN_BYTES, Runner, Start};
use vblk_os::Slice;
use vblk_ring::CHANNEL_BYTES;
use vblk_router::{Attachment, Edge, Event, POOL_BYTES, Router};
use zeroize::Zeroizing;

use crate::device::{Device, Devices};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    File(u64),
    Crypt,
    Snap,
    Mirror,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting,
    Fencing,
    Starting,
    Up,
    Stopped,
    Failed,
}

pub struct Node {
    pub kind: Kind,
    pub on: Vec<usize>,
    pub exports: Vec<String>,
    pub health: Health,
    settings: Value,
    phase: Phase,
    geometry: Vec<Result<Geometry, String>>,
    runner: Option<Runner>,
    keep: Slice,
}

pub struct Stack {
    pub nodes: Vec<Node>,
    pub router: Router<Devices>,
    pub boot: u128,
    pub now: Duration,
    /// The answers to commands.
    pub replies: Vec<Result<Value, String>>,
}

fn memory(len: usize) -> Slice {
    Slice::anonymous(len).unwrap()
}

impl Stack {
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            router: Router::new(Devices::default()),
            boot: 1,
            now: Duration::ZERO,
            replies: Vec::new(),
        }
    }

    /// Adds `layers`, the first on top, so that the top serves `size` bytes. Returns the top.
    pub fn build(&mut self, layers: &[Kind], size: u64, tight: bool, rng: &mut Rng) -> usize {
        let kind = layers.first().copied().unwrap_or(Kind::File(size));
        let (mut exports, mut on) = (vec![String::new()], Vec::new());
        let settings = match kind {
            Kind::File(_) => {
                self.router.files.all.push(Device::default());
                Value::Null
            }
            Kind::Crypt => {
                on.push(self.build(&layers[1..], size, tight, rng));
                json!({"key_file": "key", "plain": true, "allow_discards": rng.bool()})
            }
            Kind::Snap => {
                on.push(self.build(
                    &layers[1..],
                    if tight { 1 << 20 } else { 6 * size },
                    false,
                    rng,
                ));
                exports = vec!["one".into(), "two".into()];
                let (cluster_size, log_blocks) = (4096 << rng.u32(..3), rng.u64(1..40));
                let volumes = json!({"one": size, "two": size});
                json!({"volumes": volumes, "cluster_size": cluster_size, "log_blocks": log_blocks, "fail_when_full": rng.bool()})
            }
            Kind::Mirror => {
                let legs = rng.usize(2..=3);
                on.extend(
                    (0..legs).map(|_| self.build(&layers[1..], size + (1 << 20), false, rng)),
                );
                json!({"region_size": 32_768 << rng.u32(..4)})
            }
        };
        let (health, phase, keep) = (Health::Ok, Phase::Waiting, memory(KEEP_BYTES));
        self.nodes.push(Node {
            kind,
            on,
            exports,
            health,
            settings,
            phase,
            geometry: Vec::new(),
            runner: None,
            keep,
        });
        self.nodes.len() - 1
    }

    /// Kills every process. What the devices hold is untouched.
    pub fn start_over(&mut self, rng: &mut Rng) {
        let mut devices = std::mem::take(&mut self.router.files);
        devices.fence(rng);
        self.router = Router::new(devices);
        self.replies.clear();
        let mut files = 0..;
        for (index, node) in self.nodes.iter_mut().enumerate() {
            (node.phase, node.runner, node.keep, node.geometry) =
                (Phase::Waiting, None, memory(KEEP_BYTES), Vec::new());
            if let Kind::File(size) = node.kind {
                self.router.add_file(
                    index,
                    files.next().unwrap(),
                    if rng.bool() { 512 } else { 1 },
                    memory(POOL_BYTES),
                );
                let geometry = Geometry {
                    size,
                    block_size: 512,
                    granularity: 512,
                    read_only: false,
                    unmaps: true,
                    fresh: false,
                };
                (node.phase, node.geometry) = (Phase::Up, vec![Ok(geometry)]);
            }
        }
    }

    pub fn is_up(&self, node: usize) -> bool {
        self.nodes[node].phase == Phase::Up
    }

    pub fn has_opened(&self) -> bool {
        self.nodes.iter().all(|node| !node.geometry.is_empty())
    }

    pub fn edge(&self, node: usize, export: usize) -> Edge {
        let Geometry { size, block_size, read_only, .. } =
            *self.nodes[node].geometry[export].as_ref().unwrap();
        Edge { node, export: export.try_into().unwrap(), size, block_size, writable: !read_only }
    }

    pub fn kill(&mut self, node: usize) -> bool {
        let killed = self.nodes[node].runner.take().is_some();
        if killed {
            self.nodes[node].phase = Phase::Fencing;
            self.router.detach(node, false);
        }
        killed
    }

    pub fn order(&mut self, node: usize, order: Order) {
        self.nodes[node].runner.as_mut().unwrap().order(order).unwrap();
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.nodes.iter().filter_map(|node| node.runner.as_ref()?.deadline()).min()
    }

    pub fn router_turn(&mut self) -> bool {
        let worked = self.router.poll();
        self.router.publish(|_| ());
        let events = std::mem::take(&mut self.router.events);
        for event in &events {
            match *event {
                Event::Fenced { node } if self.nodes[node].phase == Phase::Fencing => {
                    self.nodes[node].phase = Phase::Waiting
                }
                Event::Failed { node, .. } => self.nodes[node].phase = Phase::Failed,
                Event::Fenced { .. } | Event::Full { .. } => {}
                _ => panic!("{event:?}"),
            }
        }
        worked || !events.is_empty()
    }

    /// `may_fail` says whether a node has a reason not to open.
    pub fn node_turn(&mut self, index: usize, may_fail: bool) -> bool {
        let decided = |child: &usize| matches!(self.nodes[*child].phase, Phase::Up | Phase::Failed);
        if self.nodes[index].phase == Phase::Waiting && self.nodes[index].on.iter().all(decided) {
            self.start(index);
        }
        let node = &mut self.nodes[index];
        let Some(runner) = &mut node.runner else { return false };
        let worked = runner.turn(self.now).unwrap();
        let _ = runner.publish();
        for report in runner.take_reports() {
            match report {
                Report::Ready(offer) => {
                    (node.phase, node.geometry) = (Phase::Up, offer.exports);
                    self.router.serve(index, offer.boundary);
                }
                Report::Health(health, _) => node.health = health,
                Report::Reply { result, .. } => self.replies.push(result),
                Report::Stopped(_) => (node.phase, node.runner) = (Phase::Stopped, None),
                Report::Refused(_) if may_fail => {
                    (node.phase, node.runner) = (Phase::Failed, None);
                    self.router.detach(index, false);
                    self.router.fail(index);
                }
                report => panic!("{:?} {index}: {report:?}", node.kind),
            }
        }
        worked
    }

    fn start(&mut self, index: usize) {
        let node = &self.nodes[index];
        let first = node.geometry.is_empty();
        let child = |&child: &usize| {
            let geometry = match &self.nodes[child] {
                Node { phase: Phase::Failed, .. } => Err("failed".into()),
                Node { geometry, .. } => {
                    geometry[0].clone().map(|it| Geometry { fresh: it.fresh && first, ..it })
                }
            };
            let edge = geometry.is_ok().then(|| self.edge(child, 0));
            (control::Child { name: format!("node{child}"), geometry }, edge)
        };
        let (children, edges) = node.on.iter().map(child).unzip();
        let start = Start {
            name: format!("node{index}"),
            settings: node.settings.clone(),
            children,
            exports: node.exports.clone(),
            making: if first { Making::IfBlank } else { Making::Never },
            boot: self.boot,
            transforms: node.kind == Kind::Crypt,
        };
        let (ring, own, lower) = (memory(CHANNEL_BYTES), memory(OWN_BYTES), memory(POOL_BYTES));
        let upper = start.transforms.then(|| memory(POOL_BYTES));
        let environment = Environment {
            ring: ring.clone(),
            own: own.clone(),
            pools: upper.clone().map(|upper| (upper, lower.clone())),
            keep: node.keep.clone(),
            secret: Some(Zeroizing::new((0..64).collect())),
            random: fastrand::fill,
        };
        let attachment =
            Attachment { ring, own, upper, lower, children: edges, exports: node.exports.len() };
        self.router.attach(index, attachment).unwrap();
        let runner = match node.kind {
            Kind::Crypt => Runner::new::<vblk_crypt::Crypt>(start, environment),
            Kind::Snap => Runner::new::<vblk_snap::Snap>(start, environment),
            _ => Runner::new::<vblk_mirror::Mirror>(start, environment),
        };
        let node = &mut self.nodes[index];
        (node.phase, node.health, node.runner) =
            (Phase::Starting, Health::Ok, Some(runner.unwrap()));
    }
}

//! A random graph of real nodes, and the little that a supervisor has to do for it.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use vblk_function::control::{self, KEEP_BYTES, Making, Order, Report, Situation, Whereabouts};
use vblk_function::{Environment, Geometry, Health, OWN_BYTES, Runner, Start};
use vblk_os::Slice;
use vblk_ring::CHANNEL_BYTES;
use vblk_router::{Attachment, Edge, Event, POOL_BYTES, Router};
use zeroize::Zeroizing;

use crate::device::{Device, Devices};
use crate::legs::record::Record;
use crate::legs::{FAR, Legs};
use crate::snapshots::VOLUMES;
use crate::updates::Updates;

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
    pub legs: Legs,
    pub record: Record,
    /// What its process has said of its store, for the record once it has opened.
    identity: Option<String>,
    health: Health,
    pub settings: Value,
    pub situation: Situation,
    pub updates: Updates,
    /// The content of its key file.
    pub secret: Vec<u8>,
    phase: Phase,
    pub geometry: Vec<Result<Geometry, String>>,
    runner: Option<Runner>,
    /// Its process has been stopped, and takes no turn.
    frozen: bool,

    keep: Slice,
    /// Used again by each process, to spare the page faults.
    ring: Slice,
    own: Slice,
    pools: [Slice; 2],
}

pub struct Stack {
    pub nodes: Vec<Node>,
    pub router: Router<Devices>,
    pub boot: u128,
    pub now: Duration,
    /// The answers to commands.
    pub replies: Vec<(u64, Result<Value, String>)>,
    /// The nodes that the watchdog has had killed.
    pub hung: Vec<usize>,
    /// A request has been failed as poison.
    poisoned: bool,
    lease_capacity: usize,
}

pub fn memory(len: usize) -> Slice {
    Slice::anonymous(len).unwrap()
}

impl Stack {
    pub fn new(rng: &mut Rng) -> Self {
        let mut devices = Devices::default();
        (devices.immediate, devices.rng) = (rng.u8(..5) == 0, rng.fork());
        devices.stragglers = [0, 8, 40][rng.usize(..3)];
        Self {
            hung: Vec::new(),
            poisoned: false,
            lease_capacity: [0, 1, 4, 1000, 1000, 1000][rng.usize(..6)],
            nodes: Vec::new(),
            router: Router::new(devices),
            boot: 1,
            now: Duration::ZERO,
            replies: Vec::new(),
        }
    }

    /// Adds `layers`, the first on top, so that the top serves `size` bytes. Returns the top.
    pub fn build(&mut self, layers: &[Kind], size: u64, tight: bool, rng: &mut Rng) -> usize {
        let kind = layers.first().copied().unwrap_or(Kind::File(size));
        let (mut exports, mut on) = (vec![String::new()], Vec::new());
        let mut situation =
            Situation { is_reloaded: true, key_name: Some("key".into()), ..Situation::default() };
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
                situation.volumes = VOLUMES.map(|name| (name.into(), size)).into();
                json!({"cluster_size": cluster_size, "log_blocks": log_blocks, "fail_when_full": rng.bool()})
            }
            Kind::Mirror => {
                let legs = rng.usize(2..=3);
                on.extend(
                    (0..legs).map(|_| self.build(&layers[1..], size + (1 << 20), false, rng)),
                );
                let region_size = 32_768 << rng.u32(..4);
                let is_far = rng.u8(..4) == 0;
                situation.children = Vec::from_iter(is_far.then_some(FAR));
                situation.host.id = [1; 16];
                situation.host.name = "here".into();
                situation.host.previous = Some(Whereabouts::Unknown);
                json!({"region_size": region_size})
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
        let (health, phase, keep) = (Health::Ok, Phase::Waiting, memory(KEEP_BYTES));
        self.nodes.push(Node {
            kind,
            on,
            exports,
            legs: Legs::default(),
            record: Record::default(),
            identity: None,
            health,
            settings,
            situation,
            updates: Updates::default(),
            secret: (0..).skip(self.nodes.len()).take(64).collect(),
            phase,
            geometry: Vec::new(),
            runner: None,
            frozen: false,
            keep,
            ring: memory(CHANNEL_BYTES),
            own: memory(OWN_BYTES),
            pools: [(); 2].map(|()| memory(POOL_BYTES)),
        });
        self.nodes.len() - 1
    }

    /// Kills every process. What the devices hold is untouched.
    pub fn start_over(&mut self, rng: &mut Rng) {
        let mut devices = std::mem::take(&mut self.router.files);
        devices.fence();
        self.router = Router::new(devices);
        self.replies.clear();
        self.router.lease_capacity = self.lease_capacity;
        let mut files = 0..;
        for (index, node) in self.nodes.iter_mut().enumerate() {
            (node.phase, node.runner, node.geometry) = (Phase::Waiting, None, Vec::new());
            node.keep.zero();
            node.record.reopen();
            if node.kind == Kind::Stripe {
                rng.shuffle(&mut node.on);
            }
            if let Kind::File(size) = node.kind {
                self.router.add_file(
                    index,
                    files.next().unwrap(),
                    if rng.bool() { 512 } else { 1 },
                    node.pools[0].clone(),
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

    pub fn is_settled(&self) -> bool {
        self.nodes
            .iter()
            .all(|node| matches!(node.phase, Phase::Up | Phase::Failed | Phase::Stopped))
    }

    /// Whether a node has opened its first `count` exports.
    pub fn serves(&self, node: usize, count: usize) -> bool {
        self.is_up(node) && self.nodes[node].geometry[..count].iter().all(Result::is_ok)
    }

    pub fn is_healthy(&self, node: usize) -> bool {
        self.is_up(node) && self.nodes[node].health == Health::Ok
    }

    pub fn edge(&self, node: usize, export: usize) -> Edge {
        let Geometry { size, block_size, read_only, .. } =
            *self.nodes[node].geometry[export].as_ref().unwrap();
        Edge { node, export: export.try_into().unwrap(), size, block_size, writable: !read_only }
    }

    pub fn kill(&mut self, node: usize, crashed: bool) -> bool {
        let killed = self.nodes[node].runner.take().is_some();
        if killed {
            self.nodes[node].phase = Phase::Fencing;
            self.router.detach(node, crashed);
        }
        killed
    }

    pub fn has_poison(&mut self) -> bool {
        std::mem::take(&mut self.poisoned)
            || self.router.events.iter().any(|it| matches!(it, Event::Poison { .. }))
    }

    pub fn freeze(&mut self, node: usize) {
        self.nodes[node].frozen = true;
    }

    /// The watchdog's. A process that runs gets to answer first, as a tick is long.
    pub fn tick(&mut self) {
        let frozen: Vec<_> = (0..self.nodes.len()).filter(|it| self.nodes[*it].frozen).collect();
        for (index, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| !node.frozen) {
            if node.runner.as_mut().is_some_and(Runner::publish) {
                self.router.rung(index);
            }
        }
        self.router.tick(&frozen, |_| ());
        self.router_turn();
    }

    pub fn device_turn(&mut self) -> bool {
        let was_busy = self.router.files.is_busy();
        if let Some((token, result)) = self.router.files.finish_one() {
            self.router.file_finished(token, result);
        }
        was_busy
    }

    pub fn order(&mut self, node: usize, order: Order) {
        self.nodes[node].runner.as_mut().unwrap().order(order).unwrap();
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.nodes.iter().filter_map(|node| node.runner.as_ref()?.deadline()).min()
    }

    pub fn router_turn(&mut self) -> bool {
        self.router.quiet_idle_rings();
        let worked = self.router.poll();
        self.router.publish(|_| ());
        let events = std::mem::take(&mut self.router.events);
        for event in &events {
            log::info!("{event:?}");
            match *event {
                Event::Fenced { node } if self.nodes[node].phase == Phase::Fencing => {
                    self.nodes[node].phase = Phase::Waiting
                }
                Event::Hung { node } => {
                    assert!(self.nodes[node].frozen);
                    (self.nodes[node].phase, self.nodes[node].runner) = (Phase::Fencing, None);
                    self.hung.push(node);
                }
                Event::Poison { .. } => self.poisoned = true,
                Event::Failed { node, .. } => self.nodes[node].phase = Phase::Failed,
                Event::Fenced { .. } | Event::Full { .. } | Event::Faulted { .. } => {}
                _ => panic!("{event:?}"),
            }
        }
        worked || !events.is_empty()
    }

    /// `may_fail` says whether a node has a reason not to open, and `has_a_wound` whether any device has.
    pub fn node_turn(&mut self, index: usize, may_fail: bool, has_a_wound: bool) -> bool {
        let decided = |child: &usize| matches!(self.nodes[*child].phase, Phase::Up | Phase::Failed);
        if self.nodes[index].phase == Phase::Waiting && self.nodes[index].on.iter().all(decided) {
            self.start(index);
        }
        let has_sent = self.is_up(index) && self.send_update(index);
        let mut updated = None;
        let node = &mut self.nodes[index];
        let Some(runner) = node.runner.as_mut().filter(|_| !node.frozen) else { return false };
        let was_noting = node.record.is_busy();
        node.record.turn().into_iter().for_each(|answer| runner.order(answer).unwrap());
        let worked = runner.turn(self.now).unwrap() || was_noting || has_sent;
        if runner.publish() {
            self.router.rung(index);
        }
        for report in runner.take_reports() {
            match report {
                Report::Ready(offer) => {
                    (node.phase, node.geometry) = (Phase::Up, offer.exports);
                    node.updates.note_offer(&node.geometry);
                    self.router.serve(index, offer.boundary);
                    node.legs.before = None;
                    node.record.identity = node.identity.take();
                }
                Report::Health(health, detail) => {
                    log::info!("node {index} is {health}: {detail}");
                    node.health = health;
                }
                Report::Reply { result, .. } if node.kind == Kind::Mirror => {
                    node.legs.scrubs.extend(result.map(|it| serde_json::from_value(it).unwrap()))
                }
                Report::Reply { id, result } => self.replies.push((id, result)),
                Report::Updated(answer) => updated = Some(answer),
                Report::Remember { ticket, notes } => node.record.take(ticket, notes),
                Report::Identity(identity) if node.kind == Kind::Mirror => {
                    node.identity = Some(identity)
                }
                Report::Space(_)
                | Report::Cause(_)
                | Report::Progress(_)
                | Report::Identity(_)
                | Report::WholeChildren(_)
                | Report::Gauges(_) => {}
                Report::Stopped(_) => {
                    (node.phase, node.runner) = (Phase::Stopped, None);
                    self.router.detach(index, false);
                }
                Report::Refused(why) if node.legs.before.is_some() => {
                    log::info!("node {index} goes back to its old legs: {why}");
                    (node.on, node.phase, node.runner) =
                        (node.legs.before.take().unwrap(), Phase::Fencing, None);
                    self.router.detach(index, false);
                }
                Report::Refused(why) if may_fail => {
                    log::info!("node {index} has failed: {why}");
                    (node.phase, node.runner) = (Phase::Failed, None);
                    self.router.detach(index, false);
                    self.router.fail(index);
                }
                report => panic!("{:?} {index}: {report:?}", node.kind),
            }
        }
        if let Some(answer) = updated {
            self.hear_updated(index, answer, may_fail || has_a_wound);
        }
        worked
    }

    fn start(&mut self, index: usize) {
        let mut remembered = self.nodes[index].record.tell_process();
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
        let (children, edges): (_, Vec<_>) = node.on.iter().map(child).unzip();
        remembered.situation = node.situation_at_start();
        let start = Start {
            name: format!("node{index}"),
            settings: node.settings.clone(),
            children,
            exports: node.exports.clone(),
            making: if first { Making::IfBlank } else { Making::Never },
            boot: self.boot,
            transforms: matches!(node.kind, Kind::Crypt | Kind::Cache),
        };
        let (ring, own, [lower, upper]) = (node.ring.clone(), node.own.clone(), node.pools.clone());
        let upper = start.transforms.then_some(upper);
        ring.zero();
        let environment = Environment {
            remembered,
            ring: ring.clone(),
            own: own.clone(),
            pools: upper.clone().map(|upper| (upper, lower.clone())),
            keep: node.keep.clone(),
            secret: Some(Zeroizing::new(node.secret.clone())),
            random: fastrand::fill,
        };
        let (kind, exports) = (node.kind, node.exports.len());
        self.note_start(index, &start, &edges);
        let attachment = Attachment { ring, own, upper, lower, children: edges, exports };
        self.router.attach(index, attachment).unwrap();
        let runner = match kind {
            Kind::Crypt => Runner::new::<vblk_crypt::Crypt>(start, environment),
            Kind::Snap => Runner::new::<vblk_snap::Snap>(start, environment),
            Kind::Slice => Runner::new::<vblk_slice::Slice>(start, environment),
            Kind::Stripe => Runner::new::<vblk_stripe::Stripe>(start, environment),
            Kind::Cache => Runner::new::<vblk_cache::Cache>(start, environment),
            _ => Runner::new::<vblk_mirror::Mirror>(start, environment),
        };
        log::info!("node {index} starts");
        let node = &mut self.nodes[index];
        (node.phase, node.health, node.runner) =
            (Phase::Starting, Health::Ok, Some(runner.unwrap()));
        node.frozen = false;
    }
}

//! Makes changes at random to two stacks, each a pool on a mirror, and keeps the config that those
//! which succeed add up to. Some changes cannot succeed, as one of their nodes will not open.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use vblk_config::{Children, Disk, File, Header, Kind, Layer};
use vblk_supervisor_core::{Change, Edits, Event, ExclusiveCommand, Link, Request, Spec, Ticket};

use crate::host::{Faults, Host};

const MIB: u64 = 1 << 20;
/// No request waits longer, whatever is stuck: for another change, for its own nodes, and to go back.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

struct Pending {
    edits: Edits,
    since: Duration,
    is_doomed: bool,
    /// No fault can reach it.
    is_safe: bool,
}

pub struct Operator {
    rng: Rng,
    faults: Faults,
    pub config: Edits,
    pending: BTreeMap<Ticket, Pending>,
    last_ticket: Ticket,
}

fn set(edits: &mut Edits, name: &str, kind: Kind, on: &[String]) {
    let link = |text: &String| {
        let (node, export) = text.split_once('/').unwrap_or((text, ""));
        Link { node: node.into(), export: export.into() }
    };
    let spec = Spec {
        name: name.into(),
        kind,
        on: on.iter().map(link).collect(),
        writes: true,
        classifier: None,
    };
    edits.nodes.insert(name.into(), Some(spec));
    edits.order.push(name.into());
}

fn file(edits: &mut Edits, name: &str, size: u64) {
    let file = File {
        path: format!("/{name}").into(),
        size: Some(size),
        direct: false,
        declared_raw: true,
    };
    set(edits, name, Kind::File(file), &[]);
}

/// The mirror of a stack, on its two first files and on `third`. Any other third leg goes.
fn mirror(edits: &mut Edits, stack: u8, third: Option<&str>) {
    let mut legs = vec![format!("a{stack}"), format!("b{stack}")];
    for leg in ["c", "bad", "used"] {
        let name = format!("{leg}{stack}");
        edits.nodes.insert(name.clone(), None);
        if third == Some(leg) {
            file(edits, &name, 1 << 40);
            legs.push(name);
        }
    }
    // Only one worker can reach this leg, so the pool's disks have to move there.
    let (near, far) = (format!("near{stack}"), format!("far{stack}"));
    edits.nodes.extend([(near.clone(), None), (far.clone(), None)]);
    if third == Some("far") {
        file(edits, &near, 1 << 40);
        set(edits, &far, Kind::Layer(Layer { kind: "cache", ..Layer::default() }), &[near]);
        legs.push(far);
    }
    let layer = Layer {
        kind: "mirror",
        header: Header::Store,
        children: Children::Copies,
        ..Layer::default()
    };
    set(edits, &format!("mirror{stack}"), Kind::Layer(layer), &legs);
}

/// A volume with a disk on it, and for an odd tenant a function in between.
fn tenant(edits: &mut Edits, stack: u8, tenant: u8, shape: Option<(u64, Option<u64>)>) {
    let (function, disk) = (format!("f{tenant}-{stack}"), format!("d{tenant}-{stack}"));
    edits
        .volumes
        .insert((format!("pool{stack}"), format!("t{tenant}")), shape.map(|(size, _)| size));
    edits.nodes.extend([(function.clone(), None), (disk.clone(), None)]);
    let Some((_, iops)) = shape else { return };
    let mut below = format!("pool{stack}/t{tenant}");
    if tenant % 2 == 1 {
        set(edits, &function, Kind::Layer(Layer { kind: "cache", ..Layer::default() }), &[below]);
        below = function;
    }
    set(edits, &disk, Kind::Disk(Disk { iops, ..Disk::default() }.into()), &[below]);
}

impl Operator {
    pub fn new(rng: Rng, faults: Faults) -> Self {
        let mut config = Edits::default();
        for stack in 0..2 {
            ["a", "b"].iter().for_each(|leg| file(&mut config, &format!("{leg}{stack}"), 1 << 30));
            mirror(&mut config, stack, None);
            let pool = Layer {
                kind: "snap",
                header: Header::Store,
                volumes: Some(BTreeMap::new()),
                ..Layer::default()
            };
            set(
                &mut config,
                &format!("pool{stack}"),
                Kind::Layer(pool),
                &[format!("mirror{stack}")],
            );
            (0..2).for_each(|number| tenant(&mut config, stack, number, Some((MIB, None))));
        }
        Self { rng, faults, config, pending: BTreeMap::new(), last_ticket: 0 }
    }

    pub fn request(&mut self, host: &mut Host) {
        let (stack, number) = (self.rng.u8(..2), self.rng.u8(..5));
        let mut change = Change { is_reload: self.rng.u8(..4) == 0, ..Change::default() };
        let edits = &mut change.edits;
        let shape = (MIB * self.rng.u64(1..20), self.rng.choice([None, Some(100)]).unwrap());
        match self.rng.u8(..12) {
            0..=3 => tenant(edits, stack, number, Some(shape)),
            4 | 5 => tenant(edits, stack, number, None),
            6 => {
                tenant(edits, stack, number, None);
                tenant(edits, stack, number + 1, Some(shape));
            }
            // A move restarts the router, which the first stack would notice.
            7 if self.faults != Faults::SecondStack && self.rng.u8(..3) == 0 => {
                mirror(edits, stack, Some("far"))
            }
            7 | 8 => mirror(
                edits,
                stack,
                self.rng
                    .choice([None, None, Some("c"), Some("c"), Some("bad"), Some("used")])
                    .unwrap(),
            ),
            9 => ["a", "b"]
                .iter()
                .for_each(|leg| file(edits, &format!("{leg}{stack}"), shape.0 << 10)),
            10 => {
                let (name, export, method) =
                    (format!("pool{stack}"), "t0".into(), "rollback".into());
                change.command =
                    Some(ExclusiveCommand { name, export, method, params: Value::Null });
                change.is_reload = false;
            }
            _ => change.is_reload = true,
        }
        // This one fails last of all, when the rest has been done.
        if change.command.is_none() && self.rng.u8(..5) == 0 {
            let volume = format!("x{}", self.rng.u8(..3));
            let size = self.rng.bool().then_some(MIB);
            change.edits.volumes.insert((format!("pool{stack}"), volume.clone()), size);
            set(
                &mut change.edits,
                &format!("bad{volume}-{stack}"),
                Kind::Disk(Disk::default().into()),
                &[format!("pool{stack}/{volume}")],
            );
        }
        let mut added = change.edits.nodes.values().flatten();
        let is_doomed = added.any(|spec| spec.name.contains("bad") || spec.name.contains("used"));
        let is_safe =
            self.faults == Faults::None || (self.faults == Faults::SecondStack && stack == 0);
        if !self.pending.is_empty() {
            host.count("side by side");
        }
        self.last_ticket += 1;
        self.pending.insert(
            self.last_ticket,
            Pending { edits: change.edits.clone(), since: host.now, is_doomed, is_safe },
        );
        host.step(Event::Request(self.last_ticket, Request::Change(change)));
    }

    pub fn is_waiting(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn take_answers(&mut self, host: &mut Host) {
        for (ticket, result) in std::mem::take(&mut host.answers) {
            let Pending { edits, is_doomed, is_safe, .. } =
                self.pending.remove(&ticket).expect("one answer");
            match result {
                Ok(_) => {
                    assert!(!is_doomed, "request {ticket} cannot have succeeded");
                    self.config.nodes.extend(edits.nodes);
                    self.config.volumes.extend(edits.volumes);
                    host.count("made");
                }
                Err(error) if error.contains("client") => host.count("refused for a client"),
                Err(error) => {
                    assert!(is_doomed || !is_safe, "request {ticket} has failed: {error}");
                    host.count(if error.contains("gone back") { "undone" } else { "refused" });
                }
            }
        }
        for (ticket, pending) in &self.pending {
            assert!(host.now < pending.since + LONGEST_WAIT, "request {ticket} has no answer");
        }
    }

    /// The graph is the config, and each disk shows all of its volume.
    pub fn check_the_graph(&self, host: &Host) {
        let graph = host.core.graph();
        let by_name = |node: &usize| {
            let link = |edge: &vblk_supervisor_core::Edge| Link {
                node: graph.spec(edge.node).name.clone(),
                export: graph.export_name(*edge).into(),
            };
            let spec = graph.spec(*node);
            (spec.name.clone(), spec.with_children(spec.on.iter().map(link).collect()))
        };
        let running: BTreeMap<_, _> = graph.wanted().iter().map(by_name).collect();
        let wanted =
            self.config.nodes.values().flatten().map(|spec| (spec.name.clone(), spec.clone()));
        let wanted: BTreeMap<_, _> = wanted.collect();
        assert_eq!(Vec::from_iter(running.keys()), Vec::from_iter(wanted.keys()));
        assert_eq!(running, wanted);
        for ((pool, volume), size) in &self.config.volumes {
            assert_eq!(graph.volumes(graph.find(pool).unwrap()).get(volume), size.as_ref());
            let disk = graph.find(&format!("d{}-{}", &volume[1..], &pool[4..]));
            if let (Some(disk), Some(size)) = (disk, size) {
                let actual = host.sizes[&format!("{pool}/{volume}")];
                assert!(
                    (*size..=actual).contains(&host.shown(disk).unwrap()),
                    "{pool}/{volume} is not all shown"
                );
            }
        }
    }
}

//! Brings running functions up to date, as the supervisor does: a run only changes what a node is
//! to be, and the difference from what its process has been told becomes an update.

mod trials;

use std::collections::BTreeMap;

use serde_json::Value;
use vblk_function::control::{Child, Order, Update, Updated};
use vblk_function::{Geometry, Start};
use vblk_router::Edge;

use crate::snapshots::MADE;
use crate::stack::{Kind, Stack};
use crate::world::World;

/// What a process has been told, by its start and by the updates that it has answered.
#[derive(Clone, Default)]
pub struct Told {
    settings: Value,
    children: Vec<Child>,
    /// What the router lets it reach of each child.
    edges: Vec<Option<Edge>>,
    exports: Vec<String>,
    volumes: BTreeMap<String, u64>,
    is_far: bool,
}

impl Told {
    pub fn first_child_size(&self) -> u64 {
        self.edges[0].map_or(0, |edge| edge.size)
    }
}

#[derive(Default)]
pub struct Updates {
    pub told: Told,
    /// What it will have been told once it has done the update that is on its way.
    unanswered: Option<Told>,
    /// The names of the exports that the node's geometry describes.
    pub served: Vec<String>,
    /// The most that its first export has ever been offered with.
    largest: u64,
    pub done: u64,
}

impl Updates {
    pub fn is_idle(&self) -> bool {
        self.unanswered.is_none()
    }

    pub fn note_offer(&mut self, exports: &[Result<Geometry, String>]) {
        self.served.clone_from(&self.told.exports);
        self.note_size(&exports[0]);
    }

    /// Whatever has died or lost power, no node takes back a size that it has served.
    fn note_size(&mut self, offered: &Result<Geometry, String>) {
        if let Ok(Geometry { size, .. }) = *offered {
            assert!(size >= self.largest, "it has shrunk from {} to {size}", self.largest);
            self.largest = size;
        }
    }
}

impl Stack {
    pub fn note_start(&mut self, index: usize, start: &Start, edges: &[Option<Edge>]) {
        let node = &mut self.nodes[index];
        node.updates.unanswered = None;
        node.updates.told = Told {
            settings: start.settings.clone(),
            children: start.children.clone(),
            edges: edges.to_vec(),
            exports: start.exports.clone(),
            volumes: node.situation.volumes.clone(),
            is_far: node.situation.standing(0).is_far,
        };
    }

    fn wanted(&self, index: usize) -> Told {
        let node = &self.nodes[index];
        let Told { mut children, mut edges, .. } = node.updates.told.clone();
        for ((child, edge), &below) in children.iter_mut().zip(&mut edges).zip(&node.on) {
            if let (Ok(told), Some(edge), Some(Ok(now))) =
                (&mut child.geometry, edge, self.nodes[below].geometry.first())
            {
                told.size = now.size;
                edge.size = now.size;
            }
        }
        Told {
            settings: node.settings.clone(),
            children,
            edges,
            exports: node.exports.clone(),
            volumes: node.situation.volumes.clone(),
            is_far: node.situation.standing(0).is_far,
        }
    }

    /// Sends a process that is up what it has not been told. Returns whether there was anything.
    pub fn send_update(&mut self, index: usize) -> bool {
        let node = &self.nodes[index];
        let told = &node.updates.told;
        let has_grown = |(edge, &below): (&Option<Edge>, &usize)| {
            let now = self.nodes[below].geometry.first().and_then(|it| it.as_ref().ok());
            edge.zip(now).is_some_and(|(edge, now)| now.size > edge.size)
        };
        let has_grown = told.edges.iter().zip(&node.on).any(has_grown);
        let is_far = node.situation.standing(0).is_far;
        let has_moved = node.kind == Kind::Snap && told.is_far != is_far;
        let is_current = !has_grown
            && !has_moved
            && told.exports == node.exports
            && told.volumes == node.situation.volumes
            && told.settings == node.settings;
        if is_current || !node.updates.is_idle() {
            return false;
        }
        let wanted = self.wanted(index);
        let exports = wanted.exports.iter().cloned().enumerate();
        let mut volumes = wanted.volumes.clone();
        volumes.retain(|name, size| told.volumes.get(name) != Some(size));
        let update = Update {
            settings: (told.settings != wanted.settings).then(|| wanted.settings.clone()),
            children: has_grown.then(|| wanted.children.clone()),
            exports: exports.filter(|(at, name)| told.exports.get(*at) != Some(name)).collect(),
            volumes,
            must_exist: Vec::new(),
            is_far: has_moved.then_some(is_far),
        };
        log::info!("node {index} gets {update:?}");
        // The router is told of no withdrawal, so that the function has to take its leases back.
        self.router.reshape(index, wanted.edges.clone(), wanted.exports.len(), &[]);
        self.nodes[index].updates.unanswered = Some(wanted);
        self.order(index, Order::Update(update));
        true
    }

    /// `may_fail` says whether the node has a reason to refuse, other than a lack of space.
    pub fn hear_updated(&mut self, index: usize, answer: Updated, may_fail: bool) {
        log::info!("node {index} answers {answer:?}");
        let node = &mut self.nodes[index];
        let mut wanted = node.updates.unanswered.take().expect("an answer to an update");
        let told = &mut node.updates.told;
        // The run waits for that as for a command.
        let is_new = |name: &String| name.starts_with(MADE) && !told.volumes.contains_key(name);
        let makes_a_volume = wanted.volumes.keys().any(is_new);
        let result = match answer {
            Updated::Done { exports, .. } => {
                node.geometry.resize(wanted.exports.len(), Err("it is not open".into()));
                for (number, geometry) in exports {
                    node.geometry[number] = geometry;
                }
                node.updates.note_size(&node.geometry[0]);
                node.updates.served.clone_from(&wanted.exports);
                node.updates.done += 1;
                Ok(Value::Null)
            }
            Updated::Refused(why) => {
                assert!(may_fail || why.contains("space") || why.contains("full"), "{why}");
                // The exports are sent again by themselves. The rest is left to the next start.
                wanted.exports = std::mem::take(&mut told.exports);
                Err(why)
            }
            Updated::NeedsRestart => panic!("{:?} {index} wants a restart", node.kind),
        };
        node.updates.told = wanted;
        self.replies.extend(makes_a_volume.then_some((0, result)));
    }
}

impl World {
    /// Changes a setting that no guest can tell from the data.
    pub fn change_a_setting(&mut self) {
        let node = self.rng.choice(&mut self.stack.nodes).unwrap();
        match node.kind {
            Kind::Crypt => node.settings["allow_discards"] = self.rng.bool().into(),
            Kind::Cache => node.settings["size"] = (32_768 << self.rng.u32(..7)).into(),
            Kind::Snap if self.rng.bool() => {
                node.settings["fail_when_full"] = self.rng.bool().into()
            }
            Kind::Snap => {
                node.situation.children =
                    Vec::from_iter(self.rng.bool().then_some(crate::legs::FAR))
            }
            _ => {}
        }
    }
}

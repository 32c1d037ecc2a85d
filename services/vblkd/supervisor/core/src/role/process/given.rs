//! What a process is told at its start, and how it gets from that to what the graph wants now.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use serde_json::{Value, json};
use vblk_config::Kind;
use vblk_function::control::{
    self, Child, DriverOrder, Making, Remembered, Server, Situation, Standing,
};
use vblk_function::{Geometry, Health, Start};

use super::mirror::{self, Mirror};
use crate::effect::{Effect, KeySource, Launched, RemoteTerms};
use crate::graph::{Edge, NodeId, Spec};
use crate::stack::{Purpose, Stack, grant, printable};

/// All that a process depends on.
#[derive(Clone, Debug, PartialEq)]
pub struct Given {
    pub spec: Arc<Spec>,
    /// One for each of the spec's children.
    children: Vec<Below>,
    /// By number. Each has its name, and for a driver whether it is written.
    pub exports: Vec<(String, bool)>,
    volumes: BTreeMap<String, u64>,
    pub remote: Option<RemoteTerms>,
}

#[derive(Clone, Debug, PartialEq)]
struct Below {
    name: String,
    geometry: Result<Geometry, String>,
    /// Some of it is on the network.
    is_far: bool,
    /// The longest of the remotes that it is on.
    timeout: Option<Duration>,
}

pub enum Step {
    /// The process need not be told. It now counts as having been given this, if there is any.
    None(Option<Box<Given>>),
    Update(Box<Update>),
    /// Only a new process can follow.
    Restart,
}

#[derive(Debug)]
pub struct Update {
    /// What the process will have been given.
    pub given: Given,
    /// The request to refresh that this answers.
    pub asked: u64,
    /// How many workers have not yet made room for it.
    pub unanswered: usize,
    /// The numbers that lose their name.
    pub withdrawn: Vec<u16>,
    /// It does more than to withdraw exports.
    pub is_news: bool,
    message: control::Update,
}

impl Given {
    pub fn wanted(stack: &Stack, node: NodeId) -> Self {
        let (graph, spec) = (&stack.graph, stack.spec(node));
        let timeout_of = |node| match &graph.spec(node).kind {
            Kind::Remote(remote) => Some(remote.timeout),
            _ => None,
        };
        let below = |edge: &Edge| Below {
            timeout: graph.below([edge.node]).into_iter().filter_map(timeout_of).max(),
            name: graph.edge_name(*edge),
            geometry: stack.geometry(node, *edge),
            is_far: graph.below([edge.node]).into_iter().any(|it| stack.is_on_the_network(it)),
        };
        let export = |(export, name): (usize, &str)| {
            (name.into(), spec.on.is_empty() && graph.is_written(Edge { node, export }))
        };
        Self {
            children: spec.on.iter().map(below).collect(),
            exports: graph.exports(node).enumerate().map(export).collect(),
            volumes: graph.volumes(node).clone(),
            remote: matches!(spec.kind, Kind::Remote(_)).then(|| remote_terms(stack, node)),
            spec,
        }
    }

    /// What the router lets the process reach.
    pub fn grants(&self) -> Vec<Option<vblk_router::Edge>> {
        let edges = self.spec.on.iter().zip(&self.children);
        edges.map(|(edge, child)| Some(grant(*edge, *child.geometry.as_ref().ok()?))).collect()
    }

    fn child_list(&self) -> Vec<Child> {
        let child = |it: &Below| Child { name: it.name.clone(), geometry: it.geometry.clone() };
        self.children.iter().map(child).collect()
    }

    /// What the executor starts the process with.
    pub fn describe(
        &self,
        stack: &Stack,
        node: NodeId,
        mirror: &Mirror,
    ) -> anyhow::Result<Launched> {
        if self.spec.on.len() == 1 {
            stack.first_geometry(node)?;
        }
        let start = |settings, transforms| Start {
            name: self.spec.name.clone(),
            settings,
            children: self.child_list(),
            exports: self.exports.iter().map(|(name, _)| name.clone()).collect(),
            making: stack.making(node),
            boot: stack.host.boot,
            transforms,
        };
        Ok(match &self.spec.kind {
            Kind::Layer(layer) => {
                let (key, key_name) = key_source(stack, node).unzip();
                let situation = self.situation(stack, node, mirror, key_name.flatten());
                Launched::Function {
                    role: layer.kind,
                    start: start(layer.settings.clone(), layer.changes_data),
                    remembered: Remembered { situation, ..remembered(stack, node, mirror) },
                    key,
                }
            }
            Kind::Function(function) => Launched::UsersFunction {
                start: start(json!(function.args), false),
                remembered: remembered(stack, node, mirror),
            },
            Kind::Remote(remote) => {
                Launched::Remote(remote.clone(), self.remote.context("a remote has terms")?)
            }
            Kind::Nvme(drive) => {
                let was_served = |export| stack.geometry(node, Edge { node, export }).is_ok();
                let usage = self.exports.iter().enumerate();
                Launched::Drive {
                    drive: drive.clone(),
                    start: start(Value::Null, false),
                    usage: usage
                        .map(|(export, (_, writes))| (*writes, was_served(export)))
                        .collect(),
                    workers: stack.facts[node].workers.clone(),
                }
            }
            Kind::File(_) | Kind::Disk(_) => unreachable!("the role of a process"),
        })
    }

    fn situation(
        &self,
        stack: &Stack,
        node: NodeId,
        mirror: &Mirror,
        key_name: Option<String>,
    ) -> Situation {
        let facts = &stack.facts[node];
        let before = facts.served.as_ref().map_or(&[][..], |served| &served.children);
        let standing = |(&edge, child): (&Edge, &Below)| {
            let old = before.iter().find(|old| old.name == child.name);
            let is_reopened = old.is_some() && !stack.has_opened_on(node, edge);
            let has_moved = |old: &Spec| is_elsewhere(old, stack.graph.spec(edge.node));
            let is_new =
                !before.is_empty() && old.is_none_or(|it| is_reopened && has_moved(&it.spec));
            let is_shared = |it: NodeId| stack.facts[it].is_shared;
            Standing {
                // With nothing to go back to, doing without a leg is better than not starting.
                is_new: is_new && facts.terms().is_some_and(|terms| terms.can_undo),
                is_reopened,
                may_overwrite: stack.may_overwrite(node, &child.name),
                is_far: child.is_far,
                is_layered: child.is_far && !stack.is_on_the_network(edge.node),
                is_shared: child.is_far
                    || mirror.owners_legs.contains(&edge)
                    || stack.graph.below([edge.node]).into_iter().any(is_shared),
                is_taken: mirror::is_taken(stack, edge),
                timeout: child.timeout,
            }
        };
        let kept = stack.opened_on(node).filter(|edge| self.spec.on.contains(edge)).count();
        Situation {
            is_reloaded: facts.terms().is_some(),
            is_forced: facts.terms().is_some_and(|terms| terms.is_forced),
            has_dropped_a_child: kept < before.len(),
            children: self.spec.on.iter().zip(&self.children).map(standing).collect(),
            force: mirror.force.clone(),
            host: control::Host {
                id: stack.derive_uuid(node).to_be_bytes(),
                name: stack.host.name.clone(),
                place: stack.host.place.clone(),
                previous: mirror.previous_owner,
            },
            now: stack.now.unix,
            key_name,
            sums_bytes: self.spec.layer().and_then(|layer| layer.sums_bytes),
            volumes: self.volumes.clone(),
            more_rings: facts.workers.len() - 1,
        }
    }

    /// From when a process is told this, what it has served under other names is not there.
    pub fn forget_other_exports(&self, stack: &mut Stack, node: NodeId) {
        let served = stack.facts[node].served.iter_mut().flat_map(|served| &mut served.exports);
        for (served, (name, _)) in served.zip(&self.exports) {
            served.take_if(|(old, _)| old != name);
        }
    }

    /// Takes what the process says that it serves. It is no more trusted about that than about
    /// anything else.
    pub fn serve(
        &self,
        stack: &mut Stack,
        node: NodeId,
        exports: impl Iterator<Item = (usize, Result<Geometry, String>)>,
        size: u64,
        made: Vec<String>,
    ) -> anyhow::Result<()> {
        let is_sound = |it: &Geometry| {
            it.block_size.is_power_of_two()
                && (512..=4096).contains(&it.block_size)
                && it.granularity.is_power_of_two()
                && it.size < 1 << 62
                && it.size.is_multiple_of(it.block_size.into())
        };
        let mut checked = Vec::new();
        for (number, geometry) in exports {
            let name = self.exports.get(number).filter(|_| geometry.iter().all(is_sound));
            let (name, _) = name.context("what it offers makes no sense")?;
            if !(name.is_empty() && self.spec.has_named_exports()) {
                checked.push((number, name.clone(), geometry.map_err(|why| printable(&why))));
            }
        }
        stack.serve(node, checked, size, &self.spec.on)?;
        for made in made {
            stack.print(node, format!("{} made {}", self.spec.title(), printable(&made)));
        }
        Ok(())
    }

    /// How a running process that was given this gets to `wanted`. If it `retries`, it is also to
    /// try what it lacks.
    pub fn step_towards(
        &self,
        mut wanted: Self,
        stack: &Stack,
        node: NodeId,
        retries: bool,
    ) -> Step {
        let lost = wanted.children.iter().filter(|child| child.geometry.is_err()).count();
        if wanted.spec.fails_without(lost) {
            return Step::None(None);
        }
        // It goes by its members' headers, so their order is no reason for a new process.
        if wanted.spec.is_striped() {
            wanted.order_children_as(self);
        }
        let is_overwritten = |child: &Below| stack.may_overwrite(node, &child.name);
        let facts = &stack.facts[node];
        let may_return = |(edge, child): (&Edge, &Below)| {
            child.geometry.is_ok()
                && !facts.whole_children.contains(&child.name)
                && stack
                    .graph
                    .below([edge.node])
                    .iter()
                    .all(|it| stack.facts[*it].server != Some(Server::Away))
        };
        let has_legs_to_fill = wanted.children.iter().any(is_overwritten)
            || (facts.health.0 == Health::Degraded
                && wanted.spec.on.iter().zip(&wanted.children).any(may_return));
        if (retries && wanted.spec.is_mirror() && has_legs_to_fill) || !self.can_follow(&wanted) {
            return Step::Restart;
        }
        let (message, withdrawn) = self.difference(&wanted, stack, node, retries);
        let withdraws_only = message.exports.iter().all(|(_, name)| name.is_empty())
            && message.volumes.is_empty()
            && matches!(
                message,
                control::Update {
                    settings: None,
                    children: None,
                    is_far: None,
                    timeouts: None,
                    ..
                }
            );
        let is_news = !withdraws_only
            || (self.remote.is_some()
                && (self.remote, &self.spec) != (wanted.remote, &wanted.spec));
        if !is_news && message.exports.is_empty() {
            return Step::None(Some(wanted.into()));
        }
        if matches!(wanted.spec.kind, Kind::Function(_)) {
            return Step::Restart;
        }
        let (asked, unanswered) = (facts.refresh.asked, facts.workers.len());
        Step::Update(
            Update { given: wanted, asked, unanswered, withdrawn, is_news, message }.into(),
        )
    }

    fn order_children_as(&mut self, model: &Self) {
        let mut pairs: Vec<_> = self.spec.on.iter().copied().zip(self.children.drain(..)).collect();
        pairs.sort_by_key(|(edge, _)| model.spec.on.iter().position(|other| other == edge));
        let (on, children) = pairs.into_iter().unzip();
        self.spec = self.spec.with_children(on).into();
        self.children = children;
    }

    /// A running process keeps its children and its rights. Those children may only grow.
    fn can_follow(&self, wanted: &Self) -> bool {
        let is_same_but_for_size = |(old, new): (&Below, &Below)| {
            let shape = |it: &Below| {
                it.geometry.clone().ok().map(|it| Geometry { size: 0, fresh: false, ..it })
            };
            // One that has failed meanwhile tells the process so itself.
            (new.geometry.is_err() || shape(old) == shape(new))
                && (old.is_far == new.is_far || !self.spec.is_mirror())
        };
        let is_users = matches!(self.spec.kind, Kind::Function(_));
        self.spec.on == wanted.spec.on
            && self.children.iter().zip(&wanted.children).all(is_same_but_for_size)
            && (!is_users || self.spec == wanted.spec)
    }

    /// The message that takes a process to `wanted`, and the exports that lose their name by it.
    fn difference(
        &self,
        wanted: &Self,
        stack: &Stack,
        node: NodeId,
        retries: bool,
    ) -> (control::Update, Vec<u16>) {
        let (mut update, mut withdrawn) = (control::Update::default(), Vec::new());
        let settings = |given: &Self| given.spec.layer().map(|layer| layer.settings.clone());
        update.settings = settings(wanted).filter(|_| settings(wanted) != settings(self));
        let size = |child: &Below| child.geometry.as_ref().ok().map(|it| it.size);
        let mut children = self.children.iter().zip(&wanted.children);
        if children.any(|(old, new)| size(new) > size(old)) {
            update.children = Some(wanted.child_list());
        }
        let is_far = |given: &Self| given.spec.is_pool().then(|| given.children[0].is_far);
        update.is_far = is_far(wanted).filter(|_| is_far(wanted) != is_far(self));
        let timeouts = |given: &Self| given.children.iter().map(|child| child.timeout).collect();
        update.timeouts =
            Some(timeouts(wanted)).filter(|new| wanted.spec.is_mirror() && *new != timeouts(self));
        let has_changed = |(name, size): &(&String, &u64)| self.volumes.get(*name) != Some(size);
        let volumes = wanted.volumes.iter().filter(has_changed);
        update.volumes = volumes.map(|(name, size)| (name.clone(), *size)).collect();

        for (export, (name, writes)) in wanted.exports.iter().enumerate() {
            let (old, wrote) = self.exports.get(export).map_or(("", false), |it| (&*it.0, it.1));
            let edge = Edge { node, export };
            let is_lacking = || retries && !name.is_empty() && stack.geometry(node, edge).is_err();
            if !wanted.spec.has_named_exports()
                || (old == name && wrote >= *writes && !is_lacking())
            {
                continue;
            }
            if old != name && !old.is_empty() {
                withdrawn.extend(u16::try_from(export));
            }
            update.exports.push((export, name.clone()));
            update.volumes.extend(wanted.volumes.get(name).map(|size| (name.clone(), *size)));
            if !name.is_empty() && stack.recorder.record().must_exist(&stack.graph, edge) {
                update.must_exist.push(name.clone());
            }
        }
        (update, withdrawn)
    }
}

/// A process has one update for each request to refresh.
impl PartialEq for Update {
    fn eq(&self, other: &Self) -> bool {
        self.asked == other.asked
    }
}

impl Update {
    pub fn effect(&self, node: NodeId) -> Effect {
        match (&self.given.spec.kind, self.given.remote) {
            (Kind::Remote(remote), Some(terms)) => {
                Effect::UpdateRemote(node, remote.clone(), terms)
            }
            _ => {
                let order = control::Order::Update(self.message.clone());
                Effect::TellProcess(node, DriverOrder::Order(order))
            }
        }
    }

    /// Nodes that wait for a new export must hear of it, one way or the other.
    pub fn check_all_are_named<T>(&self, answers: &[(usize, T)]) -> anyhow::Result<()> {
        let named: std::collections::BTreeSet<_> =
            answers.iter().map(|(export, _)| export).collect();
        let mut added = self.message.exports.iter().filter(|(_, name)| !name.is_empty());
        ensure!(added.all(|(export, _)| named.contains(export)), "what it offers makes no sense");
        Ok(())
    }

    /// The process serves on as it was `given`, and the nodes that wait for a new export fail. The
    /// next update names each of these numbers again.
    pub fn refused(&self, given: &mut Given, stack: &mut Stack, node: NodeId, reason: &str) {
        let mut failed = Vec::new();
        for (export, name) in &self.message.exports {
            if given.exports.get(*export).is_none_or(|(old, _)| old != name) {
                given.exports.resize(given.exports.len().max(export + 1), Default::default());
                given.exports[*export].0 = UNKNOWN_EXPORT.into();
                failed.push((*export, name.clone(), Err(reason.into())));
            }
        }
        let size = stack.facts[node].served.as_ref().map_or(0, |served| served.size);
        stack.serve(node, failed, size, &given.spec.on).expect("these have not been served");
    }
}

/// Stands for whatever a process has under a number after a refused update. No export has this name.
const UNKNOWN_EXPORT: &str = "?";

fn remembered(stack: &Stack, node: NodeId, mirror: &Mirror) -> Remembered {
    let mut remembered = stack.recorder.record().remembered(&stack.graph, node);
    // Whoever forces a leg means the mirror that is on it.
    remembered.may_differ |= mirror.force.is_some();
    if stack.making(node) == Making::Always {
        remembered.exports.clear();
    }
    remembered
}

/// Where a node's passphrase comes from, and what messages call it unless it is typed. Once a node
/// has been open, its volume key is in the memory that its processes pass on.
fn key_source(stack: &Stack, node: NodeId) -> Option<(KeySource, Option<String>)> {
    let key = stack.spec(node).layer()?.key.clone().filter(|_| !stack.has_opened(node))?;
    Some(match (&stack.purpose, key.file) {
        (Purpose::Ask { node: asked, key_name: Some(name) }, _) if *asked == node => {
            (KeySource::Given, Some(name.clone()))
        }
        (_, Some(path)) => (KeySource::File(path.clone()), Some(path.display().to_string())),
        (_, None) => (KeySource::Typed, None),
    })
}

fn remote_terms(stack: &Stack, node: NodeId) -> RemoteTerms {
    let above = stack.graph.above([node]);
    let mirrors = || above.iter().map(|it| stack.graph.spec(*it)).filter(|it| it.is_mirror());
    RemoteTerms {
        uuid: stack.derive_uuid(node),
        may_write: stack.spec(node).writes,
        is_written: stack.graph.is_written(Edge { node, export: 0 }),
        is_formatted: stack.making(node) == Making::Always,
        gives_up: mirrors().any(|mirror| mirror.on.len() > 1),
        is_leg: mirrors().next().is_some(),
        is_raw: !stack.graph.has_header(node),
    }
}

/// Whether a node that has replaced another of its name has its data in another place.
fn is_elsewhere(old: &Spec, new: &Spec) -> bool {
    match (&old.kind, &new.kind) {
        (Kind::File(old), Kind::File(new)) => old.path != new.path,
        (Kind::Remote(old), Kind::Remote(new)) => old.target != new.target,
        (Kind::Layer(old), Kind::Layer(new)) if old.is_a_part && new.is_a_part => {
            old.identity != new.identity
        }
        (old, new) => old.name() != new.name(),
    }
}

//! What all roles and changes work on: the graph, the facts about each node, and the record.
//!
//! Roles do not call each other, or the changes. They read each other's [`Facts`], and leave a
//! [`Note`] for what somebody else has to act on.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use serde_json::Value;
use uuid::Uuid;
use vblk_config::{Kind, Target};
use vblk_function::control::{Making, Server};
use vblk_function::{Geometry, Health};
use vblk_protocol::Order;

use crate::agenda::Agenda;
use crate::effect::{Effect, Outcome};
use crate::event::Ticket;
use crate::facts::{Facts, Goal, OpenedOn, Phase, Served};
use crate::graph::{Edge, Graph, NodeId, Presence, Spec};
use crate::record::Recorder;

/// What a run of the supervisor is for. Nodes go by their position in the config.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Purpose {
    /// Serve the disks until told to stop.
    #[default]
    Serve,
    /// Serve the parts of the drive that is the first node.
    ServeDrive,
    /// Make these nodes anew, and stop.
    Format(Vec<NodeId>),
    /// Declare a mirror's leg to be right, and stop.
    Force { mirror: NodeId, leg: String },
    /// Open one node to take commands, until told to stop.
    Ask {
        node: NodeId,
        /// What messages call the passphrase that stands in for the node's key file.
        key_name: Option<String>,
    },
}

/// What the core has to know of the machine.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// How many workers each router has.
    pub workers: usize,
    /// Differs between any two boots.
    pub boot: u128,
    /// Tells this config on this machine from any other. Nodes' UUIDs follow from it.
    pub seed: Vec<u8>,
    /// The machine and the config for people, and in the form that a mirror's headers keep.
    pub name: String,
    pub place: String,
    /// The schemes under which every disk is served.
    pub schemes: Vec<String>,
    /// The main file has no disk. Then a pool is reason enough to run, as commands can mend the disks.
    pub has_only_fragment_disks: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Since any fixed instant. It never goes back.
    pub elapsed: Duration,
    /// Seconds since 1970, only to be shown.
    pub unix: u64,
}

/// Who waits for the result of a command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Asker {
    Client(Ticket),
    Change(Ticket),
}

#[derive(Debug)]
pub enum Note {
    /// Its phase has changed, it has been refreshed, or it is gone.
    Moved(NodeId),
    /// A refresh has found something to do.
    Changed(NodeId),
    /// It could not start as its spec says, or follow a change of that.
    Refused(NodeId, String),
    Printed(NodeId, String),
    /// It serves again after it was given up, so what is above it gets another chance.
    Returned(NodeId),
    /// Another stack has taken over this remote.
    TakenOver(NodeId),
    /// A node, or the router, has gone back to the executable before.
    FellBack(Option<NodeId>, String),
    /// The result of a change's command.
    Replied(Ticket, Result<Value, String>),
    /// The user has declined to type a passphrase.
    Declined(String),
}

#[derive(Default)]
pub struct Stack {
    pub graph: Graph,
    /// By id.
    pub facts: Vec<Facts>,
    pub recorder: Recorder,
    pub host: Host,
    pub purpose: Purpose,
    pub now: Now,
    pub has_router: bool,
    /// The nodes that have another worker than under the present router, which has to be replaced.
    pub moved: BTreeSet<NodeId>,
    pub is_stopping: bool,
    /// When a router or a node last ended, whose locks may linger for a moment.
    pub locks_released: Duration,

    pub agenda: Agenda,
    pub notes: VecDeque<Note>,
    pub effects: Vec<Effect>,
    pub outcome: Outcome,
    /// How many nodes hold each export that any does.
    holders: BTreeMap<Edge, usize>,
    last_number: u64,
    /// The latest time at which a disk's counts began.
    last_counted: u64,
}

impl Stack {
    pub fn new(graph: Graph, host: Host, purpose: Purpose) -> Self {
        Self { graph, host, purpose, ..Self::default() }
    }

    /// A number that nothing else has.
    pub fn unique(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// When a new disk's counts begin. Whoever bills by them tells one disk from the next by that,
    /// so one that replaces another within a second still gets a later time.
    pub fn begin_counting(&mut self, disk: NodeId) -> u64 {
        let earliest = self.last_counted + u64::from(self.facts[disk].replaces_another);
        self.last_counted = self.now.unix.max(earliest);
        self.last_counted
    }

    /// The spec that a node runs by.
    pub fn spec(&self, node: NodeId) -> Arc<Spec> {
        self.facts[node].pinned.as_ref().unwrap_or_else(|| self.graph.spec(node)).clone()
    }

    pub fn title(&self, node: NodeId) -> String {
        self.graph.spec(node).title()
    }

    pub fn has_opened(&self, node: NodeId) -> bool {
        self.facts[node].served.is_some()
    }

    pub fn wake(&mut self, node: NodeId) {
        self.agenda.wake(node, self.facts[node].is_urgent);
    }

    /// Returns whether `time` has come. If not, the node is woken when it has.
    pub fn has_come(&mut self, node: NodeId, time: Duration) -> bool {
        let has_come = self.now.elapsed >= time;
        if !has_come {
            self.agenda.wake_at(node, self.facts[node].is_urgent, time);
        }
        has_come
    }

    /// Asks a node to come up to date. It has done so when `refresh.done` reaches the result.
    pub fn refresh(&mut self, node: NodeId) -> u64 {
        self.wake(node);
        self.facts[node].refresh.asked += 1;
        self.facts[node].refresh.asked
    }

    /// A node has dealt with the requests to refresh up to this one.
    pub fn refreshed(&mut self, node: NodeId, asked: u64) {
        self.facts[node].refresh.done = asked;
        self.notes.push_back(Note::Moved(node));
        self.wake(node);
    }

    /// Tells each of a node's workers. Without a router nothing is lost: the next is told all.
    pub fn tell_router(&mut self, node: NodeId, order: impl Fn() -> Order) {
        self.tell_each_worker(node, |_| order());
    }

    /// The same, where the order depends on the worker's position among those of the node.
    pub fn tell_each_worker(&mut self, node: NodeId, order: impl Fn(usize) -> Order) {
        let workers = self.facts[node].workers.iter().enumerate().filter(|_| self.has_router);
        self.effects.extend(workers.map(|(slot, worker)| Effect::TellWorker(*worker, order(slot))));
    }

    /// Prints a line about a node. A change that concerns the node passes it on too.
    pub fn print(&mut self, node: NodeId, line: String) {
        self.effects.push(Effect::Print(line.clone()));
        self.notes.push_back(Note::Printed(node, line));
    }

    pub fn answer(&mut self, asker: Asker, result: Result<Value, String>) {
        match asker {
            Asker::Client(ticket) => self.effects.push(Effect::Answer(ticket, result)),
            Asker::Change(ticket) => self.notes.push_back(Note::Replied(ticket, result)),
        }
    }

    pub fn may_log_health(&mut self, node: NodeId) -> bool {
        let title = self.title(node);
        self.facts[node].health_log.allows(&title, self.now.elapsed)
    }

    pub fn set_health(&mut self, node: NodeId, health: Health, detail: String) {
        if health != self.facts[node].health.0 && self.may_log_health(node) {
            match health {
                Health::Ok => log::info!("{}: healthy again", self.title(node)),
                _ => log::warn!("{}: {health}: {detail}", self.title(node)),
            }
        }
        self.facts[node].health = (health, detail);
    }

    /// Gives up on a node: requests to it fail from now on.
    pub fn report_failure(&mut self, node: NodeId, reason: &str) {
        log::error!("{}: {reason}", self.title(node));
        self.tell_router(node, || Order::Fail { node });
    }

    /// Says that a node has not started. Returns whether that undoes a change, in which case a node
    /// that was serving starts again as it was, and its clients see only a pause.
    pub fn refuse_start(&mut self, node: NodeId, reason: &str) -> bool {
        self.notes.push_back(Note::Refused(node, reason.into()));
        self.has_opened(node) && self.facts[node].terms().is_some_and(|it| it.is_on_trial)
    }

    /// Whether a node can start as far as the router and its children go.
    pub fn can_start(&self, node: NodeId) -> bool {
        let spec = self.spec(node);
        let is_new_writer = spec.writes && !self.has_opened(node) && self.graph.is_wanted(node);
        let is_ready = |edge: &Edge| {
            // A write of a node that is leaving must not land on top of its successor's.
            let is_leaving = |user: &NodeId| self.graph.presence(*user) == Presence::Leaving;
            !(is_new_writer && self.graph.users(*edge).iter().any(is_leaving))
                && match self.facts[edge.node].phase {
                    Phase::Up => self.served_export(*edge).is_some(),
                    Phase::Failed(_) => true,
                    _ => false,
                }
        };
        self.has_router && self.facts[node].goal != Goal::Wait && spec.on.iter().all(is_ready)
    }

    /// Takes one of the places of the nodes that are starting, or has the node wait for one.
    pub fn admit(&mut self, node: NodeId) -> bool {
        self.agenda.admit(node, self.facts[node].is_urgent, self.now.elapsed)
    }

    /// A node keeps running, and is even restarted, until nothing above it can need it.
    pub fn must_stop(&self, node: NodeId) -> bool {
        (self.is_stopping || matches!(self.facts[node].goal, Goal::Stop | Goal::Abandon))
            && !self.is_held(node)
    }

    pub fn is_held(&self, node: NodeId) -> bool {
        let first = Edge { node, export: 0 };
        self.holders.range(first..).next().is_some_and(|(edge, _)| edge.node == node)
    }

    /// Says which exports a node needs from now on.
    pub fn hold(&mut self, node: NodeId, edges: Vec<Edge>) {
        for edge in &edges {
            *self.holders.entry(*edge).or_default() += 1;
        }
        for edge in std::mem::replace(&mut self.facts[node].holds, edges) {
            let count = self.holders.entry(edge).or_default();
            *count -= 1;
            if *count == 0 {
                self.holders.remove(&edge);
                self.tidy_export(edge);
            }
        }
    }

    /// Follows a loss of a user or a holder. An export that has neither is withdrawn.
    pub fn tidy_export(&mut self, edge: Edge) {
        if !self.holders.contains_key(&edge) && self.graph.withdraw(edge) {
            self.refresh(edge.node);
        }
        self.wake(edge.node);
    }

    /// What a node has said of one of its exports, if it has opened it under its present name.
    fn served_export(&self, edge: Edge) -> Option<&Result<Geometry, String>> {
        let exports = &self.facts[edge.node].served.as_ref()?.exports;
        let (name, geometry) = exports.get(edge.export)?.as_ref()?;
        (name == self.graph.export_name(edge)).then_some(geometry)
    }

    /// Whether a node last opened on this very export.
    pub fn has_opened_on(&self, node: NodeId, edge: Edge) -> bool {
        self.opened_on(node).any(|opened| opened == edge)
    }

    /// The exports that a node last opened on, as far as they still exist.
    pub fn opened_on(&self, node: NodeId) -> impl Iterator<Item = Edge> {
        let exists = |child: &&OpenedOn| {
            self.graph.exists(child.edge.node)
                && self.facts[child.edge.node].birth == child.birth
                && self.graph.edge_name(child.edge) == child.name
        };
        let children = self.facts[node].served.iter().flat_map(|served| &served.children);
        children.filter(exists).map(|child| child.edge)
    }

    /// What `parent` sees over one of its edges, or why there is nothing.
    pub fn geometry(&self, parent: NodeId, edge: Edge) -> Result<Geometry, String> {
        if let Some(reason) = self.facts[edge.node].phase.failure() {
            return Err(reason.clone());
        }
        let geometry = self.served_export(edge).ok_or("it has not started")?.clone()?;
        Ok(Geometry {
            read_only: geometry.read_only || !self.spec(parent).writes,
            fresh: geometry.fresh && !self.has_opened_on(parent, edge),
            ..geometry
        })
    }

    /// What `parent` sees of its first child.
    pub fn first_geometry(&self, parent: NodeId) -> anyhow::Result<Geometry> {
        let edge = self.spec(parent).on[0];
        self.geometry(parent, edge).map_err(|why| match self.facts[edge.node].phase {
            Phase::Failed(_) => anyhow!("{}, which it sits on, has failed", self.title(edge.node)),
            _ => anyhow!(why),
        })
    }

    /// Notes what a node serves of these exports, which go by number and name. Each must have all
    /// that it had before. `on` is what the node has opened on.
    pub fn serve(
        &mut self,
        node: NodeId,
        mut exports: Vec<(usize, String, Result<Geometry, String>)>,
        size: u64,
        on: &[Edge],
    ) -> anyhow::Result<()> {
        let before = self.facts[node].served.as_ref().map_or(&[][..], |served| &served.exports);
        for (number, name, new) in &mut exports {
            if let Some(Some((old_name, Ok(old)))) = before.get(*number)
                && old_name == name
            {
                let fits =
                    |new: &Geometry| new.size >= old.size && new.block_size <= old.block_size;
                ensure!(new.as_ref().is_ok_and(fits), "what it serves has shrunk or changed shape");
                for new in new.iter_mut() {
                    new.fresh = old.fresh;
                    new.block_size = old.block_size;
                }
            }
        }
        let opened_on = |&edge: &Edge| OpenedOn {
            name: self.graph.edge_name(edge),
            edge,
            birth: self.facts[edge.node].birth,
            spec: self.graph.spec(edge.node).clone(),
        };
        let children = on.iter().map(opened_on).collect();
        let mut served =
            Served { size, children, ..self.facts[node].served.take().unwrap_or_default() };
        for (export, name, geometry) in exports {
            served.exports.resize(served.exports.len().max(export + 1), None);
            served.exports[export] = Some((name, geometry));
            for user in self.graph.users(Edge { node, export }) {
                self.agenda.wake(*user, self.facts[*user].is_urgent);
            }
        }
        self.facts[node].served = Some(served);
        Ok(())
    }

    pub fn making(&self, node: NodeId) -> Making {
        match &self.purpose {
            _ if self.has_opened(node) => Making::Never,
            Purpose::Format(nodes) if nodes.contains(&node) => Making::Always,
            Purpose::Format(_) | Purpose::Serve => Making::IfBlank,
            _ => Making::Never,
        }
    }

    /// Whether the change that is working on a node lets a mirror destroy what this leg holds.
    pub fn may_overwrite(&self, node: NodeId, leg: &str) -> bool {
        self.facts[node].terms().is_some_and(|terms| terms.overwrite.contains(leg))
    }

    /// Whether this is a remote whose requests, a last flush too, wait for a server that is away.
    pub fn waits_for_its_server(&self, node: NodeId) -> bool {
        let facts = &self.facts[node];
        matches!(facts.server, Some(Server::Away | Server::AnotherDisk))
            && facts.phase == Phase::Up
            && !facts.gives_up
    }

    /// The remote, at or below a node, for whose server the node's requests would wait.
    pub fn absent_server_below(&self, node: NodeId) -> Option<NodeId> {
        self.graph.below([node]).into_iter().find(|it| self.waits_for_its_server(*it))
    }

    pub fn is_on_the_network(&self, node: NodeId) -> bool {
        matches!(&self.graph.spec(node).kind, Kind::Remote(it) if !matches!(it.target, Target::Scheme(_)))
    }

    /// A host takes two namespaces with one UUID for two paths to one disk, so a node's name alone
    /// is not enough.
    pub fn derive_uuid(&self, node: NodeId) -> u128 {
        const VBLK: Uuid = Uuid::from_u128(0x5d0c_8f0e_6b1a_4c57_9a43_7662_6c6b_0001);
        let name = self.graph.spec(node).name.as_bytes();
        Uuid::new_v5(&VBLK, &[&self.host.seed[..], name].join(&0)).as_u128()
    }
}

/// The router's form of the right to use an export.
pub fn grant(edge: Edge, geometry: Geometry) -> vblk_router::Edge {
    let Geometry { size, block_size, read_only, .. } = geometry;
    let export = edge.export.try_into().expect("a config has fewer nodes than that");
    vblk_router::Edge { node: edge.node, export, size, block_size, writable: !read_only }
}

/// A child's words, made fit for a terminal.
pub fn printable(text: &str) -> String {
    text.chars().take(4096).map(|char| if char.is_control() { ' ' } else { char }).collect()
}

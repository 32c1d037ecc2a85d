//! What a stack remembers from one start to the next, so that a disk stays the same disk.
//!
//! The record has an entry for each node that has opened. This module holds the entries and the
//! rules about them. The executor stores them.

mod mark;
mod place;
mod recorder;
mod serial;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vblk_config::{Header, Kind};
use vblk_function::control::Remembered;

pub use mark::{Difference, Mark};
use place::Place;
pub use recorder::{Recorder, Waiter};
pub use serial::serials;

use crate::effect::ExpectedFile;
use crate::graph::{Edge, Graph, NodeId};

/// Copies share their entries, so they are cheap to make and to compare.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Record(BTreeMap<Arc<str>, Arc<Entry>>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Entry {
    kind: String,
    place: Place,
    /// A command has said that the next start may find another store in the same place.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    may_differ: bool,
    /// The config no longer has the node.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    has_left: bool,
    /// What a function or a driver calls its store.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
    /// For a pool: the volumes and snapshots that it has served.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub exports: BTreeSet<String>,
    /// The mirror, stripe or pool that last kept its store on this node, as in `mirror "safe"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    holds: Option<String>,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub notes: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<Mark>,
    /// These three are what a disk's clients have seen, where the config did not give it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<uuid::Uuid>,
}

/// What an operator can tell the record about a node and those above it.
#[derive(Clone, Copy, Debug)]
pub enum Amendment {
    /// They may find another store that exists.
    Adopt,
    /// They are new, so what is missing or blank is made.
    Forget,
}

impl Amendment {
    pub fn method(self) -> &'static str {
        match self {
            Self::Adopt => "adopt",
            Self::Forget => "forget",
        }
    }
}

impl Record {
    pub fn get(&self, graph: &Graph, node: NodeId) -> Option<&Entry> {
        let spec = graph.spec(node);
        self.0.get(&*spec.name).map(|entry| &**entry).filter(|entry| entry.kind == spec.kind.name())
    }

    /// The entries under the names of a node and its children.
    fn around(&self, graph: &Graph, node: NodeId) -> Vec<Option<Arc<Entry>>> {
        let nodes = graph.spec(node).on.iter().map(|edge| edge.node).chain([node]);
        nodes.map(|it| self.0.get(&*graph.spec(it).name).cloned()).collect()
    }

    fn by_name(&mut self, name: &str) -> Option<&mut Entry> {
        self.0.get_mut(name).map(Arc::make_mut)
    }

    /// A node's entry, which is made if it has none.
    pub fn entry(&mut self, graph: &Graph, node: NodeId) -> &mut Entry {
        let name = Arc::<str>::from(&*graph.spec(node).name);
        if self.get(graph, node).is_none() {
            let kind = graph.spec(node).kind.name().into();
            let entry = Entry { kind, place: Place::of(graph, node), ..Entry::default() };
            self.0.insert(name.clone(), entry.into());
        }
        Arc::make_mut(self.0.entry(name).or_default())
    }

    /// The entry of a node that has just opened, which from now on expects what it found.
    pub fn opened(&mut self, graph: &Graph, node: NodeId) -> &mut Entry {
        let spec = graph.spec(node);
        // A LUKS volume may be written as it is, by a restore of its ciphertext.
        let store = (spec.header() == Header::Store).then(|| spec.title());
        if spec.writes && spec.header() != Header::None {
            // The entry of a pool or a drive stands for many exports.
            for edge in spec.on.iter().filter(|it| !graph.spec(it.node).has_named_exports()) {
                self.entry(graph, edge.node).holds.clone_from(&store);
            }
        }
        let may_differ = self.may_differ(graph, node);
        let entry = self.entry(graph, node);
        entry.holds.take_if(|_| may_differ);
        entry.place = Place::of(graph, node);
        entry.may_differ = false;
        entry
    }

    /// Follows the stop of a node that was open, and so had no other store to adopt. A disk has no
    /// store of its own, and for it the same flag says that it has been forgotten.
    pub fn end_adoption(&mut self, name: &str) {
        if let Some(entry) = self.by_name(name).filter(|entry| entry.kind != "disk") {
            entry.may_differ = false;
        }
    }

    /// Refuses a node that would show the header of a mirror, a stripe or a pool as data, and let
    /// clients write into that store behind its back.
    pub fn check_no_header_is_exposed(&self, graph: &Graph, node: NodeId) -> anyhow::Result<()> {
        let spec = graph.spec(node);
        for edge in spec.on.iter().filter(|_| spec.writes && spec.header() == Header::None) {
            if let Some(store) = self.get(graph, edge.node).and_then(|it| it.holds.as_ref()) {
                let child = &graph.spec(edge.node).name;
                bail!(
                    "{child} holds {store}, and not the bare data; keep that node in between (a \
                     mirror may have one leg), or `vblk forget {child}` lets it be overwritten"
                );
            }
        }
        Ok(())
    }

    /// Whether the user has pointed a known node at another store, by an edit or by a command.
    pub fn may_differ(&self, graph: &Graph, node: NodeId) -> bool {
        self.get(graph, node).is_some_and(|entry| entry.may_differ) || self.has_moved(graph, node)
    }

    fn has_moved(&self, graph: &Graph, node: NodeId) -> bool {
        self.get(graph, node).is_some_and(|it| !it.place.overlaps(&Place::of(graph, node)))
    }

    /// Whether an edit has pointed a known node elsewhere, and no command has confirmed that.
    fn was_sent_away(&self, graph: &Graph, node: NodeId) -> bool {
        self.has_moved(graph, node) && self.get(graph, node).is_some_and(|it| !it.may_differ)
    }

    /// Whether an export must not be made: it has been served, or an edit has sent a node that has
    /// had data to it.
    pub fn must_exist(&self, graph: &Graph, edge: Edge) -> bool {
        let was_sent = |user: &NodeId| graph.is_wanted(*user) && self.was_sent_away(graph, *user);
        self.get(graph, edge.node).is_some_and(|entry| {
            entry.exports.contains(graph.export_name(edge))
                || graph.users(edge).iter().any(was_sent)
        })
    }

    /// What a function is told at its start.
    pub fn remembered(&self, graph: &Graph, node: NodeId) -> Remembered {
        let Some(entry) = self.get(graph, node) else { return Remembered::default() };
        let exports = graph.exports(node).enumerate();
        let exports = exports.filter(|&(export, _)| self.must_exist(graph, Edge { node, export }));
        Remembered {
            identity: entry.identity.clone(),
            may_differ: self.may_differ(graph, node),
            exports: exports.map(|(_, name)| name.into()).collect(),
            notes: entry.notes.clone(),
            ..Remembered::default()
        }
    }

    pub fn amend(&mut self, amendment: Amendment, name: &str) {
        let Some(entry) = self.by_name(name) else { return };
        match amendment {
            // A disk keeps its serial and its UUID.
            Amendment::Forget if entry.kind != "disk" => drop(self.0.remove(name)),
            Amendment::Forget | Amendment::Adopt => {
                entry.may_differ = true;
                entry.block_size = None;
            }
        }
    }

    /// Precedes the start of new nodes. One that had left and is now somewhere else is a new node
    /// under an old name, and one with a new name in a known place is the node that was there.
    pub fn welcome(&mut self, graph: &Graph, nodes: &[NodeId]) {
        for &node in nodes {
            let name = &*graph.spec(node).name;
            let had_left = self.by_name(name).is_some_and(|it| std::mem::take(&mut it.has_left));
            if had_left && self.has_moved(graph, node) {
                self.0.remove(name);
            }
        }
        // Both are in the order of their names.
        let mut wanted = graph.names().peekable();
        let is_absent = |name: &Arc<str>, _: &mut Arc<Entry>| {
            while wanted.next_if(|it| *it < &**name).is_some() {}
            wanted.peek() != Some(&&**name)
        };
        let absent = self.0.extract_if(.., is_absent).collect();
        let rest = self.take_over(Self(absent), graph, nodes);
        self.0.extend(rest.0);
    }

    /// Gives each of `nodes` that has no entry the one of `other` that has its kind and its place.
    /// Returns the rest. A disk takes only one of its own name, which its identity follows from.
    pub fn take_over(&mut self, mut other: Self, graph: &Graph, nodes: &[NodeId]) -> Self {
        for &node in nodes {
            if other.0.is_empty() || self.get(graph, node).is_some() {
                continue;
            }
            let spec = graph.spec(node);
            let place = Place::of(graph, node);
            let fits = |name: &Arc<str>, entry: &mut Arc<Entry>| {
                entry.kind == spec.kind.name()
                    && (entry.kind != "disk" || **name == *spec.name)
                    && entry.place.overlaps(&place)
            };
            if let Some((_, mut entry)) = other.0.extract_if(.., fits).next() {
                Arc::make_mut(&mut entry).has_left = false;
                self.0.insert(spec.name.as_str().into(), entry);
            }
        }
        other
    }

    /// The name of each node, and of each volume as `POOL/NAME`.
    pub fn names(&self) -> Vec<String> {
        let volumes = self.0.iter().flat_map(|(name, entry)| {
            entry.exports.iter().map(move |export| format!("{name}/{export}"))
        });
        self.0.keys().map(|name| name.to_string()).chain(volumes).collect()
    }

    /// Notes which of these nodes and volumes the graph no longer has. A node is remembered in case
    /// it comes back, except for a pool's volumes and the nodes on them, as a command can now
    /// delete those.
    pub fn follow<'a>(&mut self, graph: &Graph, names: impl IntoIterator<Item = &'a String>) {
        for name in names {
            if let Some((pool, export)) = name.split_once('/') {
                let Some(node) = graph.find(pool) else { continue };
                let users = graph.find_export(node, export).map(|edge| graph.users(edge));
                if !users.is_some_and(|users| users.iter().any(|user| graph.is_wanted(*user))) {
                    self.by_name(pool).map(|entry| entry.exports.remove(export));
                }
            } else if graph.find(name).is_none()
                && let Some(entry) = self.by_name(name)
            {
                entry.has_left = true;
                if entry.place.is_in_a_pool() {
                    self.0.remove(&**name);
                }
            }
        }
    }

    /// Forgets what a copy of a stack must not share with the original.
    pub fn make_distinct(&mut self) {
        self.forget_notes();
        self.0.values_mut().for_each(|entry| Arc::make_mut(entry).uuid = None);
    }

    pub fn forget_notes(&mut self) {
        self.0.values_mut().for_each(|entry| Arc::make_mut(entry).notes = Value::Null);
    }

    /// For a file that is found to have lost writes while no pool runs that could hear of it. Leaves
    /// each pool above the note that it would have left itself (`notes.rs` in snap).
    pub fn suspect_logs_above(&mut self, graph: &Graph, child: NodeId) {
        for parent in graph.parents(child) {
            let spec = graph.spec(parent);
            // Its other legs have the writes.
            if spec.is_mirror() && spec.on.len() > 1 {
                continue;
            }
            if spec.is_pool() {
                let notes = &mut self.entry(graph, parent).notes;
                *notes = json!({"suspect_log": u64::MAX, "damaged": notes["damaged"]});
            }
            self.suspect_logs_above(graph, parent);
        }
    }

    /// What has to be at a file's path. `failure` says why the record cannot be written.
    pub fn expect_file(
        &self,
        graph: &Graph,
        node: NodeId,
        failure: Option<&str>,
    ) -> Option<ExpectedFile> {
        let Kind::File(file) = &graph.spec(node).kind else { return None };
        let owner = self.loses_its_store(graph, node);
        let mark = self.get(graph, node).and_then(|entry| entry.file.clone());
        let mirrors = graph.parents(node).map(|it| graph.spec(it)).filter(|it| it.is_mirror());
        let legs = mirrors.flat_map(|mirror| &mirror.on).filter(|leg| leg.node != node);
        let path = |leg: &Edge| match &graph.spec(leg.node).kind {
            Kind::File(file) => Some(file.path.clone()),
            _ => None,
        };
        Some(ExpectedFile {
            name: graph.spec(node).name.clone(),
            file: file.clone(),
            owner: owner.map(|owner| graph.spec(owner).name.clone()),
            record_failure: failure.map(String::from),
            mark: mark.filter(|_| owner.is_some() && !self.has_moved(graph, node)),
            may_differ: self.may_differ(graph, node),
            has_header: graph.has_header(node),
            other_legs: legs.map(path).collect(),
        })
    }

    /// The node, at or above a missing file, whose data would be replaced by blank space if that
    /// file were made. A new leg of a mirror that keeps another leg replaces nothing.
    fn loses_its_store(&self, graph: &Graph, file: NodeId) -> Option<NodeId> {
        let is_known = self.get(graph, file).is_some();
        let own = Place::of(graph, file);
        let keeps_a_leg = |node: NodeId| {
            graph.spec(node).is_mirror()
                && self.get(graph, node).is_some_and(|mirror| !mirror.place.rests_on(&own))
                && !self.has_moved(graph, node)
        };
        let mut is_a_new_leg = false;
        let mut seen = BTreeSet::new();
        let mut next = Vec::from_iter(graph.parents(file));
        while let Some(node) = next.pop() {
            if keeps_a_leg(node) {
                is_a_new_leg = true;
            } else if self.get(graph, node).is_some_and(|entry| entry.identity.is_some())
                || self.was_sent_away(graph, node)
            {
                return Some(if is_known { file } else { node });
            } else if seen.insert(node) {
                next.extend(graph.parents(node));
            }
        }
        (is_known && !is_a_new_leg).then_some(file)
    }

    /// The block size of a disk whose config gives none, and whose store needs `needed`.
    pub fn block_size(&self, graph: &Graph, disk: NodeId, needed: u32) -> anyhow::Result<u32> {
        let Some(seen) = self.get(graph, disk).and_then(|it| it.block_size) else {
            return Ok(needed);
        };
        ensure!(
            needed <= seen,
            "its clients have seen blocks of {seen} bytes, and what it sits on now needs {needed}; \
             undo that (often by `direct = false`), or accept the change with `block_size = {needed}`"
        );
        // It may be the same data in a new place, or other data that was written in smaller blocks.
        if needed < seen && self.has_moved(graph, disk) {
            bail!(
                "its clients have seen blocks of {seen} bytes, and what it now sits on has {needed}; \
                 say `block_size = {seen}` if that is the same data, or else `block_size = {needed}`"
            );
        }
        Ok(seen)
    }
}

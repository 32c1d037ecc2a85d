//! What a stack remembers from one start to the next, so that a disk stays the same disk.
//!
//! The record has an entry for each node that has opened. This module holds the entries and the
//! rules about them, and does no I/O: `file.rs` stores them, and `mark.rs` looks at a node's file.

pub mod file;
pub mod mark;
mod place;
pub mod serial;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vblk_config::{Config, Edge, Kind, Node};
use vblk_function::control::Remembered;

use mark::Mark;
use place::Place;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Record(BTreeMap<String, Entry>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exports: Vec<String>,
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

/// The nodes that sit directly on `node`.
pub fn parents(config: &Config, node: usize) -> impl Iterator<Item = usize> {
    (0..config.nodes.len()).filter(move |it| config.nodes[*it].on.iter().any(|on| on.node == node))
}

/// Whether all that sits on a node keeps a header at its start, which says what store it is.
pub fn has_header(config: &Config, node: usize) -> bool {
    parents(config, node).all(|parent| keeps_a_header(&config.nodes[parent].kind))
}

fn keeps_a_header(kind: &Kind) -> bool {
    kind.layer().is_some_and(|layer| layer.header != vblk_config::Header::None)
}

impl Record {
    pub fn get(&self, config: &Config, node: usize) -> Option<&Entry> {
        let node = &config.nodes[node];
        self.0.get(&node.name).filter(|entry| entry.kind == node.kind.name())
    }

    /// A node's entry, which is made if it has none.
    pub fn entry(&mut self, config: &Config, node: usize) -> &mut Entry {
        let name = config.nodes[node].name.clone();
        if self.get(config, node).is_none() {
            let kind = config.nodes[node].kind.name().into();
            let entry = Entry { kind, place: Place::of(config, node), ..Entry::default() };
            self.0.insert(name.clone(), entry);
        }
        self.0.entry(name).or_default()
    }

    /// The entry of a node that has just opened, which from now on expects what it found.
    pub fn opened(&mut self, config: &Config, node: usize) -> &mut Entry {
        let Node { name, kind, on, writes, .. } = &config.nodes[node];
        // A LUKS volume may be written as it is, by a restore of its ciphertext.
        let store = kind
            .layer()
            .is_some_and(|layer| layer.header == vblk_config::Header::Store)
            .then(|| format!("{} \"{name}\"", kind.name()));
        // The entry of a pool or a drive stands for many exports.
        let is_one_store = |it: &&Edge| {
            let kind = &config.nodes[it.node].kind;
            !kind.is_pool() && !matches!(kind, Kind::Nvme(_))
        };
        for edge in on.iter().filter(|_| *writes && keeps_a_header(kind)).filter(is_one_store) {
            self.entry(config, edge.node).holds.clone_from(&store);
        }
        let may_differ = self.may_differ(config, node);
        let entry = self.entry(config, node);
        entry.holds.take_if(|_| may_differ);
        entry.place = Place::of(config, node);
        entry.may_differ = false;
        entry
    }

    /// Follows the stop of a node that was open, and so had no other store to adopt. A disk has no
    /// store of its own, and for it the same flag says that it has been forgotten.
    pub fn end_adoption(&mut self, name: &str) {
        if let Some(entry) = self.0.get_mut(name).filter(|entry| entry.kind != "disk") {
            entry.may_differ = false;
        }
    }

    /// Refuses a node that would show the header of a mirror, a stripe or a pool as data, and let
    /// clients write into that store behind its back.
    pub fn check_no_header_is_exposed(&self, config: &Config, node: usize) -> anyhow::Result<()> {
        let Node { kind, on, writes, .. } = &config.nodes[node];
        for edge in on.iter().filter(|_| *writes && !keeps_a_header(kind)) {
            if let Some(store) = self.get(config, edge.node).and_then(|it| it.holds.as_ref()) {
                let child = &config.nodes[edge.node].name;
                bail!(
                    "{child} holds {store}, and not the bare data; keep that node in between (a \
                     mirror may have one leg), or `vblk forget {child}` lets it be overwritten"
                );
            }
        }
        Ok(())
    }

    /// Whether the user has pointed a known node at another store, by an edit or by a command.
    pub fn may_differ(&self, config: &Config, node: usize) -> bool {
        self.get(config, node).is_some_and(|entry| entry.may_differ) || self.has_moved(config, node)
    }

    pub fn has_moved(&self, config: &Config, node: usize) -> bool {
        self.get(config, node).is_some_and(|it| !it.place.overlaps(&Place::of(config, node)))
    }

    /// Whether an edit has pointed a known node elsewhere, and no command has confirmed that.
    fn was_sent_away(&self, config: &Config, node: usize) -> bool {
        self.has_moved(config, node) && self.get(config, node).is_some_and(|it| !it.may_differ)
    }

    /// What a function is told at its start.
    pub fn remembered(&self, config: &Config, node: usize) -> Remembered {
        let Some(entry) = self.get(config, node) else { return Remembered::default() };
        let may_differ = self.may_differ(config, node);
        let mut exports = entry.exports.clone();
        // A node that an edit has sent to a volume must not find a new, blank one there.
        for parent in parents(config, node).filter(|parent| self.was_sent_away(config, *parent)) {
            let edges = config.nodes[parent].on.iter().filter(|edge| edge.node == node);
            exports.extend(edges.map(|edge| config.nodes[node].exports[edge.export].clone()));
        }
        Remembered {
            situation: Default::default(),
            identity: entry.identity.clone(),
            may_differ,
            exports,
            notes: entry.notes.clone(),
        }
    }

    /// Lets the node of this name take another store that exists, at its next start.
    pub fn adopt(&mut self, name: &str) {
        if let Some(entry) = self.0.get_mut(name) {
            entry.may_differ = true;
            entry.block_size = None;
        }
    }

    /// Lets the node of this name be made anew. A disk keeps its serial and its UUID.
    pub fn forget(&mut self, name: &str) {
        match self.0.get_mut(name) {
            Some(entry) if entry.kind == "disk" => self.adopt(name),
            _ => drop(self.0.remove(name)),
        }
    }

    /// Precedes the start of a config's nodes. One that had left and is now somewhere else is a new
    /// node under an old name, and one with a new name in a known place is the node that was there.
    pub fn welcome(&mut self, config: &Config) {
        for (index, node) in config.nodes.iter().enumerate() {
            let had_left = self.0.get_mut(&node.name).is_some_and(|it| take(&mut it.has_left));
            if had_left && self.has_moved(config, index) {
                self.0.remove(&node.name);
            }
        }
        let names: BTreeSet<_> = config.nodes.iter().map(|node| &node.name).collect();
        let absent = self.0.extract_if(.., |name, _| !names.contains(name)).collect();
        let rest = self.take_over(Self(absent), config);
        self.0.extend(rest.0);
    }

    /// Gives each node that has no entry the one of `other` that has its kind and its place.
    /// Returns the rest. A disk takes only one of its own name, which its identity follows from.
    pub fn take_over(&mut self, mut other: Self, config: &Config) -> Self {
        for (index, node) in config.nodes.iter().enumerate() {
            if other.0.is_empty() || self.get(config, index).is_some() {
                continue;
            }
            let place = Place::of(config, index);
            let fits = |name: &String, entry: &mut Entry| {
                entry.kind == node.kind.name()
                    && entry.place.overlaps(&place)
                    && (entry.kind != "disk" || *name == node.name)
            };
            if let Some((_, entry)) = other.0.extract_if(.., fits).next() {
                self.0.insert(node.name.clone(), Entry { has_left: false, ..entry });
            }
        }
        other
    }

    /// Notes what a config no longer has. That is remembered in case it comes back, except for a
    /// pool's volumes and the nodes on them, as a command can now delete those.
    pub fn follow(&mut self, config: &Config) {
        let nodes: BTreeMap<_, _> = config.nodes.iter().map(|it| (&it.name, it)).collect();
        self.0.retain(|name, entry| {
            entry.has_left = !nodes.contains_key(name);
            if let Some(node) = nodes.get(name) {
                entry.exports.retain(|export| node.exports.contains(export));
            }
            !(entry.has_left && entry.place.is_in_a_pool())
        });
    }

    /// Forgets what a copy of a stack must not share with the original.
    fn make_distinct(&mut self) {
        self.forget_notes();
        self.0.values_mut().for_each(|entry| entry.uuid = None);
    }

    fn forget_notes(&mut self) {
        self.0.values_mut().for_each(|entry| entry.notes = Value::Null);
    }

    /// The node, at or above a missing file, whose data would be replaced by blank space if that
    /// file were made. A new leg of a mirror that keeps another leg replaces nothing.
    pub fn loses_its_store(&self, config: &Config, file: usize) -> Option<usize> {
        let is_known = self.get(config, file).is_some();
        let own = Place::of(config, file);
        let keeps_a_leg = |node: usize| {
            config.nodes[node].kind.has_copies()
                && self.get(config, node).is_some_and(|mirror| !mirror.place.rests_on(&own))
                && !self.has_moved(config, node)
        };
        let mut is_a_new_leg = false;
        let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(parents(config, file)));
        while let Some(node) = next.pop() {
            if keeps_a_leg(node) {
                is_a_new_leg = true;
            } else if self.get(config, node).is_some_and(|entry| entry.identity.is_some())
                || self.was_sent_away(config, node)
            {
                return Some(if is_known { file } else { node });
            } else if seen.insert(node) {
                next.extend(parents(config, node));
            }
        }
        (is_known && !is_a_new_leg).then_some(file)
    }

    /// The block size of a disk whose config gives none, and whose store needs `needed`.
    pub fn block_size(&self, config: &Config, disk: usize, needed: u32) -> anyhow::Result<u32> {
        let Some(seen) = self.get(config, disk).and_then(|it| it.block_size) else {
            return Ok(needed);
        };
        ensure!(
            needed <= seen,
            "its clients have seen blocks of {seen} bytes, and what it sits on now needs {needed}; \
             undo that (often by `direct = false`), or accept the change with `block_size = {needed}`"
        );
        // It may be the same data in a new place, or other data that was written in smaller blocks.
        if needed < seen && self.has_moved(config, disk) {
            bail!(
                "its clients have seen blocks of {seen} bytes, and what it now sits on has {needed}; \
                 say `block_size = {seen}` if that is the same data, or else `block_size = {needed}`"
            );
        }
        Ok(seen)
    }
}

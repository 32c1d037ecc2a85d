//! The graph that the stack is meant to be: its nodes, and what each sits on.
//!
//! A node keeps its id and its exports keep their numbers for as long as they exist, because
//! requests in flight go by those. A node that a change takes away stays here, as *leaving*, until
//! the router has forgotten it.

pub mod layout;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vblk_config::{Children, Disk, Header, Kind, Layer};

/// A node's number, here and in the router. It is used again once the node is gone.
pub type NodeId = usize;

/// One export of one node, as a parent uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    pub node: NodeId,
    pub export: usize,
}

/// A classifier's file, as it was when its config was loaded.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ClassifierObject {
    pub file: String,
    pub bytes: Arc<[u8]>,
}

/// What the config says of one node. `On` names a child: by [`Edge`] in the graph, and by name in
/// an edit. A pool's volumes are kept apart, so that each can change by itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec<On = Edge> {
    pub name: String,
    pub kind: Kind,
    pub on: Vec<On>,
    /// Whether it may write to its children (a file: to its path).
    pub writes: bool,
    /// For a disk that has a classifier: its program, or why that is refused.
    pub classifier: Option<Result<ClassifierObject, String>>,
}

impl<On> Spec<On> {
    /// The same node, with its children named in another way.
    pub fn with_children<T>(&self, on: Vec<T>) -> Spec<T> {
        let Self { name, kind, writes, classifier, .. } = self;
        Spec {
            name: name.clone(),
            kind: kind.clone(),
            on,
            writes: *writes,
            classifier: classifier.clone(),
        }
    }

    /// As in `crypt "secret"`.
    pub fn title(&self) -> String {
        format!("{} \"{}\"", self.kind.name(), self.name)
    }

    pub fn layer(&self) -> Option<&Layer> {
        self.kind.layer()
    }

    pub fn disk(&self) -> Option<&Disk> {
        if let Kind::Disk(disk) = &self.kind { Some(disk) } else { None }
    }

    pub fn header(&self) -> Header {
        self.layer().map_or(Header::None, |layer| layer.header)
    }

    /// Whether each of its children has all of its data.
    pub fn is_mirror(&self) -> bool {
        self.layer().is_some_and(|layer| layer.children == Children::Copies)
    }

    /// Whether each of its children has a part of its data.
    pub fn is_striped(&self) -> bool {
        self.layer().is_some_and(|layer| layer.children == Children::Parts)
    }

    pub fn is_pool(&self) -> bool {
        self.layer().is_some_and(|layer| layer.volumes.is_some())
    }

    /// Pools and drives have exports with names. Any other node but a disk has one, without.
    pub fn has_named_exports(&self) -> bool {
        self.is_pool() || matches!(self.kind, Kind::Nvme(_))
    }

    /// Whether it is of no use once this many of its children have failed.
    pub fn fails_without(&self, children: usize) -> bool {
        children > 0 && (children == self.on.len() || self.is_striped())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Wanted,
    /// It has to be gone before another node may write where it did.
    Leaving,
    /// It leaves, but a mirror that stays uses it until that has opened without it.
    Lingering,
}

#[derive(Clone, Debug, Default)]
struct Export {
    /// Among named exports, an empty name marks a number that is free.
    name: Arc<str>,
    /// Also those that are leaving.
    users: Vec<NodeId>,
}

#[derive(Clone, Debug)]
struct Vertex {
    spec: Arc<Spec>,
    presence: Presence,
    exports: Vec<Export>,
    numbers: BTreeMap<Arc<str>, usize>,
    free_numbers: BTreeSet<usize>,
    volumes: BTreeMap<String, u64>,
}

/// Copies share their nodes, so a change can be tried on one.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// The config's file.
    pub path: PathBuf,
    vertices: Vec<Option<Arc<Vertex>>>,
    free_ids: BTreeSet<NodeId>,
    /// The nodes that are wanted, by name.
    names: BTreeMap<Arc<str>, NodeId>,
    /// The same nodes, children first.
    order: Vec<NodeId>,
}

impl Graph {
    pub fn empty(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    fn vertex(&self, node: NodeId) -> &Vertex {
        self.vertices[node].as_ref().expect("a node that exists")
    }

    fn vertex_mut(&mut self, node: NodeId) -> &mut Vertex {
        Arc::make_mut(self.vertices[node].as_mut().expect("a node that exists"))
    }

    /// All ids are below this.
    pub fn id_limit(&self) -> usize {
        self.vertices.len()
    }

    pub fn exists(&self, node: NodeId) -> bool {
        self.vertices.get(node).is_some_and(Option::is_some)
    }

    /// Every node, also those that are leaving.
    pub fn all(&self) -> impl Iterator<Item = NodeId> {
        (0..self.id_limit()).filter(|node| self.exists(*node))
    }

    /// The nodes that are wanted, children first.
    pub fn wanted(&self) -> &[NodeId] {
        &self.order
    }

    /// The names of the wanted nodes, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.keys().map(|name| &**name)
    }

    pub fn find(&self, name: &str) -> Option<NodeId> {
        self.names.get(name).copied()
    }

    pub fn spec(&self, node: NodeId) -> &Arc<Spec> {
        &self.vertex(node).spec
    }

    pub fn presence(&self, node: NodeId) -> Presence {
        self.vertex(node).presence
    }

    pub fn is_wanted(&self, node: NodeId) -> bool {
        self.exists(node) && self.presence(node) == Presence::Wanted
    }

    pub fn volumes(&self, pool: NodeId) -> &BTreeMap<String, u64> {
        &self.vertex(pool).volumes
    }

    /// The names of a node's exports, by their numbers.
    pub fn exports(&self, node: NodeId) -> impl ExactSizeIterator<Item = &str> {
        self.vertex(node).exports.iter().map(|export| &*export.name)
    }

    pub fn find_export(&self, node: NodeId, name: &str) -> Option<Edge> {
        Some(Edge { node, export: *self.vertex(node).numbers.get(name)? })
    }

    pub fn export_name(&self, edge: Edge) -> &str {
        &self.vertex(edge.node).exports[edge.export].name
    }

    /// An edge as `on` spells it: `safe`, `pool/web` or `pool/web@monday`.
    pub fn edge_name(&self, edge: Edge) -> String {
        match (&self.spec(edge.node).name, self.export_name(edge)) {
            (node, "") => node.clone(),
            (node, export) => format!("{node}/{export}"),
        }
    }

    /// The nodes that sit on an export, also those that are leaving.
    pub fn users(&self, edge: Edge) -> &[NodeId] {
        &self.vertex(edge.node).exports[edge.export].users
    }

    /// The nodes that sit on any export of a node, also those that are leaving.
    pub fn all_users(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.vertex(node).exports.iter().flat_map(|export| export.users.iter().copied())
    }

    /// The wanted nodes that sit directly on a node.
    pub fn parents(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.all_users(node).filter(|user| self.is_wanted(*user))
    }

    /// These nodes, and every wanted node that sits on them, however indirectly.
    pub fn above(&self, nodes: impl IntoIterator<Item = NodeId>) -> BTreeSet<NodeId> {
        reach(nodes, |node| self.parents(node))
    }

    /// These nodes, and all that they sit on, however indirectly.
    pub fn below(&self, nodes: impl IntoIterator<Item = NodeId>) -> BTreeSet<NodeId> {
        reach(nodes, |node| self.spec(node).on.iter().map(|edge| edge.node))
    }

    /// A node and all that it sits on, children first.
    pub fn children_first(&self, node: NodeId) -> Vec<NodeId> {
        let mut order = Vec::new();
        self.place(node, &mut vec![false; self.id_limit()], &mut order);
        order
    }

    /// Whether all that sits on a node keeps a header at its start, which says what store it is.
    pub fn has_header(&self, node: NodeId) -> bool {
        self.parents(node).all(|parent| self.spec(parent).header() != Header::None)
    }

    pub fn is_written(&self, edge: Edge) -> bool {
        self.users(edge).iter().any(|user| self.spec(*user).writes)
    }

    /// The export with this name, which is added if it is new.
    pub fn export(&mut self, node: NodeId, name: &str) -> Edge {
        if let Some(edge) = self.find_export(node, name) {
            return edge;
        }
        let vertex = self.vertex_mut(node);
        let export = vertex.free_numbers.pop_first().unwrap_or(vertex.exports.len());
        vertex.exports.resize_with(vertex.exports.len().max(export + 1), Export::default);
        vertex.exports[export].name = name.into();
        vertex.numbers.insert(vertex.exports[export].name.clone(), export);
        Edge { node, export }
    }

    /// Frees the number of a named export that has no user. Returns whether it did.
    pub fn withdraw(&mut self, edge: Edge) -> bool {
        if self.export_name(edge).is_empty() || !self.users(edge).is_empty() {
            return false;
        }
        let vertex = self.vertex_mut(edge.node);
        vertex.numbers.remove(&std::mem::take(&mut vertex.exports[edge.export].name));
        vertex.free_numbers.insert(edge.export)
    }

    /// Adds a node whose children are there. [`Self::reorder`] must follow.
    pub fn add(&mut self, spec: Spec) -> NodeId {
        let node = self.free_ids.pop_first().unwrap_or(self.vertices.len());
        self.vertices.resize(self.vertices.len().max(node + 1), None);
        let has_one_export = !spec.has_named_exports() && spec.disk().is_none();
        self.vertices[node] = Some(Arc::new(Vertex {
            spec: spec.with_children(Vec::new()).into(),
            presence: Presence::Wanted,
            exports: Vec::new(),
            numbers: BTreeMap::new(),
            free_numbers: BTreeSet::new(),
            volumes: BTreeMap::new(),
        }));
        if has_one_export {
            self.export(node, "");
        }
        self.set(node, spec);
        node
    }

    /// Gives a node another spec, and makes it wanted. [`Self::reorder`] must follow.
    pub fn set(&mut self, node: NodeId, spec: Spec) {
        self.unlink(node);
        for edge in &spec.on {
            self.vertex_mut(edge.node).exports[edge.export].users.push(node);
        }
        self.names.insert(spec.name.as_str().into(), node);
        let vertex = self.vertex_mut(node);
        vertex.spec = spec.into();
        vertex.presence = Presence::Wanted;
    }

    pub fn volumes_mut(&mut self, pool: NodeId) -> &mut BTreeMap<String, u64> {
        &mut self.vertex_mut(pool).volumes
    }

    /// Makes a node leave, and frees its name. [`Self::reorder`] must follow.
    pub fn dismiss(&mut self, node: NodeId, presence: Presence) {
        let name = self.spec(node).name.clone();
        if self.find(&name) == Some(node) {
            self.names.remove(&*name);
        }
        self.vertex_mut(node).presence = presence;
    }

    /// Frees the id of a node that has left, and that nothing sits on.
    pub fn remove(&mut self, node: NodeId) {
        self.unlink(node);
        self.vertices[node] = None;
        self.free_ids.insert(node);
    }

    fn unlink(&mut self, node: NodeId) {
        for edge in self.spec(node).on.clone() {
            self.vertex_mut(edge.node).exports[edge.export].users.retain(|user| *user != node);
        }
    }

    /// Puts the wanted nodes in the order of `names`, and the others after those, as far as that
    /// leaves children first.
    pub fn reorder<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        // Most of them follow one another as before, which spares a search for each.
        let mut as_before = self.order.iter().copied().filter(|it| self.is_wanted(*it)).peekable();
        let named = names.filter_map(|name| {
            as_before.next_if(|it| self.spec(*it).name == name).or_else(|| self.find(name))
        });
        let mut is_placed = vec![false; self.id_limit()];
        let mut order = Vec::with_capacity(self.names.len());
        for node in named.chain(self.order.iter().copied()).chain(self.names.values().copied()) {
            self.place(node, &mut is_placed, &mut order);
        }
        self.order = order;
    }

    fn place(&self, node: NodeId, is_placed: &mut [bool], order: &mut Vec<NodeId>) {
        if self.is_wanted(node) && !std::mem::replace(&mut is_placed[node], true) {
            self.spec(node).on.iter().for_each(|edge| self.place(edge.node, is_placed, order));
            order.push(node);
        }
    }
}

/// The nodes of `from`, and all that `next` leads to from there.
fn reach<I: Iterator<Item = NodeId>>(
    from: impl IntoIterator<Item = NodeId>,
    next: impl Fn(NodeId) -> I,
) -> BTreeSet<NodeId> {
    let mut found = BTreeSet::new();
    let mut unvisited = Vec::from_iter(from);
    while let Some(node) = unvisited.pop() {
        if found.insert(node) {
            unvisited.extend(next(node));
        }
    }
    found
}

//! What a change does to the graph, by name. It has only what differs, so two changes to unrelated
//! nodes do not undo each other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use vblk_config::{Config, Kind, Node};

use crate::graph::{ClassifierObject, Graph, NodeId, Spec};

/// A child and its export, by name.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub node: String,
    pub export: String,
}

#[derive(Clone, Debug, Default)]
pub struct Edits {
    /// The nodes that are new or different. `None` takes one away.
    pub nodes: BTreeMap<String, Option<Spec<Link>>>,
    /// The sizes of volumes, by pool and name. `None` takes one out of the config, not the pool.
    pub volumes: BTreeMap<(String, String), Option<u64>>,
    /// The names of all nodes, in the order that `status` is to show them in.
    pub order: Vec<String>,
}

/// The names of a node's children and their exports.
fn links<'a>(config: &'a Config, node: &'a Node) -> impl Iterator<Item = (&'a str, &'a str)> {
    node.on.iter().map(|edge| {
        let child = &config.nodes[edge.node];
        (&*child.name, &*child.exports[edge.export])
    })
}

fn spec_of(config: &Config, node: &Node) -> Spec<Link> {
    let mut kind = node.kind.clone();
    if let Kind::Layer(layer) = &mut kind {
        layer.volumes.iter_mut().for_each(BTreeMap::clear);
    }
    let link = |(node, export): (&str, &str)| Link { node: node.into(), export: export.into() };
    let (name, on) = (node.name.clone(), links(config, node).map(link).collect());
    Spec { name, kind, on, writes: node.writes, classifier: None }
}

fn is_same(before: &Config, old: &Node, after: &Config, new: &Node) -> bool {
    match old.kind.is_pool() {
        true => spec_of(before, old) == spec_of(after, new),
        false => {
            (&old.kind, old.writes) == (&new.kind, new.writes)
                && links(before, old).eq(links(after, new))
        }
    }
}

impl Edits {
    /// What takes `before`, or nothing, to `after`. `read` gets the classifier of each disk that is
    /// edited, and with `rereads` that of every disk.
    pub fn between(
        before: Option<&Config>,
        after: &Config,
        rereads: bool,
        mut read: impl FnMut(&Path) -> Result<ClassifierObject, String>,
    ) -> Self {
        let old_nodes = before.iter().flat_map(|config| &config.nodes);
        let mut old_nodes: HashMap<_, _> = old_nodes.map(|node| (&*node.name, node)).collect();
        let order = after.nodes.iter().map(|node| node.name.clone()).collect();
        let mut edits = Self { order, ..Self::default() };
        for new in &after.nodes {
            let old = old_nodes.remove(&*new.name);
            let classifier =
                if let Kind::Disk(disk) = &new.kind { disk.classifier.as_ref() } else { None };
            let is_as_before =
                before.zip(old).is_some_and(|(before, old)| is_same(before, old, after, new));
            if !is_as_before || (rereads && classifier.is_some()) {
                let classifier = classifier.map(|path| read(path));
                edits
                    .nodes
                    .insert(new.name.clone(), Some(Spec { classifier, ..spec_of(after, new) }));
            }
            edits.add_volumes(
                &new.name,
                old.and_then(|old| old.kind.volumes()),
                new.kind.volumes(),
            );
        }
        edits.nodes.extend(old_nodes.into_keys().map(|name| (name.into(), None)));
        edits
    }

    fn add_volumes(
        &mut self,
        pool: &str,
        old: Option<&BTreeMap<String, u64>>,
        new: Option<&BTreeMap<String, u64>>,
    ) {
        let [old, new] = [old, new].map(|all| BTreeSet::from_iter(all.into_iter().flatten()));
        let gone = old.difference(&new).map(|(name, _)| (*name, None));
        for (name, size) in
            gone.chain(new.difference(&old).map(|(name, size)| (*name, Some(**size))))
        {
            self.volumes.insert((pool.into(), name.clone()), size);
        }
    }

    /// The edits that take these back, once they have been made to `graph`.
    pub fn inverse(&self, graph: &Graph) -> Self {
        let old_spec =
            |name: &String| (name.clone(), graph.find(name).map(|it| by_name(graph, it)));
        let old_size = |key @ (pool, volume): &(String, String)| {
            (key.clone(), graph.find(pool).and_then(|it| graph.volumes(it).get(volume).copied()))
        };
        let mut volumes: BTreeMap<_, _> = self.volumes.keys().map(old_size).collect();
        for pool in self.nodes.keys() {
            let all = graph.find(pool).into_iter().flat_map(|pool| graph.volumes(pool));
            volumes.extend(all.map(|(name, size)| ((pool.clone(), name.clone()), Some(*size))));
        }
        let order = graph.wanted().iter().map(|node| graph.spec(*node).name.clone()).collect();
        Self { nodes: self.nodes.keys().map(old_spec).collect(), volumes, order }
    }

    /// Each volume as `POOL/NAME`.
    pub fn volume_names(&self) -> BTreeSet<String> {
        self.volumes.keys().map(|(pool, volume)| format!("{pool}/{volume}")).collect()
    }
}

/// A node's spec, with its children by name.
pub fn by_name(graph: &Graph, node: NodeId) -> Spec<Link> {
    let spec = graph.spec(node);
    let link = |edge: &crate::graph::Edge| Link {
        node: graph.spec(edge.node).name.clone(),
        export: graph.export_name(*edge).into(),
    };
    spec.with_children(spec.on.iter().map(link).collect())
}

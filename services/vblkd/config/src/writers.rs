//! Works out which nodes write, and lets each byte have one writer at most. A namespace
//! counts as all of its partitions too.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::error::{Fault, Span};
use crate::graph::{Config, Edge, Kind, Node};
use crate::kinds::Draft;

/// Sets [`Node::writes`]. Children come first in `nodes`, and `drafts` is in the same order.
pub(crate) fn mark(nodes: &mut [Node], drafts: &[Draft]) {
    // Upwards: what can be written at all.
    for i in 0..nodes.len() {
        let writable = |&Edge { node, export }: &Edge| {
            nodes[node].writes && !nodes[node].exports[export].contains('@')
        };
        nodes[i].writes = !drafts[i].read_only && nodes[i].on.iter().all(writable);
    }
    // Downwards: these kinds are readers too below readers only. Others have metadata to
    // keep whoever is above them, and a crypt with no parent may have its header to make.
    let mut parent_writes = vec![None; nodes.len()];
    for (i, node) in nodes.iter_mut().enumerate().rev() {
        if node.kind.layer().is_some_and(|layer| layer.follows_readers)
            && parent_writes[i] == Some(false)
        {
            node.writes = false;
        }
        for edge in &node.on {
            *parent_writes[edge.node].get_or_insert(false) |= node.writes;
        }
    }
}

/// One entry of one node's `on`.
#[derive(Clone, Copy)]
struct Use<'a> {
    user: usize,
    edge: Edge,
    span: &'a Span,
}

impl Use<'_> {
    fn range(self, config: &Config) -> Range<u64> {
        config.nodes[self.user].kind.part().unwrap_or_default().range()
    }

    /// What two uses of one node have in common.
    fn overlap(self, other: Self, config: &Config) -> Option<Edge> {
        if self.edge == other.edge {
            let [a, b] = [self, other].map(|it| it.range(config));
            return (a.start < b.end && b.start < a.end).then_some(self.edge);
        }
        let child = &config.nodes[self.edge.node];
        let is_inside = |(inner, outer): &(Edge, Edge)| {
            let [inner, outer] = [inner, outer].map(|it| &*child.exports[it.export]);
            matches!(child.kind, Kind::Nvme(_)) && inner.split('p').next() == Some(outer)
        };
        [(self.edge, other.edge), (other.edge, self.edge)]
            .into_iter()
            .find(is_inside)
            .map(|it| it.0)
    }

    /// A classifier may go past a user's function that it works with, to what that sits on.
    fn bypasses(self, other: Self, config: &Config) -> bool {
        let (this, function) = (&config.nodes[self.user], &config.nodes[other.user]);
        matches!((&this.kind, &function.kind), (Kind::Disk(_), Kind::Function(_)))
            && this.on.iter().any(|edge| edge.node == other.user)
    }
}

pub(crate) fn check(config: &Config, drafts: &[Draft]) -> Result<(), Fault> {
    let uses = |user: usize| {
        let on = config.nodes[user].on.iter().zip(&drafts[user].on);
        on.map(move |(&edge, (_, span))| Use { user, edge, span })
    };
    let name = |node: usize| &config.nodes[node].name;
    let clash = |this: Use, others: &[Use]| {
        let mut others = others.iter().filter(|other| !this.bypasses(**other, config));
        others.find_map(|other| {
            let shared = config.edge_name(this.overlap(*other, config)?);
            let note = format!("`{}` writes to it here", name(other.user));
            Some((name(other.user), shared, other.span.clone(), note))
        })
    };
    let all = || 0..config.nodes.len();
    let mut writers: HashMap<usize, Vec<Use>> = HashMap::new();
    for this in all().filter(|node| config.nodes[*node].writes).flat_map(uses) {
        let others = writers.entry(this.edge.node).or_default();
        if let Some((first, shared, span, note)) = clash(this, others) {
            let message = format!("`{first}` and `{}` both write to `{shared}`", name(this.user));
            return Err(Fault::new(this.span, message).also(&span, note).help(
                "give each a node, volume or slice of its own, or set read_only = true on a disk",
            ));
        }
        others.push(this);
    }
    // A cache that is not on the writer's way would serve what has been overwritten.
    let is_cache =
        |node: &usize| config.nodes[*node].kind.layer().is_some_and(|it| it.keeps_copies);
    for cache in all().filter(is_cache) {
        let mut readers = BTreeSet::from([cache]);
        while let Some(reader) = readers.pop_last() {
            for this in uses(reader).filter(|_| !config.nodes[reader].writes) {
                readers.insert(this.edge.node);
                let others = writers.get(&this.edge.node).map_or(&[][..], Vec::as_slice);
                if let Some((writer, shared, span, note)) = clash(this, others) {
                    let message = format!(
                        "the cache `{}` would not see what `{writer}` writes to `{shared}`",
                        name(cache)
                    );
                    return Err(Fault::new(&drafts[cache].on[0].1, message)
                        .also(&span, note)
                        .help("put the writer on the cache too, or remove the cache"));
                }
            }
        }
    }
    Ok(())
}

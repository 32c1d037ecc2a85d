//! Works out which nodes write, and lets each byte have one writer at most. A namespace
//! counts as all of its partitions too.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::config::Config;
use crate::error::{Error, Fault};
use crate::graph::{Edge, Kind, Node};
use crate::source::Declaration;

/// Sets [`Node::writes`]. Children come first in `nodes`, and `declared` is in the same order.
pub(crate) fn mark(nodes: &mut [Node], declared: &[&Declaration]) {
    // Upwards: what can be written at all.
    for i in 0..nodes.len() {
        let writable = |&Edge { node, export }: &Edge| {
            nodes[node].writes && !nodes[node].exports[export].contains('@')
        };
        nodes[i].writes = !declared[i].read_only && nodes[i].on.iter().all(writable);
    }
    // Downwards: some kinds are readers too below readers only. Others have metadata to
    // keep whoever is above them, and a crypt with no parent may have its header to make.
    let mut parent_writes = vec![None; nodes.len()];
    for (i, node) in nodes.iter_mut().enumerate().rev() {
        if node.kind.layer().is_some_and(|it| it.follows_readers) && parent_writes[i] == Some(false)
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
struct Use {
    user: usize,
    /// Its position in `on`.
    entry: usize,
    edge: Edge,
}

impl Use {
    fn all_of(config: &Config, user: usize) -> impl Iterator<Item = Self> {
        let edges = config.nodes[user].on.iter().enumerate();
        edges.map(move |(entry, &edge)| Self { user, entry, edge })
    }

    fn range(self, config: &Config) -> Range<u64> {
        config.nodes[self.user].kind.part().unwrap_or_default().range()
    }

    /// A classifier may go past a user's function that it works with, to what that sits on.
    fn bypasses(self, other: Self, config: &Config) -> bool {
        let (this, function) = (&config.nodes[self.user], &config.nodes[other.user]);
        matches!((&this.kind, &function.kind), (Kind::Disk(_), Kind::Function(_)))
            && this.on.iter().any(|edge| edge.node == other.user)
    }
}

/// The uses that write. Those of one export do not overlap, except that a disk may share the whole
/// of it with a function that it bypasses.
struct Writers<'a> {
    config: &'a Config,
    /// By the child, its export, the start of the range, and the writer.
    uses: BTreeMap<(usize, usize, u64, usize), Use>,
}

impl Writers<'_> {
    fn add(&mut self, this: Use) {
        let start = this.range(self.config).start;
        self.uses.insert((this.edge.node, this.edge.export, start, this.user), this);
    }

    /// The writers of an export that overlap `range`, from the last to the first.
    fn within(&self, Edge { node, export }: Edge, range: Range<u64>) -> impl Iterator<Item = Use> {
        let earlier = self.uses.range((node, export, 0, 0)..(node, export, range.end, 0));
        let earlier = earlier.rev().map(|(_, other)| *other);
        earlier.take_while(move |other| other.range(self.config).end > range.start)
    }

    /// A writer that has bytes in common with `this`, and the export that those are in.
    fn clash(&self, this: Use) -> Option<(Use, Edge)> {
        let counts = |other: &Use| !this.bypasses(*other, self.config);
        if let Some(other) = self.within(this.edge, this.range(self.config)).find(counts) {
            return Some((other, this.edge));
        }
        nested(self.config, this.edge).into_iter().find_map(|(related, partition)| {
            Some((self.within(related, 0..u64::MAX).find(counts)?, partition))
        })
    }
}

/// The partitions of a drive's namespace, or the namespace of its partition. With each comes the
/// one of the two that is the partition.
fn nested(config: &Config, edge: Edge) -> Vec<(Edge, Edge)> {
    let Node { kind: Kind::Nvme(_), exports, .. } = &config.nodes[edge.node] else {
        return Vec::new();
    };
    let sibling = |export| Edge { node: edge.node, export };
    if let Some((namespace, _)) = exports[edge.export].split_once('p') {
        let found = exports.binary_search_by(|name| name.as_str().cmp(namespace));
        return found.into_iter().map(|export| (sibling(export), edge)).collect();
    }
    let prefix = format!("{}p", exports[edge.export]);
    let partitions = (exports.partition_point(|name| *name < prefix)..exports.len())
        .take_while(|&export| exports[export].starts_with(&prefix));
    partitions.map(|export| (sibling(export), sibling(export))).collect()
}

pub(crate) fn check(config: &Config, declared: &[&Declaration]) -> Result<(), Error> {
    let name = |node: usize| &config.nodes[node].name;
    // A fault in an entry of a node's `on`, which shows the writer too.
    let refuse = |(node, entry): (usize, usize), message: String, writer: Use, help: &str| {
        let other = declared[writer.user];
        let note = format!("`{}` writes to it here", other.name);
        let fault = Fault::new(&declared[node].on[entry].1, message);
        declared[node].refuse(fault.also(&other.file, &other.on[writer.entry].1, note).help(help))
    };
    let all = || 0..config.nodes.len();
    let mut writers = Writers { config, uses: BTreeMap::new() };
    for this in all().filter(|it| config.nodes[*it].writes).flat_map(|it| Use::all_of(config, it)) {
        if let Some((first, shared)) = writers.clash(this) {
            let message = format!(
                "`{}` and `{}` both write to `{}`",
                name(first.user),
                name(this.user),
                config.edge_name(shared)
            );
            let help =
                "give each a node, volume or slice of its own, or set read_only = true on a disk";
            return Err(refuse((this.user, this.entry), message, first, help));
        }
        writers.add(this);
    }
    // A cache that is not on the writer's way would serve what has been overwritten.
    let mut is_checked = vec![false; config.nodes.len()];
    for cache in all().filter(|it| config.nodes[*it].kind.layer().is_some_and(|it| it.keeps_copies))
    {
        let mut readers = BTreeSet::from([cache]);
        while let Some(reader) = readers.pop_last() {
            if config.nodes[reader].writes || std::mem::replace(&mut is_checked[reader], true) {
                continue;
            }
            for this in Use::all_of(config, reader) {
                readers.insert(this.edge.node);
                if let Some((writer, shared)) = writers.clash(this) {
                    let message = format!(
                        "the cache `{}` would not see what `{}` writes to `{}`",
                        name(cache),
                        name(writer.user),
                        config.edge_name(shared)
                    );
                    let help = "put the writer on the cache too, or remove the cache";
                    return Err(refuse((cache, 0), message, writer, help));
                }
            }
        }
    }
    Ok(())
}

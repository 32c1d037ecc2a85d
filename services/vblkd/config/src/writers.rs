//! Works out which nodes write, and lets each export have one writer at most. A namespace
//! counts as all of its partitions too.

use std::collections::HashMap;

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
    // Downwards: a crypt below readers only is a reader too. Mirrors and pools have metadata to
    // keep whoever is above them, and a crypt with no parent may have its header to make.
    let mut parent_writes = vec![None; nodes.len()];
    for (i, node) in nodes.iter_mut().enumerate().rev() {
        if matches!(node.kind, Kind::Crypt(_)) && parent_writes[i] == Some(false) {
            node.writes = false;
        }
        for edge in &node.on {
            *parent_writes[edge.node].get_or_insert(false) |= node.writes;
        }
    }
}

pub(crate) fn check(config: &Config, drafts: &[Draft]) -> Result<(), Fault> {
    let mut writers: HashMap<usize, Vec<(Edge, &String, &Span)>> = HashMap::new();
    for (node, draft) in config.nodes.iter().zip(drafts).filter(|(node, _)| node.writes) {
        for (&edge, (_, span)) in node.on.iter().zip(&draft.on) {
            let (child, others) = (&config.nodes[edge.node], writers.entry(edge.node).or_default());
            let contains = |outer: Edge, inner: Edge| {
                let [outer, inner] = [outer, inner].map(|it| &*child.exports[it.export]);
                let is_drive = matches!(child.kind, Kind::Nvme(_));
                outer == inner || (is_drive && inner.split('p').next() == Some(outer))
            };
            let clash =
                others.iter().find(|it| contains(it.0, edge) || contains(edge, it.0)).copied();
            others.push((edge, &node.name, span));
            if let Some((other, first, first_span)) = clash {
                let export = config.edge_name(if contains(other, edge) { edge } else { other });
                return Err(Fault::new(
                    span,
                    format!("`{first}` and `{}` both write to `{export}`", node.name),
                )
                .also(first_span, format!("`{first}` writes to it here"))
                .help("give each a node or volume of its own, or set read_only = true on a disk"));
            }
        }
    }
    Ok(())
}

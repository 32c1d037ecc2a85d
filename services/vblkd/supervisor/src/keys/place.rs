//! Works out from a config where in a pool's volumes the crypt nodes have their LUKS headers.

use serde_json::{Value, json};
use vblk_config::{Config, Header, Kind, Layer};
use vblk_supervisor_core::Graph;

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub pool: String,
    /// As `VOLUME` or `VOLUME@NAME`.
    pub name: String,
    pub offset: u64,
}

impl Place {
    pub fn volume(&self) -> &str {
        self.name.split('@').next().unwrap_or_default()
    }

    pub fn is_a_snapshot(&self) -> bool {
        self.name.contains('@')
    }

    /// As the pool's commands take it.
    pub fn params(&self) -> Value {
        json!({"name": self.name, "offset": self.offset})
    }
}

/// A config, or the running graph, which also has the nodes that a change is just adding.
pub trait Nodes {
    fn kind(&self, node: usize) -> &Kind;
    /// Each with its name and the name of its export.
    fn children(&self, node: usize) -> impl Iterator<Item = (usize, &str, &str)>;
}

impl Nodes for Config {
    fn kind(&self, node: usize) -> &Kind {
        &self.nodes[node].kind
    }

    fn children(&self, node: usize) -> impl Iterator<Item = (usize, &str, &str)> {
        self.nodes[node].on.iter().map(|edge| {
            let child = &self.nodes[edge.node];
            (edge.node, &*child.name, &*child.exports[edge.export])
        })
    }
}

impl Nodes for Graph {
    fn kind(&self, node: usize) -> &Kind {
        &self.spec(node).kind
    }

    fn children(&self, node: usize) -> impl Iterator<Item = (usize, &str, &str)> {
        let on = self.spec(node).on.iter();
        on.map(|edge| (edge.node, &*self.spec(edge.node).name, self.export_name(*edge)))
    }
}

/// Where a node has its LUKS header: in one place, or one for each leg of a mirror. There is none
/// if a layer in between scatters or changes its bytes.
pub fn places(nodes: &impl Nodes, node: usize) -> Vec<Place> {
    let is_luks = nodes.kind(node).layer().is_some_and(|it| it.header == Header::Key);
    let mut next = if is_luks { vec![(node, 0u64)] } else { Vec::new() };
    let mut found = Vec::new();
    while let Some((node, offset)) = next.pop() {
        for (child, name, export) in nodes.children(node) {
            match nodes.kind(child) {
                kind if kind.is_pool() => {
                    found.push(Place { pool: name.into(), name: export.into(), offset })
                }
                Kind::Layer(Layer { window: Some(window), .. }) => {
                    next.push((child, offset.saturating_add(window.offset)))
                }
                _ => {}
            }
        }
    }
    found
}

/// The offsets of crypt nodes' headers in a volume. `None` says that there is no crypt node on it,
/// so that the config does not tell what it holds.
pub fn headers_in(config: &Config, pool: &str, volume: &str) -> Option<Vec<u64>> {
    let all = (0..config.nodes.len()).flat_map(|node| places(config, node));
    let here = all.filter(|place| place.pool == pool && place.name == volume);
    let offsets: Vec<_> = here.map(|place| place.offset).collect();
    (!offsets.is_empty()).then_some(offsets)
}

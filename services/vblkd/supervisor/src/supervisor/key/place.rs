//! Works out from a config where in a pool's volumes the crypt nodes have their LUKS headers.

use serde_json::{Value, json};
use vblk_config::{Config, Header, Kind, Layer};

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

/// Where a node has its LUKS header: in one place, or one for each leg of a mirror. There is none
/// if a layer in between scatters or changes its bytes.
pub fn places(config: &Config, node: usize) -> Vec<Place> {
    let is_luks = config.nodes[node].kind.layer().is_some_and(|it| it.header == Header::Key);
    let mut next = if is_luks { vec![(node, 0u64)] } else { Vec::new() };
    let mut found = Vec::new();
    while let Some((node, offset)) = next.pop() {
        for edge in &config.nodes[node].on {
            let child = &config.nodes[edge.node];
            match &child.kind {
                kind if kind.is_pool() => found.push(Place {
                    pool: child.name.clone(),
                    name: child.exports[edge.export].clone(),
                    offset,
                }),
                Kind::Layer(Layer { window: Some(window), .. }) => {
                    next.push((edge.node, offset.saturating_add(window.offset)))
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

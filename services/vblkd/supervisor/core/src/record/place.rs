//! Where the config puts a node's data, in terms that do not depend on the names of nodes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use vblk_config::Kind;

use crate::graph::{Graph, NodeId};

/// Bounds the work on a graph that has very many ways down.
const MAX_ROUTES: usize = 64;
const VOLUME: &str = "volume ";

/// Each way from a file, a drive or a server up to the node, as in `["a.img", "volume web"]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Place(BTreeSet<Vec<String>>);

impl Place {
    pub fn of(graph: &Graph, node: NodeId) -> Self {
        Self::find(graph, node, &mut BTreeMap::new())
    }

    fn find(graph: &Graph, node: NodeId, found: &mut BTreeMap<NodeId, Self>) -> Self {
        if let Some(place) = found.get(&node) {
            return place.clone();
        }
        let this = graph.spec(node);
        let mut routes = BTreeSet::new();
        let own = match &this.kind {
            // Relative where it can be, so that a stack's folder can move.
            Kind::File(file) => {
                let inside = graph.path.parent().and_then(|it| file.path.strip_prefix(it).ok());
                Some(inside.unwrap_or(&file.path).display().to_string())
            }
            Kind::Nvme(nvme) => Some(nvme.pci.clone()),
            Kind::Remote(remote) => Some(remote.url.clone()),
            Kind::Layer(layer) if layer.is_a_part => {
                layer.window.as_ref().map(|window| format!("from byte {}", window.offset))
            }
            _ => None,
        };
        if this.on.is_empty() {
            routes.insert(Vec::from_iter(own.clone()));
        }
        for edge in &this.on {
            let child = graph.spec(edge.node);
            let export = graph.export_name(*edge);
            let part = match child.kind {
                _ if child.is_pool() => Some(format!("{VOLUME}{export}")),
                Kind::Nvme(_) => Some(format!("namespace {export}")),
                _ => None,
            };
            for mut route in Self::find(graph, edge.node, found).0 {
                route.extend(part.clone().into_iter().chain(own.clone()));
                routes.insert(route);
            }
        }
        let place = Self(routes.into_iter().take(MAX_ROUTES).collect());
        found.insert(node, place.clone());
        place
    }

    /// A mirror that keeps one of its legs is still in the same place, and so is all above it.
    pub fn overlaps(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    /// Whether any of its ways starts at this file, drive or server.
    pub fn rests_on(&self, store: &Self) -> bool {
        self.0.iter().any(|route| store.0.iter().any(|start| route.starts_with(start)))
    }

    pub fn is_in_a_pool(&self) -> bool {
        self.0.iter().flat_map(|route| route.iter().skip(1)).any(|step| step.starts_with(VOLUME))
    }
}

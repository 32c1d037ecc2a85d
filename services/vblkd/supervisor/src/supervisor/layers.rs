//! What a reload has to know of slices and stripes, whose data is where their config puts it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::ensure;
use vblk_config::{Config, Kind, Layer, Node};

use super::plan::Plan;
use super::{Supervisor, above};

/// Whether both are slices of one child, and have a byte in common.
fn slices_overlap(one: &Node, other: &Node) -> bool {
    let (Some(a), Some(b)) = (one.kind.part(), other.kind.part()) else { return false };
    let [a, b] = [a, b].map(|it| it.range());
    one.on == other.on && a.start < b.end && b.start < a.end
}

fn children(config: &Config, node: usize) -> BTreeSet<String> {
    config.nodes[node].on.iter().map(|edge| config.edge_name(*edge)).collect()
}

impl Supervisor {
    pub(super) fn check_layers(&self, plan: &Plan) -> anyhow::Result<()> {
        // A mirror reads and writes its old leg until it has opened without it.
        let lingers = |slot: &&usize| {
            above(&self.config, **slot).iter().any(|user| !plan.leaving.contains(user))
        };
        for &slot in &plan.order {
            let new = &plan.graph.nodes[slot];
            let is_taken =
                |old: &&usize| new.writes && slices_overlap(new, &self.config.nodes[**old]);
            if let Some(&old) = plan.leaving.iter().filter(is_taken).find(lingers) {
                anyhow::bail!(
                    "slice \"{}\" would take bytes of {}, which a mirror is using: drop that leg by a reload of its own first",
                    new.name,
                    self.title(old)
                );
            }
            if let (true, Some(old)) = (new.kind.has_parts(), self.find(&new.name))
                && self.config.nodes[old].kind.has_parts()
                && self.nodes[old].exports.is_some()
            {
                let members = children(&self.config, old);
                ensure!(
                    members == children(&plan.graph, slot),
                    "{}: its members cannot change, as each holds a part of the data: they are {}",
                    self.title(old),
                    Vec::from_iter(members).join(", ")
                );
            }
        }
        Ok(())
    }

    /// The config to go back to, with the slices that have grown since left so, as files are.
    /// Shrinking one would cut off its clients, and a pool on it may have taken the new space.
    pub(super) fn with_grown_slices(&self, mut config: Arc<Config>) -> Arc<Config> {
        for index in 0..config.nodes.len() {
            let mut grown = config.nodes[index].clone();
            if let (
                Kind::Layer(Layer { window: Some(slice), is_a_part: true, settings, .. }),
                Some(slot),
            ) = (&mut grown.kind, self.find(&grown.name))
                && self.config.nodes[slot].kind.part().is_some_and(|it| it.offset == slice.offset)
                && children(&self.config, slot) == children(&config, index)
                && slice.size.is_some_and(|size| Some(size) < self.nodes[slot].size)
            {
                slice.size = self.nodes[slot].size;
                settings["size"] = slice.size.into();
                let mut others = config.nodes.iter().filter(|it| it.name != grown.name);
                if !others.any(|other| slices_overlap(&grown, other)) {
                    Arc::make_mut(&mut config).nodes[index] = grown;
                }
            }
        }
        config
    }
}

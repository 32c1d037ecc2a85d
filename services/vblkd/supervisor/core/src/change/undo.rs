//! Takes back a change that has failed half way.

use std::collections::BTreeSet;
use std::sync::Arc;

use vblk_config::Kind;

use super::edits::{self, Edits};
use super::plan::Plan;
use super::rollout::{Rollout, Scope};
use super::{Stage, Underway, vet};
use crate::facts::Terms;
use crate::nodes::Nodes;

impl Underway {
    /// Rolls out the inverse edits.
    pub(super) fn go_back(&mut self, nodes: &mut Nodes, mut undo: Edits) {
        let Some(undone) = self.rollout.take() else { return };
        log::error!("the new config does not work; going back to the one before");
        keep_grown_parts(nodes, &mut undo);
        match Plan::new(&nodes.stack, &undo, BTreeSet::new(), &undone.spared(nodes)) {
            Ok(plan) => {
                self.errors.push("the stack has gone back to the config before".into());
                let terms = Terms {
                    change: self.ticket,
                    is_on_trial: false,
                    can_undo: false,
                    is_undoing: true,
                    is_forced: self.change.force,
                    overwrite: Arc::default(),
                };
                let mut rollout =
                    Rollout::adopt(nodes, plan, undo.volumes.keys(), terms, Scope::Edits);
                rollout.inherit(nodes, undone);
                self.rollout = Some(rollout);
                self.stage = Stage::OpeningStores;
            }
            Err(error) => {
                self.errors.push(format!("the stack cannot go back: {error:#}"));
                self.rollout = Some(undone);
            }
        }
        self.renew_deadline(nodes);
    }
}

/// Leaves out of `undo` the slices that have grown, as files stay grown too. Shrinking one would cut
/// off its clients, and a pool on it may have taken the new space.
fn keep_grown_parts(nodes: &Nodes, undo: &mut Edits) {
    let stack = &nodes.stack;
    let has_grown = |name: &String| {
        let (node, old) = (stack.graph.find(name)?, undo.nodes[name].as_ref()?);
        let (Kind::Layer(before), now) = (&old.kind, edits::by_name(&stack.graph, node)) else {
            return None;
        };
        let served = stack.facts[node].served.as_ref()?.size;
        let is_same = now.on == old.on && now.layer()?.identity == before.identity;
        let mut others = undo.nodes.values().flatten().filter(|other| other.name != *name);
        let is_free = !others.any(|other| vet::parts_overlap(&now, other));
        (is_same && is_free && before.part()?.size? < served).then(|| name.clone())
    };
    for name in Vec::from_iter(undo.nodes.keys().filter_map(has_grown)) {
        undo.nodes.remove(&name);
    }
}

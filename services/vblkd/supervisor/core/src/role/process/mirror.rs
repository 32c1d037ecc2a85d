//! What a mirror cannot see from its sandbox, `mirror force`, and when it needs a new process.

use serde_json::{Value, json};
use vblk_config::Kind;
use vblk_function::Health;
use vblk_function::control::{DriverOrder, Force, Server, Whereabouts};

use crate::effect::Effect;
use crate::graph::{Edge, NodeId, Spec};
use crate::stack::{Asker, Stack};

/// It stays at its default for a node that is no mirror.
#[derive(Default)]
pub struct Mirror {
    /// A server below has come back since it last started.
    pub may_heal: bool,
    /// How many of its legs another stack had taken over when it was last started for that.
    taken_legs: usize,
    /// For its next start only.
    pub force: Option<Force>,
    forcer: Option<Asker>,
    /// Why it had failed, while it is started only to say what a force would cost.
    failure_before_preview: Option<String>,
    /// What has become of the config that last owned its legs, until it has opened or failed.
    pub previous_owner: Option<Whereabouts>,
    /// The local legs that that config has too.
    pub owners_legs: Vec<Edge>,
}

impl Mirror {
    /// A new process finds out what each leg has missed, or that this host has been replaced.
    pub fn needs_a_new_process(&mut self, stack: &Stack, node: NodeId) -> bool {
        let spec = stack.spec(node);
        let is_being_changed = stack.facts[node].terms().is_some_and(|it| it.is_on_trial);
        if !spec.is_mirror() || stack.is_stopping || is_being_changed {
            return false;
        }
        let taken_legs = spec.on.iter().filter(|leg| is_taken(stack, **leg)).count();
        let is_due = (self.may_heal && stack.facts[node].health.0 == Health::Degraded)
            || taken_legs > self.taken_legs;
        if is_due {
            self.may_heal = false;
            self.taken_legs = taken_legs;
        }
        is_due
    }

    pub fn force(&mut self, force: Force, asker: Option<Asker>, failure: Option<String>) {
        self.failure_before_preview = failure.filter(|_| force.is_preview);
        self.force = Some(force);
        self.forcer = asker;
    }

    pub fn is_previewing(&self) -> bool {
        self.force.as_ref().is_some_and(|force| force.is_preview)
    }

    /// Passes on what a force would cost. Returns why the mirror stays failed.
    pub fn previewed(&mut self, stack: &mut Stack, cost: String) -> String {
        if self.forcer.is_none() {
            stack.outcome.preview = Some(cost.clone());
        }
        let failure = self.failure_before_preview.take();
        self.start_has_ended(stack, Ok(json!({"warning": cost})));
        failure.unwrap_or(cost)
    }

    /// Returns the reason that `status` is to show.
    pub fn start_has_failed(&mut self, stack: &mut Stack, node: NodeId, reason: String) -> String {
        self.start_has_ended(stack, Err(format!("{}: {reason}", stack.title(node))));
        self.failure_before_preview.take().unwrap_or(reason)
    }

    /// A force that has failed, or was only a preview, must not take effect at some later start.
    pub fn start_has_ended(&mut self, stack: &mut Stack, result: Result<Value, String>) {
        self.force = None;
        self.forget_owner();
        if let Some(asker) = self.forcer.take() {
            stack.answer(asker, result);
        }
    }

    pub fn forget_owner(&mut self) {
        self.previous_owner = None;
        self.owners_legs.clear();
    }

    /// It may ask once at each start.
    pub fn may_ask(&self, spec: &Spec) -> bool {
        spec.is_mirror() && self.previous_owner.is_none()
    }

    /// `files` are those that the owner's config has too.
    pub fn owner_found(
        &mut self,
        stack: &Stack,
        node: NodeId,
        found: Whereabouts,
        files: &[NodeId],
    ) {
        let all = &stack.spec(node).on;
        let is_shared =
            |leg: &Edge| stack.graph.below([leg.node]).iter().any(|it| files.contains(it));
        self.previous_owner = Some(found);
        self.owners_legs = all.iter().copied().filter(is_shared).collect();
        // Two configs with the same legs are one stack, whose legs cannot go different ways.
        if self.owners_legs == *all {
            self.owners_legs.clear();
        }
    }
}

/// Whether another stack writes a remote that is at or below this edge.
pub fn is_taken(stack: &Stack, edge: Edge) -> bool {
    let below = stack.graph.below([edge.node]);
    below.into_iter().any(|node| stack.facts[node].server == Some(Server::TakenOver))
}

pub fn find_owner(stack: &mut Stack, node: NodeId, place: String) {
    let path = |below: NodeId| match &stack.graph.spec(below).kind {
        Kind::File(file) => Some((below, file.path.clone())),
        _ => None,
    };
    let legs = stack.spec(node).on.iter().map(|leg| leg.node).collect::<Vec<_>>();
    let files = stack.graph.below(legs).into_iter().filter_map(path).collect();
    stack.effects.push(Effect::FindOwner { node, place, files });
}

/// Precedes a mirror's start. Tells each remote that is below slices or crypt nodes where the
/// mirror's header lies on it, as its driver cannot recognise that.
pub fn point_out_headers(stack: &mut Stack, mirror: NodeId) {
    for leg in &stack.spec(mirror).on {
        let (mut node, mut offset) = (leg.node, 0);
        while let spec = stack.spec(node)
            && let (Some(layer), &[child], false) = (spec.layer(), &spec.on[..], spec.is_mirror())
        {
            offset += match (&layer.window, &layer.key) {
                (Some(window), _) => window.offset,
                // It is smaller than its child by its header, and by less than a sector.
                (None, Some(_)) => {
                    let below = stack.geometry(node, child).map_or(0, |it| it.size);
                    let own = stack.facts[node].served.as_ref().map_or(0, |it| it.size);
                    below.saturating_sub(own) / 4096 * 4096
                }
                (None, None) => break,
            };
            node = child.node;
        }
        if node != leg.node && matches!(stack.graph.spec(node).kind, Kind::Remote(_)) {
            stack.effects.push(Effect::TellProcess(node, DriverOrder::HeaderAt(offset)));
        }
    }
}

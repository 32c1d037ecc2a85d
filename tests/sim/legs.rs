//! Drops, adds and scrubs a mirror's legs, as `vblk reload` and `vblk mirror scrub` do.

mod pasts;
pub mod record;
mod rot;
pub mod trials;

use serde_json::json;
use vblk_function::control::{Order, Situation, Standing};
use vblk_mirror::Scrubbed;

use crate::stack::{Kind, Node};
use crate::world::{Faults, World};

/// What the supervisor knows of a mirror's legs.
#[derive(Default)]
pub struct Legs {
    /// Those that it could have, once any has been dropped.
    all: Vec<usize>,
    /// Those to go back to if it does not open with the new ones.
    pub before: Option<Vec<usize>>,
    pub scrubs: Vec<Scrubbed>,
}

impl Node {
    pub fn situation_at_start(&self) -> Situation {
        let mut situation = self.situation.clone();
        situation.children.resize(self.on.len(), Standing::default());
        if let Some(before) = &self.legs.before {
            situation.has_dropped_a_child = before.iter().any(|leg| !self.on.contains(leg));
            for (leg, standing) in self.on.iter().zip(&mut situation.children) {
                standing.is_new = !before.contains(leg);
                standing.may_overwrite = true;
            }
        }
        situation
    }
}

/// A leg on the network, with another function between it and its driver.
pub const FAR: Standing = Standing {
    is_new: false,
    is_reopened: false,
    may_overwrite: false,
    is_far: true,
    is_layered: true,
    is_shared: true,
    is_taken: false,
};

impl World {
    fn running_mirror(&self) -> Option<usize> {
        let mirror = self.stack.nodes.iter().position(|node| node.kind == Kind::Mirror);
        mirror.filter(|mirror| self.stack.is_up(*mirror))
    }

    pub fn change_legs(&mut self) {
        // With fewer legs, a fault of one can no longer be hidden.
        let may_change = self.changes_legs && !matches!(self.faults, Faults::OneLeg(_));
        let Some(mirror) = self.running_mirror().filter(|_| may_change) else { return };
        let node = &mut self.stack.nodes[mirror];
        if node.legs.all.is_empty() {
            node.legs.all = node.on.clone();
        }
        let mut chosen = node.legs.all.clone();
        self.rng.shuffle(&mut chosen);
        chosen.truncate(self.rng.usize(1..=4));
        if chosen.iter().any(|leg| node.on.contains(leg)) {
            self.reload(mirror, chosen);
        }
    }

    fn reload(&mut self, mirror: usize, legs: Vec<usize>) {
        let node = &mut self.stack.nodes[mirror];
        log::info!("node {mirror} goes from {:?} to {legs:?}", node.on);
        node.legs.before = Some(std::mem::replace(&mut node.on, legs));
        self.stack.kill(mirror, false);
        self.tally.leg_changes += 1;
    }

    /// A change that was cut short may have left a leg that waits to be overwritten.
    pub fn restore_legs(&mut self, mirror: usize) {
        let all = self.stack.nodes[mirror].legs.all.clone();
        if !all.is_empty() {
            self.run_until(|world| world.stack.is_settled());
            self.reload(mirror, all);
        }
    }

    pub fn scrub(&mut self) {
        let Some(mirror) = self.running_mirror() else { return };
        let legs = &self.stack.nodes[mirror].on;
        let trusted =
            self.rng.choice(legs).filter(|_| self.rng.bool()).map(|it| format!("node{it}"));
        let params = json!({"repair": self.rng.bool(), "trust": trusted});
        self.stack.order(mirror, Order::Command { id: 0, method: "scrub".into(), params });
    }

    pub fn judge_scrubs(&mut self) {
        for found in self.stack.nodes.iter_mut().flat_map(|node| node.legs.scrubs.drain(..)) {
            let differs = found.faults.iter().any(|fault| !fault.unreadable);
            assert!(!differs || self.faults != Faults::None, "{found:?}");
            self.tally.scrubs += 1;
        }
    }
}

//! Drops, adds and scrubs a mirror's legs, as `vblk reload` and `vblk mirror scrub` do.

mod pasts;
mod rot;
mod sums;
pub mod trials;

use serde_json::{Value, json};
use vblk_mirror::Scrubbed;
use vblk_supervisor_core::Change;

use crate::config::{Kind, Node, name_of};
use crate::stack::{RELOAD, SCRUB};
use crate::world::{Faults, World};

/// What the user knows of a mirror's legs.
#[derive(Default)]
pub struct Legs {
    /// Those that it could have, once any has been dropped.
    all: Vec<usize>,
    /// Those to try next if it refuses to start.
    pub alternative: Option<Vec<usize>>,
}

impl Node {
    /// A crash has cut a change short, so either set of legs may be the mirror's. The old one is
    /// tried first, as only a change checks that the leg which is being read may be dropped.
    pub fn doubt_new_legs(&mut self) {
        if self.on != self.accepted_on {
            self.legs.alternative = Some(std::mem::replace(&mut self.on, self.accepted_on.clone()));
        }
    }
}

impl World {
    fn running_mirror(&self) -> Option<usize> {
        let mirror = self.stack.nodes.iter().position(|node| node.kind == Kind::Mirror);
        mirror.filter(|mirror| self.stack.is_up(*mirror))
    }

    /// What `on` calls a leg.
    fn leg_name(&self, leg: usize) -> String {
        match self.stack.nodes[leg].exports[0].as_str() {
            "" => name_of(leg),
            volume => format!("{}/{volume}", name_of(leg)),
        }
    }

    pub fn change_legs(&mut self) {
        // With fewer legs, a fault of one can no longer be hidden.
        let may_change = self.changes_legs
            && !matches!(self.faults, Faults::OneLeg(_))
            && !self.stack.is_changing();
        let Some(mirror) = self.running_mirror().filter(|_| may_change) else { return };
        let node = &mut self.stack.nodes[mirror];
        if node.legs.all.is_empty() {
            node.legs.all = node.on.clone();
        }
        let mut chosen = node.legs.all.clone();
        self.rng.shuffle(&mut chosen);
        chosen.truncate(self.rng.usize(1..=4));
        if chosen.iter().any(|leg| node.on.contains(leg)) {
            self.set_legs(mirror, chosen);
        }
    }

    fn set_legs(&mut self, mirror: usize, legs: Vec<usize>) {
        log::info!("node {mirror} goes from {:?} to {legs:?}", self.stack.nodes[mirror].on);
        let overwrite = legs.iter().map(|leg| self.leg_name(*leg)).collect();
        self.stack.nodes[mirror].on = legs;
        self.stack.submit_edits(RELOAD, Change { overwrite, is_reload: true, ..Change::default() });
        self.tally.leg_changes += 1;
    }

    /// A change that was cut short may have left a leg that waits to be overwritten, or one that the
    /// mirror has outgrown while it was dropped.
    pub fn restore_legs(&mut self, mirror: usize) {
        let all = self.stack.nodes[mirror].legs.all.clone();
        if all.is_empty() {
            return;
        }
        self.run_until(|world| world.stack.is_settled());
        self.set_legs(mirror, all);
        self.run_until(|world| world.stack.is_settled());
        self.rest();
        // The place of its sums, which decides what fits, may be ahead of its size.
        let mut legs = self.stack.nodes[mirror].on.clone();
        let largest = legs.iter().map(|leg| self.stack.edge(*leg, 0).size).max().unwrap();
        let fits = self.stack.is_healthy(mirror) || self.stack.is_blaming_a_leg(mirror);
        legs.retain(|leg| fits || self.stack.edge(*leg, 0).size == largest);
        if legs != self.stack.nodes[mirror].on {
            self.set_legs(mirror, legs);
        }
    }

    pub fn scrub(&mut self) {
        let Some(mirror) = self.running_mirror() else { return };
        let legs = &self.stack.nodes[mirror].on;
        let trusted =
            self.rng.choice(legs).filter(|_| self.rng.bool()).map(|leg| self.leg_name(*leg));
        let params = json!({"repair": self.rng.bool(), "trust": trusted});
        self.stack.command(mirror, SCRUB, "scrub", params);
    }

    pub fn judge_a_scrub(&mut self, answer: Value) {
        let found: Scrubbed = serde_json::from_value(answer).unwrap();
        let differs = found.faults.iter().any(|fault| !fault.unreadable);
        assert!(!differs || self.faults != Faults::None || self.stack.may_lose_data, "{found:?}");
        self.tally.scrubs += 1;
        self.last_scrub = Some(found);
    }
}

//! What random runs leave out: requests that race through a cache, as the model's never overlap,
//! and a power cut at each step of a stripe's making and growth.

use vblk_ring::Op;

use crate::config::Kind;
use crate::guest::{HOT, Target};
use crate::world::{Faults, STORES_ONLY, Tally, World};

const SECTORS: usize = 48;

impl World {
    /// Whatever overlapped or failed, a cache at rest reads as its child does. This writes over
    /// what the nodes above have stored, so it comes last.
    pub fn race_through_a_cache(&mut self) {
        let nodes = &self.stack.nodes;
        let Some(cache) = nodes.iter().position(|it| it.kind == Kind::Cache) else { return };
        let child = nodes[cache].on[0];
        // Nodes are built from the bottom, so the first cache's file is the first device.
        let may_fail = matches!(nodes[child].kind, Kind::File(_));
        self.rest();
        self.guest.flushes = false;
        self.excused |= may_fail;
        for _ in 0..40 {
            for _ in 0..self.rng.u8(1..6) {
                if may_fail && self.rng.u8(..16) == 0 {
                    self.stack.router.files.all[0].errors = 1;
                }
                let ops = [Op::Read, Op::Read, Op::Write, Op::Write, Op::Unmap, Op::Discard];
                let (op, first) = (self.rng.choice(ops).unwrap(), self.rng.usize(..SECTORS));
                let end = self.rng.usize(first + 1..=SECTORS);
                self.submit(Target::Leg(cache), op, first..end);
                (0..self.rng.u8(..12)).for_each(|_| self.step());
                if self.rng.u8(..40) == 0 {
                    self.stack.kill(cache, false);
                }
            }
            self.drain();
            self.stack.router.files.all[0].errors = 0;
            // Small reads, as one sector that is not cached would send a large one below.
            for _ in 0..6 {
                let first = self.rng.usize(..SECTORS - 1);
                self.guest.seen.clear();
                self.submit(Target::Leg(cache), Op::Read, first..first + 2);
                self.submit(Target::Leg(child), Op::Read, first..first + 2);
                self.drain();
                assert!(self.guest.seen[0] == self.guest.seen[1], "sector {first} is stale");
            }
            self.tally.races += 1;
        }
    }
}

#[test]
fn a_stripe_is_made_and_grown_wherever_the_power_fails() {
    let new = |seed| World::new(seed, Tally::default());
    let suits = |seed: &u64| {
        let World { ref stack, faults, top, .. } = new(*seed);
        let is_bare = stack.nodes[top].on.len() == top && !stack.router.files.immediate;
        stack.nodes[top].kind == Kind::Stripe && is_bare && faults == Faults::None
    };
    let seed = (STORES_ONLY..).find(suits).unwrap();
    for steps in (0..).step_by(3) {
        let mut world = new(seed);
        // Returns whether the stripe had opened by then.
        let cut_the_power = |world: &mut World| {
            world.stack.start_over();
            (0..steps).for_each(|_| world.step());
            let had_opened = world.stack.is_up(world.top);
            world.boot(true);
            had_opened
        };
        let was_made = cut_the_power(&mut world);
        world.submit(Target::Volume(0), Op::Write, 0..256);
        world.drain();
        world.submit(Target::Volume(0), Op::Flush, 0..0);
        world.drain();

        let size = world.stack.edge(world.top, 0).size;
        for (node, device) in world.stack.nodes.iter_mut().zip(&mut world.stack.router.files.all) {
            let Kind::File(size) = &mut node.kind else { unreachable!() };
            *size += 1 << 20;
            device.grow(*size);
        }
        let was_grown = cut_the_power(&mut world);
        assert_eq!(world.stack.edge(world.top, 0).size, size + ((world.top as u64) << 20));
        world.read_back(&HOT);
        if was_made && was_grown {
            return assert!(steps > 100, "it opened in {steps} steps");
        }
    }
}

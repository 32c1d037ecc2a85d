//! The main run, on pools whose volumes are served by two or three workers.

use crate::config::Kind::{self, Crypt, Mirror, Snap, Stripe};
use crate::run_seeds;
use crate::world::World;

/// Seeds from this one on are left out, unless `VBLK_SEEDS` asks for them.
const DEFAULT_SEEDS: u64 = 180;

const STACKS: [&[Kind]; 8] = [
    &[Snap, Mirror],
    &[Snap],
    &[Snap, Mirror],
    &[Snap, Stripe, Mirror],
    &[Snap, Mirror],
    &[Snap, Mirror, Stripe],
    &[Snap, Stripe],
    &[Crypt, Snap, Mirror],
];

#[test]
fn guests_on_several_workers_see_only_what_they_may() {
    run_seeds(|seed, tally| {
        if seed >= DEFAULT_SEEDS && std::env::var("VBLK_SEEDS").is_err() {
            return tally;
        }
        let layers = STACKS[usize::try_from(seed).unwrap() % STACKS.len()];
        let mut world = World::of(seed, Some(layers), tally);
        world.stack.make_workers(world.rng.usize(2..=3));
        world.slow_worker_skips = [0, 0, 7, 50][world.rng.usize(..4)];
        world.run()
    });
}

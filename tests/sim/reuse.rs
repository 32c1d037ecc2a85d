//! Clusters that a volume has let go of, at moments that the seeds seldom reach.

use vblk_ring::Op;

use crate::guest::{HOT, Target};
use crate::space::calm_worlds;
use crate::world::{SECTORS, World};

fn is_a_bare_pool(world: &World) -> bool {
    world.pool == Some(1) && world.top == 1 && !world.stack.router.files.immediate
}

#[test]
fn a_slow_punch_spares_the_clusters_that_are_used_again() {
    for mut world in calm_worlds(is_a_bare_pool).take(3) {
        world.finish(0, Op::Write, 0..2048);
        world.stack.router.files.holds_discards = true;
        // More runs than are punched at once.
        (0..2048).step_by(64).for_each(|first| world.finish(0, Op::Discard, first..first + 32));
        world.run_until(|world| world.stack.router.files.is_discarding());
        world.finish(1, Op::Write, 0..SECTORS);
        world.stack.router.files.holds_discards = false;
        world.rest();
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
    }
}

#[test]
fn no_lease_outlives_a_rollback() {
    for mut world in calm_worlds(is_a_bare_pool).take(6) {
        world.finish(0, Op::Write, 0..8);
        world.take_snapshots(0..1);
        world.run_until(|world| world.snapshots.is_idle());
        world.finish(0, Op::Write, 0..8);
        world.roll_back(0);
        world.run_until(|world| world.snapshots.is_idle());
        world.finish(0, Op::Read, 0..8);
    }
}

#[test]
fn a_power_cut_does_not_bring_a_clone_back_to_a_cluster_that_its_origin_has_written() {
    for mut world in calm_worlds(is_a_bare_pool).take(8) {
        world.finish(0, Op::Write, HOT[0].clone());
        world.clone_by_a_passing_snapshot(0);
        world.finish_the_plan();
        for target in [Target::Snapshot(1), Target::Volume(0)] {
            world.submit(target, Op::Write, 0..8);
            world.drain();
        }
        world.cut_power();
        world.snapshots.lose_power();
        world.run_until(|world| world.stack.is_settled());
        assert!(world.export_of(1).is_some());
        world.read_back(&HOT);
    }
}

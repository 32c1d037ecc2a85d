//! Devices that lose their caches while the machine runs on.

use vblk_ring::Op;

use crate::config::Kind;
use crate::guest::Target;
use crate::model::Model;
use crate::space::calm_worlds;
use crate::world::{SECTORS, World};

const AREA: std::ops::Range<usize> = 0..512;

fn pool_is_on_top(world: &World) -> bool {
    world.pool == Some(world.top) && !world.has(Kind::Cache)
}

#[test]
fn a_cache_that_is_lost_in_silence_shows_no_volume_the_data_of_another() {
    let mut lost = 0;
    for mut world in calm_worlds(pool_is_on_top).take(16) {
        world.finish(1, Op::Write, AREA);
        world.finish(1, Op::Flush, 0..0);
        world.finish(1, Op::Discard, AREA);
        world.rest();
        let recycled_at = world.clock;
        world.finish(0, Op::Write, AREA);
        world.rest();
        for device in &mut world.stack.router.files.all {
            device.lose_cache(&mut world.rng);
        }
        // The pool's first export is the first volume. This way its bytes are not judged, but kept.
        world.submit(Target::Leg(world.top), Op::Read, AREA);
        world.drain();
        for sector in world.guest.seen[0].chunks(512) {
            let is_tag = sector[8..] == sector[..504] && sector != [0; 512];
            let written_at = u64::from_le_bytes(sector[..8].try_into().unwrap()) >> 16;
            assert!(!is_tag || written_at > recycled_at, "it reads what the other volume wrote");
            lost += usize::from(!is_tag);
        }
    }
    assert!(lost > 0, "no cache has lost anything");
}

#[test]
fn after_a_failed_flush_a_start_in_the_same_boot_is_as_after_a_power_cut() {
    let is_on_one_file = |world: &World| world.stack.router.files.all.len() == 1;
    for mut world in calm_worlds(|it| pool_is_on_top(it) && is_on_one_file(it)).take(16) {
        world.finish(0, Op::Write, AREA);
        world.take_snapshots(0..1);
        world.run_until(|world| world.snapshots.is_idle());
        // Each of these moves flushed data to a new cluster.
        AREA.step_by(40).for_each(|sector| world.finish(0, Op::Write, sector..sector + 1));
        world.stack.router.files.all[0].flush_fails = true;
        world.excused = true;
        world.finish(0, Op::Flush, 0..0);
        world.rest();
        world.excused = false;
        world.models.iter_mut().for_each(Model::lose_power);
        world.boot(false);
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
    }
}

//! A block that has rotted on one of two legs of a mirror without sums. That cannot know which leg is
//! sound there, so it must keep both versions.

use std::ops::Range;
use std::time::Duration;

use serde_json::json;
use vblk_ring::Op;

use super::trials::{FIRST, on_mirrors};
use crate::guest::Target;
use crate::stack::SCRUB;
use crate::world::{Faults, World};

/// Three blocks of one region, which random requests leave alone. The middle one rots.
const AREA: Range<usize> = 2000..2024;
const ROTTEN: Range<usize> = 2008..2016;

impl World {
    /// Starts on two legs, fills `AREA`, and damages one leg there.
    fn start_with_rot(&mut self) -> Vec<usize> {
        self.faults = Faults::Any;
        self.guest.strays = 0;
        self.stack.nodes[self.top].is_far = false;
        let legs = vec![0, 1];
        assert!(self.cut_power_and_start_on(legs.clone()));
        self.finish(0, Op::Write, AREA);
        self.go_back_to_the_first_format(true);
        assert!(self.start_on(legs.clone()));
        self.rest();
        self.stack.router.files.all[self.rng.usize(..2)].rot(FIRST + self.rng.usize(ROTTEN));
        legs
    }

    fn versions_of_the_rotten_block(&self) -> Vec<Vec<u8>> {
        let legs = self.stack.router.files.all[..2].iter();
        legs.map(|device| device.peek(FIRST + ROTTEN.start..FIRST + ROTTEN.end).to_vec()).collect()
    }

    /// Reads across the rot while the first leg cannot read a sector beside it. The model knows
    /// nothing of the rot, so the read bypasses it.
    fn read_across_a_bad_sector(&mut self) {
        self.stack.router.files.all[0].bad_sector = Some(FIRST + AREA.start);
        self.submit(Target::Leg(self.top), Op::Read, AREA);
        self.drain();
    }
}

#[test]
fn repairing_a_bad_sector_overwrites_no_block_that_can_be_read() {
    on_mirrors(12, 2, |mut world| {
        world.start_with_rot();
        let before = world.versions_of_the_rotten_block();
        world.read_across_a_bad_sector();
        assert_eq!(world.stack.router.files.all[0].bad_sector, None);
        assert!(!world.stack.is_healthy(world.top), "the difference goes unreported");
        assert!(world.versions_of_the_rotten_block() == before, "a version was overwritten");
        true
    });
}

#[test]
fn both_versions_of_a_block_outlast_whatever_follows_the_scrub_that_found_them() {
    on_mirrors(48, 2, |mut world| {
        let (mirror, legs) = (world.top, world.start_with_rot());
        let before = world.versions_of_the_rotten_block();
        let (scrubs, params) = (world.tally.scrubs, json!({"repair": world.rng.bool()}));
        world.stack.command(mirror, SCRUB, "scrub", params);
        world.run_until(|world| world.tally.scrubs > scrubs);

        world.excused = true;
        assert!(world.cut_power_and_start_on(legs.clone()));
        for _ in 0..6 {
            // It gains sums then, but none for that block.
            if world.rng.u8(..6) == 0 && world.stack.is_settled() {
                world.grow_each_file_by(512 << 10);
            }
            match world.rng.u8(..8) {
                0 => world.stack.router.files.all[world.rng.usize(..2)].dead = true,
                1 => world.read_across_a_bad_sector(),
                _ => {}
            }
            // This marks the region, so that a resync goes over it.
            world.submit(Target::Volume(0), Op::Write, ROTTEN.end..AREA.end);
            (0..world.rng.u32(..600)).for_each(|_| world.step());
            world.stack.now += Duration::from_millis(world.rng.u64(..6000));
            match world.rng.bool() {
                true => drop(world.stack.kill(mirror, false)),
                false => assert!(world.cut_power_and_start_on(legs.clone())),
            }
            world.rest();
            assert!(world.versions_of_the_rotten_block() == before, "a version was overwritten");
            if !world.stack.is_up(mirror) {
                assert!(world.cut_power_and_start_on(legs.clone()));
            }
            assert!(!world.stack.is_healthy(mirror), "the difference is forgotten");
        }
        true
    });
}

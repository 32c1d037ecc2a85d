//! Checksums in the situations that a random run does not set up.

use std::ops::Range;
use std::time::Duration;

use vblk_ring::{Op, Status};
use vblk_testkit::strip_sums;

use super::trials::{FIRST, on_mirrors};
use crate::config::Kind;
use crate::device::SECTOR;
use crate::guest::{HOT, Target};
use crate::world::{Faults, SECTORS, World};

/// Random requests leave these alone.
const QUIET: Range<usize> = 2000..2024;

impl World {
    /// Makes the legs of a mirror that is straight on files those of the first format, which has no
    /// sums. If `fills`, its data takes their room, and otherwise it gains them at its next start.
    pub fn go_back_to_the_first_format(&mut self, fills: bool) {
        let Some(mirror) = self.stack.nodes.iter().position(|it| it.kind == Kind::Mirror) else {
            return;
        };
        if self.stack.nodes[..mirror].iter().any(|node| !node.on.is_empty()) {
            return;
        }
        self.shut_down();
        let size = self.stack.edge(mirror, 0).size;
        self.cut_power();
        for device in self.stack.router.files.all.iter_mut().filter(|it| it.allocated() > 0) {
            let end = FIRST + usize::try_from(size / SECTOR).unwrap();
            let size = if fills { (device.sectors() - FIRST) as u64 / 8 * 4096 } else { size };
            let mut headers = device.peek(0..16).to_vec();
            strip_sums(&mut headers, size);
            (0..).zip(headers.as_chunks().0).for_each(|(at, bytes)| device.plant(at, bytes));
            (end..device.sectors()).for_each(|at| device.plant(at, &[0x5a; 512]));
        }
    }

    /// Starts without faults on the first `legs` devices, with data in [`QUIET`].
    fn start_calmly(&mut self, legs: usize) -> Vec<usize> {
        self.faults = Faults::None;
        self.guest.strays = 0;
        self.stack.never_time_out();
        self.stack.nodes[self.top].is_far = false;
        let legs: Vec<_> = (0..legs).collect();
        assert!(self.cut_power_and_start_on(legs.clone()));
        self.finish(0, Op::Write, QUIET);
        self.finish(0, Op::Flush, 0..0);
        legs
    }

    fn status_of(&mut self, op: Op, sectors: Range<usize>) -> Status {
        let (errors, was_excused) =
            (self.tally.guest_errors, std::mem::replace(&mut self.excused, true));
        self.finish(0, op, sectors);
        self.excused = was_excused;
        if self.tally.guest_errors > errors { Status::Io } else { Status::Ok }
    }

    fn work_for(&mut self, steps: u32) {
        for _ in 0..steps {
            if self.guest.requests.len() < 4 && self.rng.u8(..3) == 0 {
                self.submit_random();
            }
            self.step();
        }
    }
}

#[test]
fn a_write_to_a_clean_region_flushes_the_bitmap_and_no_data() {
    on_mirrors(8, 2, |mut world| {
        world.start_calmly(2);
        world.guest.flushes = false;
        world.finish(0, Op::Write, QUIET);
        let bitmap = |world: &World| world.stack.router.files.all[0].peek(16..24).to_vec();
        let before = bitmap(&world);
        world.finish(0, Op::Write, 0..8);
        assert!(bitmap(&world) != before);
        for leg in &world.stack.router.files.all[..2] {
            assert!(!leg.has_unflushed(0..FIRST));
            assert!(leg.has_unflushed(FIRST + QUIET.start..FIRST + QUIET.end));
        }
        true
    });
}

#[test]
fn a_guests_flush_that_shares_a_turn_with_the_bitmaps_covers_the_data() {
    on_mirrors(8, 2, |mut world| {
        world.start_calmly(2);
        world.guest.flushes = false;
        world.stack.router.files.immediate = false;
        // The first flush keeps the guest's second and the bitmap's waiting.
        world.stack.router.files.holds_flushes = true;
        for (op, sectors) in
            [(Op::Flush, 0..0), (Op::Write, QUIET), (Op::Flush, 0..0), (Op::Write, 0..8)]
        {
            world.submit(Target::Volume(0), op, sectors);
            (0..2000).for_each(|_| world.step());
        }
        let has_unflushed = |world: &World| {
            let legs = &world.stack.router.files.all[..2];
            legs.iter().any(|leg| leg.has_unflushed(FIRST + QUIET.start..FIRST + QUIET.end))
        };
        assert!(has_unflushed(&world));
        world.stack.router.files.holds_flushes = false;
        world.run_until(|world| world.guest.requests.is_empty());
        assert!(!has_unflushed(&world));
        true
    });
}

#[test]
fn a_block_that_no_leg_has_right_is_an_error_and_no_write_beside_it_hides_that() {
    on_mirrors(24, 2, |mut world| {
        let legs = world.rng.usize(1..=2);
        let legs = world.start_calmly(legs);
        world.stack.may_lose_data = true;
        for leg in legs {
            world.stack.router.files.all[leg].rot(FIRST + QUIET.start + 3);
        }
        // The sums are in memory only, and outlive the process.
        world.stack.kill(world.top, false);
        world.rest();
        assert_eq!(world.status_of(Op::Write, QUIET.start..QUIET.start + 1), Status::Io);
        assert_eq!(world.status_of(Op::Read, QUIET.start + 7..QUIET.start + 8), Status::Io);
        assert_eq!(world.status_of(Op::Read, QUIET.start + 8..QUIET.end), Status::Ok);
        assert_eq!(world.scrub_to_the_end(true, None).lost, 4096);
        assert!(!world.stack.is_healthy(world.top));

        world.finish(0, Op::Write, QUIET.start..QUIET.start + 8);
        assert_eq!(world.scrub_to_the_end(false, None).damaged, 0);
        world.read_back(&[QUIET]);
        assert!(world.stack.is_healthy(world.top));
        true
    });
}

#[test]
fn after_a_power_cut_a_stored_sum_still_tells_rot_from_a_write_in_the_same_region() {
    on_mirrors(24, 2, |mut world| {
        let legs = world.start_calmly(2);
        world.rest();
        world.finish(0, Op::Write, QUIET.start..QUIET.start + 8);
        world.stack.router.files.all[0].rot(FIRST + QUIET.start + 8);
        assert!(world.cut_power_and_start_on(legs));
        if world.rng.bool() {
            world.rest();
        }
        world.read_back(&[QUIET]);
        true
    });
}

#[test]
fn a_region_that_went_quiet_while_a_leg_was_out_is_covered_after_a_power_cut() {
    on_mirrors(12, 2, |mut world| {
        let legs = world.start_calmly(2);
        world.stack.may_lose_data = true;
        world.stack.router.files.all[1].dead = true;
        world.finish(0, Op::Write, QUIET);
        world.rest();
        world.stack.router.files.all[0].rot(FIRST + QUIET.start);
        assert!(world.cut_power_and_start_on(legs));
        assert_eq!(world.status_of(Op::Read, QUIET), Status::Io);
        true
    });
}

#[test]
fn reads_that_race_writes_and_buffers_that_change_raise_no_alarm() {
    on_mirrors(24, 2, |mut world| {
        let legs = world.rng.usize(1..=2);
        world.start_calmly(legs);
        for _ in 0..20 {
            for _ in 0..8 {
                let (op, first) =
                    ([Op::Read, Op::Write, Op::Unmap][world.rng.usize(..3)], world.rng.usize(..24));
                let len = world.rng.usize(1..24);
                world.submit(Target::Leg(world.top), op, first..first + len);
            }
            world.change_buffers_for(100);
            world.drain();
        }
        assert_eq!(world.scrub_to_the_end(false, None).damaged, 0);
        true
    });
}

#[test]
fn a_mirror_of_the_first_format_gains_sums_wherever_it_is_interrupted() {
    on_mirrors(60, 2, |mut world| {
        let legs = world.start_calmly(2);
        world.finish(0, Op::Write, 0..SECTORS);
        world.go_back_to_the_first_format(true);
        assert!(world.start_on(legs.clone()));
        let size = world.stack.edge(world.top, 0).size;
        world.grow_each_file_by(512 << 10);
        for _ in 0..6 {
            let steps = world.rng.u32(..50).pow(2);
            world.work_for(steps);
            world.stack.now += Duration::from_millis(world.rng.u64(..6000));
            match world.rng.bool() {
                true => drop(world.stack.kill(world.top, false)),
                false => assert!(world.cut_power_and_start_on(legs.clone())),
            }
        }
        world.rest();
        assert!(world.stack.edge(world.top, 0).size > size);
        for (leg, first) in [(0, 0), (1, 8)] {
            let device = &mut world.stack.router.files.all[leg];
            (first..SECTORS).step_by(16).for_each(|sector| device.rot(FIRST + sector));
        }
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
        true
    });
}

#[test]
fn a_leg_is_filled_from_where_it_was_even_while_another_is_out() {
    on_mirrors(12, 3, |mut world| {
        let (mirror, _) = (world.top, world.start_calmly(2));
        world.finish(0, Op::Write, 0..SECTORS);
        world.rest();
        world.stack.nodes[mirror].settings["resync_rate"] = 50_000.into();
        world.set_legs(mirror, vec![0, 1, 2]);
        world.run_until(|world| world.stack.is_settled());
        world.stack.router.files.all[1].dead = true;
        world.finish(0, Op::Write, 0..8);
        world.run_until(|world| world.stack.router.files.all[2].allocated() > SECTORS * 3 / 4);
        world.work_for(300);
        world.cut_power();
        world.excused = true;
        world.stack.router.files.all[1].dead = true;
        let before = world.stack.router.files.all[2].writes();
        world.stack.nodes[mirror].settings["resync_rate"].take();
        assert!(world.start_on(vec![0, 1, 2]));
        world.rest();
        let written = world.stack.router.files.all[2].writes() - before;
        assert!(written < SECTORS as u64 * 7 / 8, "{written} sectors were written");
        world.stack.router.files.all[0].dead = true;
        world.excused = false;
        world.faults = Faults::Any;
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
        true
    });
}

#[test]
fn a_frozen_leg_leaves_and_comes_back_and_legs_that_freeze_together_stay() {
    on_mirrors(40, 2, |mut world| {
        world.start_calmly(2);
        let (mirror, frozen) = (world.top, world.rng.usize(..2));
        world.stack.nodes[mirror].settings["timeout"] = serde_json::json!(Duration::from_secs(5));
        world.stack.router.files.immediate = false;
        world.stack.reload();
        world.rest();
        world.guest.flushes = true;

        world.stack.router.files.frozen = vec![0, 1];
        world.submit(Target::Volume(0), Op::Write, QUIET);
        for _ in 0..40 {
            world.work_for(50);
            world.stack.tick();
        }
        assert!(world.stack.is_healthy(mirror) && world.uses(Target::Volume(0)));

        world.stack.router.files.frozen = vec![frozen];
        world.drain();
        world.work_for(1000);
        world.drain();
        assert!(!world.stack.is_healthy(mirror));
        // What was abandoned lands now, and must not land on what the resync copies.
        world.stack.router.files.frozen.clear();
        for _ in 0..4 {
            world.work_for(200);
            world.stack.now += Duration::from_secs(1);
        }
        world.compare_legs(true);
        world.read_back(&HOT);
        true
    });
}

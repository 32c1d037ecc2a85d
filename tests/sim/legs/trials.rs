//! A mirror on plain devices, in the situations that a random run does not set up: a start with
//! legs missing, legs that hold different data, and legs that are full most of the time.

use std::time::Duration;

use vblk_ring::Op;

use crate::config::Kind;
use crate::guest::{HOT, Target};
use crate::model::Model;
use crate::record::Medium;
use crate::world::{Faults, STORES_ONLY, Tally, World};

/// The sector at which a leg's data begins.
pub const FIRST: usize = (1 << 20) / 512;

/// Runs `trial` this many times on mirrors of at least `legs` devices, and returns how often it said true.
pub fn on_mirrors(count: usize, legs: usize, trial: fn(World) -> bool) -> usize {
    let suits = |seed: &u64| {
        let world = World::new(*seed, Tally::default());
        let (top, below) = world.stack.nodes.split_last().unwrap();
        let are_files = below.iter().all(|node| matches!(node.kind, Kind::File(_)));
        top.kind == Kind::Mirror && are_files && below.len() >= legs
    };
    let seeds: Vec<_> = (0..STORES_ONLY).filter(suits).take(12).collect();
    let run = |&(number, &seed): &(u64, &u64)| {
        println!("trial {number}");
        let mut world = World::new(seed, Tally::default());
        world.rng.seed(number);
        trial(world)
    };
    (0..).zip(seeds.iter().cycle()).take(count).filter(run).count()
}

impl World {
    pub fn cut_power(&mut self) {
        self.stack.start_over();
        for device in &mut self.stack.router.files.all {
            device.lose_cache(&mut self.rng);
            device.dead = false;
        }
        self.guest.forget_requests();
        self.models.iter_mut().for_each(Model::lose_power);
        self.stack.boot += 1;
    }

    /// Starts the stack on these legs, and returns whether the mirror opens.
    pub fn cut_power_and_start_on(&mut self, legs: Vec<usize>) -> bool {
        self.cut_power();
        self.start_on(legs)
    }

    pub fn start_on(&mut self, legs: Vec<usize>) -> bool {
        self.stack.nodes[self.top].on = legs;
        self.stack.nodes[self.top].legs.alternative = None;
        self.run_until(|world| world.stack.is_settled());
        self.stack.is_up(self.top)
    }

    /// A guest's work, while legs die, the record's file system fails and the mirror is killed.
    fn work_amid_failures(&mut self) {
        self.guest.flushes = true;
        for _ in 0..self.rng.u32(200..2500) {
            match self.rng.u32(..1500) {
                0..2 => self.stack.record.medium = Medium::ReadOnly,
                2 => self.stack.record.medium = Medium::Full,
                3 => self.stack.record.medium = Medium::Writable,
                4..6 => self.rng.choice(&mut self.stack.router.files.all).unwrap().dead = true,
                6 => drop(self.stack.kill(self.top, false)),
                _ => {}
            }
            if self.guest.requests.len() < 4 && self.rng.u8(..3) == 0 {
                self.submit_random();
            }
            self.step();
        }
    }
}

#[test]
fn a_mirror_starts_on_one_leg_only_if_that_has_all_that_was_flushed() {
    const TRIALS: usize = 150;
    let started = on_mirrors(TRIALS, 2, |mut world| {
        world.faults = Faults::Any;
        world.excused = true;
        let all = world.stack.nodes[world.top].on.clone();
        assert!(world.cut_power_and_start_on(all.clone()));
        let backup = world.stack.record.stored.clone();
        assert!(world.cut_power_and_start_on(all.clone()));
        world.submit(Target::Volume(0), Op::Write, 0..1);
        world.drain();
        world.work_amid_failures();

        let record = &mut world.stack.record;
        record.medium = Medium::Writable;
        if world.rng.u8(..4) == 0 {
            record.stored = backup;
        }
        // The leg that has died is the likeliest to be stale.
        let dead = all.iter().find(|leg| world.stack.router.files.all[**leg].dead);
        let leg = *dead.filter(|_| world.rng.u8(..4) > 0).or(world.rng.choice(&all)).unwrap();
        let has_started = world.cut_power_and_start_on(vec![leg]);
        if has_started {
            world.excused = false;
            world.read_back(&HOT);
        }
        has_started
    });
    assert!((TRIALS / 10..TRIALS * 9 / 10).contains(&started), "{started} of {TRIALS} started");
}

#[test]
fn filling_a_leg_writes_nothing_to_the_others_whatever_interrupts_it() {
    on_mirrors(20, 3, |mut world| {
        world.faults = Faults::None;
        let (mirror, all) = (world.top, world.stack.nodes[world.top].on.clone());
        assert!(world.cut_power_and_start_on(all[..2].to_vec()));
        // With sums, the mirror would notice and heal what follows.
        world.go_back_to_the_first_format(true);
        assert!(world.start_on(all[..2].to_vec()));
        // Each leg gets other bytes here, behind the mirror's back.
        let place = FIRST + 2000..FIRST + 2008;
        let both = |world: &mut World, op, sectors: std::ops::Range<usize>| {
            for leg in &all[..2] {
                world.submit(Target::Leg(*leg), op, sectors.clone());
                world.drain();
            }
            std::mem::take(&mut world.guest.seen)
        };
        let before = both(&mut world, Op::Write, place.clone());
        both(&mut world, Op::Flush, 0..0);

        world.stack.nodes[mirror].settings["resync_rate"] = 1_000_000.into();
        world.set_legs(mirror, all.clone());
        for _ in 0..6 {
            (0..world.rng.u32(..600)).for_each(|_| world.step());
            world.stack.now += Duration::from_millis(world.rng.u64(..3000));
            match world.rng.bool() {
                true => drop(world.stack.kill(mirror, false)),
                false => assert!(world.cut_power_and_start_on(all.clone())),
            }
        }
        world.rest();
        assert!(world.stack.is_healthy(mirror));
        assert!(both(&mut world, Op::Read, place) == before, "a leg in sync was overwritten");
        true
    });
}

#[test]
fn legs_that_run_out_of_space_change_no_read_and_end_up_alike() {
    on_mirrors(24, 2, |mut world| {
        world.faults = Faults::None;
        world.crowded = true;
        world.guest.strays = 50;
        let (mirror, all) = (world.top, world.stack.nodes[world.top].on.clone());
        // So that the legs still differ from the power cut when they fill up.
        world.stack.nodes[mirror].settings["resync_rate"] = 1_000_000.into();
        let work = |world: &mut World| {
            for _ in 0..world.rng.u32(100..600) {
                if world.guest.requests.len() < 4 {
                    world.submit_random();
                }
                world.step();
            }
        };
        assert!(world.cut_power_and_start_on(all.clone()));
        work(&mut world);
        assert!(world.cut_power_and_start_on(all));
        for _ in 0..4 {
            world.read_back(&HOT);
            world.stack.router.files.all.iter_mut().for_each(|it| it.full = world.rng.bool());
            work(&mut world);
            world.stack.now += Duration::from_millis(world.rng.u64(..1500));
        }
        world.stack.router.files.all.iter_mut().for_each(|device| device.full = false);
        world.read_back(&HOT);
        world.compare_legs(true);
        true
    });
}

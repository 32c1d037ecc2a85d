//! Legs with different pasts: one that was restored from a backup and used, and one that a second
//! host has taken over.

use std::time::Duration;

use vblk_function::control::Force;
use vblk_ring::Op;

use super::trials::{FIRST, on_mirrors};
use crate::guest::{HOT, Target};
use crate::world::{Faults, SECTORS, Tally, World};

/// The device that both hosts can reach.
const SHARED: usize = 0;

impl World {
    /// Runs of the stack that each flush a write, and then end in any way.
    fn run_a_few_times_on(&mut self, legs: &[usize], missing: Option<usize>) {
        for _ in 0..self.rng.u8(1..4) {
            self.cut_power();
            missing.into_iter().for_each(|leg| self.stack.router.files.all[leg].dead = true);
            assert!(self.start_on(legs.to_vec()));
            self.finish(0, Op::Write, 0..8);
            self.finish(0, Op::Flush, 0..0);
            match self.rng.u8(..4) {
                0 => self.shut_down(),
                1 => self.rest(),
                2 => drop(self.stack.kill(self.top, false)),
                _ => self.stack.now += Duration::from_secs(6),
            }
            (0..self.rng.u32(..300)).for_each(|_| self.step());
        }
    }

    /// What each leg holds once the machine is off.
    fn data_after_a_power_cut(&mut self) -> Vec<Vec<u8>> {
        self.cut_power();
        let devices = self.stack.router.files.all.iter();
        devices.map(|device| device.peek(FIRST..FIRST + SECTORS).to_vec()).collect()
    }

    /// A second host that has only the shared leg, and is about to force it.
    fn second_host(&mut self) -> Self {
        let mut second = Self::new(self.seed.0, Tally::default());
        second.rng = self.rng.fork();
        second.stack.now = self.stack.now;
        second.stack.host_name = "there";
        let mirror = &mut second.stack.nodes[self.top];
        mirror.on = vec![SHARED];
        mirror.settings = self.stack.nodes[self.top].settings.clone();
        mirror.is_far = self.stack.nodes[self.top].is_far;
        mirror.force = Some(Force { leg: format!("node{SHARED}"), is_preview: false });
        second.stack.start_over();
        second
    }

    /// Lets `second` work for a while, with this host's shared device in the place of its own.
    fn lend_to(&mut self, second: &mut Self, work: impl FnOnce(&mut Self)) {
        let swap = |one: &mut Self, other: &mut Self| {
            let [one, other] = [one, other].map(|it| &mut it.stack.router.files.all[SHARED]);
            std::mem::swap(one, other);
        };
        swap(self, second);
        work(second);
        swap(self, second);
    }

    /// Starts as the first host. No driver watches the shared leg, so the mirror has to.
    fn start_with_a_shared_leg(&mut self) -> Vec<usize> {
        let (mirror, legs) = (self.top, self.stack.nodes[self.top].on.clone());
        self.stack.nodes[mirror].is_far = true;
        (self.faults, self.excused) = (Faults::Any, true);
        self.run_a_few_times_on(&legs, None);
        legs
    }

    /// Within one of these ticks, a host finishes the I/O that it has begun.
    fn tick(&mut self, is_writing: bool) {
        self.stack.now += Duration::from_millis(250);
        if is_writing {
            self.submit(Target::Volume(0), Op::Write, 0..8);
        }
        while self.advance() {}
    }

    /// Runs as the first host until a second one serves the shared leg. During the takeover, the
    /// guest skips `pauses` percent of its writes.
    fn be_replaced_while_running(&mut self, pauses: u8) {
        let legs = self.start_with_a_shared_leg();
        assert!(self.cut_power_and_start_on(legs));
        (0..self.rng.u8(..40)).for_each(|_| self.tick(true));

        let mut second = self.second_host();
        while !second.stack.is_up(second.top) {
            second.stack.now = self.stack.now;
            self.lend_to(&mut second, |second| while second.advance() {});
            if !second.stack.is_up(second.top) {
                let is_writing = self.rng.u8(..100) >= pauses;
                self.tick(is_writing);
            }
        }
    }

    fn writes_to_the_shared_leg(&self) -> u64 {
        self.stack.router.files.all[SHARED].writes()
    }
}

#[test]
fn a_restored_leg_that_was_written_and_the_newer_leg_never_overwrite_each_other() {
    on_mirrors(60, 2, |mut world| {
        let legs = vec![0, 1];
        world.stack.nodes[world.top].is_far = false;
        (world.faults, world.excused) = (Faults::Any, true);
        world.run_a_few_times_on(&legs, None);
        world.cut_power();
        let restored = world.rng.usize(..2);
        let leg = world.stack.router.files.all[restored].clone();
        let record = world.stack.record.stored.clone();
        world.run_a_few_times_on(&legs, None);

        world.cut_power();
        world.stack.router.files.all[restored] = leg;
        world.stack.record.stored = record;
        world.run_a_few_times_on(&legs, Some(1 - restored));

        let before = world.data_after_a_power_cut();
        assert!(!world.cut_power_and_start_on(legs), "it has chosen one of the two pasts");
        assert!(world.data_after_a_power_cut() == before, "a leg was overwritten");
        true
    });
}

#[test]
fn a_leg_that_is_restored_under_a_running_mirror_never_passes_for_current() {
    on_mirrors(24, 2, |mut world| {
        let legs = vec![0, 1];
        world.stack.nodes[world.top].is_far = false;
        world.faults = Faults::Any;
        world.run_a_few_times_on(&legs, None);
        world.cut_power();
        let restored = world.rng.usize(..2);
        let backup = world.stack.router.files.all[restored].clone();
        assert!(world.start_on(legs.clone()));
        world.finish(0, Op::Write, 0..8);
        world.rest();

        world.stack.router.files.all[restored] = backup;
        world.finish(0, Op::Write, 4000..4008);
        world.finish(0, Op::Flush, 0..0);
        world.rest();
        assert!(world.cut_power_and_start_on(legs));
        world.read_back(&HOT);
        world.compare_legs(true);
        true
    });
}

#[test]
fn a_host_that_starts_again_after_a_failover_writes_no_leg() {
    on_mirrors(24, 2, |mut first| {
        let legs = first.start_with_a_shared_leg();
        first.cut_power();
        let mut second = first.second_host();
        first.lend_to(&mut second, |second| {
            second.run_until(|world| world.stack.is_up(world.top));
            second.stack.nodes[second.top].force = None;
            if second.rng.bool() {
                second.run_a_few_times_on(&[SHARED], None);
            }
            second.cut_power();
        });
        if first.rng.bool() {
            first.stack.record.stored.forget_notes();
        }
        let (writes, data) = (first.writes_to_the_shared_leg(), first.data_after_a_power_cut());
        for legs in [&legs[..], &legs[1..], &legs[..]] {
            assert!(!first.cut_power_and_start_on(legs.to_vec()), "the first host has started");
        }
        assert_eq!(first.writes_to_the_shared_leg(), writes);
        assert!(first.data_after_a_power_cut() == data, "a leg was overwritten");

        // It goes on apart, and does not even mend a copy of the second host's header.
        first.stack.router.files.all[SHARED].bad_sector = Some(0);
        first.stack.nodes[first.top].force = Some(Force { leg: "node1".into(), is_preview: false });
        assert!(first.start_on(legs.clone()));
        first.stack.nodes[first.top].force = None;
        first.run_a_few_times_on(&legs, None);
        assert_eq!(first.writes_to_the_shared_leg(), writes);
        true
    });
}

#[test]
fn a_running_host_has_stopped_writing_by_the_time_that_its_successor_serves() {
    on_mirrors(24, 2, |mut first| {
        let pauses = [0, 50, 95][first.rng.usize(..3)];
        first.be_replaced_while_running(pauses);
        let writes = first.writes_to_the_shared_leg();
        (0..60).for_each(|_| first.tick(true));
        assert_eq!(first.writes_to_the_shared_leg(), writes, "both hosts write the leg");
        assert!(!first.stack.is_healthy(first.top));
        true
    });
}

#[test]
fn a_host_that_was_replaced_while_idle_writes_no_header_when_it_stops() {
    on_mirrors(24, 2, |mut first| {
        first.be_replaced_while_running(100);
        let writes = first.writes_to_the_shared_leg();
        first.shut_down();
        assert_eq!(first.writes_to_the_shared_leg(), writes, "both hosts write the leg");
        true
    });
}

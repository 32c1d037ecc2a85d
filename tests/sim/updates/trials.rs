//! Updates in the situations that a random run does not set up: beside long jobs, cut short at each
//! step, and on a pool with thousands of volumes.

use vblk_ring::Op;

use crate::config::Kind;
use crate::device::SECTOR;
use crate::growth::VOLUME;
use crate::guest::{HOT, Target};
use crate::legs::trials::{FIRST, on_mirrors};
use crate::space::calm_worlds;
use crate::world::{Faults, SECTORS, World};

impl World {
    /// Lets the stack work until the top node has answered an update.
    fn finish_an_update(&mut self) {
        let done = self.stack.nodes[self.top].offers.updates;
        let now = self.stack.now;
        self.run_until(|world| world.stack.nodes[world.top].offers.updates > done);
        assert_eq!(self.stack.now, now, "the update has waited for time to pass");
    }

    /// Grows a mirror's legs by 1 MiB, in which each has other bytes.
    fn grow_the_legs_apart(&mut self) {
        let end = self.stack.router.files.all[0].sectors();
        self.grow_each_file_by(1 << 20);
        for (device, number) in self.stack.router.files.all.iter_mut().zip(0..) {
            device.plant(end + 1000, &[number; 512]);
        }
    }

    fn add_volumes(&mut self, names: impl IntoIterator<Item = String>) {
        let pool = &mut self.stack.nodes[self.top];
        for name in names {
            pool.volumes.insert(name.clone(), VOLUME);
            pool.exports.push(name);
        }
    }

    fn count_writes(&self) -> u64 {
        self.stack.router.files.all.iter().map(|device| device.writes()).sum()
    }
}

#[test]
fn a_scrub_goes_on_while_its_mirror_grows_and_ends_by_a_new_rate() {
    on_mirrors(6, 2, |mut world| {
        world.faults = Faults::None;
        // The first window then takes days.
        world.stack.nodes[world.top].settings["resync_rate"] = 1.into();
        world.boot(true);
        world.finish(0, Op::Write, 0..SECTORS);
        world.scrub();
        while world.advance() {}
        let size = world.stack.edge(world.top, 0).size;
        world.grow_the_legs_apart();
        world.finish_an_update();
        assert!(world.stack.edge(world.top, 0).size > size + (900 << 10));
        assert_eq!(world.tally.scrubs, 0);

        world.stack.nodes[world.top].settings["resync_rate"].take();
        world.stack.reload();
        world.rest();
        assert_eq!(world.tally.scrubs, 1);
        world.compare_legs(true);
        world.read_back(&HOT);
        true
    });
}

#[test]
fn a_mirror_that_grows_keeps_its_size_and_heals_wherever_the_power_fails() {
    let cut_short = on_mirrors(120, 2, |mut world| {
        world.faults = Faults::None;
        world.boot(true);
        world.finish(0, Op::Write, 0..8);
        world.rest();
        let size = world.stack.edge(world.top, 0).size;
        world.grow_the_legs_apart();
        for _ in 0..world.rng.u32(..40).pow(2) {
            if world.stack.edge(world.top, 0).size == size {
                world.step();
            }
        }
        let is_cut_short = world.stack.edge(world.top, 0).size == size;
        // Without one of its legs it cannot grow at its start, and so shows what it had stored.
        let legs = world.stack.nodes[world.top].on.clone();
        world.excused = true;
        world.cut_power();
        world.stack.router.files.all[legs[1]].dead = !is_cut_short;
        world.start_on(legs.clone());
        world.excused = false;
        assert!(world.cut_power_and_start_on(legs));
        world.compare_legs(true);
        is_cut_short
    });
    assert!((12..108).contains(&cut_short), "{cut_short} of 120 were cut short");
}

#[test]
fn a_mirror_that_grows_by_zeros_has_durably_cleared_its_old_sums_before_any_header_says_so() {
    on_mirrors(12, 2, |mut world| {
        world.faults = Faults::None;
        world.boot(true);
        world.finish(0, Op::Write, 0..8);
        world.rest();
        let size = world.stack.edge(world.top, 0).size;
        let first = FIRST + usize::try_from(size / SECTOR).unwrap();
        let has_old_sums = |world: &World| {
            let legs = &world.stack.router.files.all;
            legs.iter().any(|leg| leg.peek(first..first + 8).iter().any(|byte| *byte != 0))
        };
        assert!(has_old_sums(&world));
        world.grow_each_file_by(1 << 20);
        while world.stack.edge(world.top, 0).size == size {
            world.step();
            for leg in &world.stack.router.files.all {
                assert!(!(leg.has_unflushed(0..16) && leg.has_unflushed(first..first + 8)));
            }
        }
        assert!(!has_old_sums(&world));
        true
    });
}

#[test]
fn a_pool_of_16384_volumes_writes_no_more_for_another_than_an_empty_one() {
    let is_bare = |world: &World| world.top == 1 && world.has(Kind::Snap);
    let mut world = calm_worlds(is_bare).next().unwrap();
    let add_one = |world: &mut World, name: &str| {
        let before = world.count_writes();
        world.add_volumes([name.to_owned()]);
        world.stack.reload();
        world.finish_an_update();
        let pool = &world.stack.nodes[1];
        assert!(pool.offers.geometry.last().unwrap().as_ref().is_ok_and(|it| it.fresh));
        world.count_writes() - before
    };
    let first = add_one(&mut world, "first");

    world.add_volumes((4..16_384).map(|number| format!("v{number}")));
    let before = world.count_writes();
    assert!(world.cut_power_and_start_on(vec![0]));
    let leaves = 16_384u64.div_ceil(28);
    // Each leaf of the directory is written once to take its space, and once with its entries.
    assert!(world.count_writes() - before < 3 * leaves * 8, "it has stored them one by one");
    add_one(&mut world, "last");
    // Its directory has two more levels now.
    assert!(add_one(&mut world, "beyond") <= first + 3 * 8, "{first} sectors sufficed at first");

    world.stack.nodes[1].volumes.clear();
    assert!(world.cut_power_and_start_on(vec![0]));
    assert!(world.stack.serves(1, 16_385));
    world.submit(Target::Added(16_384), Op::Read, 0..8);
    world.drain();
}

//! Stacks whose files are on a file system that fills up.

use std::time::Duration;

use vblk_ring::Op;

use crate::config::Kind;
use crate::guest::Target;
use crate::world::{Faults, SECTORS, Tally, World};

/// Booted worlds without faults, and without mirrors, whose legs have rules of their own.
pub fn calm_worlds(suits: impl Fn(&World) -> bool) -> impl Iterator<Item = World> {
    let worlds = (500..).map(|seed| World::new(seed, Tally::default()));
    let is_calm = move |world: &World| {
        world.faults == Faults::None && !world.tight && !world.has(Kind::Mirror) && suits(world)
    };
    worlds.filter(is_calm).map(|mut world| {
        world.crowded = false;
        world.boot(true);
        world
    })
}

impl World {
    pub fn has(&self, kind: Kind) -> bool {
        self.stack.nodes.iter().any(|node| node.kind == kind)
    }

    /// Whether a pool's metadata can find no space, although it has taken that in advance.
    pub fn may_starve(&self) -> bool {
        self.crowded && (self.stack.router.files.all[0].copies_on_write || self.has(Kind::Mirror))
    }

    fn set_full(&mut self, is_full: bool) {
        self.stack.router.files.all.iter_mut().for_each(|device| device.full = is_full);
    }

    fn allocated(&self) -> usize {
        self.stack.router.files.all.iter().map(|device| device.allocated()).sum()
    }

    /// Lets time pass, without giving up on any request.
    fn pass(&mut self, seconds: u32) {
        for _ in 0..4 * seconds {
            (0..5000).for_each(|_| self.step());
            self.stack.now += Duration::from_millis(250);
        }
    }

    pub fn finish(&mut self, volume: usize, op: Op, sectors: std::ops::Range<usize>) {
        self.submit(Target::Volume(volume), op, sectors);
        self.drain();
    }

    fn fails_when_full(&self) -> bool {
        self.stack.nodes.iter().any(|node| node.settings["fail_when_full"] == true)
    }
}

#[test]
fn writes_wait_for_a_full_file_system_and_go_on_by_themselves() {
    for mut world in calm_worlds(|world| !world.fails_when_full()).take(12) {
        world.finish(0, Op::Write, 0..64);
        world.set_full(true);
        for first in (1024..2048).step_by(256) {
            world.submit(Target::Volume(0), Op::Write, first..first + 256);
        }
        world.submit(Target::Volume(0), Op::Read, 0..64);
        world.pass(2);
        assert_eq!(world.guest.requests.len(), 4, "the writes wait, and the read does not");
        world.set_full(false);
        world.pass(4);
        assert!(world.guest.requests.is_empty());
        assert_eq!(world.stack.router.deadline(), None, "the router would wake for nothing");
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
    }
}

#[test]
fn a_pool_on_a_full_file_system_starts_deletes_and_stops() {
    let suits =
        |world: &World| world.pool.is_some() && !world.stack.router.files.all[0].copies_on_write;
    for (mut world, turn) in calm_worlds(suits).zip(0..12) {
        world.stack.router.files.all.iter_mut().for_each(|it| it.honours_discards = true);
        world.finish(0, Op::Write, 0..SECTORS);
        world.take_snapshots(0..1);
        world.run_until(|world| world.snapshots.is_idle());
        world.finish(0, Op::Write, 0..SECTORS / 2);
        // A power cut may otherwise take all of that write, and leave the deletion nothing to free.
        if turn % 3 == 2 {
            world.finish(0, Op::Flush, 0..0);
        }
        world.set_full(true);
        // This is given up, as by a client that leaves. Nothing else may fail.
        world.crowded = true;
        world.finish(0, Op::Write, SECTORS / 2..SECTORS);
        world.crowded = false;
        match turn % 3 {
            0 => {}
            1 => world.boot(false),
            _ => world.boot(true),
        }
        world.finish(0, Op::Flush, 0..0);
        let before = world.allocated();
        world.delete(0);
        let listing = world.list_at_rest();
        assert_eq!((world.tally.deletes, listing.deleting), (1, 0));
        // Crypt may keep discards from the devices.
        let freed = before - world.allocated();
        assert!(freed > SECTORS / 4 || world.has(Kind::Crypt), "{freed} sectors were given back");
        world.shut_down();
        world.boot(true);
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
    }
}

#[test]
fn a_change_that_finds_no_space_for_its_metadata_is_not_acknowledged_until_it_does() {
    let suits = |world: &World| {
        let copies_on_write = world.stack.router.files.all[0].copies_on_write;
        world.pool == Some(world.top) && copies_on_write && !world.fails_when_full()
    };
    for mut world in calm_worlds(suits).take(4) {
        world.finish(0, Op::Write, 0..64);
        world.set_full(true);
        world.submit(Target::Volume(0), Op::Unmap, 0..64);
        world.pass(2);
        assert_eq!(world.guest.requests.len(), 1);
        assert!(!world.stack.is_healthy(world.top));
        world.set_full(false);
        world.pass(3);
        assert!(world.guest.requests.is_empty() && world.stack.is_healthy(world.top));
        world.boot(false);
        world.finish(0, Op::Read, 0..64);
    }
}

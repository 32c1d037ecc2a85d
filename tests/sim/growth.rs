//! Grows files and volumes while the stack is in use. The functions above hear of that by updates,
//! or from their start if they die first.

use vblk_ring::Op;

use crate::config::Kind;
use crate::device::SECTOR;
use crate::guest::Target;
use crate::snapshots::VOLUMES;
use crate::world::{Faults, SECTORS, Tally, World};

pub const VOLUME: u64 = SECTORS as u64 * SECTOR;

impl World {
    /// Above crypt, what a mirror's legs grow by differs from leg to leg.
    pub fn grow_the_files(&mut self) {
        if self.tight || !self.changes_legs || !self.stack.is_settled() {
            return;
        }
        let more = SECTOR * self.rng.u64(1..200);
        self.grow_each_file_by(more);
        self.tally.grown_stacks += 1;
    }

    pub fn grow_each_file_by(&mut self, more: u64) {
        let mut devices = self.stack.router.files.all.iter_mut();
        for node in &mut self.stack.nodes {
            if let Kind::File(size) = &mut node.kind {
                *size += more;
                devices.next().unwrap().grow(*size);
            }
        }
        self.stack.reload();
    }

    pub fn grow_something(&mut self) {
        if self.rng.bool() {
            // Each of these takes a deeper map with some size of cluster.
            let size = VOLUME << [1, 3, 10][self.rng.usize(..3)];
            let volumes = &mut self.stack.nodes[self.pool.unwrap()].volumes;
            let volume = volumes.get_mut(VOLUMES[self.rng.usize(..2)]).unwrap();
            *volume = size.max(*volume);
            self.stack.reload();
            self.tally.grown_volumes += 1;
        } else if self.rng.u8(..4) == 0 {
            self.grow_the_pool(24 * VOLUME);
        } else {
            let more = SECTOR * self.rng.u64(1..256);
            self.grow_the_pool(more);
        }
    }

    /// The file that the pool is straight on.
    fn file_of_the_pool(&self) -> Option<(usize, u64)> {
        let file = self.stack.nodes[self.pool?].on[0];
        let Kind::File(size) = self.stack.nodes[file].kind else { return None };
        Some((file, size))
    }

    fn grow_the_pool(&mut self, more: u64) {
        if self.file_of_the_pool().is_some_and(|(_, size)| size < 25 * VOLUME) {
            self.grow_each_file_by(more);
            self.tally.grown_pools += 1;
        }
    }

    /// Notes when a pool that was too small has taken on enough room for all that it may get.
    pub fn watch_the_pool_grow(&mut self) {
        if let Some(pool) = self.pool.filter(|pool| self.tight && self.stack.is_up(*pool))
            && self.stack.nodes[pool].offers.child_size >= 24 * VOLUME
        {
            self.snapshots.grown_at.get_or_insert(self.clock);
        }
    }

    /// Each volume has the size that was last asked for, and what was added reads as zeros.
    pub fn check_the_growth(&mut self) {
        let Some(pool) = self.pool else { return };
        for (disk, name) in VOLUMES.iter().enumerate() {
            let wanted = self.stack.nodes[pool].volumes[*name];
            let size = self.stack.edge(pool, disk).size;
            assert!(size == wanted || (self.tight && self.snapshots.grown_at.is_none()));
            if size > VOLUME && pool == self.top {
                let end = usize::try_from(size / SECTOR).unwrap();
                for first in [SECTORS, end - 64] {
                    self.submit(Target::Added(disk), Op::Read, first..first + 64);
                }
            }
        }
        self.drain();
    }
}

#[test]
fn writes_that_wait_in_a_full_pool_go_on_once_it_is_grown() {
    let suits = |world: &World| {
        let waits = |pool: usize| world.stack.nodes[pool].settings["fail_when_full"] == false;
        world.tight
            && world.faults == Faults::None
            && world.file_of_the_pool().is_some()
            && world.pool.is_some_and(waits)
    };
    for mut world in (0..).map(|seed| World::new(seed, Tally::default())).filter(suits).take(8) {
        world.boot(true);
        for first in (0..SECTORS).step_by(256) {
            world.submit(Target::Volume(0), Op::Write, first..first + 256);
        }
        let run = |world: &mut World| (0..300_000).for_each(|_| world.step());
        run(&mut world);
        assert!(!world.guest.requests.is_empty() && !world.stack.is_healthy(world.pool.unwrap()));
        world.grow_the_pool(4 * VOLUME);
        run(&mut world);
        assert!(world.guest.requests.is_empty() && world.tally.full == 0);
        world.boot(false);
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
        world.check_for_leaks();
    }
}

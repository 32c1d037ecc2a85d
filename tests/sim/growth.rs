//! Grows the pool and its volumes as a reload does: by a kill, and a successor that is given more.

use vblk_ring::Op;

use crate::device::SECTOR;
use crate::guest::Target;
use crate::snapshots::VOLUMES;
use crate::stack::Kind;
use crate::world::{Faults, SECTORS, Tally, World};

const VOLUME: u64 = SECTORS as u64 * SECTOR;

impl World {
    pub fn reload_the_pool(&mut self) {
        let pool = self.pool.unwrap();
        self.stack.nodes[pool].situation.is_reloaded = true;
        self.kill(pool);
    }

    pub fn grow_something(&mut self) {
        if self.rng.bool() {
            // Each of these takes a deeper map with some size of cluster.
            let size = VOLUME << [1, 3, 10][self.rng.usize(..3)];
            let volumes = &mut self.stack.nodes[self.pool.unwrap()].situation.volumes;
            let volume = volumes.get_mut(VOLUMES[self.rng.usize(..2)]).unwrap();
            *volume = size.max(*volume);
            self.tally.grown_volumes += 1;
            self.reload_the_pool();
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
        let Some((file, size)) = self.file_of_the_pool().filter(|(_, size)| *size < 25 * VOLUME)
        else {
            return;
        };
        let (node, size) = (&mut self.stack.nodes[file], size + more);
        node.kind = Kind::File(size);
        node.geometry[0].as_mut().unwrap().size = size;
        self.stack.router.files.all[0].grow(size);
        self.tally.grown_pools += 1;
        self.reload_the_pool();
        if size >= 24 * VOLUME {
            self.snapshots.grown_at.get_or_insert(self.clock);
        }
    }

    /// Each volume has the size that was last asked for, and what was added reads as zeros.
    pub fn check_the_growth(&mut self) {
        let Some(pool) = self.pool else { return };
        for (disk, name) in VOLUMES.iter().enumerate() {
            let wanted = self.stack.nodes[pool].situation.volumes[*name];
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

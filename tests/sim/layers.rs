//! Races requests through caches, which no guest of the model does: its own never overlap.

use vblk_ring::Op;

use crate::guest::Target;
use crate::stack::Kind;
use crate::world::World;

const SECTORS: usize = 48;

impl World {
    /// Whatever overlapped or failed, a cache at rest reads as its child does. This writes over
    /// what the nodes above have stored, so it comes last.
    pub fn race_through_a_cache(&mut self) {
        let nodes = &self.stack.nodes;
        let Some(cache) = nodes.iter().position(|it| it.kind == Kind::Cache) else { return };
        let child = nodes[cache].on[0];
        // Nodes are built from the bottom, so the first cache's file is the first device.
        let may_fail = matches!(nodes[child].kind, Kind::File(_));
        self.rest();
        self.guest.flushes = false;
        self.excused |= may_fail;
        for _ in 0..40 {
            for _ in 0..self.rng.u8(1..6) {
                if may_fail && self.rng.u8(..16) == 0 {
                    self.stack.router.files.all[0].errors = 1;
                }
                let ops = [Op::Read, Op::Read, Op::Write, Op::Write, Op::Unmap, Op::Discard];
                let (op, first) = (self.rng.choice(ops).unwrap(), self.rng.usize(..SECTORS));
                let end = self.rng.usize(first + 1..=SECTORS);
                self.submit(Target::Leg(cache), op, first..end);
                (0..self.rng.u8(..12)).for_each(|_| self.step());
                if self.rng.u8(..40) == 0 {
                    self.stack.kill(cache, false);
                }
            }
            self.drain();
            self.stack.router.files.all[0].errors = 0;
            // Small reads, as one sector that is not cached would send a large one below.
            for _ in 0..6 {
                let first = self.rng.usize(..SECTORS - 1);
                self.guest.seen.clear();
                self.submit(Target::Leg(cache), Op::Read, first..first + 2);
                self.submit(Target::Leg(child), Op::Read, first..first + 2);
                self.drain();
                assert!(self.guest.seen[0] == self.guest.seen[1], "sector {first} is stale");
            }
            self.tally.races += 1;
        }
    }

    /// As the supervisor does for a rollback, which changes a volume behind their backs.
    pub fn restart_the_caches_above(&mut self, node: usize) {
        for above in node..self.stack.nodes.len() {
            if self.stack.nodes[above].kind == Kind::Cache {
                self.stack.kill(above, false);
            }
        }
    }
}

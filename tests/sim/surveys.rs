//! Judges what the pool says of itself: `check`, `diff` and `list`.

use serde_json::{Value as Json, json};
use vblk_snap::{Listing, Page};

use crate::device::SECTOR;
use crate::guest::Target;
use crate::model::{Model, Value};
use crate::snapshots::{Command, DIED, VOLUMES};
use crate::stack::CHECK;
use crate::world::{SECTORS, World};

/// All that either side of a diff may hold while that runs.
pub struct Comparison {
    sides: [(Target, Model); 2],
    offset: u64,
    cluster_size: u64,
}

impl Comparison {
    pub fn begin_write(&mut self, target: Target, sector: usize, value: Value) {
        let sides = self.sides.iter_mut().filter(|(side, _)| *side == target);
        sides.for_each(|(_, model)| model.begin_write(sector, value));
    }

    pub fn judge(&self, Page { ranges, next }: &Page) {
        let [(_, one), (_, other)] = &self.sides;
        let end = |at: usize| ranges[at].offset + ranges[at].length;
        assert!(next.is_none() && (1..ranges.len()).all(|at| end(at - 1) < ranges[at].offset));
        let per_cluster = usize::try_from(self.cluster_size / SECTOR).unwrap();
        let mut listed = 0;
        for (sector, byte) in (0..SECTORS).zip((0..).step_by(512)) {
            if ranges.iter().any(|it| (it.offset..it.offset + it.length).contains(&byte)) {
                let mut cluster = (sector - sector % per_cluster..).take(per_cluster);
                let is_written = cluster.any(|it| one.is_touched(it) || other.is_touched(it));
                assert!(is_written && byte >= self.offset, "sector {sector} is in {ranges:?}");
                listed += SECTOR;
            } else if byte >= self.offset {
                assert!(one.may_equal(other, sector), "sector {sector} is not in {ranges:?}");
            }
        }
        assert_eq!(listed, ranges.iter().map(|it| it.length).sum::<u64>(), "{ranges:?}");
    }
}

impl World {
    pub fn start_a_check(&mut self) {
        let Some(pool) = self.pool.filter(|pool| self.stack.is_up(*pool)) else { return };
        if !std::mem::replace(&mut self.snapshots.is_checking, true) {
            self.stack.command(pool, CHECK, "check", Json::Null);
        }
    }

    pub fn judge_the_check(&mut self, reply: Result<Json, String>) {
        self.snapshots.is_checking = false;
        match reply {
            Ok(found) => {
                assert_eq!(found, json!({"problems": []}));
                self.tally.checks += 1;
            }
            Err(error) if error.contains(DIED) => {}
            Err(error) if error.contains("changed too much") => assert!(self.tight || self.crowded),
            Err(error) => assert!(self.excused && !error.contains("damaged"), "{error}"),
        }
    }

    pub fn start_a_diff(&mut self) {
        let volumes = (0..self.models.len()).map(Target::Volume);
        let all: Vec<_> =
            volumes.chain(self.known_snapshots().into_iter().map(Target::Snapshot)).collect();
        let targets = [(); 2].map(|()| *self.rng.choice(&all).unwrap());
        let names = targets.map(|target| match target {
            Target::Volume(disk) => VOLUMES[disk].to_owned(),
            Target::Snapshot(index) => self.snapshots.all[index].name.clone(),
            _ => unreachable!(),
        });
        let offset = if self.rng.bool() { 0 } else { self.rng.u64(..SECTORS as u64) * SECTOR };
        let geometry = self.stack.nodes[self.pool.unwrap()].offers.geometry[0].as_ref().unwrap();
        let cluster_size = geometry.granularity.into();
        let sides = targets.map(|target| (target, self.model_of(target).unwrap().clone()));
        let command = Command::Diff(Box::new(Comparison { sides, offset, cluster_size }));
        self.command(command, "diff", json!({"names": names, "offset": offset}));
    }

    pub fn list_at_rest(&mut self) -> Listing {
        self.run_until(|world| world.snapshots.is_idle());
        self.rest();
        self.command(Command::List, "list", Json::Null);
        self.run_until(|world| world.listing.is_some());
        self.listing.take().unwrap()
    }
}

//! Takes and deletes snapshots, and knows which of them must exist.

use serde_json::{Value as Json, json};
use vblk_function::control::Order;
use vblk_snap::Listing;

use crate::model::{Model, Value};
use crate::world::World;

const MOST: usize = 4;
pub const VOLUMES: [&str; 2] = ["one", "two"];

pub struct Snapshot {
    name: String,
    /// `None` after a command that was cut short.
    exists: Option<bool>,
    pub model: Model,
    /// The disk whose writes may still reach it.
    taking: Option<usize>,
}

#[derive(Default)]
pub struct Snapshots {
    pub all: Vec<Snapshot>,
    /// Those that the command under way is about, and whether they exist after it.
    command: Option<(Vec<usize>, bool)>,
}

impl Snapshots {
    pub fn is_idle(&self) -> bool {
        self.command.is_none()
    }

    pub fn begin_write(&mut self, disk: usize, sector: usize, value: Value) {
        for snapshot in self.all.iter_mut().filter(|it| it.taking == Some(disk)) {
            snapshot.model.begin_write(sector, value);
        }
    }

    pub fn end_command(&mut self, succeeded: bool) {
        let Some((concerned, exists)) = self.command.take() else { return };
        for index in concerned {
            let snapshot = &mut self.all[index];
            (snapshot.exists, snapshot.taking) = (succeeded.then_some(exists), None);
            snapshot.model.freeze();
        }
    }
}

impl World {
    fn command(&mut self, pool: usize, method: &str, params: Json) {
        self.stack.order(pool, Order::Command { id: 0, method: method.into(), params });
    }

    pub fn take_or_delete_a_snapshot(&mut self) {
        let is_free = |pool: &usize| self.stack.is_up(*pool) && self.snapshots.is_idle();
        let Some(pool) = self.pool.filter(is_free) else { return };
        let all = &mut self.snapshots.all;
        let living = || (0..all.len()).filter(|index| all[*index].exists != Some(false));
        let unused = living().filter(|it| !self.stack.nodes[pool].exports.contains(&all[*it].name));
        let (count, unused) = (living().count(), self.rng.choice(unused.collect::<Vec<_>>()));
        if let Some(index) = unused.filter(|_| count >= MOST || self.rng.bool()) {
            let name = all[index].name.clone();
            self.snapshots.command = Some((vec![index], false));
            self.command(pool, "delete", name.into());
        } else if count < MOST {
            let first = all.len();
            for disk in [0..1, 1..2, 0..2][self.rng.usize(..3)].clone() {
                let name = format!("{}@at{}", VOLUMES[disk], self.clock);
                let model = self.models[disk % self.models.len()].clone();
                all.push(Snapshot { name, exists: None, model, taking: Some(disk) });
            }
            let names: Vec<_> = all[first..].iter().map(|it| it.name.clone()).collect();
            self.snapshots.command = Some(((first..all.len()).collect(), true));
            self.command(pool, "create", json!({"snapshots": names, "time": 0}));
        }
    }

    pub fn hear_reply(&mut self, reply: Result<Json, String>) {
        let Some((concerned, exists)) = &self.snapshots.command else {
            return self.listing = Some(serde_json::from_value(reply.unwrap()).unwrap());
        };
        let was_unsure = self.snapshots.all[concerned[0]].exists.is_none();
        let succeeded = match reply {
            Ok(_) => true,
            Err(error) if error.contains("has no snapshot") && was_unsure => true,
            // Even a full pool deletes.
            Err(error) => {
                assert!(self.excused || self.is_wounded() || (self.tight && *exists), "{error}");
                false
            }
        };
        *(if *exists { &mut self.tally.snapshots } else { &mut self.tally.deletes }) +=
            u64::from(succeeded);
        self.snapshots.end_command(succeeded);
    }

    /// Decides which snapshots the next start serves, as a user does by editing the config.
    pub fn choose_exports(&mut self, share: f64) {
        let Some(pool) = self.pool else { return };
        let chosen = self.snapshots.all.iter().filter(|_| self.rng.f64() < share);
        let exports = &mut self.stack.nodes[pool].exports;
        exports.truncate(VOLUMES.len());
        exports.extend(chosen.map(|it| it.name.clone()));
    }

    /// The top node's export for a snapshot, if it is served.
    pub fn export_of(&self, index: usize) -> Option<usize> {
        let (snapshot, pool) = (&self.snapshots.all[index], &self.stack.nodes[self.pool?]);
        let export = pool.exports.iter().position(|name| *name == snapshot.name)?;
        let is_there = pool.geometry[export].is_ok();
        assert!(snapshot.exists.is_none_or(|exists| exists == is_there), "{}", snapshot.name);
        (is_there && self.pool == Some(self.top)).then_some(export)
    }

    /// Deletes every snapshot. None may be served, and the volumes must then hold all that is used.
    pub fn check_for_leaks(&mut self) {
        let Some(pool) = self.pool else { return };
        for index in 0..self.snapshots.all.len() {
            if self.snapshots.all[index].exists != Some(false) {
                self.snapshots.command = Some((vec![index], false));
                self.command(pool, "delete", self.snapshots.all[index].name.clone().into());
                self.run_until(|world| world.snapshots.is_idle());
            }
        }
        self.rest();
        self.command(pool, "list", Json::Null);
        self.run_until(|world| world.listing.is_some());
        let listing: Listing = self.listing.take().unwrap();
        assert_eq!((listing.volumes.len(), listing.deleting), (VOLUMES.len(), 0));
        let mapped: u64 = listing.volumes.iter().map(|it| it.mapped).sum();
        // A map has at most three nodes here, and the directory one.
        let allowed = mapped + listing.cluster_size..=mapped + 7 * listing.cluster_size;
        assert!(allowed.contains(&listing.used), "{listing:?}");
    }
}

//! Takes, clones, rolls back to and deletes snapshots, and knows which of them must exist.

use std::collections::VecDeque;

use serde_json::{Value as Json, json};
use vblk_ring::Op;
use vblk_router::Edge;
use vblk_supervisor_core::Change;

use crate::growth::VOLUME;
use crate::guest::Target;
use crate::model::{Model, Value};
use crate::stack::COMMAND;
use crate::surveys::Comparison;
use crate::world::{SECTORS, World};

const MOST: usize = 5;
pub const VOLUMES: [&str; 2] = ["one", "two"];
/// How the supervisor says that a command may or may not have taken effect.
pub const DIED: &str = "died before it answered";

/// Or a clone, which is written to whenever it is served.
pub struct Snapshot {
    pub name: String,
    /// `None` after a command that was cut short.
    pub exists: Option<bool>,
    pub model: Model,
    /// The disk that it is of, unless it is a clone.
    pub origin: Option<usize>,
    /// That disk's writes may still reach it.
    taking: bool,
}

/// Numbers are positions in `Snapshots::all`.
pub enum Command {
    Make(Vec<usize>),
    Delete(usize),
    RollBack(usize),
    Diff(Box<Comparison>),
    List,
}

/// Is done as soon as it can be.
#[derive(Clone, Copy)]
enum Step {
    Clone(usize),
    Delete(usize),
    RollBack(usize),
    Serve(usize),
}

#[derive(Default)]
pub struct Snapshots {
    pub all: Vec<Snapshot>,
    pub command: Option<Command>,
    plan: VecDeque<Step>,
    /// The exports of what has been deleted, with their names.
    pub gone: Vec<(Edge, String)>,
    pub is_checking: bool,
    /// When a pool that was too small stopped being so.
    pub grown_at: Option<u64>,
}

impl Snapshots {
    pub fn is_idle(&self) -> bool {
        self.command.is_none() && !self.is_checking
    }

    pub fn begin_write(&mut self, target: Target, sector: usize, value: Value) {
        let taking = self.all.iter_mut().filter(|it| it.taking);
        for snapshot in taking.filter(|it| it.origin.map(Target::Volume) == Some(target)) {
            snapshot.model.begin_write(sector, value);
        }
        if let Some(Command::Diff(comparison)) = &mut self.command {
            comparison.begin_write(target, sector, value);
        }
    }

    pub fn lose_power(&mut self) {
        self.all.iter_mut().filter(|it| it.origin.is_none()).for_each(|it| it.model.lose_power());
    }

    /// What the supervisor keeps clients away from, for a command that is under way or next.
    pub fn is_closed(&self, target: Target) -> bool {
        let is_origin = |index: usize| self.all[index].origin.map(Target::Volume) == Some(target);
        let for_command = match self.command {
            Some(Command::RollBack(index)) => is_origin(index),
            Some(Command::Delete(index)) => target == Target::Snapshot(index),
            _ => false,
        };
        for_command || self.plan.front().is_some_and(|step| self.closes(*step) == Some(target))
    }

    fn closes(&self, step: Step) -> Option<Target> {
        match step {
            Step::RollBack(index) => self.all[index].origin.map(Target::Volume),
            Step::Delete(index) => Some(Target::Snapshot(index)),
            Step::Clone(_) | Step::Serve(_) => None,
        }
    }

    fn living(&self) -> Vec<usize> {
        (0..self.all.len()).filter(|index| self.all[*index].exists != Some(false)).collect()
    }
}

impl World {
    pub fn command(&mut self, command: Command, method: &str, params: Json) {
        log::info!("{method} {params}");
        self.snapshots.command = Some(command);
        self.stack.command(self.pool.unwrap(), COMMAND, method, params);
    }

    fn takes_a_command(&self) -> bool {
        self.pool.is_some_and(|pool| self.stack.is_up(pool)) && self.snapshots.command.is_none()
    }

    /// A change may give the number of a deleted snapshot's export to another volume, so it waits
    /// for the requests to those.
    fn takes_a_change(&self) -> bool {
        let mut gone = (0..self.snapshots.gone.len()).map(Target::Gone);
        !self.stack.is_changing() && !gone.any(|target| self.uses(target))
    }

    /// Whether the export of what has been deleted still leads to no other volume.
    fn is_vacant(&self, gone: usize) -> bool {
        let (edge, deleted) = &self.snapshots.gone[gone];
        let name = &self.stack.nodes[self.top].offers.names[usize::from(edge.export)];
        !self.stack.is_changing() && name.as_ref().is_some_and(|it| it.is_empty() || it == deleted)
    }

    /// The snapshots and clones that are sure to exist, and whose content is modelled.
    pub fn known_snapshots(&self) -> Vec<usize> {
        let is_known = |it: &Snapshot| {
            it.exists == Some(true) && it.origin.is_none_or(|disk| disk < self.models.len())
        };
        (0..self.snapshots.all.len()).filter(|it| is_known(&self.snapshots.all[*it])).collect()
    }

    pub fn use_the_pool(&mut self) {
        if !self.takes_a_command() || !self.snapshots.plan.is_empty() {
            return;
        }
        let (living, mut known) = (self.snapshots.living(), self.known_snapshots());
        known.retain(|index| self.snapshots.all[*index].origin.is_some());
        let (has_room, known) = (living.len() + 2 <= MOST, self.rng.choice(known));
        match self.rng.u8(..22) {
            0..2 => self.start_a_check(),
            2..4 => self.start_a_diff(),
            4 => self.grow_something(),
            5..7 => self.snapshots.plan.extend(known.map(Step::RollBack)),
            7 if has_room => self.snapshots.plan.extend(known.map(Step::Clone)),
            8..11 if has_room => {
                let disk = self.rng.usize(..self.models.len());
                self.clone_by_a_passing_snapshot(disk);
            }
            20..22 if has_room && self.takes_a_change() => self.make_a_volume(),
            11..16 if has_room => {
                let disks = [0..1, 1..2, 0..2][self.rng.usize(..3)].clone();
                self.take_snapshots(disks);
            }
            _ => self.snapshots.plan.extend(self.rng.choice(living).map(Step::Delete)),
        }
        if let Some(gone) = self.rng.choice(0..self.snapshots.gone.len())
            && self.is_vacant(gone)
        {
            let op = if self.rng.bool() { Op::Read } else { Op::Write };
            self.submit(Target::Gone(gone), op, 0..8);
        }
    }

    /// With the snapshot gone, volumes are all that share a cluster.
    pub fn clone_by_a_passing_snapshot(&mut self, disk: usize) {
        let first = self.snapshots.all.len();
        self.take_snapshots(disk..disk + 1);
        self.snapshots.plan = [Step::Clone(first), Step::Delete(first)].into();
    }

    pub fn finish_the_plan(&mut self) {
        while !self.snapshots.plan.is_empty() {
            self.rest();
            self.follow_the_plan();
        }
        self.rest();
    }

    pub fn take_snapshots(&mut self, disks: std::ops::Range<usize>) {
        let (first, all) = (self.snapshots.all.len(), &mut self.snapshots.all);
        for disk in disks {
            let name = format!("{}@at{}", VOLUMES[disk], self.clock);
            let model = self.models[disk % self.models.len()].clone();
            all.push(Snapshot { name, exists: None, model, origin: Some(disk), taking: true });
        }
        let names: Vec<_> = all[first..].iter().map(|it| it.name.clone()).collect();
        let command = Command::Make((first..all.len()).collect());
        self.command(command, "create", json!({"snapshots": names, "time": 0}));
    }

    pub fn follow_the_plan(&mut self) {
        let Some(&step) = self.snapshots.plan.front() else { return };
        if !self.takes_a_command() || self.snapshots.closes(step).is_some_and(|it| self.uses(it)) {
            return;
        }
        if !matches!(step, Step::Clone(_)) && !self.takes_a_change() {
            return;
        }
        self.snapshots.plan.pop_front();
        let all = &mut self.snapshots.all;
        match step {
            Step::Delete(index) => self.delete(index),
            Step::Clone(index) if all[index].exists == Some(true) => {
                let (name, model) = (format!("clone{}", self.clock), all[index].model.durable());
                let params = json!({"snapshot": all[index].name, "volume": name});
                all.push(Snapshot { name, exists: None, model, origin: None, taking: false });
                let clone = all.len() - 1;
                self.snapshots.plan.push_back(Step::Serve(clone));
                self.command(Command::Make(vec![clone]), "clone", params);
            }
            Step::Clone(_) => {}
            Step::RollBack(index) => self.roll_back(index),
            Step::Serve(index) => {
                self.add_export(index);
                self.stack.reload();
            }
        }
    }

    pub fn roll_back(&mut self, index: usize) {
        log::info!("rollback {}", self.snapshots.all[index].name);
        self.snapshots.command = Some(Command::RollBack(index));
        self.stack.roll_back(self.pool.unwrap(), &self.snapshots.all[index].name);
    }

    /// Adds a snapshot or a clone to the pool's exports. It takes out those of what has been
    /// deleted, and perhaps another that is not in use, so that their numbers are used again.
    fn add_export(&mut self, index: usize) {
        let is_unused = |other: &usize| !self.uses(Target::Snapshot(*other));
        let unused = self.snapshots.living().into_iter().filter(is_unused);
        let unused: Vec<_> = unused.filter(|other| self.export_of(*other).is_some()).collect();
        let dropped = self.rng.choice(unused).filter(|_| self.rng.bool());
        let exports = &mut self.stack.nodes[self.pool.unwrap()].exports;
        for (other, snapshot) in self.snapshots.all.iter().enumerate() {
            if other == index || Some(other) == dropped || snapshot.exists == Some(false) {
                exports.retain(|name| *name != snapshot.name);
            }
        }
        exports.push(self.snapshots.all[index].name.clone());
    }

    /// Has the running pool make and serve a volume, which from then on is treated as a clone is.
    fn make_a_volume(&mut self) {
        let (index, name) = (self.snapshots.all.len(), format!("made{}", self.clock));
        let model = Model::new(SECTORS, self.unwritten);
        self.stack.nodes[self.pool.unwrap()].volumes.insert(name.clone(), VOLUME);
        self.snapshots.all.push(Snapshot {
            name,
            exists: None,
            model,
            origin: None,
            taking: false,
        });
        self.snapshots.command = Some(Command::Make(vec![index]));
        self.add_export(index);
        self.stack.submit_edits(COMMAND, Change::default());
    }

    pub fn delete(&mut self, index: usize) {
        self.command(
            Command::Delete(index),
            "delete",
            self.snapshots.all[index].name.clone().into(),
        );
    }

    /// The supervisor has died, so the pool's commands may or may not have taken effect.
    pub fn lose_commands(&mut self) {
        self.snapshots.is_checking = false;
        self.end_command(false);
    }

    fn end_command(&mut self, succeeded: bool) {
        let count = u64::from(succeeded);
        match self.snapshots.command.take() {
            Some(Command::Make(concerned)) => {
                for index in concerned {
                    let made = &mut self.snapshots.all[index];
                    (made.exists, made.taking) = (succeeded.then_some(true), false);
                    made.model.freeze();
                    // Or the next start would make it, even after its deletion.
                    let volumes = &mut self.stack.nodes[self.pool.unwrap()].volumes;
                    let is_new = volumes.remove(&made.name).is_some();
                    self.stack.needs_reload |= is_new;
                    match made.origin {
                        None if is_new => self.tally.made_volumes += count,
                        Some(_) => self.tally.snapshots += count,
                        None => self.tally.clones += count,
                    }
                }
            }
            Some(Command::Delete(index)) => {
                self.snapshots.all[index].exists = None;
                if succeeded {
                    let edge = self.export_of(index).map(|it| self.stack.edge(self.top, it));
                    let name = self.snapshots.all[index].name.clone();
                    self.snapshots.gone.extend(edge.map(|edge| (edge, name)));
                    self.snapshots.all[index].exists = Some(false);
                }
                self.tally.deletes += count;
            }
            Some(Command::RollBack(index)) => {
                let Snapshot { model, origin, .. } = &self.snapshots.all[index];
                match succeeded {
                    true => self.models[origin.unwrap()] = model.durable(),
                    false => self.models[origin.unwrap()].or(model),
                }
                self.tally.rollbacks += count;
            }
            Some(Command::Diff(_) | Command::List) | None => {}
        }
    }

    pub fn hear_reply(&mut self, reply: Result<Json, String>) {
        let is_tight = self.tight && self.snapshots.grown_at.is_none();
        let succeeded = match (self.snapshots.command.as_ref().unwrap(), reply) {
            (_, Err(error)) if error.contains(DIED) => false,
            (Command::List, reply) => {
                self.listing = Some(serde_json::from_value(reply.unwrap()).unwrap());
                true
            }
            (Command::Diff(comparison), Ok(page)) => {
                comparison.judge(&serde_json::from_value(page).unwrap());
                self.tally.diffs += 1;
                true
            }
            (_, Ok(_)) => true,
            (&Command::Delete(index), Err(error)) if error.contains("it has no ") => {
                assert!(self.snapshots.all[index].exists.is_none(), "{error}");
                // A pool that cannot write has only forgotten it.
                !self.excused
            }
            // Even a full pool deletes.
            (Command::Make(_) | Command::RollBack(_), Err(error))
                if is_tight && error.contains("the pool is full") =>
            {
                false
            }
            (Command::Make(_) | Command::RollBack(_), Err(error))
                if self.crowded && error.contains("out of space") =>
            {
                false
            }
            (Command::Make(_) | Command::RollBack(_), Err(error))
                if error.contains("in time") && self.kills_often() =>
            {
                false
            }
            // Only where an overwrite needs space can a deletion lack it.
            (_, Err(error)) if error.contains("no space below") && self.may_starve() => false,
            (_, Err(error)) => {
                assert!(self.excused || self.is_wounded(), "{error}");
                false
            }
        };
        self.end_command(succeeded);
    }

    /// Decides which snapshots the next start serves, as a user does by editing the config.
    pub fn choose_exports(&mut self, share: f64) {
        let Some(pool) = self.pool else { return };
        self.guest.forget_requests_to_the_deleted();
        self.snapshots.gone.clear();
        self.stack.nodes[pool].exports.truncate(VOLUMES.len());
        for (index, snapshot) in self.snapshots.all.iter().enumerate() {
            let share = if snapshot.origin.is_some() { share } else { 1.8 * share };
            if self.rng.f64() < share || self.uses(Target::Snapshot(index)) {
                self.stack.nodes[pool].exports.push(snapshot.name.clone());
            }
        }
    }

    /// The top node's export for a snapshot, if it is served.
    pub fn export_of(&self, index: usize) -> Option<usize> {
        let (snapshot, pool) = (&self.snapshots.all[index], &self.stack.nodes[self.pool?]);
        // A change that is under way may take an export away again.
        let is_listed =
            [&pool.exports, &pool.accepted_exports].map(|it| it.contains(&snapshot.name));
        let mut names = pool.offers.names.iter().filter(|_| is_listed == [true; 2]);
        let export = names.position(|name| name.as_ref() == Some(&snapshot.name))?;
        let is_there = pool.offers.geometry[export].is_ok();
        assert!(snapshot.exists.is_none_or(|exists| exists == is_there), "{}", snapshot.name);
        (is_there && self.pool == Some(self.top)).then_some(export)
    }

    /// Deletes every snapshot and clone. Each must free what it was listed as holding alone, and
    /// the volumes must then hold all that is used.
    pub fn check_for_leaks(&mut self) {
        let Some(pool) = self.pool else { return };
        let mut listing = self.list_at_rest();
        for index in self.snapshots.living() {
            let name = format!("node{pool}/{}", self.snapshots.all[index].name);
            let listed = listing.volumes.iter().find(|it| it.name == name);
            let rest = listing.used - listed.map_or(0, |it| it.exclusive.unwrap());
            self.delete(index);
            listing = self.list_at_rest();
            assert_eq!(listing.used, rest, "without {name}");
        }
        assert_eq!((listing.volumes.len(), listing.deleting), (VOLUMES.len(), 0));
        let alone: u64 = listing.volumes.iter().map(|it| it.exclusive.unwrap()).sum();
        let mapped: u64 = listing.volumes.iter().map(|it| it.mapped).sum();
        // The directory has one node here, and a map at most four.
        assert_eq!(listing.used, alone + listing.cluster_size, "{listing:?}");
        assert!((mapped..=mapped + 8 * listing.cluster_size).contains(&alone), "{listing:?}");
        self.start_a_check();
        self.run_until(|world| world.snapshots.is_idle());
        self.tally.punches += self.stack.router.files.all.iter().map(|it| it.discards).sum::<u64>();
    }
}

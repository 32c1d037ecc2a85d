//! One run: a guest's requests and a seed's faults, interleaved at random.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use vblk_function::Health;
use vblk_function::control::Order;
use vblk_os::Slice;
use vblk_ring::{Op, Status};
use vblk_router::{Client, Completion, Submission};
use vblk_snap::Listing;

use crate::device::{SECTOR, gather};
use crate::model::{Model, Value};
use crate::stack::{Kind, Node, Stack};

/// Enough for a map of two levels with the smallest clusters.
const SECTORS: usize = 4608;
const SIZE: u64 = SECTORS as u64 * SECTOR;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub kills: u64,
    pub power_cuts: u64,
    pub leg_failures: u64,
    pub snapshots: u64,
    pub full: u64,
}

struct Request {
    disk: usize,
    op: Op,
    sectors: Range<usize>,
    data: Vec<Slice>,
    began: u64,
    write_through: bool,
    settle: bool,
}

pub struct World {
    rng: Rng,
    stack: Stack,
    top: usize,
    /// One for each export of the top node: its volumes, then its snapshots.
    models: Vec<Model>,
    volumes: usize,
    /// The snapshots that were taken since the stack last started.
    taken: Vec<(String, Model)>,
    /// The snapshot that is being taken, of the first disk.
    taking: Option<(String, Model)>,
    /// The pool of which snapshots are taken.
    pool: Option<usize>,
    snapshots_left: u8,
    guest_flushes: bool,
    encrypted: bool,
    /// The pool is too small for its volumes.
    tight: bool,
    /// Devices may run out of space for a while.
    crowded: bool,
    /// The one device that may fail, so that the others always have the data.
    victim: Option<usize>,
    requests: BTreeMap<u64, Request>,
    clock: u64,
    tally: Tally,
}

impl World {
    pub fn new(seed: u64) -> Self {
        fastrand::seed(seed);
        let mut rng = Rng::with_seed(seed);
        let mut layers = vec![Kind::Crypt, Kind::Snap, Kind::Mirror];
        rng.shuffle(&mut layers);
        layers.truncate(rng.usize(1..=4));
        let first_of = |kinds: [Kind; 2]| layers.iter().copied().find(|kind| kinds.contains(kind));
        let one_pool = first_of([Kind::Snap, Kind::Mirror]) == Some(Kind::Snap);
        let tight = one_pool && rng.u8(..4) == 0;
        let mut stack = Stack::new();
        let top = stack.build(&layers, SIZE, tight, &mut rng);
        stack.router.files.immediate = rng.u8(..4) == 0;
        let initial = if first_of([Kind::Snap, Kind::Crypt]) == Some(Kind::Crypt) {
            Value::Noise
        } else {
            Value::Zeros
        };
        let volumes = stack.nodes[top].exports.len();
        let devices = stack.router.files.all.len();
        Self {
            top,
            models: vec![Model::new(SECTORS, initial); volumes],
            volumes,
            taken: Vec::new(),
            taking: None,
            pool: stack.nodes.iter().position(|node| node.kind == Kind::Snap).filter(|_| one_pool),
            snapshots_left: 3,
            guest_flushes: true,
            encrypted: initial == Value::Noise,
            tight,
            crowded: rng.u8(..4) == 0,
            victim: (devices > 1 && rng.bool()).then(|| rng.usize(..devices)),
            requests: BTreeMap::new(),
            clock: 1,
            tally: Tally::default(),
            stack,
            rng,
        }
    }

    pub fn run(mut self, tally: Tally) -> Tally {
        self.tally = tally;
        self.boot(true);
        for _ in 0..6 {
            let depth = 1 << self.rng.u32(..6);
            self.guest_flushes = self.rng.u8(..3) > 0;
            // The moments at which order matters most are those while a flush is under way.
            let (steps, more) = (self.rng.u32(..6000), self.rng.u32(..2) * 2000);
            for step in 0..steps + more {
                if step > steps && self.stack.router.files.is_flushing() && self.rng.u8(..8) == 0 {
                    break;
                }
                self.disturb(depth);
                self.step();
            }
            self.stack.router.files.all.iter_mut().for_each(|device| device.full = false);
            if self.rng.u8(..6) == 0 {
                self.shut_down();
            }
            let power_cut = self.rng.u8(..3) > 0;
            self.boot(power_cut);
            if self.rng.bool() {
                self.compare_legs();
            }
        }
        self.scribble();
        self.compare_legs();
        self.check_for_leaks();
        self.tally
    }

    fn is_wounded(&self) -> bool {
        self.stack.router.files.all.iter().any(|device| device.dead)
    }

    /// Ends everything and starts again, perhaps with more crashes on the way. Then reads it all.
    fn boot(&mut self, mut power_cut: bool) {
        // Only a reboot tells a pool that its device has lost its cache.
        power_cut |= self.is_wounded();
        self.requests.clear();
        self.taking = None;
        for (name, model) in self.taken.drain(..).filter(|_| self.pool == Some(self.top)) {
            self.stack.nodes[self.top].exports.push(name);
            self.models.push(model);
        }
        let mut settle = false;
        loop {
            self.stack.start_over(&mut self.rng);
            if power_cut {
                for device in &mut self.stack.router.files.all {
                    device.lose_power(&mut self.rng);
                    device.dead = false;
                }
                self.models[..self.volumes].iter_mut().for_each(Model::lose_power);
                self.stack.boot += 1;
                self.tally.power_cuts += 1;
                // A leg that dies before it is in sync takes its version of a torn write along.
                settle = self.victim.is_none();
            }
            if self.rng.u8(..3) > 0 {
                break;
            }
            (0..self.rng.u32(..400)).for_each(|_| self.step());
            power_cut = self.rng.bool();
        }
        self.run_until(|world| world.stack.has_opened());
        for disk in 0..self.models.len() {
            self.submit(
                disk,
                Op::Read,
                0..SECTORS,
                settle || (disk >= self.volumes && self.victim.is_none()),
            );
        }
        self.run_until(|world| world.requests.is_empty());
    }

    fn shut_down(&mut self) {
        self.run_until(|world| world.requests.is_empty() && world.taking.is_none());
        for node in (0..self.stack.nodes.len()).rev() {
            if self.stack.is_up(node) && !self.stack.nodes[node].on.is_empty() {
                self.stack.order(node, Order::Stop);
                self.run_until(|world| !world.stack.is_up(node));
            }
        }
    }

    /// One part of the system gets a turn.
    fn step(&mut self) {
        let part = self.rng.usize(..self.stack.nodes.len() + 3);
        self.turn(part);
    }

    fn turn(&mut self, part: usize) -> bool {
        self.clock += 1;
        let worked = match part.checked_sub(self.stack.nodes.len()) {
            None => self.stack.node_turn(part, self.is_wounded() && part != self.top),
            Some(0) => {
                let finished = self.stack.router.files.finish_one(&mut self.rng);
                finished
                    .map(|(token, result)| self.stack.router.file_finished(token, result))
                    .is_some()
            }
            Some(_) => self.stack.router_turn(),
        };
        for completion in std::mem::take(&mut self.stack.router.completions) {
            self.complete(&completion);
        }
        if let Some(reply) = self.stack.replies.pop() {
            assert!(reply.is_ok() || self.tight, "{reply:?}");
            self.tally.snapshots += u64::from(reply.is_ok());
            self.taken.extend(self.taking.take().filter(|_| reply.is_ok()));
        }
        worked
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let mut waits = 0;
        while !done(self) {
            (0..8).for_each(|_| self.step());
            let parts = self.stack.nodes.len() + 2;
            let mut worked = (0..3 * parts).any(|part| self.turn(part % parts));
            self.stack.router.abandon_stalled(|_| true);
            worked |= !self.stack.router.completions.is_empty();
            if !worked && !done(self) {
                self.stack.now = self.stack.deadline().expect("the stack hangs");
                waits += 1;
                assert!(waits < 100, "the stack makes no progress");
            }
        }
    }

    fn disturb(&mut self, depth: usize) {
        match self.rng.u32(..3000) {
            0..4 => {
                let node = self.rng.usize(..self.stack.nodes.len());
                self.tally.kills += u64::from(self.stack.kill(node));
                self.taking.take_if(|_| self.pool == Some(node));
            }
            4 if !self.is_wounded() => {
                if let Some(victim) = self.victim {
                    self.stack.router.files.all[victim].dead = true;
                    self.tally.leg_failures += 1;
                }
            }
            5 if self.taking.is_none() && self.snapshots_left > 0 => {
                if let Some(pool) = self.pool.filter(|pool| self.stack.is_up(*pool)) {
                    let name = format!("one@at{}", self.clock);
                    let params = json!({"snapshots": [name], "time": 0});
                    self.stack
                        .order(pool, Order::Command { id: 0, method: "create".into(), params });
                    self.snapshots_left -= 1;
                    self.taking = Some((name, self.models[0].clone()));
                }
            }
            6..16 => self.stack.now += Duration::from_secs(3),
            16..20 if self.crowded => {
                let device = self.rng.choice(&mut self.stack.router.files.all).unwrap();
                device.full = !device.full;
            }
            20..30 => self.stack.router.abandon_stalled(|_| self.rng.bool()),
            2000.. if self.requests.len() < depth => self.submit_random(),
            _ => {}
        }
    }

    fn submit_random(&mut self) {
        use Op::*;
        let ops = [
            Write, Write, Write, Write, Write, Read, Read, Read, Flush, Zero, Unmap, Discard, Holes,
        ];
        let (disk, op) = (self.rng.usize(..self.volumes), self.rng.choice(ops).unwrap());
        // Mostly near the start and near the second leaf of a map, so that requests meet.
        let near = [0, 3900, self.rng.usize(..SECTORS)][self.rng.usize(..3)];
        let start = (near + self.rng.usize(..300)).min(SECTORS - 1);
        let longest = [1, 8, 8, 40, 40, 40, 400][self.rng.usize(..7)];
        let sectors = if op == Flush {
            0..0
        } else {
            start..SECTORS.min(start + self.rng.usize(1..=longest))
        };
        let meets = |other: &Request| {
            other.disk == disk
                && other.sectors.start < sectors.end
                && sectors.start < other.sectors.end
        };
        if !self.requests.values().any(meets) && (op != Flush || self.guest_flushes) {
            self.submit(disk, op, sectors, false);
        }
    }

    fn submit(&mut self, disk: usize, op: Op, sectors: Range<usize>, settle: bool) {
        self.clock += 1;
        let (len, mut data) = (sectors.len() * 512, Vec::new());
        if op.has_data() {
            // Misaligned, and split inside a sector.
            let (buffer, cut) = (Slice::anonymous(len + 4096).unwrap(), self.rng.usize(..=len));
            let skew = self.rng.usize(..2) * 8;
            data = if self.rng.bool() {
                vec![buffer.slice(skew, len)]
            } else {
                vec![buffer.slice(skew, cut), buffer.slice(skew + cut, len - cut)]
            };
            for (position, sector) in sectors.clone().enumerate() {
                buffer.write(skew + position * 512, &self.value(Op::Write, sector).bytes());
            }
        }
        for sector in sectors.clone().filter(|_| op.writes()) {
            let value = self.value(op, sector);
            self.models[disk].begin_write(sector, value);
            if let Some((_, model)) = self.taking.as_mut().filter(|_| disk == 0) {
                model.begin_write(sector, value);
            }
        }
        let write_through = self.guest_flushes && self.rng.u8(..16) == 0;
        let (client, offset) = (Client { id: 0, token: self.clock }, sectors.start as u64 * SECTOR);
        let submission =
            Submission { client, op, offset, len: len as u64, write_through, volatile: true };
        let edge = self.stack.edge(self.top, disk);
        self.stack.router.submit(&edge, submission, &mut data.clone());
        self.requests.insert(
            self.clock,
            Request { disk, op, sectors, data, began: self.clock, write_through, settle },
        );
    }

    fn value(&self, op: Op, sector: usize) -> Value {
        match op {
            Op::Write => Value::Tag(self.clock << 16 | sector as u64),
            Op::Discard if self.encrypted => Value::Noise,
            _ => Value::Zeros,
        }
    }

    fn complete(&mut self, completion: &Completion) {
        let Request { disk, op, sectors, data, began, write_through, settle } =
            self.requests.remove(&completion.client.token).expect("one completion a request");
        if completion.status == Status::NoSpace && (self.tight || self.crowded) && op.writes() {
            self.tally.full += 1;
            return;
        }
        assert_eq!(completion.status, Status::Ok, "{op:?} of {sectors:?}");
        let model = &mut self.models[disk];
        match op {
            Op::Read => {
                sectors
                    .zip(gather(&data).as_chunks().0)
                    .for_each(|(sector, bytes)| model.check(sector, bytes, settle));
            }
            Op::Holes => {
                for hole in
                    completion.holes.iter().flat_map(|hole| hole.start / SECTOR..hole.end / SECTOR)
                {
                    model.check(hole.try_into().unwrap(), &[0; 512], false);
                }
            }
            Op::Flush => model.flushed(0..SECTORS, began),
            // It may or may not have taken effect.
            Op::Discard => {}
            _ => {
                model.acknowledge(sectors.clone(), self.clock);
                if write_through {
                    model.flushed(sectors, u64::MAX);
                }
            }
        }
    }

    /// Overlapping writes whose buffers change in flight. Only the legs' agreement is promised.
    fn scribble(&mut self) {
        for first in 0..16 {
            self.submit(0, Op::Write, first..first + 20, false);
        }
        for _ in 0..500 {
            for slice in self.requests.values().flat_map(|request| &request.data) {
                slice.write(0, &self.clock.to_le_bytes()[..slice.len().min(8)]);
            }
            self.step();
        }
        self.run_until(|world| world.requests.is_empty());
    }

    fn check_for_leaks(&mut self) {
        let Some(pool) = self.pool else { return };
        self.stack
            .order(pool, Order::Command { id: 0, method: "list".into(), params: json!(null) });
        self.stack.node_turn(pool, false);
        let listing: Listing =
            serde_json::from_value(self.stack.replies.remove(0).unwrap()).unwrap();
        // A map has at most three nodes here, and the directory one.
        let most: u64 = listing.volumes.iter().map(|it| it.mapped + 3 * listing.cluster_size).sum();
        assert!(listing.used <= most + listing.cluster_size, "{listing:?}");
    }

    fn compare_legs(&mut self) {
        self.run_until(|world| {
            world.stack.nodes.iter().all(|it| it.kind != Kind::Mirror || it.health == Health::Ok)
        });
        let devices = &self.stack.router.files.all;
        let on_files = |node: &&Node| node.kind == Kind::Mirror && node.on[0] == 0;
        if let (Some(_), Kind::File(size)) =
            (self.stack.nodes.iter().find(on_files), self.stack.nodes[0].kind)
        {
            for sector in (1 << 20) / SECTOR..size / SECTOR {
                assert!(
                    devices.iter().all(|leg| leg.read(sector) == devices[0].read(sector)),
                    "legs differ at {sector}"
                );
            }
        }
    }
}

//! The requests that are in flight, and the judging of their answers.

use std::collections::BTreeMap;
use std::ops::Range;

use vblk_os::Slice;
use vblk_ring::{Op, Status};
use vblk_router::{Client, Completion, Submission};

use crate::config::Kind;
use crate::device::{SECTOR, gather};
use crate::model::{Model, Value};
use crate::stack::memory;
use crate::world::{Faults, SECTORS, World};

/// Near the start and near the second leaf of a map, so that requests meet.
pub const HOT: [Range<usize>; 2] = [0..256, 3904..4160];

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Volume(usize),
    /// By its position in `Snapshots::all`.
    Snapshot(usize),
    /// What growth has added to a volume, where nothing is written.
    Added(usize),
    /// By its position in `Snapshots::gone`.
    Gone(usize),
    /// A node below the top, whose bytes go to `Guest::seen`.
    Leg(usize),
}

pub struct Request {
    target: Target,
    op: Op,
    sectors: Range<usize>,
    buffer: Slice,
    data: Vec<Slice>,
    write_through: bool,
}

#[derive(Default)]
pub struct Guest {
    /// By the time at which each began.
    pub requests: BTreeMap<u64, Request>,
    pub flushes: bool,
    /// How many of each hundred requests go outside [`HOT`].
    pub strays: u8,
    spare: Vec<Slice>,
    pub seen: Vec<Vec<u8>>,
}

impl Guest {
    pub fn forget_requests(&mut self) {
        self.spare.extend(std::mem::take(&mut self.requests).into_values().map(|it| it.buffer));
    }

    pub fn forget_requests_to_the_deleted(&mut self) {
        let requests = self.requests.extract_if(.., |_, it| matches!(it.target, Target::Gone(_)));
        self.spare.extend(requests.map(|(_, it)| it.buffer));
    }
}

impl World {
    pub fn uses(&self, target: Target) -> bool {
        self.guest.requests.values().any(|request| request.target == target)
    }

    pub fn model_of(&mut self, target: Target) -> Option<&mut Model> {
        match target {
            Target::Volume(disk) => Some(&mut self.models[disk]),
            Target::Snapshot(index) => Some(&mut self.snapshots.all[index].model),
            Target::Added(_) | Target::Gone(_) | Target::Leg(_) => None,
        }
    }

    pub fn submit_random(&mut self) {
        use Op::*;
        let ops = [
            Write, Write, Write, Write, Write, Read, Read, Read, Flush, Zero, Unmap, Discard, Holes,
        ];
        let mut clones = self.known_snapshots();
        clones
            .retain(|it| self.snapshots.all[*it].origin.is_none() && self.export_of(*it).is_some());
        let volumes = (0..self.models.len()).map(Target::Volume);
        let targets: Vec<_> = volumes.chain(clones.into_iter().map(Target::Snapshot)).collect();
        let (target, op) = (self.rng.choice(targets).unwrap(), self.rng.choice(ops).unwrap());
        let strays = self.rng.u8(..100) < self.guest.strays;
        let area = if strays { 0..SECTORS } else { HOT[self.rng.usize(..2)].clone() };
        let longest = [1, 8, 8, 8, 40, 40, if strays { 400 } else { 100 }][self.rng.usize(..7)];
        let start = self.rng.usize(area.clone());
        let sectors = match op {
            Flush => 0..0,
            _ => start..area.end.min(start + self.rng.usize(1..=longest)),
        };
        let meets = |other: &Request| {
            other.target == target
                && other.sectors.start < sectors.end
                && sectors.start < other.sectors.end
        };
        let is_free = !self.snapshots.is_closed(target) && !self.guest.requests.values().any(meets);
        if is_free && (op != Flush || self.guest.flushes) {
            self.submit(target, op, sectors);
        }
    }

    pub fn submit(&mut self, target: Target, op: Op, sectors: Range<usize>) {
        self.clock += 1;
        let buffer = self.guest.spare.pop().unwrap_or_else(|| memory(SECTORS * 512 + 4096));
        let (len, mut data) = (sectors.len() * 512, Vec::new());
        if op.has_data() {
            // Misaligned, and split inside a sector.
            let (skew, cut) = (self.rng.usize(..2) * 8, self.rng.usize(..=len));
            data = match self.rng.bool() {
                true => vec![buffer.slice(skew, len)],
                false => vec![buffer.slice(skew, cut), buffer.slice(skew + cut, len - cut)],
            };
            for (position, sector) in sectors.clone().enumerate() {
                buffer.write(skew + position * 512, &self.value(Op::Write, sector).bytes());
            }
        }
        for sector in sectors.clone().filter(|_| op.writes()) {
            let value = self.value(op, sector);
            self.model_of(target).into_iter().for_each(|model| model.begin_write(sector, value));
            self.snapshots.begin_write(target, sector, value);
        }
        let write_through = self.guest.flushes && self.rng.u8(..16) == 0;
        let request = Request { target, op, sectors, buffer, data, write_through };
        self.guest.requests.insert(self.clock, request);
        self.send(self.clock);
    }

    /// Gives a request to the router, or after its death to its successor.
    pub fn send(&mut self, token: u64) {
        let Request { target, op, ref sectors, ref data, write_through, .. } =
            self.guest.requests[&token];
        let edge = match target {
            Target::Volume(disk) | Target::Added(disk) => self.stack.edge(self.top, disk),
            Target::Gone(index) => self.snapshots.gone[index].0,
            Target::Snapshot(index) => self.stack.edge(self.top, self.export_of(index).unwrap()),
            Target::Leg(node) => self.stack.edge(node, 0),
        };
        let [offset, len] = [sectors.start, sectors.len()].map(|it| it as u64 * SECTOR);
        let client = Client { id: 0, token };
        let submission = Submission { client, op, offset, len, write_through, volatile: true };
        let (worker, mut data) = (self.stack.worker_at(&edge), data.clone());
        // A disk opens by an order that follows those for all that it sits on.
        self.stack.take_orders(worker);
        self.stack.on_worker(worker, |router| router.submit(&edge, submission, &mut data));
    }

    fn value(&self, op: Op, sector: usize) -> Value {
        match op {
            Op::Write => Value::Tag(self.clock << 16 | sector as u64),
            Op::Discard if self.unwritten == Value::Noise => Value::Noise,
            _ => Value::Zeros,
        }
    }

    pub fn complete(&mut self, Completion { client, status, holes, .. }: Completion) {
        let Request { target, op, sectors, buffer, data, write_through } =
            self.guest.requests.remove(&client.token).expect("one completion a request");
        self.guest.spare.push(buffer);
        let was_tight = self.tight && self.snapshots.grown_at.is_none_or(|at| client.token <= at);
        match status {
            _ if matches!(target, Target::Gone(_)) => {
                return assert!(matches!(status, Status::Io | Status::ReadOnly), "{status}");
            }
            Status::Ok => {}
            Status::NoSpace if (was_tight || self.crowded) && op.writes() => {
                return self.tally.full += 1;
            }
            // It has waited for a commit, and been given up.
            Status::NoSpace if op == Op::Flush && self.may_starve() => return self.tally.full += 1,
            Status::Io | Status::NoSpace if self.excused => return self.tally.guest_errors += 1,
            _ => panic!("{op:?} of {sectors:?}: {status}"),
        }
        let is_steady = self.is_steady();
        let model = match target {
            Target::Volume(disk) => &mut self.models[disk],
            Target::Snapshot(index) => &mut self.snapshots.all[index].model,
            Target::Added(_) | Target::Gone(_) => {
                return assert!(gather(&data).iter().all(|byte| *byte == 0));
            }
            Target::Leg(_) => return self.guest.seen.push(gather(&data)),
        };
        match op {
            Op::Read => {
                for (sector, bytes) in sectors.zip(gather(&data).as_chunks().0) {
                    model.check(sector, bytes, is_steady);
                }
            }
            Op::Holes => {
                for hole in holes.iter().flat_map(|hole| hole.start / SECTOR..hole.end / SECTOR) {
                    model.check(hole.try_into().unwrap(), &[0; 512], false);
                }
            }
            Op::Flush => model.flushed(0..SECTORS, client.token),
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

    pub fn drain(&mut self) {
        self.run_until(|world| world.guest.requests.is_empty());
    }

    /// Reads every volume, and every snapshot that is served.
    pub fn read_back(&mut self, areas: &[Range<usize>]) {
        self.drain();
        let served = (0..self.snapshots.all.len()).filter(|index| self.export_of(*index).is_some());
        let volumes = (0..self.models.len()).map(Target::Volume);
        for target in volumes.chain(served.map(Target::Snapshot)).collect::<Vec<_>>() {
            areas.iter().for_each(|area| self.submit(target, Op::Read, area.clone()));
            self.drain();
        }
    }

    /// Overlapping writes whose buffers change in flight. Only the legs' agreement is promised.
    pub fn scribble(&mut self) {
        (0..16).for_each(|first| self.submit(Target::Volume(0), Op::Write, first..first + 20));
        self.guest.requests.values_mut().for_each(|request| request.write_through = false);
        self.change_buffers_for(500);
        self.drain();
    }

    /// Changes the buffers of the requests in flight before each of this many steps.
    pub fn change_buffers_for(&mut self, steps: u32) {
        for _ in 0..steps {
            for slice in self.guest.requests.values().flat_map(|request| &request.data) {
                slice.write(0, &self.clock.to_le_bytes()[..slice.len().min(8)]);
            }
            self.step();
        }
    }

    /// Waits for the mirror to heal, and compares the start of its legs' data, or all of it.
    pub fn compare_legs(&mut self, all: bool) {
        let nodes = &self.stack.nodes;
        let Some(mirror) = nodes.iter().position(|it| it.kind == Kind::Mirror) else { return };
        self.rest();
        self.restore_legs(mirror);
        self.rest();
        if let Faults::Lies(_) = self.faults {
            self.scrub_lies_away();
        } else if self.stack.is_blaming_a_leg(mirror) {
            self.scrub_to_the_end(false, None);
        } else if self.rng.u8(..4) == 0 {
            self.scrub();
            self.rest();
        }
        assert!(self.stack.is_healthy(mirror), "the mirror does not heal");
        let (legs, first) = (self.stack.nodes[mirror].on.clone(), (1 << 20) / 512);
        let len = usize::try_from(self.stack.edge(mirror, 0).size / SECTOR).unwrap();
        let len = if all { len } else { 1024 };
        for start in (first..first + len).step_by(1024) {
            for leg in &legs {
                self.submit(Target::Leg(*leg), Op::Read, start..(first + len).min(start + 1024));
            }
            self.drain();
            let seen = std::mem::take(&mut self.guest.seen);
            assert!(seen.iter().all(|leg| *leg == seen[0]), "legs differ after sector {start}");
        }
    }
}

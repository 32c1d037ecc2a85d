//! One run: a guest's requests and a seed's faults, interleaved at random.
//!
//! Each seed also draws how often each thing happens, so that rare states are common in some runs.

use std::time::Duration;

use fastrand::Rng;
use vblk_mirror::Scrubbed;
use vblk_snap::Listing;
use vblk_supervisor_core::Event;

use crate::Seed;
use crate::config::Kind;
use crate::device::SECTOR;
use crate::guest::{Guest, HOT};
use crate::model::{Model, Value};
use crate::snapshots::{DIED, Snapshots};
use crate::stack::{CHECK, RELOAD, SCRUB, Stack};

/// Enough for a map of two levels with the smallest clusters.
pub const SECTORS: usize = 4608;
const ROUNDS: usize = 24;
/// Seeds below this have only crypt, snap and mirror, whose rules take the most runs to break.
pub const STORES_ONLY: u64 = 600;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Of one function; of every process; and of the machine.
    pub kills: u64,
    pub router_kills: u64,
    pub power_cuts: u64,
    /// How many of those three met a node that was still starting.
    pub in_recovery: u64,
    pub hangs: u64,
    pub device_faults: u64,
    pub guest_errors: u64,
    pub snapshots: u64,
    pub deletes: u64,
    pub clones: u64,
    pub rollbacks: u64,
    pub diffs: u64,
    pub checks: u64,
    pub punches: u64,
    pub grown_pools: u64,
    pub grown_volumes: u64,
    pub made_volumes: u64,
    pub full: u64,
    pub leg_changes: u64,
    pub scrubs: u64,
    pub grown_stacks: u64,
    pub updates: u64,
    pub failed_changes: u64,
    pub races: u64,
    pub lies: u64,
    pub heals: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Faults {
    None,
    /// Of this device, whose mirror must hide them.
    OneLeg(usize),
    /// Of any device. A guest may get errors, but no wrong data, and a reboot ends them.
    Any,
    /// This many of a mirror's legs lie: see `lies.rs`.
    Lies(usize),
}

pub struct World {
    pub seed: Seed,
    pub rng: Rng,
    pub stack: Stack,
    pub top: usize,
    /// One for each volume of the top node.
    pub models: Vec<Model>,
    pub unwritten: Value,
    pub guest: Guest,
    /// The pool of which snapshots are taken.
    pub pool: Option<usize>,
    pub snapshots: Snapshots,
    pub listing: Option<Listing>,
    pub last_scrub: Option<Scrubbed>,
    /// The pool is too small for its volumes.
    pub tight: bool,
    /// Devices may run out of space for a while.
    pub crowded: bool,
    pub changes_legs: bool,
    pub faults: Faults,
    /// A device has had a fault since the last boot.
    wounded: bool,
    /// Something has happened since the last boot that no mirror need hide.
    pub excused: bool,
    /// In 4,000 steps: how many kills, and how many jumps in time.
    kills: u32,
    waits: u32,
    /// Kills and power cuts are aimed at the moments after an error or a header.
    aims: bool,
    /// For each turn that the last worker takes, it lets this many pass. Zero if it is the only one.
    pub slow_worker_skips: u32,
    pub clock: u64,
    pub tally: Tally,
}

impl World {
    pub fn new(seed: u64, tally: Tally) -> Self {
        Self::of(seed, None, tally)
    }

    /// `chosen` are the layers from the top down, if they are not to be drawn.
    pub fn of(seed: u64, chosen: Option<&[Kind]>, tally: Tally) -> Self {
        fastrand::seed(seed);
        let mut rng = Rng::with_seed(seed);
        let mut layers = vec![Kind::Crypt, Kind::Snap, Kind::Mirror];
        if seed >= STORES_ONLY {
            layers.extend([Kind::Slice, Kind::Stripe, Kind::Cache]);
        }
        rng.shuffle(&mut layers);
        layers.truncate(rng.usize(1..=4));
        let layers = chosen.map_or(layers, Vec::from);
        let first_of = |kinds: &[Kind]| layers.iter().copied().find(|kind| kinds.contains(kind));
        // One pool, in which a sector has the number that the guest knows it by.
        let one_pool =
            first_of(&[Kind::Snap, Kind::Mirror, Kind::Stripe, Kind::Slice]) == Some(Kind::Snap);
        let encrypted = first_of(&[Kind::Snap, Kind::Crypt]) == Some(Kind::Crypt);
        let unwritten = if encrypted { Value::Noise } else { Value::Zeros };
        let tight = one_pool && rng.u8(..4) == 0;
        let mut stack = Stack::new(&mut rng);
        let top = stack.build(&layers, SECTORS as u64 * SECTOR, tight, &mut rng);
        let devices = stack.router.files.all.len();
        let copies_on_write = seed.is_multiple_of(3) && !layers.contains(&Kind::Mirror);
        stack.router.files.all.iter_mut().for_each(|it| it.copies_on_write = copies_on_write);
        let mut guest = Guest::default();
        guest.strays = [0, 0, 2, 20][rng.usize(..4)];
        Self {
            seed: Seed(seed),
            top,
            models: vec![Model::new(SECTORS, unwritten); stack.nodes[top].exports.len()],
            unwritten,
            guest,
            pool: stack.nodes.iter().position(|node| node.kind == Kind::Snap).filter(|_| one_pool),
            snapshots: Snapshots::default(),
            listing: None,
            last_scrub: None,
            tight,
            crowded: rng.u8(..4) == 0,
            faults: match rng.u8(..3) {
                0 => Faults::Any,
                1 if layers.contains(&Kind::Mirror) => Faults::OneLeg(rng.usize(..devices)),
                _ => Faults::None,
            },
            wounded: false,
            excused: false,
            kills: [2, 10, 50, 150][rng.usize(..4)],
            waits: [2, 20, 100][rng.usize(..3)],
            aims: rng.bool(),
            changes_legs: rng.u8(..3) == 0,
            slow_worker_skips: 0,
            clock: 1,
            tally,
            stack,
            rng,
        }
    }

    pub fn run_rounds(&mut self, rounds: usize) {
        let shape: Vec<_> = self.stack.nodes.iter().map(|node| (node.kind, &node.on)).collect();
        log::info!(
            "{shape:?}, faults {:?}, tight {}, crowded {}",
            self.faults,
            self.tight,
            self.crowded
        );
        self.boot(true);
        for _ in 0..rounds {
            self.work();
            self.stack.router.files.all.iter_mut().for_each(|device| device.full = false);
            if self.rng.u8(..8) == 0 {
                self.shut_down();
            }
            let power_cut = self.rng.u8(..3) > 0;
            self.boot(power_cut);
            self.start_a_check();
            if self.rng.u8(..4) > 0 {
                self.read_back(&HOT);
            }
            if self.rng.u8(..8) == 0 && !self.wounded {
                self.compare_legs(false);
            }
        }
    }

    pub fn run(mut self) -> Tally {
        // A leg that is put out for being late takes its version of a sector along, as one that fails does.
        if self.faults != Faults::Any {
            self.stack.never_time_out();
        }
        if self.seed.0 % 5 == 4 && self.faults == Faults::None {
            self.boot(true);
            self.go_back_to_the_first_format(self.seed.0.is_multiple_of(2));
        }
        self.run_rounds(ROUNDS);
        for serves_snapshots in [true, false] {
            self.crash(true);
            self.choose_exports(u8::from(serves_snapshots).into());
            self.run_until(|world| world.stack.is_settled());
            match serves_snapshots {
                true => self.read_back(std::slice::from_ref(&(0..SECTORS))),
                false => self.check_for_leaks(),
            }
        }
        self.check_the_growth();
        self.read_back(&HOT);
        self.scribble();
        self.compare_legs(self.guest.strays > 0 || self.changes_legs);
        self.race_through_a_cache();
        self.tally.updates += self.stack.nodes.iter().map(|it| it.offers.updates).sum::<u64>();
        self.tally.hangs += self.stack.hangs;
        self.tally
    }

    /// Whether no leg can fail, and take its version of a sector along.
    pub fn is_steady(&self) -> bool {
        matches!(self.faults, Faults::None | Faults::Lies(_))
    }

    pub fn is_wounded(&self) -> bool {
        self.wounded
    }

    /// Whether a change can miss its deadline because its nodes keep being killed.
    pub fn kills_often(&self) -> bool {
        self.kills >= 50
    }

    fn work(&mut self) {
        let depth = 1 << self.rng.u32(..6);
        self.guest.flushes = self.rng.u8(..3) > 0;
        let longest = [300, 1000, 4000][self.rng.usize(..3)];
        // The moments at which order matters most are those while a flush is under way.
        let (steps, more) = (self.rng.u32(..longest), self.rng.u32(..2) * 1000);
        // A region's bit is cleared only when the guest leaves it alone.
        let idle_from = if self.rng.u8(..4) == 0 { steps / 2 } else { u32::MAX };
        let mut at_next_answer = false;
        for step in 0..steps + more {
            if step > steps && self.stack.router.files.is_flushing() && self.rng.u8(..8) == 0 {
                break;
            }
            let devices = self.stack.router.files.all.iter_mut();
            if devices.fold(false, |any, it| std::mem::take(&mut it.is_at_a_turn) | any)
                && self.aims
            {
                match self.rng.u8(..16) {
                    0 => break,
                    1..5 => {
                        (0..self.rng.u32(..4).pow(3)).for_each(|_| self.step());
                        self.kill_a_store();
                    }
                    5..12 if self.wounded => at_next_answer = true,
                    _ => {}
                }
            }
            self.disturb();
            if self.guest.requests.len() < depth && step < idle_from && self.rng.u8(..3) == 0 {
                self.submit_random();
            }
            let unanswered = self.guest.requests.len();
            self.step();
            if self.guest.requests.len() < unanswered && std::mem::take(&mut at_next_answer) {
                if self.rng.u8(..4) == 0 {
                    break;
                }
                self.kill_a_store();
            }
        }
    }

    fn disturb(&mut self) {
        self.follow_the_plan();
        if self.rng.u32(..4000) < self.kills {
            self.kill_a_function();
        }
        if self.rng.u32(..4000) < self.waits {
            self.stack.now += Duration::from_secs(3);
        }
        match self.rng.u32(..2000) {
            0..2 => self.wound_a_device(),
            2..14 => self.use_the_pool(),
            14..17 if self.crowded => {
                let device = self.rng.choice(&mut self.stack.router.files.all).unwrap();
                device.full = !device.full;
            }
            17 => self.stack.freeze(self.rng.usize(..self.stack.nodes.len())),
            18..26 => self.stack.on_each_worker(|it| it.abandon_stalled(|_| self.rng.bool())),
            26..66 => self.stack.tick(),
            66..70 => self.change_legs(),
            70..74 => self.scrub(),
            74 => self.grow_the_files(),
            75..78 => self.change_a_setting(),
            78..110 if matches!(self.faults, Faults::Lies(_)) => self.wound_a_device(),
            _ => {}
        }
    }

    fn kill_a_store(&mut self) {
        let keeps_a_store = |node: &usize| {
            matches!(self.stack.nodes[*node].kind, Kind::Snap | Kind::Mirror | Kind::Stripe)
        };
        let stores: Vec<_> = (0..self.stack.nodes.len()).filter(keeps_a_store).collect();
        self.rng.choice(stores).into_iter().for_each(|node| self.kill(node));
    }

    fn kill_a_function(&mut self) {
        let node = self.rng.usize(..self.stack.nodes.len());
        self.kill(node);
    }

    pub fn kill(&mut self, node: usize) {
        // Enough crashes get an innocent request failed.
        let (was_up, crashed) = (self.stack.is_up(node), self.faults == Faults::Any);
        if self.stack.kill(node, crashed) {
            if self.aims && self.rng.u8(..4) == 0 {
                self.stack.router.files.delay_a_write();
            }
            self.tally.kills += 1;
            self.tally.in_recovery += u64::from(!was_up);
        }
    }

    fn wound_a_device(&mut self) {
        let devices = &mut self.stack.router.files.all;
        let device = match self.faults {
            Faults::None => return,
            Faults::Lies(liars) => return self.tell_a_lie(liars),
            Faults::OneLeg(device) => &mut devices[device],
            Faults::Any => self.rng.choice(devices).unwrap(),
        };
        match self.rng.u8(..4) {
            0 => device.dead = true,
            1 => device.flush_fails = true,
            _ => device.errors = self.rng.u8(1..4),
        }
        log::info!("a device is wounded");
        self.tally.device_faults += 1;
        self.wounded = true;
        // A leg that is out for lack of space cannot make up for this one.
        self.excused |= self.faults == Faults::Any || self.crowded;
    }

    /// Ends every process, and perhaps the machine.
    fn crash(&mut self, mut power_cut: bool) {
        // Only a reboot tells a pool that its device has lost its cache.
        power_cut |= self.wounded || self.excused;
        log::info!("crash, with power cut: {power_cut}");
        self.tally.in_recovery += u64::from(!self.stack.is_settled());
        *(if power_cut { &mut self.tally.power_cuts } else { &mut self.tally.router_kills }) += 1;
        self.lose_commands();
        self.stack.start_over();
        if power_cut {
            for device in &mut self.stack.router.files.all {
                device.lose_cache(&mut self.rng);
                (device.dead, device.flush_fails, device.errors) = (false, false, 0);
            }
            self.guest.forget_requests();
            self.models.iter_mut().for_each(Model::lose_power);
            self.snapshots.lose_power();
            self.stack.boot += 1;
            (self.wounded, self.excused) = (false, false);
        }
        if let Faults::Lies(_) = self.faults {
            self.take_back_uncovered_lies();
        }
    }

    /// Crashes and starts again, perhaps with more crashes and faults on the way.
    pub fn boot(&mut self, mut power_cut: bool) {
        loop {
            self.crash(power_cut);
            self.choose_exports(0.5);
            if self.faults == Faults::Any && self.rng.u8(..4) == 0 {
                self.wound_a_device();
            }
            let longest = [0, 0, 50, 400][self.rng.usize(..4)];
            for _ in 0..self.rng.u32(..=longest) {
                if self.rng.u32(..4000) < self.kills {
                    self.kill_a_function();
                }
                self.step();
            }
            if longest == 0 || self.rng.u8(..4) == 0 {
                self.run_until(|world| world.stack.is_settled());
                if self.stack.serves(self.top, self.models.len()) {
                    break;
                }
                assert!(self.excused, "a volume has vanished");
            }
            power_cut = self.rng.bool();
        }
        // As a VMM does, from its inflight region.
        for token in self.guest.requests.keys().copied().collect::<Vec<_>>() {
            self.send(token);
        }
    }

    pub fn shut_down(&mut self) {
        self.run_until(|world| world.guest.requests.is_empty() && world.snapshots.is_idle());
        self.run_until(|world| !world.stack.is_changing());
        self.stack.tell_supervisor(Event::Down);
        self.run_until(|world| world.stack.is_settled());
    }

    /// One part of the system gets a turn.
    pub fn step(&mut self) {
        let (nodes, workers) = (self.stack.nodes.len(), self.stack.worker_count());
        let part = self.rng.usize(..nodes + workers + 1);
        let is_slow = self.slow_worker_skips > 0 && part == nodes + workers - 1;
        if !is_slow || self.rng.u32(..=self.slow_worker_skips) == 0 {
            self.turn(part);
        }
    }

    fn turn(&mut self, part: usize) -> bool {
        self.clock += 1;
        let now = self.stack.now;
        self.stack.on_each_worker(|router| {
            router.begin(now);
            router.resume();
        });
        let may_fail = self.excused || (self.wounded && part != self.top);
        let worked = match self.stack.nodes.get(part).map(|node| node.kind) {
            Some(Kind::File(_)) => self.stack.device_turn(),
            Some(_) => self.stack.node_turn(part, may_fail, self.wounded),
            None => {
                self.stack.worker_turn((part - self.stack.nodes.len()) % self.stack.worker_count())
            }
        };
        self.excused |= self.stack.has_poison() || self.has_given_up_on_a_node();
        while let Some(completion) = self.stack.router.completions.pop() {
            self.complete(completion);
        }
        self.hear_replies();
        self.watch_the_pool_grow();
        worked
    }

    /// Whether a rollback has met both a death and its deadline, which fails the nodes that are late.
    fn has_given_up_on_a_node(&self) -> bool {
        let mut errors = self.stack.replies.iter().filter_map(|(_, reply)| reply.as_ref().err());
        errors.any(|error| error.contains(DIED) && error.contains("has not followed in time"))
    }

    fn hear_replies(&mut self) {
        for reply in std::mem::take(&mut self.stack.replies) {
            match reply {
                (CHECK, reply) => self.judge_the_check(reply),
                (SCRUB, Ok(answer)) => self.judge_a_scrub(answer),
                (RELOAD, Err(error)) => self.judge_a_failed_change(&error),
                (SCRUB | RELOAD, _) => {}
                (_, reply) => self.hear_reply(reply),
            }
        }
    }

    /// Lets all parts work for a moment. Returns false if none had anything to do.
    pub fn advance(&mut self) -> bool {
        (0..8).for_each(|_| self.step());
        let parts = self.stack.nodes.len() + self.stack.worker_count();
        let worked = (0..3 * parts).any(|part| self.turn(part % parts));
        self.stack.on_each_worker(|router| router.abandon_stalled(|_| true));
        worked || !self.stack.router.completions.is_empty()
    }

    fn wait(&mut self, waits: &mut u32) {
        self.stack.tick();
        self.stack.now = self.stack.deadline().unwrap_or(self.stack.now);
        *waits += 1;
        assert!(*waits < 200, "the stack hangs");
    }

    pub fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let mut waits = 0;
        while !done(self) {
            if !self.advance() && !done(self) {
                self.wait(&mut waits);
            }
        }
    }

    /// Runs until nothing goes on, in the background either.
    pub fn rest(&mut self) {
        self.drain();
        let mut waits = 0;
        loop {
            while self.advance() {}
            if self.stack.deadline().is_none() && self.stack.is_settled() {
                return;
            }
            self.wait(&mut waits);
        }
    }
}

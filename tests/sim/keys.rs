//! Passphrases are added, changed and removed beside a guest's writes, with a kill, a power cut or
//! an I/O error at any step. Each slot must then belong to a passphrase that may be there, each
//! passphrase that must be there must have a slot, and the data must be whole.

mod rollback;

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use serde_json::{Value, json};
use vblk_crypt::keys::{Listing, Proof};
use vblk_crypt::luks::{Hash, Pbkdf};
use vblk_os::Slice;
use vblk_ring::{Op, Status};
use vblk_router::{Client, Submission};

use crate::Seed;
use crate::config::Kind;
use crate::device::SECTOR;
use crate::model::{self, Model};
use crate::stack::{COMMAND, Stack, memory};

const SECTORS: usize = 64;
const CHEAP: Pbkdf = Pbkdf::Pbkdf2 { hash: Hash::Sha256, iterations: 1 };

/// Stands for a passphrase.
type Key = u8;
type Slots = BTreeMap<Key, Proof>;

fn passphrase(key: Key) -> Vec<u8> {
    format!("passphrase {key}").into()
}

struct Run {
    _seed: Seed,
    rng: Rng,
    stack: Stack,
    top: usize,
    /// The node and the export that the guest uses.
    disk: (usize, usize),
    /// Only a file is below, and nothing else would have to recover from its errors.
    is_bare: bool,
    luks1: bool,
    /// The first six slots are kept full, as LUKS1's next one lies in two sectors.
    is_crowded: bool,
    keys: Vec<Key>,
    next_key: Key,
    model: Model,
    clock: u64,
    /// The guest's one request, with the time at which it began.
    request: Option<(Op, Range<usize>, u64)>,
    buffer: Slice,
    /// How often each method has ended in each way.
    tally: BTreeMap<(&'static str, &'static str), u32>,
}

impl Run {
    /// Without `layers`, the seed chooses them.
    fn new(seed: u64, layers: Option<&[Kind]>) -> Self {
        fastrand::seed(seed);
        let mut rng = Rng::with_seed(seed);
        let (mut stack, luks1) = (Stack::new(&mut rng), rng.bool());
        stack.router.files.immediate = false;
        let chosen: &[Kind] = match rng.u8(..8) {
            0 => &[Kind::Crypt, Kind::Mirror],
            1 => &[Kind::Crypt, Kind::Snap],
            _ => &[Kind::Crypt],
        };
        let layers = layers.unwrap_or(chosen);
        let top = stack.build(layers, if luks1 { 3 << 20 } else { 17 << 20 }, false, &mut rng);
        stack.nodes[top].secret = passphrase(0);
        stack.nodes[top].settings = json!({
            "plain": false, "luks1": luks1,
            "pbkdf": "pbkdf2", "iterations": 1000, "allow_discards": false,
        });
        Self {
            is_bare: layers.len() == 1,
            luks1,
            is_crowded: luks1 && rng.bool(),
            keys: vec![0],
            next_key: 1,
            model: Model::new(SECTORS, model::Value::Noise),
            clock: 0,
            request: None,
            buffer: memory(SECTORS * 512),
            tally: BTreeMap::new(),
            _seed: Seed(seed),
            rng,
            stack,
            top,
            disk: (top, 0),
        }
    }

    fn step(&mut self) {
        self.clock += 1;
        assert!(self.clock < 10_000_000, "the stack hangs");
        let part = self.rng.usize(..=self.stack.nodes.len());
        match self.stack.nodes.get(part).map(|node| node.kind) {
            Some(Kind::File(_)) => self.stack.device_turn(),
            Some(_) => self.stack.node_turn(part, part == self.top, false),
            None => self.stack.worker_turn(0),
        };
        if self.clock.is_multiple_of(1000) {
            self.stack.now = self.stack.deadline().unwrap_or(self.stack.now);
        }
        let Some(completion) = self.stack.router.completions.pop() else { return };
        let (op, sectors, began) = self.request.take().unwrap();
        assert_eq!(completion.status, Status::Ok);
        match op {
            Op::Write => self.model.acknowledge(sectors, self.clock),
            Op::Flush => self.model.flushed(0..SECTORS, began),
            Op::Zero => {}
            _ => sectors.for_each(|it| self.model.check(it, &self.buffer.load(it * 512), false)),
        }
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            self.step();
        }
    }

    fn submit(&mut self, op: Op, sectors: Range<usize>) {
        for sector in sectors.clone().filter(|_| op == Op::Write) {
            let value = model::Value::Tag(self.clock << 16 | sector as u64);
            self.buffer.write(sector * 512, &value.bytes());
            self.model.begin_write(sector, value);
        }
        let data =
            op.has_data().then(|| self.buffer.slice(sectors.start * 512, sectors.len() * 512));
        let [offset, len] = [sectors.start, sectors.len()].map(|it| it as u64 * SECTOR);
        let client = Client { id: 0, token: self.clock };
        let submission =
            Submission { client, op, offset, len, write_through: false, volatile: true };
        // Zeros are for damaging the header.
        let (node, export) =
            if op == Op::Zero { (self.stack.nodes[self.top].on[0], 0) } else { self.disk };
        let edge = self.stack.edge(node, export);
        self.request = Some((op, sectors, self.clock));
        self.stack.router.submit(&edge, submission, &mut Vec::from_iter(data));
    }

    fn keep_the_guest_busy(&mut self) {
        let start = self.rng.usize(..SECTORS - 8);
        match self.rng.u8(..40) {
            _ if self.request.is_some() => {}
            0 => self.submit(Op::Flush, 0..0),
            1..10 => self.submit(Op::Read, start..start + 8),
            _ => self.submit(Op::Write, start..start + 8),
        }
    }

    fn crash(&mut self, power_cut: bool) {
        self.stack.start_over();
        self.request = None;
        if power_cut {
            for device in &mut self.stack.router.files.all {
                device.lose_cache(&mut self.rng);
            }
            self.model.lose_power();
            self.stack.boot += 1;
        }
    }

    /// Starts the stack, which has crashed, with the first of `keys` that opens it.
    fn boot(&mut self, keys: &[Key]) {
        for key in keys {
            self.stack.nodes[self.top].secret = passphrase(*key);
            self.run_until(|run| run.stack.is_settled());
            if self.stack.is_up(self.top) {
                return;
            }
            self.crash(false);
        }
        panic!("none of the passphrases {keys:?} opens the volume");
    }

    fn send(&mut self, method: &str, params: Value) {
        self.stack.command(self.top, COMMAND, method, params);
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value, String> {
        self.send(method, params);
        self.run_until(|run| !run.stack.replies.is_empty());
        self.stack.replies.pop().unwrap().1
    }

    fn listing(&mut self) -> Listing {
        serde_json::from_value(self.call("slots", Value::Null).unwrap()).unwrap()
    }

    /// Finds out whose each slot is. Any other slot could be taken for a last passphrase.
    /// Opening a slot is slow, so the proofs that are `known` are mostly believed.
    fn survey(&mut self, candidates: &[Key], known: &Slots) -> Slots {
        let (listing, mut found) = (self.listing(), Slots::new());
        let proofs =
            |key: Key| listing.proofs(&passphrase(key)).map(Result::unwrap).collect::<Vec<_>>();
        let mut rest = Vec::new();
        for key in candidates {
            let same = proofs(*key).into_iter().find(|it| json!(it) == json!(known.get(key)));
            match same.filter(|_| self.rng.u8(..8) > 0) {
                Some(proof) => drop(found.insert(*key, proof)),
                None => rest.push(*key),
            }
        }
        for key in rest {
            let mut unclaimed = proofs(key);
            unclaimed.retain(|proof| found.values().all(|it| it.slot != proof.slot));
            let opens = |it: &Proof| self.call("test-key", json!({"key": it})).unwrap() == true;
            found.extend(unclaimed.into_iter().find(opens).map(|proof| (key, proof)));
        }
        assert_eq!(found.len(), listing.slots.len(), "a slot has no passphrase");
        found
    }

    /// May destroy the first copy of a LUKS2 header. Both must be whole.
    fn damage(&mut self) {
        if !self.luks1 && self.rng.u8(..4) > 0 {
            self.run_until(|run| run.request.is_none());
            self.submit(Op::Zero, 0..8);
            self.run_until(|run| run.request.is_none());
        }
    }

    /// Does one operation, and returns the slots that there are afterwards.
    fn operate(&mut self, mut slots: Slots) -> Slots {
        let (mut old, new) = (self.keys[self.rng.usize(..self.keys.len())], self.next_key);
        self.next_key += 1;
        if self.is_crowded {
            old = *slots.iter().max_by_key(|(_, proof)| proof.slot).unwrap().0;
        }
        let method = match (self.rng.u8(..4), self.keys.len()) {
            (_, 7..) => "remove-key",
            (0, 6) => "change-key",
            _ if self.is_crowded => "add-key",
            (0 | 1, ..3) => "add-key",
            (0 | 2, _) => "change-key",
            _ => "remove-key",
        };
        let fills = self.is_crowded && self.keys.len() < 6;
        let salt = std::array::from_fn(|_| self.rng.u8(..));
        let slot = self.listing().new_slot(CHEAP, salt, &passphrase(new)).unwrap();
        let params = json!({"old": [slots[&old]], "new": slot});
        if method == "remove-key" && self.keys.len() == 1 {
            assert!(self.call(method, params).unwrap_err().contains("last passphrase"));
            return slots;
        }
        let mut after = self.keys.clone();
        after.retain(|key| *key != old || method == "add-key");
        after.extend((method != "remove-key").then_some(new));
        let mut either = self.keys.clone();
        either.extend(after.last().filter(|key| **key == new));

        let (done, how) = match fills {
            true => (self.call(method, params).is_ok(), "nothing"),
            false => self.disturb(method, params, &either),
        };
        *self.tally.entry((method, how)).or_default() += 1;
        if done {
            self.damage();
        }
        slots.remove(&old);
        let found = self.survey(&either, &slots);
        let has = |keys: &[Key]| keys.iter().all(|key| found.contains_key(key));
        let is_done = has(&after) && found.len() == after.len();
        assert!(
            is_done || (!done && has(&self.keys)),
            "{method} from {:?} to {after:?} ({how}) has left {:?}",
            self.keys,
            found.keys()
        );
        self.keys = found.keys().copied().collect();
        found
    }

    /// Runs until the device has begun `count` flushes, or ended `count` requests, or the command
    /// is answered.
    fn run_for(&mut self, mut count: u8, flushes: bool, with_guest: bool) {
        let state = |run: &Self| match flushes {
            true => run.stack.router.files.is_flushing(),
            false => !run.stack.router.files.is_busy(),
        };
        while count > 0 && self.stack.replies.is_empty() {
            if with_guest {
                self.keep_the_guest_busy();
            }
            let before = state(self);
            self.step();
            count -= u8::from(!before && state(self));
        }
    }

    /// Runs a command, and something goes wrong. Returns whether it succeeded, and what did.
    fn disturb(&mut self, method: &str, params: Value, keys: &[Key]) -> (bool, &'static str) {
        // The guest makes way for errors, so that they all hit the command.
        let errs = self.is_bare && self.rng.u8(..if self.luks1 { 6 } else { 3 }) == 0;
        if errs {
            self.run_until(|run| run.request.is_none());
        }
        self.send(method, params);
        if errs && !self.luks1 {
            // One copy of the header cannot be read, and it may be the newer one.
            let reads = self.rng.u8(1..4);
            self.run_for(reads, false, false);
            self.stack.router.files.all[0].errors = 1;
        }
        // Most is at stake during a flush, above all the third, which is a header's.
        let any = self.rng.choice([0, 1, 2, 2, 4, 4, 5, 6, 9, 9, 9]).unwrap();
        let flushes = if self.rng.u8(..4) < 1 + u8::from(self.is_crowded) { 3 } else { any };
        self.run_for(flushes, true, !errs);
        if self.rng.u8(..3) == 0 {
            (0..self.rng.u32(..10) * self.pace()).for_each(|_| self.step());
        }
        let fails = errs && self.rng.u8(..3) == 0;
        if fails {
            self.stack.router.files.all[0].errors = 1;
            self.run_until(|run| !run.stack.replies.is_empty());
        }
        self.stack.router.files.all[0].errors = 0;
        let reply = self.stack.replies.pop().map(|(_, reply)| reply);
        assert!(errs || reply.as_ref().is_none_or(Result::is_ok), "{reply:?}");
        let how = match self.rng.u8(..8) {
            _ if fails && self.rng.u8(..4) > 0 => "an error",
            0 => {
                self.stack.kill(self.top, false);
                self.stack.replies.clear();
                self.run_until(|run| run.stack.is_settled());
                "a kill"
            }
            choice => {
                self.crash(choice != 1);
                self.boot(keys);
                if choice == 1 { "the death of all" } else { "a power cut" }
            }
        };
        (reply.is_some_and(|it| it.is_ok()), how)
    }

    /// About how many steps pass for each request of a command.
    fn pace(&mut self) -> u32 {
        let parts = u32::try_from(self.stack.nodes.len()).unwrap();
        self.rng.u32(1..=4 * parts)
    }

    fn run(mut self) -> BTreeMap<(&'static str, &'static str), u32> {
        self.crash(false);
        // Making the header is cut short too.
        for _ in 0..self.rng.u8(..3) {
            (0..self.rng.u32(..40) * self.pace()).for_each(|_| self.step());
            self.crash(true);
        }
        self.boot(&[0]);
        let mut slots = self.survey(&[0], &Slots::new());
        self.damage();
        for _ in 0..if self.is_crowded { 36 } else { 12 } {
            slots = self.operate(slots);
            self.run_until(|run| run.request.is_none());
            self.submit(Op::Read, 0..SECTORS);
            self.run_until(|run| run.request.is_none());
        }
        self.tally
    }
}

#[test]
fn the_old_or_the_new_passphrase_opens_whatever_fails() {
    let seeds = if std::env::var_os("VBLK_SEEDS").is_some() { crate::seeds() } else { 0..60 };
    let mut tally = BTreeMap::<_, u32>::new();
    for seed in seeds.clone() {
        let ends = Run::new(seed, None).run();
        ends.into_iter().for_each(|(end, count)| *tally.entry(end).or_default() += count);
    }
    println!("{tally:?}");
    let harmful = tally.keys().filter(|(_, how)| *how != "nothing").count();
    assert!(harmful == 3 * 4 || seeds.count() < 60, "some method never met some fault");
}

#[test]
fn a_power_cut_never_tears_the_only_whole_copy_of_a_header() {
    let runs = (0..).map(|seed| Run::new(seed, Some(&[Kind::Crypt])));
    for mut run in runs.filter(|run| !run.luks1).take(24) {
        run.crash(false);
        run.boot(&[0]);
        let slots = run.survey(&[0], &Slots::new());
        run.submit(Op::Zero, 0..8);
        run.run_until(|run| run.request.is_none());
        let new = run.listing().new_slot(CHEAP, [1; 32], &passphrase(1)).unwrap();
        run.send("add-key", json!({"old": [slots[&0]], "new": new}));
        // The third flush is that of the first copy to be written.
        run.run_for(3, true, false);
        run.crash(true);
        run.boot(&[0]);
    }
}

//! A snapshot from before a change of passphrase is rolled back to or cloned, beside a guest on
//! another volume, with a kill or a power cut at any step. Only the new passphrase may open the
//! result, whose data is all the snapshot's or all as it was.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use vblk_ring::Op;

use super::{CHEAP, Key, Run, SECTORS, Slots, passphrase};
use crate::config::Kind;
use crate::model::{self, Model};
use crate::stack::COMMAND;

struct Pool {
    run: Run,
    node: usize,
    /// Where crypt's header is in the volume.
    offset: Value,
}

impl Pool {
    /// Even a rollback is sent as a plain command. A change would first stop crypt, whose flushes
    /// would then be counted in place of those that the faults are aimed at.
    fn send(&mut self, method: &str, params: Value) {
        self.run.stack.command(self.node, COMMAND, method, params);
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params);
        self.run.run_until(|run| !run.stack.replies.is_empty());
        self.run.stack.replies.pop().unwrap().1.unwrap()
    }

    fn finish_request(&mut self) {
        self.run.run_until(|run| run.request.is_none());
    }

    /// Does these to all sectors of crypt, and returns their bytes. The model is the other volume's.
    fn on_crypt(&mut self, ops: &[Op]) -> Vec<u8> {
        self.finish_request();
        let model =
            std::mem::replace(&mut self.run.model, Model::new(SECTORS, model::Value::Noise));
        self.run.disk = (self.run.top, 0);
        for op in ops {
            self.run.submit(*op, if *op == Op::Flush { 0..0 } else { 0..SECTORS });
            self.finish_request();
        }
        self.run.model = model;
        self.run.disk = (self.node, 1);
        let mut bytes = vec![0; SECTORS * 512];
        self.run.buffer.read(0, &mut bytes);
        bytes
    }

    /// Asserts that the one slot there is belongs to `old`, and gives that to the next passphrase.
    fn change_key(&mut self, old: Key) {
        let proofs = self.run.survey(&[old], &Slots::new());
        let salt = std::array::from_fn(|_| self.run.rng.u8(..));
        let new = self.run.listing().new_slot(CHEAP, salt, &passphrase(old + 1)).unwrap();
        self.run.call("change-key", json!({"old": [proofs[&old]], "new": new})).unwrap();
    }

    /// Starts the stack anew with crypt on this volume, and returns its data.
    fn open(&mut self, volume: &str, key: Key) -> Vec<u8> {
        self.finish_request();
        self.run.crash(false);
        self.run.stack.nodes[self.node].exports[0] = volume.into();
        self.run.boot(&[key]);
        self.on_crypt(&[Op::Read])
    }

    /// Runs a command, and something may go wrong. Returns whether it was answered.
    fn disturb(&mut self, method: &str, params: Value, key: Key) -> bool {
        self.send(method, params);
        let flushes = self.run.rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 200, 200]).unwrap();
        self.run.run_for(flushes, true, true);
        (0..self.run.rng.u32(..4) * self.run.pace()).for_each(|_| self.run.step());
        let is_done =
            self.run.stack.replies.pop().is_some_and(|(_, reply)| reply.unwrap().is_null());
        match self.run.rng.u8(..4) {
            0..3 if is_done && method == "clone" => {}
            0 => {
                self.run.stack.kill(self.node, false);
                self.run.stack.replies.clear();
                self.run.run_until(|run| run.stack.is_settled());
            }
            choice => {
                self.run.crash(choice != 1);
                self.run.boot(&[key]);
            }
        }
        is_done
    }
}

/// Returns each method that was run, with whether it was answered and whether it took effect.
fn run(seed: u64) -> Vec<(&'static str, bool, bool)> {
    // A slice makes the header begin and end inside a cluster.
    let layers: &[Kind] = if seed.is_multiple_of(2) {
        &[Kind::Crypt, Kind::Snap]
    } else {
        &[Kind::Crypt, Kind::Slice, Kind::Snap]
    };
    let mut run = Run::new(seed, Some(layers));
    run.crash(false);
    run.boot(&[0]);
    let find = |kind| run.stack.nodes.iter().position(|node| node.kind == kind);
    let offset =
        find(Kind::Slice).map_or(json!(0), |it| run.stack.nodes[it].settings["offset"].clone());
    let mut pool = Pool { node: find(Kind::Snap).unwrap(), offset, run };
    let (mut key, mut ends) = (0, Vec::new());
    for round in 0..6 {
        let (snapshot, clone) = (format!("one@{round}"), format!("clone{round}"));
        let old = pool.on_crypt(&[Op::Write]);
        pool.call("create", json!({"snapshots": [snapshot, format!("two@{round}")], "time": 0}));
        pool.change_key(key);
        key += 1;
        let new = pool.on_crypt(&[Op::Write, Op::Flush]);

        let method = if pool.run.rng.bool() { "rollback" } else { "clone" };
        let params = json!({"snapshot": snapshot, "volume": clone, "headers": [pool.offset]});
        let is_done = pool.disturb(method, params, key);
        let listing = pool.call("list", Value::Null).to_string();
        assert!(!listing.contains("/\""), "a half-built map has become a volume: {listing}");
        // This also shows whether a write to the volume's header reaches the clone's.
        pool.change_key(key);
        let has_effect = match method {
            "rollback" => {
                let data = pool.open("one", key + 1);
                assert!(data == old || data == new, "a rollback has left other data");
                data == old
            }
            _ => {
                let exists = listing.contains(&clone);
                assert!(!exists || pool.open(&clone, key) == old, "a clone has other data");
                assert!(pool.open("one", key + 1) == new, "a clone has changed its origin");
                exists
            }
        };
        key += 1;
        assert!(has_effect || !is_done, "{method} was answered, and then lost");
        ends.push((method, is_done, has_effect));
        pool.run.submit(Op::Read, 0..SECTORS);
        pool.finish_request();
        assert_eq!(pool.call("check", Value::Null)["problems"], json!([]));
    }
    ends
}

#[test]
fn a_rollback_or_a_clone_has_todays_passphrase_whatever_fails() {
    let seeds = if std::env::var_os("VBLK_SEEDS").is_some() { crate::seeds() } else { 0..30 };
    let ends: BTreeSet<_> = seeds.clone().flat_map(run).collect();
    assert!(ends.len() == 2 * 3 || seeds.count() < 30, "only {ends:?} have happened");
}

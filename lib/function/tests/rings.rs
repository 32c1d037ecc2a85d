//! What a function with several rings says on each of them.

use std::time::Duration;

use serde_json::Value;
use vblk_function::control::{Child, KEEP_BYTES, Making};
use vblk_function::{
    Call, Context, Environment, Extent, Function, Geometry, Legs, OWN_BYTES, Offer, Op, Reply,
    Runner, Start, Status,
};
use vblk_os::{Slice, Words};
use vblk_ring::{CHANNEL_BYTES, Channel, Side, ToFunction, ToRouter};

const RINGS: usize = 3;
const EXTENT: Extent = Extent { export: 0, offset: 0, len: 512 };

/// Each kind of call has it do one of the things that the tests look at.
struct Probe(Context);

impl Function for Probe {
    type Settings = ();

    async fn open(cx: Context, start: Start, (): ()) -> anyhow::Result<(Self, Offer)> {
        Ok((Self(cx), Offer::of(start.only_child()?.1)))
    }

    async fn serve(&self, call: &Call) -> Reply {
        match call.op {
            Op::Read => {
                self.0.lease_reads(call.extent, Legs::one(0, 0));
                Ok(())
            }
            Op::Discard => self.0.revoke(call.extent).await,
            Op::Write => {
                self.0.drop_leases(call.extent);
                Ok(())
            }
            Op::IsZero => self.0.take_back(0).await,
            op => call.request(op, 0, 0, 512).await,
        }
        .into()
    }
}

struct Rig {
    runner: Runner,
    workers: [Channel<Words>; RINGS],
    /// By ring: the tickets that have not been answered.
    tickets: [Vec<u32>; RINGS],
}

impl Rig {
    /// The function counts as a mirror, and has not opened yet.
    fn starting() -> Self {
        let memory = |len| Slice::anonymous(len).unwrap();
        let rings = [CHANNEL_BYTES; RINGS].map(memory);
        let geometry = Geometry {
            size: 8192,
            block_size: 512,
            granularity: 512,
            read_only: false,
            unmaps: true,
            fresh: false,
        };
        let start = Start {
            name: "probe".into(),
            settings: Value::Null,
            children: vec![Child { name: "a".into(), geometry: Ok(geometry) }],
            exports: vec![String::new()],
            making: Making::Never,
            boot: 1,
            transforms: false,
        };
        let environment = Environment {
            ring: rings[0].clone(),
            own: memory(OWN_BYTES),
            pools: None,
            keep: memory(KEEP_BYTES),
            sums: Some(memory(4096)),
            secret: None,
            random: |_| (),
            remembered: Default::default(),
        };
        Self {
            runner: Runner::with_rings::<Probe>(start, environment, rings[1..].to_vec()).unwrap(),
            workers: rings.map(|ring| Channel::new(ring.into_words(), Side::Router).unwrap()),
            tickets: Default::default(),
        }
    }

    fn open() -> Self {
        let mut rig = Self::starting();
        assert_eq!(rig.turn(), ["", "IsZero", "IsZero"]);
        assert_eq!(rig.answer(1, Status::Ok), ["", "", ""]);
        assert_eq!(rig.answer(2, Status::Ok), ["Flush", "", ""]);
        rig.answer(0, Status::Ok);
        rig
    }

    /// Returns what the function has said on each ring.
    fn turn(&mut self) -> [String; RINGS] {
        self.workers.iter_mut().for_each(|worker| _ = worker.publish());
        while self.runner.turn(Duration::ZERO).unwrap() {}
        self.runner.publish_rings(|_| ());
        std::array::from_fn(|ring| {
            let entries = std::iter::from_fn(|| self.workers[ring].pop().unwrap());
            let words = entries.map(|entry| {
                let (word, ticket) = match ToRouter::decode(entry).unwrap() {
                    ToRouter::Answer { status, .. } => (format!("{status:?}"), None),
                    ToRouter::Lease { .. } => ("Lease".into(), None),
                    ToRouter::Own(own) => (format!("{:?}", own.op), Some(own.ticket)),
                    ToRouter::Revoke { ticket, .. } => ("Revoke".into(), Some(ticket)),
                    ToRouter::Drain { ticket, .. } => ("Drain".into(), Some(ticket)),
                    other => panic!("{other:?}"),
                };
                self.tickets[ring].extend(ticket);
                word
            });
            Vec::from_iter(words).join(" ")
        })
    }

    fn call(&mut self, ring: usize, op: Op) -> [String; RINGS] {
        let call = vblk_ring::Call { tag: 0, op, extent: EXTENT, buffer: 0, outcome: None };
        assert!(self.workers[ring].push(&ToFunction::Call(call).encode()));
        self.turn()
    }

    /// Answers the latest ticket of one ring.
    fn answer(&mut self, ring: usize, status: Status) -> [String; RINGS] {
        let ticket = self.tickets[ring].pop().unwrap();
        assert!(self.workers[ring].push(&ToFunction::Done { ticket, status }.encode()));
        self.turn()
    }
}

#[test]
fn leases_and_revokes_go_to_the_workers_that_have_called_and_a_revoke_waits_for_all() {
    let mut rig = Rig::open();
    assert_eq!(rig.call(2, Op::Read), ["", "", "Lease Ok"]);
    assert_eq!(rig.call(1, Op::Read), ["", "Lease Ok", "Lease"]);
    assert_eq!(rig.call(1, Op::Discard), ["", "Revoke", "Revoke"]);
    assert_eq!(rig.answer(1, Status::Ok), ["", "", ""]);
    assert_eq!(rig.answer(2, Status::Ok), ["", "Ok", ""]);
}

#[test]
fn nothing_follows_dropped_leases_until_every_worker_has_heard_of_them() {
    let mut rig = Rig::open();
    rig.call(1, Op::Read);
    assert_eq!(rig.call(0, Op::Write), ["Revoke Drain", "Revoke Drain", ""]);
    assert_eq!(rig.answer(0, Status::Ok), ["", "", ""]);
    assert_eq!(rig.answer(1, Status::Ok), ["Ok", "", ""]);
}

#[test]
fn a_write_for_a_call_goes_through_its_worker_and_a_flush_through_the_first() {
    let mut rig = Rig::open();
    assert_eq!(rig.call(2, Op::Unmap), ["", "", "Unmap"]);
    assert_eq!(rig.call(2, Op::Flush), ["Flush", "", ""]);
}

#[test]
fn a_leg_is_not_taken_back_while_any_worker_has_abandoned_requests_on_it() {
    let mut rig = Rig::open();
    assert_eq!(rig.call(0, Op::IsZero), ["", "IsZero", "IsZero"]);
    rig.answer(1, Status::Ok);
    assert_eq!(rig.answer(2, Status::Io), ["Io", "", ""]);
}

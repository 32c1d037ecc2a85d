//! What users' functions rely on, as source and as built programs. It is all written out by hand,
//! because it is released: add to this file, and never change what is in it.

use std::time::Duration;

use serde_json::{Value, json};
use vblk_function::control::{Hello, KEEP_BYTES, Making, NeedsKey, Report};
use vblk_function::{
    Call, Context, Environment, Extent, Function, Geometry, Health, Legs, OWN_BYTES, Offer, Op,
    Reply, Runner, Start, Status, store,
};
use vblk_os::{Slice, Words};
use vblk_ring::{CHANNEL_BYTES, Channel, Entry, Side};

struct First(Context);

impl Function for First {
    type Settings = Vec<String>;

    async fn open(cx: Context, start: Start, args: Vec<String>) -> anyhow::Result<(Self, Offer)> {
        let Start { name: _, settings: _, children: _, exports: _, making, boot: _, transforms: _ } =
            start;
        if args == ["keyless"] {
            None.ok_or(NeedsKey)?
        } else if making == Making::Always {
            store::read_header(&cx, 0, *b"a store.").await?;
        }
        let Geometry { size, block_size, granularity, read_only, unmaps, fresh } =
            start.only_child()?.1;
        let geometry = Geometry { size, block_size, granularity, read_only, unmaps, fresh };
        cx.lease_reads(Extent { export: 0, offset: 512, len: 1024 }, Legs::one(0, 2048));
        cx.set_health(Health::Degraded, "why".into());
        Ok((Self(cx), Offer { exports: vec![Ok(geometry)], boundary: 0, size, made: args }))
    }

    async fn serve(&self, call: &Call) -> Reply {
        match (call.op, call.outcome) {
            (_, Some(outcome)) => Reply::Done(outcome.status()),
            (Op::Write, _) => {
                call.transform(|from, to| to.copy_from_slice(from));
                Reply::Route(Legs::one(0, 4096))
            }
            (Op::Discard, _) => self.0.revoke_writes(call.extent).await.into(),
            (Op::Zero, _) => self.0.write(0, 512, &[1; 512]).await.into(),
            (Op::Flush, _) => Reply::Done(call.send(Legs::one(0, 0)).await.status()),
            (Op::Read | Op::Unmap | Op::Holes | Op::IsBlank | Op::IsZero, _) => {
                Reply::Done(Status::Invalid)
            }
        }
    }
}

fn geometry() -> Value {
    json!({"size": 8192, "block_size": 512, "granularity": 4096, "read_only": false, "unmaps": true, "fresh": false})
}

/// The first word of an entry.
fn head(kind: u8, code: u8, flags: u8, legs: u8, tag: u8) -> u64 {
    u64::from_le_bytes([kind, code, flags, legs, tag, 0, 0, 0])
}

struct Peer {
    runner: Runner,
    router: Channel<Words>,
    upper: Slice,
    lower: Slice,
}

impl Peer {
    /// Leaves the function just short of opening.
    fn start(args: &[&str]) -> Self {
        let start = json!({
            "name": "mine", "settings": args, "exports": [""], "making": "IfBlank", "boot": 1,
            "transforms": true, "children": [{"name": "a", "geometry": {"Ok": geometry()}}],
        });
        let [ring, own, keep, upper, lower] = [CHANNEL_BYTES, OWN_BYTES, KEEP_BYTES, 8192, 8192]
            .map(|len| Slice::anonymous(len).unwrap());
        let router = Channel::new(ring.clone().into_words(), Side::Router).unwrap();
        let pools = Some((upper.clone(), lower.clone()));
        let environment = Environment { ring, own, pools, keep, secret: None, random: |_| () };
        let runner = Runner::new::<First>(serde_json::from_value(start).unwrap(), environment);
        let mut peer = Self { runner: runner.unwrap(), router, upper, lower };
        assert_eq!(peer.turn(), [[head(20, 2, 0, 1, 0), 0, 0, 0, 0, 0, 0, 0]], "a flush");
        peer
    }

    fn turn(&mut self) -> Vec<Entry> {
        self.runner.turn(Duration::ZERO).unwrap();
        let _ = self.runner.publish();
        std::iter::from_fn(|| self.router.pop().unwrap()).collect()
    }

    fn tell(&mut self, entry: Entry) -> Vec<Entry> {
        assert!(self.router.push(&entry) && !self.router.publish());
        self.turn()
    }

    fn end_own(&mut self, status: u8) -> Vec<Entry> {
        self.tell([head(3, status, 0, 0, 0), 0, 0, 0, 0, 0, 0, 0])
    }
}

#[test]
fn the_messages_and_sizes_of_version_1_are_unchanged() {
    let hello = json!(Hello { vblk_function: 1, changes_data: true });
    assert_eq!(hello, json!({"vblk_function": 1, "changes_data": true}));
    assert_eq!([CHANNEL_BYTES, OWN_BYTES, KEEP_BYTES], [66048, 8 << 20, 4096]);

    let mut peer = Peer::start(&["a thing"]);
    peer.end_own(0);
    peer.runner.order(serde_json::from_value(json!("Stop")).unwrap()).unwrap();
    peer.turn();
    let offer =
        json!({"exports": [{"Ok": geometry()}], "boundary": 0, "size": 8192, "made": ["a thing"]});
    assert_eq!(
        json!(peer.runner.take_reports()),
        json!([{"Health": ["degraded", "why"]}, {"Ready": offer}, {"Stopped": {"Ok": null}}])
    );

    let mut peer = Peer::start(&["keyless"]);
    peer.end_own(0);
    assert!(matches!(peer.runner.take_reports()[..], [Report::NeedsKey]));
    assert_eq!(
        json!([Report::NeedsKey, Report::Refused("no".into())]),
        json!(["NeedsKey", {"Refused": "no"}])
    );
}

#[test]
fn the_ring_entries_of_version_1_are_unchanged() {
    let call = |op, flags, legs, statuses| {
        [head(1, op, flags, legs, 7), 0, 1024, 512, 0, 4096, statuses, 0]
    };
    let answer = |status| [[head(16, status, 0, 0, 7), 0, 0, 0, 0, 0, 0, 0]];
    let mut peer = Peer::start(&[]);
    assert_eq!(peer.end_own(0), [[head(18, 0, 0, 1, 0), 0, 512, 1024, 2048, 0, 0, 0]], "a lease");

    peer.upper.write(4096, &[9; 512]);
    assert_eq!(
        peer.tell(call(1, 0, 0, 0)),
        [[head(17, 0, 0, 1, 7), 0, 0, 0, 4096, 0, 0, 0]],
        "a route"
    );
    let mut stored = [0; 512];
    peer.lower.read(4096, &mut stored);
    assert_eq!(stored, [9; 512]);
    assert_eq!(peer.tell(call(1, 1, 1, 2)), answer(2), "a leg that is out of space");
    assert_eq!(peer.tell(call(0, 0, 0, 0)), answer(3), "an invalid read");

    assert_eq!(
        peer.tell(call(3, 0, 0, 0)),
        [[head(19, 0, 1, 0, 0), 0, 1024, 512, 0, 0, 0, 0]],
        "a revoke"
    );
    assert_eq!(peer.end_own(0), answer(0));
    assert_eq!(
        peer.tell(call(4, 0, 0, 0)),
        [[head(20, 1, 0, 1, 0), 0, 0, 512, 512, 0, 0, 0]],
        "its own write"
    );
    assert_eq!(peer.end_own(1), answer(1));
    assert_eq!(
        peer.tell(call(2, 0, 0, 0)),
        [[head(17, 0, 2, 1, 7), 0, 0, 0, 0, 0, 0, 0]],
        "a route that it awaits"
    );
    assert_eq!(peer.tell([head(2, 0, 0, 1, 0), 0, 0, 0, 0, 0, 4, 0]), answer(4));
}

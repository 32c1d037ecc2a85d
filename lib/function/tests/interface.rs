//! The source interface that users' functions rely on. `First` uses it as the first release had
//! it, and must keep compiling unchanged.

use std::time::Duration;

use serde_json::json;
use vblk_function::control::{Child, KEEP_BYTES, Making, NeedsKey, Report};
use vblk_function::{
    Call, Context, Environment, Extent, Function, Geometry, Health, Legs, OWN_BYTES, Offer, Op,
    Reply, Runner, Start, Status, store,
};
use vblk_os::Slice;
use vblk_ring::{CHANNEL_BYTES, Channel, Side, ToFunction};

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

#[test]
fn a_function_written_for_the_first_release_builds_and_opens() {
    let [ring, own, keep, upper, lower] = [CHANNEL_BYTES, OWN_BYTES, KEEP_BYTES, 8192, 8192]
        .map(|len| Slice::anonymous(len).unwrap());
    let mut router = Channel::new(ring.clone().into_words(), Side::Router).unwrap();
    let geometry = Geometry {
        size: 8192,
        block_size: 512,
        granularity: 4096,
        read_only: false,
        unmaps: true,
        fresh: false,
    };
    let start = Start {
        name: "mine".into(),
        settings: json!(["a thing"]),
        children: vec![Child { name: "a".into(), geometry: Ok(geometry) }],
        exports: vec![String::new()],
        making: Making::IfBlank,
        boot: 1,
        transforms: true,
    };
    let environment = Environment {
        ring,
        own,
        pools: Some((upper, lower)),
        keep,
        sums: None,
        secret: None,
        random: |_| (),
        remembered: Default::default(),
    };
    let mut runner = Runner::new::<First>(start, environment).unwrap();

    // The kit flushes the child before the function opens.
    runner.turn(Duration::ZERO).unwrap();
    assert!(router.push(&ToFunction::Done { ticket: 0, status: Status::Ok }.encode()));
    let _ = (runner.publish(), router.publish());
    runner.turn(Duration::ZERO).unwrap();

    let reports = runner.take_reports();
    let [Report::Health(Health::Degraded, _), Report::Ready(offer)] = &reports[..] else {
        panic!("{reports:?}")
    };
    assert_eq!(offer.exports, [Ok(geometry)]);
    assert_eq!(offer.made, ["a thing"]);
}

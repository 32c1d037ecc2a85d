//! Functions that break the rules. Each takes crypt's place, and does what its node is called.

use std::time::Duration;

use serde_json::Value;
use vblk_function::control::Remembered;
use vblk_function::control::Report;
use vblk_function::{Call, Context, Function, Health, Offer, Reply, Start};
use vblk_os::{Doorbell, process, shm};
use vblk_ring::{
    CHANNEL_BYTES, Channel, Extent, Leg, Legs, Op, Own, Route, Side, Status, ToFunction, ToRouter,
};

/// A write here crashes [`Touchy`].
pub const POISON: usize = 12 << 20;

/// The real snap, but for that.
pub struct Touchy(vblk_snap::Snap);

impl Function for Touchy {
    type Settings = vblk_snap::Settings;

    async fn open(
        cx: Context,
        start: Start,
        with: Self::Settings,
    ) -> anyhow::Result<(Self, Offer)> {
        let (snap, offer) = vblk_snap::Snap::open(cx, start, with).await?;
        Ok((Self(snap), offer))
    }

    async fn serve(&self, call: &Call) -> Reply {
        assert!((call.op, call.extent.offset) != (Op::Write, POISON as u64), "poison");
        self.0.serve(call).await
    }

    async fn command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        self.0.command(method, params).await
    }
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

pub fn run(role: &str) -> anyhow::Result<()> {
    let link = process::attach(role)?;
    let ((start, _), mut handles) = link.receive::<(Start, Remembered)>()?;
    let (ring, router) = (shm::map(&handles[2])?, Doorbell::from(handles.remove(1)));
    let mut channel = Channel::new(ring.clone().into_words(), Side::Function)?;
    let (geometry, mut rng) = (start.only_child()?.1, fastrand::Rng::with_seed(1));
    let (size, name) = (geometry.size, start.name.as_str());
    match name {
        "refuses" => return Ok(link.send(&Report::Refused("it will not".into()), &[])?),
        "crashes" => std::process::abort(),
        _ => link.send(&Report::Ready(Offer::of_a_driver(vec![Ok(geometry)])), &[])?,
    }
    let mut unanswered = 0;
    loop {
        let mut said = Vec::new();
        while let Some(entry) = channel.pop()? {
            let ToFunction::Call(call) = ToFunction::decode(entry)? else {
                unanswered -= 1;
                continue;
            };
            let answer = |status| ToRouter::Answer { tag: call.tag, status }.encode();
            let route = |legs| Route { legs, ..Route::default() };
            let route = |legs| ToRouter::Route { tag: call.tag, route: route(legs) }.encode();
            match (name, call.outcome) {
                (_, Some(outcome)) => said.push(answer(outcome.status())),
                ("garbage", _) => said.push(std::array::from_fn(|_| rng.u64(..))),
                ("indices", _) => {
                    // Each half starts with a greeting, which the router would check first.
                    let words = (0..CHANNEL_BYTES).step_by(8);
                    let others = words.filter(|at| at % (CHANNEL_BYTES / 2) != 0);
                    others.for_each(|at| ring.store(at, &rng.u64(..)));
                    router.ring();
                    // Its own next look at the ring would end it, perhaps before the router's.
                    hang();
                }
                ("twice", _) => said.extend([answer(Status::Io); 2]),
                ("strays", _) => {
                    let wild = [Legs::one(1, 0), Legs::one(0, size), Legs::one(0, u64::MAX - 511)];
                    let legs = wild[rng.usize(..3)];
                    let extent = Extent { export: 0, offset: 0, len: u64::MAX };
                    said.push(ToRouter::Lease { extent, writes: rng.bool(), legs }.encode());
                    said.push(route(legs));
                }
                ("babbles", _) => link.send(&"nonsense", &[])?,
                ("floods", _) => said.push(answer(Status::Io)),
                ("hangs", _) => hang(),
                _ => assert_eq!(name, "silent"),
            }
        }
        while matches!(name, "floods" | "strays") && unanswered < 64 {
            let offset = if name == "floods" { rng.u64(..size) } else { size + rng.u64(..size) };
            let (leg, op) = (Leg { child: 0, offset: offset & !4095 }, Op::Write);
            said.push(ToRouter::Own(Own { ticket: 0, op, leg, len: 4096, buffer: 0 }).encode());
            said.push(ToRouter::Room.encode());
            link.send(&Report::Health(Health::Ok, "\x1b[2J".repeat(100)), &[])?;
            unanswered += 1;
        }
        said.iter().for_each(|entry| _ = channel.push(entry));
        channel.echo();
        let _ = channel.publish();
        router.ring();
        std::thread::sleep(Duration::from_millis(1));
    }
}

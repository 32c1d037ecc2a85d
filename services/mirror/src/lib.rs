//! The mirroring function: every write goes to all legs, and reads go to one.
//!
//! It is called for the first write to a clean region, for flushes and for errors. What must
//! stay true:
//! - a region's intent bit is durable before a write to it is routed or leased (`intent.rs`);
//! - a leg's failure is durable on the others before any call is answered (`members.rs`);
//! - only the recorded source leg is read, so a sector has one value even where legs differ.

#![forbid(unsafe_code)]

mod assemble;
mod change;
mod format;
mod intent;
mod make;
mod members;
mod progress;
mod repair;
mod resync;

use std::cell::{Cell, RefCell};

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vblk_function::control::Job;
use vblk_function::store::Uuid;
use vblk_function::{
    Call, Context, Extent, Function, Geometry, Health, Legs, Lock, Offer, Op, Outcome, Reply,
    Signal, Start, Status,
};

use format::{DATA_OFFSET, Layout};
use intent::Regions;
use members::Members;
use progress::Progress;

pub use change::ChangedLegs;
pub use repair::Scrubbed;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Settings {
    /// Bytes a second.
    pub resync_rate: Option<u64>,
    /// The leg that the user has declared to be right.
    pub force: Option<String>,
    /// For a new mirror; by default it follows from the size.
    pub region_size: Option<u64>,
    #[serde(default)]
    pub legs: ChangedLegs,
    /// For each child, whether it is on the network.
    #[serde(default)]
    pub far: Vec<bool>,
}

pub struct Mirror {
    cx: Context,
    uuid: Uuid,
    layout: Layout,
    geometry: Geometry,
    resync_rate: Option<u64>,
    far: Vec<bool>,
    members: RefCell<Members>,
    regions: RefCell<Regions>,
    /// Held while headers or the bitmap are written.
    metadata: Lock,
    /// Notified when `regions`, `members` or `copying` change.
    changed: Signal,
    /// What is being copied or compared, by the holder of `copier`. Writes to it wait.
    copying: Cell<Option<Extent>>,
    copier: Lock,
    resyncing: Cell<Option<Progress>>,
    /// The last block that a resync could not read from any leg.
    unreadable: Cell<Option<u64>>,
    scrubbing: Cell<Option<Progress>>,
    /// The last error that no leg could make up for, until a write succeeds again.
    trouble: Cell<Status>,
    stopping: Cell<bool>,
}

impl Mirror {
    fn new(
        cx: Context,
        start: &Start,
        settings: &Settings,
        uuid: Uuid,
        layout: Layout,
        members: Members,
    ) -> Self {
        let mut geometry = Geometry {
            size: layout.size,
            block_size: 512,
            granularity: 512,
            read_only: false,
            unmaps: true,
            fresh: false,
        };
        for leg in start.children.iter().filter_map(|child| child.geometry.as_ref().ok()) {
            geometry.block_size = geometry.block_size.max(leg.block_size);
            geometry.granularity = geometry.granularity.max(leg.granularity);
            geometry.read_only |= leg.read_only;
            geometry.unmaps &= leg.unmaps;
        }
        Self {
            uuid,
            layout,
            geometry,
            resync_rate: settings.resync_rate,
            far: settings.far.clone(),
            members: RefCell::new(members),
            regions: RefCell::new(Regions::new(&layout)),
            metadata: Lock::new(&cx),
            changed: Signal::new(&cx),
            copying: Cell::new(None),
            copier: Lock::new(&cx),
            resyncing: Cell::new(None),
            unreadable: Cell::new(None),
            scrubbing: Cell::new(None),
            trouble: Cell::new(Status::Ok),
            stopping: Cell::new(false),
            cx,
        }
    }
}

impl Function for Mirror {
    type Settings = Settings;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        let mirror = assemble::open(cx, &start, &settings).await?;
        mirror.report();
        let geometry = mirror.geometry;
        let made = geometry.fresh.then(|| "a mirror".into()).into_iter().collect();
        Ok((mirror, Offer { exports: vec![Ok(geometry)], boundary: 0, size: geometry.size, made }))
    }

    async fn serve(&self, call: &Call) -> Reply {
        let reply = match (call.op, call.outcome) {
            (Op::Read, Some(outcome)) => self.read_elsewhere(call, outcome).await,
            (_, Some(outcome)) => self.conclude(call, outcome).await,
            // A discard may leave anything behind, and not the same on every leg.
            (Op::Discard, None) if !self.geometry.unmaps => Ok(Reply::Done(Status::Ok)),
            (op, None) if op.writes() => self.write(call).await.inspect_err(|status| {
                self.trouble.set(*status);
                self.report();
            }),
            (Op::Flush, None) => self.record().await.map(|()| Reply::Route(self.live_legs(0))),
            (_, None) => self.record().await.map(|()| {
                let source = Legs::one(self.members.borrow().source(), DATA_OFFSET);
                self.cx.lease_reads(self.layout.all(), source);
                Reply::Route(source.shifted(call.extent.offset))
            }),
        };
        reply.unwrap_or_else(Reply::Done)
    }

    async fn background(&self) {
        if !self.geometry.read_only {
            self.look_after().await;
        }
    }

    async fn command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        if method == "scrub" {
            return Ok(serde_json::to_value(self.scrub(params["repair"] == true).await?)?);
        }
        anyhow::ensure!(method == "force", "it has no command {method}");
        anyhow::ensure!(!self.geometry.read_only, "it is read-only");
        let leg = params["leg"].as_str().context("no leg is named")?;
        self.members.borrow().find_in_sync(leg)?;
        self.set_intent(self.layout.all()).await?;
        // All at once, or a resync could begin from the old source.
        let slot = self.members.borrow().find_in_sync(leg)?;
        self.members.borrow_mut().trust_only(slot);
        self.mark_unsynced(self.layout.all());
        drop(self.cx.revoke(self.layout.all()));
        self.record().await?;
        Ok(Value::Null)
    }

    async fn stop(&self) -> anyhow::Result<()> {
        self.stopping.set(true);
        if !self.geometry.read_only {
            self.cx.revoke_writes(self.layout.all()).await?;
            self.clear_idle_regions(true).await?;
        }
        Ok(())
    }
}

impl Mirror {
    fn live_legs(&self, offset: u64) -> Legs {
        self.members.borrow().legs(DATA_OFFSET + offset)
    }

    async fn write(&self, call: &Call) -> Result<Reply, Status> {
        let regions = self.layout.regions_of(call.extent);
        let copied =
            |extent| self.copying.get().is_some_and(|window: Extent| window.overlaps(&extent));
        let may_go = || !self.stopping.get() && !copied(call.extent);
        // Each wait can undo what an earlier one waited for.
        while !(may_go()
            && self.members.borrow().is_recorded()
            && self.regions.borrow().is_durable(&regions))
        {
            self.changed.until(may_go).await;
            self.set_intent(self.foreseen(call.extent)).await?;
            self.record().await?;
        }
        self.regions.borrow_mut().touched.insert_range(regions.clone());
        let legs = self.live_legs(call.extent.offset);
        if call.op == Op::Discard {
            return Ok(Reply::RouteAsZeros(legs));
        }
        if self.trouble.get() != Status::Ok {
            return self.conclude(call, call.send(legs).await).await;
        }
        let whole = self.layout.extent_of(regions);
        if !copied(whole) {
            self.cx.lease_writes(whole, self.live_legs(whole.offset));
        }
        Ok(Reply::Route(legs))
    }

    /// Ends a write or flush that has been to the legs. All that it learns takes effect before
    /// its first `await`, and so before any revoke that waited for the request ends.
    async fn conclude(&self, call: &Call, outcome: Outcome) -> Result<Reply, Status> {
        let result = self.weigh(outcome.iter());
        if result.is_err() && call.op != Op::Flush {
            self.mark_unsynced(call.extent);
        }
        self.trouble.set(result.into());
        self.report();
        self.record().await?;
        Ok(result.into())
    }

    /// Tells the background task and the supervisor that something has changed.
    fn report(&self) {
        self.changed.notify();
        let members = self.members.borrow();
        let left = self.regions.borrow().unsynced.count_ones(..);

        let percent = |left: u64, of: u64| (u128::from(left) * 100).div_ceil(of.into());
        let now = self.cx.now();
        let copying = || {
            let time = self.resyncing.get().map(|mut it| {
                it.left = left as u64;
                it.time_left(now)
            });
            let stuck =
                |at| format!(", held up until the unreadable block at byte {at} is overwritten");
            let time = self.unreadable.get().map(stuck).or(time);
            format!(
                "{}% to copy{}",
                percent(left as u64, self.layout.regions() as u64),
                time.unwrap_or_default()
            )
        };
        let scrubbing = |it: Progress| {
            format!("{}% to scrub{}", percent(it.left, self.layout.size), it.time_left(now))
        };
        let (health, detail) = match (self.trouble.get(), members.absences()) {
            (Status::NoSpace | Status::Full, _) => (Health::Full, "a leg is out of space".into()),
            (Status::Ok, Some(absences)) if members.is_catching_up() => {
                (Health::Degraded, format!("{absences}; {}", copying()))
            }
            (Status::Ok, Some(absences)) => (Health::Degraded, absences),
            (Status::Ok, None) if left == 0 && !members.is_catching_up() => {
                (Health::Ok, self.scrubbing.get().map(scrubbing).unwrap_or_default())
            }
            (Status::Ok, None) if self.geometry.read_only => {
                (Health::Degraded, "its legs may differ, and it is read-only".into())
            }
            (Status::Ok, None) => (Health::Resyncing, copying()),
            (status, _) => (Health::Failed, format!("no leg takes writes: {status}")),
        };
        self.cx.set_health(health, detail);
        let resync = (health == Health::Resyncing || members.is_catching_up())
            .then(|| Job::Resync.with(left as u64, self.layout.regions() as u64));
        let scrub = self.scrubbing.get().map(|it| Job::Scrub.with(it.left, self.layout.size));
        self.cx.set_progress(resync.or(scrub));
    }
}

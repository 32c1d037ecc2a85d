//! The mirroring function: every write goes to all legs, and a read goes to one and is verified.
//!
//! It is called for the first write to a clean region, for sums that are not in memory, for flushes
//! and for errors. What must stay true:
//! - a region's intent bit is durable before a write to it is routed or leased (`intent.rs`);
//! - a leg's failure is durable on the others before any call is answered (`members.rs`);
//! - a block has one value even where legs differ: the one that its sum names (`verdict.rs`), or
//!   without a sum the recorded source leg's;
//! - a region's sums are durable before it stops being dirty (`sums.rs`);
//! - the record stops vouching for a leg before any header puts that leg out (`notes.rs`);
//! - nothing is written once another host has taken a leg (`owner.rs`);
//! - nothing is copied over a block in which a scrub has left the legs different (`dispute.rs`).

#![forbid(unsafe_code)]

mod assemble;
mod briefing;
mod change;
mod claim;
mod dispute;
mod examine;
mod force;
mod format;
mod grow;
mod heal;
mod health;
mod history;
mod intent;
mod kind;
mod make;
mod members;
mod notes;
mod owner;
mod page;
mod progress;
mod range_lock;
mod read;
mod regions;
mod resync;
mod rot;
mod scrub;
mod slow;
mod space;
mod sums;
mod verdict;
mod verify;

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use anyhow::Context as _;
use serde_json::Value;
use vblk_function::control::{Update, Updated};
use vblk_function::store::Uuid;
use vblk_function::{
    Call, Context, Extent, Function, Geometry, Leg, Legs, Lock, Offer, Op, Outcome, Reply, Signal,
    Start, Status, join_all,
};

use vblk_sums::Table;

use briefing::Briefing;
use dispute::Dispute;
use format::{DATA_OFFSET, Layout};
use members::Members;
use notes::Notes;
use page::Paging;
use progress::Progress;
use range_lock::RangeLock;
use regions::Regions;
use rot::Lost;
use scrub::Scrubber;

pub use examine::{HEADER_BYTES, whole_copy_of};
pub use kind::{KIND, Settings};
pub use scrub::Scrubbed;

const STUCK_RECORD: &str = "the stack's record vouches for a leg that is out, and can be neither \
    written nor removed; make it writable, or `vblk mirror force` a leg that is in sync";
/// How long a mirror that stops waits for a server, in order to give its legs up.
const FAREWELL: Duration = Duration::from_secs(3);

pub struct Mirror {
    cx: Context,
    name: String,
    uuid: Uuid,
    /// What the bitmap covers. Only its size changes, and that only rises.
    layout: Cell<Layout>,
    /// The size that headers are written with. It follows the layout's once the bitmap has that.
    size_in_headers: Cell<u64>,
    /// All but its size, which [`Self::offered`] adds.
    geometry: Geometry,
    settings: Cell<Settings>,
    /// By child.
    remote_timeouts: RefCell<Vec<Option<Duration>>>,
    briefing: Briefing,
    opened_at: Duration,
    /// What this process signs its headers with: see `history.rs`.
    writer: u64,
    /// A client has flushed since the headers last moved on.
    has_flushed: Cell<bool>,
    /// The legs' headers are being read for a status.
    is_looking: Cell<bool>,
    members: RefCell<Members>,
    regions: RefCell<Regions>,
    /// Held while headers or the bitmap are written.
    metadata: Lock,
    /// Notified when `regions` or `members` change.
    changed: Signal,
    /// Has the bytes that are being verified or copied. Writes to them wait.
    window_lock: RangeLock,
    /// The sums that are in memory, which the router uses.
    table: Table,
    paging: Paging,
    page_lock: RangeLock,
    evictions: Cell<usize>,
    /// Where on the legs the sums begin, if there is room for them.
    sums_at: Cell<Option<u64>>,
    /// Where they are written too, while they move.
    second_sums_at: Cell<Option<u64>>,
    /// How many bytes the headers say have sums. The table may be ahead of that.
    covered_in_headers: Cell<u64>,
    lost: RefCell<Lost>,
    resyncing: Cell<Option<Progress>>,
    /// The last block that a resync could not read from any leg.
    unreadable: Cell<Option<u64>>,
    scrubber: Scrubber,
    dispute: RefCell<Dispute>,
    /// The last error that no leg could make up for, until a write succeeds again, and its time.
    trouble: Cell<Status>,
    troubled_at: Cell<Duration>,
    /// How many failed writes are being made alike on the legs.
    settling: Cell<u32>,
    /// What the record was last given, by the holder of `noting`.
    noted: RefCell<Notes>,
    noting: Lock,
    are_notes_due: Cell<bool>,
    record_is_stuck: Cell<bool>,
    /// Why it has stopped, once another host has taken a leg.
    taken: OnceCell<String>,
    confirmed_until: Cell<Duration>,
    stopping: Cell<bool>,
    /// Its headers say that another host may start on these legs.
    is_given_up: Cell<bool>,
}

impl Mirror {
    fn new(
        cx: Context,
        start: &Start,
        briefing: &Briefing,
        uuid: Uuid,
        layout: Layout,
        members: Members,
    ) -> anyhow::Result<Self> {
        let mut geometry = Geometry {
            size: 0,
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
        let mut writer = [0; 8];
        cx.random(&mut writer);
        Ok(Self {
            writer: u64::from_le_bytes(writer),
            has_flushed: Cell::new(false),
            is_looking: Cell::new(false),
            dispute: RefCell::default(),
            uuid,
            layout: Cell::new(layout),
            size_in_headers: Cell::new(layout.size),
            settings: Cell::new(briefing.settings),
            remote_timeouts: RefCell::new(briefing.reach.iter().map(|it| it.timeout).collect()),
            geometry,
            name: start.name.clone(),
            briefing: briefing.clone(),
            opened_at: cx.now(),
            members: RefCell::new(members),
            regions: RefCell::new(Regions::new(&layout)),
            metadata: Lock::new(&cx),
            changed: Signal::new(&cx),
            window_lock: RangeLock::new(&cx),
            table: cx.sums().and_then(Table::new).context("it has no memory for its checksums")?,
            paging: briefing.paging(),
            page_lock: RangeLock::new(&cx),
            evictions: Cell::new(0),
            sums_at: Cell::new(None),
            second_sums_at: Cell::new(None),
            covered_in_headers: Cell::new(0),
            lost: RefCell::default(),
            are_notes_due: Cell::new(false),
            resyncing: Cell::new(None),
            unreadable: Cell::new(None),
            scrubber: Scrubber::default(),
            trouble: Cell::new(Status::Ok),
            troubled_at: Cell::default(),
            settling: Cell::new(0),
            noted: RefCell::default(),
            noting: Lock::new(&cx),
            record_is_stuck: Cell::new(false),
            taken: OnceCell::new(),
            confirmed_until: Cell::default(),
            stopping: Cell::new(false),
            is_given_up: Cell::new(false),
            cx,
        })
    }
}

/// The result of the future that ends first. The other is dropped.
async fn first_of<T>(one: impl Future<Output = T>, other: impl Future<Output = T>) -> T {
    let (mut one, mut other) = (pin!(one), pin!(other));
    poll_fn(|cx| match one.as_mut().poll(cx) {
        Poll::Pending => other.as_mut().poll(cx),
        ready => ready,
    })
    .await
}

impl Function for Mirror {
    type Settings = Settings;

    const NEEDS_ONE_CHILD: bool = true;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        let briefing = Briefing::new(&start, settings, cx.situation());
        let mirror = assemble::open(cx, &start, &briefing).await?;
        mirror.report_healed();
        let geometry = mirror.offered();
        let made = geometry.fresh.then(|| "a mirror".into()).into_iter().collect();
        Ok((mirror, Offer { exports: vec![Ok(geometry)], boundary: 0, size: geometry.size, made }))
    }

    async fn serve(&self, call: &Call) -> Reply {
        let reply = match (call.op, call.outcome) {
            (Op::Read, Some(outcome)) => self.read_again(call, outcome).await,
            (_, Some(outcome)) if outcome.is_unverified() => self.write_again(call).await,
            (_, Some(outcome)) => self.conclude(call, outcome).await,
            // A discard may leave anything behind, and not the same on every leg.
            (Op::Discard, None) if !self.geometry.unmaps => Ok(Reply::Done(Status::Ok)),
            (op, None) if op.writes() => {
                self.write(call, true).await.inspect_err(|status| self.set_trouble(*status))
            }
            (Op::Flush, None) => {
                self.has_flushed.set(true);
                self.record().await.map(|()| Reply::Route(self.live_legs(0)))
            }
            (_, None) => self.read(call).await,
        };
        reply.unwrap_or_else(Reply::Done)
    }

    async fn background(&self) {
        let note_takeover = async {
            self.changed.until(|| self.taken.get().is_some()).await;
            self.update_notes().await;
        };
        let mut tasks: Vec<Pin<Box<dyn Future<Output = ()>>>> = vec![
            Box::pin(self.watch_for_slow_legs()),
            Box::pin(self.bring_back_slow_legs()),
            Box::pin(self.run_scrubs()),
        ];
        if !self.geometry.read_only {
            tasks.push(Box::pin(self.keep_legs_in_sync()));
            tasks.push(Box::pin(self.sweep()));
            tasks.push(Box::pin(self.wait_for_space()));
            tasks.push(Box::pin(self.keep_notes()));
            tasks.push(Box::pin(note_takeover));
        }
        join_all(tasks).await;
    }

    async fn command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        match method {
            "scrub" => self.scrub(&params).await,
            "look" => {
                self.look_at_legs().await;
                Ok(Value::Null)
            }
            "force" => self.force(&params).await,
            _ => anyhow::bail!("it has no command {method}"),
        }
    }

    async fn update(&self, settings: Option<Settings>, update: Update) -> anyhow::Result<Updated> {
        if settings.is_some_and(|new| new.sum_cache != self.settings.get().sum_cache) {
            return Ok(Updated::NeedsRestart);
        }
        let mut exports = Vec::new();
        if let Some(children) = &update.children {
            self.grow_on(children).await?;
            self.record().await.context("the headers cannot be written")?;
            self.report();
            exports.push((0, Ok(Geometry { fresh: false, ..self.offered() })));
        }
        settings.into_iter().for_each(|settings| self.settings.set(settings));
        if let Some(timeouts) = update.timeouts {
            self.remote_timeouts.replace(timeouts);
        }
        Ok(Updated::Done { exports, size: self.offered().size, made: Vec::new() })
    }

    async fn stop(&self) -> anyhow::Result<()> {
        self.stopping.set(true);
        if self.geometry.read_only || self.taken.get().is_some() {
            return Ok(());
        }
        self.cx.revoke_writes(self.layout().all()).await?;
        match self.save_progress().await.and(self.clear_idle_regions(true).await) {
            Err(status) if status.is_out_of_space() => {
                log::warn!("some checksums have found no space: the next start computes them anew");
            }
            result => result?,
        }
        if self.members.borrow().live().any(|child| self.briefing.reach(child).is_shared) {
            self.is_given_up.set(true);
            self.members.borrow_mut().changes += 1;
            let timeout = async {
                self.cx.sleep(FAREWELL).await;
                Err(Status::Io)
            };
            first_of(self.record(), timeout).await?;
        }
        self.finish_notes().await;
        Ok(())
    }
}

impl Mirror {
    fn layout(&self) -> Layout {
        self.layout.get()
    }

    /// What it may serve, once the headers are recorded.
    fn offered(&self) -> Geometry {
        Geometry { size: self.size_in_headers.get(), ..self.geometry }
    }

    fn live_legs(&self, offset: u64) -> Legs {
        self.members.borrow().legs(DATA_OFFSET + offset)
    }

    /// In seconds since 1970.
    fn time(&self) -> u64 {
        self.briefing.now.saturating_add(self.cx.now().saturating_sub(self.opened_at).as_secs())
    }

    /// Whether no new work may begin in the background.
    fn has_ended(&self) -> bool {
        self.stopping.get() || self.taken.get().is_some()
    }

    fn set_trouble(&self, status: Status) {
        self.trouble.set(status);
        self.troubled_at.set(self.cx.now());
        self.report();
    }

    /// Takes a write that has written nothing, because the router could not verify what is beside it.
    async fn write_again(&self, call: &Call) -> Result<Reply, Status> {
        self.mend_for_write(call.extent).await?;
        self.write(call, false).await
    }

    /// `may_wait` lets it see the write through, which is how it learns that a trouble has passed.
    async fn write(&self, call: &Call, may_wait: bool) -> Result<Reply, Status> {
        self.confirm_tenure_if_due().await?;
        let range = call.extent.offset..call.extent.end();
        let regions = self.layout().regions_of(call.extent);
        let is_held = |extent: Extent| self.window_lock.is_taken(&(extent.offset..extent.end()));
        let may_go = || !self.stopping.get() && !is_held(call.extent);
        // Each wait can undo what an earlier one waited for.
        while !(may_go()
            && self.members.borrow().is_recorded()
            && self.regions.borrow().is_durable(&regions)
            && self.has_sums_for(call.extent.offset)
            && self.lost.borrow().within(&range).next().is_none())
        {
            if self.forget_lost(range.clone()) {
                self.update_notes().await;
            }
            self.window_lock.released.until(may_go).await;
            self.set_intent(self.foreseen(call.extent)).await?;
            self.record().await?;
            if !self.has_sums_for(call.extent.offset) {
                self.load(self.page_at(call.extent.offset)).await?;
            }
        }
        self.check_not_taken()?;
        self.regions.borrow_mut().touched.insert_range(regions.clone());
        for child in self.members.borrow().away() {
            self.regions.borrow_mut().mark_missed(child, regions.clone());
        }
        // A full leg gets what frees space too, as the others may be waiting for that space.
        let offset = DATA_OFFSET + call.extent.offset;
        let to_all = || {
            let members = self.members.borrow();
            let mut legs = members.legs(offset);
            members.full().for_each(|child| legs.push(Leg { child, offset }));
            legs
        };
        let legs = match call.op {
            Op::Discard => return Ok(Reply::RouteAsZeros(to_all())),
            Op::Unmap => to_all(),
            _ => self.live_legs(call.extent.offset),
        };
        if self.trouble.get() != Status::Ok && may_wait {
            let outcome = call.send(legs).await;
            if outcome.is_unverified() {
                return Box::pin(self.write_again(call)).await;
            }
            return self.conclude(call, outcome).await;
        }
        let whole = self.layout().extent_of(regions);
        let has_lost = self.lost.borrow().within(&(whole.offset..whole.end())).next().is_some();
        if !is_held(whole) && !has_lost {
            self.cx.lease_writes(whole, self.live_legs(whole.offset));
        }
        Ok(Reply::Route(legs))
    }

    /// Ends a write or flush that has been to the legs. All that it learns takes effect before
    /// its first `await`, and so before any revoke that waited for the request ends.
    async fn conclude(&self, call: &Call, outcome: Outcome) -> Result<Reply, Status> {
        let result = self.weigh(outcome.iter());
        self.set_trouble(result.into());
        if call.op != Op::Flush && self.taken.get().is_none() {
            // The legs that are not in sync after this get the regions when they catch up.
            for (child, status) in outcome.iter() {
                let is_in_sync = self.members.borrow().is_in_sync(child);
                if !is_in_sync && (status != Status::Ok || result.is_err()) {
                    let regions = self.layout().regions_of(call.extent);
                    self.regions.borrow_mut().mark_lacking(child, regions);
                }
            }
            if let Err(status) = result {
                self.settle_failed_write(call.extent, status).await;
            }
        }
        self.record().await?;
        Ok(result.into())
    }
}

//! The snapshot function: a thin pool of volumes and their snapshots.
//!
//! It leases each run of clusters to its place in the pool, for writing only while nothing
//! shares it, and is called for first touches, allocation, copy-on-write, discards and flushes.
//! `serve.rs` has the order of those steps, and `log.rs` what makes them durable.

#![forbid(unsafe_code)]

mod check;
mod commands;
mod delete;
mod diff;
mod exports;
mod fetch;
mod format;
mod health;
mod kind;
mod list;
mod log;
mod metadata;
mod notes;
mod open;
mod prepare;
mod punch;
mod serve;
mod survey;
mod update;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::pin::{Pin, pin};

use anyhow::Context as _;
use serde_json::{Value, to_value};
use vblk_function::control::{Space, Update, Updated};
use vblk_function::store::Uuid;
use vblk_function::{
    Call, Context, Function, Geometry, Health, Legs, Lock, Offer, Op, Reply, Signal, Start, Status,
    join_all,
};

pub use check::Checked;
pub use commands::{Create, NewClone};
pub use diff::{Diff, Difference, Page};
pub use kind::{KIND, Settings};
pub use list::{Listed, Listing};

use exports::Exports;
use format::{Layout, Pointer};
use metadata::{Metadata, Snag};

pub struct Snap {
    cx: Context,
    child: Cell<Geometry>,
    /// Its child is on the network, where it can lose power while this machine does not.
    is_far: Cell<bool>,
    name: String,
    uuid: Uuid,
    /// Only its number of clusters changes, and that only rises.
    layout: Cell<Layout>,
    read_only: bool,
    fail_when_full: Cell<bool>,

    exports: RefCell<Exports>,
    metadata: RefCell<Metadata>,
    log: RefCell<log::Log>,
    /// Clusters of a volume whose mapping is changing. Calls for them wait, and no lease is
    /// granted on them, until the change is in the log.
    busy: RefCell<Vec<(usize, Range<u64>)>>,
    /// The blocks that have been missed and are being read.
    fetching: RefCell<Vec<Pointer>>,
    /// Odd while a snapshot is being taken, when writes wait.
    snapshots: Cell<u64>,
    /// Odd while free clusters are held to be punched.
    punches: Cell<u64>,
    /// Odd while free clusters are held to be prepared.
    preparations: Cell<u64>,
    /// A cluster that reads as blank may not yet be so after a loss of the child's cache.
    has_unflushed_holes: Cell<bool>,
    /// The last write to a new cluster has failed, as on a full file system.
    last_fill_failed: Cell<bool>,
    /// The generation in which a flush of the child last failed.
    suspect_log: Cell<Option<u64>>,
    /// What the stack's record is to have.
    notes: Cell<notes::Notes>,
    one_command: Lock,
    one_survey: Lock,
    one_commit: Lock,
    one_writer: Lock,
    /// Notified when any of the above changes, or space is freed.
    changed: Signal,
    /// Deleted volumes may be about to give space back.
    reclaimable: Cell<bool>,
    /// Metadata could not be written. From then on only reads are served.
    broken: Cell<bool>,
    /// A checkpoint has found no space below. Nothing changes until one has succeeded.
    starved: Cell<bool>,
    stopping: Cell<bool>,
    /// Its state, and the reason for that.
    trouble: RefCell<(Health, String)>,
    reported: Cell<Option<Space>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Error {
    /// The pool itself is out of clusters.
    Full,
    /// See [`Snap::starved`].
    Starved,
    Damaged,
    Below(Status),
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Below(status)
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Full => f.write_str("the pool is full"),
            Self::Starved => f.write_str(
                "there is no space below it for its metadata; a change that it could not store \
                 takes effect once there is, unless the stack is stopped first",
            ),
            Self::Below(status) if status.is_out_of_space() => {
                f.write_str("what it sits on is out of space")
            }
            Self::Damaged => f.write_str("the pool's metadata is damaged"),
            Self::Below(status) => status.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl Function for Snap {
    type Settings = Settings;

    const RELIES_ON_OWN_WRITES_ONLY: bool = true;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        match open::open(cx.clone(), &start, &settings, open::Space::Unknown).await {
            Err(error) if error.downcast_ref() == Some(&Error::Starved) => {
                ::log::warn!("no volume can be made or grown: what it sits on is out of space");
                open::open(cx.clone(), &start, &settings, open::Space::Lacking).await
            }
            opened => opened,
        }
    }

    async fn serve(&self, call: &Call) -> Reply {
        let Some(volume) = self.exports.borrow().volume_of(call.extent.export) else {
            return Reply::Done(Status::Io);
        };
        let whole_clusters = call.extent.len.is_multiple_of(self.layout().cluster_size);
        let reply = match (call.op, call.outcome) {
            (Op::Flush, Some(outcome)) => {
                self.note_flush(outcome.status());
                Ok(Reply::Done(outcome.status()))
            }
            (_, Some(outcome)) => Ok(Reply::Done(outcome.status())),
            (Op::Flush, None) if self.is_committed() => match call.may_route_a_flush() {
                true => Ok(Reply::Route(Legs::one(0, 0))),
                false => Ok(self.flush_below().await.into()),
            },
            (Op::Flush, None) => self.commit().await.map(|()| Reply::Done(Status::Ok)),
            (Op::Discard | Op::Unmap, None) if whole_clusters => self.unmap(call, volume).await,
            (Op::Discard, None) => Ok(Reply::Done(Status::Ok)),
            (op, None) if op.writes() => self.write(call, volume).await,
            (_, None) => self.read(call, volume).await,
        };
        let status = match reply {
            Ok(Reply::Done(status)) | Err(Error::Below(status)) => status,
            Ok(route) => return route,
            Err(Error::Full) => Status::NoSpace,
            Err(Error::Starved) => Status::Full,
            Err(Error::Damaged) => Status::Io,
        };
        // `when_full` holds for what is below the pool too.
        let fails = status == Status::Full && self.fail_when_full.get() && call.op.writes();
        Reply::Done(if fails && call.op != Op::Discard { Status::NoSpace } else { status })
    }

    async fn background(&self) {
        if !self.read_only {
            let chores: [Pin<&mut dyn Future<Output = ()>>; 7] = [
                pin!(self.look_after_deleted()),
                pin!(self.settle_releases()),
                pin!(self.punch_freed()),
                pin!(self.keep_reporting()),
                pin!(self.end_starvation()),
                pin!(self.fill_old_homes()),
                pin!(self.keep_notes()),
            ];
            join_all(chores).await;
        }
    }

    async fn command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        // These may take long, and work on a view, so the others need not wait for them.
        match method {
            "list" => return Ok(to_value(self.list().await)?),
            "volumes" => return Ok(to_value(self.volumes())?),
            "check" => return Ok(to_value(self.check().await?)?),
            _ => {}
        }
        let _held = self.one_command.take().await;
        self.run_command(method, params).await
    }

    async fn update(&self, settings: Option<Settings>, update: Update) -> anyhow::Result<Updated> {
        self.apply_update(settings, &update).await
    }

    async fn stop(&self) -> anyhow::Result<()> {
        if !self.read_only {
            // Or it would go on giving more to punch. The next start takes it up.
            self.stopping.set(true);
            self.retry_checkpoint().await;
            if self.log.borrow().has_news() || self.metadata.borrow().has_released_data() {
                match self.checkpoint().await {
                    // The log has all that was acknowledged.
                    Err(Error::Starved) if self.is_committed() => {}
                    result => result?,
                }
            }
            self.finish_punching().await;
        }
        Ok(())
    }
}

impl Snap {
    fn layout(&self) -> Layout {
        self.layout.get()
    }

    /// The number of `VOLUME` or `VOLUME@NAME`.
    fn find(&self, name: &str) -> anyhow::Result<usize> {
        let what = if name.contains('@') { "snapshot" } else { "volume" };
        let number = self.metadata.borrow().volumes.find(name);
        number.with_context(|| format!("it has no {what} {name}"))
    }

    /// Lets calls and the watchdog in, by a request that ends in the router.
    async fn give_way(&self) {
        let _ = self.cx.request(Op::IsZero, 0, 0, 0).await;
    }

    /// Deals with what stopped an operation on the metadata. `Ok` means: run it again.
    async fn overcome(&self, snag: Snag) -> Result<(), Error> {
        match snag {
            Snag::Miss(pointer, magic) => self.fetch(pointer, magic).await,
            Snag::NoSpace => self.make_room().await,
            Snag::Unprepared(purpose, wanted) => self.prepare(purpose, wanted).await,
            Snag::Damaged => Err(self.damaged()),
        }
    }

    /// Gets back some of the clusters that are held for no volume's sake.
    async fn make_room(&self) -> Result<(), Error> {
        if self.is_preparing() {
            self.finish_preparing().await;
            return Ok(());
        }
        if self.is_punching() {
            let punches = self.punches.get();
            self.changed.until(|| self.punches.get() != punches).await;
            return Ok(());
        }
        if !self.metadata.borrow().has_released() && self.metadata.borrow().kept_for_view() > 0 {
            self.metadata.borrow_mut().close_view();
        }
        if self.read_only || !self.metadata.borrow().has_released() {
            return Err(Error::Full);
        }
        self.checkpoint().await
    }

    /// Runs a restartable operation on the metadata to its end.
    async fn persist<T>(
        &self,
        mut operation: impl FnMut(&mut Metadata) -> Result<T, Snag>,
    ) -> Result<T, Error> {
        loop {
            let result = operation(&mut self.metadata.borrow_mut());
            match result {
                Ok(value) => return Ok(value),
                Err(snag) => self.overcome(snag).await?,
            }
        }
    }
}

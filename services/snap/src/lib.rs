//! The snapshot function: a thin pool of volumes and their snapshots.
//!
//! It leases each run of clusters to its place in the pool, for writing only while nothing
//! shares it, and is called for first touches, allocation, copy-on-write, discards and flushes.
//! `serve.rs` has the order of those steps, and `log.rs` what makes them durable.

#![forbid(unsafe_code)]

mod commands;
mod delete;
mod format;
mod log;
mod metadata;
mod open;
mod serve;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vblk_function::store::{BLOCK_BYTES, Block, Uuid};
use vblk_function::{
    Call, Context, Extent, Function, Health, Lock, Offer, Op, Reply, Signal, Start, Status, Ticket,
};
use zerocopy::{FromZeros, IntoBytes};

pub use commands::{Create, Listed, Listing};

use format::Layout;
use metadata::{Metadata, Snag};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Settings {
    /// `volumes` counts, although this is not the node's first start.
    #[serde(default)]
    pub is_reloaded: bool,
    /// Its child is on the network, where it can lose power while this machine does not.
    #[serde(default)]
    pub is_far: bool,
    /// The volumes to make or grow, with their sizes.
    pub volumes: BTreeMap<String, u64>,
    pub cluster_size: Option<u32>,
    pub fail_when_full: bool,
    /// For a new pool; by default it follows from the size.
    pub log_blocks: Option<u64>,
}

pub struct Snap {
    cx: Context,
    is_far: bool,
    name: String,
    uuid: Uuid,
    layout: Layout,
    read_only: bool,
    fail_when_full: bool,
    /// The volume behind each export.
    exports: Vec<Option<usize>>,
    metadata: RefCell<Metadata>,
    log: RefCell<log::Log>,
    /// Clusters of a volume whose mapping is changing. Calls for them wait, and no lease is
    /// granted on them, until the change is in the log.
    busy: RefCell<Vec<(usize, Range<u64>)>>,
    /// Odd while a snapshot is being taken, when writes wait.
    snapshots: Cell<u64>,
    one_command: Lock,
    one_commit: Lock,
    one_writer: Lock,
    /// Notified when any of the above changes, or space is freed.
    changed: Signal,
    /// Deleted volumes may be about to give space back.
    reclaimable: Cell<bool>,
    /// Metadata could not be written. From then on only reads are served.
    broken: Cell<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Error {
    /// The pool itself is out of clusters.
    Full,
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
            Self::Damaged => f.write_str("the pool's metadata is damaged"),
            Self::Below(status) => status.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl Function for Snap {
    type Settings = Settings;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        open::open(cx, &start, &settings).await
    }

    async fn serve(&self, call: &Call) -> Reply {
        let Some(&Some(volume)) = self.exports.get(usize::from(call.extent.export)) else {
            return Reply::Done(Status::Invalid);
        };
        let whole_clusters = call.extent.len.is_multiple_of(self.layout.cluster_size);
        let reply = match (call.op, call.outcome) {
            (_, Some(outcome)) => Ok(Reply::Done(outcome.status())),
            (Op::Flush, None) => self.commit().await.map(|()| Reply::Done(Status::Ok)),
            (Op::Discard | Op::Unmap, None) if whole_clusters => self.unmap(call, volume).await,
            (Op::Discard, None) => Ok(Reply::Done(Status::Ok)),
            (op, None) if op.writes() => self.write(call, volume).await,
            (_, None) => self.read(call, volume).await,
        };
        reply.unwrap_or_else(|error| {
            Reply::Done(match error {
                Error::Full => Status::NoSpace,
                Error::Damaged => Status::Io,
                Error::Below(status) => status,
            })
        })
    }

    async fn background(&self) {
        self.look_after_deleted().await;
    }

    async fn command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        let _held = self.one_command.take().await;
        match method {
            "create" => self.create(serde_json::from_value(params)?).await.map(|()| Value::Null),
            "delete" => {
                self.delete(&serde_json::from_value::<String>(params)?).await.map(|()| Value::Null)
            }
            "list" => Ok(serde_json::to_value(self.list())?),
            _ => anyhow::bail!("it has no command {method}"),
        }
    }

    async fn stop(&self) -> anyhow::Result<()> {
        if !self.read_only && self.log.borrow().has_news() {
            self.checkpoint().await?;
        }
        Ok(())
    }
}

impl Snap {
    /// Deals with what stopped an operation on the metadata. `Ok` means: run it again.
    async fn overcome(&self, snag: Snag) -> Result<(), Error> {
        let (pointer, magic) = match snag {
            Snag::Miss(pointer, magic) => (pointer, magic),
            Snag::NoSpace if !self.read_only && self.metadata.borrow().has_released() => {
                return self.checkpoint().await;
            }
            Snag::NoSpace => return Err(Error::Full),
            Snag::Damaged => return Err(self.damaged()),
        };
        let (mut block, generation) =
            (Box::new(Block::new_zeroed()), self.metadata.borrow().generation);
        let offset = pointer.address() * BLOCK_BYTES;
        let read = self.cx.read(0, offset, block.as_mut_bytes()).await;
        let mut metadata = self.metadata.borrow_mut();
        match read {
            // After a checkpoint, the place may rightly hold something else.
            _ if metadata.generation != generation => Ok(()),
            Ok(()) if metadata.cache.admit(pointer, magic, block) => Ok(()),
            Ok(()) | Err(Status::Invalid) => {
                metadata.cache.condemn(pointer);
                self.damaged();
                ::log::warn!("the block of metadata at byte {offset} is bad");
                // The operation may be able to go round it.
                Ok(())
            }
            Err(status) => Err(status.into()),
        }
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

    /// Revokes the write leases of whole volumes, at once.
    fn revoke_writes(&self, concerned: impl Fn(usize) -> bool) -> Vec<Ticket> {
        let exports = (0..).zip(&self.exports).filter(|(_, volume)| volume.is_some_and(&concerned));
        exports
            .map(|(export, _)| self.cx.revoke_writes(Extent { export, offset: 0, len: u64::MAX }))
            .collect()
    }

    fn damaged(&self) -> Error {
        self.set_health(Health::Degraded, "some of its metadata is damaged".into());
        Error::Damaged
    }

    fn set_health(&self, health: Health, detail: String) {
        if !self.broken.get() {
            self.cx.set_health(health, detail);
        }
    }
}

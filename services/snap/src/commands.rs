//! `snap create`, `snap clone` and `snap rollback`.

mod describe;
mod graft;
mod luks;

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value, to_value};
use vblk_function::join_all;

use crate::Snap;
use crate::format::{MAX_VOLUMES, Name, RECORDS_PER_BLOCK, Record};
use crate::metadata::Metadata;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Create {
    /// Each as `VOLUME@NAME`. They are taken at one instant.
    pub snapshots: Vec<String>,
    /// Seconds since 1970.
    pub time: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NewClone {
    /// As `VOLUME@NAME`.
    pub snapshot: String,
    pub volume: String,
    #[serde(default)]
    pub headers: Headers,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Rollback {
    /// `snapshot` is `VOLUME@NAME`.
    WithHeaders {
        snapshot: String,
        headers: Headers,
    },
    Snapshot(String),
}

/// The offsets in a snapshot's volume at which the config has crypt nodes. `None` says that the
/// config does not tell what the volume is for. A LUKS header anywhere else is a guest's own.
pub type Headers = Option<Vec<u64>>;

impl Snap {
    /// Runs a command. The caller holds `one_command`.
    pub(crate) async fn run_command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        match method {
            "diff" => return Ok(to_value(self.diff(from_value(params)?).await?)?),
            "describe" => {
                return Ok(to_value(self.describe_one(&from_value::<String>(params)?).await?)?);
            }
            "create" => self.create(from_value(params)?).await?,
            "clone" => self.clone_snapshot(from_value(params)?).await?,
            "rollback" => match from_value(params)? {
                Rollback::WithHeaders { snapshot, headers } => {
                    self.roll_back(&snapshot, headers).await?
                }
                Rollback::Snapshot(snapshot) => self.roll_back(&snapshot, None).await?,
            },
            "live-header" => return Ok(to_value(self.live_header(from_value(params)?).await?)?),
            "key-copies" => return Ok(to_value(self.key_copies(from_value(params)?).await?)?),
            "mark-header" => self.mark_header(from_value(params)?).await?,
            "delete" => self.delete(&from_value::<String>(params)?).await?,
            _ => anyhow::bail!("it has no command {method}"),
        }
        Ok(Value::Null)
    }

    pub(crate) async fn create(&self, Create { snapshots, time }: Create) -> anyhow::Result<()> {
        ensure!(!self.read_only, "it is read-only");
        ensure!(
            (1..=RECORDS_PER_BLOCK).contains(&snapshots.len()),
            "it takes 1 to {RECORDS_PER_BLOCK} snapshots at once"
        );
        let mut records = Vec::new();
        for (position, snapshot) in snapshots.iter().enumerate() {
            let metadata = self.metadata.borrow();
            let (volume, name) = snapshot
                .split_once('@')
                .with_context(|| format!("{snapshot} is not VOLUME@NAME"))?;
            let origin = metadata
                .volumes
                .find(volume)
                .with_context(|| format!("it has no volume {volume}"))?;
            let taken = metadata.volumes.find(snapshot).is_some()
                || snapshots[..position].contains(snapshot);
            ensure!(!taken, "{snapshot} exists already");
            let number = self.vacancy(position)?;
            records.push(Record {
                name: Name::new(name)?,
                ..Record::new(Record::SNAPSHOT, origin.try_into()?, number as u64, time)
            });
        }
        // The next write copies the root, and every other waits for that: read what it needs now.
        for record in &records {
            let _ = self
                .persist(|metadata| match metadata.volumes[record.volume.get() as usize].tree() {
                    tree if tree.root.is_null() => Ok(Vec::new()),
                    tree => metadata.clusters_below(tree.root, tree.depth - 1),
                })
                .await;
        }
        // If that takes a checkpoint, let it be outside the pause.
        self.ready_to_change().await?;

        // The instant: no write is on its way to a cluster that is about to be shared.
        self.snapshots.update(|count| count + 1);
        let concerned = records.iter().map(|record| record.volume.get() as usize);
        join_all(self.revoke_writes(concerned)).await;
        let change = self.change(&records).await;
        self.snapshots.update(|count| count + 1);
        self.changed.notify();

        self.logged(change?).await?;
        Ok(self.commit().await?)
    }

    /// A vacant place in the directory, after `skipped` others.
    fn vacancy(&self, skipped: usize) -> anyhow::Result<usize> {
        let number = self.metadata.borrow().volumes.vacancies().nth(skipped);
        number.with_context(|| {
            format!("it has {MAX_VOLUMES} volumes and snapshots, which is the limit")
        })
    }

    /// Finds the snapshot for a clone or a rollback, either of which takes a vacant place.
    fn find_source(&self, name: &str) -> anyhow::Result<usize> {
        ensure!(!self.read_only, "it is read-only");
        ensure!(name.contains('@'), "{name} is not VOLUME@NAME");
        self.vacancy(0)?;
        self.find(name)
    }

    pub(crate) async fn clone_snapshot(&self, order: NewClone) -> anyhow::Result<()> {
        let (snapshot, name) = (self.find_source(&order.snapshot)?, Name::new(&order.volume)?);
        ensure!(self.find(&order.volume).is_err(), "{} exists already", order.volume);
        let kept = self.headers_to_keep(snapshot, order.headers).await?;
        if self.clusters_to_graft(snapshot, &kept).await?.is_empty() {
            let clone = |metadata: &mut Metadata| metadata.clone_snapshot(snapshot, name);
            return Ok(self.change_by_checkpoint(clone).await?);
        }
        // The header is taken at one instant, and no write lease is left on what it shares.
        let _busy = self.seize(self.origin_of(snapshot)).await?;
        let finish = |metadata: &mut Metadata, staged| metadata.name_staged(staged, name);
        Ok(self.graft(snapshot, &kept, finish).await?)
    }

    async fn roll_back(&self, name: &str, headers: Headers) -> anyhow::Result<()> {
        let snapshot = self.find_source(name)?;
        let volume = self.origin_of(snapshot);
        let _busy = self.seize(volume).await?;
        let kept = self.headers_to_keep(snapshot, headers).await?;
        if self.clusters_to_graft(snapshot, &kept).await?.is_empty() {
            self.change_by_checkpoint(|metadata| metadata.roll_back(snapshot)).await?;
        } else {
            let finish = |metadata: &mut Metadata, staged| metadata.swap_staged(staged, volume);
            self.graft(snapshot, &kept, finish).await?;
        }
        self.begin_to_reclaim();
        Ok(())
    }

    fn origin_of(&self, snapshot: usize) -> usize {
        self.metadata.borrow().volumes[snapshot].origin.get() as usize
    }
}

//! `snap create` and `snap list`.

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use vblk_function::join_all;

use crate::Snap;
use crate::format::{MAX_VOLUMES, Name, RECORDS_PER_BLOCK, Record, Volume};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Create {
    /// Each as `VOLUME@NAME`. They are taken at one instant.
    pub snapshots: Vec<String>,
    /// Seconds since 1970.
    pub time: u64,
}

/// Sizes are in bytes.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Listing {
    pub pool: String,
    pub cluster_size: u64,
    pub capacity: u64,
    pub used: u64,
    /// How many deleted volumes and snapshots still hold space.
    #[serde(default)]
    pub deleting: usize,
    pub volumes: Vec<Listed>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Listed {
    /// As `on` would name it.
    pub name: String,
    pub size: u64,
    /// What it maps, shared or not.
    pub mapped: u64,
    /// Set for a snapshot.
    pub created: Option<u64>,
}

impl Snap {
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
                .find_volume(volume)
                .with_context(|| format!("it has no volume {volume}"))?;
            let taken = metadata.find_volume(snapshot).is_some()
                || snapshots[..position].contains(snapshot);
            ensure!(!taken, "{snapshot} exists already");
            let number = metadata.vacancies().nth(position).with_context(|| {
                format!("it has {MAX_VOLUMES} volumes and snapshots, which is the limit")
            })?;
            records.push(Record {
                name: Name::new(name)?,
                ..Record::new(Record::SNAPSHOT, origin.try_into()?, number as u64, time)
            });
        }
        // If that takes a checkpoint, let it be outside the pause.
        self.ready_to_change().await?;

        // The instant: no write is on its way to a cluster that is about to be shared.
        self.snapshots.update(|count| count + 1);
        let concerned =
            |volume| records.iter().any(|record| record.volume.get() as usize == volume);
        join_all(self.revoke_writes(concerned)).await;
        let change = self.change(&records).await;
        self.snapshots.update(|count| count + 1);
        self.changed.notify();

        self.logged(change?).await?;
        Ok(self.commit().await?)
    }

    pub(crate) fn list(&self) -> Listing {
        let metadata = self.metadata.borrow();
        let bytes = |clusters: u64| clusters.saturating_mul(self.layout.cluster_size);
        let listed = |(number, volume): (usize, &Volume)| {
            let (origin, mut name) = (volume.origin.get() as usize, volume.name.text());
            let snapshot = volume.kind == Volume::SNAPSHOT;
            if snapshot {
                name = format!("{}@{name}", metadata.volumes[origin].name.text());
            }
            let listed = Listed {
                name: format!("{}/{name}", self.name),
                size: volume.size.get(),
                mapped: bytes(volume.mapped.get()),
                created: snapshot.then_some(volume.created.get()),
            };
            (
                if snapshot { (origin, true, volume.serial.get()) } else { (number, false, 0) },
                listed,
            )
        };
        let has_name = |(_, it): &(usize, &Volume)| {
            matches!(it.kind.get(), Volume::WRITABLE | Volume::SNAPSHOT)
        };
        let mut volumes: Vec<_> =
            metadata.volumes.iter().enumerate().filter(has_name).map(listed).collect();
        volumes.sort_by_key(|(family, _)| *family);
        Listing {
            pool: self.name.clone(),
            cluster_size: self.layout.cluster_size,
            capacity: bytes(metadata.capacity()),
            used: bytes(metadata.used_clusters()),
            deleting: metadata.deleted().count(),
            volumes: volumes.into_iter().map(|(_, listed)| listed).collect(),
        }
    }
}

//! `snap list`.

use serde::{Deserialize, Serialize};

use crate::Snap;
use crate::format::Volume;
use crate::survey::Survey;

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
    /// What it alone holds, with the nodes of its map: deleting it would free that. Not known
    /// if a map is damaged.
    #[serde(default)]
    pub exclusive: Option<u64>,
    /// Set for a snapshot.
    pub created: Option<u64>,
}

impl Snap {
    pub(crate) fn full_name(&self, volumes: &[Volume], volume: &Volume) -> String {
        let (pool, name) = (&self.name, volume.name.text());
        match volume.kind.get() {
            Volume::SNAPSHOT => {
                format!("{pool}/{}@{name}", volumes[volume.origin.get() as usize].name.text())
            }
            _ => format!("{pool}/{name}"),
        }
    }

    /// The pool's own figures, without its volumes.
    fn totals(&self) -> Listing {
        let metadata = self.metadata.borrow();
        Listing {
            pool: self.name.clone(),
            cluster_size: self.layout().cluster_size,
            capacity: self.bytes_of(metadata.capacity()),
            used: self.bytes_of(metadata.used_clusters()),
            deleting: metadata.volumes.deleted().count(),
            volumes: Vec::new(),
        }
    }

    fn bytes_of(&self, clusters: u64) -> u64 {
        clusters.saturating_mul(self.layout().cluster_size)
    }

    /// The entries of `all` that have a name. `alone` is how many clusters each holds alone.
    fn describe(&self, all: &[Volume], alone: Option<&[u64]>) -> Vec<Listed> {
        let mut numbers: Vec<_> = (0..all.len()).collect();
        numbers.retain(|it| matches!(all[*it].kind.get(), Volume::WRITABLE | Volume::SNAPSHOT));
        numbers.sort_by_key(|&number| match &all[number] {
            it if it.kind == Volume::SNAPSHOT => (it.origin.get() as usize, true, it.serial.get()),
            _ => (number, false, 0),
        });
        let listed = numbers.into_iter().map(|number| {
            let volume = &all[number];
            Listed {
                name: self.full_name(all, volume),
                size: volume.size.get(),
                mapped: self.bytes_of(volume.mapped.get()),
                exclusive: alone.map(|alone| self.bytes_of(alone[number])),
                created: (volume.kind == Volume::SNAPSHOT).then_some(volume.created.get()),
            }
        });
        listed.collect()
    }

    /// The listing without `exclusive`, which is the only figure that takes a walk of the maps.
    pub(crate) fn volumes(&self) -> Listing {
        Listing { volumes: self.describe(&self.metadata.borrow().volumes, None), ..self.totals() }
    }

    /// All figures are of one instant.
    pub(crate) async fn list(&self) -> Listing {
        let _held = self.one_survey.take().await;
        let totals = self.totals();
        let survey = Survey::new(self, None);
        let is_known = survey.walk_maps().await.is_ok() && survey.problems.borrow().is_empty();
        let alone = survey.alone.borrow();
        let volumes = self.describe(&survey.view.volumes, is_known.then_some(&alone));
        Listing { volumes, ..totals }
    }
}

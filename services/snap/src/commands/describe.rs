//! The command `describe`: what the `disk` commands need to know of one volume or snapshot.

use serde::Serialize;
use vblk_function::store::Uuid;

use crate::Snap;
use crate::format::Volume;

/// Bounds the size of the answer. Whoever deletes these snapshots asks again for the rest.
const MAX_SNAPSHOTS: usize = 256;

#[derive(Serialize)]
pub struct Description {
    /// Tells this pool from another that has had its name.
    store: Uuid,
    /// `None` if the pool has nothing of that name.
    volume: Option<Found>,
}

#[derive(Serialize)]
struct Found {
    size: u64,
    /// The names of some of its snapshots, without `VOLUME@`. Empty only if it has none.
    snapshots: Vec<String>,
    /// Where the data starts, if it begins with a LUKS header.
    luks_data_offset: Option<u64>,
}

impl Snap {
    /// `name` is `VOLUME` or `VOLUME@NAME`.
    pub(super) async fn describe_one(&self, name: &str) -> anyhow::Result<Description> {
        // A pool that cannot store its metadata may show a change that a restart would undo.
        self.check_writable()?;
        let Ok(number) = self.find(name) else {
            return Ok(Description { store: self.uuid, volume: None });
        };
        let header = self.luks_header(number, 0).await?;
        let metadata = self.metadata.borrow();
        let is_of_it =
            |it: &&Volume| it.kind == Volume::SNAPSHOT && it.origin.get() as usize == number;
        let snapshots = metadata.volumes.iter().filter(is_of_it).take(MAX_SNAPSHOTS);
        let found = Found {
            size: metadata.volumes[number].size.get(),
            snapshots: snapshots.map(|it| it.name.text()).collect(),
            luks_data_offset: header.and_then(|it| Some(it.locked_volume().ok()?.data_offset)),
        };
        Ok(Description { store: self.uuid, volume: Some(found) })
    }
}

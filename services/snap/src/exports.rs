//! Which volume or snapshot is behind each export, and what the pool offers there.

use std::collections::BTreeSet;

use vblk_function::{Call, Extent, Geometry, Status, Ticket};

use crate::format::Volume;
use crate::update::Provided;
use crate::{Error, Snap};

/// A request names its export in 16 bits.
pub const MAX_EXPORTS: usize = 1 << 16;

#[derive(Default)]
pub struct Exports {
    /// The volume behind each export, until that is deleted or the export is withdrawn.
    volumes: Vec<Option<usize>>,
    /// The same pairs of a volume and an export, in the order of the volumes.
    by_volume: BTreeSet<(usize, u16)>,
}

impl Exports {
    pub fn volume_of(&self, export: u16) -> Option<usize> {
        self.volumes.get(usize::from(export)).copied().flatten()
    }

    pub fn of(&self, volume: usize) -> impl Iterator<Item = u16> {
        self.by_volume.range((volume, 0)..=(volume, u16::MAX)).map(|(_, export)| *export)
    }

    pub fn set(&mut self, export: u16, volume: Option<usize>) {
        let at = usize::from(export);
        self.volumes.resize(self.volumes.len().max(at + 1), None);
        if let Some(old) = std::mem::replace(&mut self.volumes[at], volume) {
            self.by_volume.remove(&(old, export));
        }
        self.by_volume.extend(volume.map(|volume| (volume, export)));
    }

    pub fn close_all_of(&mut self, volume: usize) {
        for export in Vec::from_iter(self.of(volume)) {
            self.set(export, None);
        }
    }
}

impl Snap {
    /// Fails unless the call's export still leads to `volume`. That may change at any `await`,
    /// unless some of the volume is busy.
    pub(crate) fn check_export(&self, call: &Call, volume: usize) -> Result<(), Error> {
        let found = self.exports.borrow().volume_of(call.extent.export);
        if found == Some(volume) { Ok(()) } else { Err(Status::Io.into()) }
    }

    /// Revokes the write leases of whole volumes, at once.
    pub(crate) fn revoke_writes(&self, volumes: impl Iterator<Item = usize>) -> Vec<Ticket> {
        let exports = self.exports.borrow();
        let revoke = |export| self.cx.revoke_writes(Extent { export, offset: 0, len: u64::MAX });
        volumes.flat_map(|volume| exports.of(volume)).map(revoke).collect()
    }

    /// Has an export lead to `VOLUME` or `VOLUME@NAME`, and returns what it offers. Nothing of
    /// another volume may be leased there.
    pub(crate) fn open_export(
        &self,
        export: u16,
        name: &str,
        provided: &Provided,
    ) -> Result<Geometry, String> {
        let found = self.metadata.borrow().volumes.find(name);
        self.exports.borrow_mut().set(export, found);
        let pool = &self.name;
        match found {
            Some(volume) => {
                Ok(Geometry { fresh: provided.new.contains(name), ..self.geometry_of(volume) })
            }
            None if name.contains('@') => Err(format!("pool {pool:?} has no snapshot {name}")),
            None if provided.must_exist.contains(name) => Err(format!(
                "pool {pool:?} has no volume {name}, and makes none in the place of one that had data; \
                 mend the name or bring the pool back as it was, or else `vblk forget {pool}` has it made"
            )),
            None if provided.lacks_space => Err(format!(
                "pool {pool:?} has no volume {name}, and can make none: what it sits on is out of space"
            )),
            None => Err(format!("pool {pool:?} has no volume {name}")),
        }
    }

    pub(crate) fn geometry_of(&self, volume: usize) -> Geometry {
        let entry = self.metadata.borrow().volumes[volume];
        let block_size = self.child.get().block_size;
        Geometry {
            size: entry.size.get() - entry.size.get() % u64::from(block_size),
            block_size,
            granularity: self.layout().cluster_size.try_into().expect("at most 16 MiB"),
            read_only: self.read_only || entry.kind != Volume::WRITABLE,
            unmaps: true,
            fresh: false,
        }
    }
}

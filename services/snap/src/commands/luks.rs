//! What the pool knows of LUKS: where a header ends, and whether two have one volume key.
//!
//! That takes no passphrase. A snapshot with its volume's key is opened, cloned and rolled back to
//! with the volume's key slots, so that a passphrase which was removed stays removed.

use std::cell::Cell;
use std::ops::Range;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use vblk_luks::{Excerpt, Header};

use super::Headers;
use crate::format::{HAS_CLONES, Volume};
use crate::{Error, Snap};

/// Where a crypt node has its header.
#[derive(Deserialize)]
pub struct Place {
    /// As `VOLUME` or `VOLUME@NAME`.
    name: String,
    offset: u64,
}

/// What else in the pool has a header for a volume's key.
#[derive(Default, Serialize)]
pub struct Copies {
    /// How many snapshots the volume has.
    snapshots: usize,
    /// Its clones and what it is a clone of, as `on` would name them.
    volumes: Vec<String>,
}

impl Snap {
    /// Reads bytes of a volume that may be in use.
    pub(super) async fn read_volume(
        &self,
        volume: usize,
        mut offset: u64,
        mut into: &mut [u8],
    ) -> Result<(), Error> {
        let size = self.layout().cluster_size;
        while !into.is_empty() {
            let (index, within) = (offset / size, offset % size);
            let len = into.len().min((size - within).try_into().unwrap_or(usize::MAX));
            let cluster = self.cluster_of(volume, index).await?;
            match cluster {
                Some(it) => {
                    self.cx.read(0, self.layout().offset(it) + within, &mut into[..len]).await?
                }
                None => into[..len].fill(0),
            }
            // If the volume has let the cluster go meanwhile, it may hold another's data.
            if self.cluster_of(volume, index).await? == cluster {
                into = &mut into[len..];
                offset += len as u64;
            }
        }
        Ok(())
    }

    pub(super) async fn cluster_of(&self, volume: usize, index: u64) -> Result<Option<u64>, Error> {
        let run = self.persist(|metadata| metadata.run(volume, index, false)).await?;
        Ok(run.cluster.map(|first| first + (index - run.indices.start)))
    }

    /// The intact header at `offset`, if there is one. A read that fails is an error, because
    /// taking it for "no header" would bring removed passphrases back.
    pub(crate) async fn luks_header(
        &self,
        volume: usize,
        offset: u64,
    ) -> Result<Option<Header>, Error> {
        let size = self.metadata.borrow().volumes[volume].size.get().saturating_sub(offset);
        let failure = Cell::new(None);
        let read = async |at, into: &mut [u8]| {
            let result = self.read_volume(volume, offset + at, into).await;
            result.inspect_err(|error| failure.set(Some(*error))).map_err(|error| error.to_string())
        };
        let found = vblk_luks::find(read, size).await;
        match failure.get() {
            // Rolling back is a way out for a volume whose map is damaged.
            None | Some(Error::Damaged) => Ok(found.ok().flatten()),
            Some(error) => Err(error),
        }
    }

    /// The header of a snapshot's volume, if that has the snapshot's key.
    async fn header_for(&self, snapshot: usize, offset: u64) -> Result<Option<Header>, Error> {
        let Some(own) = self.luks_header(snapshot, offset).await? else { return Ok(None) };
        let live = self.luks_header(self.origin_of(snapshot), offset).await?;
        Ok(live.filter(|live| live.has_the_key_of(&own)))
    }

    /// The bytes that a rollback to this snapshot, or a clone of it, takes from its volume.
    pub(super) async fn headers_to_keep(
        &self,
        snapshot: usize,
        headers: Headers,
    ) -> Result<Vec<Range<u64>>, Error> {
        let marked = self.metadata.borrow().volumes[self.origin_of(snapshot)].luks_header.get();
        let mut kept = Vec::new();
        for offset in headers.unwrap_or_else(|| Vec::from_iter(marked.checked_sub(1))) {
            let volume =
                self.header_for(snapshot, offset).await?.and_then(|it| it.locked_volume().ok());
            kept.extend(volume.map(|volume| offset..offset + volume.data_offset));
        }
        Ok(kept)
    }

    /// The key slots by which crypt opens a snapshot, unless it is to use the snapshot's own.
    pub(super) async fn live_header(&self, place: Place) -> anyhow::Result<Option<Excerpt>> {
        ensure!(place.name.contains('@'), "{} is not VOLUME@NAME", place.name);
        let snapshot = self.find(&place.name)?;
        let Some(header) = self.header_for(snapshot, place.offset).await? else { return Ok(None) };
        let read = async |at, into: &mut [u8]| {
            let result = self.read_volume(self.origin_of(snapshot), place.offset + at, into).await;
            result.map_err(|error| error.to_string())
        };
        Ok(Some(Excerpt::of(&header, read).await?))
    }

    /// Notes that a header is a crypt node's, for a rollback or clone while the config has none.
    pub(super) async fn mark_header(&self, Place { name, offset }: Place) -> anyhow::Result<()> {
        let (volume, mark) = (self.find(&name)?, offset.saturating_add(1));
        let entry = self.metadata.borrow().volumes[volume];
        if !self.read_only && entry.kind == Volume::WRITABLE && entry.luks_header != mark {
            self.change_by_checkpoint(|metadata| metadata.set_luks_header(volume, mark)).await?;
        }
        Ok(())
    }

    pub(super) async fn key_copies(&self, Place { name, offset }: Place) -> anyhow::Result<Copies> {
        let volume = self.find(&name)?;
        let (all, features) = {
            let metadata = self.metadata.borrow();
            (metadata.volumes.to_vec(), metadata.features)
        };
        let is_of_it =
            |it: &&Volume| it.kind == Volume::SNAPSHOT && it.origin.get() as usize == volume;
        let mut copies =
            Copies { snapshots: all.iter().filter(is_of_it).count(), volumes: Vec::new() };
        let header = self.luks_header(volume, offset).await?;
        let Some(header) = header.filter(|_| features & HAS_CLONES != 0) else { return Ok(copies) };
        for (number, other) in all.iter().enumerate() {
            if number != volume
                && other.kind == Volume::WRITABLE
                && self
                    .luks_header(number, offset)
                    .await?
                    .is_some_and(|it| it.has_the_key_of(&header))
            {
                copies.volumes.push(self.full_name(&all, other));
            }
        }
        Ok(copies)
    }
}

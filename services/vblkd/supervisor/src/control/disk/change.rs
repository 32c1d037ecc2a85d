//! `disk.set` and `disk.resize`: edits to a disk's fragment.

use std::sync::Arc;

use serde::Deserialize;
use vblk_config::{Config, Kind, Source, Sources, format_size};

use super::folder::Folder;
use super::fragment::{Fragment, Keys};
use super::pool::Pool;
use super::{Outcome, Shape, Size, check_disk_name, fragment_of, not_reloaded, unedited};
use crate::control::seam::Change;
use crate::control::{Error, Server};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Set {
    disk: String,
    set: Keys,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Resize {
    disk: String,
    size: Size,
}

pub(super) fn not_whole_blocks(size: u64, block: u32) -> Error {
    Error::misuse(format!("{size} bytes is not a multiple of the disk's blocks of {block} bytes"))
}

/// The block size that the config gives a disk, if any.
fn block_size(config: &Config, disk: &str) -> Option<u32> {
    if let Kind::Disk(disk) = &config.nodes[config.find(disk)?].kind {
        disk.block_size
    } else {
        None
    }
}

/// What `edit` makes of a fragment.
fn edited(
    files: &Sources,
    name: &str,
    old: &Source,
    edit: impl FnOnce(&mut Fragment) -> Result<(), Error>,
) -> Result<Arc<Source>, Error> {
    let mut fragment = Fragment::parse(name, old.text())?;
    edit(&mut fragment)?;
    files.parse_fragment(name, fragment.text()).map_err(Error::misuse)
}

impl Server {
    /// The file follows the stack, so that a crash leaves no setting that the stack would have refused.
    pub(super) fn set_disk(&self, Set { disk: name, set }: Set) -> Result<Outcome, Error> {
        check_disk_name(&name)?;
        let _disk = self.locks.take([&name]);
        let in_force = fragment_of(&self.config(), &name)?;
        let files = self.files_on_disk()?;
        let new = edited(&files, &name, unedited(&files, &name, &in_force)?, |it| it.set(&set))?;
        if new.means_the_same_as(&in_force) {
            return self.outcome(&name, false, Vec::new());
        }
        let (proposal, _) = self.configs.propose(&name, Some(new.clone()), files)?;
        let size = self.node_status(&name)?.size;
        if let Some((size, block)) = size.zip(block_size(&proposal.after, &name))
            && !size.is_multiple_of(block.into())
        {
            return Err(not_whole_blocks(size, block));
        }
        let folder = Folder::of(&proposal.before);
        let draft = folder.draft(&name, new.text())?;
        let notes = self.submit_and_then(proposal, || draft.rename_to(new.path()))?;
        folder.sync()?;
        self.outcome(&name, true, notes)
    }

    /// The stack follows the file, because a volume that has grown cannot shrink again.
    pub(super) fn resize_disk(&self, request: Resize) -> Result<Outcome, Error> {
        let Resize { disk: name, size: Size(size) } = request;
        check_disk_name(&name)?;
        let _disk = self.locks.take([&name]);
        let config = self.config();
        let in_force = fragment_of(&config, &name)?;
        let shape = Shape::of(&config, &name, &in_force)?;
        let _volume = self.lock_volumes(&[format!("{}/{name}", shape.pool)])?;
        let pool = Pool { server: self, name: &shape.pool };
        let (old_size, new_size) = self.volume_sizes(&name, &pool, &shape, size)?;

        let files = self.files_on_disk()?;
        let old = files.get(&name).ok_or_else(|| not_reloaded(&files, &name))?.clone();
        let resized = |it| edited(&files, &name, it, |it| it.set_volume_size(pool.name, new_size));
        let new = resized(&in_force)?;
        // The file has the new size already if an earlier try could not tell what had become of it.
        if !old.means_the_same_as(&in_force) && !old.means_the_same_as(&new) {
            return Err(not_reloaded(&files, &name));
        }
        let is_changed = (shape.listed_size, old_size) != (new_size, new_size);
        if is_changed {
            let new = resized(&old)?;
            let (proposal, _) = self.configs.propose(&name, Some(new.clone()), files)?;
            let folder = Folder::of(&config);
            let write = |source: &Source| {
                folder.draft(&name, source.text())?.rename_to(new.path())?;
                folder.sync()
            };
            let grown = write(&new).and_then(|()| self.submit(Change::of(&proposal)));
            let now = pool.describe(&name).map(|it| it.volume.map(|volume| volume.size));
            match (grown, now) {
                (grown, Ok(Some(now))) if now < new_size => {
                    if grown.is_ok() {
                        self.submit(Change::between(&proposal.after, &proposal.before))?;
                    }
                    write(&old)?;
                    let refusal =
                        || Error::failed("the pool could not grow the volume; see its log");
                    return Err(grown.err().unwrap_or_else(refusal));
                }
                (Ok(_), _) => proposal.commit()?,
                (Err(error), _) => {
                    return Err(Error::failed(format!(
                        "{error}\nthe volume may have grown, so {} keeps the new size; repeat this \
                         command, or run `vblk reload`",
                        new.path().display()
                    )));
                }
            }
        }
        let outcome = self.outcome(&name, is_changed, Vec::new())?;
        match outcome.disk.size {
            Some(shown) if shown != size => Err(Error::failed(format!(
                "the volume has its new size, but disk {name} shows {shown} bytes and not {size}"
            ))),
            _ => Ok(outcome),
        }
    }

    /// The size that a disk's volume has, and the one that it needs for the client to see `size`.
    fn volume_sizes(
        &self,
        name: &str,
        pool: &Pool,
        shape: &Shape,
        size: u64,
    ) -> Result<(u64, u64), Error> {
        let status = self.status_once_started(name)?;
        let not_open = || Error::failed(format!("disk {name} has not opened: {}", status.detail));
        let block = status.face.as_ref().ok_or_else(not_open)?.block_size;
        if !size.is_multiple_of(block.into()) {
            return Err(not_whole_blocks(size, block));
        }
        let volume = pool.describe(name)?.volume.ok_or_else(not_open)?;
        let header = match shape.is_encrypted {
            true => volume.luks_data_offset.ok_or_else(|| {
                Error::failed(format!("the LUKS header of {}/{name} cannot be read", pool.name))
            })?,
            false => 0,
        };
        let new_size = size.saturating_add(header);
        if new_size < volume.size {
            let has = format_size(volume.size.saturating_sub(header));
            return Err(Error::failed(format!("disk {name} has {has}, and a disk cannot shrink")));
        }
        Ok((volume.size, new_size))
    }
}

//! `disk.delete`: removes a disk with its fragment, its volume and that volume's snapshots.

use serde::Deserialize;

use super::folder::{self, Folder};
use super::intent::Intent;
use super::pool::Pool;
use super::{Shape, check_disk_name, fragment_of, not_reloaded, unedited};
use crate::control::{Error, Server};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Delete {
    disk: String,
}

impl Server {
    /// Returns whether there was anything to delete.
    pub(super) fn delete_disk(&self, Delete { disk: name }: Delete) -> Result<bool, Error> {
        check_disk_name(&name)?;
        let _disk = self.locks.take([&name]);
        let config = self.config();
        if config.find(&name).is_none() {
            if config.sources().get(&name).is_none() && config.sources().path_of(&name).exists() {
                return Err(not_reloaded(config.sources(), &name));
            }
            // An earlier try may have got as far as the fragment.
            let intents = Intent::all_in(&Folder::of(&config))?;
            let own = intents.iter().filter(|it| it.volume == name);
            let volumes: Vec<_> = own.map(Intent::full_name).collect();
            return self.lock_volumes(&volumes).map(|_| !volumes.is_empty());
        }
        let shape = Shape::of(&config, &name, &*fragment_of(&config, &name)?)?;
        let _volume = self.lock_volumes(&[format!("{}/{name}", shape.pool)])?;
        self.remove_disk(&name, &Pool { server: self, name: &shape.pool }).map(|()| true)
    }

    /// The caller has locked the disk and its volume.
    pub(super) fn remove_disk(&self, name: &str, pool: &Pool) -> Result<(), Error> {
        let config = self.config();
        let files = self.files_on_disk()?;
        unedited(&files, name, &*fragment_of(&config, name)?)?;
        let (proposal, next_start) = self.configs.propose(name, None, files)?;
        if [&proposal.after, &next_start].iter().any(|it| it.uses_volume(pool.name, name)) {
            return Err(Error::failed(format!(
                "another node of the config is on {}/{name} or on one of its snapshots; take that \
                 out first, and run `vblk reload`",
                pool.name
            )));
        }
        let store = pool.describe(name)?.store();
        let intent = Intent::new(&Folder::of(&config), pool.name, name, store);
        let path = config.sources().path_of(name);
        self.submit_and_then(proposal, || folder::rename(&path, &intent.path))?;
        self.settle(&intent)
    }
}

//! `snap delete`, and freeing in the background what only the deleted held.

use std::time::Duration;

use anyhow::{Context as _, ensure};
use vblk_function::Health;

use crate::format::{Record, Volume};
use crate::{Error, Snap};

/// How many steps share a log block. Calls get their turn while it is written.
const STEPS: usize = 8;
const RETRY: Duration = Duration::from_secs(5);

impl Snap {
    /// `name` is `VOLUME` or `VOLUME@NAME`. It is gone for good when this returns.
    pub(crate) async fn delete(&self, name: &str) -> anyhow::Result<()> {
        ensure!(!self.read_only, "it is read-only");
        self.check_writable()?;
        let what = if name.contains('@') { "snapshot" } else { "volume" };
        let number = self.metadata.borrow().find_volume(name);
        let number = number.with_context(|| format!("it has no {what} {name}"))?;
        ensure!(!self.exports.contains(&Some(number)), "{name} is in use");
        let is_of_it =
            |it: &&Volume| it.kind == Volume::SNAPSHOT && it.origin.get() as usize == number;
        let snapshot =
            self.metadata.borrow().volumes.iter().find(is_of_it).map(|it| it.name.text());
        if let Some(snapshot) = snapshot {
            anyhow::bail!("{name} has snapshots, such as {name}@{snapshot}; delete those first");
        }
        self.change_by_checkpoint(|metadata| metadata.delete(number)).await?;
        self.reclaimable.set(true);
        self.changed.notify();
        Ok(())
    }

    pub(crate) async fn look_after_deleted(&self) {
        loop {
            self.changed.until(|| self.reclaimable.get()).await;
            let result = self.reclaim().await;
            self.reclaimable.set(false);
            self.changed.notify();
            if let Err(error) = result {
                log::warn!("freeing the space of what was deleted is held up: {error}");
                if self.broken.get() || !matches!(error, Error::Below(_)) {
                    continue;
                }
                self.cx.sleep(RETRY).await;
                self.reclaimable.set(true);
            }
        }
    }

    async fn reclaim(&self) -> Result<(), Error> {
        loop {
            let Some(number) = self.metadata.borrow().deleted().next() else { return Ok(()) };
            let record = Record::new(Record::RECLAIM, number.try_into().expect("a volume"), 0, 0);
            let is_done = || self.metadata.borrow().is_reclaimed(number);
            while !is_done() {
                let mut change = 0;
                for _ in (0..STEPS).take_while(|_| !is_done()) {
                    change = self.change(&[record]).await?;
                }
                self.logged(change).await?;
                self.announce_room();
            }
            // That frees the last of its clusters, and its place in the directory.
            self.change_by_checkpoint(|metadata| metadata.retire(number)).await?;
            self.announce_room();
        }
    }

    pub(crate) fn announce_room(&self) {
        self.cx.recover_from(Health::Full);
        self.cx.announce_room();
    }
}

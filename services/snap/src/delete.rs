//! `snap delete`, and freeing in the background what only the deleted held.

use std::time::Duration;

use anyhow::ensure;

use crate::format::Record;
use crate::metadata::Metadata;
use crate::{Error, Snap};

/// How many steps share a log block. Calls get their turn while it is written.
const STEPS: usize = 8;
const RETRY: Duration = Duration::from_secs(5);

impl Snap {
    /// `name` is `VOLUME` or `VOLUME@NAME`. It is gone for good when this returns, and its exports
    /// fail from then on.
    pub(crate) async fn delete(&self, name: &str) -> anyhow::Result<()> {
        ensure!(!self.read_only, "it is read-only");
        self.check_writable()?;
        let number = self.find(name)?;
        let snapshot =
            self.metadata.borrow().volumes.snapshots_of(number).next().map(|it| it.name.text());
        if let Some(snapshot) = snapshot {
            anyhow::bail!("{name} has snapshots, such as {name}@{snapshot}; delete those first");
        }
        let _busy = self.seize(number).await?;
        let delete = |metadata: &mut Metadata| {
            metadata.delete(number)?;
            self.exports.borrow_mut().close_all_of(number);
            Ok(())
        };
        self.change_by_checkpoint(delete).await?;
        self.begin_to_reclaim();
        Ok(())
    }

    pub(crate) fn begin_to_reclaim(&self) {
        self.reclaimable.set(true);
        self.changed.notify();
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
            let Some(number) = self.metadata.borrow().volumes.deleted().next() else {
                return Ok(());
            };
            let record = Record::new(Record::RECLAIM, number.try_into().expect("a volume"), 0, 0);
            let is_done = || self.metadata.borrow().is_reclaimed(number);
            while !is_done() {
                self.keep_pace_with_punching().await;
                if self.stopping.get() {
                    return Ok(());
                }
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
}

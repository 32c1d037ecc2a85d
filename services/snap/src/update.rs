//! Changes a running pool: its volumes, its exports, its size and its settings.
//!
//! Other volumes are served meanwhile, and commands and background work go on. What must stay true:
//! - the log has no record for making or growing a volume, so a checkpoint has stored that before
//!   any export offers it;
//! - an export has no lease left on one volume when it begins to lead to another.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, bail, ensure};
use vblk_function::Geometry;
use vblk_function::control::{Update, Updated};

use crate::exports::MAX_EXPORTS;
use crate::format::{Layout, MAX_VOLUMES, Name};
use crate::{Error, Settings, Snap};

/// How many volumes are made before calls get a turn.
const TURN: usize = 128;

/// What has come of a list of volumes to make or grow.
pub struct Provided<'a> {
    /// These have had data, so an empty volume must not take their place.
    pub must_exist: BTreeSet<&'a str>,
    pub new: BTreeSet<&'a str>,
    /// What was done, for people.
    pub made: Vec<String>,
    /// What could not be done, and why.
    pub failures: Vec<String>,
    /// Nothing was tried, because there is no space below the pool.
    pub lacks_space: bool,
}

impl<'a> Provided<'a> {
    pub fn nothing(must_exist: &'a [String]) -> Self {
        Self {
            must_exist: must_exist.iter().map(String::as_str).collect(),
            new: BTreeSet::new(),
            made: Vec::new(),
            failures: Vec::new(),
            lacks_space: false,
        }
    }
}

impl Settings {
    pub(crate) fn check(&self, layout: Layout) -> anyhow::Result<()> {
        match self.cluster_size.map(u64::from) {
            Some(wanted) if wanted != layout.cluster_size => bail!(
                "cluster_size = {}K, but the pool was made with {}K",
                wanted >> 10,
                layout.cluster_size >> 10
            ),
            _ => Ok(()),
        }
    }
}

impl Snap {
    pub(crate) async fn apply_update(
        &self,
        settings: Option<Settings>,
        update: &Update,
    ) -> anyhow::Result<Updated> {
        settings.map(|settings| settings.check(self.layout())).transpose()?;
        ensure!(
            update.exports.iter().all(|(export, _)| *export < MAX_EXPORTS),
            "a pool serves at most {MAX_EXPORTS} volumes and snapshots at once"
        );
        // First, as the volumes may need the room.
        if let Some((_, child)) = update.only_child()? {
            self.grow_to(child).await?;
        }
        let (exports, made) = self.update_exports(update).await?;
        if let Some(is_far) = update.is_far {
            self.set_far(is_far).await;
        }
        if let Some(Settings { fail_when_full, .. }) = settings
            && self.fail_when_full.replace(fail_when_full) != fail_when_full
        {
            // Writes that wait for space come back, and are answered by the new rule.
            self.announce_room();
        }
        Ok(Updated::Done { exports, size: self.child.get().size, made })
    }

    /// Takes on the room that the child has gained.
    async fn grow_to(&self, child: Geometry) -> anyhow::Result<()> {
        let old = self.layout();
        let new = Layout::new(old.cluster_size, Some(old.log_blocks), child.size)?;
        ensure!(new.clusters >= old.clusters, "what it sits on has become shorter than the pool");
        self.child.set(Geometry { size: child.size, ..self.child.get() });
        if new.clusters == old.clusters {
            return Ok(());
        }
        self.until_thawed().await;
        self.layout.set(new);
        self.metadata.borrow_mut().grow(new);
        self.changed.notify();
        self.announce_room();
        self.report();
        if !self.read_only {
            // The header is to tell of a child that shrinks back. A start takes the size from the
            // child, so nothing else depends on this, and a failure shows in the pool's health.
            let _ = self.checkpoint().await;
        }
        Ok(())
    }

    /// Returns the exports that are new or have grown, and what was made.
    async fn update_exports(
        &self,
        update: &Update,
    ) -> anyhow::Result<(Vec<(usize, Result<Geometry, String>)>, Vec<String>)> {
        if update.volumes.is_empty() && update.exports.is_empty() {
            return Ok((Vec::new(), Vec::new()));
        }
        // A command relies on the directory's vacancies, and shows what it makes before it is stored.
        let _held = self.one_command.take().await;
        let mut provided = Provided::nothing(&update.must_exist);
        if !self.read_only && !update.volumes.is_empty() {
            // A starved pool may have volumes from an earlier try that it has not stored.
            self.check_writable().context("no volume can be made or grown")?;
            self.provide(&update.volumes, &mut provided).await?;
        }
        if let Some(failure) = provided.failures.first() {
            bail!("{failure}");
        }

        let mut changed = BTreeMap::new();
        for (number, name) in &update.exports {
            let export = u16::try_from(*number).expect("below MAX_EXPORTS");
            self.withdraw_unless(export, name).await?;
            if !name.is_empty() {
                changed.insert(*number, self.open_export(export, name, &provided));
            }
        }
        let (metadata, exports) = (self.metadata.borrow(), self.exports.borrow());
        for volume in update.volumes.keys().filter_map(|name| metadata.volumes.find(name)) {
            for export in exports.of(volume) {
                changed.entry(export.into()).or_insert_with(|| Ok(self.geometry_of(volume)));
            }
        }
        Ok((changed.into_iter().collect(), provided.made))
    }

    /// Ends an export, unless it leads to the volume or snapshot with this name.
    async fn withdraw_unless(&self, export: u16, name: &str) -> Result<(), Error> {
        let wanted = self.metadata.borrow().volumes.find(name);
        let present = self.exports.borrow().volume_of(export);
        if let Some(volume) = present.filter(|_| present != wanted) {
            let _busy = self.seize(volume).await?;
            self.exports.borrow_mut().set(export, None);
        }
        Ok(())
    }

    /// Makes and grows volumes, and stores all of them by one checkpoint. No command may be running.
    pub(crate) async fn provide<'a>(
        &self,
        volumes: &'a BTreeMap<String, u64>,
        provided: &mut Provided<'a>,
    ) -> anyhow::Result<()> {
        let size_of = |name: &str| {
            let volumes = &self.metadata.borrow().volumes;
            volumes.find(name).map(|number| volumes[number].size.get())
        };
        let mut due = Vec::new();
        for (text, &size) in volumes {
            let old_size = size_of(text);
            if old_size.map_or(!provided.must_exist.contains(&**text), |old_size| old_size < size) {
                due.push((text, Name::new(text)?, size, old_size.is_none()));
            }
        }
        if due.is_empty() {
            return Ok(());
        }
        self.flush_ahead().await?;
        for (count, (text, name, size, is_new)) in (1usize..).zip(due) {
            let is_at_limit = is_new && self.metadata.borrow().volumes.vacancies().next().is_none();
            match self.provide_one(name, size).await {
                Ok(()) if is_new => {
                    provided.new.insert(text);
                    provided.made.push(format!("volume {text}"));
                }
                Ok(()) => provided.made.push(format!("volume {text} larger")),
                Err(Error::Full) if is_at_limit => provided.failures.push(format!(
                    "volume {text} cannot be made: it has {MAX_VOLUMES} volumes and snapshots, which is the limit"
                )),
                Err(error) => {
                    provided.failures.push(format!("volume {text} cannot be made or grown: {error}"))
                }
            }
            if count.is_multiple_of(TURN) {
                self.give_way().await;
            }
        }
        if !provided.made.is_empty() {
            self.checkpoint().await.context("its volumes cannot be stored")?;
        }
        Ok(())
    }

    /// Makes the change in memory only.
    async fn provide_one(&self, name: Name, size: u64) -> Result<(), Error> {
        loop {
            self.until_thawed().await;
            self.check_writable()?;
            let result = self.metadata.borrow_mut().provide(name, size);
            match result {
                Ok(()) => return Ok(()),
                Err(snag) => self.overcome(snag).await?,
            }
        }
    }

    /// Goes over to the other way of keeping old data out of new clusters: see `prepare.rs`.
    async fn set_far(&self, is_far: bool) {
        self.changed.until(|| !self.is_preparing()).await;
        if self.is_far.replace(is_far) && !is_far {
            // These were made ready without being made blank.
            self.metadata.borrow_mut().forget_blank();
        }
    }
}

//! The config that is in force, and the changes to it that are under way.
//!
//! A change begins as a [`Proposal`]: new content for some of the config's files. It must be valid
//! on top of the config in force, and also on top of the files on disk with all other proposals.
//! So changes can run side by side and end in any order, and the next start accepts what they leave.
//!
//! A command makes a file differ from the config in force only while it has a proposal for that file.
//! No mutex here is held while anybody waits for the supervisor or a pool.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use vblk_config::{Config, Source, Sources};

use super::Error;

#[derive(Debug)]
pub(super) struct Configs {
    /// Apart from `plans`, so that reading it never waits for a config to be checked.
    current: Mutex<Arc<Config>>,
    plans: Mutex<Plans>,
}

#[derive(Debug, Default)]
struct Plans {
    /// The proposal for each file that has one. The proposer has locked the file's name.
    pending: BTreeMap<String, Pending>,
    /// The files that have had a proposal since the latest reload began to read. `None` once it has.
    unsettled: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug)]
struct Pending {
    before: Arc<Config>,
    after: Arc<Config>,
}

/// A change that has been checked. Dropping it gives it up.
pub(super) struct Proposal<'a> {
    configs: &'a Configs,
    /// The files that it changes.
    names: BTreeSet<String>,
    pub before: Arc<Config>,
    pub after: Arc<Config>,
}

/// What has come of the files that a reload has read.
pub(super) enum Reading<'a, L> {
    /// With the locks that it needs.
    Proposed(Proposal<'a>, L),
    /// It must wait for the locks of these names, and then read the files again.
    MustWait(BTreeSet<String>),
}

impl Plans {
    /// `files`, as they will be once every proposal has been carried out.
    fn applied_to(&self, mut files: Sources) -> Sources {
        for (name, Pending { after, .. }) in &self.pending {
            files.set(name, after.sources().get(name).cloned());
        }
        files
    }
}

impl Configs {
    pub fn new(config: Arc<Config>) -> Self {
        Self { current: Mutex::new(config), plans: Mutex::default() }
    }

    pub fn current(&self) -> Arc<Config> {
        self.current.lock().expect("nobody panics with it").clone()
    }

    fn plans(&self) -> MutexGuard<'_, Plans> {
        self.plans.lock().expect("nobody panics with it")
    }

    /// Whether `has` is true of the config in force, or a change that is under way makes it true.
    pub fn has_or_will_have(&self, has: impl Fn(&Config) -> bool) -> bool {
        let plans = self.plans();
        has(&self.current()) || plans.pending.values().any(|it| has(&it.after) && !has(&it.before))
    }

    /// The config that the next start would find.
    pub fn on_disk(&self) -> Result<Arc<Config>, vblk_config::Error> {
        let current = self.current();
        let files = current.sources().read_again()?;
        if files.differences(current.sources()).is_empty() {
            return Ok(current);
        }
        files.link().map(Arc::new)
    }

    /// Proposes new content for one fragment, whose name the caller has locked. `None` removes it.
    /// Also returns the config that the next start would find once all proposals have been carried out.
    pub fn propose(
        &self,
        name: &str,
        fragment: Option<Arc<Source>>,
        on_disk: Sources,
    ) -> Result<(Proposal<'_>, Arc<Config>), Error> {
        let mut plans = self.plans();
        let before = self.current();
        let mut files = before.sources().clone();
        files.set(name, fragment.clone());
        let after = Arc::new(files.link().map_err(Error::misuse)?);

        let mut files = plans.applied_to(on_disk);
        files.set(name, fragment);
        let next_start = match files.differences(after.sources()).is_empty() {
            true => after.clone(),
            false => Arc::new(files.link().map_err(|error| {
                Error::misuse(format!(
                    "the next start would refuse the config, given the edits that have not been \
                     reloaded and the other commands that are under way; nothing was changed\n{error}"
                ))
            })?),
        };
        Ok((self.enter(&mut plans, [name.to_owned()].into(), before, after), next_start))
    }

    /// Precedes a reload's reading of the files. One reload runs at a time.
    pub fn begin_reading(&self) {
        let mut plans = self.plans();
        plans.unsettled = Some(plans.pending.keys().cloned().collect());
    }

    /// Proposes the files that a reload has read, except for those that commands have been changing
    /// meanwhile. `needs` names the locks for a change from one config to another, and `lock` takes
    /// them if it can without waiting.
    pub fn propose_reading<L>(
        &self,
        read: Result<Sources, vblk_config::Error>,
        needs: impl FnOnce(&Config, &Config) -> BTreeSet<String>,
        lock: impl FnOnce(&BTreeSet<String>) -> Option<L>,
    ) -> Result<Reading<'_, L>, Error> {
        let mut plans = self.plans();
        let unsettled = plans.unsettled.take().unwrap_or_default();
        let mut files = read.map_err(Error::misuse)?;
        let before = self.current();
        for name in unsettled {
            files.set(&name, before.sources().get(&name).cloned());
        }
        let after = Arc::new(files.link().map_err(Error::misuse)?);
        let wanted = needs(&before, &after);
        let Some(locks) = lock(&wanted) else { return Ok(Reading::MustWait(wanted)) };
        if !plans.pending.is_empty() {
            plans.applied_to(after.sources().clone()).link().map_err(Error::misuse)?;
        }
        let names = before.sources().differences(after.sources());
        Ok(Reading::Proposed(self.enter(&mut plans, names, before, after), locks))
    }

    fn enter(
        &self,
        plans: &mut Plans,
        names: BTreeSet<String>,
        before: Arc<Config>,
        after: Arc<Config>,
    ) -> Proposal<'_> {
        let pending = Pending { before: before.clone(), after: after.clone() };
        plans.pending.extend(names.iter().map(|name| (name.clone(), pending.clone())));
        if let Some(unsettled) = &mut plans.unsettled {
            unsettled.extend(names.iter().cloned());
        }
        Proposal { configs: self, names, before, after }
    }
}

impl Proposal<'_> {
    /// This change on top of `config`, which may have others that have ended since it was proposed.
    fn rebased_on(&self, config: &Arc<Config>) -> Result<Arc<Config>, vblk_config::Error> {
        if Arc::ptr_eq(config, &self.before) || Arc::ptr_eq(config, &self.after) {
            return Ok(self.after.clone());
        }
        let mut files = config.sources().clone();
        for name in &self.names {
            files.set(name, self.after.sources().get(name).cloned());
        }
        files.link().map(Arc::new)
    }

    /// Makes it part of the config in force. The supervisor has carried it out.
    pub fn commit(self) -> Result<(), Error> {
        let _plans = self.configs.plans();
        let config = self.rebased_on(&self.configs.current()).map_err(|error| {
            Error::failed(format!("the change was made, but the config is not valid now\n{error}"))
        })?;
        *self.configs.current.lock().expect("nobody panics with it") = config;
        Ok(())
    }
}

impl Drop for Proposal<'_> {
    fn drop(&mut self) {
        self.configs.plans().pending.retain(|name, _| !self.names.contains(name));
    }
}

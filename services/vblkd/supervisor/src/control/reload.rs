//! The method `reload`: makes the config's files, as they are on disk, the config in force.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use vblk_config::{Config, MAIN, Sources};

use super::configs::Reading;
use super::seam::Change;
use super::{Error, Server, parse};

impl Server {
    pub(super) fn reload(&self, params: &Value) -> Result<Value, Error> {
        let force = parse::<Option<_>>(params, "force")?.unwrap_or_default();
        let overwrite = parse::<Option<_>>(params, "overwrite")?.unwrap_or_default();
        let _main_file = self.locks.take([MAIN]);
        let (proposal, _locked) = loop {
            self.configs.begin_reading();
            let config = self.config();
            let read = Sources::read(&config.path, config.kinds);
            match self.configs.propose_reading(read, locks_for, |it| self.locks.try_take(it))? {
                Reading::Proposed(proposal, locked) => break (proposal, locked),
                Reading::MustWait(names) => drop(self.locks.take(names)),
            }
        };
        let (before, after) = (&proposal.before, &proposal.after);
        let fixed = [
            ("run_dir", after.run_dir != before.run_dir),
            ("workers", after.workers != before.workers),
        ];
        if let Some((key, _)) = fixed.into_iter().find(|(_, has_changed)| *has_changed) {
            let message =
                format!("`{key}` cannot change while the stack is up; nothing was changed");
            return Err(Error::failed(message));
        }
        let change = Change { force, overwrite, is_reload: true, ..Change::of(&proposal) };
        let changes = self.submit(change)?;
        proposal.commit()?;
        // A pool that was not there at the start may be now.
        self.finish_interrupted_soon();
        Ok(json!(changes))
    }
}

/// The fragments that differ, and the volumes that a command must not delete or make meanwhile.
fn locks_for(before: &Config, after: &Config) -> BTreeSet<String> {
    let mut names = before.sources().differences(after.sources());
    names.remove(MAIN);
    for pool in &after.nodes {
        let Some(volumes) = pool.kind.volumes() else { continue };
        for name in volumes.keys().chain(&pool.exports) {
            if !before.names_volume(&format!("{}/{name}", pool.name)) {
                let volume = name.split('@').next().unwrap_or_default();
                names.insert(format!("{}/{volume}", pool.name));
            }
        }
    }
    names
}

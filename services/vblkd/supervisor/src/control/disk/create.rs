//! `disk.create`: a volume, perhaps a crypt node, and a disk, in a fragment of their own.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use vblk_config::{Config, Source, Sources, format_size};
use vblk_function::Health;

use super::folder::{self, Folder};
use super::fragment::{Fragment, Keys};
use super::intent::Intent;
use super::origin::Origin;
use super::pool::Pool;
use super::{Outcome, Size, check_disk_name, not_reloaded};
use crate::control::seam::Change;
use crate::control::{Error, Server, find};

/// What a new crypt node takes of its volume.
const NEW_HEADER_BYTES: u64 = vblk_luks::Version::Luks2.data_offset();

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Create {
    disk: String,
    pool: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_file: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Keys::is_empty")]
    set: Keys,
}

impl Create {
    /// Whether the two differ at most in how they spell a value or a path.
    fn means_the_same_as(&self, other: &Self, config: &Config) -> bool {
        let as_fragment = |it: &Self| {
            let key_file =
                it.key_file.as_ref().map(|file| config.path.with_file_name("").join(file));
            let key_file = key_file.map(|file| file.canonicalize().unwrap_or(file));
            // Any size will do, as that is compared apart.
            let mut fragment =
                Fragment::new(config, &it.disk, &it.pool, 1 << 30, key_file.as_deref()).ok()?;
            fragment.set(&it.set).ok()?;
            config.sources().parse_fragment(&it.disk, fragment.text()).ok()
        };
        (self.size, &self.from) == (other.size, &other.from)
            && (json!(self) == json!(other)
                || as_fragment(self)
                    .zip(as_fragment(other))
                    .is_some_and(|(a, b)| a.means_the_same_as(&b)))
    }
}

/// What a request comes to.
struct Plan {
    fragment: Arc<Source>,
    /// What the client is to see.
    size: u64,
    /// The snapshot to clone, as `VOLUME@NAME`.
    snapshot: Option<String>,
    notes: Vec<String>,
}

impl Server {
    pub(super) fn create_disk(&self, request: Create) -> Result<Outcome, Error> {
        let name = &request.disk;
        check_disk_name(name)?;
        find(&self.config(), &request.pool, "snap")?;
        if request.from.is_some() && request.key_file.is_some() {
            return Err(Error::misuse(
                "a disk that starts as a snapshot cannot have a key of its own, as it shares the \
                 snapshot's clusters; leave out the key file, or make an empty disk and copy the data",
            ));
        }
        let _disk = self.locks.take([name]);
        let _volume = self.lock_volumes(&[format!("{}/{name}", request.pool)])?;
        let config = self.config();
        let files = self.files_on_disk()?;
        match (config.sources().get(name), files.get(name)) {
            (None, None) => {}
            (Some(fragment), Some(_)) => return self.repeat(&request, fragment),
            _ => return Err(not_reloaded(&files, name)),
        }
        if let Some(node) = config.find(name) {
            let kind = config.nodes[node].kind.name();
            return Err(Error::failed(format!("the config has a [{kind}.{name}] already")));
        }

        let pool = Pool { server: self, name: &request.pool };
        let plan = plan(&config, &pool, &request)?;
        let stacks_notes = self.carry_out(name, &pool, &plan, files)?;
        let outcome = self.outcome(name, true, [plan.notes, stacks_notes].concat())?;
        // Only the open disk tells what block size its store needs.
        if let Some(block) = outcome.disk.block_size.filter(|it| plan.size % u64::from(*it) != 0) {
            self.remove_disk(name, &pool)?;
            return Err(super::change::not_whole_blocks(plan.size, block));
        }
        Ok(outcome)
    }

    /// Answers a request for a disk that has a fragment. It is the same request if it has the
    /// parameters that the disk was made with, or the size that it has been given since.
    fn repeat(&self, request: &Create, fragment: &Source) -> Result<Outcome, Error> {
        let name = &request.disk;
        let path = fragment.path().display();
        let created_with = Fragment::created_with(fragment.text());
        let Some(mut first) = created_with.and_then(|it| Create::deserialize(it).ok()) else {
            return Err(Error::failed(format!("{path} exists, and `disk create` has not made it")));
        };
        let parameters = json!(first);
        let outcome = self.outcome(name, false, Vec::new())?;
        if request.size.is_some() && request.size == outcome.disk.size.map(Size) {
            first.size = request.size;
        }
        if !first.means_the_same_as(request, &self.config()) {
            let message = format!("disk {name} exists, and was made with other parameters");
            return Err(Error::failed(format!("{message}: {parameters}")));
        }
        if outcome.disk.state == Health::Failed {
            let message = format!("disk {name} exists, and has failed: {}", outcome.disk.detail);
            return Err(Error::failed(message));
        }
        Ok(outcome)
    }

    /// Makes the disk, or leaves nothing of it.
    fn carry_out(
        &self,
        name: &str,
        pool: &Pool,
        plan: &Plan,
        files: Sources,
    ) -> Result<Vec<String>, Error> {
        let is_first_fragment = files.iter().nth(1).is_none();
        let (proposal, _) = self.configs.propose(name, Some(plan.fragment.clone()), files)?;
        // From here on, a volume of this name is this command's own.
        let found = pool.describe(name)?;
        if found.volume.is_some() {
            return Err(Error::failed(format!(
                "the volume {0}/{name} exists, and belongs to no disk of that name; choose another \
                 name, or destroy it with `vblk snap delete --volume {0}/{name}`",
                pool.name
            )));
        }
        let folder = Folder::of(&proposal.before);
        if is_first_fragment {
            folder.make()?;
        }
        let path = plan.fragment.path();
        let intent = Intent::new(&folder, pool.name, name, found.store());
        let draft = folder.draft(name, plan.fragment.text())?;
        draft.rename_to(if plan.snapshot.is_some() { &intent.path } else { path })?;

        let make = || {
            if let Some(snapshot) = &plan.snapshot {
                folder.sync()?;
                pool.clone_snapshot(snapshot, name)?;
                folder::rename(&intent.path, path)?;
            }
            folder.sync()?;
            self.submit(Change::of(&proposal))
        };
        let error = match make() {
            Ok(changes) => return proposal.commit().map(|()| changes.notes),
            Err(error) => error,
        };
        let withdrawn = if path.exists() { folder::rename(path, &intent.path) } else { Ok(()) };
        drop(proposal);
        match withdrawn.and_then(|()| self.settle(&intent)) {
            Ok(()) => Err(error),
            Err(leftover) => Err(Error::failed(format!("{error}\n{leftover}"))),
        }
    }
}

fn plan(config: &Config, pool: &Pool, request: &Create) -> Result<Plan, Error> {
    let name = &request.disk;
    let origin = request.from.as_ref().map(|from| Origin::find(config, pool, from)).transpose()?;
    let least = origin.as_ref().map(|it| it.size);
    let size = request.size.map(|Size(bytes)| bytes).or(least);
    let size =
        size.ok_or_else(|| Error::misuse("a disk needs a size, or a snapshot to start as"))?;
    if let Some(least) = least.filter(|least| size < *least) {
        let least = format_size(least);
        return Err(Error::misuse(format!("a disk cannot be smaller than its snapshot's {least}")));
    }

    let mut notes = Vec::new();
    let shared = origin.as_ref().and_then(|it| it.encryption.clone());
    if let Some(((file, _), from)) = shared.as_ref().zip(request.from.as_ref()) {
        notes.push(format!("it has the volume key of {from}, and opens with {}", file.display()));
    }
    let own = request.key_file.clone().map(|file| (file, NEW_HEADER_BYTES));
    if let Some((file, _)) = &own {
        let file = config.path.with_file_name("").join(file);
        if !file.exists() {
            notes.push(format!("made {}; back it up: without it the data is lost", file.display()));
        }
    }
    let (key_file, header) = own.or(shared).unzip();
    let volume_size = size.saturating_add(header.unwrap_or(0));

    let mut fragment = Fragment::new(config, name, pool.name, volume_size, key_file.as_deref())?;
    if let Some(block_size) = origin.as_ref().and_then(|it| it.block_size) {
        fragment.set(&[("block_size".into(), json!(block_size))].into())?;
    }
    fragment.set(&request.set)?;
    let fragment = config.sources().parse_fragment(name, fragment.text_with(&json!(request)));
    let snapshot = origin.map(|it| it.snapshot);
    Ok(Plan { fragment: fragment.map_err(Error::misuse)?, size, snapshot, notes })
}

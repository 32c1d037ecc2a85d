//! The methods `disk.*`, which make, change and delete disks by writing the config's fragments.
//!
//! The disk `NAME` has the fragment `STEM.d/NAME.toml` and the volume `POOL/NAME`. Each step below is
//! durable before the next, so the two agree after a crash at any instant:
//!
//! | Command | Steps | The next start |
//! |---|---|---|
//! | `create` | Write the fragment; submit | makes the volume, if that is missing |
//! | `create` from a snapshot | Write an *intent*; clone; rename it to the fragment; submit | deletes the volume of an intent |
//! | `set` | Submit; replace the fragment | goes by the fragment |
//! | `resize` | Replace the fragment; submit | grows the volume |
//! | `delete` | Submit; rename the fragment to an intent; delete the volume; remove the intent | deletes the volume of an intent |
//!
//! `intent.rs` has what an intent is, and `configs.rs` what lets commands run side by side.

mod change;
mod create;
mod delete;
mod folder;
mod fragment;
mod intent;
mod list;
mod origin;
mod pool;

use std::sync::Arc;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use vblk_config::{Config, Header, Source, Sources, check_name, parse_size};

pub use list::Listed;

use super::configs::Proposal;
use super::seam::Change;
use super::{Error, Server, find, parse};

/// The result of `disk.create`, `disk.set` and `disk.resize`.
#[derive(Debug, Deserialize, Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub disk: Listed,
    /// False if the disk was as asked for already.
    pub changed: bool,
    /// What the user should know, as sentences.
    pub notes: Vec<String>,
}

/// A number of bytes, or a string such as `"4G"`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Size(u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = match Value::deserialize(deserializer)? {
            Value::String(text) => parse_size(&text),
            other => other.as_u64().ok_or_else(|| format!("{other} is not a size")),
        };
        match bytes.map_err(D::Error::custom)? {
            bytes if bytes > 0 && bytes % 512 == 0 => Ok(Self(bytes)),
            bytes => Err(D::Error::custom(format!(
                "a disk's size is a multiple of 512 bytes above zero, and {bytes} is not"
            ))),
        }
    }
}

/// Parameters are read whole, so that a misspelt `key_file` cannot make a disk without encryption.
fn parse_all<T: DeserializeOwned>(params: &Value) -> Result<T, Error> {
    T::deserialize(params).map_err(Error::misuse)
}

/// A disk as `create` makes it: on the volume of its own name, with at most a LUKS node between.
struct Shape {
    pool: String,
    /// The volume's size in the fragment.
    listed_size: u64,
    is_encrypted: bool,
}

impl Shape {
    fn of(config: &Config, name: &str, fragment: &Source) -> Result<Self, Error> {
        let mut own = vec![&config.nodes[find(config, name, "disk")?]];
        let below = &config.nodes[own[0].on[0].node];
        let is_encrypted = below.kind.layer().is_some_and(|it| it.header == Header::Key);
        own.extend(is_encrypted.then_some(below));
        let volume = config.edge_name(own[own.len() - 1].on[0]);
        let has_just_these = fragment.node_names().count() == own.len()
            && fragment.node_names().all(|it| own.iter().any(|node| node.name == it));
        match fragment.added_volumes().collect::<Vec<_>>()[..] {
            [(pool, listed, listed_size)]
                if has_just_these && listed == name && volume == format!("{pool}/{name}") =>
            {
                Ok(Self { pool: pool.to_owned(), listed_size, is_encrypted })
            }
            _ => Err(Error::failed(format!(
                "{} is not as `disk create` writes it: one volume named {name}, perhaps a LUKS \
                 node, and the disk; edit that file, and run `vblk reload`",
                fragment.path().display()
            ))),
        }
    }
}

impl Server {
    pub(super) fn disk(&self, method: &str, params: &Value) -> Result<Value, Error> {
        match method {
            "create" => self.create_disk(parse_all(params)?).map(|it| json!(it)),
            "set" => self.set_disk(parse_all(params)?).map(|it| json!(it)),
            "resize" => self.resize_disk(parse_all(params)?).map(|it| json!(it)),
            "delete" => self.delete_disk(parse_all(params)?).map(|it| json!({"deleted": it})),
            "list" if params.as_object().is_some_and(|it| !it.is_empty()) => {
                Err(Error::misuse("disk.list takes no parameters"))
            }
            "list" => self.list_disks().map(|it| json!(it)),
            "evict" => self.evict(parse(params, "disk")?),
            _ => Err(Error::no_method("disk", method)),
        }
    }

    /// The config's files as they are on disk. A command checks its change against these too.
    fn files_on_disk(&self) -> Result<Sources, Error> {
        self.config().sources().read_again().map_err(|error| {
            Error::misuse(format!("mend the config first; nothing was changed\n{error}"))
        })
    }

    /// Has the stack make a change, and then the folder. If the folder cannot, the stack goes back.
    /// Returns what the stack has to say of the change.
    fn submit_and_then(
        &self,
        proposal: Proposal,
        rename: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Vec<String>, Error> {
        let changes = self.submit(Change::of(&proposal))?;
        let renamed = rename();
        if renamed.is_ok()
            || self.submit(Change::between(&proposal.after, &proposal.before)).is_err()
        {
            proposal.commit()?;
        }
        renamed.map(|()| changes.notes)
    }

    fn outcome(&self, name: &str, changed: bool, notes: Vec<String>) -> Result<Outcome, Error> {
        Ok(Outcome { disk: Listed::of(&self.config(), self.node_status(name)?), changed, notes })
    }
}

fn check_disk_name(name: &str) -> Result<(), Error> {
    check_name(name).map_err(Error::misuse)
}

/// The fragment in force that defines this disk. Commands rewrite no other file.
fn fragment_of(config: &Config, name: &str) -> Result<Arc<Source>, Error> {
    find(config, name, "disk")?;
    let defines_it = |source: &Source| source.node_names().any(|it| it == name);
    if let Some(fragment) = config.sources().get(name).filter(|it| defines_it(it)) {
        return Ok(fragment.clone());
    }
    let file = config.sources().iter().find(|(_, source)| defines_it(source));
    Err(Error::failed(format!(
        "disk {name} is defined in {}, and commands change only {}; edit that file, and run `vblk reload`",
        file.map_or(&*config.path, |(_, source)| source.path()).display(),
        config.sources().path_of(name).display()
    )))
}

/// The refusal to change a fragment whose file says something else than the config in force.
fn not_reloaded(files: &Sources, name: &str) -> Error {
    Error::failed(format!(
        "{} has been changed since the stack loaded it; run `vblk reload` first, or undo that",
        files.path_of(name).display()
    ))
}

/// The file of a fragment that is in force. It may have other comments by now, which are to be kept.
fn unedited<'a>(files: &'a Sources, name: &str, in_force: &Source) -> Result<&'a Source, Error> {
    let file = files.get(name).filter(|file| file.means_the_same_as(in_force));
    file.map(|it| &**it).ok_or_else(|| not_reloaded(files, name))
}

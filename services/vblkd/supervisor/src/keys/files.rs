//! Finds out whether each crypt node's key file would still open it after a restart.
//!
//! Nothing is done until somebody asks for the status, and a file is tried only if it or its
//! node's key slots have changed. A sandboxed process reads and hashes it, so the supervisor sees
//! no passphrase and needs no memory for that.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context as _;
use serde_json::{Value, json};
use vblk_config::{Header, Kind, Layer};
use vblk_supervisor_core::{Sight, Trouble};

use super::hashing::Turns;
use super::open_key;
use crate::control::Server;
use crate::executor::Child;

/// How long a status waits for files that are being tried.
const PATIENCE: Duration = Duration::from_secs(3);

/// Differs after any change to a file, and between two files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    file: (u64, u64),
    len: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let it = file.metadata()?;
        Ok(Self {
            file: (it.dev(), it.ino()),
            len: it.len(),
            modified: (it.mtime(), it.mtime_nsec()),
            changed: (it.ctime(), it.ctime_nsec()),
        })
    }
}

/// What is known of one node's key file.
#[derive(Debug, Default)]
struct Verdict {
    /// The file that `trouble` is true of. Without one, it has to be tried.
    stamp: Option<Stamp>,
    trouble: Option<String>,
    /// The file that was last seen to open the node.
    proven: Option<Stamp>,
    /// That file has gone or changed. Otherwise any trouble comes from a command that has changed
    /// the passphrase, whose user knows the new one.
    is_lost: bool,
    /// Counts whatever would outdate a try that is under way.
    changes: u64,
}

#[derive(Debug, Default)]
struct State {
    /// By the node's name.
    verdicts: BTreeMap<String, Verdict>,
    /// How many rounds over all files have been asked for, and how many of those are done. A thread
    /// runs while the two differ.
    asked: u64,
    done: u64,
}

#[derive(Debug, Default)]
pub struct KeyFiles {
    state: Mutex<State>,
    round_ended: Condvar,
    pub(super) turns: Turns,
}

impl KeyFiles {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nobody panics with it")
    }

    fn with_verdict<T>(&self, node: &str, action: impl FnOnce(&mut Verdict) -> T) -> T {
        action(self.state().verdicts.entry(node.into()).or_default())
    }

    /// A node is being started with this file, so it will fail unless the file opens it.
    pub fn trust(&self, node: &str, stamp: Stamp) {
        self.with_verdict(node, |it| {
            let (stamp, changes) = (Some(stamp), it.changes + 1);
            *it = Verdict { stamp, trouble: None, proven: stamp, is_lost: false, changes };
        });
    }

    /// The key slots that open a node may have changed.
    pub(crate) fn doubt(&self, node: &str) {
        self.with_verdict(node, |it| {
            it.stamp = None;
            it.changes += 1;
        });
    }

    /// Why a node that is open would not open again, if it would not.
    pub fn sight(&self, node: &str) -> Sight {
        match self.state().verdicts.get(node) {
            Some(Verdict { trouble: Some(detail), is_lost, .. }) => {
                let trouble = if *is_lost { Trouble::KeyLost } else { Trouble::KeyOutdated };
                Sight::of(trouble, detail)
            }
            _ => Sight::default(),
        }
    }
}

impl Server {
    /// Brings the verdicts up to date, or gives up waiting for that.
    pub(crate) fn check_key_files(&self) {
        let has_one = |kind: &Kind| kind.key_file().is_some();
        if !self.config().nodes.iter().any(|node| has_one(&node.kind)) {
            return;
        }
        let mut state = self.key_files.state();
        if state.asked == state.done {
            let server = self.clone();
            if std::thread::Builder::new().spawn(move || server.run_rounds()).is_err() {
                return;
            }
        }
        state.asked += 1;
        let round = state.asked;
        drop(self.key_files.round_ended.wait_timeout_while(state, PATIENCE, |it| it.done < round));
    }

    fn run_rounds(&self) {
        loop {
            let round = self.key_files.state().asked;
            let config = self.config();
            // All are looked at before the first is hashed, so that none passes for good meanwhile.
            let doubted = config.nodes.iter().filter_map(|node| match &node.kind {
                Kind::Layer(crypt) => Some((&node.name, crypt, self.look_at(&node.name, crypt)?)),
                _ => None,
            });
            for (name, crypt, (file, stamp, changes)) in doubted.collect::<Vec<_>>() {
                let path = crypt
                    .key
                    .as_ref()
                    .and_then(|key| key.file.as_deref())
                    .unwrap_or(Path::new(""))
                    .display();
                let (stamp, trouble) = match self.try_key_file(
                    name,
                    crypt.header == Header::None,
                    &file,
                ) {
                    Ok(true) => (Some(stamp), None),
                    Ok(false) => (
                        Some(stamp),
                        Some(format!(
                            "its key file {path} no longer opens it, so it would not start again"
                        )),
                    ),
                    Err(error) => {
                        (None, Some(format!("its key file {path} cannot be tried: {error:#}")))
                    }
                };
                self.key_files.with_verdict(name, |it| {
                    if it.changes == changes {
                        let proven = if trouble.is_none() { stamp } else { it.proven };
                        let is_lost = it.is_lost && trouble.is_some();
                        *it = Verdict { stamp, trouble, proven, is_lost, changes };
                    }
                });
            }
            let mut state = self.key_files.state();
            state.done = round;
            self.key_files.round_ended.notify_all();
            if state.asked == round {
                return;
            }
        }
    }

    /// Returns a node's key file if that has to be tried, with its verdict's count of changes.
    fn look_at(&self, node: &str, crypt: &Layer) -> Option<(File, Stamp, u64)> {
        let path = crypt.key.as_ref()?.file.as_deref()?;
        let opened = open_key(path).and_then(|file| {
            let missing = || format!("its key file {} is missing", path.display());
            let file = file.with_context(missing)?;
            Ok((Stamp::of(&file)?, file))
        });
        self.key_files.with_verdict(node, |verdict| match opened {
            Ok((stamp, _)) if verdict.stamp == Some(stamp) => None,
            Ok((stamp, file)) => {
                verdict.stamp = None;
                verdict.is_lost = verdict.proven != Some(stamp);
                verdict.trouble =
                    Some(format!("its key file {} is being tried after a change", path.display()));
                Some((file, stamp, verdict.changes))
            }
            Err(error) => {
                verdict.stamp = None;
                verdict.is_lost = true;
                verdict.trouble = Some(format!("{error:#}, so it would not start again"));
                None
            }
        })
    }

    /// The process is sent the file and the node's slots, or null for a plain volume. It says how
    /// much memory it needs. Each empty message then gets the key of one slot, and at last null.
    fn try_key_file(&self, node: &str, is_plain: bool, file: &File) -> anyhow::Result<bool> {
        let slots = match is_plain {
            true => Value::Null,
            false => self.ask_crypt(node, "slots", json!({}))?,
        };
        let hasher = Child::spawn(None, "hash", node, format!("crypt \"{node}\""))?;
        hasher.link.send(&slots, &[file.as_fd()])?;
        let (bytes, _) = hasher.link.receive()?;
        loop {
            let hash = || hasher.link.send(&(), &[]).and_then(|()| hasher.link.receive::<Value>());
            let (key, _) = self.key_files.turns.take(bytes, hash)?;
            if key.is_null() {
                return Ok(false);
            }
            if self.ask_crypt(node, "test-key", json!({"key": key}))? == true {
                return Ok(true);
            }
        }
    }
}

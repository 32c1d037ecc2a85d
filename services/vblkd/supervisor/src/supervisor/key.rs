//! Where a crypt node's passphrase comes from: its key file, the terminal, or the command that
//! has started the node.
//!
//! Only a node that has never been open needs one; its successors have the keep. It says so and
//! exits, and stays `Starting` without a process until there is something to start it with.

mod budget;
mod files;
pub(crate) mod hashing;
pub(crate) mod place;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use vblk_function::control::KEEP_BYTES;
use vblk_function::process::generated;
use vblk_os::process::secret;
use vblk_os::{file, process};
use zeroize::Zeroizing;

pub use files::KeyFiles;

use super::{Event, Job, Phase, Supervisor, say};
use crate::terminal::{self, Hidden, Interrupted};

const TRIES: u8 = 3;

/// A passphrase that stands in for the config's `key_file`.
#[derive(Clone)]
pub struct Passphrase {
    /// What messages call it.
    pub name: String,
    pub bytes: Arc<Zeroizing<Vec<u8>>>,
}

impl std::fmt::Debug for Passphrase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

/// What a passphrase is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    ToMake,
    ToOpen,
}

pub type Typed = anyhow::Result<Zeroizing<Vec<u8>>>;

#[derive(Default)]
pub struct State {
    search: Search,
    /// Holds the keep, and so the volume key, out of swap, also between two processes.
    keep: Option<secret::Resident>,
}

/// The way to a node's passphrase. All of it is forgotten once the node is open, or has failed.
#[derive(Default)]
struct Search {
    /// It waits for the terminal.
    wants: Option<Need>,
    /// It has the terminal, for the question with this serial number.
    question: Option<(u64, Hidden)>,
    /// Kept for another start, in case the process dies while it hashes.
    typed: Option<Arc<Zeroizing<Vec<u8>>>>,
    tries: u8,
}

/// The function reads it; we only open it.
fn open_key(path: &Path) -> anyhow::Result<Option<File>> {
    let opened =
        path.metadata().and_then(|found| found.is_file().then(|| File::open(path)).transpose());
    match opened {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Ok(None) => bail!("its key file {} is not a regular file", path.display()),
        other => other.with_context(|| format!("its key file {} cannot be opened", path.display())),
    }
}

fn generate_key(path: &Path) -> anyhow::Result<()> {
    let mut random = Zeroizing::new([0; generated::RANDOM_BYTES]);
    secret::expect_secrets();
    secret::lock(&*random);
    process::random(random.as_mut_slice())?;
    let key = generated::passphrase(&random);
    secret::lock(key.as_bytes());
    match file::create(path, |file| file.write_all(key.as_bytes())) {
        // Another node has the same key file, and was quicker.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
        other => {
            other.with_context(|| format!("its key file {} cannot be made", path.display()))?
        }
    }
    say(&format!("made {}, a random passphrase", path.display()));
    log::warn!("back up {}: without it the data is lost", path.display());
    Ok(())
}

fn pipe_of(bytes: Arc<Zeroizing<Vec<u8>>>) -> io::Result<OwnedFd> {
    let (reader, mut writer) = io::pipe()?;
    // It may be longer than a pipe holds.
    std::thread::Builder::new().spawn(move || writer.write_all(&bytes))?;
    Ok(reader.into())
}

impl Supervisor {
    /// Why a node that is open would not open again.
    pub(super) fn key_trouble(&self, node: usize) -> Option<String> {
        let node = &self.config.nodes[node];
        let has_file = node.kind.key_file().is_some();
        self.server.key_files.trouble(&node.name).filter(|_| has_file)
    }

    /// The same, if the key file that opened it has gone or changed.
    pub(super) fn lost_key(&self, node: usize) -> Option<String> {
        self.key_trouble(node)
            .filter(|_| self.server.key_files.is_lost(&self.config.nodes[node].name))
    }

    /// The handles that follow a function's pools: its key, and the link for hashing that.
    pub(super) fn key_handles(
        &mut self,
        node: usize,
        keep: &OwnedFd,
        key: Option<OwnedFd>,
    ) -> io::Result<Vec<OwnedFd>> {
        let Some(key) = key else { return Ok(Vec::new()) };
        secret::expect_secrets();
        let resident = &mut self.nodes[node].key.keep;
        if resident.is_none() {
            *resident = secret::Resident::new(keep.as_fd(), KEEP_BYTES);
        }
        Ok(vec![key, hashing::serve(self.server.clone(), place::places(&self.config, node))?])
    }

    /// What messages call a node's passphrase, unless it is typed, and a handle to read it from.
    pub(super) fn key(&self, node: usize) -> anyhow::Result<(Option<String>, Option<OwnedFd>)> {
        let Some(crypt) = self.config.nodes[node].kind.key() else { return Ok((None, None)) };
        // Once it has been open, the volume key is in the keep.
        if self.nodes[node].exports.is_some() {
            return Ok((None, None));
        }
        Ok(match (&self.job, &crypt.file) {
            (Job::Ask { node: asked, key: Some(key), .. }, _) if *asked == node => {
                (Some(key.name.clone()), Some(pipe_of(key.bytes.clone())?))
            }
            (_, Some(path)) => {
                let file = open_key(path)?;
                if let Some(file) = &file {
                    let name = &self.config.nodes[node].name;
                    self.server.key_files.trust(name, files::Stamp::of(file)?);
                }
                (Some(path.display().to_string()), file.map(Into::into))
            }
            (_, None) => {
                (None, self.nodes[node].key.search.typed.clone().map(pipe_of).transpose()?)
            }
        })
    }

    pub(super) fn provide_key(&mut self, node: usize, need: Need) -> anyhow::Result<()> {
        let config = self.config.clone();
        let Some(crypt) = config.nodes[node].kind.key() else { bail!("it has no key file") };
        ensure!(self.nodes[node].exports.is_none(), "it has lost its volume key");
        self.end_function(node, false);
        let known_sharer = self.order.iter().copied().find(|other| {
            let shares = config.nodes[*other].kind.key() == Some(crypt);
            shares && self.remembered(*other).identity.is_some()
        });
        let state = &mut self.nodes[node];
        match &crypt.file {
            Some(path) => {
                let first = std::mem::replace(&mut state.key.search.tries, 1) == 0;
                ensure!(
                    first && need == Need::ToMake,
                    "its key file {} cannot be found or made",
                    path.display()
                );
                // Putting the lost file back later would lock this node out.
                if let Some(other) = known_sharer.filter(|_| !path.exists()) {
                    bail!(
                        "its key file {} is missing, and crypt \"{}\" was made with that file; put \
                         it back from a backup, or name another `key_file`",
                        path.display(),
                        config.nodes[other].name
                    );
                }
                generate_key(path)?;
                state.phase = Phase::Waiting;
            }
            None => {
                ensure!(
                    state.key.search.tries < TRIES,
                    "none of the {TRIES} passphrases that were typed opens a key slot"
                );
                state.key.search.wants = Some(need);
                state.key.search.typed = None;
            }
        }
        Ok(())
    }

    /// Gives the terminal to one node at a time.
    pub(super) fn ask_for_keys(&mut self) {
        for node in &mut self.nodes {
            if !matches!(node.phase, Phase::Waiting | Phase::Starting) {
                node.key.search = Search::default();
            }
        }
        while self.stopping.is_none()
            && self.nodes.iter().all(|node| node.key.search.question.is_none())
            && let Some(node) = self.nodes.iter().position(|node| node.key.search.wants.is_some())
        {
            if let Err(error) = self.ask_for_key(node) {
                self.nodes[node].key.search = Search::default();
                self.fail(node, format!("it has no `key_file`, and {error:#}"));
            }
        }
    }

    fn ask_for_key(&mut self, node: usize) -> anyhow::Result<()> {
        let (hidden, prompt) = terminal::open()?;
        self.serials += 1;
        let (serial, title, events) = (self.serials, self.title(node), self.events.clone());
        let Search { wants, tries, .. } = self.nodes[node].key.search;
        std::thread::Builder::new().spawn(move || {
            let again = if tries > 0 { "That opens no key slot.\n" } else { "" };
            let typed = match wants {
                Some(Need::ToMake) => prompt.ask_new(&format!("New passphrase for {title}")),
                _ => prompt.ask(&format!("{again}Passphrase for {title}")),
            };
            let _ = events.send(Event::Typed { serial, typed });
        })?;
        self.nodes[node].key.search.question = Some((serial, hidden));
        Ok(())
    }

    pub(super) fn hear_terminal(&mut self, serial: u64, typed: Typed) {
        let asked =
            |it: &super::Node| it.key.search.question.as_ref().is_some_and(|it| it.0 == serial);
        let Some(node) = self.nodes.iter().position(asked) else { return };
        let tries = std::mem::take(&mut self.nodes[node].key.search).tries + 1;
        match typed {
            Ok(typed) => {
                // A new router may have had it started once more, with nothing.
                self.end_function(node, false);
                let state = &mut self.nodes[node];
                state.key.search =
                    Search { typed: Some(Arc::new(typed)), tries, ..Search::default() };
                state.phase = Phase::Waiting;
            }
            // Disks that are being served go on: the user has only declined this question.
            Err(error) if error.is::<Interrupted>() && !self.settled => {
                self.errors.push(error.to_string());
                self.stop();
            }
            Err(error) => self.fail(node, format!("{error:#}")),
        }
    }
}

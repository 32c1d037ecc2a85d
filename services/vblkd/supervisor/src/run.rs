//! The ways to run a supervisor, and what it needs around it: its lock, its socket and signals.

use std::fs::File;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use vblk_config::{Config, Kind};
use vblk_os::{process, scheme};
use vblk_supervisor_core::{Amendment, Edits, Event, Host, Outcome, Purpose, Setup, Supervisor};

use crate::executor::{self, Executor};
use crate::keys::Passphrase;
use crate::{control, record};

/// The scheme that file systems look for disks in, and the one for VMMs. Both have every disk.
const DISK_SCHEME: &str = "disk.vblk";
pub const HYPERVISOR_SCHEME: &str = "vdisk";
/// The scheme of the stack below the root file system.
pub const ROOT_SCHEME: &str = "disk.vblk-root";

/// How many workers a router has. One thread serves a scheme, and so every disk in it.
pub(crate) fn workers(config: &Config) -> usize {
    let most = if scheme::SUPPORTED { 1 } else { vblk_config::MAX_WORKERS };
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    config.workers.unwrap_or_else(cores).min(most)
}

/// What a run of the supervisor is for. Nodes go by their position in the config.
#[derive(Clone, Debug)]
pub enum Job {
    /// Serve the disks until told to stop.
    Serve,
    /// Serve the parts of the drive that is the first node, under this scheme.
    ServeDrive { scheme: String },
    /// Serve the disk of Redox's root file system, for as long as the machine runs.
    ServeRoot,
    /// Serve the disks without a control socket, send `server` the means to call the stack, and
    /// wait to be stopped.
    Fill { server: Sender<control::Server> },
    /// Make these nodes anew, and stop.
    Format(Vec<usize>),
    /// Declare a mirror's leg to be right, and stop. If the config's mirror does not write, this
    /// changes nothing and ends with a [`Preview`].
    Force { mirror: usize, leg: String },
    /// Open one node, send `server` the means to call it, and wait to be stopped.
    Ask { node: usize, key: Option<Passphrase>, server: Sender<control::Server> },
}

/// What forcing a mirror would cost.
#[derive(Debug)]
pub struct Preview(pub String);

impl std::fmt::Display for Preview {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "not forced yet: {}", self.0)
    }
}

impl std::error::Error for Preview {}

impl Job {
    pub(crate) fn schemes(&self) -> Vec<String> {
        match self {
            Self::Serve if scheme::SUPPORTED => vec![DISK_SCHEME.into(), HYPERVISOR_SCHEME.into()],
            Self::ServeDrive { scheme } => vec![scheme.clone()],
            Self::ServeRoot => vec![ROOT_SCHEME.into()],
            _ => Vec::new(),
        }
    }

    fn purpose(&self) -> Purpose {
        match self.clone() {
            Self::Serve | Self::ServeRoot | Self::Fill { .. } => Purpose::Serve,
            Self::ServeDrive { .. } => Purpose::ServeDrive,
            Self::Format(nodes) => Purpose::Format(nodes),
            Self::Force { mirror, leg } => Purpose::Force { mirror, leg },
            Self::Ask { node, key, .. } => Purpose::Ask { node, key_name: key.map(|key| key.name) },
        }
    }
}

/// `node`, and every node that sits on it, however indirectly.
pub fn above(config: &Config, node: usize) -> Vec<usize> {
    let mut is_above = vec![false; config.nodes.len()];
    is_above[node] = true;
    // Children come first.
    for (index, parent) in config.nodes.iter().enumerate().skip(node + 1) {
        is_above[index] = parent.on.iter().any(|edge| is_above[edge.node]);
    }
    (node..is_above.len()).filter(|index| is_above[*index]).collect()
}

/// The names of a node and of all that is above it.
pub(crate) fn names_above(config: &Config, node: usize) -> Vec<String> {
    above(config, node).into_iter().map(|it| config.nodes[it].name.clone()).collect()
}

/// Runs the stack until its job is done.
pub fn run(config: Config, job: Job) -> anyhow::Result<()> {
    let serves = matches!(job, Job::Serve);
    let can_serve = |kind: &Kind| matches!(kind, Kind::Disk(_)) || kind.is_pool();
    ensure!(
        !serves || config.nodes.iter().any(|node| can_serve(&node.kind)),
        "the config has no [disk.NAME] and no pool, so there is nothing to serve"
    );
    let lock = lock_run_dir(&config)?;
    if let Some(name) = job.schemes().into_iter().find(|name| scheme::is_served(name)) {
        bail!("another stack serves /scheme/{name}, and there can be only one");
    }
    process::raise_handle_limit();
    if let Job::Format(nodes) = &job {
        let lost = nodes.iter().flat_map(|node| above(&config, *node));
        executor::check_no_vm_returns(&config, lost)?;
    }
    let record_path = config.record_path();
    let executor = prepare(config, job, record_path, None)?;
    let socket = serves.then(|| control::listen(executor.server())).transpose()?;
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    let handle = executor.handle();
    std::thread::spawn(move || signals.forever().for_each(|_| handle.send(Event::Signal)));

    let (outcome, waiting) = executor.run();
    // Whoever is told that the stack is down may start it again at once.
    drop((socket, lock));
    for (answer, told) in waiting {
        let errors = outcome.errors.join("\n");
        let _ = answer.send(if errors.is_empty() { Ok(Value::Null) } else { Err(errors) });
        let _ = told.recv_timeout(Duration::from_secs(1));
    }
    result_of(outcome)
}

/// Runs a stack that has no run directory and no record, and takes no signals. A node that would ask for a
/// passphrase on the terminal gets `passphrase`, if there is one.
pub fn run_bare(config: Config, job: Job, passphrase: Option<Passphrase>) -> anyhow::Result<()> {
    result_of(prepare(config, job, None, passphrase)?.run().0)
}

fn result_of(Outcome { errors, preview }: Outcome) -> anyhow::Result<()> {
    preview.map_or(Ok(()), |cost| Err(Preview(cost)))?;
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

/// Writes the record before anything starts, which also finds out whether that works.
fn prepare(
    config: Config,
    job: Job,
    record_path: Option<PathBuf>,
    passphrase: Option<Passphrase>,
) -> anyhow::Result<Executor> {
    let core = new_core(&config, &job, record_path.as_deref())?;
    // `mirror force` looks at the legs before it asks, and that must decide nothing.
    let is_preview = matches!(job, Job::Force { mirror, .. } if !config.nodes[mirror].writes);
    let record_path = record_path.filter(|_| !is_preview);
    let recorded = record_path.as_ref().map(|path| record::write(path, core.record().clone()));
    Executor::new(core, Arc::new(config), job, record_path, recorded, passphrase)
}

fn new_core(config: &Config, job: &Job, record_path: Option<&Path>) -> anyhow::Result<Supervisor> {
    let is_new = record_path.filter(|path| !path.exists());
    let ids = ["/etc/machine-id", "/etc/hostname"].map(|it| std::fs::read(it).unwrap_or_default());
    let machine = ids.iter().find(|id| !id.is_empty()).map_or(&[][..], |id| id.trim_ascii());
    let real_path = config.path.canonicalize().unwrap_or_else(|_| config.path.clone());
    Supervisor::new(Setup {
        purpose: job.purpose(),
        host: Host {
            workers: workers(config),
            boot: process::boot_id().context("the machine's boot id cannot be read")?,
            seed: [machine, real_path.as_os_str().as_bytes()].join(&0),
            name: format!("{}:{}", executor::host_name(), config.path.display()),
            place: executor::place_of(&config.path),
            schemes: job.schemes(),
            has_only_fragment_disks: config
                .sources()
                .iter()
                .next()
                .is_some_and(|(_, main)| !main.defines_a_disk()),
        },
        path: config.path.clone(),
        nodes: Edits::between(None, config, true, executor::classifier_reader()),
        neighbours: is_new.map(record::neighbours).unwrap_or_default(),
        record: record_path.map(record::read).transpose()?.unwrap_or_default(),
    })
}

/// `vblk adopt` or `vblk forget`, while the stack is down.
pub fn amend(config: &Config, node: usize, amendment: Amendment) -> anyhow::Result<()> {
    let _lock = lock_run_dir(config)?;
    let path = config.record_path().context("the stack has no record")?;
    let mut record = new_core(config, &Job::Serve, Some(&path))?.record().clone();
    names_above(config, node).iter().for_each(|name| record.amend(amendment, name));
    record::write(&path, record).or_else(|failure| bail!(failure.message))
}

/// Lets `talk` call a stack that `run` starts with [`Job::Ask`], and then stops that.
pub fn open_for<T: Send>(
    talk: impl FnOnce(&control::Server) -> anyhow::Result<T> + Send,
    run: impl FnOnce(Sender<control::Server>) -> anyhow::Result<()>,
) -> anyhow::Result<T> {
    let (server, opened) = mpsc::channel::<control::Server>();
    std::thread::scope(|scope| {
        let talker = scope.spawn(move || {
            let server = opened.recv()?;
            let result = talk(&server);
            let _ = server.call("down", &Value::Null);
            result
        });
        run(server)?;
        talker.join().expect("it has not panicked")
    })
}

fn lock_run_dir(config: &Config) -> anyhow::Result<File> {
    let (path, shown) = (&config.run_dir, config.run_dir.display());
    process::privately(|| std::fs::create_dir_all(path))
        .with_context(|| format!("the run directory {shown} cannot be made"))?;
    // A killed supervisor's child holds it too, between its fork and its exec.
    for _ in 0..50 {
        match vblk_os::file::try_lock_folder(path)
            .with_context(|| format!("{shown} cannot be locked"))?
        {
            Some(lock) => return Ok(lock),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    bail!("the stack is in use: another vblk holds {shown} (`vblk down` stops it)")
}

//! The ways to run a supervisor, and what it needs around it: its lock, its socket and signals.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use vblk_config::{Config, Kind};
use vblk_os::{process, scheme};

use super::recorder::Recorder;
use super::{Amendment, Event, Job, Node, Supervisor, above, names_above};
use crate::control;
use crate::record::Record;

/// Runs the stack until its job is done.
pub fn run(config: Config, job: Job) -> anyhow::Result<()> {
    let config = Arc::new(config);
    let has_disk = config.nodes.iter().any(|node| matches!(node.kind, Kind::Disk(_)));
    ensure!(
        has_disk || !matches!(job, Job::Serve),
        "the config has no [disk.NAME], so there is nothing to serve"
    );
    let lock = lock_run_dir(&config)?;
    if let Some(name) = job.schemes().into_iter().find(|name| scheme::is_served(name)) {
        bail!("another stack serves /scheme/{name}, and there can be only one");
    }
    process::raise_handle_limit();
    let (events, inbox) = mpsc::sync_channel(256);
    let to_us = events.clone();
    let mut supervisor = Supervisor::new(config, job, events)?;
    if let Job::Format(nodes) = &supervisor.job {
        let lost = nodes.iter().flat_map(|node| above(&supervisor.config, *node));
        let lost = Vec::from_iter(lost);
        supervisor.check_no_vm_returns(&lost)?;
        // Before anything is destroyed, so that a format that is cut short can go on.
        for node in lost {
            supervisor.recorder.record.forget(&supervisor.config.nodes[node].name);
        }
        supervisor.recorder.write_now();
    }
    let serves = matches!(supervisor.job, Job::Serve);
    let socket = serves.then(|| control::listen(supervisor.server.clone())).transpose()?;
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    std::thread::spawn(move || signals.forever().try_for_each(|_| to_us.send(Event::Signal).ok()));

    supervisor.run(&inbox);
    supervisor.close_record();
    if !supervisor.nodes.iter().any(Node::is_active) {
        supervisor.let_go_of_files(&inbox);
    }
    let (errors, waiting) =
        (std::mem::take(&mut supervisor.errors), std::mem::take(&mut supervisor.waiting_for_stop));
    // Whoever is told that the stack is down may start it again at once.
    drop((supervisor, socket, lock, inbox));
    let result = if errors.is_empty() { Ok(Value::Null) } else { Err(errors.join("\n")) };
    for (answer, told) in waiting {
        let _ = answer.send(result.clone());
        let _ = told.recv_timeout(Duration::from_secs(1));
    }
    result.map(drop).map_err(anyhow::Error::msg)
}

/// `vblk adopt` or `vblk forget`, while the stack is down.
pub fn amend(config: &Config, node: usize, amendment: Amendment) -> anyhow::Result<()> {
    let _lock = lock_run_dir(config)?;
    let path = config.record_path().context("the stack has no record")?;
    let amend = |record: &mut Record| {
        record.welcome(config);
        amendment.apply(record, &names_above(config, node));
    };
    Recorder::open(path, amend)?.failure.map_or(Ok(()), |failure| bail!(failure))
}

/// Runs a stack that has no run directory and takes no signals.
pub(crate) fn run_bare(config: Config, job: Job) -> anyhow::Result<()> {
    let (events, inbox) = mpsc::sync_channel(256);
    let mut supervisor = Supervisor::new(Arc::new(config), job, events)?;
    supervisor.run(&inbox);
    ensure!(supervisor.errors.is_empty(), "{}", supervisor.errors.join("\n"));
    Ok(())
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

//! Reaching the stack that a config means, through its control socket.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context as _, ensure};
use serde_json::{Value, json};
use vblk_config::Config;
use vblk_supervisor::control;
use vblk_supervisor::{self as supervisor, Job, NodeStatus, Passphrase, Status};

pub fn misuse(message: String) -> anyhow::Error {
    control::Error::misuse(message).into()
}

/// Asks whether to do what has just been described on standard error, unless `--yes` was given.
pub fn confirm(yes: bool) -> anyhow::Result<()> {
    if yes {
        return Ok(());
    }
    eprint!("Type yes to go on: ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !io::stdin().is_terminal() {
        eprintln!();
    }
    ensure!(
        matches!(answer.trim().to_lowercase().as_str(), "yes" | "y"),
        "nothing was changed (--yes skips the question)"
    );
    Ok(())
}

fn control_socket(config: &Path) -> anyhow::Result<&'static Path> {
    // A command has one config, and may run for longer than that stays as it is.
    static SOCKET: OnceLock<PathBuf> = OnceLock::new();
    if let Some(socket) = SOCKET.get() {
        return Ok(socket);
    }
    let socket = vblk_config::run_dir_of(config)?.join("control.sock");
    Ok(SOCKET.get_or_init(|| socket))
}

/// Returns `None` if the stack is not running.
pub fn try_call(config: &Path, method: &str, params: Value) -> anyhow::Result<Option<Value>> {
    control::call(control_socket(config)?, method, params)
}

pub fn is_running(config: &Path) -> anyhow::Result<bool> {
    control::is_served(control_socket(config)?)
}

pub fn call(config: &Path, method: &str, params: Value) -> anyhow::Result<Value> {
    try_call(config, method, params)?.with_context(|| {
        format!("the stack of {} is not running (`vblk up` starts it)", config.display())
    })
}

/// `method` is `status` or `metrics`.
pub fn status(config: &Path, method: &str) -> anyhow::Result<Status> {
    Ok(serde_json::from_value(call(config, method, json!({}))?)?)
}

/// The running node of this name and kind.
pub fn find<'a>(status: &'a Status, name: &str, kind: &str) -> anyhow::Result<&'a NodeStatus> {
    let all = || status.nodes.iter().filter(|node| node.kind == kind);
    let missing = || control::Error::no_node(name, kind, all().map(|node| &*node.name));
    Ok(all().find(|node| node.name == name).ok_or_else(missing)?)
}

/// Calls a method of the control socket.
pub type Call<'a> = &'a (dyn Fn(&str, Value) -> anyhow::Result<Value> + Sync);

/// Lets `talk` call the running stack. If there is none, this node and those below it are
/// started for just that.
pub fn with_node<T: Send>(
    path: &Path,
    kind: &str,
    name: &str,
    talk: impl FnOnce(Call) -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    with_unlocked_node(path, kind, name, None, talk)
}

/// The same. If the node has to be started, `key` takes the place of its `key_file`.
pub fn with_unlocked_node<T: Send>(
    path: &Path,
    kind: &str,
    name: &str,
    key: Option<&Passphrase>,
    talk: impl FnOnce(Call) -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    if is_running(path)? {
        return talk(&|method, params| call(path, method, params));
    }
    let config = Config::load(path, vblk_kinds::ALL)?;
    let node = control::find(&config, name, kind)?;
    let talk = |server: &control::Server| talk(&|method, params| Ok(server.call(method, &params)?));
    let key = key.cloned();
    supervisor::open_for(talk, |server| supervisor::run(config, Job::Ask { node, key, server }))
}

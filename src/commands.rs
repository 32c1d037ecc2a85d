//! What each command does. Most are thin clients of the control socket.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use serde_json::{Value, json};
use vblk_config::{Config, Kind};
use vblkd::control;
use vblkd::supervisor::{self, Job, Passphrase};

use crate::{Arguments, Command, classifier, crypt, mirror, nvme, render, snap, vm};

pub fn misuse(message: String) -> anyhow::Error {
    control::Error::misuse(message).into()
}

pub fn run(Arguments { config, command }: Arguments) -> anyhow::Result<()> {
    let usual = || {
        ["vblk.toml", "/etc/vblk.toml"].map(PathBuf::from).into_iter().find(|path| path.exists())
    };
    let nowhere = || {
        misuse("there is no ./vblk.toml and no /etc/vblk.toml; name a config with -c FILE".into())
    };
    let path = config.or_else(usual).ok_or_else(nowhere);
    let (command, path) = match command {
        Command::Nvme(command) => return nvme::run(command, path),
        other => (other, &path?),
    };
    match command {
        Command::Nvme(_) => unreachable!("some of them need no config, and all were run above"),
        Command::Up => supervisor::run(Config::load(path)?, Job::Serve),
        Command::Vm { disks, args } => {
            vm::run(|| Ok(serde_json::from_value(call(path, "status", json!({}))?)?), &disks, &args)
        }
        Command::Down => call(path, "down", json!({})).map(drop),
        Command::Check { json } => {
            let config = Config::load(path)?;
            supervisor::Objects::read(&config)
                .check()
                .map_err(|error| misuse(format!("{error:#}")))?;
            print(&if json {
                pretty(&render::config_json(&config))
            } else {
                render::config(&config)
            })
        }
        Command::Status { json } => {
            let status = call(path, "status", json!({}))?;
            print(&if json {
                pretty(&status)
            } else {
                render::status(&serde_json::from_value(status)?)
            })
        }
        Command::Format { node, yes } => format(Config::load(path)?, &node, yes),
        Command::Reload { force, overwrite, json } => {
            Config::load(path)?;
            let changes = call(path, "reload", json!({"force": force, "overwrite": overwrite}))?;
            print(&if json {
                pretty(&changes)
            } else {
                render::changes(&serde_json::from_value(changes)?)
            })
        }
        Command::Restart { node } => {
            call(path, "restart", json!({"node": node}))?;
            print(&format!("restarted {node}\n"))
        }
        Command::Classifier(command) => classifier::run(command, path),
        Command::Snap(command) => snap::run(command, path),
        Command::Crypt(command) => crypt::run(command, path),
        Command::Mirror(command) => mirror::run(command, path),
    }
}

pub fn call(config: &Path, method: &str, params: Value) -> anyhow::Result<Value> {
    let socket = vblk_config::run_dir_of(config)?.join("control.sock");
    let reply = control::call(&socket, method, params)?;
    reply.with_context(|| {
        format!("the stack of {} is not running (`vblk up` starts it)", config.display())
    })
}

/// Calls a method of the control socket.
pub type Call<'a> = &'a dyn Fn(&str, Value) -> anyhow::Result<Value>;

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
    let socket = vblk_config::run_dir_of(path)?.join("control.sock");
    if control::call(&socket, "status", json!({}))?.is_some() {
        return talk(&|method, params| call(path, method, params));
    }
    let config = Config::load(path)?;
    let node = control::find(&config, name, kind)?;
    let talk = |server: &control::Server| talk(&|method, params| Ok(server.call(method, &params)?));
    let key = key.cloned();
    supervisor::open_for(talk, |server| supervisor::run(config, Job::Ask { node, key, server }))
}

pub fn pretty(value: &Value) -> String {
    format!("{value:#}\n")
}

pub fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

fn format(config: Config, name: &str, yes: bool) -> anyhow::Result<()> {
    let node = config.find(name).ok_or_else(|| misuse(format!("the config has no node {name}")))?;
    if let Kind::Disk(_) = config.nodes[node].kind {
        return Err(misuse(format!("disk {name} stores nothing itself; name a node below it")));
    }
    ensure!(config.nodes[node].writes, "{name} is read-only");
    let running = control::call(&config.control_socket(), "status", json!({}))?.is_some();
    ensure!(!running, "the stack is in use; stop it with `vblk down` first");

    let mut nodes = supervisor::above(&config, node);
    eprintln!("This destroys all that is stored in:");
    for node in nodes.iter().map(|node| &config.nodes[*node]) {
        let on: Vec<_> = node.on.iter().map(|edge| config.edge_name(*edge)).collect();
        let what = match &node.kind {
            Kind::File(file) => file.path.display().to_string(),
            Kind::Nvme(nvme) => format!("whatever the config uses of {}", nvme.pci),
            Kind::Remote(remote) => remote.url.clone(),
            Kind::Snap(_) => {
                format!("every volume and snapshot, and whatever else is on {}", on.join(", "))
            }
            Kind::Disk(_) | Kind::Slice(_) | Kind::Cache(_) => "all that it shows".into(),
            Kind::Mirror(_) | Kind::Crypt(_) | Kind::Stripe(_) | Kind::Function(_) => {
                format!("whatever is on {}", on.join(" and "))
            }
        };
        eprintln!("  {} \"{}\": {what}", node.kind.name(), node.name);
    }
    if !yes {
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
    }
    nodes.retain(|node| {
        config.nodes[*node].writes && !matches!(config.nodes[*node].kind, Kind::Disk(_))
    });
    supervisor::run(config, Job::Format(nodes))
}

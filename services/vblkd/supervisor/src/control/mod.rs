//! The control methods, which turn calls into questions and changes for the supervisor.
//!
//! Each call runs on its caller's thread, and waits only for those that concern the same disk or
//! volume (`locks.rs`). This layer owns the config that is in force (`configs.rs`).

mod classifier;
mod configs;
mod crypt;
pub mod disk;
mod locks;
mod mirror;
mod reload;
mod seam;
mod snap;
mod socket;
pub mod trace;

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context as _;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vblk_config::{Config, Kind};
use vblk_supervisor_core::{Amendment, Request};

pub(crate) use socket::listen;
pub use socket::{call, is_served};

use crate::executor::{Handle, find_upgrade};
use crate::keys::KeyFiles;
use crate::run::names_above;
use configs::Configs;
use locks::Locks;
use socket::Caller;

const PARSE_ERROR: i64 = -32700;
const INVALID_REQUEST: i64 = -32600;
const UNKNOWN_METHOD: i64 = -32601;
/// The caller's mistake, as opposed to [`FAILED`].
pub const INVALID_PARAMS: i64 = -32602;
const FAILED: i64 = 1;
/// The socket has too many clients. Nothing was done, so the call can be made again.
const BUSY: i64 = 2;

#[derive(Clone, Debug, Deserialize, serde::Serialize)]
pub struct Error {
    pub code: i64,
    pub message: String,
}

impl Error {
    fn new(code: i64, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn misuse(message: impl ToString) -> Self {
        Self::new(INVALID_PARAMS, message)
    }

    /// `others` are the nodes of that kind.
    pub fn no_node<'a>(name: &str, kind: &str, mut others: impl Iterator<Item = &'a str>) -> Self {
        let some = others.by_ref().take(8).collect::<Vec<_>>().join(", ");
        let more = if others.next().is_some() { " and more" } else { "" };
        let hint = if some.is_empty() { some } else { format!("; it has {some}{more}") };
        Self::misuse(format!("the config has no [{kind}.{name}]{hint}"))
    }

    fn failed(message: impl std::fmt::Display) -> Self {
        Self::new(FAILED, format!("{message:#}"))
    }

    fn no_method(kind: &str, method: &str) -> Self {
        Self::new(UNKNOWN_METHOD, format!("there is no method {kind}.{method}"))
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// The node of this name and kind.
pub fn find(config: &Config, name: &str, kind: &str) -> Result<usize, Error> {
    let node = config.find(name).filter(|node| config.nodes[*node].kind.name() == kind);
    let others = config.nodes.iter().filter(|node| node.kind.name() == kind);
    node.ok_or_else(|| Error::no_node(name, kind, others.map(|node| &*node.name)))
}

/// Puts a question to the process that serves a drive, if another one does.
pub fn ask_server(config: &Config, name: &str, method: &str) -> Option<anyhow::Result<Value>> {
    let Kind::Nvme(drive) = &config.nodes[config.find(name)?].kind else { return None };
    let path = vblk_os::pci::host::scheme_of(&drive.pci)?.join(method);
    let text = std::fs::read(&path).with_context(|| format!("{} cannot be read", path.display()));
    Some(text.and_then(|text| Ok(serde_json::from_slice(&text)?)))
}

/// Turns calls into questions for the supervisor.
#[derive(Clone, Debug)]
pub struct Server {
    configs: Arc<Configs>,
    locks: Arc<Locks>,
    executor: Handle,
    /// How long a command to a process may take, if that is limited.
    patience: Option<Duration>,
    pub(crate) key_files: Arc<KeyFiles>,
    pub(crate) tracer: Arc<trace::Tracer>,
}

fn parse<T: DeserializeOwned>(params: &Value, key: &str) -> Result<T, Error> {
    T::deserialize(&params[key]).map_err(|error| Error::misuse(format!("`{key}`: {error}")))
}

impl Server {
    pub(crate) fn new(config: Arc<Config>, executor: Handle, workers: usize) -> io::Result<Self> {
        Ok(Self {
            configs: Arc::new(Configs::new(config)),
            locks: Arc::default(),
            executor,
            patience: None,
            key_files: Arc::default(),
            tracer: Arc::new(trace::Tracer::new(workers)?),
        })
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.configs.current()
    }

    /// For a caller in this process.
    pub fn call(&self, method: &str, params: &Value) -> Result<Value, Error> {
        self.dispatch(method, params, &mut Caller::default())
    }

    fn dispatch(&self, method: &str, params: &Value, caller: &mut Caller) -> Result<Value, Error> {
        match method.split_once('.').unwrap_or(("", method)) {
            ("", "status" | "metrics") => Ok(json!(self.status(method == "metrics")?)),
            ("", "volumes") => self.list_pool(&parse::<String>(params, "pool")?, method),
            ("", "adopt" | "forget") => {
                let amendment =
                    if method == "adopt" { Amendment::Adopt } else { Amendment::Forget };
                let name: String = parse(params, "node")?;
                let config = self.configs.on_disk().map_err(Error::misuse)?;
                let node = config
                    .find(&name)
                    .ok_or_else(|| Error::misuse(format!("the config has no node {name}")))?;
                self.request(Request::Amend(amendment, names_above(&config, node)))
            }
            ("", "trace") => self.trace(params, caller),
            ("", "down") => {
                let (sender, told) = mpsc::channel();
                caller.telling.push(sender);
                self.executor
                    .ask(|executor, answer| executor.stop((answer, told)))
                    .map_err(Error::failed)
            }
            ("", "restart") => {
                let name: String = parse(params, "node")?;
                if self.config().find(&name).is_none() && name != "router" {
                    return Err(Error::misuse(format!("the config has no node {name}")));
                }
                let program = find_upgrade(&self.config(), &name).map_err(Error::failed)?;
                self.request(Request::Restart {
                    name: Some(name).filter(|it| it != "router"),
                    program,
                })
            }
            ("", "reload") => self.reload(params),
            ("classifier", method) => self.classifier(method, params),
            ("crypt", method) => self.crypt(method, params),
            ("disk", method) => self.disk(method, params),
            ("mirror", method) => self.mirror(method, params),
            ("snap", method) => self.snap(method, params),
            ("nvme", method @ ("identify" | "health")) => {
                let name: String = parse(params, "drive")?;
                match ask_server(&self.config(), &name, method) {
                    Some(answer) => answer.map_err(Error::failed),
                    None => self.command("nvme", &name, method, Value::Null),
                }
            }
            _ => Err(Error::new(UNKNOWN_METHOD, format!("there is no method {method}"))),
        }
    }

    /// Passes a command to the process of the node with this kind and name.
    pub(crate) fn command(
        &self,
        kind: &str,
        name: &str,
        method: &str,
        params: Value,
    ) -> Result<Value, Error> {
        find(&self.config(), name, kind)?;
        self.command_to(name, method, params)
    }

    /// The same for a node that a change may only just be adding.
    pub(crate) fn command_to(
        &self,
        name: &str,
        method: &str,
        params: Value,
    ) -> Result<Value, Error> {
        let request = Request::Command { name: name.into(), method: method.into(), params };
        let Some(patience) = self.patience else { return self.request(request) };
        let late =
            || Err(format!("{name} has not answered in {patience:?}; is what it sits on frozen?"));
        self.executor.request_within(request, patience).unwrap_or_else(late).map_err(Error::failed)
    }

    fn request(&self, request: Request) -> Result<Value, Error> {
        self.executor.request(request).map_err(Error::failed)
    }
}

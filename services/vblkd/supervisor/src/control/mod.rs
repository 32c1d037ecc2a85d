//! The control socket: JSON-RPC 2.0, one message a line, open to its owner only.
//!
//! Each connection has a thread, so a client that stalls holds up nobody else.

mod classifier;
mod crypt;
mod disk;
mod mirror;
mod snap;
pub mod trace;

use std::fs::Permissions;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context as _;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vblk_config::{Config, Kind};

use crate::socket_file::SocketFile;
use crate::supervisor::{self, Amendment, Answer, Ask, Event};

const MAX_LINE: u64 = 1 << 20;

const MAX_CLIENTS: usize = 64;

const PARSE_ERROR: i64 = -32700;
const INVALID_REQUEST: i64 = -32600;
const UNKNOWN_METHOD: i64 = -32601;
/// The caller's mistake, as opposed to [`FAILED`].
pub const INVALID_PARAMS: i64 = -32602;
const FAILED: i64 = 1;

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

/// Calls a method of a running stack. Returns `None` if there is none.
pub fn call(socket: &Path, method: &str, params: Value) -> anyhow::Result<Option<Value>> {
    if vblk_os::is_abandoned(socket) {
        return Ok(None);
    }
    let stream = match UnixStream::connect(socket) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            return Ok(None);
        }
        other => other.with_context(|| format!("{} cannot be reached", socket.display()))?,
    };
    (&stream).write_all(
        format!("{}\n", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
            .as_bytes(),
    )?;
    let mut line = String::new();
    BufReader::new(&stream).read_line(&mut line)?;
    let mut reply: Value =
        serde_json::from_str(&line).ok().context("the stack went away before it answered")?;
    match reply["error"].take() {
        Value::Null => Ok(Some(reply["result"].take())),
        error => Err(serde_json::from_value::<Error>(error)?.into()),
    }
}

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

pub(crate) fn listen(server: Server) -> anyhow::Result<SocketFile> {
    let path = server.config().control_socket();
    let (listener, file) = vblk_os::process::privately(|| SocketFile::bind(&path))?;
    std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    let server = Arc::new(server);
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            match stream {
                Ok(stream) if Arc::strong_count(&server) <= MAX_CLIENTS => {
                    let server = server.clone();
                    let _ = std::thread::Builder::new().spawn(move || server.serve(&stream));
                }
                Ok(_) => {}
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    });
    Ok(file)
}

/// Turns calls into questions for the supervisor.
#[derive(Clone, Debug)]
pub struct Server {
    /// The one that was loaded last.
    config: Arc<Mutex<Arc<Config>>>,
    /// Held by whatever changes the graph, or relies on what that names.
    changing: Arc<Mutex<()>>,
    events: SyncSender<Event>,
    pub(crate) key_files: Arc<supervisor::key::KeyFiles>,
    pub(crate) tracer: Arc<trace::Tracer>,
}

/// Who has asked.
#[derive(Default)]
struct Caller<'a> {
    /// `None` for one in this process.
    stream: Option<&'a UnixStream>,
    /// Held until the reply is written: a supervisor that is stopping waits for that.
    telling: Vec<Sender<()>>,
}

impl Caller<'_> {
    /// One that has closed only its sending half still wants the answer.
    fn has_left(&self) -> bool {
        self.stream.is_some_and(|stream| {
            let mut waits = [PollFd::new(stream, PollFlags::empty())];
            poll(&mut waits, Some(&Timespec::default())).is_ok()
                && waits[0].revents().contains(PollFlags::HUP)
        })
    }
}

fn parse<T: DeserializeOwned>(params: &Value, key: &str) -> Result<T, Error> {
    T::deserialize(&params[key]).map_err(|error| Error::misuse(format!("`{key}`: {error}")))
}

/// `line` may have been cut off at [`MAX_LINE`].
fn parse_line(line: &[u8]) -> Result<Value, Error> {
    if line.len() as u64 == MAX_LINE && !line.ends_with(b"\n") {
        return Err(Error::new(PARSE_ERROR, "the line is longer than 1 MiB"));
    }
    serde_json::from_slice(line).map_err(|error| Error::new(PARSE_ERROR, error))
}

impl Server {
    pub(crate) fn new(config: Arc<Config>, events: SyncSender<Event>) -> io::Result<Self> {
        let (config, tracer) = (Arc::new(Mutex::new(config)), Arc::new(trace::Tracer::new()?));
        Ok(Self { config, changing: Arc::default(), events, key_files: Arc::default(), tracer })
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.lock().expect("nobody panics with it").clone()
    }

    pub(crate) fn set_config(&self, config: Arc<Config>) {
        *self.config.lock().expect("nobody panics with it") = config;
    }

    fn alone(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().expect("nobody panics with it")
    }

    fn serve(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut lines = BufReader::new(stream);
        loop {
            let mut line = Vec::new();
            if lines.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            let mut caller = Caller { stream: Some(stream), telling: Vec::new() };
            let reply = match parse_line(&line) {
                Ok(Value::Array(batch)) if !batch.is_empty() => {
                    // One by one, as each may be far longer than its request.
                    let mut begun = false;
                    for reply in batch.into_iter().filter_map(|it| self.reply(it, &mut caller)) {
                        let mark = if std::mem::replace(&mut begun, true) { ',' } else { '[' };
                        stream.write_all(format!("{mark}{reply}").as_bytes())?;
                    }
                    stream.write_all(if begun { b"]\n" } else { b"" })?;
                    None
                }
                Ok(request) => self.reply(request, &mut caller),
                Err(error) => Some(json!({"jsonrpc": "2.0", "id": null, "error": error})),
            };
            if let Some(reply) = reply {
                stream.write_all(format!("{reply}\n").as_bytes())?;
            }
            if !line.ends_with(b"\n") {
                return Ok(());
            }
        }
    }

    /// A notification, which has no `id`, gets no reply.
    fn reply(&self, request: Value, caller: &mut Caller) -> Option<Value> {
        let id = request.get("id");
        let Some(method) = request["method"].as_str().filter(|_| request["jsonrpc"] == "2.0")
        else {
            let error = Error::new(INVALID_REQUEST, "not a JSON-RPC 2.0 request");
            return Some(json!({"jsonrpc": "2.0", "id": id, "error": error}));
        };
        Some(match self.dispatch(method, &request["params"], caller) {
            Ok(result) => json!({"jsonrpc": "2.0", "id": id?, "result": result}),
            Err(error) => json!({"jsonrpc": "2.0", "id": id?, "error": error}),
        })
    }

    /// For a caller in this process.
    pub fn call(&self, method: &str, params: &Value) -> Result<Value, Error> {
        self.dispatch(method, params, &mut Caller::default())
    }

    fn dispatch(&self, method: &str, params: &Value, caller: &mut Caller) -> Result<Value, Error> {
        match method.split_once('.').unwrap_or(("", method)) {
            ("", "status" | "metrics") => {
                self.check_key_files();
                self.ask(if method == "status" { Ask::Status } else { Ask::Metrics })
            }
            ("", "volumes") => {
                self.command("snap", &parse::<String>(params, "pool")?, method, Value::Null)
            }
            ("", "adopt" | "forget") => {
                let amendment =
                    if method == "adopt" { Amendment::Adopt } else { Amendment::Forget };
                let name: String = parse(params, "node")?;
                let config = Config::load(&self.config().path, self.config().kinds)
                    .map_err(Error::misuse)?;
                let node = config
                    .find(&name)
                    .ok_or_else(|| Error::misuse(format!("the config has no node {name}")))?;
                self.send(|answer| {
                    Event::Amend(amendment, supervisor::names_above(&config, node), answer)
                })
            }
            ("", "trace") => self.trace(params, caller),
            ("", "down") => {
                let (sender, told) = mpsc::channel();
                caller.telling.push(sender);
                self.ask(Ask::Down(told))
            }
            ("", "restart") => {
                let name: String = parse(params, "node")?;
                if self.config().find(&name).is_none() && name != "router" {
                    return Err(Error::misuse(format!("the config has no node {name}")));
                }
                let new = supervisor::Candidate::find(&self.config(), &name);
                self.ask(Ask::Restart(name, new.map_err(Error::failed)?))
            }
            ("", "reload") => {
                let _alone = self.alone();
                let config = Config::load(&self.config().path, self.config().kinds)
                    .map_err(Error::misuse)?
                    .into();
                let force = parse::<Option<_>>(params, "force")?.unwrap_or_default();
                let overwrite = parse::<Option<_>>(params, "overwrite")?.unwrap_or_default();
                self.check_key_files();
                self.ask(Ask::Reload(supervisor::Request { config, force, overwrite }))
            }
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
        self.ask(Ask::Command { name: name.into(), method: method.into(), params })
    }

    /// The same, while all that is on one of the node's exports is stopped.
    fn command_alone(
        &self,
        kind: &str,
        name: &str,
        export: &str,
        method: &str,
        params: Value,
    ) -> Result<Value, Error> {
        let _alone = self.alone();
        find(&self.config(), name, kind)?;
        let [name, export, method] = [name, export, method].map(String::from);
        self.check_key_files();
        self.ask(Ask::Interlude(supervisor::Interlude { name, export, method, params }))
            .map(|_| Value::Null)
    }

    fn ask(&self, ask: Ask) -> Result<Value, Error> {
        self.send(|answer| Event::Ask(ask, answer))
    }

    fn send(&self, event: impl FnOnce(Answer) -> Event) -> Result<Value, Error> {
        let (answer, answered) = mpsc::channel();
        let result = self.events.send(event(answer)).ok().and_then(|()| answered.recv().ok());
        result
            .unwrap_or_else(|| Err("the stack has stopped".into()))
            .map_err(|message| Error::new(FAILED, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_past_its_limit_is_refused() {
        let code = |line: String| parse_line(line.as_bytes()).err().map(|error| error.code);
        let padded = |end| format!("{{}}{}{end}", " ".repeat((1 << 20) - 3));
        assert_eq!([code(padded('\n')), code(padded(' '))], [None, Some(PARSE_ERROR)]);
    }

    #[test]
    fn client_behind_64_others_is_hung_up_on() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("vblk.toml");
        std::fs::write(
            &path,
            "run_dir = '.'\nfile.a.path = 'a'\ndisk.web = { on = 'a', nbd = 'n' }",
        )
        .unwrap();
        let config = Arc::new(Config::load(&path, &[]).unwrap());
        let _socket =
            listen(Server::new(config.clone(), mpsc::sync_channel(1).0).unwrap()).unwrap();
        let connect = |_| UnixStream::connect(config.control_socket()).unwrap();
        let clients: Vec<_> = (0..65).map(connect).collect();
        let is_answered = |mut client: &UnixStream| {
            client.write_all(b"{}\n").and_then(|()| client.read_exact(&mut [0])).is_ok()
        };
        assert!(clients[..64].iter().all(is_answered) && !is_answered(&clients[64]));
    }
}

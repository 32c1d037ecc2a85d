//! The control socket: JSON-RPC 2.0, one message a line, open to its owner only.
//!
//! Each connection has a thread, so a client that stalls holds up nobody else.

use std::fs::Permissions;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::time::{Duration, SystemTime};

use anyhow::Context as _;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vblk_config::{Config, Kind};

use crate::socket_file::SocketFile;
use crate::supervisor::{self, Ask, Event};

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
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Calls a method of a running stack. Returns `None` if there is none.
pub fn call(socket: &Path, method: &str, params: Value) -> anyhow::Result<Option<Value>> {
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
    node.ok_or_else(|| Error::new(INVALID_PARAMS, format!("the config has no [{kind}.{name}]")))
}

/// Puts a question to the process that serves a drive, if another one does.
pub fn ask_server(config: &Config, node: usize, method: &str) -> Option<anyhow::Result<Value>> {
    let Kind::Nvme(drive) = &config.nodes[node].kind else { return None };
    let path = vblk_os::pci::host::scheme_of(&drive.pci)?.join(method);
    let text = std::fs::read(&path).with_context(|| format!("{} cannot be read", path.display()));
    Some(text.and_then(|text| Ok(serde_json::from_slice(&text)?)))
}

pub(crate) fn listen(config: Arc<Config>, events: SyncSender<Event>) -> anyhow::Result<SocketFile> {
    let path = config.control_socket();
    let (listener, file) = vblk_os::process::privately(|| SocketFile::bind(&path))?;
    std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    let server = Arc::new(Server { config, events });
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

struct Server {
    config: Arc<Config>,
    events: SyncSender<Event>,
}

fn parse<T: DeserializeOwned>(params: Value) -> Result<T, Error> {
    serde_json::from_value(params).map_err(|error| Error::new(INVALID_PARAMS, error))
}

/// `line` may have been cut off at [`MAX_LINE`].
fn parse_line(line: &[u8]) -> Result<Value, Error> {
    if line.len() as u64 == MAX_LINE && !line.ends_with(b"\n") {
        return Err(Error::new(PARSE_ERROR, "the line is longer than 1 MiB"));
    }
    serde_json::from_slice(line).map_err(|error| Error::new(PARSE_ERROR, error))
}

impl Server {
    fn serve(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut lines = BufReader::new(stream);
        loop {
            let mut line = Vec::new();
            if lines.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            // Held until the reply is written: a supervisor that is stopping waits for that.
            let mut telling = Vec::new();
            let reply = match parse_line(&line) {
                Ok(Value::Array(batch)) if !batch.is_empty() => {
                    // One by one, as each may be far longer than its request.
                    let mut begun = false;
                    for reply in batch.into_iter().filter_map(|it| self.reply(it, &mut telling)) {
                        let mark = if std::mem::replace(&mut begun, true) { ',' } else { '[' };
                        stream.write_all(format!("{mark}{reply}").as_bytes())?;
                    }
                    stream.write_all(if begun { b"]\n" } else { b"" })?;
                    None
                }
                Ok(request) => self.reply(request, &mut telling),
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
    fn reply(&self, request: Value, telling: &mut Vec<Sender<()>>) -> Option<Value> {
        let id = request.get("id");
        let Some(method) = request["method"].as_str().filter(|_| request["jsonrpc"] == "2.0")
        else {
            let error = Error::new(INVALID_REQUEST, "not a JSON-RPC 2.0 request");
            return Some(json!({"jsonrpc": "2.0", "id": id, "error": error}));
        };
        Some(match self.dispatch(method, request["params"].clone(), telling) {
            Ok(result) => json!({"jsonrpc": "2.0", "id": id?, "result": result}),
            Err(error) => json!({"jsonrpc": "2.0", "id": id?, "error": error}),
        })
    }

    fn dispatch(
        &self,
        method: &str,
        params: Value,
        telling: &mut Vec<Sender<()>>,
    ) -> Result<Value, Error> {
        match method {
            "status" => self.ask(Ask::Status),
            "down" => {
                let (sender, told) = mpsc::channel();
                telling.push(sender);
                self.ask(Ask::Down(told))
            }
            "restart" => {
                let name = parse::<String>(params["node"].clone())?;
                let node = self.config.find(&name);
                if node.is_none() && name != "router" {
                    return Err(Error::new(
                        INVALID_PARAMS,
                        format!("the config has no node {name}"),
                    ));
                }
                let executable = supervisor::new_executable();
                self.ask(Ask::Restart(
                    node,
                    executable.map_err(|error| Error::new(FAILED, format!("{error:#}")))?,
                ))
            }
            "snap.delete" => self.delete(&params),
            "snap.create" => self.create_snapshots(parse(params["snapshots"].clone())?),
            "snap.list" => {
                let pools = match parse::<Option<String>>(params["pool"].clone())? {
                    Some(pool) => vec![find(&self.config, &pool, "snap")?],
                    None => self
                        .config
                        .nodes
                        .iter()
                        .filter_map(|it| find(&self.config, &it.name, "snap").ok())
                        .collect(),
                };
                pools
                    .into_iter()
                    .map(|node| {
                        self.ask(Ask::Command { node, method: "list", params: Value::Null })
                    })
                    .collect()
            }
            "mirror.force" => {
                let node =
                    find(&self.config, &parse::<String>(params["mirror"].clone())?, "mirror")?;
                self.ask(Ask::Force { node, leg: parse(params["leg"].clone())? })
            }
            "nvme.identify" | "nvme.health" => {
                let node = find(&self.config, &parse::<String>(params["drive"].clone())?, "nvme")?;
                let method = if method == "nvme.health" { "health" } else { "identify" };
                match ask_server(&self.config, node, method) {
                    Some(answer) => {
                        answer.map_err(|error| Error::new(FAILED, format!("{error:#}")))
                    }
                    None => self.ask(Ask::Command { node, method, params: Value::Null }),
                }
            }
            _ => Err(Error::new(UNKNOWN_METHOD, format!("there is no method {method}"))),
        }
    }

    fn create_snapshots(&self, names: Vec<String>) -> Result<Value, Error> {
        let invalid = |message| Error::new(INVALID_PARAMS, message);
        let (mut node, mut snapshots) = (None, Vec::new());
        for full in &names {
            let parts = full
                .split_once('/')
                .and_then(|(pool, rest)| Some((pool, rest, rest.split_once('@')?.1)));
            let (pool, snapshot, name) =
                parts.ok_or_else(|| invalid(format!("{full} is not POOL/VOLUME@NAME")))?;
            vblk_config::check_name(name).map_err(|why| invalid(format!("{full}: {why}")))?;
            let pool = find(&self.config, pool, "snap")?;
            if *node.get_or_insert(pool) != pool {
                return Err(invalid(
                    "snapshots that are taken together must be in one pool".into(),
                ));
            }
            snapshots.push(snapshot);
        }
        let node = node.ok_or_else(|| invalid("no snapshot is named".into()))?;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.ask(Ask::Command {
            node,
            method: "create",
            params: json!({"snapshots": snapshots, "time": time}),
        })
    }

    fn delete(&self, params: &Value) -> Result<Value, Error> {
        let is_volume = params.get("volume").is_some();
        let full: String = parse(params[if is_volume { "volume" } else { "snapshot" }].clone())?;
        let parts = full.split_once('/').filter(|(_, name)| name.contains('@') != is_volume);
        let (pool, name) = parts.ok_or_else(|| {
            let form = if is_volume {
                "POOL/VOLUME"
            } else {
                "POOL/VOLUME@NAME; a whole volume needs --volume"
            };
            Error::new(INVALID_PARAMS, format!("{full} is not {form}"))
        })?;
        let node = find(&self.config, pool, "snap")?;
        if self.config.names_volume(&full) {
            let message = format!(
                "the running stack's config names {full}; take it out, and start the stack again"
            );
            return Err(Error::new(FAILED, message));
        }
        self.ask(Ask::Command { node, method: "delete", params: name.into() })
    }

    fn ask(&self, ask: Ask) -> Result<Value, Error> {
        let (answer, answered) = mpsc::channel();
        let result =
            self.events.send(Event::Ask(ask, answer)).ok().and_then(|()| answered.recv().ok());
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
        let config = Arc::new(Config::load(&path).unwrap());
        let _socket = listen(config.clone(), mpsc::sync_channel(1).0).unwrap();
        let connect = |_| UnixStream::connect(config.control_socket()).unwrap();
        let clients: Vec<_> = (0..65).map(connect).collect();
        let is_answered = |mut client: &UnixStream| {
            client.write_all(b"{}\n").and_then(|()| client.read_exact(&mut [0])).is_ok()
        };
        assert!(clients[..64].iter().all(is_answered) && !is_answered(&clients[64]));
    }
}

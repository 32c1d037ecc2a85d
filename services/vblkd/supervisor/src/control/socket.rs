//! The control socket: JSON-RPC 2.0, one message a line, open to its owner only.
//!
//! Each connection has a thread, so a client that stalls holds up nobody else.

use std::fs::Permissions;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};
use vblk_os::scheme;

use super::{BUSY, Error, INVALID_REQUEST, PARSE_ERROR, Server};
use crate::socket_file::SocketFile;

const MAX_LINE: u64 = 1 << 20;
const MAX_CLIENTS: usize = 512;
/// How long [`call`] keeps trying a socket that has too many clients.
const BUSY_PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);

/// The two directions of a connection.
type Connection = (Box<dyn Read>, Box<dyn Write>);

fn connect(socket: &Path) -> anyhow::Result<Option<Connection>> {
    if vblk_os::is_abandoned(socket) {
        return Ok(None);
    }
    let connected: io::Result<Connection> = match scheme::open_stream(socket) {
        Some(pipes) => pipes.map(|(input, output)| (Box::new(input) as _, Box::new(output) as _)),
        None => UnixStream::connect(socket)
            .and_then(|it| Ok((Box::new(it.try_clone()?) as _, Box::new(it) as _))),
    };
    match connected {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            Ok(None)
        }
        other => other.map(Some).with_context(|| format!("{} cannot be reached", socket.display())),
    }
}

/// Whether a stack is running. That costs it next to nothing.
pub fn is_served(socket: &Path) -> anyhow::Result<bool> {
    Ok(connect(socket)?.is_some())
}

/// Calls a method of a running stack. Returns `None` if there is none.
pub fn call(socket: &Path, method: &str, params: Value) -> anyhow::Result<Option<Value>> {
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let began = Instant::now();
    loop {
        let Some((input, mut output)) = connect(socket)? else { return Ok(None) };
        // A stack that is busy answers and hangs up without reading, so a write may fail.
        let written = output.write_all(format!("{request}\n").as_bytes());
        let mut line = String::new();
        let read = BufReader::new(input).read_line(&mut line);
        let mut reply: Value = match serde_json::from_str(&line) {
            Ok(reply) => reply,
            Err(_) => {
                let gone = "the stack went away before it answered";
                written.and(read).context(gone)?;
                anyhow::bail!(gone);
            }
        };
        match serde_json::from_value::<Option<Error>>(reply["error"].take())? {
            None => return Ok(Some(reply["result"].take())),
            Some(error) if error.code == BUSY && began.elapsed() < BUSY_PATIENCE => {
                std::thread::sleep(PAUSE)
            }
            Some(error) => return Err(error.into()),
        }
    }
}

pub(crate) fn listen(server: Server) -> anyhow::Result<SocketFile> {
    let path = server.config().control_socket();
    let (listener, file) = vblk_os::process::privately(|| SocketFile::bind(&path))?;
    std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    server.finish_interrupted_soon();
    let server = Arc::new(server);
    std::thread::Builder::new().spawn(move || {
        for stream in listener.incoming() {
            match stream {
                Ok(stream) => admit(&server, Arc::new(stream)),
                Err(_) => std::thread::sleep(PAUSE),
            }
        }
    })?;
    Ok(file)
}

/// Gives a client a thread. One that gets none can still ask for the status once, and is otherwise
/// told why. Each such thread has a clone of `server`.
fn admit(server: &Arc<Server>, stream: Arc<UnixStream>) {
    let cause = if Arc::strong_count(server) > MAX_CLIENTS {
        format!("the control socket has {MAX_CLIENTS} clients, which is its limit")
    } else {
        let (server, stream) = (server.clone(), stream.clone());
        match std::thread::Builder::new()
            .spawn(move || server.serve_lines(&*stream, &*stream, Some(&stream)))
        {
            Ok(_) => return,
            Err(error) => format!("the stack cannot start a thread: {error}"),
        }
    };
    let reply = server.reply_to_status(&stream).unwrap_or_else(|| {
        let error = Error::new(BUSY, format!("{cause}; try again"));
        json!({"jsonrpc": "2.0", "id": null, "error": error})
    });
    let _ = (&*stream).write_all(format!("{reply}\n").as_bytes());
}

/// Who has asked.
#[derive(Default)]
pub(super) struct Caller<'a> {
    /// `None` for one in this process, or of a scheme.
    stream: Option<&'a UnixStream>,
    /// Held until the reply is written: a supervisor that is stopping waits for that.
    pub telling: Vec<Sender<()>>,
}

impl Caller<'_> {
    /// One that has closed only its sending half still wants the answer.
    pub fn has_left(&self) -> bool {
        self.stream.is_some_and(|stream| {
            let mut waits = [PollFd::new(stream, PollFlags::empty())];
            poll(&mut waits, Some(&Timespec::default())).is_ok()
                && waits[0].revents().contains(PollFlags::HUP)
        })
    }
}

/// `line` may have been cut off at [`MAX_LINE`].
fn parse_line(line: &[u8]) -> Result<Value, Error> {
    if line.len() as u64 == MAX_LINE && !line.ends_with(b"\n") {
        return Err(Error::new(PARSE_ERROR, "the line is longer than 1 MiB"));
    }
    serde_json::from_slice(line).map_err(|error| Error::new(PARSE_ERROR, error))
}

impl Server {
    /// Answers one client until it hangs up. `socket` is what it has connected by, if that is one.
    pub(crate) fn serve_lines(
        &self,
        input: impl Read,
        mut output: impl Write,
        socket: Option<&UnixStream>,
    ) -> io::Result<()> {
        let mut lines = BufReader::new(input);
        loop {
            let mut line = Vec::new();
            if lines.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            let mut caller = Caller { stream: socket, telling: Vec::new() };
            let reply = match parse_line(&line) {
                Ok(Value::Array(batch)) if !batch.is_empty() => {
                    // One by one, as each may be far longer than its request.
                    let mut begun = false;
                    for reply in batch.into_iter().filter_map(|it| self.reply(it, &mut caller)) {
                        let mark = if std::mem::replace(&mut begun, true) { ',' } else { '[' };
                        output.write_all(format!("{mark}{reply}").as_bytes())?;
                    }
                    output.write_all(if begun { b"]\n" } else { b"" })?;
                    None
                }
                Ok(request) => self.reply(request, &mut caller),
                Err(error) => Some(json!({"jsonrpc": "2.0", "id": null, "error": error})),
            };
            if let Some(reply) = reply {
                output.write_all(format!("{reply}\n").as_bytes())?;
            }
            if !line.ends_with(b"\n") {
                return Ok(());
            }
        }
    }

    /// Runs on the thread that lets clients in, so this client gets little time.
    fn reply_to_status(&self, stream: &UnixStream) -> Option<Value> {
        stream.set_read_timeout(Some(PAUSE)).and(stream.set_write_timeout(Some(PAUSE))).ok()?;
        let mut line = Vec::new();
        BufReader::new(stream).take(1024).read_until(b'\n', &mut line).ok()?;
        let request = parse_line(&line).ok().filter(|it| it["method"] == "status")?;
        self.reply(request, &mut Caller::default())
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
}

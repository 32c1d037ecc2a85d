//! Running programs, and looking at the stack.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

/// The control sockets of the stack of `/etc/vblk.toml`, and of the root's.
pub const MAIN: &str = "/run/vblk/vblk/control.sock";
pub const ROOT: &str = "/scheme/disk.vblk-root/control.sock";

/// The schemes of the three drives that vblk drives, and of the one that Redox's own nvmed does.
pub const BOOT_DRIVE: &str = "/scheme/disk.pci-0000-00-03.0-nvme";
pub const A: &str = "/scheme/disk.pci-0000-00-04.0-nvme";
pub const B: &str = "/scheme/disk.pci-0000-00-05.0-nvme";
pub const STOCK: &str = "/scheme/disk.pci-0000-00-06.0-nvme";

/// `ENOLCK`, which a second writer gets.
pub const NO_LOCK: i32 = 37;

/// Something that has been seen to hold.
pub fn ok(what: &str) {
    println!("ok {what}");
}

/// Runs a command line, split at white space. Gives whether it succeeded, and all that it printed.
pub fn attempt(line: &str) -> (bool, String) {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().expect(line);
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    )
}

#[track_caller]
pub fn run(line: &str) -> String {
    let (succeeded, text) = attempt(line);
    assert!(succeeded, "`{line}` failed:\n{text}");
    text
}

/// Runs it, and shows what it prints.
#[track_caller]
pub fn show(line: &str) -> String {
    let text = run(line);
    print!("$ {line}\n{text}");
    text
}

#[track_caller]
pub fn refused(line: &str, phrase: &str) {
    let (succeeded, text) = attempt(line);
    assert!(!succeeded && text.contains(phrase), "`{line}` did not say {phrase:?}:\n{text}");
}

/// Starts the stack of `/etc/vblk.toml`, and leaves it running.
pub fn up() {
    let mut up = Command::new("vblk").arg("up").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(up.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.by_ref().inspect(|line| println!("{line}")).any(|line| line == "ready"));
    thread::spawn(move || (lines.count(), up.wait()));
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(100), "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// Uses the control socket. A program whose threads may be waiting cannot fork on Redox.
pub fn call(socket: &str, method: &str, params: Value) -> Value {
    fn exchange(input: impl Read, mut output: impl Write, request: &Value) -> Value {
        output.write_all(format!("{request}\n").as_bytes()).unwrap();
        BufReader::new(input).lines().next().unwrap().unwrap().parse().unwrap()
    }
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let mut reply = match vblk_os::scheme::open_stream(socket.as_ref()) {
        Some(pipes) => pipes.map(|(input, output)| exchange(input, output, &request)).unwrap(),
        None => UnixStream::connect(socket).map(|it| exchange(&it, &it, &request)).unwrap(),
    };
    assert!(reply.get("result").is_some(), "{reply}");
    reply["result"].take()
}

pub fn title(of: &str, name: &str) -> String {
    match of {
        MAIN | ROOT => name.into(),
        _ => format!("{name} of {of}"),
    }
}

/// A node's status, or the router's. `of` is a control socket, or a drive's scheme.
pub fn node(of: &str, name: &str) -> Option<Value> {
    let mut status = match of {
        MAIN | ROOT => call(of, "status", json!({})),
        _ => fs::read_to_string(format!("{of}/status")).ok()?.parse().unwrap(),
    };
    let mut nodes = status["nodes"].as_array()?.iter();
    match name {
        "router" => Some(status["router"].take()),
        "nvmed" => nodes.next().cloned(),
        _ => nodes.find(|node| node["name"] == name).cloned(),
    }
}

pub fn pid(of: &str, name: &str) -> u64 {
    node(of, name).unwrap()["pid"].as_u64().expect(name)
}

/// Kills a process, and waits until it has been replaced.
pub fn kill(of: &str, name: &str) {
    let old = pid(of, name);
    kill_process(Pid::from_raw(old.try_into().unwrap()).unwrap(), Signal::KILL).unwrap();
    wait_for("its successor", || {
        node(of, name)
            .filter(|it| it["pid"].is_u64() && it["pid"] != old && it["state"] != "restarting")
    });
}

pub fn open_to_write(path: &str) -> std::io::Result<File> {
    File::options().read(true).write(true).open(path)
}

pub fn list(folder: &str) -> Vec<String> {
    let names =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

pub fn checksum(path: &str) -> u32 {
    crc32fast::hash(&fs::read(path).expect(path))
}

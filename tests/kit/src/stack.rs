//! A vblk stack in a temporary folder, driven through the command line alone.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::{Value, json};
use tempfile::TempDir;
use toml::Table;

use crate::{DEADLINE, Nbd, Outcome, Proc, Process, Tool, Vhost, assert_says, tool, wait_until};

/// A folder with a `vblk.toml`, and the `vblk up` that may be running on it.
pub struct Stack {
    // Before `dir`, so that it ends before its files go.
    up: Option<Process>,
    dir: TempDir,
    exe: PathBuf,
}

impl Stack {
    /// Writes the config and starts nothing.
    pub fn new(exe: impl AsRef<Path>, config: &str) -> Self {
        Self::new_in(&env::temp_dir(), exe, config)
    }

    /// Like [`Stack::new`], with the folder under `parent`.
    pub fn new_in(parent: &Path, exe: impl AsRef<Path>, config: &str) -> Self {
        let dir = TempDir::with_prefix_in("vblk-", parent).unwrap();
        let stack = Self { up: None, dir, exe: exe.as_ref().into() };
        stack.configure(config);
        stack
    }

    /// Replaces the config. Unless it starts with a `run_dir`, one inside the folder is added, so
    /// that a test leaves nothing behind.
    pub fn configure(&self, config: &str) {
        let has_own = config.trim_start().starts_with("run_dir");
        let run_dir = if has_own { "" } else { "run_dir = \"run\"\n" };
        self.save(&format!("{run_dir}{config}"));
    }

    /// Merges TOML into the config: `stack.set("file.a.direct = true")`.
    #[track_caller]
    pub fn set(&self, changes: &str) {
        let mut config = self.config();
        merge(&mut config, changes.parse().expect(changes));
        self.save(&config);
    }

    /// Replaces the config in one step, since a command may be reading it.
    #[track_caller]
    fn save(&self, config: &impl ToString) {
        self.write("vblk.toml.edited", config.to_string());
        self.rename("vblk.toml.edited", "vblk.toml");
    }

    /// Takes a key out of the config: `stack.unset("file.a.size")`.
    #[track_caller]
    pub fn unset(&self, path: &str) {
        let mut config = self.config();
        let (tables, key) = path.rsplit_once('.').expect(path);
        let table =
            tables.split('.').fold(&mut config, |at, name| at[name].as_table_mut().unwrap());
        table.remove(key).expect(path);
        self.save(&config);
    }

    fn config(&self) -> Table {
        toml::from_slice(&self.read("vblk.toml")).unwrap()
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn exe(&self) -> &Path {
        &self.exe
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).expect(name)
    }

    #[track_caller]
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).expect(name);
    }

    /// Opens a file to read or damage a part of it.
    #[track_caller]
    pub fn open(&self, name: &str) -> File {
        File::options().read(true).write(true).open(self.path(name)).expect(name)
    }

    #[track_caller]
    pub fn read_at(&self, name: &str, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.open(name).read_exact_at(&mut bytes, offset as u64).expect(name);
        bytes
    }

    #[track_caller]
    pub fn write_at(&self, name: &str, offset: usize, bytes: &[u8]) {
        self.open(name).write_all_at(bytes, offset as u64).expect(name);
    }

    #[track_caller]
    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).expect(from);
    }

    /// Asserts that `action` makes, removes and changes no file in the folder but the record.
    #[track_caller]
    pub fn unchanged_by<T>(&self, action: impl FnOnce() -> T) -> T {
        let before = self.checksums();
        let result = action();
        assert_eq!(self.checksums(), before, "the files have changed");
        result
    }

    fn checksums(&self) -> BTreeMap<PathBuf, (usize, u32)> {
        let paths = fs::read_dir(self.dir()).unwrap().map(|entry| entry.unwrap().path());
        let sum = |bytes: Vec<u8>| (bytes.len(), crc32fast::hash(&bytes));
        let files =
            paths.filter(|path| path.is_file() && !path.to_string_lossy().contains("/vblk.record"));
        files.map(|path| (path.clone(), sum(fs::read(path).unwrap()))).collect()
    }

    /// An outside tool that will run in the folder.
    #[track_caller]
    pub fn tool(&self, line: &str) -> Tool {
        tool(self.dir(), line)
    }

    /// `vblk -c FILE` and `args`, split at white space. It runs outside the folder, as paths in
    /// a config must not depend on the working directory.
    pub fn command(&self, args: &str) -> Command {
        let mut command = Command::new(&self.exe);
        command.arg("-c").arg(self.path("vblk.toml")).args(args.split_whitespace());
        command.current_dir("/");
        command
    }

    /// Runs a command to its end.
    #[track_caller]
    pub fn run(&self, args: &str) -> Outcome {
        Process::spawn(&mut self.command(args)).wait()
    }

    /// Starts the stack and waits for `ready`.
    #[track_caller]
    pub fn up(&mut self) {
        self.up_with(&mut self.command("up"));
    }

    /// Like [`Stack::up`], for a command with another user or environment.
    #[track_caller]
    pub fn up_with(&mut self, command: &mut Command) {
        assert!(self.up.is_none(), "the stack is already up");
        let mut up = Process::spawn(command);
        assert!(becomes_ready(&mut up), "vblk up ended before it was ready");
        self.up = Some(up);
    }

    /// Runs an `up` that must end without becoming ready. The stack may be up already.
    #[track_caller]
    pub fn up_refused(&self) -> Outcome {
        let mut up = Process::spawn(&mut self.command("up"));
        assert!(!becomes_ready(&mut up), "vblk up should have failed");
        up.wait()
    }

    /// Asserts that a command ends with this status, says these things and changes no file.
    #[track_caller]
    pub fn refuses(&self, args: &str, code: i32, phrases: &[&str]) {
        let outcome =
            self.unchanged_by(|| if args == "up" { self.up_refused() } else { self.run(args) });
        assert_says(&outcome.fails(code), phrases);
    }

    /// Stops the stack with `vblk down`, and asserts that both commands exit 0.
    #[track_caller]
    pub fn down(&mut self) {
        self.run("down").ok();
        self.ended().ok();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.down();
        self.up();
    }

    /// Signals the supervisor and waits for it to end.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Outcome {
        self.supervisor().signal(signal);
        self.ended()
    }

    /// Waits for a supervisor that has been told to stop.
    #[track_caller]
    pub fn ended(&mut self) -> Outcome {
        let outcome = self.up.take().expect("the stack is down").wait();
        // The test runner shows this only if the test fails later on.
        eprint!("{}", outcome.stderr);
        outcome
    }

    /// The running `vblk up`, for its pid and its output.
    #[track_caller]
    pub fn supervisor(&mut self) -> &mut Process {
        self.up.as_mut().expect("the stack is down")
    }

    /// Waits until the log says these things. It lags behind the events, and behind their answers.
    #[track_caller]
    pub fn wait_for_log(&self, phrases: &[&str]) {
        let up = self.up.as_ref().expect("the stack is down");
        for phrase in phrases {
            wait_until(&format!("{phrase:?} in the log"), || up.stderr().contains(phrase));
        }
    }

    /// Calls a method on the control socket. Gives its result, or its error.
    #[track_caller]
    pub fn call(&self, method: &str, params: Value) -> Result<Value, Value> {
        let socket = UnixStream::connect(self.path("run/control.sock")).expect("the stack is down");
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        (&socket).write_all(format!("{request}\n").as_bytes()).unwrap();
        let mut reply: Value =
            BufReader::new(socket).lines().next().unwrap().unwrap().parse().unwrap();
        reply.get_mut("result").map(Value::take).ok_or(reply["error"].take())
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run("status --json").ok()).expect("status is not JSON")
    }

    /// One node's part of the status, or the router's.
    #[track_caller]
    pub fn node(&self, name: &str) -> Value {
        let status = self.status();
        let mut nodes = status["nodes"].as_array().into_iter().flatten();
        let node = match name {
            "router" => status.get("router"),
            _ => nodes.find(|node| node["name"] == name),
        };
        node.unwrap_or_else(|| panic!("no {name} in {status}")).clone()
    }

    #[track_caller]
    pub fn pid(&self, node: &str) -> u32 {
        self.number(node, "pid").try_into().unwrap()
    }

    /// What the kernel says of a node's process, or the router.
    #[track_caller]
    pub fn proc(&self, node: &str) -> Proc {
        Proc(self.pid(node))
    }

    #[track_caller]
    pub fn calls(&self, node: &str) -> u64 {
        self.number(node, "calls")
    }

    #[track_caller]
    pub fn restarts(&self, node: &str) -> u64 {
        self.number(node, "restarts")
    }

    #[track_caller]
    fn number(&self, name: &str, key: &str) -> u64 {
        let node = self.node(name);
        node[key].as_u64().unwrap_or_else(|| panic!("no {key} in {node}"))
    }

    #[track_caller]
    pub fn wait_for_state(&self, node: &str, state: &str) {
        wait_until(&format!("{node} to be {state}"), || self.node(node)["state"] == state);
    }

    /// Kills a node's process, or the router, and waits until it has been replaced.
    #[track_caller]
    pub fn kill(&self, node: &str) {
        self.replace(node, &[Signal::KILL]);
    }

    /// Kills a node's process if it has one at this moment, and waits for nothing.
    pub fn kill_if_running(&self, node: &str) {
        if let Some(process) = self.node(node)["pid"].as_u64().and_then(handle_of) {
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
    }

    /// Stops a node's process, and waits until the watchdog has had it replaced.
    #[track_caller]
    pub fn freeze(&self, node: &str) {
        self.replace(node, &[Signal::STOP]);
    }

    /// Like [`Stack::kill`], but freezes the process for a moment first, so that under load it
    /// dies with requests unanswered.
    #[track_caller]
    pub fn freeze_and_kill(&self, node: &str) {
        self.replace(node, &[Signal::STOP, Signal::KILL]);
    }

    #[track_caller]
    fn replace(&self, node: &str, signals: &[Signal]) {
        let old = self.pid(node);
        let process = handle_of(old.into()).expect(node);
        pidfd_send_signal(&process, signals[0]).expect(node);
        for signal in &signals[1..] {
            thread::sleep(Duration::from_millis(300));
            let _ = pidfd_send_signal(&process, *signal);
        }
        wait_until(&format!("a new process for {node}"), || {
            let node = self.node(node);
            node["pid"].is_u64() && node["pid"] != old && node["state"] != "restarting"
        });
    }

    /// Connects libblkio to a vhost-user socket in the folder.
    #[track_caller]
    pub fn vhost(&self, socket: &str) -> Vhost {
        Vhost::connect(&self.path(socket)).expect(socket)
    }

    /// Connects to the default export of an NBD socket in the folder.
    #[track_caller]
    pub fn nbd(&self, socket: &str) -> Nbd {
        Nbd::connect(&self.path(socket), "").expect(socket)
    }
}

/// A pidfd, because the supervisor may reap the process and its id be used again.
fn handle_of(pid: u64) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
}

fn merge(config: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (config.get_mut(&key), change) {
            (Some(toml::Value::Table(table)), toml::Value::Table(change)) => merge(table, change),
            (_, change) => drop(config.insert(key, change)),
        }
    }
}

#[track_caller]
fn becomes_ready(up: &mut Process) -> bool {
    up.prints("vblk up to be ready", |out| out.lines().any(|line| line == "ready"))
}

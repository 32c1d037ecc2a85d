//! A child process whose output is kept, and that does not outlive its test.
//!
//! Output goes to unnamed files: unlike pipes they need no reader thread, and a grandchild that
//! holds one open cannot stall us.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{wait_for, wait_until};

/// A running child. Dropping it kills it, and shows its output if the test is failing.
pub struct Process {
    name: String,
    child: Child,
    stdout: File,
    stderr: File,
}

/// How a process ended.
#[derive(Debug)]
#[must_use = "check how it ended"]
pub struct Outcome {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let name = words.join(" ");
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let child = command
            .stdin(Stdio::piped())
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start `{name}`: {error}"));
        Self { name, child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until `seen` accepts the standard output. False if the process ends without that.
    #[track_caller]
    pub fn prints(&mut self, what: &str, seen: impl Fn(&str) -> bool) -> bool {
        wait_for(what, || {
            // In this order, or its last words could be missed.
            let running = self.is_running();
            let found = seen(&self.stdout());
            (found || !running).then_some(found)
        })
    }

    /// Waits for the line of its standard output with this index, unless it ends first.
    #[track_caller]
    pub fn line(&mut self, index: usize) -> Option<String> {
        let printed = self.prints("another line", |all| all.matches('\n').count() > index);
        printed.then(|| self.stdout().split('\n').nth(index).unwrap().into())
    }

    /// Types a line on its standard input.
    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        // Until we reap the child, its id cannot go to another process.
        assert!(self.is_running(), "`{}` has already ended", self.name);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its standard input and waits for it to end.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        self.child.stdin = None;
        wait_until(&format!("`{}` to end", self.name), || !self.is_running());
        Outcome {
            command: self.name.clone(),
            code: self.child.wait().unwrap().code(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}{}", self.name, self.stdout(), self.stderr());
        }
    }
}

impl Outcome {
    /// Asserts success, and gives the standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        self.expect_code(0);
        self.stdout
    }

    /// Asserts this exit status, and gives the standard error.
    #[track_caller]
    pub fn fails(self, code: i32) -> String {
        self.expect_code(code);
        self.stderr
    }

    #[track_caller]
    fn expect_code(&self, want: i32) {
        let Self { command, code, stdout, stderr } = self;
        assert!(
            *code == Some(want),
            "`{command}` ended with {code:?}, not {want}\n{stdout}{stderr}"
        );
    }
}

/// Reads without moving the file position, which the child shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len().try_into().unwrap()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    // A serial console ends its lines with CRLF.
    String::from_utf8_lossy(&bytes).replace('\r', "")
}

//! A stack in a folder of its own, for checks that damage it or expect it not to start.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::system::{run, wait_for};

/// The one disk that each of these stacks has.
pub const WEB: &str = "/scheme/vdisk/web";

pub struct Lab {
    folder: String,
    supervisor: Option<Child>,
}

pub fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

impl Lab {
    /// Redox runs one stack at a time, so the caller has stopped init's.
    pub fn new(name: &str, config: &str) -> Self {
        let lab = Self { folder: format!("/test/{name}"), supervisor: None };
        fs::create_dir(&lab.folder).unwrap();
        fs::write(lab.path("vblk.toml"), config).unwrap();
        lab
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    /// The command line of `vblk` with these arguments, for this stack.
    pub fn vblk(&self, args: &str) -> String {
        format!("vblk -c {} {args}", self.path("vblk.toml"))
    }

    pub fn status(&self) -> Value {
        run(&self.vblk("status --json")).parse().unwrap()
    }

    pub fn supervisor_pid(&self) -> u64 {
        self.supervisor.as_ref().unwrap().id().into()
    }

    /// The error is what a `vblk up` that failed has logged.
    fn start(&mut self) -> Result<(), String> {
        let mut command = Command::new("vblk");
        command.args(["-c", &self.path("vblk.toml"), "up"]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.as_mut().unwrap());
        if stdout.lines().any(|line| line.unwrap() == "ready") {
            self.supervisor = Some(child);
            return Ok(());
        }
        let output = child.wait_with_output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{log}");
        Err(log)
    }

    #[track_caller]
    pub fn up(&mut self) {
        self.start().unwrap();
    }

    /// Asserts that the stack does not start, and says all of these things.
    #[track_caller]
    pub fn up_is_refused(&mut self, phrases: &[&str]) {
        let log = self.start().expect_err("the stack should not have started");
        print!("$ vblk up\n{log}");
        assert!(phrases.iter().all(|phrase| log.contains(phrase)), "it did not say {phrases:?}");
    }

    #[track_caller]
    pub fn down(&mut self) {
        run(&self.vblk("down"));
        assert!(self.supervisor.take().unwrap().wait().unwrap().success());
    }

    /// Kills the supervisor, so that the record is left as after a power cut.
    pub fn crash(&mut self) {
        let mut supervisor = self.supervisor.take().unwrap();
        supervisor.kill().unwrap();
        supervisor.wait().unwrap();
        wait_for("its children to end", || {
            let processes = fs::read_to_string("/scheme/sys/context").unwrap();
            (!processes.split_whitespace().any(|word| word == "/usr/bin/vblk")).then_some(())
        });
    }
}

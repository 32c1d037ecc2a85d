//! A pseudo-terminal, with a user who reads it and types.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, tcgetattr};

use crate::wait_for;

/// A command whose input and output are a terminal.
pub struct Terminal {
    child: Child,
    master: File,
    /// Ours too, so that its modes can be seen after the command has ended.
    slave: File,
    pub screen: Vec<u8>,
    seen: usize,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
        let master = File::from(master.unwrap());
        pty::unlockpt(&master).unwrap();
        rustix::fs::fcntl_setfl(&master, OFlags::NONBLOCK).unwrap();
        let (name, flags) = (pty::ptsname(&master, []).unwrap(), OFlags::NOCTTY | OFlags::CLOEXEC);
        let slave =
            File::from(rustix::fs::open(name, OFlags::RDWR | flags, Mode::empty()).unwrap());
        let [input, output, errors] = [(); 3].map(|()| slave.try_clone().unwrap());
        let child = command.stdin(input).stdout(output).stderr(errors).spawn().unwrap();
        Self { child, master, slave, screen: Vec::new(), seen: 0 }
    }

    /// Waits for words that follow those last waited for.
    #[track_caller]
    pub fn expect(&mut self, words: &str) -> &mut Self {
        self.seen += wait_for(words, || {
            let _ = self.master.read_to_end(&mut self.screen);
            (0..=self.screen.len() - self.seen)
                .find(|at| self.screen[self.seen + at..].starts_with(words.as_bytes()))
        }) + words.len();
        self
    }

    #[track_caller]
    pub fn answer(&mut self, question: &str, keys: &str) -> &mut Self {
        self.expect(question).master.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn signal(&mut self, signal: Signal) -> &mut Self {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    #[track_caller]
    pub fn ends_with(&mut self, code: i32) {
        let status = wait_for("the command to end", || {
            let _ = self.master.read_to_end(&mut self.screen);
            self.child.try_wait().unwrap()
        });
        assert_eq!(status.code(), Some(code));
        let modes = tcgetattr(&self.slave).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ISIG), "the terminal is left blind");
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        eprintln!("{}", String::from_utf8_lossy(&self.screen));
    }
}

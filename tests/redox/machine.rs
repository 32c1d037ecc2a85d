//! The machine that Redox's `make qemu` gives without KVM, and its console.

use std::path::Path;
use std::time::Instant;

use vblk_redox_guest::{NBD_SERVER, WHICH_PHASE};
use vblk_testkit::{Process, tool};

/// It has neither AES-NI nor RDRAND.
pub const OLD_CPU: &str = "core2duo";

/// An NVMe drive: its serial number, its other options, and the file of each namespace.
pub struct Drive {
    pub name: &'static str,
    pub options: &'static str,
    pub namespaces: Vec<String>,
}

pub struct Machine {
    qemu: Process,
    started: Instant,
    /// All that the console has shown.
    pub lines: Vec<String>,
}

/// A line without its colours, and without what a carriage return has overwritten.
fn as_shown(line: &str) -> String {
    let last = line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default();
    let mut parts = last.split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let rest =
        parts.map(|it| it.split_once(|end: char| end.is_ascii_alphabetic()).map_or("", |it| it.1));
    [first].into_iter().chain(rest).collect()
}

impl Machine {
    /// `dir` has the drives' files, and `net.img` for the NBD server.
    pub fn start(dir: &Path, cpu: &str, drives: &[Drive]) -> Self {
        // With a display, the boot loader waits for a key.
        let mut qemu = tool(dir, "qemu-system-x86_64 -accel tcg -machine q35 -smp 4 -m 2G -no-reboot")
            .args(&format!("-cpu {cpu} -bios /usr/share/ovmf/OVMF.fd"))
            .args("-vga none -display none -monitor none -serial stdio -device e1000,netdev=net,romfile=,addr=2")
            .arg("-netdev")
            .arg(format!("user,id=net,restrict=on,guestfwd=tcp:{NBD_SERVER}-cmd:nbdkit -s --log=null file net.img"));
        for Drive { name, options, namespaces } in drives {
            qemu = qemu.args(&format!("-device nvme,id={name},serial={name},{options}"));
            for (file, id) in namespaces.iter().zip(1..) {
                qemu = qemu.args(&format!(
                    "-drive file={file},id={name}{id},format=raw,if=none,cache=unsafe \
                     -device nvme-ns,bus={name},drive={name}{id},nsid={id}"
                ));
            }
        }
        Self { qemu: qemu.spawn(), started: Instant::now(), lines: Vec::new() }
    }

    /// Shows the console's next line. Returns `None` if the machine has stopped.
    fn next_line(&mut self) -> Option<&str> {
        let line = self.qemu.line(self.lines.len())?;
        let line = as_shown(&line);
        println!("{:5.1} {line}", self.started.elapsed().as_secs_f32());
        assert!(!line.contains("not able to mount uuid"), "the machine has found no root");
        self.lines.push(line);
        self.lines.last().map(String::as_str)
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        while !self
            .next_line()
            .unwrap_or_else(|| panic!("the console never said {text:?}"))
            .contains(text)
        {}
    }

    /// Waits for a question, and types a line.
    #[track_caller]
    pub fn answer(&mut self, question: &str, line: &str) {
        self.expect(question);
        self.qemu.tell(line);
    }

    pub fn has_said(&self, text: &str) -> bool {
        self.lines.iter().any(|line| line.contains(text))
    }

    /// Has the tests in the machine run a phase, at whose end they cut the power.
    #[track_caller]
    pub fn run_phase(&mut self, phase: &str) {
        self.answer(WHICH_PHASE, phase);
        while self.next_line().is_some() {}
        assert!(self.lines.iter().any(|line| line == "phase passed"), "the phase did not pass");
    }
}

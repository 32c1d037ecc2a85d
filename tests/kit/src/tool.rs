//! Finding and running the outside tools that `scripts/tools` provides. A missing one is a
//! failure, never a skip.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Outcome, Process};

/// Where `scripts/tools` unpacks QEMU and the guest's kernel.
pub fn cache() -> PathBuf {
    let var = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    var("VBLK_TOOLS").unwrap_or_else(|| {
        let home = || var("HOME").expect("HOME is not set").join(".cache");
        var("XDG_CACHE_HOME").unwrap_or_else(home).join("vblk/tools")
    })
}

#[track_caller]
pub fn locate(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    // An ordinary user's PATH lacks the sbin folders.
    let found = [cache().join("bin")]
        .into_iter()
        .chain(env::split_paths(&path))
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(name))
        .find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("{name} is missing: run scripts/tools"))
}

/// A command line in the making.
#[must_use = "run it"]
pub struct Tool(Command);

/// Starts a command line that will run in `dir`. `line` is split at white space.
#[track_caller]
pub fn tool(dir: &Path, line: &str) -> Tool {
    let (name, args) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = Command::new(locate(name));
    command.current_dir(dir).env("LC_ALL", "C");
    Tool(command).args(args)
}

impl Tool {
    /// Adds one argument, as it is.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.0.arg(arg);
        self
    }

    /// Adds arguments, split at white space.
    pub fn args(mut self, line: &str) -> Self {
        self.0.args(line.split_whitespace());
        self
    }

    #[track_caller]
    pub fn spawn(mut self) -> Process {
        Process::spawn(&mut self.0)
    }

    #[track_caller]
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    /// Runs it, asserts success, and gives the standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        self.run().ok()
    }
}

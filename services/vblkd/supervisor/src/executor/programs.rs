//! The executables that processes are started from, and the trial of a new one before an upgrade.

use std::path::Path;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use vblk_config::{Config, Kind};
use vblk_os::process::{self, Executable};
use vblk_supervisor_core::Program;

use super::child::Child;
use super::process::greeting;

/// How long a new executable has to say what it is.
pub const TO_ANSWER: Duration = Duration::from_secs(5);

/// Every executable that is open, so that each file has one handle.
static OPEN: Mutex<Vec<Weak<Executable>>> = Mutex::new(Vec::new());

/// `exec` is where a user's program was found.
fn program_of(executable: Executable, exec: Option<&Path>) -> Program {
    if exec.is_none() && !executable.differs_from(None) {
        return Program::default();
    }
    let mut open = OPEN.lock().expect("nobody panics with it");
    open.retain(|other| other.strong_count() > 0);
    let known = open.iter().filter_map(Weak::upgrade).find(|it| !executable.differs_from(Some(it)));
    let file = known.unwrap_or_else(|| {
        let file = Arc::new(executable);
        open.push(Arc::downgrade(&file));
        file
    });
    Program { file: Some(file), exec: exec.map(Into::into) }
}

/// `None` stands for the file that this process runs from.
pub fn executable(program: &Program) -> Option<&Executable> {
    program.file.as_ref()?.downcast_ref()
}

/// The user's program that is at `exec` now.
pub fn open_users(exec: &Path) -> anyhow::Result<Program> {
    let cannot = || format!("{} cannot be opened", exec.display());
    ensure!(exec.metadata().with_context(cannot)?.is_file(), "{} is not a file", exec.display());
    Ok(program_of(Executable::open(exec).with_context(cannot)?, Some(exec)))
}

/// Starts a user's program, confined. It speaks first.
pub fn spawn_users(program: &Program, node: &str, title: String) -> anyhow::Result<Child> {
    let (executable, exec) =
        executable(program).zip(program.exec.as_ref()).context("it has no program")?;
    Child::spawn_users(executable, node, title)
        .with_context(|| format!("{} cannot be run", exec.display()))
}

/// The `main` of a process that only says whether we can work with its executable.
pub fn probe(role: &str) -> anyhow::Result<()> {
    Ok(process::attach(role)?.send(&vblk_protocol::VERSION, &[])?)
}

/// Finds what is on disk for a node, or the router, and tries it. This waits, so it is not for the
/// main thread.
pub fn find_upgrade(config: &Config, name: &str) -> anyhow::Result<Program> {
    let Some(Kind::Function(function)) = config.find(name).map(|node| &config.nodes[node].kind)
    else {
        return find_our_own();
    };
    let (program, shown) = (open_users(&function.exec)?, function.exec.display());
    let child = spawn_users(&program, name, shown.to_string())?;
    let greeting = greeting::wait(child.link.clone());
    greeting.map_err(|trouble| anyhow!("{shown} {}", trouble.explain(&child.reap())))?;
    Ok(program)
}

fn find_our_own() -> anyhow::Result<Program> {
    let path = process::installed_path().context("the executable's path is not known")?;
    let (shown, (sender, said)) = (path.display(), mpsc::channel());
    let executable =
        Executable::open(&path).with_context(|| format!("{shown} cannot be opened"))?;
    let child = Child::spawn(Some(&executable), "probe", "probe", shown.to_string())
        .with_context(|| format!("{shown} cannot be run"))?;
    let link = child.link.clone();
    std::thread::Builder::new().spawn(move || sender.send(link.receive::<u32>().ok()).ok())?;
    let said = said.recv_timeout(TO_ANSWER).ok().flatten();
    child.reap();
    ensure!(
        said.is_some_and(|(version, _)| version == vblk_protocol::VERSION),
        "{shown} cannot work with the running stack; `vblk down` and `vblk up` replace all of it"
    );
    Ok(program_of(executable, None))
}

//! Starts a user's function: which file it is run from, and what follows its greeting. From then
//! on it has the life of one of ours, in `function.rs`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use vblk_config::{Function, Kind};
use vblk_function::Start;
use vblk_function::control::Hello;
use vblk_os::process::Executable;

use super::child::Child;
use super::greeting::{self, Greeting, Trouble};
use super::upgrade::Program;
use super::{Event, Phase, Supervisor};

#[derive(Default)]
pub struct State {
    /// Where the node's program was found.
    pub exec: Option<PathBuf>,
    /// What a reload has replaced. Going back must not depend on what has that name now.
    replaced: Option<(PathBuf, Program)>,
    /// Kept until the process greets. A reload may come between, with `args` for another program.
    start: Option<Start>,
    changes_data: bool,
}

fn open(exec: &Path) -> anyhow::Result<Executable> {
    let cannot = || format!("{} cannot be opened", exec.display());
    ensure!(exec.metadata().with_context(cannot)?.is_file(), "{} is not a file", exec.display());
    Executable::open(exec).with_context(cannot)
}

/// Runs the file at `exec` as far as its greeting. This waits, so it is not for the main thread.
pub fn try_out(exec: &Path, node: &str) -> anyhow::Result<Executable> {
    let (executable, shown) = (open(exec)?, exec.display());
    let child = Child::spawn_users(&executable, node, shown.to_string())
        .with_context(|| format!("{shown} cannot be run"))?;
    let greeting = greeting::wait(child.link.clone());
    greeting.map_err(|trouble| anyhow!("{shown} {}", trouble.explain(&child.reap())))?;
    Ok(executable)
}

impl Supervisor {
    /// The node's `exec`, if it is a user's function.
    pub(super) fn users_exec(&self, node: usize) -> Option<&Path> {
        let Kind::Function(function) = &self.config.nodes[node].kind else { return None };
        Some(&function.exec)
    }

    pub(super) fn start_users(&mut self, node: usize, function: &Function) -> anyhow::Result<()> {
        let (start, _) = self.describe(node)?;
        self.choose_program(node, &function.exec)?;
        let executable = self.nodes[node].program.executable().context("it has no program")?;
        let process = Child::spawn_users(executable, &start.name, self.title(node))
            .with_context(|| format!("{} cannot be run", function.exec.display()))?;
        let ((serial, link), events) = (self.enrol(node, process), self.events.clone());
        self.nodes[node].user.start = Some(start);
        std::thread::Builder::new().spawn(move || {
            let _ = events.send(Event::Greeted { node, serial, greeting: greeting::wait(link) });
        })?;
        Ok(())
    }

    /// A node that has been open keeps its very file, until `exec` changes or it is restarted.
    fn choose_program(&mut self, node: usize, exec: &Path) -> anyhow::Result<()> {
        let is_going_back = self.reload.as_ref().is_some_and(|reload| reload.is_going_back());
        let state = &mut self.nodes[node];
        if state.exports.is_some() && state.user.exec.as_deref() == Some(exec) {
            return Ok(());
        }
        let program = match state.user.replaced.take_if(|it| is_going_back && it.0 == exec) {
            Some((_, program)) => program,
            None => Program::new(open(exec)?),
        };
        let old = std::mem::replace(&mut state.program, program);
        let old = state.user.exec.replace(exec.into()).map(|path| (path, old));
        state.user.replaced = old.filter(|_| state.exports.is_some());
        Ok(())
    }

    pub(super) fn hear_greeting(&mut self, node: usize, serial: u64, greeting: Greeting) {
        let state = &self.nodes[node];
        if state.function.link(serial).is_none() || state.phase != Phase::Starting {
            return;
        }
        let exec = state.user.exec.clone().unwrap_or_default();
        let trouble = match greeting.map(|hello| self.welcome(node, serial, hello)) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => {
                return self.give_up_process(node, format!("{}: {error:#}", exec.display()));
            }
            Err(trouble) => trouble,
        };
        let Some(death) = self.end_function(node, false) else { return };
        let how = format!("{} {}", exec.display(), trouble.explain(&death));
        let was_killed = trouble == Trouble::Ended && !death.crashed;
        // A program that has served this node is a function, however slow the machine is just now.
        if was_killed || !self.is_on_trial(node) {
            self.start_again(node, &how, Duration::ZERO);
        } else {
            self.give_up_process(node, how);
        }
    }

    /// Whether it is a user's function that has never opened, or that a restart or a reload can
    /// take back.
    pub(super) fn is_on_trial(&self, node: usize) -> bool {
        self.users_exec(node).is_some()
            && (self.nodes[node].exports.is_none()
                || self.nodes[node].program.can_fall_back()
                || self.reload.as_ref().is_some_and(|reload| reload.can_go_back_for(node)))
    }

    fn welcome(&mut self, node: usize, serial: u64, hello: Hello) -> anyhow::Result<()> {
        let state = &mut self.nodes[node];
        // The requests that wait for it have been cut up and reworded for its predecessor.
        ensure!(
            state.exports.is_none() || hello.changes_data == state.user.changes_data,
            "it {} data, unlike the program before; that takes `vblk down` and `vblk up`",
            if hello.changes_data { "changes" } else { "does not change" }
        );
        state.user.changes_data = hello.changes_data;
        let link = state.function.link(serial).cloned();
        let (link, start) = link.zip(state.user.start.take()).context("it has greeted twice")?;
        self.listen(node, serial, link.clone())?;
        self.equip(node, &link, &Start { transforms: hello.changes_data, ..start }, (None, None))
    }
}

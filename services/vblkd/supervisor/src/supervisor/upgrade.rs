//! `vblk restart`: replaces a process with one from the executable that is on disk now.
//!
//! The old process is simply killed, so an upgrade takes the path that every crash takes. If the
//! new one refuses its node or crashes soon, the executable that ran before is used again.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use serde_json::Value;
use vblk_config::{Config, Kind};
use vblk_os::process::{self, Executable};

use super::child::Child;
use super::{Answer, Phase, Supervisor, above, user};
use vblk_protocol::{self as protocol, Clients, Order};

const PROBATION: Duration = Duration::from_secs(10);
/// How long a new executable, or a worker of the old router, has to answer.
pub const TO_ANSWER: Duration = Duration::from_secs(5);

/// What a node's process, or the router, is started from. `None` is what we run from.
#[derive(Default)]
pub struct Program {
    current: Option<Arc<Executable>>,
    /// The one before, and until when it may return.
    fallback: Option<(Option<Arc<Executable>>, Instant)>,
}

impl Program {
    pub fn new(executable: Executable) -> Self {
        Self { current: Some(executable.into()), fallback: None }
    }

    pub fn executable(&self) -> Option<&Executable> {
        self.current.as_deref()
    }

    pub fn can_fall_back(&self) -> bool {
        self.fallback.as_ref().is_some_and(|(_, until)| Instant::now() < *until)
    }

    /// The same executable, for another node.
    pub fn copy(&self) -> Self {
        Self { current: self.current.clone(), fallback: None }
    }

    fn replace(&mut self, new: &Arc<Executable>) {
        // One that is still on probation is nothing to go back to.
        let (now, fallback) = (Instant::now(), self.fallback.take());
        self.fallback = fallback.filter(|(_, until)| now < *until);
        if new.differs_from(self.executable()) {
            let old = self.current.replace(new.clone());
            self.fallback =
                Some((self.fallback.take().map_or(old, |(older, _)| older), now + PROBATION));
        }
    }
}

/// The one restart that is under way.
pub struct Restart {
    /// `None` for the router.
    node: Option<usize>,
    executable: Arc<Executable>,
    answer: Answer,
    pub survey: Option<Survey>,
    errors: Vec<String>,
    /// The nodes that had failed before, and get no new chance.
    lost: Vec<usize>,
}

/// The router's workers are being asked for their clients.
pub struct Survey {
    pub until: Instant,
    pub unanswered: usize,
    pub was_cut_short: bool,
    pub clients: Clients,
}

impl Survey {
    pub fn is_over(&self, now: Instant) -> bool {
        self.unanswered == 0 || now >= self.until
    }
}

/// The `main` of a process that only says whether we can work with its executable.
pub fn probe(role: &str) -> anyhow::Result<()> {
    Ok(process::attach(role)?.send(&protocol::VERSION, &[])?)
}

/// An executable that has shown that we can work with it.
pub struct Candidate {
    executable: Executable,
    /// The `exec` that it was found at, if it is a user's.
    exec: Option<PathBuf>,
}

impl Candidate {
    /// Finds what is on disk for a node, or the router, and tries it. This waits, so it is not for
    /// the main thread.
    pub fn find(config: &Config, name: &str) -> anyhow::Result<Self> {
        Ok(match config.find(name).map(|node| &config.nodes[node].kind) {
            Some(Kind::Function(it)) => {
                Self { executable: user::try_out(&it.exec, name)?, exec: Some(it.exec.clone()) }
            }
            _ => Self { executable: our_executable()?, exec: None },
        })
    }
}

fn our_executable() -> anyhow::Result<Executable> {
    let path = process::installed_path().context("the executable's path is not known")?;
    let (shown, (sender, said)) = (path.display(), mpsc::channel());
    let executable =
        Executable::open(&path).with_context(|| format!("{shown} cannot be opened"))?;
    let child = Child::spawn(Some(&executable), "probe", "probe", shown.to_string())
        .with_context(|| format!("{shown} cannot be run"))?;
    let link = child.link.clone();
    std::thread::Builder::new().spawn(move || sender.send(link.receive::<u32>().ok()).ok())?;
    let said = said.recv_timeout(TO_ANSWER).ok().flatten();
    ensure!(
        said.is_some_and(|(version, _)| version == protocol::VERSION),
        "{shown} cannot work with the running stack; `vblk down` and `vblk up` replace all of it"
    );
    Ok(executable)
}

impl Supervisor {
    pub(super) fn restart(&mut self, node: Option<usize>, new: Candidate, answer: Answer) {
        if let Some(refusal) = self.refusal_to_restart(node, &new) {
            return drop(answer.send(Err(refusal)));
        }
        // Or one that waits for a hung process would keep that from being replaced.
        if let Some(earlier) = self.restart.take() {
            let _ = earlier
                .answer
                .send(Err("another restart was asked for before this one ended".into()));
        }
        let executable = Arc::new(new.executable);
        let survey = match node {
            Some(node) => {
                self.restart_node(node, &executable);
                self.nodes[node].user.exec = new.exec;
                None
            }
            None => Some(self.survey(true)),
        };
        let lost =
            (0..self.nodes.len()).filter(|it| matches!(self.nodes[*it].phase, Phase::Failed(_)));
        self.restart = Some(Restart {
            node,
            executable,
            answer,
            survey,
            errors: Vec::new(),
            lost: lost.collect(),
        });
    }

    fn refusal_to_restart(&self, node: Option<usize>, new: &Candidate) -> Option<String> {
        let is_surveying = self.restart.as_ref().is_some_and(|restart| restart.survey.is_some());
        // A reload may have come between. A user's program must never be started as one of ours.
        let is_changed =
            self.reload.is_some() || node.and_then(|it| self.users_exec(it)) != new.exec.as_deref();
        if self.stopping.is_some() || !self.settled || is_surveying || is_changed {
            return Some("the stack is starting, stopping or being changed; try again".into());
        }
        let (title, state) = (self.title(node?), &self.nodes[node?]);
        match (&self.config.nodes[node?].kind, &state.phase) {
            (Kind::File(_) | Kind::Disk(_), _) => Some(format!("{title} has no process")),
            _ if state.served.connection.is_some() => Some(format!("{title} has no process")),
            // A new process would flush with success, and so hide what was lost.
            (Kind::Nvme(_) | Kind::Remote(_), Phase::Failed(reason)) if state.exports.is_some() => {
                Some(format!("{title} may have lost writes, so it stays failed: {reason}"))
            }
            _ => None,
        }
    }

    /// One that has failed gets another chance, and so does what failed above it.
    fn restart_node(&mut self, node: usize, executable: &Arc<Executable>) {
        log::info!("{}: restarting, as asked", self.title(node));
        self.end_function(node, false);
        self.nodes[node].program.replace(executable);
        self.nodes[node].function.deaths.total += 1;
        for index in above(&self.config, node) {
            let state = &mut self.nodes[index];
            if index == node || matches!(state.phase, Phase::Failed(_)) {
                state.try_again();
            }
        }
    }

    /// Unless it `asks`, the survey is over at once. Otherwise the workers wait for `Unseal`.
    pub(super) fn survey(&mut self, asks: bool) -> Survey {
        let seal = (0..self.nodes.len()).map(|node| (node, None)).collect();
        let unanswered =
            if asks { self.tell_workers(&Order::Survey { question: 0, seal }) } else { 0 };
        Survey {
            until: Instant::now() + TO_ANSWER,
            unanswered,
            was_cut_short: false,
            clients: Clients::default(),
        }
    }

    pub(super) fn open_survey(&mut self) -> Option<&mut Survey> {
        let of_a_restart = self.restart.as_mut().and_then(|it| it.survey.as_mut());
        of_a_restart.or(self.reload.as_mut().and_then(|it| it.survey()))
    }

    /// Takes a worker's answer to `Survey`.
    pub(super) fn hear_clients(&mut self, clients: Clients) {
        if let Some(survey) = self.open_survey() {
            survey.unanswered = survey.unanswered.saturating_sub(1);
            survey.clients.stranded.extend(clients.stranded);
            survey.clients.attached.extend(clients.attached);
        }
    }

    /// Goes back to the executable before, if this trouble may be the new one's fault.
    pub(super) fn fall_back(&mut self, node: Option<usize>, trouble: &str) -> bool {
        let title = node.map_or("the router".into(), |node| self.title(node));
        let program = node.map_or(&mut self.router_program, |node| &mut self.nodes[node].program);
        let fallback = program.fallback.take();
        let concerns = |it: &Restart| it.survey.is_none() && (it.node.is_none() || it.node == node);
        let is_awaited = self.restart.as_ref().is_some_and(concerns);
        let Some((old, _)) = fallback.filter(|(_, until)| is_awaited || Instant::now() < *until)
        else {
            return false;
        };
        program.current = old;
        let error =
            format!("{title} goes back to the executable before, as the new one failed: {trouble}");
        log::error!("{error}");
        self.restart.iter_mut().for_each(|restart| restart.errors.push(error.clone()));
        true
    }

    /// Moves the restart on, and answers it when all that it concerns has started or failed.
    pub(super) fn pursue_restart(&mut self, now: Instant) {
        let Some(mut restart) = self.restart.take() else { return };
        // A router that does not answer serves nobody either.
        match restart.survey.take_if(|survey| survey.is_over(now)) {
            Some(Survey { clients, .. }) if !clients.stranded.is_empty() => {
                let name = |(disk, clients): (Option<usize>, String)| match disk {
                    Some(disk) => format!("{} has {clients}", self.title(disk)),
                    None => clients,
                };
                let clients: Vec<_> = clients.stranded.into_iter().map(name).collect();
                self.tell_workers(&Order::Unseal { question: 0 });
                let error =
                    format!("clients that cannot reconnect are attached: {}", clients.join("; "));
                return drop(restart.answer.send(Err(error)));
            }
            Some(_) => {
                log::info!("the router: restarting, as asked");
                self.end_router();
                self.router_deaths.total += 1;
                self.router_deaths.pardon();
                self.router_due = now;
                self.router_program.replace(&restart.executable);
                for node in 0..self.nodes.len() {
                    if self.users_exec(node).is_none() {
                        self.nodes[node].program.replace(&restart.executable);
                    }
                }
            }
            None => {}
        }
        let concerned =
            restart.node.map_or((0..self.nodes.len()).collect(), |node| above(&self.config, node));
        let is_starting =
            |node: &usize| matches!(self.nodes[*node].phase, Phase::Waiting | Phase::Starting);
        if restart.survey.is_some() || concerned.iter().any(is_starting) {
            self.restart = Some(restart);
            return;
        }
        for node in concerned.into_iter().filter(|node| !restart.lost.contains(node)) {
            if let Phase::Failed(reason) = &self.nodes[node].phase {
                restart.errors.push(format!("{} has failed: {reason}", self.title(node)));
            }
        }
        restart.errors.extend(self.stopping.map(|_| "the stack is stopping".into()));
        let errors = restart.errors.join("\n");
        let _ = restart.answer.send(if errors.is_empty() { Ok(Value::Null) } else { Err(errors) });
    }
}

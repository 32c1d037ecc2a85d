//! The supervisor: opens every file and socket, starts the router and the functions with only
//! their own handles, and starts them again when they die. It touches no I/O.
//!
//! One thread owns all state and waits on one queue of events. After each event `reconcile`
//! moves every node one step towards what is wanted: running, from the bottom up, or stopped,
//! from the top down. Helper threads do all the reading, so no child can stall it.

mod child;
mod deaths;
mod disk;
mod driver;
mod file;
mod function;
mod key;
mod plan;
mod refresh;
mod reload;
mod remote;
mod router;
mod served;
mod status;
mod upgrade;
mod watchdog;
mod workers;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use vblk_config::{Config, Kind};
use vblk_function::control::{Making, Report};
use vblk_function::{Geometry, Health};
use vblk_os::{Words, process, scheme, shm};
use vblk_router::Edge;

pub use key::Passphrase;
pub use reload::Changes;
pub(crate) use reload::{Interlude, Request};
pub use status::{NodeStatus, ProcessStatus, Status};
pub(crate) use upgrade::new_executable;
pub use upgrade::probe;

use crate::console::{LogLimit, say};
use crate::control;
use crate::protocol::{Notice, Order};
use deaths::Deaths;

/// How long one node may take to stop before the stack is ended without it.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// Enough for three configs: the old one, the new one, and the old one again.
const SLOTS: usize = 3 * vblk_config::MAX_NODES;

/// `timeout` and service managers send one signal twice; an impatient user takes longer.
const SECOND_SIGNAL: Duration = Duration::from_secs(1);

/// The scheme that file systems look for disks in, and the one for VMMs. Both have every disk.
const DISK_SCHEME: &str = "disk.vblk";
pub const HYPERVISOR_SCHEME: &str = "vdisk";

/// What a run of the supervisor is for.
#[derive(Clone, Debug)]
pub enum Job {
    /// Serve the disks until told to stop.
    Serve,
    /// Serve the parts of the drive that is the first node, under this scheme.
    ServeDrive { scheme: String },
    /// Make these nodes anew, and stop.
    Format(Vec<usize>),
    /// Declare a mirror's leg to be right, and stop.
    Force { mirror: usize, leg: String },
    /// Open one node, send `server` the means to call it, and wait to be stopped.
    Ask { node: usize, key: Option<Passphrase>, server: Sender<control::Server> },
}

impl Job {
    fn schemes(&self) -> Vec<String> {
        match self {
            Self::Serve if scheme::SUPPORTED => vec![DISK_SCHEME.into(), HYPERVISOR_SCHEME.into()],
            Self::ServeDrive { scheme } => vec![scheme.clone()],
            _ => Vec::new(),
        }
    }
}

pub type Answer = Sender<Result<Value, String>>;

/// What the control socket can ask for.
pub(crate) enum Ask {
    Status,
    Command {
        name: String,
        method: String,
        params: Value,
    },
    Force {
        name: String,
        leg: String,
    },
    /// A node, or the router.
    Restart(String, process::Executable),
    Reload(Request),
    Interlude(Interlude),
    /// The sender is dropped once the client has been told.
    Down(Receiver<()>),
}

/// A process is named by a serial number, so that its last words are not taken for those of
/// its successor. `None` says that it has gone.
pub(crate) enum Event {
    Function { node: usize, serial: u64, report: Option<Report> },
    Router { serial: u64, notice: Option<(Notice, Vec<OwnedFd>)> },
    Served { node: usize, serial: u64, result: Option<std::io::Result<vblk_vdisk::Connection>> },
    ForRouter { serial: u64, order: Order },
    Dialed { node: usize, serial: u64, result: Result<Vec<OwnedFd>, String> },
    Typed { serial: u64, typed: key::Typed },
    Ask(Ask, Answer),
    Signal,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Waiting,
    Starting,
    Up,
    Stopping,
    Stopped,
    Failed(String),
}

#[derive(Default)]
struct Node {
    phase: Phase,
    /// A waiting node is not started before this.
    not_before: Option<Instant>,
    /// Set from its first successful start on.
    exports: Option<Vec<Result<Geometry, String>>>,
    size: Option<u64>,
    health: (Health, String),
    space: Option<vblk_function::control::Space>,
    /// One, unless it is a driver, whose rings go by their position here.
    workers: Vec<usize>,
    health_log: LogLimit,
    file: Option<vblk_os::file::Pinned>,
    program: upgrade::Program,
    function: function::State,
    /// After `function`, so that it outlives the process that drives it.
    driver: driver::State,
    served: served::State,
    remote: remote::State,
    key: key::State,
    listeners: Vec<disk::Listener>,
    given: Option<refresh::Given>,
    /// What it sat on when it last opened. A mirror needs a leg until it has opened without it.
    children: Vec<(String, vblk_config::Edge)>,
    /// For one that has left: how many workers have not said that it is gone.
    remembered_by: Option<usize>,
}

impl Node {
    fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Stopped | Phase::Failed(_))
    }

    fn try_again(&mut self) {
        (self.phase, self.not_before) = (Phase::Waiting, None);
        self.function.deaths.pardon();
    }
}

struct Supervisor {
    /// By *slot*, as are `nodes`. After a reload that is no longer a node's position in the config.
    config: Arc<Config>,
    /// The slots of the config's nodes, children first, and of those that it has lost.
    order: Vec<usize>,
    leaving: Vec<usize>,
    server: control::Server,
    job: Job,
    nodes: Vec<Node>,
    events: SyncSender<Event>,
    router: Option<router::Process>,
    router_program: upgrade::Program,
    router_deaths: Deaths,
    /// When a router may next be started, and when the current one was.
    router_due: Instant,
    counters: (OwnedFd, Words),
    boot: u128,
    serials: u64,
    commands: BTreeMap<u64, (usize, Answer)>,
    restart: Option<upgrade::Restart>,
    reload: Option<reload::Reload>,
    /// When a node last left, whose locks may linger.
    locks_released: Instant,
    clock: watchdog::Clock,
    /// Every node has been started once, or has failed.
    settled: bool,
    /// The deadline for the next step of stopping.
    stopping: Option<Instant>,
    /// What makes this run a failure.
    errors: Vec<String>,
    waiting_for_stop: Vec<(Answer, Receiver<()>)>,
}

/// Runs the stack until its job is done.
pub fn run(config: Config, job: Job) -> anyhow::Result<()> {
    let config = Arc::new(config);
    let has_disk = config.nodes.iter().any(|node| matches!(node.kind, Kind::Disk(_)));
    ensure!(
        has_disk || !matches!(job, Job::Serve),
        "the config has no [disk.NAME], so there is nothing to serve"
    );
    let lock = lock_run_dir(&config)?;
    if let Some(name) = job.schemes().into_iter().find(|name| scheme::is_served(name)) {
        bail!("another stack serves /scheme/{name}, and there can be only one");
    }
    process::raise_handle_limit();
    let (events, inbox) = mpsc::sync_channel(256);
    let to_us = events.clone();
    let mut supervisor = Supervisor::new(config, job, events)?;
    let serves = matches!(supervisor.job, Job::Serve);
    let socket = serves.then(|| control::listen(supervisor.server.clone())).transpose()?;
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    std::thread::spawn(move || signals.forever().try_for_each(|_| to_us.send(Event::Signal).ok()));

    supervisor.run(&inbox);
    if !supervisor.nodes.iter().any(Node::is_active) {
        supervisor.let_go_of_files(&inbox);
    }
    let (errors, waiting) =
        (std::mem::take(&mut supervisor.errors), std::mem::take(&mut supervisor.waiting_for_stop));
    // Whoever is told that the stack is down may start it again at once.
    drop((supervisor, socket, lock, inbox));
    let result = if errors.is_empty() { Ok(Value::Null) } else { Err(errors.join("\n")) };
    for (answer, told) in waiting {
        let _ = answer.send(result.clone());
        let _ = told.recv_timeout(Duration::from_secs(1));
    }
    result.map(drop).map_err(anyhow::Error::msg)
}

/// Runs a stack that has no run directory and takes no signals.
pub(crate) fn run_bare(config: Config, job: Job) -> anyhow::Result<()> {
    let (events, inbox) = mpsc::sync_channel(256);
    let mut supervisor = Supervisor::new(Arc::new(config), job, events)?;
    supervisor.run(&inbox);
    ensure!(supervisor.errors.is_empty(), "{}", supervisor.errors.join("\n"));
    Ok(())
}

/// Lets `talk` call a stack that `run` starts with [`Job::Ask`], and then stops that.
pub fn open_for<T: Send>(
    talk: impl FnOnce(&control::Server) -> anyhow::Result<T> + Send,
    run: impl FnOnce(Sender<control::Server>) -> anyhow::Result<()>,
) -> anyhow::Result<T> {
    let (server, opened) = mpsc::channel::<control::Server>();
    std::thread::scope(|scope| {
        let talker = scope.spawn(move || {
            let server = opened.recv()?;
            let result = talk(&server);
            let _ = server.call("down", &Value::Null);
            result
        });
        run(server)?;
        talker.join().expect("it has not panicked")
    })
}

fn lock_run_dir(config: &Config) -> anyhow::Result<File> {
    let (path, shown) = (&config.run_dir, config.run_dir.display());
    process::privately(|| std::fs::create_dir_all(path))
        .with_context(|| format!("the run directory {shown} cannot be made"))?;
    // A killed supervisor's child holds it too, between its fork and its exec.
    for _ in 0..50 {
        match vblk_os::file::try_lock_folder(path)
            .with_context(|| format!("{shown} cannot be locked"))?
        {
            Some(lock) => return Ok(lock),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    bail!("the stack is in use: another vblk holds {shown} (`vblk down` stops it)")
}

/// `node`, and every node that sits on it, however indirectly.
pub fn above(config: &Config, node: usize) -> Vec<usize> {
    let mut found = vec![node];
    let is_next = |found: &[usize], index: &usize| {
        !found.contains(index)
            && config.nodes[*index].on.iter().any(|edge| found.contains(&edge.node))
    };
    while let Some(next) = (0..config.nodes.len()).find(|index| is_next(&found, index)) {
        found.push(next);
    }
    found
}

impl Supervisor {
    fn new(config: Arc<Config>, job: Job, events: SyncSender<Event>) -> anyhow::Result<Self> {
        let mut needed = match &job {
            Job::Serve | Job::ServeDrive { .. } => (0..config.nodes.len()).collect(),
            Job::Format(nodes) => nodes.clone(),
            Job::Force { mirror: node, .. } | Job::Ask { node, .. } => vec![*node],
        };
        let mut nodes: Vec<_> = config
            .nodes
            .iter()
            .map(|_| Node { phase: Phase::Stopped, ..Node::default() })
            .collect();
        while let Some(index) = needed.pop() {
            if std::mem::take(&mut nodes[index].phase) == Phase::Stopped {
                needed.extend(config.nodes[index].on.iter().map(|edge| edge.node));
            }
        }
        for (node, workers) in nodes.iter_mut().zip(workers::assign(&config, |_| None)) {
            node.workers = workers;
        }
        if let Job::Force { mirror, leg } = &job {
            nodes[*mirror].function.force = Some(leg.clone());
        }
        let counters = shm::create("vblk-counters", SLOTS * size_of::<u64>())?;
        let words = shm::map(&counters)?.into_words();
        Ok(Self {
            server: control::Server::new(config.clone(), events.clone()),
            config,
            job,
            order: (0..nodes.len()).collect(),
            nodes,
            events,
            router: None,
            router_program: Default::default(),
            router_deaths: Deaths::default(),
            router_due: Instant::now(),
            counters: (counters, words),
            boot: process::boot_id().context("the machine's boot id cannot be read")?,
            serials: 0,
            commands: BTreeMap::new(),
            restart: None,
            reload: None,
            locks_released: Instant::now(),
            leaving: Vec::new(),
            clock: Default::default(),
            settled: false,
            stopping: None,
            errors: Vec::new(),
            waiting_for_stop: Vec::new(),
        })
    }

    fn run(&mut self, inbox: &Receiver<Event>) {
        let mut first_signal = None;
        loop {
            let now = Instant::now();
            self.reconcile(now);
            let active = Node::is_active;
            match self.stopping {
                Some(_) if !self.nodes.iter().any(active) => return,
                Some(deadline) if now >= deadline => {
                    let stuck = self.nodes.iter().rposition(active).map(|node| self.title(node));
                    return self
                        .errors
                        .push(format!("{} did not stop in time", stuck.unwrap_or_default()));
                }
                _ => {}
            }
            let survey = self.open_survey().map(|survey| survey.until);
            let timers = self.nodes.iter().filter_map(|node| node.not_before).chain(self.stopping);
            let timers = timers.chain(self.clock.due).chain(survey);
            let event = match timers.chain([self.router_due]).filter(|due| *due > now).min() {
                Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => inbox.recv().ok(),
            };
            match event {
                Some(Event::Function { node, serial, report }) => {
                    self.hear_function(node, serial, report)
                }
                Some(Event::Router { serial, notice }) => self.hear_router(serial, notice),
                Some(Event::Served { node, serial, result }) => {
                    self.hear_server(node, serial, result)
                }
                Some(Event::ForRouter { serial, order }) => self.forward(serial, &order),
                Some(Event::Dialed { node, serial, result }) => self.dialed(node, serial, result),
                Some(Event::Typed { serial, typed }) => self.hear_terminal(serial, typed),
                Some(Event::Ask(ask, answer)) => self.answer(ask, answer),
                Some(Event::Signal)
                    if first_signal.get_or_insert_with(Instant::now).elapsed() > SECOND_SIGNAL =>
                {
                    return self
                        .errors
                        .push("ended by a second signal, perhaps before all was flushed".into());
                }
                Some(Event::Signal) => {
                    if !matches!(self.job, Job::Serve) {
                        self.errors.push("interrupted".into());
                    }
                    self.stop();
                }
                None => {}
            }
        }
    }

    fn reconcile(&mut self, now: Instant) {
        self.pursue_restart(now);
        if self.stopping.is_some() {
            self.stop_nodes();
        }
        self.heal_mirrors();
        let waiting = self.nodes.iter().any(|node| node.phase == Phase::Waiting);
        if waiting && self.router.is_none() && now >= self.router_due {
            self.start_router();
        }
        self.ask_for_keys();
        self.pursue_reload(now);
        self.start_nodes(now);
        while self.pursue_reload(now) {
            self.start_nodes(now);
        }
        if !self.settled
            && self.nodes.iter().all(|node| !matches!(node.phase, Phase::Waiting | Phase::Starting))
        {
            self.settled = true;
            self.on_settled();
        }
        if self.stopping.is_some() {
            self.stop_nodes();
        }
        self.pursue_restart(now);
        self.keep_time(now);
    }

    fn start_nodes(&mut self, now: Instant) {
        let config = self.config.clone();
        for index in [&self.order[..], &self.leaving].concat() {
            let (node, state) = (&config.nodes[index], &self.nodes[index]);
            let decided = |edge: &vblk_config::Edge| {
                matches!(self.nodes[edge.node].phase, Phase::Up | Phase::Failed(_))
            };
            let due = state.not_before.is_none_or(|due| now >= due) && !state.function.attached;
            if state.phase != Phase::Waiting
                || self.router.is_none()
                || !due
                || !node.on.iter().all(decided)
                || self.is_held_back(index)
            {
                continue;
            }
            self.nodes[index].given = Some(self.wanted(index));
            let result = match &node.kind {
                Kind::File(file) => self.start_file(index, file, now),
                Kind::Disk(disk) => self.start_disk(index, disk),
                Kind::Remote(remote) => self.start_remote(index, remote, now),
                Kind::Nvme(nvme) => self.start_driver(index, nvme, now),
                _ => self.start_function(index),
            };
            if let Err(error) = result {
                self.fail(index, format!("{error:#}"));
            }
        }
    }

    fn stop(&mut self) {
        self.stopping.get_or_insert(Instant::now() + STOP_TIMEOUT);
        self.settled = true;
    }

    fn stop_nodes(&mut self) {
        if self.stop_unneeded(&(0..self.nodes.len()).collect::<Vec<_>>()) {
            self.stopping = Some(Instant::now() + STOP_TIMEOUT);
        }
    }

    /// Returns whether any of these has come a step closer to stopping. A node keeps running, and
    /// is even restarted, until nothing above it can need it.
    fn stop_unneeded(&mut self, which: &[usize]) -> bool {
        let (config, mut needed) = (self.config.clone(), vec![false; self.nodes.len()]);
        for (node, state) in config.nodes.iter().zip(&self.nodes).filter(|(_, it)| it.is_active()) {
            node.on
                .iter()
                .chain(state.children.iter().map(|it| &it.1))
                .for_each(|edge| needed[edge.node] = true);
        }
        let mut moved = false;
        for &index in which.iter().filter(|index| !needed[**index]) {
            let next = match (&self.nodes[index].phase, &config.nodes[index].kind) {
                // It has had clients, so it must come back to be flushed.
                (Phase::Waiting, Kind::Disk(_)) if self.nodes[index].exports.is_some() => {
                    Phase::Waiting
                }
                (Phase::Starting | Phase::Up, Kind::Disk(disk)) => self.close_disk(index, disk),
                (Phase::Up, Kind::File(_)) | (Phase::Waiting | Phase::Starting, _) => {
                    Phase::Stopped
                }
                (Phase::Up, _) => self.stop_function(index),
                (phase, _) => phase.clone(),
            };
            moved |= std::mem::replace(&mut self.nodes[index].phase, next.clone()) != next;
        }
        if moved {
            self.stop_unneeded(which);
        }
        moved
    }

    fn on_settled(&mut self) {
        let failed = |node: &usize| matches!(self.nodes[*node].phase, Phase::Failed(_));
        let is_disk = |node: &usize| matches!(self.config.nodes[*node].kind, Kind::Disk(_));
        let error = match &self.job {
            Job::Serve | Job::ServeDrive { .. }
                if !(0..self.nodes.len()).filter(is_disk).all(|disk| failed(&disk)) =>
            {
                process::notify_ready();
                return say("ready");
            }
            Job::Serve | Job::ServeDrive { .. } => Some("no disk could be started"),
            Job::Format(nodes) => nodes.iter().any(failed).then_some("not all was formatted"),
            Job::Force { mirror, .. } => failed(mirror).then_some("the mirror was not forced"),
            Job::Ask { node, .. } if failed(node) => Some("it could not be asked"),
            Job::Ask { server, .. } => return drop(server.send(self.server.clone())),
        };
        self.errors.extend(error.map(str::to_owned));
        self.stop();
    }

    fn answer(&mut self, ask: Ask, answer: Answer) {
        match ask {
            Ask::Status => drop(
                answer.send(serde_json::to_value(self.status()).map_err(|error| error.to_string())),
            ),
            Ask::Command { name, method, params } => match self.find(&name) {
                Some(node) => self.command(node, &method, params, answer),
                None => drop(answer.send(Err(format!("{name} has been removed")))),
            },
            Ask::Force { name, leg } => match self.find(&name) {
                Some(node) => self.force(node, leg, answer),
                None => drop(answer.send(Err(format!("{name} has been removed")))),
            },
            Ask::Restart(name, executable) => match self.find(&name) {
                None if name != "router" => {
                    drop(answer.send(Err(format!("{name} has been removed"))))
                }
                node => self.restart(node, executable, answer),
            },
            Ask::Reload(request) => self.reload(request, None, answer),
            // Nothing is on it.
            Ask::Interlude(Interlude { name, method, params, .. })
                if !matches!(self.job, Job::Serve) =>
            {
                self.answer(Ask::Command { name, method, params }, answer)
            }
            Ask::Interlude(interlude) => {
                let request =
                    Request { config: self.server.config(), force: false, overwrite: Vec::new() };
                self.reload(request, Some(interlude), answer);
            }
            Ask::Down(told) => {
                self.waiting_for_stop.push((answer, told));
                self.stop();
            }
        }
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.order.iter().copied().find(|node| self.config.nodes[*node].name == name)
    }

    /// Prints a result, and passes it on to whoever asked for a reload.
    fn say(&mut self, line: String) {
        say(&line);
        self.reload.iter_mut().for_each(|reload| reload.changes.notes.push(line.clone()));
    }

    fn fail(&mut self, node: usize, reason: String) {
        // One that was serving goes on as it was, and its clients see a pause.
        let is_starting = matches!(self.nodes[node].phase, Phase::Waiting | Phase::Starting);
        if is_starting && self.gives_up_reload(node, &reason) && self.nodes[node].exports.is_some()
        {
            self.end_function(node, false);
            self.nodes[node].phase = Phase::Waiting;
            return;
        }
        log::error!("{}: {reason}", self.title(node));
        self.nodes[node].phase = Phase::Failed(reason);
        self.nodes[node].listeners.clear();
        self.end_function(node, false);
        // Before its requests fail, and their buffers go to others.
        self.nodes[node].driver.cut_off();
        self.tell_router(node, &Order::Fail { node }, &[]);
    }

    /// A step of stopping has ended.
    fn stopped(&mut self, node: usize, result: Result<(), String>) {
        self.nodes[node].phase = Phase::Stopped;
        let Err(error) = result.map_err(|error| format!("{}: {error}", self.title(node))) else {
            return;
        };
        match self.stopping {
            Some(_) => self.errors.push(error),
            None => self.say(error),
        }
    }

    /// `crypt "secret"`.
    fn title(&self, node: usize) -> String {
        let node = &self.config.nodes[node];
        format!("{} \"{}\"", node.kind.name(), node.name)
    }

    fn making(&self, node: usize) -> Making {
        match &self.job {
            _ if self.nodes[node].exports.is_some() => Making::Never,
            Job::Format(nodes) if nodes.contains(&node) => Making::Always,
            Job::Format(_) | Job::Serve => Making::IfBlank,
            Job::ServeDrive { .. } | Job::Ask { .. } | Job::Force { .. } => Making::Never,
        }
    }

    /// What `parent` sees over one of its edges, or why there is nothing.
    fn geometry(&self, parent: usize, edge: vblk_config::Edge) -> Result<Geometry, String> {
        let geometry = match &self.nodes[edge.node] {
            Node { phase: Phase::Failed(reason), .. } => Err(reason.clone()),
            Node { exports, .. } => {
                exports.iter().flatten().nth(edge.export).ok_or("it has not started")?.clone()
            }
        }?;
        Ok(Geometry {
            read_only: geometry.read_only || !self.config.nodes[parent].writes,
            fresh: geometry.fresh && self.nodes[parent].children.iter().all(|it| it.1 != edge),
            ..geometry
        })
    }

    /// What `parent` sees of its only child.
    fn only_geometry(&self, parent: usize) -> anyhow::Result<Geometry> {
        let edge = self.config.nodes[parent].on[0];
        self.geometry(parent, edge).map_err(|why| match self.nodes[edge.node].phase {
            Phase::Failed(_) => {
                anyhow::anyhow!("{}, which it sits on, has failed", self.title(edge.node))
            }
            _ => anyhow::Error::msg(why),
        })
    }

    /// Notes what a node serves. After a restart that must include all that it served before.
    fn opened(
        &mut self,
        node: usize,
        mut exports: Vec<Result<Geometry, String>>,
        size: u64,
    ) -> anyhow::Result<()> {
        for (old, new) in self.nodes[node].exports.iter().flatten().zip(&mut exports) {
            let fits = |old: &Geometry| {
                new.as_ref()
                    .is_ok_and(|new| new.size >= old.size && new.block_size <= old.block_size)
            };
            ensure!(old.as_ref().map_or(true, fits), "what it serves has shrunk or changed shape");
            if let (Ok(old), Ok(new)) = (old, new) {
                (new.fresh, new.block_size) = (old.fresh, old.block_size);
            }
        }
        let children =
            self.config.nodes[node].on.iter().map(|it| (self.config.edge_name(*it), *it));
        let state = &mut self.nodes[node];
        (state.exports, state.children) = (Some(exports), children.collect());
        (state.phase, state.size) = (Phase::Up, Some(size));
        Ok(())
    }
}

fn grant(edge: vblk_config::Edge, geometry: Geometry) -> Edge {
    let Geometry { size, block_size, read_only, .. } = geometry;
    let export = edge.export.try_into().expect("a config has fewer nodes than that");
    Edge { node: edge.node, export, size, block_size, writable: !read_only }
}

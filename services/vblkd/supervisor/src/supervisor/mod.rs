//! The supervisor: opens every file and socket, starts the router and the functions with only
//! their own handles, and starts them again when they die. It touches no I/O.
//!
//! One thread owns all state and waits on one queue of events. After each event `reconcile`
//! moves every node one step towards what is wanted: running, from the bottom up, or stopped,
//! from the top down. Helper threads do all the reading, so no child can stall it.

mod adrift;
mod ask;
mod child;
mod claim;
pub(crate) mod classifier;
mod deaths;
mod disk;
mod driver;
mod endpoint;
mod equip;
mod face;
mod file;
mod function;
mod greeting;
pub(crate) mod key;
mod known;
mod launch;
mod layers;
mod mirror;
mod plan;
mod presence;
mod recorder;
mod refresh;
mod reload;
mod remote;
mod router;
mod served;
mod shape;
mod share;
mod status;
mod stop;
mod upgrade;
mod user;
mod vet;
mod watchdog;
pub(crate) mod workers;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use vblk_config::{Config, Kind};
use vblk_function::control::Report;
use vblk_function::{Geometry, Health};
use vblk_os::{process, scheme, shm};
use vblk_router::Counters;

pub use ask::Answer;
pub(crate) use ask::Ask;
pub use classifier::Objects;
pub use endpoint::{Endpoints, qemu_nbd, qemu_vfio_user, qemu_vhost_user, quoted};
pub use key::Passphrase;
pub use known::Amendment;
pub(crate) use known::names_above;
pub(crate) use launch::run_bare;
pub use launch::{amend, open_for, run};
pub use reload::Changes;
pub(crate) use reload::{Interlude, Request};
pub use status::{Face, NodeStatus, ProcessStatus, Status};
pub(crate) use upgrade::Candidate;
pub use upgrade::probe;

use crate::console::{LogLimit, say};
use crate::control;
use deaths::Deaths;
use shape::grant;
use vblk_protocol::{Notice, Order};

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

/// A process is named by a serial number, so that its last words are not taken for those of
/// its successor. `None` says that it has gone.
pub(crate) enum Event {
    Function {
        node: usize,
        serial: u64,
        report: Option<Report>,
    },
    Greeted {
        node: usize,
        serial: u64,
        greeting: greeting::Greeting,
    },
    Router {
        serial: u64,
        notice: Option<(Notice, Vec<OwnedFd>)>,
    },
    Served {
        node: usize,
        serial: u64,
        result: Option<std::io::Result<vblk_vdisk::Connection>>,
    },
    ForRouter {
        serial: u64,
        order: Order,
    },
    Dialed {
        node: usize,
        serial: u64,
        result: Result<Vec<OwnedFd>, String>,
    },
    Typed {
        serial: u64,
        typed: key::Typed,
    },
    Recorded(Result<(), crate::record::file::Failure>),
    Ask(Ask, Answer),
    /// For the nodes of these names.
    Amend(Amendment, Vec<String>, Answer),
    Signal,
    RouterHung(u64),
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
    progress: Option<vblk_function::control::Progress>,
    /// One, unless it is a driver, whose rings go by their position here.
    workers: Vec<usize>,
    health_log: LogLimit,
    file: Option<vblk_os::file::Pinned>,
    /// For a file or a driver: the router has found it out of space.
    lacks_space: bool,
    file_id: Option<presence::FileId>,
    /// For a file: why its path does not lead to it any more.
    gone: Option<String>,
    /// For a mirror: the legs that are in sync.
    whole_children: Vec<String>,
    /// Why it cannot serve everybody, although it has not noticed.
    trouble: Option<String>,
    /// What its process calls the store that it is opening.
    identity: Option<String>,
    gauges: BTreeMap<String, u64>,
    program: upgrade::Program,
    function: function::State,
    /// After `function`, so that it outlives the process that drives it.
    driver: driver::State,
    served: served::State,
    remote: remote::State,
    key: key::State,
    user: user::State,
    listeners: Vec<endpoint::Listener>,
    claim: claim::State,
    classifier: classifier::State,
    /// For a disk: when its counts began, in seconds since 1970.
    counted_since: Option<u64>,
    /// For a disk: what its clients were last told.
    shape: Option<Geometry>,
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
    /// The config's classifiers.
    objects: Objects,
    /// The latest `counted_since`.
    last_counted: u64,
    server: control::Server,
    recorder: recorder::Recorder,
    /// A look at the files' paths that has not come back in time.
    look: Option<presence::Look>,
    job: Job,
    nodes: Vec<Node>,
    events: SyncSender<Event>,
    router: Option<router::Process>,
    keeper: vblk_keeper::Keeper,
    router_program: upgrade::Program,
    router_deaths: Deaths,
    /// When a router may next be started, and when the current one was.
    router_due: Instant,
    counters: (OwnedFd, Counters),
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

        let memory = shm::create("vblk-counters", Counters::bytes_for(SLOTS))?;
        let counters = Counters::new(shm::map(&memory)?);
        Ok(Self {
            server: control::Server::new(config.clone(), events.clone())?,
            objects: Objects::read(&config),
            last_counted: 0,
            recorder: known::open_record(&config, &job)?,
            look: None,
            config,
            job,
            order: (0..nodes.len()).collect(),
            nodes,
            keeper: {
                let events = events.clone();
                vblk_keeper::Keeper::new(move |serial| {
                    drop(events.send(Event::RouterHung(serial)))
                })?
            },
            events,
            router: None,
            router_program: Default::default(),
            router_deaths: Deaths::default(),
            router_due: Instant::now(),
            counters: (memory, counters),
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
            let timers = timers
                .chain(self.clock.due)
                .chain(survey)
                .chain(self.reload.as_ref().map(|it| it.patient_until));
            let event = match timers.chain([self.router_due]).filter(|due| *due > now).min() {
                Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => inbox.recv().ok(),
            };
            match event {
                Some(Event::Function { node, serial, report }) => {
                    self.hear_function(node, serial, report)
                }
                Some(Event::Greeted { node, serial, greeting }) => {
                    self.hear_greeting(node, serial, greeting)
                }
                Some(Event::Router { serial, notice }) => self.hear_router(serial, notice),
                Some(Event::Served { node, serial, result }) => {
                    self.hear_server(node, serial, result)
                }
                Some(Event::RouterHung(serial)) => self.router_hung(serial),
                Some(Event::ForRouter { serial, order }) => self.forward(serial, &order),
                Some(Event::Dialed { node, serial, result }) => self.dialed(node, serial, result),
                Some(Event::Typed { serial, typed }) => self.hear_terminal(serial, typed),
                Some(Event::Recorded(result)) => self.hear_recorder(result),
                Some(Event::Ask(ask, answer)) => match self.prepare_for(&ask) {
                    Ok(()) => self.answer(ask, answer),
                    Err(error) => drop(answer.send(Err(format!("{error:#}")))),
                },
                Some(Event::Amend(amendment, names, answer)) => {
                    self.amend_record(amendment, &names, answer)
                }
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

    fn prepare_for(&mut self, ask: &Ask) -> anyhow::Result<()> {
        match ask {
            Ask::Status | Ask::Metrics | Ask::Reload(_) => {
                self.recorder.retry();
                self.look_for_files();
            }
            Ask::Interlude(interlude) => self.expect_rollback(interlude)?,
            _ => {}
        }
        Ok(())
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
        self.keep_record();
        if !self.settled
            && !self.recorder.is_behind()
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
                || self.waits_for_record(index)
            {
                continue;
            }
            self.nodes[index].given = Some(self.wanted(index));
            if let Err(error) = self.check_no_header_is_exposed(index) {
                self.fail(index, format!("{error:#}"));
                continue;
            }
            let result = match &node.kind {
                Kind::File(file) => self
                    .check_file_is_the_same(index)
                    .and_then(|()| self.start_file(index, file, now)),
                Kind::Disk(disk) => self.start_disk(index, disk),
                Kind::Remote(remote) => self.start_remote(index, remote, now),
                Kind::Nvme(nvme) => self.start_driver(index, nvme, now),
                Kind::Function(function) => self.start_users(index, function),
                kind if kind.has_copies() => {
                    self.point_out_headers(index);
                    self.start_function(index)
                }
                _ => self.start_function(index),
            };
            if let Err(error) = result {
                self.fail(index, format!("{error:#}"));
            }
        }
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
        self.answer_for_classifier(node, &Err(reason.clone()));
        self.nodes[node].phase = Phase::Failed(reason);
        self.nodes[node].listeners.clear();
        self.end_function(node, false);
        // Before its requests fail, and their buffers go to others.
        self.nodes[node].driver.cut_off();
        self.tell_router(node, &Order::Fail { node }, &[]);
    }

    /// `crypt "secret"`.
    fn title(&self, node: usize) -> String {
        let node = &self.config.nodes[node];
        format!("{} \"{}\"", node.kind.name(), node.name)
    }
}

//! The supervisor's decisions, without I/O: [`Supervisor::step`] takes an event and the time, and
//! returns effects. It makes no system call, reads no clock and starts no thread, so the executor
//! and the simulator run the same code.
//!
//! Calls go only downwards in this list:
//!
//! | Module | Job |
//! |---|---|
//! | this one | Hands each event to whom it concerns, and moves everything on until nothing can |
//! | `change`, `restart`, `shutdown`, `router`, `moves` | Whatever takes several nodes and several steps |
//! | `nodes` | Brings nodes into being, drives them, and takes them away |
//! | `role` | The state machine of one file, process or disk |
//! | `stack` | What all of those work on: the `graph`, the `facts` about each node and the `record` |

#![forbid(unsafe_code)]

mod agenda;
mod change;
mod effect;
mod event;
mod facts;
mod graph;
mod moves;
mod nodes;
mod record;
mod restart;
mod role;
mod router;
mod shutdown;
mod stack;
mod status;
mod survey;
mod watchdog;

use std::path::PathBuf;
use std::time::Duration;

use vblk_config::Kind;
use vblk_function::control::Force;
use vblk_protocol::Notice;

pub use change::{Change, Changes, Edits, ExclusiveCommand, Link};
pub use effect::{
    Checks, Effect, ExpectedFile, FileOpening, KeySource, Launch, Launched, Outcome, RemoteTerms,
};
pub use event::{
    Death, Event, Generation, NoPassphrase, NodeEvent, Obstacle, OpenFile, ProcessEvent,
    RecordFailure, Request, RouterEvent, Sight, Ticket, Trouble,
};
pub use facts::LogLimit;
pub use graph::{ClassifierObject, Edge, Graph, NodeId, Spec};
pub use record::{Amendment, Difference, Mark, Record};
pub use role::Program;
pub use stack::{Host, Now, Purpose, printable};
pub use status::{Endpoints, Face, NodeStatus, ProcessStatus, Status};

use change::{Progress, Underway};
use facts::Phase;
use nodes::Nodes;
use record::{Recorder, Waiter};
use restart::Restart;
use role::Role;
use router::Router;
use shutdown::Shutdown;
use stack::{Asker, Note, Stack};

/// Enough for three configs: the old one, the new one, and the old one again.
pub const MAX_IDS: usize = 3 * vblk_config::MAX_NODES;

/// `timeout` and service managers send one signal twice; an impatient user takes longer.
const SECOND_SIGNAL: Duration = Duration::from_secs(1);

/// What a run begins with.
pub struct Setup {
    pub purpose: Purpose,
    pub host: Host,
    /// The config's file, and all of its nodes.
    pub path: PathBuf,
    pub nodes: Edits,
    pub record: Record,
    /// The records of other configs in the same folder, if this one has none. It may have been
    /// renamed.
    pub neighbours: Vec<Record>,
}

pub struct Supervisor {
    nodes: Nodes,
    router: Router,
    /// In the order of their requests.
    changes: Vec<Underway>,
    restarts: Vec<Restart>,
    shutdown: Option<Shutdown>,
    /// Every node has been started once, or has failed.
    is_settled: bool,
    first_signal: Option<Duration>,
}

impl Supervisor {
    /// Nothing happens until the first step.
    pub fn new(setup: Setup) -> anyhow::Result<Self> {
        let Setup { purpose, host, path, nodes: edits, record, neighbours } = setup;
        let mut nodes = Nodes::new(Stack::new(Graph::empty(path), host, purpose.clone()));
        *nodes.stack.recorder.edit() = record;
        let needed = match &purpose {
            Purpose::Serve | Purpose::ServeDrive => None,
            Purpose::Format(nodes) => Some(&nodes[..]),
            Purpose::Force { mirror: node, .. } | Purpose::Ask { node, .. } => {
                Some(std::slice::from_ref(node))
            }
        };
        change::begin(&mut nodes, &edits, needed, neighbours)?;
        let Stack { graph, recorder, .. } = &mut nodes.stack;
        let names = recorder.record().names();
        recorder.edit().follow(graph, &names);
        match purpose {
            // Before anything is destroyed, so that a format that is cut short can go on.
            Purpose::Format(formatted) => {
                for node in graph.above(formatted) {
                    recorder.edit().amend(Amendment::Forget, &graph.spec(node).name);
                }
            }
            Purpose::Force { mirror, leg } => {
                let force = Force { leg, is_preview: !graph.spec(mirror).writes };
                nodes.with_process(mirror, |mirror, stack| mirror.force(stack, None, force));
            }
            _ => {}
        }
        Ok(Self {
            nodes,
            router: Router::default(),
            changes: Vec::new(),
            restarts: Vec::new(),
            shutdown: None,
            is_settled: false,
            first_signal: None,
        })
    }

    pub fn graph(&self) -> &Graph {
        &self.nodes.stack.graph
    }

    /// How many workers each router has.
    pub fn workers(&self) -> usize {
        self.nodes.stack.host.workers
    }

    /// The workers that serve a node.
    pub fn workers_of(&self, node: NodeId) -> &[usize] {
        &self.nodes.stack.facts[node].workers
    }

    pub fn record(&self) -> &Record {
        self.nodes.stack.recorder.record()
    }

    /// Precedes the first step. `recorded` is the result of writing [`Self::record`], unless that is
    /// to be kept in memory only.
    pub fn set_recorded(&mut self, recorded: Option<Result<(), RecordFailure>>) {
        self.nodes.stack.recorder = Recorder::new(self.record().clone(), recorded);
    }

    pub fn step(&mut self, event: Event, now: Now) -> Vec<Effect> {
        self.nodes.stack.now = now;
        self.hear(event);
        while self.advance() {}
        self.nodes.watchdog.keep_time(&mut self.nodes.stack);
        std::mem::take(&mut self.nodes.stack.effects)
    }

    /// When [`Event::Timer`] is due.
    pub fn deadline(&self) -> Option<Duration> {
        let own = [
            self.nodes.stack.agenda.deadline(),
            self.nodes.stack.recorder.put_off_until,
            self.nodes.watchdog.due,
            self.router.deadline(),
            self.shutdown.as_ref().map(|shutdown| shutdown.deadline),
        ];
        let changes = self.changes.iter().map(|change| change.deadline);
        let restarts = self.restarts.iter().map(|restart| restart.deadline);
        own.into_iter().flatten().chain(changes).chain(restarts).min()
    }

    /// The status of every node, or of one and all that it sits on, children first.
    pub fn status(&self, of: Option<NodeId>) -> Vec<(NodeId, NodeStatus)> {
        match of {
            None => status::of(&self.nodes, self.graph().wanted()),
            Some(node) => status::of(&self.nodes, &self.graph().children_first(node)),
        }
    }

    pub fn router_status(&self) -> ProcessStatus {
        ProcessStatus { pid: self.router.pid(), restarts: self.router.deaths.total }
    }

    /// When a disk's counts began, in seconds since 1970.
    pub fn counted_since(&self, node: NodeId) -> Option<u64> {
        if let Role::Disk(disk) = self.nodes.role(node)? { disk.counted_since } else { None }
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.graph().exists(node) && self.nodes.stack.facts[node].phase == Phase::Up
    }

    /// Whether a node has neither failed nor stopped.
    pub fn is_active(&self, node: NodeId) -> bool {
        self.nodes.active.contains(&node)
    }

    pub fn is_stopping(&self) -> bool {
        self.shutdown.is_some()
    }

    /// Whether a node would answer a command that reads its children, and not only wait.
    pub fn is_responsive(&self, node: NodeId) -> bool {
        self.is_up(node)
            && !self.is_stopping()
            && self.nodes.stack.absent_server_below(node).is_none()
    }

    /// The title of a remote that the node of this name has to wait for.
    pub fn absent_server_below(&self, name: &str) -> Option<String> {
        let stack = &self.nodes.stack;
        Some(stack.title(stack.absent_server_below(stack.graph.find(name)?)?))
    }

    fn hear(&mut self, event: Event) {
        let nodes = &mut self.nodes;
        match event {
            Event::Timer => {}
            Event::Signal => self.hear_signal(),
            Event::Down => self.stop(),
            Event::Request(ticket, request) => {
                if let Err(refusal) = self.take_request(ticket, request) {
                    self.nodes.stack.effects.push(Effect::Answer(ticket, Err(refusal)));
                }
            }
            Event::Router(generation, event) => {
                match self.router.hear(nodes, generation, event) {
                    Some(Notice::Clients { question, clients }) => {
                        self.changes.iter_mut().for_each(|it| it.hear_clients(question, &clients));
                        self.restarts.iter_mut().for_each(|it| it.hear_clients(question, &clients));
                    }
                    Some(notice) => nodes.hear_router(notice),
                    None => {}
                }
                if !nodes.stack.has_router {
                    self.changes.iter_mut().for_each(Underway::router_has_ended);
                }
            }
            Event::Process(node, generation, event) => {
                nodes.with_process(node, |it, stack| it.hear_process(stack, generation, event));
            }
            Event::Node(node, event) => nodes.hear(node, event),
            Event::Checked(ticket, result) => {
                if let Some(change) = self.changes.iter_mut().find(|it| it.ticket == ticket) {
                    change.checked(nodes, result);
                }
            }
            Event::Recorded(result) => {
                let waiters = nodes.stack.recorder.finish(result);
                self.tell_waiters(waiters);
            }
            Event::RetryRecord => nodes.stack.recorder.retry(),
        }
    }

    fn hear_signal(&mut self) {
        let stack = &mut self.nodes.stack;
        let now = stack.now.elapsed;
        let is_second = now > *self.first_signal.get_or_insert(now) + SECOND_SIGNAL;
        if is_second {
            stack
                .outcome
                .errors
                .push("ended by a second signal, perhaps before all was flushed".into());
        } else if stack.purpose != Purpose::Serve {
            stack.outcome.errors.push("interrupted".into());
        }
        self.stop();
        if let Some(shutdown) = self.shutdown.as_mut().filter(|_| is_second) {
            shutdown.exit(&mut self.nodes);
        }
    }

    fn take_request(&mut self, ticket: Ticket, request: Request) -> Result<(), String> {
        let nodes = &mut self.nodes;
        let find = |nodes: &Nodes, name: &str| {
            let node = nodes.stack.graph.find(name).ok_or(format!("{name} has been removed"))?;
            nodes.process(node).map(|_| node).ok_or(format!("{name} has no process"))
        };
        let asker = Asker::Client(ticket);
        match request {
            // Nothing is on the node of such a run.
            Request::Change(Change { command: Some(it), .. })
                if nodes.stack.purpose != Purpose::Serve =>
            {
                let ExclusiveCommand { name, method, params, export } = it;
                let graph = &nodes.stack.graph;
                let edge = graph.find(&name).and_then(|node| graph.find_export(node, &export));
                for node in graph.above(edge.iter().flat_map(|it| graph.users(*it)).copied()) {
                    change::expect_rollback(nodes.stack.recorder.edit(), graph.spec(node));
                }
                return self.take_request(ticket, Request::Command { name, method, params });
            }
            Request::Change(change) => {
                self.changes.push(Underway::new(ticket, change, nodes.stack.now.elapsed))
            }
            Request::Command { name, method, params } => {
                nodes.with_process(find(nodes, &name)?, |it, stack| {
                    it.command(stack, asker, method, params)
                });
            }
            Request::Force { name, leg, is_preview } => {
                let (node, force) = (find(nodes, &name)?, Force { leg, is_preview });
                if nodes.with_process(node, |it, stack| it.force(stack, Some(asker), force))
                    == Some(true)
                {
                    nodes.retry_above(node);
                }
            }
            Request::Restart { name, program } => {
                self.restarts.push(Restart::begin(nodes, ticket, name.as_deref(), program)?)
            }
            Request::Amend(amendment, names) => {
                names.iter().for_each(|name| nodes.stack.recorder.edit().amend(amendment, name));
                nodes.stack.recorder.wait(Waiter::Client(ticket));
            }
        }
        Ok(())
    }

    /// Takes one step of whatever can take one. Returns whether anything could. A change hears of
    /// a node's failure before that node is driven again, so it can undo itself in between.
    fn advance(&mut self) -> bool {
        if let Some(note) = self.nodes.stack.notes.pop_front() {
            self.hear_note(note);
            return true;
        }
        self.router.drive(&mut self.nodes);
        self.pursue_changes() || self.nodes.drive_next() || self.pursue_the_rest()
    }

    fn hear_note(&mut self, note: Note) {
        self.changes.iter_mut().for_each(|change| change.hear(&mut self.nodes, &note));
        match note {
            Note::Returned(node) => self.nodes.retry_above(node),
            Note::TakenOver(remote) => {
                let stack = &mut self.nodes.stack;
                stack.graph.above([remote]).into_iter().for_each(|node| stack.wake(node));
            }
            Note::FellBack(node, error) => {
                self.restarts.iter_mut().for_each(|restart| restart.fell_back(node, &error));
                if node.is_none() {
                    self.nodes.program = self.router.programs.current.clone();
                }
            }
            // Disks that are being served go on: the user has only declined one question.
            Note::Declined(reason) if !self.is_settled => {
                self.nodes.stack.outcome.errors.push(reason);
                self.stop();
            }
            _ => {}
        }
    }

    fn pursue_changes(&mut self) -> bool {
        for position in 0..self.changes.len() {
            let (earlier, rest) = self.changes.split_at_mut(position);
            let Some((change, later)) = rest.split_first_mut() else { break };
            let others = earlier.iter().chain(&*later).map(|other| &other.locks);
            match change.pursue(&mut self.nodes, others) {
                Progress::None => continue,
                Progress::Moved => {}
                Progress::Answered => drop(self.changes.remove(position)),
            }
            return true;
        }
        false
    }

    /// Follows once no node has anything to do.
    fn pursue_the_rest(&mut self) -> bool {
        let is_changing = self.is_settled && !self.changes.is_empty();
        let now = self.nodes.stack.now.elapsed;
        let (record, waiters) = self.nodes.stack.recorder.begin(now, is_changing);
        self.nodes.stack.effects.extend(record.map(Effect::WriteRecord));
        let mut moved = !waiters.is_empty();
        self.tell_waiters(waiters);

        let before = self.restarts.len();
        self.restarts.retain_mut(|restart| !restart.pursue(&mut self.nodes, &mut self.router));
        moved |= self.restarts.len() < before;

        let is_settled = self.nodes.starting.is_empty() && !self.nodes.stack.recorder.is_behind();
        if (is_settled && !self.is_settled)
            || (self.router.is_given_up() && self.shutdown.is_none())
        {
            self.settle();
            moved = true;
        }
        let has_lost_router = self.router.is_given_up();
        moved | self.shutdown.as_mut().is_some_and(|it| it.pursue(&mut self.nodes, has_lost_router))
    }

    fn tell_waiters(&mut self, waiters: Vec<Waiter>) {
        for waiter in waiters {
            match waiter {
                Waiter::Change(ticket) => {
                    for mut change in self.changes.extract_if(.., |it| it.ticket == ticket) {
                        change.conclude(&mut self.nodes);
                    }
                }
                waiter => self.nodes.recorded(waiter),
            }
        }
    }

    /// Every node has started or failed: the run is ready, has done its job, or cannot do it.
    fn settle(&mut self) {
        self.is_settled = true;
        let stack = &mut self.nodes.stack;
        let failed = |node: &NodeId| stack.facts[*node].phase.failure().is_some();
        let of_kind = |picks: fn(&Spec) -> bool| {
            Vec::from_iter(
                stack.graph.wanted().iter().copied().filter(|it| picks(stack.graph.spec(*it))),
            )
        };
        let error = match &stack.purpose {
            _ if self.router.is_given_up() => None,
            Purpose::Serve | Purpose::ServeDrive => {
                let disks = of_kind(|spec| matches!(spec.kind, Kind::Disk(_)));
                let (mut tops, error) = match disks.is_empty() {
                    true => (Vec::new(), "no pool could be started"),
                    false => (disks, "no disk could be started"),
                };
                if tops.is_empty() || stack.host.has_only_fragment_disks {
                    tops.extend(of_kind(Spec::is_pool));
                }
                if !tops.iter().all(failed) {
                    return stack.effects.push(Effect::Ready);
                }
                Some(error)
            }
            Purpose::Format(nodes) => nodes.iter().any(failed).then_some("not all was formatted"),
            Purpose::Force { mirror, .. } => failed(mirror).then_some("the mirror was not forced"),
            Purpose::Ask { node, .. } if failed(node) => Some("it could not be started"),
            Purpose::Ask { .. } => return stack.effects.push(Effect::Ready),
        };
        stack.outcome.errors.extend(error.map(String::from));
        self.stop();
    }

    fn stop(&mut self) {
        self.is_settled = true;
        if self.shutdown.is_none() {
            self.shutdown = Some(Shutdown::begin(&mut self.nodes));
        }
    }
}

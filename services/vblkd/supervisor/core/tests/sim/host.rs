//! Plays the executor, the router and the processes. Each effect is checked against what is running,
//! and answered after a delay.
//!
//! A file or disk with `bad` in its name fails to open, and a mirror refuses a leg with `used`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use vblk_function::control::{Child, DriverOrder, Order as ToProcess, Report, Updated};
use vblk_function::{Geometry, Offer};
use vblk_protocol::{Notice, Order};
use vblk_supervisor_core::{
    Death, Effect, Event, Generation, Launched, NodeEvent, NodeId, Now, Obstacle, OpenFile,
    Outcome, ProcessEvent, Program, RouterEvent, Spec, Supervisor, Ticket,
};

use crate::Tally;
use crate::router::Router;
use crate::schedule::{Channel, Schedule};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Faults {
    None,
    /// Of the files and processes whose names end in 1. The first stack must notice nothing.
    SecondStack,
    Any,
}

enum Work {
    Deliver(Event),
    /// The same, unless the node with this birth has been released.
    ForNode(NodeId, u64, Event),
    WorkerTakes(usize, Order),
    Fence(usize, NodeId),
    ProcessOpens(NodeId),
    ProcessTakes(NodeId, ToProcess),
    Exit(NodeId, Generation),
}

struct Process {
    generation: Generation,
    children: Vec<Child>,
    exports: Vec<String>,
    volumes: BTreeMap<String, u64>,
    is_ready: bool,
    is_killed: bool,
    is_hung: bool,
}

struct Node {
    spec: Arc<Spec>,
    birth: u64,
    process: Option<Process>,
    /// For a disk: no change can take it back any more.
    is_committed: bool,
    /// For a disk that has had a client: the worker that the keeper gives its clients to.
    worker: Option<usize>,
    /// Its process has been killed or has hung, at some time.
    was_struck: bool,
    launches: u32,
}

pub struct Host {
    pub core: Supervisor,
    rng: Rng,
    narrates: bool,
    pub now: Duration,
    pub faults: Faults,
    pub tally: Tally,
    schedule: Schedule<Work>,
    last_number: u64,
    nodes: BTreeMap<NodeId, Node>,
    /// The lengths of files and the sizes of volumes, by name. They outlive their nodes.
    pub sizes: BTreeMap<String, u64>,
    /// With each of its workers.
    router: Option<(Generation, Vec<Router>)>,
    has_lost_a_router: bool,
    /// The disks that have a client.
    clients: BTreeSet<NodeId>,
    pub answers: Vec<(Ticket, Result<Value, String>)>,
    pub is_ready: bool,
    outcome: Option<Outcome>,
}

fn geometry(size: u64) -> Geometry {
    Geometry {
        size,
        block_size: 512,
        granularity: 4096,
        read_only: false,
        unmaps: true,
        fresh: false,
    }
}

impl Host {
    pub fn new(mut core: Supervisor, rng: Rng, narrates: bool) -> Self {
        core.set_recorded(Some(Ok(())));
        Self {
            core,
            rng,
            narrates,
            now: Duration::ZERO,
            faults: Faults::None,
            tally: Tally::new(),
            schedule: Schedule::new(),
            last_number: 0,
            nodes: BTreeMap::new(),
            sizes: BTreeMap::new(),
            router: None,
            has_lost_a_router: false,
            clients: BTreeSet::new(),
            answers: Vec::new(),
            is_ready: false,
            outcome: None,
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Whether a fault that is this rare happens now, to anything.
    fn happens(&mut self, what: &'static str, one_in: u32) -> bool {
        let happens = self.faults == Faults::Any && self.rng.u32(..one_in) == 0;
        happens.then(|| self.count(what)).is_some()
    }

    fn later(&mut self, channel: Channel, work: Work) {
        let most = if self.happens("late answers", 300) { 12_000_000 } else { 3_000 };
        self.schedule.add(channel, self.now + Duration::from_micros(self.rng.u64(..most)), work);
    }

    fn deliver(&mut self, event: Event) {
        self.last_number += 1;
        self.later(Channel::Own(self.last_number), Work::Deliver(event));
    }

    fn answer(&mut self, node: NodeId, event: NodeEvent) {
        let birth = self.nodes[&node].birth;
        self.later(Channel::Lane(node), Work::ForNode(node, birth, Event::Node(node, event)));
    }

    fn say(&mut self, node: NodeId, generation: Generation, event: ProcessEvent) {
        self.later(
            Channel::Process(generation),
            Work::Deliver(Event::Process(node, generation, event)),
        );
    }

    fn notify(&mut self, worker: usize, notice: Notice) {
        let event = Event::Router(self.router.as_ref().unwrap().0, RouterEvent::Notice(notice));
        self.later(Channel::FromWorker(worker), Work::Deliver(event));
    }

    pub fn step(&mut self, event: Event) {
        if self.narrates {
            println!("{:.4?} {:.300}", self.now, format!("{event:?}"));
        }
        for effect in self.core.step(event, Now { elapsed: self.now, unix: 0 }) {
            if self.narrates {
                println!("    {:.200}", format!("{effect:?}"));
            }
            self.carry_out(effect);
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..1_000_000 {
            let (work, timer) = (self.schedule.next(), self.core.deadline());
            let due = work.map(|(due, _)| due).into_iter().chain(timer).min();
            let Some(due) = due.filter(|due| *due <= end && self.outcome.is_none()) else {
                return self.now = end;
            };
            self.now = self.now.max(due);
            match work.filter(|(at, _)| *at == due) {
                Some((_, channel)) => {
                    let work = self.schedule.take(channel);
                    self.work(work);
                }
                None => self.step(Event::Timer),
            }
        }
        panic!("it never comes to rest");
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Answer(ticket, result) => self.answers.push((ticket, result)),
            Effect::Ready => self.is_ready = true,
            Effect::Exit(outcome) => self.outcome = Some(outcome),
            Effect::LaunchRouter(generation, _) => {
                assert!(self.router.is_none(), "two routers");
                let event = match self.happens("failed forks", 4) {
                    true => RouterEvent::NotLaunched(Obstacle::Shortage("no fork".into())),
                    false => {
                        let workers = (0..self.core.workers()).map(|_| Router::default());
                        self.router = Some((generation, workers.collect()));
                        RouterEvent::Launched { pid: 1 }
                    }
                };
                self.later(Channel::FromWorker(0), Work::Deliver(Event::Router(generation, event)));
            }
            Effect::KillRouter => self.kill_router(),
            Effect::TellWorker(worker, order) if self.router.is_some() => {
                self.later(Channel::ToWorker(worker), Work::WorkerTakes(worker, order))
            }
            Effect::MoveDisk { node, worker } => {
                assert!(self.router.is_none(), "a disk moves under a router");
                self.nodes.get_mut(&node).unwrap().worker = Some(worker);
                self.count("disks that moved");
            }
            Effect::EquipDisk { node, worker } => {
                let known = self.nodes.get_mut(&node).unwrap().worker.replace(worker);
                assert!(known.is_none_or(|it| it == worker), "{node} has left its clients behind");
            }
            Effect::Define(node, spec) => {
                self.last_number += 1;
                let birth = self.last_number;
                let new = Node {
                    spec,
                    birth,
                    process: None,
                    is_committed: false,
                    worker: None,
                    was_struck: false,
                    launches: 0,
                };
                assert!(self.nodes.insert(node, new).is_none(), "the id {node} is taken");
            }
            Effect::Release(node) => {
                let state = self.nodes.remove(&node).unwrap();
                assert!(
                    state.process.is_none_or(|it| it.is_killed),
                    "{node} is released while it runs"
                );
                self.later(
                    Channel::Lane(node),
                    Work::Deliver(Event::Node(node, NodeEvent::Released)),
                );
            }
            Effect::Launch(node, generation, launch) => self.launch(node, generation, launch.what),
            Effect::Kill(node) => self.kill(node),
            Effect::TellProcess(node, DriverOrder::Order(order)) => {
                if let Some(process) = &self.nodes[&node].process {
                    assert!(process.is_ready, "{node} is given work before it has opened");
                    self.later(
                        Channel::Process(process.generation),
                        Work::ProcessTakes(node, order),
                    );
                }
            }
            Effect::OpenFile(node, opening) => {
                let name = self.nodes[&node].spec.name.clone();
                let result = match name.contains("bad") {
                    true => Err(Obstacle::Refused("it is bad".into())),
                    false if self.happens("failed opens", 20) => {
                        Err(Obstacle::Shortage("no handles".into()))
                    }
                    false => Ok(OpenFile {
                        length: *self.sizes.entry(name).or_insert(opening.file.size.unwrap()),
                        alignment: None,
                        unmaps: true,
                        is_fresh: false,
                        is_shared: false,
                        mark: None,
                        made: None,
                    }),
                };
                self.answer(node, NodeEvent::FileOpened(result));
            }
            Effect::GrowFile { node, size, .. } => {
                let length = self.grow(self.nodes[&node].spec.name.clone(), size.unwrap());
                self.answer(node, NodeEvent::FileGrown(Ok((length, None))));
            }
            Effect::SampleFile { node, .. } => self.answer(node, NodeEvent::FileSampled(None)),
            Effect::PrepareDisk { node, spec, .. } => {
                let is_bad = spec.name.contains("bad");
                let result = if is_bad {
                    Err(Obstacle::Refused("it is bad".into()))
                } else {
                    Ok(Vec::new())
                };
                self.answer(node, NodeEvent::DiskPrepared(result));
            }
            Effect::CommitDisk(node) => self.nodes.get_mut(&node).unwrap().is_committed = true,
            Effect::CloseEndpoints(node) => {
                let had_client = self.clients.remove(&node);
                assert!(!had_client || self.core.is_stopping(), "a client of {node} is cut off");
            }
            Effect::Check(ticket, _) => self.deliver(Event::Checked(ticket, Ok(Vec::new()))),
            Effect::WriteRecord(_) => self.deliver(Event::Recorded(Ok(()))),
            _ => {}
        }
    }

    fn grow(&mut self, name: String, size: u64) -> u64 {
        *self.sizes.entry(name).and_modify(|old| *old = size.max(*old)).or_insert(size)
    }

    fn launch(&mut self, node: NodeId, generation: Generation, what: Launched) {
        let Launched::Function { start, remembered, .. } = what else { unreachable!() };
        assert!(self.nodes[&node].process.is_none(), "{node} has two processes");
        let has_io =
            |it: &Router| it.nodes.get(&node).is_some_and(|it| it.is_attached || it.is_fencing);
        assert!(!self.workers().iter().any(has_io), "{node} is not fenced on every worker");
        if self.happens("failed forks", 6) {
            return self.say(
                node,
                generation,
                ProcessEvent::NotLaunched(Obstacle::Shortage("no fork".into())),
            );
        }
        let state = self.nodes.get_mut(&node).unwrap();
        state.launches += 1;
        let is_excused = state.was_struck || self.has_lost_a_router || state.spec.is_mirror();
        assert!(state.launches == 1 || is_excused, "a change has restarted {}", state.spec.name);
        state.process = Some(Process {
            generation,
            children: start.children,
            exports: start.exports,
            volumes: remembered.situation.volumes,
            is_ready: false,
            is_killed: false,
            is_hung: false,
        });
        let (pid, program) = (Some(2), Program::default());
        self.say(
            node,
            generation,
            ProcessEvent::Launched { pid, program, changes_data: false, echoes: true },
        );
        self.later(Channel::Process(generation), Work::ProcessOpens(node));
    }

    fn kill(&mut self, node: NodeId) {
        let process = self.nodes.get_mut(&node).and_then(|it| it.process.as_mut());
        if let Some(process) = process.filter(|it| !it.is_killed) {
            process.is_killed = true;
            let generation = process.generation;
            // What it has said is still read, but it takes nothing more.
            for work in self.schedule.clear(Channel::Process(generation)) {
                if let Work::Deliver(_) = work {
                    self.later(Channel::Exit(generation), work);
                }
            }
            self.later(Channel::Exit(generation), Work::Exit(node, generation));
        }
    }

    fn kill_router(&mut self) {
        if let Some((generation, _)) = self.router.take() {
            self.has_lost_a_router = true;
            for worker in 0..self.core.workers() {
                self.schedule.clear(Channel::ToWorker(worker));
            }
            // All that it has said is read before its death is told.
            for worker in 1..self.core.workers() {
                for work in self.schedule.clear(Channel::FromWorker(worker)) {
                    self.later(Channel::FromWorker(0), work);
                }
            }
            let death = Death { how: "killed".into(), crashed: false };
            let exited = RouterEvent::Exited {
                death,
                busy: Vec::from_iter(self.clients.clone()),
                blamed: None,
            };
            self.later(Channel::FromWorker(0), Work::Deliver(Event::Router(generation, exited)));
        }
    }

    /// None while there is no router.
    fn workers(&self) -> &[Router] {
        self.router.as_ref().map_or(&[], |(_, workers)| workers)
    }

    /// What a disk's worker knows of it.
    fn in_router(&self, disk: NodeId) -> Option<&crate::router::Node> {
        self.workers().iter().find_map(|worker| worker.nodes.get(&disk))
    }

    fn work(&mut self, work: Work) {
        match work {
            Work::Deliver(event) => self.step(event),
            Work::ForNode(node, birth, event) => {
                if self.nodes.get(&node).is_some_and(|it| it.birth == birth) {
                    self.step(event);
                }
            }
            Work::WorkerTakes(worker, order) => self.worker_takes(worker, order),
            Work::Fence(worker, node) => {
                let state = self
                    .router
                    .as_mut()
                    .and_then(|(_, router)| router[worker].nodes.get_mut(&node));
                if state.is_some_and(|state| std::mem::take(&mut state.is_fencing)) {
                    self.notify(worker, Notice::Router(vblk_router::Event::Fenced { node }));
                }
            }
            Work::ProcessOpens(node) => self.process_takes(node, None),
            Work::ProcessTakes(node, order) => self.process_takes(node, Some(order)),
            Work::Exit(node, generation) => {
                self.nodes
                    .entry(node)
                    .and_modify(|it| drop(it.process.take_if(|it| it.generation == generation)));
                let death = Death { how: "killed".into(), crashed: false };
                self.step(Event::Process(node, generation, ProcessEvent::Exited(death)));
            }
        }
    }

    fn worker_takes(&mut self, worker: usize, order: Order) {
        let is_setup =
            matches!(order, Order::AddFile { .. } | Order::Attach { .. } | Order::SetDisk { .. });
        let lacks = is_setup && self.happens("lacks in the router", 40);
        let mut fencing = Vec::new();
        match &order {
            Order::Attach { node, .. } if lacks => {
                self.nodes.get_mut(node).unwrap().was_struck = true
            }
            Order::Detach { node, .. } => fencing.push(*node),
            // The watchdog finds those that hang while they owe an answer.
            Order::Tick { awaited } => {
                let is_hung = |node: &NodeId| {
                    self.nodes
                        .get(node)
                        .and_then(|it| it.process.as_ref())
                        .is_some_and(|it| it.is_hung)
                };
                let router = &mut self.router.as_mut().unwrap().1[worker];
                fencing.extend(
                    awaited
                        .iter()
                        .copied()
                        .filter(is_hung)
                        .filter(|it| router.nodes.get(it).is_some_and(|it| it.is_attached)),
                );
                fencing.iter().for_each(|node| router.detach(*node));
                fencing.iter().for_each(|&node| {
                    self.notify(worker, Notice::Router(vblk_router::Event::Hung { node }))
                });
            }
            _ => {}
        }
        if let Some(notice) =
            self.router.as_mut().unwrap().1[worker].obey(order, &self.clients, lacks)
        {
            self.notify(worker, notice);
        }
        fencing
            .into_iter()
            .for_each(|node| self.later(Channel::ToWorker(worker), Work::Fence(worker, node)));
    }

    /// Without an order, the process opens.
    fn process_takes(&mut self, node: NodeId, order: Option<ToProcess>) {
        let Some(state) = self.nodes.get_mut(&node) else { return };
        let Some(mut process) = state.process.take_if(|it| !it.is_killed && !it.is_hung) else {
            return;
        };
        let spec = state.spec.clone();
        let report = match order {
            None if process
                .children
                .iter()
                .any(|it| it.name.contains("used") || it.geometry.is_err()) =>
            {
                Report::Refused("a child is of no use".into())
            }
            None => {
                process.is_ready = true;
                let exports = self.serve(node, &process);
                Report::Ready(Offer { exports, boundary: 0, size: 1 << 30, made: Vec::new() })
            }
            Some(ToProcess::Update(update)) => {
                self.count("updates");
                process.children = update.children.unwrap_or(process.children);
                process.volumes = update.volumes;
                for (number, name) in update.exports {
                    process.exports.resize(process.exports.len().max(number + 1), String::new());
                    process.exports[number] = name;
                }
                let exports = self.serve(node, &process).into_iter().enumerate().collect();
                Report::Updated(Updated::Done { exports, size: 1 << 30, made: Vec::new() })
            }
            Some(ToProcess::Command { id, .. }) => {
                let volume = format!("{}/t0", spec.name);
                let graph = self.core.graph();
                let is_on_it =
                    |it: &Node| it.spec.on.iter().any(|edge| graph.edge_name(*edge) == volume);
                let is_open = |node: &NodeId| self.shown(*node).is_some();
                assert!(
                    !self.nodes.iter().any(|(node, it)| is_open(node) && is_on_it(it)),
                    "a rollback under a disk"
                );
                Report::Reply { id, result: Ok(Value::Null) }
            }
            Some(_) => Report::Stopped(Ok(())),
        };
        self.say(node, process.generation, ProcessEvent::Report(report));
        self.nodes.get_mut(&node).unwrap().process = Some(process);
    }

    /// A pool serves its volumes, and any other function what its smallest child has.
    fn serve(&mut self, node: NodeId, process: &Process) -> Vec<Result<Geometry, String>> {
        let (spec, birth) = (self.nodes[&node].spec.clone(), self.nodes[&node].birth);
        if !spec.is_pool() {
            let sizes = process.children.iter().flat_map(|child| &child.geometry).map(|it| it.size);
            let size = self.grow(format!("{}#{birth}", spec.name), sizes.min().unwrap());
            return vec![Ok(geometry(size))];
        }
        for (volume, size) in &process.volumes {
            self.grow(format!("{}/{volume}", spec.name), *size);
        }
        let size = |name| self.sizes.get(&format!("{}/{name}", spec.name)).copied();
        process
            .exports
            .iter()
            .map(|name| size(name).map(geometry).ok_or("no such volume".into()))
            .collect()
    }

    /// A client connects to a disk, or leaves it.
    pub fn move_a_client(&mut self) {
        let Some((&disk, state)) = self.rng.choice(&self.nodes) else { return };
        let lets_in = |router: &Router| {
            router.nodes.get(&disk).is_some_and(|it| it.open.is_some())
                && router.seals.iter().all(|it| it.0 != disk)
        };
        if !self.clients.remove(&disk)
            && state.is_committed
            && self.core.is_up(disk)
            && self.workers().iter().any(lets_in)
        {
            self.clients.insert(disk);
        }
    }

    /// Brings on one fault, as far as the run allows any.
    pub fn strike(&mut self) {
        let (&node, state) = self.rng.choice(&mut self.nodes).unwrap();
        if self.faults == Faults::None
            || (self.faults == Faults::SecondStack && !state.spec.name.ends_with('1'))
        {
            return;
        }
        state.was_struck = true;
        let is_file = state.spec.on.is_empty();
        let what = match (self.rng.u8(..8), &mut state.process, &self.router) {
            (0, _, Some(_)) if self.faults == Faults::Any => {
                self.kill_router();
                "router kills"
            }
            (1, _, &Some((generation, _))) if self.faults == Faults::Any => {
                self.schedule.held.insert(Channel::ToWorker(self.rng.usize(..self.core.workers())));
                let hung = Work::Deliver(Event::Router(generation, RouterEvent::Hung));
                self.schedule.add(Channel::FromWorker(0), self.now + Duration::from_secs(4), hung);
                "router hangs"
            }
            (2, Some(process), _) => {
                self.schedule.held.insert(Channel::Exit(process.generation));
                self.kill(node);
                "stuck in the kernel"
            }
            // The first start of a function may take as long as it likes.
            (3, Some(process), _) if process.is_ready => {
                process.is_hung = true;
                "hangs"
            }
            (_, Some(_), _) => {
                self.kill(node);
                "kills"
            }
            (2 | 3, None, _) if is_file => {
                self.schedule.held.insert(Channel::Lane(node));
                "frozen files"
            }
            _ => return,
        };
        if self.narrates {
            println!("{:.4?} FAULT {what} {node}", self.now);
        }
        self.count(what);
    }

    /// Ends every fault that lasts.
    pub fn mend(&mut self) {
        self.schedule.held.clear();
        let hung =
            self.nodes.iter().filter(|(_, it)| it.process.as_ref().is_some_and(|it| it.is_hung));
        Vec::from_iter(hung.map(|(node, _)| *node)).into_iter().for_each(|node| self.kill(node));
    }

    /// The size that the router shows to a disk's clients.
    pub fn shown(&self, disk: NodeId) -> Option<u64> {
        self.in_router(disk)?.open
    }

    /// Nothing is left over or under way, and no timer runs.
    pub fn check_at_rest(&self) {
        let graph = self.core.graph();
        let wanted = BTreeSet::from_iter(graph.wanted().iter().copied());
        assert_eq!(BTreeSet::from_iter(graph.all()), wanted, "the graph");
        assert_eq!(BTreeSet::from_iter(self.nodes.keys().copied()), wanted, "the executor");
        assert_eq!((self.workers().len(), self.core.deadline()), (self.core.workers(), None));
        for (number, worker) in self.workers().iter().enumerate() {
            let own = wanted.iter().filter(|node| self.core.workers_of(**node).contains(&number));
            assert!(worker.nodes.keys().eq(own) && worker.seals.is_empty(), "worker {number}");
            let disks =
                worker.nodes.iter().filter(|(_, it)| it.open.is_some()).map(|(node, _)| *node);
            let needed = graph.below(disks);
            assert!(
                needed.iter().all(|it| worker.nodes.contains_key(it)),
                "worker {number} lacks a node"
            );
        }
        for (node, state) in self.workers().iter().flat_map(|worker| &worker.nodes) {
            assert!(
                !state.has_failed && (state.is_serving || state.open.is_some()),
                "{node}: {state:?}"
            );
            let on: Vec<_> = graph.spec(*node).on.iter().map(|it| (it.node, it.export)).collect();
            assert_eq!(
                Vec::from_iter(state.children.iter().map(|it| (it.node, it.export.into()))),
                on
            );
            if let Some(process) = &self.nodes[node].process {
                let mut served = process.exports.clone();
                served.resize(graph.exports(*node).len(), String::new());
                assert_eq!(served, Vec::from_iter(graph.exports(*node)), "the exports of {node}");
            }
        }
    }

    pub fn check_stopped(&self) {
        assert_eq!(self.outcome.as_ref().expect("it has not stopped").errors, [""; 0]);
        assert!(self.nodes.values().all(|node| node.process.is_none()));
    }
}

//! The real supervisor's core, the router and the functions, all in this thread. This module gives
//! each its turn and tells the core what happens, and `effects` does what the core decides.
//!
//! Nodes go by their position in [`Stack::nodes`], which is not the id that the core and the router
//! have for them.

mod effects;
mod workers;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use vblk_function::control::{Cause, Report};
use vblk_function::{Health, Runner};
use vblk_os::Slice;
use vblk_protocol::Notice;
use vblk_router::{Edge, Router};
use vblk_supervisor_core::{
    Death, Event, Generation, Host, NodeId, Now, ProcessEvent, Purpose, Request, RouterEvent,
    Setup, Supervisor, Ticket,
};

use crate::config::{Kind, Node, name_of};
use crate::device::Devices;
use crate::record::RecordFile;

/// The tickets of the requests that can be under way side by side.
pub const COMMAND: Ticket = 0;
pub const CHECK: Ticket = 1;
pub const SCRUB: Ticket = 2;
pub const RELOAD: Ticket = 3;

/// The core's time between two ticks of the watchdog.
const TICK: Duration = Duration::from_millis(500);
/// The core's longest pause before a restart. Time passes at once to any deadline this near.
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);
/// The core forgets a node's deaths once a process has served for this long.
const GOOD_SERVICE: Duration = Duration::from_secs(1);
/// The core gives up on a node at ten deaths in a row, so a run stops short of that.
const MAX_QUICK_DEATHS: u32 = 8;

/// What the executor has of a file or a function. A change that replaces a node may start the new
/// one before the old one has stopped, so two of these may have the same `index`.
struct Process {
    id: NodeId,
    index: usize,
    generation: Generation,
    runner: Option<Runner>,
    /// The worker at the end of each of its rings.
    workers: Vec<usize>,
    /// It has been stopped, and takes no turn.
    is_frozen: bool,
    /// A change has given it other legs, which it may refuse.
    is_on_trial: bool,
    has_refused: bool,
    quick_deaths: u32,
    health: Health,
    cause: Option<Cause>,
    memory: Memory,
}

/// Used again by each process, to spare the page faults.
#[derive(Clone)]
struct Memory {
    keep: Slice,
    own: Slice,
    upper: Slice,
    /// These two are by the position of a worker among those of the node.
    rings: Vec<Slice>,
    lowers: Vec<Slice>,
    sums: Slice,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    Ready,
    Exited,
}

pub struct Stack {
    pub nodes: Vec<Node>,
    /// That of the first worker.
    pub router: Router<Devices>,
    other_workers: Vec<workers::OtherWorker>,
    /// None from a crash until the router's next turn, so that a run can edit the config between.
    pub supervisor: Option<Supervisor>,
    pub record: RecordFile,
    pub host_name: &'static str,
    pub boot: u128,
    /// The time for the router and the functions. It jumps by seconds, or days, between two steps.
    pub now: Duration,
    /// The supervisor has a clock of its own, or nearly every change would miss its deadline.
    supervisor_now: Duration,
    stage: Stage,
    router_generation: Generation,
    processes: Vec<Process>,
    spare_memory: Vec<Memory>,
    /// What the supervisor has yet to be told. It is empty between two turns.
    events: VecDeque<Event>,

    /// The ticket of the change that is unanswered.
    pub change: Option<Ticket>,
    /// The config has edits that wait for that answer.
    pub needs_reload: bool,
    /// The sizes of volumes that the supervisor was last given, by pool and name.
    pub submitted_volumes: BTreeMap<(String, String), Option<u64>>,
    /// The answers to commands and changes.
    pub replies: Vec<(Ticket, Result<Value, String>)>,
    /// How many processes the watchdog has had killed.
    pub hangs: u64,
    /// How often a mirror has reported a leg as healed.
    pub heals: u64,
    /// A trial has spoiled a block on every leg.
    pub may_lose_data: bool,
    /// A request has been failed as poison.
    poisoned: bool,
    lease_capacity: usize,
}

pub fn memory(len: usize) -> Slice {
    Slice::anonymous(len).unwrap()
}

impl Process {
    fn event(&self, event: ProcessEvent) -> Event {
        Event::Process(self.id, self.generation, event)
    }

    /// Returns the news of its death, if it was running.
    fn end(&mut self, crashed: bool) -> Option<Event> {
        self.runner.take()?;
        Some(self.event(ProcessEvent::Exited(Death { how: "killed".into(), crashed })))
    }
}

impl Stack {
    pub fn new(rng: &mut Rng) -> Self {
        let mut devices = Devices::default();
        (devices.immediate, devices.rng) = (rng.u8(..5) == 0, rng.fork());
        devices.stragglers = [0, 8, 40][rng.usize(..3)];
        Self {
            nodes: Vec::new(),
            router: Router::new(devices),
            other_workers: Vec::new(),
            supervisor: None,
            record: RecordFile::default(),
            host_name: "here",
            boot: 1,
            now: Duration::ZERO,
            supervisor_now: Duration::ZERO,
            stage: Stage::Starting,
            router_generation: 0,
            processes: Vec::new(),
            spare_memory: Vec::new(),
            events: VecDeque::new(),
            change: None,
            needs_reload: false,
            submitted_volumes: BTreeMap::new(),
            replies: Vec::new(),
            hangs: 0,
            heals: 0,
            may_lose_data: false,
            poisoned: false,
            lease_capacity: [0, 1, 4, 1000, 1000, 1000][rng.usize(..6)],
        }
    }

    /// Kills every process, the supervisor too. What the devices hold is untouched.
    pub fn start_over(&mut self) {
        let mut devices = std::mem::take(&mut self.router.files);
        devices.fence();
        for node in &mut self.nodes {
            node.id = None;
            node.offers.forget();
            if self.change.is_some() {
                node.doubt_new_legs();
            }
            if node.kind == Kind::Stripe {
                devices.rng.shuffle(&mut node.on);
            }
        }
        self.router = Router::new(devices);
        self.router.lease_capacity = self.lease_capacity;
        self.make_workers(self.worker_count());
        self.supervisor = None;
        self.stage = Stage::Starting;
        self.record.unwritten = None;
        self.change = None;
        self.needs_reload = false;
        self.spare_memory.extend(self.processes.drain(..).map(|process| process.memory));
        self.events.clear();
        self.replies.clear();
    }

    fn start_supervisor(&mut self) {
        let config = self.config();
        self.nodes.iter_mut().for_each(Node::accept);
        self.submitted_volumes = config.volumes.clone();
        let (boot, seed, name) = (self.boot, self.host_name.into(), self.host_name.into());
        let setup = Setup {
            purpose: Purpose::Serve,
            host: Host { workers: self.worker_count(), boot, seed, name, ..Host::default() },
            path: "vblk.toml".into(),
            nodes: config,
            record: self.record.stored.clone(),
            neighbours: Vec::new(),
        };
        let supervisor = self.supervisor.insert(Supervisor::new(setup).unwrap());
        supervisor.set_recorded(Some(self.record.write(supervisor.record().clone())));
        self.tell_supervisor(Event::Timer);
    }

    pub fn is_up(&self, node: usize) -> bool {
        let known = self.supervisor.as_ref().zip(self.nodes[node].id);
        known.is_some_and(|(supervisor, id)| supervisor.is_up(id))
    }

    /// Whether the supervisor has ended, or has nothing to start, stop or change.
    pub fn is_settled(&self) -> bool {
        let Some(supervisor) = &self.supervisor else { return false };
        let is_decided = |it: &Process| supervisor.is_up(it.id) || !supervisor.is_active(it.id);
        let is_quiet =
            self.stage == Stage::Ready && !supervisor.is_stopping() && !self.is_changing();
        self.stage == Stage::Exited || (is_quiet && self.processes.iter().all(is_decided))
    }

    /// Whether a node has opened its first `count` exports.
    pub fn serves(&self, node: usize, count: usize) -> bool {
        self.is_up(node) && self.nodes[node].offers.geometry[..count].iter().all(Result::is_ok)
    }

    pub fn is_healthy(&self, node: usize) -> bool {
        let is_ok = |it: &Process| Some(it.id) == self.nodes[node].id && it.health == Health::Ok;
        self.is_up(node) && self.processes.iter().any(is_ok)
    }

    /// Whether a mirror says that a leg keeps failing reads.
    pub fn is_blaming_a_leg(&self, node: usize) -> bool {
        self.processes.iter().any(|it| it.index == node && it.cause == Some(Cause::LegFailing))
    }

    /// The memory of a mirror's table of sums.
    pub fn sums_of(&self, node: usize) -> Option<Slice> {
        let len = self.nodes[node].settings["sum_cache"].as_u64()?.try_into().unwrap();
        let process = self.processes.iter().find(|it| Some(it.id) == self.nodes[node].id)?;
        Some(process.memory.sums.slice(0, len))
    }

    pub fn edge(&self, node: usize, export: usize) -> Edge {
        let Node { kind, offers, id, .. } = &self.nodes[node];
        let (size, block_size, writable) = match *kind {
            Kind::File(size) => (size, 512, true),
            _ => {
                let geometry = offers.geometry[export].as_ref().unwrap();
                (geometry.size, geometry.block_size, !geometry.read_only)
            }
        };
        let (node, export) = (id.unwrap(), export.try_into().unwrap());
        Edge { node, export, size, block_size, writable }
    }

    /// Returns false if the node has no process, or has died too often without serving.
    pub fn kill(&mut self, node: usize, crashed: bool) -> bool {
        let Some(id) = self.nodes[node].id else { return false };
        let (was_up, process) = (self.is_up(node), self.process(id));
        if !was_up && process.quick_deaths >= MAX_QUICK_DEATHS {
            return false;
        }
        let Some(death) = process.end(crashed) else { return false };
        if was_up {
            process.quick_deaths = 0;
            self.supervisor_now += GOOD_SERVICE;
        } else {
            process.quick_deaths += 1;
        }
        self.tell_supervisor(death);
        true
    }

    pub fn freeze(&mut self, node: usize) {
        for process in self.processes.iter_mut().filter(|it| it.index == node) {
            process.is_frozen |= process.quick_deaths < MAX_QUICK_DEATHS;
        }
    }

    pub fn has_poison(&mut self) -> bool {
        std::mem::take(&mut self.poisoned)
            || self
                .routers()
                .flat_map(|router| &router.events)
                .any(|it| matches!(it, vblk_router::Event::Poison { .. }))
    }

    pub fn command(&mut self, node: usize, ticket: Ticket, method: &str, params: Value) {
        let request = Request::Command { name: name_of(node), method: method.into(), params };
        self.tell_supervisor(Event::Request(ticket, request));
    }

    /// Lets the time between two of the watchdog's ticks pass for the supervisor.
    pub fn tick(&mut self) {
        for worker in 0..self.worker_count() {
            if self.on_worker(worker, |it| it.needs_tick()) || self.frozen().next().is_some() {
                self.notify(Notice::NeedsTick { worker });
                self.deliver_events();
            }
        }
        self.supervisor_now += TICK;
        self.tell_supervisor(Event::Timer);
        (0..self.worker_count()).for_each(|worker| _ = self.worker_turn(worker));
    }

    fn frozen(&self) -> impl Iterator<Item = NodeId> {
        self.processes.iter().filter(|it| it.is_frozen && it.runner.is_some()).map(|it| it.id)
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.processes.iter().filter_map(|process| process.runner.as_ref()?.deadline()).min()
    }

    pub fn device_turn(&mut self) -> bool {
        let was_busy = self.router.files.is_busy();
        if let Some((worker, token, result)) = self.router.files.finish_one() {
            self.on_worker(worker, |router| router.file_finished(token, result));
        }
        was_busy
    }

    /// The supervisor has its turn with each worker's.
    pub fn worker_turn(&mut self, worker: usize) -> bool {
        let had_orders = self.take_orders(worker);
        let (had_messages, events) = self.on_worker(worker, |router| {
            router.quiet_idle_rings();
            let had_messages = router.poll();
            router.publish(|_| ());
            (had_messages, std::mem::take(&mut router.events))
        });
        let worked = had_orders || had_messages || !events.is_empty();
        for event in events {
            log::info!("{event:?}");
            match event {
                vblk_router::Event::Hung { node } => {
                    let process = self.process(node);
                    assert!(process.is_frozen || process.runner.is_none());
                    process.quick_deaths += 1;
                    self.hangs += 1;
                }
                vblk_router::Event::Poison { .. } => self.poisoned = true,
                vblk_router::Event::Misbehaved { .. } => panic!("{event:?}"),
                _ => {}
            }
            self.notify(Notice::Router(event));
        }
        self.deliver_events();
        self.supervisor_turn() || worked
    }

    fn supervisor_turn(&mut self) -> bool {
        let Some(supervisor) = &self.supervisor else {
            self.start_supervisor();
            return true;
        };
        if self.stage == Stage::Exited {
            return false;
        }
        let is_near = |due: &Duration| *due <= self.supervisor_now + LONGEST_BACKOFF;
        if let Some(due) = supervisor.deadline().filter(is_near) {
            self.supervisor_now = self.supervisor_now.max(due);
            self.tell_supervisor(Event::Timer);
        } else if self.needs_reload && self.change.is_none() {
            self.reload();
        } else if self.record.unwritten.is_none() {
            return false;
        } else if let Some(record) = self.record.unwritten.take_if(|_| fastrand::u8(..8) == 0) {
            let result = self.record.write(record);
            self.tell_supervisor(Event::Recorded(result));
        }
        true
    }

    /// `may_fail` says whether a node has a reason not to open, and `has_a_wound` whether any device has.
    pub fn node_turn(&mut self, index: usize, may_fail: bool, has_a_wound: bool) -> bool {
        let (mut worked, mut reports) = (false, Vec::new());
        for position in 0..self.processes.len() {
            let process = &mut self.processes[position];
            let takes_a_turn = process.index == index && !process.is_frozen;
            let Some(runner) = process.runner.as_mut().filter(|_| takes_a_turn) else { continue };
            worked |= runner.turn(self.now).unwrap();
            let said = runner.take_reports();
            self.publish(position);
            let (node, process) = (&mut self.nodes[index], &mut self.processes[position]);
            let is_latest = node.id == Some(process.id);
            for mut report in said {
                match &mut report {
                    Report::Ready(offer) if is_latest => {
                        node.offers.note_ready(offer);
                        node.legs.alternative = None;
                    }
                    Report::Updated(answer) if is_latest => {
                        node.offers.note_answer(answer, may_fail || has_a_wound)
                    }
                    Report::Cause(cause) => process.cause = *cause,
                    Report::Health(health, _) => process.health = *health,
                    Report::Refused(why) if may_fail || process.is_on_trial => {
                        log::info!("node {index} refuses to start: {why}");
                        process.has_refused = true;
                    }
                    // Only a mirror whose change of legs was cut short gets a second try.
                    Report::Refused(why) => {
                        let legs = node.legs.alternative.take();
                        node.on = legs.unwrap_or_else(|| panic!("{:?} {index}: {why}", node.kind));
                        self.start_over();
                        return true;
                    }
                    Report::NeedsKey | Report::Locked | Report::Preview(_) => panic!("{report:?}"),
                    _ => {}
                }
                reports.push(report.clone());
                self.events.push_back(process.event(ProcessEvent::Report(report)));
            }
        }
        reports.iter().for_each(|report| self.check_for_false_alarm(index, report));
        self.deliver_events();
        worked
    }

    pub fn tell_supervisor(&mut self, event: Event) {
        self.events.push_back(event);
        self.deliver_events();
    }

    fn deliver_events(&mut self) {
        while let Some(event) = self.events.pop_front() {
            if let Some(supervisor) =
                self.supervisor.as_mut().filter(|_| self.stage != Stage::Exited)
            {
                let effects = supervisor.step(event, Now { elapsed: self.supervisor_now, unix: 0 });
                effects.into_iter().for_each(|effect| self.carry_out(effect));
            }
        }
    }

    fn notify(&mut self, notice: Notice) {
        self.events.push_back(Event::Router(self.router_generation, RouterEvent::Notice(notice)));
    }
}

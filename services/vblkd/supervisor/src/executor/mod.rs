//! Carries out the core's effects, and tells it what comes of them. It decides nothing.
//!
//! One thread owns the core and every handle, and never waits for anything but the next call
//! (`handle.rs`). Each link has an outbox, and whatever touches a file system, a device or a child's
//! exit runs on another thread (`threads.rs`). So a fault holds up only the node that has it.

mod checks;
mod child;
mod disk;
mod file;
mod handle;
mod notices;
mod process;
mod programs;
mod queries;
mod questions;
mod router;
mod schemes;
mod threads;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Context as _;
use vblk_config::{Config, Kind};
use vblk_keeper::Keeper;
use vblk_os::shm;
use vblk_protocol::{Boot, Order};
use vblk_router::Counters;
use vblk_schemes::SchemeServer;
use vblk_supervisor_core::{
    Effect, Event, MAX_IDS, NodeEvent, NodeId, Now, Outcome, RecordFailure, Request, Spec,
    Supervisor, Ticket,
};

pub use self::checks::check_no_vm_returns;
pub use self::child::Child;
use self::child::Shared;
pub use self::disk::classifier::Request as ClassifierRequest;
pub use self::disk::classifier::object::{
    check_classifiers, classifier_reader, read as read_classifier,
};
pub use self::disk::endpoint::{qemu_nbd, qemu_vfio_user, qemu_vhost_user, quoted};
use self::disk::{Disk, Surroundings};
use self::file::File;
use self::handle::{Address, Call, obstacle};
pub use self::handle::{Answer, Handle};
pub use self::process::owner::{host_name, place_of};
use self::process::{Keys, Process, owner};
pub use self::programs::{find_upgrade, probe};
use self::questions::{Question, Questions};
use self::router::Router;
use crate::console::say;
use crate::control::Server;
use crate::keys::Passphrase;
use crate::run::Job;
use crate::{keys, record};

/// How long the end of a run waits for children to exit and for files to close.
const TO_CLOSE: Duration = Duration::from_secs(5);
/// How long `ready` waits for `disk` commands that a crash has interrupted to be finished.
const TO_FINISH_COMMANDS: Duration = Duration::from_secs(2);

/// The handles of one node.
enum Node {
    File(File),
    Process(Box<Process>),
    Disk(Box<Disk>),
}

impl Node {
    fn address(&self) -> &Address {
        match self {
            Self::File(file) => &file.address,
            Self::Process(process) => &process.address,
            Self::Disk(disk) => &disk.address,
        }
    }

    fn disk(&self) -> Option<&Disk> {
        if let Self::Disk(disk) = self { Some(disk) } else { None }
    }

    /// Another thread closes all that it has, and then calls `closed`.
    fn close(self, closed: impl FnOnce() + Send + 'static) {
        match self {
            Self::File(file) => file.close(closed),
            Self::Process(process) => process.close(closed),
            Self::Disk(mut disk) => disk.close_endpoints(closed),
        }
    }
}

/// Who has asked for the stack to stop, and what ends once they have been told that it has.
pub type Stopper = (Answer, Receiver<()>);

pub struct Executor {
    core: Supervisor,
    /// For the core's next steps.
    events: VecDeque<Event>,
    handle: Handle,
    calls: Receiver<Call>,
    started: Instant,
    job: Job,
    server: Server,
    surroundings: Arc<Surroundings>,
    counters: (Shared, Counters),
    record_path: Option<PathBuf>,

    schemes: Option<SchemeServer>,
    router: Option<Router>,
    nodes: BTreeMap<NodeId, Node>,
    questions: Questions,
    answers: BTreeMap<Ticket, Answer>,
    /// The last number that was given to a request or to a node.
    last_number: u64,
    stoppers: Vec<Stopper>,
    outcome: Option<Outcome>,
}

impl Executor {
    /// `recorded` is the result of writing the core's record to `record_path`.
    pub fn new(
        core: Supervisor,
        config: Arc<Config>,
        job: Job,
        record_path: Option<PathBuf>,
        recorded: Option<Result<(), RecordFailure>>,
        passphrase: Option<Passphrase>,
    ) -> anyhow::Result<Self> {
        threads::prepare()?;
        let (handle, calls) = Handle::new();
        let workers = core.workers();
        let memory = shm::create("vblk-counters", workers * Counters::bytes_for(MAX_IDS))?;
        let counters = Counters::for_workers(shm::map(&memory)?, workers);
        let for_hangs = handle.clone();
        let surroundings = Surroundings {
            config: config.clone(),
            keeps_classifiers: matches!(job, Job::Serve),
            keeper: Keeper::new(move |router| {
                let handle = for_hangs.clone();
                threads::run(move || handle.call(move |executor| executor.router_hung(router)));
            })?,
            boot: vblk_os::process::boot_id()?,
        };
        let server = Server::new(config, handle.clone(), workers)?;
        let schemes = schemes::start(&job, handle.clone(), server.clone());
        let mut executor = Self {
            core,
            events: VecDeque::new(),
            server,
            handle,
            calls,
            started: Instant::now(),
            job,
            surroundings: surroundings.into(),
            counters: (memory.into(), counters),
            record_path,
            schemes: schemes.context("the schemes cannot be made")?,
            router: None,
            nodes: BTreeMap::new(),
            questions: Questions::new(passphrase),
            answers: BTreeMap::new(),
            last_number: 0,
            stoppers: Vec::new(),
            outcome: None,
        };
        executor.core.set_recorded(recorded);
        Ok(executor)
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn server(&self) -> Server {
        self.server.clone()
    }

    pub fn serves(&self) -> bool {
        matches!(self.job, Job::Serve)
    }

    /// Returns when the core has ended the run, and all that it had is closed.
    pub fn run(mut self) -> (Outcome, Vec<Stopper>) {
        self.events.push_back(Event::Timer);
        loop {
            while let Some(event) = self.events.pop_front().or_else(|| self.questions.pursue()) {
                let unix = UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
                for effect in self.core.step(event, Now { elapsed: self.started.elapsed(), unix }) {
                    self.carry_out(effect);
                }
                if let Some(outcome) = self.outcome.take() {
                    return (outcome, self.close());
                }
            }
            let call = match self.core.deadline().map(|due| due.checked_sub(self.started.elapsed()))
            {
                None => self.calls.recv().ok(),
                Some(Some(left)) => self.calls.recv_timeout(left).ok(),
                // A call is taken too, or a flood of timers could keep all calls waiting.
                Some(None) => {
                    self.events.push_back(Event::Timer);
                    self.calls.try_recv().ok()
                }
            };
            call.into_iter().for_each(|call| call(&mut self));
        }
    }

    fn close(self) -> Vec<Stopper> {
        drop((self.calls, self.questions));
        self.schemes.iter().for_each(SchemeServer::stop);
        let (done, all_done) = mpsc::channel::<()>();
        self.router.into_iter().for_each(|router| router.close(done.clone()));
        for node in self.nodes.into_values() {
            let done = done.clone();
            node.close(|| drop(done));
        }
        drop(done);
        let _ = all_done.recv_timeout(TO_CLOSE);
        self.stoppers
    }

    pub fn request(&mut self, request: Request, answer: Answer) {
        self.last_number += 1;
        self.answers.insert(self.last_number, answer);
        self.events.push_back(Event::Request(self.last_number, request));
    }

    pub fn stop(&mut self, stopper: Stopper) {
        if matches!(self.job, Job::ServeRoot) {
            return drop(stopper.0.send(Err("the root file system is on this stack".into())));
        }
        self.stoppers.push(stopper);
        self.events.push_back(Event::Down);
    }

    fn file(&mut self, node: NodeId) -> Option<&mut File> {
        if let Node::File(file) = self.nodes.get_mut(&node)? { Some(file) } else { None }
    }

    fn process(&mut self, node: NodeId) -> Option<&mut Process> {
        if let Node::Process(process) = self.nodes.get_mut(&node)? { Some(process) } else { None }
    }

    /// With the router, for a disk that has something to tell it.
    fn disk(&mut self, node: NodeId) -> Option<(&mut Disk, Option<&Router>)> {
        let Node::Disk(disk) = self.nodes.get_mut(&node)? else { return None };
        Some((disk, self.router.as_ref()))
    }

    /// An effect for a node that has been released comes to nothing, and gives `None`.
    fn carry_out(&mut self, effect: Effect) -> Option<()> {
        match effect {
            Effect::Answer(ticket, result) => drop(self.answers.remove(&ticket)?.send(result)),
            // A disk that is only being filled has no endpoint that a user should know of.
            Effect::Print(_) if matches!(self.job, Job::Fill { .. }) => {}
            Effect::Print(line) => say(&line),
            Effect::Ready => self.announce_ready(),
            Effect::Exit(outcome) => self.outcome = Some(outcome),

            Effect::LaunchRouter(generation, program) => {
                let of_a_drive = matches!(self.job, Job::ServeDrive { .. });
                let boot = Boot { workers: self.core.workers(), of_a_drive };
                let memory = vec![self.counters.0.clone(), self.server.tracer.memory.clone()];
                router::launch(
                    self.handle(),
                    (self.surroundings.keeper.clone(), self.schemes.clone()),
                    generation,
                    program,
                    boot,
                    memory,
                );
            }
            Effect::KillRouter => self.router.as_mut()?.kill(),
            Effect::TellWorker(worker, mut order) => {
                let handles = self.complete(&mut order)?;
                self.tell_schemes(&order);
                self.router.as_ref()?.tell(worker, order, handles);
            }
            Effect::EquipDisk { node, worker } => {
                let (disk, router) = self.disk(node)?;
                disk.equip(router?, worker);
            }

            Effect::Define(node, spec) => self.define(node, spec),
            Effect::Release(node) => {
                let handle = self.handle();
                self.questions.withdraw(node);
                self.schemes.iter().for_each(|schemes| schemes.remove_disk(node));
                self.nodes
                    .remove(&node)?
                    .close(move || handle.send(Event::Node(node, NodeEvent::Released)));
            }

            Effect::Launch(node, generation, launch) => {
                let given = if let Job::Ask { key, .. } = &self.job { key.clone() } else { None };
                let places = keys::place::places(self.core.graph(), node);
                let (keys, boot) =
                    (Keys { server: self.server(), places, given }, self.surroundings.boot);
                self.process(node)?.launch(generation, launch, keys, boot);
            }
            Effect::Kill(node) => {
                let events = self.process(node)?.kill();
                self.events.extend(events);
            }
            Effect::TellProcess(node, order) => {
                let answer = self.process(node)?.tell(order, Vec::new());
                self.events.extend(answer);
            }
            Effect::UpdateRemote(node, remote, terms) => {
                let answer = self.process(node)?.update_remote(remote, terms);
                self.events.extend(answer);
            }
            Effect::CutOff(node) => match self.nodes.get_mut(&node)? {
                Node::Process(process) => process.cut_off(),
                Node::File(file) => file.let_go(),
                Node::Disk(_) => {}
            },

            Effect::OpenFile(node, opening) => self.file(node)?.open(opening),
            Effect::GrowFile { node, size, least } => self.file(node)?.grow(size, least),
            Effect::SampleFile { node, has_header } => self.file(node)?.sample(has_header),

            Effect::PrepareDisk { node, spec, on, uuid, worker } => {
                self.disk(node)?.0.prepare(spec, on, uuid, worker)
            }
            Effect::MoveDisk { node, worker } => {
                self.surroundings.keeper.forget_router();
                self.disk(node)?.0.move_endpoints(worker);
            }
            Effect::CommitDisk(node) => self.disk(node)?.0.commit(),
            Effect::CloseEndpoints(node) => {
                self.schemes.iter().for_each(|schemes| schemes.remove_disk(node));
                self.disk(node)?.0.close_endpoints(|| ());
            }

            Effect::MakeKeyFile { node, path, made_with } => {
                let address = self.nodes.get(&node)?.address().clone();
                threads::run(move || {
                    let made = keys::make_key_file(&path, made_with.as_deref());
                    address.answer(NodeEvent::KeyFileMade(made.map_err(obstacle)));
                });
            }
            Effect::AskPassphrase { node, is_new, is_again } => {
                let title = self.core.graph().spec(node).title();
                let process = self.process(node)?;
                process.typed = None;
                let address = process.address.clone();
                self.questions.add(Question { address, title, is_new, is_again });
            }
            Effect::ForgetPassphrase(node) => {
                self.questions.withdraw(node);
                self.process(node)?.typed = None;
            }
            Effect::FindOwner { node, place, files } => {
                let address = self.nodes.get(&node)?.address().clone();
                let config = self.surroundings.config.clone();
                threads::run(move || address.answer(owner::find(&config, &place, files)));
            }

            Effect::Check(ticket, checks) => {
                let disks = self.nodes.values().filter_map(Node::disk);
                let disk = |node| self.nodes.get(&node)?.disk();
                checks::check(self.handle(), ticket, checks, disks, disk, self.surroundings.boot);
            }
            Effect::WriteRecord(record) => {
                let (handle, path) = (self.handle(), self.record_path.clone()?);
                threads::run(move || handle.send(Event::Recorded(record::write(&path, record))));
            }
        }
        Some(())
    }

    fn define(&mut self, node: NodeId, spec: Arc<Spec>) {
        self.last_number += 1;
        self.counters.1.clear(node);
        let address = Address { handle: self.handle(), node, birth: self.last_number };
        let handles = match spec.kind {
            Kind::File(_) => Node::File(File::new(address, spec.title())),
            Kind::Disk(_) => Node::Disk(Disk::new(address, spec, self.surroundings.clone()).into()),
            _ => {
                let serves_schemes = matches!(self.job, Job::ServeDrive { .. });
                Node::Process(Process::new(address, &spec, serves_schemes).into())
            }
        };
        self.nodes.insert(node, handles);
    }

    /// Adds to an order what only the executor has, and returns the handles that it comes with.
    fn complete(&mut self, order: &mut Order) -> Option<Vec<Shared>> {
        let mut ring =
            |node, ring: usize| Some(std::mem::take(self.process(node)?.for_router.get_mut(ring)?));
        match order {
            Order::Attach { node, slot, .. } => ring(*node, *slot),
            Order::AttachDriver { node, seat, .. } => ring(*node, seat.ring),
            Order::AddFile { node, .. } => {
                Some(self.file(*node)?.for_router.pop().unwrap_or_default())
            }
            Order::OpenDisk { node, endpoints, .. } => {
                let open = self.disk(*node)?.0.endpoints.iter();
                *endpoints =
                    open.map(|(number, wanted)| (*number, wanted.endpoint.clone())).collect();
                Some(Vec::new())
            }
            _ => Some(Vec::new()),
        }
    }

    fn announce_ready(&self) {
        let server = self.server();
        let serves = self.serves();
        if let Job::Ask { server: asker, .. } | Job::Fill { server: asker } = &self.job {
            return drop(asker.send(server));
        }
        let (done, is_done) = mpsc::channel::<()>();
        threads::run(move || drop((serves.then(|| server.finish_interrupted()), done)));
        threads::run(move || {
            let _ = is_done.recv_timeout(TO_FINISH_COMMANDS);
            vblk_os::process::notify_ready();
            say("ready");
        });
    }
}

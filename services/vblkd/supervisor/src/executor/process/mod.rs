//! The process of a function or a driver, and what outlives each such process.
//!
//! A launch has two halves. Another thread does what may wait (`spawn.rs`). The main thread then
//! makes the shared memory, and sends the process all that it is granted (`grants.rs`).

mod drive;
mod grants;
pub mod greeting;
pub mod owner;
mod remote;
mod served;
mod spawn;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vblk_config::Remote;
use vblk_function::control::{DriverOrder, Order, Report, Update, Updated};
use vblk_os::process::secret;
use vblk_protocol::Seat;
use vblk_supervisor_core::{
    Death, Event, Generation, Launch, Launched, Obstacle, ProcessEvent, RemoteTerms, Spec,
};
use zeroize::Zeroizing;

use self::drive::DriveMemory;
use self::remote::Sockets;
pub use self::spawn::Keys;
use self::spawn::{Spawned, Spawning};
use super::child::{self, Child, Outbox, Shared};
use super::handle::{Address, obstacle};
use super::threads;

enum State {
    None,
    /// The flag tells the other thread that its result is no longer wanted.
    Spawning(Arc<AtomicBool>),
    Running {
        child: Child,
        outbox: Outbox,
    },
    /// A drive that another stack serves, which stands in for a process.
    Connected {
        _connection: vblk_vdisk::Connection,
    },
}

pub struct Process {
    pub address: Address,
    name: String,
    title: String,
    generation: Generation,
    state: State,
    /// By ring: what the router is given with its order to attach the process.
    pub for_router: Vec<Vec<Shared>>,
    /// The process is a drive's nvmed, which gets one more ring, for the scheme server.
    serves_schemes: bool,
    /// Memory that only this node's processes map.
    keep: Option<Shared>,
    /// A mirror's table of sums, and its size.
    sums: Option<(usize, Shared)>,
    /// Holds the keep, and so a volume key, out of swap, also between two processes.
    resident: Option<secret::Resident>,
    /// Kept for another start, in case the process dies while it hashes.
    pub typed: Option<Arc<Zeroizing<Vec<u8>>>>,
    drive: DriveMemory,
    sockets: Sockets,
}

impl Process {
    pub fn new(address: Address, spec: &Spec, serves_schemes: bool) -> Self {
        Self {
            address,
            name: spec.name.clone(),
            title: spec.title(),
            generation: 0,
            state: State::None,
            for_router: Vec::new(),
            serves_schemes,
            keep: None,
            sums: None,
            resident: None,
            typed: None,
            drive: DriveMemory::default(),
            sockets: Sockets::default(),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        if let State::Running { child, .. } = &self.state { Some(child.pid) } else { None }
    }

    fn event(&self, event: ProcessEvent) -> Event {
        Event::Process(self.address.node, self.generation, event)
    }

    pub fn launch(&mut self, generation: Generation, launch: Box<Launch>, keys: Keys, boot: u128) {
        let is_cancelled = Arc::<AtomicBool>::default();
        self.generation = generation;
        self.state = State::Spawning(is_cancelled.clone());
        let spawning = Spawning {
            name: self.name.clone(),
            title: self.title.clone(),
            keys,
            typed: self.typed.clone(),
            has_device: self.drive.device.is_some(),
            serves_schemes: self.serves_schemes,
            is_cancelled: is_cancelled.clone(),
        };
        let address = self.address.clone();
        threads::run_as_parent(move || {
            let spawned = spawning.spawn(&launch);
            address.process(move |process| {
                let is_wanted = !is_cancelled.load(Relaxed);
                let cancelled = || Obstacle::Killed("it is no longer wanted".into());
                let started = match spawned {
                    Ok(spawned) if is_wanted => {
                        process.start(launch.what, spawned, boot).map_err(obstacle)
                    }
                    Ok(spawned) => {
                        threads::run(|| drop(spawned));
                        Err(cancelled())
                    }
                    Err(obstacle) => Err(obstacle),
                };
                if started.is_err() && is_wanted {
                    process.state = State::None;
                }
                let events =
                    started.unwrap_or_else(|obstacle| vec![ProcessEvent::NotLaunched(obstacle)]);
                let node = process.address.node;
                events.into_iter().map(|event| Event::Process(node, generation, event)).collect()
            });
        });
    }

    /// The second half of a launch. A process that it fails for has been given nothing.
    fn start(
        &mut self,
        what: Launched,
        spawned: Spawned,
        boot: u128,
    ) -> anyhow::Result<Vec<ProcessEvent>> {
        let (child, program, extras) = match spawned {
            Spawned::Process { child, program, extras } => (child, program, extras),
            Spawned::Connection(connection) => return self.connect(&what, connection),
        };
        let first = grants::grant(self, what, child.pid, extras, boot)?;
        let (generation, for_reports, for_failure) =
            (self.generation, self.address.clone(), self.address.clone());
        child::listen(child.link.clone(), move |report: Option<(Report, Vec<OwnedFd>)>| {
            for_reports.process(move |it| it.hear(generation, report.map(|(report, _)| report)))
        })?;
        // If it is only dead, its last reports are still to be read, and then its link ends.
        let outbox = Outbox::new(child.link.clone(), move |_| {
            for_failure.process(move |process| {
                process.kill_if_hung(generation);
                Vec::new()
            })
        });
        outbox.send(first.message, first.handles);
        let (pid, changes_data, echoes) = (Some(child.pid), first.changes_data, first.echoes);
        self.state = State::Running { child, outbox };
        Ok(vec![ProcessEvent::Launched { pid, program, changes_data, echoes }])
    }

    fn connect(
        &mut self,
        what: &Launched,
        connection: vblk_vdisk::Connection,
    ) -> anyhow::Result<Vec<ProcessEvent>> {
        let handles = connection.handles.iter().map(|handle| Ok(Arc::new(handle.try_clone()?)));
        self.for_router = vec![handles.collect::<std::io::Result<_>>()?];
        let (generation, address, link) =
            (self.generation, self.address.clone(), connection.link.clone());
        // A call to a server that dies never returns, so only this says that it has gone.
        threads::dedicated(move || {
            let _ = link.receive::<()>();
            address.process(move |process| process.hear(generation, None));
        })?;
        let offer = served::offer(what, &connection);
        self.state = State::Connected { _connection: connection };
        let program = Default::default();
        Ok(vec![
            ProcessEvent::Launched { pid: None, program, changes_data: false, echoes: false },
            ProcessEvent::Report(Report::Ready(offer)),
        ])
    }

    /// `None` says that the link has ended. Sockets and memory are passed on without the core.
    fn hear(&mut self, generation: Generation, report: Option<Report>) -> Vec<Event> {
        if generation != self.generation || matches!(self.state, State::None) {
            return Vec::new();
        }
        match report {
            None => return self.kill(),
            Some(Report::Dial) if self.sockets.dial(&self.address, generation) => {}
            Some(Report::Fenced) => self.sockets.forget_the_old(),
            Some(report) => {
                // A driver that is ready has stopped whatever its predecessors left running.
                if let Report::Ready(_) = report {
                    self.drive.retired.clear();
                }
                return vec![self.event(ProcessEvent::Report(report))];
            }
        }
        Vec::new()
    }

    pub fn kill(&mut self) -> Vec<Event> {
        self.drive.retire();
        self.for_router.clear();
        match std::mem::replace(&mut self.state, State::None) {
            State::None => {}
            State::Spawning(is_cancelled) => is_cancelled.store(true, Relaxed),
            State::Running { child, .. } => {
                let (address, generation) = (self.address.clone(), self.generation);
                child.end(move |death| {
                    address.send(Event::Process(
                        address.node,
                        generation,
                        ProcessEvent::Exited(death),
                    ))
                });
            }
            State::Connected { .. } => {
                let death = Death { how: "its server has gone".into(), crashed: false };
                return vec![self.event(ProcessEvent::Exited(death))];
            }
        }
        Vec::new()
    }

    /// Takes the scheme server's side of its ring to the present process, with that one's generation.
    pub fn ring_for_schemes(&mut self) -> Option<(Generation, [OwnedFd; 4])> {
        let shared = std::mem::take(self.for_router.last_mut()?);
        let handles: Vec<_> = shared.iter().filter_map(|it| it.try_clone().ok()).collect();
        Some((self.generation, handles.try_into().ok()?))
    }

    /// The end of its link then says the rest.
    pub fn kill_if_hung(&mut self, generation: Generation) {
        if let (State::Running { child, .. }, true) =
            (&mut self.state, self.generation == generation)
        {
            child.kill();
        }
    }

    /// Returns the answer, if there is no process to give one.
    pub fn tell(&self, order: DriverOrder, handles: Vec<Shared>) -> Option<Event> {
        let report = match (&self.state, order) {
            (State::Running { outbox, .. }, order) => {
                outbox.send(order, handles);
                return None;
            }
            (State::Connected { .. }, DriverOrder::Order(Order::Stop)) => Report::Stopped(Ok(())),
            (State::Connected { .. }, DriverOrder::Order(Order::Update(_))) => {
                Report::Updated(Updated::NeedsRestart)
            }
            (State::Connected { .. }, DriverOrder::Order(Order::Command { id, .. })) => {
                Report::Reply { id, result: Err("another stack serves it".into()) }
            }
            _ => return None,
        };
        Some(self.event(ProcessEvent::Report(report)))
    }

    pub fn update_remote(&mut self, remote: Remote, terms: RemoteTerms) -> Option<Event> {
        let Some(settings) = self.sockets.update(remote, terms) else {
            return Some(self.event(ProcessEvent::Report(Report::Updated(Updated::NeedsRestart))));
        };
        let update = Update { settings: Some(serde_json::json!(settings)), ..Update::default() };
        self.tell(DriverOrder::Order(Order::Update(update)), Vec::new())
    }

    /// Passes on memory that the router lends to a driver, or takes back.
    pub fn lend(
        &mut self,
        seat: Seat,
        region: u32,
        range: Option<(u64, u64)>,
        memory: Vec<OwnedFd>,
    ) {
        if seat.serial == self.generation && self.pid().is_some() {
            let memory: Vec<_> = memory.into_iter().map(Arc::new).collect();
            self.drive.lent.insert((seat.ring, region), memory.clone());
            // Without handles the driver refuses the region, and the router copies instead.
            let memory = grants::for_untrusted(memory).unwrap_or_default();
            self.tell(DriverOrder::Region { ring: seat.ring, region, range }, memory);
        }
    }

    pub fn cut_off(&mut self) {
        self.drive.cut_off();
    }

    /// Kills the process, and drops what it had once it has exited: a drive may still be using that.
    pub fn close(mut self, closed: impl FnOnce() + Send + 'static) {
        let state = std::mem::replace(&mut self.state, State::None);
        let finish = move || {
            drop(self);
            closed();
        };
        match state {
            State::Running { child, .. } => child.end(|_| finish()),
            State::Spawning(is_cancelled) => {
                is_cancelled.store(true, Relaxed);
                threads::run(finish);
            }
            State::None | State::Connected { .. } => threads::run(finish),
        }
    }
}

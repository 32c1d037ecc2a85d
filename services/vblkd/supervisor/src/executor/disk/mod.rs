//! What a disk has outside the router: its sockets, its classifier, and who may write to it.
//!
//! Whatever touches the file system runs in the disk's lane, and tells the main thread the result.

pub mod claim;
pub mod classifier;
pub mod endpoint;
pub mod loopback;
mod saved_claim;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::Value;
use vblk_config::Config;
use vblk_function::Health;
use vblk_keeper::Keeper;
use vblk_protocol::{Order, Program};
use vblk_supervisor_core::{Event, NodeEvent, Sight, Spec, Trouble, printable};

use self::claim::Claim;
use self::classifier::{Choice, Installed, Reply, Request};
use self::endpoint::Wanted;
use super::child::Shared;
use super::handle::{Address, Answer, obstacle};
use super::router::Router;
use super::threads::Lane;
use crate::socket_file::SocketFile;

/// The last number that was given to an endpoint or to a classifier.
static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

fn next_number() -> u64 {
    LAST_NUMBER.fetch_add(1, Relaxed) + 1
}

/// What all disks of a run have in common.
pub struct Surroundings {
    /// As the run began with it. Only its paths are used, which never change.
    pub config: Arc<Config>,
    /// Whether commands to classifiers are kept in files.
    pub keeps_classifiers: bool,
    pub keeper: Keeper,
    pub boot: u128,
}

pub struct Disk {
    pub address: Address,
    surroundings: Arc<Surroundings>,
    /// The one that it was last prepared for.
    pub spec: Arc<Spec>,
    lane: Lane<Sockets>,
    /// Each with the number that the keeper and the router know it by.
    pub endpoints: Vec<(u64, Wanted)>,
    pub claim: Claim,
    /// Its worker, once the present router has been told of the disk.
    pub worker: Option<usize>,
    pub classifier: Option<Installed>,
    /// Changes with the classifier.
    serial: u64,
    is_stopped: bool,
    /// Who waits for the router to have the classifier.
    waiting: Vec<Answer>,
}

/// What the lane works on.
#[derive(Default)]
struct Sockets {
    open: Vec<(u64, Wanted, Option<SocketFile>)>,
    classifier: Choice,
    /// What the core was last told.
    sight: Sight,
}

impl Sockets {
    fn close_unless(&mut self, keeper: &Keeper, stays: impl Fn(&Wanted) -> bool) {
        for (number, ..) in self.open.extract_if(.., |(_, wanted, _)| !stays(wanted)) {
            keeper.close(number);
        }
    }

    fn list(&self) -> Vec<(u64, Wanted)> {
        self.open.iter().map(|(number, wanted, _)| (*number, wanted.clone())).collect()
    }

    /// Changes nothing if it fails. Returns what to print, and whether the classifier has changed.
    fn prepare(
        &mut self,
        surroundings: &Surroundings,
        spec: &Spec,
        on: &[String],
        uuid: u128,
        worker: usize,
    ) -> anyhow::Result<(Vec<String>, bool)> {
        let all = endpoint::wanted(&spec.name, config(spec), uuid);
        let is_new = |wanted: &&Wanted| !self.open.iter().any(|(_, open, _)| open.is(wanted));
        let listen = |wanted: &Wanted| Ok((wanted.clone(), endpoint::listen(&wanted.address)?));
        let new: Vec<_> = all.iter().filter(is_new).map(listen).collect::<anyhow::Result<_>>()?;
        let mut lines = Vec::new();
        let config = Some(&*surroundings.config).filter(|_| surroundings.keeps_classifiers);
        let has_changed = self.classifier.choose(config, spec, on, &mut lines)?;

        self.close_unless(&surroundings.keeper, |open| all.iter().any(|wanted| wanted.is(open)));
        for (wanted, (listener, file)) in new {
            let number = next_number();
            surroundings.keeper.listen(number, worker, listener);
            lines.push(wanted.announcement(&spec.title()));
            self.open.push((number, wanted, file));
        }
        Ok((lines, has_changed))
    }
}

fn config(spec: &Spec) -> &vblk_config::Disk {
    spec.disk().expect("the spec of a disk")
}

impl Disk {
    pub fn new(address: Address, spec: Arc<Spec>, surroundings: Arc<Surroundings>) -> Self {
        Self {
            address,
            surroundings,
            spec,
            lane: Lane::new(Sockets::default()),
            endpoints: Vec::new(),
            claim: Claim::default(),
            worker: None,
            classifier: None,
            serial: 0,
            is_stopped: false,
            waiting: Vec::new(),
        }
    }

    pub fn config(&self) -> &vblk_config::Disk {
        config(&self.spec)
    }

    pub fn claim_file(&self) -> Option<PathBuf> {
        claim::file(&self.surroundings.config.run_dir, &self.spec.name, self.config())
    }

    pub fn has_clients(&self) -> bool {
        self.endpoints.iter().any(|(number, _)| self.surroundings.keeper.has_clients(*number))
    }

    pub fn prepare(&mut self, spec: Arc<Spec>, on: Vec<String>, uuid: u128, worker: usize) {
        self.spec = spec.clone();
        let claim_file = (!self.claim.is_loaded()).then(|| self.claim_file());
        let (address, surroundings) = (self.address.clone(), self.surroundings.clone());
        self.lane.run(move |sockets| {
            let (lines, has_changed) =
                match sockets.prepare(&surroundings, &spec, &on, uuid, worker) {
                    Ok(prepared) => prepared,
                    Err(error) => {
                        return address.answer(NodeEvent::DiskPrepared(Err(obstacle(error))));
                    }
                };
            let saved = claim_file.map(|file| claim::read(file.as_deref(), surroundings.boot));
            let endpoints = sockets.list();
            let classifier = has_changed.then(|| sockets.classifier.installed());
            address.disk(move |disk| {
                disk.endpoints = endpoints;
                saved.into_iter().for_each(|saved| disk.claim.load(saved));
                let mut events = Vec::from_iter(classifier.map(|it| disk.install(it)));
                events.push(Event::Node(disk.address.node, NodeEvent::DiskPrepared(Ok(lines))));
                events
            });
        });
    }

    pub fn commit(&self) {
        let title = self.spec.title();
        self.lane.run(move |sockets| {
            sockets.classifier.commit().unwrap_or_else(|error| log::warn!("{title}: {error:#}"))
        });
    }

    pub fn move_endpoints(&self, worker: usize) {
        for (number, _) in &self.endpoints {
            self.surroundings.keeper.move_endpoint(*number, worker);
        }
    }

    /// Precedes each [`Order::OpenDisk`].
    pub fn equip(&mut self, router: &Router, worker: usize) {
        // Endpoints that were being made when the disk moved have yet to follow it.
        self.move_endpoints(worker);
        self.worker = Some(worker);
        self.send_classifier(router);
        for (order, handle) in self.claim.restore(self.address.node) {
            router.tell(worker, order, Vec::from_iter(handle));
        }
    }

    pub fn router_has_ended(&mut self) {
        self.worker = None;
        self.claim.router_has_ended();
    }

    pub fn save_claim(&mut self) {
        if let (Some(saved), Some(path)) =
            (self.claim.take_unsaved(self.surroundings.boot), self.claim_file())
        {
            let cannot = move |path: &PathBuf, error| {
                log::warn!("{} cannot be written: {error}", path.display())
            };
            self.lane.run(move |_| saved.store(&path).unwrap_or_else(|error| cannot(&path, error)));
        }
    }

    pub fn evict(&mut self, router: Option<&Router>, answer: Answer) {
        let title = self.spec.title();
        if self.config().shared {
            return drop(
                answer.send(Err(format!("{title} is shared, so no client has it to itself"))),
            );
        }
        let order = self.claim.evict(self.address.node, &title, answer);
        if let (Some((order, handle)), Some(router), Some(worker)) = (order, router, self.worker) {
            router.tell(worker, order, Vec::from_iter(handle));
        }
        self.save_claim();
    }

    fn install(&mut self, classifier: Option<Installed>) -> Event {
        self.classifier = classifier;
        self.serial = next_number();
        self.is_stopped = false;
        Event::Node(self.address.node, NodeEvent::ClassifierHealth(Health::Ok, String::new()))
    }

    pub fn send_classifier(&self, router: &Router) {
        let Some(worker) = self.worker else { return };
        let installed = self.classifier.as_ref();
        let program = installed.map(|it| Program { len: it.len, is_stopped: self.is_stopped });
        let handles: Vec<Shared> = installed.map(|it| it.handles.clone()).unwrap_or_default();
        router.tell(
            worker,
            Order::Classify { node: self.address.node, serial: self.serial, program },
            handles,
        );
    }

    /// Takes what the router says of the classifier with this serial number.
    pub fn classified(&mut self, serial: u64, result: Result<(), String>) -> Option<Event> {
        if serial != self.serial {
            return None;
        }
        self.answer_waiting(&result);
        let reason = printable(&result.err().filter(|_| self.classifier.is_some())?);
        self.is_stopped = true;
        let detail = format!(
            "its classifier was stopped at {reason}; requests fail until `vblk classifier load`"
        );
        Some(Event::Node(self.address.node, NodeEvent::ClassifierHealth(Health::Failed, detail)))
    }

    fn answer_waiting(&mut self, result: &Result<(), String>) {
        for answer in self.waiting.drain(..) {
            let _ = answer.send(result.clone().map(|()| Value::Null));
        }
    }

    pub fn classifier_command(&self, request: Request, is_served: bool, answer: Answer) {
        let (address, spec) = (self.address.clone(), self.spec.clone());
        self.lane.run(move |sockets| match sockets.classifier.obey(request, &spec, is_served) {
            Ok(Reply::Done(result)) => drop(answer.send(Ok(result))),
            Err(error) => drop(answer.send(Err(format!("{}: {error:#}", spec.title())))),
            Ok(Reply::Install(classifier)) => {
                address.disk(|disk| {
                    disk.waiting.push(answer);
                    vec![disk.install(classifier)]
                });
                address.handle.call(move |executor| executor.send_classifier(address.node));
            }
        });
    }

    /// Looks whether its sockets still have their names, unless its lane is held up. It keeps `done`
    /// until the core has been told.
    pub fn look(&self, done: impl Send + 'static) {
        let address = self.address.clone();
        if self.lane.is_idle() {
            self.lane.run(move |sockets| {
                let is_gone = |(.., file): &(_, _, Option<SocketFile>)| {
                    file.as_ref().is_some_and(SocketFile::is_gone)
                };
                let detail = "one of its sockets has been deleted, so no new client can use that";
                let sight = match sockets.open.iter().any(is_gone) {
                    true => Sight::of(Trouble::SocketGone, detail),
                    false => Sight::default(),
                };
                if std::mem::replace(&mut sockets.sight, sight.clone()) != sight {
                    address.answer(NodeEvent::Looked(sight));
                }
                drop(done);
            });
        }
    }

    pub fn close_endpoints(&mut self, closed: impl FnOnce() + Send + 'static) {
        self.answer_waiting(&Err(format!("{} is not being served", self.spec.title())));
        self.endpoints.clear();
        let (address, surroundings) = (self.address.clone(), self.surroundings.clone());
        let is_preparing = !self.lane.is_idle();
        self.lane.run(move |sockets| {
            sockets.close_unless(&surroundings.keeper, |_| false);
            closed();
            if is_preparing {
                address.disk(|disk| {
                    disk.endpoints.clear();
                    Vec::new()
                });
            }
        });
    }
}

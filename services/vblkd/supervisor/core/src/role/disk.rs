//! The life of a disk: it gets its sockets, is entered in the record, and is opened in the router.
//! After a change, or for a new router, it takes those of the steps again that it needs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use uuid::Uuid;
use vblk_function::Geometry;
use vblk_protocol::Order;
use vblk_router::Share;

use super::Retry;
use crate::effect::Effect;
use crate::event::{NodeEvent, Obstacle};
use crate::facts::{Goal, Phase};
use crate::graph::{NodeId, Spec};
use crate::record::Waiter;
use crate::stack::{Note, Stack, grant};

/// A disk that is blamed for the router's crashes twice within this time is set aside.
const BLAME_LASTS: Duration = Duration::from_secs(3600);

#[derive(Debug, PartialEq)]
enum State {
    /// The router does not have it.
    Waiting {
        until: Duration,
    },
    /// It gets the sockets and the classifier of this spec. If it `is_open`, it serves meanwhile.
    Preparing {
        spec: Arc<Spec>,
        is_open: bool,
    },
    Recording,
    /// The router is being told of it. If it `is_open`, it serves meanwhile.
    Opening {
        is_open: bool,
    },
    Open,
    /// The router hangs up on its clients, and flushes.
    Closing,
    Stopped,
    Failed(String),
}

/// All that the router is told of a disk.
#[derive(Clone, PartialEq)]
struct Shape {
    spec: Arc<Spec>,
    geometry: Geometry,
    /// One for each child, unless that has failed.
    children: Vec<Option<Geometry>>,
    share: Share,
}

pub struct Disk {
    node: NodeId,
    state: State,
    retry: Retry,
    /// Why it counts as failed, although it is still being tried.
    given_up: Option<String>,
    /// The spec whose sockets and classifier it has.
    prepared: Option<Arc<Spec>>,
    is_recorded: bool,
    /// What the router was last told.
    shape: Option<Shape>,
    /// What to print once it is open.
    announcements: Vec<String>,
    /// Its sockets have been closed for good.
    is_closed: bool,
    /// When its clients were last hung up on for crashing the router.
    last_blamed: Option<Duration>,
    /// When its counts began, in seconds since 1970.
    pub counted_since: Option<u64>,
}

fn config(spec: &Spec) -> &vblk_config::Disk {
    spec.disk().expect("the role of a disk")
}

impl Disk {
    pub fn new(node: NodeId) -> Self {
        Self {
            node,
            state: State::Waiting { until: Duration::ZERO },
            retry: Retry::default(),
            given_up: None,
            prepared: None,
            is_recorded: false,
            shape: None,
            announcements: Vec::new(),
            is_closed: false,
            last_blamed: None,
            counted_since: None,
        }
    }

    pub fn phase(&self) -> Phase {
        match &self.state {
            State::Open
            | State::Preparing { is_open: true, .. }
            | State::Opening { is_open: true } => Phase::Up,
            State::Closing => Phase::Stopping,
            State::Stopped => Phase::Stopped,
            State::Failed(reason) => Phase::Failed(reason.clone()),
            _ => self.given_up.clone().map_or(Phase::Starting, Phase::Failed),
        }
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.state, State::Preparing { .. })
    }

    pub fn shortage(&self) -> Option<&String> {
        self.retry.shortage.as_ref()
    }

    /// What its clients were last told.
    pub fn geometry(&self) -> Option<Geometry> {
        self.shape.as_ref().map(|shape| shape.geometry)
    }

    pub fn drive(&mut self, stack: &mut Stack) {
        let node = self.node;
        if stack.must_stop(node) && self.stop(stack) {
            return;
        }
        let result = match self.state {
            State::Waiting { until } if stack.has_come(node, until) => self.start(stack),
            State::Open if stack.facts[node].refresh.is_due() => self.refresh(stack),
            _ => Ok(()),
        };
        if let Err(error) = result {
            self.not_opened(stack, Obstacle::Refused(format!("{error:#}")));
        }
    }

    /// Takes the next of the steps to open it.
    fn start(&mut self, stack: &mut Stack) -> anyhow::Result<()> {
        let node = self.node;
        let is_prepared = self.is_closed || self.prepared == Some(stack.spec(node));
        // One that has sockets gives them up without its children, as another disk may want them.
        if !is_prepared && self.prepared.is_some() {
            self.prepare(stack, false);
            return Ok(());
        }
        if !stack.can_start(node) {
            return Ok(());
        }
        if self.shape.is_none() {
            stack.recorder.record().check_no_header_is_exposed(&stack.graph, node)?;
        }
        let shape = self.find_shape(stack)?;
        if !is_prepared {
            self.prepare(stack, false);
        } else if !self.is_recorded {
            self.enter_in_record(stack, shape.geometry);
            stack.recorder.wait(Waiter::Disk { node, birth: stack.facts[node].birth });
            self.state = State::Recording;
        } else {
            self.open(stack, shape, false);
        }
        Ok(())
    }

    fn refresh(&mut self, stack: &mut Stack) -> anyhow::Result<()> {
        let node = self.node;
        let spec = stack.spec(node);
        if self.prepared.as_ref() != Some(&spec) {
            self.prepare(stack, true);
            return Ok(());
        }
        let lost = spec.on.iter().filter(|edge| stack.geometry(node, **edge).is_err()).count();
        let shape = match (&self.shape, spec.fails_without(lost)) {
            (Some(old), true) => Shape { spec, ..old.clone() },
            _ => self.find_shape(stack)?,
        };
        if self.shape.as_ref() == Some(&shape) {
            stack.refreshed(node, stack.facts[node].refresh.asked);
        } else {
            stack.notes.push_back(Note::Changed(node));
            self.open(stack, shape, true);
        }
        Ok(())
    }

    fn prepare(&mut self, stack: &mut Stack, is_open: bool) {
        let node = self.node;
        if !stack.admit(node) {
            return;
        }
        let spec = stack.spec(node);
        stack.effects.push(Effect::PrepareDisk {
            node,
            spec: spec.clone(),
            on: spec.on.iter().map(|edge| stack.graph.edge_name(*edge)).collect(),
            uuid: self.uuid(stack),
            worker: stack.facts[node].workers[0],
        });
        self.state = State::Preparing { spec, is_open };
    }

    pub fn hear(&mut self, stack: &mut Stack, event: NodeEvent) {
        match (event, &self.state) {
            (NodeEvent::DiskPrepared(Ok(lines)), State::Preparing { spec, is_open }) => {
                self.prepared = Some(spec.clone());
                self.announcements.extend(lines);
                self.state =
                    if *is_open { State::Open } else { State::Waiting { until: Duration::ZERO } };
            }
            (NodeEvent::DiskPrepared(Err(obstacle)), State::Preparing { .. }) => {
                self.not_opened(stack, obstacle)
            }
            (NodeEvent::ClassifierHealth(health, detail), _) => {
                stack.set_health(self.node, health, detail)
            }
            _ => {}
        }
    }

    /// A disk on several nodes needs all of them to open, and then goes on with any.
    fn find_shape(&self, stack: &Stack) -> anyhow::Result<Shape> {
        let node = self.node;
        let spec = stack.spec(node);
        let used = |geometry| Geometry { fresh: false, ..geometry };
        let found: Vec<_> = spec.on.iter().map(|it| stack.geometry(node, *it).map(used)).collect();
        let children: Vec<_> = found.iter().map(|child| child.clone().ok()).collect();
        let share = stack.facts[node].share;
        if let Some(geometry) = self.geometry()
            && (1..children.len()).contains(&children.iter().flatten().count())
        {
            return Ok(Shape { spec, geometry, children, share });
        }
        let first = used(stack.first_geometry(node)?);
        let configured = config(&spec).block_size;
        let mut block_size = configured.unwrap_or(0);
        for (edge, child) in spec.on.iter().zip(found) {
            let name = stack.graph.edge_name(*edge);
            let child = child.map_err(|why| anyhow!("{name} is not available: {why}"))?;
            ensure!(
                configured.is_none() || block_size >= child.block_size,
                "block_size = {block_size} is less than the {}-byte blocks of {name}",
                child.block_size
            );
            block_size = block_size.max(child.block_size);
        }
        block_size = match (self.geometry(), configured) {
            (Some(shown), _) if shown.block_size >= block_size => shown.block_size,
            (_, Some(configured)) => configured,
            (_, None) => stack.recorder.record().block_size(&stack.graph, node, block_size)?,
        };
        let size = first.size - first.size % u64::from(block_size);
        ensure!(size > 0, "{} is smaller than one block", stack.graph.edge_name(spec.on[0]));
        let granularity = first.granularity.max(block_size);
        let geometry = Geometry { size, block_size, granularity, ..first };
        Ok(Shape { spec, geometry, children, share })
    }

    fn uuid(&self, stack: &Stack) -> u128 {
        let known = stack.recorder.record().get(&stack.graph, self.node).and_then(|it| it.uuid);
        let fixed = config(&stack.spec(self.node)).uuid.or(known.map(|uuid| uuid.as_u128()));
        fixed.unwrap_or_else(|| stack.derive_uuid(self.node))
    }

    /// Enters what the disk shows to its clients, where the config does not say it.
    pub fn enter_in_record(&self, stack: &mut Stack, geometry: Geometry) {
        let spec = stack.spec(self.node);
        let uuid = Uuid::from_u128(self.uuid(stack));
        let serial = stack.facts[self.node].serial.clone();
        stack.recorder.edit_around(&stack.graph, self.node, |record| {
            let entry = record.opened(&stack.graph, self.node);
            entry.block_size = config(&spec).block_size.is_none().then_some(geometry.block_size);
            entry.serial = config(&spec).serial.is_none().then_some(serial);
            entry.uuid = config(&spec).uuid.is_none().then_some(uuid);
        });
    }

    pub fn recorded(&mut self) {
        if self.state == State::Recording {
            self.is_recorded = true;
            self.state = State::Waiting { until: Duration::ZERO };
        }
    }

    /// Opens the disk in the router, or brings one that `is_open` up to date there.
    fn open(&mut self, stack: &mut Stack, shape: Shape, is_open: bool) {
        let node = self.node;
        let worker = stack.facts[node].workers[0];
        let Shape { spec, geometry, children, mut share } = shape.clone();
        share.writes_zeros = share.weight.is_some() && !geometry.unmaps;
        let edges = spec.on.iter().zip(children);
        let nodes = edges.map(|(edge, child)| Some(grant(*edge, child?))).collect();
        let edge = grant(spec.on[0], geometry);

        let Geometry { size, block_size, granularity, read_only, unmaps, .. } = geometry;
        let config = config(&spec);
        let disk = vblk_front::Disk {
            name: spec.name.clone(),
            size,
            block_size,
            granularity,
            read_only,
            serial: stack.facts[node].serial.clone(),
            uuid: self.uuid(stack),
            queues: config.queues,
            zero_copy: config.zero_copy,
            unmaps,
        };
        let (allow, shared) = (config.allow.clone(), config.shared);
        let open = Order::OpenDisk { node, disk, endpoints: Vec::new(), allow, shared };
        stack.effects.extend([
            Effect::TellWorker(worker, Order::SetDisk { node, edge, nodes, share }),
            Effect::EquipDisk { node, worker },
            Effect::TellWorker(worker, open),
        ]);
        if self.counted_since.is_none() {
            self.counted_since = Some(stack.begin_counting(node));
        }
        self.shape = Some(shape);
        self.state = State::Opening { is_open };
    }

    /// Takes the router's answer to [`Order::OpenDisk`].
    pub fn opened(&mut self, stack: &mut Stack, result: Result<(), String>) {
        let (node, State::Opening { .. }) = (self.node, &self.state) else { return };
        if let Err(reason) = result {
            // The router has closed it.
            self.state = State::Opening { is_open: false };
            return self.not_opened(stack, Obstacle::Refused(reason));
        }
        let spec = stack.spec(node);
        if !stack.has_opened(node) && !stack.host.schemes.is_empty() {
            let paths = stack.host.schemes.iter().map(|it| format!("/scheme/{it}/{}", spec.name));
            stack.print(node, format!("{}: {}", spec.title(), Vec::from_iter(paths).join(" and ")));
        }
        if !stack.has_opened(node) && stack.facts[node].terms.is_empty() {
            stack.effects.push(Effect::CommitDisk(node));
        }
        self.announcements.drain(..).for_each(|line| stack.print(node, line));
        let size = self.geometry().map_or(0, |geometry| geometry.size);
        stack.serve(node, Vec::new(), size, &spec.on).expect("a disk has no export to shrink");
        self.retry = Retry::default();
        self.given_up = None;
        self.state = State::Open;
    }

    fn not_opened(&mut self, stack: &mut Stack, obstacle: Obstacle) {
        let node = self.node;
        if self.phase() == Phase::Up {
            // It serves on as it was.
            let reason = obstacle.into_reason();
            stack.notes.push_back(Note::Refused(node, reason));
            stack.refreshed(node, stack.facts[node].refresh.asked);
            self.state = State::Open;
            return;
        }
        match self.retry.after(
            &stack.title(node),
            obstacle,
            stack.now.elapsed,
            stack.locks_released,
        ) {
            Ok(until) => {
                self.state = State::Waiting { until };
                if !stack.has_opened(node) && self.retry.is_lasting && self.given_up.is_none() {
                    let reason = self.retry.shortage.clone().unwrap_or_default();
                    stack.refuse_start(node, &reason);
                    log::error!("{}: {reason}", stack.title(node));
                    self.given_up = Some(reason);
                }
            }
            Err(reason) if stack.refuse_start(node, &reason) => {
                self.state = State::Waiting { until: Duration::ZERO }
            }
            Err(reason) => self.fail(stack, reason),
        }
    }

    /// Takes a step towards stopping. Returns false if the disk has to be opened first: one that
    /// has had clients must come back to be flushed.
    fn stop(&mut self, stack: &mut Stack) -> bool {
        let node = self.node;
        if !std::mem::replace(&mut self.is_closed, true) {
            stack.effects.push(Effect::CloseEndpoints(node));
        }
        match self.state {
            State::Stopped | State::Failed(_) => {}
            _ if self.shape.is_none() => self.state = State::Stopped,
            _ if stack.facts[node].goal == Goal::Abandon => {
                self.closed(stack, Err("it cannot be flushed, and is given up".into()))
            }
            State::Closing => {}
            State::Open | State::Opening { .. } | State::Preparing { is_open: true, .. } => {
                match self.find_shape(stack) {
                    Ok(_) => {
                        stack.tell_router(node, || Order::CloseDisk { node });
                        self.state = State::Closing;
                    }
                    Err(error) => self.closed(stack, Err(format!("it cannot be flushed: {error}"))),
                }
            }
            State::Waiting { .. } | State::Preparing { .. } | State::Recording => return false,
        }
        true
    }

    pub fn is_closing(&self) -> bool {
        self.state == State::Closing
    }

    pub fn closed(&mut self, stack: &mut Stack, result: Result<(), String>) {
        self.state = State::Stopped;
        if let Err(error) = result {
            let error = format!("{}: {error}", stack.title(self.node));
            match stack.is_stopping {
                true => stack.outcome.errors.push(error),
                false => stack.print(self.node, error),
            }
        }
    }

    pub fn router_lacks(&mut self, stack: &mut Stack, reason: String) {
        if let State::Opening { .. } = self.state {
            self.state = State::Opening { is_open: false };
            self.not_opened(stack, Obstacle::Shortage(reason));
        }
    }

    pub fn router_has_ended(&mut self) {
        match &mut self.state {
            State::Preparing { is_open, .. } => *is_open = false,
            State::Opening { .. } | State::Open | State::Closing => {
                self.state = State::Waiting { until: Duration::ZERO }
            }
            _ => {}
        }
    }

    /// Leaves the router to other disks until then, if it is waiting to be opened.
    pub fn hold_back(&mut self, time: Duration) {
        if let State::Waiting { until } = &mut self.state {
            *until = time.max(*until);
        }
    }

    /// A client that reconnects and does it again has the disk set aside, so that the others go on.
    pub fn has_crashed_the_router(&mut self, stack: &mut Stack) {
        let reason = "its clients keep crashing the router";
        let now = stack.now.elapsed;
        match self.last_blamed.replace(now).is_some_and(|last| now < last + BLAME_LASTS) {
            true => self.fail(stack, format!("{reason}, so it is set aside until `vblk reload`")),
            false => log::error!("{}: {reason}, and are hung up on", stack.title(self.node)),
        }
    }

    pub fn fail(&mut self, stack: &mut Stack, reason: String) {
        stack.effects.push(Effect::CloseEndpoints(self.node));
        stack.report_failure(self.node, &reason);
        self.prepared = None;
        self.announcements.clear();
        self.given_up = None;
        self.state = State::Failed(reason);
    }

    pub fn try_again(&mut self) {
        if let State::Failed(_) = self.state {
            self.state = State::Waiting { until: Duration::ZERO };
        }
    }
}

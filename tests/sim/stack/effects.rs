//! Carries out the core's effects, as the real executor and a router's worker do.
//!
//! Each is answered at once, except for a write of the record: the core's own simulator is the one
//! that delays answers. The guest sends its requests straight to the exports, so a disk only keeps
//! its export in use. It is not flushed when it closes, which leaves a stop or a rollback more to
//! get wrong.

use vblk_function::control::{self, DriverOrder, KEEP_BYTES, Standing, Whereabouts};
use vblk_function::{Environment, Health, OWN_BYTES, Runner};
use vblk_os::Slice;
use vblk_protocol::{Clients, Notice, Order};
use vblk_ring::CHANNEL_BYTES;
use vblk_router::{Attachment, POOL_BYTES};
use vblk_supervisor_core::{
    Effect, Event, Generation, Launch, Launched, NodeEvent, NodeId, OpenFile, ProcessEvent,
    RouterEvent,
};
use zeroize::Zeroizing;

use super::{Memory, Process, Stack, Stage, memory};
use crate::config::{Kind, MOST_SUMS, Node, index_of};

impl Stack {
    fn answer(&mut self, id: NodeId, event: NodeEvent) {
        self.events.push_back(Event::Node(id, event));
    }

    pub(super) fn process(&mut self, id: NodeId) -> &mut Process {
        self.processes.iter_mut().find(|process| process.id == id).unwrap()
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        let index = self.process(id).index;
        &mut self.nodes[index]
    }

    fn sums_for(&mut self, id: NodeId) -> Slice {
        let len = self.node(id).settings["sum_cache"].as_u64().unwrap();
        self.process(id).memory.sums.slice(0, len.try_into().unwrap())
    }

    fn length_of(&mut self, id: NodeId) -> u64 {
        let Kind::File(length) = self.node(id).kind else { panic!("{id} is no file") };
        length
    }

    pub(super) fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Answer(ticket, result) => {
                log::info!("request {ticket} is answered: {result:?}");
                if self.change == Some(ticket) {
                    self.end_change(result.is_ok());
                }
                self.replies.push((ticket, result));
            }
            Effect::Ready => self.stage = Stage::Ready,
            Effect::Exit(outcome) => {
                assert!(!outcome.errors.iter().any(|it| it.contains("in time")), "{outcome:?}");
                self.stage = Stage::Exited;
            }
            Effect::LaunchRouter(generation, _) => {
                self.router_generation = generation;
                self.events.push_back(Event::Router(generation, RouterEvent::Launched { pid: 1 }));
            }
            Effect::TellWorker(worker, order) => self.tell_worker(worker, order),

            Effect::Define(id, spec) => {
                index_of(&spec.name).into_iter().for_each(|index| self.define(id, index))
            }
            Effect::Release(id) => self.release(id),

            Effect::Launch(id, generation, launch) => self.launch(id, generation, *launch),
            Effect::Kill(id) => {
                let death = self.process(id).end(false);
                self.events.extend(death);
            }
            Effect::TellProcess(id, DriverOrder::Order(mut order)) => {
                let node = self.node(id);
                if let control::Order::Update(update) = &mut order
                    && node.id == Some(id)
                {
                    node.offers.note_update(update, node.kind == Kind::Snap && node.is_far);
                }
                // The supervisor may not have heard yet that the process has died.
                if let Some(runner) = &mut self.process(id).runner {
                    runner.order(order).unwrap();
                }
            }
            Effect::FindOwner { node, .. } => {
                self.answer(node, NodeEvent::OwnerFound(Whereabouts::Unknown, Vec::new()))
            }

            Effect::OpenFile(id, _) => {
                let file = OpenFile {
                    length: self.length_of(id),
                    alignment: fastrand::bool().then_some(512),
                    unmaps: true,
                    is_fresh: false,
                    is_shared: false,
                    mark: None,
                    made: None,
                };
                self.answer(id, NodeEvent::FileOpened(Ok(file)));
            }
            Effect::GrowFile { node, .. } => {
                let length = self.length_of(node);
                self.answer(node, NodeEvent::FileGrown(Ok((length, None))));
            }
            Effect::SampleFile { node, .. } => self.answer(node, NodeEvent::FileSampled(None)),
            Effect::PrepareDisk { node, .. } => {
                self.answer(node, NodeEvent::DiskPrepared(Ok(Vec::new())))
            }
            Effect::Check(ticket, _) => {
                self.events.push_back(Event::Checked(ticket, Ok(Vec::new())))
            }
            Effect::WriteRecord(record) => self.record.unwritten = Some(record),
            Effect::Print(_)
            | Effect::CutOff(_)
            | Effect::EquipDisk { .. }
            | Effect::CommitDisk(_)
            | Effect::CloseEndpoints(_) => {}
            effect => panic!("{effect:?}"),
        }
    }

    fn define(&mut self, id: NodeId, index: usize) {
        let memory = self.spare_memory.pop().unwrap_or_else(|| Memory {
            keep: memory(KEEP_BYTES),
            own: memory(OWN_BYTES),
            upper: memory(POOL_BYTES),
            rings: (0..self.worker_count()).map(|_| memory(CHANNEL_BYTES)).collect(),
            lowers: (0..self.worker_count()).map(|_| memory(POOL_BYTES)).collect(),
            sums: memory(MOST_SUMS),
        });
        memory.keep.zero();
        memory.sums.zero();
        self.nodes[index].id = Some(id);
        self.processes.push(Process {
            id,
            index,
            generation: 0,
            runner: None,
            workers: Vec::new(),
            is_frozen: false,
            is_on_trial: false,
            has_refused: false,
            quick_deaths: 0,
            health: Health::Ok,
            cause: None,
            memory,
        });
    }

    fn release(&mut self, id: NodeId) {
        if let Some(position) = self.processes.iter().position(|it| it.id == id) {
            let Process { index, memory, .. } = self.processes.remove(position);
            self.spare_memory.push(memory);
            self.nodes[index].id =
                self.processes.iter().rfind(|it| it.index == index).map(|it| it.id);
        }
        self.answer(id, NodeEvent::Released);
    }

    /// Does what a worker does with an order.
    pub(super) fn obey(&mut self, worker: usize, order: Order) {
        match order {
            Order::AddFile { node: id, slot, alignment } => {
                let Process { index, ref memory, .. } = *self.process(id);
                let (alignment, bounce) = (alignment.unwrap_or(1), memory.lowers[slot].clone());
                let files =
                    self.nodes[..index].iter().filter(|it| matches!(it.kind, Kind::File(_)));
                let device = files.count().try_into().unwrap();
                self.on_worker(worker, |it| it.add_file(id, device, alignment as usize, bounce));
            }
            Order::Attach { node: id, slot, children, exports, has_sums } => {
                let sums = has_sums.then(|| self.sums_for(id));
                let changes_data = matches!(self.node(id).kind, Kind::Crypt | Kind::Cache);
                let Memory { own, upper, rings, lowers, .. } = self.process(id).memory.clone();
                let (ring, lower) = (rings[slot].clone(), lowers[slot].clone());
                let upper = changes_data.then_some(upper);
                let attachment = Attachment { ring, own, upper, lower, sums, children, exports };
                self.on_worker(worker, |router| router.attach(id, attachment)).unwrap();
            }
            Order::Serve { node, boundary, barred } => self.on_worker(worker, |router| {
                router.bar(node, barred);
                router.serve(node, boundary);
            }),
            // The router is told of no withdrawal, so that the function has to take its leases back.
            Order::Reshape { node, children, exports, withdrawn: _ } => {
                self.on_worker(worker, |router| router.reshape(node, children, exports, &[]));
                self.notify(Notice::Reshaped { node });
            }
            Order::Detach { node, crashed } => {
                self.on_worker(worker, |it| it.detach(node, crashed))
            }
            Order::Fail { node } => self.on_worker(worker, |router| router.fail(node)),
            Order::Remove { node } => self.on_worker(worker, |router| router.remove(node)),
            Order::Tick { mut awaited } => {
                // A process that runs gets to answer first, as a tick is long.
                (0..self.processes.len()).for_each(|process| self.publish(process));
                // The core watches neither an idle process nor a first start, so a run that has
                // frozen one would never come to rest.
                awaited.extend(self.frozen());
                self.on_worker(worker, |router| router.tick(&awaited, |_| ()));
            }
            Order::OpenDisk { node, .. } => self.notify(Notice::Opened { node, result: Ok(()) }),
            Order::CloseDisk { node } => self.notify(Notice::Closed { node, result: Ok(()) }),
            Order::Survey { question, .. } => {
                self.notify(Notice::Clients { question, clients: Clients::default() })
            }
            Order::Grown { .. } | Order::SetDisk { .. } | Order::Unseal { .. } => {}
            order => panic!("{order:?}"),
        }
    }

    /// The supervisor may give up on a function only if that has refused to start, has been
    /// replaced, or has a child that does not serve it.
    pub(super) fn check_failure_has_a_cause(&self, id: NodeId) {
        let Some(process) = self.processes.iter().find(|it| it.id == id) else { return };
        let node = &self.nodes[process.index];
        // A mirror may still be on the legs that it had before a change.
        let lacks_a_child = [&node.on, &node.accepted_on].iter().any(|on| match on[..] {
            [] => true,
            [child] if matches!(self.nodes[child].kind, Kind::File(_)) => !self.is_up(child),
            [child] => !self.serves(child, 1),
            _ => false,
        });
        let status = || self.supervisor.as_ref().unwrap().status(Some(id)).pop();
        assert!(process.has_refused || lacks_a_child || node.id != Some(id), "{:?}", status());
    }

    fn launch(&mut self, id: NodeId, generation: Generation, Launch { program, what }: Launch) {
        let Launched::Function { start, mut remembered, key, .. } = what else {
            panic!("{what:?}")
        };
        log::info!("{} starts as {id}", start.name);
        let node = self.node(id);
        let situation = &mut remembered.situation;
        // To the core only a remote is far, and no driver runs here. So this child is said to be on
        // the network, with another function between it and its driver.
        if node.is_far {
            let first = &mut situation.children[0];
            *first = Standing { is_far: true, is_layered: true, is_shared: true, ..*first };
        }
        // The core would stop again after a forced start, and the trials need that very process.
        situation.force.clone_from(&node.force);
        if node.id == Some(id) {
            node.offers.note_start(&start, node.kind == Kind::Snap && node.is_far);
        }
        let timeout = node.settings["timeout"]["secs"].as_u64();
        let may_abandon = node.kind == Kind::Mirror && timeout.is_none_or(|it| it < 3600);
        let (kind, secret) = (node.kind, key.map(|_| Zeroizing::new(node.secret.clone())));

        let workers = self.supervisor.as_ref().unwrap().workers_of(id).to_vec();
        let process = self.process(id);
        process.workers = workers;
        assert!(process.runner.is_none(), "{} has two processes", start.name);
        process.generation = generation;
        process.is_frozen = false;
        process.is_on_trial = situation.children.iter().any(|child| child.may_overwrite);
        process.has_refused = false;
        process.health = Health::Ok;
        process.cause = None;
        process.memory.rings.iter().for_each(Slice::zero);
        // Requests that a mirror has abandoned may still use its predecessor's.
        if may_abandon {
            process.memory.own = memory(OWN_BYTES);
        }
        let Memory { keep, own, upper, rings, lowers, sums } = process.memory.clone();
        let (ring, more_rings) = (rings[0].clone(), rings[1..][..situation.more_rings].to_vec());
        let changes_data = start.transforms;
        let pools = changes_data.then_some((upper, lowers[0].clone()));
        let (sums, random) =
            (remembered.situation.sums_bytes.map(|len| sums.slice(0, len)), fastrand::fill);
        let environment = Environment { remembered, ring, own, pools, keep, sums, secret, random };
        let new_runner = match kind {
            Kind::Crypt => Runner::with_rings::<vblk_crypt::Crypt>,
            Kind::Snap => Runner::with_rings::<vblk_snap::Snap>,
            Kind::Slice => Runner::with_rings::<vblk_slice::Slice>,
            Kind::Stripe => Runner::with_rings::<vblk_stripe::Stripe>,
            Kind::Cache => Runner::with_rings::<vblk_cache::Cache>,
            _ => Runner::with_rings::<vblk_mirror::Mirror>,
        };
        process.runner = Some(new_runner(start, environment, more_rings).unwrap());
        let launched = ProcessEvent::Launched { pid: Some(2), program, changes_data, echoes: true };
        self.events.push_back(Event::Process(id, generation, launched));
    }
}
